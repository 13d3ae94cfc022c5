"""Replaces the trust region for a piecewise linear `Linear` loss, where no quadratic model holds.

The kinks are smoothed over a width that shrinks in stages, and each step ends with an exact line search (Madsen and
Nielsen, 1993). At the minimiser of the smoothed loss its slopes solve the dual problem, so the duality gap bounds how
far the true loss is above its minimum.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree
from sgdjax.base.values import stored_as
from sgdjax.newton.backend import Array, compute_geometric_mean
from sgdjax.newton.kernels import FlatLoss
from sgdjax.newton.model import QuadraticModel
from sgdjax.newton.objective import FlatObjective, Point
from sgdjax.newton.penalty import FlatPenalty
from sgdjax.newton.subproblem import solve_subproblem
from sgdjax.newton.trust_region import Proposal, Trial
from sgdjax.objectives.linear import LinearSummands, SmoothedSummands

_WIDTH_DIVISOR = 8  # from stage to stage
_STAGE_TOLERANCE = 1e-4  # relative to the gap: a stage ends once the model predicts no larger reduction
_FINAL_GAP_POWER, _MIN_FINAL_GAP = 0.65, 1e-9  # relative to the loss: a power of eps, and a bound on that
_MAX_ROUNDED_GAP = 3e-4  # relative to the loss, where rounding ends the stages. The true excess is about a third.
_MIN_WIDTH_ROUNDINGS = 16  # of a prediction
_MAX_OUTLIER_RATIO = 4  # of the mean loss to the geometric mean, unless outliers make it up
_SLOPE_TOLERANCE = 0.01  # relative to the first slope of a line search
_EXPANSION_FACTOR = 4
_MAX_LINE_TRIALS = 60
_MAX_FIRST_MOVE = 64  # widths by which the first trial of a line search may move a typical prediction


@stored_as("width next_width anchor index")
class Stage(NamedTuple):
    width: Array  # at the current point
    next_width: Array  # at the trial
    anchor: Array  # where the previous stage ended
    stage_index: Array


@dataclasses.dataclass(frozen=True)
class Smoothing:
    """Follows the minimiser of the smoothed loss as the width goes to 0. It has the interface of `TrustRegion`."""

    max_rank: int | None

    def create_state(self, objective: FlatObjective, x: Array) -> Stage:
        width = objective.call_kernel(_estimate_kink_distance, x)
        return Stage(width, width, x, objective.xp.int32(0))

    def get_objective(self, objective: FlatObjective, stage: Stage) -> FlatObjective:
        margins: Any = objective.loss.summands
        return objective.with_loss(summands=SmoothedSummands(margins.prediction_loss, margins.matrix, stage.width))

    def begin_trial(self, stage: Stage) -> Stage:
        return stage._replace(width=stage.next_width)

    def evaluate_trial_step(
        self, objective: FlatObjective, stage: Stage, hessian: object, old: Point, new: Point, *_: Array
    ) -> tuple[Array, Stage]:
        """The true loss need not fall at each step."""
        xp = objective.xp
        return xp.isfinite(new.loss) & xp.isfinite(new.gradient).all(), stage

    def propose(
        self, objective: FlatObjective, stage: Stage, model: QuadraticModel, point: Point
    ) -> tuple[Proposal, Stage]:
        xp = objective.xp
        x = point.x
        penalty = model.penalty
        eps = objective.eps
        newton = solve_subproblem(model, xp.zeros((), x.dtype), 1.0, self.max_rank)
        length, gap, deviation, prediction_size, misfit = objective.call_kernel(_search_line, penalty, x, newton.x - x)
        trial = xp.where(length == 1, newton.x, penalty.project(x + length * (newton.x - x)))
        rounding = model.hessian.estimate_rounding_loss(x, eps)
        loss_size = deviation + penalty.compute_value(x)
        final_gap = max(eps**_FINAL_GAP_POWER, _MIN_FINAL_GAP) * loss_size
        is_final = gap <= xp.maximum(final_gap, _MIN_WIDTH_ROUNDINGS**2 * rounding)
        is_exact_fit = deviation <= xp.minimum(_WIDTH_DIVISOR * gap, eps**0.5 * prediction_size)
        ends_stage = ~is_final & newton.is_solved & (newton.reduction <= _STAGE_TOLERANCE * gap + rounding)
        # While the same rows stay at their kinks, the minimiser is linear in the width.
        extrapolate_slope = penalty.project(trial + (trial - stage.anchor) / _WIDTH_DIVISOR)
        if penalty.l1 is not None:
            extrapolate_slope = xp.where(
                (penalty.l1 > 0) & (xp.sign(trial) * extrapolate_slope <= 0), 0, extrapolate_slope
            )
        proposal = Proposal(
            trial=Trial(xp.where(ends_stage & (stage.stage_index > 0), extrapolate_slope, trial), newton.reduction),
            newton=newton._replace(passes=newton.passes + 1),
            duality_gap=xp.maximum(gap, eps * final_gap),
            is_final=is_final,
            is_accurate=(gap <= _MAX_ROUNDED_GAP * xp.maximum(loss_size, misfit)) | is_exact_fit,
        )
        next_stage = Stage(stage.width, stage.width / _WIDTH_DIVISOR, trial, stage.stage_index + 1)
        return proposal, xp.select_tree(ends_stage, next_stage, stage)


def _estimate_kink_distance(loss: FlatLoss, x: jax.Array) -> jax.Array:
    """A kernel for the first width, from the sizes of the losses and their slopes."""
    margins: Any = loss.summands
    full_batch = loss.dataset.get_full_batch()
    losses, slopes = margins.compute_losses_and_slopes(
        margins.predict(loss.unpack(x), full_batch.rows), full_batch.rows
    )
    width = (full_batch.mean(jnp.abs(losses)) / full_batch.mean(jnp.abs(slopes)).sum()).astype(x.dtype)
    return jnp.where(jnp.isfinite(width) & (width > 0), width, 1)


def _search_line(loss: FlatLoss, penalty: FlatPenalty, x: jax.Array, step: jax.Array) -> tuple[jax.Array, ...]:
    """A kernel for the multiple of `step` that minimises the smoothed loss. It reads X once.

    It also returns, at x, the duality gap, a size of the rows' losses that no constant term or outlier changes, the
    mean size of a prediction, and the size of the losses with any outliers if the typical row is fitted exactly.
    """
    smoothed: Any = loss.summands
    full_batch = loss.dataset.get_full_batch()
    rows = full_batch.rows

    def average(values: jax.Array) -> jax.Array:
        return jnp.sum(full_batch.apply_weights(values))

    z, move = (smoothed.predict(loss.unpack(vector), rows) for vector in (x, step))
    losses, true_slopes = LinearSummands(smoothed.prediction_loss, smoothed.matrix).compute_losses_and_slopes(z, rows)
    # A row's smoothed slope is its true slope at some point within the width.
    gap = smoothed.width * average(jnp.abs(smoothed.compute_losses_and_slopes(z, rows)[1] - true_slopes))
    typical_loss = compute_geometric_mean(jnp.abs(losses))
    mean_deviation = average(jnp.abs(losses - average(losses)))
    deviation = jnp.minimum(mean_deviation, _MAX_OUTLIER_RATIO * typical_loss)
    prediction_deviation = average(jnp.abs(z - full_batch.mean(z)[None]))
    misfit = jnp.where(typical_loss <= jnp.finfo(z.dtype).eps ** 0.5 * prediction_deviation, mean_deviation, 0)

    def compute_slope(length: jax.Array) -> jax.Array:
        """From the left, except at 0."""
        point = x + length * step
        gradient = penalty.add_l2_gradient(point, jnp.zeros_like(x))
        if penalty.l1 is not None:
            gradient += penalty.l1 * jnp.sign(jnp.where(point != 0, point, jnp.where(length > 0, -step, step)))
        slopes = smoothed.compute_losses_and_slopes(z + length.astype(z.dtype) * move, rows)[1]
        return average(slopes * move).astype(x.dtype) + jnp.vdot(gradient, step)

    max_length = jnp.inf if penalty.is_smooth else 1
    first_length = jnp.minimum(
        1, _MAX_FIRST_MOVE * smoothed.width * move.size**0.5 / pytrees.norm(move).astype(x.dtype)
    )

    def refine(carry: PyTree) -> PyTree:
        count, length, below, above, first_slope, _ = carry
        slope = compute_slope(length)
        first_slope = jnp.where(count == 0, slope, first_slope)
        below, above = optax.tree.where(slope < 0, ((length, slope), above), (below, (length, slope)))
        (low, low_slope) = below
        (high, high_slope) = above
        is_done = ~(first_slope < 0) | (jnp.abs(slope) <= -_SLOPE_TOLERANCE * first_slope) | (low >= max_length)
        # The secant is exact between two kinks, and bisection ensures progress.
        between = low + (high - low) * jnp.where(count % 2 == 0, low_slope / (low_slope - high_slope), 0.5)
        beyond = jnp.minimum(jnp.maximum(_EXPANSION_FACTOR * low, first_length), max_length)
        length = jnp.where(is_done, length, jnp.where(jnp.isfinite(high), between, beyond))
        return count + 1, length, below, above, first_slope, is_done

    zero = jnp.zeros((), x.dtype)
    start = 0, zero, (zero, zero), (zero + jnp.inf, zero), zero, jnp.bool_(False)
    length = lax.while_loop(lambda carry: ~carry[-1] & (carry[0] < _MAX_LINE_TRIALS), refine, start)[1]
    return length, *(each.astype(x.dtype) for each in (gap, deviation, jnp.abs(z).mean(), misfit))
