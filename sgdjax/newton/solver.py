"""The iteration: evaluate the trial, update the curvature, propose the next trial, and run a test if one is due."""

import dataclasses
import functools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sgdjax.base import pytrees
from sgdjax.base.values import stored_as
from sgdjax.data.batches import BlockSelection
from sgdjax.newton import convergence, kernels, linear_kernels, restarts, subproblem, subsampling
from sgdjax.newton.backend import Array, get_namespace
from sgdjax.newton.convergence import TestSchedule, TestState, Verdict
from sgdjax.newton.curvature import CurvaturePolicy, CurvatureState, UpdateRequest
from sgdjax.newton.model import QuadraticModel
from sgdjax.newton.objective import FlatObjective, Point
from sgdjax.newton.restarts import Neighbourhood
from sgdjax.newton.smoothing import Smoothing
from sgdjax.newton.subsampling import Subsample
from sgdjax.newton.tolerances import ROUNDING_ULPS, Tolerances
from sgdjax.newton.trust_region import Trial, TrustRegion
from sgdjax.state.results import RUNNING, Status

# Products with the Hessian in one iteration: at least so many, plus this fraction of all passes so far.
_MIN_PRODUCTS = 20
_PRODUCTS_PER_PASS = 0.25
_MIN_PRODUCTS_IN_A_TEST = 100
_MAX_PRODUCTS = 1000
_SAMPLE_TOLERANCE, _MIN_USEFUL_DECREMENT = 16, 1.5  # in sampling errors: that ends a sample, and that is worth a step
_MAX_ITERATIONS_ON_A_SAMPLE = 30
_MODEL_MARGIN = 100  # by which the model's estimate of a rounding error must pass, to spare a pass over the data
_MIN_CURVATURE_DOUBLINGS = 4  # of the rows that give the Hessian, once a sample has been left
_STATUSES = {
    Verdict.UNDECIDED: Status.COMPLETED,
    Verdict.MINIMISER: Status.CONVERGED,
    Verdict.NONFINITE_LOSS: Status.DIVERGED,
}
_STATUS_BY_VERDICT = np.array([_STATUSES.get(verdict, Status.STALLED) for verdict in Verdict], np.int32)


@stored_as(
    "point start first_loss noise curvature region trial is_restart is_slow schedule test iterations passes subsample"
)
class SolverState(NamedTuple):
    point: Point  # the last accepted one
    start: Array
    first_loss: Array
    noise: Array  # the rounding error of the point's loss
    curvature: CurvatureState
    region: Any
    trial: Trial
    is_restart: Array  # whether the trial comes from a restart and not from the model
    is_slow: Array  # whether the last decrement ratio exceeded `slow_ratio`
    schedule: TestSchedule
    test: TestState
    iteration_count: Array
    passes: Array
    subsample: Subsample | None

    @property
    def status(self) -> Array:
        return get_namespace(self.start).asarray(_STATUS_BY_VERDICT)[self.test.verdict]

    @property
    def total_passes(self) -> Array:
        return self.passes if self.subsample is None else self.passes + self.subsample.passes

    def get_answer(self) -> tuple[Array, Array]:
        """The point to return, and its loss. Steps on a smoothed loss may raise the true one above its first value."""
        xp = get_namespace(self.start)
        (x, loss, _) = self.point
        is_worse = loss > self.first_loss + ROUNDING_ULPS * xp.finfo(x.dtype).eps * abs(self.first_loss)
        return xp.select_tree(is_worse, (self.start, self.first_loss), (x, loss))


@dataclasses.dataclass(frozen=True)
class Solver:
    """The choices that depend only on the shapes of a problem."""

    curvature: CurvaturePolicy
    globalization: Any  # a TrustRegion, or Smoothing
    working_set_capacity: int
    first_stride: int

    @classmethod
    def from_objective(cls, objective: FlatObjective) -> "Solver":
        summands: Any = objective.loss.summands
        rank = (
            objective.loss.dataset.batching.row_count * summands.output_count if summands.is_linear else objective.size
        )
        max_rank = rank if rank < objective.size and objective.penalty.l2 is None and objective.has_all_rows else None
        curvature = CurvaturePolicy.from_objective(objective)
        if capacity := 0 if curvature.is_exact else subproblem.choose_capacity(objective, max_rank):
            curvature = CurvaturePolicy.from_objective(objective, is_diagonal=True)
        stride = subsampling.choose_first_stride(objective) if objective.has_all_rows and not curvature.is_exact else 1
        return cls(curvature, (Smoothing if summands.is_nonsmooth else TrustRegion)(max_rank), capacity, stride)

    def create_state(self, objective: FlatObjective, x: Array) -> SolverState:
        xp = objective.xp
        x = objective.penalty.project(x)
        zero = xp.zeros((), x.dtype)
        largest = xp.get_largest(x.dtype)
        return SolverState(
            point=Point(x, zero + xp.inf, xp.zeros_like(x)),
            start=x,
            first_loss=zero + xp.inf,
            noise=zero,
            curvature=self.curvature.create_state(objective, x),
            region=self.globalization.create_state(objective, x),
            trial=Trial(x, zero),
            is_restart=xp.asarray(False),
            is_slow=xp.asarray(True),
            schedule=TestSchedule.create_empty(x),
            test=TestState.create_empty(x),
            iteration_count=xp.int32(0),
            passes=zero,
            subsample=None if self.first_stride == 1 else Subsample(xp.int32(self.first_stride), zero, largest),
        )

    def get_objective(self, objective: FlatObjective, state: SolverState) -> FlatObjective:
        """As the last iteration saw it: on a sample, or smoothed."""
        if state.subsample is not None:
            objective = objective.with_loss(selection=BlockSelection(state.subsample.stride))
        return self.globalization.get_objective(objective, state.region)

    @property
    def is_cheap(self) -> bool:
        return self.curvature.is_cheap

    def resume(self, objective: FlatObjective, state: SolverState | None, x: Array) -> SolverState:
        """The state itself, or a new search from x if the state does not belong to x and to this objective."""
        xp = objective.xp
        new_state = self.create_state(objective, x)
        if not pytrees.have_same_types(state, new_state):
            return new_state
        assert state is not None
        old = state.point
        answer = state.get_answer()[0]

        def has_changed() -> Array:
            new = self.get_objective(objective, state).evaluate(objective.penalty.project(old.x))
            change = xp.norm((new.gradient - old.gradient) / state.curvature.hessian.scale)
            is_same = (abs(new.loss - old.loss) <= ROUNDING_ULPS * state.noise) & (
                change**2 <= ROUNDING_ULPS * state.noise
            )
            return ~(is_same & (abs(new.x - old.x) <= ROUNDING_ULPS * objective.eps * abs(old.x).max()).all())

        matches_state = (answer.astype(xp.float32) == x.astype(xp.float32)).all()  # x may have been stored in float32
        is_stale = xp.compute_if(matches_state & (state.iteration_count > 0), has_changed, xp.asarray(True))
        return xp.compute_if(is_stale, lambda: self.create_state(objective, xp.where(matches_state, answer, x)), state)

    def solve(self, objective: FlatObjective, x: Array, key: Array, max_epochs: int) -> tuple[Array, bool]:
        """On the host: the answer, and whether it is a minimiser."""
        state = self.create_state(objective, x)
        for _ in range(max_epochs):
            state = self.run_epoch(objective, state, key)
            if state.test.verdict != Verdict.UNDECIDED:
                break
        return state.get_answer()[0], state.test.verdict == Verdict.MINIMISER

    def accepts_rounding(self, objective: FlatObjective, state: SolverState, rounded: Array, dtype: Any) -> Array:
        """Whether the answer is still a minimiser once it has been `rounded` to a coarser dtype."""
        point = state.point
        hessian = state.curvature.hessian
        coarse = replace(objective, precision=dtype)
        neighbourhood = Neighbourhood(
            coarse, point, hessian, Tolerances.from_point(point, hessian, objective), state.start, False
        )
        if objective.loss.summands.is_nonsmooth:  # the loss rises in proportion to the step
            excess = self.get_objective(objective, state).evaluate(rounded).loss - point.loss
            return excess <= convergence.MAX_ROUNDED_EXCESS * abs(point.loss) + ROUNDING_ULPS * coarse.eps * abs(
                state.first_loss
            )
        step = rounded - point.x
        misfit = min(abs(point.loss), neighbourhood.tolerances.variation)
        if convergence.is_excess_acceptable(
            neighbourhood, _MODEL_MARGIN * objective.xp.vdot(step, hessian.multiply(step)), misfit
        ):
            return True
        return convergence.is_excess_acceptable(
            neighbourhood, objective.evaluate_trial(rounded).loss - point.loss, misfit
        )

    def run_epoch(self, objective: FlatObjective, state: SolverState, key: Array) -> SolverState:
        """One iteration. The first epoch also evaluates the start and any samples, so each ends on all the rows."""

        def is_unfinished(carry: tuple[Array, SolverState]) -> Array:
            is_first, state = carry
            is_starting = state.iteration_count < 2
            if state.subsample is not None:
                is_starting = is_starting | (state.subsample.stride > 1)
            return is_first | (is_starting & (state.status == RUNNING))

        def iterate(carry: tuple[Array, SolverState]) -> tuple[Array, SolverState]:
            state = self._iterate(objective, carry[1], key)
            if state.subsample is not None:
                state = self._grow_sample(objective, state)
            if objective.xp.is_traced or objective.loss.dtype != np.float64:  # a wider integer is harmless on the host
                state = objective.xp.cast_like(state, carry[1])
            return objective.xp.asarray(False), state

        return objective.xp.while_loop(is_unfinished, iterate, (objective.xp.asarray(True), state))[1]

    def _iterate(self, objective: FlatObjective, old: SolverState, key: Array) -> SolverState:
        xp = objective.xp
        is_first = old.iteration_count == 0
        is_test_due = old.schedule.is_due
        old = old._replace(region=self.globalization.begin_trial(old.region))
        objective = self.get_objective(objective, old)

        # An exception at the initial point propagates.
        evaluate = objective.evaluate if not xp.is_traced and is_first else objective.evaluate_trial
        new = evaluate(old.trial.x)
        has_moved, region = self.globalization.evaluate_trial_step(
            objective, old.region, old.curvature.hessian, old.point, new, old.trial.predicted_reduction, old.noise
        )
        is_stepped = has_moved & ~is_first & ~old.is_restart
        has_moved = is_first | (has_moved & ((new.loss <= old.first_loss) | objective.loss.summands.is_nonsmooth))
        region = xp.select_tree(is_first | old.is_restart, old.region, region)
        point = xp.select_tree(has_moved, new, old.point)

        def record_step() -> CurvatureState:
            return self.curvature.record_step(objective, old.curvature, old.point, new, old.noise)

        curvature = xp.compute_if(is_stepped & has_moved, record_step, old.curvature)
        request = UpdateRequest(point, old.start, old.passes + 1, key, has_moved, old.is_slow, is_test_due)
        curvature, passes = self.curvature.update(objective, curvature, request)
        tolerances = Tolerances.from_point(point, curvature.hessian, objective)
        model = self._create_model(objective, curvature, point, tolerances, passes, is_test_due)
        proposal, region = self.globalization.propose(objective, region, model, point)
        if objective.loss.summands.is_nonsmooth:
            tolerances = Tolerances.from_point(point, curvature.hessian, objective, proposal.duality_gap)

        neighbourhood = Neighbourhood(objective, point, curvature.hessian, tolerances, old.start, self.is_cheap)
        if xp.is_traced:
            neighbourhood = replace(neighbourhood, is_tested=is_test_due & (old.status == RUNNING))
        test = old.test._replace(verdict=xp.int32(0), min_loss=xp.where(is_first, point.loss, old.test.min_loss))
        best, extra_passes = xp.compute_if(is_first, lambda: restarts.improve_start(neighbourhood), (point, 0 * passes))
        test, best, extra_passes = xp.compute_if(
            is_test_due,
            lambda: convergence.check_convergence(neighbourhood, proposal, test),
            (test, best, extra_passes),
        )
        is_restart = best.loss < point.loss
        if neighbourhood.is_small_nonlinear:  # the old radius says nothing of the new point
            region = xp.select_tree(is_restart, self.globalization.create_state(objective, point.x), region)
        schedule = old.schedule.update(neighbourhood, proposal, has_moved, test.min_loss)
        trial = xp.select_tree(is_restart, Trial(best.x, point.loss - best.loss), proposal.trial)
        if (
            not objective.has_all_rows
        ):  # a stream's pass at this point is at hand, so the test need not wait for another
            trial = xp.select_tree(
                schedule.is_due & has_moved & ~is_test_due & ~is_restart, Trial(point.x, 0 * passes), trial
            )
        is_fast = schedule.decrement < self.curvature.slow_ratio * old.schedule.decrement
        return SolverState(
            point=point,
            start=old.start,
            first_loss=xp.where(is_first, point.loss, old.first_loss),
            noise=tolerances.noise,
            curvature=curvature,
            region=region,
            trial=trial,
            is_restart=is_restart,
            is_slow=is_first | ~is_fast | ~proposal.newton.is_solved,
            schedule=schedule._replace(is_due=schedule.is_due & ~is_restart),
            test=test._replace(verdict=convergence.find_failure(point, test.verdict)),
            iteration_count=old.iteration_count + 1,
            passes=passes + proposal.newton.passes + extra_passes,
            subsample=old.subsample,
        )

    def _create_model(
        self,
        objective: FlatObjective,
        curvature: CurvatureState,
        point: Point,
        tolerances: Tolerances,
        passes: Array,
        is_test_due: Array,
    ) -> QuadraticModel:
        xp = objective.xp
        hessian = curvature.hessian
        summands = objective.loss.summands
        model = QuadraticModel(
            point.x,
            point.gradient,
            objective.penalty,
            hessian,
            curvature.lbfgs,
            xp.asarray(False),
            is_for_test=is_test_due,
        )
        if self.curvature.is_exact:
            can_accelerate = summands.is_least_squares and objective.penalty.is_smooth and not summands.may_raise
            if not (can_accelerate and objective.has_all_rows):
                return model

            def compute_residual_curvature(step: Array) -> Array:
                return objective.call_kernel(kernels.compute_gauss_newton, point.x, hessian.vectors, step, None)[1]

            return replace(model, compute_residual_curvature=compute_residual_curvature)
        needs_proof = is_test_due
        if objective.has_all_rows and objective.penalty.is_smooth and summands.is_linear:
            # A sample with a fraction s of the rows has at most 1/s times their curvature, which bounds the decrement.
            bound = (
                xp.vdot(point.gradient, model.solve(point.gradient))
                / 2
                / self.curvature.get_sampled_fraction(curvature)
            )
            needs_proof = is_test_due & ~(hessian.is_accurate & hessian.is_convex & (bound <= tolerances.negligible))
        max_products = xp.where(
            is_test_due, xp.maximum(passes, _MIN_PRODUCTS_IN_A_TEST), _MIN_PRODUCTS + _PRODUCTS_PER_PASS * passes
        )
        host_loss = objective.host_loss
        if capacity := self.working_set_capacity:
            factory = subproblem.create_preconditioner_factory(objective, point.x, hessian.scale, capacity)
            model = replace(model, preconditioner_factory=factory)
        elif (
            host_loss
            and not host_loss.is_large
            and objective.has_all_rows
            and hessian.vectors is None
            and len(point.x) == 1
        ):
            create_product = functools.partial(linear_kernels.create_subset_product, host_loss, point.x)
            model = replace(model, create_subset_product=create_product)
        return replace(
            model,
            uses_products=needs_proof | self.curvature.needs_products(curvature),
            compute_product=lambda vector: objective.compute_hessian_product(point.x, vector),
            max_products=xp.minimum(max_products, _MAX_PRODUCTS).astype(xp.int32),
            negligible_reduction=tolerances.negligible,
        )

    def _grow_sample(self, objective: FlatObjective, state: SolverState) -> SolverState:
        """The search on the next sample, if it is done with this one."""
        xp = objective.xp
        sample = state.subsample
        point = state.point
        schedule = state.schedule
        assert sample is not None
        is_first = state.iteration_count == 1
        is_first_sample = sample.passes == 0
        sample = sample._replace(start_loss=xp.where(is_first & is_first_sample, point.loss, sample.start_loss))
        # Rows that the last sample missed may find its answer far worse than the start, or not finite.
        is_acceptable = (point.loss <= sample.start_loss + abs(sample.start_loss)) & xp.isfinite(point.gradient).all()
        has_failed = is_first & ~is_first_sample & ~is_acceptable & (point.x != state.start).any()
        variation = state.curvature.hessian.compute_variation()
        error = subsampling.estimate_sampling_error(objective, variation, point.loss, sample.stride)
        is_close = schedule.decrement <= _SAMPLE_TOLERANCE * error
        is_stuck = schedule.is_due | (state.test.verdict != Verdict.UNDECIDED)
        is_done = (sample.stride > 1) & (is_close | is_stuck | (state.iteration_count >= _MAX_ITERATIONS_ON_A_SAMPLE))

        def start_next_sample() -> SolverState:
            x = xp.where(is_close & (schedule.decrement > _MIN_USEFUL_DECREMENT * error), state.trial.x, point.x)
            new = self.create_state(objective, xp.where(has_failed, state.start, x))
            whole_passes = xp.floor(state.passes)  # the rest went into the curvature, which samples all rows
            passes = sample.passes + whole_passes / sample.stride.astype(x.dtype) + (state.passes - whole_passes)
            stride = xp.where(has_failed, xp.int32(1), sample.stride // subsampling.GROWTH_FACTOR)
            measurement_count = xp.maximum(state.curvature.measurement_count, _MIN_CURVATURE_DOUBLINGS)
            curvature = new.curvature._replace(measurement_count=measurement_count)
            return new._replace(
                start=state.start, curvature=curvature, subsample=Subsample(stride, passes, sample.start_loss)
            )

        return xp.compute_if(is_done | has_failed, start_next_sample, state._replace(subsample=sample))
