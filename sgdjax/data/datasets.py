"""A source whose rows are all in memory."""

import functools
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from sgdjax._jax import tuning
from sgdjax._jax.control import TransformContext
from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree
from sgdjax.base.values import static, value
from sgdjax.data import arrays, frames
from sgdjax.data.arrays import count_rows
from sgdjax.data.batches import Batch, get_row_spec
from sgdjax.data.batching import MAX_ROWS, Batching
from sgdjax.data.matrices import DenseRows, SparseRows, load_sparse
from sgdjax.data.rounding import CoarseColumns, check_integer_range
from sgdjax.data.samplers import Shuffle
from sgdjax.data.sharding import count_row_shards, take_within_shards
from sgdjax.data.sources import Source


@value
class Dataset(Source):
    data: PyTree
    batching: Batching
    matrix: DenseRows | SparseRows = DenseRows()
    shard_count: int = 1
    coarse_columns: tuple[CoarseColumns, ...] = static(default=())  # cleared after the loss has been checked on them

    @property
    def row_spec(self) -> PyTree:
        return get_row_spec(self.data)

    @property
    def data_bytes(self) -> int:  # type: ignore[override]
        return pytrees.count_bytes(self.data)

    @property
    def has_short_batch(self) -> bool:  # type: ignore[override]
        return self.batching.has_short_batch

    @property
    def short_size(self) -> int:  # type: ignore[override]
        return self.batching.real_count % self.batching.batch_size

    @property
    def is_scaled(self) -> bool:  # type: ignore[override]
        return self.batching.is_scaled

    def count_passes(self, step: jax.Array) -> jax.Array:
        return self.batching.count_passes(step)

    def get_full_batch(self) -> Batch:
        """Returns all rows, with their weights in the objective."""
        return Batch(self.data, self.batching.sampler.row_probabilities, shard_count=self.shard_count)

    def with_full_batches(self) -> "Dataset":
        return replace(self, batching=Batching(self.batching.row_count, self.batching.row_count, Shuffle()))

    def get_sample(self) -> Batch:
        return self.get_full_batch()

    def _should_prefetch(self, context: TransformContext) -> bool:
        if self.matrix.is_sparse or self.shard_count > 1:
            return True
        batch_size = self.batching.batch_size
        is_sequential = self.batching.sampler.is_sequential
        return tuning.should_prefetch_rows(
            batch_size, self.row_bytes, is_sequential, context.run_count, context.is_differentiated
        )

    def count_step_bytes(self, context: TransformContext) -> int:
        if self.batching.is_full_batch:
            return 1
        row_bytes = self.row_bytes if self._should_prefetch(context) else self.matrix.extra_row_bytes
        return self.batching.batch_size * row_bytes

    def fetch_block(
        self, key: jax.Array, first_step: jax.Array, step_count: int, context: TransformContext
    ) -> Callable[[ArrayLike], Batch]:
        if self.batching.is_full_batch:
            return lambda _: replace(
                self._get_full_step_batch(), indices=jnp.arange(self.batching.row_count, dtype=jnp.int32)
            )
        indices, is_real = self.batching.draw_indices(key, first_step, step_count)
        weights = self._compute_row_weights(first_step, is_real)
        if self.is_scaled:
            scales = self.batching.compute_scales(indices)
            weights = scales / self.batching.batch_size if weights is None else scales * weights
        batches = Batch(None, weights, indices, self.batching.shard_count)
        if self._should_prefetch(context):
            return functools.partial(pytrees.index_leaves, self._gather_rows(batches))
        return lambda i: self._gather_rows(pytrees.index_leaves(batches, i))

    def _get_full_step_batch(self) -> Batch:
        return Batch(self.data, shard_count=self.shard_count)

    def _compute_row_weights(self, first_step: jax.Array, is_real: jax.Array | None) -> jax.Array | None:
        """Computes the row weights from the step number, because summing `is_real` would communicate across devices."""
        if is_real is None:
            return None
        epoch_steps = self.batching.epoch_steps
        is_last = (first_step + jnp.arange(len(is_real), dtype=jnp.int32)) % epoch_steps == epoch_steps - 1
        batch_size = self.batching.batch_size
        mask = is_real.astype(float)
        real_counts = jnp.where(is_last, (self.batching.real_count - 1) % batch_size + 1, batch_size)
        return mask / real_counts.astype(float)[:, None]

    def _gather_rows(self, batch: Batch) -> Batch:
        rows = jax.tree.map(lambda x: take_within_shards(x, batch.indices, batch.shard_count), self.data)
        return replace(batch, rows=self.matrix.prefetch(rows))


def load_dataset(data: PyTree, is_linear: bool, create_batching: Callable[[int], Batching]) -> Dataset:
    """Validates `data` and transfers it to the device. `create_batching` takes the number of rows."""
    matrix: DenseRows | SparseRows = DenseRows()
    if is_linear and hasattr(data[0], "tocsr"):
        matrix, spans = load_sparse(data[0])
        data = (spans, *data[1:])
    loaded, coarse_columns = arrays.load_arrays(data, MAX_ROWS)
    if is_linear and not matrix.is_sparse:
        check_integer_range("X", jax.tree.leaves(loaded)[0], frames.get_column_labels(data[0]))
    batching = create_batching(count_rows(loaded))
    return Dataset(loaded, batching, matrix, max(count_row_shards(loaded), batching.shard_count), coarse_columns)
