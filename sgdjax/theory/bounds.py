"""Step size schedules and their convergence bounds.

Throughout, k counts updates from 1, `c` is a `Constants`, and `start_error` is |w_0 − w*|². A bound is on
E|w_k − w*|² unless it says otherwise. Batches are independent, as `WithReplacement()` draws them.
"""

import itertools

import numpy as np
import numpy.typing as npt

from sgdjax.base.checks import check_non_negative, validate_integer
from sgdjax.data.batching import Batching
from sgdjax.data.samplers import Cyclic, Sampler, Shuffle, ShuffleOnce, WithReplacement
from sgdjax.stochastic.methods.schedules import InverseTime
from sgdjax.theory.measure import Constants

NONCONVEX_SUMMANDS_MESSAGE = (
    "This result needs every Q_i to be convex, but the Hessian of one has a negative eigenvalue. "
    "Use theorem_bound or nonconvex_bound, which need only Q to be strongly convex."
)


def variance_factor(n: int, batch_size: int, sampler: Sampler = WithReplacement()) -> float:
    """Computes φ, the ratio of a batch mean's variance to one row's: 1/B, or (N−B)/(B(N−1)) for `Shuffle()`.

    Args:
        n: The number N of rows.
        batch_size: The number B of examples in each step.
        sampler: The sampler that draws the batch.

    Returns:
        The factor φ.

    Raises:
        ValueError: If the sampler is not random and uniform.

    >>> sgdjax.theory.variance_factor(5, 2), sgdjax.theory.variance_factor(5, 2, sgdjax.Shuffle())
    (0.5, 0.375)
    """
    if isinstance(sampler, Cyclic):
        raise ValueError(
            "Cyclic batches are not random, so they have no variance. Pass Shuffle() or WithReplacement()."
        )
    if not isinstance(sampler, Shuffle | ShuffleOnce | WithReplacement):
        raise ValueError(f"The variance is known only for uniform sampling, and not for {type(sampler).__name__}.")
    if not Batching(validate_integer("n", n, 1), validate_integer("batch_size", batch_size, 1), sampler).is_distinct:
        return 1 / batch_size
    return (n - batch_size) / (batch_size * max(n - 1, 1))


def theorem_schedule(c: Constants) -> InverseTime:
    """Creates the schedule η_k = 1/(mk).

    Args:
        c: The `Constants` of the problem.

    Returns:
        The schedule, for `SGD`.

    Raises:
        ValueError: If Q is not strongly convex.

    >>> sgdjax.theory.theorem_schedule(sgdjax.theory.Constants(m=2, L=2, L_max=2, sigma2=1, rows=9)).scale
    0.5
    """
    return InverseTime(1 / _require_strong_convexity(c))


def theorem_bound(c: Constants, k: npt.ArrayLike) -> np.ndarray:
    """Computes the bound M/(m²k), for `theorem_schedule` with every update projected onto the ball that gave M.

    Args:
        c: The `Constants` of the problem.
        k: The number of updates, or an array of such numbers.

    Returns:
        The bound at each k.

    Raises:
        ValueError: If `c` has no M, if its ball excludes the minimiser, or if a constant is only a local estimate.

    >>> float(sgdjax.theory.theorem_bound(sgdjax.theory.Constants(m=2, L=2, L_max=2, sigma2=1, rows=9, M=8), 10))
    0.2
    """
    if c.M is None:
        raise ValueError(
            "This bound needs M, and no finite M holds on all of Rⁿ. Pass radius to constants and project "
            "with Ball, or use shifted_bound, which needs neither."
        )
    if not c.holds_optimum:
        raise ValueError("This bound needs a ball that contains the minimiser. Use a larger radius.")
    _require_global_constants(c, "m", "M")
    return c.M / (_require_strong_convexity(c) ** 2 * _validate_steps(k, 1))


def shifted_schedule(c: Constants, *, batch_size: int = 1, shift: float | None = None) -> InverseTime:
    """Creates the schedule η_k = 2/(m(k + s)), which needs no projection if every Q_i is convex.

    The shift s must be at least 4Λ/m − 1, its default, where Λ = (1 − 1/B) L + L_max/B.

    Args:
        c: The `Constants` of the problem.
        batch_size: The number B of examples in each step.
        shift: The shift s of the schedule. The default is the minimum allowed.

    Returns:
        The schedule, for `SGD`.

    Raises:
        ValueError: If Q is not strongly convex, or if the shift is too small.

    >>> sgdjax.theory.shifted_schedule(sgdjax.theory.Constants(m=1, L=2, L_max=5, sigma2=1, rows=9))
    InverseTime(scale=2.0, offset=20.0, power=1.0)
    """
    return InverseTime(2 / _require_strong_convexity(c), _resolve_shift(c, batch_size, shift) + 1)


def shifted_bound(
    c: Constants, k: npt.ArrayLike, start_error: float, *, batch_size: int = 1, shift: float | None = None
) -> np.ndarray:
    """Computes the bound [s(s−1) start_error + 8σ²k/(Bm²)] / ((k+s)(k+s−1)), for `shifted_schedule`.

    Args:
        c: The `Constants` of the problem.
        k: The number of updates, or an array of such numbers.
        start_error: The squared distance |w_0 − w*|² at the start.
        batch_size: The number B of examples in each step.
        shift: The shift s of the schedule. The default is the minimum allowed.

    Returns:
        The bound at each k.

    Raises:
        ValueError: If Q is not strongly convex, or if a constant is only a local estimate.

    >>> float(sgdjax.theory.shifted_bound(sgdjax.theory.Constants(m=1, L=1, L_max=1, sigma2=1, rows=9), 2, 4.0))
    2.0
    """
    _require_global_constants(c, "m", "L", "L_max", "sigma2")
    s = _resolve_shift(c, batch_size, shift)
    k = _validate_steps(k)
    return (s * (s - 1) * start_error + 8 * c.sigma2 / batch_size * k / c.m**2) / ((k + s) * (k + s - 1))


def noise_floor(c: Constants, step_size: float, *, batch_size: int = 1) -> float:
    """Computes 2ησ²/(Bm): the limit of the bound for a constant step η ≤ 1/(2Λ), if every Q_i is convex.

    Args:
        c: The `Constants` of the problem.
        step_size: The constant step size η.
        batch_size: The number B of examples in each step.

    Returns:
        The limit of `constant_step_bound` as k → ∞.

    Raises:
        ValueError: If the step size is too large, or if a constant is only a local estimate.

    >>> sgdjax.theory.noise_floor(sgdjax.theory.Constants(m=1, L=1, L_max=1, sigma2=4, rows=9), 0.25)
    2.0
    """
    _require_global_constants(c, "m", "L", "L_max", "sigma2")
    _check_step_size(step_size, 1 / (2 * _compute_expected_smoothness(c, batch_size)), "1/(2Λ)")
    return 2 * step_size * c.sigma2 / (batch_size * c.m)


def constant_step_bound(
    c: Constants, k: npt.ArrayLike, start_error: float, step_size: float, *, batch_size: int = 1
) -> np.ndarray:
    """Computes the bound (1 − mη)^k start_error + `noise_floor`.

    Args:
        c: The `Constants` of the problem.
        k: The number of updates, or an array of such numbers.
        start_error: The squared distance |w_0 − w*|² at the start.
        step_size: The constant step size η.
        batch_size: The number B of examples in each step.

    Returns:
        The bound at each k.

    Raises:
        ValueError: If the step size is too large, or if a constant is only a local estimate.

    >>> c = sgdjax.theory.Constants(m=1, L=1, L_max=1, sigma2=4, rows=9)
    >>> float(sgdjax.theory.constant_step_bound(c, 2, 8.0, 0.5))
    6.0
    """
    return noise_floor(c, step_size, batch_size=batch_size) + (1 - c.m * step_size) ** _validate_steps(k) * start_error


def reshuffling_bound(c: Constants, epochs: npt.ArrayLike, start_error: float, step_size: float) -> np.ndarray:
    """Computes the bound (1 − ηmN/2)^epochs start_error + η² N L_max σ²/m.

    It holds for `Shuffle()`, single rows and η ≤ 1/(√2 N L_max).

    Args:
        c: The `Constants` of the problem.
        epochs: The number of epochs, or an array of such numbers.
        start_error: The squared distance |w_0 − w*|² at the start.
        step_size: The constant step size η.

    Returns:
        The bound after each number of epochs.

    Raises:
        ValueError: If the step size is too large, or if a constant is only a local estimate.

    >>> c = sgdjax.theory.Constants(m=1, L=1, L_max=1, sigma2=4, rows=4)
    >>> float(sgdjax.theory.reshuffling_bound(c, 1, 1.0, 0.125))
    1.0
    """
    _require_global_constants(c, "m", "L_max", "sigma2")
    m = _require_strong_convexity(c)
    _require_convex_summands(c)
    _check_step_size(step_size, 1 / (np.sqrt(2) * c.rows * c.L_max), "1/(√2 N L_max)")
    floor = step_size**2 * c.rows * c.L_max * c.sigma2 / m
    return (1 - step_size * m * c.rows / 2) ** _validate_steps(epochs) * start_error + floor


def nonconvex_bound(
    c: Constants,
    k: npt.ArrayLike,
    start_gap: float,
    schedule: InverseTime,
    m0: float,
    m1: float,
    *,
    batch_size: int = 1,
) -> np.ndarray:
    """Computes a bound on E Q(w_k) − Q* that allows non-convex Q_i, if E|g|² ≤ m0 + m1 |∇Q|² everywhere.

    For η_k = θ/(k+s) it is max(θ² L m0/(2θm − 2), (s+1) start_gap) / (k+s+1), where start_gap = Q(w_0) − Q*.

    Args:
        c: The `Constants` of the problem.
        k: The number of updates, or an array of such numbers.
        start_gap: The gap Q(w_0) − Q* at the start.
        schedule: The step sizes. Their power must be 1, and their scale above 1/m.
        m0: The constant part of the bound on the gradient's second moment.
        m1: The factor of |∇Q|² in that bound, which is at least 1.
        batch_size: The number B of examples in each step.

    Returns:
        The bound at each k.

    Raises:
        ValueError: If the schedule, m0 or m1 does not meet these conditions, or if a constant is a local estimate.

    >>> c = sgdjax.theory.Constants(m=1, L=1, L_max=1, sigma2=4, rows=4)
    >>> float(sgdjax.theory.nonconvex_bound(c, 6, 1.0, sgdjax.InverseTime(2.0, 2.0), m0=4.0, m1=1.0))
    1.0
    """
    _require_global_constants(c, "m", "L")
    theta = schedule.scale
    offset = schedule.offset
    if schedule.power != 1 or theta * _require_strong_convexity(c) <= 1 or m1 < 1:
        raise ValueError(
            "This bound needs a schedule with power 1 and scale above 1/m, and m1 of at least 1; "
            f"got power={schedule.power}, scale={theta}, m={c.m:.3g}, m1={m1}."
        )
    _check_step_size(theta / offset, 1 / (c.L * m1), "1/(L m1)")
    _require_moment_bound(c, m0, m1, batch_size)
    return max(theta**2 * c.L * m0 / (2 * theta * c.m - 2), offset * start_gap) / (_validate_steps(k) + offset)


def gradient_descent_bound(c: Constants, k: npt.ArrayLike, start_error: float) -> np.ndarray:
    """Computes the bound Q(w_k) − Q* ≤ L start_error/(2k), for full gradient steps of 1/L on a convex Q.

    Args:
        c: The `Constants` of the problem.
        k: The number of updates, or an array of such numbers.
        start_error: The squared distance |w_0 − w*|² at the start.

    Returns:
        The bound at each k.

    Raises:
        ValueError: If Q is not convex, or if a constant is only a local estimate.

    >>> float(sgdjax.theory.gradient_descent_bound(sgdjax.theory.Constants(0, 2, 2, 1, rows=9), 4, 1.0))
    0.25
    """
    if c.m < 0:
        raise ValueError(f"This bound needs a convex objective, but m = {c.m:.3g} is negative.")
    _require_global_constants(c, "m", "L")
    if c.m == 0 and ("sigma2", c.sigma2) in c.estimates:
        raise ValueError("This bound needs a minimiser, and none was found. Add an L2 penalty.")
    return c.L * start_error / (2 * _validate_steps(k, 1))


def gradient_descent_error_bound(c: Constants, k: npt.ArrayLike, start_error: float) -> np.ndarray:
    """Computes the bound |w_k − w*|² ≤ (1 − m/L)^(2k) start_error, for full gradient steps of 1/L.

    Args:
        c: The `Constants` of the problem.
        k: The number of updates, or an array of such numbers.
        start_error: The squared distance |w_0 − w*|² at the start.

    Returns:
        The bound at each k.

    Raises:
        ValueError: If Q is not strongly convex, or if a constant is only a local estimate.

    >>> float(sgdjax.theory.gradient_descent_error_bound(sgdjax.theory.Constants(1, 2, 2, 1, rows=9), 2, 16.0))
    1.0
    """
    _require_global_constants(c, "m", "L")
    return (1 - _require_strong_convexity(c) / c.L) ** (2 * _validate_steps(k)) * start_error


def heavy_ball(c: Constants) -> tuple[float, float]:
    """Computes the step size 4/(√L + √m)² and the momentum q² of the heavy ball method.

    They give a noiseless quadratic the rate q = (√κ−1)/(√κ+1).

    Args:
        c: The `Constants` of the problem.

    Returns:
        The step size and the momentum, for `optax.sgd`.

    Raises:
        ValueError: If Q is not a strongly convex quadratic.

    >>> sgdjax.theory.heavy_ball(sgdjax.theory.Constants(m=1, L=9, L_max=9, sigma2=0, rows=1))
    (0.25, 0.25)
    """
    if not c.is_quadratic:
        raise ValueError("heavy_ball needs a quadratic objective, and may not converge on another. Use steps of 1/L.")
    sqrt_m = _require_strong_convexity(c) ** 0.5
    sqrt_L = c.L**0.5
    return 4 / (sqrt_L + sqrt_m) ** 2, ((sqrt_L - sqrt_m) / (sqrt_L + sqrt_m)) ** 2


def _require_global_constants(c: Constants, *names: str) -> None:
    if local_names := [name for name in names if (name, getattr(c, name)) in c.estimates]:
        raise ValueError(
            f"This bound needs constants that hold everywhere, but {', '.join(local_names)} came from the curvature at "
            f"one point. Substitute known global values: dataclasses.replace(c, {'=..., '.join(local_names)}=...)."
        )
    curvatures = {name: getattr(c, name) for name in ("m", "L", "L_max") if name in names}
    if any(lower > upper * (1 + 1e-6) for lower, upper in itertools.pairwise(curvatures.values())):
        raise ValueError(f"No objective has the constants {curvatures}, since m ≤ L ≤ L_max. Correct them.")
    if not c.is_optimum_feasible:
        raise ValueError("This bound needs the unconstrained minimiser, which the Box or Ball excludes. Widen it.")


def _require_convex_summands(c: Constants) -> None:
    if not c.has_convex_summands:
        raise ValueError(NONCONVEX_SUMMANDS_MESSAGE)


def _require_moment_bound(c: Constants, m0: float, m1: float, batch_size: int) -> None:
    """Checks E|g|² ≤ m0 + m1 |∇Q|² at the minimiser and, if `c.variance_form` is known, everywhere.

    E|g|² = |∇Q|² + V/B, so the condition is V/B ≤ m0 + (m1 − 1) |∇Q|². Both sides are quadratic forms in (1, ∇Q),
    so it holds if their difference is positive semidefinite.
    """
    form = np.full((1, 1), c.sigma2) if c.variance_form is None else c.variance_form
    variance = form * variance_factor(c.rows, batch_size)
    parameter_count = len(form) - 1
    bound_form = np.diag([m0] + [m1 - 1] * parameter_count)
    scale = np.sqrt(np.abs(np.diag(bound_form + variance)) + ([1e-12] + [1.0] * parameter_count))
    min_eigenvalue = np.linalg.eigvalsh((bound_form - variance) / np.outer(scale, scale))[0]
    if not min_eigenvalue >= -1e-6:
        raise ValueError(
            f"This bound needs E|g|² ≤ m0 + m1 |∇Q|² everywhere, which fails for m0={m0}, m1={m1} and "
            f"batch_size={batch_size}. At the minimiser E|g|² is {variance[0, 0]:.6g}. Raise m0 or m1."
        )


def _require_strong_convexity(c: Constants) -> float:
    if not c.m > 0:
        raise ValueError(f"This result needs a strongly convex objective, but m = {c.m:.3g}. Add an L2 penalty.")
    return c.m


def _compute_expected_smoothness(c: Constants, batch_size: int) -> float:
    _require_strong_convexity(c)
    _require_convex_summands(c)
    phi = variance_factor(c.rows, batch_size)
    return (1 - phi) * c.L + phi * c.L_max


def _resolve_shift(c: Constants, batch_size: int, shift: float | None) -> float:
    min_shift = 4 * _compute_expected_smoothness(c, batch_size) / c.m - 1
    if shift is not None and shift < min_shift * (1 - 1e-12):
        raise ValueError(f"The shift must be at least 4Λ/m − 1 = {min_shift:.6g}, not {shift}.")
    return min_shift if shift is None else shift


def _check_step_size(step_size: float, max_step_size: float, formula: str) -> None:
    check_non_negative("step_size", step_size, zero=False)
    if step_size > max_step_size * (1 + 1e-12):
        raise ValueError(f"This bound needs a step size of at most {formula} = {max_step_size:.6g}, not {step_size}.")


def _validate_steps(k: npt.ArrayLike, min_step: int = 0) -> np.ndarray:
    k = np.asarray(k, np.float64)
    if not np.all(k >= min_step):
        raise ValueError(f"This bound holds for k ≥ {min_step}, not for {k.min():g}.")
    return k
