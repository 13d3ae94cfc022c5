"""Computes the covariance from the moments, and checks that the point is a smooth minimiser."""

import dataclasses
import enum
from typing import NamedTuple

from sgdjax._jax.dataflow import NONSMOOTH_OPERATIONS
from sgdjax.inference.fit_statistics import count_outputs
from sgdjax.inference.moments import Moments, ObjectiveAtPoint
from sgdjax.inference.propagation import ErrorFactors, Reason
from sgdjax.inference.report import Errors
from sgdjax.newton.backend import Array
from sgdjax.newton.objective import get_relative_tolerance
from sgdjax.newton.spectrum import OTHER_LENGTH, Spectrum, get_resolution

_CURVATURE_RTOL = 0.25  # between two measurements of a curvature with basis vectors of different lengths
_L1_GRADIENT_RTOL = 0.25  # the projected gradient allowed at a constraint with L1, relative to the gradient
_MAX_CURVATURE_DECAY = 0.4  # relative, over the Newton step; a larger decay indicates a minimiser at infinity
_PROBE_STEP_SIZE = 0.1  # in standard errors
_KINK_RATIO = 2.0  # of the gradient's actual change to that predicted by the Hessian, above which there is a kink
_ROUNDING_FACTOR = 16  # the error that `Auto` may leave in the parameters, in units of eps
_FLOAT32_EPS = 2.0**-23
_MAX_DIVERGENT_REDUCTION = 1.0  # the predicted reduction of the summed loss allowed along divergent directions


class FailureCode(enum.IntEnum):
    NONE = 0
    NOT_FINITE = 1
    KINK = 2
    SADDLE = 3
    NOT_MINIMISER = 4


@dataclasses.dataclass(frozen=True)
class DataMoments:
    """The statistics of the data at the point."""

    spectrum: Spectrum
    basis: Array
    moments: Moments
    cluster_sums: Array | None
    row_count: Array  # including rows of weight 0
    errors: Errors
    is_in_memory: bool  # whether the spectrum came from the same rows as the moments
    likelihood_factor: Array | None = None  # c such that c Q is the negative log-likelihood; None means N


class QuadraticFit(NamedTuple):
    """The quadratic model in whitened coordinates, in which the Hessian is the identity."""

    whitening: Array  # maps whitened coordinates to the basis; 0 along directions with no curvature
    unresolved: Array  # those directions in parameter space, scaled by the smallest resolvable curvature
    step: Array
    covariance: Array
    degrees_of_freedom: Array
    is_saddle: Array


def fit_quadratic_model(point: ObjectiveAtPoint, sums: DataMoments) -> tuple[QuadraticFit, Array, Array]:
    """Returns the model, and the Newton step and a short probe step in parameter space."""
    xp = point.objective.xp
    fit = _compute_quadratic_fit(point, sums)
    probe_step = _PROBE_STEP_SIZE * xp.sqrt(xp.abs(xp.diagonal(fit.covariance)))
    newton_step, probe_step = (
        (sums.basis @ (fit.whitening @ vector))[None].astype(point.x.dtype) for vector in (fit.step, probe_step)
    )
    return fit, newton_step, probe_step


def _add_ridge(point: ObjectiveAtPoint, basis: Array, hessian: Array) -> Array:
    return hessian + basis.T @ (point.ridge[:, None] * basis)


def _compute_quadratic_fit(point: ObjectiveAtPoint, sums: DataMoments) -> QuadraticFit:
    xp = point.objective.xp
    basis = sums.basis
    moments = sums.moments
    x = point.x
    eps = xp.finfo(x.dtype).eps
    gradient = moments.gradient[0] @ basis
    hessian = _add_ridge(point, basis, moments.hessian)
    curvatures = xp.diagonal(hessian)
    min_curvature = get_resolution(eps) * xp.abs(hessian).max()
    curvature_error = xp.abs(curvatures / OTHER_LENGTH**2 - sums.spectrum.values)
    is_reproducible = curvature_error <= _CURVATURE_RTOL * xp.abs(sums.spectrum.values)
    # The Hessian of a softmax along a common shift of its inputs cancels only to within eps, and has either sign.
    may_cancel = (curvatures < 0) | ("reduce_max" in point.objective.loss.summands.operations and eps < _FLOAT32_EPS)
    min_curvature = xp.where(may_cancel, _ROUNDING_FACTOR * eps * xp.abs(hessian).max(), min_curvature)
    is_resolved = (xp.abs(curvatures) > min_curvature) & (is_reproducible | (not sums.is_in_memory))
    inverse_scale = xp.where(is_resolved, 1 / xp.sqrt(xp.abs(curvatures)), 0)
    eigenvalues, eigenvectors = xp.eigh(inverse_scale[:, None] * hessian * inverse_scale[None])
    is_flat = xp.abs(eigenvalues) <= _ROUNDING_FACTOR**2 * eps
    whitening = inverse_scale[:, None] * eigenvectors * xp.where(is_flat, 0, 1 / xp.sqrt(xp.abs(eigenvalues)))[None]
    unresolved_scale = xp.where(
        is_resolved,
        inverse_scale / xp.sqrt(_ROUNDING_FACTOR**2 * eps),
        1 / xp.sqrt(xp.where(min_curvature > 0, min_curvature, 1)),
    )
    unresolved = basis @ (unresolved_scale[:, None] * eigenvectors * is_flat[None])

    penalty = point.objective.penalty
    rank = xp.sum(~is_flat)
    penalty_gradient = penalty.add_l2_gradient(x, 0 * x) + (0 if penalty.l1 is None else penalty.l1 * xp.sign(x))
    step = -(gradient + penalty_gradient.ravel() @ basis) @ whitening
    active_row_count = sums.row_count * moments.active_fraction
    degrees_of_freedom = xp.full((), xp.inf, x.dtype)
    identity = xp.diag(~is_flat).astype(x.dtype)
    if sums.errors is Errors.LIKELIHOOD:
        covariance = identity / (active_row_count if sums.likelihood_factor is None else sums.likelihood_factor)
    elif sums.errors is Errors.RESIDUAL:
        output_count = count_outputs(point.objective)
        degrees_of_freedom = xp.round(active_row_count * output_count - rank).astype(x.dtype)
        covariance = identity * 2 * moments.loss / xp.where(degrees_of_freedom > 0, degrees_of_freedom, xp.nan)
    elif sums.cluster_sums is None:
        covariance = whitening.T @ (moments.gradient_moment - xp.outer(gradient, gradient)) @ whitening / sums.row_count
    else:  # with the small-sample correction G/(G − 1) · (N − 1)/(N − rank) for G clusters
        cluster_gradients = sums.cluster_sums[:, :-1]
        has_weight = sums.cluster_sums[:, -1:] > 0
        cluster_count = has_weight.sum(dtype=x.dtype)
        centered = xp.where(has_weight, cluster_gradients - cluster_gradients.sum(0, keepdims=True) / cluster_count, 0)
        scores = centered @ whitening / sums.row_count
        gram = scores.T @ scores
        correction = cluster_count / (cluster_count - 1) * (active_row_count - 1) / (active_row_count - rank)
        covariance = gram * correction
        degrees_of_freedom = cluster_count - 1
    covariance = covariance.astype(x.dtype)
    is_saddle = xp.any((eigenvalues < 0) & ~is_flat)
    return QuadraticFit(whitening, unresolved, step, covariance, degrees_of_freedom, is_saddle)


def compute_covariance(
    point: ObjectiveAtPoint,
    sums: DataMoments,
    fit: QuadraticFit,
    hessian_after_step: Array,
    gradient_change: Array,
    has_faulty_data: Array,
) -> tuple[ErrorFactors, Array, Array]:
    """Returns the factors of the covariance, a `Reason` for each parameter, and a `FailureCode`.

    `gradient_change` is the inner product of the probe step with the change in the gradient over that step.
    """
    xp = point.objective.xp
    directions = sums.basis @ fit.whitening
    # If the minimiser is at infinity, as with separable classes, the curvature decays along the Newton step.
    whitened_hessian = fit.whitening.T @ _add_ridge(point, sums.basis, hessian_after_step) @ fit.whitening
    is_used = xp.any(fit.whitening != 0, 0)
    curvature_ratios, rotation = xp.eigh(xp.nan_to_num(whitened_hessian) + xp.diag(~is_used))
    is_divergent = (curvature_ratios < 1 - _MAX_CURVATURE_DECAY) & xp.isfinite(whitened_hessian).all()
    divergent_directions = rotation * is_divergent[None]
    failure = _detect_failure(point, sums, fit, divergent_directions, gradient_change)
    failure = failure if has_faulty_data is None else xp.where(has_faulty_data, FailureCode.NOT_FINITE, failure)
    # The factored form avoids cancellation in the variances of strongly correlated parameters.
    variances, axes = xp.eigh(xp.nan_to_num(fit.covariance))
    root = directions @ (axes * xp.sqrt(xp.maximum(variances, 0))[None])
    root = xp.where((failure == FailureCode.NONE) & xp.isfinite(fit.covariance).all(), root, xp.nan)
    factors = ErrorFactors(root, directions, fit.unresolved, directions @ divergent_directions)
    reasons = xp.where(factors.find_undetermined(), Reason.UNDETERMINED, Reason.NONE)
    reasons = xp.where(point.constraint_reasons != Reason.NONE, point.constraint_reasons, reasons)
    return factors, reasons.astype(xp.int32), failure


def _detect_failure(
    point: ObjectiveAtPoint, sums: DataMoments, fit: QuadraticFit, divergent_directions: Array, gradient_change: Array
) -> Array:
    xp = point.objective.xp
    x = point.x
    penalty = point.objective.penalty
    eps = point.eps
    loss = sums.moments.loss
    gradient = sums.moments.gradient
    divergent_step = fit.step @ divergent_directions
    rank = xp.maximum(xp.sum(xp.any(fit.whitening != 0, 0)), 1).astype(x.dtype)
    squared_distance = xp.sum((fit.step - divergent_directions @ divergent_step) ** 2)
    mean_variance = xp.trace(fit.covariance) / rank
    rounding_error = (_ROUNDING_FACTOR * eps * xp.norm(sums.spectrum.root_diagonal * x[0])) ** 2
    rounding_error += _ROUNDING_FACTOR * get_relative_tolerance(point.precision) * xp.abs(loss)
    # About the 97th percentile of χ², in units of the mean variance.
    is_far = squared_distance > (rank + 2 * xp.sqrt(2 * rank) + 2) * xp.nan_to_num(mean_variance) + rounding_error
    is_far |= sums.row_count * xp.sum(divergent_step**2) / 2 > _MAX_DIVERGENT_REDUCTION
    if penalty.radius is None:  # at an active constraint, the negative gradient must point out of the feasible set
        projected_gradient = xp.abs(penalty.compute_projected_gradient(x, penalty.add_l2_gradient(x, gradient), None))
        threshold = xp.abs(gradient) * (1 if penalty.l1 is None else _L1_GRADIENT_RTOL) * (1 - eps)
        is_not_stationary = (projected_gradient > threshold) & (projected_gradient > eps**0.5 * xp.abs(gradient).max())
        is_far |= xp.any((point.constraint_reasons != Reason.NONE) & is_not_stationary[0])
    may_be_kinked = not point.objective.loss.summands.operations.isdisjoint(NONSMOOTH_OPERATIONS)
    is_kinked = (
        may_be_kinked
        & ~xp.any(divergent_directions != 0)
        & (gradient_change > _KINK_RATIO * _PROBE_STEP_SIZE**2 * xp.trace(fit.covariance) + rounding_error)
    )
    is_invalid = ~xp.stack([xp.isfinite(moment).all() for moment in sums.moments]).all()
    conditions = [is_invalid, is_kinked, is_far, fit.is_saddle]
    return xp.select(
        conditions,
        [FailureCode.NOT_FINITE, FailureCode.KINK, FailureCode.NOT_MINIMISER, FailureCode.SADDLE],
        FailureCode.NONE,
    )
