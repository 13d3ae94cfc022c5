"""Detects columns, such as timestamps, whose variation is lost in rounding."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from sgdjax.base.pytrees import is_traced
from sgdjax.data.frames import describe_column
from sgdjax.data.sharding import spans_processes

SAMPLE_ROWS = 512
USE_X64 = 'call jax.config.update("jax_enable_x64", True).'
_MIN_LEVELS = 1000  # the minimum ratio of a column's range to its rounding error
_SAFE_LEVELS = 10**5  # above this ratio, rounding cannot affect a loss of ordinary sensitivity


class CoarseColumns(NamedTuple):
    """The columns of one data leaf whose rounding error is significant relative to their range."""

    path: str
    indices: tuple[int, ...]  # in a flattened row


class ColumnRange(NamedTuple):
    """For each column, its range and the largest error of rounding it to `dtype`."""

    low: np.ndarray
    high: np.ndarray
    error: np.ndarray
    dtype: DTypeLike

    @classmethod
    def from_array(cls, exact: np.ndarray, dtype: DTypeLike) -> "ColumnRange":
        exact = exact if exact.dtype.kind == "f" else exact.astype(np.float64)
        return cls(exact.min(0), exact.max(0), np.abs(exact - exact.astype(dtype)).max(0), np.dtype(dtype))

    @classmethod
    def from_sample(cls, exact: np.ndarray, dtype: DTypeLike) -> "ColumnRange":
        return cls.from_array(exact[:: max(1, len(exact) // SAMPLE_ROWS)], dtype)

    def merge(self, other: "ColumnRange") -> "ColumnRange":
        low = np.minimum(self.low, other.low)
        high = np.maximum(self.high, other.high)
        return ColumnRange(low, high, np.maximum(self.error, other.error), self.dtype)

    def is_coarse(self) -> np.ndarray:
        return self.error * _MIN_LEVELS > self.high - self.low

    def find_imprecise_indices(self) -> tuple[int, ...]:
        span = self.high - self.low
        return tuple(np.flatnonzero((self.error * _SAFE_LEVELS > span) & (span > 0)).tolist())

    def loses_variation(self) -> np.ndarray:
        """Whether each column loses its variation in rounding. False for a constant column."""
        return self.is_coarse() & (self.high - self.low > 1e-14 * np.maximum(np.abs(self.low), np.abs(self.high)))

    def check(self, name: str, *index_prefix: int, labels: Sequence[object] = ()) -> None:
        for column in np.argwhere(self.loses_variation()):
            index = [*index_prefix, *column]
            subject = f"{describe_column(index, labels)} of {name}" if index else name
            raise ValueError(
                f"{self.dtype} would flatten {subject}, which runs from "
                f"{self.low[*column]} to {self.high[*column]}. Subtract its mean and rescale it, or {USE_X64}"
            )


def _find_coarse_columns(exact: np.ndarray, dtype: DTypeLike) -> Iterator[tuple[np.ndarray, ColumnRange]]:
    """Yields the index of each column that is coarse in a sample of rows, and its range over all rows."""
    sample = ColumnRange.from_sample(exact, dtype)
    return ((column, ColumnRange.from_array(exact[:, *column], dtype)) for column in np.argwhere(sample.is_coarse()))


def check_column_range(name: str, exact: np.ndarray, dtype: DTypeLike, labels: Sequence[object] = ()) -> None:
    for column, column_range in _find_coarse_columns(exact, dtype):
        column_range.check(name, *column, labels=labels)


def _is_concrete_integer_array(array: chex.Array) -> bool:
    return not (is_traced(array) or spans_processes(array)) and jnp.issubdtype(array.dtype, jnp.integer)


def check_integer_range(name: str, array: chex.Array, labels: Sequence[object]) -> None:
    """Checks that an integer array keeps its variation when converted to floating point."""
    if _is_concrete_integer_array(array):
        check_column_range(name, np.asarray(array), jax.dtypes.canonicalize_dtype(float), labels)


def find_imprecise_ranges(array: chex.Array) -> list[tuple[int, int]]:
    """Returns the minimum and maximum of each integer column that would lose its variation in float32."""
    columns = _find_coarse_columns(np.asarray(array), np.float32) if _is_concrete_integer_array(array) else ()
    return [
        (int(column_range.low), int(column_range.high)) for _, column_range in columns if column_range.loses_variation()
    ]
