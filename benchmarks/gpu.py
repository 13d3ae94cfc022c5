"""Times the jobs of gpu_jobs.py beside their peers, and prints each result as it arrives.

python benchmarks/gpu.py [--scale 1] [--repeats 3] [--only MLP] [--timeout 200]

Each job and variant has its own process, so a crash or a timeout loses one result. The processes compile at the same
time, so the first calls are upper bounds. They are then timed one at a time.
"""

import argparse
import fcntl
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from gpu_jobs import JOBS, SMALL_JOBS
from timing import print_header, print_machine_info, print_row, time_call, time_contenders

GRAPH_FLAGS = (
    "--xla_gpu_enable_command_buffer=FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,CONDITIONAL,WHILE "
    "--xla_gpu_graph_min_graph_size=1 --xla_gpu_enable_dynamic_slice_fusion=false"
)
VARIANTS = {"default": {}, "CUDA graphs": {"XLA_FLAGS": GRAPH_FLAGS}, "host CPU": {"JAX_PLATFORMS": "cpu"}}


def time_job(name, variant, lock_path, options):
    """The shared lock is held while compiling, and the exclusive lock while timing. A process's end releases both."""
    with open(lock_path) as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        signal.alarm(options.timeout)
        contenders, compute_loss = JOBS[name](np.random.default_rng(options.seed), options.scale)
        if variant != "default":
            contenders = {key: call for key, call in contenders.items() if key not in ("PyTorch", "Python loop")}
        first_seconds = {key: time_call(call)[0] for key, call in contenders.items()}
        signal.alarm(0)
        fcntl.flock(lock, fcntl.LOCK_EX)
        signal.alarm(options.timeout)
        _, warm_seconds, results = time_contenders(contenders, options.repeats)
    for key, seconds in warm_seconds.items():
        cells = f"{first_seconds[key]:.1f}", f"{seconds * 1e3:.1f}", f"{seconds / warm_seconds['sgdjax']:.2f}"
        print_row(name, variant, key, *cells, f"{compute_loss(results[key]):.5g}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on the row and run counts")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--timeout", type=int, default=200, help="seconds for a job's first calls, and for its timing")
    parser.add_argument("--deadline", type=int, default=460, help="seconds for the whole command")
    parser.add_argument("--only", default=[""], nargs="*", help="run the jobs whose name contains one of these")
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return time_job(*options.worker, options)

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the processes share the device
    end_time = time.monotonic() + options.deadline
    names = [name for name in JOBS if any(text in name for text in options.only)]
    tasks = [(name, "default") for name in names]
    if jax.default_backend() == "gpu":
        tasks += [(name, variant) for variant in ("host CPU", "CUDA graphs") for name in names if name in SMALL_JOBS]
    print_machine_info()
    print_header("Job", "Variant", "Contender", "First call, s", "Warm, ms", "Time over sgdjax's", "Loss")

    def run_worker(task):
        command = [sys.executable, __file__, *sys.argv[1:], "--worker", *task, lock.name]
        try:
            exit_code = subprocess.call(
                command, env=os.environ | VARIANTS[task[1]], timeout=end_time - time.monotonic()
            )
        except subprocess.TimeoutExpired:
            exit_code = -signal.SIGALRM
        if exit_code:
            print_row(*task, "timeout" if exit_code == -signal.SIGALRM else f"exit code {exit_code}", "", "", "", "")
        return exit_code

    with tempfile.NamedTemporaryFile() as lock, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as executor:
        return int(any(list(executor.map(run_worker, tasks))))


if __name__ == "__main__":
    sys.exit(main())
