"""Pads a small dataset to a bucket size, so that datasets of similar length share one compiled program.

Padding rows are copies of real rows, so they are valid inputs to the loss. Samplers and means exclude them.
"""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree
from sgdjax.base.values import value
from sgdjax.data.arrays import create_aligned_zeros
from sgdjax.data.batches import Batch, expand_to_rank
from sgdjax.data.batching import Batching
from sgdjax.data.datasets import Dataset
from sgdjax.data.samplers import Cyclic, Shuffle, ShuffleOnce, WithReplacement
from sgdjax.data.sources import Source

_MIN_PADDED_ROWS = 64


class PaddingLimits(NamedTuple):
    max_rows: int
    max_bytes: int
    max_padding_elements: int  # the number of elements that padding may add to each pass
    buckets_per_octave: tuple[int, ...] = (1, 2, 4)  # candidate numbers of buckets between powers of 2


MINIBATCH_LIMITS = PaddingLimits(2**15, 2**21, 2**17)  # 2**17 elements take about 0.1 ms
GRADIENT_DESCENT_LIMITS = MINIBATCH_LIMITS._replace(
    max_padding_elements=2**11
)  # gradient descent makes one pass per step
FULL_PASS_LIMITS = PaddingLimits(2**18, 2**24, 2**17, (1, 2, 4, 16, 64))  # a few passes cost more than the padded copy
_PADDABLE_SAMPLERS = (Shuffle, ShuffleOnce, WithReplacement, Cyclic)  # other samplers may need N as a Python int


@value
class PaddedBatching(Batching):
    """`row_count` is the padded length. For full batches, so is `batch_size`."""

    real_row_count: Any
    uses_all_rows: bool

    def __post_init__(self) -> None:
        """Skips validation, which the unpadded batching has already passed."""

    @property
    def real_count(self) -> Any:
        return self.real_row_count

    def divide_by_row_count(self, amount: chex.Numeric) -> chex.Numeric:
        return amount / jnp.asarray(self.real_count, float)

    @property
    def is_full_batch(self) -> bool:
        return self.uses_all_rows

    @property
    def epoch_steps(self) -> Any:
        ceiling_offset = 0 if self.sampler.drop_last else self.batch_size - 1
        return 1 if self.is_full_batch else (self.real_count + ceiling_offset) // self.batch_size

    @property
    def has_short_batch(self) -> bool:
        return self.is_distinct and not self.sampler.drop_last and self.batch_size > 1


@value
class PaddedDataset(Dataset):
    @property
    def _is_real(self) -> jax.Array:
        return jnp.arange(self.batching.row_count, dtype=jnp.int32) < self.batching.real_count

    def get_full_batch(self) -> Batch:
        weights = jnp.asarray(self.batching.divide_by_row_count(self._is_real.astype(float)))
        return Batch(self.data, weights, real_row_count=self.batching.real_count)

    _get_full_step_batch = get_full_batch

    @property
    def identity(self) -> PyTree:
        """The data with its padding rows zeroed, so that they do not affect the checksum."""
        return jax.tree.map(lambda x: jnp.where(expand_to_rank(self._is_real, x.ndim), x, jnp.zeros_like(x)), self.data)

    def get_stored_rows(self) -> tuple[PyTree, chex.Numeric]:
        return self.data, self.batching.real_count


def pad_source(source: Source, limits: PaddingLimits = MINIBATCH_LIMITS, elements_per_row: int = 1) -> Source:
    """Pads a dataset to the coarsest bucket size within `limits`. Returns any other source unchanged.

    `elements_per_row` is the number of array elements that the loss processes for one row.
    """
    if (
        type(source) is not Dataset
        or source.matrix.is_sparse
        or type(source.batching.sampler) not in _PADDABLE_SAMPLERS
    ):
        return source
    unpadded = source.batching
    leaves = jax.tree.leaves(source.data)
    max_padding_rows = limits.max_padding_elements // elements_per_row
    max_rows_by_bytes = limits.max_bytes * unpadded.row_count // max(source.data_bytes, 1)
    max_rows = min(unpadded.row_count + max_padding_rows, limits.max_rows, max_rows_by_bytes)
    bucket_sizes = _list_bucket_sizes(unpadded.row_count, limits.buckets_per_octave)
    padded_row_count = next((length for length in bucket_sizes if length <= max_rows), None)
    if padded_row_count is None or source.shard_count > 1 or not all(map(_is_paddable, leaves)):
        return source
    batch_size = padded_row_count if unpadded.is_full_batch else unpadded.batch_size
    batching = PaddedBatching(
        padded_row_count, batch_size, unpadded.sampler, np.int32(unpadded.row_count), unpadded.is_full_batch
    )
    return PaddedDataset(resize_rows(source.data, padded_row_count), batching)


def _is_paddable(leaf: jax.Array) -> bool:
    return not (pytrees.is_traced(leaf) or pytrees.is_key(leaf)) and len(leaf.devices()) == 1


def _list_bucket_sizes(row_count: int, bucket_counts: tuple[int, ...]) -> list[int]:
    """Returns the next power of 4, the next power of 2, and successively finer bucket sizes below it."""
    bit_count = (row_count - 1).bit_length()
    bucket_widths = [max(2**bit_count // (2 * bucket_count), 1) for bucket_count in bucket_counts]
    return [
        max(4 ** -(-bit_count // 2), _MIN_PADDED_ROWS),
        *(-(-row_count // width) * width for width in bucket_widths),
    ]


def resize_rows(arrays: PyTree, row_count: int) -> PyTree:
    """Truncates or repeats each array to `row_count` rows, on the host, where a new length needs no compilation."""

    def resize_leaf(leaf: Any) -> jax.Array:
        resized = create_aligned_zeros((row_count, *leaf.shape[1:]), leaf.dtype)
        np.take(np.asarray(leaf), np.arange(row_count), 0, resized, "wrap")
        return jax.device_put(resized, leaf.sharding if getattr(leaf, "committed", False) else None)

    return jax.tree.map(resize_leaf, arrays)
