"""Predicates on pytrees of arrays, and the arithmetic that `optax.tree` lacks."""

import functools
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

PyTree = Any


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_staging() -> bool:
    """Whether an enclosing jit or loop turns every operation into a tracer, even one on constants."""
    return isinstance(jax.lax.stop_gradient(np.float32(0)), jax.core.Tracer)


def will_be_traced(*arguments: PyTree) -> bool:
    """Whether a function of these arguments will return tracers."""
    return is_traced(arguments) or is_staging()


def is_inexact(leaf: object) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)


def is_key(leaf: object) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def get_shapes(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def have_same_types(left: PyTree, right: PyTree) -> bool:
    """Whether two trees have the same structure, shapes and dtypes."""
    return jax.tree.flatten(get_shapes(left)) == jax.tree.flatten(get_shapes(right))


def have_same_shapes(left: PyTree, right: PyTree) -> bool:
    """Like `have_same_types`, but dtypes may differ and leaves may be Python numbers."""

    def get_signature(tree: PyTree) -> tuple[object, list[tuple[int, ...]]]:
        return jax.tree.structure(tree), [np.shape(leaf) for leaf in jax.tree.leaves(tree)]

    return get_signature(left) == get_signature(right)


def validate_carry(function_name: str, new: PyTree, old: PyTree) -> PyTree:
    """Checks the state `new` that a user's function returned against `old`, and casts it to the dtypes of `old`."""
    if not have_same_shapes(new, old):
        raise TypeError(
            f"{function_name} must return a state with the structure and shapes that init gave it, "
            f"{jax.tree.map(np.shape, old)}, but it returned {jax.tree.map(np.shape, new)}."
        )

    def cast(x: ArrayLike, like: jax.Array) -> ArrayLike:
        if not is_key(like) and jnp.issubdtype(jnp.result_type(x), jnp.inexact) and not is_inexact(like):
            raise TypeError(f"{function_name} puts a float where init has {like.dtype}. Write 0.0 for 0 in init.")
        return x if is_key(like) else jnp.asarray(x, like.dtype)

    return jax.tree.map(cast, new, old)


def remove_weak_types(tree: PyTree) -> PyTree:
    """Converts the leaves to strongly typed arrays, as a loop carry requires."""
    return jax.tree.map(lambda x: x if is_key(x) else jnp.asarray(x, jnp.result_type(x)), tree)


def replace_leaves(tree: PyTree, replacements: Mapping[int, object]) -> PyTree:
    """Returns `tree` with leaf i replaced by replacements[i] for each key i."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [replacements.get(index, leaf) for index, leaf in enumerate(leaves)])


def count_elements(tree: PyTree) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def count_bytes(tree: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def get_real_dtype(tree: PyTree) -> np.dtype:
    """The real dtype for accumulating over the leaves: float64 if any leaf has that precision, else float32."""
    widths = [jnp.finfo(leaf.dtype).bits for leaf in jax.tree.leaves(tree) if is_inexact(leaf)]
    return jnp.dtype("float64" if 64 in widths else "float32")


def find_coarsest(dtypes: Iterable[Any]) -> np.dtype:
    """The real floating-point dtype with the largest eps among these."""
    return max(map(jnp.finfo, dtypes), key=lambda info: float(info.eps)).dtype


def zeros_like(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), tree)


def cast_like(tree: PyTree, template: PyTree) -> PyTree:
    return jax.tree.map(lambda x, m: jnp.asarray(x, m.dtype), tree, template)


def cast_floats_like(tree: PyTree, template: PyTree) -> PyTree:
    """`cast_like` for only the leaves that are floating-point in both trees."""
    return jax.tree.map(lambda x, m: x.astype(m.dtype) if is_inexact(x) and is_inexact(m) else x, tree, template)


def add_scaled(tree: PyTree, scale: ArrayLike, other: PyTree) -> PyTree:
    """tree + scale * other, in the dtypes of `tree`."""
    return jax.tree.map(lambda a, b: a + jnp.asarray(scale, a.dtype) * b.astype(a.dtype), tree, other)


def dot(left: PyTree, right: PyTree) -> jax.Array:
    dtype = get_real_dtype(left)
    products = jax.tree.leaves(jax.tree.map(lambda a, b: jnp.sum(a.conj() * b).real.astype(dtype), left, right))
    return functools.reduce(jnp.add, products)


def ravel(tree: PyTree) -> jax.Array:
    dtype = get_real_dtype(tree)
    return jnp.concatenate([jnp.ravel(leaf).astype(dtype) for leaf in jax.tree.leaves(tree)])


def unravel(vector: chex.Array, template: PyTree) -> PyTree:
    """The inverse of `ravel`. Unlike `ravel_pytree`, it needs only shapes, and a NumPy vector gives NumPy leaves."""
    leaves, structure = jax.tree.flatten(template)
    ends = itertools.accumulate(leaf.size for leaf in leaves)
    parts = [vector[end - x.size : end].reshape(x.shape).astype(x.dtype) for x, end in zip(leaves, ends, strict=True)]
    return jax.tree.unflatten(structure, parts)


def norm(tree: PyTree) -> jax.Array:
    """The 2-norm, scaled so that squaring neither overflows nor underflows."""
    magnitudes = [jnp.abs(leaf) for leaf in jax.tree.leaves(tree)]
    max_magnitude = functools.reduce(jnp.maximum, [jnp.max(magnitude, initial=0) for magnitude in magnitudes])
    scale = jax.lax.stop_gradient(jnp.where(max_magnitude > 0, max_magnitude, 1))
    sum_of_squares = sum(
        jnp.sum((magnitude / scale.astype(magnitude.dtype)) ** 2).astype(scale.dtype) for magnitude in magnitudes
    )
    # The inner `where` avoids a NaN derivative at 0.
    return jnp.where(max_magnitude == 0, 0, scale * jnp.sqrt(jnp.where(max_magnitude == 0, 1, sum_of_squares)))


def is_all_finite(tree: PyTree) -> jax.Array:
    # 0 * x is NaN exactly when x is not finite; this compiles far faster than a boolean reduction.
    sums = [jnp.sum(jnp.multiply(leaf, 0)) == 0 for leaf in jax.tree.leaves(tree) if is_inexact(leaf)]
    return functools.reduce(jnp.logical_and, sums, jnp.bool_(True))


def compute_checksum(tree: PyTree) -> jax.Array:
    """A 32-bit checksum of the elements and their positions. Integer sums make it independent of reduction order."""
    total = jnp.uint32(0)
    for leaf in jax.tree.leaves(jax.lax.stop_gradient(tree)):
        if jnp.issubdtype(jnp.result_type(leaf), jnp.number) or jnp.result_type(leaf) == jnp.bool_:
            bits = jax.lax.bitcast_convert_type(jnp.atleast_1d(jnp.real(leaf)).astype(jnp.float32), jnp.uint32)
            indices = sum(jax.lax.broadcasted_iota(jnp.uint32, bits.shape, i) * (i + 1) for i in range(bits.ndim))
            total = total * 31 + jnp.sum((bits ^ (bits >> 15)) * (2 * indices + 1), dtype=jnp.uint32)
    return total


def take(array: jax.Array, indices: ArrayLike) -> jax.Array:
    """array[indices], for indices known to be in bounds."""
    return array.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def index_leaves(tree: PyTree, index: ArrayLike) -> PyTree:
    """Indexes the leading axis of every leaf at `index`."""
    index_array = functools.partial(jax.lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
    return jax.tree.map(lambda x: index_array(x, index), tree)
