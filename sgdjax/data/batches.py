"""Batches of rows, and weighted means over them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from sgdjax._jax import tuning
from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree
from sgdjax.base.summation import CompensatedSum
from sgdjax.base.values import static, value
from sgdjax.data.arrays import count_rows
from sgdjax.data.batching import MAX_ROWS
from sgdjax.data.sharding import map_shards


@value
class Batch:
    """Rows with a common leading axis. `row_weights` holds each row's weight in the mean, or None if uniform."""

    rows: PyTree
    row_weights: jax.Array | None = None
    indices: jax.Array | None = None
    shard_count: int = static(default=1)  # equal parts of the rows, which may lie on different devices
    real_row_count: jax.Array | None = None  # if padded: the leading rows with uniform weight; the rest have weight 0

    @classmethod
    def from_row(cls, row: PyTree) -> "Batch":
        return cls(jax.tree.map(lambda x: x[None], row))

    def get_weights(self, dtype: DTypeLike) -> jax.Array:
        row_count = count_rows(self.rows)
        return jnp.full(row_count, 1 / row_count, dtype) if self.row_weights is None else self.row_weights.astype(dtype)

    def apply_weights(self, values: jax.Array) -> jax.Array:
        """Multiplies each row's value by its weight."""
        if self.row_weights is None:
            return values if len(values) == 1 else values / len(values)
        return values * expand_to_rank(self.row_weights.astype(values.dtype), values.ndim)

    def mean(self, values: jax.Array) -> jax.Array:
        """Averages over the leading axis."""
        if self.real_row_count is not None:
            masked_values = jnp.where(expand_to_rank(self.get_weights(bool), values.ndim), values, 0)
            return jnp.sum(tuning.separate_from_sum(masked_values), 0) / self.real_row_count.astype(values.dtype)
        values = tuning.separate_from_sum(values)
        if self.row_weights is not None:
            return jnp.tensordot(self.row_weights.astype(values.dtype), values, 1, precision="highest")
        return values[0] if len(values) == 1 else jnp.mean(values, 0)


class BlockSelection(NamedTuple):
    """Every stride-th block, split into parts whose results sum to the mean over those blocks."""

    stride: Any = 1
    part_index: Any = 0
    part_count: Any = 1


def average_in_blocks(
    function: Callable[[Batch], PyTree], batch: Batch, max_rows: int = MAX_ROWS, selection: BlockSelection | None = None
) -> PyTree:
    """Evaluates `function`, a mean over rows, in blocks, to bound memory use and summation error.

    With a `selection`, the result is not reverse-mode differentiable.
    """
    row_count = count_rows(batch.rows)
    max_block_rows = min(max_rows, tuning.choose_block_rows(row_count, pytrees.count_bytes(batch.rows) // row_count))
    if row_count <= max_block_rows and selection is None:
        return function(batch)
    rows_per_shard = row_count // batch.shard_count
    block_count = -(-rows_per_shard // max(max_block_rows // batch.shard_count, 1))
    block_size = -(-rows_per_shard // block_count)
    dtype = jax.dtypes.canonicalize_dtype(float)

    @jax.jit
    def evaluate_block(block_index: jax.Array) -> PyTree:
        # The last block overlaps the previous one, so its repeated rows get weight 0.
        start = jnp.minimum(block_index * block_size, rows_per_shard - block_size)

        def slice_shard(shard: jax.Array) -> jax.Array:
            return lax.dynamic_slice_in_dim(shard, start, block_size)

        sliceable = replace(batch, real_row_count=None)
        block = jax.tree.map(lambda x: map_shards(slice_shard, x, batch.shard_count), sliceable)
        positions = start + jnp.arange(block_size, dtype=jnp.int32)
        is_new_row = jnp.tile(positions >= block_index * block_size, batch.shard_count)
        weights = jnp.asarray(1 / row_count, dtype) if block.row_weights is None else block.row_weights
        return function(Batch(block.rows, jnp.where(is_new_row, weights, 0), block.indices))

    add_block = jax.checkpoint(
        lambda total, block_index: (total.add(evaluate_block(block_index)), None), prevent_cse=False
    )
    zero = CompensatedSum.from_value(pytrees.zeros_like(evaluate_block.eval_shape(jnp.int32(0))))
    if selection is not None:
        stride, part_index, part_count = map(jnp.int32, selection)
        sampled_count = -(-block_count // stride)
        first, last = (sampled_count * index // part_count for index in (part_index, part_index + 1))
        total = lax.fori_loop(first, last, lambda i, total: total.add(evaluate_block(i * stride)), zero).total
        return jax.tree.map(lambda x: x * (block_count / sampled_count).astype(x.dtype), total)
    return lax.scan(add_block, zero, jnp.arange(block_count, dtype=jnp.int32))[0].total


def get_row_spec(data: PyTree) -> PyTree:
    """Returns the shapes and dtypes of one row."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), data)


def select_spaced_rows(batch: Batch, count: int = 32) -> Batch:
    """Selects about `count` representative rows, evenly spaced by index or, if weighted, by cumulative weight."""
    if (real_row_count := batch.real_row_count) is not None:
        positions = jnp.arange(min(count, count_rows(batch.rows)), dtype=jnp.int32)
        selected_count = jnp.minimum(real_row_count, count)
        selected_rows = jax.tree.map(
            lambda x: pytrees.take(x, positions * jnp.maximum(1, real_row_count // count)), batch.rows
        )
        weights = (positions < selected_count).astype(float) / selected_count.astype(float)
        return Batch(selected_rows, weights, real_row_count=selected_count)
    if batch.row_weights is not None:
        cumulative_weights = jnp.cumsum(batch.row_weights)
        quantiles = (jnp.arange(count, dtype=cumulative_weights.dtype) + 0.5) / count
        indices = jnp.searchsorted(cumulative_weights, quantiles * cumulative_weights[-1])
        return Batch(jax.tree.map(lambda x: pytrees.take(x, indices), batch.rows))
    stride = max(1, count_rows(batch.rows) // count)
    rows_per_shard = -(-count // batch.shard_count)

    def slice_shard(shard: jax.Array) -> jax.Array:
        return shard[: stride * rows_per_shard : stride]

    return Batch(jax.tree.map(lambda x: map_shards(slice_shard, x, batch.shard_count), batch.rows))


def map_rows(function: Callable[[PyTree], PyTree], rows: PyTree) -> PyTree:
    """Like vmap, but passes a single row unbatched, so that XLA sees no 1 x d matrix products."""
    if count_rows(rows) > 1:
        return jax.vmap(function)(rows)
    return jax.tree.map(lambda y: y[None], function(jax.tree.map(lambda x: x[0], rows)))


def expand_to_rank(x: Any, ndim: int) -> jax.Array:
    """Appends axes of length 1, so that `x` broadcasts along the leading axes of an array of rank `ndim`."""
    return x.reshape(x.shape + (1,) * (ndim - x.ndim))
