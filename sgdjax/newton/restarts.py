"""Searches around a degenerate point for a lower one. At an ordinary minimiser none of these searches runs."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sgdjax._jax.dataflow import SATURATING_OPERATIONS, desaturate_equation
from sgdjax._jax.staging import map_staged
from sgdjax.newton import kernels
from sgdjax.newton.backend import JAX, Array, Namespace, draw_uniform, get_namespace, zero_nonfinite
from sgdjax.newton.hessian import HessianApproximation
from sgdjax.newton.kernels import FlatLoss
from sgdjax.newton.objective import FlatObjective, Point, get_relative_tolerance
from sgdjax.newton.subproblem import ModelStep
from sgdjax.newton.tolerances import Tolerances

_MAX_PROJECTED_SIZE = 16  # parameters, up to which the linear ones are solved for
_PROJECTION_SWEEPS = 2
_LINEARITY_TOLERANCE = 1e-2  # the fraction of its slope that the secant step may leave in a linear parameter
_MIN_AMPLITUDE_GROWTH = 16
_RESCALED_STARTS = 24
_NEGATIVE_CURVATURE_STEPS = [sign / 8**power for power in range(6) for sign in (1, -1)]  # times √Q
_OUTWARD_FACTORS = (16, 1024)  # far enough for an exponential tail to underflow
_NULL_STEP = 4  # times the part of the parameters in the null space
_FLAT_RATIO = 3e-4  # of an eigenvalue to the largest, below which a valley is searched where progress is slow
_UNRESOLVED_STEPS = [sign / 4**power for power in range(1, 4) for sign in (1, -1)]  # times √Q / eps
_SPURIOUS_REDUCTION_FACTOR = 6
_STEEP_FACTOR = 16  # times a significant rise
_VALLEY_STEPS = (1 / 4, 1 / 16, 1 / 8, -1 / 2, 1 / 2)  # three times √Q, and two times the parameters along the valley
_NEAR_VALLEY_STEPS = 3
_VALLEY_CORRECTIONS = 4
_MAX_GROWTH_RATIO = 16  # of a parameter to its start, above which it may be diverging
_INWARD_POWERS = (-1, 1, -0.5, 0.5, -1.25, 1.25)  # of the growth that is undone; a negative one also changes the sign
_INWARD_GROUPS = 4
_UNUSED_FACTOR = 1e3  # squared tolerances of the loss, below which removing a parameter has no effect
# Powers of 2 for parameters at 0, which have no scale of their own.
_PERTURBATION_POWERS = (0, -3, -7, 1, -11, 5, *itertools.chain(*zip(range(-15, -48, -4), range(9, 42, 4), strict=True)))
_MIN_PERTURBATION_COUNT = 3
_MAX_RELATIVE_NOISE = 1e-3
_NARROW_DIVISOR = 8
_MIN_NAMED_MOVE = 1e-2  # relative to a parameter


@dataclasses.dataclass(frozen=True)
class Neighbourhood:
    """A point, and all that is known of the loss around it."""

    objective: FlatObjective
    point: Point
    hessian: HessianApproximation
    tolerances: Tolerances
    start: Array
    is_cheap: bool
    is_tested: Array = True  # false under vmap for a run that only waits while others are tested

    @property
    def saturates(self) -> bool:
        """Whether the loss can flatten without reaching a minimum."""
        return not self.objective.loss.summands.operations.isdisjoint(SATURATING_OPERATIONS)

    @property
    def allows_far_points(self) -> bool:
        """An ODE solver, for one, may raise an error or take very long there."""
        return not self.objective.loss.summands.may_raise

    @property
    def is_small_nonlinear(self) -> bool:
        return self.is_cheap and self.allows_far_points and not self.objective.loss.summands.is_linear

    def has_vanished(self, earlier_loss: Array) -> Array:
        return self.saturates & (
            abs(self.point.loss) <= get_relative_tolerance(self.objective.precision) * abs(earlier_loss)
        )

    def compute_growth(self) -> Array:
        """Each parameter's size over that of its start, or 0 if it started at 0."""
        return self.objective.xp.where(self.start != 0, abs(self.point.x / self.start), 0)

    def is_beyond_precision(self) -> Array:
        """Whether overflow or cancellation, and no minimum, may be what stopped diverging parameters."""
        xp = self.objective.xp
        eps = self.objective.eps
        hessian = self.hessian
        (x, loss, _) = self.point
        largest = xp.maximum(xp.sqrt(abs(loss)) * hessian.root_diagonal, abs(x)).max()
        is_near_overflow = largest > _MAX_RELATIVE_NOISE * xp.finfo(x.dtype).max
        if self.objective.loss.summands.is_linear:
            return is_near_overflow
        signal = hessian.compute_quadratic_form(x)
        is_noisy = (self.tolerances.noise > _MAX_RELATIVE_NOISE * abs(loss)) & (abs(loss) > eps * signal)
        terms_cancel = signal < eps**0.5 * hessian.estimate_rounding_loss(x, 1)
        has_diverged = terms_cancel & (self.compute_growth().max() > _MAX_GROWTH_RATIO)
        # In a curved valley this narrow, the rounding of a point adds curvature that hides the slope of its floor.
        is_narrow = (~hessian.is_null & (hessian.values < eps / _NARROW_DIVISOR * hessian.values.max())).any()
        return is_near_overflow | (is_noisy & (has_diverged | is_narrow))


class Outcome(NamedTuple):
    best: Point  # the point itself, unless a visibly lower one was found
    passes: Array
    flat: Array  # a mask of the parameters that are on a plateau
    divergent: Array  # a mask of those along which the loss falls for ever
    is_unresolved: Array  # whether the loss falls along a direction whose curvature is lost in rounding


def search_neighbourhood(
    neighbourhood: Neighbourhood, newton: ModelStep, has_ended: Array, is_slow: Array, earlier_loss: Array
) -> Outcome:
    """Runs each search whose precondition holds, until one finds a lower point."""
    xp = neighbourhood.objective.xp
    hessian = neighbourhood.hessian
    (x, loss, gradient) = neighbourhood.point
    summands = neighbourhood.objective.loss.summands
    empty_mask = xp.zeros(x.shape, bool)
    outcome = Outcome(neighbourhood.point, xp.zeros((), x.dtype), empty_mask, empty_mask, xp.asarray(False))
    if summands.is_nonsmooth:
        return outcome

    def run_if(flag: Array, search: Callable[[Neighbourhood, Outcome], Outcome], old: Outcome) -> Outcome:
        return xp.compute_rarely(
            flag & neighbourhood.is_tested & ~(old.best.loss < loss), lambda: search(neighbourhood, old), old
        )

    if neighbourhood.saturates and neighbourhood.allows_far_points:
        outcome = run_if(
            neighbourhood.has_vanished(earlier_loss) & (xp.vdot(gradient, x) < 0), _search_outward, outcome
        )
        outcome = run_if(has_ended & hessian.is_null.any(), _search_null_space, outcome)
    if neighbourhood.allows_far_points and neighbourhood.objective.eps > np.finfo(np.float64).eps:
        outcome = run_if(has_ended & hessian.is_null.any(), _search_unresolved, outcome)
    direction = xp.where((hessian.negative_direction != 0).any(), hessian.negative_direction, newton.negative_direction)
    outcome = run_if((direction != 0).any(), functools.partial(_search_negative_curvature, direction), outcome)
    is_needed = has_ended | is_slow
    if neighbourhood.is_small_nonlinear:
        has_valley = is_needed & _find_flat_directions(neighbourhood, is_slow).any()
        outcome = run_if(has_valley, functools.partial(_search_valley, is_slow), outcome)
        outcome = run_if(
            has_valley & (neighbourhood.compute_growth().max() > _MAX_GROWTH_RATIO), _search_inward, outcome
        )
    ranges = _compute_perturbation_ranges(neighbourhood)
    outcome = run_if(is_needed & (ranges > 0).any(), functools.partial(_perturb_unused_parameters, ranges), outcome)
    if neighbourhood.is_small_nonlinear and summands.is_least_squares and x.size <= _MAX_PROJECTED_SIZE:
        outcome = run_if(has_ended & _is_worse_than_constant(neighbourhood), _search_rescaled_starts, outcome)
    return outcome._replace(flat=outcome.flat & has_ended)


class _Samples(NamedTuple):
    """For each candidate point; 0 for one that was not reached."""

    rises: Array  # of the loss
    slopes: Array  # the gradient there, times the move
    curvatures: Array  # the change in the gradient, times the move


def _try_candidates(
    neighbourhood: Neighbourhood,
    old: Outcome,
    count: int,
    create_candidate: Callable[[Array, Point], Array],
    margin: Array = None,
) -> tuple[Outcome, _Samples]:
    """Evaluates create_candidate(index, the last point) until the loss falls by `margin`, or visibly."""
    objective = neighbourhood.objective
    point = neighbourhood.point
    xp = neighbourhood.objective.xp
    margin = neighbourhood.tolerances.significant_change if margin is None else margin

    def evaluate(carry: Any) -> Any:
        index, last, best, table = carry
        new = objective.evaluate_trial(objective.penalty.project(create_candidate(index, last).astype(point.x.dtype)))
        move = new.x - point.x
        row = xp.stack(
            [new.loss - point.loss, xp.vdot(new.gradient, move), xp.vdot(new.gradient - point.gradient, move)]
        )
        is_lower = (new.loss < xp.minimum(best.loss, point.loss - margin)) & _is_finite(new)
        return index + 1, new, xp.select_tree(is_lower, new, best), xp.set_at(table, index, row)

    def is_unfinished(carry: Any) -> Array:
        return (carry[0] < count) & ~(carry[2].loss < point.loss - neighbourhood.tolerances.significant_change)

    start = xp.int32(0), point, old.best, xp.zeros((count, len(_Samples._fields)), point.x.dtype)
    index, _, best, table = xp.while_loop(is_unfinished, evaluate, start)
    return old._replace(best=best, passes=old.passes + index.astype(old.passes.dtype)), _Samples(*table.T)


def _is_finite(point: Point) -> Array:
    xp = get_namespace(point.x)
    return xp.isfinite(point.loss) & xp.isfinite(point.gradient).all()


def _search_negative_curvature(direction: Array, neighbourhood: Neighbourhood, old: Outcome) -> Outcome:
    """Leaves a saddle, trying steps from one that would remove half the loss down to short ones."""
    xp = neighbourhood.objective.xp
    (x, loss, _) = neighbourhood.point
    lengths = xp.asarray(_NEGATIVE_CURVATURE_STEPS, x.dtype) * xp.sqrt(xp.where(loss != 0, abs(loss), 1))
    return _try_candidates(neighbourhood, old, len(lengths), lambda index, _: x + lengths[index] * direction)[0]


def _search_outward(neighbourhood: Neighbourhood, old: Outcome) -> Outcome:
    """Once the loss has all but vanished, checks whether it is 0 at multiples of the parameters."""
    xp = neighbourhood.objective.xp
    (x, loss, _) = neighbourhood.point
    direction = neighbourhood.objective.penalty.keep_unbounded(x, x)
    points = neighbourhood.objective.evaluate_trials([x + (factor - 1) * direction for factor in _OUTWARD_FACTORS])
    has_vanished = (loss != 0) & xp.stack([point.loss == 0 for point in points]).any()
    return old._replace(passes=old.passes + len(points), divergent=has_vanished & (direction != 0))


def _search_null_space(neighbourhood: Neighbourhood, old: Outcome) -> Outcome:
    """Collinear parameters are flat on both sides. The far end of a tail is flat on one side only."""
    xp = neighbourhood.objective.xp
    hessian = neighbourhood.hessian
    x = neighbourhood.point.x
    significant_change = neighbourhood.tolerances.significant_change
    parts = xp.where(hessian.is_null, hessian.to_eigenbasis(hessian.scale * x), 0)
    # In a convex loss a far step is safe, and a row may owe its large margin to parameters outside the null space.
    far = xp.where(hessian.is_null, xp.where(parts < 0, -1, 1) * hessian.compute_length(x), 0).astype(x.dtype)
    coefficients = _NULL_STEP * xp.where(hessian.is_convex, far, parts)
    direction = neighbourhood.objective.penalty.keep_unbounded(x, hessian.from_eigenbasis(coefficients) / hessian.scale)
    new, samples = _try_candidates(
        neighbourhood, old, 2, lambda index, _: xp.where(index == 0, x + direction, x - direction)
    )
    is_one_sided = (
        (samples.rises <= significant_change) & (samples.rises[::-1] > _STEEP_FACTOR * significant_change)
    ).any()
    return new._replace(flat=old.flat | (is_one_sided & (abs(direction) > _MIN_NAMED_MOVE * abs(x))))


def _search_unresolved(neighbourhood: Neighbourhood, old: Outcome) -> Outcome:
    """Columns that are only nearly collinear look null in float32, but the loss falls far along that direction.

    Along a true null direction it changes by rounding errors alone, which explain about 1/N of it by chance.
    """
    objective = neighbourhood.objective
    hessian = neighbourhood.hessian
    (x, loss, gradient) = neighbourhood.point
    xp = objective.xp
    row_count = objective.loss.dataset.batching.real_count
    coefficients = xp.where(hessian.is_null, hessian.to_eigenbasis(gradient / hessian.scale), 0)
    size = xp.where(neighbourhood.tolerances.variation > 0, neighbourhood.tolerances.variation, abs(loss))
    direction = hessian.from_eigenbasis(zero_nonfinite(coefficients / xp.norm(coefficients))) / hessian.scale
    lengths = xp.asarray(_UNRESOLVED_STEPS, x.dtype) * xp.sqrt(size) / objective.eps
    new, samples = _try_candidates(
        neighbourhood, old, len(lengths), lambda index, _: x + lengths[index] * direction, xp.inf
    )
    is_lower = samples.rises < -size * (
        _SPURIOUS_REDUCTION_FACTOR / xp.asarray(row_count, x.dtype) + _MAX_RELATIVE_NOISE
    )
    return new._replace(is_unresolved=(is_lower & (size > hessian.estimate_rounding_loss(x, objective.eps))).any())


def _find_unused(neighbourhood: Neighbourhood, ratio: float) -> Array:
    """The parameters whose whole size moves the root of the loss by less than this fraction."""
    x, loss, _ = neighbourhood.point
    return neighbourhood.hessian.root_diagonal * abs(x) <= ratio * abs(loss) ** 0.5


def _find_flat_directions(neighbourhood: Neighbourhood, is_slow: Array) -> Array:
    """A mask of eigenvectors. At a degenerate point the weakest one always counts."""
    xp = neighbourhood.objective.xp
    hessian = neighbourhood.hessian
    is_degenerate = (
        _find_unused(neighbourhood, neighbourhood.objective.eps**0.5).any() | (hessian.negative_direction != 0).any()
    )
    ratio = xp.where(
        is_slow | is_degenerate, max(_FLAT_RATIO, neighbourhood.objective.eps**0.5), neighbourhood.objective.eps**0.5
    )
    weakest = xp.where(hessian.is_null, xp.inf, hessian.values).min()
    bound = xp.maximum(ratio * hessian.values.max(), xp.where(is_degenerate, weakest, 0))
    return hessian.is_null | (hessian.values <= bound)


def _restrict_hessian(neighbourhood: Neighbourhood, is_used: Array) -> HessianApproximation:
    """The Hessian among the used parameters. The tiny scale of an unused one couples it to any flat direction."""
    xp = neighbourhood.objective.xp
    hessian = neighbourhood.hessian
    x = neighbourhood.point.x
    identity = xp.eye(x.size, dtype=x.dtype)[None]
    basis = identity * xp.where(is_used, 1 / hessian.scale, 0)[None]
    matrix = neighbourhood.objective.call_kernel(kernels.compute_second_moments, x, basis, hessian.scale, None).hessian
    values, vectors = xp.eigh(zero_nonfinite(matrix) + identity * ~is_used[None])
    return hessian._replace(vectors=vectors, values=abs(values), is_null=abs(values) <= neighbourhood.objective.eps)


def _search_valley(is_slow: Array, neighbourhood: Neighbourhood, old: Outcome) -> Outcome:
    """Steps along the flat directions, and returns to the floor of the valley in the others.

    That is how a mixture leaves the point where its components are equal, although no straight line does.
    """
    xp = neighbourhood.objective.xp
    hessian = neighbourhood.hessian
    (x, loss, _) = neighbourhood.point
    root_loss = xp.sqrt(abs(loss))
    is_used = ~_find_unused(neighbourhood, max(_FLAT_RATIO, neighbourhood.objective.eps**0.5))
    if (
        neighbourhood.objective.precision == np.float64
    ):  # in float32, rounding keeps such a scale from getting that small
        hessian = xp.compute_if(is_slow & ~is_used.all(), lambda: _restrict_hessian(neighbourhood, is_used), hessian)
    is_flat = _find_flat_directions(replace(neighbourhood, hessian=hessian), is_slow)
    units = xp.where(is_used, root_loss / hessian.scale, 0)
    along_valley = hessian.to_eigenbasis(hessian.scale * x) / root_loss

    def create_candidate(index: Array, last: Point) -> Array:
        attempt = index // _VALLEY_CORRECTIONS
        is_first = index % _VALLEY_CORRECTIONS == 0
        direction = xp.where(attempt < _NEAR_VALLEY_STEPS, xp.sign(draw_uniform(x, index)), along_valley)
        # A near step has its full length among the parameters that are moved.
        used_length = xp.norm((units > 0) * hessian.from_eigenbasis(is_flat * direction))
        direction = direction / xp.where((attempt < _NEAR_VALLEY_STEPS) & (used_length > 0), used_length, 1)
        outward = xp.asarray(_VALLEY_STEPS, x.dtype)[attempt] * is_flat * direction
        back = xp.where(is_flat, 0, -hessian.to_eigenbasis(units * last.gradient) / hessian.values / abs(loss))
        return xp.where(is_first, x, last.x) + units * hessian.from_eigenbasis(xp.where(is_first, outward, back))

    return _try_candidates(neighbourhood, old, len(_VALLEY_STEPS) * _VALLEY_CORRECTIONS, create_candidate)[0]


def _search_inward(neighbourhood: Neighbourhood, old: Outcome) -> Outcome:
    """Brings back parameters that have diverged along a flat valley, with either sign.

    For a large w, a term such as x / w is nearly 0, and the minimiser may have the opposite sign.
    Parameters often diverge together, as the two in a ratio do, so every subset of a few groups is tried.
    """
    xp = neighbourhood.objective.xp
    x = neighbourhood.point.x
    growth = neighbourhood.compute_growth()
    is_candidate = ((growth > 1) | (x.size <= _INWARD_GROUPS)) & (x != 0)
    groups = is_candidate.cumsum(1, np.int32) % _INWARD_GROUPS
    subset_count = 2**_INWARD_GROUPS - 1

    def create_candidate(index: Array, _: Point) -> Array:
        power = xp.asarray(_INWARD_POWERS, x.dtype)[index // subset_count]
        is_moved = is_candidate & ((index % subset_count >> groups) & 1 == 0)
        return xp.where(is_moved, xp.sign(power) * x / xp.where(is_moved, growth, 1).max() ** abs(power), x)

    # A term that has all but vanished shows only faintly when it is brought back.
    margin = neighbourhood.tolerances.negligible + neighbourhood.tolerances.noise
    return _try_candidates(neighbourhood, old, len(_INWARD_POWERS) * subset_count, create_candidate, margin)[0]


def _compute_perturbation_ranges(neighbourhood: Neighbourhood) -> Array:
    """For each parameter that seems to have no effect, the range within which the model predicts no change."""
    xp = neighbourhood.objective.xp
    hessian = neighbourhood.hessian
    (x, loss, gradient) = neighbourhood.point
    root_diagonal = hessian.root_diagonal
    tolerance = get_relative_tolerance(neighbourhood.objective.precision)
    small = tolerance * abs(loss)
    is_unused = (root_diagonal * abs(x) <= tolerance * xp.sqrt(_UNUSED_FACTOR * abs(loss))) & (
        abs(gradient * x) <= small
    )
    is_unused = is_unused & ((x != 0) | (root_diagonal == 0)) & (hessian.gradient_rms >= 0) & (loss != 0)
    if (
        neighbourhood.objective.loss.summands.is_linear
    ):  # a column of zeros is no plateau, nor is a squared hinge's flat part
        is_unused = is_unused & (((x != 0) & neighbourhood.saturates) | (root_diagonal == 0).all())
    is_unused = is_unused & ~neighbourhood.objective.penalty.find_penalised(x)
    ranges = xp.fmin(xp.sqrt(small) / root_diagonal, small / abs(gradient))
    return xp.where(is_unused, xp.where(xp.isnan(ranges), xp.inf, ranges) / is_unused.sum(dtype=x.dtype), 0)


def _perturb_unused_parameters(ranges: Array, neighbourhood: Neighbourhood, old: Outcome) -> Outcome:
    """Moves the parameters that seem to have no effect: first to either side, then by ever more different sizes.

    A parameter with a size is by turns shrunk, from its start if that is smaller, and scaled at random. Those at 0 are
    moved at random, then against the gradient there, and then downhill again. These are two steps of the power method,
    which find the negative curvature of a product of such parameters.
    """
    objective = neighbourhood.objective
    start = neighbourhood.start
    xp = neighbourhood.objective.xp
    x = neighbourhood.point.x
    is_zero = (x == 0) & (ranges > 0)
    base = xp.where((start != 0) & (abs(start) < abs(x)), start, x)

    def create_candidate(index: Array, last: Point) -> Array:
        depth = index.astype(x.dtype)
        random = draw_uniform(x, index)
        scaled = xp.where(
            index < 2, 2 * depth * x, base * 2 ** xp.where(index % 2 == 1, random * depth / 3, 1 - depth / 2)
        )
        previous = xp.where(is_zero, last.x, 0)
        slope = xp.where(is_zero, last.gradient, 0)
        descent = -zero_nonfinite(slope / xp.norm(slope)) * xp.norm(previous)
        attempt, phase = divmod(index + 1, 3)
        from_zero = xp.where(phase == 1, descent, previous + descent)
        from_zero = xp.where(
            (index == 0) | (phase == 0), random * 2 ** xp.asarray(_PERTURBATION_POWERS, x.dtype)[attempt], from_zero
        )
        from_zero = xp.where(index == 1, -previous, from_zero)
        if objective.penalty.lower is not None:
            is_outside = (from_zero < objective.penalty.lower) | (from_zero > objective.penalty.upper)
            from_zero = xp.where(is_outside, -from_zero, from_zero)
        return xp.clip(xp.where(is_zero, from_zero, scaled), x - ranges, x + ranges)

    attempt_count = (
        len(_PERTURBATION_POWERS)
        if neighbourhood.is_cheap and neighbourhood.allows_far_points
        else _MIN_PERTURBATION_COUNT
    )
    new, (rises, slopes, curvatures) = _try_candidates(neighbourhood, old, 3 * attempt_count - 1, create_candidate)
    # A much larger term may hide a rise in the loss, but not a slope that points back from both sides.
    significant_change = neighbourhood.tolerances.significant_change
    is_steep = slopes > _STEEP_FACTOR * abs(slopes - curvatures)
    is_bracketed = (((rises > significant_change) & (slopes > 0)) | is_steep)[:2].all()
    has_effect = (xp.isfinite(rises) & (abs(rises) > significant_change)).any() | xp.isinf(ranges).all()
    if neighbourhood.is_small_nonlinear and neighbourhood.saturates:
        moved = xp.where(xp.isinf(ranges), 2 * x + (x == 0), x)
        has_effect = xp.compute_if(
            ~has_effect, lambda: objective.call_kernel(_has_unsaturated_effect, x, moved), has_effect
        )
    return new._replace(flat=old.flat | (~is_bracketed & has_effect & (ranges > 0)))


def _has_unsaturated_effect(loss: FlatLoss, x: jax.Array, moved: jax.Array) -> jax.Array:
    """Perturbations can miss a narrow peak. This kernel checks whether the move has an effect without underflow."""
    loss = replace(
        loss, summands=map_staged(lambda staged: staged.rewrite_equations(desaturate_equation), loss.summands)
    )
    before, after = jax.lax.map(
        lambda x: loss.summands.compute_losses(loss.unpack(x), loss.dataset.data), jnp.stack([x, moved])
    )
    return jnp.any(jnp.abs(before - after) > 0)


def _compute_target_variance(loss: FlatLoss, xp: Namespace = JAX) -> Array:
    weights = loss.compute_row_weights(xp)
    targets = [xp.asarray(leaf).reshape(len(weights), -1) for leaf in jax.tree.leaves(loss.dataset.data[1])]
    return sum((weights @ abs(each - (weights @ each)[None]) ** 2).sum() for each in targets)


def _is_worse_than_constant(neighbourhood: Neighbourhood) -> Array:
    """Whether a least-squares fit is no better than the mean of its targets."""
    objective = neighbourhood.objective
    variance = objective.summarise_rows(_compute_target_variance)
    loss = neighbourhood.point.loss - objective.penalty.compute_value(neighbourhood.point.x)
    return (loss >= (1 - _MAX_RELATIVE_NOISE) * variance) & (loss > neighbourhood.tolerances.noise)


def solve_linear_parameters(objective: FlatObjective, point: Point, keeps_signs: bool = False) -> tuple[Point, Array]:
    """Minimises exactly in each parameter in which the loss is quadratic, such as an amplitude; and counts the passes.

    From a start with the wrong amplitude, Newton's first steps would distort the other parameters to make up for it.
    """
    xp = objective.xp
    size = point.x.size

    def solve_coordinate(carry: tuple[Array, Point]) -> tuple[Array, Point]:
        index, old = carry
        is_moved = (xp.arange(size) == index % size).reshape(old.x.shape)
        value = (is_moved * old.x).sum()
        slope = (is_moved * old.gradient).sum()
        length = xp.maximum(abs(value), zero_nonfinite(abs(old.loss / slope)))
        trial = objective.evaluate_trial(xp.where(is_moved, value + length, old.x))
        curvature = (xp.where(is_moved, trial.gradient, 0).sum() - slope) / length
        new = objective.evaluate_trial(objective.penalty.project(old.x - is_moved * zero_nonfinite(slope / curvature)))
        is_linear = abs((is_moved * new.gradient).sum()) <= _LINEARITY_TOLERANCE * abs(slope)
        is_linear = is_linear & ((new.x * old.x >= 0).all() | (not keeps_signs))
        return index + 1, xp.select_tree(is_linear & (new.loss < old.loss) & _is_finite(new), new, old)

    count = _PROJECTION_SWEEPS * size
    point = xp.while_loop(lambda carry: carry[0] < count, solve_coordinate, (xp.int32(0), point))[1]
    return point, xp.asarray(2 * count, point.x.dtype)


def improve_start(neighbourhood: Neighbourhood) -> tuple[Point, Array]:
    """A far better start with the linear parameters solved for, or else the point itself; and the number of passes."""
    objective = neighbourhood.objective
    point = neighbourhood.point
    xp = neighbourhood.objective.xp
    unchanged = point, xp.zeros((), point.x.dtype)
    if not neighbourhood.is_small_nonlinear or point.x.size > _MAX_PROJECTED_SIZE:
        return unchanged
    # Only an amplitude that is far too small is worth it. Otherwise the start says more, such as a peak's sign.
    coordinate_steps = -point.gradient / neighbourhood.hessian.root_diagonal**2 / point.x
    is_poor = ((coordinate_steps > _MIN_AMPLITUDE_GROWTH) & (point.x != 0)).any() & (point.loss > 0)
    is_poor = is_poor & (~neighbourhood.hessian.is_convex)
    new, passes = xp.compute_if(is_poor, lambda: solve_linear_parameters(objective, point, keeps_signs=True), unchanged)
    return xp.select_tree(new.loss < point.loss / 2, new, point), passes


def _search_rescaled_starts(neighbourhood: Neighbourhood, old: Outcome) -> Outcome:
    """Rescales each parameter of the start by a random power of 2, and solves for the linear ones."""
    objective = neighbourhood.objective
    xp = neighbourhood.objective.xp
    (x, loss, _) = neighbourhood.point

    def try_start(carry: tuple[Array, Outcome]) -> tuple[Array, Outcome]:
        index, outcome = carry
        start = neighbourhood.start * 2 ** (draw_uniform(x, index) * index.astype(x.dtype) / 2)
        new, passes = solve_linear_parameters(objective, objective.evaluate_trial(objective.penalty.project(start)))
        is_lower = (
            new.loss < xp.minimum(outcome.best.loss, loss - neighbourhood.tolerances.significant_change)
        ) & _is_finite(new)
        return index + 1, outcome._replace(
            best=xp.select_tree(is_lower, new, outcome.best), passes=outcome.passes + passes + 1
        )

    return xp.while_loop(lambda carry: carry[0] < _RESCALED_STARTS, try_start, (xp.int32(0), old))[1]
