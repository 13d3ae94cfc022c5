"""Float32 derivatives of Auto's solution, against closed forms and finite differences of exact solutions."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from problems import KEY, A, half_square, regression
from scipy import optimize
from sklearn import datasets

import sgdjax
from sgdjax import L2, Penalized

pytestmark = pytest.mark.slow
SQUARES = sgdjax.Linear(optax.l2_loss)


def fit_params(objective, start, data):
    return sgdjax.minimize(objective, start, data, key=KEY).params


def assert_within_one_percent(actual, expected):
    assert np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected)


def test_second_derivative_in_l2_strength_matches_closed_form():
    def fit_shrunk_mean(strength):
        return fit_params(Penalized(half_square, L2(strength)), 0.0, A)  # 3 / (1 + strength)

    assert jax.jit(jax.hessian(fit_shrunk_mean))(1.0) == pytest.approx(0.75, rel=1e-4)


def test_ridge_derivative_on_unscaled_columns_matches_closed_form():
    x, y = datasets.load_breast_cancer(return_X_y=True)
    matrix = x.T @ x / len(y) + 0.01 * np.eye(30)
    compute_derivative = jax.jit(
        jax.jacrev(lambda strength: fit_params(Penalized(SQUARES, L2(strength)), np.zeros(30), (x, 1.0 * y)))
    )
    assert_within_one_percent(
        compute_derivative(0.01), -np.linalg.solve(matrix, np.linalg.solve(matrix, x.T @ y / len(y)))
    )


X, Y = regression(40)
X = X * [1, 30, 0.1] + [0, 100, 0]


def solve_in_ball(radius):
    def solve_ridge(s):
        return np.linalg.solve(X.T @ X + s * np.eye(3), X.T @ Y)

    return solve_ridge(optimize.brentq(lambda s: np.linalg.norm(solve_ridge(s)) - radius, 0, 1e6, xtol=1e-14))


@pytest.mark.parametrize(
    ("constraint", "solve_exactly"),
    [
        (sgdjax.Ball, solve_in_ball),
        (lambda r: sgdjax.Box(-r, r), lambda r: optimize.lsq_linear(X, Y, (-r, r), "bvls").x),
    ],
    ids=["Ball", "Box"],
)
def test_derivative_in_active_constraint_radius_matches_finite_difference(constraint, solve_exactly):
    actual = jax.jit(
        jax.jacfwd(lambda radius: fit_params(Penalized(SQUARES, constraint(radius)), np.zeros(3), (X, Y)))
    )(4.0)
    assert_within_one_percent(actual, (solve_exactly(4 + 1e-4) - solve_exactly(4 - 1e-4)) / 2e-4)


def test_prediction_derivative_with_collinear_columns_matches_projection():
    x = np.c_[X, 2 * X[:, 0]]
    actual = jax.jit(jax.jacrev(lambda shift: x @ fit_params(SQUARES, jnp.zeros(4), (x, Y + shift))))(0.0)
    assert_within_one_percent(actual, X @ np.linalg.lstsq(X, np.ones(40))[0])
