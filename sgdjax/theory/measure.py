"""Measures the convexity, smoothness and variance constants of a problem."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from sgdjax.base import pytrees
from sgdjax.base.checks import check_non_negative
from sgdjax.base.pytrees import PyTree
from sgdjax.objectives.forms import Loss
from sgdjax.state import settings
from sgdjax.theory.finite_sum import MAX_DENSE_PARAMETERS, FiniteSum, create_float64_sum

_MAX_KRYLOV_STEPS = 1000
_MAX_NEWTON_STEPS = 100
_MAX_DENSE_WORK = 10**9  # N d³, up to which each row's Hessian is formed
_CONVEXITY_TOLERANCE = 1e-9  # relative to the largest curvature


@dataclasses.dataclass(frozen=True)
class Constants:
    """The problem constants that the bounds use. Measure them with `constants`, or construct from known values."""

    m: float
    """The smallest eigenvalue of ∇²Q."""
    L: float
    """The largest |eigenvalue| of ∇²Q."""
    L_max: float
    """The largest |eigenvalue| of any ∇²Q_i."""
    sigma2: float
    """mean |∇Q_i − ∇Q|² at the minimiser."""
    rows: int
    M: float | None = None
    """The largest mean |∇Q_i|² on the ball, if one was given."""
    optimum: PyTree = None
    """The unconstrained minimiser found from `params`."""
    exact: frozenset[str] = frozenset()
    """The names of the constants that hold everywhere. The others are local estimates."""
    holds_optimum: bool = True
    """Whether the ball contains `optimum`."""
    estimates: tuple[tuple[str, float], ...] = ()
    """The (name, value) pairs that the bounds reject as local. A value set by `dataclasses.replace` is trusted."""
    has_convex_summands: bool = True
    """False if some ∇²Q_i has a negative eigenvalue at a point that was tried. For a quadratic Q that is exact."""
    is_quadratic: bool = True
    """Whether every Q_i is quadratic."""
    is_optimum_feasible: bool = True
    """Whether `optimum` meets the objective's own constraints, which the constants otherwise ignore."""
    variance_form: np.ndarray | None = dataclasses.field(default=None, compare=False)
    """For a small, strongly convex quadratic, the matrix A with mean |∇Q_i − ∇Q|² = (1, ∇Q)ᵀ A (1, ∇Q) everywhere."""

    def __repr__(self) -> str:
        names = [name for name in ("m", "L", "L_max", "sigma2", "M") if getattr(self, name) is not None]
        kinds = {name: "exact" if name in self.exact else "local estimate" for name in names}
        return "\n".join(f"{name:6} = {getattr(self, name):<12.6g} {kind}" for name, kind in kinds.items())


def constants(
    loss: Loss, params: PyTree, data: PyTree, *, radius: float | None = None, center: PyTree = None
) -> Constants:
    """Measures m, L, L_max and σ² of an objective, and M on the ball that `Ball(radius, center)` describes, in float64.

    For a quadratic objective they are exact. Otherwise m, L and L_max are those of the Hessians at `params`,
    σ² is taken at the minimiser that Newton's method finds from there, and M = (σ + L_max (radius +
    |center − w*|))²; the bounds reject such local estimates. Above 512 parameters no matrix is formed,
    and M is always that formula.

    Args:
        loss: A loss of one example, or an objective.
        params: The point at which curvatures are measured, and from which the minimiser is sought.
        data: The data, in memory.
        radius: The radius of the ball, required to compute M.
        center: The centre of the ball. The default is 0.

    Returns:
        The `Constants`, which say which of them are exact.

    Raises:
        ValueError: If the objective is not smooth, or has no finite second derivative at `params`.

    >>> c = sgdjax.theory.constants(lambda w, y: (w - y) ** 2 / 2, 0.0, np.array([1.0, 2, 3, 6]), radius=4.0)
    >>> c
    m      = 1            exact
    L      = 1            exact
    L_max  = 1            exact
    sigma2 = 3.5          exact
    M      = 52.5         exact
    """
    if radius is not None:
        check_non_negative("radius", radius, zero=False)
    with create_float64_sum(loss, params, data) as q:
        x = q.flat_params
        rng = np.random.default_rng(0)
        probe = rng.standard_normal(len(x))
        min_curvature, max_curvature, is_resolved = _compute_extreme_curvatures(q, x, probe)
        if not np.isfinite(max_curvature):
            raise ValueError("The loss has no finite second derivative at params. Pass another point.")
        row_curvatures, has_row_converged = q.run_kernel(FiniteSum.compute_row_curvatures, x, probe)
        optimum, is_stationary = find_minimiser(q)
        sigma2 = float(q.run_kernel(FiniteSum.compute_variance, optimum))
        max_row_curvature = float(row_curvatures.max())
        is_accurate = {
            "m": is_resolved[0],
            "L": is_resolved[1],
            "L_max": has_row_converged[row_curvatures.argmax()],
            "sigma2": is_stationary,
        }
        is_quadratic_objective = is_quadratic(q)
        max_moment = None
        distance = 0.0
        if radius is not None:
            center_tree = settings.broadcast_setting("center", center, q.problem.layout, q.params, 0.0)
            flat_center = np.asarray(pytrees.ravel(pytrees.add_scaled(pytrees.zeros_like(q.params), 1, center_tree)))
            distance = float(np.linalg.norm(flat_center - optimum))
            is_accurate["M"] = is_quadratic_objective and len(x) <= MAX_DENSE_PARAMETERS
            max_moment = (np.sqrt(sigma2) + max_row_curvature * (radius + distance)) ** 2
            if is_accurate["M"]:
                max_moment = _maximise_on_ball(radius, *q.run_kernel(FiniteSum.compute_second_moment, flat_center))
        has_variance_form = is_quadratic_objective and min_curvature > 1e-14 * max_curvature
        measured = Constants(
            m=0.0 if abs(min_curvature) < 1e-14 * max_curvature else min_curvature,
            L=max_curvature,
            L_max=max_row_curvature,
            sigma2=sigma2,
            rows=q.row_count,
            M=None if max_moment is None else float(max_moment),
            optimum=q.problem.layout.merge(q.unravel(optimum)),
            exact=frozenset(name for name in is_accurate if is_accurate[name] and is_quadratic_objective),
            holds_optimum=radius is None or distance <= radius * (1 + 1e-9),
            has_convex_summands=has_convex_summands(q, optimum),
            is_quadratic=is_quadratic_objective,
            is_optimum_feasible=not q.problem.is_infeasible(q.unravel(optimum)),
            variance_form=_compute_variance_form(q, optimum) if has_variance_form else None,
        )
    # σ² depends only on the minimiser, and the formula for M is an upper bound if L_max and σ² are exact.
    trusted_names = set(measured.exact)
    if is_stationary:
        trusted_names.add("sigma2")
    if {"L_max", "sigma2"} <= measured.exact:
        trusted_names.add("M")
    estimates = tuple((name, getattr(measured, name)) for name in is_accurate if name not in trusted_names)
    return dataclasses.replace(measured, estimates=estimates)


def has_convex_summands(q: FiniteSum, optimum: np.ndarray) -> bool:
    """Searches for negative curvature in each Q_i at the minimiser and, unless Q is quadratic, at other points."""
    rng = np.random.default_rng(2)
    dimension = len(optimum)
    nearby_points = [
        optimum + scale * (1 + np.abs(optimum)) * rng.standard_normal(dimension) for scale in (0.1, 1.0, 3.0)
    ]
    reference_curvature = 0.0  # a running maximum, as the curvature of a saturated loss is only rounding error
    for x in [optimum] if is_quadratic(q) else [q.flat_params, optimum, *nearby_points]:
        probe = rng.standard_normal(dimension)
        max_curvature = float(q.run_kernel(FiniteSum.compute_row_curvatures, x, probe)[0].max())
        if q.row_count * dimension**3 <= _MAX_DENSE_WORK:
            min_curvature = q.run_kernel(FiniteSum.compute_min_row_eigenvalue, x)
        else:
            min_curvature = (
                max_curvature - q.run_kernel(FiniteSum.compute_row_curvatures, x, probe, max_curvature)[0].max()
            )
        reference_curvature = np.fmax(reference_curvature, max_curvature)
        if min_curvature < -_CONVEXITY_TOLERANCE * reference_curvature:
            return False
    return True


def _compute_variance_form(q: FiniteSum, optimum: np.ndarray) -> np.ndarray | None:
    """Substitutes w − w* = H⁻¹ ∇Q into the quadratic mean |∇Q_i|², and subtracts |∇Q|²."""
    if len(optimum) > MAX_DENSE_PARAMETERS or q.row_count * len(optimum) ** 3 > _MAX_DENSE_WORK:
        return None
    value, gradient, hessian = q.run_kernel(FiniteSum.compute_second_moment, optimum)
    inverse = np.linalg.inv(q.run_kernel(FiniteSum.compute_hessian, optimum))
    cross_term = inverse @ gradient[:, None] / 2
    return np.block([[value, cross_term.T], [cross_term, inverse @ hessian @ inverse / 2 - np.eye(len(optimum))]])


def is_quadratic(q: FiniteSum) -> bool:
    """Tests whether every row's Hessian is unchanged at random points up to 1e9 times the parameter scale away."""
    x = q.flat_params
    rng = np.random.default_rng(1)
    test_points = [x + scale * (1 + np.abs(x)) * rng.standard_normal(len(x)) for scale in (1.0, 1e3, 1e9)]
    return all(
        q.run_kernel(FiniteSum.compute_curvature_change, x, y, rng.standard_normal(len(x))) < 1e-12 for y in test_points
    )


def _compute_extreme_curvatures(
    q: FiniteSum, x: np.ndarray, probe: np.ndarray
) -> tuple[float, float, tuple[bool, bool]]:
    """Returns the Hessian's minimum eigenvalue, its spectral norm, and whether each has converged.

    Above `MAX_DENSE_PARAMETERS` it uses the Lanczos iteration, which needs O(d) memory.
    """
    if len(x) <= MAX_DENSE_PARAMETERS:
        hessian = q.run_kernel(FiniteSum.compute_hessian, x)
        eigenvalues = np.linalg.eigvalsh(hessian) if np.isfinite(hessian).all() else np.full(1, np.nan)
        return float(eigenvalues[0]), float(np.abs(eigenvalues).max()), (True, True)
    v = probe / np.linalg.norm(probe)
    previous = 0 * probe
    diagonal = []
    off_diagonal = [0.0]
    for step in range(1, _MAX_KRYLOV_STEPS + 1):
        product = q.run_kernel(FiniteSum.multiply_hessian, x, v) - off_diagonal[-1] * previous
        diagonal.append(product @ v)
        product -= diagonal[-1] * v
        off_diagonal.append(float(np.linalg.norm(product)))
        if not np.isfinite(off_diagonal[-1]):
            return np.nan, np.nan, (False, False)
        if off_diagonal[-1] <= 1e-12 * np.abs(diagonal).max() or step % 25 == 0:
            eigenvalues, eigenvectors = np.linalg.eigh(np.diag(diagonal) + np.diag(off_diagonal[1:-1], -1))
            max_curvature = float(np.abs(eigenvalues).max())
            ritz_residuals = off_diagonal[-1] * np.abs(eigenvectors[-1, [0, -1]])
            tolerances = np.maximum(1e-6 * np.abs(eigenvalues[[0, -1]]), 1e-12 * max_curvature)
            is_min_resolved, is_max_resolved = ritz_residuals <= tolerances
            if is_min_resolved and is_max_resolved:
                break
        v, previous = product / off_diagonal[-1], v
    return float(eigenvalues[0]), max_curvature, (is_min_resolved, is_max_resolved)


def find_minimiser(q: FiniteSum) -> tuple[np.ndarray, bool]:
    """Runs Newton's method with backtracking. Returns the last iterate and whether it is stationary."""
    x = q.flat_params
    loss, gradient = q.run_kernel(FiniteSum.compute_loss_and_gradient, x)
    tolerance = 1e-8 * max(np.linalg.norm(gradient), np.sqrt(q.run_kernel(FiniteSum.compute_variance, x)))
    for _ in range(_MAX_NEWTON_STEPS):
        if len(x) <= MAX_DENSE_PARAMETERS:
            eigenvalues, eigenvectors = np.linalg.eigh(q.run_kernel(FiniteSum.compute_hessian, x))
            floor = 1e-14 * np.abs(eigenvalues).max() or 1.0
            step = eigenvectors @ (eigenvectors.T @ gradient / np.maximum(np.abs(eigenvalues), floor))
        else:
            step = _solve_conjugate_gradients(functools.partial(q.run_kernel, FiniteSum.multiply_hessian, x), gradient)
        is_last_step = np.linalg.norm(gradient) <= tolerance
        for step_size in 0.25 ** np.arange(30):
            trial = q.run_kernel(FiniteSum.compute_loss_and_gradient, x - step_size * step)
            if trial[0] <= loss + 1e-15 * abs(loss):
                x = x - step_size * step
                loss, gradient = trial
                break
        else:
            break
        if is_last_step:
            break
    return x, bool(np.linalg.norm(gradient) <= tolerance)


def _solve_conjugate_gradients(multiply: Callable[[np.ndarray], np.ndarray], rhs: np.ndarray) -> np.ndarray:
    """Stops at the first direction of negative curvature, so that the result is always a descent direction."""
    x = 0 * rhs
    residual = rhs
    direction = rhs
    for _ in range(_MAX_KRYLOV_STEPS):
        product = multiply(direction)
        squared_norm = residual @ residual
        if direction @ product <= 0 or squared_norm <= 1e-12 * (rhs @ rhs):
            break
        step_size = squared_norm / (direction @ product)
        x = x + step_size * direction
        residual = residual - step_size * product
        direction = residual + (residual @ residual) / squared_norm * direction
    return x if x.any() else rhs


def _maximise_on_ball(radius: float, value: float, gradient: np.ndarray, hessian: np.ndarray) -> float:
    """Maximises a convex quadratic over |s| ≤ radius by minimising its dual, which has no duality gap.

    The maximiser is s = (λI − H)⁻¹ g for the λ ≥ λ_max(H) at which |s| = radius. The bisection is on λ − λ_max(H).
    """
    curvatures, eigenvectors = np.linalg.eigh(hessian)
    rotated_gradient = eigenvectors.T @ gradient
    eigenvalue_gaps = curvatures[-1] - curvatures
    lower = 0.0
    upper = max(float(np.linalg.norm(rotated_gradient)) / radius, np.finfo(float).tiny)
    for _ in range(100):
        midpoint = (lower + upper) / 2
        if np.linalg.norm(rotated_gradient / (eigenvalue_gaps + midpoint)) > radius:
            lower = midpoint
        else:
            upper = midpoint
    gradient_term = np.nansum(rotated_gradient**2 / (eigenvalue_gaps + upper))
    return value + (gradient_term + (curvatures[-1] + upper) * radius**2) / 2
