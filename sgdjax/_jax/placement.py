"""Moves small eager calls from an accelerator to the host CPU, which has float64 and no launch latency."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax

from sgdjax._jax import meshes
from sgdjax.base.pytrees import PyTree, will_be_traced

Parameters = ParamSpec("Parameters")
Output = TypeVar("Output")
_FLOAT64_PLATFORMS = ("cpu", "gpu")
_MAX_HOST_ELEMENTS = 2**20


def has_float64(arrays: PyTree = None) -> bool:
    return meshes.get_platform(arrays) in _FLOAT64_PLATFORMS


def prefer_host(inputs: PyTree, needs_float64: bool = False) -> contextlib.AbstractContextManager[object]:
    """Makes the CPU the default device if `inputs` are small, or if they need float64 and the accelerator has none.

    It does nothing under a transformation, or if the caller has chosen a device or a mesh.
    """
    has_default_device = jax.config.jax_default_device is not None  # type: ignore[attr-defined]
    if jax.default_backend() == "cpu" or has_default_device or will_be_traced(inputs):
        return contextlib.nullcontext()
    leaves = jax.tree.leaves(inputs, is_leaf=lambda node: hasattr(node, "element_count"))
    is_placed = any(getattr(leaf, "committed", False) for leaf in leaves if isinstance(leaf, jax.Array))
    is_small = sum(map(_count_elements, leaves)) <= _MAX_HOST_ELEMENTS
    if (
        is_placed
        or not jax.sharding.get_abstract_mesh().empty
        or not (is_small or (needs_float64 and not has_float64()))
    ):
        return contextlib.nullcontext()
    try:
        return jax.default_device(jax.local_devices(backend="cpu")[0])
    except RuntimeError:  # JAX_PLATFORMS excludes the CPU
        return contextlib.nullcontext()


def _count_elements(leaf: object) -> float:
    return getattr(leaf, "element_count", None) or getattr(leaf, "nnz", None) or math.prod(getattr(leaf, "shape", ()))


def with_host_preference(function: Callable[Parameters, Output]) -> Callable[Parameters, Output]:
    """Applies `prefer_host` to all arguments of `function`."""

    @functools.wraps(function)
    def wrapper(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Output:
        with prefer_host((arguments, keywords)):
            return function(*arguments, **keywords)

    return wrapper
