"""Packs a stream or a memory map into windows of complete batches, on the host."""

import copy
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from sgdjax._jax.compilation import run_compiled
from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree
from sgdjax.base.values import StaticArgument
from sgdjax.data import arrays
from sgdjax.data.arrays import count_rows
from sgdjax.data.batches import get_row_spec
from sgdjax.data.batching import Batching, OpenBatching, draw_weighted_batches
from sgdjax.data.column_checks import ColumnChecks, IndexHistory
from sgdjax.data.samplers import Cyclic
from sgdjax.data.streams.chunks import ChunkReader, Stream, get_row_shapes, get_row_types
from sgdjax.data.streams.window import Cursor, Window

WINDOW_BYTES = 2**25
_MAX_WINDOW_STEPS = 2**18


class HostWindow(NamedTuple):
    """A window's rows on the host."""

    data: PyTree
    row_count: int
    ends_epoch: bool
    describe_row: Callable[[int], str] = str  # maps a row index to its location in the user's data


class Piece(NamedTuple):
    leaves: list[np.ndarray]
    order: np.ndarray  # the order in which to copy the rows of `leaves`
    name: str
    row_indices: np.ndarray  # the indices of those rows in the user's data


class WindowReader:
    """Packs a stream into windows with double buffering: one buffer is filled while the other is in use."""

    def __init__(self, stream: Stream, epoch: int, adapt: Callable[[PyTree], PyTree], linear: bool) -> None:
        self._reader = ChunkReader(stream, adapt, linear)
        chunks = self._reader.read_chunks(epoch)
        self.index_history = IndexHistory()
        self._buffers: dict[Hashable, Iterator[PyTree]] = {}
        # The iterator is reused, because restarting a loader may be expensive.
        self._open_iterators: dict[int, Iterator[PyTree]] = {epoch: itertools.chain([next(chunks)], chunks)}

    @property
    def columns(self) -> ColumnChecks:
        return self._reader.columns

    def create_empty_window(self, batching: Batching | OpenBatching) -> Window:
        """Allocates the buffers, and returns a window of no steps."""
        self._batching = batching
        self._buffers = {}
        data = self._get_next_buffer(self._reader.row_spec)
        zero = np.int32(0)
        self.window_steps = len(jax.tree.leaves(data)[0])
        return Window(jax.device_put(data), zero, np.int32(1), Cursor(zero, zero, zero), batching)

    def _get_next_buffer(self, example: PyTree) -> PyTree:
        """Alternates between the two buffers for the row shapes and dtypes of `example`."""
        if (row_types := get_row_types(example)) not in self._buffers:
            batch_size = self._batching.batch_size
            structure = jax.tree.structure(self._reader.row_spec)
            # The capacity uses the first chunk's dtypes, so that it is unchanged if a later chunk widens them.
            first_dtypes = [leaf.dtype for leaf in jax.tree.leaves(self._reader.row_spec)]
            row_spec = [
                jax.ShapeDtypeStruct(shape, dtype) for (shape, _), dtype in zip(row_types, first_dtypes, strict=True)
            ]
            step_count = max(
                1, min(WINDOW_BYTES // (batch_size * max(pytrees.count_bytes(row_spec), 1)), _MAX_WINDOW_STEPS)
            )
            buffers = [
                [arrays.create_aligned_zeros((step_count, batch_size, *shape), dtype) for shape, dtype in row_types]
                for _ in range(2)
            ]
            self._buffers[row_types] = itertools.cycle([jax.tree.unflatten(structure, leaves) for leaves in buffers])
        return next(self._buffers[row_types])

    def _promote_buffer(self, buffer: PyTree, example: PyTree) -> PyTree:
        """Returns `buffer`, or a copy with wider dtypes if it cannot represent the dtypes of `example`."""
        row_spec = get_row_spec(_flatten_batches(buffer))
        if all(np.can_cast(new.dtype, old.dtype) for new, old in zip(example, row_spec, strict=True)):
            return buffer
        promoted = self._get_next_buffer(example)
        jax.tree.map(functools.partial(np.copyto, casting="unsafe"), promoted, buffer)
        return promoted

    def create_independent_copy(self) -> "WindowReader":
        """Returns a reader of the same data with its own buffers, for a full pass during a run."""
        reader = copy.copy(self)
        reader._open_iterators = {}
        reader.create_empty_window(self._batching)
        return reader

    def _read_pieces(self, key: np.ndarray | None, epoch: int, skip_steps: int, max_steps: int) -> Iterator[Piece]:
        batch_size = self._batching.batch_size
        shapes = None
        rows_read = 0  # since the last shape change
        skip_rows = skip_steps * batch_size
        for chunk_index, chunk in enumerate(self._open_iterators.pop(epoch, ()) or self._reader.read_chunks(epoch)):
            leaves = jax.tree.leaves(chunk)
            row_count = count_rows(chunk)
            chunk_shapes = get_row_shapes(get_row_spec(chunk))
            if chunk_shapes != shapes:
                # A short batch before the shape change was either dropped or counted as a full step.
                if skip_rows:
                    skip_rows += (
                        rows_read % batch_size if self._batching.sampler.drop_last else -(-rows_read % batch_size)
                    )
                shapes = chunk_shapes
                rows_read = 0
            rows_read += row_count
            if skip_rows < row_count:
                order = (
                    np.arange(row_count)
                    if key is None
                    else self._batching.sampler.get_chunk_order(key, epoch, chunk_index, row_count)
                )
                yield Piece(leaves, order[skip_rows:], f"epoch {epoch}, chunk {chunk_index}, ", order[skip_rows:])
            skip_rows = max(skip_rows - row_count, 0)
        if skip_rows:
            raise ValueError("This Stream is shorter than the one that made the state. Resume with the same data.")

    def read_windows(
        self, key: np.ndarray | None, epoch: int, skip: int = 0, max_steps: int = 2**31
    ) -> Iterator[HostWindow | None]:
        """Yields the windows of `epoch`, after `skip` steps. If `key` is None, yields all rows in stored order.

        Also yields None after each chunk, so that the caller can interleave other work.
        """
        batch_size = self._batching.batch_size
        sampler = self._batching.sampler
        drop_last = key is not None and sampler.drop_last
        pieces = self._read_pieces(key, epoch, skip, max_steps)
        buffer = None
        filled_count = 0
        remaining_count = max_steps * batch_size
        origins: list[tuple[str, np.ndarray]] = []

        def create_window(row_count: int, ends_epoch: bool) -> HostWindow:
            self._reader.columns.check_column_range(ends_epoch)
            return HostWindow(buffer, row_count, ends_epoch, functools.partial(_describe_row, origins))

        def finalize_window(ends_epoch: bool) -> HostWindow:
            """Pads or drops the short last batch."""
            short_size = filled_count % batch_size
            for out in _flatten_batches(buffer):
                out[filled_count : filled_count + -filled_count % batch_size] = (
                    out[filled_count - short_size] if short_size else 0
                )
            return create_window(filled_count - short_size if drop_last else filled_count, ends_epoch)

        try:
            for leaves, order, name, row_indices in pieces:
                example = get_row_spec(leaves)
                while len(order):
                    # A full window is yielded only when the next row shows that the epoch continues.
                    if buffer is not None and (
                        filled_count == min(len(_flatten_batches(buffer)[0]), remaining_count)
                        or get_row_shapes(get_row_spec(_flatten_batches(buffer))) != get_row_shapes(example)
                    ):
                        yield (window := finalize_window(False))
                        buffer = None
                        filled_count = 0
                        remaining_count -= -(-window.row_count // batch_size) * batch_size
                        origins = []
                        if not remaining_count:
                            return
                    buffer = self._get_next_buffer(example) if buffer is None else self._promote_buffer(buffer, example)
                    capacity = min(len(_flatten_batches(buffer)[0]), remaining_count)
                    count = min(capacity - filled_count, len(order))
                    for leaf, out in zip(leaves, _flatten_batches(buffer), strict=True):
                        _copy_rows(leaf, order[:count], out[filled_count : filled_count + count])
                    origins.append((name, row_indices[:count]))
                    filled_count += count
                    order = order[count:]
                    row_indices = row_indices[count:]
                yield None
        except Exception:
            # The complete batches before the error are still used.
            yield create_window(filled_count - filled_count % batch_size, False)
            raise
        yield finalize_window(True)


def _describe_row(origins: list[tuple[str, np.ndarray]], row: int) -> str:
    for name, row_indices in origins:
        if row < len(row_indices):
            return f"{name}row {row_indices[row]}"
        row -= len(row_indices)
    raise IndexError(row)


def _flatten_batches(buffer: PyTree) -> list[np.ndarray]:
    return [leaf.reshape(len(leaf) * leaf.shape[1], *leaf.shape[2:]) for leaf in jax.tree.leaves(buffer)]


def _copy_rows(leaf: np.ndarray, indices: np.ndarray, out: np.ndarray) -> None:
    if leaf.dtype == out.dtype:
        np.take(leaf, indices, axis=0, out=out, mode="clip")  # the default mode would copy twice
    else:
        out[...] = leaf[indices]


def is_mapped(data: PyTree) -> bool:
    """Whether `data` holds a memory map too large to load at once."""
    return any(isinstance(leaf, np.memmap) and leaf.nbytes > WINDOW_BYTES for leaf in jax.tree.leaves(data))


def as_stream(data: PyTree) -> Stream:
    """Returns a stream that reads memory maps sequentially."""
    columns = arrays.as_arrays(data, "data")
    row_count = arrays.count_rows(columns)
    chunk_rows = max(1, WINDOW_BYTES * row_count // pytrees.count_bytes(columns))

    def read_chunk(start: int) -> PyTree:
        return jax.tree.map(lambda x: np.asarray(x[start : start + chunk_rows]), columns)

    return Stream(lambda _: map(read_chunk, range(0, row_count, chunk_rows)))


class MappedReader(WindowReader):
    """Reads only the rows that the sampler draws, so that the run is identical to an in-memory run."""

    def __init__(self, data: PyTree, adapt: Callable[[PyTree], PyTree], linear: bool) -> None:
        self._data = arrays.as_arrays(adapt(data), "data")
        self.row_count = arrays.count_rows(self._data)
        super().__init__(Stream(lambda _: [jax.tree.map(lambda x: x[:1], self._data)]), 0, lambda chunk: chunk, linear)

    def _read_pieces(self, key: np.ndarray | None, epoch: int, skip_steps: int, max_steps: int) -> Iterator[Piece]:
        batching = self._batching
        assert isinstance(batching, Batching)
        if key is None:
            batching = Batching(self.row_count, min(batching.batch_size, self.row_count), Cyclic())
            key = np.zeros(2, np.uint32)
        end_step = min(batching.epoch_steps, skip_steps + max_steps + 1)
        step_count = max(1, self.window_steps // 4)
        for first_step in range(skip_steps, end_step, step_count):
            batches = run_compiled(
                draw_weighted_batches,
                batching,
                key,
                np.int32(epoch * batching.epoch_steps + first_step),
                StaticArgument(step_count),
            )
            indices, weights = (np.asarray(x)[: end_step - first_step] for x in batches)
            row_indices = indices[weights > 0]
            chunk = jax.tree.map(lambda x, row_indices=row_indices: x[row_indices], self._data)
            chunk = arrays.load_on_host(chunk, "data", self._reader.columns, row_indices)
            yield Piece(jax.tree.leaves(chunk), np.arange(len(row_indices)), "", row_indices)


class WindowPrefetcher:
    """Fills the next window of a reader, one chunk at a time, while the device computes.

    It needs no thread, because JAX dispatches asynchronously. The user's generator may also depend on thread-local
    state, such as a database connection or JAX's scoped settings.
    """

    def __init__(self, windows: Iterator[HostWindow | None]) -> None:
        self._windows = windows
        self._next_window: HostWindow | Exception | None = None

    def prefetch_while(self, busy: Callable[[], bool]) -> bool:
        """Fills the next window until it is complete or `busy()` is false. Returns whether it did any work."""
        did_work = False
        while self._next_window is None and busy():
            did_work = True
            try:
                self._next_window = next(self._windows)
            except Exception as error:  # raised after the preceding rows have been used
                self._next_window = error
        return did_work

    def __iter__(self) -> Iterator[HostWindow]:
        while True:
            self.prefetch_while(lambda: True)
            window = self._next_window
            self._next_window = None
            if isinstance(window, StopIteration):
                return
            if not isinstance(window, HostWindow):
                raise window  # type: ignore[misc]
            yield window
