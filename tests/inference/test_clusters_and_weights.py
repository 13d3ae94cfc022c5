import numpy as np
import optax
import pandas as pd
import pytest
import statsmodels.api as sm

import sgdjax

SQUARES = sgdjax.Linear(optax.l2_loss)
LOGISTIC = sgdjax.Linear(optax.sigmoid_binary_cross_entropy)
RNG = np.random.default_rng(0)
GROUPS = np.repeat(np.arange(20), 10)
X = np.c_[RNG.normal(size=20)[GROUPS] + 0.1 * RNG.normal(size=200), np.ones(200)]
Y = X[:, 0] + RNG.normal(size=20)[GROUPS]


def test_clusters_of_weight_zero_are_not_counted():
    mask = GROUPS % 4 == 1
    expected = sm.OLS(Y[mask], X[mask]).fit(cov_type="cluster", cov_kwds={"groups": GROUPS[mask]}, use_t=True)
    report = sgdjax.uncertainty(SQUARES, expected.params, (X, Y, mask), clusters=GROUPS.astype(str))
    np.testing.assert_allclose(np.transpose(report.interval()), expected.conf_int(), rtol=1e-3)
    assert report.clusters == 5
    with pytest.raises(ValueError, match="only one label"):
        sgdjax.uncertainty(SQUARES, expected.params, (X, Y, GROUPS == 1), clusters=GROUPS)


def test_cluster_labels_in_another_order_are_rejected():
    with pytest.raises(ValueError, match="clusters has the same index labels"):
        sgdjax.uncertainty(SQUARES, np.zeros(2), (pd.DataFrame(X), Y), clusters=pd.Series(GROUPS)[::-1])


@pytest.mark.parametrize(
    "clusters",
    [
        [None if group == 3 else str(group) for group in GROUPS],
        [np.nan if group == 3 else str(group) for group in GROUPS],
        pd.Series(GROUPS, dtype="string").mask(GROUPS == 3),
        pd.Series(GROUPS, dtype="category").mask(GROUPS == 3),
        pd.Series(pd.to_datetime(GROUPS, unit="D")).mask(GROUPS == 3),
        np.ma.masked_equal(GROUPS, 3),
    ],
    ids=["None", "NaN", "NA", "category", "NaT", "masked"],
)
def test_missing_cluster_label_is_rejected(clusters):
    with pytest.raises(ValueError, match="missing label at row 30"):
        sgdjax.uncertainty(SQUARES, np.zeros(2), (X, Y), clusters=clusters)


@pytest.mark.parametrize("is_stream", [False, True])
def test_likelihood_errors_count_a_weight_as_observations(is_stream):
    rng = np.random.default_rng(1)
    data = X, rng.integers(0, 2, 200).astype(float), rng.integers(0, 50, 200)
    expected = sm.GLM(data[1], X, sm.families.Binomial(), freq_weights=data[2]).fit()
    source = sgdjax.Stream(lambda _: [data]) if is_stream else data
    report = sgdjax.uncertainty(LOGISTIC, expected.params, source, errors=sgdjax.Errors.LIKELIHOOD)
    np.testing.assert_allclose(report.standard_error, expected.bse, rtol=1e-4)
