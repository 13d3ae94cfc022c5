"""A positive definite approximation P of the Hessian, and linear algebra with it."""

from collections.abc import Callable
from typing import NamedTuple

from sgdjax.base.values import stored_as
from sgdjax.newton.backend import Array, LinearMap, compute_geometric_mean, get_namespace, join_blocks, split_blocks

# Given a mask of free parameters and an extra diagonal, it roughly inverts P + S diag(extra) S among the free ones.
PreconditionerFactory = Callable[[Array, Array], LinearMap]

NULL_CURVATURE_POWER = 1.2  # of eps: enough curvature that rounding errors along a null direction predict no reduction
_MAX_SECULAR_STEPS = 12
_SECULAR_TOLERANCE = 1e-3  # relative to the radius
_CHOLESKY_ROUNDINGS = 16  # relative to the largest eigenvalue, and added so that the factor exists
_MIN_WIDTH_FOR_SUBSET = 128
_SUBSET_DIVISOR = 4
_MIN_SKIPPED_SIZE = 2**16  # of an identity matrix whose product is worth a branch to skip


@stored_as("scale vectors values is_null has_shift downhill root_diagonal gradient_rms is_convex is_dense is_accurate")
class HessianApproximation(NamedTuple):
    """P = S V diag(values) Vᵀ S, where S = diag(scale) and V is block diagonal. With no V, P is diagonal."""

    scale: Array
    vectors: Array
    values: Array  # all positive: negative eigenvalues are reflected
    is_null: Array  # eigenvectors along which the loss is constant, as with collinear columns
    has_shift: Array  # whether a common shift of the outputs changes no loss, as in a softmax
    negative_direction: Array  # a step whose curvature is −1, or 0 if none is known
    root_diagonal: Array  # of the Hessian; `scale` also remembers earlier values
    gradient_rms: Array  # over the rows; negative where a sample saw no gradient
    is_convex: Array  # false for Gauss-Newton, and once a Hessian has had a negative eigenvalue
    is_dense: Array  # false while V is the identity, before the first matrix is measured
    is_accurate: Array  # whether P is within a modest factor of the Hessian in every direction

    @classmethod
    def create_empty(cls, x: Array, width: int, is_convex: bool) -> "HessianApproximation":
        """With blocks of this width, or diagonal if it is 0."""
        xp = get_namespace(x)
        zero = xp.zeros_like(x)
        false = xp.asarray(False)
        ones = split_blocks(zero + 1, width or x.shape[1], 1)
        vectors = xp.tile(xp.eye(width, dtype=x.dtype), (len(ones), 1, 1)) if width else None
        return cls(zero, vectors, ones, ones < 0, false, zero, zero, zero, xp.asarray(is_convex), false, false)

    @property
    def is_single_block(self) -> bool:
        return self.vectors is not None and len(self.vectors) == 1

    def compute_variation(self) -> Array:
        """The typical reduction of a step in one parameter that is fitted to one row. It ignores any constant term."""
        xp = get_namespace(self.scale)
        is_known = (self.root_diagonal > 0) & (self.gradient_rms > 0)
        variations = xp.where(is_known, self.gradient_rms / self.root_diagonal, 0) ** 2
        return xp.where(is_known.any(), compute_geometric_mean(variations), 0)

    def compute_length(self, step: Array) -> Array:
        """The norm of the trust region, which does not depend on the units of any parameter."""
        return get_namespace(step).norm(self.scale * step)

    def compute_quadratic_form(self, x: Array) -> Array:
        """x P x, without the null directions."""
        values = get_namespace(x).where(self.is_null, 0, self.values)
        return (values * self.to_eigenbasis(self.scale * x) ** 2).sum()

    def estimate_rounding_loss(self, x: Array, eps: float) -> Array:
        """About how much relative errors of `eps` in the parameters raise the loss at a minimiser."""
        return (eps * get_namespace(x).norm(self.root_diagonal * x)) ** 2

    def _rotate(self, blocks: Array, is_transposed: bool) -> Array:
        if (vectors := self.vectors) is None:
            return blocks
        xp = get_namespace(blocks)

        def rotate() -> Array:
            if len(blocks) > 1:
                return xp.einsum("bjk,bj->bk" if is_transposed else "bjk,bk->bj", vectors, blocks)
            return blocks @ (vectors[0] if is_transposed else vectors[0].T)  # XLA's batched product is slower

        return xp.cond(self.is_dense, rotate, lambda: blocks) if vectors.size > _MIN_SKIPPED_SIZE else rotate()

    def to_eigenbasis(self, vector: Array) -> Array:
        return self._rotate(split_blocks(vector, self.values.shape[1]), True)

    def from_eigenbasis(self, coefficients: Array) -> Array:
        return join_blocks(self._rotate(coefficients, False), self.scale.shape)

    def multiply(self, vector: Array, values: Array = None) -> Array:
        """P vector, or the product with the matrix that has other eigenvalues."""
        values = self.values if values is None else values
        return self.scale * self.from_eigenbasis(values * self.to_eigenbasis(self.scale * vector))

    def solve(self, vector: Array, ridge: Array, damping: Array = 0.0, factor: Array = 1.0) -> Array:
        """(P / factor + damping S²)⁻¹ vector, with no part along null directions. `ridge` is L2's strength or None."""
        xp = get_namespace(vector)
        shift = self.has_shift * vector.mean(0, keepdims=True) if len(vector) > 1 else 0
        coefficients = self.to_eigenbasis((vector - shift) / self.scale) / (self.values / factor + damping)
        solution = self.from_eigenbasis(xp.where(self.is_null, 0, coefficients)) / self.scale
        is_unused = (self.root_diagonal == 0) & (self.gradient_rms == 0) & (vector == 0)
        solution = xp.where(is_unused, 0, solution)
        if len(vector) == 1:
            return solution
        solution = solution - self.has_shift * solution.mean(0, keepdims=True)
        if ridge is None:
            return solution
        shift_curvature = ridge.mean(0, keepdims=True)
        return solution + xp.where(shift_curvature > 0, shift * factor / shift_curvature, 0)

    def compute_damping(self, gradient: Array, radius: Array, factor: Array) -> Array:
        """The least damping that keeps the step within `radius`, by Newton's method on 1 / length (Moré, 1978)."""
        xp = get_namespace(gradient)
        coefficients = xp.where(self.is_null, 0, self.to_eigenbasis(gradient / self.scale))
        values = self.values / factor

        def improve(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            count, damping, _ = carry
            step = coefficients / (values + damping)
            length = xp.norm(step)
            excess = length / radius - 1
            change = excess / ((step / length) ** 2 / (values + damping)).sum()
            return count + 1, damping + xp.fmax(change, 0), excess > _SECULAR_TOLERANCE

        start = 0, xp.zeros((), gradient.dtype), xp.asarray(True)
        return xp.while_loop(lambda carry: carry[2] & (carry[0] < _MAX_SECULAR_STEPS), improve, start)[1]

    def create_preconditioner_factory(self) -> PreconditionerFactory:
        xp = get_namespace(self.scale)
        width = self.values.shape[1]
        vectors = self.vectors
        scale = self.scale
        if vectors is None:
            return lambda is_free, extra: lambda vector: xp.where(is_free, vector / scale / (1 + extra) / scale, 0)
        matrix = xp.cond(self.is_dense, lambda: (vectors * self.values[:, None]) @ vectors.mT, lambda: vectors)
        largest = self.values.max(1)
        # A sparse answer has few free parameters, whose own matrix is far quicker to factorise.
        subset_size = width // _SUBSET_DIVISOR if width >= _MIN_WIDTH_FOR_SUBSET else 0

        def create_preconditioner(is_free: Array, extra: Array) -> LinearMap:
            mask = split_blocks(is_free, width)
            extras = split_blocks(extra, width)
            uses_subset = self.is_dense & (mask.sum(1).max() <= subset_size) & (subset_size > 0)
            factors = xp.cond(
                self.is_dense & ~uses_subset, lambda: factorize_face(matrix, mask, extras, largest), lambda: matrix
            )
            if subset_size:
                index = xp.arange(len(mask))[:, None], xp.argsort(~mask, axis=1, stable=True)[:, :subset_size]
                submatrix = matrix[index[0][..., None], index[1][..., None], index[1][:, None]]
                subset_factors = xp.cond(
                    uses_subset,
                    lambda: factorize_face(submatrix, mask[index], extras[index], largest),
                    lambda: submatrix,
                )

            def solve_dense(blocks: Array) -> Array:
                if not subset_size:
                    return xp.solve_cholesky(factors, blocks)
                return xp.cond(
                    uses_subset,
                    lambda: xp.set_at(xp.zeros_like(blocks), index, xp.solve_cholesky(subset_factors, blocks[index])),
                    lambda: xp.solve_cholesky(factors, blocks),
                )

            def precondition(vector: Array) -> Array:
                blocks = split_blocks(xp.where(is_free, vector / scale, 0), width)
                solution = xp.cond(self.is_dense, lambda: solve_dense(blocks), lambda: blocks / (1 + extras))
                return xp.where(is_free, join_blocks(solution, scale.shape) / scale, 0)

            return precondition

        return create_preconditioner


def factorize_face(matrices: Array, mask: Array, extra: Array, largest: Array) -> Array:
    """The Cholesky factor of each matrix + diag(extra) within its `mask`. `largest` bounds its eigenvalues."""
    xp = get_namespace(matrices)
    face = xp.where(mask[:, None] & mask[:, :, None], matrices, 0)
    largest = xp.minimum(largest, abs(face).sum(1).max(1))[:, None]
    jitter = _CHOLESKY_ROUNDINGS * xp.finfo(face.dtype).eps * xp.where(largest > 0, largest, 1)
    return xp.cholesky(
        face + xp.eye(mask.shape[1], dtype=face.dtype)[None] * xp.where(mask, extra + jitter, 1)[:, None]
    )


@stored_as("steps changes count")
class LbfgsMemory(NamedTuple):
    """A ring buffer of steps s and gradient changes y, scaled so that s · y = 1."""

    steps: Array
    changes: Array
    pair_count: Array  # since the buffer was last cleared

    @classmethod
    def create_empty(cls, x: Array, capacity: int) -> "LbfgsMemory":
        xp = get_namespace(x)
        vectors = xp.zeros((capacity, *x.shape), x.dtype)
        return cls(vectors, vectors, xp.int32(0))

    def add_pair(self, step: Array, change: Array) -> "LbfgsMemory":
        xp = get_namespace(step)
        slot = self.pair_count % len(self.steps)
        size = xp.sqrt(xp.vdot(step, change))
        steps = xp.set_at(self.steps, slot, step / size)
        return LbfgsMemory(steps, xp.set_at(self.changes, slot, change / size), self.pair_count + 1)

    def compute_factor(self, solve: LinearMap) -> Array:
        """The multiple of `solve` that fits the newest pair (Nocedal and Wright, 2006)."""
        xp = get_namespace(self.steps)
        newest = self.changes[(self.pair_count - 1) % len(self.steps)]
        factor = 1 / xp.vdot(newest, solve(newest))
        return xp.where((self.pair_count > 0) & xp.isfinite(factor), factor, 1)

    def solve(self, solve_initial: LinearMap, vector: Array) -> Array:
        """The two-loop recursion around `solve_initial`."""
        xp = get_namespace(vector)
        capacity = len(self.steps)
        oldest = xp.maximum(self.pair_count - capacity, 0)

        def subtract_change(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            end, vector, weights = carry
            slot = (end - 1) % capacity
            weight = xp.vdot(self.steps[slot], vector)
            return end - 1, vector - weight * self.changes[slot], xp.set_at(weights, slot, weight)

        def add_step(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            index, vector = carry
            slot = index % capacity
            return index + 1, vector + (weights[slot] - xp.vdot(self.changes[slot], vector)) * self.steps[slot]

        start = self.pair_count, vector, xp.zeros(capacity, vector.dtype)
        _, vector, weights = xp.while_loop(lambda carry: carry[0] > oldest, subtract_change, start)
        return xp.while_loop(lambda carry: carry[0] < self.pair_count, add_step, (oldest, solve_initial(vector)))[1]
