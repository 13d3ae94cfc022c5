"""The objective types. Each validates its data and creates its summands."""

import abc
import functools
import itertools
from collections.abc import Callable
from dataclasses import replace

import chex
import jax
import jax.numpy as jnp

from sgdjax._jax.overwrites import find_local_overwrites
from sgdjax._jax.staging import stage
from sgdjax.base.pytrees import PyTree
from sgdjax.base.values import Value, value
from sgdjax.data import arrays
from sgdjax.data.batching import MAX_ROWS
from sgdjax.data.randomness import KEY_SHAPE
from sgdjax.data.sources import Source
from sgdjax.data.streams.readers import is_mapped
from sgdjax.objectives.batched import call_batch_loss, call_row_by_row, stage_batch_summands
from sgdjax.objectives.linear import stage_linear_summands
from sgdjax.objectives.penalties import Penalty
from sgdjax.objectives.row_functions import call_on_row, compute_residual, validate_scalar_loss
from sgdjax.objectives.summands import LeastSquaresSummands, PerExampleLoss, Summands
from sgdjax.objectives.weighting import prepare_weighted_columns
from sgdjax.state.parameters import InPlace, Layout, Model, get_user_state


class Objective(Value):
    is_linear = False  # whether its data is (X, y), where X may be sparse
    has_row_losses = True
    accepts_weights = False  # whether a third column holds sample weights

    @property
    def initial_model_state(self) -> PyTree:
        """The model state that the user gave."""
        return None

    def get_columns(self, data: PyTree) -> PyTree:
        """Converts `data` to the form that the summands read."""
        return data

    def get_chunk_columns(self, chunk: PyTree) -> PyTree:
        """Like `get_columns`, for one chunk of a stream."""
        return chunk

    @abc.abstractmethod
    def create_summands(self, layout: Layout, model: Model, source: Source, microbatch_size: int | None) -> Summands:
        """Traces the user's function. Raises `InPlaceUpdateError` if it mutates a leaf that is not carried."""

    def find_reparametrised_indices(
        self, layout: Layout, model: Model, source: Source, leaf_indices: frozenset[int]
    ) -> frozenset[int]:
        """Returns those of `leaf_indices` whose leaves the function overwrites only for local use."""
        return frozenset()


class _RowObjective(Objective):
    """An objective whose function takes the caller's parameters and one row."""

    _summands_type = PerExampleLoss

    @abc.abstractmethod
    def _evaluate_row(self, params: PyTree, model: PyTree, row: PyTree) -> jax.Array: ...

    def create_summands(self, layout: Layout, model: Model, source: Source, microbatch_size: int | None) -> Summands:
        evaluate_row = functools.partial(self._evaluate_row, model.params)

        def compute_row_loss(user_model: PyTree, row: PyTree) -> jax.Array:
            return self._summands_type.reduce_output(evaluate_row(user_model, row))

        def compute_row_output(params: PyTree, row: PyTree) -> jax.Array:
            return layout.call(lambda user_model: evaluate_row(user_model, row), params)[0]

        if isinstance(model.state, InPlace):
            return stage_batch_summands(
                functools.partial(call_row_by_row, compute_row_loss, layout), model, source, microbatch_size
            )
        return self._summands_type(stage(compute_row_output, model.params, source.row_spec), microbatch_size)

    def find_reparametrised_indices(
        self, layout: Layout, model: Model, source: Source, leaf_indices: frozenset[int]
    ) -> frozenset[int]:
        return find_reparametrised_leaves(
            functools.partial(self._evaluate_row, model.params), layout, *model, leaf_indices, source.row_spec
        )


class FunctionLoss(_RowObjective):
    """A plain function loss(params, example)."""

    fn: Callable[[PyTree, PyTree], jax.Array]

    def _evaluate_row(self, params: PyTree, model: PyTree, row: PyTree) -> jax.Array:
        return validate_scalar_loss(call_on_row("loss(params, example)", self.fn, model, row), params, row)


class TableLoss(_RowObjective):
    """An objective that is not a sum over rows, such as Cox's partial likelihood: Q(w) = fn(params, data).

    Every step sees the whole table, so `Auto` suits it best. The data must be in memory.

    Args:
        fn: The function `fn(params, data)` of all the rows at once, which returns the loss divided by their number.

    >>> variance = sgdjax.TableLoss(lambda w, y: (w - y.var()) ** 2)
    >>> round(float(sgdjax.minimize(variance, 0.0, jnp.array([1.0, 2.0, 3.0, 6.0])).params), 4)
    3.5
    """

    fn: Callable[[PyTree, PyTree], jax.Array]

    def get_columns(self, data: PyTree) -> PyTree:
        """Wraps the whole dataset as the single row of a new dataset."""
        if is_mapped(data):
            self.get_chunk_columns(data)  # raises
        return jax.tree.map(lambda x: x[None], arrays.load_arrays(data, MAX_ROWS)[0])

    def get_chunk_columns(self, chunk: PyTree) -> PyTree:
        raise ValueError("TableLoss needs all its rows at once, so it cannot take a Stream or a large memory map.")

    def _evaluate_row(self, params: PyTree, model: PyTree, row: PyTree) -> jax.Array:
        if jnp.size(loss := self.fn(model, row)) != 1:
            raise ValueError(f"TableLoss's fn must return one number for the whole table, not shape {jnp.shape(loss)}.")
        return validate_scalar_loss(loss, params, row)


class LeastSquares(_RowObjective):
    """The objective with Q_i = |model(params, x_i) − y_i|², summed over the outputs and with no factor ½.

    Its data is `(x, y)`, or `(x, y, weights)` for Σ s_i Q_i / Σ s_i. A row of weight 0 has no effect, even if it holds
    NaN, so curves of unequal length can be padded to one.

    Args:
        model: The function `model(params, x)` of one row, which returns an array or a pytree shaped like that row's y.

    >>> objective = sgdjax.LeastSquares(lambda w, x: w * x)
    >>> float(sgdjax.evaluate(objective, 1.0, (jnp.array([1.0, 2.0]), jnp.array([2.0, 4.0]))))
    2.5
    """

    model: Callable[[PyTree, PyTree], PyTree]
    accepts_weights = True
    _summands_type = LeastSquaresSummands

    def get_columns(self, data: PyTree) -> PyTree:
        return prepare_weighted_columns("LeastSquares", data, reads_x_safely=False)

    def get_chunk_columns(self, chunk: PyTree) -> PyTree:
        return prepare_weighted_columns("LeastSquares", chunk, reads_x_safely=False, is_chunk=True)

    def create_summands(self, layout: Layout, model: Model, source: Source, microbatch_size: int | None) -> Summands:
        if not isinstance(source.row_spec, tuple | list) or len(source.row_spec) not in (2, 3):
            raise TypeError("LeastSquares needs data of the form (x, y) or (x, y, weights).")
        return super().create_summands(layout, model, source, microbatch_size)

    def _evaluate_row(self, params: PyTree, model: PyTree, row: PyTree) -> jax.Array:
        residual = compute_residual(call_on_row("model(params, x)", self.model, model, row[0]), row[1])
        if len(row) == 2:
            return residual
        weight = row[2].astype(residual.dtype)
        return residual * jnp.where(weight > 0, jnp.sqrt(jnp.where(weight > 0, weight, 1)), 0)


class Linear(Objective):
    """The objective with Q_i = fn(x_i @ w + bias, y_i).

    Its data is `(X, y)`, or `(X, y, weights)` for Σ s_i Q_i / Σ s_i. X is dense or any scipy.sparse matrix. Its
    parameters are `w` or `(w, bias)`, where `w` has shape (d,) or, for k outputs, (d, k).

    Args:
        fn: The loss `fn(prediction, y)` of one row, such as one of optax's. If it works entry by entry, it is summed
            over the outputs.

    >>> data = np.array([[1.0], [1.0]]), np.array([0.0, 1.0]), np.array([1.0, 999.0])
    >>> fit = sgdjax.minimize(sgdjax.Linear(optax.l2_loss), np.zeros(1), data, key=jax.random.key(0))
    >>> round(float(fit.params[0]), 5)
    0.999
    """

    fn: Callable[[jax.Array, PyTree], jax.Array]
    is_linear = True
    accepts_weights = True

    def get_columns(self, data: PyTree) -> PyTree:
        return prepare_weighted_columns("Linear", data, reads_x_safely=True)

    def get_chunk_columns(self, chunk: PyTree) -> PyTree:
        return prepare_weighted_columns("Linear", chunk, reads_x_safely=True, is_chunk=True)

    def create_summands(self, layout: Layout, model: Model, source: Source, microbatch_size: int | None) -> Summands:
        return replace(stage_linear_summands(self.fn, model.params, source), microbatch_size=microbatch_size)


class BatchLoss(Objective):
    """An objective that is stated for a whole batch, with a model state and a random key.

    It supports dropout, through a fresh key at each step; BatchNorm, through a state that ends up in
    `result.model_state`; and metrics, through `aux`, whose mean over the steps goes into `history.aux`.

    Args:
        fn: The function `fn(params, model_state, batch, key)`, which returns `(mean loss, (model_state, aux))`.
        model_state: The initial model state, or None.

    >>> def compute_loss(w, row_count, y, key):
    ...     return jnp.mean((w - y) ** 2), (row_count + len(y), None)
    >>> objective, method = sgdjax.BatchLoss(compute_loss, 0), sgdjax.SGD(0.1)
    >>> fit = sgdjax.minimize(objective, 0.0, jnp.ones(10), method, key=jax.random.key(0), epochs=3, batch_size=4)
    >>> int(fit.model_state)
    30
    """

    fn: Callable[[PyTree, PyTree, PyTree, chex.PRNGKey], tuple[jax.Array, tuple[PyTree, PyTree]]]
    model_state: PyTree = None
    has_row_losses = False

    @property
    def initial_model_state(self) -> PyTree:
        return self.model_state

    def create_summands(self, layout: Layout, model: Model, source: Source, microbatch_size: int | None) -> Summands:
        return stage_batch_summands(functools.partial(call_batch_loss, self.fn, layout), model, source, microbatch_size)

    def find_reparametrised_indices(
        self, layout: Layout, model: Model, source: Source, leaf_indices: frozenset[int]
    ) -> frozenset[int]:
        data = get_user_state(model.state), source.get_batch_spec(source.batching.batch_size), KEY_SHAPE
        return find_reparametrised_leaves(
            lambda *arguments: self.fn(*arguments)[0], layout, *model, leaf_indices, *data
        )


@value
class Penalized:
    """The objective Q(w) + penalty(w), or Q(w) under a constraint. Wrap it again to combine two.

    Args:
        objective: A loss of one example, or any other objective.
        penalty: `L2`, `L1`, `ElasticNet`, `Box`, `Ball`, `Prox`, or a `sgdjax.extend.Penalty` of your own.
        mask: Booleans that say which parameters the penalty covers, in the structure of the parameters or of their
            outer levels. By default it covers all but the bias of a `Linear`, unless the penalty names that bias.

    >>> ridge = sgdjax.Penalized(lambda w, y: (w["a"] + w["b"] - y) ** 2, sgdjax.L2(1.0), mask={"a": True, "b": False})
    >>> float(sgdjax.evaluate(ridge, {"a": 2.0, "b": 3.0}, jnp.array([5.0])))
    2.0
    """

    objective: "Loss"
    penalty: Penalty
    mask: PyTree = None

    def __post_init__(self) -> None:
        if not isinstance(self.penalty, Penalty):
            raise TypeError(
                f"penalty must be L2, L1, ElasticNet, Box or Ball, or a Prox or extend.Penalty, not {self.penalty!r}."
            )


Loss = Callable[[PyTree, PyTree], jax.Array] | Objective | Penalized


def split_penalties(loss: Loss) -> tuple[Objective, list[Penalized]]:
    """Returns the unpenalised objective and the `Penalized` layers around it, outermost first."""
    layers = []
    while isinstance(loss, Penalized):
        layers.append(loss)
        loss = loss.objective
    if isinstance(loss, Objective):
        return loss, layers
    if not callable(loss):
        raise TypeError(f"loss must be a function loss(params, example) or an objective, not {loss!r}.")
    return FunctionLoss(loss), layers


def find_reparametrised_leaves(
    loss: Callable[..., jax.Array],
    layout: Layout,
    params: PyTree,
    model_state: PyTree,
    leaf_indices: frozenset[int],
    *data: PyTree,
) -> frozenset[int]:
    """Returns those of `leaf_indices` that `loss(model, *data)` overwrites for local use: `p["s"] = exp(p["s"])`."""
    trained_indices = layout.select_trained(list(range(len(layout.slots))))
    candidates = [index for index in trained_indices if index in leaf_indices]

    def call_loss(params: PyTree, *data: PyTree) -> PyTree:
        result, changed = layout.call_and_find_updates(lambda model: loss(model, *data), params, model_state)
        return result, [changed[index] for index in candidates]

    is_local = find_local_overwrites(
        stage(call_loss, params, *data), [trained_indices.index(index) for index in candidates], len(trained_indices)
    )
    return frozenset(itertools.compress(candidates, is_local))
