"""The trained parameters, and the layout that merges them back into the caller's pytree."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from sgdjax._jax import flax_variables
from sgdjax._jax.staging import Staged, stage
from sgdjax.base.pytrees import PyTree
from sgdjax.base.values import static, stored_as, value


class _Slot:
    """The role of a leaf in a `Layout`. Roles are classes, because pickling preserves a class's identity."""


class Trained(_Slot): ...


class Frozen(_Slot): ...


class Carried(_Slot):
    """A leaf that the loss mutates in place. The model state carries its value between steps."""


@dataclass(frozen=True)
class Tied:
    """Marks a leaf that is the same variable as an earlier one."""

    source: int


@stored_as("given leaves")
@value
class InPlace:
    """The model state of a loss that changes some leaves of its parameters in place."""

    user_state: PyTree  # the user's state of a `BatchLoss`
    leaves: list[chex.Array]


def get_user_state(model_state: PyTree) -> PyTree:
    return model_state.user_state if isinstance(model_state, InPlace) else model_state


class InPlaceUpdateError(Exception):
    """Tracing showed that the loss mutates the leaves at `indices`, which the layout does not carry."""

    def __init__(self, indices: frozenset[int]) -> None:
        super().__init__(indices)
        self.indices = indices


@stored_as("frozen")
@value
class Layout:
    """The caller's structure, dtypes and untrained leaves.

    Inside a run, parameters have that structure with None for each untrained leaf, in float32 at least.
    """

    frozen: list[chex.Array]
    structure: jax.tree_util.PyTreeDef = static()
    slots: tuple[Any, ...] = static()
    dtypes: tuple[np.dtype, ...] = static()
    reparametrised: frozenset[int] = static(default=frozenset())  # trained, although the loss overwrites them
    is_promoted: bool = static(default=False)  # whether the caller's functions get float64, and not the `dtypes`

    def cast_to_user_dtypes(self, params: PyTree) -> PyTree:
        """Casts to the caller's dtypes."""
        if self.is_promoted:
            return params
        leaves, structure = jax.tree.flatten(params)
        return jax.tree.unflatten(
            structure,
            [x.astype(jax.dtypes.canonicalize_dtype(dtype)) for x, dtype in zip(leaves, self.dtypes, strict=True)],
        )

    @property
    def without_frozen(self) -> "Layout":
        """The layout without its frozen leaves, which are constants of the staged functions."""
        return replace(self, frozen=[])

    def merge(self, params: PyTree, model_state: PyTree = None) -> PyTree:
        """Reinserts the untrained leaves into `params`."""
        carried = model_state.leaves if isinstance(model_state, InPlace) else []
        sources = {Trained: iter(jax.tree.leaves(params)), Frozen: iter(self.frozen), Carried: iter(carried)}
        leaves = [next(sources[slot]) if _is_slot(slot) else slot for slot in self.slots]
        merged = jax.tree.unflatten(self.structure, [leaves[self.ties.get(i, i)] for i in range(len(leaves))])
        return flax_variables.restore_ties(merged, self.ties)

    @functools.cached_property
    def ties(self) -> dict[int, int]:
        return {index: slot.source for index, slot in enumerate(self.slots) if isinstance(slot, Tied)}

    def restore(self, params: PyTree, model_state: PyTree = None) -> PyTree:
        """Returns the parameters in the caller's structure and dtypes."""
        return self.merge(self.cast_to_user_dtypes(params), model_state)

    def call_and_find_updates(
        self, function: Callable[[PyTree], Any], params: PyTree, state: PyTree = None
    ) -> tuple[Any, dict[int, Any]]:
        """Calls `function` on the restored parameters. Returns its result and the mutated leaves by index."""
        original = self.restore(params, state)
        # NumPy arrays are copied, because += would mutate the caller's array and go undetected.
        model = flax_variables.restore_ties(
            jax.tree.map(lambda x: x.copy() if type(x) is np.ndarray else x, original), self.ties
        )
        result = function(model)
        updated = dict(jax.tree.leaves_with_path(model))
        trainable = flax_variables.get_trainable_flags(original)
        # NNX's transformations write every leaf back, changed or not, so Params are ignored.
        leaves = [(i, *pair) for i, pair in enumerate(jax.tree.leaves_with_path(original)) if not trainable[i]]
        return result, {
            i: updated[path] for i, path, x in leaves if i not in self.ties and _has_changed(x, updated.get(path))
        }

    def call(self, function: Callable[[PyTree], Any], params: PyTree, state: PyTree = None) -> tuple[Any, list[Any]]:
        """Calls `function` on the restored parameters. Returns its result and the updated carried leaves."""
        result, updates = self.call_and_find_updates(function, params, state)
        carried_indices = [i for i, slot in enumerate(self.slots) if slot is Carried]
        if unexpected := frozenset(updates) - self.reparametrised - set(carried_indices):
            raise InPlaceUpdateError(unexpected)
        return result, [
            updates.get(i, x) for i, x in zip(carried_indices, state.leaves if carried_indices else [], strict=True)
        ]

    def create_model_state(self, params: PyTree, user_state: PyTree) -> PyTree:
        """Combines the carried leaves of the caller's `params` with the `user_state` of a `BatchLoss`."""
        leaves = [x for x, slot in zip(jax.tree.leaves(params), self.slots, strict=True) if slot is Carried]

        def to_strongly_typed(leaf: chex.Numeric) -> jax.Array:
            array = jnp.asarray(leaf)
            return jnp.asarray(array, array.dtype) if jax.typeof(array).weak_type else array

        return jax.tree.map(to_strongly_typed, InPlace(user_state, leaves) if leaves else user_state)

    def list_untrained_slots(self) -> list[tuple[int, bool]]:
        """Returns the leaf index of each untrained array, and whether it is carried."""
        return [(i, slot is Carried) for i, slot in enumerate(self.slots) if slot is Frozen or slot is Carried]

    def create_skeleton(self) -> PyTree:
        """The caller's structure, with 0 for each leaf."""
        return jax.tree.unflatten(self.structure, [0] * len(self.slots))

    def select_trained(self, leaves: list[Any]) -> list[Any]:
        return [leaf for leaf, slot in zip(leaves, self.slots, strict=True) if slot is Trained]


def _has_changed(old: Any, new: Any) -> bool:
    if new is old or not all(hasattr(x, "dtype") or isinstance(x, int | float) for x in (old, new)):
        return False
    return isinstance(new, jax.Array) or not np.array_equal(old, new)


def _is_slot(slot: object) -> bool:
    return isinstance(slot, type) and issubclass(slot, _Slot)


@stored_as("params state")
class Model(NamedTuple):
    """Trained parameters, and the state of a `BatchLoss` that goes with them."""

    params: PyTree
    state: PyTree


def stage_observer(function: Callable[..., PyTree], with_model_state: bool, layout: Layout, model: Model) -> Staged:
    """Stages a user's function of the parameters as a function of a `Model`."""
    return stage(lambda m: function(layout.restore(*m), *[get_user_state(m.state)] * with_model_state), model)


def promote_to_float32(params: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x if x.dtype.itemsize >= 4 else x.astype(np.float32), params)


def promote_to_float64(params: PyTree) -> PyTree:
    """Casts on the host to avoid compilation, except for committed arrays, which must keep their devices."""

    def promote_leaf(leaf: Any) -> Any:
        is_committed = isinstance(leaf, jax.Array) and leaf.committed
        return (leaf if is_committed else np.asarray(leaf)).astype(np.promote_types(leaf.dtype, np.float64))

    return jax.tree.map(promote_leaf, promote_to_float32(params))
