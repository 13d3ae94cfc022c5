"""A plain `minimize` call against scikit-learn, a hand-written scan and a Python loop.

python benchmarks/engine.py [--seed 0] [--repeats 5] [--only logistic]
"""

import argparse
import statistics

import jax
import jax.numpy as jnp
import numba
import numpy as np
import optax
import peers
import problems
from timing import print_header, print_machine_info, print_row, time_contenders

import sgdjax

STEP_SIZE = 0.02
PYTHON_LOOP_STEPS = 1000  # the Python loop is timed on this many steps and extrapolated
LOSS_TOLERANCE = 0.05


@numba.njit(fastmath=True)
def run_numba_sgd(is_logistic, x, y, order, step_size):
    """A lower bound on the time, not a peer: it has no sampling, no checks and a hard-coded loss."""
    w = np.zeros(x.shape[1], x.dtype)
    for i in order:
        z = x.dtype.type(0)
        for j in range(len(w)):
            z += x[i, j] * w[j]
        scale = x.dtype.type(step_size * (1 / (1 + np.exp(-z)) - y[i] if is_logistic else 2 * (z - y[i])))
        for j in range(len(w)):
            w[j] -= scale * x[i, j]
    return w


def iterate_cases(rng):
    """Yields (name, kind or layer widths, rows, columns, batch size, epochs), with sizes jittered by the seed."""

    def jitter_row_count(n):
        return int(n * rng.uniform(0.9, 1.1))

    for kind in problems.LOSSES:
        for n, d, batch_size, epochs in [(1e5, 10, 1, 20), (1e5, 100, 1, 10), (3e4, 1000, 1, 10), (1e5, 100, 32, 20)]:
            yield f"{kind}, d={d}, b={batch_size}", kind, jitter_row_count(n), d, batch_size, epochs
    if jax.default_backend() != "cpu":
        yield "logistic, d=100, b=256", "logistic", jitter_row_count(1e5), 100, 256, 20
    yield "MLP 8-32-32-1, Adam, b=32", (8, 32, 32, 1), jitter_row_count(5e4), 8, 32, 20
    yield "MLP 784-128-10, Adam, b=128", (784, 128, 10), jitter_row_count(2e4), 784, 128, 10


def run_case(rng, kind, n, d, batch_size, epochs, dtype, repeats):
    if isinstance(kind, str):
        x, y = problems.generate_linear_data(rng, kind, n, d, dtype)
        loss = problems.LOSSES[kind]
        params = jnp.zeros(d, dtype)
        method = sgdjax.SGD(STEP_SIZE)
        optimizer = optax.sgd(STEP_SIZE)
    else:
        x, y = problems.generate_mlp_data(rng, n, kind, dtype)
        loss = problems.compute_mlp_loss
        params = problems.init_mlp_params(rng, kind, dtype)
        method = optimizer = optax.adam(1e-3)
    data = (jnp.asarray(x), jnp.asarray(y))
    key = jax.random.key(0)
    step_count = epochs * (n // batch_size)
    scan = peers.create_optax_scan(loss, optimizer, epochs, batch_size)
    loop = peers.create_python_loop(loss, optimizer, batch_size)
    contenders = {
        "sgdjax": lambda: (
            sgdjax.minimize(loss, params, data, method, key=key, epochs=epochs, batch_size=batch_size).params
        ),
        "hand scan": lambda: scan(params, data, key),
        "Python loop": lambda: loop(params, data, min(step_count, PYTHON_LOOP_STEPS)),
    }
    if batch_size == 1:
        order = np.concatenate([rng.permutation(n) for _ in range(epochs)])
        contenders["scikit-learn"] = lambda: peers.fit_sklearn_sgd(kind, x, y, STEP_SIZE, epochs)
        contenders["Numba"] = lambda: run_numba_sgd(kind == "logistic", x, y, order, STEP_SIZE)
    first_seconds, warm_seconds, results = time_contenders(contenders, repeats)
    warm_seconds["Python loop"] *= step_count / min(step_count, PYTHON_LOOP_STEPS)
    results["Python loop"] = loop(params, data, step_count) if step_count < 50_000 else None
    losses = {name: float(sgdjax.evaluate(loss, w, data)) for name, w in results.items() if w is not None}
    if max(losses.values()) > min(losses.values()) * (1 + LOSS_TOLERANCE):
        raise SystemExit(f"Final losses differ by more than {LOSS_TOLERANCE:.0%}: {losses}")
    return first_seconds, warm_seconds, step_count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", default="", help="run the cases whose name contains this text")
    options = parser.parse_args()
    print_machine_info()
    rng = np.random.default_rng(options.seed)
    ratios = []
    names = ["sgdjax", "hand scan", "scikit-learn", "Python loop", "Numba"]
    print_header("ns a step", *names, "speed-up", "first call / hand scan's")
    for dtype in (np.float32, np.float64):
        for name, *case in iterate_cases(rng):
            name = f"{name}, {dtype.__name__}"
            if options.only in name:
                with jax.enable_x64(dtype == np.float64):
                    first_seconds, warm_seconds, step_count = run_case(rng, *case, dtype, options.repeats)
                ratios.append(min(warm_seconds.get(peer, np.inf) for peer in names[1:4]) / warm_seconds["sgdjax"])
                times = [
                    f"{warm_seconds[contender] / step_count * 1e9:,.0f}" if contender in warm_seconds else ""
                    for contender in names
                ]
                print_row(
                    name, *times, f"{ratios[-1]:.2f}", f"{first_seconds['sgdjax'] / first_seconds['hand scan']:.2f}"
                )
    mean = statistics.geometric_mean(ratios)
    print(f"\nSpeed-up over the fastest peer: geometric mean {mean:.2f}, minimum {min(ratios):.2f}")


if __name__ == "__main__":
    main()
