"""Minimises the quadratic model under the penalty or the constraint."""

import functools
from typing import Any, NamedTuple

from sgdjax.newton import linear_kernels
from sgdjax.newton.backend import NUMPY, Array, LinearMap, get_namespace
from sgdjax.newton.hessian import PreconditionerFactory, factorize_face
from sgdjax.newton.model import LinearSolution, QuadraticModel
from sgdjax.newton.objective import FlatObjective

_MAX_FACES = 100  # that one solve visits, if its products read no data
_MAX_STALLED_FACES = 16
_STALLED_REDUCTION = 1 / 16  # times a negligible reduction
_PRODUCT_OVERRUN = 10  # times its budget of products, which a solve may spend to reach a useful end
_MAX_DENSITY = 2  # non-zeros over the rank, above which a solve starts from 0
_MIN_RELEASED, _MIN_RELEASED_NEAR_RANK = 16, 4  # parameters at a time
_MAX_PROJECTIONS = 3  # trials of a projected search
_MAX_MULTIPLIER_STEPS = 30
_SMALL_DIVISOR = 4  # a small face is solved in arrays that are at least this many times smaller


class ModelStep(NamedTuple):
    """The minimiser of a model."""

    x: Array
    reduction: Array  # of the damped model
    quadratic_form: Array  # s (B + damping S²) s
    is_solved: Array  # false if the solver ran out of work first
    passes: Array
    negative_direction: Array  # a step whose curvature is −1, or 0 if none was met


def solve_subproblem(model: QuadraticModel, damping: Array, factor: Array, max_rank: int | None) -> ModelStep:
    """`factor` is L-BFGS's on the inverse Hessian. `max_rank` bounds the Hessian's, if that is below its size."""
    if model.penalty.is_smooth:
        return _solve_unconstrained(model, damping, factor)
    return (
        _solve_by_active_set(model, damping, max_rank)
        if model.penalty.radius is None
        else _solve_in_ball(model, damping)
    )


def _solve_unconstrained(model: QuadraticModel, damping: Array, factor: Array) -> ModelStep:
    xp = get_namespace(model.x)

    def create_step(step: Array, *rest: Array) -> ModelStep:
        quadratic_form = abs(xp.vdot(model.gradient, step))
        return ModelStep(model.x + step, quadratic_form / 2, quadratic_form, *rest)

    def solve_by_products() -> ModelStep:
        solution = model.solve_by_cg(model.multiply, model.solve, -model.gradient)
        passes = model.count_passes(solution.product_count)
        return create_step(solution.step, solution.is_solved, passes, solution.negative_direction)

    def solve(vector: Array) -> Array:
        return model.solve(vector, damping, factor)

    step = -(solve(model.gradient) if model.lbfgs is None else model.lbfgs.solve(solve, model.gradient))
    direct = create_step(step, xp.asarray(True), xp.zeros((), step.dtype), xp.zeros_like(step))
    return direct if model.compute_product is None else xp.compute_if(model.uses_products, solve_by_products, direct)


class _Face(NamedTuple):
    """The progress of an active-set solve."""

    step: Array
    image: Array
    reduction: Array
    stayed_free: Array  # the parameters that were free and met no bound
    is_blocked: Array  # whether any met one
    is_solved: Array
    visit_count: Array
    product_count: Array
    negative_direction: Array


def _solve_by_active_set(model: QuadraticModel, damping: Array, max_rank: int | None) -> ModelStep:
    """For L1 and Box: Newton's step among the free parameters, then a projected search (Moré and Toraldo, 1991).

    Parameters at 0 or at a bound are released only after a step that met no bound. So the solve is finite however
    ill-conditioned the model is (Lawson and Hanson, 1974).
    """
    x = model.x
    penalty = model.penalty
    scale = model.hessian.scale
    xp = get_namespace(model.x)
    zeros = xp.zeros_like(x)
    l1 = zeros if penalty.l1 is None else penalty.l1
    lower, upper = (-xp.inf, xp.inf) if penalty.lower is None else (penalty.lower, penalty.upper)
    min_step, max_step, step_to_zero = lower - x, upper - x, -x  # steps have more digits than points
    create_preconditioner = model.preconditioner_factory or model.hessian.create_preconditioner_factory()
    multiply = functools.partial(_multiply_damped, model, damping)

    def compute_slopes(face: _Face) -> tuple[Array, Array]:
        """The shortest subgradient of the model, and the active set."""
        step = face.step
        smooth_slope = model.gradient + face.image
        right = smooth_slope + xp.where(step >= step_to_zero, l1, -l1)
        left = smooth_slope + xp.where(step > step_to_zero, l1, -l1)
        slope = xp.where((right < 0) & (step < max_step), right, xp.where((left > 0) & (step > min_step), left, 0))
        return slope, (step <= min_step) | (step >= max_step) | ((step == step_to_zero) & (l1 > 0))

    def select_released(violations: Array, free_count: Array) -> Array:
        """A face at most doubles. Beyond the rank it is singular, and each step can then drop only one parameter."""
        if x.size <= _MIN_RELEASED:
            return violations > 0
        count = xp.maximum(free_count, _MIN_RELEASED)
        if max_rank is not None:
            count = xp.clip((max_rank - free_count) // 2, _MIN_RELEASED_NEAR_RANK, count)
        return (violations > 0) & (violations >= xp.sort(violations.ravel())[xp.maximum(x.size - count, 0)])

    def visit(face: _Face) -> _Face:
        slope, is_active = compute_slopes(face)
        is_violated = is_active & (slope != 0)
        is_released = xp.cond(
            face.is_blocked,
            lambda: face.stayed_free,
            lambda: select_released(xp.where(is_active, abs(slope) / scale, 0), (~is_active).sum()),
        )
        is_free = ~is_active | (is_violated & is_released)
        slope = xp.where(is_free, slope, 0)
        earlier_reduction = xp.maximum(face.reduction, 0)
        if model.create_subset_product is not None and is_free.sum() <= x.size // _SMALL_DIVISOR:
            solution = _solve_in_subset(model, damping, xp.flatnonzero(is_free), -slope, earlier_reduction)
        else:
            precondition = create_preconditioner(is_free, damping + zeros)
            solution = model.solve_by_cg(multiply, precondition, -slope, earlier_reduction)
        # L1 is linear only while each weight keeps its sign.
        is_positive = (face.step > step_to_zero) | ((face.step == step_to_zero) & (slope < 0))
        floor = xp.where((l1 > 0) & is_positive, xp.maximum(min_step, step_to_zero), min_step)
        ceiling = xp.where((l1 > 0) & ~is_positive, xp.minimum(max_step, step_to_zero), max_step)
        step, image, reduction, trial_count, met_bound = _search_projected(
            multiply, face.step, slope, solution, floor, ceiling
        )
        new = _Face(
            step=step,
            image=face.image + image,
            reduction=face.reduction + reduction,
            stayed_free=is_free & ~met_bound,
            is_blocked=met_bound.any(),
            is_solved=face.is_solved,
            visit_count=face.visit_count + 1,
            product_count=face.product_count + solution.product_count + trial_count,
            negative_direction=solution.negative_direction,
        )
        new_slope, is_newly_active = compute_slopes(new)
        is_optimal = ~new.is_blocked & ~(is_newly_active & (new_slope != 0)).any()
        tolerance = model.compute_tolerance(xp.maximum(new.reduction, 0))
        is_exhausted = (is_free | ~is_violated).all() & (-xp.vdot(slope, solution.step) <= 2 * tolerance)
        # Where L1 is weaker than the rounding of the gradient, faces alternate without end and reduce nothing.
        is_stalled = (new.visit_count >= _MAX_STALLED_FACES) & (new.reduction >= 0)
        is_stalled = is_stalled & (new.reduction <= _STALLED_REDUCTION * model.negligible_reduction)
        return new._replace(is_solved=(solution.is_solved & (is_optimal | is_exhausted)) | is_stalled)

    def is_unfinished(face: _Face) -> Array:
        # Stopping at a bound would waste the work, since the next solve would release the same parameters again.
        budget = model.max_products * xp.where(face.is_blocked | (face.reduction < 0), _PRODUCT_OVERRUN, 1)
        is_affordable = ~model.uses_products | (face.product_count < budget)
        return ~face.is_solved & is_affordable & (face.visit_count < _MAX_FACES + model.max_products)

    def start_from_zero() -> _Face:
        step = xp.where(l1 > 0, xp.clip(step_to_zero, min_step, max_step), 0)
        image = multiply(step)
        reduction = -xp.vdot(step, model.gradient + image / 2) - penalty.compute_l1_change(x, x + step)
        return empty._replace(step=step, image=image, reduction=reduction)

    false = xp.asarray(False)
    zero_count = xp.int32(0)
    empty = first = _Face(zeros, zeros, xp.zeros((), x.dtype), zeros > 0, false, false, zero_count, zero_count, zeros)
    if max_rank is not None and penalty.l1 is not None:
        # No minimiser needs more weights than the rank, and it is far quicker to add weights than to drop them.
        first = xp.compute_if(((x != 0) & (l1 > 0)).sum() > _MAX_DENSITY * max_rank, start_from_zero, empty)
    end = xp.while_loop(is_unfinished, visit, first)
    end = xp.select_tree(
        end.reduction >= 0, end, empty._replace(product_count=end.product_count, is_solved=end.is_solved)
    )
    trial = penalty.project(xp.where(end.step <= min_step, lower, xp.where(end.step >= max_step, upper, x + end.step)))
    quadratic_form = xp.vdot(end.step, end.image)
    passes = model.count_passes(end.product_count)
    return ModelStep(trial, end.reduction, quadratic_form, end.is_solved, passes, end.negative_direction)


def _multiply_damped(model: QuadraticModel, damping: Array, vector: Array) -> Array:
    scale = model.hessian.scale
    return model.multiply(vector) + damping * scale * (scale * vector)


def _solve_in_subset(
    model: QuadraticModel, damping: Array, indices: Array, residual: Array, earlier_reduction: Array
) -> LinearSolution:
    """Conjugate gradients on a face of few parameters. Only the last product reads the other columns."""
    subset = model.select_parameters(indices)
    multiply = functools.partial(_multiply_damped, subset, damping)
    precondition = subset.hessian.create_preconditioner_factory()(True, damping)
    solution = subset.solve_by_cg(multiply, precondition, residual[:, indices], earlier_reduction)
    step, negative_direction = (
        NUMPY.set_at(0 * residual, (slice(None), indices), part)
        for part in (solution.step, solution.negative_direction)
    )
    return solution._replace(
        step=step, image=_multiply_damped(model, damping, step), negative_direction=negative_direction
    )


def _search_projected(
    multiply: LinearMap, start: Array, slope: Array, solution: LinearSolution, floor: Array, ceiling: Array
) -> tuple[Array, Array, Array, Array, Array]:
    """Follows `solution.step` to the first bound, or past it and projected if that reduces the model more.

    It returns the point, B times the move, the reduction, the number of products, and which parameters met a bound.
    """
    xp = get_namespace(start)
    direction = solution.step
    bound = xp.where(direction > 0, ceiling, floor)
    breakpoints = xp.where(direction != 0, (bound - start) / direction, xp.inf)
    first = xp.minimum(breakpoints.min(), 1)
    nearest = xp.minimum(xp.where(breakpoints > 0, breakpoints, 1).min(), 1)

    def try_length(carry: Any) -> Any:
        count, best = carry
        length = nearest ** (count.astype(nearest.dtype) / _MAX_PROJECTIONS)
        move = xp.where(breakpoints <= length, bound - start, length * direction)
        image = multiply(move)
        reduction = -xp.vdot(move, slope + image / 2)
        return count + 1, xp.select_tree(reduction > best[2], (length, image, reduction), best)

    def is_unfinished(carry: Any) -> Array:
        return (first < 1) & (carry[1][0] == first) & (carry[0] < xp.where(nearest < 1, _MAX_PROJECTIONS, 1))

    image = first * solution.image
    at_first_bound = first, image, -xp.vdot(first * direction, slope + image / 2)
    count, (length, image, reduction) = xp.while_loop(is_unfinished, try_length, (xp.int32(0), at_first_bound))
    met_bound = breakpoints <= length
    step = xp.where(met_bound, bound, xp.minimum(xp.maximum(start + length * direction, floor), ceiling))
    return step, image, reduction, count, met_bound


def _solve_in_ball(model: QuadraticModel, damping: Array) -> ModelStep:
    """Newton's method on the Lagrange multiplier (Moré and Sorensen, 1983)."""
    x = model.x
    penalty = model.penalty
    scale = model.hessian.scale
    xp = get_namespace(model.x)
    radius = penalty.radius
    in_ball = penalty.in_ball
    offset = penalty.compute_ball_offset(x)
    slack = penalty.compute_ball_slack(x)
    create_preconditioner = model.hessian.create_preconditioner_factory()

    def improve(carry: Any) -> Any:
        count, multiplier, _, old = carry
        extra = damping + xp.where(in_ball, multiplier / scale / scale, 0)

        def multiply(vector: Array) -> Array:
            return model.multiply(vector) + extra * scale * (scale * vector)

        precondition = create_preconditioner(xp.ones(x.shape, bool), extra)
        newton = model.solve_by_cg(multiply, precondition, -(model.gradient + multiplier * offset))
        distance = xp.norm(offset + in_ball * newton.step)
        is_binding = (distance > radius) | (multiplier > 0)
        normal = xp.where(is_binding, (offset + in_ball * newton.step) / distance, 0)
        sensitivity = model.solve_by_cg(multiply, precondition, normal)
        change = xp.where(is_binding, (distance / radius - 1) / xp.vdot(normal, sensitivity.step), 0)
        change = xp.maximum(change, -multiplier)
        # The last change of the multiplier is applied to first order, which needs no further solve.
        step = newton.step - change * distance * sensitivity.step
        quadratic_form = xp.vdot(step, newton.image - change * distance * sensitivity.image)
        is_settled = abs(distance / radius - 1) * is_binding <= xp.finfo(x.dtype).eps ** 0.5
        new_offset = offset + in_ball * step
        trial = x + step + xp.where(multiplier + change > 0, radius / xp.norm(new_offset) - 1, 0) * new_offset
        new = ModelStep(
            x=penalty.project(trial),
            reduction=(quadratic_form + multiplier * radius * radius * slack * (2 - slack)) / 2,
            quadratic_form=quadratic_form - multiplier * xp.vdot(step, in_ball * step),
            is_solved=is_settled & newton.is_solved,
            passes=old.passes + model.count_passes(newton.product_count + sensitivity.product_count),
            negative_direction=newton.negative_direction,
        )
        return count + 1, multiplier + change, is_settled, new

    zero = xp.zeros((), x.dtype)
    false = xp.asarray(False)
    multiplier = penalty.estimate_ball_multiplier(x, model.gradient, scale)
    start = 0, multiplier, false, ModelStep(x, zero, zero, false, zero, xp.zeros_like(x))
    return xp.while_loop(lambda carry: ~carry[2] & (carry[0] < _MAX_MULTIPLIER_STEPS), improve, start)[3]


_MAX_RANK = 2048
_SPARE_WEIGHTS = 32  # beyond the rank, on their way in or out


def choose_capacity(objective: FlatObjective, max_rank: int | None) -> int:
    """The most weights in a working set, or 0 if the problem does not suit one."""
    summands: Any = objective.loss.summands
    if max_rank is None or max_rank > _MAX_RANK or objective.penalty.l1 is None or summands.matrix.is_sparse:
        return 0
    return 0 if summands.output_count > 1 or summands.is_nonsmooth else min(max_rank + _SPARE_WEIGHTS, objective.size)


def create_preconditioner_factory(
    objective: FlatObjective, x: Array, scale: Array, capacity: int
) -> PreconditionerFactory:
    """Any free weights beyond the `capacity` get the diagonal."""
    xp = objective.xp
    small_size = -(-capacity // _SMALL_DIVISOR)

    def create_preconditioner(is_free: Array, extra: Array) -> LinearMap:
        indices = xp.argsort(~is_free[0], stable=True)[:capacity]
        is_small = is_free.sum() <= small_size

        def factorize(size: int) -> Array:
            matrix = objective.call_kernel(linear_kernels.compute_subset_hessian, x, indices[:size], scale)
            return factorize_face(matrix[None], is_free[:, indices[:size]], extra[:, indices[:size]], xp.inf)

        def compute_factor(size: int, is_used: Array) -> Array:
            return xp.compute_if(is_used, lambda: factorize(size), xp.zeros((1, size, size), x.dtype))

        small_factor = compute_factor(small_size, is_small)
        large_factor = compute_factor(capacity, ~is_small)

        def solve(factor: Array, vector: Array) -> Array:
            index = slice(None), indices[: factor.shape[1]]
            return xp.set_at(vector / (1 + extra), index, xp.solve_cholesky(factor, vector[index]))

        def precondition(vector: Array) -> Array:
            vector = xp.where(is_free, vector / scale, 0)
            return xp.cond(is_small, lambda: solve(small_factor, vector), lambda: solve(large_factor, vector)) / scale

        return precondition

    return create_preconditioner
