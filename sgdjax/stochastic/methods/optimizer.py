"""A uniform interface for calling any optax transformation."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree
from sgdjax.base.values import static, value

# Some transformations need keywords that others reject, which only a call reveals. These sets are tried in order.
_KEYWORD_SETS = [
    ("value", "grad", "value_fn"),
    ("value", "grad", "value_fn", "grad_fn", "obj_fn"),
    (),
    ("grad_fn",),
    ("obj_fn",),
    ("value",),
    ("value", "grad"),
    ("value", "grad_fn"),
]


@value
class Optimizer:
    """The state is a pair: the optax state, and lookahead's slow parameters or None."""

    init: Callable[[PyTree], PyTree]
    update: Callable[..., tuple[PyTree, PyTree]]
    is_lookahead: bool = static()

    def create_state(self, params: PyTree) -> PyTree:
        slow = params if self.is_lookahead else None
        state = jax.tree.map(jnp.asarray, (self.init(self._wrap_params(params, slow)), slow))
        return self._preallocate_state(params, state) if not all(find_state_nodes(state, dict)) else state

    def _wrap_params(self, params: PyTree, slow: PyTree) -> PyTree:
        return optax.LookaheadParams(params, slow) if self.is_lookahead else params

    def _preallocate_state(self, params: PyTree, state: PyTree) -> PyTree:
        """`monitor` fills an empty dict at its first step, but a loop's state must keep one structure."""

        def compute_dummy_loss(w: PyTree) -> jax.Array:
            return pytrees.dot(w, w)

        def get_initial_leaf(path: jax.tree_util.KeyPath, spec: jax.ShapeDtypeStruct) -> jax.Array:
            if path in initial_leaves:
                return initial_leaves[path]
            return jnp.full(spec.shape, jnp.nan if pytrees.is_inexact(spec) else 0, spec.dtype)

        state_spec = jax.eval_shape(
            lambda: self._compute_updates(params, state, compute_dummy_loss(params), params, compute_dummy_loss)[1]
        )
        initial_leaves = dict(jax.tree.leaves_with_path(state[0]))
        return jax.tree.map_with_path(get_initial_leaf, state_spec), state[1]

    def apply_step(
        self,
        params: PyTree,
        state: PyTree,
        loss: jax.Array,
        gradient: PyTree,
        compute_loss: Callable[[PyTree], jax.Array],
    ) -> PyTree:
        """Returns the new parameters, the new state and the update that was applied."""
        updates, optax_state = self._compute_updates(params, state, loss, gradient, compute_loss)
        _check_not_ascent(gradient, updates)
        new_params: Any = optax.apply_updates(self._wrap_params(params, state[1]), updates)
        if self.is_lookahead:
            return *pytrees.cast_like((new_params.fast, (optax_state, new_params.slow)), (params, state)), updates.fast
        return *pytrees.cast_like((new_params, (optax_state, None)), (params, state)), updates

    def _compute_updates(
        self,
        params: PyTree,
        state: PyTree,
        loss: jax.Array,
        gradient: PyTree,
        compute_loss: Callable[[PyTree], jax.Array],
    ) -> PyTree:
        def evaluate_loss(w: PyTree) -> jax.Array:
            # A masked transformation passes only some of the leaves.
            return compute_loss(_fill_masked_leaves(w, params))

        def compute_gradient(w: PyTree, _: object) -> PyTree:
            return jax.tree.map(jnp.conj, jax.grad(evaluate_loss)(w))

        keywords = dict(
            value=loss, grad=gradient, value_fn=evaluate_loss, grad_fn=compute_gradient, obj_fn=evaluate_loss
        )
        errors = []
        for names in _KEYWORD_SETS:
            try:
                return self.update(
                    gradient, state[0], self._wrap_params(params, state[1]), **{k: keywords[k] for k in names}
                )
            except (TypeError, ValueError) as error:
                errors.append(error)
        reported_error = next((error for error in errors if "unexpected keyword" not in str(error)), errors[0])
        reported_error.add_note(f"sgdjax offers the optimiser's update these keywords: {', '.join(keywords)}.")
        raise reported_error


def _check_not_ascent(gradient: PyTree, updates: PyTree) -> None:
    """optax adds its updates, so a leaf whose gradient passes through unchanged would increase the loss."""
    update_ids = set(map(id, jax.tree.leaves(updates)))
    for path, leaf in jax.tree.leaves_with_path(gradient):
        if id(leaf) in update_ids and leaf.size:
            raise ValueError(
                f"The optimiser returns the gradient of params{jax.tree_util.keystr(path)} as its update, which is "
                "gradient ascent. optax.masked does so outside its mask. To freeze leaves, use "
                "optax.selective_transform or optax.set_to_zero."
            )


def find_state_nodes(state: PyTree, node_type: type | tuple[type, ...]) -> list[Any]:
    """Returns the nodes of `state` that are instances of `node_type`, outermost first."""
    nodes: list[Any] = []

    def collect_node(node: object) -> bool:
        if isinstance(node, node_type):
            nodes.append(node)
        return False  # not a leaf, so that nested nodes are visited too

    jax.tree.leaves(state, is_leaf=collect_node)
    return nodes


def _is_masked(node: object) -> bool:
    return isinstance(node, optax.MaskedNode)


def _fill_masked_leaves(
    masked_tree: PyTree, params: PyTree, combine: Callable[[Any, Any], Any] = lambda x, _: x
) -> PyTree:
    """Returns `combine(x, w)` where `masked_tree` has a leaf x, and the parameter w where it is masked."""
    if getattr(masked_tree, "shape", None) == (pytrees.count_elements(params),):  # as under optax.flatten
        masked_tree = pytrees.unravel(masked_tree, params)
    return jax.tree.map(lambda x, w: w if _is_masked(x) else combine(x, w), masked_tree, params, is_leaf=_is_masked)


def stores_separate_answer(state: PyTree) -> bool:
    """Whether `get_evaluation_point` can return a point that was never an iterate."""
    return state[1] is not None or bool(find_state_nodes(state, optax.contrib.ScheduleFreeState))


def _compute_schedule_free_point(state: PyTree, z: jax.Array, y: jax.Array) -> PyTree:
    leaf_state = state._replace(b1=state.b1.astype(pytrees.get_real_dtype(y)), z=z)
    return pytrees.cast_like(optax.contrib.schedule_free_eval_params(leaf_state, y), y)


def get_evaluation_point(params: PyTree, state: PyTree) -> PyTree:
    optax_state, slow = state
    for node in find_state_nodes(optax_state, (optax.contrib.ScheduleFreeState, optax.contrib.SAMState)):
        if isinstance(node, optax.contrib.ScheduleFreeState):
            params = _fill_masked_leaves(node.z, params, functools.partial(_compute_schedule_free_point, node))
        elif node.cache is not None:  # between its updates, SAM's iterate is the adversarial point
            params = _fill_masked_leaves(node.cache, params, functools.partial(jnp.where, node.steps_since_sync != 0))
    return params if slow is None else slow


def refresh_hyperparameters(state: PyTree, initial_state: PyTree) -> PyTree:
    """Copies the constants that `inject_hyperparams` and `schedule_free` store from `initial_state` into `state`."""
    if not pytrees.have_same_types(state, initial_state):
        return state  # `check_method_state` rejects it
    state_types = (optax.InjectStatefulHyperparamsState, optax.contrib.ScheduleFreeState)

    def refresh_node(old: PyTree, new: PyTree) -> PyTree:
        if not isinstance(old, state_types):
            return old
        old = type(old)(*refresh_hyperparameters(tuple(old), tuple(new)))
        if isinstance(old, optax.contrib.ScheduleFreeState):
            return old._replace(b1=new.b1)
        constants = {name: x for name, x in new.hyperparams.items() if name not in new.hyperparams_states}
        return old._replace(hyperparams=old.hyperparams | constants)

    return jax.tree.map(refresh_node, state, initial_state, is_leaf=lambda node: isinstance(node, state_types))


def skips_nonfinite_gradients(state: PyTree) -> bool:
    """Whether the optimiser has a wrapper that discards a non-finite gradient."""
    can_skip = any(node.skip_state for node in find_state_nodes(state, optax.MultiStepsState))
    return can_skip or bool(find_state_nodes(state, (optax.ApplyIfFiniteState, optax.ZeroNansState)))
