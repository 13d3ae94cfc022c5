"""Round-to-nearest drops small updates, so a bfloat16 loop stalls. A float32 copy or stochastic rounding does not."""

import jax
import jax.numpy as jnp
import numpy as np

import sgdjax
from sgdjax import plot, theory

STEP_SIZE = 0.01


def compute_loss(w, target):
    return (w.astype(jnp.float32) - target) ** 2 / 2


def main(run_count=200, step_count=3000):
    target = np.array([1.001])
    k = theory.log_steps(step_count)
    record = sgdjax.Record(lambda w: compute_loss(w, target[0]), at=k)

    def compute_errors(dtype, method):
        def run_fit(key):
            return sgdjax.minimize(compute_loss, dtype(0), target, method, key=key, steps=step_count, record=record)

        return sgdjax.sweep(lambda key: run_fit(key).history.values, key=jax.random.split(jax.random.key(0), run_count))

    w = np.float32(0)
    naive_errors = []
    for _ in range(step_count):  # SGD with w rounded to the nearest bfloat16 after each step
        w = np.float32(jnp.bfloat16.dtype.type(w - STEP_SIZE * (w - target[0])))
        naive_errors.append((w - target[0]) ** 2 / 2)

    sgd = sgdjax.SGD(STEP_SIZE)
    ax = plot.convergence(k, np.take(naive_errors, k - 1), label="bfloat16, rounded to nearest")
    plot.convergence(
        k, compute_errors(jnp.bfloat16, sgdjax.StochasticRounding(sgd)), label="bfloat16, StochasticRounding", ax=ax
    )
    plot.convergence(k, compute_errors(jnp.bfloat16, sgd), label="bfloat16 with a float32 copy (the default)", ax=ax)
    plot.convergence(k, compute_errors(jnp.float32, sgd), label="float32", ax=ax)
    ax.set(title="Descent to a target that bfloat16 cannot hold", ylabel="loss")
    return ax.figure


if __name__ == "__main__":
    main().savefig("low_precision.png")
