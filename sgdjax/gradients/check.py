"""A gradient check that selects its increments and precision, and detects inconclusive results."""

import dataclasses
import enum
from collections.abc import Callable, Iterator
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from sgdjax._jax.compilation import get_program, run_compiled
from sgdjax._jax.staging import Staged, stage
from sgdjax._jax.tracing import use_full_precision
from sgdjax.base.pytrees import PyTree
from sgdjax.gradients import differences
from sgdjax.gradients.arithmetic import (
    MISSING_GRAD_MESSAGE,
    TRACING_ERRORS,
    FlatLayout,
    Hook,
    call_with_hooks,
    to_host_scalar,
    to_scalar,
)

_Gradient = Callable[[PyTree], PyTree]

_MAX_COORDINATE_CHECKS = 64  # up to this many parameters are checked one coordinate at a time
_NOISE_SAMPLE_COUNT = 4
_NOISE_RADIUS = 1e-5  # relative to each parameter
_FAILURE_FACTOR = 5  # a discrepancy fails if it exceeds this multiple of the estimated error
_FLOAT64_EPS = 2.0**-52


class Verdict(enum.IntEnum):
    """The outcome of a gradient check, from best to worst."""

    PASS = 1
    INCONCLUSIVE = 2
    FAIL = 3

    def __str__(self) -> str:
        return self.name


_REASONS = {
    Verdict.PASS: "the gradient agrees with differences",
    Verdict.INCONCLUSIVE: "a kink or rounding noise hides the slope; try another point",
    Verdict.FAIL: "the gradient disagrees with differences",
}


@dataclasses.dataclass(frozen=True)
class GradientCheck:
    """The verdict and its worst entry: the slope `claimed` by the gradient, and that `measured` ± `error`."""

    verdict: Verdict
    reason: str
    leaf: str
    index: tuple[int, ...]
    claimed: float
    measured: float = np.nan
    error: float = np.nan

    def __bool__(self) -> bool:
        return self.verdict is Verdict.PASS

    def __repr__(self) -> str:
        return (
            f"{self.verdict.name}: {self.reason}. Worst entry: {self.leaf} at index {self.index}, where the gradient "
            f"is {self.claimed:.8g} and differences give {self.measured:.8g} ± {self.error:.1g}."
        )


def check_gradient(
    fn: Callable[[PyTree], chex.Numeric], params: PyTree, *, grad: Callable[[PyTree], PyTree] | None = None
) -> GradientCheck:
    """Compares `grad(params)`, by default `jax.grad(fn)(params)`, with differences of `fn`.

    With a `grad` of your own, both may be plain NumPy functions.
    They run in float64 where they can, whatever the dtype of `params` and the x64 setting. FAIL means a
    discrepancy well beyond the estimated noise; INCONCLUSIVE, that a kink or noise prevents an estimate.
    Each leaf is checked on its own, a large one along random directions, so memory is O(d).

    Args:
        fn: A function of the parameters that returns one number.
        params: The point at which to check, as any pytree.
        grad: The gradient to test, as a function of the parameters. The default is `jax.grad(fn)`.

    Returns:
        A `GradientCheck`, which is true only if its verdict is PASS.

    Raises:
        ValueError: If `fn` does not return one number, or if `grad` returns the wrong shapes.

    >>> sgdjax.check_gradient(lambda x: x**2, jnp.float32(1e4)).verdict.name
    'PASS'
    >>> sgdjax.check_gradient(lambda x: x**2, 3.0, grad=lambda x: 2.06 * x).verdict.name
    'FAIL'
    """
    with use_full_precision(params):
        layout = FlatLayout(params)
        checker = _create_checker(layout, fn, grad)
        result = checker.check_all_leaves()
    if result.verdict is Verdict.FAIL or layout.is_float64 or isinstance(checker, _HostGradientChecker):
        return result
    # A gradient that is correct in float64 may still be NaN in the caller's dtype.
    x = layout.vector.astype(jax.dtypes.canonicalize_dtype(float))
    is_nan = np.isnan(_concatenate_leaves(_run_gradient(layout, fn, grad, x, use_original_dtype=True)[0]))
    if not is_nan.any() or np.isnan(result.measured):
        return result
    verdict = Verdict.INCONCLUSIVE if min(dtype.itemsize for dtype in layout.dtypes) == 2 else Verdict.FAIL
    return GradientCheck(
        verdict, "the gradient is NaN in the parameters' own precision", *layout.locate_entry(is_nan.argmax()), np.nan
    )


def assert_gradient(
    fn: Callable[[PyTree], chex.Numeric], params: PyTree, *, grad: Callable[[PyTree], PyTree] | None = None
) -> None:
    """Raises `AssertionError` unless `check_gradient` says PASS.

    Args:
        fn: A function of the parameters that returns one number.
        params: The point at which to check, as any pytree.
        grad: The gradient to test, as a function of the parameters. The default is `jax.grad(fn)`.

    Raises:
        AssertionError: If the verdict is FAIL or INCONCLUSIVE. The message names the worst entry.

    >>> sgdjax.assert_gradient(jnp.sin, 1.0, grad=jnp.cos)
    """
    result = check_gradient(fn, params, grad=grad)
    if not result:
        raise AssertionError(repr(result))


def _create_checker(
    layout: FlatLayout, fn: Callable[[PyTree], chex.Numeric], grad: _Gradient | None
) -> "_GradientChecker":
    try:
        try:
            return _GradientChecker(layout, fn, grad, use_original_dtype=False)
        except TypeError:  # fn may require the original dtypes of the parameters
            return _GradientChecker(layout, fn, grad, use_original_dtype=True)
    except TRACING_ERRORS as error:
        if grad is None:
            error.add_note(MISSING_GRAD_MESSAGE)
            raise
    return _HostGradientChecker(layout, fn, grad, use_original_dtype=False)


def _evaluate_on_line(function: Staged, x: jax.Array, direction: jax.Array, t: jax.Array) -> jax.Array:
    return function(x + t * direction)


def _call_staged(function: Staged, x: jax.Array) -> Any:
    return function(x)


def _concatenate_leaves(leaves: list[Any]) -> np.ndarray:
    return np.concatenate([np.asarray(leaf, np.float64) for leaf in leaves])


def _run_gradient(
    layout: FlatLayout,
    fn: Callable[[PyTree], chex.Numeric],
    grad: _Gradient | None,
    x: np.ndarray,
    use_original_dtype: bool,
) -> tuple[list[Any], Staged | None]:
    """Returns the leaves of the gradient under test, and its trace, or None if it is written in NumPy."""

    def compute_gradient(x: Any) -> list[Any]:
        if grad is None:
            return [jax.grad(lambda x: to_scalar(fn(layout.unravel(x, use_original_dtype))))(x)]
        return layout.ravel(grad(layout.unravel(x, use_original_dtype)))

    try:
        staged = stage(compute_gradient, x)
    except TRACING_ERRORS:
        if grad is None:
            raise
        return compute_gradient(x.copy()), None
    return run_compiled(_call_staged, staged, x), staged


class _GradientChecker:
    """A function and the gradient under test at one point, with the rounding noise of each."""

    def __init__(
        self, layout: FlatLayout, fn: Callable[[PyTree], chex.Numeric], grad: _Gradient | None, use_original_dtype: bool
    ) -> None:
        self._layout = layout
        self._x = layout.vector
        self._rng = np.random.default_rng(0)
        self._max_eps = _FLOAT64_EPS
        self._value, noise = self._prepare_function(lambda x: fn(layout.unravel(x, use_original_dtype)))
        self._noise = max(noise, _FLOAT64_EPS * abs(self._value))
        leaves, staged = _run_gradient(layout, fn, grad, self._x, use_original_dtype)

        def sample_gradient() -> np.ndarray:
            # Constants are perturbed too, because the gradient may have precomputed them in any precision.
            if staged:
                return _concatenate_leaves(self._evaluate_with_noise(staged, self._perturb))
            return _concatenate_leaves([self._perturb(np.asarray(leaf)) for leaf in leaves])

        self._gradient = _concatenate_leaves(leaves)
        errors = [sample_gradient() - self._gradient for _ in range(_NOISE_SAMPLE_COUNT)]
        self._gradient_errors = np.nan_to_num(np.stack(errors))

    def _prepare_function(self, fn: Callable[[Any], Any]) -> tuple[float, float]:
        """Prepares `_create_line_function`, and returns the value of `fn` and its rounding noise."""
        function = stage(lambda x: to_scalar(fn(x)), self._x)
        self._device_arguments = jax.device_put((function, self._x))
        self._line_program = get_program(_evaluate_on_line, *self._device_arguments).run
        value = self._create_line_function(np.zeros_like(self._x))(0.0)
        samples = [self._evaluate_with_noise(function, lambda c: c)[0] for _ in range(_NOISE_SAMPLE_COUNT)]
        return value, np.nanmax(np.abs(np.subtract(samples, value)), initial=0)

    def _evaluate_with_noise(self, function: Staged, on_constant: Hook) -> list[np.ndarray]:
        """Perturbs the result of every operation by about one ulp, which exposes cancellation in `function`."""
        return call_with_hooks(function, self._x, self._perturb, on_constant)

    def _perturb(self, x: np.ndarray) -> np.ndarray:
        if not jnp.issubdtype(x.dtype, jnp.inexact):
            return x
        info = jnp.finfo(x.dtype)
        self._max_eps = max(self._max_eps, float(info.eps))
        signs = self._rng.integers(0, 2, x.shape, np.int8) * 2 - 1
        min_spacing = float(info.smallest_subnormal) if info.bits == 16 else 0
        spacing = float(info.eps) * np.abs(x).astype(np.float64) + min_spacing
        return np.asarray(x + signs * spacing).astype(x.dtype)

    def _create_line_function(self, direction: np.ndarray) -> Callable[[float], float]:
        device_direction = jax.device_put(direction)
        return lambda t: float(self._line_program(*self._device_arguments, device_direction, np.float64(t)))

    def check_all_leaves(self) -> GradientCheck:
        if not np.isfinite(self._value):
            return self._create_report(Verdict.INCONCLUSIVE, f"fn is {self._value} here", 0)
        if not np.all(np.isfinite(self._gradient)):
            return self._create_report(
                Verdict.FAIL, "the gradient is not finite", np.argmin(np.isfinite(self._gradient))
            )
        outcomes = []
        for directions in self._generate_direction_groups():
            group_outcomes = [(*self._check_direction(direction), direction) for direction in directions]
            verdicts = [outcome[0] for outcome in group_outcomes]
            # One conclusive direction decides a leaf, because a few extreme entries may dominate the other.
            select = max if Verdict.FAIL in verdicts else min
            outcomes.append(select(group_outcomes, key=lambda outcome: outcome[:2]))
            outcomes = [max(outcomes, key=lambda outcome: outcome[:2])]
        verdict, _, slope, direction = outcomes[0]
        index = self._find_worst_entry(direction, slope.increment, verdict)
        slope = self._check_direction(self._create_unit_vector(index))[2]
        return self._create_report(verdict, _REASONS[verdict], index, slope.value, slope.error)

    def _create_unit_vector(self, index: int) -> np.ndarray:
        return np.eye(1, len(self._x), index)[0]

    def _generate_direction_groups(self) -> Iterator[list[np.ndarray]]:
        for start, stop in zip(self._layout.offsets, self._layout.offsets[1:], strict=False):
            if len(self._x) <= _MAX_COORDINATE_CHECKS or stop - start <= 2:
                yield from ([self._create_unit_vector(index)] for index in range(start, stop))
                continue
            magnitudes = np.abs(self._x[start:stop])
            relative_magnitudes = np.where(magnitudes > 0, magnitudes / magnitudes.max(), 1)
            directions = [np.zeros_like(self._x), np.zeros_like(self._x)]
            for direction, scale in zip(directions, (relative_magnitudes, np.ones(1)), strict=True):
                lengths = scale * self._rng.uniform(0.5, 1, len(magnitudes))
                direction[start:stop] = lengths * self._rng.choice([-1, 1], len(magnitudes))
            yield directions

    def _check_direction(self, direction: np.ndarray) -> tuple[Verdict, float, differences.Slope]:
        """Returns the verdict along `direction`, a severity that orders equal verdicts, and the measured slope."""
        support = np.flatnonzero(direction)
        length_scales = np.abs(self._x[support] / direction[support])
        scale = length_scales.max() or 1.0
        min_increment = _FLOAT64_EPS * (length_scales.min() or min(scale, 1.0) * 1e-8)
        slope = differences.measure_slope(
            self._create_line_function(direction), min_increment, scale, max(scale, 1.0), self._noise, self._max_eps
        )
        claimed_slope = self._gradient @ direction
        if slope.is_flat and claimed_slope == 0 and abs(slope.value) <= slope.error:
            return Verdict.PASS, 0.0, slope
        error = slope.error + np.abs(self._gradient_errors @ direction).max()
        discrepancy = abs(claimed_slope - slope.value)
        magnitude = max(abs(slope.value), float(np.linalg.norm(self._gradient[support] * direction[support])))
        absolute_tolerance = min(1e3 * self._max_eps, 1e-4) * slope.max_secant
        if discrepancy > _FAILURE_FACTOR * error + 1e-7 * magnitude + 1e3 * _FLOAT64_EPS * slope.max_secant:
            return Verdict.FAIL, discrepancy / magnitude, slope
        tolerance = np.clip(10 * np.sqrt(self._max_eps), 1e-4, 1e-2) * magnitude + absolute_tolerance
        error_ratio = np.nan_to_num((discrepancy + error) / tolerance, nan=np.inf)
        return Verdict.PASS if error_ratio <= 1 else Verdict.INCONCLUSIVE, error_ratio, slope

    def _find_worst_entry(self, direction: np.ndarray, increment: float, verdict: Verdict) -> int:
        """Bisects `direction` to find the entry with the largest discrepancy or, if inconclusive, the largest kink."""

        def compute_severity(indices: np.ndarray) -> float:
            partial_direction = np.zeros_like(direction)
            partial_direction[indices] = direction[indices]
            line = self._create_line_function(partial_direction)
            if verdict is Verdict.INCONCLUSIVE:
                return np.nan_to_num(abs(line(increment) + line(-increment) - 2 * self._value), nan=np.inf)
            return abs(differences.extrapolate_slope(line, increment) - self._gradient @ partial_direction)

        indices = np.flatnonzero(direction)
        while len(indices) > 1:
            indices = max(np.array_split(indices, 2), key=compute_severity)
        return int(indices[0])

    def _create_report(self, verdict: Verdict, reason: str, index: int | np.integer, *measured: float) -> GradientCheck:
        return GradientCheck(
            verdict, reason, *self._layout.locate_entry(index), float(self._gradient[index]), *map(float, measured)
        )


class _HostGradientChecker(_GradientChecker):
    """The checker for a function that JAX cannot trace, whose noise is estimated from its values."""

    def _prepare_function(self, fn: Callable[[Any], Any]) -> tuple[float, float]:
        self._function = fn
        value = to_host_scalar(fn(self._x.copy()))
        # On so short a line, a third difference is only rounding noise, even in float32 (Moré and Wild, 2011).
        line = self._create_line_function(np.where(self._x == 0, 1, self._x) * self._rng.uniform(-1, 1, len(self._x)))
        values = [line(t) for t in _NOISE_RADIUS * np.linspace(-1, 1, 4 * _NOISE_SAMPLE_COUNT)]
        noise = np.nanmax(np.abs(np.diff(values, 3)), initial=0) / 2
        if value.dtype == np.float32 or noise > _FLOAT64_EPS ** (2 / 3) * abs(value):
            self._max_eps = float(np.finfo(np.float32).eps)
        return float(value), max(noise, self._max_eps * abs(float(value)))

    def _create_line_function(self, direction: np.ndarray) -> Callable[[float], float]:
        def evaluate_line(t: float) -> float:
            try:
                return float(to_host_scalar(self._function(self._x + t * direction)))
            except (ArithmeticError, ValueError):  # outside its domain, where JAX would give NaN
                return np.nan

        return evaluate_line
