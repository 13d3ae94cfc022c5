"""Stochastic gradient descent. Its rules for sparse rows and embedding tables give the iterates of the dense rule."""

from collections.abc import Mapping
from typing import cast

import chex
import jax
import jax.numpy as jnp

from sgdjax._jax import jax_0_10
from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree, replace_leaves
from sgdjax.base.values import static, value
from sgdjax.data.matrices import Chunk, SparseRows
from sgdjax.objectives.linear import LinearSummands, join_weights_and_bias, split_weights_and_bias
from sgdjax.objectives.problem import Problem
from sgdjax.objectives.summands import LossOutput
from sgdjax.runs.method import Method, ProximalRule, Step
from sgdjax.runs.update_rule import StepInput, UpdateRule
from sgdjax.stochastic.methods.deferred_prox import (
    DeferredProx,
    apply_deferred_prox,
    can_defer_prox,
    get_deferred_proxes,
)
from sgdjax.stochastic.methods.schedules import StepSize, check_step_size, get_step_size, prepare_step_size
from sgdjax.stochastic.methods.touched_rows import find_large_tables


class SGD(Method):
    """Stochastic gradient descent: w ← w − η g, where g is the mean gradient of a batch.

    The default batch is one row. A penalty follows each step as a proximal step. With a sparse `Linear`, or a large
    table that the loss reads by row, a step costs only the entries that it reads.

    Args:
        step_size: The step size η, as a number, an `InverseTime` or any optax schedule.

    >>> y = jnp.array([1.0, 2.0, 3.0, 6.0])
    >>> method = sgdjax.SGD(sgdjax.InverseTime(1.0))
    >>> fit = sgdjax.minimize(lambda w, y: (w - y) ** 2 / 2, 0.0, y, method, key=jax.random.key(0), epochs=1)
    >>> round(float(fit.params), 4)
    3.0
    """

    step_size: StepSize
    name = "SGD"
    estimates_gradient = True
    supports_padding = True

    def __post_init__(self) -> None:
        check_step_size(self.step_size)

    def update(self, params: PyTree, state: PyTree, step: Step) -> tuple[PyTree, PyTree, PyTree]:
        return step.gradient, get_step_size(self.step_size, step.count), state

    def prepare(self, problem: Problem, params: PyTree) -> UpdateRule:
        step_size = prepare_step_size(self.step_size)
        if problem.source.matrix.is_sparse and can_defer_prox(problem.penalty, 0):
            return SparseSgdRule(step_size)
        tables = tuple(
            leaf_index
            for leaf_index in find_large_tables(problem, params)
            if can_defer_prox(problem.penalty, leaf_index)
        )
        return EmbeddingSgdRule(step_size, tables) if tables else DenseSgdRule(SGD(step_size))


@value
class DenseSgdRule(ProximalRule):
    counts_gradients = False
    is_plain_descent = True

    def resume(
        self, problem: Problem, params: PyTree, state: PyTree, has_new_data: chex.Array
    ) -> tuple[PyTree, PyTree]:
        return apply_deferred_prox(params, state), ()  # the state may come from a run that deferred its proximal steps


@value
class SparseSgdRule(UpdateRule):
    step_size: StepSize
    is_plain_descent = True

    def init(self, problem: Problem, params: PyTree) -> tuple[PyTree, PyTree]:
        return params, DeferredProx.create_empty(split_weights_and_bias(params)[0], problem.penalty)

    def resume(
        self, problem: Problem, params: PyTree, state: PyTree, has_new_data: chex.Array
    ) -> tuple[PyTree, PyTree]:
        if not isinstance(state, DeferredProx):  # the data was dense
            return self.init(problem, apply_deferred_prox(params, state))
        stored, state = state.adapt_to_penalty(split_weights_and_bias(params)[0], problem.penalty)
        return replace_leaves(params, {0: stored}), state

    def get_answer(self, problem: Problem, params: PyTree, state: DeferredProx) -> PyTree:
        return apply_deferred_prox(params, state)

    def step(
        self, problem: Problem, params: PyTree, state: DeferredProx, step_input: StepInput
    ) -> tuple[PyTree, PyTree, LossOutput]:
        summands = cast(LinearSummands, problem.summands)
        terms = problem.penalty.select_leaf(0)
        rows = step_input.batch.rows
        matrix = cast(SparseRows, summands.matrix)
        stored, bias = split_weights_and_bias(params)
        stored, state = state.rescale(stored, terms, step_input.context)
        step_size = jnp.asarray(get_step_size(self.step_size, step_input.step), stored.dtype)

        def update_chunk(carry: PyTree, chunk: Chunk) -> PyTree:
            weights, applied = carry
            weights, updated = state._replace(applied=applied).update_rows(weights, chunk.columns)
            return weights, updated.applied

        if state.applied is not None and step_input.context.is_differentiated:
            # The loop over entries is not reverse-differentiable, so all rows are updated.
            stored = state.apply_threshold(stored)
            state = state._replace(applied=jnp.full_like(stored, state.threshold.total))
        elif state.applied is not None:
            stored, applied = matrix.fold_in_any_order(rows[0], update_chunk, (stored, state.applied))
            state = state._replace(applied=applied)
        scale = state.get_scale(terms)
        z = (matrix.multiply(rows[0], stored) / scale).astype(summands.dtype)
        losses, slopes = summands.compute_losses_and_slopes(z if bias is None else z + bias.astype(z.dtype)[None], rows)
        updates = -step_size * step_input.batch.apply_weights(slopes).astype(stored.dtype)
        stored = matrix.add_transposed(rows[0], updates * scale, stored)
        if bias is not None:
            bias = problem.penalty.select_leaf(1).prox(bias + updates.sum(0).astype(bias.dtype), step_size)
        return (
            join_weights_and_bias(params, stored, bias),
            state.defer_step(terms, step_size),
            LossOutput(step_input.batch.mean(losses)),
        )


@value
class EmbeddingSgdRule(UpdateRule):
    """The state is a dict of each embedding table's deferred proximal steps, or empty if there is no L1 or L2."""

    step_size: StepSize
    tables: tuple[int, ...] = static()

    def _pack_state(self, problem: Problem, proxes: Mapping[int, DeferredProx]) -> PyTree:
        is_penalised = problem.penalty.l1 is not None or problem.penalty.l2 is not None
        return {str(leaf_index): proxes[leaf_index] for leaf_index in self.tables} if is_penalised else ()

    def _unpack_state(self, problem: Problem, params: PyTree, state: PyTree) -> dict[int, DeferredProx]:
        leaves = jax.tree.leaves(params)
        existing = get_deferred_proxes(state)
        return {
            leaf_index: existing.get(leaf_index) or DeferredProx.create_empty(leaves[leaf_index], problem.penalty)
            for leaf_index in self.tables
        }

    def init(self, problem: Problem, params: PyTree) -> tuple[PyTree, PyTree]:
        return params, self._pack_state(problem, self._unpack_state(problem, params, ()))

    def resume(
        self, problem: Problem, params: PyTree, state: PyTree, has_new_data: chex.Array
    ) -> tuple[PyTree, PyTree]:
        new_params = apply_deferred_prox(params, state, self.tables)
        proxes = self._unpack_state(problem, params, state)
        stored = {}
        for leaf_index in get_deferred_proxes(state).keys() & proxes.keys():
            stored[leaf_index], proxes[leaf_index] = proxes[leaf_index].adapt_to_penalty(
                jax.tree.leaves(new_params)[leaf_index], problem.penalty
            )
        return replace_leaves(new_params, stored), self._pack_state(problem, proxes)

    def get_answer(self, problem: Problem, params: PyTree, state: PyTree) -> PyTree:
        return apply_deferred_prox(params, state)

    def step(
        self, problem: Problem, params: PyTree, state: PyTree, step_input: StepInput
    ) -> tuple[PyTree, PyTree, LossOutput]:
        leaves = dict(enumerate(jax.tree.leaves(params)))
        proxes = self._unpack_state(problem, params, state)
        terms = {leaf_index: problem.penalty.select_leaf(leaf_index) for leaf_index in leaves}
        for leaf_index in self.tables:
            leaves[leaf_index], proxes[leaf_index] = proxes[leaf_index].rescale(
                leaves[leaf_index], terms[leaf_index], step_input.context
            )

        def read_rows(leaf_index: int, ids: jax.Array) -> jax.Array:
            deferred_prox = proxes[leaf_index]
            return deferred_prox.apply_threshold(leaves[leaf_index], ids) / deferred_prox.get_scale(terms[leaf_index])

        output, gradient, reads = problem.summands.compute_row_sparse_gradient(
            params, step_input.batch, self.tables, read_rows
        )
        step_size = jnp.asarray(get_step_size(self.step_size, step_input.step), pytrees.get_real_dtype(params))
        for leaf_index, dense_gradient in enumerate(jax.tree.leaves(gradient)):
            if leaf_index not in reads:
                leaves[leaf_index] = terms[leaf_index].prox(
                    pytrees.add_scaled(leaves[leaf_index], -step_size, dense_gradient), step_size
                )
                continue
            ids, _, row_gradients = reads[leaf_index]
            stored, deferred = proxes[leaf_index].update_rows(leaves[leaf_index], ids)
            updates = -step_size * deferred.get_scale(terms[leaf_index]) * row_gradients
            leaves[leaf_index] = jax_0_10.add_at(stored, ids, updates.astype(stored.dtype))
            proxes[leaf_index] = deferred.defer_step(terms[leaf_index], step_size)
        return replace_leaves(params, leaves), self._pack_state(problem, proxes), output
