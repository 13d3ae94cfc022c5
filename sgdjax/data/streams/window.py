"""The part of an out-of-core dataset that is on the device."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from sgdjax._jax.control import TransformContext
from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree
from sgdjax.base.values import stored_as, value
from sgdjax.data.batches import Batch
from sgdjax.data.batching import Batching, OpenBatching
from sgdjax.data.sources import Source

_SAMPLE_ROWS = 1024


@stored_as("epoch first_step epoch_steps")
class Cursor(NamedTuple):
    """The position of a run in its stream."""

    epoch: Any
    first_step: Any  # the first step of `epoch`
    epoch_steps: Any  # 0 until an epoch has ended


@value
class Window(Source):
    """The batches of consecutive steps from `first_step`. A short last batch is padded with its own first row."""

    data: PyTree  # each leaf (steps, batch size, ...)
    first_step: Any
    row_count: Any  # excludes padding
    cursor: Cursor
    batching: Batching | OpenBatching
    short_size: int = 0  # set only for a BatchLoss
    ends_epochs = False

    @property
    def row_spec(self) -> PyTree:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[2:], x.dtype), self.data)

    @property
    def has_short_batch(self) -> bool:  # type: ignore[override]
        return self.batching.batch_size > 1

    @property
    def has_irregular_batches(self) -> bool:  # type: ignore[override]
        return self.has_short_batch and self.batching.row_count is None

    def compute_batch_weight(self, step: jax.Array) -> jax.Array | None:
        if not self.has_irregular_batches:
            return super().compute_batch_weight(step)
        batch_size = self.batching.batch_size
        return (
            jnp.minimum(self.row_count - (step - self.first_step) * batch_size, batch_size).astype(float) / batch_size
        )

    def count_passes(self, step: jax.Array) -> jax.Array:
        if self.batching.row_count is not None:
            return self.batching.count_passes(step)
        epoch_fraction = (step - self.cursor.first_step).astype(float) / self.cursor.epoch_steps.astype(float)
        return jnp.where(self.cursor.epoch_steps > 0, self.cursor.epoch.astype(float) + epoch_fraction, jnp.nan)

    def get_sample(self) -> Batch:
        sample_size = max(_SAMPLE_ROWS, self.batching.batch_size)
        indices = (
            jnp.arange(sample_size, dtype=jnp.int32) * jnp.maximum(self.row_count // sample_size, 1) % self.row_count
        )
        return Batch(jax.tree.map(lambda x: pytrees.take(jax.lax.collapse(x, 0, 2), indices), self.data))

    def get_stored_rows(self) -> tuple[PyTree, Any]:
        return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), self.data), self.row_count

    def count_step_bytes(self, context: TransformContext) -> int:
        return 1  # the rows are already gathered

    def fetch_block(
        self, key: jax.Array | None, first_step: jax.Array, step_count: int, context: TransformContext
    ) -> Callable[[ArrayLike], Batch]:
        def get_batch(i: ArrayLike) -> Batch:
            batch_index = first_step + i - self.first_step
            batch_size = self.batching.batch_size
            real_count = jnp.minimum(self.row_count - batch_index * batch_size, batch_size)
            weights = jnp.where(jnp.arange(batch_size, dtype=jnp.int32) < real_count, 1 / real_count.astype(float), 0)
            return Batch(pytrees.index_leaves(self.data, batch_index), weights if self.has_short_batch else None)

        return get_batch
