"""An eager run of `Auto`: the solver in NumPy, with records, stopping rules and callbacks between its steps."""

import warnings
from dataclasses import replace
from typing import NamedTuple, cast

import jax
import numpy as np

from sgdjax._jax import debugging
from sgdjax._jax.compilation import run_compiled
from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree
from sgdjax.data.streams.blocks import Blocks
from sgdjax.newton import diagnostics, kernels
from sgdjax.newton.backend import NUMPY
from sgdjax.newton.objective import FlatObjective
from sgdjax.newton.solver import Solver, SolverState
from sgdjax.newton.stream_objective import (
    MAX_SIZE_FOR_EXACT_HESSIAN,
    BlockReader,
    create_stream_objective,
    take_first_pass,
)
from sgdjax.runs import config, initial_state, pacing, result_builder
from sgdjax.runs.call import PreparedCall
from sgdjax.runs.config import RunConfig
from sgdjax.runs.divergence import DivergenceFlags, evaluate_without_jit, format_divergence_message
from sgdjax.runs.precision import ArrayType, Precision, convert_leaves, get_result_type
from sgdjax.runs.recording import HistoryLog, Recorder
from sgdjax.runs.result_builder import WARNING_STACK_LEVEL, attach_partial_result
from sgdjax.state.parameters import Model
from sgdjax.state.results import ConvergenceWarning, DivergenceError, History, Result, Status
from sgdjax.state.run_state import State, find_best_models

# Relative to the loss. With x64 off, a problem whose iterations are costly is solved to this or to the eps of its
# answer, and not to eps^0.8.
_COSTLY_TOLERANCE = 1e-9


class _Snapshot(NamedTuple):
    """The run after a whole number of steps."""

    state: State  # without the method's part, so that compiled stopping rules and records do not copy it
    solver_state: SolverState
    status: Status
    entry_counts: tuple[int, ...]

    @property
    def is_running(self) -> bool:
        """A run keeps the status COMPLETED until something other than its budget ends it."""
        return self.status is Status.COMPLETED


class NewtonDriver:
    def __init__(self, call: PreparedCall, precision: Precision) -> None:
        self._call = call
        self._run = call.run
        self._precision = precision
        self._logs = [HistoryLog() for _ in call.callbacks]
        self._blocks = cast(Blocks | None, call.arguments.reader)
        self._array_types = list(
            map(ArrayType.from_leaf, call.arguments.input_leaves, call.arguments.problem.layout.dtypes)
        )
        self._uses_full_tolerance = jax.enable_x64.value
        self._snapshot: _Snapshot | None = None

    def run_to_completion(self, progress: bool | None) -> Result:
        """Runs to the end. An error or an interrupt leaves with the work so far as its `result`."""
        with attach_partial_result(lambda: self._snapshot and self._create_result(self._snapshot)):
            with self._precision.activate():
                first_step, snapshot = self._start()
                last_step = first_step + self._call.budget.steps
            self._record_step(snapshot, snapshot, None, last_step, is_due=self._call.initial_state.is_new)
            with pacing.create_progress_bar(self._call.budget.steps, progress) as bar:
                while (snapshot := cast(_Snapshot, self._snapshot)).is_running and snapshot.state.step < last_step:
                    with self._precision.activate():
                        new, metric = self._take_step(snapshot)
                    if new.status is Status.DIVERGED:
                        raise self._create_divergence_error(snapshot)
                    self._record_step(snapshot, new, metric, last_step, is_due=True)
                    bar.set_postfix_str(f"loss {new.solver_state.get_answer()[1]:.6g}", refresh=False)
                    bar.update()
        with self._precision.activate():
            snapshot, messages = self._finalize_status(snapshot, first_step)
        for message, category in messages:
            warnings.warn(message, category, stacklevel=WARNING_STACK_LEVEL)
        result = self._create_result(snapshot)
        result_builder.release_large_data(result, self._run)
        return result

    def _start(self) -> tuple[int, _Snapshot]:
        call = self._call
        run = self._run
        origin = self._call.initial_state
        params = origin.model.params
        # A stream's Hessian is one matrix, and not one for each output.
        is_flat = self._blocks is not None and pytrees.count_elements(params) <= MAX_SIZE_FOR_EXACT_HESSIAN
        objective = FlatObjective.from_problem(run.problem, params, NUMPY, splits_outputs=not is_flat)
        if not self._uses_full_tolerance and not (self._blocks is None and Solver.from_objective(objective).is_cheap):
            answer_eps = float(jax.dtypes.finfo(get_result_type(self._array_types).dtype).eps)
            objective = replace(objective, tolerance=max(objective.tolerance, _COSTLY_TOLERANCE, answer_eps))
        x = objective.penalty.project(objective.pack(params))
        state = jax.device_get(origin.create_host_state(run, objective.loss.unpack(x)))
        self._first_pass_answer = None
        if self._blocks is not None:
            reader = BlockReader(self._blocks, lambda table: call.retrace(run.problem, table).summands)
            step_count = call.budget.steps if state.step == 0 else 0
            self._sample, first_answer = take_first_pass(objective, reader, x, state.key, step_count)
            if step_count:
                self._first_pass_answer = first_answer
                state = replace(state, start=objective.loss.unpack(first_answer))
            objective = create_stream_objective(self._sample, reader, objective.pack(state.start))
        self._objective = objective
        self._solver = Solver.from_objective(objective)
        self._first_solver_state = solver_state = self._solver.resume(objective, state.method, x)
        state = replace(state, method=None, params=objective.loss.unpack(solver_state.get_answer()[0]))
        if run.stop is not None or find_best_models(state.stop) or state.retained:
            update_stop = initial_state.create_stop_state if origin.is_new else initial_state.resume_stop_state
            state = jax.device_get(run_compiled(update_stop, run, state))
        return int(state.step), _Snapshot(state, solver_state, Status.COMPLETED, (0,) * len(self._logs))

    def _take_step(self, old: _Snapshot) -> tuple[_Snapshot, PyTree]:
        if old.state.step == 0 and self._first_pass_answer is not None:
            solver_state = self._solver.create_state(self._objective, self._first_pass_answer)
        else:
            solver_state = self._solver.run_epoch(self._objective, old.solver_state, old.state.key)
        params = self._objective.loss.unpack(solver_state.get_answer()[0])
        state = replace(old.state, step=old.state.step + 1, params=params)
        status = solver_state.status
        metric = None
        if not np.isfinite(self._get_loss(solver_state)):  # a stream's first pass gives no verdict
            status = Status.DIVERGED
        if self._run.stop is not None:
            state, status, metric = jax.device_get(run_compiled(config.check_stop, self._run, state, status))
        return _Snapshot(state, solver_state, Status(int(status)), old.entry_counts), metric

    def _record_step(self, old: _Snapshot, new: _Snapshot, metric: PyTree, last_step: int, is_due: bool) -> None:
        """Makes the entries that this step is due, and then calls their callbacks."""
        step = int(new.state.step)
        recorders = self._run.recorders
        is_periodic = [is_due and recorder.is_periodic_entry(step) for recorder in recorders]
        records_last_step = is_due and step > 0 and (step == last_step or not new.is_running)
        has_entry = [
            flag or (records_last_step and each.records_last_step)
            for flag, each in zip(is_periodic, recorders, strict=True)
        ]
        with self._precision.activate():
            for log, recorder, count, flag in zip(self._logs, recorders, new.entry_counts, has_entry, strict=True):
                if flag:
                    log.write(count, self._create_entry(recorder, old, new, metric), 1)
        sums = [
            each._replace(start_step=new.state.step) if flag else each
            for each, flag in zip(new.state.sums, is_periodic, strict=True)
        ]
        counts = tuple(count + flag for count, flag in zip(new.entry_counts, has_entry, strict=True))
        self._snapshot = new = new._replace(state=new.state.with_sums(sums), entry_counts=counts)
        for callback, flag in zip(self._call.callbacks, has_entry, strict=True):
            try:
                if callback and flag:
                    callback(self._create_result(new))
            except StopIteration:
                self._snapshot = new._replace(status=new.status or Status.STOPPED)

    def _create_entry(self, recorder: Recorder, old: _Snapshot, new: _Snapshot, metric: PyTree) -> History:
        """A history of one entry."""
        objective = self._objective
        state = new.state
        values = None
        gradient = None
        if recorder.with_gradient:
            x = old.solver_state.get_answer()[0]
            gradient = objective.loss.unpack(objective.call_kernel(kernels.compute_value_and_gradient, x)[1])
        if recorder.fn is not None:
            values = run_compiled(_compute_values, recorder, self._run.get_model(state), gradient)
        if metric is None and self._run.stop is not None:
            metric = run_compiled(config.create_empty_metric, self._run, state)
        dtype = objective.loss.dtype
        passes = new.solver_state.total_passes if self._blocks is None else self._blocks.pass_count
        loss = self._get_loss(new.solver_state) if state.step else recorder.fill_value
        entry = History(state.step, dtype.type(passes), dtype.type(loss), None, None, metric)
        return replace(jax.tree.map(lambda leaf: np.asarray(leaf)[None], entry), values=values)

    def _get_loss(self, solver_state: SolverState) -> float:
        """Until the solver has evaluated its start, a stream's loss is estimated from its sample."""
        x, loss = solver_state.get_answer()
        if solver_state.iteration_count:
            return float(loss)
        return float((self._objective if self._blocks is None else self._sample).evaluate(x).loss)

    def _finalize_status(
        self, snapshot: _Snapshot, first_step: int
    ) -> tuple[_Snapshot, list[tuple[str, type[Warning]]]]:
        """The last snapshot, and the warnings about it."""
        run = self._run
        objective = self._objective
        solver_state = snapshot.solver_state
        if 0 < first_step == snapshot.state.step and find_best_models(snapshot.state.stop):
            stop = jax.device_get(run_compiled(config.score_last_step, run, snapshot.state)[0])
            snapshot = snapshot._replace(state=replace(snapshot.state, stop=stop))
        message = diagnostics.explain_status(
            self._solver.get_objective(objective, solver_state), solver_state, snapshot.status
        )
        coarsest = pytrees.find_coarsest(each.dtype for each in self._array_types)
        if snapshot.status is Status.CONVERGED and jax.dtypes.finfo(coarsest).eps > objective.eps:
            leaves = zip(jax.tree.leaves(snapshot.state.params), self._array_types, strict=True)
            rounded = objective.pack([leaf.astype(each.dtype) for leaf, each in leaves])
            if not self._solver.accepts_rounding(objective, solver_state, rounded, coarsest):
                snapshot = snapshot._replace(status=Status.STALLED)
                message = diagnostics.explain_rounded_answer(coarsest)
        messages = [
            (message, ConvergenceWarning),
            (run.stop and run.stop.get_warning(snapshot.state.stop), UserWarning),
        ]
        return snapshot, [(text, category) for text, category in messages if text]

    def _create_divergence_error(self, good: _Snapshot) -> DivergenceError:
        step = int(good.state.step)
        if debugging.is_enabled():
            with jax.enable_x64(self._precision.uses_x64):
                evaluate_without_jit(self._run, good.state)
        message = format_divergence_message(
            f"at step {step + 1:,}", DivergenceFlags(is_finite=False), step + 1, step, ""
        )
        return DivergenceError(message, self._create_result(good._replace(status=Status.DIVERGED)))

    def _create_result(self, snapshot: _Snapshot) -> Result:
        run = self._run
        state = snapshot.state
        has_best = bool(find_best_models((state.stop, state.retained)))
        with self._precision.activate():
            answer = (
                jax.device_get(run_compiled(RunConfig.get_answer, run, state)) if has_best else run.get_model(state)
            )
            for log, recorder in zip(self._logs, run.recorders, strict=True):
                if log.is_empty:  # it still needs the shapes of an entry
                    log.write(0, self._create_entry(recorder, snapshot, snapshot, None), 0)
        histories = [log.get_history(count) for log, count in zip(self._logs, snapshot.entry_counts, strict=True)]
        wide_types = [replace(each, dtype=get_result_type([each]).dtype) for each in self._array_types]
        with np.errstate(over="ignore"):
            params = convert_leaves(answer.params, self._array_types)
            iterate = convert_leaves(state.params, wide_types)
        # Orbax stores a NumPy scalar as a Python number, which has no dtype.
        stored = replace(state, params=iterate, method=NUMPY.cast_like(snapshot.solver_state, self._first_solver_state))
        stored = jax.tree.map(lambda leaf: np.asarray(leaf) if isinstance(leaf, np.generic) else leaf, stored)
        result = self._call.result_builder.build(Model(params, answer.state), stored, snapshot.status, histories)
        with self._precision.activate():
            if has_best or not snapshot.solver_state.iteration_count:
                sample_run = (
                    run
                    if self._blocks is None
                    else replace(run, problem=self._call.retrace(run.problem, self._sample.loss.dataset))
                )
                result_builder.attach_deferred_loss(
                    result, sample_run, answer, int(state.step), is_sample=self._blocks is not None
                )
            else:
                result_builder.attach_known_loss(result, self._get_loss(snapshot.solver_state))
        return result


def _compute_values(recorder: Recorder, model: Model, gradient: PyTree) -> PyTree:
    assert recorder.fn is not None
    return jax.tree.map(lambda leaf: leaf[None], recorder.fn(model, gradient))
