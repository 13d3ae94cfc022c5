"""The configuration of a run, the carry of its loop, and the evaluation of its stopping rule."""

import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax

from sgdjax._jax.control import TransformContext
from sgdjax.base.pytrees import PyTree, cast_floats_like
from sgdjax.base.values import static, value
from sgdjax.objectives.problem import Problem
from sgdjax.runs.recording import Recorder
from sgdjax.runs.stopping import DueTest, EpochEnd, FullPass, Stop
from sgdjax.runs.update_rule import UpdateRule
from sgdjax.state.parameters import Model
from sgdjax.state.results import RUNNING, History, Status
from sgdjax.state.run_state import State, find_best_models

# The default `batch_size` of `evaluate` while a run's records and stopping rules are traced.
run_batch_size = jax.make_user_context(None)


@value
class RunConfig:
    """The inputs of a run that are constant across steps."""

    problem: Problem
    rule: UpdateRule
    stop: Stop | None
    recorders: tuple[Recorder, ...]
    parameter_count: int
    context: TransformContext = static(default=TransformContext())
    cancellable_steps: int | None = static(default=None)  # the budget, if Ctrl-C in a sweep must be able to end the run

    @property
    def has_epochs(self) -> bool:
        """Whether the loop has work to do at the end of each epoch."""
        return self.problem.source.ends_epochs and (self.stop is not None or self.rule.has_epochs)

    @property
    def stop_intervals(self) -> tuple[int, ...]:
        """The values of `every` among the stopping rules."""
        return () if self.stop is None else tuple(filter(None, self.stop.check_intervals))

    @property
    def check_periods(self) -> dict[int | None, int]:
        """The period of each kind of check that the loop makes, by its `every`, or None for the end of an epoch."""
        periods: dict[int | None, int] = {every: every for every in self.stop_intervals}
        return {None: cast(int, self.problem.source.period), **periods} if self.has_epochs else periods

    def is_check_due(self, step: jax.Array, every: int | None) -> jax.Array | bool:
        """For use at a step where some check is due."""
        periods = self.check_periods
        return every in periods and (len(periods) == 1 or lax.rem(step, jnp.int32(periods[every])) == 0)

    @property
    def can_stop(self) -> bool:
        return self.stop is not None or self.rule.can_end_run

    def get_answer_params(self, state: State) -> PyTree:
        """The method's current answer, as passed to records and stopping rules."""
        return self.rule.get_answer(self.problem, state.params, state.method)

    def get_model(self, state: State) -> Model:
        if state.mean_model_state is None:
            return Model(self.get_answer_params(state), state.model_state)
        model_state = cast_floats_like(state.mean_model_state, state.model_state)
        return Model(self.get_answer_params(state), model_state)

    def get_problem_at(self, model_state: PyTree, key: jax.Array) -> Problem:
        """The problem for evaluating the loss between steps. A `BatchLoss` gets `model_state` and a fixed key."""
        return self.problem.with_context(model_state, key, jnp.int32(0))

    def get_answer(self, state: State) -> Model:
        model = self.get_model(state) if self.stop is None else self.stop.get_answer(self.get_model(state), state.stop)
        if state.retained and not find_best_models(state.stop):
            best, step = state.retained[0]
            model = best.select_answer(model, state.step == step)
        return Model(self.problem.layout.cast_to_user_dtypes(model.params), model.state)

    def with_history_capacities(self, capacities: Iterable[int]) -> "RunConfig":
        """Returns a copy whose histories hold `capacities` entries, one count for each recorder."""
        pairs = zip(self.recorders, capacities, strict=True)
        return replace(self, recorders=tuple(replace(recorder, capacity=capacity) for recorder, capacity in pairs))


class RunProgress(NamedTuple):
    """The part of the loop carry that is batched under vmap."""

    state: State
    status: jax.Array
    histories: tuple[History, ...]


class LoopCounters(NamedTuple):
    """The part of the loop carry that is unbatched under vmap, so that periodic work remains conditional.

    It keeps advancing after some of the runs have stopped.
    """

    step: jax.Array
    next_due: tuple[jax.Array, ...]  # the step of each record's next entry
    entry_counts: tuple[jax.Array, ...]  # in each history


class CheckedState(NamedTuple):
    """A state, with the status and the metric from the end-of-epoch checks."""

    state: State
    status: jax.Array
    metric: PyTree


def check_stop(run: RunConfig, state: State, status: jax.Array) -> CheckedState:
    """Evaluates the stopping rules that are due, and merges their status with the method's `status`."""
    if run.stop is None:
        return CheckedState(state, status, None)
    problem = lax.stop_gradient(run.get_problem_at(run.get_model(state).state, state.key))
    state, stop_status, metric = apply_stop(run, problem, state, functools.partial(run.is_check_due, state.step))
    # The method's convergence test applies to its own iterate, not to an answer chosen by the stopping rule.
    status = jnp.where((status == Status.CONVERGED) & run.stop.has_separate_answer(state.stop), Status.STALLED, status)
    return CheckedState(state, jnp.where(status == RUNNING, stop_status, status).astype(jnp.int32), metric)


def apply_stop(run: RunConfig, full_pass: FullPass, state: State, is_due: DueTest) -> CheckedState:
    """Evaluates the stopping rule with the loss and the gradient that `full_pass` provides."""
    assert run.stop is not None
    with run_batch_size(run.problem.source.batching.batch_size):
        epoch = EpochEnd(state.step, run.get_model(state), state.key, full_pass)
        status, stop, metric = run.stop.evaluate_if_due(state.stop, epoch, is_due, run.recorders[0].fill_value)
    return CheckedState(replace(state, stop=stop), status, metric)


def score_last_step(run: RunConfig, state: State, full_pass: FullPass | None = None) -> tuple[PyTree, PyTree]:
    """The stopping rule's state and metric, once the latest iterate has been compared with the best one."""
    assert run.stop is not None
    model = run.get_model(state)
    full_pass = full_pass or lax.stop_gradient(run.get_problem_at(model.state, state.key))
    return run.stop.score_last_step(state.stop, EpochEnd(state.step, model, state.key, full_pass))


def create_empty_metric(run: RunConfig, state: State) -> PyTree:
    return None if run.stop is None else run.stop.create_empty_metric(state.stop, run.recorders[0].fill_value)
