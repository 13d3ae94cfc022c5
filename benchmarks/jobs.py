"""Times end-to-end jobs, each against its fastest peer at equal accuracy.

python benchmarks/jobs.py [--seed 0] [--repeats 3] [--only lasso] [--against CHECKOUT_DIRECTORY]

CHECKOUT_DIRECTORY contains another release of sgdjax, which is the peer for the first-call job.
"""

import argparse
import functools
import pathlib
import statistics
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.optimize
import scipy.sparse
from sklearn.linear_model import lasso_path
from timing import print_header, print_machine_info, print_row, time_call, time_contenders

import sgdjax

KEY = jax.random.key(0)
OBJECTIVE_TOLERANCE = 1e-6  # relative, at each point of a path
CURVES = {
    "decay": (lambda w, t, xp=jnp: w[0] * xp.exp(-w[1] * t) + w[2], [3.0, 0.8, 1.0], [1.0, 1.0, 0.0], 10),
    "dose-response": (
        lambda w, t, xp=jnp: w[0] / (1 + xp.exp(w[1] * (w[2] - t))),
        [2.0, 2.0, 2.5],
        [1.0, 1.0, 2.0],
        24,
    ),
}


def time_curve_fits(name, rng, options):
    model, typical_params, start, point_count = CURVES[name]
    curve_count = int(4000 * rng.uniform(0.9, 1.1))
    t = np.linspace(0, 5, point_count)
    start = np.array(start)
    true_params = typical_params * rng.lognormal(0, 0.2, (curve_count, len(start)))
    ys = np.array([model(w, t, np) for w in true_params]) + 0.05 * rng.standard_normal((curve_count, point_count))

    def fit_curve(y):
        return sgdjax.minimize(sgdjax.LeastSquares(model), start, (t, y)).params

    def compute_residuals(w, y):
        return model(w, t, np) - y

    calls = {
        "ours": lambda: sgdjax.sweep(fit_curve, y=ys),
        "peer": lambda: [scipy.optimize.leastsq(compute_residuals, start, (y,))[0] for y in ys],
    }
    first_seconds, warm_seconds, results = time_contenders(calls, options.repeats)
    sgdjax_losses, peer_losses = (
        np.sum([compute_residuals(w, y) ** 2 for w, y in zip(np.asarray(ws), ys, strict=True)], 1)
        for ws in results.values()
    )
    worse_count = np.sum(~(sgdjax_losses <= 1.001 * peer_losses))
    return warm_seconds, f"first call {first_seconds['ours']:.1f} s; {worse_count} of {curve_count} fits worse"


def time_lasso_path(row_count, column_count, density, rng, options):
    """100 strengths down to 1/100 of the largest. The peer uses the loosest tolerance that is accurate enough."""
    row_count, column_count = (int(n * rng.uniform(0.95, 1.05)) for n in (row_count, column_count))
    if density:
        x = scipy.sparse.random_array(
            (row_count, column_count), density=density, rng=rng, data_sampler=rng.standard_normal
        )
    else:
        x = rng.standard_normal((row_count, column_count)) + rng.standard_normal((row_count, 1)) / 2
    y = x[:, :20] @ np.ones(20) if not density else x.tocsc()[:, :200] @ np.ones(200)
    y += 0.3 * y.std() * rng.standard_normal(row_count)
    x, column_major_x = (x.tocsr(), x.tocsc()) if density else (x, np.asfortranarray(x))
    strengths = np.abs(x.T @ y).max() / row_count * np.geomspace(1, 0.01, 100)

    def compute_objectives(ws):
        return np.mean((x @ ws.T - y[:, None]) ** 2, 0) / 2 + strengths * np.abs(ws).sum(1)

    def solve_at_strength(w, strength):
        w = sgdjax.minimize(sgdjax.Penalized(sgdjax.Linear(optax.l2_loss), sgdjax.L1(strength)), w, (x, y)).params
        return w, w

    def run_peer(tol):
        return lasso_path(column_major_x, y, alphas=strengths, tol=tol, max_iter=10**5)[1].T

    with jax.enable_x64(True):
        ours = jax.jit(lambda strengths: jax.lax.scan(solve_at_strength, jnp.zeros(column_count), strengths)[1])
        first_seconds, path = time_call(lambda: ours(strengths))
        min_objectives = np.minimum(compute_objectives(np.asarray(path)), compute_objectives(run_peer(1e-8)))

        def compute_max_excess(path):
            return np.max(compute_objectives(np.asarray(path)) / min_objectives - 1)

        tolerance = next(
            tol
            for tol in 10.0 ** -np.arange(3, 9)
            if compute_max_excess(run_peer(tol)) <= OBJECTIVE_TOLERANCE or tol < 2e-8
        )
        warm_seconds = time_contenders(
            {"ours": lambda: ours(strengths), "peer": lambda: run_peer(tolerance)}, options.repeats
        )[1]
    return (
        warm_seconds,
        f"first call {first_seconds:.1f} s; our excess {compute_max_excess(path):.0e}; the peer's tol {tolerance:.0e}",
    )


def time_varying_row_counts(method, rng, options):
    """Fits 30 datasets of different lengths. The peer time is that of the first fit, including compilation."""
    objective = sgdjax.Linear(optax.sigmoid_binary_cross_entropy)
    budget = {} if method is None else dict(epochs=10)

    def time_fit(row_count, column_count):
        x = rng.standard_normal((row_count, column_count))
        data = x, 1.0 * (x[:, 0] + rng.logistic(size=row_count) > 0)
        return time_call(lambda: sgdjax.minimize(objective, np.zeros(column_count), data, method, key=KEY, **budget))[0]

    time_fit(100, 3)  # excludes JAX start-up from the timings
    times = [time_fit(row_count, 5) for row_count in rng.choice(np.arange(50, 1000), 30, replace=False)]
    return {"ours": sum(times), "peer": times[0]}, f"{sum(times) / times[0]:.1f} first calls"


FIRST_CALL = """
import time, jax, numpy as np, optax, sgdjax
rng = np.random.default_rng({})
x = rng.standard_normal((100_000, 50))
y, key = 1.0 * (x[:, 0] + rng.logistic(size=len(x)) > 0), jax.random.key(0)
start_time = time.perf_counter()
sgdjax.minimize(sgdjax.Linear(optax.sigmoid_binary_cross_entropy), np.zeros(50), (x, y), key=key)
print(time.perf_counter() - start_time)
"""


def time_first_call(rng, options):
    checkout_directories = {"ours": pathlib.Path(sgdjax.__file__).parents[1], "peer": options.against}
    command = [sys.executable, "-c", FIRST_CALL.format(options.seed)]
    rounds = [
        {
            contender: float(subprocess.check_output(command, cwd=directory))
            for contender, directory in checkout_directories.items()
        }
        for _ in range(options.repeats)
    ]
    return {
        contender: statistics.median(timings[contender] for timings in rounds) for contender in checkout_directories
    }, ""


def time_callbacks(quantity, rng, options):
    """The peer is a Python loop over a jitted step, with the same callback."""
    row_count = int(2000 * rng.uniform(0.9, 1.1))
    step_count = 20_000
    x = rng.standard_normal((row_count, 10)).astype(np.float32)
    data = (jnp.asarray(x), jnp.asarray(x[:, 0] + x[:, 1] ** 2))
    start = jnp.zeros(10)

    def compute_loss(w, row):
        return (row[0] @ w - row[1]) ** 2

    @jax.jit
    def apply_step(w, i):
        value, gradient = jax.value_and_grad(compute_loss)(w, (data[0][i], data[1][i]))
        return w - 0.01 * gradient, value

    def run_peer():
        w = start
        values = []
        for i in np.concatenate([rng.permutation(row_count) for _ in range(step_count // row_count + 1)])[:step_count]:
            w, value = apply_step(w, i)
            values.append(float(value) if quantity == "loss" else np.asarray(w))
        return values

    def run_sgdjax():
        values = []
        read_value = (
            (lambda r: float(r.history.batch_loss[-1])) if quantity == "loss" else (lambda r: np.asarray(r.params))
        )
        record = sgdjax.Record(every=1, callback=lambda result: values.append(read_value(result)))
        sgdjax.minimize(compute_loss, start, data, sgdjax.SGD(0.01), key=KEY, steps=step_count, record=record)
        return values

    _, warm_seconds, results = time_contenders(
        {"ours": lambda: len(run_sgdjax()), "peer": lambda: len(run_peer())}, options.repeats
    )
    return warm_seconds, f"{results['ours']} and {results['peer']} calls"


JOBS = {
    **{f"curves, {name}": functools.partial(time_curve_fits, name) for name in CURVES},
    "lasso path, 2,000 x 100": functools.partial(time_lasso_path, 2000, 100, 0),
    "lasso path, 200 x 2,000": functools.partial(time_lasso_path, 200, 2000, 0),
    "lasso path, sparse 2,000 x 20,000": functools.partial(time_lasso_path, 2000, 20_000, 0.005),
    "30 tables, Auto": functools.partial(time_varying_row_counts, None),
    "30 tables, SGD": functools.partial(time_varying_row_counts, sgdjax.SGD(0.05)),
    "30 tables, SAGA": functools.partial(time_varying_row_counts, sgdjax.SAGA()),
    "30 tables, Adam": functools.partial(time_varying_row_counts, optax.adam(0.01)),
    "first call of Auto": time_first_call,
    **{f"callback that reads the {part}": functools.partial(time_callbacks, part) for part in ("loss", "parameters")},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="", help="run the jobs whose name contains this text")
    parser.add_argument("--against", metavar="CHECKOUT_DIRECTORY")
    options = parser.parse_args()
    warnings.simplefilter("ignore", RuntimeWarning)  # the peers' overflows
    print_machine_info()
    print_header("Job", "sgdjax, s", "peer, s", "speed-up", "")
    for name, job in JOBS.items():
        if options.only in name and (options.against or job is not time_first_call):
            times, note = job(np.random.default_rng(options.seed), options)
            print_row(
                name, f"{times['ours']:.3f}", f"{times['peer']:.3f}", f"{times['peer'] / times['ours']:.2f}", note
            )


if __name__ == "__main__":
    main()
