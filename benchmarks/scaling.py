"""Overhead of records and divergence checks, scaling with problem size, and the effect of the persistent cache.

python benchmarks/scaling.py [--seed 0] [--repeats 7]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import problems
from timing import print_header, print_machine_info, print_row, time_contenders

import sgdjax
from sgdjax._jax.compilation import clear_program_cache
from sgdjax.base.summation import CompensatedSum

KEY = jax.random.key(0)
LOSS = problems.LOSSES["logistic"]
SGD = sgdjax.SGD(0.02)
FIRST_CALL = """
import time, jax, numpy as np, sgdjax
key, x, start_time = jax.random.key(0), np.linspace(0, 5, 100), time.perf_counter()
loss = lambda w, row: (w[0] * jax.numpy.exp(-w[1] * row[0]) - row[1]) ** 2
sgdjax.minimize(loss, np.ones(2), (x, 1 / (1 + x)), key=key)
print(time.perf_counter() - start_time)
"""


def create_job(rng, n, d, method=SGD, loss=LOSS, kind="logistic", **options):
    data = jax.device_put(problems.generate_linear_data(rng, kind, n, d, np.float32))
    start = jnp.zeros(d)
    return lambda **extra_options: sgdjax.minimize(loss, start, data, method, key=KEY, **options, **extra_options)


def time_overheads(rng, repeats):
    """The bare loop has no records, and no running loss, which is the only per-step work of the divergence check."""
    print_header("Records and the guard", "time over the bare loop's")
    for kind, loss in problems.LOSSES.items():
        for d, batch_size, epochs in [(10, 1, 40), (100, 1, 20), (100, 32, 50)]:
            run = create_job(
                rng, int(1e5 * rng.uniform(0.9, 1.1)), d, SGD, loss, kind, epochs=epochs, batch_size=batch_size
            )
            instrumented = jax.jit(lambda run=run: run(record=sgdjax.Record(lambda w: w))).lower().compile()
            clear_program_cache()
            with mock.patch.object(CompensatedSum, "add", lambda total, term: total):
                bare = jax.jit(lambda run=run: run(record=sgdjax.Record(at=[])).state.params).lower().compile()
            warm_seconds = time_contenders({"watched": instrumented, "bare": bare}, repeats)[1]
            print_row(f"{kind}, d={d}, b={batch_size}", f"{warm_seconds['watched'] / warm_seconds['bare']:.2f}")


def time_scaling(rng, repeats):
    print_header("Larger job", "time over the smaller's")
    saga = dict(
        method=sgdjax.SAGA(0.1), loss=sgdjax.Linear(optax.sigmoid_binary_cross_entropy), steps=10**6, batch_size=1
    )
    for name, small, large in [
        ("10 times the steps", dict(n=10**5, steps=10**6), dict(n=10**5, steps=10**7)),
        ("10 times the rows, one epoch", dict(n=10**6, epochs=1), dict(n=10**7, epochs=1)),
        ("SAGA, 1e6 rows against 1e3, the same steps", dict(n=10**3, **saga), dict(n=10**6, **saga)),
    ]:
        warm_seconds = time_contenders(
            {"small": create_job(rng, d=10, **small), "large": create_job(rng, d=10, **large)}, repeats
        )[1]
        print_row(name, f"{warm_seconds['large'] / warm_seconds['small']:.1f}")


def time_persistent_cache():
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = os.environ | {
            "JAX_COMPILATION_CACHE_DIR": cache_directory,
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        cold_seconds, warm_seconds = (
            float(subprocess.check_output([sys.executable, "-c", FIRST_CALL], env=environment)) for _ in "12"
        )
    print(
        f"Auto's first call in a new process: {cold_seconds:.1f} s, then {warm_seconds:.1f} s with the persistent cache"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    print_machine_info()
    for time_section in (time_overheads, time_scaling):
        time_section(np.random.default_rng(options.seed), options.repeats)
        print()
    time_persistent_cache()


if __name__ == "__main__":
    main()
