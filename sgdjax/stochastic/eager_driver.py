"""An eager run: the loop in short segments, with progress, callbacks and Ctrl-C between them."""

import itertools
import operator
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast

import jax
import numpy as np
from jax.experimental import multihost_utils
from tqdm.auto import tqdm

from sgdjax._jax import debugging
from sgdjax._jax.compilation import get_program, run_compiled
from sgdjax._jax.tuning import get_loop_options
from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree
from sgdjax.data.sharding import spans_processes
from sgdjax.runs import pacing, result_builder
from sgdjax.runs.config import RunConfig
from sgdjax.runs.divergence import (
    Comparison,
    compare_answer,
    compare_iterate,
    compute_divergence_flags,
    evaluate_without_jit,
    format_divergence_message,
    format_increase_message,
)
from sgdjax.runs.initial_state import InitialState, create_first_state
from sgdjax.runs.recording import Callback, HistoryLog, Recorder
from sgdjax.runs.result_builder import WARNING_STACK_LEVEL, ResultBuilder, attach_partial_result
from sgdjax.state.parameters import Model
from sgdjax.state.results import RUNNING, ConvergenceWarning, DivergenceError, Result, Status
from sgdjax.state.run_state import State, find_best_models
from sgdjax.stochastic import lookahead, loop
from sgdjax.stochastic.data_providers import DataProvider, RunSnapshot

# The limits on one history within a segment.
_MAX_HISTORY_BYTES = 2**20
_MAX_ENTRIES = 1024
_ENTRY_BYTES = 16  # the size of an entry without the output of `Record.fn`


def _run_segment(
    run: RunConfig,
    state: State,
    end: jax.Array,
    last_step: jax.Array,
    starts_new_run: jax.Array,
    entry_limits: PyTree,
) -> PyTree:
    pairs = zip(run.recorders, entry_limits, strict=True)
    run = replace(run, recorders=tuple(replace(recorder, entry_limit=limit) for recorder, limit in pairs))
    progress, counters = loop.advance_run(run, loop.create_carry(run, state, starts_new_run), end, last_step)
    report = (
        progress.status,
        progress.state.step,
        counters.entry_counts,
        compute_divergence_flags(run, progress, counters),
    )
    # XLA would copy an array that it returns unchanged or twice, so the host restores those arrays.
    params, model_state = run.get_answer(progress.state)
    end_state = progress.state
    params = jax.tree.map(lambda w, iterate: None if w is iterate else w, params, end_state.params)
    answer = jax.tree.leaves(params, is_leaf=lambda w: w is None), model_state
    return replace(end_state, start=None), answer, progress.histories, report


def _choose_capacity(recorder: Recorder, callback: Callback, max_callback_entries: int) -> int:
    """A full history ends a segment, and the callbacks for its entries are then called."""
    entry_bytes = _ENTRY_BYTES + (0 if recorder.fn is None else pytrees.count_bytes(recorder.fn.outputs))
    return min(max(_MAX_HISTORY_BYTES // entry_bytes, 1), max_callback_entries if callback else _MAX_ENTRIES)


class EagerDriver:
    def __init__(
        self,
        run: RunConfig,
        initial_state: InitialState,
        provider: DataProvider,
        callbacks: Sequence[Callback],
        builder: ResultBuilder,
    ) -> None:
        with debugging.disable_checks():
            state = run_compiled(create_first_state, run, initial_state)
            state = replace(state, start=state.params) if initial_state.is_new else provider.resume_state(run, state)
        # With several processes, all must end each segment at the same step.
        arrays = jax.tree.leaves((run, state))
        self._is_multiprocess = spans_processes(arrays)
        self._uses_lookahead = (
            any(callbacks) and provider.allows_lookahead and not self._is_multiprocess and lookahead.can_replay(run)
        )
        self._entry_limit = 1  # the number of entries in a segment, for a record with a callback
        max_callback_entries = lookahead.MAX_ENTRIES if self._uses_lookahead else 1
        run = lookahead.with_answer_recording(
            run, state, [self._uses_lookahead and bool(callback) for callback in callbacks]
        )
        self._run = run.with_history_capacities(
            map(_choose_capacity, run.recorders, callbacks, itertools.repeat(max_callback_entries))
        )
        self._is_new = initial_state.is_new
        self._provider = provider
        self._callbacks = callbacks
        self._builder = builder
        source = run.problem.source
        options = get_loop_options(arrays, source.matrix.is_sparse, source.batching.batch_size)
        self._program = get_program(_run_segment, self._run, state, options=options)
        self._logs = [HistoryLog() for _ in callbacks]
        self._current = self._last_good = RunSnapshot(state, int(state.step), (0,) * len(callbacks))
        self._last_step = self._current.step
        self._segment_seconds = pacing.choose_segment_seconds(pytrees.count_bytes(state.params))
        self._first_step = self._current.step
        self._host_was_busy = False  # during the last segment

    def run_to_completion(self, progress: bool | None) -> Result:
        """Runs to the end. An error or an interrupt gets the partial result as its attribute `result`."""
        with attach_partial_result(self._get_partial_result):
            with pacing.create_progress_bar(self._provider.known_steps, progress) as bar:
                for step_range in self._provider.iterate_step_ranges(self._run, self._current.state):
                    self._run = step_range.run
                    self._last_step = step_range.last_step
                    self._run_until(step_range.end, bar)
                    if self._current.status != RUNNING:
                        break
            self._score_last_step()
            increase = self._current.flags.may_have_increased and self._compare_with_start(
                self._current, compare_answer, Comparison.has_increased
            )
        run = self._run
        state = self._current.state
        if increase:
            warnings.warn(
                format_increase_message(cast(Comparison, increase)), ConvergenceWarning, stacklevel=WARNING_STACK_LEVEL
            )
        if run.stop is not None and (message := run.stop.get_warning(state.stop)):
            warnings.warn(message, stacklevel=WARNING_STACK_LEVEL)
        result = self._build_result(self._current)
        result_builder.release_large_data(result, run)
        return result

    def _get_partial_result(self) -> Result | None:
        is_compiling = self._current.answer is None and self._program.step_rate is None
        return None if is_compiling else self._build_result(self._current)

    def _score_last_step(self) -> None:
        current = self._current
        if not current.step or not find_best_models(current.state.stop):
            return
        with debugging.disable_checks():
            if (scored := self._provider.score_last_step(self._run, current.state, self._first_step)) is None:
                return
            state = replace(current.state, stop=scored[0])
            self._current = current._replace(state=state, answer=run_compiled(RunConfig.get_answer, self._run, state))
        for log, entry_count in zip(self._logs, current.entry_counts, strict=True):
            if entry_count:
                log.amend(entry_count, current.step, "metric", scored[1])

    def _run_until(self, end: int, bar: tqdm) -> None:
        while True:
            previous = self._current
            entry_limit = self._entry_limit
            current = self._provider.finish_segment(self._run, self._run_timed_segment(previous, end))
            has_ended = current.status != RUNNING or current.step == self._last_step
            if not current.flags.is_finite or (has_ended and self._has_diverged(current)):
                if entry_limit == 1:
                    raise self._create_divergence_error(self._last_good, current)
                self._disable_lookahead()  # so that the callbacks see every entry before the divergence
                continue
            self._current = current
            self._report_segment(previous, current, bar)
            if not self._current.flags.may_have_blown_up:
                self._last_good = self._current
            if self._current.status != RUNNING or current.step == end:
                return

    def _report_segment(self, previous: RunSnapshot, current: RunSnapshot, bar: tqdm) -> None:
        for name, field_value in current.amendments.items():
            for log, entry_count in zip(self._logs, current.entry_counts, strict=True):
                log.amend(entry_count, current.step, name, field_value)
        if current.entry_counts[0] and not bar.disable:
            loss = self._logs[0].get_history(current.entry_counts[0]).batch_loss[-1]
            bar.set_postfix_str(f"loss {loss:.6g}", refresh=False)
        bar.update(current.step - previous.step)
        if any(self._callbacks):
            self._invoke_callbacks(previous, current)

    def _disable_lookahead(self) -> None:
        self._uses_lookahead = False
        self._entry_limit = 1

    def _replay(self, snapshot: RunSnapshot, step: int) -> RunSnapshot:
        self._disable_lookahead()
        return self._advance(snapshot, step)

    def _invoke_callbacks(self, previous: RunSnapshot, current: RunSnapshot) -> None:
        """Calls the callbacks for a segment's entries, in order. If one raises, the run rolls back to its entry."""
        segment_entries = lookahead.SegmentEntries(
            previous, current, self._logs, self._builder, self._replay, self._build_result
        )
        callbacks = {i: callback for i, callback in enumerate(self._callbacks) if callback}
        is_stopped = False
        for step, entries in segment_entries.iterate_entries(callbacks):
            for entry in entries:
                try:
                    segment_entries.invoke_callback(entry, callbacks[entry[1]])
                except StopIteration:
                    is_stopped = True
                except BaseException:
                    self._current = segment_entries.get_snapshot(step)
                    raise
            if is_stopped:
                if self._has_diverged(snapshot := segment_entries.get_snapshot(step)):
                    raise self._create_divergence_error(self._last_good, snapshot)
                self._current = snapshot._replace(status=snapshot.status or Status.STOPPED)
                return

    def _run_timed_segment(self, previous: RunSnapshot, end: int) -> RunSnapshot:
        planned_steps = pacing.choose_segment_steps(self._program.step_rate, self._segment_seconds)
        if self._is_multiprocess:
            planned_steps = int(multihost_utils.broadcast_one_to_all(np.int32(planned_steps)))
        start_time = time.perf_counter()
        current = self._advance(previous, min(previous.step + planned_steps, end))
        actual_steps = max(current.step - previous.step, 1)
        seconds = time.perf_counter() - start_time
        self._program.step_rate = pacing.update_step_rate(
            self._program.step_rate, planned_steps, actual_steps, seconds, self._host_was_busy
        )
        if self._uses_lookahead:
            entry_count = max(map(operator.sub, current.entry_counts, previous.entry_counts))
            self._entry_limit = lookahead.choose_entry_limit(entry_count, seconds)
        return current

    def _advance(self, previous: RunSnapshot, end: int) -> RunSnapshot:
        entry_limits = [np.int32(self._entry_limit) if callback else None for callback in self._callbacks]
        arguments = np.int32(end), np.int32(self._last_step), self._is_new and previous.answer is None, entry_limits
        with debugging.disable_checks():
            state, answer, histories, report = self._program.run(self._run, previous.state, *arguments)
        leaves, structure = jax.tree.flatten(state.params, is_leaf=lambda w: w is None)
        params = jax.tree.unflatten(
            structure, [iterate if w is None else w for w, iterate in zip(answer[0], leaves, strict=True)]
        )
        state = replace(state, start=previous.state.start)
        answer = Model(params, answer[1])
        self._host_was_busy = self._provider.overlap_host_work(report[0].is_ready) and report[0].is_ready()
        status, step, added_counts, flags = jax.tree.map(lambda x: np.asarray(x).item(), report)
        recorded_answers = []
        for log, start, recorder, history, count in zip(
            self._logs, previous.entry_counts, self._run.recorders, histories, added_counts, strict=True
        ):
            values, answers = history.values if recorder.records_answers else (history.values, None)
            log.write(start, replace(history, values=values), count)
            recorded_answers.append(answers)
        entry_counts = tuple(map(operator.add, previous.entry_counts, added_counts))
        return RunSnapshot(
            state, step, entry_counts, answer, Status(status), flags, recorded_answers=tuple(recorded_answers)
        )

    def _has_diverged(self, snapshot: RunSnapshot) -> bool:
        if not snapshot.flags.is_finite:
            return True
        return bool(
            snapshot.flags.may_have_blown_up
            and self._compare_with_start(snapshot, compare_iterate, Comparison.has_blown_up)
        )

    def _compare_with_start(
        self,
        snapshot: RunSnapshot,
        compare: Callable[[RunConfig, State], Comparison],
        test: Callable[[Comparison], jax.Array],
    ) -> Comparison | None:
        """Compares `snapshot` with the start, and returns the comparison if `test` is true for it."""
        with debugging.disable_checks():
            comparison = run_compiled(compare, self._run, snapshot.state)
            if not run_compiled(test, comparison):
                return None
            comparison = self._provider.confirm_comparison(self._run, snapshot, comparison)
            return comparison if run_compiled(test, comparison) else None

    def _create_divergence_error(self, good: RunSnapshot, bad: RunSnapshot) -> DivergenceError:
        """Finds the last good step by bisection and replay, so that the loop does not have to keep a copy of it."""
        bad_step = bad.step
        can_replay = self._provider.can_replay
        while can_replay and bad_step - good.step > 1:
            middle = self._advance(good, (good.step + bad_step) // 2)
            if self._has_diverged(middle):
                bad_step = middle.step
            else:
                good = middle
        if debugging.is_enabled() and can_replay:
            self._current = self._advance(good, good.step)
            evaluate_without_jit(self._run, good.state)
        location = f"{'at' if can_replay else 'by'} step {bad_step:,}"
        message = format_divergence_message(location, bad.flags, bad.step, good.step, self._run.rule.divergence_remedy)
        return DivergenceError(message, self._build_result(good._replace(status=Status.DIVERGED)))

    def _build_result(self, snapshot: RunSnapshot) -> Result:
        answer = snapshot.answer or self._advance(snapshot, snapshot.step).answer
        histories = [
            log.get_history(entry_count) for log, entry_count in zip(self._logs, snapshot.entry_counts, strict=True)
        ]
        result = self._builder.build(cast(Model, answer), snapshot.state, snapshot.status, histories)
        result_builder.attach_deferred_loss(result, self._run, cast(Model, answer), snapshot.step - self._first_step)
        return result
