"""Four samplers with the same decaying steps, over many seeds, beside their predicted rates.

Independent draws converge as 1/k, and importance sampling lowers only the constant. Visiting each row once an epoch,
in a new order or in one fixed order, gives at least 1/k².
"""

import jax
import jax.numpy as jnp
import numpy as np

import sgdjax
from sgdjax import plot, theory


def main(run_count=500, epochs=1000):
    rng = np.random.default_rng(0)
    row_count = 50
    x = rng.standard_normal((row_count, 2))
    y = x @ [1, 2] + rng.normal(size=row_count)
    objective = sgdjax.LeastSquares(lambda w, x: x @ w)
    start = np.zeros(2)
    data = (x, y)
    constants = theory.constants(objective, start, data)
    k = row_count * theory.log_steps(epochs)
    method = sgdjax.SGD(theory.shifted_schedule(constants))
    record = sgdjax.Record(lambda w: jnp.sum((w - constants.optimum) ** 2), at=k)

    def compute_errors(sampler):
        options = dict(epochs=epochs, sampler=sampler, record=record)

        def compute_run_errors(key):
            return sgdjax.minimize(objective, start, data, method, key=key, **options).history.values

        return sgdjax.sweep(compute_run_errors, key=jax.random.split(jax.random.key(0), run_count))

    # The variance at the minimiser is smallest if rows are sampled in proportion to their gradient norms there.
    gradient_norms = np.linalg.norm(x, axis=1) * np.abs(x @ constants.optimum - y)
    samplers = {
        "with replacement": (sgdjax.WithReplacement(), None),
        "importance sampling": (sgdjax.Weighted(gradient_norms + 0.1 * gradient_norms.mean()), -1),
        "shuffled once": (sgdjax.ShuffleOnce(), -2),
        "reshuffled": (sgdjax.Shuffle(), None),
    }
    ax = None
    for label, (sampler, slope) in samplers.items():
        ax = plot.convergence(k, compute_errors(sampler), label=label, slope=slope, ax=ax)
    ax.set(title="Error at the end of each epoch", ylabel="E|w − w*|²")
    return ax.figure


if __name__ == "__main__":
    main().savefig("samplers.png")
