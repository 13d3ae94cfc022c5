"""Base classes for user-defined methods, samplers, stopping rules and penalties, and a contract test for each.

A subclass is a frozen dataclass and a pytree, with no decorator. Fields that are declared as int, bool or str, that
hold a function, or that are marked with `static()` are compile-time constants. All others are traced, so a new value
causes no recompilation and can be an axis of `sweep`. As under `jax.jit`, a global that a subclass reads is captured
at its first use, so store values that change in fields.
"""

from sgdjax.base.values import static
from sgdjax.contracts import check_method, check_penalty, check_sampler, check_stop
from sgdjax.data.samplers import BatchRequest, Sampler
from sgdjax.objectives.penalties import Penalty
from sgdjax.runs.method import Method, Step
from sgdjax.runs.stopping import EpochEnd, Stop

__all__ = [
    "BatchRequest",
    "EpochEnd",
    "Method",
    "Penalty",
    "Sampler",
    "Step",
    "Stop",
    "check_method",
    "check_penalty",
    "check_sampler",
    "check_stop",
    "static",
]
