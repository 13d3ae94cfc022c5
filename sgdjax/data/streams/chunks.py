"""Streams, and the validation of their chunks."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator

import jax
import numpy as np

from sgdjax.base.checks import add_error_note
from sgdjax.base.pytrees import PyTree
from sgdjax.base.values import value
from sgdjax.data import arrays, frames
from sgdjax.data.batches import get_row_spec
from sgdjax.data.column_checks import ColumnChecks

_MAX_ROW_SHAPES = 16


@value
class Stream:
    """Data that is read on the host, a chunk at a time, so that it need not fit in memory.

    Rows are shuffled within each chunk, batches run on across chunks, and the next rows load while the device works.

    Args:
        fn: The function `fn(epoch)`, which yields chunks of any sizes. A chunk is a pytree of arrays with one row for
            each example. For `resume` to be exact, it must yield the same chunks for the same epoch. The rows
            may have up to 16 shapes, such as length buckets. A batch ends where the shape changes.

    >>> stream = sgdjax.Stream(lambda epoch: (np.full(n, 3.0) for n in (5, 1, 9)))
    >>> fit = sgdjax.minimize(lambda w, y: (w - y) ** 2, 0.0, stream, sgdjax.SGD(0.5), key=jax.random.key(0), epochs=2)
    >>> float(fit.params), int(fit.state.step)
    (3.0, 30)
    """

    fn: Callable[[int], Iterable[PyTree]]

    element_count = math.inf  # unknown, so a stream never counts as small enough for the host CPU

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError("Stream takes a function of the epoch that yields chunks, such as lambda epoch: loader.")


class ExhaustedStreamError(ValueError):
    """A stream yielded no rows."""


class ChunkReader:
    """Yields a stream's chunks as validated NumPy arrays. With `in_blocks`, a sparse X stays sparse."""

    def __init__(
        self, stream: Stream, adapt: Callable[[PyTree], PyTree], linear: bool, in_blocks: bool = False
    ) -> None:
        self._fn = stream.fn
        self._adapt = adapt
        self._keeps_sparse = in_blocks and linear
        self._needs_one_shape = in_blocks or linear
        self._shapes: set[Hashable] = set()
        self.columns = ColumnChecks(linear)
        self.row_spec: PyTree = None  # the shapes of a row of the first chunk

    def read_chunks(self, epoch: int) -> Iterator[PyTree]:
        has_rows = False
        with add_error_note("sgdjax calls a Stream's function as fn(epoch), for an iterable of chunks."):
            chunks = self._fn(epoch)
        for chunk_index, chunk in enumerate(chunks):
            name = f"Epoch {epoch}, chunk {chunk_index}: data"
            chunk = tuple(chunk) if _is_collated(chunk) else chunk
            frames.check_alignment(**{name: chunk})
            self.columns.check_order(chunk, name)
            loaded = self._load_chunk(self._adapt(chunk), name)
            if arrays.count_rows(loaded):
                has_rows = True
                self._check_row_spec(name, get_row_spec(loaded))
                yield loaded
        if not has_rows:
            raise ExhaustedStreamError(
                f"The Stream yielded no rows in epoch {epoch}. Its function must return a fresh iterable each time: "
                "a generator created once is exhausted after one epoch."
            )

    def _load_chunk(self, chunk: PyTree, name: str) -> PyTree:
        if not (self._keeps_sparse and hasattr(chunk[0], "tocsr")):
            return arrays.load_on_host(chunk, name, self.columns)
        placeholder = np.zeros(chunk[0].shape[0], bool)  # replaces X in the check of the row counts
        matrix = chunk[0].tocsr().astype(np.result_type(chunk[0].dtype, np.float32), copy=False)
        return matrix, *arrays.load_on_host((placeholder, *chunk[1:]), name, self.columns)[1:]

    def _check_row_spec(self, name: str, example: PyTree) -> None:
        self.row_spec = example if self.row_spec is None else self.row_spec
        self._shapes.add(get_row_shapes(example))
        has_same_structure = len({jax.tree.structure(example), jax.tree.structure(self.row_spec)}) == 1
        is_compatible = has_same_structure and jax.tree.all(
            jax.tree.map(lambda row, first: row.ndim == first.ndim, example, self.row_spec)
        )
        if not is_compatible or (len(self._shapes) > 1 and self._needs_one_shape):
            raise ValueError(f"{name} has rows {example}, but the first chunk had {self.row_spec}. Make them agree.")
        if len(self._shapes) > _MAX_ROW_SHAPES:
            raise ValueError(
                f"{name} brings the Stream to over {_MAX_ROW_SHAPES} shapes of row, and each is compiled. "
                "Pad the rows to a few lengths, such as the powers of 2."
            )


def get_row_shapes(example: PyTree) -> tuple[tuple[int, ...], ...]:
    return tuple(leaf.shape for leaf in jax.tree.leaves(example))


def get_row_types(example: PyTree) -> tuple[tuple[tuple[int, ...], np.dtype], ...]:
    """Returns the shape and dtype of each leaf. The loss is retraced whenever these change."""
    return tuple((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(example))


def _is_collated(chunk: object) -> bool:
    """Whether `chunk` is a list of tensors, which is how a PyTorch loader yields columns."""
    return isinstance(chunk, list) and bool(chunk) and all(hasattr(column, "numpy") for column in chunk)
