"""Gathers the embedding table rows that a batch reads into a small array, and scatters them back."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from sgdjax._jax.lookups import Read
from sgdjax.base.pytrees import PyTree, replace_leaves, take
from sgdjax.data.batches import expand_to_rank
from sgdjax.objectives.embedding_rows import EmbeddingRows
from sgdjax.objectives.problem import Problem
from sgdjax.objectives.terms import PenaltyTerms

# Minimum size of an embedding table for row-wise updates.
_MIN_TABLE_ELEMENTS = 2**14
_MIN_TABLE_ROWS = 512


def find_large_tables(problem: Problem, params: PyTree) -> tuple[int, ...]:
    """Returns the indices of the leaves that the loss reads only by row and that are too large to update densely."""
    large_indices = [
        i
        for i, leaf in enumerate(jax.tree.leaves(params))
        if leaf.size >= _MIN_TABLE_ELEMENTS and leaf.shape[0] >= _MIN_TABLE_ROWS
    ]
    return tuple(sorted(problem.summands.embedding_tables.intersection(large_indices))) if large_indices else ()


class TouchedRows(NamedTuple):
    """The rows that a batch reads from one table. Each distinct row uses one slot, and its repeats are unused."""

    ids: jax.Array
    is_used: jax.Array
    gradient: jax.Array  # summed over the repeats, and 0 in unused slots
    last_visit: jax.Array  # the number of steps that had been taken after the row's previous visit, or 0

    def gather(self, table: jax.Array) -> jax.Array:
        """Returns these rows of an array with the table's row count, and 0 in unused slots."""
        return jnp.where(expand_to_rank(self.is_used, table.ndim), take(table, self.ids), 0)

    def scatter(self, table: jax.Array, rows: jax.Array) -> jax.Array:
        """The inverse of `gather`."""
        return table.at[jnp.where(self.is_used, self.ids, len(table))].set(
            rows, mode="drop", wrap_negative_indices=False
        )

    def compute_l2_gradient(self, strength: jax.Array, table: jax.Array, step: jax.Array) -> jax.Array:
        """Sums the L2 gradient over the steps since each row's last visit, so that rare rows are penalised equally."""
        strength = take(strength, self.ids) if strength.shape[:1] == table.shape[:1] else strength
        elapsed_steps = expand_to_rank(step + 1 - self.last_visit, table.ndim).astype(strength.dtype)
        return strength * elapsed_steps * self.gather(table)


def create_visit_steps(params: PyTree, tables: Iterable[int]) -> dict[str, jax.Array]:
    """The initial `visits`: a step of 0 for each row of each table, by its leaf index."""
    leaves = jax.tree.leaves(params)
    return {str(leaf_index): jnp.zeros(len(leaves[leaf_index]), jnp.int32) for leaf_index in tables}


def merge_repeated_reads(reads: EmbeddingRows, visits: jax.Array, step: jax.Array) -> tuple[TouchedRows, jax.Array]:
    """Returns the merged rows and the updated `visits`, which also serves as scratch space to avoid a sort."""
    ids = reads.ids
    slots = jnp.arange(len(reads.ids), dtype=jnp.int32)

    def set_at_ids(array: jax.Array, values: jax.Array) -> jax.Array:
        return array.at[ids].set(values, mode="promise_in_bounds", wrap_negative_indices=False)

    last_visit = take(visits, ids)
    # The `< 0` tests are never true. They make each write depend on the preceding read, so that XLA writes in place.
    visits = set_at_ids(visits, jnp.where(last_visit < 0, 0, slots))
    representatives = take(visits, ids)
    gradient = jnp.zeros_like(reads.gradient).at[representatives].add(reads.gradient, mode="promise_in_bounds")
    touched = TouchedRows(ids, representatives == slots, gradient, last_visit)
    return touched, set_at_ids(visits, jnp.where(representatives < 0, 0, step + 1))


def gather_tables(touched: Mapping[int, TouchedRows], params: PyTree) -> PyTree:
    leaves = jax.tree.leaves(params)
    return replace_leaves(params, {leaf_index: rows.gather(leaves[leaf_index]) for leaf_index, rows in touched.items()})


def project_rows(penalty: PenaltyTerms, touched: Mapping[int, TouchedRows], params: PyTree, gathered: PyTree) -> PyTree:
    """Clips `gathered`, which is shaped like the result of `gather_tables`, to the bounds of any `Box`."""
    if penalty.lower is None:
        return gathered
    leaves = jax.tree.leaves(params)

    def gather_bounds(bounds: PyTree) -> PyTree:
        per_row_bounds = {
            i: b for i, b in enumerate(jax.tree.leaves(bounds)) if i in touched and b.shape[:1] == leaves[i].shape[:1]
        }
        return replace_leaves(
            bounds, {leaf_index: take(bound, touched[leaf_index].ids) for leaf_index, bound in per_row_bounds.items()}
        )

    return jax.tree.map(jnp.clip, gathered, gather_bounds(penalty.lower), gather_bounds(penalty.upper))


def scatter_tables(touched: Mapping[int, TouchedRows], params: PyTree, gathered: PyTree) -> PyTree:
    old_leaves = jax.tree.leaves(params)
    new_leaves = jax.tree.leaves(gathered)
    return replace_leaves(
        gathered,
        {
            leaf_index: rows.scatter(old_leaves[leaf_index], new_leaves[leaf_index])
            for leaf_index, rows in touched.items()
        },
    )


def compute_touched_gradient(
    problem: Problem,
    params: PyTree,
    gradient: PyTree,
    reads: Mapping[int, EmbeddingRows],
    visits: PyTree,
    step: jax.Array,
) -> tuple[PyTree, dict[int, TouchedRows], PyTree]:
    """Returns the gathered gradient of the loss plus L2, the touched rows and the updated `visits`."""
    merged = {
        leaf_index: merge_repeated_reads(rows, visits[str(leaf_index)], step) for leaf_index, rows in reads.items()
    }
    touched = {leaf_index: pair[0] for leaf_index, pair in merged.items()}
    leaves = jax.tree.leaves(params)
    gradients = {}
    for leaf_index, dense_gradient in enumerate(jax.tree.leaves(gradient)):
        terms = problem.penalty.select_leaf(leaf_index)
        if leaf_index not in touched:
            gradients[leaf_index] = terms.add_l2_gradient(leaves[leaf_index], dense_gradient)
        elif terms.l2 is None:
            gradients[leaf_index] = touched[leaf_index].gradient
        else:
            gradients[leaf_index] = touched[leaf_index].gradient + touched[leaf_index].compute_l2_gradient(
                terms.l2, leaves[leaf_index], step
            )
    return (
        replace_leaves(gradient, gradients),
        touched,
        {str(leaf_index): pair[1] for leaf_index, pair in merged.items()},
    )


def create_row_reader(params: PyTree) -> Read:
    return lambda leaf_index, ids: take(jax.tree.leaves(params)[leaf_index], ids)


def clear_unread_rows(penalty: PenaltyTerms, params: PyTree, visits: Mapping[str, jax.Array]) -> PyTree:
    """Moves each row that no step has read to the minimiser of its L2 term, once a step has been taken."""
    if penalty.l2 is None:
        return params
    tables = {}
    for name, last_visits in visits.items():
        table = jax.tree.leaves(params)[int(name)]
        terms = penalty.select_leaf(int(name))
        is_unread = expand_to_rank((last_visits == 0) & last_visits.any(), table.ndim)
        tables[int(name)] = terms.project(jnp.where(is_unread & (terms.l2 > 0), 0, table))
    return replace_leaves(params, tables)
