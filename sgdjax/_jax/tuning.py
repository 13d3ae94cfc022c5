"""Platform-dependent performance heuristics. None of them changes a result beyond rounding."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from sgdjax._jax import dataflow, jaxprs, meshes
from sgdjax.base.pytrees import PyTree

_KB = 2**10
_MB = 2**20
_MAX_BLOCK_STEPS = 2**15
_MAX_SCRATCH_ELEMENTS = 2**24
_MIN_STREAMED_BYTES = 2 * _KB
_MIN_OVERLAP_ROWS = 128  # rows per step at which their cache misses overlap without prefetching
_COMPACTED_BATCH_FACTOR = 4
_MIN_COMPACTION_WIDTH = 64  # with fewer runs, the dispatch overhead of each operation is significant
# With a large block, JAX 0.12 runs a step of many small kernels on several cores, which takes up to 10 times as long.
_PARALLELIZES_SMALL_KERNELS = jax.__version_info__ >= (0, 11)
_STEPS_PER_GROUP = 8
_MAX_UNROLLED_KERNELS = 16
_HOST_SYNC_OPERATIONS = jaxprs.CALLBACK_PRIMITIVES | {"while"}  # each makes a GPU synchronise with the host
MIN_LIBRARY_REDUCTION_SIZE = 4096  # on the CPU, XLA delegates a reduction of at least this many elements to a library


def is_on_cpu(arrays: PyTree = None) -> bool:
    return meshes.get_platform(arrays) == "cpu"


def call_with_precise_products(function: Callable[[], Any]) -> Any:
    """Calls `function` without TF32. A CPU has no TF32, and the highest precision would halve its speed."""
    return jax.lax.platform_dependent(
        cpu=jax.default_matmul_precision("default")(function),
        default=jax.default_matmul_precision("highest")(function),
    )


def separate_from_sum(terms: jax.Array) -> jax.Array:
    """Prevents fusing `terms` into a long sum, because the CPU's reduction library would compute them slowly."""
    return jax.lax.optimization_barrier(terms) if is_on_cpu() and terms.size >= MIN_LIBRARY_REDUCTION_SIZE else terms


def should_prefetch_rows(
    batch_size: int, row_bytes: int, consecutive: bool, run_count: int, differentiated: bool
) -> bool:
    """Whether a block gathers rows or only indices. On the CPU, the extra copy must be offset by fewer cache misses."""
    if differentiated or not is_on_cpu():
        return True
    if row_bytes >= _MIN_STREAMED_BYTES or (consecutive and batch_size <= 8):  # the hardware prefetches these
        return False
    row_count = run_count * batch_size
    return run_count == 1 or (row_count < _MIN_OVERLAP_ROWS and row_count * row_bytes < 32 * _KB)


def choose_block_steps(
    step_bytes: int, data_bytes: int, run_count: int, differentiated: bool, few_kernels: bool
) -> int:
    """The number of steps whose rows are gathered at once, so that their cache misses overlap."""
    if not is_on_cpu():
        budget_bytes = 64 * _MB
    elif step_bytes >= _MB:  # one step has enough cache misses, and a block would evict the model
        return 1
    elif differentiated or (
        _PARALLELIZES_SMALL_KERNELS and not (few_kernels and run_count == 1) and step_bytes * run_count <= 16 * _KB
    ):
        budget_bytes = 64 * _KB
    elif run_count > 1:  # a step reads across the runs, and a long block increases the stride between them
        budget_bytes = max(
            512 * _KB if run_count < _MIN_OVERLAP_ROWS else 0, min(32 * step_bytes * run_count, 16 * _MB)
        )
    else:  # XLA splits a gather of megabytes over the cores, which is faster once the data exceeds the cache
        budget_bytes = min(max(data_bytes // 4, 64 * _KB), 4 * _MB)
    return max(1, min(budget_bytes // (step_bytes * run_count), 128 if differentiated else _MAX_BLOCK_STEPS))


def choose_step_grouping(operations: Sequence[str], array_count: int) -> tuple[int, int]:
    """On an accelerator, the number of steps between host synchronisations, and the unroll factor.

    A step runs `operations` and updates `array_count` arrays. Unrolling lets XLA fuse one step's update with the next
    step's product. That eliminates most kernels of a linear model, but few of a network, whose first call it triples.
    """
    if not _HOST_SYNC_OPERATIONS.isdisjoint(operations):
        return 1, 1
    kernel_count = array_count + sum(map(dataflow.is_reduction, operations))
    return _STEPS_PER_GROUP, 8 if kernel_count <= _MAX_UNROLLED_KERNELS else 1


def prefers_select_to_branch(element_count: int) -> bool:
    """Whether to process `element_count` elements unconditionally, because a GPU waits for the host at a loop."""
    return not is_on_cpu() and element_count <= _MAX_SCRATCH_ELEMENTS // 4


def choose_block_rows(row_count: int, row_bytes: int) -> int:
    """The rows per block in a pass over the data: few enough to stay in cache and to sum accurately."""
    budget_bytes, max_single_block_bytes, max_rows = (
        (4 * _MB, 32 * _MB, 2**12) if is_on_cpu() else (64 * _MB, 128 * _MB, 2**15)
    )
    if row_count <= 2**15 and row_count * row_bytes <= max_single_block_bytes:  # slicing a block needs a copy
        return row_count
    return min(max(budget_bytes // max(row_bytes, 1), 256), max_rows)


def choose_chunk_size(element_count: int) -> int:
    """The number of items to process at once if each needs `element_count` elements of scratch memory."""
    return max(1, _MAX_SCRATCH_ELEMENTS // max(element_count, 1))


def choose_compaction_width(run_count: int) -> int:
    """The batch width for `run_count` runs that can stop early. On a GPU, a stopped run costs almost nothing."""
    if not is_on_cpu() or run_count < 2 * _MIN_COMPACTION_WIDTH:
        return run_count
    return min(max(run_count // 16, _MIN_COMPACTION_WIDTH), 4 * _MIN_COMPACTION_WIDTH)


def choose_sweep_width(point_bytes: int, is_compactable: bool) -> int:
    """The number of sweep points to run in one batch.

    A batch on the CPU must fit the cache. With compaction only a group must, and each batch waits for its slowest run.
    """
    if not is_on_cpu():
        return max(1024 * _MB // point_bytes, 1)
    factor = _COMPACTED_BATCH_FACTOR if is_compactable else 1
    return max(factor * min(32 * _MB // point_bytes, 512), 1)


Options = tuple[tuple[str, Any], ...]  # XLA compiler options; a program that has any cannot be called under jit


_MIN_PRODUCT_ROWS = 8  # in a batch whose matrix products take longer than its elementwise operations
_MAX_UNOPTIMISED_WORK = 2**17  # elements per call up to which unoptimised code takes well under a millisecond


def get_loop_options(arrays: PyTree, is_sparse: bool, batch_size: int) -> Options:
    """Options for an eager run. A lower LLVM level compiles faster, but does not vectorise elementwise loops."""
    is_dominated_by_products = not is_sparse and batch_size >= _MIN_PRODUCT_ROWS
    return (("xla_backend_optimization_level", 1),) if is_on_cpu(arrays) and is_dominated_by_products else ()


def get_kernel_options(platform: str, work: float, is_sparse: bool = False) -> Options:
    """Options for a function that is called tens of times. JAX 0.10's older emitters halve the compile time."""
    if platform != "cpu":
        return ()
    level = () if is_sparse else (("xla_backend_optimization_level", int(work > _MAX_UNOPTIMISED_WORK)),)
    return (*level, ("xla_cpu_use_fusion_emitters", False)) if jax.__version_info__ < (0, 11) else level
