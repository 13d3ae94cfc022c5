"""Stochastic variance-reduced gradient."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree
from sgdjax.base.values import stored_as, value
from sgdjax.data.batches import Batch
from sgdjax.objectives.problem import Problem
from sgdjax.objectives.summands import LossOutput
from sgdjax.runs.update_rule import StepInput, UpdateRule
from sgdjax.state.results import RUNNING
from sgdjax.stochastic.methods import smoothness
from sgdjax.stochastic.methods.schedules import StepSize, prepare_step_size


class SVRG(smoothness.VarianceReducedMethod):
    """Stochastic variance-reduced gradient: w ← w − η (g(w) − g(a) + ∇Q(a)), where g is a batch's gradient.

    The anchor a moves to the iterate after each epoch. The method has no noise floor, and needs O(d) memory.

    Args:
        step_size: The step size η, as a number or a schedule. The default is 1 / (2 (L + L_max/b)). With a
            sampler that is not well mixed, such as `Cyclic`, it is at most 2 / (m L) for m steps in an epoch.

    >>> y = jnp.array([1.0, 2.0, 3.0, 6.0])
    >>> fit = sgdjax.minimize(lambda w, y: (w - y) ** 2, 0.0, y, sgdjax.SVRG(), key=jax.random.key(0), epochs=20)
    >>> round(float(fit.params), 4)
    3.0
    """

    name = "SVRG"

    def prepare(self, problem: Problem, params: PyTree) -> UpdateRule:
        return SvrgRule(prepare_step_size(self.step_size))


def compute_reduced_gradient(
    problem: Problem, params: PyTree, anchor: PyTree, full_gradient: PyTree, batch: Batch
) -> tuple[jax.Array, PyTree]:
    """Returns the batch loss and g(params) − g(anchor) + `full_gradient`, where g is the batch gradient."""
    loss, gradient = problem.compute_loss_and_gradient(params, batch)
    anchor_gradient = problem.compute_loss_and_gradient(anchor, batch)[1]
    return loss, jax.tree.map(lambda g, old, mean: (g - old) + mean, gradient, anchor_gradient, full_gradient)


@stored_as("anchor gradient smoothness")
class SvrgState(NamedTuple):
    anchor: PyTree
    gradient: PyTree
    smoothness: jax.Array


@value
class SvrgRule(smoothness.VarianceReducedRule):
    step_size: StepSize | None
    has_epochs = True

    def init(self, problem: Problem, params: PyTree) -> tuple[PyTree, PyTree]:
        gradient = problem.compute_loss_and_gradient(params, problem.dataset.get_full_batch())[1]
        return params, SvrgState(
            params, gradient, smoothness.estimate_initial_smoothness(problem, params, self.step_size)
        )

    def step(
        self, problem: Problem, params: PyTree, state: SvrgState, step_input: StepInput
    ) -> tuple[PyTree, PyTree, LossOutput]:
        loss, gradient = compute_reduced_gradient(problem, params, state.anchor, state.gradient, step_input.batch)
        step_size = smoothness.choose_step_size(self.step_size, step_input.step, state.smoothness, 0.5)
        return (
            problem.penalty.prox(pytrees.add_scaled(params, -step_size, gradient), step_size),
            state,
            LossOutput(loss),
        )

    def end_epoch(
        self, problem: Problem, params: PyTree, state: SvrgState, epoch: jax.Array, key: jax.Array
    ) -> tuple[PyTree, PyTree, chex.Numeric]:
        smoothness_bound = state.smoothness
        if self.step_size is None:
            smoothness_bound = smoothness.update_smoothness(problem, params, smoothness_bound, epoch)
        gradient = problem.compute_loss_and_gradient(params, problem.dataset.get_full_batch())[1]
        return params, SvrgState(params, gradient, smoothness_bound), RUNNING

    def report_progress(
        self, problem: Problem, state: PyTree, step: jax.Array, passes: jax.Array, loss: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        # Each batch has a gradient at the iterate and one at the anchor, and each anchor a full gradient.
        return 2 * passes + jnp.asarray(step // problem.dataset.batching.epoch_steps + 1, passes.dtype), loss
