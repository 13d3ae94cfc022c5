"""Losses of a linear prediction, on dense or sparse rows."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sgdjax._jax.control import map_in_chunks
from sgdjax._jax.staging import Staged, stage
from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree
from sgdjax.base.values import static, value
from sgdjax.data.batches import Batch, map_rows
from sgdjax.data.matrices import DenseRows, SparseRows
from sgdjax.data.sources import Source
from sgdjax.objectives.row_functions import call_on_row, validate_scalar_loss
from sgdjax.objectives.summands import AuditedLoss, Summands, call_loss, estimate_chord_curvature

_MAX_NONSMOOTH_OUTPUTS = 32  # each output is smoothed separately
_HESSIAN_COPIES = 4  # approximate number of Hessian-sized arrays that are live while one is computed
_EDGE_MARGIN_ULPS = 8  # widens the smoothing interval to allow for rounding error in the prediction


@value
class LinearSummands(Summands):
    """Rows are (x, y) or (x, y, weight), where `matrix` defines the storage format of x."""

    prediction_loss: Staged  # (z, y) -> loss
    matrix: DenseRows | SparseRows
    microbatch_size: int | None = static(default=None, kw_only=True)
    is_linear = True
    accepts_weights = True

    @property
    def dtype(self) -> np.dtype:
        return self.prediction_loss.outputs.dtype

    @property
    def output_count(self) -> int:
        """The number of predictions per row."""
        return math.prod(self.prediction_loss.first_argument_shape)

    @functools.cached_property
    def is_nonsmooth(self) -> bool:  # type: ignore[override]
        is_separable = self.output_count == 1 or (
            self.output_count <= _MAX_NONSMOOTH_OUTPUTS and self.prediction_loss.is_sum_over_entries
        )
        return is_separable and self.prediction_loss.is_piecewise_linear

    def with_source(self, source: Source) -> "LinearSummands":
        return replace(self, matrix=source.matrix)

    def get_default_mask(self, params: PyTree) -> PyTree:
        return join_weights_and_bias(params, True, None if split_weights_and_bias(params)[1] is None else False)

    def get_audited_loss(self, params: PyTree) -> AuditedLoss:
        return AuditedLoss(
            self.prediction_loss,
            (np.zeros(split_weights_and_bias(params)[0].shape[1:], self.dtype),),
            targets_only=True,
        )

    def average(self, function: Callable[[Batch], PyTree], batch: Batch) -> PyTree:
        # Blocking copies the data. A float64 sum is accurate without blocking, and stores only the predictions.
        is_double = self.matrix.get_values(batch.rows[0]).dtype == np.float64
        return function(batch) if is_double and self.microbatch_size is None else super().average(function, batch)

    def predict(self, params: PyTree, rows: PyTree) -> jax.Array:
        w, bias = split_weights_and_bias(params)
        z = self.matrix.multiply(rows[0], w.astype(self.dtype))
        return z if bias is None else z + bias.astype(self.dtype)[None]

    def compute_row_loss(self, z: jax.Array, row: PyTree) -> jax.Array:
        loss = call_loss(self.prediction_loss, z, row[1])
        return loss if len(row) == 2 else loss * row[2].astype(loss.dtype)

    def compute_row_loss_and_slope(self, z: jax.Array, row: PyTree) -> tuple[jax.Array, jax.Array]:
        return jax.value_and_grad(self.compute_row_loss)(z, row)

    def compute_losses(self, params: PyTree, rows: PyTree) -> jax.Array:
        return map_rows(lambda pair: self.compute_row_loss(*pair), (self.predict(params, rows), rows))

    def compute_losses_and_slopes(self, z: jax.Array, rows: PyTree) -> tuple[jax.Array, jax.Array]:
        """Returns each row's loss and its derivative with respect to `z`."""
        return map_rows(lambda pair: self.compute_row_loss_and_slope(*pair), (z, rows))

    def _bound_curvatures(self, z: jax.Array, rows: PyTree) -> jax.Array:
        """Gershgorin's bound on each row's Hessian in `z`. With many outputs, the Hessians would not fit in memory."""
        output_count = z[0].size

        def compute_slope(z: jax.Array, row: PyTree) -> jax.Array:
            return self.compute_row_loss_and_slope(z, row)[1]

        def reduce_hessian(pair: tuple[jax.Array, PyTree]) -> jax.Array:
            return abs(jax.jacfwd(compute_slope)(*pair).reshape(output_count, output_count)).sum(1).max()

        return map_in_chunks(reduce_hessian, (z, rows), _HESSIAN_COPIES * output_count**2)

    def get_slope_shapes(self, params: PyTree) -> PyTree:
        return jax.ShapeDtypeStruct(split_weights_and_bias(params)[0].shape[1:], self.dtype)

    def compute_row_slopes(self, params: PyTree, rows: PyTree) -> tuple[jax.Array, jax.Array]:
        return self.compute_losses_and_slopes(self.predict(params, rows), rows)

    def pull_back(self, params: PyTree, rows: PyTree, slopes: jax.Array) -> PyTree:
        """Returns Σ_i slopes_i ∇z_i."""
        w, bias = split_weights_and_bias(params)
        total = self.matrix.multiply_transposed(rows[0], slopes.astype(self.dtype), w)
        return pytrees.cast_like(join_weights_and_bias(params, total, None if bias is None else slopes.sum(0)), params)

    def compute_row_smoothness(self, params: PyTree, rows: PyTree) -> jax.Array:
        w, bias = split_weights_and_bias(params)
        matrix, squares = self.matrix.square_entries(rows[0], self.dtype)
        squared_norms = matrix.multiply(squares, jnp.ones(len(w), self.dtype))
        z = self.predict(params, rows)
        curvatures = self._bound_curvatures(z, rows)
        losses, slopes = self.compute_losses_and_slopes(z, rows)
        chord_curvatures = estimate_chord_curvature(jnp.sum(slopes.reshape(len(z), -1) ** 2, 1), losses)
        return jnp.where(curvatures > 0, curvatures, chord_curvatures) * (squared_norms + float(bias is not None))

    def compute_loss_and_gradient(self, params: PyTree, block: Batch) -> tuple[jax.Array, PyTree]:
        losses, slopes = self.compute_row_slopes(params, block.rows)
        return block.mean(losses), self.pull_back(params, block.rows, block.apply_weights(slopes))

    def compute_hessian_product(self, params: PyTree, direction: PyTree, block: Batch) -> PyTree:
        def compute_slopes(z: jax.Array) -> jax.Array:
            return self.compute_losses_and_slopes(z, block.rows)[1]

        z = self.predict(params, block.rows)
        z_tangent = self.predict(direction, block.rows)
        slope_tangents = jax.jvp(compute_slopes, (z,), (z_tangent,))[1]
        return self.pull_back(params, block.rows, block.apply_weights(slope_tangents))


def stage_linear_summands(
    fn: Callable[[jax.Array, PyTree], jax.Array], params: PyTree, source: Source
) -> LinearSummands:
    row_spec = source.row_spec
    matrix = source.matrix
    if not isinstance(row_spec, tuple) or len(row_spec) not in (2, 3) or getattr(row_spec[0], "ndim", None) != 1:
        raise ValueError(
            "Linear needs data (X, y) with X a matrix of one row for each example. For one column, pass x[:, None]."
        )
    column_count = matrix.count_columns(row_spec[0])
    has_bias = isinstance(params, tuple | list) and len(params) == 2
    w, bias = params if has_bias else (params, None)
    are_weights_valid = getattr(w, "shape", ())[:1] == (column_count,) and w.ndim <= 2 and not jnp.iscomplexobj(w)
    if not are_weights_valid or (has_bias and getattr(bias, "shape", None) != w.shape[1:]):
        raise ValueError(
            f"X has {column_count} columns, so Linear needs real floating-point params w or (w, bias), "
            f"of shapes ({column_count},) and (), or ({column_count}, k) and (k,). "
            f"Got {jax.tree.map(jnp.shape, params)}."
        )

    def compute_prediction_loss(z: jax.Array, y: PyTree) -> jax.Array:
        losses = call_on_row("fn(prediction, y)", fn, z, y)
        if z.ndim and jnp.shape(losses) == z.shape:
            if getattr(y, "shape", z.shape) != z.shape and z.size > 1:
                raise ValueError(
                    f"Each prediction has shape {z.shape} but its target has shape {y.shape}, "
                    "and fn does not reduce them to a scalar."
                )
            losses = jnp.sum(losses)
        return validate_scalar_loss(losses, z, (z, y)).astype(z.dtype)

    dtype = pytrees.get_real_dtype((params, matrix.get_values(row_spec[0])))
    shapes = jax.ShapeDtypeStruct(w.shape[1:], dtype), row_spec[1]
    try:
        return LinearSummands(stage(compute_prediction_loss, *shapes), matrix)
    except (TypeError, ValueError, AssertionError):
        if getattr(row_spec[1], "shape", None) != (1,):
            raise
    # The target is a matrix of one column.
    return LinearSummands(stage(lambda z, y: compute_prediction_loss(z, y[0]), *shapes), matrix)


def split_weights_and_bias(params: PyTree) -> tuple[PyTree, PyTree]:
    """Returns the weights, and the bias or None."""
    return (params[0], params[1]) if isinstance(params, tuple | list) else (params, None)


def join_weights_and_bias(params: PyTree, w: PyTree, bias: PyTree) -> PyTree:
    """The inverse of `split_weights_and_bias`."""
    return jax.tree.unflatten(jax.tree.structure(params), [w] if bias is None else [w, bias])


@value
class SmoothedSummands(LinearSummands):
    """The loss f keeps its value, but has the derivatives of its mean over [z − width, z + width] (Steklov's mean).

    The slope is (f(z + width) − f(z − width)) / 2 width, so the locations of the kinks of f are not needed.
    """

    width: jax.Array

    def compute_row_loss_and_slope(self, z: jax.Array, row: PyTree) -> tuple[jax.Array, jax.Array]:
        width = self.width.astype(z.dtype)
        quotient, slope_below, slope_above = self._compute_difference_quotient(z, row, width)
        # Away from a kink both ends have the same slope, which is exact where the quotient has lost digits.
        slope = jnp.clip(quotient, jnp.minimum(slope_below, slope_above), jnp.maximum(slope_below, slope_above))
        # The curvature comes from a wider interval, so that rounding z just past the edge does not make it 0.
        margin = _EDGE_MARGIN_ULPS * jnp.finfo(z.dtype).eps * lax.stop_gradient(abs(z))
        wide_quotient = self._compute_difference_quotient(z, row, width + margin)[0]
        loss = self.compute_row_loss(z, row)
        return loss, lax.stop_gradient(slope) + (wide_quotient - lax.stop_gradient(wide_quotient))

    def _compute_difference_quotient(
        self, z: jax.Array, row: PyTree, width: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns the difference quotient over [z − width, z + width], and the slopes at both endpoints."""
        below = z - width
        above = z + width
        span = lax.stop_gradient(above - below)
        (loss_below, slope_below), (loss_above, slope_above) = (
            self._evaluate_at_endpoints(z, ends, row) for ends in (below, above)
        )
        return (loss_above - loss_below) / jnp.where(span > 0, span, 1), slope_below, slope_above

    def _evaluate_at_endpoints(self, z: jax.Array, ends: jax.Array, row: PyTree) -> tuple[jax.Array, jax.Array]:
        """Returns, for each output, the loss and slope with only that output replaced by its entry of `ends`."""
        if z.size == 1:
            return jax.value_and_grad(self.compute_row_loss)(ends, row)
        points = jnp.where(jnp.eye(z.size, dtype=bool), ends[None], lax.stop_gradient(z)[None])
        losses, slopes = jax.vmap(jax.value_and_grad(self.compute_row_loss), (0, None))(points, row)
        return losses, jnp.diagonal(slopes)
