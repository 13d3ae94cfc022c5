"""Partitions the rows of a run into batches."""

from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from sgdjax._jax.compilation import run_compiled
from sgdjax.base import pytrees
from sgdjax.base.checks import validate_integer
from sgdjax.base.values import StaticArgument, stored_as, value
from sgdjax.data.randomness import get_key_data, hash_seeds, to_uint32
from sgdjax.data.samplers import BatchRequest, Sampler, Shuffle

MAX_ROWS = 2**30
MAX_STEPS = 2**31 - 2**16  # the margin lets a block index past the last step without overflowing int32

_u32 = np.uint32
_MAX_CHECKED_INDICES = 2**16


def require_sampler(sampler: object) -> None:
    if not isinstance(sampler, Sampler):
        raise TypeError(
            "sampler must be Shuffle(), WithReplacement() or Cyclic(), or another sgdjax.extend.Sampler, "
            f"not {sampler!r}."
        )


@stored_as("sampler")
@value
class OpenBatching:
    """The batching of a source with an unknown number of rows."""

    batch_size: int
    sampler: Sampler
    row_count = epoch_steps = None
    is_full_batch = False


@stored_as("sampler")
@value
class Batching:
    """The partition of N rows into batches by a sampler."""

    row_count: int
    batch_size: int
    sampler: Sampler

    def __post_init__(self) -> None:
        require_sampler(self.sampler)
        self.sampler.check_rows(self.row_count)
        if self.batch_size > self.row_count and self.is_distinct:
            raise ValueError(
                f"batch_size={self.batch_size} is larger than the {self.row_count} rows of the data. "
                "Lower it, or pass sampler=WithReplacement()."
            )
        if self.row_count % self.shard_count or self.batch_size % self.shard_count:
            raise ValueError(
                f"Shuffle(shards={self.shard_count}) needs the number of rows, {self.row_count}, and batch_size, "
                f"{self.batch_size}, to be multiples of {self.shard_count}. Drop a few rows, or change batch_size."
            )
        if self.sampler.needs_validation:
            self._check_indices()

    @property
    def real_count(self) -> Any:
        """The number of real rows, N. For a padded dataset it is traced and may be less than `row_count`."""
        return self.row_count

    def divide_by_row_count(self, amount: chex.Numeric) -> chex.Numeric:
        """Returns amount / N."""
        return amount / self.row_count

    @property
    def shard_count(self) -> int:
        return self.sampler.shards

    @property
    def is_distinct(self) -> bool:
        """Whether an epoch visits no row twice."""
        return self.sampler.distinct

    @property
    def is_scaled(self) -> bool:
        """Whether the sampler gives some rows' gradients more weight than others."""
        if type(self.sampler).scales is Sampler.scales:
            return False
        return jax.eval_shape(lambda: self.sampler.scales(jnp.zeros(1, jnp.int32))) is not None

    @property
    def is_full_batch(self) -> bool:
        """Whether each batch is the full dataset."""
        return self.is_distinct and self.batch_size == self.row_count and not self.is_scaled

    @property
    def epoch_steps(self) -> int:
        return self.row_count // self.batch_size if self.sampler.drop_last else -(-self.row_count // self.batch_size)

    @property
    def has_short_batch(self) -> bool:
        return self.is_distinct and self.epoch_steps * self.batch_size > self.row_count

    def compute_scales(self, indices: jax.Array) -> jax.Array:
        """Returns the gradient scale factors of an `is_scaled` sampler, in the shape of `indices`."""
        return jnp.asarray(jax.vmap(self.sampler.scales)(indices), float)

    def count_passes(self, step: jax.Array) -> jax.Array:
        """Returns the number of rows read in the first `step` steps, divided by N."""
        rows_per_epoch = self.epoch_steps * self.batch_size
        visits_each_row_once = self.is_distinct and not self.sampler.drop_last
        passes_per_epoch = 1 if visits_each_row_once else self.divide_by_row_count(rows_per_epoch)
        epoch_count, remaining_steps = jnp.divmod(step, jnp.int32(self.epoch_steps))
        epoch_passes = epoch_count.astype(float) * passes_per_epoch
        return epoch_passes + remaining_steps.astype(float) * self.divide_by_row_count(self.batch_size)

    def draw_indices(
        self, key: chex.Array, first_step: ArrayLike, step_count: int
    ) -> tuple[jax.Array, jax.Array | None]:
        """Returns the row indices of `step_count` steps, and the mask of real rows (None if there is no padding)."""
        steps = jnp.asarray(first_step).astype(_u32) + jnp.arange(step_count, dtype=_u32)

        def draw_shard(seed: Any) -> tuple[jax.Array, jax.Array | None]:
            return jax.vmap(lambda step: self._draw_step_indices(seed, step))(steps)

        if self.shard_count == 1:
            return draw_shard(key)
        seeds = jnp.stack(hash_seeds(key, jnp.arange(self.shard_count, dtype=_u32) + _u32(2**31)), axis=1)
        local_indices, is_real = jax.vmap(draw_shard, out_axes=1)(seeds)
        rows_per_shard = self.row_count // self.shard_count
        indices = local_indices + rows_per_shard * lax.broadcasted_iota(jnp.int32, local_indices.shape, 1)
        return jax.tree.map(lambda x: lax.collapse(x, 1, 3), (indices, is_real))

    def _draw_step_indices(self, seed: jax.Array, step: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        """Returns the indices and the mask of one step within one shard."""
        row_count = self.real_count // self.shard_count
        batch_size = self.batch_size // self.shard_count
        epoch = lax.div(step, to_uint32(self.epoch_steps))
        start = (step - epoch * to_uint32(self.epoch_steps)) * _u32(batch_size)
        positions = start + jnp.arange(batch_size, dtype=_u32)
        is_real = positions < to_uint32(row_count)
        if not isinstance(row_count, int) or self.epoch_steps * batch_size > row_count:
            positions = jnp.where(is_real, positions, start)
        request = BatchRequest(
            row_count, batch_size, step.astype(jnp.int32), epoch.astype(jnp.int32), positions.astype(jnp.int32), seed
        )
        indices = request.positions if self.is_full_batch else jnp.asarray(self.sampler.sample(request))
        if indices.shape != (batch_size,) or not jnp.issubdtype(indices.dtype, jnp.integer):
            raise ValueError(
                f"{type(self.sampler).__name__}.sample must return {batch_size} integers, one for each row of the "
                f"batch, but it returned {indices.dtype} of shape {indices.shape}."
            )
        return indices.astype(jnp.int32), is_real if self.has_short_batch else None

    def _check_indices(self) -> None:
        """Validates the start of the first epoch on the host, because JAX silently clamps out-of-range indices."""
        if pytrees.is_traced(self.sampler):
            return
        step_count = max(1, min(self.epoch_steps, _MAX_CHECKED_INDICES // self.batch_size))
        sampler_name = type(self.sampler).__name__
        with jax.core.eval_context():
            batches = run_compiled(
                draw_weighted_batches, self, np.zeros(2, _u32), np.int32(0), StaticArgument(step_count)
            )
        indices, weights = map(np.asarray, batches)
        if len(invalid_indices := indices[(indices < 0) | (indices >= self.row_count)]):
            raise ValueError(
                f"{sampler_name}.sample returned the index {invalid_indices[0]}, "
                f"but it must lie from 0 to {self.row_count - 1}."
            )
        if self.is_distinct and len(np.unique(indices[weights > 0])) < np.count_nonzero(weights):
            raise ValueError(
                f"{sampler_name} has distinct = True, but it draws a row twice in an epoch. Set it to False."
            )


def draw_batches(
    key: chex.PRNGKey, n: int, *, steps: int, batch_size: int = 1, sampler: Sampler = Shuffle()
) -> tuple[jax.Array, jax.Array]:
    """Returns the batches that `minimize` uses with this key, so that a run can be replayed.

    The gradient of step k is Σ_j weights[k, j] ∇Q_i / (the number of weights[k] above 0), where i = indices[k, j].

    Args:
        key: The key of the run.
        n: The number of rows in the data.
        steps: The number of steps, counted from the start of the run.
        batch_size: The number of examples in each step.
        sampler: The sampler of the run.

    Returns:
        The indices and the weights, each of shape `(steps, batch_size)`. A weight is 0 for padding. For a real row it
        is 1, or the factor by which a sampler such as `Weighted` multiplies its gradient.

    Raises:
        ValueError: If the sampler cannot cut so many rows into batches of this size.

    >>> indices, weights = sgdjax.draw_batches(jax.random.key(0), 5, steps=3, batch_size=2)
    >>> weights.tolist()
    [[1.0, 1.0], [1.0, 1.0], [1.0, 0.0]]
    """
    batching = Batching(validate_integer("n", n, 1, MAX_ROWS), validate_integer("batch_size", batch_size, 1), sampler)
    steps = validate_integer("steps", steps, 0, MAX_STEPS)
    return run_compiled(draw_weighted_batches, batching, get_key_data(key), np.int32(0), StaticArgument(steps))


def draw_weighted_batches(
    batching: Batching, key: jax.Array, first_step: jax.Array, step_count: StaticArgument
) -> tuple[jax.Array, jax.Array]:
    indices, is_real = batching.draw_indices(key, first_step, step_count.value)
    weights = jnp.ones(indices.shape, jnp.float32) if is_real is None else is_real.astype(jnp.float32)
    return indices, weights * batching.compute_scales(indices) if batching.is_scaled else weights
