"""Calls a user's function on one row, and checks what it returns."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from sgdjax.base import pytrees
from sgdjax.base.checks import TRACING_HINT, add_error_note
from sgdjax.base.pytrees import PyTree


def call_on_row(
    signature: str, function: Callable[[PyTree, PyTree], PyTree], first_argument: PyTree, row: PyTree
) -> PyTree:
    """Calls a user's function, and explains how it was called if it fails."""
    note = (
        f"sgdjax calls {signature} for one row of the data. "
        f"Its last argument had shape {jax.tree.map(jnp.shape, row)}. "
        f"{TRACING_HINT} To read a DataFrame's columns by name, pass dict(table) as the data."
    )
    with add_error_note(note):
        return function(first_argument, row)


def validate_scalar_loss(loss: object, params: PyTree, example: PyTree) -> jax.Array:
    """Returns `loss` as a real scalar of at least float32 precision."""
    if not isinstance(loss, jax.Array | float | int) or jnp.size(loss) != 1:
        raise ValueError(
            f"The loss must return a scalar for one example, but it returned shape {jax.tree.map(jnp.shape, loss)} "
            f"for an example of shape {jax.tree.map(jnp.shape, example)}. It gets one row of the data at a "
            "time: check for broadcasting, or sum over outputs."
        )
    if not jnp.issubdtype(jnp.result_type(loss), jnp.floating):
        raise TypeError(f"The loss must return a real floating-point number, not {jnp.result_type(loss)}.")
    return jnp.asarray(loss, pytrees.get_real_dtype((loss, params))).reshape(())


def compute_residual(prediction: PyTree, target: PyTree) -> jax.Array:
    prediction_shape = jax.tree.map(jnp.shape, prediction)
    target_shape = jax.tree.map(jnp.shape, target)
    if (prediction_shape, target_shape) in (((), (1,)), ((1,), ())):  # x or y is a matrix of one column
        prediction = jnp.ravel(prediction)
        target = jnp.ravel(target)
    elif prediction_shape != target_shape:
        raise ValueError(
            f"For one example the model returns shape {prediction_shape} but the target has shape {target_shape}. "
            "They must agree: reshape the target, or what the model returns."
        )

    def compute_difference(a: ArrayLike, b: ArrayLike) -> jax.Array:
        if jnp.iscomplexobj(a) or jnp.iscomplexobj(b):
            return jnp.append(
                compute_difference(jnp.real(a), jnp.real(b)), compute_difference(jnp.imag(a), jnp.imag(b))
            )
        dtype = pytrees.get_real_dtype((a, b))
        return jnp.ravel(jnp.asarray(a, dtype) - jnp.asarray(b, dtype))

    return jnp.concatenate(jax.tree.leaves(jax.tree.map(compute_difference, prediction, target)))
