"""The convergence test, and when to run it.

With a new Hessian H, a point is a minimiser if
1. H has no negative eigenvalue, and the Newton decrement is negligible (Boyd and Vandenberghe, 2004);
2. the quadratic model is valid: the gradient is linear over several Newton steps to either side. By Kantorovich's
   theorem a minimiser then lies that close. An exponential tail fails, since a Newton step leaves 1/e of its gradient;
3. any null space of H is no plateau: along it the loss is constant, or rises on both sides.
"""

import enum
from typing import NamedTuple

from sgdjax._jax.dataflow import NONSMOOTH_OPERATIONS
from sgdjax.base.values import stored_as
from sgdjax.newton import restarts
from sgdjax.newton.backend import Array, get_namespace
from sgdjax.newton.objective import Point
from sgdjax.newton.restarts import Neighbourhood
from sgdjax.newton.tolerances import ROUNDING_ULPS
from sgdjax.newton.trust_region import Proposal

_PROBE_FACTOR = 64  # the model's rise at a probe, over the reduction that it verifies
_MAX_ASYMMETRY = 0.25  # of the gradient's changes to the two sides
_TAIL_TESTS = 6  # with an invalid model in a row, after which the drift of the parameters is extrapolated
_TAIL_EXTRAPOLATION = 8  # times that drift
_MIN_DRIFT = 1e-3  # relative to a parameter, for it to be named
_MAX_STALLED_TESTS = 4
_MAX_STALLED_ITERATIONS, _MAX_STALLED_SMOOTHED_ITERATIONS = 8, 40  # before a test
_PROGRESS_RATIO = 0.8  # the most of the decrement that an iteration with progress leaves
_MAX_ROUNDING_FACTOR = 64  # a loss may round so much more than its parameters do
MAX_ROUNDED_EXCESS = 1e-3  # relative to the loss: what rounding may cost a minimiser
_EXACT_FIT_ROUNDINGS = 100  # of a prediction, within which it counts as exact
_SIGNAL_FACTOR = 8  # x H x over the rise of a quadratic from x to x / 2
_MAX_MAGNITUDE = 1e100


class Verdict(enum.IntEnum):
    UNDECIDED = 0
    MINIMISER = 1
    UNBOUNDED = 2
    NO_FINITE_MINIMISER = 3
    PLATEAU = 4
    INSUFFICIENT_PRECISION = 5
    STALLED = 6
    NONFINITE_GRADIENT = 7
    NONFINITE_LOSS = 8


@stored_as("verdict involved min_loss min_decrement stalled_count invalid_count anchor")
class TestState(NamedTuple):
    """The outcome of the last test, and how close any has come."""

    verdict: Array
    involved: Array  # a mask of the parameters that the verdict is about
    min_loss: Array  # at the start or at a test
    min_decrement: Array
    stalled_count: Array  # tests in a row with no progress
    invalid_count: Array  # tests in a row that found the model invalid
    anchor: Array  # the point at an earlier one of those

    @classmethod
    def create_empty(cls, x: Array) -> "TestState":
        xp = get_namespace(x)
        largest = xp.get_largest(x.dtype)
        zero = xp.int32(0)
        return cls(zero, xp.zeros(x.shape, bool), largest, largest, zero, zero, x)


@stored_as("is_due decrement progress_loss progress_decrement stalled_count")
class TestSchedule(NamedTuple):
    is_due: Array  # whether the next iteration is a test
    decrement: Array  # the reduction that the model predicts at its own minimiser
    progress_loss: Array  # when progress was last made
    progress_decrement: Array
    stalled_count: Array  # iterations since then

    @classmethod
    def create_empty(cls, x: Array) -> "TestSchedule":
        xp = get_namespace(x)
        largest = xp.get_largest(x.dtype)
        return cls(xp.asarray(False), largest, largest, largest, xp.int32(0))

    def update(
        self, neighbourhood: Neighbourhood, proposal: Proposal, has_moved: Array, min_loss: Array
    ) -> "TestSchedule":
        xp = neighbourhood.objective.xp
        (x, loss, _) = neighbourhood.point
        tolerances = neighbourhood.tolerances
        is_smoothed = neighbourhood.objective.loss.summands.is_nonsmooth
        trial = proposal.trial
        decrement = xp.fmin(abs(proposal.newton.reduction), xp.get_largest(x.dtype))
        remaining = decrement + proposal.duality_gap
        has_progressed = (loss < self.progress_loss - tolerances.noise) | (
            remaining < _PROGRESS_RATIO * self.progress_decrement
        )
        has_progressed = has_progressed | self.is_due
        # A rejected trial with a large predicted reduction is not a stall: the region shrinks until it is small.
        is_stalled = has_moved | ~(trial.predicted_reduction > tolerances.noise) | is_smoothed
        stalled_count = (self.stalled_count + is_stalled) * ~has_progressed
        is_done = ((decrement <= tolerances.testable) & has_moved) | (trial.x == x).all()
        max_stalled = _MAX_STALLED_SMOOTHED_ITERATIONS if is_smoothed else _MAX_STALLED_ITERATIONS
        is_due = (
            (is_done & proposal.is_final)
            | (has_moved & neighbourhood.has_vanished(min_loss))
            | (stalled_count >= max_stalled)
        )
        progress_loss, progress_decrement = xp.select_tree(
            has_progressed, (loss, remaining), (self.progress_loss, self.progress_decrement)
        )
        return TestSchedule(is_due, decrement, progress_loss, progress_decrement, stalled_count)


def find_failure(point: Point, verdict: Array) -> Array:
    """The verdicts that need no test, or else `verdict`."""
    x, loss, gradient = point
    xp = get_namespace(x)
    limit = min(float(xp.finfo(x.dtype).max) ** 0.8, _MAX_MAGNITUDE)
    is_unbounded = (loss < -limit) | ((abs(x).max() > limit) & (loss < 0))
    return _select_first(
        xp,
        (~xp.isfinite(loss), xp.int32(Verdict.NONFINITE_LOSS)),
        (~xp.isfinite(gradient).all(), xp.int32(Verdict.NONFINITE_GRADIENT)),
        (is_unbounded, xp.int32(Verdict.UNBOUNDED)),
        default=verdict,
    )


def _select_first(xp: Array, *cases: tuple[Array, Array], default: Array) -> Array:
    for condition, result in reversed(cases):
        default = xp.select_tree(condition, result, default)
    return default


def is_excess_acceptable(neighbourhood: Neighbourhood, excess: Array, misfit: Array = 0.0) -> Array:
    """Whether rounding may cost a minimiser so much: little of the loss, or any amount if the fit is exact.

    `misfit` is the part of the loss that is known not to come from rounding.
    """
    objective = neighbourhood.objective
    hessian = neighbourhood.hessian
    (x, loss, _) = neighbourhood.point
    xp = objective.xp
    eps = objective.eps
    is_small = excess <= MAX_ROUNDED_EXCESS * neighbourhood.tolerances.negligible / objective.tolerance
    # What the parameters contribute to the loss. The model overstates that of a location, such as a peak's centre.
    signal = hessian.compute_quadratic_form(x)

    def measure_signal() -> Array:
        return xp.fmin(signal, _SIGNAL_FACTOR * abs(objective.evaluate_trial(x / 2).loss - loss))

    if neighbourhood.allows_far_points and not objective.loss.summands.is_linear:
        signal = xp.compute_if(~is_small & (excess <= eps * signal), measure_signal, signal)
    start_rounding = xp.minimum(
        hessian.estimate_rounding_loss(neighbourhood.start, eps),
        hessian.estimate_rounding_loss(x - neighbourhood.start, ROUNDING_ULPS * eps),
    )
    is_exact = misfit <= xp.maximum((_EXACT_FIT_ROUNDINGS * eps) ** 2 * signal, start_rounding)
    return is_small | (is_exact & (excess <= xp.maximum(eps * signal, start_rounding)))


def check_convergence(
    neighbourhood: Neighbourhood, proposal: Proposal, old: TestState
) -> tuple[TestState, Point, Array]:
    """The new state, the point from which to go on, which is lower after a restart, and the number of passes."""
    objective = neighbourhood.objective
    tolerances = neighbourhood.tolerances
    newton = proposal.newton
    xp = objective.xp
    summands = objective.loss.summands
    (x, loss, _) = neighbourhood.point
    decrement = abs(newton.reduction)
    has_progressed = (loss < old.min_loss - ROUNDING_ULPS * objective.eps * abs(loss)) | (
        decrement < old.min_decrement / 2
    )
    stalled_count = (old.stalled_count + 1) * ~has_progressed
    is_stalled = stalled_count >= _MAX_STALLED_TESTS

    # While they make progress, cheap iterations go on to the last digit. Without progress, rounding is the limit.
    is_negligible = decrement <= tolerances.negligible + xp.finfo(x.dtype).tiny
    last_digit = xp.maximum(tolerances.rounding, objective.tolerance * tolerances.negligible)
    is_rounding = decrement <= tolerances.rounding * xp.where(stalled_count > 1, _MAX_ROUNDING_FACTOR, 1)
    is_small = xp.where(
        has_progressed,
        is_negligible & ((decrement <= last_digit) | (not neighbourhood.is_cheap)),
        is_negligible | is_rounding,
    )
    # A far larger term may hide a parameter's from the decrement, but the rows' gradients do not cancel in it.
    is_uncancelled = (abs(neighbourhood.point.gradient) > neighbourhood.hessian.gradient_rms / 2) & (
        neighbourhood.hessian.gradient_rms > 0
    )
    is_hidden = (is_uncancelled & (abs(newton.x - x) > objective.eps**0.5 * abs(x))).any()
    is_small = is_small & ~(has_progressed & is_hidden & (decrement < objective.eps * abs(loss)))
    is_stationary = is_small & (newton.is_solved | (abs(loss) <= tolerances.rounding)) & proposal.is_final

    # The duality gap certifies a smoothed loss.
    is_probed = (is_negligible | is_stationary) & (not summands.is_nonsmooth)
    zero = xp.zeros((), x.dtype)
    is_valid, passes = xp.compute_if(
        is_probed,
        lambda: _check_model(neighbourhood, newton.x - x, decrement, old.invalid_count),
        (xp.asarray(True), zero),
    )
    invalid_count = (old.invalid_count + 1) * ~is_valid
    # By the second of these tests, the parameters outside a tail have settled.
    anchor = xp.where(invalid_count % _TAIL_TESTS == 2, x, old.anchor)
    drift = objective.penalty.keep_unbounded(x, x - anchor)
    is_drifting = abs(drift) > _MIN_DRIFT * abs(x)

    def follow_tail() -> tuple[Array, Array]:
        far = objective.evaluate_trial(x + _TAIL_EXTRAPOLATION * drift)
        return far.loss <= loss + tolerances.significant_change, passes + 1

    may_be_tail = ~is_valid & (invalid_count % _TAIL_TESTS == 0) & is_drifting.any()
    is_tail, passes = xp.compute_rarely(may_be_tail & neighbourhood.is_tested, follow_tail, (xp.asarray(False), passes))
    # At a jump of the second derivative, as in a squared hinge, no model is valid however short the step.
    is_piecewise = not (summands.operations.isdisjoint(NONSMOOTH_OPERATIONS) or neighbourhood.saturates)
    is_minimiser = is_stationary & (is_valid | (is_stalled & is_piecewise))
    has_ended = is_minimiser | is_stalled | is_tail

    outcome = restarts.search_neighbourhood(neighbourhood, newton, has_ended, ~(is_negligible & is_valid), old.min_loss)
    is_accurate = (
        proposal.is_accurate
        if summands.is_nonsmooth
        else is_excess_acceptable(
            neighbourhood,
            xp.maximum(decrement, neighbourhood.hessian.estimate_rounding_loss(x, objective.eps / ROUNDING_ULPS)),
        )
    )
    is_accurate = is_accurate & ~neighbourhood.is_beyond_precision()
    empty_mask = xp.zeros(x.shape, bool)
    # A linear model has no plateau but the far end of a tail, unless all its rows are on one.
    is_tail_end = ((neighbourhood.hessian.root_diagonal > 0).any() & summands.is_linear) | (old.invalid_count > 1)
    flat_verdict = xp.where(is_tail_end, xp.int32(Verdict.NO_FINITE_MINIMISER), xp.int32(Verdict.PLATEAU))
    is_moving = abs(newton.x - x) > _MIN_DRIFT * abs(x)
    verdict, involved = _select_first(
        xp,
        (outcome.divergent.any(), (xp.int32(Verdict.NO_FINITE_MINIMISER), outcome.divergent)),
        (outcome.best.loss < loss, (xp.int32(Verdict.UNDECIDED), empty_mask)),
        (is_tail, (xp.int32(Verdict.NO_FINITE_MINIMISER), is_drifting)),
        (outcome.flat.any(), (flat_verdict, outcome.flat)),
        (outcome.is_unresolved, (xp.int32(Verdict.INSUFFICIENT_PRECISION), empty_mask)),
        (is_minimiser & is_accurate, (xp.int32(Verdict.MINIMISER), empty_mask)),
        (is_stalled & is_stationary & (is_valid | ~is_accurate), (xp.int32(Verdict.INSUFFICIENT_PRECISION), is_moving)),
        (is_stalled, (xp.int32(Verdict.STALLED), is_moving)),
        default=(xp.int32(Verdict.UNDECIDED), empty_mask),
    )
    min_decrement = xp.where(has_progressed, xp.fmin(decrement, xp.get_largest(x.dtype)), old.min_decrement)
    new = TestState(
        verdict, involved, xp.minimum(loss, old.min_loss), min_decrement, stalled_count, invalid_count, anchor
    )
    return new, outcome.best, passes + outcome.passes


def _check_model(
    neighbourhood: Neighbourhood, newton_step: Array, decrement: Array, invalid_count: Array
) -> tuple[Array, Array]:
    """Whether the gradient changes by opposite amounts at x ± d, in the norm of H⁻¹; and the number of passes.

    d follows Newton's step, plus an equal share of each eigenvector, so that it also covers a tail whose slope has
    vanished. Its length alternates between that of the tolerance, over which a degenerate minimum such as w⁴ is
    symmetric, and a few Newton steps, over which a curved valley is straight.
    """
    objective = neighbourhood.objective
    hessian = neighbourhood.hessian
    tolerances = neighbourhood.tolerances
    xp = objective.xp
    penalty = objective.penalty
    (x, _, gradient) = neighbourhood.point
    # A penalised parameter has a finite minimiser whatever the loss does.
    is_probed = ~penalty.find_penalised(x)
    if penalty.lower is not None:
        is_probed = is_probed & (x > penalty.lower) & (x < penalty.upper)

    def probe() -> tuple[Array, Array]:
        root_values = xp.sqrt(hessian.values)
        whitened = hessian.to_eigenbasis(hessian.scale * newton_step) * root_values
        whitened = whitened / xp.maximum(xp.norm(whitened), xp.finfo(x.dtype).tiny)
        whitened = xp.where(
            hessian.is_null, 0, whitened + xp.where(whitened < 0, -1, 1) * xp.asarray(x.size**-0.5, x.dtype)
        )
        direction = xp.where(is_probed, hessian.from_eigenbasis(whitened / root_values) / hessian.scale, 0)
        if len(x) > 1:
            direction = direction - hessian.has_shift * direction.mean(0, keepdims=True)
        # What rounding leaves of the decrement: through the parameters, and through the sum of the rows' gradients.
        summation = (
            (ROUNDING_ULPS * objective.eps) ** 2
            * tolerances.variation
            / xp.where(hessian.is_null, xp.inf, hessian.values).min()
        )
        long_reduction = xp.maximum(tolerances.rounding + summation, tolerances.negligible)
        short_reduction = tolerances.rounding / ROUNDING_ULPS**2 + summation
        reduction = xp.maximum(decrement, xp.where(invalid_count % 2 == 0, long_reduction, short_reduction))
        quadratic_form = xp.vdot(direction, hessian.multiply(direction))
        step = (
            xp.where(quadratic_form > 0, xp.sqrt(2 * _PROBE_FACTOR * reduction) / xp.sqrt(quadratic_form), 0)
            * direction
        )
        ahead, behind = objective.evaluate_trials([penalty.project(x + step), penalty.project(x - step)])
        # The last term is what a bound or rounding took from the symmetry of the two points.
        asymmetry = ahead.gradient + behind.gradient - 2 * gradient - hessian.multiply((ahead.x - x) + (behind.x - x))

        def compute_dual_norm(vector: Array) -> Array:
            coefficients = hessian.to_eigenbasis(xp.where(is_probed, vector, 0) / hessian.scale) / root_values
            return xp.norm(xp.where(hessian.is_null, 0, coefficients))

        change = compute_dual_norm(ahead.gradient - behind.gradient)
        return (compute_dual_norm(asymmetry) <= _MAX_ASYMMETRY * change) & xp.isfinite(change), xp.asarray(2, x.dtype)

    return xp.compute_if(is_probed.any(), probe, (xp.asarray(True), xp.zeros((), x.dtype)))
