"""Operations on rows sharded across devices, written so that JAX's partitioner keeps each shard on its device."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from sgdjax.base.pytrees import PyTree, is_traced, take


def count_row_shards(data: PyTree) -> int:
    """Returns the number of shards along the row axis, or 1 if the data is traced."""
    leaf = max(jax.tree.leaves(data), key=lambda x: x.size)
    return 1 if is_traced(leaf) else len(leaf) // leaf.sharding.shard_shape(leaf.shape)[0]


def spans_processes(tree: PyTree) -> bool:
    return not all(getattr(leaf, "is_fully_addressable", True) for leaf in jax.tree.leaves(tree))


def map_shards(function: Callable[[jax.Array], jax.Array], array: jax.Array, shard_count: int) -> jax.Array:
    """Applies `function` to each of `shard_count` equal row partitions, and concatenates the results."""
    if shard_count == 1:
        return function(array)
    return lax.collapse(jax.vmap(function)(array.reshape(shard_count, -1, *array.shape[1:])), 0, 2)


def take_within_shards(array: jax.Array, indices: Any, shard_count: int) -> jax.Array:
    """Returns array[indices], where the k-th partition of each row of `indices` refers to the k-th shard."""
    if shard_count == 1:
        return take(array, indices)
    local_indices = indices.reshape(len(indices), shard_count, -1) % (len(array) // shard_count)
    return lax.collapse(
        jax.vmap(take, (0, 1), 1)(array.reshape(shard_count, -1, *array.shape[1:]), local_indices), 1, 3
    )
