"""Losses of a linear predictor, and float64 reference solvers that use only NumPy and SciPy."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
import scipy.sparse
from scipy import optimize, special


class Family(NamedTuple):
    """A smooth loss of (z, y): in JAX, and in NumPy with a minimum of 0 and its first two derivatives in z."""

    jax_loss: Callable
    loss: Callable
    derivative: Callable
    second_derivative: Callable
    sample_targets: Callable  # (predictions, rng) -> targets


FAMILIES = {
    "squared": Family(
        optax.l2_loss,
        lambda z, y: (z - y) ** 2 / 2,
        lambda z, y: z - y,
        lambda z, y: np.ones_like(z),
        lambda z, rng: z + rng.normal(size=len(z)),
    ),
    "logistic": Family(
        optax.sigmoid_binary_cross_entropy,
        lambda z, y: np.logaddexp(0, (1 - 2 * y) * z),
        lambda z, y: (1 - 2 * y) * special.expit((1 - 2 * y) * z),
        lambda z, y: special.expit(z) * special.expit(-z),
        lambda z, rng: 1.0 * (z + rng.logistic(size=len(z)) > 0),
    ),
    "Poisson": Family(
        lambda z, y: jnp.exp(z) - y * z,
        lambda z, y: np.exp(z) - y * z - y + special.xlogy(y, y),
        lambda z, y: np.exp(z) - y,
        lambda z, y: np.exp(z),
        lambda z, rng: 1.0 * rng.poisson(np.exp(z / 2 + rng.uniform(0, 8))),
    ),
    "Gamma": Family(
        lambda z, y: y * jnp.exp(-z) + z,
        lambda z, y: y * np.exp(-z) + z - 1 - np.log(y),
        lambda z, y: 1 - y * np.exp(-z),
        lambda z, y: y * np.exp(-z),
        lambda z, rng: rng.gamma(2, np.exp(z + rng.uniform(-15, 15))),
    ),
    "Huber": Family(
        optax.huber_loss,
        lambda z, y: special.huber(1, z - y),
        lambda z, y: np.clip(z - y, -1, 1),
        lambda z, y: 1.0 * (abs(z - y) < 1),
        lambda z, rng: 10 ** rng.uniform(0, 2) * (z + rng.standard_t(3, len(z))),
    ),
}


def compute_whitening_matrix(x):
    """Returns the matrix that maps the columns of `x` to an orthonormal basis of their span."""
    norms = np.where(x.any(0), np.linalg.norm(x, axis=0), 1)
    _, singular_values, right_vectors = np.linalg.svd(x / norms, full_matrices=False)
    rank_mask = singular_values > 1e-13 * singular_values[0]
    return right_vectors[rank_mask].T / singular_values[rank_mask] / norms[:, None]


def solve_with_newton(family, x, y, weights, ridge=0.0, linear_term=0.0, offset=0.0):
    """Minimises mean(weights · loss(x w + offset, y)) + ridge · w² / 2 + linear_term · w after whitening `x`."""
    ridge = np.broadcast_to(ridge, x.shape[1])
    linear_term = np.broadcast_to(linear_term, x.shape[1])
    normalized_weights = weights / weights.sum()
    whitening = compute_whitening_matrix(np.r_[np.sqrt(normalized_weights)[:, None] * x, np.diag(np.sqrt(ridge))])
    u = x @ whitening
    penalty = whitening.T @ (ridge[:, None] * whitening)
    linear_term = linear_term @ whitening

    def compute_objective(v):
        return normalized_weights @ family.loss(u @ v + offset, y) + v @ penalty @ v / 2 + linear_term @ v

    v = np.zeros(whitening.shape[1])
    for _ in range(500):
        z = u @ v + offset
        gradient = (normalized_weights * family.derivative(z, y)) @ u + penalty @ v + linear_term
        hessian = (u.T * (normalized_weights * family.second_derivative(z, y))) @ u + penalty
        step = -np.linalg.solve(hessian + 1e-12 * (np.trace(hessian) or 1) * np.eye(len(v)), gradient)
        current_loss = compute_objective(v)
        step_length = next((t for t in 0.5 ** np.arange(120) if compute_objective(v + t * step) < current_loss), 0)
        if step_length == 0:
            break
        v = v + step_length * step
    return whitening @ v


def solve_linear_program(x, y, weights, slope_below, slope_above, margin=0.0, l1=0.0, bounds=(None, None)):
    """Minimises mean(slope_above · (y − z − margin)₊ + slope_below · (z − y − margin)₊) + l1 · |w| with HiGHS."""
    n, d = x.shape
    norms = np.linalg.norm(x, axis=0) / len(x) ** 0.5
    target_scale = np.std(y) or 1
    norms[norms == 0] = 1
    scaled_x = scipy.sparse.csr_array(x / norms)
    row_identity = scipy.sparse.eye_array(n)
    column_identity = scipy.sparse.eye_array(d)
    blocks = [
        [-scaled_x, -row_identity, None, None],
        [scaled_x, None, -row_identity, None],
        [column_identity, None, None, -column_identity],
    ]
    matrix = scipy.sparse.block_array([*blocks, [-column_identity, None, None, -column_identity]])
    normalized_weights = weights / weights.mean()
    cost = np.r_[
        np.zeros(d), slope_above * normalized_weights, slope_below * normalized_weights, n * l1 / norms * np.ones(d)
    ]
    scaled_bounds = [
        np.broadcast_to(sign * np.inf if bound is None else bound, d) * norms / target_scale
        for bound, sign in zip(bounds, (-1, 1), strict=True)
    ]
    variable_bounds = [*zip(*scaled_bounds, strict=True), *[(0, None)] * (2 * n + d)]
    program = cost, matrix, np.r_[margin - y, margin + y, np.zeros(2 * d)] / target_scale
    solutions = (
        optimize.linprog(*program, bounds=variable_bounds, method=method).x for method in ("highs", "highs-ipm")
    )
    return next(solution for solution in solutions if solution is not None)[:d] / norms * target_scale


def is_separable(x, y):
    """Whether a direction lowers the logistic loss of some row and raises none (Albert and Anderson, 1984)."""
    signed_rows = (2 * y - 1)[:, None] * (x @ compute_whitening_matrix(x)) * len(y) ** 0.5
    return optimize.linprog(-signed_rows.sum(0), -signed_rows, np.zeros(len(y)), bounds=(-1, 1)).fun < -1e-5
