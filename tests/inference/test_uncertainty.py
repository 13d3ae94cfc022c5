"""Standard errors against statsmodels, SciPy and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.sparse
import statsmodels.api as sm
from scipy import optimize, stats

import sgdjax
from sgdjax import Errors, LeastSquares, Linear, Penalized, uncertainty
from sgdjax.data.streams import blocks

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::sgdjax.ConvergenceWarning")]
RNG = np.random.default_rng(0)
ROW_COUNT = 2000
Z = RNG.normal(size=(ROW_COUNT, 3))
GROUPS = RNG.integers(40, size=ROW_COUNT)
X = np.float32(np.c_[np.ones(ROW_COUNT), np.round(2000 + 10 * Z[:, 0]), 5e4 + 1e4 * Z[:, 1], 1e-3 * Z[:, 2]]).astype(
    float
)
SIGNAL = Z @ [0.3, -0.5, 0.2] + RNG.normal(0, 0.3, 40)[GROUPS]
Y = SIGNAL + RNG.normal(size=ROW_COUNT) * (1 + abs(Z[:, 0]))
LABELS = 1.0 * (SIGNAL + RNG.logistic(size=ROW_COUNT) > 0)
SQUARES = Linear(optax.l2_loss)
LOGISTIC = Linear(optax.sigmoid_binary_cross_entropy)
GROUP_NAMES = pd.Series(GROUPS).map("firm {}".format)
COVARIANCE_OPTIONS = {
    "robust": ({}, dict(cov_type="HC0")),
    "likelihood": (dict(errors=Errors.LIKELIHOOD), {}),
    "clustered": (dict(clusters=GROUP_NAMES), dict(cov_type="cluster", cov_kwds=dict(groups=GROUPS))),
}


@pytest.mark.parametrize("kind", COVARIANCE_OPTIONS)
def test_logistic_errors_on_unscaled_columns_match_statsmodels_in_float32(kind):
    options, reference_options = COVARIANCE_OPTIONS[kind]
    reference = sm.Logit(LABELS, X).fit(disp=False, **reference_options)
    report = uncertainty(LOGISTIC, reference.params, (X, LABELS), **options)
    np.testing.assert_allclose(report.standard_error, reference.bse, rtol=1e-3)
    np.testing.assert_allclose(
        report.covariance / np.outer(reference.bse, reference.bse),
        reference.cov_params() / np.outer(reference.bse, reference.bse),
        atol=2e-3,
    )


@pytest.mark.parametrize(
    "objective",
    [SQUARES, LeastSquares(lambda w, x: x @ w), lambda w, row: (row[0] @ w - row[1]) ** 2],
    ids=["Linear", "LeastSquares", "per-example"],
)
def test_nearly_collinear_columns_match_statsmodels_in_float32(objective):
    x = np.c_[X[:, :3], X[:, 1] ** 2]
    reference = sm.OLS(Y, x / x.max(0)).fit()
    report = uncertainty(objective, reference.params / x.max(0), (x, Y), errors=Errors.RESIDUAL)
    np.testing.assert_allclose(report.standard_error, reference.bse / x.max(0), rtol=0.03)


@pytest.mark.parametrize(("row_count", "is_streamed"), [(30, False), (30, True), (140_000, True)])
def test_known_sigmas_match_curve_fit(row_count, is_streamed):
    t = np.linspace(0, 5, row_count)
    sigma = np.linspace(5, 20, row_count)
    y = 100 * np.exp(-0.7 * t) + np.random.default_rng(0).normal(size=row_count)  # The noise is far below `sigma`.
    expected_params, covariance = optimize.curve_fit(lambda t, a, b: a * np.exp(-b * t), t, y, [90, 1], sigma, True)
    data = t, y, sigma**-2
    stream = sgdjax.Stream(lambda _: zip(*(np.array_split(column, 3) for column in data), strict=True))
    objective = LeastSquares(lambda w, t: w[0] * jnp.exp(-w[1] * t))
    report = uncertainty(objective, expected_params, stream if is_streamed else data, errors=Errors.LIKELIHOOD)
    np.testing.assert_allclose(report.covariance, covariance, rtol=2e-3)


def test_weighted_curve_with_padding_matches_curve_fit():
    t = np.linspace(0, 5, 12)
    sigma = np.linspace(1, 3, 12)
    y = 300 * np.exp(-0.5 * t) + sigma * RNG.normal(size=12)
    expected_params, covariance = optimize.curve_fit(lambda t, a, b: a * np.exp(-b * t), t, y, [1, 1], sigma)
    objective = LeastSquares(lambda w, t: w["dose"] * jnp.exp(-w["rate"] * t))
    data = np.append(t, [np.nan, -1e9]), np.append(y, [np.nan, 0]), np.append(sigma**-2, [0, 0])
    fit = sgdjax.minimize(objective, {"dose": 1.0, "rate": 1.0}, data)
    report = uncertainty(objective, fit.params, data)
    np.testing.assert_allclose(jax.tree.leaves(fit.params), expected_params, rtol=1e-5)
    np.testing.assert_allclose(report.covariance, covariance, rtol=1e-3)
    assert report.interval(0.9)[1]["rate"] - fit.params["rate"] == pytest.approx(
        stats.t.ppf(0.95, 10) * covariance[1, 1] ** 0.5, rel=1e-3
    )
    assert "from 12 rows" in repr(report)
    assert f"loss: {float(report.loss):.3g}"[:-1] in repr(fit)
    assert "  rate  " in repr(fit)
    axes = sgdjax.plot.fitted_curve(objective, fit.params, data)[0]
    band = axes.collections[0].get_paths()[0].vertices
    assert np.ptp(band[band[:, 0] == 0, 1]) == pytest.approx(
        2 * stats.t.ppf(0.975, 10) * covariance[0, 0] ** 0.5, rel=1e-2
    )


@pytest.mark.parametrize("convert_matrix", [np.asarray, scipy.sparse.csr_array])
def test_sorted_weighted_stream_takes_two_passes(x64, convert_matrix, monkeypatch):
    monkeypatch.setattr(blocks, "_MAX_BLOCK_ROWS", 500)
    order = np.argsort(X[:, 1])
    epochs_read = []
    x = np.c_[X, X[:, 1] > 2015][order]
    y = Y[order]
    weights = np.linspace(0.1, 9, ROW_COUNT)
    groups = GROUPS[order]
    chunks = [(convert_matrix(x[i : i + 700]), y[i : i + 700], weights[i : i + 700]) for i in range(0, ROW_COUNT, 700)]
    stream = sgdjax.Stream(lambda epoch: epochs_read.append(epoch) or chunks)
    for options, reference_options in [
        ({}, COVARIANCE_OPTIONS["robust"][1]),
        (dict(clusters=groups), dict(cov_type="cluster", cov_kwds=dict(groups=groups))),
    ]:
        reference = sm.WLS(y, x / x.max(0), weights).fit(**reference_options)
        np.testing.assert_allclose(
            uncertainty(SQUARES, reference.params / x.max(0), stream, **options).standard_error,
            reference.bse / x.max(0),
            rtol=1e-6,
        )
    assert epochs_read == [0, 1, 0, 1]


def test_unidentified_parameters_are_reported_without_affecting_the_others():
    frame = pd.DataFrame(
        dict(year=X[:, 1], men=1.0 * (GROUPS < 20), women=1.0 * (GROUPS >= 20), none=0.0, rare=np.arange(ROW_COUNT) < 3)
    )
    labels = np.where(frame["rare"], 1, LABELS)
    fit = sgdjax.minimize(LOGISTIC, (np.zeros(5), 0.0), (frame, labels))
    report = uncertainty(LOGISTIC, fit.params, (frame, labels))
    assert set(report.notes) == {"men", "women", "none", "rare", "intercept"}
    reference = sm.Logit(labels[3:], sm.add_constant(frame[["year", "men"]][3:])).fit(disp=False, cov_type="HC0")
    np.testing.assert_allclose(report.standard_error[0], [reference.bse["year"], *[np.inf] * 4], rtol=1e-2)
    assert "not determined by the data" in repr(report) and "women" in repr(fit)


def test_active_set_is_excluded_and_l2_is_included_in_the_hessian(x64):
    penalties = sgdjax.L1(np.array([0, 0, 9.0])), sgdjax.Box(upper=np.array([0.1, 9, 9])), sgdjax.L2(0.5)
    objective = Penalized(Penalized(Penalized(SQUARES, penalties[0]), penalties[1]), penalties[2])
    w = sgdjax.minimize(objective, np.zeros(3), (Z, Y)).params
    report = uncertainty(objective, w, (Z, Y))
    gradients = Z[:, 1] * (Z @ w - Y)
    assert report.notes == {"w[0]": "on a bound", "w[2]": "held at 0 by L1"} and "bias" in repr(report)
    expected = gradients.std() / ROW_COUNT**0.5 / (np.mean(Z[:, 1] ** 2) + 0.5)
    np.testing.assert_allclose(report.standard_error, [np.nan, expected, np.nan], rtol=1e-9)
    with pytest.raises(ValueError, match="not at a minimiser"):
        uncertainty(objective, np.array([0.1, w[1], 0]), (Z, Y - 5 * Z[:, 0]))


def test_multiclass_errors_match_statsmodels_mnlogit(x64):
    labels = np.digitize(Y, [-1, 1])
    reference = sm.MNLogit(labels, sm.add_constant(Z, prepend=False)).fit(disp=False)
    objective = Linear(lambda z, y: optax.softmax_cross_entropy_with_integer_labels(jnp.append(0, z), y))
    errors = uncertainty(
        objective, (reference.params[:3], reference.params[3]), (Z, labels), errors=Errors.LIKELIHOOD
    ).standard_error
    np.testing.assert_allclose(np.vstack(errors), reference.bse, rtol=1e-6)


def test_table_loss_matches_statsmodels_cox_regression(x64):
    times = RNG.exponential(np.exp(-SIGNAL))
    order = np.argsort(-times)
    reference = sm.PHReg(times, X[:, 1:]).fit()
    cox = sgdjax.TableLoss(lambda w, x: jnp.mean(jnp.log(jnp.cumsum(jnp.exp(x @ w))) - x @ w))
    fit = sgdjax.minimize(cox, np.zeros(3), X[order, 1:])
    assert fit.status is sgdjax.Status.CONVERGED
    np.testing.assert_allclose(
        [fit.params, uncertainty(cox, fit.params, X[order, 1:]).standard_error],
        [reference.params, reference.bse],
        rtol=1e-5,
    )


def test_batch_loss_standard_error_matches_the_closed_form(x64):
    objective = sgdjax.BatchLoss(lambda w, state, y, key: (jnp.mean((w - y) ** 2), (state, None)))
    assert uncertainty(objective, Y.mean(), Y).standard_error == pytest.approx(Y.std() / ROW_COUNT**0.5)


def test_batch_loss_that_is_not_a_mean_over_rows_is_rejected(x64):
    with pytest.raises(ValueError, match="mean of fixed losses"):
        uncertainty(sgdjax.BatchLoss(lambda w, state, y, key: ((w - y.mean()) ** 2, (state, None))), Y.mean(), Y)


def test_non_minimizers_nonsmooth_losses_and_oversized_models_are_rejected(x64):
    def compute_nonlinear_absolute_error(w, y):
        return jnp.abs(jnp.exp(w) - y)

    for loss, params, data, message in [
        (SQUARES, np.linalg.lstsq(Z, Y)[0] + 0.3, (Z, Y), "not at a minimiser"),
        (LOGISTIC, np.full(3, 5.0), (Z, LABELS), "not at a minimiser"),
        (lambda w, y: -((w - y) ** 2), Y.mean(), Y, "saddle or a maximum"),
        (Linear(lambda z, y: jnp.abs(z - y)), np.zeros(3), (Z, Y), "kink"),
        (compute_nonlinear_absolute_error, np.log(np.median(Y[1:] + 9)), Y[1:] + 9, "kink|not at a minimiser"),
        (lambda w, y: jnp.abs(w - y) + 0.1 * (w - y) ** 2, np.median(Y[1:]), Y[1:], "kink"),
        (lambda w, y: jnp.sum(w**2), np.zeros(5000), Y, "past the limit"),
    ]:
        with pytest.raises(ValueError, match=message):
            uncertainty(loss, params, data)


def test_traced_interval_is_nan_away_from_the_minimizer(x64):
    traced = jax.vmap(lambda w: uncertainty(lambda w, y: (w - y) ** 2, w, Y))(Y.mean() + np.array([0, 1.0]))
    np.testing.assert_allclose(
        traced.interval()[1] - traced.params, [1.959964 * Y.std() / ROW_COUNT**0.5, np.nan], rtol=1e-5
    )


def test_errors_of_a_table_loss_reuse_the_programs_of_its_fit(compilations):
    def compute_loss(w, table):
        return jnp.mean((w[table[0]] - table[1]) ** 2) / 2

    data = np.arange(300) % 3, np.random.default_rng(0).normal(size=300)
    params = sgdjax.minimize(sgdjax.TableLoss(compute_loss), np.zeros(3), data).params
    compilations.clear()
    report = sgdjax.uncertainty(sgdjax.TableLoss(compute_loss), params, data)
    assert not compilations
    np.testing.assert_allclose(report.standard_error, np.full(3, 100**-0.5))
