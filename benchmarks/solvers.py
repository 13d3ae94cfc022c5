"""Warm time to 1e-6 of the optimum of L2-penalised logistic regression, and the speed of sparse SGD.

python benchmarks/solvers.py [DATA_DIRECTORY] [--seed 0] [--repeats 3] [--only a9a]

Each contender gets its smallest sufficient budget. DATA_DIRECTORY adds a9a. cyanure is included if it is installed.
"""

import argparse
import importlib.util
import warnings

import datasets
import jax
import numpy as np
import optax
import peers
import scipy.sparse
from sklearn.linear_model import LogisticRegression
from timing import print_header, print_machine_info, print_row, time_call, time_contenders

import sgdjax

KEY = jax.random.key(0)
LOGISTIC = sgdjax.Linear(optax.sigmoid_binary_cross_entropy)
TIMEOUT_SECONDS = 15
PEERS = ("lbfgs", "liblinear", "newton-cholesky", "saga", "cyanure")


def iterate_datasets(rng, data_directory):
    """Yields (name, factory) for independent (well-conditioned) and correlated columns, and for a9a."""
    for d in (50, 300, 1000):
        for kind, correlation in [("independent", 0), ("correlated", 0.9)]:

            def create_dataset(
                d=d, correlation=correlation, n=int(1e5 * rng.uniform(0.95, 1.05)), seed=rng.integers(2**32)
            ):
                rng = np.random.default_rng(seed)
                x = rng.standard_normal((d, n))
                for j in range(1, d):
                    x[j] = correlation * x[j - 1] + np.sqrt(1 - correlation**2) * x[j]
                x = np.ascontiguousarray(x.T)
                return x, 1.0 * (x @ rng.standard_normal(d) * 2 / np.sqrt(d) + rng.logistic(size=n) > 0)

            yield f"{kind}, d={d}", create_dataset
    if data_directory:
        x, y = datasets.read_libsvm(data_directory, "a9a")
        x.indices = x.indices.astype(np.int32)
        x.indptr = x.indptr.astype(np.int32)
        yield "a9a, dense", lambda: (x.toarray(), y)
        yield "a9a, sparse", lambda: (x, y)


def create_solvers(x, y):
    """Returns {name: function from an iteration budget to weights}. All receive the data as NumPy or SciPy arrays."""
    objective = sgdjax.Penalized(LOGISTIC, sgdjax.L2(1 / len(y)))
    start = np.zeros(x.shape[1])
    solvers = {"Auto": lambda budget: sgdjax.minimize(objective, start, (x, y), key=KEY, epochs=budget).params}
    for name in ("lbfgs", "liblinear", "newton-cholesky", "saga"):
        settings = dict(solver=name, fit_intercept=False, tol=1e-14, random_state=0)
        solvers[name] = lambda budget, s=settings: LogisticRegression(max_iter=budget, **s).fit(x, y).coef_[0]
    if importlib.util.find_spec("cyanure"):
        from cyanure.estimators import Classifier

        settings = dict(
            loss="logistic", penalty="l2", lambda_1=1 / len(y), fit_intercept=False, verbose=False, tol=1e-14
        )

        def fit_cyanure(budget):
            return Classifier(max_iter=budget, duality_gap_interval=10**6, **settings).fit(x, y)

        solvers["cyanure"] = lambda budget: np.ravel(fit_cyanure(budget).get_weights())
    return solvers


def find_min_budget(solve, is_accurate):
    """Doubles the budget, then bisects. Returns (budget, seconds); the budget is None on timeout."""
    high = 2
    while True:
        elapsed, w = time_call(lambda high=high: solve(high))
        if is_accurate(w):
            break
        if elapsed > TIMEOUT_SECONDS / 2 and high > 2:
            return None, elapsed
        high *= 2
    low = high // 2 if high > 2 else 0
    while high - low > max(1, high // 16):
        middle = (low + high) // 2
        low, high = (low, middle) if is_accurate(solve(middle)) else (middle, high)
    return high, elapsed


def time_to_optimum(name, x, y, repeats):
    def compute_loss(w):
        return np.mean(np.logaddexp(0, x @ w) - y * (x @ w)) + w @ w / (2 * len(y))

    solvers = create_solvers(x, y)
    first_seconds, params = time_call(lambda: solvers["Auto"](None))
    min_loss = min(compute_loss(np.asarray(params)), compute_loss(solvers["lbfgs"](300)))
    budgets = {
        contender: find_min_budget(solve, lambda w: compute_loss(np.asarray(w)) <= min_loss * (1 + 1e-6))
        for contender, solve in solvers.items()
    }
    calls = {
        contender: lambda contender=contender, budget=budget: solvers[contender](budget)
        for contender, (budget, _) in budgets.items()
        if budget
    }
    on_device = x if scipy.sparse.issparse(x) else jax.device_put(x)
    calls["JAX"] = lambda solve=create_solvers(on_device, y)["Auto"]: solve(budgets["Auto"][0])
    warm_seconds = time_contenders(calls | {"default": lambda: solvers["Auto"](None)}, repeats)[1]

    def format_ratio(contender):
        return (
            f"{warm_seconds[contender] / warm_seconds['Auto']:.1f}"
            if contender in warm_seconds
            else f">{budgets[contender][1] / warm_seconds['Auto']:.0f}"
        )

    times = [f"{warm_seconds[contender]:.3f}" for contender in ("Auto", "JAX", "default")]
    print_row(
        name,
        *times,
        f"{first_seconds:.1f}",
        *(format_ratio(contender) if contender in solvers else "" for contender in PEERS),
    )


def time_sparse_sgd(rng, repeats):
    print_header("Sparse SGD, 50 non-zeros a row on average", "ns a step", "scikit-learn", "speed-up", "first call, s")
    n = int(1e5 * rng.uniform(0.95, 1.05))
    epochs = 10
    step_size = 0.1
    row_pointers = np.append(0, np.maximum(1, rng.lognormal(3.5, 0.9, n).astype(int)).cumsum()).astype(np.int32)
    for d, dtype, penalty in [
        (50_000, np.float32, None),
        (50_000, np.float64, "l2"),
        (50_000, np.float64, "l1"),
        (10**6, np.float32, "l2"),
    ]:
        entries = (
            (rng.standard_normal(row_pointers[-1]) / 7).astype(dtype),
            rng.integers(0, d, row_pointers[-1], np.int32),
            row_pointers.copy(),
        )
        x = scipy.sparse.csr_matrix(entries, (n, d))
        x.sum_duplicates()
        y = (x @ rng.standard_normal(d) + rng.logistic(size=n) > 0).astype(dtype)
        objective = sgdjax.Penalized(LOGISTIC, getattr(sgdjax, penalty.upper())(1e-6)) if penalty else LOGISTIC
        problem = (objective, np.zeros(d, dtype), (x, y), sgdjax.SGD(step_size))
        options = dict(penalty=penalty, alpha=1e-6)
        calls = {
            "ours": lambda problem=problem: sgdjax.minimize(*problem, key=KEY, epochs=epochs).params,
            "peer": lambda x=x, y=y, o=options: peers.fit_sklearn_sgd("logistic", x, y, step_size, epochs, **o),
        }
        with jax.enable_x64(dtype == np.float64):
            first_seconds, warm_seconds, results = time_contenders(calls, repeats)
            losses = [float(sgdjax.evaluate(objective, w, (x, y))) for w in results.values()]
        if max(losses) > 1.02 * min(losses):
            raise SystemExit(f"Final losses differ by more than 2%: {losses}")
        step_nanoseconds = [f"{time / (n * epochs) * 1e9:.0f}" for time in warm_seconds.values()]
        print_row(
            f"d={d:,}, {dtype.__name__}, {penalty or 'no penalty'}",
            *step_nanoseconds,
            f"{warm_seconds['peer'] / warm_seconds['ours']:.2f}",
            f"{first_seconds['ours']:.1f}",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", metavar="DATA_DIRECTORY", nargs="?")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="", help="run the cases whose name contains this text")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")  # every contender is deliberately stopped by its budget
    print_machine_info()
    print_header(
        "Seconds; peers as multiples of Auto", "Auto", "from JAX arrays", "to convergence", "first call", *PEERS
    )
    for name, create_dataset in iterate_datasets(np.random.default_rng(options.seed), options.data_directory):
        if options.only in name:
            time_to_optimum(name, *create_dataset(), options.repeats)
    if options.only in "sparse SGD":
        print()
        time_sparse_sgd(np.random.default_rng(options.seed), options.repeats)


if __name__ == "__main__":
    main()
