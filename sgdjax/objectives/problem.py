"""An objective together with its data, which is the interface that methods use."""

from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

from sgdjax._jax.staging import map_staged
from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree
from sgdjax.base.values import value
from sgdjax.data import padding
from sgdjax.data.batches import Batch
from sgdjax.data.datasets import Dataset
from sgdjax.data.sources import Source
from sgdjax.objectives.summands import BatchContext, Summands
from sgdjax.objectives.terms import PenaltyTerms
from sgdjax.state.parameters import Layout


@value
class Problem:
    """Batch losses and gradients exclude the penalty, which each method applies itself."""

    summands: Summands
    penalty: PenaltyTerms
    source: Source
    layout: Layout
    has_faulty_data: jax.Array | None = None  # the result of `audit_data` on traced data, where it cannot raise

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the loss."""
        return self.summands.dtype

    @property
    def dataset(self) -> Dataset:
        """The source, for callers that need all rows at once."""
        if not isinstance(self.source, Dataset):
            raise ValueError(
                "GradientNorm, or a rule or method of your own, asks for the full gradient. Draws has none, and a "
                "Stream gives it only between epochs. Pass the data as arrays, or do without it, as Plateau does."
            )
        return self.source

    def with_source(self, source: Source) -> "Problem":
        return replace(self, source=source, summands=self.summands.with_source(source))

    def pad_dataset(self, limits: padding.PaddingLimits) -> "Problem":
        """Pads the dataset to a rounded row count, if `limits` allow one."""
        summands = self.summands
        if not summands.has_row_losses or summands.may_raise:  # the cost of a row is unknown
            return self
        elements_per_row = pytrees.count_elements(self.source.row_spec) + summands.activation_count
        return self.with_source(padding.pad_source(self.source, limits, max(elements_per_row, 1)))

    def pad_for_solver(self, params: PyTree) -> "Problem":
        """The padding that `Auto` and `uncertainty` share, so that they also share their compiled kernels."""
        has_low_rank = self.dataset.batching.row_count < pytrees.count_elements(params)  # which the solver exploits
        # On the host, the kernels of a linear model serve any number of rows, so only a small table is worth a copy.
        limits = padding.MINIBATCH_LIMITS if self.summands.is_linear else padding.FULL_PASS_LIMITS
        return self if has_low_rank else self.pad_dataset(limits)

    def with_derivative_order(self, order: int) -> "Problem":
        """Returns the problem for a program that differentiates the loss `order` times."""
        return replace(self, summands=map_staged(lambda staged: staged.with_derivative_order(order), self.summands))

    def with_context(self, model_state: PyTree, key: chex.Array, step: chex.Numeric) -> "Problem":
        """Binds the model state, key and step that a `BatchLoss` reads."""
        return replace(self, summands=self.summands.with_context(BatchContext(model_state, key, step)))

    def with_step(self, step: chex.Numeric) -> "Problem":
        context = self.summands.context
        return self if context is None else self.with_context(context.model_state, context.key, step)

    def make_feasible(self, params: PyTree) -> PyTree:
        """Projects `params` onto the constraints, unless the violation is within rounding error."""
        return optax.tree.where(self.is_infeasible(params), self.penalty.project(params), params)

    def is_infeasible(self, params: PyTree) -> jax.Array | bool:
        return self.penalty.is_infeasible(params, max(float(jnp.finfo(dtype).eps) for dtype in self.layout.dtypes))

    def compute_loss(self, params: PyTree, batch: Batch) -> jax.Array:
        return self.summands.compute_batch_loss(params, batch)

    def compute_loss_and_gradient(self, params: PyTree, batch: Batch) -> tuple[jax.Array, PyTree]:
        return self.summands.average(lambda block: self.summands.compute_loss_and_gradient(params, block), batch)

    def compute_row_loss_and_gradient(self, params: PyTree, row: PyTree) -> tuple[jax.Array, PyTree]:
        return self.compute_loss_and_gradient(params, Batch.from_row(row))

    def compute_full_loss(self, params: PyTree) -> jax.Array:
        loss = self.compute_loss(params, self.source.get_sample())
        return loss + self.penalty.compute_value(params).astype(self.dtype)

    def compute_min_subgradient(self, params: PyTree) -> PyTree:
        """Returns the full gradient or, with a penalty, the minimum-norm subgradient."""
        gradient = self.compute_loss_and_gradient(params, self.dataset.get_full_batch())[1]
        return self.penalty.compute_min_subgradient(params, gradient)
