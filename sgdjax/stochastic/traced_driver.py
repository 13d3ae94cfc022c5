"""A run under jit, vmap or grad: one `lax.scan` over segments of the loop."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sgdjax._jax import debugging, meshes, tuning
from sgdjax._jax.compilation import run_transformable
from sgdjax._jax.control import Mapper, TransformContext, call_with_context, compute_if, vmap_masked
from sgdjax._jax.jaxprs import iterate_equations
from sgdjax._jax.staging import Staged
from sgdjax.base.pytrees import PyTree
from sgdjax.base.values import StaticArgument
from sgdjax.runs import config
from sgdjax.runs.config import LoopCounters, RunConfig, RunProgress
from sgdjax.runs.divergence import has_diverged
from sgdjax.runs.initial_state import InitialState, NewRun
from sgdjax.runs.update_rule import RunOutput
from sgdjax.state.parameters import Model
from sgdjax.state.results import History, Status
from sgdjax.state.run_state import State, find_best_models
from sgdjax.stochastic import batch_compaction, cancellation, loop

_MAX_SEGMENT_STEPS = 2**30


def run_traced(
    run: RunConfig, initial_state: InitialState, step_count: int
) -> tuple[Model, State, tuple[jax.Array, tuple[History, ...]]]:
    """Returns the answer, the last state, the status and the histories."""
    run = run.with_history_capacities(
        recorder.count_max_entries(0 if initial_state.is_new else None, step_count) for recorder in run.recorders
    )
    if cancellation.is_cancellable.value:
        run = replace(run, cancellable_steps=step_count)
    with debugging.disable_checks():
        is_compactable = batch_compaction.supports_compaction(run, initial_state, step_count)
        function = _run_compactable if is_compactable else _run_under_transformations
        answer, state, other_outputs = run_transformable(function, run, initial_state, StaticArgument(step_count))
    return debugging.check_values(answer), state, other_outputs


def has_compactable_run(function: Staged) -> bool:
    """Whether `function` makes a run that vmap would regroup as others stop."""
    equations = iterate_equations(function.code.jaxpr, opaque={"custom_vmap_call"})
    return any(equation.params.get("name") == _run_compactable.__name__ for equation in equations)


def _run_compactable(run: RunConfig, initial_state: InitialState, step_count: StaticArgument) -> RunOutput:
    def choose_mapper(run_count: int, batched: PyTree) -> Callable[..., RunOutput] | None:
        if tuning.choose_compaction_width(run_count) < run_count:
            return functools.partial(_run_compacted, run_count, batched, step_count.value)
        return None

    return _run_under_transformations(run, initial_state, step_count, choose_mapper)


def _run_under_transformations(
    run: RunConfig, initial_state: InitialState, step_count: StaticArgument, mapper: Mapper | None = None
) -> RunOutput:
    def run_in_context(context: TransformContext, run: RunConfig, initial_state: InitialState) -> RunOutput:
        def run_steps() -> RunOutput:
            return _scan_segments(replace(run, context=context), initial_state, step_count.value)

        def run_without_derivative() -> RunOutput:
            return call_with_context(run_in_context, run, initial_state, constant=True, mapper=mapper)

        if context.is_differentiated:
            return run.rule.differentiate_run(run.problem, run_steps, run_without_derivative)
        return run_steps()

    return call_with_context(run_in_context, run, initial_state, mapper=mapper)


def _with_spare_entry(run: RunConfig) -> RunConfig:
    """Adds one entry to each history, so that a full history never ends the loop."""
    return run.with_history_capacities(recorder.capacity + 1 for recorder in run.recorders)


def _ends_epoch(run: RunConfig, initial_state: InitialState, step_count: int) -> bool:
    """Whether the budget is known at trace time to end at a check of the stopping rule."""
    return initial_state.is_new and not run.stop_intervals and step_count % cast(int, run.problem.source.period) == 0


def _run_compacted(
    run_count: int, batched: PyTree, step_count: int, run: RunConfig, initial_state: NewRun
) -> RunOutput:
    run = _with_spare_entry(run)
    run_mask = _with_spare_entry(batched[0])
    progress, counters = batch_compaction.run_with_compaction(
        run_count, (run_mask, batched[1]), run, initial_state, step_count
    )
    ends_epoch = _ends_epoch(run, initial_state, step_count)
    return vmap_masked(
        (run_mask, True, False), lambda run, *end: _finish_run(run, ends_epoch, *end), run, progress, counters
    )


def _scan_segments(run: RunConfig, initial_state: InitialState, step_count: int) -> RunOutput:
    """Under grad, segments of √B blocks are checkpointed, so a run of B blocks stores O(√B) states."""
    state = initial_state.create_first_state(run)
    run = _with_spare_entry(run)
    block_size = loop.choose_block_size(run)
    last_step = state.step + step_count
    segment_blocks = math.isqrt(step_count // block_size) + 1
    segment_steps = min(segment_blocks * block_size, _MAX_SEGMENT_STEPS)

    def run_segment(carry: loop.LoopCarry, _: None) -> tuple[loop.LoopCarry, None]:
        step = carry[1].step
        end = step + jnp.minimum(last_step - step, segment_steps - lax.rem(step, np.int32(block_size)))
        return loop.advance_run(run, carry, end, last_step, segment_blocks), None

    segment_count = -(-(step_count + (0 if initial_state.is_new else block_size)) // segment_steps)
    body = jax.checkpoint(run_segment, prevent_cse=False) if run.context.is_differentiated else run_segment
    carry = meshes.attach_current_mesh(loop.create_carry(run, state, initial_state.is_new))
    (progress, counters), _ = lax.scan(body, carry, length=max(segment_count, 1))
    return _finish_run(run, _ends_epoch(run, initial_state, step_count), progress, counters)


def _score_last_step(run: RunConfig, progress: RunProgress, counters: LoopCounters) -> RunProgress:
    state = progress.state

    def compute_scores() -> tuple[PyTree, list[PyTree]]:
        stop, metric = config.score_last_step(run, state)

        def amend_metric(history: History, entry_count: jax.Array) -> PyTree:
            is_last = (history.step == state.step) & (jnp.arange(len(history.step)) == entry_count - 1)
            return jax.tree.map(lambda new, column: jnp.where(is_last, new, column), metric, history.metric)

        return stop, list(map(amend_metric, progress.histories, counters.entry_counts))

    unscored = state.stop, [history.metric for history in progress.histories]
    stop, metrics = compute_if(state.step > 0, compute_scores, unscored)
    histories = tuple(replace(history, metric=new) for history, new in zip(progress.histories, metrics, strict=True))
    return RunProgress(replace(state, stop=stop), progress.status, histories)


def _finish_run(run: RunConfig, ends_epoch: bool, progress: RunProgress, counters: LoopCounters) -> RunOutput:
    if find_best_models(progress.state.stop) and not ends_epoch:
        progress = _score_last_step(run, progress, counters)
    is_diverged = has_diverged(run, progress, counters)
    params, model_state = run.get_answer(progress.state)
    if run.problem.has_faulty_data is not None:
        is_diverged |= run.problem.has_faulty_data
    answer = Model(jax.tree.map(lambda x: jnp.where(is_diverged, jnp.nan, x), params), model_state)
    status = jnp.where(is_diverged, np.int32(Status.DIVERGED), progress.status)
    return answer, progress.state, (status, jax.tree.map(lambda x: x[:-1], progress.histories))
