"""Flattening of parameters, and evaluation of a traced function with hooks that simulate rounding."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sgdjax._jax import jaxprs
from sgdjax._jax.staging import Staged
from sgdjax.base.pytrees import PyTree, is_inexact, is_traced
from sgdjax.state import splitting

Hook = Callable[[np.ndarray], np.ndarray]

# The exceptions that NumPy and SciPy raise when they are given a tracer.
TRACING_ERRORS = (TypeError, ValueError, IndexError, AttributeError)
MISSING_GRAD_MESSAGE = "JAX could not differentiate fn. For a NumPy function, pass its gradient as grad=."


class FlatLayout:
    """The trained leaves of a pytree as one float64 NumPy vector. It requires x64 to be enabled."""

    def __init__(self, params: PyTree) -> None:
        trained, self._layout = splitting.split_params(params)
        path_leaves, self._structure = jax.tree.flatten_with_path(trained)
        if any(jnp.iscomplexobj(leaf) for _, leaf in path_leaves):
            raise TypeError("params must be real. Store real and imaginary parts as separate leaves.")
        self.names = ["params" + jax.tree_util.keystr(path) for path, _ in path_leaves]
        self.shapes = [leaf.shape for _, leaf in path_leaves]
        self.dtypes = self._layout.dtypes
        self.is_float64 = all(dtype == np.float64 for dtype in self.dtypes)
        self.offsets = np.cumsum([0] + [leaf.size for _, leaf in path_leaves])
        self.vector = np.concatenate([np.asarray(leaf, np.float64).ravel() for _, leaf in path_leaves])

    def unravel(self, vector: jax.Array | np.ndarray, use_original_dtype: bool = False) -> PyTree:
        """Rebuilds the caller's pytree, in the dtype of `vector` unless `use_original_dtype` is set."""
        parts = [
            vector[start:stop].reshape(shape)
            for start, stop, shape in zip(self.offsets, self.offsets[1:], self.shapes, strict=False)
        ]
        tree = jax.tree.unflatten(self._structure, parts)
        return self._layout.restore(tree) if use_original_dtype else self._layout.merge(tree)

    def locate_entry(self, flat_index: int | np.integer) -> tuple[str, tuple[int, ...]]:
        """Returns the name of the leaf that contains an entry of the vector, and the index within that leaf."""
        leaf_index = int(np.searchsorted(self.offsets, flat_index, side="right")) - 1
        index = np.unravel_index(flat_index - self.offsets[leaf_index], self.shapes[leaf_index])
        return self.names[leaf_index], tuple(map(int, index))

    def ravel(self, gradient: PyTree) -> list[Any]:
        """Returns the flattened leaves of `gradient` that belong to trained parameters."""
        leaves = jax.tree.leaves(gradient)
        if len(self.shapes) == 1 and isinstance(gradient, list | tuple) and 1 < len(leaves) == self.offsets[-1]:
            xp = jnp if is_traced(leaves) else np
            leaves = [xp.stack(leaves).reshape(self.shapes[0])]  # a list of partial derivatives
        elif len(leaves) == len(self._layout.slots):
            leaves = self._layout.select_trained(leaves)
        if [_squeeze_shape(np.shape(leaf)) for leaf in leaves] != list(map(_squeeze_shape, self.shapes)):
            raise ValueError(
                f"grad must return shapes {self.shapes}, like params, not {[np.shape(x) for x in leaves]}."
            )
        return [leaf.ravel() if hasattr(leaf, "ravel") else np.ravel(leaf) for leaf in leaves]


def to_scalar(value: Any) -> jax.Array:
    if not isinstance(value, jax.Array | float) or jnp.size(value) != 1:
        raise ValueError(f"fn must return a scalar, but it returned shape {jax.tree.map(jnp.shape, value)}.")
    return jnp.asarray(value).reshape(())


def to_host_scalar(value: Any) -> np.ndarray:
    """Like `to_scalar`, for the result of a NumPy function."""
    if np.size(value) != 1:
        raise ValueError(f"fn must return a scalar, but it returned shape {np.shape(value)}.")
    return np.asarray(value).reshape(())


def _squeeze_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(length for length in shape if length != 1)


def call_with_hooks(function: Staged, argument: np.ndarray, on_result: Hook, on_constant: Hook) -> list[np.ndarray]:
    """Evaluates `function` one operation at a time, and passes every floating-point value through a hook."""

    def apply_hook(hook: Hook, x: Any) -> Any:
        return hook(np.asarray(x)) if is_inexact(x) else x

    def read_literal(atom: Any) -> Any:
        return apply_hook(on_constant, np.asarray(atom.val, getattr(atom.aval, "dtype", None)))

    def evaluate_jaxpr(code: jaxprs.Jaxpr, inputs: list[Any]) -> list[Any]:
        jaxpr, constants = jaxprs.split_closed_jaxpr(code)
        return jaxprs.interpret(
            jaxpr, [*(apply_hook(on_constant, c) for c in constants), *inputs], evaluate_equation, read_literal
        )

    def evaluate_equation(equation: jaxprs.Equation, operands: list[Any]) -> list[Any]:
        if (called_jaxpr := jaxprs.get_called_jaxpr(equation)) is not None:
            return evaluate_jaxpr(called_jaxpr, operands)
        return [apply_hook(on_result, x) for x in jaxprs.bind(equation, operands)]

    with np.errstate(all="ignore"):
        constants = [apply_hook(on_constant, constant) for constant in function.constants]
        return evaluate_jaxpr(function.code.jaxpr, [*constants, on_result(argument)])
