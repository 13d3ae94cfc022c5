"""The objective of a stream, which is read on the host in whole passes.

The first pass keeps a random sample of the rows, and takes the gradient at the minimiser of the first block. The
sample, tilted so that it has this gradient there, has its minimiser within the sampling error of the stream's (Shamir,
Srebro and Zhang, 2014). From there the sample gives only the curvature, and every loss and gradient is the stream's.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from sgdjax.base.pytrees import PyTree
from sgdjax.data.column_checks import IndexHistory
from sgdjax.data.datasets import Dataset
from sgdjax.data.streams.blocks import Block, Blocks, Reservoir
from sgdjax.newton import kernels, linear_kernels, spectrum
from sgdjax.newton.backend import Array
from sgdjax.newton.measurement import Statistics
from sgdjax.newton.objective import FlatObjective, Kernel, Point
from sgdjax.newton.solver import Solver
from sgdjax.objectives.audit import audit_data
from sgdjax.objectives.input_checks import check_rounding
from sgdjax.objectives.summands import Summands

MAX_SIZE_FOR_EXACT_HESSIAN = 128  # parameters, up to which each pass also takes the Hessian
_MAX_SAMPLE_EPOCHS = 100
_MAX_ANCHOR_EXCESS = 0.1  # of the loss: a worse anchor would tilt the sample less accurately than no tilt does


@dataclasses.dataclass
class BlockReader:
    """Reads the stream as one objective for each block."""

    blocks: Blocks
    get_summands: Callable[[Dataset], Summands]  # the loss is traced again for rows of another dtype
    row_count: int = 0  # once the stream has been read
    weight_sum: float = 0.0
    log_weight_sum: float = 0.0  # over the weights above 0

    def create_objective(self, like: FlatObjective, block: Block) -> FlatObjective:
        table = self.blocks.to_dataset(block)
        loss = replace(like.loss, dataset=table, summands=self.get_summands(table))
        return FlatObjective(like.xp, loss, like.penalty, like.precision, like.tolerance)

    def read_pass(self, like: FlatObjective) -> Iterator[tuple[FlatObjective, Block]]:
        row_count = 0
        weight_sum = log_weight_sum = 0.0
        for block in self.blocks.read_pass():
            row_count += block.row_count
            weight_sum += self.blocks.get_weight(block)
            if like.loss.summands.accepts_weights and len(block.data) == 3:
                log_weight_sum += np.log(block.data[2][block.data[2] > 0]).sum(dtype=float)
            yield self.create_objective(like, block), block
        if self.row_count not in (0, row_count):
            raise ValueError(
                f"The Stream gave {self.row_count:,} rows, and then {row_count:,}. "
                "Auto and uncertainty need the same rows in each epoch."
            )
        self.row_count = row_count
        self.weight_sum = weight_sum
        self.log_weight_sum = log_weight_sum

    def average(self, like: FlatObjective, function: Callable[[FlatObjective, Block], PyTree]) -> PyTree:
        """The weighted mean over one pass. Each block is read while the device works on the one before it."""
        total = pending = None

        def accumulate(result: PyTree, weight: float) -> PyTree:
            term = jax.tree.map(lambda mean: weight * np.asarray(mean, float), result)
            return term if total is None else jax.tree.map(np.add, total, term)

        for part, block in self.read_pass(like):
            total = total if pending is None else accumulate(*pending)
            pending = function(part, block), self.blocks.get_weight(block)
        assert pending is not None
        return jax.tree.map(lambda leaf: (leaf / self.weight_sum).astype(like.loss.dtype), accumulate(*pending))


@dataclasses.dataclass(frozen=True, eq=False)
class StreamObjective(FlatObjective):
    """Its own table is the sample."""

    reader: BlockReader
    basis: np.ndarray | None  # in which each pass takes the Hessian without losing its least curvatures to rounding
    has_all_rows = False

    @property
    def has_exact_hessian(self) -> bool:  # type: ignore[override]
        return self.basis is not None

    def average_kernel(self, kernel: Kernel, *arguments: PyTree) -> PyTree:
        return self.reader.average(self, lambda part, _: part.dispatch_kernel(kernel, *arguments))

    @functools.cached_property
    def _passes(self) -> dict[bytes, tuple[Point, Any]]:
        """The results at the last two points: the trial, and the point that it would replace."""
        return {}

    def _take_pass(self, x: Array) -> tuple[Point, Any]:
        def dispatch(part: FlatObjective, _: Block) -> PyTree:
            moments = None if self.basis is None else _dispatch_hessian(part, x, self.basis)
            return part.dispatch_kernel(kernels.compute_value_and_gradient, x), moments

        if (result := self._passes.pop(x.tobytes(), None)) is None:
            value_and_gradient, moments = self.reader.average(self, dispatch)
            result = self.add_penalty(x, *value_and_gradient), moments
        for key in list(self._passes)[:-1]:
            del self._passes[key]
        self._passes[x.tobytes()] = result
        return result

    def evaluate(self, x: Array) -> Point:
        return self._take_pass(x)[0]

    def evaluate_trials(self, points: Sequence[Array]) -> list[Point]:
        """In one pass."""
        results = self.reader.average(
            self, lambda part, _: [part.dispatch_kernel(kernels.compute_value_and_gradient, x) for x in points]
        )
        return [self.add_penalty(x, *result) for x, result in zip(points, results, strict=True)]

    def get_exact_hessian(self, x: Array, basis: Array) -> tuple[Array, Statistics]:
        """basisᵀ H basis over all rows."""
        assert self.basis is not None
        hessian, gradient_squares = self._take_pass(x)[1]
        change = np.linalg.solve(self.basis.astype(float), basis)
        matrix = (change.mT @ hessian @ change).astype(x.dtype)
        return matrix, Statistics(x.dtype.type(0), np.sqrt(gradient_squares), np.False_)


def _dispatch_hessian(objective: FlatObjective, x: Array, basis: Array) -> tuple[Array, Array]:
    """basisᵀ H basis, and the mean squares of the rows' gradients."""
    ones = np.ones_like(x)
    if objective.loss.has_output_rows:
        return objective.dispatch_kernel(linear_kernels.compute_hessian, x, basis, None, ones, x.dtype.type(0), None)
    moments = objective.dispatch_kernel(kernels.compute_second_moments, x, basis, ones, None)
    return moments.hessian, moments.gradient_squares


@dataclasses.dataclass(frozen=True, eq=False)
class _TiltedObjective(FlatObjective):
    """The loss plus tilt · (x − anchor)."""

    tilt: np.ndarray
    anchor: np.ndarray

    def add_penalty(self, x: Array, value: Array, gradient: Array) -> Point:
        return super().add_penalty(x, value + np.vdot(self.tilt, x - self.anchor), gradient + self.tilt)


def _extend(objective: FlatObjective, subclass: type[FlatObjective], *fields: Any) -> Any:
    return subclass(*(getattr(objective, field.name) for field in dataclasses.fields(FlatObjective)), *fields)


def take_first_pass(
    first_block: FlatObjective, reader: BlockReader, start: np.ndarray, key: np.ndarray, step_count: int
) -> tuple[FlatObjective, np.ndarray]:
    """The objective of a sample of the whole stream, and a point near the minimiser unless `step_count` is 0."""

    def solve(objective: FlatObjective, x: np.ndarray) -> tuple[np.ndarray, bool]:
        return Solver.from_objective(objective).solve(objective, x, key, _MAX_SAMPLE_EPOCHS)

    anchor, has_converged = solve(first_block, start) if step_count else (start, False)
    anchor = anchor if has_converged else start
    reservoir = Reservoir(reader.blocks.block_size, key)
    index_history = IndexHistory()

    def inspect(part: FlatObjective, block: Block) -> PyTree:
        table = part.loss.dataset
        get_audited_loss = part.loss.summands.get_audited_loss(part.loss.unpack(start))
        audit_data(get_audited_loss, table, table.data, lambda row: f"row {block.first_row + row}", index_history)
        check_rounding(
            part.loss.summands, part.loss.unpack(start), block.data, reader.blocks.columns.pop_coarse_columns()
        )
        result = part.dispatch_kernel(kernels.compute_value_and_gradient, anchor)
        reservoir.add(block)
        return result

    gradient = reader.average(first_block, inspect)[1]
    sample = reader.create_objective(first_block, reservoir.get_sample())
    if not step_count:
        return sample, start
    anchor_value, sample_gradient = sample.call_kernel(kernels.compute_value_and_gradient, anchor)
    if has_converged and np.isfinite(gradient - sample_gradient).all():
        x, has_converged = solve(_extend(sample, _TiltedObjective, gradient - sample_gradient, anchor), anchor)
        value = sample.call_kernel(kernels.compute_value_and_gradient, x)[0]
        if has_converged and anchor_value - value <= _MAX_ANCHOR_EXCESS * abs(value):
            return sample, x
    x, has_converged = solve(sample, start)
    return sample, x if has_converged or step_count == 1 else start  # a sample may have no minimiser


def create_stream_objective(sample: FlatObjective, reader: BlockReader, start: np.ndarray) -> StreamObjective:
    """`start` is the point after the first pass, so that a resumed run has the same basis."""
    if sample.size > MAX_SIZE_FOR_EXACT_HESSIAN:
        return _extend(sample, StreamObjective, reader, None)

    def measure(basis: Array, is_first: Array, carry: None) -> tuple[Array, None]:
        return np.asarray(_dispatch_hessian(sample, start, basis)[0]), carry

    eps = float(np.finfo(start.dtype).eps)
    matrix = spectrum.compute_spectrum(measure, None, np.zeros_like(start), np.ones_like(start), eps)[0]
    return _extend(sample, StreamObjective, reader, matrix.vectors / matrix.scale[:, :, None])
