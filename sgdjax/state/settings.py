"""Matches a setting, such as a bound or a mask, to the leaves of the parameters."""

from collections.abc import Mapping
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sgdjax.base.pytrees import PyTree, is_traced
from sgdjax.state.parameters import Layout


class Setting(NamedTuple):
    """The value of a setting for one trained leaf."""

    value: object  # None if the setting excludes the leaf
    is_named: bool  # whether the setting has an entry for this leaf, and not one value for the whole tree


def match_setting(name: str, setting: PyTree, layout: Layout) -> list[Setting]:
    """Returns the value of `setting` for each trained leaf.

    A value applies to all leaves of its subtree. None, or a missing dict key, excludes them.
    """

    def match_subtree(setting: PyTree, node: PyTree, path: str) -> list[Setting]:
        children = _get_children(node)
        entries = _get_children(setting)
        if setting is None or entries is None or children is None:
            return [Setting(setting, bool(path))] * len(jax.tree.leaves(node))
        unknown_keys = entries.keys() - children.keys()
        if unknown_keys or (entries.keys() != children.keys() and not isinstance(setting, Mapping)):
            raise ValueError(
                f"{name} must be one value, or have the structure and shapes of params. It has the entries "
                f"{list(entries)[:8]} where params{path} has {list(children)[:8]}. "
                "Pass a vector as an array, not a list."
            )
        return [
            part for key, child in children.items() for part in match_subtree(entries.get(key), child, f"{path}[{key}]")
        ]

    return layout.select_trained(match_subtree(setting, layout.create_skeleton(), ""))


def _get_children(node: PyTree) -> dict[str, PyTree] | None:
    if jax.tree_util.all_leaves([node]):
        return None
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    return {jax.tree_util.keystr(path, simple=True): child for path, child in children}


def as_array(name: str, value: object, leaf: chex.Array) -> chex.Array:
    """Converts `value` to a scalar, or to an array of the rank of `leaf` that broadcasts to its shape."""
    try:
        array = (jnp if is_traced(value) else np).asarray(value)
        np.broadcast_to(np.broadcast_to(0, array.shape), leaf.shape)
    except ValueError as error:
        raise ValueError(f"{name} must be one value, or have the structure and shapes of params: {error}") from None
    if array.dtype.kind in "OUS":
        raise TypeError(f"{name} must be one value, or have the structure and shapes of params, not {value!r}.")
    return array.reshape((1,) * (leaf.ndim - array.ndim) + array.shape) if array.ndim else array


def broadcast_setting(name: str, setting: PyTree, layout: Layout, params: PyTree, default: ArrayLike) -> PyTree:
    """Returns a scalar or an array for each trained leaf, with `default` for leaves that `setting` excludes."""
    leaves, structure = jax.tree.flatten(params)
    values = [default if part.value is None else part.value for part in match_setting(name, setting, layout)]
    return jax.tree.unflatten(structure, [as_array(name, x, leaf) for x, leaf in zip(values, leaves, strict=True)])
