"""The loss and the gradient over all of a stream."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from sgdjax._jax.compilation import run_compiled
from sgdjax._jax.control import TransformContext
from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree
from sgdjax.base.summation import CompensatedSum
from sgdjax.base.values import StaticArgument, value
from sgdjax.data.datasets import Dataset
from sgdjax.data.streams.readers import HostWindow, WindowPrefetcher, WindowReader
from sgdjax.data.streams.window import Cursor, Window
from sgdjax.objectives.audit import audit_data
from sgdjax.objectives.input_checks import check_rounding
from sgdjax.objectives.problem import Problem

# Returns the problem for a window. It traces the loss again if the row types or the short-batch size have changed.
ProblemRetracer = Callable[[Problem, Window | Dataset], Problem]


def move_to_window(
    problem: Problem,
    retrace: ProblemRetracer,
    reader: WindowReader,
    host_window: HostWindow,
    first_step: int,
    cursor: Cursor,
    params: PyTree,
) -> Problem:
    data = jax.device_put(host_window.data)
    row_count = np.int32(max(host_window.row_count, 1))
    window = Window(data, np.int32(first_step), row_count, cursor, problem.source.batching)
    host_rows = jax.tree.map(
        lambda x: x.reshape(len(x) * x.shape[1], *x.shape[2:])[: host_window.row_count], host_window.data
    )
    problem = retrace(problem, window)
    audit_data(
        problem.summands.get_audited_loss(params), window, host_rows, host_window.describe_row, reader.index_history
    )
    if host_window.row_count:
        check_rounding(problem.summands, params, host_rows, reader.columns.pop_coarse_columns())
    return problem


@value
class StreamTotals:
    """A stream's full loss and gradient at one point, as a `FullPass`."""

    problem: Problem
    loss: jax.Array
    gradient: PyTree

    def compute_full_loss(self, params: PyTree) -> jax.Array:
        return self.loss + self.problem.penalty.compute_value(params).astype(self.loss.dtype)

    def compute_min_subgradient(self, params: PyTree) -> PyTree:
        return self.problem.penalty.compute_min_subgradient(params, self.gradient)


def compute_stream_totals(
    problem: Problem,
    reader: WindowReader,
    retrace: ProblemRetracer,
    params: PyTree,
    epoch: int,
    gradient: bool,
    max_steps: int = 2**31,
) -> StreamTotals:
    assert isinstance(problem.source, Window)
    row_count = 0
    sums = None
    prefetcher = WindowPrefetcher(reader.read_windows(None, epoch, 0, max_steps))
    for host_window in filter(lambda host_window: host_window.row_count, prefetcher):
        window_problem = move_to_window(problem, retrace, reader, host_window, 0, problem.source.cursor, params)
        window_sums = run_compiled(_sum_window, window_problem, params, StaticArgument(gradient))
        prefetcher.prefetch_while(lambda loss=window_sums[0]: not loss.is_ready())  # type: ignore[misc]
        window_sums = jax.tree.map(lambda x: np.asarray(x, np.result_type(x.dtype, np.float64)), window_sums)
        row_count += host_window.row_count
        sums = window_sums if sums is None else jax.tree.map(np.add, sums, window_sums)
    loss, mean_gradient = jax.tree.map(lambda x: x / row_count, sums)
    return StreamTotals(
        problem, loss.astype(problem.dtype), pytrees.cast_like(mean_gradient, params) if gradient else None
    )


def _sum_window(problem: Problem, params: PyTree, with_gradient: StaticArgument) -> PyTree:
    window = problem.source
    batch_size = problem.source.batching.batch_size
    assert isinstance(window, Window)
    get_batch = window.fetch_block(None, window.first_step, 0, TransformContext())

    def sum_batch(index: jax.Array) -> PyTree:
        batch = get_batch(index)
        means: PyTree
        if with_gradient.value:
            means = problem.compute_loss_and_gradient(params, batch)
        else:
            means = problem.compute_loss(params, batch), None
        return jax.tree.map(
            lambda x: x * jnp.minimum(window.row_count - index * batch_size, batch_size).astype(x.dtype), means
        )

    zero = CompensatedSum.from_value(pytrees.zeros_like(jax.eval_shape(sum_batch, jnp.int32(0))))
    batch_count = -(-window.row_count // batch_size)
    return jax.lax.fori_loop(jnp.int32(0), batch_count, lambda index, total: total.add(sum_batch(index)), zero).total
