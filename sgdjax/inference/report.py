"""The result type of `uncertainty`."""

import enum
from collections.abc import Callable
from dataclasses import replace

import chex
import jax
import numpy as np
import optax

from sgdjax._jax.control import call_on_host
from sgdjax.base import pytrees
from sgdjax.base.distributions import compute_p_value, compute_t_quantile
from sgdjax.base.pytrees import PyTree
from sgdjax.base.values import static, value
from sgdjax.data.batches import expand_to_rank
from sgdjax.inference import propagation
from sgdjax.inference.propagation import ErrorFactors, Reason
from sgdjax.state import naming
from sgdjax.state.parameters import Layout


class Errors(enum.Enum):
    """The statistical model for the standard errors. H is the Hessian of Q, and g_i the gradient of row i."""

    ROBUST = enum.auto()
    """The sandwich H⁻¹ cov(g_i) H⁻¹ / N, or HC0. It holds for any smooth loss if the rows are independent."""
    LIKELIHOOD = enum.auto()
    """H⁻¹ / N for a negative log-likelihood of a correctly specified model, where N is the sum of any weights.

    So a weight counts as that many observations. For `LeastSquares`, each weight is a known 1/σ² instead.
    """
    RESIDUAL = enum.auto()
    """s² (JᵀJ)⁻¹, as `curve_fit` gives. The loss must be a squared residual, and the noise the same in every row."""


_NOTES = {
    Reason.UNDETERMINED: "not determined by the data",
    Reason.FIXED: "fixed",
    Reason.ON_A_BOUND: "on a bound",
    Reason.HELD_AT_ZERO: "held at 0 by L1",
}
_PENALTY_NOTE = (
    "These are the errors of the penalised estimate, with any held parameters fixed. They leave out its bias, "
    "so the p-values, the log-likelihood, AIC, BIC and reduced χ² are NaN."
)
_ROBUST_NOTE = (
    "Robust errors assume no likelihood, so the log-likelihood, AIC and BIC are NaN. "
    "For those, pass errors=Errors.LIKELIHOOD or Errors.RESIDUAL."
)
_STATISTIC_LABELS = {"log_likelihood": "log-likelihood", "aic": "AIC", "bic": "BIC", "reduced_chi_square": "reduced χ²"}


@value
class Uncertainty:
    """The sampling error of a fit. Printing it gives a table."""

    params: PyTree
    """The trained parameters, with None for each other leaf."""
    standard_error: PyTree
    """Shaped like `params`. It is infinite for an undetermined parameter, and NaN for one on a bound or at 0 by L1."""
    covariance: jax.Array
    """The covariance of all parameter elements, in the order of `names`. It is None for over 4,096 elements."""
    loss: jax.Array
    """The value of Q, with any penalty."""
    rows: jax.Array
    """The number of rows that have a weight above 0."""
    freedom: jax.Array
    """The degrees of freedom of the intervals. They are infinite unless the errors are residual or clustered."""
    reasons: jax.Array
    errors: Errors = static()
    columns: tuple[str, ...] | None = static()
    is_penalised: bool
    clusters: int
    log_likelihood: chex.Numeric = np.nan
    """The maximum of the log-likelihood, for `LIKELIHOOD` and `RESIDUAL` errors without a penalty, and otherwise NaN.

    It is −N Q for a negative log-likelihood, which must then include its constants, and Gaussian for least squares.
    """
    aic: chex.Numeric = np.nan
    """2 k − 2 `log_likelihood`, where k counts the parameters that are identified and not fixed."""
    bic: chex.Numeric = np.nan
    """k log(N) − 2 `log_likelihood`."""
    reduced_chi_square: chex.Numeric = np.nan
    """For least squares, Σ weight · residual² over the degrees of freedom."""
    factors: ErrorFactors | None = None
    layout: Layout | None = None  # None for a function of the parameters
    labels: naming.Labels = static(default=())

    @property
    def names(self) -> list[str]:
        """The name of each element: its path in the parameters, or its column in a `Linear` model's DataFrame."""
        unbatched_params = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape[np.ndim(self.loss) :], x.dtype), self.params
        )
        return naming.list_parameter_names(unbatched_params, self.columns, self.labels)

    @property
    def notes(self) -> dict[str, str]:
        """For each parameter that has no finite error, by its name, the reason."""
        reasons = np.reshape(self.reasons, (-1, len(self.names))).max(0).tolist()
        return {name: _NOTES[reason] for name, reason in zip(self.names, reasons, strict=True) if reason}

    @property
    def p_value(self) -> PyTree:
        """Shaped like `params`: the two-sided p-value of each against 0. It is NaN under a penalty."""

        def compute_tail(estimate: np.ndarray, error: np.ndarray, freedom: np.ndarray) -> np.ndarray:
            with np.errstate(all="ignore"):
                p_value = compute_p_value(estimate / error, expand_to_rank(freedom, error.ndim))
            return np.where(np.isfinite(error) & (not self.is_penalised), p_value, np.nan).astype(error.dtype)[()]

        def compute_leaf(estimate: chex.Array, error: chex.Array) -> chex.Array:
            if pytrees.is_traced(self):
                return call_on_host(compute_tail, pytrees.get_shapes(error), estimate, error, self.freedom)
            return compute_tail(*map(np.asarray, (estimate, error, self.freedom)))

        return jax.tree.map(compute_leaf, self.params, self.standard_error)

    def propagate_errors(self, fn: Callable[[PyTree], PyTree]) -> "Uncertainty":
        """Returns the `Uncertainty` of `fn(params)`, with the covariance J C Jᵀ for the Jacobian J of `fn`.

        `fn` is a JAX function that returns any pytree of arrays. Its errors are finite wherever the data determine
        it, even if they do not determine the parameters. A parameter on a bound counts as fixed.
        """
        if np.ndim(self.loss):
            raise ValueError("This Uncertainty holds a batch of fits. Call propagate_errors inside the sweep or vmap.")
        assert self.factors is not None
        values, factors, reasons = propagation.propagate(fn, self.params, self.layout, self.factors, self.reasons)
        errors, covariance = factors.compute_errors(reasons)
        return replace(
            self,
            params=values,
            standard_error=jax.tree.map(lambda leaf: leaf[()], pytrees.unravel(errors, values)),
            covariance=covariance,
            reasons=reasons,
            factors=factors,
            columns=None,
            layout=None,
            labels=(),
        )

    def interval(self, level: float = 0.95) -> tuple[PyTree, PyTree]:
        """Returns the lower and the upper ends of each parameter's confidence interval, both shaped like `params`."""
        half_width = jax.tree.map(
            lambda error: expand_to_rank(self.quantile(level), error.ndim) * error, self.standard_error
        )
        return optax.tree.sub(self.params, half_width), optax.tree.add(self.params, half_width)

    def quantile(self, level: float = 0.95) -> chex.Array:
        """Returns the number of standard errors from the estimate to each end of its interval."""

        def compute_quantiles(freedom: np.ndarray) -> np.ndarray:
            return np.asarray(compute_t_quantile(level, freedom), freedom.dtype)

        if pytrees.is_traced(self.freedom):
            return call_on_host(compute_quantiles, pytrees.get_shapes(self.freedom), self.freedom)
        return compute_quantiles(np.asarray(self.freedom))

    def _is_printable(self) -> bool:
        return not pytrees.is_traced(self) and getattr(self.loss, "shape", None) == ()

    def _create_table(self) -> tuple[str, list[str], list[tuple], list[str]]:
        """The title, the header, the rows, and the lines below the table."""
        estimates, errors, p_values, lower, upper = (
            np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])
            for tree in (self.params, self.standard_error, self.p_value, *self.interval())
        )
        with np.errstate(all="ignore"):
            scores = [f"{score:.4g}" for score in estimates / errors]
        notes = [_NOTES.get(reason, "") for reason in np.asarray(self.reasons).tolist()]
        p_texts = [f"{p_value:.4g}" for p_value in p_values]
        rows = list(zip(self.names, estimates, errors, scores, p_texts, lower, upper, notes, strict=True))
        header = ["", "estimate", "error", "z" if np.isinf(self.freedom) else "t", "p", "2.5%", "97.5%", ""]

        clusters = f" in {int(self.freedom) + 1:,} clusters" if self.clusters else ""
        title = f"{self.errors.name.capitalize()} errors from {int(self.rows):,} rows{clusters}."
        statistics = {label: float(getattr(self, name)) for name, label in _STATISTIC_LABELS.items()}
        # Models are compared by differences of a few units, however large these are.
        summary = ", ".join(
            f"{label} {number:{'.6g' if abs(number) < 1e4 else '.2f'}}"
            for label, number in statistics.items()
            if not np.isnan(number)
        )
        note = _PENALTY_NOTE if self.is_penalised else _ROBUST_NOTE if self.errors is Errors.ROBUST else ""
        return f"{title} The loss is {float(self.loss):.6g}.", header, rows, list(filter(None, [summary, note]))

    def __repr__(self) -> str:
        if not self._is_printable():
            return f"Uncertainty(standard_error={self.standard_error})"
        title, header, rows, footer = self._create_table()
        return "\n".join([title, *naming.format_table(header, rows), *footer])

    def _repr_html_(self) -> str | None:
        return naming.format_html_table(*self._create_table()) if self._is_printable() else None
