"""Labelled data: pandas, polars and xarray objects. None of these libraries is imported."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from sgdjax.base.pytrees import PyTree
from sgdjax.base.values import static, value


class _Axis(NamedTuple):
    leaf_name: str
    position: int
    dimension: object  # xarray's name for the axis, or None
    labels: Any  # a pandas Index, or None


def _list_axes(leaf_name: str, leaf: Any) -> Iterator[_Axis]:
    if hasattr(leaf, "iloc"):
        yield _Axis(leaf_name, 0, None, leaf.index)
    elif hasattr(leaf, "indexes") and hasattr(leaf, "ndim"):
        for position, dimension in enumerate(leaf.dims):
            yield _Axis(leaf_name, position, dimension, leaf.indexes.get(dimension))


def _is_flat_list(node: object) -> bool:
    return isinstance(node, list) and bool(node) and np.isscalar(node[0])


def list_columns(tree: PyTree) -> list[tuple[jax.tree_util.KeyPath, Any]]:
    """Returns the leaves with their paths. A list of scalars counts as one leaf."""
    return jax.tree.leaves_with_path(tree, is_leaf=_is_flat_list)


def check_alignment(**trees: PyTree) -> None:
    """Raises a `ValueError` if pandas or xarray would align the arrays differently than by position."""
    distinct_axes: list[_Axis] = []
    for name, tree in trees.items():
        for path, leaf in list_columns(tree):
            for axis in _list_axes(name + jax.tree_util.keystr(path), leaf):
                # A list, so that the axis is checked against all others even if it repeats one.
                if not any([_check_axis_pair(axis, other) for other in distinct_axes]):
                    distinct_axes.append(axis)


def _check_axis_pair(axis: _Axis, other: _Axis) -> bool:
    """Raises a `ValueError` if the axes are misaligned. Returns whether they are identical."""
    is_same_dimension = axis.dimension is not None and axis.dimension == other.dimension
    if is_same_dimension and (axis.position == 0) != (other.position == 0):
        raise ValueError(
            f"Dimension {axis.dimension!r} is axis {axis.position} of {axis.leaf_name} but axis {other.position} of "
            f"{other.leaf_name}, and rows are paired along axis 0. Put the rows first with .transpose()."
        )
    if not (is_same_dimension or axis.position == other.position == 0) or axis.labels is None or other.labels is None:
        return False
    labels = axis.labels
    other_labels = other.labels
    if labels.equals(other_labels):
        return axis.dimension == other.dimension
    if len(labels) == len(other_labels) and labels.isin(other_labels).all() and other_labels.isin(labels).all():
        index = np.argmax(np.asarray(labels) != np.asarray(other_labels))
        raise ValueError(
            f"{axis.leaf_name} has the same index labels as {other.leaf_name} in another order, from "
            f"{'entry' if axis.position else 'row'} {index}, and arrays are paired by position. Align them with "
            ".loc[other.index] or .reindex_like(other), or pass .to_numpy() to keep the positions."
        )
    return False


def get_column_labels(leaf: object) -> list[Any]:
    """Returns the column labels of a DataFrame or an Arrow table, and an empty list for other types."""
    return list(getattr(leaf, "column_names", getattr(leaf, "columns", ())))


def describe_column(index: Sequence[int], labels: Sequence[object]) -> str:
    return f"column {labels[index[0]]!r}" if labels else f"column {', '.join(map(str, index))}"


def count_categories(column: Any) -> int:
    """Returns 0 unless `column` is a categorical pandas column."""
    return len(getattr(getattr(column, "dtype", None), "categories", ()))


def convert_to_numpy(leaf: Any) -> np.ndarray:
    """Converts by position, ignoring any index. Raises a `TypeError` that names the first non-numeric column."""
    if hasattr(leaf, "iloc"):
        return _convert_pandas(leaf)
    if type(leaf).__module__.startswith("polars"):
        for label, dtype in (leaf.to_frame() if hasattr(leaf, "to_frame") else leaf).schema.items():
            if not (dtype.is_numeric() or dtype.is_nested() or dtype.to_python() is bool):
                raise _create_dtype_error(label, dtype)
    return np.asarray(leaf)


def _convert_pandas(table: Any) -> np.ndarray:
    frame = table.to_frame() if table.ndim == 1 else table
    for index, (label, dtype) in enumerate(frame.dtypes.items()):
        if dtype.kind in "biufc":
            continue
        # In a matrix, the categories would share one slope. A Series of them may be ids or class labels.
        if table.ndim == 2 and count_categories(frame.iloc[:, index]):
            raise _create_dtype_error(label, dtype)
        try:
            frame.iloc[:, index].astype(object).astype(float)
        except (TypeError, ValueError):
            raise _create_dtype_error(label, dtype) from None
    array = table.to_numpy()
    return table.to_numpy(dtype=float, na_value=np.nan) if array.dtype == object else array


def suggest_conversion(dtype: object) -> str:
    """How to turn a column of this NumPy, pandas or polars dtype into numbers."""
    if str(dtype).lower().startswith(("date", "time", "duration")):
        return "Convert it to numbers in a unit of time, as in np.asarray(t - t.min()) / np.timedelta64(1, 'D')."
    return "Convert it to numbers, with pd.factorize for ids or pd.get_dummies for categories, or drop it."


def _create_dtype_error(label: object, dtype: object) -> TypeError:
    return TypeError(f"column {label!r} has dtype {dtype}. {suggest_conversion(dtype)}")


@dataclasses.dataclass(frozen=True)
class _InvalidColumn:
    """Compares by `key` only, so that the chunks of a stream have the same tree structure."""

    key: Any
    error_type: type[Exception] = dataclasses.field(compare=False)
    message: str = dataclasses.field(compare=False)


@value
class PartialDict(Mapping):
    """A dict of columns, in which reading an invalid one raises its error."""

    valid: dict[Any, PyTree]
    invalid: tuple[_InvalidColumn, ...] = static()

    def __getitem__(self, key: Any) -> PyTree:
        for column in self.invalid:
            if column.key == key:
                raise column.error_type(column.message)
        return self.valid[key]

    def __iter__(self) -> Iterator[Any]:
        return iter([*self.valid, *(column.key for column in self.invalid)])

    def __len__(self) -> int:
        return len(self.valid) + len(self.invalid)


def map_columns(
    convert: Callable[[str, Any], Any], data: PyTree, name: str, is_leaf: Callable[[Any], bool] = lambda _: False
) -> PyTree:
    """Maps `convert(name, leaf)` over the leaves. A dict in which only some entries fail becomes a `PartialDict`."""

    def convert_node(path: jax.tree_util.KeyPath, node: Any) -> Any:
        node_name = name + jax.tree_util.keystr(path)
        if not _is_dict(node):
            return convert(node_name, node)
        columns, invalid = (node.valid, list(node.invalid)) if isinstance(node, PartialDict) else (node, [])
        valid = {}
        for key, column in columns.items():
            try:
                valid[key] = map_columns(convert, column, f"{node_name}[{key!r}]", is_leaf)
            except (TypeError, ValueError) as error:
                invalid.append(_InvalidColumn(key, type(error), str(error)))
        if invalid and not valid:
            raise invalid[0].error_type(invalid[0].message)
        return PartialDict(valid, tuple(sorted(invalid, key=lambda column: str(column.key)))) if invalid else valid

    return jax.tree.map_with_path(convert_node, data, is_leaf=lambda node: _is_dict(node) or is_leaf(node))


def _is_dict(node: object) -> bool:
    return type(node) is dict or isinstance(node, PartialDict)
