"""A bounded cache of compiled programs."""

import functools
import os
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from sgdjax._jax import debugging, derivatives, meshes, retyping
from sgdjax._jax.optimizations import convolutions
from sgdjax._jax.staging import find_staged, map_staged
from sgdjax._jax.tuning import Options
from sgdjax.base.pytrees import PyTree, is_traced, will_be_traced

MAX_PROGRAMS = 64


def call_with_plain_types(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """Calls `function` independently of the enclosing dtype promotion mode, mesh and `shard_map`."""
    if convolutions.needs_fast_layouts(arguments):
        function = functools.partial(convolutions.call_with_fast_layouts, function)
    if axes := frozenset().union(*(meshes.get_varying_axes(jax.typeof(x)) for x in jax.tree.leaves(arguments))):
        function = functools.partial(retyping.call_on_each_device, function, axes)
    if (mesh := meshes.find_explicit_mesh(arguments)) is not None:
        function = functools.partial(meshes.call_with_automatic_axes, function, mesh)
    with jax.numpy_dtype_promotion("standard"):
        return function(*arguments)


class Program:
    """A jitted function. Deleting it frees its executable, which JAX's own cache would retain."""

    def __init__(self, function: Callable[..., Any], platform: str, options: Options, is_placed: bool) -> None:
        @functools.wraps(function)
        def traced(*arguments: PyTree) -> PyTree:
            if platform == meshes.get_platform():
                return call_with_plain_types(function, *arguments)
            with jax.default_device(platform):  # `tuning` reads the default device
                return call_with_plain_types(function, *arguments)

        # An unused argument may be the only one that determines the devices of the results. Unused arguments are
        # kept only if `is_placed`, because JAX 0.12 never frees a program that keeps them.
        self.run = jax.jit(traced, keep_unused=is_placed, compiler_options=dict(options))
        self.step_rate: float | None = None  # steps per second, set by callers that time the program

    def map_in_threads(self, argument_lists: Sequence[Sequence[PyTree]]) -> list[PyTree]:
        """Runs the program on each list of arguments, which must all have the same types, on all cores."""
        # Both happen here, because the threads do not see this thread's JAX settings.
        compiled = self.run.lower(*argument_lists[0]).compile()
        argument_lists = jax.device_put(argument_lists)

        def run_in_thread(arguments: Sequence[PyTree]) -> PyTree:
            with debugging.disable_checks():
                return jax.block_until_ready(compiled(*arguments))

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return list(pool.map(run_in_thread, argument_lists))


@functools.lru_cache(maxsize=MAX_PROGRAMS)
def _get_cached_program(function: Callable[..., Any], signature: Hashable, *settings: Any) -> Program:
    return Program(function, *settings)


def get_program(function: Callable[..., Any], *arguments: PyTree, options: Options = ()) -> Program:
    """Returns the cached program for the types of `arguments`. `function` must be defined at module level."""
    leaves, structure = jax.tree.flatten(arguments)
    shapes = tuple((getattr(x, "shape", ()), getattr(x, "dtype", None)) for x in leaves)
    platform = meshes.get_platform(leaves)
    has_multiple_devices = jax.device_count() > 1 or platform != jax.default_backend()
    is_placed = has_multiple_devices and any(is_traced(x) or getattr(x, "committed", False) for x in leaves)
    return _get_cached_program(function, (structure, shapes), platform, options, is_placed)


def clear_program_cache() -> None:
    _get_cached_program.cache_clear()


def run_compiled(function: Callable[..., Any], *arguments: PyTree) -> Any:
    return get_program(function, *arguments).run(*arguments)


def run_transformable(function: Callable[..., Any], *arguments: PyTree) -> Any:
    """`run_compiled` for a call that the user may differentiate.

    A cached program holds the custom derivative rules of the call that created it, and its cache key covers them only
    up to the order that the program uses. Differentiation therefore repeats the lookup with a key of higher order.
    """
    if not (will_be_traced(arguments) and any(staged.has_custom_rules for staged in find_staged(arguments))):
        return run_compiled(function, *arguments)

    def make_flat_function(template: PyTree) -> Callable[..., Any]:
        return lambda *inputs: run_compiled(function, *jax.tree.unflatten(jax.tree.structure(template), inputs))

    def jvp_rule(inputs: Sequence[Any], argnums: list[int], tangents: list[Any]) -> Any:
        pending_count = derivatives.count_pending_derivatives(inputs)
        extra_order = None if pending_count is None else pending_count + 1
        rekeyed = map_staged(lambda staged: staged.with_further_derivatives(extra_order), skeleton)
        return derivatives.compute_jvp(make_flat_function(rekeyed), inputs, argnums, tangents)

    skeleton = jax.tree.map(lambda _: 0, arguments)  # holds no tracers, because the JVP rule outlives them
    return derivatives.define_jvp(make_flat_function(skeleton), jvp_rule)(*jax.tree.leaves(arguments))
