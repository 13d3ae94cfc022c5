"""The gradient of a loss with respect to only those rows of its embedding tables that a batch reads."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sgdjax._jax import lookups
from sgdjax._jax.lookups import Read
from sgdjax._jax.staging import Staged
from sgdjax.base.pytrees import PyTree, replace_leaves

Reads = dict[int, list[tuple[jax.Array, jax.Array]]]  # for each table, the row indices and the rows of each lookup


class EmbeddingRows(NamedTuple):
    """The rows that a batch reads from one embedding table, with one entry per read."""

    ids: jax.Array
    rows: jax.Array
    gradient: jax.Array

    def pad_to_length(self, length: int) -> "EmbeddingRows":
        """Appends reads of the first row with zero gradient, which have no effect."""

        def pad_array(x: jax.Array, fill: jax.Array) -> jax.Array:
            return jnp.concatenate([x, jnp.broadcast_to(fill, (length - len(x), *x.shape[1:]))])

        return EmbeddingRows(
            pad_array(self.ids, self.ids[0]),
            pad_array(self.rows, self.rows[:1]),
            pad_array(self.gradient, 0 * self.gradient[:1]),
        )


def record_reads(function: Staged, tables: Collection[int], read: Read, params: PyTree, *args: PyTree) -> Reads:
    """Returns the lookups of one call of `function`. XLA eliminates the rest of the call as dead code."""
    reads: Reads = {leaf_index: [] for leaf_index in tables}

    def record_read(leaf_index: int, ids: jax.Array) -> jax.Array:
        reads[leaf_index].append((ids, read(leaf_index, ids)))
        return reads[leaf_index][-1][1]

    lookups.call_by_rows(function, tables, record_read, params, *args)
    return reads


def call_with_rows(function: Staged, rows: dict[int, list[jax.Array]], params: PyTree, *args: PyTree) -> PyTree:
    """Returns `function(params, *args)`, with `rows` substituted for the results of its lookups."""
    remaining = {leaf_index: iter(table_reads) for leaf_index, table_reads in rows.items()}
    return lookups.call_by_rows(function, rows, lambda leaf_index, _: next(remaining[leaf_index]), params, *args)


def compute_embedding_gradients(
    loss: Callable[[PyTree, dict[int, list[jax.Array]]], tuple[jax.Array, PyTree]], params: PyTree, reads: Reads
) -> tuple[PyTree, PyTree, dict[int, EmbeddingRows]]:
    """Returns the auxiliary output of `loss(params, rows)`, the dense gradient and each table's row gradients."""
    rows = {leaf_index: [rows for _, rows in table_reads] for leaf_index, table_reads in reads.items()}
    gradients, aux = jax.grad(loss, (0, 1), has_aux=True)(params, rows)
    dense_gradient, row_gradients = jax.tree.map(jnp.conj, gradients)
    leaves = jax.tree.leaves(params)

    def collect_table_rows(leaf_index: int) -> EmbeddingRows:
        def concatenate_rows(parts: list[jax.Array]) -> jax.Array:
            return jnp.concatenate([x.reshape(-1, *leaves[leaf_index].shape[1:]) for x in parts])

        return EmbeddingRows(
            jnp.concatenate([ids.ravel() for ids, _ in reads[leaf_index]]),
            concatenate_rows(rows[leaf_index]),
            concatenate_rows(row_gradients[leaf_index]),
        )

    dense_gradient = replace_leaves(dense_gradient, dict.fromkeys(reads, np.float32(0)))
    table_rows = {leaf_index: collect_table_rows(leaf_index) for leaf_index in reads}
    # XLA must finish reading a table before it can write to it in place.
    return lax.optimization_barrier((aux, dense_gradient, table_rows))
