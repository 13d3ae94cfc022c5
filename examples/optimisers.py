"""SGD, momentum and Adam fit a damped sine. Each is swept over step sizes and plotted at the best one."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import sgdjax
from sgdjax import plot, theory

METHODS = {"SGD": sgdjax.SGD, "momentum": lambda rate: optax.sgd(rate, momentum=0.9), "Adam": optax.adam}


def predict_signal(params, t):
    amplitude, decay, frequency = params
    return amplitude * jnp.exp(-decay * t) * jnp.sin(frequency * t)


def main(run_count=50, step_count=3000):
    t = np.linspace(0, 6, 512)
    data = t, predict_signal([5.0, 0.4, 2.0], t) + 0.2 * np.random.default_rng(0).normal(size=len(t))
    objective = sgdjax.LeastSquares(predict_signal)
    start = np.array([1.0, 1.0, 1.5])
    rates = np.logspace(-4, 0, 13)
    keys = jax.random.split(jax.random.key(0), run_count)
    k = theory.log_steps(step_count)
    record = sgdjax.Record(lambda w: sgdjax.evaluate(objective, w, data), at=k)
    figure, (left_ax, right_ax) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")

    for name, create_method in METHODS.items():

        def run_fit(key, rate, create_method=create_method):
            fit = sgdjax.minimize(
                objective, start, data, create_method(rate), key=key, steps=step_count, batch_size=8, record=record
            )
            return fit.history.values, sgdjax.evaluate(objective, fit.params, data)

        curves, final_losses = sgdjax.sweep(run_fit, key=keys, rate=rates)
        best_index = np.nanargmin(final_losses.mean(0))
        plot.step_size_sweep(rates, final_losses, label=name, ax=left_ax)
        plot.convergence(k, curves[:, best_index], label=f"{name}, step size {rates[best_index]:.1g}", ax=right_ax)
    right_ax.set_ylabel("loss")
    return figure


if __name__ == "__main__":
    main().savefig("optimisers.png")
