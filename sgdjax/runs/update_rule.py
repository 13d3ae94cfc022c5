"""The interface between the step loop and a method that has been prepared for one problem."""

import abc
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax

from sgdjax._jax.control import TransformContext
from sgdjax.base.pytrees import PyTree, is_all_finite
from sgdjax.data.batches import Batch
from sgdjax.objectives.problem import Problem
from sgdjax.objectives.summands import LossOutput
from sgdjax.state.parameters import Model
from sgdjax.state.results import RUNNING
from sgdjax.state.run_state import State

RunOutput = tuple[Model, State, PyTree]  # a run's answer, its last state, and its other outputs


class StepInput(NamedTuple):
    """The inputs of one step."""

    batch: Batch
    step: jax.Array  # the number of steps taken before this one
    key: jax.Array  # the run's two key words
    context: TransformContext  # for loops within the step


class UpdateRule(abc.ABC):
    """A pytree that can enter a compiled program. A rule applies the problem's penalty itself."""

    has_epochs = False  # whether the loop must call `end_epoch`
    derivative_order = 1  # how many derivatives of the loss it takes
    depends_on_data = False  # whether its state must be rebuilt when the data changes
    is_plain_descent = False  # whether a step does no more than subtract the gradient and apply the penalty

    min_refresh_period: int | None = None  # the fewest steps between calls of `refresh`, or None if it needs none
    is_averaging = False  # whether its answer is an average of iterates, with `get_averaging_weight`
    counts_gradients = False  # whether `step` fills in `LossOutput.gradient_counts`
    skips_nonfinite_batches = False  # whether a batch with a non-finite loss leaves the parameters intact

    # How a run ends.
    can_end_run = False  # whether `end_epoch` may return a status other than RUNNING
    can_increase_loss = True  # whether the loss may rise, so that the run must be checked for a finite blow-up
    divergence_remedy = "Lower the step size, rescale the data, or clip gradients with optax.clip_by_global_norm."

    def init(self, problem: Problem, params: PyTree) -> tuple[PyTree, PyTree]:
        """The parameters as the loop should hold them, and the state."""
        return params, ()

    def resume(
        self, problem: Problem, params: PyTree, state: PyTree, has_new_data: chex.Array
    ) -> tuple[PyTree, PyTree]:
        """Called before a resumed run's first step. If the problem is the same, it must change nothing.

        `has_new_data` is traced, and is false unless the rule `depends_on_data`. An incompatible state is returned
        unchanged, and `check_method_state` rejects it.
        """
        return params, state

    @abc.abstractmethod
    def step(
        self, problem: Problem, params: PyTree, state: PyTree, step_input: StepInput
    ) -> tuple[PyTree, PyTree, LossOutput]:
        """The next parameters and state, and the loss output of the batch before the step."""

    def end_epoch(
        self, problem: Problem, params: PyTree, state: PyTree, epoch: jax.Array, key: jax.Array
    ) -> tuple[PyTree, PyTree, chex.Numeric]:
        """The parameters, state and status after `epoch` complete epochs."""
        return params, state, RUNNING

    def get_next_refresh(self, step: jax.Array) -> jax.Array:
        """The first step count above `step` at which the loop must call `refresh`."""
        raise NotImplementedError

    def refresh(self, state: PyTree) -> PyTree:
        """Periodic work on the state. It runs between groups of steps, so that an accelerator need not test for it."""
        return state

    def get_answer(self, problem: Problem, params: PyTree, state: PyTree) -> PyTree:
        return params

    def get_averaging_weight(self, step: jax.Array) -> chex.Numeric:
        """The weight of the newest iterate in the answer, when `step` steps have been taken before it."""
        return 1.0

    def report_progress(
        self, problem: Problem, state: PyTree, step: jax.Array, passes: jax.Array, loss: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The passes and the loss for the history, given those of the batches."""
        return passes, loss

    def differentiate_run(
        self, problem: Problem, run_steps: Callable[[], RunOutput], run_without_derivative: Callable[[], RunOutput]
    ) -> RunOutput:
        """Returns the output to differentiate, given the run with a derivative through its steps and with none."""
        return run_steps()

    def is_finite(self, params: PyTree, state: PyTree) -> jax.Array:
        return is_all_finite(state)
