"""Converts user data to validated arrays."""

import functools
import math
import numbers
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from sgdjax.base.pytrees import PyTree, is_inexact, is_traced
from sgdjax.data import frames
from sgdjax.data.column_checks import ColumnChecks
from sgdjax.data.frames import map_columns
from sgdjax.data.rounding import USE_X64, CoarseColumns, ColumnRange, check_column_range
from sgdjax.data.sharding import spans_processes

_BYTES_PER_THREAD = 2**25
_ALIGNMENT_BYTES = 64


def load_arrays(data: PyTree, max_rows: int) -> tuple[PyTree, tuple[CoarseColumns, ...]]:
    """Returns validated JAX arrays with a common leading axis, and the columns that lost precision in the cast.

    JAX arrays are not copied.
    """
    arrays = as_arrays(data, "data")
    row_count = count_rows(arrays)
    if row_count == 0:
        raise ValueError("data is empty: it has 0 rows. Pass at least one example.")
    if row_count > max_rows:
        raise ValueError(f"data has {row_count:,} rows, past the limit of {max_rows:,}. Use a Stream.")
    labels = get_labels_by_leaf(data, "data")
    coarse_indices: dict[int, tuple[int, ...]] = {}  # by the id of the leaf

    def load_leaf(name: str, array: chex.Array) -> jax.Array:
        leaf = to_device(name, array, labels=labels.get(name, ()))
        if isinstance(array, np.ndarray) and array.dtype.kind == "f" and leaf.dtype.itemsize < array.dtype.itemsize:
            coarse_indices[id(leaf)] = ColumnRange.from_sample(array, leaf.dtype).find_imprecise_indices()
        return leaf

    loaded = map_columns(load_leaf, arrays, "data")
    return loaded, tuple(
        CoarseColumns(jax.tree_util.keystr(path), coarse_indices[id(leaf)])
        for path, leaf in jax.tree.leaves_with_path(loaded)
        if coarse_indices.get(id(leaf))
    )


def load_on_host(data: PyTree, name: str, columns: ColumnChecks, row_indices: np.ndarray | None = None) -> PyTree:
    """Returns validated NumPy arrays in the dtypes of a stream's `columns`, copied only if the dtype changes."""
    labels = get_labels_by_leaf(data, "")

    def load_leaf(path: jax.tree_util.KeyPath, array: Any) -> np.ndarray:
        leaf_name = jax.tree_util.keystr(path)
        array = columns.promote_dtype(leaf_name, np.asarray(array))
        cast = functools.partial(array.astype, copy=False)
        checked = _cast_and_validate(name + leaf_name, array, cast, False, row_indices, labels.get(leaf_name, ()))
        columns.observe(leaf_name, array, checked)
        return checked

    return jax.tree.map_with_path(load_leaf, as_arrays(data, name))


def get_labels_by_leaf(data: PyTree, name: str) -> dict[str, list[Any]]:
    return {name + jax.tree_util.keystr(path): frames.get_column_labels(x) for path, x in frames.list_columns(data)}


def as_arrays(data: PyTree, name: str) -> PyTree:
    """Returns numeric arrays of equal length, without reading their values."""
    arrays = map_columns(as_array, data, name, _is_single_array)
    paths_and_arrays = jax.tree.leaves_with_path(arrays)
    _check_lengths(
        [name + jax.tree_util.keystr(path) for path, _ in paths_and_arrays], [array for _, array in paths_and_arrays]
    )
    return arrays


def validate_weights(name: str, weights: object) -> chex.Array:
    """Returns one weight per row. Concrete weights are validated and converted to float64."""
    array = as_array(name, weights)
    array = array[:, 0] if array.shape[1:] == (1,) else array
    if array.ndim != 1:
        raise ValueError(f"{name} must hold one number for each row, but has shape {array.shape}.")
    if is_traced(array):
        return array.astype(jnp.result_type(array, float))
    array = np.asarray(array, np.float64)
    check_finite(name, array)
    if len(array) and not (array.min() >= 0 and array.max() > 0):
        raise ValueError(f"{name} must be at least 0 and not all 0, but row {array.argmin()} has {array.min()}.")
    return array


def count_rows(data: PyTree) -> int:
    return jax.tree.leaves(data)[0].shape[0]  # a SciPy sparse matrix has no len


def is_sparse(node: object) -> bool:
    return hasattr(node, "todense")


def _is_single_array(node: object) -> bool:
    return is_sparse(node) or (isinstance(node, list) and (_contains_numbers(node) or _is_list_of_rows(node)))


def _contains_numbers(node: object) -> bool:
    if isinstance(node, list | tuple):
        return not node or _contains_numbers(node[0])
    return isinstance(node, numbers.Number | np.generic)


def _is_list_of_rows(items: list[Any]) -> bool:
    if any(map(_contains_numbers, items[:2])):
        return False
    shapes = [jax.tree.map(np.shape, item) for item in items[:3]]
    return len(shapes) > 1 and all(shape == shapes[0] for shape in shapes)


def as_array(name: str, leaf: Any) -> Any:
    if isinstance(leaf, jax.Array):
        return leaf
    if is_sparse(leaf):
        raise TypeError(
            f"{name} is a sparse matrix. Pass a scipy.sparse matrix as X with a Linear objective, or make it dense. "
            "In a Stream it requires Auto. If the data also holds a large memory map, load that with np.array."
        )
    if isinstance(leaf, list) and not _contains_numbers(leaf):
        raise TypeError(
            f"{name} is a list of {len(leaf)} items of equal shape, which could be rows or columns. "
            "Stack rows into arrays with np.stack; put columns in a tuple, as in (x, y)."
        )
    if np.ma.is_masked(leaf):
        raise ValueError(f"{name} has masked entries. Drop those rows, or fill them with .filled(value).")
    try:
        array = frames.convert_to_numpy(leaf)
        if array.dtype == object:
            array = array.astype(float)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} is not a rectangular array of numbers: {error}") from error
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool) or array.dtype.kind == "m":
        raise TypeError(f"{name} has dtype {array.dtype}. {frames.suggest_conversion(array.dtype)}")
    return array


def _check_lengths(names: list[str], arrays: list[Any]) -> None:
    if not arrays:
        raise ValueError("data holds no arrays. Pass arrays with one row for each example, such as (X, y).")
    for name, array in zip(names, arrays, strict=True):
        if array.ndim == 0:
            raise ValueError(
                f"{name} is a single value, but every leaf needs one row for each example. "
                "Pass an array, or close over a constant in the loss."
            )
        if len(array) != len(arrays[0]):
            raise ValueError(
                f"{names[0]} has {len(arrays[0])} rows but {name} has {len(array)}. "
                "Every leaf needs one row for each example, along its first axis."
            )


def to_device(
    name: str, array: Any, padding: int = 0, check_columns: bool = True, labels: Sequence[Any] = ()
) -> jax.Array:
    """Validates `array`, appends `padding` rows of zeros and transfers it to the device."""
    if isinstance(array, jax.Array):
        if not is_traced(array):
            check_finite(name, array)
        return array

    def copy_with_padding(dtype: np.dtype) -> np.ndarray:
        copy = create_aligned_zeros((len(array) + padding, *array.shape[1:]), dtype)
        _map_in_threads(lambda target, rows: np.copyto(target, rows, casting="unsafe"), copy[: len(array)], array)
        return copy

    with jax.ensure_compile_time_eval():
        return jax.device_put(_cast_and_validate(name, array, copy_with_padding, check_columns, labels=labels))


def _cast_and_validate(
    name: str,
    array: np.ndarray,
    cast: Callable[[np.dtype], np.ndarray],
    check_columns: bool,
    row_indices: np.ndarray | None = None,
    labels: Sequence[Any] = (),
) -> np.ndarray:
    native_dtype = array.dtype.newbyteorder("=")
    dtype = jax.dtypes.canonicalize_dtype(float if native_dtype == np.longdouble else native_dtype)
    if dtype != native_dtype and native_dtype.kind in "iu":
        check_range(name, array, dtype, labels)
    with np.errstate(over="ignore"):
        copy = cast(dtype)
    check_finite(name, copy, array, row_indices, labels)
    if check_columns and dtype != native_dtype and native_dtype.kind == "f":
        check_column_range(name, array, copy.dtype, labels)
    return copy


def _map_in_threads(function: Callable[..., Any], *arrays: np.ndarray) -> list[Any]:
    """Maps `function` over row partitions in threads, because one core cannot saturate the memory bandwidth."""
    thread_count = min(os.cpu_count() or 1, arrays[0].nbytes // _BYTES_PER_THREAD)
    if thread_count < 2:
        return [function(*arrays)]
    with ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(np.errstate(all="ignore")(function), *(np.array_split(x, thread_count) for x in arrays)))


def create_aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Allocates zeros with the alignment that the CPU backend needs to use them without a copy."""
    byte_count = math.prod(shape) * dtype.itemsize
    buffer = np.zeros(byte_count + _ALIGNMENT_BYTES, np.uint8)
    return buffer[-buffer.ctypes.data % _ALIGNMENT_BYTES :][:byte_count].view(dtype).reshape(shape)


def check_finite(
    name: str, array: Any, original: Any = None, row_indices: np.ndarray | None = None, labels: Sequence[Any] = ()
) -> None:
    """Raises a `ValueError` that names the first row with NaN or infinity."""
    if not is_inexact(array):
        return
    is_on_host = isinstance(array, np.ndarray) or [d.platform for d in array.devices()] == ["cpu"]
    # A finite sum implies finite elements. This is the fastest test, and in NumPy it needs no compilation.
    with np.errstate(all="ignore"), jax.ensure_compile_time_eval():
        if is_on_host and array.dtype.itemsize >= 4:
            total = sum(_map_in_threads(lambda part: np.einsum("i->", part), np.asarray(array).reshape(-1)))
        else:
            total = jnp.sum(array * 0)
        if np.isfinite(total):
            return
    if spans_processes(array):
        raise ValueError(f"{name} holds NaN or infinity. Drop or replace such values.")
    nonfinite_indices = np.argwhere(~np.isfinite(np.atleast_1d(array)))
    if not len(nonfinite_indices):  # only the sum overflowed
        return
    index = tuple(nonfinite_indices[0].tolist())
    element = np.atleast_1d(array if original is None else original)[index]
    location = f"row {index[0] if row_indices is None else row_indices[index[0]]}"
    if index[1:]:
        location += f", {frames.describe_column(index[1:], labels)}"
    if np.isfinite(element):
        raise ValueError(f"{name} holds {element} at {location}, too large for {array.dtype}. Rescale it, or {USE_X64}")
    raise ValueError(
        f"{name} holds {'NaN' if np.isnan(element) else element} at {location}. Drop or replace such values."
    )


def check_range(name: str, array: np.ndarray, dtype: np.dtype, labels: Sequence[Any] = ()) -> None:
    limits = np.iinfo(dtype)
    for extreme in (array.min(initial=0), array.max(initial=0)):
        if not limits.min <= extreme <= limits.max:
            location = (
                f" in {frames.describe_column(np.argwhere(array == extreme)[0, 1:].tolist(), labels)}" if labels else ""
            )
            raise ValueError(f"{name} holds {extreme}{location}, which does not fit {dtype}. Renumber it, or {USE_X64}")
