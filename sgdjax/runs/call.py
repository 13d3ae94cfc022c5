"""A call of `minimize` or `resume` whose arguments have been validated and whose functions have been traced."""

from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike

from sgdjax.base import pytrees
from sgdjax.base.checks import validate_integer
from sgdjax.base.pytrees import PyTree
from sgdjax.data.batching import MAX_STEPS, Batching, OpenBatching
from sgdjax.data.streams.blocks import Blocks
from sgdjax.data.streams.readers import WindowReader
from sgdjax.objectives.forms import Objective
from sgdjax.objectives.problem import Problem
from sgdjax.runs.config import RunConfig
from sgdjax.runs.initial_state import InitialState
from sgdjax.runs.method import Method
from sgdjax.runs.recording import Callback
from sgdjax.runs.result_builder import ResultBuilder
from sgdjax.runs.stopping import Stop
from sgdjax.runs.stream_passes import ProblemRetracer


class ValidatedArguments(NamedTuple):
    """The problem of a call, and the method and stopping rule to run on it."""

    objective: Objective
    problem: Problem
    reader: WindowReader | Blocks | None
    method: Method
    stop: Stop | None
    columns: tuple[str, ...] | None
    batching: Batching | OpenBatching  # as requested, before padding or a switch to full batches
    input_leaves: list[PyTree]  # the trained leaves, as the caller passed them


class Budget(NamedTuple):
    steps: int
    open_epochs: int | None = None  # the budget in epochs for a stream, whose epoch length is not known in advance

    @classmethod
    def from_arguments(
        cls, arguments: ValidatedArguments, epochs: int | None, steps: int | None, start_step: ArrayLike = 0
    ) -> "Budget":
        """`start_step` is the number of steps taken by earlier calls."""
        source = arguments.problem.source
        previous_steps = 0 if pytrees.is_traced(start_step) else int(np.asarray(start_step))
        if epochs is None and steps is None:
            if arguments.method.allows_no_budget and arguments.stop is not None:
                return cls(MAX_STEPS - previous_steps if not pytrees.is_traced(start_step) else MAX_STEPS // 2)
            epochs = arguments.method.default_epochs
        if (epochs is None) == (steps is None):
            message = f"The budget must be either epochs or steps, not both; got epochs={epochs}, steps={steps}."
            if arguments.method.allows_no_budget:
                message += f" {arguments.method.name} can also take a stopping rule instead of a budget."
            raise ValueError(message)
        if epochs is None:
            step_count = validate_integer("steps", steps, 0, MAX_STEPS)
        elif source.batching.epoch_steps is not None:
            step_count = validate_integer("epochs", epochs, 0, MAX_STEPS) * source.batching.epoch_steps
        elif source.ends_epochs:
            raise ValueError("Draws has no epochs. Pass steps instead of epochs.")
        else:
            return cls(MAX_STEPS - previous_steps, validate_integer("epochs", epochs, 0, MAX_STEPS))
        if previous_steps + step_count > MAX_STEPS:
            raise ValueError(
                f"The run would reach {previous_steps + step_count:,} steps, past the limit of {MAX_STEPS:,}. "
                "Use fewer epochs or larger batches, or start a new run from result.params."
            )
        return cls(step_count)


class PreparedCall(NamedTuple):
    arguments: ValidatedArguments
    run: RunConfig
    initial_state: InitialState
    budget: Budget
    callbacks: list[Callback]
    result_builder: ResultBuilder
    retrace: ProblemRetracer
