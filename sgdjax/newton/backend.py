"""The two array namespaces of the solver: NumPy with Python's control flow, and `jax.numpy` with `lax`'s.

Besides the array functions, each namespace has the same few functions for control flow and indexed updates.
"""

import math
import types
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from sgdjax._jax import control
from sgdjax.base import pytrees
from sgdjax.newton import jacobi

Array = Any  # of either namespace
Namespace = Any
LinearMap = Callable[[Array], Array]
Carry = TypeVar("Carry")


def _run_while_loop(should_continue: Callable[[Carry], Array], body: Callable[[Carry], Carry], carry: Carry) -> Carry:
    while should_continue(carry):
        carry = body(carry)
    return carry


def _compute_norm(array: np.ndarray) -> np.floating:
    """The 2-norm, rescaled if the sum of squares would overflow or underflow."""
    squared = np.vdot(array, array)
    if 1e-30 < squared < math.inf:
        return np.sqrt(squared)
    largest = np.abs(array).max(initial=0)
    return largest * np.sqrt(np.vdot(array / largest, array / largest)) if largest > 0 else largest


def _set_at(array: np.ndarray, index: Any, values: Array) -> np.ndarray:
    copy = array.copy()
    copy[index] = values
    return copy


def _compute_eigh(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Like JAX's, it symmetrises its input and returns NaN where NumPy would raise."""
    try:
        return np.linalg.eigh((matrices + matrices.mT) / 2)
    except np.linalg.LinAlgError:
        return np.nan * matrices[..., 0], np.nan * matrices


def _compute_cholesky(matrices: np.ndarray) -> np.ndarray:
    try:
        return np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        return np.nan * matrices


def _solve_cholesky(factors: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    from scipy import linalg

    solve = linalg.get_lapack_funcs("potrs", (factors,))
    # The transpose of a C-ordered lower factor is a Fortran-ordered upper one, which LAPACK takes without a copy.
    return np.array([solve(factor.T, vector, lower=False)[0] for factor, vector in zip(factors, vectors, strict=True)])


def _map_in_python(function: Callable[[Any], Carry], items: Any) -> Carry:
    """`lax.map` as a Python loop, for an array or a tuple of arrays."""
    results = map(function, zip(*items, strict=True) if isinstance(items, tuple) else items)
    return jax.tree.map(lambda *leaves: get_namespace(leaves[0]).stack(leaves), *results)


def _map_traced(function: Callable[[Any], Carry], items: Any) -> Carry:
    return (_map_in_python if len(jax.tree.leaves(items)[0]) == 1 else lax.map)(function, items)


def _select_traced(flag: Array, if_true: Carry, if_false: Carry) -> Carry:
    return optax.tree.where(flag, if_true, if_false)


def _compute_if_traced(flag: Array, function: Callable[[], Carry], otherwise: Carry) -> Carry:
    if isinstance(flag, bool):
        return function() if flag else otherwise
    return control.update_if(
        flag, lambda _: pytrees.cast_like(function(), pytrees.remove_weak_types(otherwise)), otherwise
    )


def _compute_rarely_traced(flag: Array, function: Callable[[], Carry], otherwise: Carry) -> Carry:
    otherwise = pytrees.remove_weak_types(otherwise)
    return control.compute_rarely(flag, lambda: pytrees.cast_like(function(), otherwise), otherwise)


NUMPY: Namespace = types.SimpleNamespace(
    **{name: value for name, value in vars(np).items() if not name.startswith("_")},
    is_traced=False,
    while_loop=_run_while_loop,
    map=_map_in_python,
    compute_if=lambda flag, function, otherwise: function() if flag else otherwise,
    compute_rarely=lambda flag, function, otherwise: function() if flag else otherwise,
    cond=lambda flag, if_true, if_false: if_true() if flag else if_false(),
    select_tree=lambda flag, if_true, if_false: if_true if flag else if_false,
    cast_like=lambda tree, like: jax.tree.map(lambda leaf, old: np.asarray(leaf, old.dtype), tree, like),
    get_largest=lambda dtype: dtype.type(np.inf),  # which stays as it is in a cast to float32
    norm=_compute_norm,
    set_at=_set_at,
    eigh=_compute_eigh,
    cholesky=_compute_cholesky,
    solve_cholesky=_solve_cholesky,
)
JAX: Namespace = types.SimpleNamespace(
    **{name: value for name, value in vars(jnp).items() if not name.startswith("_")},
    is_traced=True,
    while_loop=lax.while_loop,
    map=_map_traced,
    compute_if=_compute_if_traced,  # under vmap, it skips the work unless some run needs it
    compute_rarely=_compute_rarely_traced,
    cond=lax.cond,
    select_tree=_select_traced,
    cast_like=pytrees.cast_like,
    get_largest=lambda dtype: jnp.asarray(jnp.finfo(dtype).max),  # as good as infinite, and jax_debug_infs accepts it
    norm=pytrees.norm,
    set_at=lambda array, index, values: jnp.asarray(array).at[index].set(values),
    eigh=jacobi.compute_eigh,
    cholesky=lambda matrices: lax.linalg.cholesky(matrices, symmetrize_input=False),
    solve_cholesky=lambda factors, vectors: jax.scipy.linalg.cho_solve((factors, True), vectors[..., None])[..., 0],
)


def get_namespace(array: Array) -> Namespace:
    return NUMPY if isinstance(array, np.ndarray | np.generic) else JAX


def zero_nonfinite(array: Array) -> Array:
    xp = get_namespace(array)
    return xp.where(xp.isfinite(array), array, 0)


def compute_geometric_mean(values: Array) -> Array:
    """Of the values above 0, and 1 if there are none."""
    xp = get_namespace(values)
    is_positive = values > 0
    return xp.exp(xp.log(xp.where(is_positive, values, 1)).sum() / xp.maximum(is_positive.sum(dtype=values.dtype), 1))


def draw_uniform(like: Array, index: Array) -> Array:
    """Fixed numbers in (−1, 1), by MurmurHash3's finaliser, which compiles far sooner than `jax.random`."""
    xp = get_namespace(like)
    bits = xp.arange(like.size, dtype=np.uint32) + np.uint32(0x9E3779B9) * (index.astype(np.uint32) + 1)
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        bits = (bits ^ (bits >> 15)) * np.uint32(multiplier)
    return (((bits >> 8).astype(like.dtype) + 0.5) / 2**23 - 1).reshape(like.shape)


def split_blocks(matrix: Array, width: int, fill: float = 0) -> Array:
    """Cuts each row into blocks of this width, and pads the last of them."""
    if matrix.shape[1] == width:
        return matrix
    padding = (0, 0), (0, -matrix.shape[1] % width)
    return get_namespace(matrix).pad(matrix, padding, constant_values=fill).reshape(-1, width)


def join_blocks(blocks: Array, shape: tuple[int, ...]) -> Array:
    """The inverse of `split_blocks`."""
    return blocks if blocks.shape == shape else blocks.reshape(shape[0], -1)[:, : shape[1]]
