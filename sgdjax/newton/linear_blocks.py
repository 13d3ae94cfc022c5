"""A block of the rows of a `Linear` model: its products with X, and the derivatives of its loss in the predictions.

A `LinearBlock` is traced into a kernel. A `HostBlock` multiplies in NumPy or SciPy, and compiles only the function of
the predictions, so one small program serves every kernel, every number of columns and most numbers of rows.
Predictions have the shape (rows, outputs), and `x` is the solver's parameter matrix.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from sgdjax._jax import meshes, tuning
from sgdjax._jax.compilation import Program, get_program
from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree
from sgdjax.data.batches import Batch
from sgdjax.data.matrices import DenseRows
from sgdjax.newton.backend import Array
from sgdjax.newton.kernels import MAX_BLOCK_SIZE, FlatLoss, RowSample, resolve_indeterminate
from sgdjax.objectives.linear import LinearSummands

_MAX_SMALL_SIZE = 2**22  # entries of a dense X, above which a compiled pass repays its compilation
_HOST_BLOCK_SIZE = 2**19  # entries of X, so that the second product of a pass finds them in the cache
_MAX_CHUNK_SIZE = 2**17  # predictions in one call of the compiled function
_CHUNK_ROWS = (256, 1024, 4096, 8192)


class RowDerivatives(NamedTuple):
    losses: Array
    slopes: Array
    products: Array  # of each row's Hessian in its predictions with a direction


def differentiate_rows(summands: LinearSummands, z: jax.Array, direction: jax.Array, targets: PyTree) -> RowDerivatives:
    """`targets` holds y and any sample weights."""

    def compute_slopes(z: jax.Array) -> tuple[jax.Array, jax.Array]:
        predictions = z.reshape(len(z), *summands.prediction_loss.first_argument_shape)
        losses, slopes = summands.compute_losses_and_slopes(predictions, (None, *targets))
        return losses, slopes.reshape(z.shape)

    def differentiate() -> RowDerivatives:
        (losses, slopes), (_, products) = jax.jvp(compute_slopes, (z,), (direction,))
        return RowDerivatives(losses, slopes, products)

    return resolve_indeterminate(summands, differentiate, value_count=1, exact_count=2)


@dataclasses.dataclass(frozen=True)
class LinearBlock:
    loss: FlatLoss
    batch: Batch

    @property
    def _summands(self) -> LinearSummands:
        return cast(LinearSummands, self.loss.summands)

    def predict(self, x: Array) -> Array:
        return self._summands.predict(self.loss.unpack(x), self.batch.rows).reshape(-1, len(x))

    def pull_back(self, factors: Array) -> Array:
        """factorsᵀ X, with a column of 1 for any bias."""
        slopes = factors.reshape(len(factors), *self._summands.prediction_loss.first_argument_shape)
        return self.loss.pack(self._summands.pull_back(pytrees.zeros_like(self.loss.template), self.batch.rows, slopes))

    def square_entries(self) -> "LinearBlock":
        matrix, rows = self._summands.matrix.square_entries(self.batch.rows[0], self.loss.dtype)
        return LinearBlock(replace(self.loss, summands=replace(self._summands, matrix=matrix)), Batch((rows,)))

    def get_columns(self, indices: Array = None) -> Array:
        """The dense columns of X, with a last column of 1 for any bias."""
        matrix = self._summands.matrix.densify(self.batch.rows[0])
        if indices is not None:
            return matrix.at[:, indices].get(mode="fill", fill_value=1).astype(self.loss.dtype)
        return jnp.pad(matrix.astype(self.loss.dtype), ((0, 0), (0, self.loss.has_bias)), constant_values=1)

    def compute_gram(self, weights: Array, basis: Array = None) -> Array:
        """Xᵀ diag(weights) X for a column of `weights`, in `basis` unless that is None."""
        matrix = self.get_columns() if basis is None else self.get_columns() @ basis
        return (weights * matrix).T @ matrix

    def apply_weights(self, values: Array) -> Array:
        return self.batch.apply_weights(values).astype(self.loss.dtype)

    def differentiate(self, z: Array, direction: Array) -> RowDerivatives:
        return differentiate_rows(self._summands, z, direction.astype(z.dtype), self.batch.rows[1:])

    def differentiate_at(self, x: Array) -> RowDerivatives:
        """Along a common shift of the outputs."""
        z = self.predict(x)
        return self.differentiate(z, jnp.ones_like(z))


class CompiledPredictionLoss(NamedTuple):
    """`differentiate_rows` for NumPy arrays of any length, in chunks of one compiled length."""

    summands: LinearSummands  # without a sparse matrix, which the program does not read
    program: Program
    device: jax.Device
    chunk_rows: int

    def differentiate(self, z: np.ndarray, direction: np.ndarray, targets: PyTree) -> RowDerivatives:
        def get_chunk(start: int, array: np.ndarray) -> np.ndarray:
            chunk = array[start : start + self.chunk_rows]
            padding = self.chunk_rows - len(chunk)
            return np.concatenate([chunk, chunk[:1].repeat(padding, 0)]) if padding else chunk

        with jax.default_device(self.device):
            chunks = [
                self.program.run(
                    self.summands, *jax.tree.map(functools.partial(get_chunk, start), (z, direction, targets))
                )
                for start in range(0, len(z), self.chunk_rows)
            ]
        fields = (
            np.concatenate(parts) if len(parts) > 1 else np.asarray(parts[0]) for parts in zip(*chunks, strict=True)
        )
        return RowDerivatives(*(field[: len(z)] for field in fields))


@dataclasses.dataclass
class HostBlock:
    """The interface of `LinearBlock`, in float64."""

    prediction_loss: CompiledPredictionLoss
    has_bias: bool
    matrix: Any  # a NumPy array or a SciPy sparse array
    targets: PyTree
    row_weight: float
    last_result: tuple[np.ndarray, RowDerivatives] | None = None

    def predict(self, x: Array) -> Array:
        z = self.matrix @ x[:, : self.matrix.shape[1]].T
        return z + x[:, -1] if self.has_bias else z

    def pull_back(self, factors: Array) -> Array:
        total = (self._transposed @ factors).T
        return np.column_stack([total, factors.sum(0)]) if self.has_bias else total

    @functools.cached_property
    def _transposed(self) -> Any:
        return self.matrix.T  # SciPy takes as long to create this view as to multiply 100,000 non-zeros

    def select_columns(self, indices: np.ndarray) -> "HostBlock":
        """`indices` is sorted, and may end with that of the bias."""
        is_weight = indices < self.matrix.shape[1]
        return replace(self, matrix=self.matrix[:, indices[is_weight]], has_bias=not is_weight.all(), last_result=None)

    def compute_gram(self, weights: Array, basis: Array = None) -> Array:
        roots = np.sqrt(abs(weights))
        rows = np.empty((len(roots), self.matrix.shape[1] + self.has_bias))
        np.multiply(roots, self._get_dense_matrix(), out=rows[:, : self.matrix.shape[1]])
        rows[:, self.matrix.shape[1] :] = roots
        rows = rows if basis is None else rows @ basis
        # NumPy computes only one triangle of a matrix's product with its own transpose.
        negative_rows = rows[weights[:, 0] < 0]
        return rows.T @ rows - 2 * negative_rows.T @ negative_rows

    def _get_dense_matrix(self) -> np.ndarray:
        return self.matrix if isinstance(self.matrix, np.ndarray) else self.matrix.toarray()

    def square_entries(self) -> "HostBlock":
        return replace(self, matrix=self.matrix**2)

    def get_columns(self, indices: Array = None) -> Array:
        matrix = self._get_dense_matrix()
        if indices is not None:
            return np.where(indices < matrix.shape[1], matrix.take(indices, 1, mode="clip"), 1)
        return np.column_stack([matrix, np.ones(len(matrix))]) if self.has_bias else matrix

    def apply_weights(self, values: Array) -> Array:
        return self.row_weight * values

    def differentiate(self, z: Array, direction: Array) -> RowDerivatives:
        return self.prediction_loss.differentiate(z, direction, self.targets)

    def differentiate_at(self, x: Array) -> RowDerivatives:
        if self.last_result is not None and self.last_result[0] is x:
            return self.last_result[1]
        z = self.predict(x)
        derivatives = self.differentiate(z, np.ones_like(z))
        if len(x) == 1:  # with many outputs, they could take more memory than X
            self.last_result = x, derivatives
        return derivatives


def supports_host(loss: FlatLoss) -> bool:
    """Whether it is a `Linear` loss in float64, whose rows are on one CPU device."""
    table = loss.dataset
    if not (loss.has_output_rows and loss.dtype == loss.summands.dtype == np.float64):
        return False
    leaves = jax.tree.leaves((table.data, table.matrix))
    return meshes.get_platform(leaves) == "cpu" and all(len(leaf.devices()) == 1 for leaf in leaves)


class HostLoss:
    """The mean loss of a table, over instances of `HostBlock`."""

    def __init__(self, loss: FlatLoss) -> None:
        summands = cast(LinearSummands, loss.summands)
        table = loss.dataset
        self._has_bias = loss.has_bias
        is_sparse = table.matrix.is_sparse
        self._row_count = int(table.batching.real_count)
        self._stride = 1 if loss.selection is None else int(loss.selection.stride)
        rows, *self._targets = jax.tree.map(np.asarray, table.data)
        self._matrix = table.matrix.to_host(rows)
        self.is_large = not is_sparse and rows.size > _MAX_SMALL_SIZE

        width = self._matrix.shape[1]
        dense_rows = min(max(_HOST_BLOCK_SIZE // width, width), MAX_BLOCK_SIZE // width)
        output_rows = min(_MAX_CHUNK_SIZE // summands.output_count, tuning.choose_chunk_size(summands.activation_count))
        max_rows = min(output_rows, summands.microbatch_size or output_rows, output_rows if is_sparse else dense_rows)
        bucket = next((count for count in _CHUNK_ROWS if count >= self._row_count), _CHUNK_ROWS[-1])
        chunk_rows = min(bucket, 2 ** (max(max_rows, 1).bit_length() - 1))
        self._dense_rows = max(min(dense_rows, chunk_rows), 1)
        # A sparse block costs its non-zeros plus the width, so a pass takes as few blocks as memory allows.
        is_whole = is_sparse and self._stride == 1
        self._pass_rows = max(MAX_BLOCK_SIZE // summands.output_count, 1) if is_whole else chunk_rows

        self._sample_blocks: dict[Hashable, list[HostBlock]] = {}  # the smallest sample serves every measurement
        self.summands = summands
        dense_summands = replace(summands, matrix=DenseRows())
        row_types = jax.tree.map(lambda leaf: leaf[0], self._targets)
        program = get_program(
            differentiate_rows, dense_summands, row_types, options=tuning.get_kernel_options("cpu", np.inf)
        )
        self._prediction_loss = CompiledPredictionLoss(
            dense_summands, program, next(iter(table.data[0].devices())), chunk_rows
        )

    def _create_blocks(self, selections: list[Any], row_count: int) -> Iterator[HostBlock]:
        for rows in selections:
            is_whole = isinstance(rows, slice) and rows == slice(0, self._matrix.shape[0])  # SciPy would copy it
            targets = jax.tree.map(lambda leaf, rows=rows: leaf[rows], self._targets)
            matrix = self._matrix if is_whole else self._matrix[rows]
            yield HostBlock(
                self._prediction_loss, self._has_bias, matrix.astype(np.float64, copy=False), targets, 1 / row_count
            )

    def _slice_blocks(self, block_rows: int, stride: int) -> Iterator[HostBlock]:
        starts = range(0, self._row_count, block_rows * stride)
        slices = [slice(start, min(start + block_rows, self._row_count)) for start in starts]
        return self._create_blocks(slices, sum(rows.stop - rows.start for rows in slices))

    @functools.cached_property
    def pass_blocks(self) -> list[HostBlock]:
        """They are kept, so that each remembers its derivatives at the last point."""
        return list(self._slice_blocks(self._pass_rows, self._stride))

    def iterate_blocks(self, sample: RowSample | None, is_dense: bool) -> Iterator[HostBlock]:
        """Of the sample or all rows. `is_dense` means that the caller makes a dense copy of each block."""
        block_rows = self._dense_rows if is_dense else self._pass_rows
        if sample is not None and (row_count := int(sample.block_count) * sample.block_rows) < self._row_count:
            key = np.asarray(sample.key)
            if (signature := (key.tobytes(), row_count, block_rows)) not in self._sample_blocks:
                indices = np.sort(np.random.default_rng(key).choice(self._row_count, row_count, False, shuffle=False))
                blocks = self._create_blocks(np.split(indices, range(block_rows, row_count, block_rows)), row_count)
                if sample.block_count > 1:
                    return blocks
                self._sample_blocks[signature] = list(blocks)
            return iter(self._sample_blocks[signature])
        if block_rows == self._pass_rows and self._stride == 1 and not self.is_large:
            return iter(self.pass_blocks)
        return self._slice_blocks(block_rows, 1)


Block = LinearBlock | HostBlock


def average_blocks(
    loss: FlatLoss | HostLoss, function: Callable[[Block], PyTree], sample: RowSample | None, is_dense: bool = True
) -> PyTree:
    """`FlatLoss.average_gradients` for either kind of block."""
    if isinstance(loss, FlatLoss):
        return loss.average_gradients(lambda batch: function(LinearBlock(loss, batch)), sample, is_dense)
    return sum_terms(map(function, loss.iterate_blocks(sample, is_dense)))


def sum_terms(terms: Iterator[PyTree]) -> PyTree:
    return functools.reduce(functools.partial(jax.tree.map, np.add), terms)
