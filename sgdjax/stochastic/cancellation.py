"""Ends the compiled runs of a sweep after Ctrl-C.

XLA cannot cancel a program, so a long run inside a sweep polls the host between blocks of steps. The callback cannot
tell which sweep it belongs to, and so an interrupt cancels every sweep of the process.
"""

import concurrent.futures
import dataclasses
from collections.abc import Callable, Sequence

import jax
import numpy as np
from tqdm.auto import tqdm

from sgdjax._jax.control import compute_if, reduce_any_over_batch
from sgdjax.base.pytrees import PyTree
from sgdjax.runs.config import RunConfig
from sgdjax.runs.pacing import BAR_DELAY_SECONDS

# Part of the key of JAX's caches, so a jitted function that polls is never reused outside a sweep.
is_cancellable = jax.make_user_context(False)

_WORK_PER_POLL = 2**26  # in elements processed; a poll costs as much as about 2^17
_MIN_STEP_WORK = 2**10  # the fixed cost of a step, in the same unit
_REFRESH_SECONDS = 0.2


@dataclasses.dataclass
class _InterruptState:
    count: int = 0
    cancelled_tasks: Sequence[concurrent.futures.Future] = ()


_interrupts = _InterruptState()


def compute_poll_interval(run: RunConfig) -> int | None:
    """The number of steps between two polls, or None if the budget is too short to need any."""
    if run.cancellable_steps is None:
        return None
    problem = run.problem
    summands = problem.summands
    parameter_count = run.parameter_count
    row_count = problem.source.batching.batch_size
    row_work = problem.source.row_bytes // 4 + parameter_count * run.rule.derivative_order**2
    activation_count = summands.activation_count * (row_count if summands.has_row_losses else 1)
    step_work = max(run.context.run_count * (row_count * row_work + activation_count), _MIN_STEP_WORK)
    interval = max(_WORK_PER_POLL // step_work, 1)
    return interval if interval < run.cancellable_steps else None


def poll_cancellation(is_due: jax.Array) -> jax.Array:
    """Whether the sweep has been interrupted. The host is called only if `is_due`."""

    def call_host() -> jax.Array:
        # `reduce_any_over_batch` makes the argument unbatched, so there is one call for all runs.
        return jax.pure_callback(_is_cancelled, jax.ShapeDtypeStruct((), bool), reduce_any_over_batch(is_due))

    return compute_if(is_due, call_host, np.False_)


def _is_cancelled(_: object) -> np.bool_:
    return np.bool_(not all(task.done() for task in _interrupts.cancelled_tasks))


def wait_for_cancelled_tasks() -> None:
    """A run that started before these tasks end would be cancelled too."""
    concurrent.futures.wait(_interrupts.cancelled_tasks)


def run_tasks(tasks: Sequence[Callable[[], PyTree]], worker_count: int, point_count: int) -> list[PyTree]:
    """Runs tasks on threads, with a progress bar. The calling thread only waits, so Ctrl-C raises immediately."""
    interrupt_count = _interrupts.count
    pool = concurrent.futures.ThreadPoolExecutor(worker_count)
    futures: list[concurrent.futures.Future] = []
    try:
        futures.extend(pool.submit(task) for task in tasks)
        with tqdm(total=point_count, unit="run", disable=None, delay=BAR_DELAY_SECONDS, miniters=0) as bar:
            for index, future in enumerate(futures):
                while concurrent.futures.wait([future], _REFRESH_SECONDS).not_done:
                    bar.update(0)
                future.result()
                bar.update(point_count * (index + 1) // len(futures) - point_count * index // len(futures))
    except KeyboardInterrupt:
        _interrupts.count += 1
        _interrupts.cancelled_tasks = [future for future in futures if not future.cancel()]
        raise
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    if _interrupts.count != interrupt_count:  # an interrupt on another thread may have ended these runs early
        raise KeyboardInterrupt
    return [future.result() for future in futures]
