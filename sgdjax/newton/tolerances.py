"""Which changes of the loss count as none. Nothing here depends on the units of the loss or of a parameter."""

from typing import NamedTuple

from sgdjax.newton.backend import Array
from sgdjax.newton.hessian import HessianApproximation
from sgdjax.newton.objective import FlatObjective, Point

ROUNDING_ULPS = 4  # by which a computed number may be off
_MIN_RELATIVE_LOSS = 1e-2  # to the variation between rows, below which a loss is near 0 by coincidence
_SMOOTHING_TOLERANCE = 1e-3  # relative to the duality gap: a smoothed loss is quadratic only for far smaller reductions
_VISIBLE_FACTOR = 16


class Tolerances(NamedTuple):
    variation: Array  # between the rows, or 0 if it has not been measured
    rounding: Array  # the largest reduction that rounding the parameters is likely to leave
    noise: Array  # how far rounding may move the loss, directly and through the predictions
    negligible: Array  # a reduction below which the point is stationary
    testable: Array  # a reduction below which the point may pass a test, although the variation may be unknown

    @classmethod
    def from_point(
        cls, point: Point, hessian: HessianApproximation, objective: FlatObjective, duality_gap: Array = None
    ) -> "Tolerances":
        xp = objective.xp
        eps = objective.eps
        tolerance = objective.tolerance
        size = abs(point.loss)
        variation = hessian.compute_variation()
        rounding = hessian.estimate_rounding_loss(point.x, ROUNDING_ULPS * eps)
        magnitude = xp.maximum(size, variation)
        noise = ROUNDING_ULPS * eps * magnitude + xp.sqrt(magnitude) * xp.sqrt(rounding) + rounding / ROUNDING_ULPS
        if duality_gap is None:
            # The variation stands in for the loss if a constant term has made that far larger or smaller.
            reference = xp.maximum(size, _MIN_RELATIVE_LOSS * variation)
            negligible = tolerance * xp.maximum(xp.minimum(reference, variation), tolerance * size)
            testable = tolerance * reference
        else:
            negligible = testable = _SMOOTHING_TOLERANCE * duality_gap
        return cls(variation, rounding, noise, negligible, xp.maximum(testable, rounding))

    @property
    def significant_change(self) -> Array:
        """The least change in the loss that is worth acting on."""
        return _VISIBLE_FACTOR * self.negligible + self.noise
