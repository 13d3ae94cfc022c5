import pickle

import jax
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.sparse
from sklearn import datasets, linear_model
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import sgdjax
from sgdjax.estimators import Classifier, Regressor

pytestmark = pytest.mark.slow
WINE_X, WINE_Y = datasets.load_wine(return_X_y=True, as_frame=True)
WINE_LABELS = pd.Series(np.array(["barolo", "grignolino", "barbera"])[WINE_Y])
DIABETES_X, DIABETES_Y = datasets.load_diabetes(return_X_y=True, scaled=False)


@parametrize_with_checks([Regressor(), Classifier()])
def test_estimator_passes_scikit_learn_checks(estimator, check):
    check(estimator)


def test_defaults_on_raw_columns_equal_a_scaled_pipeline():
    reference = make_pipeline(StandardScaler(), linear_model.LogisticRegression(tol=1e-12, solver="newton-cholesky"))
    model = pickle.loads(pickle.dumps(Classifier(alpha=1 / len(WINE_X)).fit(WINE_X, WINE_LABELS)))
    np.testing.assert_allclose(
        model.predict_proba(WINE_X), reference.fit(WINE_X, WINE_LABELS).predict_proba(WINE_X), atol=1e-6
    )
    assert model.coef_.dtype == np.float64
    assert not jax.config.jax_enable_x64
    assert list(model.feature_names_in_) == list(WINE_X)


@pytest.mark.parametrize(
    "penalty", [dict(penalty="l1", alpha=5.0), dict(penalty=sgdjax.L1(5.0))], ids=["name", "value"]
)
def test_l1_regressor_matches_scikit_learn_lasso(penalty):
    reference = linear_model.Lasso(5.0, tol=1e-14, max_iter=10**5).fit(DIABETES_X, DIABETES_Y)
    np.testing.assert_allclose(Regressor(**penalty).fit(DIABETES_X, DIABETES_Y).coef_, reference.coef_, atol=1e-7)


def test_grid_search_over_a_pipeline_selects_the_smaller_alpha():
    pipeline = make_pipeline(SimpleImputer(), Regressor(optax.huber_loss, penalty="l2"))
    search = GridSearchCV(pipeline, {"regressor__alpha": [1e3, 1e-3]}, cv=3).fit(DIABETES_X, DIABETES_Y)
    assert search.best_params_ == {"regressor__alpha": 1e-3}
    assert search.best_score_ > 0.44


@pytest.mark.parametrize("is_sparse", [False, True])
def test_partial_fit_score_is_near_the_full_fit_score(is_sparse):
    rng = np.random.default_rng(0)
    z = rng.normal(size=(20_000, 5))
    x = z if is_sparse else z * [1e-3, 1, 1, 10, 1e4] + [0, 0, 9, 2000, 0]
    y = z.sum(1) + rng.normal(size=20_000)
    convert_array = scipy.sparse.csr_array if is_sparse else np.asarray
    regressor = Regressor(random_state=0)
    classifier = Classifier(random_state=0)
    for rows in np.arange(20_000).reshape(40, -1):
        regressor.partial_fit(convert_array(x[rows]), y[rows])
        classifier.partial_fit(convert_array(x[rows]), y[rows] > 0, classes=[False, True])
    assert regressor.score(x, y) > linear_model.LinearRegression().fit(z, y).score(z, y) - 0.005
    assert classifier.score(x, y > 0) > linear_model.LogisticRegression().fit(z, y > 0).score(z, y > 0) - 0.005


@pytest.mark.parametrize("method", [None, optax.adam(0.1)], ids=["default", "adam"])
@pytest.mark.parametrize("order", [1, -1])
def test_partial_fit_applies_sample_weights_across_calls(method, order):
    x = np.random.default_rng(0).normal(size=(4000, 1))
    model = Regressor(method=method, random_state=0)
    y = np.r_[x[:3000, 0], -x[3000:, 0]]
    weights = np.repeat([1, 1e-9], [3000, 1000])
    for rows in np.arange(4000)[::order].reshape(-1, 200):
        model.partial_fit(x[rows], y[rows], sample_weight=weights[rows])
    assert model.coef_[0] == pytest.approx(1, abs=0.1)


def test_partial_fit_of_single_rows_applies_class_weights():
    model = Classifier(class_weight={0: 1, 1: 9}, random_state=0)
    for index in range(200):
        model.partial_fit([[0.0]], [int(index % 10 == 0)], classes=[0, 1])
    assert abs(model.intercept_[0]) < 0.5  # the weighted log odds are 0, and the unweighted ones −2.2


def test_partial_fit_ignores_a_batch_of_weight_zero():
    model = Regressor(random_state=0).partial_fit(DIABETES_X, DIABETES_Y, sample_weight=np.zeros(len(DIABETES_Y)))
    expected = Regressor(random_state=0).partial_fit(DIABETES_X, DIABETES_Y).coef_
    model.partial_fit(DIABETES_X, DIABETES_Y).partial_fit(
        DIABETES_X, -DIABETES_Y, sample_weight=np.zeros(len(DIABETES_Y))
    )
    np.testing.assert_array_equal(model.coef_, expected)


def test_partial_fit_continues_from_fit():
    model = (
        Regressor(random_state=0).fit(DIABETES_X[:-2], DIABETES_Y[:-2]).partial_fit(DIABETES_X[-2:], DIABETES_Y[-2:])
    )
    expected = linear_model.LinearRegression().fit(DIABETES_X, DIABETES_Y).score(DIABETES_X, DIABETES_Y)
    assert model.score(DIABETES_X, DIABETES_Y) == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize("method_name", ["fit", "partial_fit"])
def test_float64_targets_are_not_rounded_to_the_dtype_of_x(method_name):
    x = np.random.default_rng(0).normal(size=(1000, 3)).astype(np.float32)
    model = getattr(Regressor(random_state=0), method_name)(x, 1.7e9 + x.astype(float) @ [1, 2, 3])
    np.testing.assert_allclose(model.coef_, [1, 2, 3], rtol=0.01)
