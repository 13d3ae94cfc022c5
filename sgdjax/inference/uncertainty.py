"""The `uncertainty` entry point: validates the arguments and runs the passes over the data."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from sgdjax._jax.compilation import call_with_plain_types
from sgdjax._jax.placement import with_host_preference
from sgdjax._jax.staging import find_staged
from sgdjax.api import evaluate
from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree
from sgdjax.data.arrays import count_rows
from sgdjax.inference import passes
from sgdjax.inference.covariance import FailureCode, compute_covariance, fit_quadratic_model
from sgdjax.inference.fit_statistics import WeightSums, compute_fit_statistics, sum_weights
from sgdjax.inference.moments import ObjectiveAtPoint
from sgdjax.inference.passes import TOO_FEW_CLUSTERS_MESSAGE, encode_clusters
from sgdjax.inference.propagation import MAX_PARAMETER_COUNT, Reason
from sgdjax.inference.report import Errors, Uncertainty
from sgdjax.newton.backend import JAX, NUMPY, Array, Namespace
from sgdjax.newton.objective import FlatObjective
from sgdjax.newton.stream_objective import BlockReader
from sgdjax.objectives.forms import BatchLoss, LeastSquares, Loss, Objective, Penalized, TableLoss, split_penalties
from sgdjax.objectives.input_checks import match_column_labels
from sgdjax.objectives.problem import Problem
from sgdjax.runs.data_loading import create_retracer, get_column_names, prepare_full_problem
from sgdjax.runs.precision import ArrayType, convert_leaves, get_result_type, prepare_in_float64

_BOOTSTRAP_HINT = "Use a bootstrap, as the manual's recipes show."
_FAILURE_MESSAGES = {
    FailureCode.NOT_FINITE: "The loss or its derivatives are not finite at params. Pass the .params of a fit.",
    FailureCode.KINK: f"The loss has a kink here, so its Hessian does not determine the error. {_BOOTSTRAP_HINT}",
    FailureCode.SADDLE: "The parameters are at a saddle or a maximum, not a minimiser. Run sgdjax.minimize.",
    FailureCode.NOT_MINIMISER: "These parameters are not at a minimiser, nor within its sampling error, so standard "
    "errors are invalid. Pass the objective and the data of the fit, or continue it with sgdjax.minimize.",
}


@with_host_preference
def uncertainty(
    loss: Loss, params: PyTree, data: PyTree, *, errors: Errors | None = None, clusters: npt.ArrayLike | None = None
) -> Uncertainty:
    """Computes the standard errors, the covariance and the confidence intervals of a fit.

    The default is the sandwich H⁻¹ cov(∇Q_i) H⁻¹ / N, where H is the Hessian of Q. With a penalty these are the
    errors of the penalised estimate, which leave out its bias and the choice of which weights are 0. A parameter that
    the data do not determine gets an infinite error, and one on a bound or held at 0 by L1 gets NaN. `.notes` names
    both kinds.

    Args:
        loss: The objective of the fit, with its penalties.
        params: A minimiser, or a point within its sampling error, such as the result of an averaged run of SGD.
        data: The data of the fit. A `Stream` is read twice.
        errors: The kind of `Errors`. The default is `RESIDUAL` for `LeastSquares`, `LIKELIHOOD` for `TableLoss`, and
            `ROBUST` otherwise or with clusters.
        clusters: A label for each row. Rows with the same label may then depend on each other. No label may be
            missing, and a cluster whose rows all have weight 0 is not counted.

    Returns:
        An `Uncertainty`, which prints as a table with tests and, where they apply, the log-likelihood, AIC and BIC.

    Raises:
        ValueError: If the parameters are not at a minimiser, or if the loss has a kink there. Under jit or vmap the
            errors are then NaN. It is also raised for more than 4,096 parameters.

    >>> y = jnp.array([1.0, 2.0, 3.0, 6.0])
    >>> report = sgdjax.uncertainty(lambda w, y: (w - y) ** 2, 3.0, y, errors=sgdjax.Errors.RESIDUAL)
    >>> round(float(report.standard_error), 4), [round(float(end), 2) for end in report.interval()]
    (1.0801, [-0.44, 6.44])
    """
    objective, penalty_layers = split_penalties(loss)
    errors = resolve_errors(objective, errors, clusters)
    if isinstance(objective, BatchLoss):
        loss = _convert_to_row_loss(objective, penalty_layers, params, data)

    def prepare_problem(data: PyTree, is_promoted: bool) -> PyTree:
        problem, model, blocks = prepare_full_problem(loss, params, data, None, is_promoted, in_blocks=True)
        return problem, model.params, blocks

    (problem, trained, blocks), precision = prepare_in_float64(prepare_problem, data, (loss, params))
    codes = None if clusters is None else encode_clusters(clusters, data)
    input_leaves = problem.layout.select_trained(jax.tree.leaves(params))
    array_types = list(map(ArrayType.from_leaf, input_leaves, problem.layout.dtypes))
    with precision.activate():
        require_smooth(problem, trained)
        layout = replace(problem.layout, is_promoted=False)
        labels = match_column_labels(problem.summands.get_audited_loss(trained), data, problem.source.row_spec)
        retrace = create_retracer(objective, problem.layout, trained)
        problem = replace(problem.with_derivative_order(2), layout=problem.layout.without_frozen)
        estimate_covariance = functools.partial(
            _estimate_covariance, codes=codes, array_types=array_types, errors=errors, form=objective, data=data
        )
        if is_traced := pytrees.will_be_traced(problem, trained):
            with jax.default_matmul_precision("highest"):  # an eager kernel sets its own, and so is shared with the fit
                fields, failure = call_with_plain_types(
                    functools.partial(estimate_covariance, JAX, reader=None), problem, trained
                )
        elif blocks is None:
            fields, failure = estimate_covariance(NUMPY, problem.pad_for_solver(trained), trained, reader=None)
        else:
            reader = BlockReader(blocks, lambda dataset: retrace(problem, dataset).summands)
            fields, failure = estimate_covariance(NUMPY, problem, trained, reader=reader)
    cluster_count = 0 if codes is None else int(codes.max()) + 1
    if not is_traced:
        if cluster_count and (cluster_count := int(fields["freedom"]) + 1) < 2:
            raise ValueError(TOO_FEW_CLUSTERS_MESSAGE)
        if failure:
            raise ValueError(_FAILURE_MESSAGES[FailureCode(int(failure))])
        result_type = get_result_type(array_types)
        leaf_result_types = [get_result_type([array_type]) for array_type in array_types]
        trained = convert_leaves(trained, leaf_result_types)
        fields = {
            name: jax.tree.map(result_type.convert, field) for name, field in fields.items() if name != "reasons"
        } | {
            "standard_error": convert_leaves(fields["standard_error"], leaf_result_types),
            "reasons": fields["reasons"],
        }
    return Uncertainty(
        trained,
        **fields,
        errors=errors,
        columns=get_column_names(objective, data, blocks),
        is_penalised=problem.penalty.l1 is not None or problem.penalty.l2 is not None,
        clusters=cluster_count,
        layout=layout,
        labels=labels,
    )


def _estimate_covariance(
    xp: Namespace,
    problem: Problem,
    params: PyTree,
    codes: np.ndarray | None,
    array_types: list[ArrayType],
    errors: Errors,
    form: Objective,
    data: PyTree,
    reader: BlockReader | None,
) -> tuple[dict[str, Any], Array]:
    """Returns the numeric fields of an `Uncertainty`, and a `FailureCode`."""
    objective = FlatObjective.from_problem(problem, params, xp, splits_outputs=False)
    precision = pytrees.find_coarsest([objective.precision, *(array_type.dtype for array_type in array_types)])
    x = objective.pack(params)
    penalty = objective.penalty
    if penalty.lower is not None:  # a parameter that was rounded to its dtype is still on its bound
        for bound in (penalty.lower, penalty.upper):
            x = xp.where(x == bound.astype(precision), bound, x)
    is_gauss_newton = errors is not Errors.ROBUST and problem.summands.is_least_squares
    point = ObjectiveAtPoint(objective, x, precision, is_gauss_newton)
    sums = passes.compute_sums(point, reader, errors, codes)
    if isinstance(form, TableLoss):
        sums = replace(sums, row_count=count_rows(problem.source.row_spec))
    if reader is not None:
        weights = WeightSums(reader.weight_sum, reader.log_weight_sum)
    elif form.accepts_weights and len(problem.source.row_spec) == 3:
        weights = sum_weights(data)
    else:
        weights = WeightSums(sums.row_count, 0.0)
    if errors is Errors.LIKELIHOOD:  # a weight counts observations or, for least squares, is 1 / variance
        sums = replace(sums, likelihood_factor=weights.total / 2 if is_gauss_newton else weights.total)
    fit, newton_step, probe_step = fit_quadratic_model(point, sums)
    hessian_after_step, gradient_change = passes.compute_nearby_derivatives(
        point, reader, sums, newton_step, probe_step
    )
    factors, reasons, failure = compute_covariance(
        point, sums, fit, hessian_after_step, xp.vdot(gradient_change, probe_step), problem.has_faulty_data
    )
    standard_errors, covariance = factors.compute_errors(reasons)
    loss = sums.moments.loss + penalty.compute_value(x)
    row_count = xp.round(sums.row_count * sums.moments.active_fraction)
    parameter_count = (xp.any(fit.whitening != 0, 0).sum() + (reasons == Reason.ON_A_BOUND).sum()).astype(x.dtype)
    valid_loss = xp.where(failure == FailureCode.NONE, loss, xp.nan)
    fields = dict(
        standard_error=objective.loss.unpack(standard_errors[None]),
        covariance=covariance,
        loss=loss,
        rows=row_count,
        freedom=fit.degrees_of_freedom,
        reasons=reasons,
        factors=factors,
    )
    return fields | compute_fit_statistics(objective, errors, valid_loss, row_count, weights, parameter_count), failure


def resolve_errors(objective: Objective, errors: Errors | None, clusters: object) -> Errors:
    defaults: dict[type, Errors] = {LeastSquares: Errors.RESIDUAL, TableLoss: Errors.LIKELIHOOD}
    errors = errors or (Errors.ROBUST if clusters is not None else defaults.get(type(objective), Errors.ROBUST))
    if not isinstance(errors, Errors):
        raise TypeError(f"errors must be one of sgdjax.Errors, such as Errors.ROBUST, not {errors!r}.")
    if clusters is not None and errors is not Errors.ROBUST:
        raise ValueError(f"clusters requires robust errors, but errors={errors}. Omit errors= or clusters=.")
    if isinstance(objective, TableLoss) and errors is not Errors.LIKELIHOOD:
        raise ValueError(f"A TableLoss has no loss for each row, so it has only Errors.LIKELIHOOD. {_BOOTSTRAP_HINT}")
    return errors


def _convert_to_row_loss(
    objective: BatchLoss, penalty_layers: Sequence[Penalized], params: PyTree, data: PyTree
) -> Loss:
    """Converts a `BatchLoss` to a per-example loss, after checking that it is the mean of such losses."""

    def compute_row_loss(w: PyTree, row: PyTree) -> jax.Array:
        return objective.fn(w, objective.model_state, jax.tree.map(lambda x: x[None], row), jax.random.key(1))[0]

    batch_loss = evaluate(objective, params, data)
    mean_row_loss = evaluate(compute_row_loss, params, data)
    if pytrees.is_traced((batch_loss, mean_row_loss)) or not np.isclose(
        batch_loss, mean_row_loss, rtol=float(jnp.finfo(batch_loss.dtype).eps) ** 0.5, atol=0
    ):
        raise ValueError(
            "A BatchLoss has errors only in an eager call, and only if it is a mean of fixed losses of its rows. "
            "Define it as a loss of one example, with dropout and BatchNorm in evaluation mode, or as a TableLoss."
        )
    return functools.reduce(
        lambda inner, layer: replace(layer, objective=inner), reversed(penalty_layers), cast(Any, compute_row_loss)
    )


def require_smooth(problem: Problem, params: PyTree) -> None:
    if (parameter_count := pytrees.count_elements(params)) > MAX_PARAMETER_COUNT:
        raise ValueError(
            f"The parameter count {parameter_count:,} is past the limit of {MAX_PARAMETER_COUNT:,}. {_BOOTSTRAP_HINT}"
        )
    if not problem.summands.has_row_losses or any(map(jnp.iscomplexobj, jax.tree.leaves(params))):
        raise ValueError("uncertainty needs real parameters, and a model that does not change in place.")
    if problem.penalty.custom is not None:
        raise ValueError(
            f"uncertainty cannot tell which parameters a penalty of your own constrains. {_BOOTSTRAP_HINT}"
        )
    is_piecewise_linear = all(staged.is_piecewise_linear for staged in find_staged(problem.summands))
    if is_piecewise_linear and not problem.summands.is_least_squares:
        raise ValueError(_FAILURE_MESSAGES[FailureCode.KINK])
