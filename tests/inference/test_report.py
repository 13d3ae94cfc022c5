import iminuit
import jax
import jax.numpy as jnp
import lmfit
import matplotlib.pyplot as plt
import numpy as np
import optax
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import optimize, special, stats

import sgdjax
import sgdjax.plot
from sgdjax import Box, Errors, LeastSquares, Linear, Penalized, compute_profile_interval

RNG = np.random.default_rng(0)
X = sm.add_constant(RNG.normal(size=(60, 2)))
Y = X @ [0.5, 0.3, 0.0] + RNG.normal(size=60)
WEIGHTS = RNG.integers(1, 4, 60).astype(float)
LABELS = 1.0 * (Y > 0.5)
TIMES = np.linspace(0, 4, 15)
SIGNAL = 3 * np.exp(-0.8 * TIMES) + 0.4 * RNG.normal(size=15)
REGRESSION = LeastSquares(lambda w, x: x @ w)
DECAY = LeastSquares(lambda w, t: w[0] * jnp.exp(-w[1] * t))
LOGISTIC = Linear(optax.sigmoid_binary_cross_entropy)


def fit_and_report(loss, start, data, **options):
    return sgdjax.uncertainty(loss, sgdjax.minimize(loss, start, data).params, data, **options)


def fit_decay_with_lmfit():
    minimizer = lmfit.Minimizer(lambda p: p["a"] * np.exp(-p["k"] * TIMES) - SIGNAL, lmfit.create_params(a=3.0, k=1.0))
    return minimizer, minimizer.leastsq(xtol=1e-12, ftol=1e-12)


@pytest.mark.parametrize("loss", [REGRESSION, Linear(optax.l2_loss)], ids=["least squares", "half squares"])
@pytest.mark.parametrize("weights", [(), (WEIGHTS,)], ids=["unweighted", "weighted"])
def test_residual_statistics_match_weighted_least_squares(loss, weights):
    report = fit_and_report(loss, np.zeros(3), (X, Y, *weights), errors=Errors.RESIDUAL)
    peer = sm.WLS(Y, X, *weights).fit()
    np.testing.assert_allclose(
        [*report.p_value, report.log_likelihood, report.aic, report.bic, report.reduced_chi_square],
        [*peer.pvalues, peer.llf, peer.aic, peer.bic, peer.scale],
        rtol=1e-5,
    )


def test_likelihood_statistics_match_a_glm_with_frequency_weights():
    report = fit_and_report(LOGISTIC, np.zeros(3), (X, LABELS, WEIGHTS), errors=Errors.LIKELIHOOD)
    peer = sm.GLM(LABELS, X, sm.families.Binomial(), freq_weights=WEIGHTS).fit(tol=1e-12)
    np.testing.assert_allclose(
        [*report.p_value, report.log_likelihood, report.aic, report.bic],
        [*peer.pvalues, peer.llf, peer.aic, peer.bic_llf],
        rtol=1e-5,
    )


def test_clustered_p_values_match_statsmodels():
    clusters = np.arange(60) // 5
    report = fit_and_report(REGRESSION, np.zeros(3), (X, Y), clusters=clusters)
    peer = sm.OLS(Y, X).fit(cov_type="cluster", cov_kwds=dict(groups=clusters), use_t=True)
    np.testing.assert_allclose(report.p_value, peer.pvalues, rtol=1e-5)
    assert np.isnan(report.aic) and "Robust errors assume no likelihood" in str(report)


@pytest.mark.slow
def test_statistics_under_jit_match_statsmodels():
    peer = sm.OLS(Y, X).fit()

    def compute_statistics(w):
        report = sgdjax.uncertainty(REGRESSION, w, (X, Y))
        return jnp.array([*report.p_value, report.aic, report.propagate_errors(jnp.sum).standard_error])

    expected = [*peer.pvalues, peer.aic, peer.cov_params().sum() ** 0.5]
    np.testing.assert_allclose(jax.jit(compute_statistics)(peer.params), expected, rtol=1e-3)


def test_penalised_fit_has_nan_statistics_and_a_note():
    report = fit_and_report(Penalized(REGRESSION, sgdjax.L2(0.1)), np.zeros(3), (X, Y))
    assert np.isnan([*report.p_value, report.log_likelihood, report.aic, report.bic, report.reduced_chi_square]).all()
    assert "penalised estimate" in str(report)


def test_parameter_with_equal_bounds_is_fixed_and_not_counted():
    box = Box(np.array([-np.inf, -np.inf, 0.2]), np.array([np.inf, np.inf, 0.2]))
    report = fit_and_report(Penalized(REGRESSION, box), np.zeros(3), (X, Y))
    assert report.notes == {"params[2]": "fixed"} and "penal" not in str(report)
    assert report.aic == pytest.approx(sm.OLS(Y - 0.2 * X[:, 2], X[:, :2]).fit().aic)


def test_column_names_label_a_plain_loss_and_are_escaped_in_html():
    table = pd.DataFrame(X, columns=["one", "<b>&", "$x$"])
    report = fit_and_report(lambda w, row: (row[0] @ w - row[1]) ** 2, np.zeros(3), (table, Y))
    assert report.names == list(table)
    assert "<td>&lt;b&gt;&amp;</td>" in report._repr_html_()


def test_column_names_do_not_label_unrelated_parameters():
    def compute_loss(w, row):
        return (w[0] + w[1] * row[0][2] + w[2] * row[0][1] - row[1]) ** 2

    report = fit_and_report(compute_loss, np.zeros(3), (pd.DataFrame(X, columns=list("abc")), Y))
    assert report.names == ["params[0]", "params[1]", "params[2]"]


def test_propagated_error_matches_the_delta_method():
    derived = fit_and_report(DECAY, np.ones(2), (TIMES, SIGNAL)).propagate_errors(lambda w: {"area": w[0] / w[1]})
    peer = fit_decay_with_lmfit()[1]
    a, k = peer.params.valuesdict().values()
    jacobian = np.array([1 / k, -a / k**2])
    error = np.sqrt(jacobian @ peer.covar @ jacobian)
    np.testing.assert_allclose(
        [derived.standard_error["area"], derived.interval()[1]["area"], derived.reduced_chi_square],
        [error, a / k + stats.t.ppf(0.975, 13) * error, peer.redchi],
        rtol=1e-4,
    )


def test_softmax_probabilities_have_finite_errors_although_the_logits_do_not():
    proportions = np.array([0.2, 0.3, 0.5])
    labels = np.repeat(np.arange(3), [20, 30, 50])
    report = fit_and_report(lambda z, y: -jax.nn.log_softmax(z)[y], np.zeros(3), labels, errors=Errors.LIKELIHOOD)
    assert np.isinf(report.propagate_errors(lambda z: z[0]).standard_error)
    expected = np.sqrt(proportions * (1 - proportions) / 100)
    np.testing.assert_allclose(report.propagate_errors(jax.nn.softmax).standard_error, expected, rtol=1e-5)


def test_prediction_band_and_error_bars_match_statsmodels():
    line = LeastSquares(lambda w, t: w[0] + w[1] * t)
    peer = sm.OLS(SIGNAL, sm.add_constant(TIMES)).fit()
    ax = sgdjax.plot.fitted_curve(line, peer.params, (TIMES, SIGNAL), prediction_band=True, error_bars=True)[0]
    vertices = ax.collections[1].get_paths()[0].vertices
    heights = vertices[vertices[:, 0] == 0, 1]
    expected = peer.get_prediction([1, 0]).conf_int(obs=True)[0]
    np.testing.assert_allclose([heights.min(), heights.max()], expected, rtol=1e-5)
    assert np.ptp(ax.collections[2].get_segments()[0][:, 1]) == pytest.approx(2 * peer.scale**0.5, rel=1e-5)
    plt.close(ax.figure)


def test_least_squares_profile_matches_lmfit():
    params = sgdjax.minimize(DECAY, np.ones(2), (TIMES, SIGNAL)).params
    intervals = lmfit.conf_interval(*fit_decay_with_lmfit(), sigmas=[0.95])
    expected = [[intervals[name][end][1] for name in "ak"] for end in (0, 2)]
    np.testing.assert_allclose(compute_profile_interval(DECAY, params, (TIMES, SIGNAL)), expected, rtol=1e-3)


def test_likelihood_profile_matches_minos():
    minuit = iminuit.Minuit(lambda w: np.sum(np.logaddexp(0, X @ w) - LABELS * (X @ w)), np.zeros(3))
    minuit.errordef = iminuit.Minuit.LIKELIHOOD
    minuit.tol = 1e-6
    minuit.migrad().minos(cl=0.95)
    params = sgdjax.minimize(LOGISTIC, np.zeros(3), (X, LABELS)).params
    expected = np.transpose([(error.lower, error.upper) for error in minuit.merrors.values()])
    np.testing.assert_allclose(compute_profile_interval(LOGISTIC, params, (X, LABELS)) - params, expected, rtol=3e-3)


def test_profile_ends_at_a_bound_that_comes_before_the_threshold():
    objective = Penalized(lambda w, y: (w - y) ** 2 / 2, Box(lower=0.0))
    lower, upper = compute_profile_interval(objective, 0.5, np.array([0.0, 1.0, 0.0, 1.0]))
    assert (lower, upper) == (0, pytest.approx(0.5 + stats.norm.ppf(0.975) / 2))


def test_profile_of_separated_classes_has_an_infinite_end():
    x = np.array([[-2.0], [-1.0], [1.0], [2.0]])
    lower, upper = compute_profile_interval(LOGISTIC, np.array([30.0]), (x, 1.0 * (x[:, 0] > 0)))
    threshold = stats.chi2.ppf(0.95, 1) / 2
    expected = optimize.brentq(lambda w: -special.log_expit(w * abs(x)).sum() - threshold, 0, 9)
    assert (lower[0], upper[0]) == (pytest.approx(expected, rel=1e-4), np.inf)


def test_profile_at_another_level_compiles_nothing(compilations):
    params = sgdjax.minimize(DECAY, np.ones(2), (TIMES, SIGNAL)).params
    compute_profile_interval(DECAY, params, (TIMES, SIGNAL))
    compilations.clear()
    compute_profile_interval(DECAY, params, (TIMES, SIGNAL), level=0.9)
    assert compilations == []


@pytest.mark.parametrize(
    ("loss", "message"), [(REGRESSION, "not at a minimiser"), (Penalized(REGRESSION, sgdjax.L1(0.1)), "no likelihood")]
)
def test_profile_rejects_a_penalty_and_a_point_that_is_no_minimiser(loss, message):
    with pytest.raises(ValueError, match=message):
        compute_profile_interval(loss, np.full(3, 5.0), (X, Y))
