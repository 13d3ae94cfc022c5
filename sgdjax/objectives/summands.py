"""The summands Q_i of an objective, and the operations on them that methods use."""

import abc
import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sgdjax._jax.derivatives import MissingDerivative, call_with_derivatives
from sgdjax._jax.lookups import Read, find_embedding_tables
from sgdjax._jax.optimizations.rewrites import optimize_loss
from sgdjax._jax.staging import Staged, find_staged
from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree
from sgdjax.base.values import static, value
from sgdjax.data.arrays import count_rows
from sgdjax.data.batches import Batch, average_in_blocks, map_rows
from sgdjax.data.batching import MAX_ROWS
from sgdjax.data.sources import Source
from sgdjax.objectives.embedding_rows import EmbeddingRows, call_with_rows, compute_embedding_gradients, record_reads

_ROW_POWER_STEPS = 2  # power iterations for the curvature of each row
_MAX_VECTORISED_ELEMENTS = 2**18  # rows times parameters in one vectorised chunk of those iterations


def call_loss(
    function: Staged, first_argument: PyTree, row: PyTree, reduce_output: Callable[[jax.Array], jax.Array] = lambda x: x
) -> jax.Array:
    """Returns the scalar `reduce_output(function(first_argument, row))`, optimised and differentiable."""
    function = optimize_loss(function)
    if function.missing_derivative is MissingDerivative.NOTHING:
        return reduce_output(function(first_argument, row))
    return call_with_derivatives(
        function.missing_derivative, lambda f, *arguments: reduce_output(f(*arguments)), function, first_argument, row
    )


class BatchContext(NamedTuple):
    """The inputs of a batch loss other than the parameters and the rows."""

    model_state: PyTree
    key: chex.Array
    step: chex.Numeric


class LossOutput(NamedTuple):
    """The outputs of the loss on one batch, other than the gradient."""

    loss: jax.Array
    model_state: PyTree = None
    aux: PyTree = None
    gradient_counts: PyTree = None  # how often a user's method called `gradient_at` and `full_gradient`


@value
class AuditedLoss:
    """The user's function in the form that `audit_data` calls: `function(*leading_args, rows, *trailing_args)`."""

    function: Staged
    leading_args: tuple[PyTree, ...]
    trailing_args: tuple[PyTree, ...] = ()
    batch_size: int | None = static(default=None)  # the batch size, or None if the function takes one unbatched row
    targets_only: bool = static(default=False)  # whether the function takes only y from each row (x, y)


class Summands(abc.ABC):
    """The summands Q_i. The defaults apply to any per-row loss, and subclasses with more structure override them."""

    context: BatchContext | None = None
    microbatch_size: int | None = None  # the most rows whose activations are in memory at once
    has_row_losses = True  # whether each row has a loss of its own
    short_size = 0  # of the short batch for which a loss of whole batches has been traced
    is_linear = False  # whether the loss depends on the parameters only through predictions x @ w + bias
    is_least_squares = False  # whether the user's function returns residuals
    accepts_weights = False  # whether a third column holds sample weights
    is_nonsmooth = False  # whether the loss is piecewise linear in those predictions, as `SmoothedSummands` needs

    @property
    @abc.abstractmethod
    def dtype(self) -> np.dtype: ...

    @property
    def output_spec(self) -> LossOutput:
        """The shapes and dtypes of the loss output."""
        loss: Any = jax.ShapeDtypeStruct((), self.dtype)
        return LossOutput(loss)

    @abc.abstractmethod
    def get_audited_loss(self, params: PyTree) -> AuditedLoss:
        """Returns the user's function in the form that `audit_data` calls."""

    @functools.cached_property
    def activation_count(self) -> int:
        """The number of intermediate array elements in one row's loss."""
        return sum(staged.activation_count for staged in find_staged(self))

    @property
    def reduction_count(self) -> int:
        """The number of sums and products in one row's loss. Each needs a kernel, and so does its gradient."""
        return self.is_linear + sum(staged.code.reduction_count for staged in find_staged(self))

    @functools.cached_property
    def operations(self) -> frozenset[str]:
        """The names of the JAX primitives in the user's function."""
        return frozenset().union(*(staged.code.operations for staged in find_staged(self)))

    @functools.cached_property
    def may_raise(self) -> bool:
        """Whether the user's function might raise an error, or loop for very long, at extreme parameter values."""
        return "while" in self.operations or any(staged.has_callback for staged in find_staged(self))

    @property
    def can_be_indeterminate(self) -> bool:
        return any(staged.can_be_indeterminate for staged in find_staged(self))

    def with_context(self, context: BatchContext) -> "Summands":
        return self

    def update_mean_state(self, mean: PyTree, model_state: PyTree, weight: chex.Numeric) -> PyTree:
        """Moves `mean` towards `model_state` by the fraction `weight`."""
        return model_state

    def compute_losses(self, params: PyTree, rows: PyTree) -> jax.Array:
        raise NotImplementedError("This loss is defined only for whole batches.")

    def compute_output_and_gradient(self, params: PyTree, batch: Batch) -> tuple[LossOutput, PyTree]:
        loss, gradient = self.average(functools.partial(self.compute_loss_and_gradient, params), batch)
        return LossOutput(loss), gradient

    def average(self, function: Callable[[Batch], PyTree], batch: Batch) -> PyTree:
        return average_in_blocks(function, batch, self.microbatch_size or MAX_ROWS)

    def compute_batch_loss(self, params: PyTree, batch: Batch) -> jax.Array:
        return self.average(lambda block: self.compute_mean_loss(params, block), batch)

    def compute_row_gradients(self, params: PyTree, rows: PyTree) -> PyTree:
        if not self.has_row_losses:
            raise ValueError(
                "step.compute_example_gradients needs a loss of one example that does not change its model in place, "
                "and not a BatchLoss. Use step.gradient, or restate the loss."
            )
        return map_rows(lambda row: self.compute_loss_and_gradient(params, Batch.from_row(row))[1], rows)

    def compute_mean_loss(self, params: PyTree, block: Batch) -> jax.Array:
        return block.mean(self.compute_losses(params, block.rows))

    def compute_loss_and_gradient(self, params: PyTree, block: Batch) -> tuple[jax.Array, PyTree]:
        loss, gradient = jax.value_and_grad(self.compute_mean_loss)(params, block)
        # For complex parameters JAX's gradient is the conjugate of the direction of steepest ascent.
        return loss, jax.tree.map(jnp.conj, gradient)

    def compute_hessian_product(self, params: PyTree, direction: PyTree, block: Batch) -> PyTree:
        return jax.jvp(lambda w: self.compute_loss_and_gradient(w, block)[1], (params,), (direction,))[1]

    @property
    def embedding_tables(self) -> frozenset[int]:
        """The indices of the trained leaves that the loss reads only by row lookup."""
        return frozenset()

    def compute_row_sparse_gradient(
        self, params: PyTree, batch: Batch, tables: Collection[int], read: Read
    ) -> tuple[LossOutput, PyTree, dict[int, EmbeddingRows]]:
        """Like `compute_output_and_gradient`, but returns row gradients for `tables` and 0 for their leaves."""
        return *self.compute_output_and_gradient(params, batch), {}

    def with_source(self, source: Source) -> "Summands":
        """Returns the same summands for the rows of `source`."""
        return self

    def get_default_mask(self, params: PyTree) -> PyTree:
        """Returns the parameters that a penalty covers if no mask is given."""
        return True

    # A row's slope is the minimal data from which `pull_back` can reconstruct its gradient.

    def get_slope_shapes(self, params: PyTree) -> PyTree:
        return pytrees.get_shapes(params)

    def compute_row_slopes(self, params: PyTree, rows: PyTree) -> tuple[jax.Array, PyTree]:
        """Returns each row's loss and slope."""
        return map_rows(lambda row: self.compute_loss_and_gradient(params, Batch.from_row(row)), rows)

    def pull_back(self, params: PyTree, rows: PyTree, slopes: PyTree) -> PyTree:
        """Returns the sum of the gradients that `slopes` represent."""
        return jax.tree.map(lambda x: x.sum(0), slopes)

    def compute_row_smoothness(self, params: PyTree, rows: PyTree) -> jax.Array:
        """Returns the largest curvature of each row's loss."""

        def estimate_row_curvature(row: PyTree) -> jax.Array:
            return estimate_largest_curvature(self, params, Batch.from_row(row), _ROW_POWER_STEPS)

        chunk_size = max(1, min(_MAX_VECTORISED_ELEMENTS // pytrees.count_elements(params), count_rows(rows)))
        return lax.map(estimate_row_curvature, rows, batch_size=chunk_size)


@value
class PerExampleLoss(Summands):
    """Any function of the parameters and one example."""

    function: Staged
    microbatch_size: int | None = static(default=None)

    @staticmethod
    def reduce_output(result: jax.Array) -> jax.Array:
        return result

    @property
    def dtype(self) -> np.dtype:
        return pytrees.get_real_dtype(self.function.outputs)

    def get_audited_loss(self, params: PyTree) -> AuditedLoss:
        return AuditedLoss(self.function, (params,))

    def compute_losses(self, params: PyTree, rows: PyTree) -> jax.Array:
        return map_rows(functools.partial(call_loss, self.function, params, reduce_output=self.reduce_output), rows)

    @property
    def embedding_tables(self) -> frozenset[int]:
        return find_embedding_tables(self.function)

    def compute_row_sparse_gradient(
        self, params: PyTree, batch: Batch, tables: Collection[int], read: Read
    ) -> tuple[LossOutput, PyTree, dict[int, EmbeddingRows]]:
        if not tables:
            return super().compute_row_sparse_gradient(params, batch, tables, read)
        function = optimize_loss(self.function)

        def compute_loss(params: PyTree, rows: PyTree) -> tuple[jax.Array, LossOutput]:
            def compute_example_loss(pair: tuple[PyTree, PyTree]) -> jax.Array:
                table_rows, example = pair
                return self.reduce_output(call_with_rows(function, table_rows, params, example))

            if self.microbatch_size is None:
                losses = map_rows(compute_example_loss, (rows, batch.rows))
            else:
                losses = lax.map(
                    jax.checkpoint(compute_example_loss), (rows, batch.rows), batch_size=self.microbatch_size
                )
            mean_loss = batch.mean(losses)
            return mean_loss, LossOutput(mean_loss)

        reads = map_rows(lambda example: record_reads(function, tables, read, params, example), batch.rows)
        return compute_embedding_gradients(compute_loss, params, reads)


@value
class LeastSquaresSummands(PerExampleLoss):
    """The squared norm of a vector of residuals."""

    is_least_squares = True
    accepts_weights = True

    @staticmethod
    def reduce_output(result: jax.Array) -> jax.Array:
        return jnp.sum(result**2)


def estimate_chord_curvature(squared_slope: jax.Array, loss: jax.Array) -> jax.Array:
    """Returns a surrogate curvature for a locally linear loss.

    The parabola c t² / 2 has value `loss` where its squared slope is 2 c `loss`, so c = `squared_slope` / (2 `loss`).
    """
    return jnp.where(loss > 0, squared_slope / (2 * loss), 0)


def estimate_largest_curvature(summands: Summands, params: PyTree, batch: Batch, step_count: int) -> jax.Array:
    """Estimates the Hessian's largest eigenvalue with `step_count` steps of power iteration."""
    dtype = pytrees.get_real_dtype(params)
    loss, gradient = summands.average(lambda block: summands.compute_loss_and_gradient(params, block), batch)

    def multiply_hessian(vector: PyTree) -> PyTree:
        return summands.average(lambda block: summands.compute_hessian_product(params, vector, block), batch)

    def run_power_step(_: jax.Array, carry: tuple[PyTree, jax.Array]) -> tuple[PyTree, jax.Array]:
        norm = jnp.where(carry[1] > 0, carry[1], 1)
        product = multiply_hessian(jax.tree.map(lambda x: x / norm.astype(x.dtype), carry[0]))
        return product, pytrees.norm(product).astype(dtype)

    initial_vector = jax.tree.map(
        lambda w: (1 + jnp.sin(jnp.arange(w.size, dtype=dtype) ** 1.5)).reshape(w.shape).astype(w.dtype), params
    )
    eigenvalue = lax.fori_loop(
        0, step_count, run_power_step, (initial_vector, pytrees.norm(initial_vector).astype(dtype))
    )[1]
    return jnp.where(
        eigenvalue > 0, eigenvalue, estimate_chord_curvature(pytrees.dot(gradient, gradient), loss.astype(dtype))
    )
