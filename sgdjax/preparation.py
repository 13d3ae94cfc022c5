"""Checks a call's arguments, traces the user's functions, and turns them into a `RunConfig`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import chex
import jax
import numpy as np

from sgdjax.base import pytrees
from sgdjax.base.checks import validate_integer
from sgdjax.base.pytrees import PyTree, will_be_traced
from sgdjax.data import arrays, padding
from sgdjax.data.batching import require_sampler
from sgdjax.data.datasets import Dataset
from sgdjax.data.randomness import get_key_data
from sgdjax.data.samplers import Sampler
from sgdjax.data.sources import Draws
from sgdjax.data.streams.blocks import Blocks
from sgdjax.data.streams.chunks import Stream
from sgdjax.data.streams.readers import WindowReader
from sgdjax.data.streams.window import Cursor
from sgdjax.newton.method import Auto
from sgdjax.newton.stream_objective import MAX_SIZE_FOR_EXACT_HESSIAN
from sgdjax.objectives.forms import LeastSquares, Loss, Objective, TableLoss, split_penalties
from sgdjax.objectives.input_checks import check_integer_params
from sgdjax.objectives.problem import Problem
from sgdjax.runs import compatibility
from sgdjax.runs.call import Budget, PreparedCall, ValidatedArguments
from sgdjax.runs.compatibility import check_method_state
from sgdjax.runs.config import RunConfig, run_batch_size
from sgdjax.runs.data_loading import (
    create_initial_problem,
    create_problem,
    create_retracer,
    get_column_names,
    is_in_memory,
    open_data,
)
from sgdjax.runs.initial_state import InitialState, NewRun, ResumedRun
from sgdjax.runs.method import Method, check_unweighted_sampler
from sgdjax.runs.plateau import Plateau
from sgdjax.runs.precision import NeedsAmbientPrecision
from sgdjax.runs.recording import Record, Records, as_records, prepare_recorder
from sgdjax.runs.result_builder import ResultBuilder
from sgdjax.runs.stopping import FirstOf, Stop
from sgdjax.state import splitting
from sgdjax.state.parameters import InPlaceUpdateError, Model, promote_to_float32, promote_to_float64
from sgdjax.state.run_state import State
from sgdjax.stochastic.methods.auto_sgd.method import AutoSGD

_METHOD_HINT = "Pass a method such as sgdjax.AutoSGD() or optax.adam(1e-3), with a budget."
_MAX_BUDGETED_STREAM_ROWS = 2**23


class RunRequest(NamedTuple):
    """The arguments of `minimize` that do not depend on the precision."""

    loss: Loss
    params: PyTree
    method: Method
    is_default: bool  # whether the caller gave no method
    key: chex.PRNGKey | None
    batch_size: int | None
    microbatch_size: int | None
    sampler: Sampler
    stop: Stop | None
    has_step_budget: bool


def validate_new_run(request: RunRequest, data: PyTree, is_promoted: bool) -> tuple[ValidatedArguments, NewRun]:
    """Checks the arguments of `minimize`, opens the data and traces the loss. Also returns the initial state."""
    loss, params, method, is_default, key, batch_size, microbatch_size, sampler, stop, has_step_budget = request
    objective = split_penalties(loss)[0]
    trained, layout = splitting.split_params(params, is_promoted=is_promoted)
    require_sampler(sampler)
    _check_finite_params(trained)
    _check_method_support(method, objective, data)

    def choose_batch_size(row_count: int | None) -> int:
        if batch_size is not None:
            return validate_integer("batch_size", batch_size, 1)
        default_size = method.choose_batch_size(row_count, trained, objective.is_linear)
        return -(-default_size // sampler.shards) * sampler.shards

    # A budget in steps may mean that the stream is endless, in which case Auto would never finish its first pass.
    max_rows = _MAX_BUDGETED_STREAM_ROWS if is_default and has_step_budget and isinstance(data, Stream) else None
    source, reader = open_data(objective, data, choose_batch_size, sampler, 0, method.is_full_batch_method, max_rows)
    problem, model = create_initial_problem(loss, params, trained, layout, source, data, microbatch_size)
    check_integer_params(objective, params, problem.layout, source)
    if is_default and method.needs_finite_sum and not problem.summands.has_row_losses:  # the model changes in place
        if is_promoted:
            raise NeedsAmbientPrecision
        return validate_new_run(request._replace(method=AutoSGD(), is_default=False), data, is_promoted)
    if isinstance(reader, Blocks) and batch_size is not None and not is_default:
        raise ValueError("Auto reads a Stream or a large memory map in full passes. Omit batch_size.")
    cursor = Cursor(*np.zeros(3, np.int32)) if isinstance(reader, WindowReader) else None
    initial_state = NewRun(
        model,
        _resolve_key_data(method, key),
        compatibility.create_metadata(source, method, model.params),
        cursor,
        method.name,
    )
    input_leaves = problem.layout.select_trained(jax.tree.leaves(params))
    return _create_arguments(objective, problem, data, reader, method, stop, input_leaves), initial_state


def _create_arguments(
    objective: Objective,
    problem: Problem,
    data: PyTree,
    reader: WindowReader | Blocks | None,
    method: Method,
    stop: Stop | None,
    input_leaves: list[PyTree],
) -> ValidatedArguments:
    batching = problem.source.batching
    if method.is_full_batch_method:
        check_unweighted_sampler(method, problem)
        problem = problem.with_source(problem.dataset.with_full_batches())
        if batching.batch_size != batching.row_count:  # it only bounds the rows in a block of a pass
            block_size = min(batching.batch_size, problem.summands.microbatch_size or batching.batch_size)
            problem = replace(problem, summands=replace(problem.summands, microbatch_size=block_size))  # type: ignore[type-var]
    return ValidatedArguments(
        objective, problem, reader, method, stop, get_column_names(objective, data, reader), batching, input_leaves
    )


def get_resumed_method(state: State) -> Method:
    """Returns the method that `resume` uses if `method` is None."""
    return AutoSGD() if state.method_name == AutoSGD.name else Auto()


def check_resumable(state: State) -> None:
    if not isinstance(state, State):
        raise TypeError(f"resume takes the .state of a result, not a {type(state).__name__}.")
    if state.step.ndim:
        raise ValueError("This state holds a batch of runs. Resume it under jax.vmap.")


def validate_resumed_run(
    loss: Loss,
    state: State,
    data: PyTree,
    method: Method,
    microbatch_size: int | None,
    stop: Stop | None,
    is_promoted: bool,
) -> tuple[ValidatedArguments, ResumedRun]:
    input_leaves = jax.tree.leaves(state.params)
    if is_promoted:
        params, start = promote_to_float64((state.params, state.start))
        state = replace(state, params=params, start=start, layout=replace(state.layout, is_promoted=True))
    elif isinstance(method, Auto):
        state = jax.tree.map(_canonicalize_dtype, state)
    objective = split_penalties(loss)[0]
    batch_size = state.batching.batch_size
    sampler = state.batching.sampler
    _check_method_support(method, objective, data)
    epoch = 0 if state.cursor is None or pytrees.is_traced(state) else int(state.cursor.epoch)

    def choose_batch_size(row_count: int | None) -> int:
        # If there are too few rows, `check_metadata` reports the mismatch.
        return min(row_count, batch_size) if row_count and sampler.distinct else batch_size

    source, reader = open_data(objective, data, choose_batch_size, sampler, epoch, method.is_full_batch_method)
    compatibility.check_metadata(state, source, method)
    try:
        model = Model(promote_to_float32(state.params), state.model_state)
        problem = create_problem(loss, state.layout, model, source, microbatch_size)
    except InPlaceUpdateError:
        raise ValueError(
            "This loss changes leaves of the model in place that the loss which created the state did not. "
            "Start a new run with minimize(loss, result.params, ...)."
        ) from None
    # The data may have changed from arrays to a memory map, or the reverse.
    if isinstance(reader, WindowReader) == (state.cursor is None):
        epoch_steps = cast(int, source.period)
        epoch = int(state.step) // epoch_steps
        state = replace(
            state,
            cursor=None if reader is None else Cursor(*np.array([epoch, epoch * epoch_steps, epoch_steps], np.int32)),
        )
    return _create_arguments(objective, problem, data, reader, method, stop, input_leaves), ResumedRun(state)


def _canonicalize_dtype(leaf: PyTree) -> PyTree:
    """An eager run of `Auto` leaves float64 NumPy arrays in its state."""
    with np.errstate(over="ignore"):
        return leaf.astype(jax.dtypes.canonicalize_dtype(leaf.dtype)) if isinstance(leaf, np.ndarray) else leaf


def pad_dataset(arguments: ValidatedArguments, params: PyTree) -> ValidatedArguments:
    """Pads the dataset to a round length, if the added rows cost far less than a compilation for each length."""
    source = arguments.problem.source
    method = arguments.method
    if arguments.reader is not None or not isinstance(source, Dataset) or not method.supports_padding:
        return arguments
    if method.is_full_batch_method:
        return arguments._replace(problem=arguments.problem.pad_for_solver(params))
    limits = padding.GRADIENT_DESCENT_LIMITS if source.batching.is_full_batch else padding.MINIBATCH_LIMITS
    return arguments._replace(problem=arguments.problem.pad_dataset(limits))


def prepare_run(arguments: ValidatedArguments, model: Model, records: Sequence[Record | None]) -> RunConfig:
    problem = arguments.problem
    method = arguments.method
    layout = arguments.problem.layout
    if method.needs_finite_sum and not problem.summands.has_row_losses:
        raise ValueError(
            f"{method.name} needs a fixed loss for each example, but this one changes its model in place, as dropout "
            f"and BatchNorm do in training. Put the model in evaluation mode. Or: {_METHOD_HINT}"
        )
    if isinstance(arguments.reader, Blocks):
        if arguments.stop is not None:
            raise ValueError(
                "On a large Stream, Auto uses only its own convergence test. "
                "Drop stop, or use sgdjax.AutoSGD() on standardised columns."
            )
        if problem.summands.is_nonsmooth:
            raise ValueError("Auto solves a loss with kinks only in memory. For a large Stream, use sgdjax.AutoSGD().")
    if isinstance(arguments.reader, WindowReader):
        _check_stream_stop(arguments.stop)
    rule = method.prepare(problem, model.params)
    with run_batch_size(problem.source.batching.batch_size):
        stop = None if arguments.stop is None else arguments.stop.prepare(layout, model)
        # By default the history has an entry at each check, so that it holds the scores.
        interval = min(filter(None, () if stop is None else stop.check_intervals), default=None)
        recorders = tuple(
            prepare_recorder(record, layout, model, interval if interval and record is None else problem.source.period)
            for record in records
        )
    # The staged functions already hold the untrained leaves.
    problem = replace(problem.with_derivative_order(rule.derivative_order), layout=layout.without_frozen)
    return RunConfig(problem, rule, stop, recorders, pytrees.count_elements(model.params))


def _check_stream_stop(stop: Stop | None) -> None:
    for rule in stop.rules if isinstance(stop, FirstOf) else [stop]:
        if isinstance(rule, Plateau) and rule.every is not None and rule.metric is None:
            raise ValueError(
                f"Plateau(every={rule.every}) has no metric, so each check would read the whole Stream or memory map. "
                "Pass metric=, such as the loss on validation rows, or omit every."
            )


def choose_default_method(loss: Loss, params: PyTree, data: PyTree, requests_batches: bool, has_stop: bool) -> Method:
    """Each of Auto's iterations costs a pass, so on a stream it suits only models that it solves in a few."""
    objective = split_penalties(loss)[0]
    if not objective.has_row_losses or isinstance(data, Draws):
        return AutoSGD()
    if is_in_memory(data) or objective.is_linear:
        return Auto()
    is_small = pytrees.count_elements(splitting.split_params(params)[0]) <= MAX_SIZE_FOR_EXACT_HESSIAN
    # Minibatch steps would end a regression on raw columns far from its minimiser, whatever the budget.
    is_regression = isinstance(objective, LeastSquares)
    return Auto() if is_small and not has_stop and (is_regression or not requests_batches) else AutoSGD()


def _resolve_key_data(method: Method, key: chex.PRNGKey | None) -> chex.Array:
    if key is None and method.needs_key:
        raise TypeError(
            f"The result of {method.name} depends on its random batches. Pass a key, as in key=jax.random.key(0)."
        )
    return np.zeros(2, np.uint32) if key is None else get_key_data(key)


def _check_finite_params(params: PyTree) -> None:
    for path, leaf in jax.tree.leaves_with_path(params):
        if not pytrees.is_traced(leaf):
            arrays.check_finite("params" + jax.tree_util.keystr(path), leaf)


def _check_method_support(method: Method, objective: Objective, data: PyTree) -> None:
    """Raises if `method` does not support this kind of data or loss, before any data is read."""
    if isinstance(objective, TableLoss) and isinstance(data, Draws):
        raise ValueError(
            "TableLoss needs all its rows at once, and Draws has no fixed dataset. Use a per-example loss."
        )
    if method.needs_finite_sum and isinstance(data, Draws):
        raise ValueError(
            f"{method.name} needs the whole data set, to take full passes over it, and not Draws. {_METHOD_HINT}"
        )
    if method.needs_finite_sum and not (method.is_full_batch_method or is_in_memory(data)):
        raise ValueError(
            f"{method.name} needs the whole data set in memory, to take full passes over it, and not a Stream "
            f"or a large memory map. {_METHOD_HINT}"
        )
    if method.needs_finite_sum and not objective.has_row_losses:
        raise ValueError(f"{method.name} needs a fixed loss for each example, which BatchLoss is not. {_METHOD_HINT}")


def prepare_call(
    arguments: ValidatedArguments, initial_state: InitialState, budget: Budget, record: Records
) -> PreparedCall:
    records, arrange = as_records(record)
    model = Model(promote_to_float32(initial_state.model.params), initial_state.model.state)
    layout = arguments.problem.layout
    # The caller compiles a traced run for one length anyway. Tracers in closures are found only by `prepare_run`.
    padded_arguments = (
        arguments if will_be_traced(arguments.problem, initial_state) else pad_dataset(arguments, model.params)
    )
    run = prepare_run(padded_arguments, model, records)
    is_padded = padded_arguments.problem.source is not arguments.problem.source
    if is_padded and pytrees.is_traced(run):
        run = prepare_run(arguments, model, records)
        is_padded = False
    input_layout = replace(layout, is_promoted=False)
    result_builder = ResultBuilder(
        input_layout, arguments.batching, initial_state.model.params, arrange, arguments.columns, is_padded
    )
    if isinstance(initial_state, ResumedRun):
        state = (
            initial_state.state.resize_rows(run.problem.dataset.batching.row_count)
            if is_padded
            else initial_state.state
        )
        # The run already has the layout and the sampler, and `result_builder` restores them in the final state.
        initial_state = ResumedRun(replace(state, layout=run.problem.layout, batching=None))  # type: ignore[arg-type]
        if not isinstance(arguments.method, Auto):  # Auto can resume from the parameters alone
            check_method_state(run, initial_state.state)
    callbacks = [None if each is None else each.callback for each in records]
    return PreparedCall(
        arguments,
        run,
        initial_state,
        budget,
        callbacks,
        result_builder,
        create_retracer(arguments.objective, layout, model.params),
    )
