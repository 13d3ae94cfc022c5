"""Per-parameter strengths and bounds, and custom penalties defined by a proximal operator."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from problems import KEY, regression, squares
from scipy import optimize
from sklearn import linear_model

import sgdjax
from sgdjax import L1, L2, SAGA, SGD, SVRG, Auto, Box, GradientNorm, Linear, Penalized, Prox, Status

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.slow]
DATA = X, Y = regression()
SQUARES = Linear(optax.l2_loss)
STRENGTHS = np.array([0.05, 5.0, 0.3])
CUSTOM_L1 = Prox(
    lambda p, step_size: jax.tree.map(lambda w: w - jnp.clip(w, -0.3 * step_size, 0.3 * step_size), p),
    lambda p: 0.3 * jnp.abs(p[0]).sum(),
)


def solve_to_convergence(objective, method, x=X, start=(np.zeros(3), 0.0)):
    options = {} if method == Auto() else dict(epochs=3000, stop=GradientNorm(1e-9))
    batch = dict(batch_size=23) if isinstance(method, SGD) else {}
    fit = sgdjax.minimize(objective, start, (x, Y), method, key=KEY, **options, **batch)
    assert fit.status is Status.CONVERGED
    return np.hstack(jax.tree.leaves(fit.params))


@pytest.mark.parametrize(
    ("method", "convert_matrix"),
    [(Auto(), np.asarray), (SAGA(), scipy.sparse.csr_array), (SGD(0.3), scipy.sparse.csr_array)],
)
def test_per_weight_l1_strengths_match_a_lasso_on_scaled_columns(method, convert_matrix):
    reference = linear_model.Lasso(1.0, tol=1e-14).fit(X / STRENGTHS, Y)
    actual = solve_to_convergence(Penalized(SQUARES, L1(STRENGTHS)), method, convert_matrix(X))
    np.testing.assert_allclose(actual, [*reference.coef_ / STRENGTHS, reference.intercept_], atol=1e-7)


def test_bias_is_penalized_only_if_it_is_specified():
    unpenalized_loss = sgdjax.evaluate(SQUARES, (np.ones(3), 2.0), DATA)

    def evaluate_penalty(penalty):
        return sgdjax.evaluate(Penalized(SQUARES, penalty), (np.ones(3), 2.0), DATA) - unpenalized_loss

    assert [
        evaluate_penalty(L2(1.0)),
        evaluate_penalty(L2((None, 1.0))),
        evaluate_penalty(L2((STRENGTHS, 3.0))),
    ] == pytest.approx([1.5, 2, 8.675])
    assert [evaluate_penalty(Box(upper=1.5)), evaluate_penalty(Box(upper=(None, 1.5)))] == [0, np.inf]


def test_box_may_bound_a_subset_of_parameters():
    def compute_loss(p, row):
        return squares(jnp.stack([p["a"], p["inner"]["b"], p["inner"]["c"]]), row)

    unconstrained = np.linalg.lstsq(X, Y)[0]
    box = Box({"inner": {"c": unconstrained[2] + 0.5}}, {"a": unconstrained[0] - 0.5, "inner": None})
    expected = optimize.lsq_linear(
        X, Y, ([-np.inf, -np.inf, unconstrained[2] + 0.5], [unconstrained[0] - 0.5, np.inf, np.inf]), "bvls"
    ).x
    start = {"a": 0.0, "inner": {"b": 0.0, "c": 0.0}}
    np.testing.assert_allclose(
        solve_to_convergence(Penalized(compute_loss, box), Auto(), start=start), expected, rtol=1e-8
    )
    with pytest.raises(ValueError, match=r"has the entries \['d'\] where params\[inner\] has \['b', 'c'\]"):
        sgdjax.evaluate(Penalized(compute_loss, Box({"inner": {"d": 0.0}})), start, DATA)


@pytest.mark.parametrize(
    ("method", "convert_matrix"), [(SGD(0.3), np.asarray), (SAGA(), scipy.sparse.csr_array), (SVRG(), np.asarray)]
)
def test_prox_with_l2_is_an_elastic_net(method, convert_matrix):
    reference = linear_model.ElasticNet(0.6, tol=1e-14).fit(X, Y)
    objective = Penalized(Penalized(SQUARES, CUSTOM_L1), L2(0.3))
    np.testing.assert_allclose(
        solve_to_convergence(objective, method, convert_matrix(X)), [*reference.coef_, reference.intercept_], atol=1e-7
    )

    def evaluate_objective(objective):
        return sgdjax.evaluate(objective, (np.ones(3), 1.0), DATA)

    assert evaluate_objective(objective) == pytest.approx(
        evaluate_objective(Penalized(SQUARES, sgdjax.ElasticNet(0.3, 0.3)))
    )


def test_distant_projection_is_not_divergence_and_is_differentiable():
    def compute_solution(lower_bound):
        objective = Penalized(lambda w, y: (w - y) ** 2, Prox(lambda w, _: jnp.maximum(w, lower_bound)))
        return sgdjax.minimize(objective, 0.0, np.zeros(4), SGD(0.1), key=KEY, steps=9).params

    assert (compute_solution(1e3), compute_solution(2e3), jax.grad(compute_solution)(1e3)) == (1e3, 2e3, 1)


@pytest.mark.parametrize(
    ("objective", "method", "message"),
    [
        (Penalized(SQUARES, CUSTOM_L1), Auto(), "Use SAGA"),
        (Penalized(SQUARES, CUSTOM_L1), optax.adam(0.1), "wrong point"),
        (Penalized(Penalized(SQUARES, CUSTOM_L1), Box(0.0)), SGD(0.1), "only with an L2 of one strength"),
        (Penalized(Penalized(SQUARES, CUSTOM_L1), L2(STRENGTHS)), SGD(0.1), "only with an L2 of one strength"),
        (Penalized(SQUARES, Prox(lambda p, _: p[0][:2])), SGD(0.1), "must return the shapes"),
        (Penalized(SQUARES, L1(np.ones(4))), SGD(0.1), "structure and shapes of params"),
    ],
)
def test_invalid_penalty_configuration_is_rejected(objective, method, message):
    with pytest.raises(ValueError, match=message):
        sgdjax.minimize(objective, (np.zeros(3), 0.0), DATA, method, key=KEY, steps=1)
