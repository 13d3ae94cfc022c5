"""Reads the trainability and weight tying of a Flax NNX module's leaves, without importing Flax."""

import sys
from typing import Any

import jax

from sgdjax.base.pytrees import PyTree


def _is_variable(node: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(node, nnx.Variable)


def _get_leaf_variables(params: PyTree) -> list[Any]:
    """For each leaf, the Variable that holds it, or None."""
    nodes = jax.tree.leaves(params, is_leaf=_is_variable)
    return [node if _is_variable(node) else None for node in nodes for _ in jax.tree.leaves(node)]


def get_trainable_flags(params: PyTree) -> list[bool | None]:
    """For each leaf: True in a Param, False in any other Variable, and None outside a Variable."""
    return [
        None if node is None else isinstance(node, sys.modules["flax.nnx"].Param)
        for node in _get_leaf_variables(params)
    ]


def find_ties(params: PyTree) -> dict[int, int]:
    """Maps the leaf index of each repeated occurrence of a shared Variable to that of its first occurrence."""
    first_indices: dict[tuple[int, int], int] = {}
    pairs = enumerate(zip(_get_leaf_variables(params), jax.tree.leaves(params), strict=True))
    sources = {i: first_indices.setdefault((id(node), id(leaf)), i) for i, (node, leaf) in pairs if node is not None}
    return {index: source for index, source in sources.items() if index != source}


def restore_ties(params: PyTree, ties: dict[int, int]) -> PyTree:
    """Returns `params` with the Variables shared again according to `ties`, a result of `find_ties`."""
    if not ties:
        return params
    variables = _get_leaf_variables(params)
    shared = {id(variables[index]): variables[source] for index, source in ties.items()}
    return jax.tree.map(lambda node: shared.get(id(node), node), params, is_leaf=_is_variable)
