"""Detects which derivatives of a function JAX supports, and supplies the missing ones."""

import enum
import functools
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from sgdjax._jax import jaxprs
from sgdjax._jax.jaxprs import Jaxpr
from sgdjax._jax.tracing import compute_jaxpr_key, trace_uncached
from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree, is_inexact

FlatFunction = Callable[..., Any]  # a function of arrays
_CACHE_SIZE = 64
_STEP_GROWTH_FACTOR = 100  # enlarges a finite-difference step whose effect is lost to rounding


class MissingDerivative(enum.Enum):
    """A derivative or batching rule that JAX lacks for a function."""

    NOTHING = enum.auto()
    REVERSE = enum.auto()  # for example, a while loop
    SECOND = enum.auto()  # for example, most custom_vjp rules
    BATCHED = enum.auto()  # for example, a callback with no vmap_method: rows are then evaluated sequentially


class Derivatives(NamedTuple):
    key: Hashable = None  # identifies the jaxprs of the derivatives, with every custom rule applied
    missing_derivative: MissingDerivative = MissingDerivative.NOTHING


def inspect_derivatives(jaxpr: Jaxpr, argnums: tuple[int, ...], order: int, reverse_only: bool = False) -> Derivatives:
    """Traces derivatives up to `order` with respect to `argnums`: the first in reverse mode, the rest forward."""
    # A jitted function reuses its jaxpr across calls, so the identity of the jaxpr identifies its custom rules.
    rule_jaxprs = tuple(map(weakref.ref, _find_jaxprs_with_rules(jaxpr)))
    entry = _get_cache_entry(compute_jaxpr_key(jaxpr), rule_jaxprs, argnums, order, reverse_only)
    if not entry:
        entry.append(_inspect_uncached(jaxpr, argnums, order, reverse_only))
    return entry[0]


@functools.lru_cache(maxsize=_CACHE_SIZE)
def _get_cache_entry(*key: Hashable) -> list[Derivatives]:
    return []


def _find_jaxprs_with_rules(jaxpr: Jaxpr) -> list[Jaxpr]:
    own = [jaxpr] if any(e.primitive.name in jaxprs.CUSTOM_RULE_PRIMITIVES for e in jaxpr.eqns) else []
    return own + [nested for inner in core.subjaxprs(jaxpr) for nested in _find_jaxprs_with_rules(inner)]


def _inspect_uncached(jaxpr: Jaxpr, argnums: tuple[int, ...], order: int, reverse_only: bool) -> Derivatives:
    shapes = [jaxprs.get_plain_type(variable.aval) for variable in jaxpr.invars]
    function: FlatFunction = functools.partial(jax.core.eval_jaxpr, jaxpr, [])
    if any(e.primitive.name == "custom_vmap_call" for e in jaxprs.iterate_equations(jaxpr)):
        function = _add_batched_call(function)
    traces = [_try_trace(function, shapes)] if order == 0 else []
    missing_derivative = MissingDerivative.NOTHING
    for level in range(order):
        derivative = (_make_vjp if level == 0 or reverse_only else _make_jvp)(function, argnums)
        trace = _try_trace(derivative, shapes)
        if trace is None and level == 0 and not reverse_only:
            derivative = _make_jvp(function, argnums)
            missing_derivative = MissingDerivative.REVERSE
            trace = _try_trace(derivative, shapes)
        if trace is None and (level != 1 or reverse_only):  # JAX raises the error if this derivative is used
            return Derivatives(object(), missing_derivative)
        if trace is None:
            missing_derivative = MissingDerivative.SECOND
            break
        function = derivative
        traces.append(trace)
    if (
        _contains_primitive(traces, jaxprs.CALLBACK_PRIMITIVES)
        and _try_trace(_add_batched_call(function), shapes) is None
    ):
        missing_derivative = MissingDerivative.BATCHED
    return Derivatives(tuple(map(compute_jaxpr_key, traces)), missing_derivative)


def _try_trace(function: FlatFunction, shapes: Sequence[Any]) -> Any:
    """Returns the closed jaxpr, or None if `function` cannot be traced or compiled."""
    try:
        closed = trace_uncached(function, shapes)[0]
    except Exception:  # each library raises a different exception for a missing derivative
        return None
    # JAX traces the forward derivative of a custom_vjp, and fails only on compiling it.
    return None if _contains_primitive([closed], {"custom_lin"}) else closed


def _contains_primitive(traces: list[Any], names: Collection[str]) -> bool:
    return any(e.primitive.name in names for closed in traces for e in jaxprs.iterate_equations(closed.jaxpr))


def _add_batched_call(function: FlatFunction) -> FlatFunction:
    return lambda *inputs: [*function(*inputs), *jax.vmap(function)(*(jnp.stack([x, x]) for x in inputs))]


def _make_vjp(function: FlatFunction, argnums: Sequence[int]) -> FlatFunction:
    def derivative(*inputs: Any) -> Any:
        def compute_inexact_outputs(*x: Any) -> list[Any]:
            return list(filter(is_inexact, fix_other_inputs(function, inputs, argnums)(*x)))

        outputs, backward = jax.vjp(compute_inexact_outputs, *(inputs[i] for i in argnums))
        return [*outputs, *backward(outputs)]

    return derivative


def _make_jvp(function: FlatFunction, argnums: Sequence[int]) -> FlatFunction:
    def derivative(*inputs: Any) -> Any:
        point = [inputs[i] for i in argnums]
        outputs_and_tangents = jax.jvp(fix_other_inputs(function, inputs, argnums), point, point)
        return list(filter(is_inexact, jax.tree.leaves(outputs_and_tangents)))

    return derivative


def has_second_derivative(jaxpr: Jaxpr, argnums: tuple[int, ...]) -> bool:
    """False if the second derivative with respect to `argnums` is a symbolic zero."""
    nonzero_tangents = []

    def record_tangents(inputs: Sequence[Any], tangent_argnums: list[int], tangents: list[Any]) -> Any:
        nonzero_tangents.extend(tangent_argnums)
        return inputs[0], tangents[0] if tangent_argnums else jnp.zeros_like(inputs[0])

    def compute_gradient(*inputs: Any) -> Any:
        function = fix_other_inputs(functools.partial(jax.core.eval_jaxpr, jaxpr, []), inputs, argnums)
        outputs, backward = jax.vjp(function, *(inputs[i] for i in argnums))
        return [
            define_jvp(lambda x: x, record_tangents)(gradient)
            for gradient in backward([jnp.ones_like(y) for y in outputs])
        ]

    shapes = [jaxprs.get_plain_type(variable.aval) for variable in jaxpr.invars]
    return _try_trace(_make_jvp(compute_gradient, argnums), shapes) is None or bool(nonzero_tangents)


def fix_other_inputs(function: FlatFunction, inputs: Sequence[Any], argnums: Sequence[int]) -> FlatFunction:
    """Returns `function` as a function of the inputs at `argnums`, with the other `inputs` held constant."""

    def partial(*values: Any) -> Any:
        overrides = dict(zip(argnums, values, strict=True))
        return function(*(overrides.get(i, x) for i, x in enumerate(inputs)))

    return partial


def define_jvp(function: FlatFunction, rule: Callable[[Sequence[Any], list[int], list[Any]], Any]) -> FlatFunction:
    """Gives `function` the JVP rule(inputs, argnums, tangents), where argnums lists the inputs with a tangent."""

    def jvp_rule(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        argnums = [i for i, t in enumerate(tangents) if not isinstance(t, jax.custom_derivatives.SymbolicZero)]
        return rule(primals, argnums, [tangents[i] for i in argnums])

    call = jax.custom_jvp(lambda *inputs: function(*inputs))
    call.defjvp(jvp_rule, symbolic_zeros=True)
    return call


def compute_jvp(function: FlatFunction, inputs: Sequence[Any], argnums: list[int], tangents: list[Any]) -> Any:
    return jax.jvp(fix_other_inputs(function, inputs, argnums), [inputs[i] for i in argnums], tangents)


def call_with_derivatives(
    missing_derivative: MissingDerivative, function: Callable[..., jax.Array], *arguments: PyTree
) -> jax.Array:
    """Calls the real scalar `function` and supplies `missing_derivative`. It must not close over a tracer."""
    leaves, structure = jax.tree.flatten(arguments)

    def call_flat(*inputs: Any) -> jax.Array:
        return function(*jax.tree.unflatten(structure, inputs))

    wrap: Any = jax.custom_batching.sequential_vmap if missing_derivative is MissingDerivative.BATCHED else lambda f: f

    def rule(inputs: Sequence[Any], argnums: list[int], tangents: list[Any]) -> Any:
        gradient = (
            _make_forward_gradient(call_flat, argnums)
            if missing_derivative is MissingDerivative.REVERSE
            else _make_gradient_with_numerical_jvp(call_flat, argnums, wrap)
        )
        value, gradients = gradient(*inputs)
        return value, _sum_inner_products(gradients, tangents).astype(value.dtype)

    return define_jvp(wrap(call_flat), rule)(*leaves)


def _sum_inner_products(gradients: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> jax.Array:
    return functools.reduce(jnp.add, [jnp.sum(s * t) for s, t in zip(gradients, tangents, strict=True)])


def _make_forward_gradient(function: FlatFunction, argnums: list[int]) -> FlatFunction:
    def compute_value_and_gradient(*inputs: Any) -> Any:
        gradients, value = jax.jacfwd(lambda *x: (function(*x),) * 2, tuple(argnums), has_aux=True)(*inputs)
        return value, gradients

    return compute_value_and_gradient


def _make_gradient_with_numerical_jvp(
    function: FlatFunction, argnums: list[int], wrap: Callable[[FlatFunction], FlatFunction]
) -> FlatFunction:
    """Returns a function for the value and the exact gradient. The gradient's JVP is a central difference."""

    def make_value_and_gradient(indices: list[int]) -> FlatFunction:
        return wrap(lambda *x: jax.value_and_grad(function, tuple(indices))(*x))

    def rule(inputs: Sequence[Any], tangent_argnums: list[int], tangents: list[Any]) -> Any:
        all_argnums = sorted({*argnums, *tangent_argnums})
        point = [inputs[i] for i in all_argnums]
        tangent_by_index = dict(zip(tangent_argnums, tangents, strict=True))
        direction = [tangent_by_index[i] if i in tangent_by_index else jnp.zeros_like(inputs[i]) for i in all_argnums]

        def evaluate_at(x: Sequence[Any]) -> Any:
            return fix_other_inputs(make_value_and_gradient(all_argnums), inputs, all_argnums)(*x)

        def multiply_hessian(_: object, v: jax.Array) -> jax.Array:
            return _compute_central_difference(lambda x: evaluate_at(x)[1], point, v)

        def select_requested(parts: Sequence[Any]) -> tuple[Any, ...]:
            return tuple(parts[all_argnums.index(i)] for i in argnums)

        value, gradients = evaluate_at(point)
        # JAX cannot transpose a finite difference. `custom_linear_solve` declares it linear and symmetric.
        product = lax.custom_linear_solve(lambda v: v, pytrees.ravel(direction), multiply_hessian, symmetric=True)
        value_tangent = _sum_inner_products(gradients, direction).astype(value.dtype)
        gradient_tangents = select_requested(pytrees.unravel(product, point))
        return (value, select_requested(gradients)), (value_tangent, gradient_tangents)

    return define_jvp(make_value_and_gradient(argnums), rule)


def _compute_central_difference(gradient: Callable[[PyTree], PyTree], point: PyTree, v: jax.Array) -> jax.Array:
    """The derivative of `gradient` along the flat vector `v`. The step changes each entry by at most ∛eps of its scale.

    The magnitude of an entry near 0 does not indicate its scale. A lower bound on the scales is therefore raised, up
    to 1, until the change in the gradient exceeds its rounding error.
    """
    x = pytrees.ravel(point)
    eps = max(float(jnp.finfo(leaf.dtype).eps) for leaf in point)

    def try_step(carry: Any) -> Any:
        min_scale = carry[0]
        rate = jnp.max(jnp.abs(v) / jnp.where(x == 0, 1, jnp.maximum(jnp.abs(x), min_scale)))
        step = eps ** (1 / 3) / jnp.where(rate > 0, rate, 1)

        def compute_shifted_gradient(sign: Any) -> jax.Array:
            return pytrees.ravel(gradient(pytrees.unravel(x + sign * step * v, point)))

        forward, backward = jax.vmap(compute_shifted_gradient)(np.array([1, -1], x.dtype))
        is_resolved = (pytrees.norm(forward - backward) > eps**0.5 * pytrees.norm(forward)) | (rate == 0)
        return min_scale * _STEP_GROWTH_FACTOR, is_resolved | (min_scale >= 0.5), (forward - backward) / (2 * step)

    initial = jnp.asarray(float(_STEP_GROWTH_FACTOR) ** -4, x.dtype), jnp.bool_(False), jnp.zeros_like(x)
    return lax.while_loop(lambda carry: ~carry[1], try_step, initial)[2]


def count_pending_derivatives(inputs: Sequence[Any]) -> int | None:
    """The order of the derivative that the enclosing transformations take of a function of `inputs`.

    Returns None under jit or a loop, whose jaxpr may be differentiated later.
    """
    max_level = 0

    def make_probe(level: int) -> FlatFunction:
        nonlocal max_level
        max_level = max(max_level, level)
        identity = jax.custom_jvp(lambda *x: x)
        identity.defjvp(lambda x, t: (make_probe(level + 1)(*x), t))
        return identity

    if pytrees.is_staging():
        return None
    make_probe(0)(*(x for x in inputs if pytrees.is_traced(x) and is_inexact(x)))
    return max_level
