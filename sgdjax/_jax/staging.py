"""Converts a user's function into a pytree that compares equal to any function with the same jaxpr.

Each call retraces the function, so changes to globals take effect. Its arrays become leaves and its operations a
hashable key, so an equal function reuses the compiled program.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from sgdjax._jax import dataflow, derivatives, indeterminate, jaxprs, leaf_vectorization, retyping
from sgdjax._jax.derivatives import Derivatives, MissingDerivative
from sgdjax._jax.jaxprs import Equation, Jaxpr
from sgdjax._jax.tracing import compute_jaxpr_key, trace_uncached
from sgdjax.base.pytrees import (
    PyTree,
    count_bytes,
    count_elements,
    find_coarsest,
    get_shapes,
    is_inexact,
    is_key,
    is_traced,
)
from sgdjax.base.values import static, value

_CACHE_SIZE = 64
_PRODUCT_PRIMITIVES = frozenset({"dot_general", "conv_general_dilated"})
_TRACING_ERROR_ATTRIBUTE = "_sgdjax_is_tracing_error"
_DEBUG_INFO = core.DebugInfo("sgdjax", "staged function", None, None)


@dataclasses.dataclass(frozen=True, eq=False)
class _Code:
    """A jaxpr of the constants and the arguments, equal to any other with the same operations and derivatives."""

    jaxpr: Jaxpr
    inputs: Any  # the structure of the arguments
    outputs: PyTree
    order: int = 0  # of the derivatives that the library takes
    derivatives: Derivatives = Derivatives()

    @functools.cached_property
    def operations(self) -> frozenset[str]:
        return frozenset(equation.primitive.name for equation in jaxprs.iterate_equations(self.jaxpr))

    @functools.cached_property
    def precise_jaxpr(self) -> Jaxpr:
        """The jaxpr with the highest precision in each product that was traced without one."""

        def set_precision(equation: Equation) -> Equation | None:
            if equation.primitive.name not in _PRODUCT_PRIMITIVES or equation.params["precision"] is not None:
                return None
            return equation.replace(params=equation.params | {"precision": (jax.lax.Precision.HIGHEST,) * 2})

        return jaxprs.rewrite(self.jaxpr, set_precision)

    @functools.cached_property
    def reduction_count(self) -> int:
        return sum(dataflow.is_reduction(equation.primitive.name) for equation in jaxprs.iterate_equations(self.jaxpr))

    @functools.cached_property
    def first_argument_slice(self) -> slice:
        """The positions of the first argument's leaves in `jaxpr.invars`."""
        start = len(self.jaxpr.invars) - self.inputs.num_leaves
        return slice(start, start + self.inputs.children()[0].num_leaves)

    @functools.cached_property
    def activation_count(self) -> int:
        jaxpr = self.jaxpr
        first_argument = self.first_argument_slice
        other_inputs = jaxpr.invars[first_argument.stop :]
        other_dependent_ids = set(map(id, dataflow.find_dependent_equations(jaxpr, other_inputs)))
        first_dependents = dataflow.find_dependent_equations(jaxpr, jaxpr.invars[first_argument])
        equations = [equation for equation in first_dependents if id(equation) in other_dependent_ids]
        return dataflow.count_output_elements(jaxpr.replace(eqns=equations))

    @functools.cached_property
    def coarsest_dtype(self) -> np.dtype:
        inputs = [variable for variable in self.jaxpr.invars[self.first_argument_slice] if is_inexact(variable.aval)]
        return find_coarsest({np.float64, *dataflow.find_float_dtypes(self.jaxpr, inputs)})

    @functools.cached_property
    def _key(self) -> tuple[int, Hashable]:
        key = compute_jaxpr_key(self.jaxpr), self.inputs, jax.tree.structure(self.outputs), self.order, self.derivatives
        return hash(key), key

    def find_inexact_inputs(self, positions: slice) -> tuple[int, ...]:
        return tuple(i for i, variable in list(enumerate(self.jaxpr.invars))[positions] if is_inexact(variable.aval))

    def __hash__(self) -> int:
        return self._key[0]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Code) and self._key == other._key


@value
class Staged:
    """A function traced at fixed argument shapes."""

    constants: tuple[Any, ...]
    code: _Code = static()

    def __call__(self, *arguments: PyTree) -> Any:
        # JAX applies this setting at trace time only, so it would not reach the products in a jaxpr.
        is_precise = jax.config.jax_default_matmul_precision == "highest"  # type: ignore[attr-defined]
        jaxpr = self.code.precise_jaxpr if is_precise else self.code.jaxpr
        results = jax.core.eval_jaxpr(jaxpr, [], *self.constants, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(self.outputs), results)

    @property
    def outputs(self) -> PyTree:
        """The shapes and dtypes that a call returns."""
        return self.code.outputs

    @property
    def first_argument_shape(self) -> tuple[int, ...]:
        return self.code.jaxpr.invars[len(self.constants)].aval.shape

    @property
    def max_equation_bytes(self) -> int:
        """The maximum output size, in bytes, of an equation that depends on the arguments."""
        varying = dataflow.find_dependent_equations(self.code.jaxpr, self.code.jaxpr.invars[len(self.constants) :])
        return max([1, *(count_bytes([v.aval for v in equation.outvars]) for equation in varying)])

    @property
    def missing_derivative(self) -> MissingDerivative:
        """Which of the derivatives requested by `with_derivative_order` JAX lacks."""
        return self.code.derivatives.missing_derivative

    @property
    def has_custom_rules(self) -> bool:
        return not self.code.operations.isdisjoint(jaxprs.CUSTOM_RULE_PRIMITIVES)

    @property
    def can_be_indeterminate(self) -> bool:
        """Whether a derivative might multiply 0 by infinity."""
        return indeterminate.has_singular_operation(self.code.jaxpr)

    @property
    def has_callback(self) -> bool:
        return not self.code.operations.isdisjoint(jaxprs.CALLBACK_PRIMITIVES)

    @property
    def is_piecewise_linear(self) -> bool:
        """Whether the second derivative in the first argument is a symbolic zero, as for abs or maximum."""
        has_all_derivatives = self.missing_derivative is MissingDerivative.NOTHING
        return has_all_derivatives and _is_piecewise_linear(self.code)

    @property
    def is_sum_over_entries(self) -> bool:
        """Whether the jaxpr sums an elementwise function of the first argument, which must be an array."""
        jaxpr = self.code.jaxpr
        return dataflow.is_sum_over_entries(jaxpr, [jaxpr.invars[len(self.constants)]])

    @property
    def activation_count(self) -> int:
        """The number of computed elements that depend on both the first argument and another argument."""
        return self.code.activation_count

    @property
    def coarsest_dtype(self) -> np.dtype:
        """The least precise dtype among the floating-point values that depend on the first argument."""
        return self.code.coarsest_dtype

    @property
    def draws_64_bits(self) -> bool:
        """Whether it has a random draw that would differ with x64 off."""
        draws = (each for each in jaxprs.iterate_equations(self.code.jaxpr) if each.primitive.name == "random_bits")
        return "random_bits" in self.code.operations and any(each.params["bit_width"] == 64 for each in draws)

    @property
    def has_unconditional_callback(self) -> bool:
        """A callback inside a `cond` is excluded, because it is assumed to be a runtime check such as Equinox's."""
        equations = jaxprs.iterate_equations(self.code.jaxpr, opaque={"cond"})
        return self.has_callback and any(each.primitive.name in jaxprs.CALLBACK_PRIMITIVES for each in equations)

    def _replace_code(self, **changes: Any) -> "Staged":
        return Staged(self.constants, dataclasses.replace(self.code, **changes))

    def rewrite_equations(self, replacement: Callable[[Equation], Equation | None]) -> "Staged":
        """Applies `jaxprs.rewrite`. The result is for calling only, and must not be used as a cache key."""
        return self._replace_code(jaxpr=jaxprs.rewrite(self.code.jaxpr, replacement))

    def vectorize_leaves(self) -> "Staged | None":
        """Restages the function with its first argument flattened to a vector. None unless it has many small leaves."""
        jaxpr = self.code.jaxpr
        types = [jaxprs.get_plain_type(variable.aval) for variable in jaxpr.invars]
        leaves = types[self.code.first_argument_slice]
        others = types[self.code.first_argument_slice.stop :]
        is_supported = (
            self.missing_derivative is MissingDerivative.NOTHING
            and not jaxpr.effects
            and len({leaf.dtype for leaf in leaves}) == 1
        )
        if not is_supported:
            return None
        small_leaf_count = sum(leaf.size <= leaf_vectorization.MAX_LEAF_SIZE for leaf in leaves)
        if small_leaf_count < 2 * leaf_vectorization.MIN_GROUP_SIZE:
            return None

        def call_vectorized(vector: jax.Array, *rest: PyTree) -> PyTree:
            parts = leaf_vectorization.split_vector(vector, [leaf.shape for leaf in leaves])
            results = leaf_vectorization.evaluate_jaxpr(jaxpr, [*self.constants, *parts, *jax.tree.leaves(rest)])
            return jax.tree.unflatten(jax.tree.structure(self.outputs), results)

        _, *rest = jax.tree.unflatten(self.code.inputs, [*leaves, *others])
        return stage(call_vectorized, jax.ShapeDtypeStruct((count_elements(leaves),), leaves[0].dtype), *rest)

    def with_derivative_order(self, order: int) -> "Staged":
        """Extends the cache key to cover derivatives up to `order` in the first argument, with their custom rules."""
        if not (self.has_callback or (order > 0 and (self.has_custom_rules or "while" in self.code.operations))):
            return self
        argnums = self.code.find_inexact_inputs(self.code.first_argument_slice)
        return self._replace_code(
            order=order, derivatives=derivatives.inspect_derivatives(self.code.jaxpr, argnums, order)
        )

    def with_further_derivatives(self, extra_order: int | None) -> "Staged":
        """Extends the cache key by `extra_order` derivatives in all inputs. None makes the key unique."""
        if not self.has_custom_rules:
            return self
        jaxpr = self.code.jaxpr
        order = self.code.order
        argnums = self.code.find_inexact_inputs(slice(None))
        extra_key = (
            object()
            if extra_order is None
            else derivatives.inspect_derivatives(jaxpr, argnums, order + extra_order, reverse_only=True)
        )
        return self._replace_code(derivatives=Derivatives((self.code.derivatives, extra_key), self.missing_derivative))


@functools.lru_cache(maxsize=_CACHE_SIZE)
def _is_piecewise_linear(code: _Code) -> bool:
    return not derivatives.has_second_derivative(code.jaxpr, code.find_inexact_inputs(code.first_argument_slice))


def is_tracing_error(error: Exception) -> bool:
    """Whether `error` was raised while `stage` traced a function."""
    return _TRACING_ERROR_ATTRIBUTE in vars(error)


def stage(function: Callable[..., Any], *arguments: PyTree) -> Staged:
    """Traces `function` at the shapes and dtypes of `arguments`."""
    shapes = get_shapes(arguments)
    try:
        closed, outputs = trace_uncached(function, shapes)
    except Exception as error:
        vars(error)[_TRACING_ERROR_ATTRIBUTE] = True
        raise
    if any(isinstance(constant, jax.Ref) for constant in closed.consts):
        closed = trace_uncached(_make_ref_copying_function(closed), shapes)[0]
    jaxpr = closed.jaxpr
    # The constants become inputs, because a cached program must not keep the caller's arrays alive.
    open_jaxpr = core.Jaxpr(
        [], [*jaxpr.constvars, *jaxpr.invars], jaxpr.outvars, jaxpr.eqns, jaxpr.effects, _DEBUG_INFO
    )
    code = _Code(retyping.remove_mesh_types(open_jaxpr), jax.tree.structure(shapes), get_shapes(outputs))
    return Staged(tuple(closed.consts), code)


@functools.cache
def _get_write_effect_types() -> frozenset[type]:
    """JAX does not export these types, so they are taken from a trace of its public operations."""

    def write(ref: jax.Ref) -> None:
        ref[...] = 1.0
        jax.ref.addupdate(ref, ..., 1.0)

    with jax.core.eval_context():
        return frozenset(map(type, jax.make_jaxpr(write)(jax.new_ref(0.0)).effects))


def _make_ref_copying_function(closed: Any) -> Callable[..., Any]:
    """Returns a function that evaluates `closed` with a private copy of each Ref that it closes over."""
    if any(type(effect) in _get_write_effect_types() for effect in closed.effects):
        raise ValueError(
            "The function writes to a jax.Ref that it closes over, but it is called more than once for a row. "
            "Keep that value in a BatchLoss's model_state, or as a leaf of params that the loss changes in place."
        )
    values = [x[...] if isinstance(x, jax.Ref) else x for x in closed.consts]

    def call_with_copies(*arguments: PyTree) -> list[Any]:
        pairs = zip(closed.consts, values, strict=True)
        constants = [jax.new_ref(x) if isinstance(constant, jax.Ref) else x for constant, x in pairs]
        return jax.core.eval_jaxpr(closed.jaxpr, constants, *jax.tree.leaves(arguments))

    return call_with_copies


def replace_tracers(tree: PyTree) -> PyTree:
    """Replaces the tracers in `tree` by concrete placeholder values, so that it can be validated at trace time."""
    denominators = itertools.count(2)

    def make_placeholder(x: Any) -> Any:
        if is_key(x):
            return jax.random.split(jax.random.key(0, impl=jax.random.key_impl(x)), x.shape)
        return np.full(x.shape, 1 / next(denominators) if is_inexact(x) else 1, x.dtype)

    return jax.tree.map(lambda x: make_placeholder(x) if is_traced(x) else x, tree)


def _is_staged(node: Any) -> bool:
    return isinstance(node, Staged)


def find_staged(tree: PyTree) -> list[Staged]:
    return list(filter(_is_staged, jax.tree.leaves(tree, is_leaf=_is_staged)))


def map_staged(function: Callable[[Staged], Staged], tree: PyTree) -> PyTree:
    return jax.tree.map(lambda node: function(node) if _is_staged(node) else node, tree, is_leaf=_is_staged)
