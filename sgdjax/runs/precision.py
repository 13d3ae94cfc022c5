"""Runs an eager call in float64, without a change to JAX's global setting."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from sgdjax._jax import debugging, placement
from sgdjax._jax.staging import find_staged, is_tracing_error
from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree
from sgdjax.data.streams.chunks import Stream
from sgdjax.objectives.problem import Problem

Prepared = TypeVar("Prepared")


class NeedsAmbientPrecision(Exception):
    """A call that is being prepared in float64 falls back to a method other than `Auto`."""


@dataclasses.dataclass(frozen=True)
class Precision:
    uses_x64: bool

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Sets the precision for internal computations, in which a NaN or an overflow is not an error."""
        with jax.enable_x64(self.uses_x64), debugging.disable_checks(), np.errstate(all="ignore"):
            yield


def get_ambient_precision() -> Precision:
    return Precision(jax.enable_x64.value)


def prepare_in_float64(
    prepare: Callable[[PyTree, bool], Prepared], data: PyTree, other_inputs: PyTree
) -> tuple[Prepared, Precision]:
    """Calls prepare(data, True) with x64 enabled, or prepare(data, False) if x64 would change the user's functions.

    The staged functions among the leaves of the result are checked for such a change.
    """
    ambient = get_ambient_precision()
    if not pytrees.will_be_traced(data, other_inputs) and placement.has_float64((data, other_inputs)):
        scoped_data = _with_x64_setting(data, ambient.uses_x64) if isinstance(data, Stream) else data
        with jax.enable_x64(True):
            try:
                prepared = prepare(scoped_data, True)
            except NeedsAmbientPrecision:
                pass
            except Exception as error:
                # For example, a float32 scan carry no longer matches. An error unrelated to x64 recurs below.
                if not is_tracing_error(error):
                    raise
            else:
                if not pytrees.is_traced(prepared) and _supports_float64(prepared):
                    return prepared, Precision(uses_x64=True)
    return prepare(data, False), ambient


def _supports_float64(prepared: PyTree) -> bool:
    """False if a callback has fixed dtypes, or if a loss casts to float32 or draws other random numbers."""
    nodes = jax.tree.leaves(prepared, is_leaf=lambda node: isinstance(node, Problem))
    losses = find_staged([node.summands for node in nodes if isinstance(node, Problem)])
    if any(staged.has_unconditional_callback for staged in find_staged(nodes)):
        return False
    return all(staged.coarsest_dtype == np.float64 and not staged.draws_64_bits for staged in losses)


def _with_x64_setting(stream: Stream, uses_x64: bool) -> Stream:
    """A stream that draws its chunks with `jax.random` would yield other numbers under another setting."""

    def iterate_chunks(chunks: Iterator[PyTree]) -> Iterator[PyTree]:
        while True:
            with jax.enable_x64(uses_x64):
                try:
                    chunk = next(chunks)
                except StopIteration:
                    return
            yield chunk

    return Stream(lambda epoch: iterate_chunks(iter(jax.enable_x64(uses_x64)(stream.fn)(epoch))))


@dataclasses.dataclass(frozen=True)
class ArrayType:
    """The array type in which the caller passed a parameter, and in which it is returned."""

    dtype: np.dtype
    is_numpy: bool
    sharding: jax.sharding.Sharding | None = None

    @classmethod
    def from_leaf(cls, leaf: Any, dtype: np.dtype) -> "ArrayType":
        """`dtype` is the one in the layout, which for a Python or NumPy number depends on the x64 setting."""
        if isinstance(leaf, jax.Array):
            is_committed = not pytrees.is_traced(leaf) and leaf.committed
            return cls(jax.dtypes.canonicalize_dtype(dtype), False, leaf.sharding if is_committed else None)
        original_dtype = np.result_type(leaf)
        if original_dtype.kind in "iu" or np.finfo(np.result_type(original_dtype, np.float32)).bits >= 64:
            return cls(np.result_type(np.float64, dtype), True)
        return cls(dtype, False)

    def convert(self, array: np.ndarray) -> Any:
        array = np.array(array, self.dtype)
        return array[()] if self.is_numpy else jax.device_put(array, self.sharding)


def get_result_type(array_types: list[ArrayType]) -> ArrayType:
    """Returns the array type of a loss or a covariance, for parameters of `array_types`."""
    dtypes = [jax.ShapeDtypeStruct((), array_type.dtype) for array_type in array_types]
    return ArrayType(pytrees.get_real_dtype(dtypes), any(array_type.is_numpy for array_type in array_types))


def convert_leaves(params: PyTree, array_types: list[ArrayType]) -> PyTree:
    leaves, structure = jax.tree.flatten(params)
    return jax.tree.unflatten(
        structure, [array_type.convert(leaf) for array_type, leaf in zip(array_types, leaves, strict=True)]
    )
