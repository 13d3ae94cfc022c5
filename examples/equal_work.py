"""Gradient descent, SGD and minibatches for the same number of row gradients.

Small batches approach the minimiser first, and then stall at a noise floor. Gradient descent has no noise floor.
"""

import jax
import matplotlib.pyplot as plt
import numpy as np

import sgdjax
from sgdjax import plot, theory


def main(run_count=200, epochs=100):
    rng = np.random.default_rng(0)
    row_count = 1024
    x = rng.standard_normal((row_count, 2)) @ [[1, 0.6], [0, 0.5]]
    objective = sgdjax.LeastSquares(lambda w, x: x @ w)
    start = np.array([-2.0, 3.0])
    data = x, x @ [1, 1] + rng.normal(size=row_count)
    constants = theory.constants(objective, start, data)
    keys = jax.random.split(jax.random.key(0), run_count)
    stochastic_step_size = 1 / (2 * constants.L_max)
    figure, (left_ax, right_ax) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")

    for batch_size, step_size, label in [
        (1, stochastic_step_size, "SGD"),
        (32, stochastic_step_size, "batches of 32"),
        (row_count, 1 / constants.L, "descent"),
    ]:
        k = np.append(0, theory.log_steps(epochs * row_count // batch_size, 120))
        sampler = sgdjax.Cyclic() if batch_size == row_count else sgdjax.WithReplacement()
        options = dict(epochs=epochs, batch_size=batch_size, sampler=sampler, record=sgdjax.Record(lambda w: w, at=k))

        def compute_path(key, options=options, step_size=step_size):
            return sgdjax.minimize(objective, start, data, sgdjax.SGD(step_size), key=key, **options).history.values

        paths = np.asarray(sgdjax.sweep(compute_path, key=keys))
        floor = None if batch_size == row_count else theory.noise_floor(constants, step_size, batch_size=batch_size)
        plot.convergence(
            k[1:] * batch_size,
            np.sum((paths[:, 1:] - constants.optimum) ** 2, -1),
            label=label,
            bound=floor,
            ax=left_ax,
        )
        contour_fn = (lambda w: sgdjax.evaluate(objective, w, data)) if batch_size == 1 else None
        plot.path(contour_fn, paths[0], label=label, ax=right_ax)

    left_ax.set(
        xlabel="row gradients", ylabel="E|w − w*|²", ylim=(1e-5, 30), title="Dashed: the bound on the noise floor"
    )
    right_ax.set_title("One run of each")
    return figure


if __name__ == "__main__":
    main().savefig("equal_work.png")
