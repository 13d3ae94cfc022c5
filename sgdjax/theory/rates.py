"""Rates of convergence: the iterations they imply, and their measurement from many runs."""

import math
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from sgdjax.base.checks import check_non_negative, validate_integer
from sgdjax.base.distributions import compute_t_quantile


def linear_iterations(ratio: float, start: float, target: float) -> int:
    """Counts the iterations that suffice for e_n < target if e_n ≤ ratio · e_(n−1) and e_0 = start.

    Args:
        ratio: The factor by which each iteration multiplies the error.
        start: The error e_0 at the start.
        target: The target error.

    Returns:
        The number of iterations.

    Raises:
        ValueError: If the ratio is not between 0 and 1.

    >>> sgdjax.theory.linear_iterations(0.9, 1.0, 1e-6)
    132
    """
    if not 0 < ratio < 1:
        raise ValueError(f"Linear convergence needs 0 < ratio < 1, not {ratio}.")
    if _is_below_target(start, target):
        return 0
    return math.floor(math.log2(target / start) / math.log2(ratio)) + 1


def quadratic_iterations(factor: float, start: float, target: float) -> int:
    """Counts the iterations that suffice for e_n < target if e_n ≤ factor · e_(n−1)² and e_0 = start.

    Args:
        factor: The constant of the quadratic rate.
        start: The error e_0 at the start.
        target: The target error.

    Returns:
        The number of iterations.

    Raises:
        ValueError: If `factor` · `start` is not between 0 and 1.

    >>> sgdjax.theory.quadratic_iterations(1.0, 0.5, 1e-6)
    5
    """
    if _is_below_target(start, target):
        return 0
    if not 0 < factor * start < 1:
        raise ValueError(f"Quadratic convergence needs 0 < factor · start < 1, not {factor * start}. Start closer.")
    return math.floor(math.log2(math.log2(factor * target) / math.log2(factor * start))) + 1


def sublinear_iterations(constant: float, target: float) -> int:
    """Counts the iterations that suffice for e_n < target if e_n ≤ constant / n.

    For an RMS error ε of SGD, the target is ε².

    Args:
        constant: The constant of the rate.
        target: The target error.

    Returns:
        The number of iterations.

    Raises:
        ValueError: If the target is not above 0.

    >>> sgdjax.theory.sublinear_iterations(2.0, 0.25)
    9
    """
    _is_below_target(constant, target)  # validates the arguments
    return math.floor(constant / target) + 1


def _is_below_target(start: float, target: float) -> bool:
    check_non_negative("The starting error", start)
    check_non_negative("target", target, zero=False)
    return start < target


def log_steps(last: int, count: int = 50) -> np.ndarray:
    """Chooses steps from 1 to `last`, evenly spaced in their logarithm, for `Record(at=...)`.

    Args:
        last: The last step.
        count: The maximum number of steps.

    Returns:
        The steps, sorted and without duplicates.

    >>> sgdjax.theory.log_steps(1000, 4).tolist()
    [1, 10, 100, 1000]
    """
    steps = np.geomspace(validate_integer("last", last, 1), 1, validate_integer("count", count, 1))
    return np.unique(np.rint(steps).astype(np.int64))


class Band(NamedTuple):
    """A mean and its confidence interval."""

    mean: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


def mean_band(values: npt.ArrayLike, *, axis: int = 0, level: float = 0.95) -> Band:
    """Computes the mean of independent runs, ± Student's t times its standard error. A NaN run makes it NaN.

    Args:
        values: The results of the runs.
        axis: The axis along which the runs lie.
        level: The confidence level.

    Returns:
        A `Band`, whose arrays lack that axis.

    Raises:
        ValueError: If there are fewer than 2 runs.

    >>> band = sgdjax.theory.mean_band([1.0, 2.0, 3.0])
    >>> [round(float(x), 2) for x in band]
    [2.0, -0.48, 4.48]
    """
    values = np.asarray(values, np.float64)
    run_count = values.shape[axis]
    if run_count < 2:
        raise ValueError(f"A confidence band needs at least 2 runs along axis {axis}, not {run_count}.")
    with np.errstate(all="ignore"):
        mean = values.mean(axis)
        half_width = compute_t_quantile(level, run_count - 1) * values.std(axis, ddof=1) / np.sqrt(run_count)
        return Band(mean, mean - half_width, mean + half_width)


class Rate(NamedTuple):
    """error ≈ constant · k^slope, and the slope's standard error."""

    slope: float
    standard_error: float
    constant: float


def fit_rate(steps: npt.ArrayLike, errors: npt.ArrayLike) -> Rate:
    """Fits a line to log(mean error) against log(steps). `errors` is one curve, or has one row for each run.

    Given runs, the standard error comes from their variance, which allows for the correlation between steps.
    Given one curve, it comes from the residuals, and is too small if those are correlated.

    Args:
        steps: The steps at which the errors were recorded.
        errors: The errors, with the steps along the last axis.

    Returns:
        The `Rate`.

    Raises:
        ValueError: If there are fewer than 3 steps, or if a mean error is not finite and above 0.

    >>> k = np.array([10, 100, 1000])
    >>> round(sgdjax.theory.fit_rate(k, 3 / k).slope, 9)
    -1.0
    """
    steps = np.asarray(steps, np.float64)
    curves = np.atleast_2d(np.asarray(errors, np.float64))
    if steps.ndim != 1 or curves.shape[1:] != steps.shape or len(np.unique(steps)) < 3:
        raise ValueError(
            "fit_rate needs 3 or more distinct steps and one error per step in each run; "
            f"got steps of shape {steps.shape} and errors of shape {curves.shape}."
        )
    mean = curves.mean(0)
    if not np.all((steps > 0) & (mean > 0) & np.isfinite(mean)):
        raise ValueError("fit_rate needs steps and mean errors that are finite and above 0. Remove the others.")
    x = np.log(steps)
    y = np.log(mean)
    weights = (x - x.mean()) / np.sum((x - x.mean()) ** 2)
    slope = weights @ y
    intercept = y.mean() - slope * x.mean()
    if len(curves) > 1:
        variance = np.var(curves / mean[None] @ weights, ddof=1) / len(curves)
    else:
        variance = np.sum((y - intercept - slope * x) ** 2) / (len(x) - 2) * (weights @ weights)
    return Rate(float(slope), float(np.sqrt(variance)), float(np.exp(intercept)))
