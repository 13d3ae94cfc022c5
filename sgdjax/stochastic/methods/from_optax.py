"""Adapts an optax optimiser to the `Method` interface."""

import inspect
import types
from dataclasses import replace
from typing import TypeAlias

import chex
import jax
import jax.numpy as jnp
import optax

from sgdjax._jax.compilation import get_program
from sgdjax._jax.optimizations.closures import make_hashable
from sgdjax._jax.staging import Staged, stage
from sgdjax.base.pytrees import PyTree
from sgdjax.base.values import static, value
from sgdjax.data.batches import Batch
from sgdjax.objectives.problem import Problem
from sgdjax.objectives.summands import LossOutput, Summands
from sgdjax.objectives.terms import PenaltyTerms
from sgdjax.runs.method import Method, is_state_finite
from sgdjax.runs.update_rule import StepInput, UpdateRule
from sgdjax.stochastic.methods.constraint_probe import check_constraint_support
from sgdjax.stochastic.methods.optimizer import (
    Optimizer,
    find_state_nodes,
    get_evaluation_point,
    refresh_hyperparameters,
    skips_nonfinite_gradients,
)

_BATCH_SIZE = 32
MethodLike: TypeAlias = Method | optax.GradientTransformation


def as_method(method: MethodLike) -> Method:
    if isinstance(method, Method):
        return method
    if not isinstance(method, type) and hasattr(method, "init") and hasattr(method, "update"):
        if (inner := _find_wrapped_method(method.update)) is not None:
            raise TypeError(
                f"{inner.name} is an sgdjax method, so it cannot go inside an optax transformation. Pass it alone as "
                "method, with a larger batch_size in place of accumulation, or wrap an optax optimiser instead."
            )
        # Lookahead requires LookaheadParams. Detecting it from its state would make it log a warning.
        is_lookahead = getattr(method.init, "__qualname__", "").startswith("lookahead.")
        return FromOptax(Optimizer(method.init, method.update, is_lookahead))
    raise TypeError(f"method must be a value such as sgdjax.SGD(0.01) or optax.adam(1e-3), not {method!r}.")


def _find_wrapped_method(update: object) -> Method | None:
    """Searches the closures and attributes of optax's own wrappers."""
    pending = [update]
    visited = set()
    while pending:
        node = pending.pop()
        if isinstance(node, Method):
            return node
        if id(node) in visited:
            continue
        visited.add(id(node))
        if inspect.ismethod(node):
            pending.append(node.__self__)
        elif isinstance(node, tuple | list | dict):
            pending.extend(node.values() if isinstance(node, dict) else node)
        elif str(getattr(node, "__module__", "")).startswith("optax."):
            cells = getattr(node, "__closure__", None) or ()
            pending.extend(cell.cell_contents for cell in cells if cell != types.CellType())
            pending.extend(() if callable(node) else getattr(node, "__dict__", {}).values())
    return None


class FromOptax(Method):
    optimizer: Optimizer
    name = "optax"

    def choose_batch_size(self, row_count: int | None, params: PyTree, is_linear: bool) -> int:
        return min(_BATCH_SIZE, row_count or _BATCH_SIZE)

    def prepare(self, problem: Problem, params: PyTree) -> UpdateRule:
        with jax.numpy_dtype_promotion("standard"):  # optax relies on implicit promotion
            return self._create_rule(problem, params)

    def _create_rule(self, problem: Problem, params: PyTree) -> UpdateRule:
        optimizer = self.optimizer
        init = make_hashable(optimizer.init, "optax")
        update = make_hashable(optimizer.update, "optax")
        if is_hashable := init and update:
            optimizer = replace(optimizer, init=init, update=update)
            state = get_program(Optimizer.create_state, optimizer, params).run.eval_shape(optimizer, params)
        else:
            staged_init = stage(optimizer.create_state, params)
            state = staged_init.outputs
        if find_state_nodes(state, optax.LookaheadState) and not optimizer.is_lookahead:
            return FromOptax(replace(self.optimizer, is_lookahead=True)).prepare(problem, params)
        if find_state_nodes(state, optax.contrib.DifferentiallyPrivateAggregateState):
            raise ValueError(
                "optax's dpsgd (differentially_private_aggregate) needs a gradient for each example, but gets "
                "their mean here and would give no privacy. Use it in a loop of your own."
            )
        check_constraint_support(optimizer, state, problem.penalty, params)
        derivative_order = (
            2 if find_state_nodes(state, (optax.contrib.SophiaState, optax.contrib.HutchinsonState)) else 1
        )
        if is_hashable:
            return OptaxRule(_DirectOptimizer(optimizer), derivative_order, skips_nonfinite_gradients(state))
        summands = problem.with_derivative_order(derivative_order).summands
        loss = summands.output_spec.loss
        batch = problem.source.batch_shapes
        staged_step = stage(
            _DirectOptimizer(optimizer).apply_step,
            summands,
            PenaltyTerms(l2=problem.penalty.l2),
            batch,
            params,
            state,
            loss,
            params,
        )
        return OptaxRule(_StagedOptimizer(staged_init, staged_step), derivative_order, skips_nonfinite_gradients(state))


@value
class _DirectOptimizer:
    optimizer: Optimizer

    def create_state(self, params: PyTree) -> PyTree:
        return self.optimizer.create_state(params)

    def apply_step(
        self,
        summands: Summands,
        penalty: PenaltyTerms,
        batch: Batch,
        params: PyTree,
        state: PyTree,
        loss: jax.Array,
        gradient: PyTree,
    ) -> PyTree:
        def compute_penalty(w: PyTree) -> jax.Array:
            return penalty.compute_value(w).astype(loss.dtype)

        def compute_loss(w: PyTree) -> jax.Array:
            return summands.average(lambda block: summands.compute_mean_loss(w, block), batch) + compute_penalty(w)

        if penalty.l2 is not None:
            loss = loss + compute_penalty(params)
            gradient = penalty.add_l2_gradient(params, gradient)
        return self.optimizer.apply_step(params, state, loss, gradient, compute_loss)[:2]


@value
class _StagedOptimizer:
    """Replaces `_DirectOptimizer` if the optimiser holds arrays or user functions, which may change between calls."""

    create_state: Staged
    apply_step: Staged


@value
class OptaxRule(UpdateRule):
    optimizer: _DirectOptimizer | _StagedOptimizer
    derivative_order: int = static()
    skips_nonfinite_batches: bool = static()

    def init(self, problem: Problem, params: PyTree) -> tuple[PyTree, PyTree]:
        return params, self.optimizer.create_state(params)

    def resume(
        self, problem: Problem, params: PyTree, state: PyTree, has_new_data: chex.Array
    ) -> tuple[PyTree, PyTree]:
        return params, refresh_hyperparameters(state, self.optimizer.create_state(params))

    def step(
        self, problem: Problem, params: PyTree, state: PyTree, step_input: StepInput
    ) -> tuple[PyTree, PyTree, LossOutput]:
        summands = problem.summands
        penalty = problem.penalty
        output, gradient = summands.compute_output_and_gradient(params, step_input.batch)
        batch = Batch(step_input.batch.rows, step_input.batch.row_weights)
        params, state = self.optimizer.apply_step(
            summands, PenaltyTerms(l2=penalty.l2), batch, params, state, output.loss, gradient
        )
        return penalty.project(params), state, output

    def get_answer(self, problem: Problem, params: PyTree, state: PyTree) -> PyTree:
        return get_evaluation_point(params, state)

    def is_finite(self, params: PyTree, state: PyTree) -> jax.Array:
        return is_state_finite(state, self.optimizer.create_state(jax.tree.map(jnp.ones_like, params)))
