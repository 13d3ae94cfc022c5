"""Static analyses of a jaxpr: what depends on an input, and through which kinds of operation."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from sgdjax._jax import jaxprs
from sgdjax._jax.jaxprs import Equation, Jaxpr, get_called_jaxpr, split_closed_jaxpr
from sgdjax.base.pytrees import is_inexact

_SCALAR_OPERATIONS = frozenset({"add", "convert_element_type", "div", "mul", "neg", "reduce_sum", "reshape", "sub"})
_ELEMENTWISE_OPERATIONS = (_SCALAR_OPERATIONS - {"reduce_sum", "reshape"}) | {
    "abs",
    "clamp",
    "ge",
    "gt",
    "le",
    "lt",
    "max",
    "min",
    "select_n",
    "sign",
}


def find_float_dtypes(jaxpr: Jaxpr, inputs: Sequence[Any]) -> set[np.dtype]:
    """The dtypes of the floating-point values computed from `inputs`, excluding those inside loops."""
    reached = {id(variable): variable.aval.dtype for variable in inputs}
    dtypes = set()
    for equation in jaxpr.eqns:
        if not (positions := [i for i, atom in enumerate(equation.invars) if id(atom) in reached]):
            continue
        if (inner := get_called_jaxpr(equation)) is not None:
            callee = split_closed_jaxpr(inner)[0]
            dtypes |= find_float_dtypes(callee, [callee.invars[i] for i in positions])
        results = [variable for variable in equation.outvars if is_inexact(variable.aval)]
        if len(results) > 1:  # only some of them may depend on the inputs
            max_itemsize = max(variable.aval.dtype.itemsize for variable in results)
            results = [variable for variable in results if variable.aval.dtype.itemsize == max_itemsize]
        reached |= {id(variable): variable.aval.dtype for variable in results}
    return dtypes | set(reached.values())


def count_output_elements(jaxpr: Jaxpr) -> int:
    """Counts the output elements of all equations. A scan body counts once per iteration, as its gradient stores it."""
    element_count = 0
    for equation in jaxpr.eqns:
        repeat_count = equation.params["length"] if equation.primitive.name == "scan" else 1
        element_count += sum(getattr(variable.aval, "size", 0) for variable in equation.outvars)
        element_count += repeat_count * sum(map(count_output_elements, core.jaxprs_in_params(equation.params)))
    return element_count


def is_reduction(operation: str) -> bool:
    """Whether `operation` is a reduction, matrix product or convolution, each of which needs its own kernel."""
    return operation.startswith(("reduce", "dot", "conv_"))


def find_dependent_equations(jaxpr: Jaxpr, inputs: Sequence[Any]) -> Iterator[Equation]:
    """Yields the top-level equations whose results depend on `inputs`."""
    reached = set(map(id, inputs))
    for equation in jaxpr.eqns:
        if not reached.isdisjoint(map(id, equation.invars)):
            reached.update(map(id, equation.outvars))
            yield equation


def find_numeric_outputs(
    jaxpr: Jaxpr, inputs: Sequence[Any], ignored: Sequence[str] = ("stop_gradient",)
) -> list[bool]:
    """For each output, whether it depends on `inputs` through arithmetic, rather than as an index or a condition."""
    reached = set(map(id, inputs))
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        positions = [i for i, atom in enumerate(equation.invars) if id(atom) in reached]
        if not positions or name in ignored:
            continue
        if (inner := get_called_jaxpr(equation)) is not None:
            callee = split_closed_jaxpr(inner)[0]
            flags = find_numeric_outputs(callee, [callee.invars[i] for i in positions], ignored)
        elif name == "scan" and any(jnp.issubdtype(equation.invars[i].aval.dtype, jnp.inexact) for i in positions):
            flags = _find_scan_outputs(equation, set(positions), ignored)
        else:
            # An integer that enters a loop or a lookup is assumed to be an index.
            is_indexing = name.startswith(("gather", "dynamic_", "scatter", "scan", "while", "cond", "random_"))
            has_float_input = any(jnp.issubdtype(equation.invars[i].aval.dtype, jnp.inexact) for i in positions)
            dtype_category = jnp.inexact if has_float_input else jnp.number
            flags = [
                (has_float_input or not is_indexing) and jnp.issubdtype(v.aval.dtype, dtype_category)
                for v in equation.outvars
            ]
        reached.update(id(variable) for variable, flag in zip(equation.outvars, flags, strict=True) if flag)
    return [id(atom) in reached for atom in jaxpr.outvars]


def _find_scan_outputs(equation: Equation, positions: set[int], ignored: Sequence[str]) -> list[bool]:
    """Iterates to a fixed point, because a dependence can pass from one carried value to another."""
    body = split_closed_jaxpr(equation.params["jaxpr"])[0]
    carry = jaxprs.get_carry_range(equation)
    while True:
        flags = find_numeric_outputs(body, [body.invars[i] for i in positions], ignored)
        carried = {position for position, flag in zip(carry, flags, strict=False) if flag}
        if carried <= positions:
            return flags
        positions |= carried


def is_sum_over_entries(jaxpr: Jaxpr, inputs: Sequence[Any]) -> bool:
    """Whether `inputs` pass only through elementwise operations, and their sums only through `_SCALAR_OPERATIONS`."""
    reached = set(map(id, inputs))
    for equation in find_dependent_equations(jaxpr, inputs):
        positions = [i for i, atom in enumerate(equation.invars) if id(atom) in reached]
        reached.update(map(id, equation.outvars))
        if (inner := get_called_jaxpr(equation)) is not None:
            callee = split_closed_jaxpr(inner)[0]
            is_allowed = is_sum_over_entries(callee, [callee.invars[i] for i in positions])
        elif all(result.aval.shape for result in equation.outvars):
            is_allowed = equation.primitive.name in _ELEMENTWISE_OPERATIONS and all(
                equation.invars[i].aval.shape for i in positions
            )
        else:
            is_allowed = equation.primitive.name in _SCALAR_OPERATIONS
        if not is_allowed:
            return False
    return True


# Operations whose derivative can underflow. Without them, a derivative of 0 is exact.
SATURATING_OPERATIONS = frozenset({"cosh", "erf", "erfc", "exp", "exp2", "expm1", "logistic", "tanh"})


def desaturate_equation(equation: jaxprs.Equation) -> jaxprs.Equation | None:
    """Applies a saturating operation to sign(z) log(1 + log(1 + |z|)), which is below 10 in magnitude, not to z."""
    if equation.primitive.name not in SATURATING_OPERATIONS or equation.invars[0].aval.dtype.kind != "f":
        return None

    def apply_desaturated(z: jax.Array) -> jax.Array:
        compressed = jnp.sign(z) * jnp.log1p(jnp.log1p(jnp.abs(z)))
        return jaxprs.bind(equation, [compressed])[0]

    return jaxprs.create_call_equation(apply_desaturated, equation)


# Operations that can make a loss nonsmooth.
NONSMOOTH_OPERATIONS = frozenset(
    {"abs", "clamp", "max", "min", "reduce_max", "reduce_min", "select_n", "sign", "sort", "sqrt"}
)


def find_coefficients(jaxpr: Jaxpr, rows: Any, candidates: dict[int, Any]) -> set[int]:
    """The keys of the `candidates` whose first axis a product pairs with the last axis of the variable `rows`."""
    aliases = {id(variable): key for key, variable in candidates.items()} | {id(rows): -1}
    matches = set()
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        keys = [aliases.get(id(atom)) for atom in equation.invars]
        if name == "convert_element_type" and keys[0] is not None:
            aliases[id(equation.outvars[0])] = keys[0]
        elif -1 in keys and (inner := get_called_jaxpr(equation)) is not None:
            callee = split_closed_jaxpr(inner)[0]
            inputs = {key: variable for key, variable in zip(keys, callee.invars, strict=True) if key is not None}
            matches |= find_coefficients(callee, inputs.pop(-1), inputs)
        elif name in ("mul", "dot_general") and keys.count(-1) == 1 and None not in keys:
            side = keys.index(-1)
            if name == "mul":
                is_paired = all(atom.aval.ndim == 1 for atom in equation.invars)
            else:
                axes = equation.params["dimension_numbers"][0]
                is_paired = tuple(axes[side]) == (rows.aval.ndim - 1,) and tuple(axes[1 - side]) == (0,)
            matches |= {cast(int, keys[1 - side])} if is_paired else set()
    return matches
