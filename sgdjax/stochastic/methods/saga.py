"""The SAGA method, with update rules for dense and sparse data."""

from typing import NamedTuple, cast

import chex
import jax
import jax.numpy as jnp
import optax
from jax import lax

from sgdjax._jax import jax_0_10
from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree, take
from sgdjax.base.values import stored_as, value
from sgdjax.data import padding
from sgdjax.data.batches import Batch, expand_to_rank
from sgdjax.data.matrices import Chunk, SparseRows
from sgdjax.objectives.linear import join_weights_and_bias, split_weights_and_bias
from sgdjax.objectives.problem import Problem
from sgdjax.objectives.summands import LossOutput
from sgdjax.runs.method import check_unweighted_sampler
from sgdjax.runs.update_rule import StepInput, UpdateRule
from sgdjax.state.results import RUNNING
from sgdjax.stochastic.methods import smoothness
from sgdjax.stochastic.methods.schedules import StepSize, prepare_step_size

MAX_TABLE_BYTES = 2**31


class SAGA(smoothness.VarianceReducedMethod):
    """SAGA: w ← w − η (the batch's mean of (∇Q_i(w) − t_i) + the mean of t), and then t_i ← ∇Q_i(w).

    The method has no noise floor. Its table t starts at 0. For `Linear` that holds one number for each row and output,
    and otherwise N·d numbers, up to 2 GiB.

    Args:
        step_size: The step size η, as a number or a schedule. The default is 1 / (3 (L + L_max/b)). With a
            sampler that is not well mixed, such as `Cyclic`, it is at most 4 / (3 m L) for m steps in an epoch.

    >>> y = jnp.array([1.0, 2.0, 3.0, 6.0])
    >>> fit = sgdjax.minimize(lambda w, y: (w - y) ** 2, 0.0, y, sgdjax.SAGA(), key=jax.random.key(0), epochs=40)
    >>> round(float(fit.params), 4)
    3.0
    """

    name = "SAGA"

    def prepare(self, problem: Problem, params: PyTree) -> UpdateRule:
        check_unweighted_sampler(self, problem)
        table_bytes = problem.dataset.batching.row_count * pytrees.count_bytes(
            problem.summands.get_slope_shapes(params)
        )
        if table_bytes > MAX_TABLE_BYTES and not problem.summands.is_linear:
            raise ValueError(
                f"SAGA's table of one gradient for each row would take {table_bytes / 2**30:.1f} GiB, "
                "past its limit of 2. Use SVRG, which keeps no table, or a Linear objective."
            )
        is_sparse = problem.source.matrix.is_sparse and problem.penalty.is_separable
        return (SparseSagaRule if is_sparse else SagaRule)(prepare_step_size(self.step_size))


@stored_as("table mean smoothness rarity")
class SagaState(NamedTuple):
    table: PyTree
    mean: PyTree
    smoothness: jax.Array
    inverse_frequency: PyTree = None  # for each sparse column, N divided by its number of nonzeros

    def resize_rows(self, row_count: int) -> "SagaState":
        return self._replace(table=padding.resize_rows(self.table, row_count))


def _mask_first_occurrences(problem: Problem, batch: Batch) -> jax.Array | None:
    """Returns a mask of the rows that update the gradient table, or None for all. A repeated row updates it once."""
    assert batch.indices is not None
    if problem.dataset.batching.is_distinct or len(batch.indices) == 1:
        return None if batch.row_weights is None else batch.row_weights > 0
    order = jnp.argsort(batch.indices)
    sorted_indices = batch.indices[order]
    return jnp.ones(len(order), bool).at[order[1:]].set(sorted_indices[1:] != sorted_indices[:-1])


@value
class SagaRule(smoothness.VarianceReducedRule):
    step_size: StepSize | None

    @property
    def has_epochs(self) -> bool:  # type: ignore[override]
        return self.step_size is None

    def init(self, problem: Problem, params: PyTree) -> tuple[PyTree, PyTree]:
        row_count = problem.dataset.batching.row_count
        table = jax.tree.map(
            lambda x: jnp.zeros((row_count, *x.shape), x.dtype), problem.summands.get_slope_shapes(params)
        )
        smoothness_bound = smoothness.estimate_initial_smoothness(problem, params, self.step_size)
        return params, SagaState(table, pytrees.zeros_like(params), smoothness_bound)

    def step(
        self, problem: Problem, params: PyTree, state: SagaState, step_input: StepInput
    ) -> tuple[PyTree, PyTree, LossOutput]:
        batch = step_input.batch
        summands = problem.summands
        indices = step_input.batch.indices
        assert indices is not None
        losses, slopes = summands.compute_row_slopes(params, batch.rows)
        # The barrier makes XLA finish reading the table first, so that it can then write to it in place.
        stored = jax.tree.map(lambda table: jax_0_10.read_before_writing(table, indices), state.table)
        change = lax.optimization_barrier(optax.tree.sub(slopes, stored))
        update_mask = _mask_first_occurrences(problem, batch)
        table_change = change
        if update_mask is not None:
            table_change = jax.tree.map(lambda x: jnp.where(expand_to_rank(update_mask, x.ndim), x, 0), change)
        table = jax.tree.map(lambda table, x: jax_0_10.add_at(table, indices, x), state.table, table_change)
        step_size = smoothness.choose_step_size(self.step_size, step_input.step, state.smoothness, 1 / 3)
        params, mean = self._update_params_and_mean(problem, params, state, step_input, change, table_change, step_size)
        return params, state._replace(table=table, mean=mean), LossOutput(batch.mean(losses))

    def _update_params_and_mean(
        self,
        problem: Problem,
        params: PyTree,
        state: SagaState,
        step_input: StepInput,
        change: PyTree,
        table_change: PyTree,
        step_size: chex.Numeric,
    ) -> tuple[PyTree, PyTree]:
        batch = step_input.batch
        batching = problem.dataset.batching
        gradient_sum = problem.summands.pull_back(params, batch.rows, table_change)
        if batching.is_distinct and not batching.is_scaled:  # the same sum serves the step and the mean
            row_weight = 1 / batching.batch_size if batch.row_weights is None else batch.row_weights[0]
            direction = pytrees.add_scaled(state.mean, row_weight, gradient_sum)
        else:
            weighted_change = jax.tree.map(batch.apply_weights, change)
            direction = optax.tree.add(state.mean, problem.summands.pull_back(params, batch.rows, weighted_change))
        new_params = problem.penalty.prox(pytrees.add_scaled(params, -step_size, direction), step_size)
        return new_params, pytrees.add_scaled(state.mean, batching.divide_by_row_count(1), gradient_sum)

    def end_epoch(
        self, problem: Problem, params: PyTree, state: SagaState, epoch: jax.Array, key: jax.Array
    ) -> tuple[PyTree, PyTree, chex.Numeric]:
        smoothness_bound = smoothness.update_smoothness(problem, params, state.smoothness, epoch)
        return params, state._replace(smoothness=smoothness_bound), RUNNING

    def is_finite(self, params: PyTree, state: SagaState) -> jax.Array:
        return pytrees.is_all_finite(state.mean)


def _count_column_nonzeros(problem: Problem) -> jax.Array:
    matrix = cast(SparseRows, problem.source.matrix)
    return jnp.zeros(matrix.width, jnp.int32).at[matrix.columns].add((matrix.values != 0).astype(jnp.int32))


def _minimize_empty_columns(problem: Problem, params: PyTree) -> PyTree:
    """Sets the weight of each empty column to the minimiser of its penalty, because no step updates it."""
    w, bias = split_weights_and_bias(params)
    terms = problem.penalty.map_settings(lambda tree: split_weights_and_bias(tree)[0])
    is_penalised = sum(s for s in (terms.l1, terms.l2) if s is not None) > 0
    penalty_minimiser = terms.project(jnp.where(is_penalised, 0, w))
    is_empty = expand_to_rank(_count_column_nonzeros(problem) == 0, w.ndim)
    return join_weights_and_bias(params, jnp.where(is_empty, penalty_minimiser, w), bias)


@value
class SparseSagaRule(SagaRule):
    """A row updates only its nonzero columns, and scales the mean and the penalty by their inverse frequency.

    That is unbiased and has the same minimiser (Pedregosa, Leblond and Lacoste-Julien, 2017).
    """

    def init(self, problem: Problem, params: PyTree) -> tuple[PyTree, PyTree]:
        params, state = super().init(problem, _minimize_empty_columns(problem, params))
        counts = _count_column_nonzeros(problem).astype(split_weights_and_bias(params)[0].dtype)
        return params, state._replace(inverse_frequency=problem.dataset.batching.row_count / jnp.maximum(counts, 1))

    def resume(
        self, problem: Problem, params: PyTree, state: PyTree, has_new_data: chex.Array
    ) -> tuple[PyTree, PyTree]:
        return super().resume(problem, _minimize_empty_columns(problem, params), state, has_new_data)

    def _update_params_and_mean(
        self,
        problem: Problem,
        params: PyTree,
        state: SagaState,
        step_input: StepInput,
        change: PyTree,
        table_change: PyTree,
        step_size: chex.Numeric,
    ) -> tuple[PyTree, PyTree]:
        batch = step_input.batch
        matrix = cast(SparseRows, problem.source.matrix)
        row_count = problem.dataset.batching.row_count
        w, bias = split_weights_and_bias(params)
        mean, bias_mean = split_weights_and_bias(state.mean)
        row_step_sizes, change, table_change = (
            x.astype(w.dtype) for x in (step_size * batch.get_weights(w.dtype), change, table_change / row_count)
        )
        terms = problem.penalty.map_settings(lambda tree: split_weights_and_bias(tree)[0])

        def update_chunk(carry: PyTree, chunk: Chunk) -> PyTree:
            w, mean = carry
            old = take(w, chunk.columns)
            row_step_size = chunk.gather_by_row(row_step_sizes)[0]
            column_step_size = expand_to_rank(row_step_size * take(state.inverse_frequency, chunk.columns), w.ndim)
            new = old - row_step_size * chunk.scale_values(change) - column_step_size * take(mean, chunk.columns)
            column_terms = terms.map_settings(lambda s: take(s, chunk.columns) if s.shape[:1] == w.shape[:1] else s)
            shift = jnp.where(
                expand_to_rank(chunk.values != 0, w.ndim), column_terms.prox(new, column_step_size) - old, 0
            )
            shift, mean_change = lax.optimization_barrier((shift, chunk.scale_values(table_change)))
            return jax_0_10.add_at(w, chunk.columns, shift), jax_0_10.add_at(mean, chunk.columns, mean_change)

        w, mean = matrix.fold(batch.rows[0], update_chunk, (w, mean), step_input.context)
        if bias is not None:
            direction = (batch.mean(change) + bias_mean).astype(bias.dtype)
            bias_terms = problem.penalty.map_settings(lambda tree: split_weights_and_bias(tree)[1])
            bias = bias_terms.prox(pytrees.add_scaled(bias, -step_size, direction), step_size)
            bias_mean += table_change.sum(0).astype(bias.dtype)
        return join_weights_and_bias(params, w, bias), join_weights_and_bias(params, mean, bias_mean)

    def get_answer(self, problem: Problem, params: PyTree, state: PyTree) -> PyTree:
        return problem.penalty.project(params)  # adding a difference may overshoot a bound by rounding
