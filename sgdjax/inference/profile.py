"""Profile-likelihood intervals.

The profile P(t) of a parameter is the least loss over the others while that one equals t. Each end of the interval is
a root of √(P(t) − Q*) − √threshold. That function is nearly linear, and its slope follows from the gradient, so
Newton's method needs few points. It uses the kernels of the fit, on the host.
"""

import dataclasses
import math
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from sgdjax._jax.placement import with_host_preference
from sgdjax.base import pytrees
from sgdjax.base.distributions import compute_t_quantile
from sgdjax.base.pytrees import PyTree
from sgdjax.data.arrays import count_rows
from sgdjax.inference.fit_statistics import count_outputs, sum_weights
from sgdjax.inference.moments import ObjectiveAtPoint
from sgdjax.inference.report import Errors
from sgdjax.inference.uncertainty import require_smooth, resolve_errors
from sgdjax.newton.backend import NUMPY
from sgdjax.newton.objective import FlatObjective
from sgdjax.newton.solver import Solver
from sgdjax.objectives.forms import LeastSquares, Loss, TableLoss, split_penalties
from sgdjax.runs.data_loading import prepare_full_problem
from sgdjax.runs.precision import ArrayType, convert_leaves, get_result_type, prepare_in_float64

_TOLERANCE = 1e-6  # on the profile, relative to the threshold
_ROOT_TOLERANCE = 1e-3  # relative; Newton's next step squares it
_MAX_POINTS = 100  # for one end
_MAX_GROWTH = 4  # of the distance from the estimate, from one point to the next
_MAX_DISTANCE = 1e9  # times the first distance
_MAX_NEWTON_STEPS = 10
_MAX_SOLVER_EPOCHS = 200
_MAX_START_EXCESS = 0.25  # of the threshold, by which `params` may be above the minimum


@with_host_preference
def compute_profile_interval(
    loss: Loss, params: PyTree, data: PyTree, *, level: float = 0.95, errors: Errors | None = None
) -> tuple[PyTree, PyTree]:
    """Computes each parameter's profile-likelihood interval, which unlike `Uncertainty.interval` may be asymmetric.

    The interval holds the values t at which the profile P(t), the least Q with that parameter fixed at t, satisfies
    2 N (P − Q*) ≤ χ²₁(level), as in MINOS. With `RESIDUAL` errors and ν degrees of freedom, the condition is
    P / Q* − 1 ≤ F(level; 1, ν) / ν, as in lmfit's `conf_interval`. It needs an eager call, and data in memory.

    Args:
        loss: A negative log-likelihood or a `LeastSquares` objective. It may have a `Box`, but no other penalty.
        params: The minimiser.
        data: The data of the fit.
        level: The confidence level.
        errors: `Errors.RESIDUAL`, the default for `LeastSquares`, or `Errors.LIKELIHOOD`, the default otherwise.

    Returns:
        The lower and the upper ends, both shaped like `params`. An end is a bound of the `Box` if the profile stays
        below the threshold up to there, and is infinite if it never reaches the threshold.

    Raises:
        ValueError: If the objective has a penalty, or if `params` is not a minimiser.

    >>> counts = np.array([1.0, 0.0, 2.0])
    >>> ends = sgdjax.compute_profile_interval(lambda rate, y: rate - y * jnp.log(rate), 1.0, counts)
    >>> [round(float(end), 3) for end in ends]
    [0.249, 2.593]
    """
    form = split_penalties(loss)[0]
    errors = errors or (Errors.RESIDUAL if isinstance(form, LeastSquares) else Errors.LIKELIHOOD)
    if resolve_errors(form, errors, None) is Errors.ROBUST:
        raise ValueError("A profile needs a likelihood. Pass errors=Errors.LIKELIHOOD or Errors.RESIDUAL.")

    def prepare_problem(data: PyTree, is_promoted: bool) -> PyTree:
        return prepare_full_problem(loss, params, data, None, is_promoted, in_blocks=True)

    (problem, model, blocks), precision = prepare_in_float64(prepare_problem, data, (loss, params))
    if blocks is not None or pytrees.will_be_traced(problem, model):
        raise ValueError("compute_profile_interval needs an eager call, outside jit and vmap, and data in memory.")
    if any(term is not None for term in (problem.penalty.l1, problem.penalty.l2, problem.penalty.radius)):
        raise ValueError("A penalised loss is no likelihood, so it has no profile interval. Keep only a Box.")
    input_leaves = problem.layout.select_trained(jax.tree.leaves(params))
    array_types = [get_result_type([each]) for each in map(ArrayType.from_leaf, input_leaves, problem.layout.dtypes)]
    with precision.activate():
        require_smooth(problem, model.params)
        row_count = total_weight = count_rows(
            problem.source.row_spec if isinstance(form, TableLoss) else problem.dataset.data
        )
        if form.accepts_weights and len(problem.source.row_spec) == 3:
            row_count = int(np.count_nonzero(problem.dataset.data[2]))
            total_weight = sum_weights(data).total
        problem = replace(problem.with_derivative_order(2), layout=problem.layout.without_frozen)
        objective = FlatObjective.from_problem(problem.pad_for_solver(model.params), model.params, NUMPY, False)
        profile = _Profile.from_objective(objective)
        start = profile.evaluate(objective.penalty.project(objective.pack(model.params))[0])
        if errors is Errors.RESIDUAL:
            freedom = row_count * count_outputs(objective) - profile.compute_rank(start)
            if freedom < 1:
                raise ValueError(f"{row_count} rows leave no degrees of freedom. Pass more rows, or fix a parameter.")
            threshold = start.loss * compute_t_quantile(level, freedom) ** 2 / freedom
        else:
            threshold = compute_t_quantile(level, np.inf) ** 2 / (1 if profile.is_gauss_newton else 2) / total_weight
        profile = replace(profile, threshold=float(threshold))
        best = profile.minimize(start, None)
        if not start.loss - best.loss <= _MAX_START_EXCESS * threshold + objective.tolerance * abs(best.loss):
            raise ValueError("These parameters are not at a minimiser. Pass the .params of a fit to the same data.")
        ends = [[profile.find_end(best, index, sign) for index in range(objective.size)] for sign in (-1, 1)]
    lower, upper = (convert_leaves(objective.loss.unpack(np.array([row])), array_types) for row in ends)
    return lower, upper


class _Sample(NamedTuple):
    x: np.ndarray
    loss: float
    gradient: np.ndarray
    hessian: np.ndarray


@dataclasses.dataclass(frozen=True)
class _Profile:
    objective: FlatObjective
    lower: np.ndarray
    upper: np.ndarray
    is_gauss_newton: bool
    threshold: float = 0.0  # the rise of the profile at an end

    @classmethod
    def from_objective(cls, objective: FlatObjective) -> "_Profile":
        penalty = objective.penalty
        infinity = np.full((1, objective.size), np.inf, objective.loss.dtype)
        lower, upper = (-infinity, infinity) if penalty.lower is None else (penalty.lower, penalty.upper)
        return cls(objective, lower[0], upper[0], objective.loss.summands.is_least_squares)

    def evaluate(self, x: np.ndarray) -> _Sample:
        x = np.clip(x, self.lower, self.upper).astype(self.objective.loss.dtype)
        point = self.objective.evaluate_trial(x[None])
        identity = np.eye(len(x), dtype=x.dtype)
        if not np.isfinite(point.loss):
            return _Sample(x, np.inf, point.gradient[0], np.nan * identity)
        at_point = ObjectiveAtPoint(self.objective, x[None], self.objective.precision, self.is_gauss_newton, True)
        return _Sample(x, float(point.loss), point.gradient[0], at_point.compute_second_moments(x[None], identity)[0])

    def compute_rank(self, sample: _Sample) -> int:
        scale = np.sqrt(abs(sample.hessian.diagonal()))
        factors = np.where((self.lower < self.upper) & (scale > 0), 1 / scale, 0)
        return int(np.linalg.matrix_rank(np.nan_to_num(factors[:, None] * sample.hessian * factors), hermitian=True))

    def _solve_free(self, sample: _Sample, index: int | None, vector: np.ndarray) -> np.ndarray:
        """H⁻¹ vector among the parameters other than `index` that no bound holds. NaN unless H is positive definite."""
        x, _, gradient, hessian = sample
        is_free = ~(((x <= self.lower) & (gradient >= 0)) | ((x >= self.upper) & (gradient <= 0)))
        is_free &= np.arange(len(x)) != index
        inverse_factor = np.linalg.inv(NUMPY.cholesky(hessian[is_free][:, is_free]))
        solution = np.zeros_like(x)
        solution[is_free] = inverse_factor.T @ (inverse_factor @ vector[is_free])
        return solution

    def minimize(self, sample: _Sample, index: int | None) -> _Sample:
        """Over all parameters but `index`. Plain Newton steps suffice near the minimiser, and else the solver runs."""
        for _ in range(_MAX_NEWTON_STEPS):
            step = self._solve_free(sample, index, sample.gradient)
            if sample.gradient @ step <= _TOLERANCE * self.threshold + self.objective.eps * abs(sample.loss):
                return sample
            if not np.isfinite(step).all() or not (trial := self.evaluate(sample.x - step)).loss < sample.loss:
                break
            sample = trial
        if not np.isfinite(sample.loss):
            return sample
        lower, upper = (
            np.where(np.arange(len(bound)) == index, sample.x, bound)[None] for bound in (self.lower, self.upper)
        )
        objective = self.objective.with_penalty(self.objective.penalty._replace(lower=lower, upper=upper))
        x = Solver.from_objective(objective).solve(
            objective, sample.x[None], np.zeros(2, np.uint32), _MAX_SOLVER_EPOCHS
        )[0]
        return self.evaluate(x[0])

    def _predict_direction(self, sample: _Sample, index: int) -> np.ndarray:
        """The tangent of the path of minimisers, or the parameter's own axis where the Hessian gives none."""
        direction = -np.nan_to_num(self._solve_free(sample, index, sample.hessian[index]))
        direction[index] = 1
        return direction

    def _move(self, inside: _Sample, index: int, position: float) -> _Sample:
        """The profile at `position`, starting from a sample within the interval."""
        x = inside.x + (position - inside.x[index]) * self._predict_direction(inside, index)
        x[index] = position
        if not (start := self.evaluate(x)).loss < inside.loss + _MAX_GROWTH * self.threshold:
            unmoved = self.evaluate(np.where(np.arange(len(x)) == index, position, inside.x))
            start = unmoved if unmoved.loss < start.loss else start
        return self.minimize(start, index)

    def find_end(self, best: _Sample, index: int, sign: int) -> float:
        origin = float(best.x[index])
        bound = float((self.upper if sign > 0 else self.lower)[index])
        if origin == bound or self.threshold == 0:
            return origin
        direction = self._predict_direction(best, index)
        curvature = direction @ best.hessian @ direction
        # The Wald distance, limited where the parameter is barely determined. It is then approached by growth.
        natural_distance = np.sqrt(2 * self.threshold / abs(best.hessian[index, index]))
        limit = max(abs(origin), natural_distance if np.isfinite(natural_distance) else 0) or 1.0
        first_distance = distance = min(math.sqrt(2 * self.threshold / curvature), limit) if curvature > 0 else limit
        inside = best
        inner_distance = 0.0
        outer_distance = math.inf
        for _ in range(_MAX_POINTS):
            distance = min(distance, abs(bound - origin))
            position = bound if distance == abs(bound - origin) else origin + sign * distance
            sample = self._move(inside, index, position)
            ratio = math.sqrt(max(sample.loss - best.loss, 0) / self.threshold)
            slope = sign * float(sample.gradient[index]) / (2 * self.threshold * ratio) if ratio else 0.0
            proposal = distance + (1 - ratio) / slope if 0 < slope < math.inf else math.nan
            if ratio <= 1 and position == bound:
                return bound
            if abs(1 - ratio) <= _ROOT_TOLERANCE and abs(proposal - distance) <= _ROOT_TOLERANCE * distance:
                return origin + sign * min(proposal, abs(bound - origin))
            if ratio <= 1:
                is_flat = abs(sample.loss - inside.loss) <= _TOLERANCE * self.threshold
                is_far = distance > _MAX_DISTANCE * first_distance or (is_flat and distance > _MAX_GROWTH**2 * limit)
                if is_far and outer_distance == math.inf:
                    return bound
                inside = sample
                inner_distance = distance
            else:
                outer_distance = distance
            if outer_distance - inner_distance <= _TOLERANCE * inner_distance:
                break
            if outer_distance == math.inf:
                distance = proposal if distance < proposal < _MAX_GROWTH * distance else _MAX_GROWTH * distance
            else:
                distance = (
                    proposal if inner_distance < proposal < outer_distance else (inner_distance + outer_distance) / 2
                )
        return origin + sign * inner_distance
