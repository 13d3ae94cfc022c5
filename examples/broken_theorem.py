"""Two failure modes of the step size schedule 1/(mk), and the shifted schedule that fixes the second.

If m is overestimated fivefold, the error decreases as k^(−0.4), not 1/k. Without projection, the first step sizes are
far too large for the direction of highest curvature, and the error grows by orders of magnitude before it decreases.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import sgdjax
from sgdjax import InverseTime, plot, theory


def compute_loss(w, example):
    curvatures, target = example
    return jnp.sum(curvatures * (w - target) ** 2) / 2


def main(run_count=500, step_count=100_000):
    data = np.tile([1.0, 20.0], (200, 1)), 1 + np.random.default_rng(0).normal(size=(200, 2)) * [1, 0.05]
    start = np.zeros(2)
    k = theory.log_steps(step_count, 70)
    constants = theory.constants(compute_loss, start, data)
    record = sgdjax.Record(lambda w: jnp.sum((w - constants.optimum) ** 2), at=k)

    def compute_errors(schedule, key):
        options = dict(steps=step_count, sampler=sgdjax.WithReplacement(), record=record)
        return sgdjax.minimize(compute_loss, start, data, sgdjax.SGD(schedule), key=key, **options).history.values

    schedules = [InverseTime(0.2 / constants.m), theory.theorem_schedule(constants), theory.shifted_schedule(constants)]
    overestimated_errors, theorem_errors, shifted_errors = sgdjax.sweep(
        compute_errors, schedule=schedules, key=jax.random.split(jax.random.key(0), run_count)
    )

    figure, (left_ax, right_ax) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    plot.convergence(k, overestimated_errors, label="1/(5mk)", slope=-0.4, ax=left_ax)
    plot.convergence(k, theorem_errors, label="1/(mk)", ax=right_ax)
    bound = theory.shifted_bound(constants, k, np.sum((start - constants.optimum) ** 2))
    plot.convergence(k, shifted_errors, label="2/(m(k + s))", bound=bound, slope=-1, ax=right_ax)
    left_ax.set(title="m overestimated", ylabel="E|w − w*|²")
    right_ax.set(title="Early blow-up at κ = 20, and its cure", ylabel="E|w − w*|²")
    return figure


if __name__ == "__main__":
    main().savefig("broken_theorem.png")
