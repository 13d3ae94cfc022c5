"""Workarounds for the CPU backend of older JAX versions. Delete each when support for its version ends.

JAX 0.10 has an overhead of tens of nanoseconds for each operation in a loop, unless the loop is marked as one kernel.

Before 0.11.2, jaxlib splits a batched LAPACK call into tasks for XLA's thread pool, and blocks a thread of that pool
until they finish. If as many calls run concurrently as the pool has threads, they deadlock. A call on a single matrix
runs inline.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from sgdjax._jax import jaxprs
from sgdjax._jax.jaxprs import Equation, iterate_equations
from sgdjax._jax.staging import Staged, stage
from sgdjax._jax.tuning import MIN_LIBRARY_REDUCTION_SIZE, is_on_cpu
from sgdjax.base.pytrees import PyTree, index_leaves, take

_IS_JAX_0_10 = jax.__version_info__ < (0, 11)

# Operations that XLA's single-kernel emitter is known to compile. It fails on scatter, sort, custom calls and
# operations that XLA delegates to a library, such as matrix products and long reductions.
_FUSIBLE_OPERATIONS = frozenset(
    """abs add add_any and atan2 broadcast_in_dim clamp concatenate convert_element_type copy cos
    custom_jvp_call div dot_general dynamic_slice dynamic_update_slice eq erf exp expm1 gather ge gt
    integer_pow iota is_finite jit le log log1p logistic lt max min mul ne neg not optimization_barrier or pad
    pow reduce_max reduce_min reduce_sum reshape rsqrt scan select_n sign sin slice split sqrt square squeeze
    stack stop_gradient sub tanh transpose unstack while""".split()  # noqa: SIM905
)
_FUSIBLE_DTYPES = (jnp.float32, jnp.float64, jnp.int32, jnp.uint32, jnp.int64, jnp.bool_)


def _is_fusible_array(array: Any) -> bool:
    return array.size > 0 and array.dtype in _FUSIBLE_DTYPES


def _is_fusible(equation: Equation) -> bool:
    name = equation.primitive.name
    operands = [variable.aval for variable in equation.invars]
    if name not in _FUSIBLE_OPERATIONS or not all(map(_is_fusible_array, operands)):
        return False
    if name == "dot_general" and (min(x.ndim for x in operands) > 1 or max(x.ndim for x in operands) > 2):
        return False
    # XLA turns a product with one output into a reduction.
    is_reduction = name.startswith("reduce") or (name == "dot_general" and equation.outvars[0].aval.size == 1)
    return not is_reduction or operands[0].size < MIN_LIBRARY_REDUCTION_SIZE


def run_fused_loop(
    first: jax.Array, last: jax.Array, body: Callable[[jax.Array, PyTree], PyTree], carry: PyTree
) -> PyTree:
    """`lax.fori_loop` for first >= 0, as a single CPU kernel where that is safe."""
    on_mesh = jax.device_count() > 1 or not jax.sharding.get_abstract_mesh().empty
    if not _IS_JAX_0_10 or not is_on_cpu() or on_mesh:  # a kernel cannot contain a collective
        return lax.fori_loop(first, last, body, carry)
    staged = stage(body, first, carry)
    fusible = all(map(_is_fusible, iterate_equations(staged.code.jaxpr)))
    if not (fusible and all(map(_is_fusible_array, jax.tree.leaves((staged, carry))))):
        return lax.fori_loop(first, last, lambda i, c: staged(i, c), carry)

    @jax.jit
    def kernel(first: jax.Array, last: jax.Array, staged: Staged, carry: PyTree) -> PyTree:
        # XLA aborts on a kernel with an unused argument, so read each one in a branch that is never taken.
        reads = [jnp.ravel(x)[0].real.astype(jnp.int32) for x in jax.tree.leaves((staged, carry))]
        return lax.fori_loop(first, last + jnp.where(first < 0, sum(reads), 0), lambda i, c: staged(i, c), carry)

    @jax.custom_batching.custom_vmap
    def call_as_single_kernel(*arguments: PyTree) -> PyTree:
        # The barrier keeps XLA from folding a constant argument into the kernel, which would leave it unused.
        outputs = kernel(*lax.optimization_barrier(arguments))
        return set_xla_metadata(outputs, xla_cpu_small_call="true", inlineable="false")

    @call_as_single_kernel.def_vmap
    def batching_rule(size: int, batched: Any, *arguments: Any) -> Any:
        # The call is left unmarked, because batching may introduce operations that are not fusible.
        outputs = jax.vmap(kernel, tuple(jax.tree.map(lambda flag: 0 if flag else None, batched)))(*arguments)
        return outputs, jax.tree.map(lambda _: True, outputs)

    return call_as_single_kernel(first, last, staged, carry)


def read_before_writing(array: jax.Array, indices: jax.Array) -> jax.Array:
    """array[indices]. XLA would defer a single-row read until after a later write, and so copy the whole array."""
    if _IS_JAX_0_10 and len(indices) == 1:
        return take(array, jnp.concatenate([indices, jnp.minimum(indices, len(array) - 1)])).max(0, keepdims=True)
    return take(array, indices)


def add_at(array: jax.Array, indices: jax.Array, amounts: jax.Array) -> jax.Array:
    """array.at[indices].add(amounts), for in-bounds indices."""
    if _should_unroll(indices):
        return _write_rows(array, indices, lambda array, i: index_leaves(array, indices[i]) + amounts[i])
    return array.at[indices].add(amounts, mode="promise_in_bounds", wrap_negative_indices=False)


def set_at(array: jax.Array, indices: jax.Array, values: jax.Array) -> jax.Array:
    """array.at[indices].set(values), for in-bounds indices."""
    if _should_unroll(indices):
        return _write_rows(array, indices, lambda _, i: values[i])
    return array.at[indices].set(values, mode="promise_in_bounds", wrap_negative_indices=False)


def _should_unroll(indices: jax.Array) -> bool:
    # A scatter is not fusible into a single kernel.
    return len(indices) == 1 or (_IS_JAX_0_10 and is_on_cpu() and len(indices) <= 8)


def _write_rows(array: jax.Array, indices: jax.Array, compute_row: Callable[[jax.Array, int], jax.Array]) -> jax.Array:
    for i in range(len(indices)):
        array = lax.dynamic_update_index_in_dim(
            array, compute_row(array, i), indices[i], 0, allow_negative_indices=False
        )
    return array


_CAN_DEADLOCK = jax.__version_info__ < (0, 11, 2)
# The number of trailing axes of the first operand that are not batch axes.
_CORE_RANKS = dict.fromkeys(
    ["cholesky", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "householder_product", "lu", "ormqr", "qr", "schur"], 2
) | {"svd": 2, "triangular_solve": 2, "tridiagonal": 2, "tridiagonal_solve": 1}


def call_with_unbatched_lapack(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """function(*arguments), with each batched LAPACK call replaced by a loop over its matrices."""
    if not (_CAN_DEADLOCK and is_on_cpu()):
        return function(*arguments)
    return stage(function, *arguments).rewrite_equations(_unbatch_equation)(*arguments)


def _unbatch_equation(equation: Equation) -> Equation | None:
    if (core_rank := _CORE_RANKS.get(equation.primitive.name)) is None:
        return None
    batch_shape = equation.invars[0].aval.shape[:-core_rank]
    if math.prod(batch_shape) <= 1:
        return None

    def map_matrices(*operands: jax.Array) -> list[jax.Array]:
        flat_operands = [lax.collapse(operand, 0, len(batch_shape)) for operand in operands]
        results = lax.map(lambda matrices: jaxprs.bind(equation, matrices), flat_operands)
        return [result.reshape(*batch_shape, *result.shape[1:]) for result in results]

    return jaxprs.create_call_equation(map_matrices, equation)
