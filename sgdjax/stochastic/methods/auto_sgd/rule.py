"""The step of `AutoSGD`."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree, replace_leaves
from sgdjax.base.values import static, stored_as, value
from sgdjax.data.batches import expand_to_rank
from sgdjax.objectives.problem import Problem
from sgdjax.objectives.summands import LossOutput
from sgdjax.runs.update_rule import StepInput, UpdateRule
from sgdjax.stochastic.methods.auto_sgd.eigenbasis import Moments, update_bases, update_covariances
from sgdjax.stochastic.methods.auto_sgd.step_size import ADAPTATION_PERIOD, StepSizes
from sgdjax.stochastic.methods.touched_rows import (
    TouchedRows,
    clear_unread_rows,
    compute_touched_gradient,
    create_row_reader,
    create_visit_steps,
    gather_tables,
    project_rows,
    scatter_tables,
)

_AVERAGING_POWER = 12  # the answer weights the iterate of step t by about t to this power
_CLIP_RATIO = 3.0  # a gradient is clipped to this multiple of the recent norm
_NORM_DECAY = 0.9
_MIN_REFRESH_PERIOD = 8  # steps between updates of the bases
_MAX_REFRESH_PERIOD = 256
_REFRESHES_PER_DOUBLING = 4  # of the step count
_MAX_ATTEMPTS = 2  # at one batch, before a non-finite value counts as a divergence


@stored_as("moments rates average visits length")
class _State(NamedTuple):
    moments: list[Moments]
    step_sizes: StepSizes
    average: PyTree  # for a table, each row as it was at its last visit
    visits: dict[str, jax.Array]
    recent_norm: jax.Array  # a moving average of the gradient's norm


_CountedState = tuple[_State, jax.Array]  # with the number of steps taken


@value
class AutoSgdRule(UpdateRule):
    tables: tuple[int, ...] = static()
    step_scales: jax.Array  # one per leaf
    weight_decays: jax.Array

    is_averaging = True
    min_refresh_period = _MIN_REFRESH_PERIOD
    divergence_remedy = "AutoSGD returned to its average, and the loss of that batch was not finite there either."

    def init(self, problem: Problem, params: PyTree) -> tuple[PyTree, _CountedState]:
        leaves = jax.tree.leaves(params)
        # Clipping to a Box is correct only after a step that does not mix the parameters.
        allows_rotation = problem.penalty.lower is None
        moments = [Moments.create(leaf, allows_rotation and i not in self.tables) for i, leaf in enumerate(leaves)]
        visits = create_visit_steps(params, self.tables)
        penalty = lax.stop_gradient(problem.penalty.compute_value(params)).astype(pytrees.get_real_dtype(params))
        step_sizes = StepSizes.create(len(leaves), jnp.nan_to_num(penalty, posinf=0))
        return params, (_State(moments, step_sizes, params, visits, jnp.zeros_like(penalty)), jnp.int32(0))

    def get_averaging_weight(self, step: jax.Array) -> chex.Numeric:
        return (_AVERAGING_POWER + 1) / (step + 1 + _AVERAGING_POWER).astype(float)

    def get_answer(self, problem: Problem, params: PyTree, state: _CountedState) -> PyTree:
        average = self._compute_average(params, *state)
        leaves = jax.tree.leaves(average)
        cleared = jax.tree.leaves(clear_unread_rows(problem.penalty, average, state[0].visits))
        decay_rates = self._compute_step_sizes(state[0], leaves, state[1]) * self.weight_decays
        tables = {}
        for i in self.tables:
            pending_decay = _compute_decay(decay_rates[i], state[1] - state[0].visits[str(i)], leaves[i])
            tables[i] = jnp.where(self.step_scales[i] > 0, cleared[i] * pending_decay, leaves[i])
        return problem.penalty.project(replace_leaves(average, tables))

    def _compute_average(self, params: PyTree, state: _State, step: jax.Array) -> PyTree:
        leaves = jax.tree.leaves(params)
        averages = jax.tree.leaves(state.average)
        tables = {i: _advance_average(averages[i], leaves[i], state.visits[str(i)], step) for i in self.tables}
        return replace_leaves(state.average, tables)

    def _compute_step_sizes(self, state: _State, leaves: list[jax.Array], step: jax.Array) -> jax.Array:
        step_sizes = state.step_sizes.compute(leaves, self.tables, step)
        return step_sizes * self.step_scales.astype(step_sizes.dtype)

    def _compute_gradient_with_retry(
        self, problem: Problem, params: PyTree, state: _State, step_input: StepInput
    ) -> PyTree:
        """Returns the parameters and state at which the step starts, and `compute_row_sparse_gradient` there."""
        context = step_input.context

        def evaluate(params: PyTree) -> PyTree:
            read_rows = create_row_reader(params)
            return problem.summands.compute_row_sparse_gradient(params, step_input.batch, self.tables, read_rows)

        def back_off(carry: tuple[PyTree, _State]) -> tuple[PyTree, _State]:
            params, state = carry
            moments = [each._replace(momentum=jnp.zeros_like(each.momentum)) for each in state.moments]
            average = problem.penalty.project(self._compute_average(params, state, step_input.step))
            return average, state._replace(moments=moments, step_sizes=state.step_sizes.back_off())

        def run_attempt(carry: PyTree) -> PyTree:
            attempt_count, _, params, state, _ = carry
            params, state = context.update_if(attempt_count > 0, back_off, (params, state))
            output, gradient, reads = evaluation = evaluate(params)
            is_finite = pytrees.is_all_finite((output.loss, gradient, [rows.gradient for rows in reads.values()]))
            return attempt_count + 1, ~is_finite & (attempt_count + 1 < _MAX_ATTEMPTS), params, state, evaluation

        start = jnp.int32(0), jnp.bool_(True), params, state, pytrees.zeros_like(jax.eval_shape(evaluate, params))
        return context.run_short_loop(lambda carry: carry[1], run_attempt, start, _MAX_ATTEMPTS)[2:]

    def step(
        self, problem: Problem, params: PyTree, state: PyTree, step_input: StepInput
    ) -> tuple[PyTree, _CountedState, LossOutput]:
        step = step_input.step
        params, state, (output, gradient, reads) = self._compute_gradient_with_retry(
            problem, params, state[0], step_input
        )
        gradient, touched, visits = compute_touched_gradient(problem, params, gradient, reads, state.visits, step)
        gradients = [jnp.where(self.step_scales[i] > 0, g, 0) for i, g in enumerate(jax.tree.leaves(gradient))]
        gradients, recent_norm = _normalize_gradients(gradients, state.recent_norm)

        # From here on, a table is only its touched rows. XLA must finish reading those before it can write in place.
        moments = [_map_rows(touched.get(i), TouchedRows.gather, each) for i, each in enumerate(state.moments)]
        gathered, average, moments = lax.optimization_barrier(
            (gather_tables(touched, params), gather_tables(touched, state.average), moments)
        )
        leaves = jax.tree.leaves(gathered)
        local_state = _State(moments, state.step_sizes.update_loss_scale(output.loss, step), None, visits, recent_norm)
        local_state = self._add_gradients(local_state, leaves, gradients, step_input)
        step_sizes = self._compute_step_sizes(local_state, leaves, step)
        new_leaves = {}
        new_averages = {}
        for i, (leaf, mean) in enumerate(zip(leaves, jax.tree.leaves(average), strict=True)):
            # The average takes the point before the step, whose loss is known to be finite.
            if i in touched:
                new_averages[i] = _advance_average(mean, leaf, touched[i].last_visit, step + 1)
            else:
                new_averages[i] = mean + self.get_averaging_weight(step).astype(mean.dtype) * (leaf - mean)
            elapsed_steps = step + 1 - touched[i].last_visit if i in touched else jnp.int32(1)
            decay = _compute_decay(step_sizes[i] * self.weight_decays[i], elapsed_steps, leaf)
            new_leaves[i] = pytrees.add_scaled(decay * leaf, -step_sizes[i], local_state.moments[i].compute_direction())

        gathered = project_rows(problem.penalty, touched, params, replace_leaves(gathered, new_leaves))
        moments = [
            _map_rows(touched.get(i), TouchedRows.scatter, old, local_state.moments[i])
            for i, old in enumerate(state.moments)
        ]
        average = scatter_tables(touched, state.average, replace_leaves(average, new_averages))
        state = local_state._replace(moments=moments, average=average)
        return scatter_tables(touched, params, gathered), (state, step + 1), output

    def _add_gradients(
        self, state: _State, leaves: list[jax.Array], gradients: list[jax.Array], step_input: StepInput
    ) -> _State:
        """Updates the moments, and periodically the step sizes and the covariances."""
        step = step_input.step
        rotated = list(map(Moments.rotate, state.moments, gradients))
        moments = list(map(Moments.add_gradient, state.moments, rotated))

        def adapt(carry: tuple[PyTree, StepSizes]) -> tuple[PyTree, StepSizes]:
            sides = [update_covariances(pair, gradient) for pair, gradient in zip(carry[0], gradients, strict=True)]
            return sides, carry[1].adapt(leaves, self.tables, moments, rotated, state.recent_norm, step)

        carry = [(each.left, each.right) for each in moments], state.step_sizes
        sides, step_sizes = step_input.context.update_if(step % ADAPTATION_PERIOD == 0, adapt, carry)
        moments = [Moments(each.momentum, each.squares, *pair) for each, pair in zip(moments, sides, strict=True)]
        return state._replace(moments=moments, step_sizes=step_sizes)

    def get_next_refresh(self, step: jax.Array) -> jax.Array:
        power_of_two = jnp.int32(2**30) >> (lax.clz(jnp.maximum(step, 1)) - 1)
        period = jnp.clip(power_of_two // _REFRESHES_PER_DOUBLING, _MIN_REFRESH_PERIOD, _MAX_REFRESH_PERIOD)
        period = jnp.where(step == 0, 1, period)  # the first gradient already gives useful bases
        return step + jnp.minimum(period - step % period, np.iinfo(np.int32).max - step)

    def refresh(self, state: _CountedState) -> _CountedState:
        return state[0]._replace(moments=update_bases(state[0].moments)), state[1]


def _advance_average(mean: jax.Array, leaf: jax.Array, old_step: jax.Array, step: jax.Array) -> jax.Array:
    """Returns the average after `step` steps, given that after `old_step` steps, if `leaf` was constant in between.

    Step t retains the fraction t / (t + 1 + p) of the average, for the power p. The product of these telescopes.
    """
    old_step = old_step.astype(mean.dtype)
    step = step.astype(mean.dtype)
    factors = [(old_step + j) / jnp.maximum(step + j, 1) for j in range(_AVERAGING_POWER + 1)]
    return leaf + expand_to_rank(functools.reduce(jnp.multiply, factors), mean.ndim) * (mean - leaf)


def _compute_decay(rate: jax.Array, step_count: jax.Array, leaf: jax.Array) -> jax.Array:
    """Returns the factor of `step_count` steps of weight decay. For a table there is one count per row."""
    return expand_to_rank(jnp.exp(-rate.astype(leaf.dtype) * step_count.astype(leaf.dtype)), leaf.ndim)


def _map_rows(touched: TouchedRows | None, method: Callable[..., jax.Array], *moments: Moments) -> Moments:
    """Gathers or scatters the moments of a table. For any other leaf, returns the last of `moments`."""
    return moments[-1] if touched is None else jax.tree.map(functools.partial(method, touched), *moments)


def _normalize_gradients(gradients: list[jax.Array], recent_norm: jax.Array) -> tuple[list[jax.Array], jax.Array]:
    """Clips the gradient and divides it by `recent_norm`, so that the loss's scale has no effect. Updates that norm."""
    norm = lax.stop_gradient(pytrees.norm(gradients))
    recent_norm = jnp.where(recent_norm > 0, recent_norm, norm)
    divisor = jnp.maximum(jnp.maximum(recent_norm, norm / _CLIP_RATIO), jnp.finfo(norm.dtype).tiny)
    recent_norm = _NORM_DECAY * recent_norm + (1 - _NORM_DECAY) * jnp.minimum(norm, _CLIP_RATIO * recent_norm)
    return [gradient / divisor.astype(gradient.dtype) for gradient in gradients], recent_norm
