"""Finite differences: their error in a given precision, and slope estimates with error bounds."""

import enum
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax.typing import DTypeLike

from sgdjax._jax.staging import stage
from sgdjax._jax.tracing import use_full_precision
from sgdjax.base.pytrees import PyTree
from sgdjax.gradients.arithmetic import (
    MISSING_GRAD_MESSAGE,
    TRACING_ERRORS,
    FlatLayout,
    call_with_hooks,
    to_host_scalar,
    to_scalar,
)

_MAX_CHUNK_ELEMENTS = 2**20
_INCREMENT_RATIO = 4.0  # between consecutive increments


class Scheme(enum.Enum):
    """A way to estimate a derivative from values of f."""

    FORWARD = enum.auto()
    """(f(x + h) − f(x)) / h"""
    CENTRAL = enum.auto()
    """(f(x + h) − f(x − h)) / 2h"""
    COMPLEX_STEP = enum.auto()
    """Im f(x + ih) / h. It needs a real-analytic f: no abs, maximum or conjugate."""


def difference_errors(
    fn: Callable[[PyTree], chex.Numeric],
    params: PyTree,
    *,
    increments: npt.ArrayLike,
    dtype: DTypeLike,
    scheme: Scheme = Scheme.FORWARD,
    grad: Callable[[PyTree], PyTree] | None = None,
) -> np.ndarray:
    """Computes, for each increment h, the 2-norm of (difference estimate in `dtype`) − (the gradient in float64).

    Every operation of `fn` is rounded to `dtype`, so cancellation is reproduced. A reduction, a matrix
    product or a `lax` loop counts as one operation. The x64 setting has no effect and is left unchanged.

    Args:
        fn: A function of the parameters that returns one number.
        params: The point at which to take the differences.
        increments: The increments h.
        dtype: The floating-point type in which the differences are taken.
        scheme: The kind of difference.
        grad: The exact gradient, as a function of the parameters. The default is `jax.grad(fn)`. With it, `fn` may be
            a NumPy function, which gets arrays of `dtype`.

    Returns:
        The errors, in the shape of `increments`.

    Raises:
        ValueError: If an increment is not finite and above 0.

    >>> errors = sgdjax.difference_errors(lambda x: x**2, 1.0, increments=[0.5, 1e-9], dtype=jnp.float32)
    >>> errors.tolist()
    [0.5, 2.0]
    """
    increment_array = np.asarray(increments, np.float64)
    if not np.all(np.isfinite(increment_array) & (increment_array > 0)):
        raise ValueError(f"increments must be finite and above 0, not {increments!r}.")
    if not isinstance(scheme, Scheme):
        raise TypeError(f"scheme must be a sgdjax.Scheme, such as Scheme.CENTRAL, not {scheme!r}.")
    if not jnp.issubdtype(dtype, jnp.inexact):
        raise TypeError(f"dtype must be a floating-point type, not {dtype}.")
    real_dtype = jnp.finfo(dtype).dtype

    def round_to_dtype(x: np.ndarray) -> np.ndarray:
        if np.iscomplexobj(x):
            return np.asarray(round_to_dtype(x.real) + 1j * round_to_dtype(x.imag), x.dtype)
        return np.asarray(x).astype(real_dtype).astype(x.dtype)

    with use_full_precision(params):
        layout = FlatLayout(params)
        x = round_to_dtype(layout.vector)

        def evaluate_flat(vector: jax.Array) -> jax.Array:
            return to_scalar(fn(layout.unravel(vector)))

        direction_factor = 1j if scheme is Scheme.COMPLEX_STEP else 1.0
        chunk_size = min(len(x), max(1, _MAX_CHUNK_ELEMENTS // len(x)))
        try:
            staged = stage(jax.vmap(evaluate_flat), np.zeros((chunk_size, len(x))) * direction_factor)
        except TRACING_ERRORS as error:
            if grad is None:
                error.add_note(MISSING_GRAD_MESSAGE)
                raise
            staged = None
        if grad is None:
            exact_gradient = np.asarray(stage(jax.grad(evaluate_flat), x)(x))
        else:
            point = layout.unravel(x.copy() if staged is None else jnp.asarray(x))
            exact_gradient = np.concatenate(layout.ravel(grad(point)))

        def evaluate_offsets(offsets: np.ndarray) -> np.ndarray:
            points = x + direction_factor * offsets
            if staged is not None:
                return call_with_hooks(staged, points, round_to_dtype, round_to_dtype)[0]
            host_dtype = np.result_type(real_dtype, np.complex64) if scheme is Scheme.COMPLEX_STEP else real_dtype
            host_points = round_to_dtype(points).astype(host_dtype)
            values = [to_host_scalar(fn(layout.unravel(host_point))) for host_point in host_points]
            return round_to_dtype(np.array(values, points.dtype))

        def estimate_chunk(h: float, start: int) -> np.ndarray:
            offsets = round_to_dtype(h * np.eye(chunk_size, len(x), start))
            if scheme is Scheme.COMPLEX_STEP:
                return evaluate_offsets(offsets).imag / h
            if scheme is Scheme.CENTRAL:
                difference = round_to_dtype(evaluate_offsets(offsets) - evaluate_offsets(-offsets))
                return difference.astype(np.float64) / (2 * h)
            return round_to_dtype(evaluate_offsets(offsets) - evaluate_offsets(0 * offsets)).astype(np.float64) / h

        def estimate_gradient(h: float) -> np.ndarray:
            return np.concatenate([estimate_chunk(h, start) for start in range(0, len(x), chunk_size)])[: len(x)]

        errors = [np.linalg.norm(estimate_gradient(h) - exact_gradient) for h in increment_array.ravel()]
        return np.reshape(errors, increment_array.shape)


class Slope(NamedTuple):
    value: float
    error: float  # at a kink, large enough to include both one-sided slopes
    increment: float
    max_secant: float  # over the function's length scale; the reference magnitude for a slope near zero
    is_flat: bool


def extrapolate_slope(line: Callable[[float], float], h: float) -> float:
    """Computes the central difference at increment `h`, with the h² error term removed."""
    estimates = np.array([(line(t) - line(-t)) / (2 * t) for t in (h, _INCREMENT_RATIO * h)])
    return float(_extrapolate_richardson(estimates, 2)[0])


def _extrapolate_richardson(estimates: np.ndarray, order: int) -> np.ndarray:
    return (_INCREMENT_RATIO**order * estimates[:-1] - estimates[1:]) / (_INCREMENT_RATIO**order - 1)


def measure_slope(
    line: Callable[[float], float], min_increment: float, scale: float, max_increment: float, noise: float, eps: float
) -> Slope:
    """Estimates the slope of `line` at 0 from a geometric sequence of increments.

    The values of `line` have the absolute error `noise` near 0, plus the fraction `eps` of their change from `line(0)`.
    """
    largest = 2.0 ** np.floor(np.log2(max_increment))
    increment_count = max(np.ceil(np.log(largest / min_increment) / np.log(_INCREMENT_RATIO)), 8)
    h = largest / _INCREMENT_RATIO ** np.arange(increment_count)[::-1]
    center_value = line(0.0)
    forward, backward = (np.array([line(sign * t) for t in h]) - center_value for sign in (1, -1))
    noise = max(noise, np.nanmax(np.abs(forward + backward)[:3], initial=0))
    slopes = _extrapolate_richardson((forward - backward) / (2 * h), 2)
    slope_jumps = np.abs(_extrapolate_richardson((forward + backward) / h, 1))  # right slope minus left slope
    secants = np.maximum(np.abs(forward), np.abs(backward)) / h
    errors = np.abs(np.diff(slopes)) + slope_jumps[:-1] + (2 * noise / h + eps * secants)[:-2]
    errors[~np.isfinite(errors)] = np.inf

    # Increase the increment only while the estimates agree: at a large one, any bounded function has a slope near 0.
    best_index = 0
    lower = -np.inf
    upper = np.inf
    for index, error in enumerate(errors):
        if np.isfinite(error):
            lower = max(lower, slopes[index] - 3 * error)
            upper = min(upper, slopes[index] + 3 * error)
            if lower > upper or (error > 100 * errors[best_index] and errors[best_index] < abs(slopes[best_index])):
                break
            best_index = index if error < errors[best_index] else best_index
    secants = secants[(h >= h[best_index]) & (h <= max(scale, h[best_index]))]
    max_secant = np.max(secants[np.isfinite(secants)], initial=0)
    is_flat = not np.any(np.concatenate([forward, backward])[np.tile(h <= 1e-4 * scale, 2)])
    return Slope(slopes[best_index], errors[best_index], h[best_index], max_secant, is_flat)
