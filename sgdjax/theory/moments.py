"""Exact means and variances of gradients and iterates."""

import jax
import jax.numpy as jnp
import numpy as np

from sgdjax.base.checks import validate_integer
from sgdjax.base.pytrees import PyTree
from sgdjax.data.samplers import Sampler, WithReplacement
from sgdjax.objectives.forms import Loss
from sgdjax.stochastic.methods.schedules import StepSize, get_step_size, prepare_step_size
from sgdjax.theory.bounds import NONCONVEX_SUMMANDS_MESSAGE, variance_factor
from sgdjax.theory.finite_sum import MAX_DENSE_PARAMETERS, FiniteSum, create_float64_sum
from sgdjax.theory.measure import find_minimiser, has_convex_summands, is_quadratic

_MAX_HESSIAN_ELEMENTS = 10**8


def minibatch_variance(
    loss: Loss, params: PyTree, data: PyTree, *, batch_size: int = 1, sampler: Sampler = WithReplacement()
) -> float:
    """Computes E|g − ∇Q|² = φ V(params) for one random batch, where V = mean |∇Q_i − ∇Q|² and φ is `variance_factor`.

    Args:
        loss: A loss of one example, or an objective.
        params: The parameters.
        data: The data, in memory.
        batch_size: The number B of examples in each step.
        sampler: The sampler that draws the batch.

    Returns:
        The variance, summed over the parameters.

    Raises:
        ValueError: If the sampler is not random and uniform.

    >>> sgdjax.theory.minibatch_variance(lambda w, y: (w - y) ** 2 / 2, 0.0, np.array([1.0, 2, 3, 6]), batch_size=2)
    1.75
    """
    with create_float64_sum(loss, params, data) as q:
        return variance_factor(q.row_count, batch_size, sampler) * float(
            q.run_kernel(FiniteSum.compute_variance, q.flat_params)
        )


def averaging_limit(loss: Loss, params: PyTree, data: PyTree) -> float:
    """Computes tr H⁻¹ΣH⁻¹: the limit of k E|u_k − w*|² for the average u_k of single-row steps c k^(−α), ½ < α < 1.

    H is the Hessian and Σ = mean ∇Q_i ∇Q_iᵀ, both at the minimiser found from `params`.

    Args:
        loss: A loss of one example, or an objective.
        params: The start of the search for the minimiser.
        data: The data, in memory.

    Returns:
        The limit.

    Raises:
        ValueError: If there are over 512 parameters, if no strict minimiser is found, or if a Q_i is not convex.

    >>> round(sgdjax.theory.averaging_limit(lambda w, y: (w - y) ** 2, 0.0, np.array([1.0, 2, 3, 6])), 9)
    3.5
    """
    with create_float64_sum(loss, params, data) as q:
        if len(q.flat_params) > MAX_DENSE_PARAMETERS:
            raise ValueError(
                f"averaging_limit forms d x d matrices, so it takes at most {MAX_DENSE_PARAMETERS} parameters."
            )
        optimum, is_stationary = find_minimiser(q)
        hessian = q.run_kernel(FiniteSum.compute_hessian, optimum)
        if not is_stationary or np.linalg.eigvalsh(hessian)[0] <= 1e-14 * np.trace(hessian):
            raise ValueError("No minimiser with a positive definite Hessian was found. Add an L2 penalty.")
        if not has_convex_summands(q, optimum):
            raise ValueError(NONCONVEX_SUMMANDS_MESSAGE)
        inverse = np.linalg.inv(hessian)
        return float(np.trace(inverse @ q.run_kernel(FiniteSum.compute_gradient_outer_product, optimum) @ inverse))


def expected_error(
    loss: Loss,
    params: PyTree,
    data: PyTree,
    step_size: StepSize,
    *,
    steps: int,
    batch_size: int = 1,
    sampler: Sampler = WithReplacement(),
) -> np.ndarray:
    """Computes E|w_k − w*|² for k = 0..steps, exactly, for unprojected SGD on a quadratic objective from `params`.

    Batches must be independent: `WithReplacement()`, or all rows in each. Those of `Shuffle()` depend on the earlier
    ones of their epoch, and are rejected.

    Args:
        loss: A loss of one example, or an objective.
        params: The start w_0.
        data: The data, in memory.
        step_size: The step size, as a number or a schedule.
        steps: The number of steps.
        batch_size: The number B of examples in each step.
        sampler: The sampler that draws the batch.

    Returns:
        An array of `steps` + 1 expected errors.

    Raises:
        ValueError: If the objective is not quadratic, or if the batches are not independent.

    >>> y = np.array([1.0, 2, 3, 6])
    >>> errors = sgdjax.theory.expected_error(lambda w, y: (w - y) ** 2 / 2, 0.0, y, sgdjax.InverseTime(1.0), steps=10)
    >>> round(float(errors[10]), 9)
    0.35
    """
    with create_float64_sum(loss, params, data) as q:
        if q.row_count * len(q.flat_params) ** 2 > _MAX_HESSIAN_ELEMENTS:
            raise ValueError(
                "expected_error stores a Hessian for each row, so N d² must be at most 1e8; "
                f"got N={q.row_count}, d={len(q.flat_params)}."
            )
        if not is_quadratic(q):
            raise ValueError("expected_error is exact only for a quadratic objective. Simulate others with sweep.")
        if not isinstance(sampler, WithReplacement) and batch_size != q.row_count:
            raise ValueError(
                f"expected_error needs independent batches, and those of {type(sampler).__name__}() are not. "
                "Pass sampler=WithReplacement(), or simulate the runs with sweep."
            )
        step_indices = np.arange(validate_integer("steps", steps, 0), dtype=np.int32)
        phi = variance_factor(q.row_count, batch_size) if isinstance(sampler, WithReplacement) else 0.0
        return q.run_kernel(
            _propagate_error_moments,
            q.flat_params,
            find_minimiser(q)[0],
            prepare_step_size(step_size),
            step_indices,
            phi,
        )


def _propagate_error_moments(
    q: FiniteSum, x: jax.Array, optimum: jax.Array, step_size: StepSize, step_indices: jax.Array, phi: float
) -> jax.Array:
    """Propagates the mean and the second moment S of e = w_k − w*, and returns tr S at each step.

    Row i has the gradient g_i = H_i e + ∇Q_i(w*), and a batch has E ggᵀ = (1 − φ) HSH + φ E g_i g_iᵀ.
    The update e ← e − ηg therefore gives S ← S − η (HS + SH) + η² E ggᵀ.
    """
    rows = q.problem.dataset.get_full_batch().rows
    hessians = jax.vmap(jax.jacfwd(q.compute_row_gradient), (None, 0))(optimum, rows)
    row_gradients = jax.vmap(q.compute_row_gradient, (None, 0))(optimum, rows)
    hessian = hessians.mean(0)

    def update_moments(carry: PyTree, step_index: jax.Array) -> tuple[PyTree, jax.Array]:
        mean, moment = carry
        eta = get_step_size(step_size, step_index)
        cross_term = (hessians @ mean).T @ row_gradients
        quadratic_term = jnp.einsum("nij,jk,nkl->il", hessians, moment, hessians)
        row_moment = (quadratic_term + cross_term + cross_term.T + row_gradients.T @ row_gradients) / q.row_count
        product = hessian @ moment
        moment = moment - eta * (product + product.T) + eta**2 * ((1 - phi) * product @ hessian + phi * row_moment)
        return (mean - eta * hessian @ mean, moment), jnp.trace(moment)

    error = x - optimum
    return jnp.append(error @ error, jax.lax.scan(update_moments, (error, jnp.outer(error, error)), step_indices)[1])
