"""The quadratic model of the loss around a point, and conjugate gradients on it."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from sgdjax.newton.backend import Array, LinearMap, get_namespace
from sgdjax.newton.hessian import NULL_CURVATURE_POWER, HessianApproximation, LbfgsMemory, PreconditionerFactory
from sgdjax.newton.penalty import FlatPenalty

_FORCING_TERM = 1e-2  # the most of the reduction that conjugate gradients leave (Dembo, Eisenstat and Steihaug, 1982)
# For products that read no data: the accuracy as a power of eps, and their largest number.
_MATRIX_ACCURACY_POWER = 1.6
_MAX_MATRIX_PRODUCTS = 30


class LinearSolution(NamedTuple):
    step: Array
    image: Array  # the matrix times the step
    is_solved: Array
    product_count: Array
    negative_direction: Array  # a step whose curvature is −1, or 0 if none was met


@dataclasses.dataclass(frozen=True)
class QuadraticModel:
    """gradient · s + s B s / 2 + penalty(x + s).

    B is the Hessian itself where `uses_products` holds. Otherwise it is the approximation, corrected by any L-BFGS
    pairs.
    """

    x: Array
    gradient: Array
    penalty: FlatPenalty
    hessian: HessianApproximation
    lbfgs: LbfgsMemory | None
    uses_products: Array
    compute_product: LinearMap | None = None  # None if the approximation is always good enough
    max_products: Array = 0
    is_for_test: Array = False
    negligible_reduction: Array = -math.inf
    preconditioner_factory: PreconditionerFactory | None = None  # in place of the approximation's
    create_subset_product: Callable[[Array], LinearMap] | None = None  # of the loss, given indices of parameters
    compute_residual_curvature: LinearMap | None = None  # of least squares: the gradient that a step adds

    def solve(self, vector: Array, damping: Array = 0.0, factor: Array = 1.0) -> Array:
        return self.hessian.solve(vector, self.penalty.l2, damping, factor)

    def multiply(self, vector: Array) -> Array:
        """B vector, without the L-BFGS correction."""
        hessian = self.hessian
        compute_product = self.compute_product
        xp = get_namespace(vector)
        if compute_product is None:
            return hessian.multiply(vector)
        # With products, the approximation supplies only the directions along which the Hessian has nothing.
        min_value = ~hessian.is_accurate * xp.finfo(vector.dtype).eps ** NULL_CURVATURE_POWER
        image = hessian.multiply(vector, xp.where(self.uses_products & ~hessian.is_null, min_value, hessian.values))
        return xp.compute_if(self.uses_products, lambda: image + compute_product(vector), image)

    def select_parameters(self, indices: Array) -> "QuadraticModel":
        """The model in these parameters alone, for a diagonal approximation on the host."""
        assert self.create_subset_product is not None
        multiply_loss = self.create_subset_product(indices)
        x, gradient, penalty, hessian = jax.tree.map(
            lambda leaf: leaf[:, indices] if leaf.ndim else leaf, (self.x, self.gradient, self.penalty, self.hessian)
        )
        return dataclasses.replace(
            self,
            x=x,
            gradient=gradient,
            penalty=penalty,
            hessian=hessian,
            compute_product=lambda vector: penalty.add_l2_gradient(vector, multiply_loss(vector)),
        )

    def count_passes(self, product_count: Array) -> Array:
        return get_namespace(self.x).asarray(product_count * self.uses_products, self.x.dtype)

    def compute_tolerance(self, reduction: Array) -> Array:
        """How much reduction a solve may leave, once it has found so much."""
        xp = get_namespace(self.x)
        eps = xp.finfo(self.x.dtype).eps
        matrix_tolerance = eps**_MATRIX_ACCURACY_POWER * reduction
        if self.compute_product is None:
            return matrix_tolerance
        # A rough preconditioner may understate a reduction by this factor, and a test must still find it.
        fraction = xp.where(self.is_for_test & ~self.hessian.is_accurate, self._bound_min_curvature(eps), _FORCING_TERM)
        reference = xp.where(self.is_for_test, xp.maximum(reduction, self.negligible_reduction), reduction)
        return xp.where(
            self.uses_products, xp.minimum(_FORCING_TERM * reduction, fraction * reference), matrix_tolerance
        )

    def _bound_min_curvature(self, eps: Array) -> Array:
        """L2 bounds it, if every direction but that of a lone bias is penalised."""
        if (ridge := self.penalty.l2) is None:
            return eps
        xp = get_namespace(ridge)
        scale = self.hessian.scale
        bound = xp.where(ridge > 0, ridge / scale / scale, 1).min()
        return xp.where(((ridge == 0).sum(1) <= 1).all(), xp.clip(bound, eps, _FORCING_TERM), eps)

    def solve_by_cg(
        self, multiply: LinearMap, precondition: LinearMap, residual: Array, earlier_reduction: Array = 0.0
    ) -> LinearSolution:
        """Conjugate gradients (Hestenes and Stiefel, 1952), ending at negative curvature (Steihaug, 1983)."""
        xp = get_namespace(residual)
        unit = xp.norm(residual / self.hessian.scale)  # in which no product of two vectors overflows or underflows
        residual = residual / xp.where(unit > 0, unit, 1)
        max_products = xp.where(self.uses_products, self.max_products, _MAX_MATRIX_PRODUCTS)

        def iterate(carry: Any) -> Any:
            old, residual, direction, squared_norm, max_length, reduction = carry
            image = multiply(direction)
            slope = xp.vdot(direction, residual)
            curvature = xp.vdot(direction, image)
            length = xp.where(curvature != 0, slope / abs(curvature), 1)
            residual = residual - length * image
            preconditioned = precondition(residual)
            new_squared_norm = xp.vdot(residual, preconditioned)
            reduction = reduction + length * slope / 2
            max_length = xp.maximum(max_length, length)  # the inverse of the least curvature met
            tolerance = self.compute_tolerance(earlier_reduction + reduction * unit * unit)
            is_small = xp.sqrt(abs(max_length * new_squared_norm / 2)) * unit <= xp.sqrt(tolerance)
            solution = LinearSolution(
                step=old.step + length * direction,
                image=old.image + length * image,
                is_solved=is_small | ~(curvature > 0),
                product_count=old.product_count + 1,
                negative_direction=xp.where(curvature < 0, direction / xp.sqrt(abs(curvature)), 0),
            )
            direction = preconditioned + new_squared_norm / squared_norm * direction
            return solution, residual, direction, new_squared_norm, max_length, reduction

        direction = precondition(residual)
        zeros = xp.zeros_like(residual)
        squared_norm = xp.vdot(residual, direction)
        empty = LinearSolution(zeros, zeros, ~(squared_norm > 0), xp.int32(0), zeros)
        start = empty, residual, direction, squared_norm, 0 * unit, 0 * unit
        solution = xp.while_loop(lambda c: ~c[0].is_solved & (c[0].product_count < max_products), iterate, start)[0]
        return solution._replace(step=unit * solution.step, image=unit * solution.image)
