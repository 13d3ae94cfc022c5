"""The log-likelihood of a fit, and the statistics by which models are compared."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sgdjax.base.pytrees import PyTree
from sgdjax.data.arrays import as_array
from sgdjax.data.streams.chunks import Stream
from sgdjax.inference.report import Errors
from sgdjax.newton.backend import Array, get_namespace
from sgdjax.newton.kernels import FlatLoss
from sgdjax.newton.objective import FlatObjective


class WeightSums(NamedTuple):
    """Over the rows whose sample weight is above 0, with the weights as the caller passed them."""

    total: Array
    log_total: Array  # Σ log(weight)


def sum_weights(data: PyTree) -> WeightSums:
    """For data (x, y, weights) in memory, or in a stream that was small enough to load."""
    sums = WeightSums(0.0, 0.0)
    for chunk in data.fn(0) if isinstance(data, Stream) else [data]:
        weights = as_array("weights", chunk[2])
        xp = jnp if isinstance(weights, jax.core.Tracer) else np
        weights = xp.asarray(weights, float)
        sums = WeightSums(sums.total + weights.sum(), sums.log_total + xp.log(xp.where(weights > 0, weights, 1)).sum())
    return sums


def count_outputs(objective: FlatObjective) -> int:
    summands: Any = objective.loss.summands
    return summands.output_count if summands.is_linear else summands.function.outputs.size


def compute_fit_statistics(
    objective: FlatObjective, errors: Errors, loss: Array, row_count: Array, weights: WeightSums, parameter_count: Array
) -> dict[str, Array]:
    """The fields of `Uncertainty` from `log_likelihood` to `reduced_chi_square`. `loss` is Q at the fit."""
    xp = get_namespace(loss)
    summands = objective.loss.summands
    log_likelihood = reduced_chi_square = xp.nan * loss
    sample_size = weights.total
    if summands.is_least_squares or errors is Errors.RESIDUAL:
        output_count = count_outputs(objective)
        sample_size = row_count * output_count
        chi_square = weights.total * loss
        if summands.is_linear:  # optax's l2_loss, for one, is half a squared residual
            chi_square = chi_square * 2 / objective.call_kernel(_compute_loss_curvature)
        reduced_chi_square = chi_square / xp.where(sample_size > parameter_count, sample_size - parameter_count, xp.nan)
        # Row i has the variance s² / weight_i, where s² is 1 if it is known, and otherwise χ² / n at the maximum.
        misfit = chi_square if errors is Errors.LIKELIHOOD else sample_size * (xp.log(chi_square / sample_size) + 1)
        log_likelihood = (output_count * weights.log_total - misfit - sample_size * float(np.log(2 * np.pi))) / 2
    elif errors is Errors.LIKELIHOOD:
        log_likelihood = -weights.total * loss
    if objective.penalty.l1 is not None or objective.penalty.l2 is not None:
        log_likelihood = reduced_chi_square = xp.nan * loss
    if errors is Errors.ROBUST:
        log_likelihood = xp.nan * loss
    return dict(
        log_likelihood=log_likelihood,
        aic=2 * parameter_count - 2 * log_likelihood,
        bic=xp.log(xp.asarray(sample_size, loss.dtype)) * parameter_count - 2 * log_likelihood,
        reduced_chi_square=reduced_chi_square,
    )


def _compute_loss_curvature(loss: FlatLoss) -> jax.Array:
    """A kernel for the second derivative of a quadratic `Linear` loss in one prediction."""
    summands: Any = loss.summands
    target = jax.tree.map(lambda column: column[0], loss.dataset.data[1])
    prediction = jnp.zeros(loss.leaf_types[0].shape[1:], summands.dtype)
    return jax.hessian(lambda z: summands.prediction_loss(z, target))(prediction).ravel()[0]
