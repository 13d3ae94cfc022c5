"""Checks of a stream's columns that depend on more than one chunk."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sgdjax._jax.checking_interpreter import NO_INDICES
from sgdjax.base.pytrees import PyTree
from sgdjax.data.frames import get_column_labels, list_columns
from sgdjax.data.rounding import SAMPLE_ROWS, CoarseColumns, ColumnRange


@dataclasses.dataclass
class IndexHistory:
    """The indices seen in earlier windows. A negative index and the index it wraps to may be in different windows."""

    max_indices: np.ndarray = dataclasses.field(default_factory=lambda: NO_INDICES.max_index)
    # By slot, the index that an unmasked negative one wraps to and its error message, or None if it was masked.
    negatives: dict[int, tuple[int, str] | None] = dataclasses.field(default_factory=dict)


class ColumnChecks:
    def __init__(self, is_linear: bool) -> None:
        self._is_linear = is_linear  # a linear model's X is cast to floating point even if it holds integers
        self._column_positions: dict[str, dict[Any, int]] = {}
        self._series_leaves: dict[Any, str] = {}
        self._ranges: dict[str, ColumnRange] = {}
        self._dtypes: dict[str, np.dtype] = {}
        self._reported_leaves: set[str] = set()
        self._row_count = 0

    def check_order(self, chunk: PyTree, name: str) -> None:
        """Checks that each named column keeps its position from the first chunk, since columns are read by position."""
        series_leaves = {
            x.name: jax.tree_util.keystr(path)
            for path, x in list_columns(chunk)
            if hasattr(x, "to_frame") and len(x.shape) == 1
        }
        for label, leaf_name in series_leaves.items():
            if label is not None and self._series_leaves.setdefault(label, leaf_name) != leaf_name:
                raise ValueError(
                    f"{name}{leaf_name} is column {label!r}, which the first chunk had at "
                    f"data{self._series_leaves[label]}. Yield the columns in one order."
                )
        for path, frame in list_columns(chunk):
            labels = get_column_labels(frame)
            leaf_name = jax.tree_util.keystr(path)
            positions = {label: position for position, label in enumerate(labels)}
            first_positions = self._column_positions.setdefault(leaf_name, positions)
            moved_labels = [label for label, index in positions.items() if first_positions.get(label, index) != index]
            if moved_labels:
                raise ValueError(
                    f"{name}{leaf_name} has column {moved_labels[0]!r} at position {positions[moved_labels[0]]}, "
                    f"but the first chunk had it at {first_positions[moved_labels[0]]}. "
                    "Select the columns in one order, as in chunk[columns] with a fixed list of names."
                )

    def get_labels(self, leaf_name: str) -> list[Any]:
        return list(self._column_positions.get(leaf_name, ()))

    def promote_dtype(self, leaf_name: str, array: np.ndarray) -> np.ndarray:
        """Casts `array` to a dtype that also represents the earlier chunks. CSV readers infer dtypes per chunk."""
        if not len(array):
            return array
        dtype = self._dtypes.setdefault(leaf_name, array.dtype)
        if array.dtype == dtype:
            return array
        with np.errstate(all="ignore"):
            if np.array_equal(cast := array.astype(dtype), array):  # so ids remain usable as indices
                return cast
        is_inexact = jnp.issubdtype(dtype, jnp.inexact) or jnp.issubdtype(array.dtype, jnp.inexact)
        self._dtypes[leaf_name] = np.result_type(*[np.float32] * is_inexact, dtype, array.dtype)
        return array.astype(self._dtypes[leaf_name], copy=False)

    def observe(self, leaf_name: str, exact: np.ndarray, rounded: np.ndarray) -> None:
        if self._is_linear and leaf_name == "[0]" and rounded.dtype.kind in "iu":
            rounded = rounded.astype(jax.dtypes.canonicalize_dtype(float))
        if rounded.dtype.kind == "f" and rounded.dtype != exact.dtype and len(exact):
            new_range = ColumnRange.from_sample(exact, rounded.dtype)
            old_range = self._ranges.get(leaf_name)
            if old_range is not None and old_range.low.shape == new_range.low.shape:
                new_range = old_range.merge(new_range)
            self._ranges[leaf_name] = new_range
            self._row_count += len(exact)

    def pop_coarse_columns(self) -> list[CoarseColumns]:
        """Returns the coarse columns found so far. Each leaf is reported only once."""
        coarse = [
            CoarseColumns(leaf_name, column_range.find_imprecise_indices())
            for leaf_name, column_range in self._ranges.items()
        ]
        coarse = [columns for columns in coarse if columns.indices and columns.path not in self._reported_leaves]
        self._reported_leaves.update(columns.path for columns in coarse)
        return coarse

    def check_column_range(self, is_complete: bool) -> None:
        # A small sample may underestimate the range.
        if is_complete or self._row_count >= SAMPLE_ROWS * len(self._ranges):
            for leaf_name, column_range in self._ranges.items():
                column_range.check("data" + leaf_name, labels=self.get_labels(leaf_name))
