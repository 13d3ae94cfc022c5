"""Seeded synthetic problems."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

LOSSES = {
    "logistic": lambda w, row: optax.sigmoid_binary_cross_entropy(row[0] @ w, row[1]),
    "least squares": lambda w, row: (row[0] @ w - row[1]) ** 2,
}


def generate_linear_data(rng, kind, n, d, dtype):
    """Returns `n` rows with norm about 1, and noisy labels or targets."""
    x = rng.standard_normal((n, d), dtype) / dtype(np.sqrt(d))
    z = x @ rng.standard_normal(d, dtype)
    y = z + rng.logistic(size=n) > 0 if kind == "logistic" else z + 0.5 * rng.standard_normal(n)
    return x, y.astype(dtype)


def init_mlp_params(rng, widths, dtype):
    return [
        (jnp.asarray(rng.standard_normal((m, n)) / np.sqrt(m), dtype), jnp.zeros(n, dtype))
        for m, n in itertools.pairwise(widths)
    ]


def apply_mlp(params, x):
    for weight, bias in params[:-1]:
        x = jax.nn.relu(x @ weight + bias)
    return x @ params[-1][0] + params[-1][1]


def compute_mlp_loss(params, row):
    return jnp.sum((apply_mlp(params, row[0]) - row[1]) ** 2)


def generate_mlp_data(rng, n, widths, dtype):
    """Returns `n` inputs, and noisy targets from a random network with layer sizes `widths`."""
    x = rng.standard_normal((n, widths[0]), dtype)
    y = np.asarray(apply_mlp(init_mlp_params(rng, widths, dtype), x)) + 0.5 * rng.standard_normal((n, widths[-1]))
    return x, y.astype(dtype)
