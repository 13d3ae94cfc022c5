"""The training loop, shared by the eager and the traced driver.

It has three levels, each bounded at run time so that one program serves every budget. A block fetches the rows of
many steps. A span runs up to the next entry of a history or the next check. A step applies the method's rule.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.typing import ArrayLike

from sgdjax._jax import tuning
from sgdjax._jax.control import compute_if, reduce_any_over_batch
from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree
from sgdjax.data.batches import Batch
from sgdjax.objectives.summands import LossOutput
from sgdjax.runs import recording
from sgdjax.runs.config import (
    CheckedState,
    LoopCounters,
    RunConfig,
    RunProgress,
    check_stop,
    create_empty_metric,
)
from sgdjax.runs.recording import Recorder
from sgdjax.runs.update_rule import StepInput
from sgdjax.state.parameters import promote_to_float32
from sgdjax.state.results import RUNNING, History, Status
from sgdjax.state.run_state import RecentSums, State
from sgdjax.stochastic import cancellation

LoopCarry = tuple[RunProgress, LoopCounters]
BatchGetter = Callable[[jax.Array], Batch]  # takes a step's index within its block
_DIVERGED = np.int32(Status.DIVERGED)


class _StepCarry(NamedTuple):
    """The fields of a `State` that a step changes."""

    params: PyTree
    method: PyTree
    model_state: PyTree
    mean_model_state: PyTree
    gradient_counts: jax.Array | None
    sums: list[RecentSums]


def create_carry(run: RunConfig, state: State, is_new: ArrayLike) -> LoopCarry:
    """Returns the initial loop carry. Step 0 can get an entry only if `is_new` is true."""

    def create_history(recorder: Recorder, sums: RecentSums) -> History:
        def create_entry() -> History:
            gradient = promote_to_float32(state.params)  # only the shapes and dtypes are used
            return _create_entry(run, recorder, state, sums, state.step, gradient, create_empty_metric(run, state))

        entry = jax.eval_shape(create_entry)
        return recording.create_empty_history(entry, max(recorder.capacity, 1), recorder.fill_value)

    progress = RunProgress(state, jnp.asarray(RUNNING), tuple(map(create_history, run.recorders, state.sums)))
    next_due = tuple(recorder.get_next_entry_step(state.step - jnp.int32(is_new)) for recorder in run.recorders)
    return progress, LoopCounters(state.step, next_due, (jnp.int32(0),) * len(run.recorders))


def choose_block_size(run: RunConfig) -> int:
    source = run.problem.source
    context = run.context
    has_few_kernels = run.rule.is_plain_descent and run.problem.summands.reduction_count <= 1
    block_size = tuning.choose_block_steps(
        source.count_step_bytes(context),
        source.data_bytes,
        context.run_count,
        context.is_differentiated,
        has_few_kernels,
    )
    block_size = min(block_size, cancellation.compute_poll_interval(run) or block_size)
    if not context.is_differentiated:
        return block_size
    # Under grad every span costs a whole block.
    periods = [recorder.period for recorder in run.recorders]
    return min(block_size, *periods, *run.check_periods.values(), run.rule.min_refresh_period or block_size)


def _count_max_spans(run: RunConfig, block_size: int) -> int:
    """Returns an upper bound on the spans in a block of `block_size` steps, which must not exceed any period.

    The end of the block, a refresh and each kind of check end a span. Each entry adds one, and each gradient another.
    """
    span_count = 1 + (run.rule.min_refresh_period is not None) + len(run.check_periods)
    for recorder in run.recorders:
        entry_count = 1 if recorder.at is None else min(block_size, len(recorder.at))
        span_count += entry_count + recorder.with_gradient * (entry_count + 1)
    return span_count


def advance_run(
    run: RunConfig, carry: LoopCarry, end: jax.Array, last_step: jax.Array, max_blocks: int = 0
) -> LoopCarry:
    """Runs until step `end`, a stop, or a full history.

    The budget ends at `last_step`. Under grad, `max_blocks` is the static bound on the number of blocks.
    """
    context = run.context
    block_size = choose_block_size(run)

    def is_unfinished(carry: LoopCarry, limit: jax.Array) -> jax.Array:
        progress, counters = carry
        has_work = functools.reduce(
            operator.or_, (due == counters.step for due in counters.next_due), counters.step < limit
        )
        has_capacity = map(Recorder.has_capacity, run.recorders, counters.entry_counts)
        can_continue = functools.reduce(operator.and_, has_capacity, has_work)
        return can_continue & reduce_any_over_batch(progress.status == RUNNING)

    def run_block(carry: LoopCarry) -> LoopCarry:
        progress, counters = carry
        block_start = counters.step - lax.rem(counters.step, np.int32(block_size))
        block_end = jnp.minimum(block_start + block_size, end)
        get_batch = run.problem.source.fetch_block(progress.state.key, block_start, block_size, context)
        run_span = functools.partial(_run_span, run, get_batch, block_start, block_end, last_step)
        progress, counters = context.run_loop(
            lambda carry: is_unfinished(carry, block_end), run_span, carry, _count_max_spans(run, block_size)
        )
        if (interval := cancellation.compute_poll_interval(run)) is None:
            return progress, counters
        poll_period = np.int32(interval // block_size * block_size)
        is_cancelled = cancellation.poll_cancellation(lax.rem(counters.step, poll_period) == 0)
        return progress._replace(status=jnp.where(is_cancelled, np.int32(Status.STOPPED), progress.status)), counters

    return context.run_loop(lambda carry: is_unfinished(carry, end), run_block, carry, max_blocks)


def _run_steps(
    run: RunConfig, get_batch: BatchGetter, block_start: jax.Array, state: State, begin: jax.Array, span_end: jax.Array
) -> State:
    """Takes the steps from `begin` to `span_end`, within the block that starts at step `block_start`."""

    def take_step(index: jax.Array, carry: _StepCarry) -> _StepCarry:
        step = block_start + index
        problem = run.problem.with_context(carry.model_state, state.key, step)
        step_input = StepInput(get_batch(index), step, state.key, run.context)
        params, method_state, output = run.rule.step(problem, carry.params, carry.method, step_input)
        weight = run.problem.source.compute_batch_weight(step)
        if run.rule.skips_nonfinite_batches:
            output, weight = _mask_nonfinite_output(output, weight, carry.model_state)
        mean_model_state = carry.mean_model_state
        if mean_model_state is not None:
            averaging_weight = run.rule.get_averaging_weight(step)
            mean_model_state = problem.summands.update_mean_state(
                mean_model_state, output.model_state, averaging_weight
            )
        counts = None if carry.gradient_counts is None else carry.gradient_counts + output.gradient_counts
        sums = [each.add(output.loss, output.aux, weight) for each in carry.sums]
        return _StepCarry(params, method_state, output.model_state, mean_model_state, counts, sums)

    # `start_step` is constant within a span, and each leaf of the carry slows a small step.
    sums = [each._replace(start_step=None) for each in state.sums]  # type: ignore[arg-type]
    carry = _StepCarry(
        state.params, state.method, state.model_state, state.mean_model_state, state.gradient_counts, sums
    )
    carry = run.context.run_steps(begin - block_start, span_end - block_start, take_step, carry, choose_block_size(run))
    fields = carry._asdict()
    sums = [new._replace(start_step=old.start_step) for new, old in zip(fields.pop("sums"), state.sums, strict=True)]
    return replace(state, step=span_end, **fields).with_sums(sums)


def _mask_nonfinite_output(
    output: LossOutput, weight: jax.Array | None, old_model_state: PyTree
) -> tuple[LossOutput, jax.Array]:
    """Gives a batch with a non-finite loss or model state the weight 0, and keeps the old model state."""
    is_finite = pytrees.is_all_finite((output.loss, output.model_state))
    skipped = pytrees.zeros_like(output._replace(model_state=None))._replace(model_state=old_model_state)
    return optax.tree.where(is_finite, output, skipped), is_finite.astype(float) * (1 if weight is None else weight)


def _run_span(
    run: RunConfig,
    get_batch: BatchGetter,
    block_start: jax.Array,
    block_end: jax.Array,
    last_step: jax.Array,
    carry: LoopCarry,
) -> LoopCarry:
    """Takes the steps of one span, and then writes any entries that are due.

    The block runs from step `block_start` to `block_end`. The budget ends at `last_step`.
    """
    (state, status, histories), counters = carry
    span_end = _get_span_end(run, counters, block_end, last_step)
    is_running = status == RUNNING
    are_due = [
        recorder.is_due(span_end, due, last_step)
        for recorder, due in zip(run.recorders, counters.next_due, strict=True)
    ]

    gradient = None
    gradients_due = [is_due for recorder, is_due in zip(run.recorders, are_due, strict=True) if recorder.with_gradient]
    if gradients_due:
        gradient = compute_if(
            jnp.any(jnp.stack(gradients_due)),
            lambda: _compute_batch_gradient(run, state, get_batch(counters.step - block_start)),
            pytrees.zeros_like(promote_to_float32(state.params)),
        )

    advance_state = functools.partial(_run_steps_and_checks, run, get_batch, block_start, counters.step, span_end)
    # Under vmap or grad the loop continues after a run has stopped, so the state of that run must not be updated.
    needs_mask = run.can_stop and (run.context.run_count > 1 or run.context.is_differentiated)
    before = CheckedState(state, status, create_empty_metric(run, state))
    state, status, metric = (
        run.context.update_if(is_running, advance_state, before) if needs_mask else advance_state(before)
    )

    def update_history(
        recorder: Recorder, history: History, sums: RecentSums, due: jax.Array, index: jax.Array
    ) -> PyTree:
        is_due = recorder.is_due(span_end, due, last_step)
        empty_entry = pytrees.index_leaves(history, index)
        entry = compute_if(
            is_due & is_running,
            lambda: _create_entry(run, recorder, state, sums, span_end, gradient, metric),
            empty_entry,
        )
        restarted = pytrees.zeros_like(sums)._replace(start_step=span_end)
        sums = optax.tree.where((span_end == due) & is_running & (status != _DIVERGED), restarted, sums)
        return (
            recording.write_entry(history, index, entry),
            sums,
            recorder.get_next_entry_step(span_end),
            index + is_due.astype(jnp.int32),
        )

    recorded = map(update_history, run.recorders, histories, state.sums, counters.next_due, counters.entry_counts)
    histories, sums, next_due, entry_counts = zip(*recorded, strict=True)
    return RunProgress(state.with_sums(sums), status, histories), LoopCounters(span_end, next_due, entry_counts)


def _get_span_end(run: RunConfig, counters: LoopCounters, block_end: jax.Array, last_step: jax.Array) -> jax.Array:
    """Returns the earliest of the block's end, each record's next pause, the next check and the next refresh."""
    schedules = zip(run.recorders, counters.next_due, strict=True)
    span_end = functools.reduce(
        jnp.minimum, (recorder.get_next_pause(counters.step, due, last_step) for recorder, due in schedules), block_end
    )
    for period in map(jnp.int32, run.check_periods.values()):
        span_end = counters.step + jnp.minimum(span_end - counters.step, period - lax.rem(counters.step, period))
    return (
        span_end
        if run.rule.min_refresh_period is None
        else jnp.minimum(span_end, run.rule.get_next_refresh(counters.step))
    )


def _run_steps_and_checks(
    run: RunConfig,
    get_batch: BatchGetter,
    block_start: jax.Array,
    begin: jax.Array,
    span_end: jax.Array,
    before: CheckedState,
) -> CheckedState:
    state = _run_steps(run, get_batch, block_start, before.state, begin, span_end)
    if run.rule.min_refresh_period is not None:
        is_due = span_end == run.rule.get_next_refresh(begin)
        state = replace(state, method=run.context.update_if(is_due, run.rule.refresh, state.method))
    after = before._replace(state=state)
    if are_due := [lax.rem(span_end, jnp.int32(period)) == 0 for period in run.check_periods.values()]:
        is_due = functools.reduce(operator.or_, are_due) & (span_end > begin)
        after = run.context.update_if(is_due, lambda current: _run_checks(run, current.state, span_end), after)
    return after._replace(status=jnp.where(jnp.isfinite(after.state.loss_sum.total), after.status, _DIVERGED))


def _run_checks(run: RunConfig, state: State, step: jax.Array) -> CheckedState:
    def end_epoch(carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
        state = carry[0]
        epoch = step // jnp.int32(run.check_periods[None])
        params, method, status = run.rule.end_epoch(run.problem, state.params, state.method, epoch, state.key)
        return replace(state, params=params, method=method), jnp.asarray(status)

    carry = state, jnp.asarray(RUNNING)
    if run.rule.has_epochs:
        ends_epoch = run.is_check_due(step, None)
        carry = end_epoch(carry) if ends_epoch is True else run.context.update_if(ends_epoch, end_epoch, carry)
    return check_stop(run, *carry)


def _compute_batch_gradient(run: RunConfig, state: State, batch: Batch) -> PyTree:
    problem = run.problem.with_context(state.model_state, state.key, state.step)
    return problem.summands.compute_output_and_gradient(run.get_answer_params(state), batch)[1]


def _create_entry(
    run: RunConfig,
    recorder: Recorder,
    state: State,
    sums: RecentSums,
    step: jax.Array,
    gradient: PyTree,
    metric: PyTree,
) -> History:
    problem = run.problem
    loss, aux = sums.compute_means(state.step, run.problem.source)
    values = None
    if recorder.fn is not None:
        values = recorder.fn(run.get_model(state), gradient if recorder.with_gradient else None)
    if recorder.records_answers:
        values = values, run.get_answer(state)
    loss += problem.penalty.compute_value(run.get_answer_params(state)).astype(problem.dtype)
    passes = problem.source.count_passes(step)
    if state.gradient_counts is not None:
        batch_count, full_count = state.gradient_counts.astype(passes.dtype)
        passes += passes / jnp.maximum(step, 1).astype(passes.dtype) * batch_count + full_count
    passes, loss = run.rule.report_progress(problem, state.method, step, passes, loss)
    loss, aux = jax.tree.map(lambda x: jnp.where(step > sums.start_step, x, recorder.fill_value), (loss, aux))
    return History(step, passes, loss, values, aux, metric)
