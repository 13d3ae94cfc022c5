"""Times whole scripts in new processes, imports included, beside the same job in other libraries.

python benchmarks/scripts.py [--only Cox] [--repeats 3]

Each script prints a last line of numbers, on which the contenders must agree. A ratio above 1 means that sgdjax is
faster than the fastest peer. Bytecode is cached, and JAX's compilation cache is off.
"""

import argparse

import numpy as np
from timing import print_header, print_machine_info, print_row, run_python

AGREEMENT = 2e-3
CURVE_DATA = "t = np.linspace(0, 5, 50); y = 3 * np.exp(-0.7 * t) + 1 + 0.02 * rng.normal(size=50)"
COUNT_DATA = "X = rng.normal(size=(2000, 10)); y = 1.0 * rng.poisson(np.exp(0.1 * X.sum(1)))"
PATH_DATA = """
X = rng.normal(size=(20_000, 100)) + rng.normal(size=(20_000, 1))
y = 1.0 * (X[:, :10] @ rng.normal(0, 0.5, 10) + rng.logistic(size=len(X)) > 0)
strengths, folds = np.geomspace(0.1, 1e-4, 20), np.arange(len(X)) % 5
"""
SURVIVAL_DATA = """
import pandas as pd
X = rng.normal(size=(5000, 10))
times, died = np.ceil(50 * rng.exponential(np.exp(-0.2 * X.sum(1)))), 1.0 * (rng.random(5000) < 0.7)
"""
SEARCH = """
from sklearn.model_selection import GridSearchCV
print(GridSearchCV(model, grid).fit(X, y > 0).best_score_)
"""
JOBS = {
    "a curve with errors": (
        CURVE_DATA,
        {
            "sgdjax": """
import jax.numpy as jnp, sgdjax
loss = sgdjax.LeastSquares(lambda w, t: w[0] * jnp.exp(-w[1] * t) + w[2])
report = sgdjax.uncertainty(loss, sgdjax.minimize(loss, np.ones(3), (t, y)).params, (t, y))
print(report); print(*report.standard_error)
""",
            "lmfit": """
import lmfit
fit = lmfit.Model(lambda t, a, b, c: a * np.exp(-b * t) + c).fit(y, t=t, a=1, b=1, c=1)
print(fit.fit_report()); print(*(each.stderr for each in fit.params.values()))
""",
        },
    ),
    "a Poisson GLM with errors": (
        COUNT_DATA,
        {
            "sgdjax": """
import jax.numpy as jnp, sgdjax
loss = sgdjax.Linear(lambda z, y: jnp.exp(z) - y * z)
report = sgdjax.uncertainty(loss, sgdjax.minimize(loss, (np.zeros(10), 0.0), (X, y)).params, (X, y))
print(report); print(*report.standard_error[0])
""",
            "statsmodels": """
import statsmodels.api as sm
fit = sm.GLM(y, sm.add_constant(X), sm.families.Poisson()).fit(cov_type="HC0")
print(fit.summary()); print(*fit.bse[1:])
""",
        },
    ),
    "a grid search of 41 fits": (
        COUNT_DATA,
        {
            "sgdjax": """
from sgdjax.estimators import Classifier
model, grid = Classifier(penalty="l2"), {"alpha": 1 / 1600 / np.geomspace(1e-3, 10, 8)}"""
            + SEARCH,
            "scikit-learn": """
from sklearn.linear_model import LogisticRegression
model, grid = LogisticRegression(), {"C": np.geomspace(1e-3, 10, 8)}"""
            + SEARCH,
        },
    ),
    "an L1 logistic path, cross-validated": (
        PATH_DATA,
        {
            "sgdjax": """
import optax, sgdjax
loss, losses = sgdjax.Linear(optax.sigmoid_binary_cross_entropy), np.zeros(20)
for fold in range(5):
    w, train, test = np.zeros(100), (X[folds != fold], y[folds != fold]), (X[folds == fold], y[folds == fold])
    for index, strength in enumerate(strengths):
        w = sgdjax.minimize(sgdjax.Penalized(loss, sgdjax.L1(strength)), w, train).params
        losses[index] += sgdjax.evaluate(loss, w, test) / 5
print(*losses)
""",
            "scikit-learn": """
from sklearn import linear_model, model_selection
model = linear_model.LogisticRegressionCV(
    Cs=1 / strengths / 16_000, cv=model_selection.PredefinedSplit(folds), l1_ratios=[1], solver="liblinear",
    fit_intercept=False, scoring="neg_log_loss", use_legacy_attributes=False,
)
print(*-model.fit(X, y).scores_.mean(0)[0])
""",
            "glum": """
import glum
from sklearn.model_selection import PredefinedSplit
options = dict(family="binomial", l1_ratio=1, fit_intercept=False, cv=PredefinedSplit(folds))
print(*glum.GeneralizedLinearRegressorCV(alphas=strengths, **options).fit(X, y).deviance_path_.mean(0)[0] / 2)
""",
        },
    ),
    "a Cox model with errors": (
        SURVIVAL_DATA,
        {
            "sgdjax": """
import jax, jax.numpy as jnp, sgdjax
def compute_loss(w, table):
    x, died, time_rank, fraction = table
    z = x @ w - jax.lax.stop_gradient(jnp.max(x @ w))
    at_risk = jax.ops.segment_sum(jnp.exp(z), time_rank, len(z)).cumsum()[time_rank]
    tied = jax.ops.segment_sum(died * jnp.exp(z), time_rank, len(z))[time_rank]
    return jnp.mean(died * (jnp.log(at_risk - fraction * tied) - z))
ties = pd.Series(times).groupby([times, died])
data = X, died, np.unique(-times, return_inverse=True)[1], ties.cumcount() / ties.transform("size")
loss = sgdjax.TableLoss(compute_loss)
report = sgdjax.uncertainty(loss, sgdjax.minimize(loss, np.zeros(10), data).params, data)
print(report); print(*report.standard_error)
""",
            "lifelines": """
import lifelines
fit = lifelines.CoxPHFitter().fit(pd.DataFrame(X).assign(times=times, died=died), "times", "died")
print(fit.summary); print(*fit.standard_errors_)
""",
        },
    ),
}
IMPORT_SCRIPT = """
import time
start = time.perf_counter(); import jax, optax; middle = time.perf_counter(); import sgdjax
print(middle - start, time.perf_counter() - middle)
"""


def run_script(script):
    """Returns the elapsed seconds, and the numbers on the last line of the output."""
    seconds, output = run_python("-c", script)
    return seconds, np.array(output.splitlines()[-1].split(), float)


def time_job(name, repeats):
    data, contenders = JOBS[name]
    scripts = [f"import numpy as np; rng = np.random.default_rng(0)\n{data}\n{code}" for code in contenders.values()]
    actual, *all_expected = (run_script(script)[1] for script in scripts)  # this round also writes the bytecode
    for expected in all_expected:
        np.testing.assert_allclose(actual, expected, rtol=AGREEMENT)
    medians = np.median([[run_script(script)[0] for script in scripts] for _ in range(repeats)], 0)
    seconds = dict(zip(contenders, medians, strict=True))
    own_seconds = seconds.pop("sgdjax")
    peers = ", ".join(f"{peer} {elapsed:.2f}" for peer, elapsed in seconds.items())
    print_row(name, f"{own_seconds:.2f}", peers, f"{min(seconds.values()) / own_seconds:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default=[""], nargs="*", help="run the jobs whose name contains one of these")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print_machine_info()
    print_header("A whole script", "sgdjax, s", "peers, s", "ratio")
    for name in JOBS:
        if any(text in name for text in options.only):
            time_job(name, options.repeats)
    jax_seconds, own_seconds = np.median([run_script(IMPORT_SCRIPT)[1] for _ in range(options.repeats)], 0)
    print(f"\nImporting JAX and optax takes {jax_seconds:.2f} s, and sgdjax adds {own_seconds:.2f} s.")


if __name__ == "__main__":
    main()
