"""Retraces a jaxpr with different sharding types.

On a mesh with Explicit axes, and inside `shard_map`, an array's type includes its sharding, and each loop must preserve
that type. The library is written for plain types. Sharding is therefore removed from the types of a user's function,
and inside `shard_map` the varying axes are restored on the complete program.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from sgdjax._jax import derivatives, jaxprs, meshes
from sgdjax._jax.jaxprs import Equation, Jaxpr
from sgdjax.base.pytrees import PyTree, is_inexact

Cast = Callable[[Any], Any]
_TYPE_ONLY_PRIMITIVES = ("pvary", "reshard")


def remove_mesh_types(jaxpr: Jaxpr) -> Jaxpr:
    """Returns the open `jaxpr` without explicit shardings or varying axes in its types."""
    types = [v.aval for v in (*jaxpr.invars, *(v for equation in jaxpr.eqns for v in equation.outvars))]
    under_mesh = jax.sharding.get_abstract_mesh().explicit_axes
    if not under_mesh and not any(meshes.get_explicit_mesh(aval) or meshes.get_varying_axes(aval) for aval in types):
        return jaxpr
    return jaxprs.split_closed_jaxpr(_retrace(jaxpr, _identity))[0]


def call_on_each_device(function: Callable[..., PyTree], axes: frozenset[Any], *arguments: PyTree) -> PyTree:
    """Calls `function` inside `shard_map`, with every value marked as varying along `axes`."""
    leaves, structure = jax.tree.flatten(arguments)

    def call_flat(*inputs: Any) -> PyTree:
        return function(*jax.tree.unflatten(structure, inputs))

    plain_types = [jaxprs.get_plain_type(jax.typeof(x)) for x in leaves]
    closed, outputs = jax.make_jaxpr(call_flat, return_shape=True)(*plain_types)

    def mark_varying(x: Any) -> Any:
        missing = axes - meshes.get_varying_axes(jax.typeof(x))
        return lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x

    return jax.tree.unflatten(jax.tree.structure(outputs), _evaluate_with_cast(closed, mark_varying, *leaves))


def _identity(x: Any) -> Any:
    return x


def _evaluate_with_cast(code: Jaxpr, cast: Cast, *inputs: Any) -> list[Any]:
    """Evaluates `code`, applying `cast` to every input and intermediate value."""

    def apply_equation(equation: Equation, operands: list[Any]) -> list[Any]:
        name = equation.primitive.name
        if name in _TYPE_ONLY_PRIMITIVES:
            return operands
        if name in ("custom_jvp_call", "custom_vjp_call"):
            return _wrap_custom_rule(equation, cast)(*operands)
        _reject_collective(equation)
        params = {key: _remove_mesh_from_param(param) for key, param in equation.params.items()}
        if name != "shard_map":  # its body has its own types
            params = {key: jaxprs.map_subjaxprs(lambda inner: _retrace(inner, cast), x) for key, x in params.items()}
        return [cast(x) for x in jaxprs.bind(equation, operands, **params)]

    jaxpr, constants = jaxprs.split_closed_jaxpr(code)
    plain_constants = [np.asarray(x) if meshes.get_explicit_mesh(jax.typeof(x)) else x for x in constants]
    return jaxprs.interpret(
        jaxpr, [cast(x) for x in (*plain_constants, *inputs)], apply_equation, lambda atom: cast(atom.val)
    )


def _retrace(code: Jaxpr, cast: Cast) -> Any:
    plain_types = [jaxprs.get_plain_type(variable.aval) for variable in jaxprs.split_closed_jaxpr(code)[0].invars]
    with meshes.disable_explicit_mesh():
        types = jax.make_jaxpr(lambda *inputs: [cast(x) for x in inputs])(*plain_types).out_avals
        closed = jax.make_jaxpr(functools.partial(_evaluate_with_cast, code, cast))(*types)
    return closed if isinstance(code, core.ClosedJaxpr) else closed.jaxpr


def _remove_mesh_from_param(param: Any) -> Any:
    if isinstance(param, NamedSharding) and (param.mesh.explicit_axes or param.mesh.manual_axes):
        return None
    return meshes.make_automatic(param) if isinstance(param, Mesh | AbstractMesh) else param


def _reject_collective(equation: Equation) -> None:
    axis_names = jax.tree.leaves([equation.params.get(key) for key in ("axes", "axis_name")])
    if any(axis in jax.sharding.get_abstract_mesh().manual_axes for axis in axis_names):
        raise ValueError(
            "Inside shard_map each device performs an independent run, "
            f"so its functions cannot use {equation.primitive.name}. "
            "For one run over all devices, pass sharded data to minimize, with sampler=Shuffle(shards=...)."
        )


def _instantiate_zero(x: Any) -> Any:
    return np.zeros(x.shape, x.dtype) if isinstance(x, jax.custom_derivatives.SymbolicZero) else x


def _wrap_custom_rule(equation: Equation, cast: Cast) -> Callable[..., Any]:
    """JAX traces a custom rule lazily and with the original types, so this wraps it in a rule that retypes it."""
    old_types = [atom.aval for atom in equation.invars]
    primal = functools.partial(_evaluate_with_cast, jaxprs.get_called_jaxpr(equation), cast)

    def call_original(*inputs: Any) -> list[Any]:
        return jaxprs.bind(equation, inputs)

    def call_retyped(function: Callable[..., Any], types: Sequence[Any], *inputs: Any) -> Any:
        with equation.ctx.manager:
            closed, outputs = jax.make_jaxpr(function, return_shape=True)(*types)
        with meshes.disable_explicit_mesh():
            return jax.tree.unflatten(jax.tree.structure(outputs), _evaluate_with_cast(closed, cast, *inputs))

    input_count = len(old_types)
    if equation.primitive.name == "custom_jvp_call":

        def jvp_rule(inputs: Sequence[Any], argnums: list[int], tangents: list[Any]) -> Any:
            def jvp(*x: Any) -> Any:
                return derivatives.compute_jvp(call_original, x[:input_count], argnums, list(x[input_count:]))

            return call_retyped(jvp, [*old_types, *(old_types[i] for i in argnums)], *inputs, *tangents)

        return derivatives.define_jvp(primal, jvp_rule)

    def forward_rule(*inputs: Any) -> Any:
        # The flag is stored as a dict key, because keys are static and residual leaves are traced.
        return primal(*(x.value for x in inputs)), [{x.perturbed: x.value} for x in inputs]

    def backward_rule(residuals: Any, cotangents: Any) -> Any:
        inputs = jax.tree.leaves(residuals)
        argnums = [i for i, x in enumerate(residuals) if True in x]
        inexact_indices = [i for i, variable in enumerate(equation.outvars) if is_inexact(variable.aval)]

        def vjp(*x: Any) -> Any:
            def compute_inexact_outputs(*y: Any) -> list[Any]:
                return list(
                    filter(is_inexact, derivatives.fix_other_inputs(call_original, x[:input_count], argnums)(*y))
                )

            return jax.vjp(compute_inexact_outputs, *(x[i] for i in argnums))[1](list(x[input_count:]))

        output_cotangents = [_instantiate_zero(cotangents[i]) for i in inexact_indices]
        types = [*old_types, *(equation.outvars[i].aval for i in inexact_indices)]
        input_cotangents = dict(zip(argnums, call_retyped(vjp, types, *inputs, *output_cotangents), strict=True))
        return tuple(input_cotangents.get(i) for i in range(input_count))

    call = jax.custom_vjp(primal)
    call.defvjp(forward_rule, backward_rule, symbolic_zeros=True)
    return call
