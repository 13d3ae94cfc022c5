"""Provides an eager run with its rows: all at once, or in windows that the host loads ahead."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from sgdjax._jax import debugging
from sgdjax._jax.compilation import run_compiled
from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree
from sgdjax.data.batching import MAX_STEPS
from sgdjax.data.streams.chunks import ExhaustedStreamError, get_row_types
from sgdjax.data.streams.readers import HostWindow, WindowPrefetcher, WindowReader
from sgdjax.data.streams.window import Cursor
from sgdjax.runs import config
from sgdjax.runs.config import RunConfig
from sgdjax.runs.divergence import Comparison, DivergenceFlags
from sgdjax.runs.method import Method
from sgdjax.runs.recording import NEVER, Recorder
from sgdjax.runs.stopping import EpochEnd, FullPass
from sgdjax.runs.stream_passes import ProblemRetracer, StreamTotals, compute_stream_totals, move_to_window
from sgdjax.state.parameters import Model, promote_to_float32
from sgdjax.state.results import Status
from sgdjax.state.run_state import State


class RunSnapshot(NamedTuple):
    """An eager run at one step, with all that is needed to build a result or to replay from that step."""

    state: State
    step: int
    entry_counts: tuple[int, ...]  # in each history
    answer: Model | None = None  # None before the first segment
    status: Status = Status.COMPLETED
    flags: DivergenceFlags = DivergenceFlags()
    amendments: Mapping[str, PyTree] = {}  # fields of this step's history entry that only the host knows
    recorded_answers: tuple[Model | None, ...] = ()  # for each record, the answers at the last segment's entries


class StepRange(NamedTuple):
    """Steps for which the rows are on the device."""

    run: RunConfig
    end: int
    last_step: int  # the step at which the budget ends, or an upper bound if that is not yet known


class DataProvider:
    """Provides rows that are all on the device, or are drawn there. `StreamProvider` loads one window at a time."""

    can_replay = True  # whether any part of the run can be repeated
    allows_lookahead = True  # whether the run may advance past its callbacks, which requires no host work per segment

    def __init__(self, steps: int) -> None:
        self.steps = steps

    @property
    def known_steps(self) -> int | None:
        return self.steps

    def resume_state(self, run: RunConfig, state: State) -> State:
        """Applies the updates to a resumed state that must run on the host."""
        return state

    def iterate_step_ranges(self, run: RunConfig, state: State) -> Iterator[StepRange]:
        last_step = int(state.step) + self.steps
        yield StepRange(run, last_step, last_step)

    def overlap_host_work(self, is_ready: Callable[[], bool]) -> bool:
        """Does host work until `is_ready()` is true, and returns whether there was any."""
        return False

    def finish_segment(self, run: RunConfig, snapshot: RunSnapshot) -> RunSnapshot:
        """Does the host work that belongs to a segment's last step."""
        return snapshot

    def score_last_step(self, run: RunConfig, state: State, first_step: int) -> tuple[PyTree, PyTree] | None:
        """`config.score_last_step`, or None if the stopping rule has checked this step since `first_step`."""
        step = int(state.step)
        if step > first_step and not run.stop_intervals and step % int(cast(int, run.problem.source.period)) == 0:
            return None
        return run_compiled(config.score_last_step, run, state)

    def confirm_comparison(self, run: RunConfig, snapshot: RunSnapshot, comparison: Comparison) -> Comparison:
        """Recomputes `comparison.losses` over the full dataset, if they cover only part of it."""
        return comparison


def _evaluate_stop(run: RunConfig, state: State, totals: FullPass) -> tuple[State, jax.Array, PyTree, Model]:
    state, status, metric = config.apply_stop(run, totals, state, lambda every: every is None)
    return state, status, metric, run.get_answer(state)


class _FullPassUsage:
    """A stub `FullPass` that records whether a stopping rule reads the loss or the gradient."""

    def __init__(self, run: RunConfig, state: State) -> None:
        self.uses_loss = self.uses_gradient = False
        self._dtype = run.problem.dtype
        jax.eval_shape(lambda: config.apply_stop(run, self, state, lambda _: True))

    def compute_full_loss(self, params: PyTree) -> jax.Array:
        self.uses_loss = True
        return jnp.zeros((), self._dtype)

    def compute_min_subgradient(self, params: PyTree) -> PyTree:
        self.uses_gradient = True
        return params


class StreamProvider(DataProvider):
    """The budget is `steps`, or else `epochs`, whose length is known only once an epoch has been read."""

    can_replay = allows_lookahead = False  # rows before the current window have been discarded

    def __init__(
        self, steps: int, epochs: int | None, reader: WindowReader, retrace: ProblemRetracer, method: Method
    ) -> None:
        super().__init__(steps)
        self._epochs = epochs
        self._reader = reader
        self._retrace = retrace
        self._method = method
        self._prefetcher = WindowPrefetcher(iter(()))
        self._cursor = Cursor(0, 0, 0)
        self._epoch_end: int | None = None  # the step at which the current window ends its epoch
        self._usage: _FullPassUsage | None = None

    @property
    def known_steps(self) -> int | None:
        return self.steps if self._epochs is None else None

    @functools.cached_property
    def _full_pass_reader(self) -> WindowReader:
        return self._reader.create_independent_copy()

    def _compute_totals(
        self, run: RunConfig, model: Model, key: jax.Array, epoch: int, with_gradient: bool, max_steps: int = MAX_STEPS
    ) -> StreamTotals:
        problem = run.get_problem_at(model.state, key)
        return compute_stream_totals(
            problem, self._full_pass_reader, self._retrace, model.params, max(epoch, 0), with_gradient, max_steps
        )

    def _compute_stop_totals(
        self, run: RunConfig, state: State, get_model: Callable[[], Model], epoch: int
    ) -> FullPass:
        """Returns the stream totals that the stopping rule reads, or None if it reads none."""
        usage = self._usage = self._usage or _FullPassUsage(run, state)
        if not (usage.uses_loss or usage.uses_gradient):
            return cast(FullPass, None)
        return self._compute_totals(run, get_model(), state.key, epoch, usage.uses_gradient)

    def resume_state(self, run: RunConfig, state: State) -> State:
        def create_epoch_end(model: Model, checks_ago: jax.Array) -> EpochEnd:
            epoch = int(cast(Cursor, state.cursor).epoch) - 1 - int(checks_ago)
            return EpochEnd(state.step, model, state.key, self._compute_stop_totals(run, state, lambda: model, epoch))

        if run.stop is None:
            return state
        return replace(state, stop=run.stop.resume(state.stop, run.problem.make_feasible, create_epoch_end))

    def iterate_step_ranges(self, run: RunConfig, state: State) -> Iterator[StepRange]:
        batch_size = run.problem.source.batching.batch_size
        first_step = int(state.step)
        self._cursor = Cursor(*map(int, cast(Cursor, state.cursor)))
        last_step = first_step + self.steps
        # The epoch, and the step within it, at which the budget ends.
        budget_end = (
            None if self._epochs is None else (self._cursor.epoch + self._epochs, first_step - self._cursor.first_step)
        )
        self._prefetcher = WindowPrefetcher(
            self._read_windows(np.asarray(state.key), batch_size, first_step, last_step, budget_end)
        )
        rules = {get_row_types(run.problem.source.row_spec): run.rule}  # a rule may hold traces for one shape of row
        for window in self._prefetcher:
            end = first_step + -(-window.row_count // batch_size)
            epoch, epoch_start, epoch_steps = self._cursor
            if window.ends_epoch and end == epoch_start:
                raise ValueError(
                    f"The Stream has fewer than batch_size={batch_size} rows, and drop_last drops them all."
                )
            if budget_end is not None and epoch + window.ends_epoch >= budget_end[0]:
                last_step = min((epoch_start if epoch == budget_end[0] else end) + budget_end[1], MAX_STEPS)
            self._epoch_end = end if window.ends_epoch else None
            if end > first_step:
                if window.ends_epoch:
                    epoch_steps = end - epoch_start
                cursor = Cursor(*map(np.int32, (epoch, epoch_start, epoch_steps)))
                problem = move_to_window(
                    run.problem,
                    self._retrace,
                    self._reader,
                    window,
                    first_step,
                    cursor,
                    promote_to_float32(state.params),
                )
                if (row_types := get_row_types(problem.source.row_spec)) not in rules:
                    rules[row_types] = self._method.prepare(problem, promote_to_float32(state.params))
                recorders = tuple(map(self._with_epoch_end, run.recorders))
                run = replace(run, problem=problem, rule=rules[row_types], recorders=recorders)
            yield StepRange(run, end, last_step)
            first_step = end

    def _with_epoch_end(self, recorder: Recorder) -> Recorder:
        if not recorder.records_last_step or recorder.at is None:
            return recorder
        return replace(recorder, at=np.array([self._epoch_end or NEVER, NEVER], np.int32))

    def _read_windows(
        self, key: np.ndarray, batch_size: int, step: int, last_step: int, budget_end: tuple[int, int] | None
    ) -> Iterator[HostWindow | None]:
        skipped_steps = step - self._cursor.first_step
        for epoch in range(self._cursor.epoch, MAX_STEPS):
            max_steps = (
                last_step - step if budget_end is None or epoch < budget_end[0] else budget_end[1] - skipped_steps
            )
            if max_steps <= 0 or (budget_end is not None and epoch > budget_end[0]):
                return
            ends_epoch = False
            for window in self._reader.read_windows(key, epoch, skipped_steps, max_steps):
                if window is not None:
                    step += -(-window.row_count // batch_size)
                    ends_epoch = window.ends_epoch
                yield window
            if not ends_epoch:
                return
            skipped_steps = 0

    def overlap_host_work(self, is_ready: Callable[[], bool]) -> bool:
        return self._prefetcher.prefetch_while(lambda: not is_ready())

    def finish_segment(self, run: RunConfig, snapshot: RunSnapshot) -> RunSnapshot:
        """At the end of an epoch, advances the cursor and checks the stopping rule."""
        if snapshot.step != self._epoch_end or not snapshot.flags.is_finite:
            return snapshot
        self._epoch_end = None
        epoch, epoch_start, _ = self._cursor
        state = snapshot.state
        if run.stop is not None and None in run.stop.check_intervals and snapshot.status == Status.COMPLETED:
            get_model = functools.partial(run_compiled, RunConfig.get_model, run, state)
            totals = self._compute_stop_totals(run, state, get_model, epoch)
            with debugging.disable_checks():
                state, status, metric, answer = run_compiled(_evaluate_stop, run, state, totals)
            snapshot = snapshot._replace(status=Status(int(status)), amendments=dict(metric=metric), answer=answer)
        self._cursor = Cursor(epoch + 1, snapshot.step, snapshot.step - epoch_start)
        return snapshot._replace(state=replace(state, cursor=jax.device_put(Cursor(*map(np.int32, self._cursor)))))

    def score_last_step(self, run: RunConfig, state: State, first_step: int) -> tuple[PyTree, PyTree] | None:
        if self._cursor.epoch == 0:  # the stream may be endless, and only a rule with `every` has a best model
            return run_compiled(config.score_last_step, run, state) if run.stop_intervals else None
        if first_step < int(state.step) == self._cursor.first_step and not run.stop_intervals:
            return None
        get_model = functools.partial(run_compiled, RunConfig.get_model, run, state)
        totals = self._compute_stop_totals(run, state, get_model, self._cursor.epoch - 1)
        return run_compiled(config.score_last_step, run, state, totals)

    def confirm_comparison(self, run: RunConfig, snapshot: RunSnapshot, comparison: Comparison) -> Comparison:
        """One window of a sorted stream is not representative, so the stream is read again."""
        state = snapshot.state
        epoch = self._cursor.epoch - 1
        steps = (self._cursor.epoch_steps or snapshot.step) + self._reader.window_steps  # the stream may be endless
        points = [pytrees.index_leaves(comparison.points, i) for i in range(len(comparison.losses))]
        try:
            totals = [
                self._compute_totals(run, Model(w, state.model_state), state.key, epoch, False, steps) for w in points
            ]
        except ExhaustedStreamError:
            return comparison
        losses = map(functools.partial(run_compiled, StreamTotals.compute_full_loss), totals, points)
        return comparison._replace(losses=jnp.array(list(losses)))
