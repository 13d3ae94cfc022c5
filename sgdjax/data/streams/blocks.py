"""Full passes over a stream in fixed-size blocks, and reservoir sampling of its rows."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from sgdjax.base.pytrees import PyTree
from sgdjax.data.arrays import count_rows, create_aligned_zeros
from sgdjax.data.batching import Batching
from sgdjax.data.datasets import Dataset, load_dataset
from sgdjax.data.matrices import SparseRows
from sgdjax.data.samplers import Shuffle
from sgdjax.data.streams.chunks import ChunkReader

BLOCK_BYTES = 2**26
_MAX_BLOCK_ROWS = 2**17
_SPARSE_ENTRY_BYTES = 12


class Block(NamedTuple):
    """Consecutive rows on the host."""

    data: PyTree
    first_row: int  # the index of the first row in the stream

    @property
    def row_count(self) -> int:
        return count_rows(self.data)


def _concatenate_rows(parts: Sequence[PyTree]) -> PyTree:
    def concatenate_leaves(*leaves: Any) -> Any:
        if isinstance(leaves[0], np.ndarray):
            dtype = jax.dtypes.canonicalize_dtype(np.result_type(*{leaf.dtype for leaf in leaves}))
            output = create_aligned_zeros((sum(map(len, leaves)), *leaves[0].shape[1:]), dtype)
            return np.concatenate(leaves, out=output, casting="same_kind")
        import scipy.sparse

        return scipy.sparse.vstack(leaves, "csr")

    return jax.tree.map(concatenate_leaves, *parts)


def _select_rows(data: PyTree, indices: slice | np.ndarray) -> PyTree:
    return jax.tree.map(lambda x: x[indices], data)


class Blocks:
    """Every block but the last has `size` rows. The constructor starts the first pass, and `read_pass` continues it."""

    def __init__(self, reader: ChunkReader, is_linear: bool, accepts_weights: bool, max_rows: int | None) -> None:
        self._max_rows = max_rows
        self.columns = reader.columns
        self._reader = reader
        self._is_linear = is_linear
        self.pass_count = 0
        chunks = reader.read_chunks(0)
        chunk = next(chunks)
        chunk_bytes = sum(
            x.nbytes if isinstance(x, np.ndarray) else x.nnz * _SPARSE_ENTRY_BYTES for x in jax.tree.leaves(chunk)
        )
        self.block_size = int(np.clip(BLOCK_BYTES * count_rows(chunk) // max(chunk_bytes, 1), 1, _MAX_BLOCK_ROWS))
        self._is_weighted = accepts_weights and len(chunk) == 3
        blocks = self._split_into_blocks(itertools.chain([chunk], chunks))
        initial_blocks = list(itertools.islice(blocks, 2))
        self.first_block = initial_blocks[0]
        self.is_single_block = len(initial_blocks) == 1
        self._first_pass: Iterator[Block] | None = itertools.chain(iter(initial_blocks), blocks)

    def _split_into_blocks(self, chunks: Iterator[PyTree]) -> Iterator[Block]:
        parts = []
        buffered_count = 0
        first_row = 0
        for chunk in chunks:
            offset = 0
            row_count = count_rows(chunk)
            if self._max_rows is not None and first_row > self._max_rows:
                raise ValueError(
                    f"steps is given without a method, but the Stream has over {self._max_rows:,} rows and may be "
                    "endless. If it ends, drop steps, so that Auto reads it all. Otherwise standardise its columns, "
                    "and pass method=sgdjax.AutoSGD()."
                )
            while offset < row_count:
                count = min(row_count - offset, self.block_size - buffered_count)
                # Buffered parts are copied, because the user's generator may reuse its arrays.
                part = _select_rows(chunk, slice(offset, offset + count))
                parts.append(
                    part if buffered_count + count == self.block_size else jax.tree.map(lambda x: x.copy(), part)
                )
                offset += count
                buffered_count += count
                if buffered_count == self.block_size:
                    yield Block(_concatenate_rows(parts), first_row)
                    parts, buffered_count, first_row = [], 0, first_row + buffered_count
        self._reader.columns.check_column_range(is_complete=True)
        if parts:
            yield Block(_concatenate_rows(parts), first_row)

    def read_pass(self) -> Iterator[Block]:
        blocks = self._first_pass or self._split_into_blocks(self._reader.read_chunks(self.pass_count))
        self._first_pass = None
        self.pass_count += 1
        return blocks

    def get_weight(self, block: Block) -> float:
        """Returns the block's unnormalised weight in the mean over all rows."""
        return float(block.data[2].sum(dtype=float)) if self._is_weighted else block.row_count

    def to_dataset(self, block: Block) -> Dataset:
        """Transfers the block to the device, with its weights normalised to mean 1."""
        data = block.data
        if self._is_weighted:
            data = *data[:2], data[2] * data[2].dtype.type(block.row_count / (self.get_weight(block) or 1))
        batching = Batching(block.row_count, block.row_count, Shuffle())
        if isinstance(jax.tree.leaves(data)[0], np.ndarray):
            return Dataset(jax.device_put(data), batching)
        dataset = load_dataset(data, self._is_linear, lambda _: batching)
        return replace(dataset, matrix=cast(SparseRows, dataset.matrix).pad_to_power_of_two())


class Reservoir:
    """A uniform sample of `size` rows: those with the smallest random priorities."""

    def __init__(self, size: int, key: np.ndarray) -> None:
        self._size = size
        self._rng = np.random.RandomState(key)
        self._threshold = 1.0
        self._parts: list[tuple[np.ndarray, PyTree]] = []

    def add(self, block: Block) -> None:
        priorities = self._rng.random_sample(block.row_count)
        indices = np.flatnonzero(priorities < self._threshold)
        self._parts.append((priorities[indices], _select_rows(block.data, indices)))
        if sum(len(part[0]) for part in self._parts) >= 2 * self._size:
            self._shrink_to_size()

    def _shrink_to_size(self) -> None:
        priorities = np.concatenate([part[0] for part in self._parts])
        data = _concatenate_rows([part[1] for part in self._parts])
        indices = np.sort(np.argpartition(priorities, self._size - 1)[: self._size])
        self._parts = [(priorities[indices], _select_rows(data, indices))]
        self._threshold = priorities[indices].max()

    def get_sample(self) -> Block:
        self._shrink_to_size()
        return Block(self._parts[0][1], 0)
