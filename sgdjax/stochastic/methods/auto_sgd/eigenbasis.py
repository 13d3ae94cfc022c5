"""Adam in the eigenbasis of each weight matrix's gradient covariances: SOAP (Vyas et al., 2024)."""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from sgdjax._jax.tuning import call_with_precise_products
from sgdjax.base.values import stored_as

MOMENTUM = 0.9
SQUARES_DECAY = 0.98
_COVARIANCE_DECAY = 0.9
_MAX_BASIS_SIZE = 256
_MAX_MATRIX_ELEMENTS = 2**18  # for a larger matrix, even block-diagonal bases cost more time than they save
_EPSILON = 1e-8  # the gradient is scaled to a norm near 1
_RIDGE = 1e-6  # relative to a covariance's trace; it keeps rounding errors from rotating the null space


def get_matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """Returns the most nearly square matrix shape. For a convolution kernel, one side is the output channels."""
    splits = [(math.prod(shape[:i]), math.prod(shape[i:])) for i in range(len(shape) + 1)]
    return min(splits, key=max)


@stored_as("covariance basis")
class Side(NamedTuple):
    """The covariance of a gradient matrix's rows or columns, and an estimate of its eigenvectors."""

    covariance: jax.Array
    basis: jax.Array

    def add_outer_product(self, matrix: jax.Array) -> "Side":
        product = call_with_precise_products(lambda: matrix @ matrix.T)
        return self._replace(covariance=_COVARIANCE_DECAY * self.covariance + product)


def _transform(x: jax.Array, left: jax.Array | None, right: jax.Array | None) -> jax.Array:
    """Returns leftᵀ · x · right, with `x` viewed as a matrix. None stands for the identity."""

    def multiply() -> jax.Array:
        matrix = x.reshape(get_matrix_shape(x.shape))
        matrix = matrix if left is None else left.T @ matrix
        return (matrix if right is None else matrix @ right).reshape(x.shape)

    return x if left is None and right is None else call_with_precise_products(multiply)


@stored_as("momentum squares left right")
class Moments(NamedTuple):
    """The moments of one leaf's gradient. `momentum` and `squares` are in the bases of `left` and `right`."""

    momentum: jax.Array
    squares: jax.Array
    left: Side | None
    right: Side | None

    @classmethod
    def create(cls, leaf: jax.Array, allows_rotation: bool) -> "Moments":
        is_rotated = allows_rotation and leaf.ndim > 1 and leaf.size <= _MAX_MATRIX_ELEMENTS
        sides = [
            Side(jnp.zeros((size, size), leaf.dtype), jnp.eye(size, dtype=leaf.dtype))
            if is_rotated and 1 < size <= _MAX_BASIS_SIZE
            else None
            for size in get_matrix_shape(leaf.shape)
        ]
        return cls(jnp.zeros_like(leaf), jnp.zeros_like(leaf), *sides)

    def rotate(self, gradient: jax.Array) -> jax.Array:
        return _transform(gradient, *(side and side.basis for side in (self.left, self.right)))

    def add_gradient(self, rotated_gradient: jax.Array) -> "Moments":
        return self._replace(
            momentum=MOMENTUM * self.momentum + (1 - MOMENTUM) * rotated_gradient,
            squares=SQUARES_DECAY * self.squares + (1 - SQUARES_DECAY) * rotated_gradient**2,
        )

    def normalize(self, rotated: jax.Array) -> jax.Array:
        """Divides each element by the root mean square of its recent gradients."""
        return rotated * lax.rsqrt(self.squares + _EPSILON**2)

    def compute_direction(self) -> jax.Array:
        return _transform(self.normalize(self.momentum), *(side and side.basis.T for side in (self.left, self.right)))


def update_covariances(sides: Sequence[Side | None], gradient: jax.Array) -> tuple[Side | None, Side | None]:
    left, right = sides
    matrix = gradient.reshape(get_matrix_shape(gradient.shape))
    return left and left.add_outer_product(matrix), right and right.add_outer_product(matrix.T)


@jax.default_matmul_precision("highest")
def update_bases(all_moments: Sequence[Moments]) -> list[Moments]:
    """Takes one step of orthogonal iteration. The second moments are rotated as if they were uncorrelated."""
    sides = {(i, j): side for i, moments in enumerate(all_moments) for j, side in enumerate(moments[2:]) if side}
    rotations = {}
    groups = collections.defaultdict(list)  # sides of one type share a loop, which is compiled once
    for key, side in sides.items():
        groups[side.basis.shape, side.basis.dtype].append(key)
    for keys in groups.values():
        stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays), *(sides[key] for key in keys))
        for key, basis in zip(keys, jax.vmap(_iterate_basis)(lax.stop_gradient(stacked)), strict=True):
            rotations[key] = sides[key].basis.T @ basis
            sides[key] = sides[key]._replace(basis=basis)

    def rotate_moments(index: int, moments: Moments) -> Moments:
        factors = [rotations.get((index, j)) for j in range(2)]
        squares = _transform(moments.squares, *jax.tree.map(jnp.square, factors))
        return Moments(_transform(moments.momentum, *factors), squares, sides.get((index, 0)), sides.get((index, 1)))

    return [rotate_moments(index, moments) for index, moments in enumerate(all_moments)]


def _iterate_basis(side: Side) -> jax.Array:
    """Orthonormalises covariance · basis by modified Gram-Schmidt, in order of decreasing eigenvalue.

    LAPACK's QR is avoided: its threads compete with XLA's, and on a CPU a batch of them can deadlock.
    """
    covariance = side.covariance / (jnp.trace(side.covariance) + _EPSILON**2)
    images = side.basis.T @ covariance + _RIDGE * side.basis.T
    images = images[jnp.argsort(-jnp.sum(side.basis.T * images, 1))]
    indices = jnp.arange(len(images))

    def project_out(index: jax.Array, rows: jax.Array) -> jax.Array:
        pivot = lax.dynamic_slice_in_dim(rows, index, 1)
        products = jnp.sum(rows * pivot, 1)
        return rows - jnp.where(indices > index, products / jnp.sum(pivot**2), 0)[:, None] * pivot

    rows = lax.fori_loop(0, len(images) - 1, project_out, images)
    rows /= jnp.linalg.norm(rows, axis=1, keepdims=True)
    # A Newton-Schulz step squares the loss of orthogonality, which is up to the machine epsilon over `_RIDGE`.
    return (1.5 * rows - 0.5 * rows @ rows.T @ rows).T
