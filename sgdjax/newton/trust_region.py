"""Decides how far to follow the model, and whether to accept the point that it leads to.

Rules with no other source are from Conn, Gould and Toint, Trust-Region Methods (2000).
"""

import dataclasses
from typing import NamedTuple

from sgdjax.base.values import stored_as
from sgdjax.newton.backend import Array
from sgdjax.newton.hessian import HessianApproximation
from sgdjax.newton.model import QuadraticModel
from sgdjax.newton.objective import FlatObjective, Point
from sgdjax.newton.subproblem import ModelStep, solve_subproblem

# The ratio of the actual reduction to the predicted one sets the next radius, as a multiple of the step (Moré, 1978).
_POOR_RATIO = 0.25
_GOOD_RATIO = 0.75
_EXACT_RATIO_TOLERANCE = 0.01
_MIN_SHRINK_FACTOR = 0.25
_MAX_SHRINK_FACTOR = 0.5
_GROWTH_FACTOR = 2
_FAST_GROWTH_FACTOR = 4
_BACKTRACK_FACTOR = 0.1  # for a step whose end cannot be evaluated
_PLAIN_REJECTIONS = 4  # in a row, after which each shrinks the radius twice as much as the last (Nielsen, 1999)
_RADIUS_TOLERANCE = 1.2  # a step of up to so many radii is left as it is
_CONVEX_SLACK = 100  # a convex model points the right way, so its step is shortened by up to this much, not damped
_MAX_ACCELERATION = 0.4  # relative to the step
_MIN_FIRST_FRACTION = 1e-3  # of the steepest-descent step, which the first radius allows at least


@stored_as("x predicted_reduction")
class Trial(NamedTuple):
    x: Array
    predicted_reduction: Array


class Proposal(NamedTuple):
    """The next trial, and what the model showed on the way."""

    trial: Trial
    newton: ModelStep  # with no limit on its length
    duality_gap: Array = 0.0  # bounds how far the minimum of a smoothed loss is above the true one
    is_final: Array = True  # whether the objective that was modelled is the one to be tested
    is_accurate: Array = True  # false if rounding keeps the gap from getting small enough


@stored_as("radius rejection_count")
class Region(NamedTuple):
    radius: Array  # 0 until the first proposal
    rejection_count: Array  # in a row


@dataclasses.dataclass(frozen=True)
class TrustRegion:
    """Keeps each step within a radius, measured in units of each parameter's own curvature."""

    max_rank: int | None

    def create_state(self, objective: FlatObjective, x: Array) -> Region:
        return Region(objective.xp.zeros((), x.dtype), objective.xp.int32(0))

    def get_objective(self, objective: FlatObjective, region: Region) -> FlatObjective:
        return objective

    def begin_trial(self, region: Region) -> Region:
        return region

    def evaluate_trial_step(
        self,
        objective: FlatObjective,
        region: Region,
        hessian: HessianApproximation,
        old: Point,
        new: Point,
        predicted: Array,
        noise: Array,
    ) -> tuple[Array, Region]:
        """Whether to move from `old` to `new`, and the next region. `noise` is the rounding error of the loss."""
        xp = objective.xp
        step = new.x - old.x
        actual = old.loss - new.loss
        is_finite = xp.isfinite(new.loss) & xp.isfinite(new.gradient).all()
        # Near the end a true reduction is lost in the loss's rounding error, but the slopes at both ends still show it
        # (Hager and Zhang, 2005). What rounding the parameters may cost is added to both reductions.
        by_slopes = -xp.vdot(old.gradient + new.gradient, step) / 2 - objective.penalty.compute_l1_change(old.x, new.x)
        is_below_noise = (predicted < noise) & (abs(actual - by_slopes) <= noise)
        rounding = objective.eps * xp.vdot(abs(old.gradient) + abs(new.gradient), abs(old.x))
        actual, predicted = xp.select_tree(
            is_below_noise, (by_slopes + rounding, predicted + rounding), (actual, predicted)
        )
        ratio = actual / predicted
        is_accepted = is_finite & (actual > 0)
        rejection_count = (region.rejection_count + 1) * ~is_accepted
        length = hessian.compute_length(step)
        length = xp.where(xp.isfinite(length), length, region.radius)

        shrink_factor = xp.fmin(xp.fmax(1 / (2 - ratio), _MIN_SHRINK_FACTOR), _MAX_SHRINK_FACTOR)
        shrink_factor = xp.where(is_finite, shrink_factor, _BACKTRACK_FACTOR)
        shrunk = length * shrink_factor * 0.5 ** xp.maximum(rejection_count - _PLAIN_REJECTIONS, 0).astype(length.dtype)
        fast = length * _FAST_GROWTH_FACTOR
        fast = xp.where(hessian.is_convex, fast * _FAST_GROWTH_FACTOR, fast)
        grown = xp.where(
            abs(ratio - 1) < _EXACT_RATIO_TOLERANCE,
            fast,
            xp.where(ratio > _GOOD_RATIO, _GROWTH_FACTOR * length, length),
        )
        radius = xp.where(is_accepted & (ratio > _POOR_RATIO), xp.maximum(region.radius, grown), shrunk)
        return is_accepted, Region(xp.maximum(radius, xp.finfo(radius.dtype).tiny), rejection_count)

    def propose(
        self, objective: FlatObjective, region: Region, model: QuadraticModel, point: Point
    ) -> tuple[Proposal, Region]:
        """The model's minimiser within the region. A test resets the radius, since the old one may be the obstacle."""
        xp = objective.xp
        x = model.x
        hessian = model.hessian
        factor = 1.0 if model.lbfgs is None else model.lbfgs.compute_factor(model.solve)
        gradient = model.penalty.compute_projected_gradient(x, model.gradient, hessian.scale)
        size = hessian.compute_length(x)
        first_radius = xp.where(
            size > 0, xp.maximum(size, _MIN_FIRST_FRACTION * xp.norm(gradient / hessian.scale)), xp.inf
        )
        radius = xp.where(
            (region.radius == 0) | model.is_for_test, xp.maximum(first_radius, region.radius), region.radius
        )
        limit = xp.where(hessian.is_convex, _CONVEX_SLACK * radius, radius)

        def solve_damped() -> tuple[Array, ModelStep]:
            damping = hessian.compute_damping(gradient, limit, factor)
            return damping, solve_subproblem(model, damping, factor, self.max_rank)

        damping = xp.zeros((), x.dtype)
        newton = solve_subproblem(model, damping, factor, self.max_rank)
        # A step that took passes over the data is only shortened.
        needs_damping = ~(hessian.compute_length(newton.x - x) <= limit) & ~model.uses_products
        damping, step = xp.compute_if(needs_damping, solve_damped, (damping, newton))
        length = hessian.compute_length(step.x - x)
        fraction = xp.where(length > _RADIUS_TOLERANCE * radius, radius / length, 1)
        trial = xp.where(fraction < 1, model.penalty.project(x + fraction * (step.x - x)), step.x)
        if (compute_residual_curvature := model.compute_residual_curvature) is not None:

            def accelerate() -> Array:
                """Geodesic acceleration follows the floor of a curved valley (Transtrum and Sethna, 2012)."""
                correction = -model.solve(compute_residual_curvature(trial - x), damping)
                is_trusted = hessian.compute_length(correction) <= _MAX_ACCELERATION * fraction * length
                return xp.where(is_trusted, trial + correction, trial)

            trial = xp.compute_if(step.reduction > objective.eps**0.5 * point.loss, accelerate, trial)
        curvature = xp.maximum(step.quadratic_form - damping * length * length, 0)
        predicted = fraction * (step.reduction + step.quadratic_form / 2) - fraction * (fraction * curvature) / 2
        radius = xp.minimum(radius, xp.get_largest(x.dtype))
        return Proposal(Trial(trial, predicted), newton), region._replace(radius=radius)
