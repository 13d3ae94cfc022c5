"""Constant step sizes and step size schedules."""

from collections.abc import Callable
from typing import TypeAlias

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sgdjax._jax.staging import stage
from sgdjax.base.checks import check_non_negative
from sgdjax.base.values import value


@value
class InverseTime:
    """The step size scale / (count + offset)^power, where count is the number of steps taken.

    Args:
        scale: The first step size, if the offset is 1.
        offset: A number above 0. A larger one makes the early steps smaller and more uniform.
        power: The rate of decay. The textbook choice is 1, and averaging works best between ½ and 1.

    >>> float(sgdjax.InverseTime(2.0)(3))
    0.5
    """

    scale: chex.Numeric
    offset: chex.Numeric = 1.0
    power: chex.Numeric = 1.0

    def __post_init__(self) -> None:
        check_non_negative("InverseTime's scale", self.scale)
        check_non_negative("InverseTime's offset", self.offset, zero=False)
        check_non_negative("InverseTime's power", self.power)

    def __call__(self, count: ArrayLike) -> jax.Array:
        return self.scale / (jnp.asarray(count, float) + self.offset) ** self.power


StepSize: TypeAlias = chex.Numeric | InverseTime | Callable[[jax.Array], chex.Numeric]


def check_step_size(step_size: StepSize) -> None:
    if not callable(step_size):
        check_non_negative("step_size", step_size)


def prepare_step_size(step_size: StepSize) -> StepSize:
    """Returns a pytree that `get_step_size` can read inside a compiled program."""
    if not callable(step_size) or isinstance(step_size, InverseTime):
        return step_size
    schedule = stage(step_size, np.int32(0))
    if getattr(schedule.outputs, "shape", None) != ():
        raise ValueError(f"A step size schedule must return one number, but this one returns {schedule.outputs}.")
    return schedule


def get_step_size(step_size: StepSize, count: jax.Array) -> chex.Numeric:
    return step_size(count) if callable(step_size) else step_size
