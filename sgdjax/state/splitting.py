"""Decides which of the caller's leaves are trained."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sgdjax._jax import flax_variables
from sgdjax.base.pytrees import PyTree, is_inexact
from sgdjax.state.parameters import Carried, Frozen, Layout, Tied, Trained, promote_to_float32, promote_to_float64
from sgdjax.state.results import Result


def split_params(params: PyTree, carried: Collection[int] = (), is_promoted: bool = False) -> tuple[PyTree, Layout]:
    """Returns the trained leaves, in at least float32, and the layout that restores the other leaves."""
    if isinstance(params, Result):
        raise TypeError("params is a whole Result. Pass its .params.")
    leaves, structure = jax.tree.flatten(params)
    slots = [Carried if i in carried else slot for i, slot in enumerate(_assign_slots(params, leaves))]
    for index, source in flax_variables.find_ties(params).items():
        slots[index] = Tied(source)
    trained = [_as_array(x) if slot is Trained else None for x, slot in zip(leaves, slots, strict=True)]
    dtypes = tuple(x.dtype for x in trained if x is not None)
    if not any(x is not None and x.size for x in trained):
        raise ValueError(
            "params holds nothing to train: only floating-point leaves are trained. "
            "Write 0.0 for 0, or convert integer arrays with .astype(float)."
        )
    frozen = [x for x, slot in zip(leaves, slots, strict=True) if slot is Frozen]
    layout = Layout(frozen, structure, tuple(slots), dtypes, is_promoted=is_promoted)
    return (promote_to_float64 if is_promoted else promote_to_float32)(jax.tree.unflatten(structure, trained)), layout


def find_untrained_integers(params: PyTree, layout: Layout) -> list[int]:
    """Returns the indices of leaves that may be real parameters written as integers, excluding module buffers."""
    leaves = jax.tree.leaves(params)
    module_flags = _mark_module_leaves(params)
    trainable_flags = flax_variables.get_trainable_flags(params)
    leaf_properties = zip(leaves, layout.slots, module_flags, trainable_flags, strict=True)
    return [
        index
        for index, (leaf, slot, is_in_module, is_trainable) in enumerate(leaf_properties)
        if (type(leaf) is int or getattr(leaf, "dtype", None) in (np.int32, np.int64))
        and slot is not Trained
        and slot is not Carried
        and (is_trainable or not (is_in_module or is_trainable is False))
    ]


def _mark_module_leaves(params: PyTree) -> list[bool]:
    """Returns whether each leaf is inside a module, where a Python number such as a dropout rate is not trained."""
    return [callable(part) for part in jax.tree.leaves(params, is_leaf=callable) for _ in jax.tree.leaves(part)]


def _assign_slots(params: PyTree, leaves: list[Any]) -> list[Any]:
    # Integers among plain floats, as in [500, 1e-4], are trained too.
    has_only_scalars = all(type(x) is int or isinstance(x, np.integer | float | np.floating) for x in leaves)
    is_float_vector = has_only_scalars and any(isinstance(x, float | np.floating) for x in leaves)

    def classify_leaf(leaf: Any, is_in_module: bool, is_trainable: bool | None) -> Any:
        if is_trainable is False and hasattr(leaf, "dtype"):
            return Frozen
        if hasattr(leaf, "stateless_call"):
            raise TypeError(
                "params holds a Keras model or layer, which is not a pytree of arrays. With KERAS_BACKEND=jax, pass "
                "[v.value for v in model.trainable_variables], and call model.stateless_call in the loss."
            )
        if hasattr(leaf, "to_numpy"):
            raise TypeError("params holds a pandas object. Pass its .to_numpy(), or a dict of numbers.")
        if is_inexact(leaf) or (not is_in_module and (is_float_vector or isinstance(leaf, float | complex))):
            return Trained
        return Frozen if hasattr(leaf, "dtype") else leaf

    return list(map(classify_leaf, leaves, _mark_module_leaves(params), flax_variables.get_trainable_flags(params)))


def _as_array(leaf: Any) -> Any:
    if isinstance(leaf, jax.Array):
        return jnp.asarray(leaf, leaf.dtype) if jax.typeof(leaf).weak_type else leaf
    array = np.asarray(float(leaf) if isinstance(leaf, int | np.integer) else leaf)
    return np.array(array, jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("=")))
