"""Evaluates 0 · ∞ as 0 in a derivative.

One factor of the chain rule may be infinite where another is exactly 0, as in (dose / w) ** 0.7 at a dose of 0, in
1 / (1 + exp(z)) once exp overflows, or in the unused branch of a `where`. The derivative there is 0, but JAX returns
NaN.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from sgdjax._jax import jaxprs
from sgdjax._jax.derivatives import define_jvp, fix_other_inputs
from sgdjax._jax.jaxprs import Equation, Jaxpr
from sgdjax.base.pytrees import PyTree, is_inexact

# Operations that overflow, or whose derivative is infinite somewhere.
_SINGULAR_OPERATIONS = frozenset(
    {"acos", "acosh", "asin", "atan2", "atanh", "cbrt", "cosh", "div", "exp", "exp2", "expm1", "lgamma", "log"}
    | {"log1p", "pow", "rsqrt", "sinh", "sqrt"}
)
_HEADROOM = 256  # so that a sum of saturated products stays finite


def has_singular_operation(jaxpr: Jaxpr) -> bool:
    """Whether `jaxpr` has a singular operation outside `custom_jvp` calls, whose rules are assumed to be safe."""
    equations = jaxprs.iterate_equations(jaxpr, opaque={"custom_jvp_call"})
    return any(equation.primitive.name in _SINGULAR_OPERATIONS for equation in equations)


# The guards use `lax`, which traces several times faster than `jnp`. A derivative has dozens of them.
def _is_zero(x: jax.Array) -> jax.Array:
    return lax.eq(x, np.zeros((), x.dtype))


def _replace_nan(result: jax.Array, should_be_zero: jax.Array) -> jax.Array:
    return lax.select(lax.bitwise_and(lax.ne(result, result), should_be_zero), lax.full_like(result, 0), result)


def _multiply(a: jax.Array, b: jax.Array) -> jax.Array:
    return _replace_nan(lax.mul(a, b), lax.bitwise_or(_is_zero(a), _is_zero(b)))


def _multiply_saturating(a: jax.Array, b: jax.Array) -> jax.Array:
    product = _multiply(a, b)
    max_magnitude = np.array(jnp.finfo(a.dtype).max / _HEADROOM, a.dtype)
    are_factors_finite = lax.bitwise_and(lax.is_finite(a), lax.is_finite(b))
    has_overflowed = lax.gt(are_factors_finite, lax.is_finite(product))
    return lax.select(has_overflowed, lax.mul(lax.sign(product), max_magnitude), product)


def _divide(a: jax.Array, b: jax.Array) -> jax.Array:
    return _replace_nan(lax.div(a, b), lax.bitwise_or(_is_zero(a), lax.eq(lax.abs(b), np.array(np.inf, b.dtype))))


def _guard_equation(equation: Equation, saturates: bool) -> Equation | None:
    guarded = {"mul": _multiply_saturating if saturates else _multiply, "div": _divide}.get(equation.primitive.name)
    if guarded is None or any(map(_is_finite_nonzero_literal, equation.invars)):
        return None
    dtypes = {atom.aval.dtype for atom in (*equation.invars, *equation.outvars)}
    is_real = len(dtypes) == 1 and jnp.issubdtype(dtypes.pop(), jnp.floating)
    return jaxprs.create_call_equation(guarded, equation) if is_real else None


def _is_finite_nonzero_literal(atom: Any) -> bool:
    return isinstance(atom, core.Literal) and 0 < abs(atom.val) < math.inf


def _find_required_equations(jaxpr: Jaxpr, outputs: list[Any]) -> set[int]:
    """The ids of the top-level equations on which `outputs` depend."""
    required_ids = set(map(id, outputs))
    equation_ids = set()
    for equation in reversed(jaxpr.eqns):
        if not required_ids.isdisjoint(map(id, equation.outvars)):
            required_ids.update(map(id, equation.invars))
            equation_ids.add(id(equation))
    return equation_ids


def call_with_finite_factors(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """Calls `function`, replacing each non-finite factor of its forward or reverse derivative by 0."""
    leaves, structure = jax.tree.flatten(arguments)

    def call_flat(*inputs: Any) -> PyTree:
        return function(*jax.tree.unflatten(structure, inputs))

    def rule(inputs: Sequence[Any], argnums: list[int], tangents: list[Any]) -> Any:
        outputs, linear = jax.linearize(fix_other_inputs(call_flat, inputs, argnums), *(inputs[i] for i in argnums))
        jaxpr, factors = jaxprs.split_closed_jaxpr(jax.make_jaxpr(linear)(*tangents))
        factors = [jnp.where(jnp.isfinite(x), x, 0) if is_inexact(x) else x for x in factors]
        return outputs, jax.tree.unflatten(jax.tree.structure(outputs), jax.core.eval_jaxpr(jaxpr, factors, *tangents))

    return define_jvp(call_flat, rule)(*leaves)


def resolve_indeterminate_forms(
    derivative: Callable[[], PyTree], value_count: int = 0, exact_count: int | None = None
) -> PyTree:
    """Returns derivative(), with 0 · ∞ and 0 / 0 evaluated as 0. The first `value_count` outputs are unaffected.

    In forward mode the tangent of exp overflows before exp does, and a later division cannot recover it. Such a
    product is clamped to a finite value, which is acceptable for a curvature but not a gradient, unless one of the
    first `exact_count` outputs depends on it. None means all outputs.
    """
    closed, shapes = jax.make_jaxpr(derivative, return_shape=True)()
    jaxpr, constants = jaxprs.split_closed_jaxpr(closed)
    unchanged_ids = _find_required_equations(jaxpr, jaxpr.outvars[:value_count])
    exact_ids = _find_required_equations(jaxpr, jaxpr.outvars[:exact_count])

    def guard_equation(equation: Equation) -> Equation:
        if id(equation) in unchanged_ids:
            return equation
        guard = functools.partial(_guard_equation, saturates=id(equation) not in exact_ids)
        return jaxprs.rewrite_equation(equation, guard)

    guarded = jaxprs.rewrite(jaxpr, guard_equation)
    return jax.tree.unflatten(jax.tree.structure(shapes), jax.core.eval_jaxpr(guarded, constants))
