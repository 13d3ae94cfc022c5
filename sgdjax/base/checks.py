"""Checks of scalar arguments."""

import contextlib
import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np

from sgdjax.base.pytrees import is_traced

TRACING_HINT = "The values are traced, so use jax.numpy and jnp.where, not NumPy and if."


def validate_integer(name: str, number: Any, min_value: int, max_value: int = 2**31 - 1) -> int:
    """Returns `number` as an int. Accepts integral floats such as 1e6."""
    if is_traced(number):
        raise TypeError(
            f"{name} fixes the shape of the compiled program, so it cannot be traced. "
            "Pass a Python int: close over it, or mark it static in jax.jit."
        )
    scalar = number.item() if hasattr(number, "item") and np.ndim(number) == 0 else number
    if isinstance(scalar, bool) or not isinstance(scalar, numbers.Real) or scalar % 1 != 0:
        raise TypeError(f"{name} must be a whole number, not {number!r}.")
    if not min_value <= int(scalar) <= max_value:  # type: ignore[call-overload]
        raise ValueError(f"{name} must be between {min_value} and {max_value:,}, not {number}.")
    return int(scalar)  # type: ignore[call-overload]


def check_non_negative(name: str, number: Any, *, zero: bool = True) -> None:
    """Requires a finite scalar that is >= 0, or > 0 unless `zero`. For a tracer, checks only the shape."""
    if np.ndim(number) != 0:
        raise ValueError(
            f"{name} must be one number, but has shape {np.shape(number)}. "
            "To try several values, use sgdjax.sweep or jax.vmap."
        )
    if is_traced(number):
        return
    if not (isinstance(number, numbers.Real) or hasattr(number, "dtype")):
        raise TypeError(f"{name} must be a number, not {number!r}.")
    if not (0 <= float(number) < np.inf and (zero or float(number) > 0)):
        raise ValueError(f"{name} must be finite and {'at least' if zero else 'above'} 0, not {number}.")


@contextlib.contextmanager
def add_error_note(note: str) -> Iterator[None]:
    """Adds a note to any error from a user's function, to say how it was called."""
    try:
        yield
    except Exception as error:
        error.add_note(note)
        raise


@contextlib.contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Wraps the imports of an optional dependency, and adds the install command to a ModuleNotFoundError."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'{error}. Install the {extra!r} extra of sgdjax: pip install "sgdjax[{extra}]", or pip install '
            f'".[{extra}]" in a clone.',
            name=error.name,
        ) from error
