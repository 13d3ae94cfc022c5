"""Early stopping."""

from collections.abc import Callable
from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.typing import ArrayLike

from sgdjax.base import pytrees
from sgdjax.base.checks import check_non_negative, validate_integer
from sgdjax.base.pytrees import PyTree
from sgdjax.base.values import static
from sgdjax.runs.stopping import EpochEnd, EpochEndFactory, PeriodicStop, StopDecision, stage_scalar
from sgdjax.state.parameters import Layout, Model
from sgdjax.state.results import RUNNING, Status
from sgdjax.state.run_state import BestModel


class Plateau(PeriodicStop):
    """Ends a run as STALLED once a score stops improving, and returns the best parameters that it has scored.

    The score goes into `history.metric`. The last step of a run is scored too, even between two checks.

    Args:
        patience: The number of consecutive checks without an improvement that end the run.
        metric: The score `metric(params)`, as a JAX function such as a validation loss. The default is the full loss Q.
        min_delta: The minimum change in the score that counts as an improvement.
        with_model_state: Whether to call `metric(params, model_state)`.
        maximize: Whether a higher metric is better, as an accuracy is.
        every: The number of steps between checks. The default is an epoch. On a `Stream` it needs a `metric`.

    >>> y = jnp.array([1.0, 2.0, 3.0, 6.0])
    >>> stop = sgdjax.Plateau(3, metric=lambda w: (w - 1.5) ** 2)
    >>> fit = sgdjax.minimize(lambda w, y: (w - y) ** 2 / 2, 0.0, y, sgdjax.SGD(0.5), key=jax.random.key(0),
    ...                       epochs=100, batch_size=4, stop=stop)
    >>> fit.status.name, int(fit.state.step), float(fit.params)
    ('STALLED', 4, 1.5)
    """

    patience: chex.Numeric
    metric: Callable[..., ArrayLike] | None = None
    min_delta: chex.Numeric = 0.0
    with_model_state: bool = False
    maximize: bool = False
    every: int | None = static(default=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not pytrees.is_traced(self.patience):
            validate_integer("Plateau's patience", self.patience, 1)
        check_non_negative("Plateau's min_delta", self.min_delta)
        if self.maximize and self.metric is None:
            raise ValueError("Plateau(maximize=True) needs a metric, since the loss itself is minimised.")

    def prepare(self, layout: Layout, model: Model) -> "Plateau":
        if self.metric is None:
            return self
        return replace(self, metric=stage_scalar("Plateau's metric", self.metric, self.with_model_state, layout, model))

    def create_state(self, model: Model) -> BestModel:
        return BestModel.create_empty(model)

    def _compute_score(self, epoch: EpochEnd, state: BestModel) -> jax.Array:
        score = epoch.loss() if self.metric is None else self.metric(lax.stop_gradient(epoch.model))
        return self._apply_sign(jnp.asarray(score, state.score.dtype))

    def _apply_sign(self, score: jax.Array) -> jax.Array:
        return -score if self.maximize else score

    def evaluate(self, state: BestModel, epoch: EpochEnd) -> StopDecision:
        score = lax.stop_gradient(self._compute_score(epoch, state))
        previous = (state.score, state.model, state.age + 1)
        best_score, best_model, age = optax.tree.where(
            score < state.score, (score, epoch.model, jnp.int32(0)), previous
        )
        has_improved = score < state.threshold - jnp.asarray(self.min_delta, score.dtype)
        stalled_count = jnp.where(has_improved | (best_score == jnp.inf), 0, state.stalled_count + 1)
        status = jnp.where(stalled_count >= jnp.asarray(self.patience, jnp.int32), jnp.int32(Status.STALLED), RUNNING)
        threshold = jnp.where(has_improved, score, state.threshold)
        return StopDecision(
            status, BestModel(best_score, best_model, threshold, stalled_count, age), self._apply_sign(score)
        )

    def score_last_step(self, state: BestModel, epoch: EpochEnd) -> tuple[BestModel, jax.Array]:
        score = lax.stop_gradient(self._compute_score(epoch, state))
        return state.prefer_latest(score < state.score), self._apply_sign(score)

    def create_empty_metric(self, state: BestModel, fill_value: float) -> jax.Array:
        return jnp.full_like(state.score, fill_value)

    def get_answer(self, latest: Model, state: BestModel) -> Model:
        return state.select_answer(latest)

    def has_separate_answer(self, state: BestModel) -> jax.Array | bool:
        return self.metric is not None and (state.age > 0) & (state.score < jnp.inf)

    def resume(
        self, state: BestModel, make_feasible: Callable[[PyTree], PyTree], revisit: EpochEndFactory
    ) -> BestModel:
        """Scores the best model again, and resets the patience if the data or the metric has changed its score."""
        state = state.prefer_latest(False)._replace(model=Model(make_feasible(state.model.params), state.model.state))
        score = lax.stop_gradient(self._compute_score(revisit(state.model, state.age), state))
        eps = jnp.finfo(state.score.dtype).eps
        has_changed = jnp.abs(score - state.score) > eps**0.5 * jnp.abs(state.score)
        return optax.tree.where(
            has_changed, state._replace(score=score, threshold=score, stalled_count=jnp.int32(0)), state
        )

    def get_warning(self, state: BestModel) -> str | None:
        if state.age > 0 and not np.isfinite(state.score):
            return "Plateau's metric was never finite, so the answer is the last iterate."
        return None
