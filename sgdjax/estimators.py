"""Linear models with scikit-learn's interface. Requires the `estimators` extra."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.sparse
from scipy import special

import sgdjax
from sgdjax.base.checks import require_extra
from sgdjax.base.pytrees import PyTree
from sgdjax.objectives.penalties import Penalty
from sgdjax.stochastic.methods.from_optax import as_method

with require_extra("estimators"):
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
    from sklearn.preprocessing import StandardScaler
    from sklearn.utils import Tags, check_random_state, compute_class_weight
    from sklearn.utils.extmath import row_norms
    from sklearn.utils.metaestimators import available_if
    from sklearn.utils.multiclass import check_classification_targets, unique_labels
    from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

__all__ = ["Classifier", "Regressor"]

Matrix = Any  # any array-like that scikit-learn accepts
RowLoss = Callable[[jax.Array, jax.Array], jax.Array]
_SCALER_SAMPLE_SIZE = 8192
_DEFAULT_EPOCHS = 20  # for a method that requires a budget
_DECAY_ROWS = 100  # the row count after which the default step size of `partial_fit` starts to decay
_AVERAGING_POWER = 3  # the first fraction f of the total row weight contributes f to this power to the average
_INITIAL_STEP_SIZE = 0.5  # times the inverse of the mean squared norm of a row
_VALIDATION_OPTIONS: dict[str, Any] = dict(accept_sparse="csr", dtype=[np.float64, np.float32])


@dataclasses.dataclass
class _RunningStatistics:
    """Statistics of all rows passed to the last `fit` and to the `partial_fit` calls since."""

    scaler: StandardScaler = dataclasses.field(default_factory=lambda: StandardScaler(with_mean=False))
    weight_sum: float = 0.0
    squared_weight_sum: float = 0.0
    max_mean_weight: float = 0.0  # the maximum over calls
    lag: tuple[Any, Any] = (0.0, 0.0)  # the default SGD's iterate minus its average, which is (coef_, intercept_)

    def update(self, x: Matrix, weights: np.ndarray, is_sampled: bool = False) -> None:
        """With `is_sampled`, the scaler sees only a subsample of the rows, since it can take longer than the fit."""
        stride = np.count_nonzero(weights) // _SCALER_SAMPLE_SIZE * is_sampled
        rows = np.flatnonzero(weights)[::stride] if stride else slice(None)
        self.scaler.partial_fit(x[rows], sample_weight=weights[rows] * max(stride, 1))
        self.weight_sum += weights.sum(dtype=float)
        self.squared_weight_sum += np.square(weights, dtype=float).sum()
        self.max_mean_weight = max(self.max_mean_weight, weights.mean(dtype=float))

    def create_sgd(self, x: Matrix, weights: np.ndarray, mean_squared_norm: float) -> tuple[sgdjax.SGD, np.ndarray]:
        """Returns SGD and row weights that make a row's step proportional to its weight relative to all rows so far."""
        reference_weight = self.squared_weight_sum / self.weight_sum
        previous_weight = max(self.weight_sum - weights.sum(dtype=float), 0)
        previous_row_count = previous_weight / reference_weight  # Kish's effective sample size
        offset = previous_row_count + _DECAY_ROWS
        scale = _INITIAL_STEP_SIZE * _DECAY_ROWS**0.5 / mean_squared_norm
        # No step may overshoot the minimiser of its own row.
        factors = np.minimum(weights / reference_weight, offset**0.5 / scale / (row_norms(x, squared=True) + 1))
        # `minimize` normalises the weights to a mean of 1, so that mean goes into the step size.
        return sgdjax.SGD(sgdjax.InverseTime(float(scale * factors.mean()), float(offset), 0.5)), factors


class _LinearModel(BaseEstimator):
    loss: str | RowLoss
    penalty: str | Penalty | None
    alpha: float
    l1_ratio: float
    fit_intercept: bool
    method: Any
    epochs: int | None
    random_state: Any

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _create_penalty(self, column_std: np.ndarray, column_scale: np.ndarray | float = 1.0) -> Penalty | None:
        """Creates the penalty for columns that, after division by `column_scale`, have the deviation `column_std`."""
        if self.penalty is None or isinstance(self.penalty, Penalty):
            return self.penalty
        if self.penalty == "auto":
            return sgdjax.L2(self.alpha * column_std**2)
        l1_ratios = {"l2": 0.0, "l1": 1.0, "elasticnet": self.l1_ratio}
        if self.penalty not in l1_ratios:
            raise ValueError(
                f"penalty must be 'auto', None, one of {list(l1_ratios)} or an sgdjax penalty, not {self.penalty!r}."
            )
        l1 = self.alpha * l1_ratios[self.penalty] / column_scale
        l2 = self.alpha * (1 - l1_ratios[self.penalty]) / column_scale**2
        return sgdjax.L2(l2) if self.penalty == "l2" else sgdjax.ElasticNet(l1, l2)

    def _minimize(
        self,
        fn: RowLoss,
        initial_params: PyTree,
        data: PyTree,
        penalty: Penalty | None,
        method: Any,
        epochs: int | None,
    ) -> PyTree:
        objective = sgdjax.Linear(fn) if penalty is None else sgdjax.Penalized(sgdjax.Linear(fn), penalty)
        key = jax.random.key(check_random_state(self.random_state).randint(2**31)) if method.needs_key else None
        with jax.enable_x64(initial_params[0].dtype == np.float64):
            params = initial_params if self.fit_intercept else initial_params[0]
            fit = sgdjax.minimize(objective, params, data, method, key=key, epochs=epochs)
            self.n_iter_ = -(-int(fit.state.step) // cast(int, fit.state.batching.epoch_steps))
            return jax.device_get(fit.params if self.fit_intercept else (fit.params, initial_params[1]))

    def _fit(self, fn: RowLoss, x: Matrix, y: np.ndarray, weights: np.ndarray, output_shape: tuple[int, ...]) -> None:
        if not weights.any():
            raise ValueError("sample_weight is zero for every row. Give at least one row a weight above zero.")
        method = as_method(sgdjax.Auto() if self.method is None else self.method)
        self._statistics = _RunningStatistics()
        self._statistics.update(x, weights, is_sampled=self.penalty != "auto")
        penalty = self._create_penalty(self._statistics.scaler.scale_.reshape(-1, *[1] * len(output_shape)))
        dtype = _get_compute_dtype(x, y)
        initial_params = np.zeros((x.shape[1], *output_shape), dtype), np.zeros(output_shape, dtype)
        self.t_ = len(y)
        epochs = self.epochs or method.default_epochs or _DEFAULT_EPOCHS
        self._store_coefficients(*self._minimize(fn, initial_params, (x, y, weights), penalty, method, epochs))

    def _partial_fit(
        self, fn: RowLoss, x: Matrix, y: np.ndarray, weights: np.ndarray, output_shape: tuple[int, ...]
    ) -> None:
        """Runs one epoch of `self.method` or, by default, of averaged SGD on standardised columns."""
        dtype = _get_compute_dtype(x, y)
        if not hasattr(self, "coef_"):
            self._store_coefficients(np.zeros((x.shape[1], *output_shape), dtype), np.zeros(output_shape, dtype))
            self._statistics = _RunningStatistics()
            self.t_ = 0
        if not weights.any():
            return
        statistics = self.__dict__.setdefault("_statistics", _RunningStatistics())  # the caller may have set coef_
        is_location_loss = not is_classifier(self) and isinstance(self.loss, str)
        if self.method is None and is_location_loss and self.fit_intercept and self.t_ == 0:
            self.intercept_ = np.array([np.average(y, weights=weights)], dtype)
        statistics.update(x, weights)
        scaler = statistics.scaler
        shape = (-1, *[1] * len(output_shape))
        dtype = np.result_type(dtype, self.coef_)
        average = self.coef_.T.reshape(-1, *output_shape), self.intercept_.reshape(output_shape)

        center = np.zeros(x.shape[1])
        column_scale = np.ones(1)
        if self.method is None and not scipy.sparse.issparse(x) and not isinstance(self.penalty, Penalty):
            center = scaler.mean_ * self.fit_intercept
            column_scale = np.hypot(scaler.scale_, scaler.mean_ - center)
            x = ((x - center) / column_scale).astype(dtype)
        if self.method is None:
            mean_squared_norm = np.sum((scaler.var_ + (scaler.mean_ - center) ** 2) / column_scale**2) + 1
            fraction = 1 - max(1 - weights.sum() / statistics.weight_sum, 0) ** _AVERAGING_POWER
            method, weights = statistics.create_sgd(x, weights, mean_squared_norm)
        else:  # a method such as Adam ignores the scale of the loss, so the update is scaled by the batch weight
            method = self.method
            fraction = weights.mean(dtype=float) / statistics.max_mean_weight

        # With a scalar penalty strength, the cost of a sparse step depends only on the number of non-zeros.
        column_std = np.ones(()) if scipy.sparse.issparse(x) else (scaler.scale_ / column_scale).reshape(shape)
        column_scale = column_scale.reshape(shape)
        penalty = self._create_penalty(column_std, column_scale if column_scale.size > 1 else column_scale.item())
        w, bias = (coefficient + lag for coefficient, lag in zip(average, statistics.lag, strict=True))
        initial_params = (w * column_scale).astype(dtype), np.asarray(bias + center @ w, dtype)
        # Near the minimiser, one epoch often increases the loss of the batch, which later calls compensate for.
        with warnings.catch_warnings(action="ignore", category=sgdjax.ConvergenceWarning):
            w, bias = self._minimize(fn, initial_params, (x, y, weights), penalty, as_method(method), 1)
        updates = [w / column_scale - average[0], bias - center @ (w / column_scale) - average[1]]
        if self.method is None:
            if isinstance(penalty, sgdjax.L1 | sgdjax.ElasticNet):  # an average would lose the exact zeros
                fraction = 1.0
            statistics.lag = (1 - fraction) * updates[0], (1 - fraction) * updates[1]
        w, bias = ((old + fraction * update).astype(dtype) for old, update in zip(average, updates, strict=True))
        self._store_coefficients(w, bias)
        self.t_ += len(y)

    def _store_coefficients(self, w: np.ndarray, bias: np.ndarray) -> None:
        self.coef_ = np.array(np.atleast_2d(w.T) if is_classifier(self) else w)
        self.intercept_ = np.array(bias, ndmin=1)

    def _compute_margins(self, X: Matrix) -> np.ndarray:
        check_is_fitted(self, "coef_")
        return validate_data(self, X, reset=False, **_VALIDATION_OPTIONS) @ self.coef_.T + self.intercept_


class Regressor(RegressorMixin, _LinearModel):
    """A linear regression with any loss, which can replace `SGDRegressor`.

    It computes in the dtype of X, or in float64 if that dtype would round y.

    Args:
        loss: "squared_error", "huber", "epsilon_insensitive", "squared_epsilon_insensitive", or any `fn(prediction, y)`
            that `Linear` takes.
        penalty: "l2", "l1", "elasticnet", None, or any sgdjax penalty. The default, "auto", is the "l2" of the
            standardised columns, so that the fit does not depend on their units.
        alpha: The strength of a penalty that is given by name.
        l1_ratio: The fraction of L1 in "elasticnet".
        epsilon: The width of the losses that have one.
        fit_intercept: Whether to fit an intercept, which is not penalised.
        method: An sgdjax method or an optax optimiser. By default `fit` uses `Auto`, and `partial_fit` uses averaged
            SGD with an automatic step size. A method's own state is reset at each call of `partial_fit`.
        epochs: The budget of `fit`. The default is 20, or no budget for `Auto`.
        random_state: The seed of a method that draws batches.

    >>> model = sgdjax.estimators.Regressor(penalty=None).fit([[1990.0], [2000.0], [2010.0]], [1.0, 2.0, 3.0])
    >>> model.predict([[2020.0]]).round(9).tolist()
    [4.0]
    """

    def __init__(
        self,
        loss: str | RowLoss = "squared_error",
        *,
        penalty: str | Penalty | None = "auto",
        alpha: float = 1e-4,
        l1_ratio: float = 0.15,
        epsilon: float = 0.1,
        fit_intercept: bool = True,
        method: Any = None,
        epochs: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.loss = loss
        self.penalty = penalty
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.epsilon = epsilon
        self.fit_intercept = fit_intercept
        self.method = method
        self.epochs = epochs
        self.random_state = random_state

    def _prepare_fit_arguments(self, X: Matrix, y: Matrix, sample_weight: Matrix, reset: bool) -> PyTree:
        x, y = validate_data(self, X, y, reset=reset, y_numeric=True, **_VALIDATION_OPTIONS)

        def compute_insensitive_loss(z: jax.Array, y: jax.Array) -> jax.Array:
            return jnp.maximum(jnp.abs(z - y) - self.epsilon, 0)

        named_losses = {
            "squared_error": optax.l2_loss,
            "huber": functools.partial(optax.huber_loss, delta=self.epsilon),
            "epsilon_insensitive": compute_insensitive_loss,
            "squared_epsilon_insensitive": lambda z, y: compute_insensitive_loss(z, y) ** 2,
        }
        fn = _resolve_loss(self.loss, named_losses)
        cast_y = y.astype(x.dtype)
        targets = cast_y if np.array_equal(cast_y, y) else y.astype(np.float64)
        return fn, x, targets, _validate_weights(sample_weight, x), ()

    def fit(self, X: Matrix, y: Matrix, sample_weight: Matrix = None) -> Self:
        """Fits the model from scratch, and returns it."""
        self._fit(*self._prepare_fit_arguments(X, y, sample_weight, reset=True))
        return self

    def partial_fit(self, X: Matrix, y: Matrix, sample_weight: Matrix = None) -> Self:
        """Continues training for one epoch on these rows, and returns the model."""
        self._partial_fit(*self._prepare_fit_arguments(X, y, sample_weight, reset=not hasattr(self, "coef_")))
        return self

    def predict(self, X: Matrix) -> np.ndarray:
        """Returns X @ coef_ + intercept_."""
        return self._compute_margins(X)


class Classifier(ClassifierMixin, _LinearModel):
    """A linear classifier with any loss, which can replace `SGDClassifier`. It computes in the dtype of X.

    Args:
        loss: "log_loss", which is multinomial for several classes; "hinge", "squared_hinge" or "modified_huber", which
            are one-versus-rest; or any `fn(z, y)`. There y is the index of the row's class, and z is one
            number for two classes and a vector for more.
        penalty: "l2", "l1", "elasticnet", None, or any sgdjax penalty. The default, "auto", is the "l2" of the
            standardised columns, so that the fit does not depend on their units.
        alpha: The strength of a penalty that is given by name.
        l1_ratio: The fraction of L1 in "elasticnet".
        fit_intercept: Whether to fit an intercept, which is not penalised.
        class_weight: A dict with a weight for each class, or "balanced".
        method: An sgdjax method or an optax optimiser, as for `Regressor`.
        epochs: The budget of `fit`. The default is 20, or no budget for `Auto`.
        random_state: The seed of a method that draws batches.

    >>> model = sgdjax.estimators.Classifier().fit([[1.0], [2.0], [8.0], [9.0]], ["low", "low", "high", "high"])
    >>> model.predict([[0.0], [7.0]]).tolist()
    ['low', 'high']
    """

    def __init__(
        self,
        loss: str | RowLoss = "log_loss",
        *,
        penalty: str | Penalty | None = "auto",
        alpha: float = 1e-4,
        l1_ratio: float = 0.15,
        fit_intercept: bool = True,
        class_weight: Mapping[Any, float] | str | None = None,
        method: Any = None,
        epochs: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.loss = loss
        self.penalty = penalty
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.method = method
        self.epochs = epochs
        self.random_state = random_state

    @property
    def _canonical_loss(self) -> str | RowLoss:
        """Maps optax's common losses to their names here, because they differ in how they encode the classes."""
        logistic_losses = (
            optax.sigmoid_binary_cross_entropy,
            optax.softmax_cross_entropy_with_integer_labels,
            optax.softmax_cross_entropy,
        )
        if self.loss in logistic_losses:
            return "log_loss"
        return "hinge" if self.loss is optax.hinge_loss else self.loss

    def _prepare_fit_arguments(self, x: Matrix, y: np.ndarray, sample_weight: Matrix) -> PyTree:
        class_count = len(self.classes_)
        weights = _validate_weights(sample_weight, x)
        if class_count < 2:
            raise ValueError(f"Classifier needs two classes or more, but y has only one class, {self.classes_[0]!r}.")
        if len(unknown_labels := np.setdiff1d(y, self.classes_)):
            raise ValueError(f"y has the label {unknown_labels[0]!r}, which is not among the classes {self.classes_}.")
        codes = np.searchsorted(self.classes_, y).astype(np.int32)
        if self.class_weight is not None and weights.any():
            class_weights = compute_class_weight(self.class_weight, classes=self.classes_, y=y, sample_weight=weights)
            weights = weights * class_weights[codes]

        def compute_hinge_loss(z: jax.Array, y: jax.Array) -> jax.Array:
            margin = jnp.where(y == (jnp.arange(class_count) if class_count > 2 else 1), z, -z)
            return jnp.maximum(1 - margin, 0)

        named_losses = {
            "log_loss": _compute_multinomial_loss if class_count > 2 else optax.sigmoid_binary_cross_entropy,
            "hinge": compute_hinge_loss,
            "squared_hinge": lambda z, y: compute_hinge_loss(z, y) ** 2,
            "modified_huber": lambda z, y: 2 * optax.huber_loss(compute_hinge_loss(z, y), delta=2.0),
        }
        return (
            _resolve_loss(self._canonical_loss, named_losses),
            x,
            codes,
            weights,
            (class_count,) if class_count > 2 else (),
        )

    def fit(self, X: Matrix, y: Matrix, sample_weight: Matrix = None) -> Self:
        """Fits the model from scratch, and returns it."""
        x, y = validate_data(self, X, y, **_VALIDATION_OPTIONS)
        check_classification_targets(y)
        self.classes_ = np.unique(y)
        fn, x, codes, weights, output_shape = self._prepare_fit_arguments(x, y, sample_weight)
        if len(np.unique(codes[weights > 0])) < 2:
            raise ValueError("Only one class has rows with a weight above zero, but Classifier needs two or more.")
        self._fit(fn, x, codes, weights, output_shape)
        return self

    def partial_fit(self, X: Matrix, y: Matrix, classes: Matrix = None, sample_weight: Matrix = None) -> Self:
        """Continues training for one epoch on these rows, and returns the model. The first call needs `classes`."""
        is_first_call = not hasattr(self, "coef_")
        if (is_first_call and classes is None) or self.class_weight == "balanced":
            raise ValueError(
                "partial_fit needs classes= at its first call, and class weights that are given as a dict."
            )
        x, y = validate_data(self, X, y, reset=is_first_call, **_VALIDATION_OPTIONS)
        check_classification_targets(y)
        self.classes_ = unique_labels(classes) if is_first_call else self.classes_
        self._partial_fit(*self._prepare_fit_arguments(x, y, sample_weight))
        return self

    def decision_function(self, X: Matrix) -> np.ndarray:
        """Returns the score of each class or, for two classes, that of the second."""
        margins = self._compute_margins(X)
        return margins[:, 0] if margins.shape[1] == 1 else margins

    def predict(self, X: Matrix) -> np.ndarray:
        """Returns the class with the highest score."""
        scores = self.decision_function(X)
        return self.classes_[(scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(1)]

    @available_if(lambda self: self._canonical_loss == "log_loss")
    def predict_proba(self, X: Matrix) -> np.ndarray:
        """Returns the probability of each class. Only "log_loss" has them."""
        scores = self.decision_function(X)
        return special.softmax(np.c_[0 * scores, scores] if scores.ndim == 1 else scores, 1)


def _get_compute_dtype(x: Matrix, y: np.ndarray) -> np.dtype:
    return np.result_type(x.dtype, y.dtype) if y.dtype.kind == "f" else x.dtype


def _validate_weights(sample_weight: Matrix, x: Matrix) -> np.ndarray:
    """Like scikit-learn's check, but all weights may be 0, as in one batch of many."""
    if sample_weight is not None and not np.asarray(sample_weight).any():
        return 0 * _check_sample_weight(np.asarray(sample_weight) + 1, x, dtype=np.float64)
    return _check_sample_weight(sample_weight, x, dtype=np.float64, ensure_non_negative=True)


def _compute_multinomial_loss(z: jax.Array, y: jax.Array) -> jax.Array:
    """The cross-entropy, in a form that is accurate near 0, where optax's suffers cancellation (separable classes)."""
    is_target = jnp.arange(len(z)) == y
    return jax.nn.softplus(jax.nn.logsumexp(jnp.where(is_target, -jnp.inf, z)) - jnp.where(is_target, z, 0).sum())


def _resolve_loss(loss: str | RowLoss, named_losses: Mapping[str, RowLoss]) -> RowLoss:
    if not callable(loss) and loss not in named_losses:
        raise ValueError(f"loss must be one of {list(named_losses)} or a function fn(prediction, y), not {loss!r}.")
    return loss if callable(loss) else named_losses[loss]
