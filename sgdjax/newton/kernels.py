"""The functions of the data that the solver calls. They are all that an eager call compiles.

Each takes a `FlatLoss` first. The parameters are one matrix `x`, which has a row for each output of a `Linear` model,
with the bias last, and otherwise a single row.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sgdjax._jax import indeterminate, tuning
from sgdjax._jax.control import map_in_chunks
from sgdjax._jax.derivatives import MissingDerivative
from sgdjax._jax.optimizations.rewrites import optimize_loss
from sgdjax._jax.staging import find_staged, map_staged
from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree
from sgdjax.base.values import static, value
from sgdjax.data.arrays import count_rows
from sgdjax.data.batches import Batch, BlockSelection, average_in_blocks, map_rows
from sgdjax.data.batching import MAX_ROWS, Batching
from sgdjax.data.datasets import Dataset
from sgdjax.data.samplers import Shuffle
from sgdjax.newton.backend import Array, Namespace, get_namespace, join_blocks, split_blocks
from sgdjax.objectives.summands import PerExampleLoss, Summands

MAX_BLOCK_SIZE = 2**21  # numbers in the gradients of one block of rows
_MAX_HESSIAN_COLUMNS = 256  # computed side by side


@value
class RowSample:
    """The first `block_count` blocks of a random permutation of the rows."""

    key: Array
    block_count: Array
    block_rows: int


@value
class FlatLoss:
    """The mean loss of a table, without any penalty."""

    summands: Summands
    dataset: Dataset
    structure: Any = static()  # of the parameters
    leaf_types: tuple[jax.ShapeDtypeStruct, ...] = static()
    max_block_rows: int
    has_output_rows: bool  # whether x has a row for each output
    selection: BlockSelection | None = None  # the blocks that a pass reads
    is_platform_known: bool = False  # false while a caller traces the solver, perhaps for another platform

    @property
    def template(self) -> PyTree:
        return jax.tree.unflatten(self.structure, self.leaf_types)

    @property
    def dtype(self) -> np.dtype:
        return pytrees.get_real_dtype(self.leaf_types)

    @property
    def has_bias(self) -> bool:
        """For a `Linear` model."""
        return len(self.leaf_types) == 2

    def pack(self, params: PyTree) -> Array:
        leaves = jax.tree.leaves(params)
        xp = get_namespace(leaves[0])
        if self.has_output_rows:  # the weights, and any bias
            output_count = leaves[0].size // len(leaves[0])
            return xp.concatenate([leaf.reshape(-1, output_count).T.astype(self.dtype) for leaf in leaves], 1)
        return xp.concatenate([leaf.ravel().astype(self.dtype) for leaf in leaves])[None]

    def unpack(self, x: Array) -> PyTree:
        return pytrees.unravel(x.T.ravel() if len(x) > 1 else x[0], self.template)

    def compute_row_weights(self, xp: Namespace) -> Array:
        """Each row's share of the mean. It is 0 for padding."""
        batching = self.dataset.batching
        data = self.dataset.data
        weights = (xp.arange(batching.row_count) < batching.real_count).astype(self.dtype)
        if self.summands.accepts_weights and len(data) == 3:
            weights = weights * xp.asarray(data[2], self.dtype)
        return weights / weights.sum()

    def merge_leaves(self) -> "FlatLoss":
        """The same function of x, in a form that compiles sooner if the parameters have very many leaves."""
        merged = None if self.summands.is_linear else find_staged(self.summands)[0].vectorize_leaves()
        if merged is None or self.leaf_types[0].dtype != self.dtype:
            return self
        vector = jax.ShapeDtypeStruct((pytrees.count_elements(self.leaf_types),), self.dtype)
        summands = map_staged(lambda _: merged, self.summands)
        return replace(self, summands=summands, structure=jax.tree.structure(vector), leaf_types=(vector,))

    def average_gradients(
        self, function: Callable[[Batch], PyTree], sample: RowSample | None, is_dense: bool = True
    ) -> PyTree:
        """The mean over the sample or all rows, for a function that holds a gradient for each row of its block."""
        if sample is not None:
            return self._average_sample(function, sample)
        width = len(self.leaf_types[0]) if self.has_output_rows else pytrees.count_elements(self.leaf_types)
        max_rows = max(MAX_BLOCK_SIZE // width, 1) if is_dense else MAX_ROWS
        return average_in_blocks(function, self.dataset.get_full_batch(), min(max_rows, self.max_block_rows))

    def average(self, function: Callable[[Batch], PyTree]) -> PyTree:
        """The mean of function(block) over all rows."""
        rows = self.dataset.get_full_batch()
        if self.selection is None and self.max_block_rows >= count_rows(rows.rows):
            return self.summands.average(function, rows)
        return average_in_blocks(function, rows, self.max_block_rows, self.selection)

    def average_pass(self, function: Callable[[Batch], PyTree]) -> PyTree:
        """`average`, at the highest matrix precision except on the CPU, where that setting only costs time."""
        if self.is_platform_known:
            return self.average(function)
        return tuning.call_with_precise_products(lambda: self.average(function))

    def _average_sample(self, function: Callable[[Batch], PyTree], sample: RowSample) -> PyTree:
        full_batch = self.dataset.get_full_batch()
        batching = Batching(self.dataset.batching.row_count, sample.block_rows, Shuffle())
        sample_rows = jnp.minimum(sample.block_count * sample.block_rows, batching.row_count).astype(self.dtype)

        @jax.jit
        def compute_term(index: jax.Array) -> PyTree:
            indices, is_real = batching.draw_indices(sample.key, index, 1)
            rows = jax.tree.map(lambda column: pytrees.take(column, indices[0]), full_batch.rows)
            weights = jnp.ones(sample.block_rows, self.dtype) if is_real is None else is_real[0].astype(self.dtype)
            if full_batch.row_weights is not None:
                weights *= (pytrees.take(full_batch.row_weights, indices[0]) * batching.row_count).astype(self.dtype)
            return function(Batch(rows, weights / sample_rows))

        def add_term(index: jax.Array, total: PyTree) -> PyTree:
            return jax.tree.map(jnp.add, total, compute_term(index))

        zero = pytrees.zeros_like(compute_term.eval_shape(jnp.int32(0)))
        return lax.fori_loop(jnp.int32(0), sample.block_count, add_term, zero)

    def compute_block_gradient(self, x: jax.Array, block: Batch) -> tuple[jax.Array, jax.Array]:
        # Unpacking next to the loss lets XLA fuse the slices. Outside a loop each leaf would be a kernel.
        value, gradient = self.summands.compute_loss_and_gradient(self.unpack(x), block)
        return value.astype(x.dtype), self.pack(gradient)

    def compute_row_gradients(self, x: jax.Array, rows: PyTree) -> jax.Array:
        """A matrix with one flat gradient for each row."""

        def compute_gradient(row: PyTree) -> jax.Array:
            return self.compute_block_gradient(x, Batch.from_row(row))[1].ravel()

        return resolve_indeterminate(self.summands, lambda: jax.vmap(compute_gradient)(rows))


def resolve_indeterminate(
    summands: Summands, derivative: Callable[[], PyTree], value_count: int = 0, exact_count: int | None = 0
) -> PyTree:
    """`indeterminate.resolve_indeterminate_forms`, if the loss needs it."""
    if not summands.can_be_indeterminate:
        return derivative()
    return indeterminate.resolve_indeterminate_forms(derivative, value_count, exact_count)


def compute_value_and_gradient(loss: FlatLoss, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    return loss.average_pass(
        lambda block: resolve_indeterminate(loss.summands, lambda: loss.compute_block_gradient(x, block), 1, 2)
    )


def compute_hessian_product(loss: FlatLoss, x: jax.Array, vector: jax.Array) -> jax.Array:
    def multiply(block: Batch) -> jax.Array:
        return loss.pack(loss.summands.compute_hessian_product(loss.unpack(x), loss.unpack(vector), block))

    return loss.average_pass(lambda block: resolve_indeterminate(loss.summands, functools.partial(multiply, block)))


def compute_block_grams(rows: Array, basis: Array, is_diagonal: Array) -> Array:
    """The diagonal blocks of basisᵀ rowsᵀ rows basis. `is_diagonal` is None if skipping a product gains nothing."""
    xp = get_namespace(rows)

    def compute_gram(columns: Array) -> Array:
        return columns @ columns.T  # XLA's CPU product is faster when it sums along rows

    def compute_block(pair: tuple[Array, Array]) -> Array:
        columns, basis = pair
        if is_diagonal is None:
            return compute_gram(basis.T @ columns)
        columns = xp.where(is_diagonal, basis.diagonal(), 1)[:, None] * columns
        columns = lax.optimization_barrier(columns) if xp.is_traced else columns
        return xp.cond(is_diagonal, lambda: compute_gram(columns), lambda: compute_gram(basis.T @ columns))

    blocks = split_blocks(rows, basis.shape[1]).reshape(len(rows), len(basis), -1)
    return xp.map(compute_block, (blocks.transpose(1, 2, 0), basis))


class SecondMoments(NamedTuple):
    """Means over the rows. The matrices are diagonal blocks in a basis."""

    hessian: Array
    gradient_moment: Array  # of g gᵀ for each row's gradient g
    gradient_squares: Array  # of (g / unit)², in the parameters themselves


def compute_second_moments(
    loss: FlatLoss, x: jax.Array, basis: jax.Array, unit: jax.Array, sample: RowSample | None
) -> SecondMoments:
    """For any loss, by automatic differentiation. `unit` keeps the squares from overflowing."""
    block_count, width, _ = basis.shape

    def compute_columns(block: Batch) -> jax.Array:
        multiply = jax.linearize(lambda x: loss.compute_block_gradient(x, block)[1], x)[1]

        def compute_column(pair: tuple[jax.Array, jax.Array]) -> jax.Array:
            index, vector = pair
            if block_count == 1:
                return multiply(vector[None])[0]
            padded = jnp.where(jnp.arange(block_count)[:, None] == index, vector[None], 0)
            return split_blocks(multiply(join_blocks(padded, x.shape)), width)[index]

        pairs = np.repeat(np.arange(block_count, dtype=np.int32), width), basis.mT.reshape(-1, width)
        scratch_size = count_rows(block.rows) * loss.summands.activation_count + x.size
        return map_in_chunks(compute_column, pairs, scratch_size, _MAX_HESSIAN_COLUMNS).reshape(basis.shape)

    def compute_moments(block: Batch) -> SecondMoments:
        gradients = jnp.sqrt(block.get_weights(x.dtype))[:, None] * loss.compute_row_gradients(x, block.rows)
        hessian = resolve_indeterminate(loss.summands, lambda: compute_columns(block)) @ basis
        squares = jnp.sum((gradients / unit.reshape(1, -1)) ** 2, 0).reshape(x.shape)
        return SecondMoments(hessian, compute_block_grams(gradients, basis, None), squares)

    return loss.average_gradients(compute_moments, sample)


def compute_gradient_squares(loss: FlatLoss, x: jax.Array, unit: jax.Array, sample: RowSample | None) -> jax.Array:
    def compute_squares(block: Batch) -> jax.Array:
        return block.get_weights(x.dtype) @ (loss.compute_row_gradients(x, block.rows) / unit) ** 2

    return loss.average_gradients(compute_squares, sample)[None]


def compute_gauss_newton(
    loss: FlatLoss, x: jax.Array, basis: jax.Array, step: jax.Array, sample: RowSample | None
) -> tuple[jax.Array, jax.Array]:
    """For residuals r with the Jacobian J: 2 JᵀJ in the basis, and 2 Jᵀ (r(x + step) − r(x) − J step).

    The second is the gradient that the step adds because r is not linear. One program serves both.
    """
    function = optimize_loss(cast(PerExampleLoss, loss.summands).function)

    def compute_residual(vector: jax.Array, row: PyTree) -> jax.Array:
        return function(loss.unpack(vector[None]), row).astype(x.dtype)

    def compute_jacobians(rows: PyTree) -> jax.Array:
        output_count = function.outputs.size
        if function.missing_derivative is MissingDerivative.BATCHED:
            identity = jnp.eye(output_count, dtype=x.dtype)
            return lax.map(lambda row: lax.map(jax.vjp(lambda v: compute_residual(v, row), x[0])[1], identity)[0], rows)
        prefers_reverse = output_count < x.size or function.missing_derivative is MissingDerivative.SECOND
        prefers_reverse |= "custom_vjp_call" in function.code.operations
        is_reverse = prefers_reverse and function.missing_derivative is not MissingDerivative.REVERSE
        compute_jacobian = functools.partial((jax.jacrev if is_reverse else jax.jacfwd)(compute_residual), x[0])
        return map_in_chunks(
            compute_jacobian, rows, (output_count if is_reverse else x.size) * loss.summands.activation_count
        )

    def compute_terms(block: Batch) -> tuple[jax.Array, jax.Array]:
        root_weights = jnp.sqrt(2 * block.get_weights(x.dtype))[:, None]
        jacobian = (
            root_weights[..., None] * resolve_indeterminate(loss.summands, lambda: compute_jacobians(block.rows))
        ).reshape(-1, x.size)
        gram = compute_block_grams(jacobian, basis, None)
        if sample is not None or loss.summands.may_raise:  # the solver then takes straight steps
            return gram, jnp.zeros_like(x)
        before, after = (map_rows(functools.partial(compute_residual, v[0]), block.rows) for v in (x, x + step))
        return gram, (((root_weights * (after - before)).ravel() - jacobian @ step[0]) @ jacobian)[None]

    return loss.average_gradients(compute_terms, sample)
