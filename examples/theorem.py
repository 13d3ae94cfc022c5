"""Projected SGD with steps 1/(mk) has E|w_k − w*|² ≤ M/(m²k). Plots the measured error and that bound."""

import jax
import jax.numpy as jnp
import numpy as np

import sgdjax
from sgdjax import plot, theory

DATA = np.array([[1.0, 0], [0, 1], [1, 1], [1, -2]]), np.array([1.0, 2, 2, 0])
RADIUS = 2.0


def main(run_count=2000, step_count=10_000):
    objective = sgdjax.LeastSquares(lambda w, x: x @ w)
    start = np.zeros(2)
    constants = theory.constants(objective, start, DATA, radius=RADIUS)
    print(constants)

    k = theory.log_steps(step_count)
    projected = sgdjax.Penalized(objective, sgdjax.Ball(RADIUS))
    method = sgdjax.SGD(theory.theorem_schedule(constants))
    record = sgdjax.Record(lambda w: jnp.sum((w - constants.optimum) ** 2), at=k)
    options = dict(steps=step_count, sampler=sgdjax.WithReplacement(), record=record)

    def compute_errors(key):
        return sgdjax.minimize(projected, start, DATA, method, key=key, **options).history.values

    errors = sgdjax.sweep(compute_errors, key=jax.random.split(jax.random.key(0), run_count))

    rate = theory.fit_rate(k[k >= step_count / 30], errors[:, k >= step_count / 30])
    print(f"Fitted slope: {rate.slope:.3f} ± {rate.standard_error:.3f}")
    ax = plot.convergence(k, errors, label="the mean", bound=theory.theorem_bound(constants, k), slope=-1)
    ax.set(title=f"Projected SGD with steps 1/(mk), {run_count:,} runs", ylabel="E|w − w*|²")
    return ax.figure


if __name__ == "__main__":
    main().savefig("theorem.png")
