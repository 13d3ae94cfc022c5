"""Compares a library's closures without tracing them, which for an optimiser of many leaves is slow."""

import dataclasses
import types
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

_MAX_DEPTH = 48  # also terminates the recursion on a self-referential closure


@dataclasses.dataclass(frozen=True)
class HashableClosure:
    """An immutable function, equal to any other with the same code and captured values."""

    function: Callable[..., Any] = dataclasses.field(compare=False)
    key: Hashable

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.function(*arguments, **keywords)


def make_hashable(function: Callable[..., Any], package: str) -> HashableClosure | None:
    """None unless `function` captures only immutables and code of `package`, which must read no mutable global."""
    key = _compute_key(function, package, _MAX_DEPTH)
    return None if key is None else HashableClosure(function, key)


def _compute_key(value: Any, package: str, max_depth: int) -> tuple | None:
    kind: object
    if value is None or type(value) in (bool, int, float, str) or isinstance(value, np.number):
        return type(value), repr(value)  # distinguishes 1, 1.0 and True, and 0.0 from -0.0
    if isinstance(value, np.dtype):
        return type(value), value
    if isinstance(value, tuple):
        kind = type(value)
        parts = value
    elif isinstance(value, types.FunctionType) and value.__globals__.get("__name__", "").startswith(f"{package}."):
        captured = tuple(() if cell == types.CellType() else (cell.cell_contents,) for cell in value.__closure__ or ())
        kind = value.__code__
        parts = (captured, value.__defaults__, tuple((value.__kwdefaults__ or {}).items()))
    else:
        return None
    part_keys = [_compute_key(part, package, max_depth - 1) for part in parts] if max_depth else [None]
    return None if None in part_keys else (kind, *part_keys)
