"""`sweep` over seeds against vmap of a hand-written scan.

python benchmarks/ensembles.py [--seed 0] [--repeats 3]
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
import peers
import problems
from timing import print_header, print_machine_info, print_row, time_call, time_contenders

import sgdjax

STEP_SIZE = 0.02
CASES = [
    ("least squares", 100, 2, 10_000, 100),
    ("least squares", 5, 2, 4096, 2000),
    ("logistic", 2000, 10, 256, 20),
    ("logistic", 2000, 100, 256, 4),
]


def run_case(rng, kind, n, d, seed_count, epochs, with_replacement, repeats):
    data = jax.device_put(problems.generate_linear_data(rng, kind, n, d, np.float32))
    loss = problems.LOSSES[kind]
    start = jnp.zeros(d)
    keys = jax.random.split(jax.random.key(0), seed_count)
    sampler = sgdjax.WithReplacement() if with_replacement else sgdjax.Shuffle()
    options = dict(epochs=epochs, sampler=sampler)

    def run_sgd(key, **extra_options):
        return sgdjax.minimize(loss, start, data, sgdjax.SGD(STEP_SIZE), key=key, **options, **extra_options)

    record = sgdjax.Record(lambda w: w, at=sgdjax.theory.log_steps(n * epochs))
    sample_indices = peers.sample_with_replacement if with_replacement else peers.sample_permutation
    scan = jax.jit(
        jax.vmap(peers.create_optax_scan(loss, optax.sgd(STEP_SIZE), epochs, 1, sample_indices), (None, None, 0))
    )
    vmapped_sgd = jax.jit(jax.vmap(lambda key: run_sgd(key).params))
    contenders = {
        "sweep": lambda: sgdjax.sweep(lambda key: run_sgd(key).params, key=keys),
        "recorded": lambda: sgdjax.sweep(lambda key: run_sgd(key, record=record).history.values, key=keys)[:, -1],
        "vmap": lambda: vmapped_sgd(keys),
        "hand": lambda: scan(start, data, keys),
    }
    _, warm_seconds, results = time_contenders(contenders, repeats)
    losses = [float(sgdjax.sweep(lambda w: sgdjax.evaluate(loss, w, data), w=w).mean()) for w in results.values()]
    if max(losses) > 1.02 * min(losses):
        raise SystemExit(f"Mean final losses differ by more than 2%: {losses}")
    return warm_seconds


def measure_memory_bandwidth():
    """Returns the bytes read and written per second by an in-place update."""
    array = jnp.zeros(2**26)
    copy = jax.jit(lambda x: x + 1, donate_argnums=0)
    times = []
    for _ in range(5):
        elapsed, array = time_call(lambda array=array: copy(array))
        times.append(elapsed)
    return 2 * array.nbytes / np.median(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print_machine_info()
    rng = np.random.default_rng(options.seed)
    names = ["sweep", "with 50 records", "jit(vmap(minimize))", "vmap(hand scan)"]
    bandwidth = measure_memory_bandwidth()
    print_header("ns a seed-step", *names, "speed-up", "rows read / memory bandwidth")
    for with_replacement in (False, True):
        for kind, n, d, seed_count, epochs in CASES:
            warm_seconds = run_case(rng, kind, n, d, seed_count, epochs, with_replacement, options.repeats)
            sampling = "replacement" if with_replacement else "shuffled"
            name = f"{kind}, N={n}, d={d}, {seed_count:,} x {n * epochs:,}, {sampling}"
            times = [f"{time / (seed_count * n * epochs) * 1e9:.1f}" for time in warm_seconds.values()]
            bandwidth_fraction = 4 * (d + 1) * seed_count * n * epochs / warm_seconds["sweep"] / bandwidth
            print_row(name, *times, f"{warm_seconds['hand'] / warm_seconds['sweep']:.2f}", f"{bandwidth_fraction:.0%}")


if __name__ == "__main__":
    main()
