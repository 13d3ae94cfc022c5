"""Measures the coverage of confidence intervals, for the minimiser and for one pass of averaged SGD."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import sgdjax

TRUE_WEIGHTS = np.array([1.0, -0.5, 0.0])
LEVELS = np.array([0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99])
LOGISTIC = sgdjax.Linear(optax.sigmoid_binary_cross_entropy)
ONE_PASS = dict(method=sgdjax.Averaged(sgdjax.SGD(sgdjax.InverseTime(1.0, power=0.55))), epochs=1, batch_size=1)


def compute_coverage(options, run_count, row_count):
    """Returns the fraction of intervals that contain the true weight, per level. A rejected fit counts as a miss."""

    def run_experiment(key):
        x_key, y_key, run_key = jax.random.split(key, 3)
        x = jax.random.normal(x_key, (row_count, len(TRUE_WEIGHTS)))
        data = x, jax.random.bernoulli(y_key, jax.nn.sigmoid(x @ TRUE_WEIGHTS))
        fit = sgdjax.minimize(LOGISTIC, jnp.zeros(len(TRUE_WEIGHTS)), data, key=run_key, **options)
        return sgdjax.uncertainty(LOGISTIC, fit.params, data)

    reports = sgdjax.sweep(run_experiment, key=jax.random.split(jax.random.key(0), run_count))
    intervals = np.array([reports.interval(level) for level in LEVELS])
    return np.mean((intervals[:, 0] <= TRUE_WEIGHTS) & (intervals[:, 1] >= TRUE_WEIGHTS), (1, 2))


def main(run_count=2000, row_count=10_000):
    figure, ax = plt.subplots(figsize=(5, 4), layout="constrained")
    for label, options, marker in [("Auto", {}, "o"), ("one pass of averaged SGD", ONE_PASS, "x")]:
        coverage = compute_coverage(options, run_count, row_count)
        ax.plot(LEVELS, coverage, marker, label=label)
        print(f"{label}: {coverage[-2]:.1%} of the 95% intervals contain the true weight")
    ax.axline((0.5, 0.5), slope=1, color="grey", linewidth=1)
    ax.set(title="Intervals of a logistic regression", xlabel="stated level", ylabel="share that cover the truth")
    ax.legend()
    return figure


if __name__ == "__main__":
    main().savefig("intervals.png")
