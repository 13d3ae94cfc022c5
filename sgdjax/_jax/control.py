"""Loops, conditionals and host callbacks that work under jit, vmap and grad."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.typing import ArrayLike

from sgdjax._jax import derivatives, jax_0_10, jaxprs, tuning
from sgdjax._jax.compilation import call_with_plain_types
from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree

Carry = TypeVar("Carry")
Mapper = Callable[[int, PyTree], Callable[..., PyTree] | None]


@jax.custom_batching.custom_vmap
def reduce_any_over_batch(flag: jax.Array) -> jax.Array:
    """Returns `flag`, or under vmap whether it is true for any run. A `cond` on it is not lowered to a select."""
    return flag


@reduce_any_over_batch.def_vmap
def _reduce_any_batching_rule(size: int, batched: Any, flag: jax.Array) -> tuple[jax.Array, bool]:
    return reduce_any_over_batch(jnp.any(flag, axis=0)), False


def compute_if(flag: jax.Array, function: Callable[[], PyTree], otherwise: PyTree) -> PyTree:
    """Returns function() where `flag` is true, else `otherwise`. Skips the call if no run needs it."""
    return lax.cond(
        reduce_any_over_batch(flag), lambda: optax.tree.where(flag, function(), otherwise), lambda: otherwise
    )


def update_if(flag: ArrayLike, body: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """Returns body(carry) if `flag` is true, else `carry`. For code that is never differentiated."""
    return TransformContext().update_if(flag, body, carry)


def compute_rarely(flag: ArrayLike, function: Callable[[], Carry], otherwise: Carry) -> Carry:
    """`compute_if` for code that is never differentiated. Under vmap, a CPU loops over only the flagged runs."""
    if not tuning.is_on_cpu():
        return update_if(flag, lambda _: function(), otherwise)
    closed = jax.make_jaxpr(function)()
    jaxpr, constants = jaxprs.split_closed_jaxpr(closed)
    leaves, structure = jax.tree.flatten(otherwise)

    def compute_unbatched(flag: jax.Array, constants: list[Any], leaves: list[Any]) -> list[Any]:
        return update_if(flag, lambda _: jax.core.eval_jaxpr(jaxpr, constants), leaves)

    def compute_batched(
        run_count: int, is_batched: PyTree, flags: jax.Array, constants: list[Any], leaves: list[Any]
    ) -> PyTree:
        flags = jnp.broadcast_to(flags, run_count)
        indices = jnp.nonzero(flags, size=run_count)[0]
        results = [
            leaf if has_batch_axis else jnp.broadcast_to(leaf, (run_count, *jnp.shape(leaf)))
            for leaf, has_batch_axis in zip(leaves, is_batched[2], strict=True)
        ]

        def compute_run(i: jax.Array, results: list[Any]) -> list[Any]:
            run_constants = [
                pytrees.index_leaves(constant, indices[i]) if has_batch_axis else constant
                for constant, has_batch_axis in zip(constants, is_batched[1], strict=True)
            ]
            outputs = jax.core.eval_jaxpr(jaxpr, run_constants)
            return [result.at[indices[i]].set(output) for result, output in zip(results, outputs, strict=True)]

        return lax.fori_loop(jnp.int32(0), flags.sum(dtype=jnp.int32), compute_run, results), [True] * len(results)

    compute = jax.custom_batching.custom_vmap(compute_unbatched)
    compute.def_vmap(compute_batched)
    return jax.tree.unflatten(structure, compute(jnp.asarray(flag), constants, leaves))


def vmap_masked(batched: PyTree, function: Callable[..., PyTree], *arguments: PyTree, **options: Any) -> PyTree:
    """vmap over the leaves for which `batched`, a pytree prefix of `arguments` with bool leaves, is True."""
    leaves, structure = jax.tree.flatten(arguments)
    axes = [0 if flag else None for flag in jax.tree.leaves(jax.tree.broadcast(batched, arguments))]
    return jax.vmap(lambda *inputs: function(*jax.tree.unflatten(structure, inputs)), axes, **options)(*leaves)


def map_in_chunks(
    function: Callable[[PyTree], PyTree], items: PyTree, scratch_size: int, max_width: int = 2**31
) -> PyTree:
    """vmap in chunks of at most `max_width` items, each of which needs `scratch_size` elements of memory."""
    item_count = len(jax.tree.leaves(items)[0])
    width = min(tuning.choose_chunk_size(scratch_size), max_width)
    return jax.vmap(function)(items) if item_count <= width else lax.map(function, items, batch_size=width)


@dataclasses.dataclass(frozen=True)
class TransformContext:
    """The enclosing JAX transformations, and the loop implementations that support them.

    While loops are the fastest but have no reverse-mode derivative. Under grad, each loop is therefore a checkpointed
    scan of length `bound` that skips the iterations after termination.
    """

    is_differentiated: bool = False
    run_count: int = 1  # the product of the sizes of the enclosing vmaps

    def run_loop(
        self, condition: Callable[[Carry], jax.Array], body: Callable[[Carry], Carry], carry: Carry, bound: int
    ) -> Carry:
        if not self.is_differentiated:
            return lax.while_loop(condition, body, carry)

        def scan_step(carry: Carry, _: None) -> tuple[Carry, None]:
            return compute_if(condition(carry), lambda: body(carry), carry), None

        return lax.scan(jax.checkpoint(scan_step, prevent_cse=False), carry, length=bound)[0]

    def run_short_loop(
        self, condition: Callable[[Carry], jax.Array], body: Callable[[Carry], Carry], carry: Carry, bound: int
    ) -> Carry:
        """`run_loop` for a `bound` of a few iterations.

        A CPU gets a while loop, because XLA copies the operands of a `cond` there. An accelerator gets conditionals,
        because it waits for the host at each test of a while loop.
        """
        if self.is_differentiated or tuning.is_on_cpu():
            return self.run_loop(condition, body, carry, bound)

        def run_iteration(_: object, carry: Carry) -> Carry:
            return compute_if(condition(carry), lambda: body(carry), carry)

        return run_iteration(0, carry) if bound == 1 else lax.fori_loop(0, bound, run_iteration, carry)

    def update_if(self, flag: ArrayLike, body: Callable[[Carry], Carry], carry: Carry) -> Carry:
        """Returns body(carry) if `flag` is true, else `carry`."""
        start = jnp.asarray(flag), carry
        return self.run_short_loop(lambda pair: pair[0], lambda pair: (jnp.bool_(False), body(pair[1])), start, 1)[1]

    def run_steps(
        self, first: jax.Array, last: jax.Array, body: Callable[[jax.Array, Carry], Carry], carry: Carry, bound: int
    ) -> Carry:
        """The hot loop: body(i, carry) for first <= i < last, where last <= bound."""

        def masked_step(carry: Carry, i: jax.Array) -> tuple[Carry, None]:
            is_active = (first <= i) & (i < last)
            return optax.tree.where(is_active, body(i, carry), carry), None

        if self.is_differentiated:
            return lax.scan(masked_step, carry, jnp.arange(bound, dtype=jnp.int32))[0]
        if tuning.is_on_cpu():
            return jax_0_10.run_fused_loop(first, last, body, carry)
        return _run_grouped_loop(first, last, body, carry)


def _run_grouped_loop(
    first: jax.Array, last: jax.Array, body: Callable[[jax.Array, Carry], Carry], carry: Carry
) -> Carry:
    """`lax.fori_loop` for an accelerator, where a loop of dynamic length syncs with the host at each iteration."""
    body = jax.jit(body)  # traced once
    operations = [each.primitive.name for each in jaxprs.iterate_equations(jax.make_jaxpr(body)(first, carry).jaxpr)]
    group_size, unroll = tuning.choose_step_grouping(operations, len(jax.tree.leaves(carry)))

    def run_step(state: tuple[jax.Array, Carry], _: None) -> tuple[tuple[jax.Array, Carry], None]:
        index, carry = state
        return (index + 1, body(index, carry)), None

    def run_group(state: tuple[jax.Array, Carry]) -> tuple[jax.Array, Carry]:
        return lax.scan(run_step, state, length=group_size, unroll=unroll)[0]

    if group_size > 1:
        first, carry = lax.while_loop(lambda state: state[0] + group_size <= last, run_group, (first, carry))
    return lax.fori_loop(first, last, body, carry)


def call_with_context(
    function: Callable[..., PyTree], *arguments: PyTree, constant: bool = False, mapper: Mapper | None = None
) -> PyTree:
    """Calls function(context, *arguments) with the `TransformContext` of the enclosing transformations.

    `function` must not close over a tracer. If `constant` is true, no derivative passes through the call. Under a
    single vmap, mapper(run_count, batched) may return a batched function of `arguments` that replaces vmap's.
    """
    leaves, structure = jax.tree.flatten(arguments)

    def call_flat(mapped: Callable[..., PyTree], *inputs: Any) -> PyTree:
        # JAX calls a custom rule after the caller has returned, so each rule needs its own `call_with_plain_types`.
        return call_with_plain_types(lambda *a: mapped(*jax.tree.leaves(a)), *jax.tree.unflatten(structure, inputs))

    def bind_context(context: TransformContext) -> Callable[..., PyTree]:
        return lambda *inputs: function(context, *jax.tree.unflatten(structure, inputs))

    def jvp_rule(inputs: Sequence[Any], argnums: list[int], tangents: list[Any]) -> Any:
        differentiable = _batch_all_outputs(bind_context(TransformContext(is_differentiated=True)))
        return derivatives.compute_jvp(functools.partial(call_flat, differentiable), inputs, argnums, tangents)

    def make_custom_map(run_count: int, batched: PyTree) -> Callable[..., PyTree] | None:
        mapped = mapper and mapper(run_count, jax.tree.unflatten(structure, batched))
        return mapped and (lambda *inputs: mapped(*jax.tree.unflatten(structure, inputs)))

    primal = _track_run_count(
        lambda run_count: bind_context(TransformContext(run_count=run_count)), call_flat, make_custom_map
    )
    return primal(*lax.stop_gradient(leaves)) if constant else derivatives.define_jvp(primal, jvp_rule)(*leaves)


def _batch_all_outputs(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Makes every output batched if any input is, because a JVP rule must batch its outputs as the primal does."""

    def wrapper(*inputs: Any) -> PyTree:
        # `flag` depends on every input. XLA eliminates it, because both operands of the select are the same.
        flag = functools.reduce(jnp.logical_or, [jnp.any(x == x) for x in inputs])
        return jax.tree.map(lambda y: lax.select(flag, y, y), function(*inputs))

    return wrapper


def _track_run_count(
    make_function: Callable[[int], Any], invoke: Callable[..., PyTree], mapper: Mapper = lambda *_: None
) -> Callable[..., PyTree]:
    """Wraps invoke(make_function(run_count), *inputs), where run_count is the product of the enclosing vmap sizes."""
    call = jax.custom_batching.custom_vmap(lambda *inputs: invoke(make_function(1), *inputs))

    @call.def_vmap
    def batching_rule(size: int, batched: Any, *inputs: Any) -> tuple[PyTree, PyTree]:
        axes = tuple(0 if flag else None for flag in batched)

        def make_batched_function(run_count: int) -> Callable[..., PyTree]:
            return (run_count == 1 and mapper(size, batched)) or jax.vmap(make_function(run_count * size), axes)

        outputs = _track_run_count(make_batched_function, invoke)(*inputs)
        return outputs, jax.tree.map(lambda _: True, outputs)

    return call


def call_on_host(function: Callable[..., PyTree], result_types: PyTree, *arguments: PyTree) -> PyTree:
    """`jax.pure_callback`, with every array passed as bytes.

    A callback may run on a thread where `jax.enable_x64` is not in force, and JAX would round float64 there.
    """
    shapes = pytrees.get_shapes(arguments)

    def get_byte_type(like: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*like.shape, like.dtype.itemsize), np.uint8)

    def decode(raw: ArrayLike, like: jax.ShapeDtypeStruct) -> np.ndarray:
        return np.array(raw).view(like.dtype).reshape(like.shape)

    def encode(array: ArrayLike, like: jax.ShapeDtypeStruct) -> np.ndarray:
        return np.array(array, like.dtype, ndmin=1).view(np.uint8).reshape(get_byte_type(like).shape)

    def callback(*raw_inputs: PyTree) -> PyTree:
        outputs = function(*jax.tree.map(decode, raw_inputs, shapes))
        return jax.tree.map(encode, outputs, result_types)

    raw_inputs = jax.tree.map(lambda x: lax.bitcast_convert_type(x, np.uint8), lax.stop_gradient(arguments))
    raw_outputs = jax.pure_callback(
        callback, jax.tree.map(get_byte_type, result_types), *raw_inputs, vmap_method="sequential"
    )
    return jax.tree.map(lambda x, like: lax.bitcast_convert_type(x, like.dtype), raw_outputs, result_types)
