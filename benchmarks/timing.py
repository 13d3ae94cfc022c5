"""Interleaved timing, shared by the benchmarks."""

import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time

import jax


def time_call(call):
    """Returns the elapsed seconds and the result of `call()`."""
    start_time = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - start_time, result


def time_contenders(contenders, repeats):
    """Returns each contender's first-call time, median warm time and result. Warm calls are interleaved."""
    first_seconds = {}
    results = {}
    warm_seconds = {name: [] for name in contenders}
    for name, call in contenders.items():
        first_seconds[name], results[name] = time_call(call)
    for _ in range(repeats):
        for name, call in contenders.items():
            warm_seconds[name].append(time_call(call)[0])
    return first_seconds, {name: statistics.median(times) for name, times in warm_seconds.items()}, results


def read_memory_megabytes(field):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(field)) // 1024


def print_machine_info():
    device = jax.devices()[0].device_kind
    print(f"JAX {jax.__version__}, Python {platform.python_version()}, {device}, {os.cpu_count()} cores\n")


def print_header(*cells):
    print_row(*cells)
    print_row(*["---"] * len(cells))


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def run_python(*arguments):
    """Runs Python with `arguments` in a new process. Returns the elapsed seconds and its stdout."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("JAX_COMP", "PYTHONDONT"))}
    environment["PYTHONPYCACHEPREFIX"] = os.path.join(tempfile.gettempdir(), "sgdjax-benchmark-bytecode")
    start_time = time.perf_counter()
    output = subprocess.run([sys.executable, *arguments], env=environment, check=True, capture_output=True, text=True)
    return time.perf_counter() - start_time, output.stdout
