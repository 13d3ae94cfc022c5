"""Finds data on which the loss would silently compute a wrong value, and reports the first faulty row."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from sgdjax._jax import debugging, meshes
from sgdjax._jax.checking_interpreter import (
    NO_FAULT,
    NO_INDICES,
    CheckingInterpreter,
    Fault,
    IndexRanges,
    Tracked,
    get_explicit_mode_flags,
    is_integer,
    may_fault,
)
from sgdjax._jax.compilation import MAX_PROGRAMS, call_with_plain_types, get_program, run_compiled
from sgdjax._jax.control import compute_if
from sgdjax._jax.derivatives import MissingDerivative
from sgdjax._jax.jaxprs import get_plain_type
from sgdjax._jax.staging import replace_tracers
from sgdjax._jax.tuning import get_kernel_options
from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree
from sgdjax.base.values import static, value
from sgdjax.data.batches import map_rows
from sgdjax.data.column_checks import IndexHistory
from sgdjax.data.datasets import Dataset
from sgdjax.data.matrices import DenseRows
from sgdjax.data.padding import FULL_PASS_LIMITS, pad_source
from sgdjax.data.rounding import find_imprecise_ranges
from sgdjax.data.sharding import spans_processes
from sgdjax.data.sources import Source
from sgdjax.objectives.summands import AuditedLoss

# Rows per block. Confirmation uses smaller blocks because only it evaluates the whole loss.
_SCREENED_ROWS = 4096
_CONFIRMED_ROWS = 128
# After this many masked rows with a negative index, the loss is assumed to mask all such padding.
_MAX_MASKED_ROWS = 1024
# Added to the parameters, because at 0 the loss may not depend on any of its lookups.
_JITTER_SCALE = 0.01
_MESSAGES = {
    Fault.INDEX: "the loss looks up index {actual:.0f} in an axis of length {limit:.0f}. Ids and class labels must "
    "count from 0 and stay below the size of what they index. Renumber them, or enlarge the table.",
    Fault.NEGATIVE: "the loss looks up index {actual:.0f}, which counts from the end of an axis of length {limit:.0f} "
    "and so overlaps the indices that other rows use. Drop such rows, mask the result in the loss, or give the "
    "table a spare last row for the id -1.",
    Fault.CLASS: "one_hot gets the label {actual:.0f} with only {limit:.0f} classes. Labels must count from 0: "
    "renumber them, or add classes. Mark padding with -1.",
    Fault.LABEL: "the logistic loss gets the label {actual:g}, but its labels must lie between 0 and 1. "
    "Recode them, as in y == y.max().",
    Fault.WRAP: "the loss's integer arithmetic on the data gives {actual:.6g}, which does not fit its integer type and "
    "would wrap around. Convert those columns with .astype(float).",
    Fault.ROUNDING: "the loss converts an integer near {actual:.6g} to float32, which would flatten its column. "
    'Subtract its mean, or call jax.config.update("jax_enable_x64", True).',
}


@value
class _FaultSearch:
    loss: AuditedLoss
    source: Source
    traced_constants: tuple[bool, ...] = static()  # for each constant of the loss, whether it is or replaces a tracer
    imprecise_ranges: np.ndarray  # of the integer columns that float32 cannot resolve
    # Jaxprs that are otherwise equal can differ in this field, so it is part of the compilation cache key.
    deliberate_lookups: tuple[bool, ...] = static()
    is_confirming: bool = static(default=False)  # whether a fault counts only if the loss depends on it
    # For each slot, a negative index is a fault if it wraps to at most this value.
    max_indices: np.ndarray | jax.Array | None = None


class _ScanResult(NamedTuple):
    row: Any  # of the first fault, or the first row of its batch
    fault: Any
    indices: IndexRanges


def audit_data(
    loss: AuditedLoss,
    source: Source,
    arrays: PyTree,
    describe_row: Callable[[int], str],
    history: IndexHistory | None = None,
) -> jax.Array | None:
    """Raises a `ValueError` for faulty rows. If `source` is traced, returns whether there is a fault instead.

    `arrays` holds the rows of `source` in host-readable form. Only a stream has a `history`.
    """
    row_spec = source.row_spec[1] if loss.targets_only else source.row_spec
    jaxpr = loss.function.code.jaxpr
    if not may_fault(jaxpr, any(map(is_integer, jax.tree.leaves(row_spec)))):
        return None
    audited_arrays = arrays[1] if loss.targets_only and arrays is not None else arrays
    range_pairs = [pair for leaf in jax.tree.leaves(audited_arrays) for pair in find_imprecise_ranges(leaf)]
    imprecise_ranges = np.array(range_pairs, int).reshape(-1, 2)
    traced_constants = tuple(map(pytrees.is_traced, loss.function.constants))
    probability_flags = tuple(
        map(_holds_probabilities, jax.tree.leaves(row_spec if arrays is None else audited_arrays))
    )
    if isinstance(source, Dataset):  # so that one program serves every batch size and sampler, and every X
        source = source.with_full_batches()
        source = replace(source, data=(None, *source.data[1:]), matrix=DenseRows()) if loss.targets_only else source
    search = _FaultSearch(loss, source, traced_constants, imprecise_ranges, get_explicit_mode_flags(jaxpr))
    with debugging.disable_checks():
        if pytrees.is_traced(source):
            return (
                run_compiled(_has_fault, lax.stop_gradient(search)) if _can_fault(search, probability_flags) else None
            )
        with jax.core.eval_context():
            search = replace(search, loss=replace_tracers(loss))
            if _can_fault(search, probability_flags):
                _raise_first_fault(replace(search, source=pad_source(source, FULL_PASS_LIMITS)), describe_row, history)
    return None


def _holds_probabilities(column: object) -> bool:
    """Checking a column of binary labels on the host spares most logistic losses the compilation of the audit."""
    if not isinstance(column, np.ndarray | jax.Array) or pytrees.is_traced(column) or spans_processes(column):
        return False
    if pytrees.is_key(column) or column.dtype.kind == "c" or column.size != len(column):
        return False
    values = np.asarray(column)
    return bool(values.min(initial=0) >= 0 and values.max(initial=0) <= 1)


def _raise_first_fault(search: _FaultSearch, describe_row: Callable[[int], str], history: IndexHistory | None) -> None:
    rows = search.source.get_stored_rows()[0]
    options = get_kernel_options(
        meshes.get_platform(rows), pytrees.count_elements(rows[1] if search.loss.targets_only else rows)
    )
    _, fault, (max_indices, min_wrapped) = jax.device_get(
        get_program(_screen_rows, search, options=options).run(search)
    )
    if history is not None:
        history.max_indices = max_indices = np.maximum(max_indices, history.max_indices)
    has_fault = fault[0] != Fault.NONE
    if has_fault or np.any(min_wrapped <= max_indices):
        error = _confirm_fault(search, max_indices, has_fault, describe_row)
        if error is not None:
            raise ValueError(error[1])
    if history is None:
        return
    for slot in set(np.flatnonzero(min_wrapped < NO_INDICES.min_wrapped).tolist()) - history.negatives.keys():
        slot_max_indices = np.where(
            np.arange(len(max_indices)) == slot, NO_INDICES.min_wrapped - 1, NO_INDICES.max_index
        )
        history.negatives[slot] = _confirm_fault(search, slot_max_indices, False, describe_row)
    for slot, negative in history.negatives.items():
        if negative is not None and negative[0] <= max_indices[slot]:
            raise ValueError(negative[1])


def _confirm_fault(
    search: _FaultSearch, max_indices: np.ndarray, is_exhaustive: bool, describe_row: Callable[[int], str]
) -> tuple[int, str] | None:
    """Finds the first fault that affects the loss. Returns its wrapped index (value + limit) and error message."""
    search = replace(search, is_confirming=True, max_indices=max_indices)
    row, fault, _ = jax.device_get(run_compiled(_scan_rows, search, np.int32(0), True, is_exhaustive))
    if fault[0] == Fault.NONE:  # the loss masks every fault
        return None
    if search.loss.batch_size is not None:  # locate the row within the faulty batch
        row_result = jax.device_get(run_compiled(_scan_rows, search, np.int32(row), False, is_exhaustive))
        row, fault = (row, fault) if row_result.fault[0] == Fault.NONE else row_result[:2]
    kind, actual, limit = fault
    message = _MESSAGES[Fault(int(kind))].format(actual=actual, limit=limit)
    return int(actual) + int(limit), f"At {describe_row(int(row))} of the data, {message}"


def _has_fault(search: _FaultSearch) -> jax.Array:
    _, fault, (max_indices, min_wrapped) = _screen_rows(search)
    has_fault = fault[0] != Fault.NONE

    def confirm_fault() -> jax.Array:
        confirming_search = replace(search, is_confirming=True, max_indices=max_indices)
        return _scan_rows(confirming_search, jnp.int32(0), jnp.bool_(True), has_fault).fault[0] != Fault.NONE

    return compute_if(has_fault | jnp.any(min_wrapped <= max_indices), confirm_fault, jnp.bool_(False))


def _can_fault(search: _FaultSearch, probability_flags: tuple[bool, ...]) -> bool:
    """Whether the loss has an operation to check, given which leaves are known to lie in [0, 1]."""
    loss = search.loss
    rows = search.source.get_batch_spec(loss.batch_size) if loss.batch_size else search.source.row_spec
    leaves, structure = jax.tree.flatten((replace(search, source=None), rows[1] if loss.targets_only else rows))  # type: ignore[arg-type]
    return _has_checks(structure, tuple(get_plain_type(jax.typeof(leaf)) for leaf in leaves), probability_flags)


@functools.lru_cache(maxsize=MAX_PROGRAMS)
def _has_checks(
    structure: Any, leaf_types: tuple[jax.ShapeDtypeStruct, ...], probability_flags: tuple[bool, ...]
) -> bool:
    try:
        run_trial = functools.partial(call_with_plain_types, functools.partial(_run_trial, probability_flags))
        return jax.eval_shape(run_trial, *jax.tree.unflatten(structure, leaf_types)) is not None
    except (TypeError, ValueError, NotImplementedError):  # an operation that CheckingInterpreter does not support
        return False


def _run_trial(probability_flags: tuple[bool, ...], search: _FaultSearch, rows: PyTree) -> jax.Array | None:
    def find_fault(rows: PyTree) -> jax.Array | None:
        return _run_checked_loss(search, rows, False, probability_flags)[1].finding

    return lax.map(find_fault, jax.tree.map(lambda x: x[None], rows), batch_size=_choose_block_width(search) and 1)


def _choose_block_width(search: _FaultSearch) -> int | None:
    """Returns the number of loss calls to vectorise, or None if the loss does not support `vmap`."""
    if search.loss.function.missing_derivative is MissingDerivative.BATCHED:
        return None
    return max(1, (_CONFIRMED_ROWS if search.is_confirming else _SCREENED_ROWS) // (search.loss.batch_size or 1))


def _screen_rows(search: _FaultSearch) -> _ScanResult:
    return _scan_rows(search, jnp.int32(0), jnp.bool_(True), jnp.bool_(True))


def _scan_rows(
    search: _FaultSearch, first_row: jax.Array, is_consecutive: jax.Array, is_exhaustive: jax.Array
) -> _ScanResult:
    """Finds the first faulty row or batch from `first_row` onwards.

    A batch holds consecutive rows if `is_consecutive`, and otherwise copies of one row. Screening visits all rows.
    Confirmation stops at the first fault or, unless `is_exhaustive`, after `_MAX_MASKED_ROWS` masked rows.
    """
    rows, row_count = search.source.get_stored_rows()
    batch_size = search.loss.batch_size or 1
    capacity = len(jax.tree.leaves(rows)[0])
    block_width = min(_choose_block_width(search) or 1, -(-capacity // batch_size))
    stride = jnp.where(is_consecutive, batch_size, 1)
    offsets = jnp.arange(batch_size, dtype=jnp.int32) * is_consecutive

    def inspect_batch(start: jax.Array) -> tuple[jax.Array, jax.Array, IndexRanges]:
        indices = (start + offsets) % row_count
        batch = jax.tree.map(
            lambda column: pytrees.take(column, indices if search.loss.batch_size else indices[0]),
            rows[1] if search.loss.targets_only else rows,
        )
        output, interpreter = _run_checked_loss(search, batch, False)
        is_valid = start < row_count
        if search.loss.targets_only and len(rows) == 3:  # skip rows of weight 0
            is_valid &= pytrees.take(rows[2], indices[0]) > 0
        fault, ranges = optax.tree.where(
            is_valid, (interpreter.finding, interpreter.index_ranges), (NO_FAULT, NO_INDICES)
        )
        is_masked = search.is_confirming and (fault[0] > 0) & jnp.all(
            output == _run_checked_loss(search, batch, True)[0]
        )
        return jnp.where(is_masked, 0, fault), jnp.int32(is_masked), ranges

    def inspect_block(carry: tuple[jax.Array, jax.Array, _ScanResult]) -> tuple[jax.Array, jax.Array, _ScanResult]:
        start, masked_count, previous = carry
        starts = start + stride * jnp.arange(block_width, dtype=jnp.int32)
        faults, masked, ranges = map_rows(inspect_batch, starts)
        index = jnp.argmax(faults[:, 0] > 0)
        row, fault = optax.tree.where(
            previous.fault[0] > 0, previous[:2], (starts[index].astype(jnp.int32), faults[index])
        )
        ranges = previous.indices.join(IndexRanges(ranges.max_index.max(0), ranges.min_wrapped.min(0)))
        masked_count += batch_size * masked.sum(dtype=jnp.int32)
        return (start + stride * block_width).astype(jnp.int32), masked_count, _ScanResult(row, fault, ranges)

    def is_unfinished(carry: tuple[jax.Array, jax.Array, _ScanResult]) -> jax.Array:
        start, masked_count, result = carry
        if not search.is_confirming:
            return start < row_count
        return (start < row_count) & (result.fault[0] == 0) & (is_exhaustive | (masked_count < _MAX_MASKED_ROWS))

    initial_carry = first_row, jnp.int32(0), _ScanResult(first_row, NO_FAULT, NO_INDICES)
    return lax.while_loop(is_unfinished, inspect_block, initial_carry)[2]


def _run_checked_loss(
    search: _FaultSearch, rows: PyTree, perturb_faults: bool, probability_flags: Sequence[bool] = ()
) -> tuple[Any, CheckingInterpreter]:
    """Returns the loss of one row or batch, and the interpreter that evaluated it."""
    loss = search.loss
    before = jax.tree.leaves(loss.leading_args)
    if search.is_confirming and not loss.function.has_callback:
        before = [_add_jitter(x) if pytrees.is_inexact(x) else x for x in before]
    inputs = [
        *(
            Tracked(x, from_params=flag)
            for x, flag in zip(loss.function.constants, search.traced_constants, strict=True)
        ),
        *(Tracked(x, from_params=True) for x in before),
        *(
            Tracked(x, from_data=True, is_probability=flag)
            for x, flag in itertools.zip_longest(jax.tree.leaves(rows), probability_flags, fillvalue=False)
        ),
        *map(Tracked, jax.tree.leaves(loss.trailing_args)),
    ]
    interpreter = CheckingInterpreter(perturb_faults, search.imprecise_ranges, search.max_indices, [])
    return interpreter.run(loss.function.code.jaxpr, inputs)[0].array, interpreter


def _add_jitter(x: jax.Array) -> jax.Array:
    return x + (_JITTER_SCALE * (1.5 + jnp.sin(jnp.arange(x.size, dtype=jnp.float32)))).reshape(x.shape).astype(x.dtype)
