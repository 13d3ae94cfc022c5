"""Finds the parameters that a function reads only by row (embedding tables), and calls it with only those rows.

A parameter with any use that is not recognised here is treated as dense.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from sgdjax._jax import jaxprs
from sgdjax._jax.derivatives import MissingDerivative
from sgdjax._jax.jaxprs import Equation, Jaxpr
from sgdjax._jax.staging import Staged
from sgdjax.base.pytrees import PyTree

Read = Callable[[int, jax.Array], jax.Array]  # (leaf index of the table, row indices) -> rows
_CAST_OPERATIONS = ("convert_element_type", "copy")


class _TablePlaceholder(NamedTuple):
    """Placeholder for an embedding table during interpretation."""

    leaf_index: int
    dtypes: tuple[np.dtype, ...] = ()  # the casts applied so far, in order


def find_embedding_tables(function: Staged) -> frozenset[int]:
    """The indices of the leaves of the first argument that are used only in row lookups."""
    if function.missing_derivative is not MissingDerivative.NOTHING:
        return frozenset()
    jaxpr = function.code.jaxpr
    leaves = jaxpr.invars[function.code.first_argument_slice]
    if function.code.operations.isdisjoint(("gather", "dynamic_slice")):
        return frozenset()
    return frozenset(
        leaf_index for leaf_index, leaf in enumerate(leaves) if leaf.aval.ndim and _count_lookups(jaxpr, leaf)
    )


def _is_lookup(equation: Equation) -> bool:
    name = equation.primitive.name
    params = equation.params
    if name not in ("gather", "dynamic_slice") or params["slice_sizes"][0] != 1 or not equation.outvars[0].aval.size:
        return False
    dimension_numbers = params.get("dimension_numbers")
    return dimension_numbers is None or (
        0 in dimension_numbers.start_index_map and not dimension_numbers.operand_batching_dims
    )


def _count_lookups(jaxpr: Jaxpr, table: core.Var) -> int | None:
    """Counts the row lookups in `table`. Returns None if it has any other use."""
    if any(atom is table for atom in jaxpr.outvars):
        return None
    counts: list[int | None] = []
    for equation in jaxpr.eqns:
        for position in (i for i, atom in enumerate(equation.invars) if atom is table):
            if equation.primitive.name == "jit":
                inner = jaxprs.split_closed_jaxpr(jaxprs.get_called_jaxpr(equation))[0]
                counts.append(_count_lookups(inner, inner.invars[position]))
            elif equation.primitive.name in _CAST_OPERATIONS:
                counts.append(_count_lookups(jaxpr, equation.outvars[0]))
            else:
                counts.append(1 if position == 0 and _is_lookup(equation) else None)
    return None if None in counts else sum(filter(None, counts))


def call_by_rows(function: Staged, tables: Collection[int], read: Read, params: PyTree, *others: PyTree) -> PyTree:
    """Calls function(params, *others), with `read` supplying the rows of the leaves whose indices are in `tables`."""

    def run_jaxpr(code: Jaxpr, inputs: list[object]) -> list[object]:
        jaxpr, constants = jaxprs.split_closed_jaxpr(code)
        return jaxprs.interpret(jaxpr, [*constants, *inputs], apply_equation)

    def apply_equation(equation: Equation, operands: list[Any]) -> Sequence[object]:
        if not any(isinstance(x, _TablePlaceholder) for x in operands):
            return jaxprs.bind(equation, operands)
        if equation.primitive.name == "jit":
            return run_jaxpr(jaxprs.get_called_jaxpr(equation), operands)
        table, *indices = operands
        if equation.primitive.name in _CAST_OPERATIONS:
            return [_TablePlaceholder(table.leaf_index, (*table.dtypes, equation.outvars[0].aval.dtype))]

        def read_rows(ids: jax.Array) -> jax.Array:
            return functools.reduce(jnp.astype, table.dtypes, read(table.leaf_index, ids))

        look_up = _gather_rows if equation.primitive.name == "gather" else _slice_row
        return [look_up(equation, read_rows, *indices)]

    leaves = [
        _TablePlaceholder(leaf_index) if leaf_index in tables else leaf
        for leaf_index, leaf in enumerate(jax.tree.leaves(params))
    ]
    results = run_jaxpr(function.code.jaxpr, [*function.constants, *leaves, *jax.tree.leaves(others)])
    return jax.tree.unflatten(jax.tree.structure(function.outputs), results)


def _clamp_row_ids(ids: jax.Array, equation: Equation) -> jax.Array:
    return jnp.clip(jnp.asarray(ids).astype(jnp.int32), 0, equation.invars[0].aval.shape[0] - 1).ravel()


def _slice_row(equation: Equation, read_rows: Callable[[jax.Array], jax.Array], *starts: jax.Array) -> jax.Array:
    row = read_rows(_clamp_row_ids(starts[0], equation))
    sizes = equation.params["slice_sizes"]
    return row if row.shape == sizes else jaxprs.bind(equation, [row, jnp.zeros_like(starts[0]), *starts[1:]])[0]


def _gather_rows(equation: Equation, read_rows: Callable[[jax.Array], jax.Array], indices: jax.Array) -> jax.Array:
    params = equation.params
    shape = equation.invars[0].aval.shape
    result_type = equation.outvars[0].aval
    dimension_numbers = params["dimension_numbers"]
    indices = jnp.asarray(indices).astype(jnp.int32)
    column = dimension_numbers.start_index_map.index(0)
    ids = indices[..., column]
    rows = read_rows(_clamp_row_ids(ids, equation))
    in_range = (ids >= 0) & (ids < shape[0])
    is_fill_mode = params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    has_trailing_offsets = dimension_numbers.offset_dims == tuple(range(ids.ndim, result_type.ndim))
    if has_trailing_offsets and params["slice_sizes"][1:] == shape[1:] and (indices.shape[-1] == 1 or not is_fill_mode):
        gathered = rows.reshape(result_type.shape)
        in_range = in_range.reshape(ids.shape + (1,) * (result_type.ndim - ids.ndim))
        return (
            jnp.where(in_range, gathered, jnp.asarray(params["fill_value"], gathered.dtype))
            if is_fill_mode
            else gathered
        )
    local_ids = jnp.where(
        in_range | (not is_fill_mode), jnp.arange(ids.size, dtype=jnp.int32).reshape(ids.shape), ids.size
    )
    return jaxprs.bind(equation, [rows, indices.at[..., column].set(local_ids)], indices_are_sorted=False)[0]
