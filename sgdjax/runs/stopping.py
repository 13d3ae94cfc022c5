"""Stopping rules, which can end a run before its budget is spent."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import chex
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.typing import ArrayLike

from sgdjax._jax.control import compute_if
from sgdjax._jax.staging import Staged
from sgdjax.base import pytrees
from sgdjax.base.checks import TRACING_HINT, add_error_note, check_non_negative, validate_integer
from sgdjax.base.pytrees import PyTree
from sgdjax.base.values import Value, static, stored_as
from sgdjax.data.randomness import KeyUse, derive_key
from sgdjax.state.parameters import Layout, Model, stage_observer
from sgdjax.state.results import RUNNING, Status


class FullPass(Protocol):
    """The objective over all of the data: a `Problem`, or the totals of a pass over a stream."""

    def compute_full_loss(self, params: PyTree) -> jax.Array: ...

    def compute_min_subgradient(self, params: PyTree) -> PyTree: ...


@dataclasses.dataclass(frozen=True)
class EpochEnd:
    """The inputs of a stopping rule at the end of an epoch."""

    step: jax.Array
    """The number of steps taken."""
    model: Model
    seed: jax.Array
    full_pass: FullPass

    @property
    def params(self) -> PyTree:
        """The method's answer, with None for each untrained leaf. `eqx.combine` restores the full module."""
        return lax.stop_gradient(self.model.params)

    @property
    def key(self) -> chex.PRNGKey:
        """A random key that is fresh at each check."""
        return derive_key(self.seed, KeyUse.STOP, self.step)

    def loss(self) -> jax.Array:
        """Returns Q with its penalty, which costs a pass over the data."""
        return self.full_pass.compute_full_loss(self.params)

    def gradient(self) -> PyTree:
        """Returns ∇Q or, with a penalty, the shortest subgradient. That costs a pass over the data."""
        return self.full_pass.compute_min_subgradient(self.params)


class StopDecision(NamedTuple):
    status: jax.Array
    state: PyTree
    metric: PyTree = None  # for the history


# Returns the `EpochEnd` of a model on the rows of an earlier epoch, given the number of checks since that epoch.
EpochEndFactory = Callable[[Model, jax.Array], EpochEnd]


# Whether the rules with this `every`, or with None for an epoch, are due. It returns a bool if that is static.
DueTest = Callable[[int | None], jax.Array | bool]


class Stop(Value):
    """The base class of stopping rules. A subclass declares its settings as fields, and defines `check`.

    >>> class LossBelow(sgdjax.extend.Stop):
    ...     target: float
    ...     def check(self, state, epoch):
    ...         return epoch.loss() < self.target, state
    >>> fit = sgdjax.minimize(lambda w, y: (w - y) ** 2, 0.0, jnp.ones(1), sgdjax.SGD(0.25), key=jax.random.key(0),
    ...                       epochs=100, stop=LossBelow(0.1))
    >>> fit.status.name, int(fit.state.step)
    ('STOPPED', 2)
    """

    status = Status.STOPPED
    """The status of a run that this rule ends."""

    def init(self, params: PyTree) -> PyTree:
        """Returns the rule's state before the first check: any pytree of arrays. The default is empty."""
        return ()

    def check(self, state: PyTree, epoch: EpochEnd) -> tuple[ArrayLike, PyTree]:
        """Returns whether to stop, and the next state."""
        raise NotImplementedError(f"{type(self).__name__} must define check(self, state, epoch).")

    # The built-in rules that need more than `check` override what follows.

    @property
    def check_intervals(self) -> tuple[int | None, ...]:
        """For each rule, the number of steps between its checks, or None for an epoch."""
        return (None,)

    def evaluate_if_due(self, state: PyTree, epoch: EpochEnd, is_due: DueTest, fill_value: float) -> StopDecision:
        skipped = StopDecision(jnp.asarray(RUNNING), state, self.create_empty_metric(state, fill_value))
        if isinstance(flag := is_due(self.check_intervals[0]), bool):
            return self.evaluate(state, epoch) if flag else skipped
        return compute_if(flag, lambda: self.evaluate(state, epoch), skipped)

    def prepare(self, layout: Layout, model: Model) -> "Stop":
        """Stages the functions that the rule holds."""
        return self

    def create_state(self, model: Model) -> PyTree:
        return pytrees.remove_weak_types(self.init(model.params))

    def evaluate(self, state: PyTree, epoch: EpochEnd) -> StopDecision:
        result = self.check(state, epoch)
        if not isinstance(result, tuple) or len(result) != 2 or jnp.shape(result[0]) != ():
            raise TypeError(f"{type(self).__name__}.check must return (one boolean, state).")
        state = pytrees.validate_carry(f"{type(self).__name__}.check", result[1], state)
        return StopDecision(jnp.where(result[0], jnp.int32(self.status), RUNNING), state)

    def score_last_step(self, state: PyTree, epoch: EpochEnd) -> tuple[PyTree, PyTree]:
        """The state and the metric after a run has ended between two checks. `resume` must undo any change."""
        return state, None

    def create_empty_metric(self, state: PyTree, fill_value: float) -> PyTree:
        """The metric's fill value, for history entries that are not at the end of an epoch."""
        return None

    def get_answer(self, latest: Model, state: PyTree) -> Model:
        return latest

    def has_separate_answer(self, state: PyTree) -> jax.Array | bool:
        """Whether the answer is chosen by something other than the objective, and is not the latest point."""
        return False

    def resume(self, state: PyTree, make_feasible: Callable[[PyTree], PyTree], revisit: EpochEndFactory) -> PyTree:
        """The state for a resumed run, whose objective may have changed. If it has not, nothing may change."""
        return state

    def get_warning(self, state: PyTree) -> str | None:
        """A warning to issue at the end of an eager run."""
        return None


class GradientNorm(Stop):
    """Ends a run as CONVERGED once the full gradient has |∇Q(w)| ≤ tol. Each check is a pass over the data.

    With a penalty or a constraint, ∇Q is the shortest subgradient.

    Args:
        tol: The bound on the norm. If Q is m-strongly convex, the answer is then within tol / m of the minimiser.

    >>> y = jnp.array([1.0, 2.0, 3.0, 6.0])
    >>> fit = sgdjax.minimize(lambda w, y: (w - y) ** 2 / 2, 0.0, y, sgdjax.SGD(0.5), key=jax.random.key(0),
    ...                       epochs=100, batch_size=4, stop=sgdjax.GradientNorm(1e-3))
    >>> fit.status.name, int(fit.state.step)
    ('CONVERGED', 12)
    """

    tol: chex.Numeric
    status = Status.CONVERGED

    def __post_init__(self) -> None:
        check_non_negative("GradientNorm's tol", self.tol)

    def check(self, state: PyTree, epoch: EpochEnd) -> tuple[ArrayLike, PyTree]:
        return pytrees.norm(epoch.gradient()) <= self.tol, state


class PeriodicStop(Stop):
    """A built-in rule with the field `every`."""

    def __post_init__(self) -> None:
        if (every := vars(self)["every"]) is not None:
            object.__setattr__(self, "every", validate_integer(f"{type(self).__name__}'s every", every, 1))

    @property
    def check_intervals(self) -> tuple[int | None, ...]:
        return (vars(self)["every"],)


def stage_scalar(
    name: str, fn: Callable[..., ArrayLike], with_model_state: bool, layout: Layout, model: Model
) -> Staged:
    with add_error_note(f"sgdjax compiles {name} into the run. {TRACING_HINT}"):
        staged = stage_observer(fn, with_model_state, layout, model)
    if getattr(staged.outputs, "shape", None) != ():
        raise ValueError(f"{name} must return one number, but it returns {staged.outputs}.")
    return staged


class StopWhen(PeriodicStop):
    """Ends a run as STOPPED once `fn(params)` is true at a check. It works under jit and vmap.

    Args:
        fn: A JAX function of the parameters that returns one boolean.
        with_model_state: Whether to call `fn(params, model_state)`.
        every: The number of steps between checks. The default is an epoch.

    >>> fit = sgdjax.minimize(lambda w, y: (w - y) ** 2, 0.0, jnp.ones(1), sgdjax.SGD(0.25), key=jax.random.key(0),
    ...                       epochs=100, stop=sgdjax.StopWhen(lambda w: w > 0.8))
    >>> fit.status.name, float(fit.params)
    ('STOPPED', 0.875)
    """

    fn: Callable[..., ArrayLike]
    with_model_state: bool = False
    every: int | None = static(default=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.fn):
            raise TypeError(f"StopWhen takes a function of the parameters, not {self.fn!r}.")

    def prepare(self, layout: Layout, model: Model) -> "StopWhen":
        staged = stage_scalar("StopWhen's fn", self.fn, self.with_model_state, layout, model)
        if staged.outputs.dtype != bool:
            raise TypeError(f"StopWhen's fn must return a boolean, such as loss < 0.1, not a {staged.outputs.dtype}.")
        return StopWhen(staged, every=self.every)

    def check(self, state: PyTree, epoch: EpochEnd) -> tuple[ArrayLike, PyTree]:
        return self.fn(lax.stop_gradient(epoch.model)), state


@stored_as("first parts")
class _States(NamedTuple):
    first: jax.Array  # the index of the first rule that triggered at the last check, or −1
    parts: tuple[PyTree, ...]


class FirstOf(Stop):
    """A list of rules. The rule that ends the run chooses the answer. Until then, any that keeps a best model does."""

    rules: tuple[Stop, ...]

    def _zip_states(self, state: _States) -> Iterator[tuple[Stop, PyTree]]:
        return zip(self.rules, state.parts, strict=True)

    def prepare(self, layout: Layout, model: Model) -> "FirstOf":
        return FirstOf(tuple(rule.prepare(layout, model) for rule in self.rules))

    def create_state(self, model: Model) -> _States:
        return _States(jnp.int32(-1), tuple(rule.create_state(model) for rule in self.rules))

    @property
    def check_intervals(self) -> tuple[int | None, ...]:
        return tuple(every for rule in self.rules for every in rule.check_intervals)

    def evaluate_if_due(self, state: _States, epoch: EpochEnd, is_due: DueTest, fill_value: float) -> StopDecision:
        decisions = [rule.evaluate_if_due(part, epoch, is_due, fill_value) for rule, part in self._zip_states(state)]
        statuses, parts, metrics = zip(*decisions, strict=True)
        is_triggered = jnp.stack(statuses) != RUNNING
        first = jnp.where(is_triggered.any(), is_triggered.argmax(), -1).astype(jnp.int32)
        return StopDecision(jnp.stack(statuses)[first], _States(first, parts), _merge_metrics(metrics))

    def score_last_step(self, state: _States, epoch: EpochEnd) -> tuple[_States, PyTree]:
        parts, metrics = zip(
            *(rule.score_last_step(part, epoch) for rule, part in self._zip_states(state)), strict=True
        )
        return state._replace(parts=parts), _merge_metrics(metrics)

    def create_empty_metric(self, state: _States, fill_value: float) -> PyTree:
        return _merge_metrics([rule.create_empty_metric(part, fill_value) for rule, part in self._zip_states(state)])

    def get_answer(self, latest: Model, state: _States) -> Model:
        answer = latest
        for index, (rule, part) in reversed(list(enumerate(self._zip_states(state)))):
            is_selected = (state.first < 0) | (state.first == index)
            answer = optax.tree.where(is_selected, rule.get_answer(answer, part), answer)
        return answer

    def has_separate_answer(self, state: _States) -> jax.Array | bool:
        flags = jnp.array([rule.has_separate_answer(part) for rule, part in self._zip_states(state)])
        return jnp.where(state.first < 0, flags.any(), flags[state.first])

    def resume(self, state: _States, make_feasible: Callable[[PyTree], PyTree], revisit: EpochEndFactory) -> _States:
        return state._replace(
            parts=tuple(rule.resume(part, make_feasible, revisit) for rule, part in self._zip_states(state))
        )

    def get_warning(self, state: _States) -> str | None:
        return next(filter(None, (rule.get_warning(part) for rule, part in self._zip_states(state))), None)


def _merge_metrics(metrics: Sequence[PyTree]) -> PyTree:
    """Returns the metrics that are not None: as a tuple, unwrapped if there is one, or None if there are none."""
    present = tuple(metric for metric in metrics if metric is not None)
    return present[0] if len(present) == 1 else present or None


def as_stop(stop: Stop | Sequence[Stop] | None) -> Stop | None:
    if stop is None:
        return None
    rules = tuple(stop) if isinstance(stop, list | tuple) else (stop,)
    if not all(isinstance(rule, Stop) for rule in rules):
        raise TypeError(
            f"stop must be a rule such as GradientNorm(tol) or Plateau(patience), or a list of rules, not {stop!r}. "
            "Wrap a function in StopWhen."
        )
    return FirstOf(rules) if len(rules) > 1 else next(iter(rules), None)  # type: ignore[arg-type]
