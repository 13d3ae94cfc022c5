"""Eigenvectors of tiny symmetric matrices by Jacobi's method (Golub and Van Loan, 2013, section 8.5).

Under vmap its rotations are elementwise over all runs, where LAPACK would be called once for each matrix.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_MAX_SIZE = 4
_SWEEPS_BY_ITEMSIZE = {4: 5, 8: 7}  # convergence is quadratic


def compute_eigh(matrices: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Like `jnp.linalg.eigh`, but the eigenvalues are in no order."""
    size = matrices.shape[-1]
    if not 1 < size <= _MAX_SIZE:
        return jnp.linalg.eigh(matrices)
    pairs = jnp.asarray(np.array(list(itertools.combinations(range(size), 2)), np.int32))

    def get_slice(array: jax.Array, index: jax.Array, axis: int) -> jax.Array:
        return lax.dynamic_index_in_dim(array, index, array.ndim + axis, allow_negative_indices=False)

    def rotate(index: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        matrix, vectors = carry
        p, q = pairs[index % len(pairs)]
        first, last, coupling = (get_slice(get_slice(matrix, i, -1), j, -2) for i, j in ((p, p), (q, q), (p, q)))
        cotangent = (last - first) / (2 * coupling)
        tangent = jnp.where(cotangent < 0, -1, 1) / (jnp.abs(cotangent) + jnp.sqrt(1 + cotangent**2))
        tangent = jnp.where(coupling == 0, 0, tangent)
        cosine = 1 / jnp.sqrt(1 + tangent**2)
        cosine, sine = lax.optimization_barrier((cosine, tangent * cosine))  # or XLA computes them for each entry

        def apply(array: jax.Array, axis: int) -> jax.Array:
            left = get_slice(array, p, axis)
            right = get_slice(array, q, axis)
            indices = lax.broadcasted_iota(np.int32, array.shape, array.ndim + axis)
            return jnp.where(
                indices == p, cosine * left - sine * right, jnp.where(indices == q, sine * left + cosine * right, array)
            )

        return apply(apply(matrix, -1), -2), apply(vectors, -1)

    rotation_count = 1 if size == 2 else len(pairs) * _SWEEPS_BY_ITEMSIZE[matrices.dtype.itemsize]
    start = (matrices + matrices.mT) / 2, jnp.broadcast_to(jnp.eye(size, dtype=matrices.dtype), matrices.shape)
    diagonalised, vectors = lax.fori_loop(np.int32(0), np.int32(rotation_count), rotate, start)
    return jnp.diagonal(diagonalised, axis1=-2, axis2=-1), vectors
