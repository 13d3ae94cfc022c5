"""An optax optimiser that updates only the rows of a table that the batch reads."""

from collections.abc import Mapping
from dataclasses import replace
from typing import cast

import chex
import jax
import jax.numpy as jnp
import optax
from jax import lax

from sgdjax._jax.staging import Staged, stage
from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree, replace_leaves
from sgdjax.base.values import static, value
from sgdjax.data.batches import Batch
from sgdjax.objectives.embedding_rows import EmbeddingRows
from sgdjax.objectives.problem import Problem
from sgdjax.objectives.summands import LossOutput
from sgdjax.runs.method import Method, is_state_finite
from sgdjax.runs.update_rule import StepInput, UpdateRule
from sgdjax.stochastic.methods.constraint_probe import check_constraint_support
from sgdjax.stochastic.methods.from_optax import FromOptax, as_method
from sgdjax.stochastic.methods.optimizer import (
    Optimizer,
    find_state_nodes,
    refresh_hyperparameters,
    skips_nonfinite_gradients,
    stores_separate_answer,
)
from sgdjax.stochastic.methods.touched_rows import (
    clear_unread_rows,
    compute_touched_gradient,
    create_row_reader,
    create_visit_steps,
    gather_tables,
    project_rows,
    scatter_tables,
)

_ACCUMULATOR_STATES = (optax.MultiStepsState, optax.ApplyEvery, optax.ConditionallyMaskState, optax.contrib.SAMState)
_PROBE_ROW_COUNT = 1009  # rows added to a table to detect which state leaves depend on its row count


class Lazy(Method):
    """Runs an optax optimiser that updates, in each table that the loss reads by row, only the batch's rows.

    The optimiser's state for the other rows stays as it is, so the cost of a step is independent of the row count. This
    differs from the dense optimiser, whose momentum keeps updating a row that is not read. When a row is read it gets
    the gradient of `L2` for all the steps since its last visit, and `L2` sets a row that was never read to 0 in the
    answer. All other parameters are updated as usual.

    Args:
        optimizer: An optax optimiser with element-wise state, such as Adam or Adagrad.

    >>> def loss(table, row):
    ...     return (table[row[0]] - row[1]) ** 2
    >>> data, method = (np.array([3, 7]), np.ones(2)), sgdjax.Lazy(optax.adagrad(0.5))
    >>> fit = sgdjax.minimize(loss, np.zeros(10**6), data, method, key=jax.random.key(0), epochs=50)
    >>> np.flatnonzero(fit.params).tolist(), round(float(fit.params[3]), 2)
    ([3, 7], 1.0)
    """

    optimizer: optax.GradientTransformation
    name = "Lazy"

    def __post_init__(self) -> None:
        if isinstance(self.optimizer, Method):
            raise TypeError("Lazy takes an optax optimiser. SGD and AutoSGD update tables by row without it.")
        as_method(self.optimizer)

    def choose_batch_size(self, row_count: int | None, params: PyTree, is_linear: bool) -> int:
        return as_method(self.optimizer).choose_batch_size(row_count, params, is_linear)

    def prepare(self, problem: Problem, params: PyTree) -> UpdateRule:
        dense_method = cast(FromOptax, as_method(self.optimizer))
        tables = tuple(sorted(problem.summands.embedding_tables))
        if not tables:
            raise ValueError(
                "Lazy found no embedding table in params. The loss must read such a leaf only as table[index], "
                "outside loops and branches. Index it that way, or pass the optimiser without Lazy."
            )
        if problem.penalty.radius is not None:
            raise ValueError("A Ball moves every row of a table at each step. Use the optimiser without Lazy.")
        with jax.numpy_dtype_promotion("standard"):  # optax relies on implicit promotion
            optimizer = dense_method.optimizer
            shapes = pytrees.get_shapes(params)
            staged_init = stage(optimizer.create_state, params)
            if find_state_nodes(staged_init.outputs, _ACCUMULATOR_STATES):
                raise ValueError(
                    "Lazy cannot wrap MultiSteps, apply_every, sam or conditionally_mask: they defer a row's update to "
                    "a step that may not read the row. Raise batch_size instead, or pass the optimiser without Lazy."
                )
            table_state_leaves = _find_table_state_leaves(optimizer, shapes, tables, staged_init.outputs)
            check_constraint_support(optimizer, staged_init.outputs, problem.penalty, params)

            def compute_reads(problem: Problem, w: PyTree, batch: Batch) -> dict[int, EmbeddingRows]:
                return problem.summands.compute_row_sparse_gradient(w, batch, tables, create_row_reader(w))[2]

            def apply_step(w: PyTree, optimizer_state: PyTree, loss: jax.Array, gradient: PyTree) -> PyTree:
                return optimizer.apply_step(w, optimizer_state, loss, gradient, _reject_loss_evaluation)[:2]

            abstract_problem = replace(problem, layout=problem.layout.without_frozen)
            reads = jax.eval_shape(compute_reads, abstract_problem, params, problem.source.batch_shapes)
            row_counts = {leaf_index: len(rows.ids) for leaf_index, rows in reads.items()}
            gathered_params = _resize_leaves(shapes, row_counts)
            gathered_state = _resize_leaves(
                staged_init.outputs, {i: row_counts[table_index] for i, table_index in table_state_leaves}
            )
            staged_step = stage(
                apply_step, gathered_params, gathered_state, problem.summands.output_spec.loss, gathered_params
            )
            return LazyRule(
                staged_init, staged_step, tables, table_state_leaves, skips_nonfinite_gradients(staged_init.outputs)
            )


def _reject_loss_evaluation(params: PyTree) -> jax.Array:
    raise RuntimeError("Lazy cannot evaluate the loss again for this optimiser. Use it without Lazy.")


def _resize_leaves(shapes: PyTree, row_counts: Mapping[int, int]) -> PyTree:
    leaves = jax.tree.leaves(shapes)
    return replace_leaves(
        shapes, {i: jax.ShapeDtypeStruct((n, *leaves[i].shape[1:]), leaves[i].dtype) for i, n in row_counts.items()}
    )


def _find_table_state_leaves(
    optimizer: Optimizer, shapes: PyTree, tables: tuple[int, ...], state: PyTree
) -> tuple[tuple[int, int], ...]:
    """Returns (state leaf index, table leaf index) for each leaf of `state` that has one row per row of a table."""
    leaves = jax.tree.leaves(shapes)
    row_counts = {
        leaf_index: leaves[leaf_index].shape[0] + _PROBE_ROW_COUNT * (leaf_index + 1) for leaf_index in tables
    }
    table_state_leaves = []
    for leaf_index, row_count in row_counts.items():
        probed = jax.tree.leaves(
            jax.eval_shape(optimizer.create_state, _resize_leaves(shapes, {leaf_index: row_count}))
        )
        changed = [
            i for i, (a, b) in enumerate(zip(jax.tree.leaves(state), probed, strict=False)) if a.shape != b.shape
        ]
        if stores_separate_answer(state) or any(
            probed[i].shape != (row_count, *leaves[leaf_index].shape[1:]) for i in changed
        ):
            raise ValueError(
                "Lazy needs an optimiser that keeps its state for each number and answers with its iterate, "
                "as Adam and Adagrad do. Use this one without Lazy."
            )
        table_state_leaves += [(i, leaf_index) for i in changed]
    return tuple(table_state_leaves)


@value
class LazyRule(UpdateRule):
    """The state is a pair: the optimiser state, and the step at which each row was last read."""

    create_state: Staged
    apply_step: Staged  # traced for the gathered rows only
    tables: tuple[int, ...] = static()
    table_state_leaves: tuple[tuple[int, int], ...] = static()
    skips_nonfinite_batches: bool = static()

    def init(self, problem: Problem, params: PyTree) -> tuple[PyTree, PyTree]:
        return params, (self.create_state(params), create_visit_steps(params, self.tables))

    def resume(
        self, problem: Problem, params: PyTree, state: PyTree, has_new_data: chex.Array
    ) -> tuple[PyTree, PyTree]:
        return params, refresh_hyperparameters(state, self.init(problem, params)[1])

    def step(
        self, problem: Problem, params: PyTree, state: PyTree, step_input: StepInput
    ) -> tuple[PyTree, PyTree, LossOutput]:
        output, gradient, reads = problem.summands.compute_row_sparse_gradient(
            params, step_input.batch, self.tables, create_row_reader(params)
        )
        gradient, touched, visits = compute_touched_gradient(
            problem, params, gradient, reads, state[1], step_input.step
        )
        touched_state = {leaf_index: touched[table] for leaf_index, table in self.table_state_leaves}
        # The barrier makes XLA finish reading the tables first, so that it can write to them in place.
        gathered_params, gathered_state, gradient = lax.optimization_barrier(
            (gather_tables(touched, params), gather_tables(touched_state, state[0]), gradient)
        )
        gathered_params, gathered_state = self.apply_step(gathered_params, gathered_state, output.loss, gradient)
        gathered_params = project_rows(problem.penalty, touched, params, gathered_params)
        params = scatter_tables(touched, params, gathered_params)
        return params, (scatter_tables(touched_state, state[0], gathered_state), visits), output

    def get_answer(self, problem: Problem, params: PyTree, state: PyTree) -> PyTree:
        return clear_unread_rows(problem.penalty, params, state[1])

    def is_finite(self, params: PyTree, state: PyTree) -> jax.Array:
        return is_state_finite(state[0], self.create_state(jax.tree.map(jnp.ones_like, params)))
