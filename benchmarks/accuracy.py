"""Accuracy of `minimize` with default settings on public data.

python benchmarks/accuracy.py DATA_DIRECTORY [--only nist]
"""

import argparse
import warnings

import datasets
import jax
import jax.numpy as jnp
import numpy as np
import optax
import problems
from scipy import optimize
from sklearn import linear_model
from sklearn.datasets import load_digits
from timing import print_header, print_machine_info, print_row, time_contenders

import sgdjax
from sgdjax import L2, LeastSquares, Linear, Penalized

KEY = jax.random.key(0)


def count_correct_digits(actual, certified):
    return float(-np.log10(max(np.max(np.abs(np.asarray(actual) / certified - 1)), 1e-11)))


def report_standard_errors(data_directory):
    print_header("NIST", "digits of the standard deviations")
    nonlinear_problems = [
        (name, LeastSquares(model), data, *rest)
        for name, model, data, _, *rest in datasets.read_nist_nonlinear(data_directory)
    ]
    linear_problems = [
        (name, LeastSquares(lambda w, x: x @ w), *rest) for name, *rest in datasets.read_nist_linear(data_directory)
    ]
    for name, objective, data, certified, deviations in nonlinear_problems + linear_problems:
        if deviations.all():  # they are 0 for an exact fit
            params = sgdjax.minimize(objective, certified, data).params  # the certified values are rounded
            print_row(
                name,
                f"{count_correct_digits(sgdjax.uncertainty(objective, params, data).standard_error, deviations):.1f}",
            )


def report_nist(data_directory):
    print_header("NIST nonlinear", "digits from start 1", "digits from start 2", "as a bare loss")
    solved_counts = np.zeros(2, int)
    for name, model, data, starts, certified, _ in datasets.read_nist_nonlinear(data_directory):
        forms = LeastSquares(model), lambda b, row, model=model: (model(b, row[0]) - row[1]) ** 2
        fits = [sgdjax.minimize(form, start, data, key=KEY) for form in forms for start in starts]
        digit_counts = [count_correct_digits(fit.params, certified) for fit in fits]
        solved_counts += (np.reshape(digit_counts, (2, 2)) >= 6).sum(1)
        cells = [
            f"{digit_count:.1f} ({fit.status.name.lower()}, {fit.state.step} epochs)"
            for digit_count, fit in zip(digit_counts, fits, strict=True)
        ]
        print_row(name, *cells[:2], "; ".join(cells[2:]))
    print(f"\nRuns with 6 digits: {solved_counts[0]} of 36 as LeastSquares, {solved_counts[1]} as a bare loss.\n")
    print_header("NIST linear", "digits as LeastSquares", "digits as Linear")
    for name, data, certified, _ in datasets.read_nist_linear(data_directory):
        forms = LeastSquares(lambda w, x: x @ w), Linear(optax.squared_error)
        fits = [sgdjax.minimize(form, np.zeros(len(certified)), data, key=KEY) for form in forms]
        print_row(
            name, *(f"{count_correct_digits(fit.params, certified):.1f} ({fit.status.name.lower()})" for fit in fits)
        )


def report_convergence(name, objective, start, data, peer_params, tolerance=1e-6):
    """The reference loss is the lower of sgdjax's and an independent solver's, both evaluated in float64."""
    fit = sgdjax.minimize(objective, start, data, key=KEY, record=sgdjax.Record(lambda w: w))
    with jax.enable_x64(True):

        def compute_objective(w):
            return sgdjax.evaluate(objective, jax.tree.map(lambda x: jnp.asarray(x, float), w), data)

        losses = np.asarray(jax.lax.map(compute_objective, fit.history.values))
        peer_loss = float(compute_objective(peer_params))
    min_loss = min(losses[-1], peer_loss)
    is_within_tolerance = losses <= min_loss + tolerance * abs(min_loss)
    passes = f"{fit.history.passes[is_within_tolerance.argmax()]:.0f}" if is_within_tolerance.any() else "never"
    print_row(
        name,
        passes,
        f"{fit.history.passes[-1]:.0f}",
        f"{(losses[-1] - peer_loss) / abs(peer_loss):.0e}",
        fit.status.name,
    )


def print_convergence_header(title):
    print_header(title, "passes to the target", "passes in all", "loss above the peer's", "status")


def report_classification(data_directory):
    print_convergence_header("L2 = 1/N, to 1e-6")
    x, y = datasets.read_housing(data_directory)
    ridge = linear_model.Ridge(0.5, solver="svd").fit(x, y)
    objective = Penalized(Linear(optax.squared_error), L2(1 / len(y)))
    peer_params = (ridge.coef_, ridge.intercept_)
    report_convergence("raw housing", objective, (np.zeros(8), 0.0), (x, y), peer_params)
    with jax.enable_x64(False):
        report_convergence("raw housing, float32, to 1e-4", objective, (np.zeros(8), 0.0), (x, y), peer_params, 1e-4)
    for name in ("a9a", "agaricus.train", "heart_scale", "sofia_demo.train", "mnist"):
        x, y = datasets.read_mnist(data_directory) if name == "mnist" else datasets.read_libsvm(data_directory, name)
        peer = linear_model.LogisticRegression(solver="newton-cg", tol=1e-10, max_iter=999).fit(x, y)
        peer_params = peer.coef_.T.squeeze(), peer.intercept_.squeeze()
        fn = optax.softmax_cross_entropy_with_integer_labels if name == "mnist" else optax.sigmoid_binary_cross_entropy
        report_convergence(
            name, Penalized(Linear(fn), L2(1 / len(y))), jax.tree.map(np.zeros_like, peer_params), (x, y), peer_params
        )


def minimize_whitened(fn, x, y):
    """SciPy's L-BFGS on orthonormal columns."""
    u, s, vt = np.linalg.svd(x, full_matrices=False)
    rank_mask = s > 1e-12 * s[0]
    whitening = vt[rank_mask].T / s[rank_mask] * np.sqrt(len(y))
    objective = jax.jit(jax.value_and_grad(lambda v, u: fn(u @ v, y).mean()))
    options = dict(ftol=1e-16, gtol=1e-12, maxiter=5000)
    columns = jnp.asarray(u[:, rank_mask] * np.sqrt(len(y)))
    return (
        whitening
        @ optimize.minimize(objective, np.zeros(rank_mask.sum()), columns, "L-BFGS-B", True, options=options).x
    )


def report_bare_losses(data_directory):
    print_convergence_header("Bare losses on raw housing, to 1e-6")
    x, y = datasets.read_housing(data_directory)
    features = np.c_[x, np.ones(len(y))]
    ill_conditioned_features = np.c_[features, x[:, 2] + 2 * x[:, 7], np.full(len(y), 7.0)]
    ill_conditioned_features[0, 5] *= 550  # a population that gives this row a leverage of 0.7
    for kind, fn, target in [
        ("squared", optax.squared_error, y),
        ("logistic", optax.sigmoid_binary_cross_entropy, 1.0 * (y > 2e5)),
        ("Poisson", lambda z, y: jnp.exp(z) - y * z, np.round(y / 1e4)),
        ("Huber, δ=1", optax.huber_loss, y),
        ("Huber, δ=5e4", lambda z, y: optax.huber_loss(z, y, delta=5e4), y),
    ]:
        for name, matrix in [("", features), (", collinear, with leverage", ill_conditioned_features)]:

            def compute_loss(w, row, fn=fn):
                return fn(row[0] @ w, row[1])

            report_convergence(
                kind + name,
                compute_loss,
                np.zeros(matrix.shape[1]),
                (matrix, target),
                minimize_whitened(fn, matrix, target),
            )


def report_lasso(data_directory):
    print_header("Against coordinate descent", "largest difference / largest weight", "same zeros", "passes", "status")
    a9a = datasets.read_libsvm(data_directory, "a9a")
    text = datasets.read_libsvm(data_directory, "sofia_demo.train")
    for name, (x, y), alpha, l1_ratio in [
        ("lasso, raw housing", datasets.read_housing(data_directory), 1e5, 1.0),
        ("lasso, a9a", a9a, 3e-3, 1.0),
        ("elastic net, a9a", a9a, 1e-3, 0.5),
        ("elastic net, sparse text", text, 1e-2, 0.5),
    ]:
        if hasattr(x, "indices"):
            x.indices = x.indices.astype(np.int32)
            x.indptr = x.indptr.astype(np.int32)
        peer = linear_model.ElasticNet(alpha, l1_ratio=l1_ratio, tol=1e-12, max_iter=10**5).fit(x, y).coef_
        objective = Penalized(Linear(optax.l2_loss), sgdjax.ElasticNet(alpha * l1_ratio, alpha * (1 - l1_ratio)))
        fit = sgdjax.minimize(objective, (np.zeros(x.shape[1]), 0.0), (x, y), key=KEY)
        w = np.asarray(fit.params[0])
        zeros = f"{np.array_equal(w == 0, peer == 0)} ({np.sum(peer == 0)})"
        print_row(
            name,
            f"{np.abs(w - peer).max() / np.abs(peer).max():.0e}",
            zeros,
            f"{fit.history.passes[-1]:.0f}",
            fit.status.name,
        )


def report_network(_):
    print_header("MLP 64-32-10 on digits, float32", "seconds", "Auto's loss", "Adam's seconds", "Adam's loss")
    x, y = load_digits(return_X_y=True)
    with jax.enable_x64(False):
        start = problems.init_mlp_params(np.random.default_rng(0), (64, 32, 10), np.float32)
        data = (x / 16, y)

        def compute_loss(w, row):
            return optax.softmax_cross_entropy_with_integer_labels(problems.apply_mlp(w, row[0]), row[1])

        def create_call(*method, **budget):
            return lambda: sgdjax.minimize(compute_loss, start, data, *method, key=KEY, **budget).params

        for epochs in (30, 100, None):
            warm_seconds = time_contenders(
                {"auto": create_call(epochs=epochs), "adam": create_call(optax.adam(1e-3), epochs=200)}, 3
            )[1]
            equal_time_epochs = int(np.ceil(200 * warm_seconds["auto"] / warm_seconds["adam"]))
            _, warm_seconds, final_params = time_contenders(
                {"auto": create_call(epochs=epochs), "adam": create_call(optax.adam(1e-3), epochs=equal_time_epochs)}, 3
            )
            cells = [
                (f"{warm_seconds[name]:.2f}", f"{sgdjax.evaluate(compute_loss, final_params[name], data):.1e}")
                for name in final_params
            ]
            print_row(f"epochs={epochs}", *cells[0], *cells[1])


def main():
    sections = dict(
        nist=report_nist,
        errors=report_standard_errors,
        classification=report_classification,
        bare=report_bare_losses,
        lasso=report_lasso,
        network=report_network,
    )
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", metavar="DATA_DIRECTORY")
    parser.add_argument("--only", choices=sections, nargs="*", default=sections)
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore", sgdjax.ConvergenceWarning)  # the tables show the status
    print_machine_info()
    for name in options.only:
        sections[name](options.data_directory)
        print()


if __name__ == "__main__":
    main()
