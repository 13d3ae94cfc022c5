"""Outcomes of Auto on common curve models from poor starting points.

python benchmarks/starts.py [--seed 0] [--each 80] [--only Hill] [--mode traced]

A quarter of the starts are all ones, and the rest are off by a random factor of about 4 in each parameter. SciPy, in
float64, finds the minimum loss from the true parameters. It also restarts from Auto's result, to distinguish a local
minimum from a false CONVERGED.
"""

import argparse
import collections
import warnings

import jax
import numpy as np
from jax.numpy import exp
from reference import modes
from scipy import optimize
from timing import print_header, print_machine_info, print_row

import sgdjax

TIMES = np.linspace(0.1, 5, 30)
MAX_LOSS_RATIO = 1.001
OUTCOMES = ("solved", "local minimum", "unsolved, and said so", "needless warning", "false CONVERGED")
CURVES = {
    "two exponentials": (lambda w, t: w[0] * exp(-w[1] * t) + w[2] * exp(-w[3] * t), [5, 2, 2, 0.3]),
    "rise and fall": (lambda w, t: w[0] * (exp(-w[1] * t) - exp(-w[2] * t)), [5, 0.4, 1.5]),
    "Hill": (lambda w, t: w[0] + (w[1] - w[0]) / (1 + (t / w[2]) ** w[3]), [1, 8, 2, 2]),
    "Michaelis-Menten": (lambda w, t: w[0] * t / (w[1] + t), [10, 4]),
    "logistic growth": (lambda w, t: w[0] / (1 + exp(w[1] * (w[2] - t))), [20, 1, 4]),
    "power law": (lambda w, t: w[0] * t ** w[1] + w[2], [3, 0.4, 2]),
    "Gaussian peak": (lambda w, t: w[0] * exp(-(((t - w[1]) / w[2]) ** 2)) + w[3], [4, 2.5, 1.5, 1]),
    "rational": (lambda w, t: (w[0] + w[1] * t) / (1 + w[2] * t + w[3] * t * t), [1, 3, 0.5, 0.3]),
    "Gompertz": (lambda w, t: w[0] * exp(-w[1] * exp(-w[2] * t)), [30, 4, 0.6]),
}


def iterate_outcomes(model, typical_params, options):
    """Yields the outcome of each problem, as `LeastSquares` and as a bare loss."""
    residuals = jax.jit(lambda w, y: model(w, TIMES) - y)
    rng = np.random.default_rng(options.seed)
    settings = dict(jac=jax.jit(jax.jacfwd(residuals)), x_scale="jac", ftol=1e-14, xtol=1e-14, gtol=1e-14, max_nfev=500)

    def minimize_with_scipy(w, y):
        return 2 * optimize.least_squares(residuals, w, args=(y,), **settings).cost

    for index in range(options.each):
        true_params = typical_params * rng.lognormal(0, 0.3, len(typical_params))
        y = np.array(model(true_params, TIMES))
        y += y.std() * 10 ** rng.uniform(-3, -1) * rng.standard_normal(len(y))
        start = true_params * rng.lognormal(0, 1.5, len(true_params)) if index % 4 else np.ones(len(true_params))
        for objective in (sgdjax.LeastSquares(model), lambda w, row: (model(w, row[0]) - row[1]) ** 2):
            fit = modes.minimize_in_mode(options.mode, objective, start, (TIMES, y))
            params = np.asarray(fit.params, float)
            loss = np.sum(residuals(params, y) ** 2)
            is_solved = loss <= MAX_LOSS_RATIO * minimize_with_scipy(true_params, y)
            if fit.status != sgdjax.Status.CONVERGED:
                yield OUTCOMES[3] if is_solved else OUTCOMES[2]
            else:
                yield (
                    OUTCOMES[0]
                    if is_solved
                    else OUTCOMES[1]
                    if loss <= MAX_LOSS_RATIO * minimize_with_scipy(params, y)
                    else OUTCOMES[4]
                )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--each", type=int, default=80, help="problems of each curve")
    parser.add_argument("--only", default="", help="run the curves whose name contains this text")
    parser.add_argument("--mode", choices=modes.MODES, default="eager")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    print_machine_info()
    print_header("Curve", *OUTCOMES)
    total_counts = collections.Counter()
    for name, (model, typical_params) in CURVES.items():
        if options.only in name:
            total_counts += (
                counts := collections.Counter(iterate_outcomes(model, np.array(typical_params, float), options))
            )
            print_row(name, *(counts[outcome] for outcome in OUTCOMES))
    print_row("All", *(total_counts[outcome] for outcome in OUTCOMES))


if __name__ == "__main__":
    main()
