"""Chooses which approximation of the Hessian to keep, and when to measure it again.

A small problem gets the whole Hessian at every point. A larger one starts from a diagonal, and pays for a matrix from a
sample of the rows when progress is slow (Byrd, Chin, Neveitt and Nocedal, 2011). A matrix too large for the memory
budget is kept as diagonal blocks, and one that would never repay its cost is not made. Either is refined by L-BFGS, or
by products with the Hessian itself.
"""

import dataclasses
import math
from typing import Any, NamedTuple

from sgdjax._jax import tuning
from sgdjax.base.values import stored_as
from sgdjax.newton import spectrum
from sgdjax.newton.backend import Array, get_namespace, join_blocks, split_blocks, zero_nonfinite
from sgdjax.newton.hessian import NULL_CURVATURE_POWER, HessianApproximation, LbfgsMemory
from sgdjax.newton.kernels import MAX_BLOCK_SIZE, RowSample
from sgdjax.newton.measurement import Measurement, Statistics
from sgdjax.newton.objective import FlatObjective, Point

_MAX_BLOCK_WIDTH = 2048 + 1  # parameters, with a bias
_MAX_DENSE_SIZE = 2**24  # of all blocks together
_MAX_COST = 1000  # of a matrix, in passes
_MAX_COST_IN_A_TEST = 100  # a test may spend so much on a matrix, since that shows a saddle best
_MAX_CHEAP_WORK = 5e7  # multiply-adds: about a millisecond
_MAX_EXACT_NONSMOOTH_SIZE = 256  # a sample would miss the few rows at a kink, and all rows cost some 10 passes
_PRODUCT_SPEED = 24  # multiply-adds of a matrix product in the time that a pass takes to read one number
_EIGH_WORK = 10  # times the cube of the size
_AUTODIFF_WORK = 3  # the cost of a Hessian over that of a Gram matrix
_MIN_OBSERVED_PASSES = 3  # that show how fast a linear model converges without a matrix
_SLOWDOWN_FACTOR = 3  # the early convergence rate overestimates the asymptotic one
_TARGET_REDUCTION = 1e-8  # relative to the loss; that rate is extrapolated down to it
_MAX_BLOCK_ROWS = 4096
_MIN_SAMPLE_ROWS = 4000
_SAMPLE_ROWS_PER_PARAMETER = 8
_GRADIENT_SAMPLE_ROWS = 512
_MAX_DOUBLINGS = 10  # of the first sample
_MIN_SLOW_RATIO = 0.1
_MAX_SLOW_RATIO = 0.4
_BREAK_EVEN_RATIO = 0.01  # a matrix is not worth its cost while iterations of that cost shrink the decrement so much
_LARGE_RESIDUAL_RATIO = 0.02  # a step that reduces a sum of squares by less asks for the whole Hessian
_LBFGS_PAIRS = 32
_FEW_LBFGS_PAIRS = 8
_MAX_SIZE_FOR_MANY_PAIRS = 10**5
_NEGLIGIBLE_FISHER_WEIGHT = 0.05  # times 1 / Q
_MIN_VISIBLE_ROUNDINGS = 1000
_MAX_SECANT_CORRECTION = 4
_MAX_LINEAR_STEP = 16  # times the length of the parameters, along a direction with a slope and no curvature
_RELATIVE_STEP_LENGTH = 0.2  # times √Q: the length of a step that moves a parameter by its own size
_NULL_SLOPE_ROUNDINGS = 2  # of the rows' gradients, below which a direction without curvature has no slope either


@stored_as("hessian lbfgs fisher_weight step step_curvature has_large_residuals count measured_at gradient_norm")
class CurvatureState(NamedTuple):
    hessian: HessianApproximation
    lbfgs: LbfgsMemory | None
    fisher_weight: Array
    step: Array  # the last accepted one
    step_curvature: Array
    has_large_residuals: Array
    measurement_count: Array  # of the best kind that the size allows
    measured_at: Array  # the number of passes at the last measurement
    gradient_norm: Array  # then, in scaled coordinates


@dataclasses.dataclass(frozen=True)
class CurvaturePolicy:
    """It is fixed by the shapes of a problem alone."""

    width: int  # of the matrix's blocks, or 0 if there is only ever a diagonal
    is_exact: bool  # whether the whole Hessian of all rows is cheap enough for every point
    is_cheap: bool  # whether iterations cost so little that they go on to the last digit
    is_nonsmooth: bool  # if so, the Hessian changes with every step
    lbfgs_capacity: int
    block_rows: int
    max_blocks: int
    first_blocks: int
    cost: float  # of the first matrix, in passes
    slow_ratio: float  # an iteration that leaves more of the Newton decrement is slow

    @classmethod
    def from_objective(cls, objective: FlatObjective, is_diagonal: bool = False) -> "CurvaturePolicy":
        summands: Any = objective.loss.summands
        table = objective.loss.dataset
        is_linear = summands.is_linear
        is_nonsmooth = summands.is_nonsmooth
        rows = table.batching.row_count
        is_sparse = table.matrix.is_sparse
        output_count = summands.output_count if objective.loss.has_output_rows else 1
        rank_per_row = summands.function.outputs.size if summands.is_least_squares else 1
        size = objective.size // output_count
        max_width = max(min(_MAX_BLOCK_WIDTH, _MAX_DENSE_SIZE // objective.size), 1)
        width = math.ceil(size / math.ceil(size / max_width))
        is_whole = width == objective.size and objective.has_all_rows
        is_cheap = is_whole and rows * rank_per_row * size**2 + _EIGH_WORK * size**3 <= _MAX_CHEAP_WORK
        is_exact = is_cheap or (is_whole and is_nonsmooth and size <= _MAX_EXACT_NONSMOOTH_SIZE)

        sample_rows = rows if is_nonsmooth else min(max(_MIN_SAMPLE_ROWS, _SAMPLE_ROWS_PER_PARAMETER * width), rows)
        work = sample_rows / rows * (width if is_linear else _AUTODIFF_WORK * size) + _EIGH_WORK * width**2 / rows
        cost = work / _PRODUCT_SPEED
        if width < size and is_sparse:  # a pass reads only the non-zeros
            cost *= rows * size / table.matrix.get_values(table.data[0]).size
        if is_diagonal or (width < size and cost > _MAX_COST):
            width = 0
            sample_rows = (
                rows if is_nonsmooth or is_sparse else _MIN_SAMPLE_ROWS if is_linear else _GRADIENT_SAMPLE_ROWS
            )
        row_size = max(size * rank_per_row, output_count) if width or not is_sparse else 1
        max_block_rows = min(rows, _MAX_BLOCK_ROWS, max(MAX_BLOCK_SIZE // row_size, 1))
        max_blocks = (
            1 if is_cheap else -(-rows // min(max_block_rows, tuning.choose_chunk_size(summands.activation_count)))
        )
        block_rows = -(-rows // max_blocks)

        is_exact |= objective.has_exact_hessian
        is_quasi_newton = objective.penalty.is_smooth and not is_nonsmooth and not objective.has_exact_hessian
        is_quasi_newton &= not (is_exact and (is_linear or summands.is_least_squares))
        return cls(
            width=width,
            is_exact=is_exact,
            is_cheap=objective.has_all_rows
            and (is_exact or (is_linear and rows * objective.size**2 <= _MAX_CHEAP_WORK)),
            is_nonsmooth=is_nonsmooth,
            lbfgs_capacity=is_quasi_newton
            * (_LBFGS_PAIRS if objective.size <= _MAX_SIZE_FOR_MANY_PAIRS else _FEW_LBFGS_PAIRS),
            block_rows=block_rows,
            max_blocks=max_blocks,
            first_blocks=min(max_blocks, -(-sample_rows // block_rows)),
            cost=cost,
            slow_ratio=min(max(_BREAK_EVEN_RATIO ** (1 / cost), _MIN_SLOW_RATIO), _MAX_SLOW_RATIO)
            if width
            else _MIN_SLOW_RATIO,
        )

    def create_state(self, objective: FlatObjective, x: Array) -> CurvatureState:
        xp = objective.xp
        zero = xp.zeros((), x.dtype)
        hessian = HessianApproximation.create_empty(x, self.width, not objective.loss.summands.is_least_squares)
        lbfgs = LbfgsMemory.create_empty(x, self.lbfgs_capacity) if self.lbfgs_capacity else None
        return CurvatureState(hessian, lbfgs, zero, xp.zeros_like(x), zero, xp.asarray(False), xp.int32(0), zero, zero)

    def needs_products(self, state: CurvatureState) -> Array:
        """Whether the approximation is too rough to be the model, and can only precondition the Hessian's products."""
        hessian = state.hessian
        return (not self.lbfgs_capacity) & (~hessian.is_dense | (self.is_nonsmooth or not hessian.is_single_block))

    def _count_blocks(self, measurement_count: Array) -> Array:
        xp = get_namespace(measurement_count)
        doublings = xp.minimum(xp.maximum(measurement_count, 0), _MAX_DOUBLINGS)
        return xp.minimum(self.first_blocks << doublings, self.max_blocks).astype(xp.int32)

    def get_sampled_fraction(self, state: CurvatureState) -> Array:
        """Of the rows, in the last matrix."""
        return self._count_blocks(state.measurement_count - 1).astype(state.measured_at.dtype) / self.max_blocks

    def record_step(
        self, objective: FlatObjective, state: CurvatureState, old: Point, new: Point, noise: Array
    ) -> CurvatureState:
        """After an accepted step. `noise` is the rounding error of the loss."""
        xp = objective.xp
        lbfgs = state.lbfgs
        step = new.x - old.x
        change = new.gradient - old.gradient
        reduction = old.loss - new.loss
        curvature = xp.vdot(step, change)
        if lbfgs is not None:
            is_informative = curvature > objective.eps * xp.vdot(abs(step), abs(change))
            if not self.is_exact:
                # A secant shows the mean curvature over the step. The cubic through both ends shows that at the new
                # point (Zhang, Deng and Chen, 1999).
                excess = 6 * reduction + 3 * xp.vdot(new.gradient + old.gradient, step)
                correction = xp.clip(1 + excess / curvature, 1 / _MAX_SECANT_CORRECTION, _MAX_SECANT_CORRECTION)
                change = change * xp.where(curvature > _MIN_VISIBLE_ROUNDINGS * noise, correction, 1)
            lbfgs = xp.compute_if(is_informative, lambda: state.lbfgs.add_pair(step, change), lbfgs)  # type: ignore[union-attr]
        if (ridge := objective.penalty.l2) is not None:
            curvature = curvature - xp.vdot(step, ridge * step)
        has_large_residuals = reduction < _LARGE_RESIDUAL_RATIO * abs(old.loss)
        return state._replace(lbfgs=lbfgs, step=step, step_curvature=curvature, has_large_residuals=has_large_residuals)

    def update(
        self, objective: FlatObjective, state: CurvatureState, request: "UpdateRequest"
    ) -> tuple[CurvatureState, Array]:
        """Measures again for a test, or if progress is slow and has cost as much. It also returns the pass count."""
        xp = objective.xp
        point = request.point
        is_for_test = request.is_for_test
        is_first = state.measured_at == 0
        unchanged = (state, request.passes)

        def measure(is_dense: bool) -> tuple[CurvatureState, Array]:
            blocks = self._count_blocks(state.measurement_count * is_dense)
            new = self._measure(objective, state, request, blocks, is_dense)
            passes = request.passes + blocks.astype(point.x.dtype) / self.max_blocks
            new = new._replace(
                measurement_count=state.measurement_count + (is_dense or not self.width), measured_at=passes
            )
            return new if self.is_exact else new._replace(gradient_norm=compute_gradient_norm(new.hessian)), passes

        def compute_gradient_norm(hessian: HessianApproximation) -> Array:
            gradient = objective.penalty.compute_projected_gradient(point.x, point.gradient, hessian.scale)
            return xp.norm(gradient / hessian.scale)

        if self.is_exact:
            return xp.compute_if(is_first | request.has_moved | is_for_test, lambda: measure(True), unchanged)
        is_linear = objective.loss.summands.is_linear
        spent = request.passes - state.measured_at
        is_cost_amortized = spent >= (math.ceil(self.cost) if self.width else state.measured_at)
        if self.width and is_linear:
            # Its matrix stays good for long, so it is enough that going on at this rate would cost as much.
            norm = compute_gradient_norm(state.hessian)
            done = xp.log(state.gradient_norm / norm)
            remaining = xp.log(norm / xp.sqrt(_TARGET_REDUCTION * abs(point.loss)))
            is_cost_amortized = is_cost_amortized | (spent >= _MIN_OBSERVED_PASSES) & (
                _SLOWDOWN_FACTOR * spent * remaining >= self.cost * done
            )
        is_due = request.has_moved & request.is_slow & is_cost_amortized & (spent >= xp.floor(state.measured_at / 2))
        if not self.width or self.cost <= 1:
            return xp.compute_if(is_first | is_due | is_for_test, lambda: measure(self.width > 0), unchanged)
        is_due = is_due | is_for_test & (state.hessian.is_dense | (not is_linear and self.cost <= _MAX_COST_IN_A_TEST))
        result = xp.compute_if((is_first | is_for_test) & ~is_due, lambda: measure(False), unchanged)
        return xp.compute_if(is_due, lambda: measure(True), result)

    def _measure(
        self,
        objective: FlatObjective,
        state: CurvatureState,
        request: "UpdateRequest",
        block_count: Array,
        is_dense: bool,
    ) -> CurvatureState:
        xp = objective.xp
        point = request.point
        hessian = state.hessian
        sample = None if self.max_blocks == 1 else RowSample(request.key, block_count, self.block_rows)
        uses_gauss_newton = ~(state.has_large_residuals | request.is_for_test)
        measurement = Measurement(
            objective, point, sample, state.step, state.step_curvature, request.is_for_test, uses_gauss_newton
        )
        is_complete = (block_count == self.max_blocks) & objective.has_all_rows | objective.has_exact_hessian
        ridge = xp.zeros_like(point.x) if objective.penalty.l2 is None else objective.penalty.l2
        statistics = Statistics(state.fisher_weight, hessian.gradient_rms, hessian.has_shift)
        if is_dense:
            matrix, statistics = self._measure_spectrum(measurement, hessian, statistics, ridge, request.start)
            hessian = _from_spectrum(objective, point, matrix, hessian, statistics.gradient_rms, is_complete)
        else:
            root_diagonal, equalised, statistics = measurement.measure_diagonal(statistics)
            root_diagonal, equalised = (xp.hypot(root, xp.sqrt(ridge)) for root in (root_diagonal, equalised))
            hessian = hessian._replace(scale=spectrum.compute_scale(equalised), root_diagonal=root_diagonal)
        rms = statistics.gradient_rms
        lbfgs = state.lbfgs
        if lbfgs is not None and is_dense and hessian.is_single_block:  # a whole, true Hessian needs no correction
            is_corrected = statistics.fisher_weight * abs(point.loss) >= _NEGLIGIBLE_FISHER_WEIGHT
            lbfgs = lbfgs._replace(pair_count=lbfgs.pair_count * is_corrected)
        is_rms_unknown = (~is_complete & (rms == 0)) | ~xp.isfinite(rms)
        hessian = hessian._replace(gradient_rms=xp.where(is_rms_unknown, -1, rms), has_shift=statistics.has_shift)
        return state._replace(hessian=hessian, lbfgs=lbfgs, fisher_weight=statistics.fisher_weight)

    def _measure_spectrum(
        self, measurement: Measurement, old: HessianApproximation, statistics: Statistics, ridge: Array, start: Array
    ) -> tuple[spectrum.Spectrum, Statistics]:
        objective: Any = measurement.objective
        xp = objective.xp
        (x, _, gradient) = measurement.point
        loss_unit = measurement.loss_unit
        guess = xp.maximum(old.root_diagonal, abs(gradient) / loss_unit)
        # Far from a minimiser, a parameter with little effect must still not move by many times its own size.
        sizes = xp.maximum(abs(start), abs(x))
        limits_relative_step = self.is_exact & ~old.is_convex & ~measurement.is_for_test
        min_scale = xp.where(limits_relative_step & (start != 0), _RELATIVE_STEP_LENGTH * loss_unit / sizes, 0)

        def choose_scale(root_diagonal: Array) -> Array:
            # Where there is a slope and no curvature, the scale is that of a loss that turns within that size.
            linear_scale = xp.where(
                join_blocks(root_diagonal, x.shape) > 0, 0, zero_nonfinite(xp.sqrt(abs(gradient) / sizes))
            )
            bounds = old.scale * limits_relative_step, xp.maximum(min_scale, linear_scale)
            return spectrum.compute_scale(root_diagonal, *(split_blocks(bound, self.width) for bound in bounds))

        def measure(basis: Array, is_first: Array, statistics: Statistics) -> tuple[Array, Statistics]:
            if objective.has_exact_hessian:
                return objective.get_exact_hessian(x, basis)
            return measurement.measure_matrix(basis, is_first, statistics)

        unit = split_blocks(xp.where((guess > 0) & xp.isfinite(guess), guess, 1), self.width, 1)
        eps = float(xp.finfo(x.dtype).eps)
        return spectrum.compute_spectrum(measure, statistics, split_blocks(ridge, self.width), unit, eps, choose_scale)


class UpdateRequest(NamedTuple):
    """What decides whether and how the curvature is measured in one iteration."""

    point: Point
    start: Array  # of the search, which shows what sizes the parameters are meant to have
    passes: Array
    key: Array
    has_moved: Array
    is_slow: Array
    is_for_test: Array


def _from_spectrum(
    objective: FlatObjective,
    point: Point,
    matrix: spectrum.Spectrum,
    old: HessianApproximation,
    rms: Array,
    is_complete: Array,
) -> HessianApproximation:
    """Reflects negative eigenvalues (Greenstadt, 1967), and marks the directions that have no effect."""
    xp = objective.xp
    (x, loss, gradient) = point
    eps = float(xp.finfo(x.dtype).eps)
    values = abs(matrix.values)
    scale = join_blocks(matrix.scale, x.shape)
    root_diagonal = join_blocks(matrix.root_diagonal, x.shape)
    largest = values.max(1, keepdims=True)
    largest = xp.where(largest > 0, largest, 1)
    floor = spectrum.get_resolution(eps) * largest
    is_flat = values < floor
    is_indefinite = matrix.values.min() < -(eps**0.5) * largest.max()
    hessian = old._replace(scale=scale, vectors=matrix.vectors, root_diagonal=root_diagonal, is_dense=xp.asarray(True))

    def compute_negative_direction() -> Array:
        is_least = xp.arange(values.size).reshape(values.shape) == matrix.values.argmin()
        return hessian.from_eigenbasis(xp.where(is_least, 1 / xp.sqrt(values), 0)) / scale

    def replace_flat_values() -> tuple[Array, Array]:
        slopes = abs(hessian.to_eigenbasis(gradient / scale))
        row_slopes = xp.where((rms > 0) & xp.isfinite(rms), rms, root_diagonal * xp.sqrt(abs(loss)))
        row_slopes = hessian._replace(vectors=abs(matrix.vectors)).to_eigenbasis(row_slopes / scale)
        is_null = (
            is_flat & is_complete & (slopes <= _NULL_SLOPE_ROUNDINGS * eps * row_slopes + eps**0.5 * xp.norm(slopes))
        )
        # A slope with no curvature is followed as far as the trust region allows.
        linear_values = xp.maximum(
            slopes / (_MAX_LINEAR_STEP * hessian.compute_length(x)), xp.finfo(x.dtype).tiny / eps
        )
        # What a sample does not see may still be in the data, so it gets the diagonal's curvature. A null direction
        # gets enough that rounding errors cannot drive a step along it, and little enough that L1 can.
        flat_values = xp.where(is_complete, xp.fmin(linear_values, floor), 1)
        null_value = spectrum.get_resolution(eps ** (NULL_CURVATURE_POWER / 2))
        return xp.where(is_null, null_value, xp.where(is_flat, flat_values, values)), is_null

    negative_direction = xp.compute_if(is_indefinite, compute_negative_direction, xp.zeros_like(x))
    values, is_null = xp.compute_if(is_flat.any(), replace_flat_values, (values, is_flat))
    return hessian._replace(
        values=values,
        is_null=is_null,
        is_convex=old.is_convex & ~is_indefinite,
        negative_direction=negative_direction,
        is_accurate=(is_complete | ~is_flat.any()) & hessian.is_single_block,
    )
