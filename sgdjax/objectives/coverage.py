"""Which parameters a penalty covers, and how its settings are broadcast over them."""

import dataclasses
from types import ModuleType

import chex
import jax
import jax.numpy as jnp
import numpy as np

from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree
from sgdjax.state import settings
from sgdjax.state.parameters import Layout


def get_array_module(*values: PyTree) -> ModuleType:
    """Returns NumPy unless a value is traced, because eager JAX would compile each small operation."""
    return jnp if pytrees.is_traced(values) else np


@dataclasses.dataclass(frozen=True)
class Coverage:
    layout: Layout
    params: PyTree
    mask: PyTree  # for each trained leaf
    is_default: bool  # whether the user gave no mask

    @classmethod
    def from_mask(cls, mask: PyTree, default: PyTree, layout: Layout, params: PyTree) -> "Coverage":
        effective_mask = default if mask is None else mask
        if any(part.value is None for part in settings.match_setting("mask", effective_mask, layout)):
            raise ValueError(
                "mask must be one value, or have the structure of params with True or False for each part."
            )
        flags = jax.tree.map(
            lambda m: m.astype(bool), settings.broadcast_setting("mask", effective_mask, layout, params, False)
        )
        return cls(layout, params, flags, mask is None)

    @property
    def uncovered_leaves(self) -> list[bool]:
        return [not pytrees.is_traced(flags) and not flags.any() for flags in jax.tree.leaves(self.mask)]

    def broadcast(self, name: str, setting: PyTree, fill_value: float) -> PyTree:
        """Returns `setting` for each trained leaf, with `fill_value` where the penalty does not apply."""

        def broadcast_leaf(
            part: settings.Setting, flags: chex.Array, is_uncovered: bool, leaf: chex.Array
        ) -> chex.Array:
            dtype = jnp.finfo(leaf.dtype).dtype
            if self.is_default and part.is_named:  # naming a bias in the setting overrides the default mask
                flags = np.True_
                is_uncovered = False
            if part.value is None or is_uncovered:
                return np.array(fill_value, dtype)
            values = settings.as_array(name, part.value, leaf)
            return get_array_module(values, flags).where(flags, values, fill_value).astype(dtype)

        leaves, structure = jax.tree.flatten(self.params)
        parts = settings.match_setting(name, setting, self.layout)
        return jax.tree.unflatten(
            structure, map(broadcast_leaf, parts, jax.tree.leaves(self.mask), self.uncovered_leaves, leaves)
        )

    def select_covered(self, params: PyTree) -> PyTree:
        """Returns `params` with None for each entirely uncovered leaf, and 0 for the other uncovered elements."""
        leaves, structure = jax.tree.flatten(params)
        parts = zip(leaves, jax.tree.leaves(self.mask), self.uncovered_leaves, strict=True)
        return jax.tree.unflatten(
            structure, [None if is_excluded else jnp.where(flags, w, 0) for w, flags, is_excluded in parts]
        )

    def replace_covered(self, params: PyTree, covered: PyTree) -> PyTree:
        """The inverse of `select_covered`."""
        covered_leaves = iter(jax.tree.leaves(covered))
        leaves, structure = jax.tree.flatten(params)
        parts = zip(leaves, jax.tree.leaves(self.mask), self.uncovered_leaves, strict=True)
        merged = [
            w if is_excluded else jnp.where(flags, next(covered_leaves), w).astype(w.dtype)
            for w, flags, is_excluded in parts
        ]
        return jax.tree.unflatten(structure, merged)
