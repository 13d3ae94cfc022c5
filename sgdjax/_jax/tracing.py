"""Tracing that uses the current values in a function's closure and the current x64 setting.

JAX caches its conversion of a NumPy array for as long as any trace references it. A later trace then gets the old
values, in the old precision, even if the array or the x64 setting has changed. Without the eviction below, a float64
fit of a jitted model that closes over a NumPy array makes the caller's next float32 call of that model fail. JAX has no
public interface for this cache except `jax.clear_caches`, which would discard the caller's programs.
"""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from sgdjax._jax import jaxprs
from sgdjax._jax.jaxprs import Equation, Jaxpr
from sgdjax._jax.placement import prefer_host
from sgdjax.base.pytrees import PyTree, is_key, is_traced

_retrace_context = jax.make_user_context(False)  # part of the key of JAX's caches, so jitted functions are retraced
_literal_array_cache: weakref.WeakKeyDictionary[Any, list[np.ndarray]] = weakref.WeakKeyDictionary()


def trace_uncached(function: Callable[..., Any], shapes: PyTree) -> tuple[Any, PyTree]:
    """The closed jaxpr and the output shapes."""

    def trace() -> tuple[Any, PyTree, list[np.ndarray]]:
        # A new wrapper each time, because JAX would return a cached trace of `function` itself.
        closed, outputs = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*shapes)
        arrays = _find_host_arrays(closed)
        return closed, outputs, [array for array in arrays if _evict_conversion(array)]

    closed, outputs, converted = trace()
    if any(map(_has_other_width, converted)):
        with _retrace_context(True):
            closed, outputs, _ = trace()
    return closed, outputs


def _has_other_width(array: np.ndarray) -> bool:
    """Whether `array` may have been converted under the opposite x64 setting."""
    is_x64 = jax.dtypes.canonicalize_dtype(float) == np.float64
    return array.dtype in ((np.float32, np.int32, np.complex64) if is_x64 else (np.float64, np.int64, np.complex128))


def _find_host_arrays(code: Jaxpr) -> list[np.ndarray]:
    """The NumPy arrays that a jaxpr holds as constants or literals, at any depth."""
    jaxpr, constants = jaxprs.split_closed_jaxpr(code)
    if jaxpr not in _literal_array_cache:
        atoms = [*jaxpr.outvars, *(atom for equation in jaxpr.eqns for atom in equation.invars)]
        arrays = [atom.val for atom in atoms if isinstance(atom, core.Literal) and isinstance(atom.val, np.ndarray)]
        for equation in jaxpr.eqns:
            for inner in jaxprs.list_subjaxprs(equation):
                arrays.extend(_find_host_arrays(inner))
        _literal_array_cache[jaxpr] = arrays
    return [*_literal_array_cache[jaxpr], *(x for x in constants if isinstance(x, np.ndarray))]


def _evict_conversion(array: np.ndarray) -> bool:
    """Evicts `array` from JAX's cache of converted NumPy arrays, and returns whether it was cached.

    A cache entry is a weak reference with a callback into jaxlib, which normally runs when `array` is freed. No
    compiled program depends on it. If a later JAX has no such entries, this is a no-op.
    """
    entries = [ref for ref in weakref.getweakrefs(array) if type(ref.__callback__).__module__ == "nanobind"]
    for entry in entries:
        entry.__callback__(entry)
    return bool(entries)


@contextlib.contextmanager
def use_full_precision(inputs: Any) -> Iterator[None]:
    """Enables x64 on a device that has it, disables TF32, and suppresses NumPy's floating-point warnings."""
    with (
        prefer_host(inputs, needs_float64=True),
        jax.enable_x64(True),
        jax.default_matmul_precision("highest"),
        np.errstate(all="ignore"),
    ):
        yield


_operations_key_cache: weakref.WeakKeyDictionary[Jaxpr, Hashable] = weakref.WeakKeyDictionary()


def compute_jaxpr_key(code: Jaxpr) -> Hashable:
    """A key of the operations and constants. It omits custom rules, which appear only in a trace of a derivative."""
    jaxpr, constants = jaxprs.split_closed_jaxpr(code)
    if jaxpr not in _operations_key_cache:
        _operations_key_cache[jaxpr] = _compute_operations_key(jaxpr)
    return _operations_key_cache[jaxpr], tuple(map(_compute_constant_key, constants))


def _compute_operations_key(jaxpr: Jaxpr) -> Hashable:
    variable_ids: dict[Any, int] = {}

    def define_variables(variables: Sequence[core.Var]) -> Hashable:
        for variable in variables:
            variable_ids.setdefault(variable, len(variable_ids))
        return tuple(variable.aval for variable in variables)

    def encode_operands(atoms: Sequence[Any]) -> Hashable:
        return tuple(
            (a.aval, _compute_constant_key(a.val)) if isinstance(a, core.Literal) else variable_ids[a] for a in atoms
        )

    inputs = define_variables([*jaxpr.constvars, *jaxpr.invars])
    # An equation's context holds settings that change its result, such as how random bits are made.
    body = tuple(
        (e.primitive, e.ctx, encode_operands(e.invars), _compute_params_key(e), define_variables(e.outvars))
        for e in jaxpr.eqns
    )
    return inputs, body, encode_operands(jaxpr.outvars)


def _compute_params_key(equation: Equation) -> Hashable:
    params = equation.params
    if equation.primitive.name in jaxprs.CUSTOM_RULE_PRIMITIVES:
        params = {name: x for name, x in params.items() if isinstance(x, core.Jaxpr | core.ClosedJaxpr)}
    return tuple((name, _compute_param_key(param)) for name, param in params.items())


def _compute_param_key(param: Any) -> Hashable:
    if isinstance(param, core.Jaxpr | core.ClosedJaxpr):
        return compute_jaxpr_key(param)
    if isinstance(param, tuple | list):
        return tuple(map(_compute_param_key, param))
    try:
        hash(param)
    except TypeError:
        return object()  # an unhashable parameter makes the key unique
    return param


def _compute_constant_key(constant: Any) -> Hashable:
    if is_traced(constant):
        return object()
    if is_key(constant):
        constant = jax.random.key_data(constant)
    return np.asarray(constant).tobytes()
