"""The derivatives of a minimiser, by the implicit function theorem.

Near a minimiser, the same bounds bind and L1 holds the same weights at 0. On that face the problem is smooth and
unconstrained, so the minimiser is a root of the gradient there.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from sgdjax._jax import indeterminate
from sgdjax._jax.control import map_in_chunks
from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree
from sgdjax.data.batches import Batch
from sgdjax.newton import spectrum
from sgdjax.newton.backend import LinearMap
from sgdjax.newton.kernels import FlatLoss, resolve_indeterminate
from sgdjax.newton.objective import FlatObjective
from sgdjax.newton.penalty import FlatPenalty
from sgdjax.objectives.summands import Summands

LinearSolver = Callable[[LinearMap, jax.Array], jax.Array]
_MAX_DENSE_SIZE = 1025
_SURFACE_ROUNDINGS = 64  # within which a point counts as on a ball's surface
_AGREEMENT = 0.1  # of a curvature, when it is measured again at another length


def attach_minimiser_derivatives(objective: FlatObjective, x: jax.Array, scale: jax.Array) -> jax.Array:
    """`x`, with a minimiser's derivatives of every order. `scale` is the root of the Hessian's diagonal."""
    problem = objective.loss, objective.penalty
    fixed, x, scale = lax.stop_gradient((problem, x, jnp.where(scale > 0, scale, 1)))
    with jax.default_matmul_precision("highest"):
        if x.size <= _MAX_DENSE_SIZE:
            scratch_size = objective.loss.dataset.batching.row_count * objective.loss.summands.activation_count
            multiply = jax.linearize(functools.partial(_compute_face_gradient, *fixed, x), x)[1]
            solve = _create_dense_solver(multiply, x, scratch_size)
        else:
            solve = functools.partial(_solve_by_gmres, scale)
        root = lax.custom_root(
            functools.partial(_compute_face_gradient, *problem, x),
            x,
            solve=lambda _, known_root: known_root,
            tangent_solve=lambda multiply, target: lax.custom_linear_solve(multiply, target, solve, symmetric=True),
        )
        moving = _project_onto_face(objective.penalty, x, root)
    return x + (moving - lax.stop_gradient(moving))


def _project_onto_face(penalty: FlatPenalty, answer: jax.Array, x: jax.Array) -> jax.Array:
    """`x`, moved onto each constraint that binds at the `answer`."""
    if penalty.l1 is not None:
        x = jnp.where((answer == 0) & (penalty.l1 > 0), 0, x)
    if penalty.lower is not None:
        x = jnp.where(answer <= penalty.lower, penalty.lower, jnp.where(answer >= penalty.upper, penalty.upper, x))
    if penalty.radius is None:
        return x
    offset = penalty.compute_ball_offset(x)
    is_binding = penalty.compute_ball_slack(answer) <= _SURFACE_ROUNDINGS * jnp.finfo(x.dtype).eps
    stretch = jnp.where(is_binding, penalty.radius, 1) / jnp.where(is_binding, pytrees.norm(offset), 1)
    return (x + (stretch - 1) * offset).astype(x.dtype)


def _compute_face_gradient(loss: FlatLoss, penalty: FlatPenalty, answer: jax.Array, free: jax.Array) -> jax.Array:
    """It is differentiable in `free`, in the penalty, and in the arrays of the loss."""

    def compute_block_gradient(summands: Summands, params: PyTree, block: Batch) -> PyTree:
        def compute() -> PyTree:
            return summands.compute_loss_and_gradient(params, block)[1]

        return resolve_indeterminate(loss.summands, compute, exact_count=None)

    call: Callable[..., PyTree] = compute_block_gradient
    if loss.summands.can_be_indeterminate:
        call = functools.partial(indeterminate.call_with_finite_factors, compute_block_gradient)
    x, pull_back = jax.vjp(functools.partial(_project_onto_face, penalty, answer), free)
    gradient = penalty.add_l2_gradient(
        x, loss.pack(loss.average(functools.partial(call, loss.summands, loss.unpack(x))))
    )
    return pull_back(gradient if penalty.l1 is None else gradient + penalty.l1 * jnp.sign(answer))[0]


def _create_dense_solver(multiply: LinearMap, x: jax.Array, scratch_size: int) -> LinearSolver:
    """Solves with the Hessian, whose least curvatures are resolved even in float32. Flat directions do not move."""

    def compute_images(basis: jax.Array) -> jax.Array:
        return map_in_chunks(lambda vector: multiply(vector.reshape(x.shape)).ravel(), basis.T, scratch_size)

    def measure(basis: jax.Array, is_first: jax.Array, carry: None) -> tuple[jax.Array, None]:
        return (compute_images(basis[0]) @ basis[0])[None], carry

    eps = float(jnp.finfo(x.dtype).eps)
    zeros = jnp.zeros((1, x.size), x.dtype)
    scale, vectors, values, _ = (part[0] for part in spectrum.compute_spectrum(measure, None, zeros, zeros + 1, eps)[0])
    basis = vectors / scale[:, None]
    repeated = jnp.sum(compute_images(spectrum.OTHER_LENGTH * basis) * basis.T, 1) / spectrum.OTHER_LENGTH
    is_resolved = jnp.abs(values) > spectrum.get_resolution(eps) * jnp.abs(values).max()
    is_real = is_resolved & (jnp.abs(repeated - values) < _AGREEMENT * jnp.abs(values))

    def invert(vector: jax.Array) -> jax.Array:
        coefficients = jnp.where(is_real, vector.ravel() @ basis / jnp.where(is_real, repeated, 1), 0)
        return (basis @ coefficients).reshape(x.shape)

    def solve(multiply: LinearMap, target: jax.Array) -> jax.Array:
        first = invert(target)
        return first + invert(target - multiply(first))  # one step of iterative refinement

    return solve


def _solve_by_gmres(scale: jax.Array, multiply: LinearMap, target: jax.Array) -> jax.Array:
    options = dict(tol=float(jnp.finfo(target.dtype).eps) ** 0.6, restart=50, maxiter=40)
    return jax.scipy.sparse.linalg.gmres(lambda v: multiply(v / scale) / scale, target / scale, **options)[0] / scale
