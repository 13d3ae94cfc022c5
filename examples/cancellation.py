"""Why a smaller h does not give a more accurate finite difference.

A finite difference has two errors. The truncation error is O(h) for forward and O(h²) for central differences. The
rounding error grows as eps·|f|/h, by cancellation between two nearly equal values. Their sum is smallest near
h = √eps (forward) and h = ∛eps (central). Once 1 + h rounds to 1 the estimate is exactly 0, and the error is
|∇f| = 3.68976. The complex step has no subtraction, so its error does not grow as h decreases.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import sgdjax
from sgdjax import Scheme, plot


def compute_objective(x):
    return jnp.sin(x[0]) + x[2] * jnp.cos(x[1]) - 2 * x[1] + x[0] ** 2 + x[1] ** 2 + x[2] ** 2


def compute_analytic_gradient(x):
    return np.array([np.cos(x[0]) + 2 * x[0], -x[2] * np.sin(x[1]) - 2 + 2 * x[1], np.cos(x[1]) + 2 * x[2]])


def main(point_count=80):
    x = np.ones(3)
    with jax.enable_x64(True):
        gradient_error = np.linalg.norm(jax.grad(compute_objective)(x) - compute_analytic_gradient(x))
    print(f"|jax.grad − analytic gradient| = {gradient_error:.1e}\n")

    increments = [1e-3, 1e-6, 1e-9, 1e-12]
    print(f"{'h':18}" + "".join(f"{h:14.0e}" for h in increments))
    for scheme in (Scheme.FORWARD, Scheme.CENTRAL):
        for dtype in ("float64", "float32", "bfloat16"):
            errors = sgdjax.difference_errors(compute_objective, x, increments=increments, dtype=dtype, scheme=scheme)
            print(f"{scheme.name.lower():9}{dtype:9}" + "".join(f"{error:14.6g}" for error in errors))
    print("\n" + __doc__)

    figure, axes = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
    h = np.logspace(-17, 0, point_count)
    for ax, dtype in zip(axes, ("float64", "float32"), strict=True):
        for scheme in Scheme:
            errors = sgdjax.difference_errors(compute_objective, x, increments=h, dtype=dtype, scheme=scheme)
            plot.difference_errors(h, np.maximum(errors, 1e-16), dtype=dtype, scheme=scheme, ax=ax)
        ax.set_title(f"{dtype}; the predicted best h is dotted")
    return figure


if __name__ == "__main__":
    main().savefig("cancellation.png")
