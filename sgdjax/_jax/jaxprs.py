"""Traversal, rewriting and interpretation of jaxprs."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core

Jaxpr = Any  # open and closed jaxprs are one class in some JAX versions, and two in others
Equation = Any
CUSTOM_RULE_PRIMITIVES = frozenset({"custom_jvp_call", "custom_vjp_call", "custom_vmap_call"})
CALLBACK_PRIMITIVES = frozenset({"pure_callback", "io_callback", "ffi_call"})
_CALL_PRIMITIVES = frozenset({"jit", "custom_jvp_call", "custom_vjp_call", "remat2", "closed_call"})


def iterate_equations(jaxpr: Jaxpr, opaque: Collection[str] = ()) -> Iterator[Equation]:
    """Yields every equation recursively, without entering the primitives named in `opaque`."""
    for equation in jaxpr.eqns:
        yield equation
        if equation.primitive.name not in opaque:
            for inner in core.jaxprs_in_params(equation.params):
                yield from iterate_equations(inner, opaque)


def list_subjaxprs(equation: Equation) -> list[Any]:
    """The open or closed jaxprs among the parameters of an equation."""
    parameters = jax.tree.leaves(list(equation.params.values()))
    return [parameter for parameter in parameters if isinstance(parameter, core.Jaxpr | core.ClosedJaxpr)]


def split_closed_jaxpr(code: Jaxpr) -> tuple[Jaxpr, list[Any]]:
    """The jaxpr and the constants of an open or a closed jaxpr."""
    return getattr(code, "jaxpr", code), list(getattr(code, "consts", ()))


def get_called_jaxpr(equation: Equation) -> Any:
    """The jaxpr that `equation` calls, or None if it is not a call primitive."""
    if equation.primitive.name not in _CALL_PRIMITIVES:
        return None
    return equation.params.get("call_jaxpr", equation.params.get("jaxpr"))


def get_carry_range(scan: Equation) -> range:
    """The positions of the carry among the inputs of a scan. Only scanned values have another rank in its body."""
    body = split_closed_jaxpr(scan.params["jaxpr"])[0]

    def count_unscanned(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    end = count_unscanned(scan.invars, body.invars)
    return range(end - count_unscanned(scan.outvars, body.outvars), end)


def map_subjaxprs(function: Callable[[Any], Any], param: Any) -> Any:
    """Applies `function` to each jaxpr in an equation parameter. Returns `param` itself if none changes."""
    if isinstance(param, core.Jaxpr | core.ClosedJaxpr):
        return function(param)
    if not isinstance(param, tuple):
        return param
    items = [map_subjaxprs(function, item) for item in param]
    return param if _are_identical(items, param) else getattr(type(param), "_make", tuple)(items)


def _are_identical(new: Iterable[object], old: Iterable[object]) -> bool:
    return all(a is b for a, b in zip(new, old, strict=True))


def rewrite_equation(equation: Equation, replacement: Callable[[Equation], Equation | None]) -> Equation:
    if (new := replacement(equation)) is not None:
        return new
    params = {k: map_subjaxprs(lambda inner: rewrite(inner, replacement), v) for k, v in equation.params.items()}
    return equation if _are_identical(params.values(), equation.params.values()) else equation.replace(params=params)


def rewrite(code: Jaxpr, replacement: Callable[[Equation], Equation | None]) -> Any:
    """Replaces each equation of `code`, at any depth, by replacement(equation) unless that is None."""
    jaxpr = split_closed_jaxpr(code)[0]
    equations = [rewrite_equation(equation, replacement) for equation in jaxpr.eqns]
    if _are_identical(equations, jaxpr.eqns):
        return code
    if isinstance(code, core.Jaxpr):
        return code.replace(eqns=equations)
    return code.replace(jaxpr=jaxpr.replace(eqns=equations))


def create_call_equation(function: Callable[..., Any], equation: Equation) -> Equation:
    """An equation that calls `function` on the variables of `equation`. `function` must not close over an array."""
    call = jax.make_jaxpr(jax.jit(function))(*(atom.aval for atom in equation.invars)).eqns[-1]
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def bind(equation: Equation, operands: Sequence[Any], **overrides: Any) -> list[Any]:
    """Evaluates `equation` on `operands`, with `overrides` replacing its parameters."""
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params | overrides))
    return list(results) if primitive.multiple_results else [results]


def interpret(
    jaxpr: Jaxpr,
    inputs: Sequence[Any],
    apply: Callable[[Equation, list[Any]], Sequence[Any]],
    read_literal: Callable[[Any], Any] = lambda atom: atom.val,
) -> list[Any]:
    """Evaluates `jaxpr` by calling apply(equation, operands) on each equation. `inputs` starts with the constants."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(atom: Any) -> Any:
        return read_literal(atom) if isinstance(atom, core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, apply(equation, [read(atom) for atom in equation.invars]), strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def get_plain_type(aval: Any) -> jax.ShapeDtypeStruct:
    """The shape, dtype and weak type of `aval`, without its sharding."""
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=getattr(aval, "weak_type", False))
