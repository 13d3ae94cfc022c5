"""The contents and the schedule of the entries of a history."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sgdjax._jax import debugging
from sgdjax._jax.staging import Staged, stage
from sgdjax.base import pytrees
from sgdjax.base.checks import validate_integer
from sgdjax.base.pytrees import PyTree
from sgdjax.base.values import static, value
from sgdjax.data.batching import MAX_STEPS
from sgdjax.state.parameters import Layout, Model, get_user_state
from sgdjax.state.results import History, Result

NEVER = np.int32(2**31 - 1)
_DENSE_BITS = 10  # the default history has every epoch up to 2^10, then 2^9 entries for each doubling


Callback = Callable[[Result], object] | None


@value
class Record:
    """Specifies when a run adds an entry to its history, and what it holds. The default is once an epoch.

    Steps count from the start of the run, across `resume`.

    Args:
        fn: The function `fn(params)`, whose result goes into `history.values`.
        every: The number of steps between entries.
        at: The steps at which to add an entry, in place of `every`. They may include 0.
        callback: The function `callback(result)`, which eager runs call on the host after each entry. It can end the
            run, with the status STOPPED, by raising `StopIteration`.
        with_model_state: Whether to call `fn(params, model_state)`.
        with_gradient: Whether `fn` gets one more argument, the gradient of the step just taken. That is the gradient
            of its batch at the parameters before it, without any penalty. At step 0 it is that of the first step.

    >>> record = sgdjax.Record(lambda w: w, at=[0, 1, 2])
    >>> fit = sgdjax.minimize(lambda w, y: (w - y) ** 2 / 2, 0.0, jnp.ones(4), sgdjax.SGD(0.5),
    ...                       key=jax.random.key(0), steps=2, record=record)
    >>> fit.history.values.tolist()
    [0.0, 0.5, 0.75]
    """

    fn: Callable[..., PyTree] | None = None
    every: int | None = static(default=None)
    at: Sequence[int] | None = static(default=None)
    callback: Callable[[Result], object] | None = static(default=None)
    with_model_state: bool = False
    with_gradient: bool = False

    def __post_init__(self) -> None:
        if self.every is not None and self.at is not None:
            raise ValueError("Record takes every or at, not both.")
        for name in ("fn", "callback"):
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                raise TypeError(f"Record's {name} must be a function, not {getattr(self, name)!r}.")
        if self.with_gradient and self.fn is None:
            raise ValueError("Record(with_gradient=True) needs a function, such as lambda params, gradient: gradient.")
        if self.every is not None:
            object.__setattr__(self, "every", validate_integer("Record's every", self.every, 1, MAX_STEPS))
        if self.at is not None:
            if pytrees.is_traced(self.at):
                raise TypeError("Record's at fixes the history's shape, so it cannot be traced. Make it with NumPy.")
            steps = {validate_integer("Each of Record's at", s, 0, MAX_STEPS) for s in np.ravel(self.at).tolist()}
            object.__setattr__(self, "at", tuple(sorted(steps)))


Records = Record | Sequence[Record] | Mapping[str, Record] | None


@value
class Recorder:
    """A `Record` prepared for one run."""

    fn: Staged | None
    at: Any  # sorted steps, ending in NEVER; or None for multiples of `period`
    period: int
    is_thinned: bool  # depends only on the epoch index, so that a split run has the same entries
    records_last_step: bool  # whether a budget that ends between two entries adds one
    with_gradient: bool
    capacity: int = 1  # how many entries the loop can hold
    entry_limit: Any = None  # the entry count that ends the loop, if it is below `capacity`
    records_answers: bool = False  # whether each entry's `values` is a pair, with the run's answer second
    epoch_steps: Any = None  # replaces `period` if the epoch length is traced
    hides_nan: bool = False  # true under jax_debug_nans, which would raise on a NaN fill value

    @property
    def fill_value(self) -> float:
        return 0.0 if self.hides_nan else np.nan

    def has_capacity(self, entry_count: jax.Array) -> jax.Array:
        limit = self.capacity if self.entry_limit is None else jnp.minimum(self.entry_limit, self.capacity)
        return entry_count < limit

    def get_next_entry_step(self, step: jax.Array) -> jax.Array:
        """Returns the first step after `step` that gets an entry."""
        if self.at is not None:
            method = "compare_all" if len(self.at) < 256 else "scan"
            return self.at[jnp.searchsorted(self.at, step, side="right", method=method)]
        period = jnp.int32(self.period if self.epoch_steps is None else self.epoch_steps)
        period_count = lax.div(jnp.maximum(step, 0), period)
        # Thinning keeps the period counts with at most _DENSE_BITS significant bits. 32 − clz is the bit length.
        shift = jnp.maximum(32 - _DENSE_BITS - lax.clz(period_count), 0) if self.is_thinned else 0
        next_step = (((period_count >> shift) + 1) << shift).astype(jnp.uint32) * period.astype(jnp.uint32)
        return jnp.minimum(next_step, np.uint32(NEVER)).astype(jnp.int32)

    def is_periodic_entry(self, step: int) -> bool:
        """Whether `get_next_entry_step` can return `step`. It runs on the host, and assumes epochs of one step."""
        if self.at is not None:
            return step in self.at
        shift = max(step.bit_length() - _DENSE_BITS, 0) if self.is_thinned else 0
        return step > 0 and step % (self.period << shift) == 0

    def is_due(self, step: jax.Array, next_due: jax.Array, last_step: jax.Array) -> jax.Array:
        """Whether `step` gets an entry, in a budget that ends at `last_step`."""
        return (step == next_due) | (step == last_step) if self.records_last_step else step == next_due

    def get_next_pause(self, step: jax.Array, next_due: jax.Array, last_step: jax.Array) -> jax.Array:
        """Returns the next step at which the loop must pause. `with_gradient` adds a pause one step before an entry."""
        if not self.with_gradient:
            return next_due
        entry_step = jnp.minimum(next_due, last_step) if self.records_last_step else next_due
        return jnp.where(entry_step - 1 > step, entry_step - 1, entry_step)

    def count_max_entries(self, first_step: int | None, step_count: int) -> int:
        """Returns an upper bound on the entries of `step_count` steps, which is exact if `first_step` is known."""
        if self.at is not None:
            return len(self.at) - 1 if first_step is None else int(np.sum(self.at <= first_step + step_count))
        period_count, remainder = divmod(step_count + (first_step or 0), self.period)
        if self.is_thinned and period_count > 2**_DENSE_BITS:
            shift = period_count.bit_length() - _DENSE_BITS
            period_count, remainder = (
                shift * 2 ** (_DENSE_BITS - 1) + (period_count >> shift),
                remainder + period_count % 2**shift,
            )
        if first_step is None:
            return period_count + bool(remainder) + self.records_last_step
        return period_count + (self.records_last_step and bool(remainder))


def as_records(record: Records) -> tuple[list[Record | None], Callable[[Sequence[History]], PyTree]]:
    """The records in order, and the function that arranges their histories as the records were."""
    if record is None:
        return [None], lambda histories: histories[0]
    records, structure = jax.tree.flatten(record, is_leaf=lambda node: node is None or isinstance(node, Record))
    if not records or not all(isinstance(leaf, Record) for leaf in records):
        raise TypeError(
            f"record must be a sgdjax.Record, such as Record(fn), or a list or dict of them, not {record!r}."
        )
    return records, functools.partial(jax.tree.unflatten, structure)


def prepare_recorder(record: Record | None, layout: Layout, model: Model, period: int | None) -> Recorder:
    """`period` is the length of an epoch. If it is None, the host writes the end of each epoch into `at`."""
    settings = Record() if record is None else record
    records_last_step = settings.every is None and settings.at is None
    steps = [NEVER] if records_last_step and period is None else settings.at
    return Recorder(
        fn=None if settings.fn is None else _stage_record_fn(settings.fn, settings, layout, model),
        at=None if steps is None else np.array([*steps, NEVER], np.int32),
        period=settings.every or (period if isinstance(period, int) else 1),
        epoch_steps=None if settings.every or isinstance(period, int) else period,
        is_thinned=record is None,
        records_last_step=records_last_step,
        with_gradient=settings.with_gradient,
        hides_nan=debugging.is_enabled(),
    )


def _stage_record_fn(fn: Callable[..., PyTree], record: Record, layout: Layout, model: Model) -> Staged:
    """Stages `fn` as a function of a `Model` and a gradient or None."""

    def call_fn(model: Model, gradient: PyTree) -> PyTree:
        extra_arguments = [get_user_state(model.state)] * record.with_model_state + [gradient] * record.with_gradient
        return fn(layout.restore(*model), *extra_arguments)

    return stage(call_fn, model, model.params if record.with_gradient else None)


def create_empty_history(entry: History, length: int, missing: float) -> History:
    """A history of `length` entries shaped like `entry`, all unwritten."""

    def create_column(leaf: jax.Array) -> jax.Array:
        return jnp.full((length, *leaf.shape), missing if pytrees.is_inexact(leaf) else 0, leaf.dtype)

    return replace(jax.tree.map(create_column, entry), step=jnp.full(length, -1, jnp.int32))


def write_entry(history: History, index: jax.Array, entry: History) -> History:
    def write_leaf(column: jax.Array, leaf: jax.Array) -> jax.Array:
        return lax.dynamic_update_index_in_dim(column, leaf, index, 0, allow_negative_indices=False)

    return jax.tree.map(write_leaf, history, entry)


class HistoryLog:
    """A history in host memory. Its buffers grow by doubling, so a callback gets the full history without a copy."""

    def __init__(self) -> None:
        self._columns: list[np.ndarray] = []
        self._key_impls: dict[int, Any] = {}  # the PRNG implementation of each column that holds key data
        self._structure: Any = None

    @property
    def is_empty(self) -> bool:
        return self._structure is None

    def write(self, start: int, history: History, count: int) -> None:
        def write_column(column: np.ndarray, new: jax.Array) -> np.ndarray:
            if start + count > len(column):
                column = np.concatenate([column[:start], np.empty((start + count, *new.shape[1:]), new.dtype)])
            column[start : start + count] = np.asarray(new)[:count]
            return column

        leaves, self._structure = jax.tree.flatten(history)
        self._key_impls = {i: jax.random.key_impl(x) for i, x in enumerate(leaves) if pytrees.is_key(x)}
        leaves = [jax.random.key_data(x) if i in self._key_impls else x for i, x in enumerate(leaves)]
        columns = self._columns or [np.empty((0, *x.shape[1:]), x.dtype) for x in leaves]
        self._columns = list(map(write_column, columns, leaves))

    def amend(self, count: int, step: int, name: str, new: PyTree) -> None:
        """Sets the field `name` of entry `count - 1` to `new`, if that entry belongs to `step`. NaN sets nothing."""
        history = self._structure.unflatten(self._columns)
        if count and history.step[count - 1] == step:
            jax.tree.map(lambda column, x: np.isnan(x) or column.put(count - 1, x), getattr(history, name), new)

    def get_history(self, count: int) -> History:
        columns: list[Any] = [column[:count] for column in self._columns]
        for i, impl in self._key_impls.items():
            columns[i] = jax.random.wrap_key_data(columns[i], impl=impl)
        return self._structure.unflatten(columns)
