"""The sums over the data that determine the covariance, computed in the eigenbasis of the Hessian.

That basis preserves the smallest curvatures, which would be lost to rounding with unscaled columns. The kernels are
shared with the solver, so few of them need compiling after an eager fit.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sgdjax.base.values import StaticArgument
from sgdjax.inference.propagation import Reason
from sgdjax.newton import kernels, linear_kernels, spectrum
from sgdjax.newton.backend import JAX, NUMPY, Array, Namespace
from sgdjax.newton.kernels import FlatLoss
from sgdjax.newton.objective import FlatObjective
from sgdjax.newton.spectrum import Spectrum

_SURFACE_TOLERANCE = 16  # in units of eps: the slack up to which a point counts as on a ball's surface


class Moments(NamedTuple):
    """Means over the rows, without the penalty. The matrices are in the basis."""

    loss: Array
    gradient: Array  # in parameter space
    hessian: Array
    gradient_moment: Array  # the outer product of each row's gradient with itself
    active_fraction: Array  # the fraction of the rows that have a weight above 0


@dataclasses.dataclass(frozen=True)
class ObjectiveAtPoint:
    """An objective at the point whose error is to be estimated."""

    objective: FlatObjective
    x: Array
    precision: np.dtype  # the coarsest among those of the loss and of the caller's parameters
    is_gauss_newton: bool
    is_well_conditioned: bool = False  # if so, a linear model's sums can be transformed to a basis, and not each row

    @property
    def eps(self) -> float:
        return float(jnp.finfo(self.precision).eps)

    @property
    def constraint_reasons(self) -> Array:
        """For each parameter, the `Reason` that names its active constraint, or `Reason.NONE`."""
        xp = self.objective.xp
        penalty = self.objective.penalty
        x = self.x
        reasons = xp.zeros(x.shape, xp.int32)
        if penalty.l1 is not None:
            reasons = xp.where((x == 0) & (penalty.l1 > 0), Reason.HELD_AT_ZERO, reasons)
        if penalty.lower is not None:
            reasons = xp.where((x <= penalty.lower) | (x >= penalty.upper), Reason.ON_A_BOUND, reasons)
            reasons = xp.where(penalty.lower == penalty.upper, Reason.FIXED, reasons)
        if penalty.radius is not None:
            is_on_surface = penalty.compute_ball_slack(x) <= _SURFACE_TOLERANCE * self.eps
            reasons = xp.where(penalty.in_ball & is_on_surface, Reason.ON_A_BOUND, reasons)
        return reasons.ravel()

    @property
    def ridge(self) -> Array:
        strengths = self.objective.penalty.l2
        return self.objective.xp.zeros_like(self.x[0]) if strengths is None else strengths[0]

    def compute_second_moments(self, x: Array, basis: Array, needs_moment: bool = False) -> tuple[Array, Array]:
        """Returns the Hessian or Gauss-Newton matrix, and the gradients' second moment or 0, both in `basis`."""
        objective = self.objective
        xp = self.objective.xp

        def measure_linear(kernel: linear_kernels.Kernel) -> Array:
            if self.is_well_conditioned:
                return basis.T @ objective.call_kernel(kernel, x, None) @ basis
            return objective.call_kernel(kernel, x, basis)

        moment = xp.zeros_like(basis)
        if self.is_gauss_newton:
            hessian = objective.call_kernel(kernels.compute_gauss_newton, x, basis[None], xp.zeros_like(x), None)[0][0]
        elif objective.loss.has_output_rows:
            hessian = measure_linear(linear_kernels.compute_signed_hessian)
            moment = measure_linear(linear_kernels.compute_gradient_moment) if needs_moment else moment
        else:
            (hessian,), (moment,), _ = objective.call_kernel(
                kernels.compute_second_moments, x, basis[None], xp.ones_like(x), None
            )
        return (hessian + hessian.T) / 2, moment

    def compute_eigenbasis(self) -> tuple[Spectrum, Array]:
        """Returns the spectrum and the eigenbasis of the penalised Hessian, restricted to the free parameters.

        The basis is rescaled by `OTHER_LENGTH`, so that a second measurement has different rounding errors.
        """
        xp = self.objective.xp
        is_free = self.constraint_reasons == Reason.NONE

        def measure_hessian(basis: Array, is_first: Array, carry: None) -> tuple[Array, None]:
            point = dataclasses.replace(self, is_well_conditioned=xp is NUMPY and bool(is_first))  # a diagonal basis
            return point.compute_second_moments(self.x, basis[0] * is_free[:, None])[0][None], carry

        ridge = xp.where(is_free, self.ridge, 0)[None]
        eps = float(xp.finfo(self.x.dtype).eps)
        batched = spectrum.compute_spectrum(measure_hessian, None, ridge, 1 + 0 * ridge, eps)[0]
        matrix = Spectrum(*(field[0] for field in batched))
        return matrix, spectrum.OTHER_LENGTH * matrix.vectors * (is_free / matrix.scale)[:, None]

    def with_conditioning(self, matrix: Spectrum) -> "ObjectiveAtPoint":
        """`matrix` is the Hessian of all rows. A well-conditioned one loses at most a third of its digits."""
        min_ratio = float(jnp.finfo(self.x.dtype).eps) ** (1 / 3)
        is_well_conditioned = self.objective.xp is NUMPY and matrix.values.min() > min_ratio * matrix.values.max()
        return dataclasses.replace(self, is_well_conditioned=bool(is_well_conditioned))

    def compute_moments(self, basis: Array, needs_moment: bool) -> Moments:
        objective = self.objective
        active_fraction = objective.summarise_rows(_compute_active_fraction)
        value, gradient = objective.call_kernel(kernels.compute_value_and_gradient, self.x)
        return Moments(value, gradient, *self.compute_second_moments(self.x, basis, needs_moment), active_fraction)

    def compute_nearby_derivatives(self, basis: Array, newton_step: Array, probe_step: Array) -> tuple[Array, Array]:
        """Returns the Hessian after `newton_step`, and the central difference of the gradient over `probe_step`."""
        backward_gradient, forward_gradient = (
            self.objective.call_kernel(kernels.compute_value_and_gradient, self.x + step)[1]
            for step in (-probe_step, probe_step)
        )
        return self.compute_second_moments(self.x + newton_step, basis)[0], (forward_gradient - backward_gradient) / 2


def _compute_active_fraction(loss: FlatLoss, xp: Namespace = JAX) -> Array:
    active_count = (loss.compute_row_weights(xp) > 0).sum(dtype=loss.dtype)
    return active_count / xp.asarray(loss.dataset.batching.real_count, loss.dtype)


def compute_cluster_sums(
    loss: FlatLoss, x: jax.Array, basis: jax.Array, clusters: jax.Array, cluster_count: StaticArgument
) -> jax.Array:
    """Sums the row gradients of each cluster, in `basis`. An extra last column holds the sum of the row weights."""
    row_count = len(clusters)
    weights = loss.compute_row_weights(JAX)
    block_size = min(row_count, loss.max_block_rows, max(kernels.MAX_BLOCK_SIZE // x.size, 1))

    def add_block(block_index: jax.Array, sums: jax.Array) -> jax.Array:
        indices = block_index * block_size + jnp.arange(block_size)
        rows, row_weights = jax.tree.map(
            lambda leaf: leaf[jnp.minimum(indices, row_count - 1)], (loss.dataset.data, weights)
        )
        terms = jnp.column_stack([loss.compute_row_gradients(x, rows) @ basis, row_weights])
        return sums.at[clusters.at[indices].get(mode="fill", fill_value=cluster_count.value)].add(terms, mode="drop")

    sums = jnp.zeros((cluster_count.value, len(basis) + 1), basis.dtype)
    return lax.fori_loop(0, -(-row_count // block_size), add_block, sums)
