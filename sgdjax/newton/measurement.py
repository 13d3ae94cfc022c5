"""Measures the curvature of each form of objective.

A loss such as Huber's is curved at few rows, so its Hessian misses the curvature that a step meets. A measurement
therefore adds `fisher_weight` times the second moment of the rows' gradients, to make up what the last step found
missing. For Huber's loss that leans towards iteratively reweighted least squares (Holland and Welsch, 1977).
"""

import dataclasses
import math
from typing import NamedTuple

from sgdjax.newton import kernels, linear_kernels
from sgdjax.newton.backend import Array, compute_geometric_mean, join_blocks, split_blocks, zero_nonfinite
from sgdjax.newton.kernels import RowSample
from sgdjax.newton.objective import FlatObjective, Point

_NEARLY_LINEAR_RATIO = 100  # of the second moment to Q times the Hessian, above which a start has no usable curvature
_SLOW_DECAY, _FAST_DECAY = 2, 8  # of the Fisher weight; fast once the Hessian predicts the last step
_MAX_MEAN_FRACTION = 0.5  # of a gradient's root mean square, above which that says nothing of the curvature


class Statistics(NamedTuple):
    """What a measurement yields besides the matrix."""

    fisher_weight: Array
    gradient_rms: Array
    has_shift: Array


@dataclasses.dataclass(frozen=True)
class Measurement:
    """Where the curvature is measured, on which rows, and what the last step showed."""

    objective: FlatObjective
    point: Point
    sample: RowSample | None
    step: Array  # the last accepted one, or 0
    step_curvature: Array  # the step times the change in the loss's gradient over it
    is_for_test: Array  # if so, the Hessian itself is measured
    uses_gauss_newton: Array

    @property
    def loss_unit(self) -> Array:
        """√|Q|. Dividing by it keeps the squares of gradients from overflowing."""
        xp = self.objective.xp
        loss = self.point.loss
        return xp.sqrt(xp.where(loss != 0, abs(loss), 1))

    def measure_matrix(self, basis: Array, is_first: Array, old: Statistics) -> tuple[Array, Statistics]:
        """basisᵀ P basis for each block. The first basis is diagonal, and only then are the statistics renewed."""
        objective = self.objective
        x = self.point.x
        xp = self.objective.xp
        summands = objective.loss.summands
        # For the first basis this is a guess at the root of the Hessian's diagonal.
        unit = join_blocks(1 / abs(basis).max(2), x.shape)
        if summands.is_linear:
            old = xp.compute_if(is_first, lambda: self._update_linear_statistics(old), old)
            is_diagonal = None if self.sample is None and objective.host_loss is None else is_first
            arguments = x, basis, is_diagonal, unit, old.fisher_weight, self.sample
            matrix, squares = objective.call_kernel(linear_kernels.compute_hessian, *arguments)
            return matrix, old._replace(gradient_rms=unit[:1] * xp.sqrt(squares))
        if not summands.is_least_squares:
            return self._measure_hessian(basis, is_first, unit, old)

        def measure_gauss_newton() -> tuple[Array, Statistics]:
            matrix = objective.call_kernel(kernels.compute_gauss_newton, x, basis, xp.zeros_like(x), self.sample)[0]
            return matrix, old._replace(gradient_rms=xp.zeros_like(x))

        result = xp.compute_if(self.uses_gauss_newton, measure_gauss_newton, (basis, old))
        return xp.compute_if(~self.uses_gauss_newton, lambda: self._measure_hessian(basis, is_first, unit, old), result)

    def _measure_hessian(self, basis: Array, is_first: Array, unit: Array, old: Statistics) -> tuple[Array, Statistics]:
        xp = self.objective.xp
        moments = self.objective.call_kernel(kernels.compute_second_moments, self.point.x, basis, unit, self.sample)
        hessian = zero_nonfinite(moments.hessian)
        moment = zero_nonfinite(moments.gradient_moment)

        def compute_fisher_weight() -> Array:
            step = split_blocks(self.step * unit, basis.shape[1]) / self.loss_unit
            weights = xp.where(
                (step != 0).any(), step[:, None] * step[:, :, None], xp.eye(basis.shape[1], dtype=step.dtype)[None]
            )
            return self._update_fisher_weight(
                old.fisher_weight, abs((weights * hessian).sum()), (weights * moment).sum()
            )

        weight = xp.compute_if(
            is_first & ~self.is_for_test, compute_fisher_weight, old.fisher_weight * ~self.is_for_test
        )
        return hessian + weight * moment, Statistics(weight, unit * xp.sqrt(moments.gradient_squares), old.has_shift)

    def _update_linear_statistics(self, old: Statistics) -> Statistics:
        xp = self.objective.xp
        sample = None if self.sample is None else dataclasses.replace(self.sample, block_count=xp.int32(1))
        arguments = self.point.x, self.step / self.loss_unit, sample
        curvature, moment, has_shift = self.objective.call_kernel(linear_kernels.compute_step_statistics, *arguments)
        weight = xp.where(self.is_for_test, 0, self._update_fisher_weight(old.fisher_weight, curvature, moment))
        return Statistics(weight, old.gradient_rms, has_shift)

    def _update_fisher_weight(self, weight: Array, curvature: Array, moment: Array) -> Array:
        """The arguments are the Hessian and the second moment along step / loss_unit, or at first their traces."""
        xp = self.objective.xp
        size = self.loss_unit**2
        first_weight = xp.where(_NEARLY_LINEAR_RATIO * curvature * size < moment, 1 / size, 0)
        actual = self.step_curvature / size
        missing = xp.maximum(actual - 2 * curvature, 0) / moment
        decayed = xp.where(abs(actual - curvature) < actual / 2, weight / _FAST_DECAY, weight / _SLOW_DECAY)
        return zero_nonfinite(xp.where((self.step != 0).any(), xp.maximum(missing, decayed), first_weight))

    def measure_diagonal(self, old: Statistics) -> tuple[Array, Array, Statistics]:
        """The roots of the Hessian's diagonal and of a diagonal P, and the statistics."""
        objective = self.objective
        x = self.point.x
        xp = self.objective.xp
        if objective.loss.summands.is_linear:
            new = self._update_linear_statistics(old)
            arguments = x, self.loss_unit, new.fisher_weight, self.sample
            root_diagonal, rms = xp.sqrt(
                zero_nonfinite(objective.call_kernel(linear_kernels.compute_diagonals, *arguments))
            )
            return root_diagonal, root_diagonal, new._replace(gradient_rms=self.loss_unit * rms)
        # For a squared loss, mean g² / 2Q is the Hessian's diagonal. It is noisy, and a network's small entries
        # mislead, so for a step it only equalises the entries that are far above the typical one.
        unit = math.sqrt(2) * self.loss_unit
        root_diagonal = xp.sqrt(
            zero_nonfinite(objective.call_kernel(kernels.compute_gradient_squares, x, unit, self.sample))
        )
        is_reliable = self.is_for_test & (abs(self.point.gradient) < _MAX_MEAN_FRACTION * unit * root_diagonal)
        equalised = xp.hypot(root_diagonal, xp.where(is_reliable, 0, compute_geometric_mean(root_diagonal)))
        return root_diagonal, equalised, old._replace(gradient_rms=unit * root_diagonal)
