"""Evaluates a function over a grid of settings, in chunks that are distributed over cores or devices."""

import functools
import math
import os
import threading
from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from sgdjax._jax import debugging, jax_0_10, meshes, tuning
from sgdjax._jax.compilation import get_program, run_transformable
from sgdjax._jax.staging import Staged, stage
from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree, will_be_traced
from sgdjax.base.values import StaticArgument, static, value
from sgdjax.data.arrays import check_range
from sgdjax.data.batches import get_row_spec
from sgdjax.stochastic import cancellation
from sgdjax.stochastic.traced_driver import has_compactable_run


def run_sweep(fn: Callable[..., PyTree], axes: dict[str, PyTree]) -> PyTree:
    if not axes:
        raise ValueError("sweep needs at least one axis, such as key=jax.random.split(key, 100).")
    values = tuple(_as_axis(name, axis) for name, axis in axes.items())
    shape = tuple(len(jax.tree.leaves(axis)[0]) for axis in values)
    point_count = math.prod(shape)
    if point_count >= 2**31:
        raise ValueError(f"This grid has {point_count:,} points, past the limit of 2^31. Sweep it in parts.")
    # A mesh, or arrays that are already sharded over devices, determine the placement.
    is_single_program = will_be_traced(values) or not jax.sharding.get_abstract_mesh().empty
    with cancellation.is_cancellable(not is_single_program and jax.process_count() == 1):
        staged = stage(lambda *point: fn(**dict(zip(axes, point, strict=True))), *map(get_row_spec, values))
    is_single_program |= will_be_traced(staged)
    cancellation.wait_for_cancelled_tasks()
    arrays = [] if is_single_program else [x for x in jax.tree.leaves((staged, values)) if isinstance(x, jax.Array)]
    is_single_program |= any(len(x.devices()) > 1 for x in arrays)
    devices = _choose_devices(arrays)[: 1 if is_single_program else point_count]
    worker_count = len(devices) if len(devices) > 1 or not tuning.is_on_cpu(arrays) else os.cpu_count() or 1
    max_width = tuning.choose_sweep_width(staged.max_equation_bytes, has_compactable_run(staged))
    chunk_count = min(point_count, -(-point_count // (max_width * worker_count)) * worker_count)
    grid = _Grid(staged, values, shape, -(-point_count // chunk_count))
    starts = np.arange(0, point_count, grid.width, dtype=np.int32)
    with debugging.disable_checks():
        if is_single_program:
            results = run_transformable(_evaluate_grid, grid, starts)
        else:
            chunks = (
                _run_on_devices(grid, starts, devices)
                if len(devices) > 1
                else _run_on_cores(grid, starts, worker_count)
            )
            results = jax.tree.map(functools.partial(_join, grid), *chunks)
    return debugging.check_values(results)


def _choose_devices(arrays: list[jax.Array]) -> list[jax.Device]:
    """Returns the default device if the user has set one, and otherwise all devices of the arrays' platform."""
    default_device = jax.config.jax_default_device  # type: ignore[attr-defined]
    return (
        [default_device]
        if isinstance(default_device, jax.Device)
        else jax.local_devices(backend=meshes.get_platform(arrays))
    )


@value
class _Grid:
    function: Staged
    axes: tuple[PyTree, ...]
    shape: tuple[int, ...] = static()
    width: int = static()

    def reshape_results(self, joined: chex.Array) -> chex.Array:
        return joined[: math.prod(self.shape)].reshape(*self.shape, *joined.shape[1:])


def _evaluate_chunk(grid: _Grid, start: jax.Array) -> PyTree:
    indices = jnp.unravel_index(start + jnp.arange(grid.width, dtype=jnp.int32), grid.shape)  # clips past the end
    points = [jax.tree.map(lambda x, i=i: x[i], axis) for axis, i in zip(grid.axes, indices, strict=True)]
    return jax_0_10.call_with_unbatched_lapack(jax.vmap(lambda *point: grid.function(*point)), *points)


def _evaluate_grid(grid: _Grid, starts: jax.Array) -> PyTree:
    chunks = jax.lax.map(lambda start: _evaluate_chunk(grid, start), starts)
    return jax.tree.map(lambda x: grid.reshape_results(jax.lax.collapse(x, 0, 2)), chunks)


def _run_on_cores(grid: _Grid, starts: np.ndarray, worker_count: int) -> list[PyTree]:
    grid = jax.device_put(grid)
    return _run_chunks(_evaluate_chunk, (grid,), starts, worker_count, math.prod(grid.shape))


def _run_chunks(
    function: Callable[..., PyTree],
    arguments: tuple[PyTree, ...],
    starts: np.ndarray,
    worker_count: int,
    point_count: int,
) -> list[PyTree]:
    """Calls function(*arguments, start) for each of `starts`."""
    # Lowered here, because worker threads do not see this thread's JAX settings.
    lowered = get_program(function, *arguments).run.lower(*arguments, starts[0])
    compile_once = functools.cache(lowered.compile)
    lock = threading.Lock()

    def run_chunk(start: np.ndarray) -> PyTree:
        with lock:  # Ctrl-C cannot interrupt the compiler, so it runs on a worker too
            compiled = compile_once()
        with debugging.disable_checks():
            return jax.block_until_ready(compiled(*arguments, start))

    return cancellation.run_tasks([functools.partial(run_chunk, start) for start in starts], worker_count, point_count)


def _run_on_devices(grid: _Grid, starts: np.ndarray, devices: list[jax.Device]) -> list[PyTree]:
    """Runs one chunk on each device at a time."""
    mesh = Mesh(devices, "runs")
    grid = jax.device_put(grid, NamedSharding(mesh, PartitionSpec()))
    rounds = np.pad(starts, (0, -len(starts) % len(devices))).reshape(-1, len(devices))
    return _run_chunks(_evaluate_chunk_per_device, (StaticArgument(mesh), grid), rounds, 1, math.prod(grid.shape))


def _evaluate_chunk_per_device(mesh: StaticArgument, grid: _Grid, starts: jax.Array) -> PyTree:
    replicated = PartitionSpec()
    sharded = PartitionSpec("runs")

    def evaluate_shard(grid: _Grid, starts: jax.Array) -> PyTree:
        return _evaluate_chunk(grid, starts[0])

    mapped = jax.shard_map(
        evaluate_shard, mesh=mesh.value, in_specs=(replicated, sharded), out_specs=sharded, check_vma=False
    )
    return mapped(grid, starts)


def _join(grid: _Grid, *parts: jax.Array) -> jax.Array:
    if pytrees.is_key(parts[0]):
        return grid.reshape_results(jnp.concatenate(parts))
    return jax.device_put(grid.reshape_results(np.concatenate(parts)))


def _as_axis(name: str, axis: PyTree) -> PyTree:
    if isinstance(axis, list | range) or (type(axis) is tuple and all(map(np.isscalar, axis))):
        if len({jax.tree.structure(entry) for entry in axis}) > 1 or any(map(callable, jax.tree.leaves(axis))):
            raise TypeError(f"The entries of axis {name!r} may differ only in their numbers. Use a Python loop.")
        axis = jax.tree.map(_stack_entries, *axis) if len(axis) else np.empty(0)
    arrays = jax.tree.map(lambda x: x if isinstance(x, jax.Array) else np.asarray(x), axis)
    leaves = jax.tree.leaves(arrays)
    if any(isinstance(x, np.ndarray) and x.dtype.kind in "OUS" for x in leaves):
        raise TypeError(f"Axis {name!r} must hold numbers or keys. Use a Python loop for anything else.")
    lengths = {x.shape[:1] for x in leaves}
    if len(lengths) != 1 or lengths & {(), (0,)}:
        raise ValueError(
            f"Axis {name!r} needs one non-empty leading dimension, but has shapes {[x.shape for x in leaves]}."
        )
    return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else _canonicalize_axis(name, x), arrays)


def _canonicalize_axis(name: str, values: np.ndarray) -> np.ndarray:
    dtype = jax.dtypes.canonicalize_dtype(values.dtype)
    if values.dtype.kind in "iu":
        check_range(f"Axis {name!r}", values, dtype)
    return values.astype(dtype)


def _stack_entries(*entries: chex.Numeric) -> chex.Array:
    return (jnp if any(isinstance(x, jax.Array) for x in entries) else np).stack(entries)
