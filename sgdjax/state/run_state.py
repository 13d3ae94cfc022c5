"""The state that a run carries between steps."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree
from sgdjax.base.summation import CompensatedSum
from sgdjax.base.values import stored_as, stored_if_filled, value
from sgdjax.data.batching import Batching, OpenBatching
from sgdjax.data.sources import Source
from sgdjax.data.streams.window import Cursor
from sgdjax.state.parameters import Layout, Model


@stored_as("score model bar waited age")
class BestModel(NamedTuple):
    score: jax.Array  # lower is better, also for a metric that is maximised
    model: Model
    threshold: jax.Array  # the score at the last improvement by more than min_delta
    stalled_count: jax.Array
    # The number of checks since the best one. Its bitwise complement marks the latest iterate as the result, so
    # that the other fields stay equal to those of an uninterrupted run.
    age: jax.Array

    @classmethod
    def create_empty(cls, model: Model) -> "BestModel":
        worst_score = jnp.asarray(jnp.inf, pytrees.get_real_dtype(model.params))
        return cls(worst_score, model, worst_score, jnp.int32(0), jnp.int32(0))

    def prefer_latest(self, condition: jax.Array | bool) -> "BestModel":
        check_count = jnp.maximum(self.age, ~self.age)
        return self._replace(age=jnp.where(condition, ~check_count, check_count))

    def select_answer(self, latest: Model, is_current: jax.Array | bool = True) -> Model:
        return optax.tree.where((self.score < jnp.inf) & (self.age >= 0) & is_current, self.model, latest)


@stored_as("best step")
class RetainedBest(NamedTuple):
    """The state of a `Plateau` that was not passed to `resume`. It supplies the result until the next step."""

    best: BestModel
    step: jax.Array


def is_best_model(node: object) -> bool:
    return isinstance(node, BestModel)


def find_best_models(tree: PyTree) -> list[BestModel]:
    return list(filter(is_best_model, jax.tree.leaves(tree, is_leaf=is_best_model)))


@stored_as("loss since aux padding")
class RecentSums(NamedTuple):
    """The sums of the batches' losses and aux since a record's last entry, and the step of that entry.

    A short batch is weighted by its size over that of a full one.
    """

    loss: CompensatedSum
    start_step: jax.Array
    aux: CompensatedSum
    padding: jax.Array | None  # Σ (1 − weight), unless it follows from the step numbers

    def add(self, loss: jax.Array, aux: PyTree, weight: jax.Array | None) -> "RecentSums":
        if weight is not None:
            loss, aux = jax.tree.map(lambda term: term * weight.astype(term.dtype), (loss, aux))
        padding = None if self.padding is None else self.padding + jnp.asarray(1 - weight, self.padding.dtype)  # type: ignore[operator]
        return RecentSums(self.loss.add(loss), self.start_step, self.aux.add(aux), padding)

    def compute_means(self, step: jax.Array, source: Source) -> tuple[jax.Array, PyTree]:
        """Returns the mean loss and aux over the steps from `start_step` to `step`."""
        padding = source.sum_padding(self.start_step, step) if self.padding is None else self.padding
        total_weight = jnp.maximum(step - self.start_step, 1) - padding
        return jax.tree.map(lambda total: total / total_weight.astype(total.dtype), (self.loss.total, self.aux.total))


@stored_as(
    "step params start method stop key loss_sum loss_from model_state aux_sum cursor stamp layout batching other_sums "
    "padding_sum retained mean_model_state gradient_counts"
)
@value
class State:
    """Everything that `resume` needs. It is a pytree of arrays, and all of its fields but `step` are internal.

    >>> loss = lambda w, y: (w - y) ** 2
    >>> fit = sgdjax.minimize(loss, 0.0, jnp.ones(4), sgdjax.SGD(0.1), key=jax.random.key(0), epochs=2)
    >>> int(fit.state.step)
    8
    """

    step: jax.Array
    """The number of steps taken so far."""
    params: PyTree  # the iterate, which may differ from the returned parameters
    start: PyTree  # the iterate at step 0
    method: PyTree
    stop: PyTree
    key: jax.Array
    loss_sum: CompensatedSum  # this, `loss_start_step`, `aux_sum` and `padding_sum` are the first record's `RecentSums`
    loss_start_step: jax.Array
    model_state: PyTree
    aux_sum: CompensatedSum
    cursor: Cursor | None  # None unless the data is streamed
    metadata: jax.Array  # the format version, and the configuration that created the state
    layout: Layout
    batching: Batching | OpenBatching = stored_if_filled()  # None while the run is in progress
    method_name: str
    other_sums: tuple[RecentSums, ...] = stored_if_filled(default=())
    padding_sum: jax.Array | None = stored_if_filled(default=None)
    retained: tuple[RetainedBest, ...] = stored_if_filled(default=())
    mean_model_state: PyTree = stored_if_filled(default=None)  # goes with the answer of a method that averages
    gradient_counts: jax.Array | None = stored_if_filled(default=None)  # the sum of `LossOutput.gradient_counts`

    @property
    def sums(self) -> tuple[RecentSums, ...]:
        """The `RecentSums` of each record."""
        return RecentSums(self.loss_sum, self.loss_start_step, self.aux_sum, self.padding_sum), *self.other_sums

    def resize_rows(self, row_count: int) -> "State":
        """Truncates or pads the method's per-row state to `row_count` rows."""

        def is_resizable(node: object) -> bool:
            return hasattr(node, "resize_rows")

        def resize_node(node: PyTree) -> PyTree:
            return node.resize_rows(row_count) if is_resizable(node) else node

        return replace(self, method=jax.tree.map(resize_node, self.method, is_leaf=is_resizable))

    def with_sums(self, sums: Sequence[RecentSums]) -> "State":
        (loss, since, aux, padding), *others = sums
        return replace(
            self, loss_sum=loss, loss_start_step=since, aux_sum=aux, padding_sum=padding, other_sums=tuple(others)
        )
