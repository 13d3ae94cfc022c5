"""Loads and validates the caller's data, and traces the loss on it."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import cast

import numpy as np

from sgdjax._jax.staging import find_staged
from sgdjax.base.checks import validate_integer
from sgdjax.base.pytrees import PyTree, will_be_traced
from sgdjax.data import frames
from sgdjax.data.batching import MAX_ROWS, Batching, OpenBatching
from sgdjax.data.datasets import Dataset, load_dataset
from sgdjax.data.samplers import Cyclic, Sampler
from sgdjax.data.sources import Draws, DrawSource, Source
from sgdjax.data.streams.blocks import Blocks
from sgdjax.data.streams.chunks import ChunkReader, Stream, get_row_types
from sgdjax.data.streams.readers import MappedReader, WindowReader, as_stream, is_mapped
from sgdjax.data.streams.window import Window
from sgdjax.objectives import penalties
from sgdjax.objectives.audit import audit_data
from sgdjax.objectives.coverage import Coverage
from sgdjax.objectives.forms import Loss, Objective, split_penalties
from sgdjax.objectives.input_checks import check_categorical_columns, check_rounding
from sgdjax.objectives.problem import Problem
from sgdjax.objectives.summands import Summands
from sgdjax.runs.config import run_batch_size
from sgdjax.runs.stream_passes import ProblemRetracer
from sgdjax.state import splitting
from sgdjax.state.parameters import InPlaceUpdateError, Layout, Model

BatchSize = Callable[[int | None], int]  # a function of the number of rows, if that is known

_EVALUATION_BATCH_SIZE = 256  # the default batch size of `evaluate` for a BatchLoss or a stream


def is_in_memory(data: PyTree) -> bool:
    return not (isinstance(data, Draws | Stream) or is_mapped(data))


def open_data(
    objective: Objective,
    data: PyTree,
    batch_size: BatchSize,
    sampler: Sampler,
    epoch: int = 0,
    in_blocks: bool = False,
    max_rows: int | None = None,
) -> tuple[Source, WindowReader | Blocks | None]:
    """Loads and validates `data`. The second result supplies further rows from the host, if there are any.

    With `in_blocks`, out-of-core data is opened for full passes, and the source is its first block.
    """
    frames.check_alignment(data=data, sampler=getattr(sampler, "labelled_weights", None))
    if in_blocks and not is_in_memory(data):
        return _open_in_blocks(objective, data, max_rows)

    def create_batching(row_count: int) -> Batching:
        return Batching(row_count, batch_size(row_count), sampler)

    if isinstance(data, Draws):
        if sampler.needs_validation or type(sampler).scales is not Sampler.scales:
            raise ValueError(
                f"Draws generates new examples, so {type(sampler).__name__} has no rows to select. Omit sampler."
            )
        return DrawSource.from_draws(data, batch_size(None)), None
    if is_in_memory(data):
        return load_dataset(objective.get_columns(data), objective.is_linear, create_batching), None
    check_eager_reading()
    batching: Batching | OpenBatching
    if isinstance(data, Stream):
        batching = OpenBatching(batch_size(None), sampler)
        sampler.get_chunk_order(np.zeros(2, np.uint32), 0, 0, 0)  # raises early if the sampler cannot order a chunk
        reader = WindowReader(data, epoch, functools.partial(_get_unweighted_columns, objective), objective.is_linear)
    else:
        reader = MappedReader(data, objective.get_columns, objective.is_linear)
        batching = create_batching(validate_integer("The number of rows", reader.row_count, 1, MAX_ROWS))
        if batching.is_scaled or sampler.row_probabilities is not None:
            raise ValueError(f"{type(sampler).__name__} needs the rows in memory. Load the memory map with np.array.")
    if sampler.shards > 1:
        raise ValueError("Shuffle(shards=...) needs the rows on their devices, not in a Stream or a memory map.")
    return reader.create_empty_window(batching), reader


def _open_in_blocks(objective: Objective, data: PyTree, max_rows: int | None) -> tuple[Dataset, Blocks | None]:
    """For a full-batch method. Returns the first block, and all blocks or None if there is only one."""
    check_eager_reading()
    stream = data if isinstance(data, Stream) else as_stream(data)
    reader = ChunkReader(stream, objective.get_chunk_columns, objective.is_linear, in_blocks=True)
    blocks = Blocks(reader, objective.is_linear, objective.accepts_weights, max_rows)
    return blocks.to_dataset(blocks.first_block), None if blocks.is_single_block else blocks


def _get_unweighted_columns(objective: Objective, chunk: PyTree) -> PyTree:
    columns = objective.get_chunk_columns(chunk)
    if objective.accepts_weights and len(columns) == 3:
        raise ValueError(
            "Sample weights need their total, which is unknown until a Stream ends. "
            "Use Auto, or apply the weights in a per-example loss function."
        )
    return columns


def check_eager_reading(*arguments: PyTree) -> None:
    if will_be_traced(*arguments):
        raise ValueError(
            "A Stream or a large memory map is read on the host. It needs an eager call, outside jit, vmap and grad."
        )


def prepare_full_problem(
    loss: Loss,
    params: PyTree,
    data: PyTree,
    batch_size: int | None = None,
    is_promoted: bool = False,
    in_blocks: bool = False,
) -> tuple[Problem, Model, WindowReader | Blocks | None]:
    """For callers that only take means over all rows. `in_blocks` is as for `open_data`."""
    if isinstance(data, Draws):
        raise ValueError("Draws has no finite sum. Pass a sample of it, such as jax.vmap(fn)(keys).")
    trained, layout = splitting.split_params(params, is_promoted=is_promoted)
    objective = split_penalties(loss)[0]
    default_size = (None if objective.has_row_losses else run_batch_size.value) or _EVALUATION_BATCH_SIZE
    size = default_size if batch_size is None else validate_integer("batch_size", batch_size, 1)
    source, reader = open_data(
        objective, data, lambda row_count: min(row_count or MAX_ROWS, size), Cyclic(), in_blocks=in_blocks
    )
    problem, model = create_initial_problem(loss, params, trained, layout, source, data)
    if in_blocks:
        problem = problem.with_source(problem.dataset.with_full_batches())
    return problem, model, reader


def get_column_names(
    objective: Objective, data: PyTree, reader: WindowReader | Blocks | None
) -> tuple[str, ...] | None:
    """Returns the column names of a linear model's X, empty if it has none. Returns None for any other model."""
    if not objective.is_linear:
        return None
    if isinstance(data, tuple | list):
        return tuple(map(str, frames.get_column_labels(data[0])))
    return () if reader is None else tuple(map(str, reader.columns.get_labels("[0]")))


def create_retracer(objective: Objective, layout: Layout, params: PyTree) -> ProblemRetracer:
    """Returns a function that moves a problem to other rows of a stream.

    It traces the loss again for each new row type or short-batch size.
    """
    cache: dict[Hashable, Summands] = {}

    def retrace(problem: Problem, window: Window | Dataset) -> Problem:
        old_summands = problem.summands
        row_types = get_row_types(window.row_spec)
        short_size = (
            0 if old_summands.has_row_losses else int(cast(Window, window).row_count) % window.batching.batch_size
        )
        if row_types == get_row_types(problem.source.row_spec) and short_size in (0, old_summands.short_size):
            return problem.with_source(window)
        if (row_types, short_size) not in cache:
            model = Model(params, None if old_summands.context is None else old_summands.context.model_state)
            try:
                source = replace(cast(Window, window), short_size=short_size) if short_size else window
                summands = objective.create_summands(layout, model, source, old_summands.microbatch_size)
                retraced = replace(problem, summands=summands)
            except (TypeError, IndexError) as error:
                raise ValueError(
                    f"A chunk has rows {window.row_spec}, which the loss cannot take, after a chunk with rows "
                    f"{problem.source.row_spec}. Give all chunks the same row shapes and dtypes."
                ) from error
            order = max(staged.code.order for staged in find_staged(old_summands))
            cache[row_types, short_size] = retraced.with_derivative_order(order).summands
        summands = cache[row_types, short_size]
        if old_summands.context is not None:
            summands = summands.with_context(old_summands.context)
        return replace(problem, summands=summands).with_source(window)

    return retrace


def create_initial_problem(
    loss: Loss,
    params: PyTree,
    trained: PyTree,
    layout: Layout,
    source: Source,
    data: PyTree,
    microbatch_size: int | None = None,
) -> tuple[Problem, Model]:
    """Returns the problem and the initial model, given the caller's `params` and their split.

    If tracing shows that the loss updates leaves in place, `params` is split again with those as model state.
    """
    objective = split_penalties(loss)[0]
    state_indices = frozenset[int]()
    while True:
        model = Model(trained, layout.create_model_state(params, objective.initial_model_state))
        try:
            problem = create_problem(loss, layout, model, source, microbatch_size)
            check_categorical_columns(problem.summands.get_audited_loss(trained), data, source.row_spec)
            return problem, model
        except InPlaceUpdateError as error:
            reparametrised = layout.reparametrised | objective.find_reparametrised_indices(
                layout, model, source, error.indices
            )
            state_indices |= error.indices - reparametrised
            trained, layout = splitting.split_params(params, state_indices, layout.is_promoted)
            layout = replace(layout, reparametrised=reparametrised)


def create_problem(loss: Loss, layout: Layout, model: Model, source: Source, microbatch_size: int | None) -> Problem:
    objective, layers = split_penalties(loss)
    if microbatch_size is not None:
        microbatch_size = validate_integer("microbatch_size", microbatch_size, 1)
    summands = objective.create_summands(layout, model, source, microbatch_size)

    def create_coverage(mask: PyTree) -> Coverage:
        return Coverage.from_mask(mask, summands.get_default_mask(model.params), layout, model.params)

    terms = penalties.combine_penalties((layer.penalty, create_coverage(layer.mask)) for layer in layers)
    if isinstance(source, Dataset) and source.coarse_columns:
        check_rounding(summands, model.params, source.data, source.coarse_columns)
        source = replace(source, coarse_columns=())
    problem = Problem(summands, terms, source, layout).with_derivative_order(0)
    if source.ends_epochs:  # the rows of a stream are audited when they are read
        rows, row_label = (source.data, "row {}") if isinstance(source, Dataset) else (None, "a sample of Draws")
        audited_loss = problem.summands.get_audited_loss(model.params)
        return replace(problem, has_faulty_data=audit_data(audited_loss, source, rows, row_label.format))
    return problem
