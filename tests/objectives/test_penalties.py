import jax
import numpy as np
import optax
import pytest
from problems import KEY, batches, regression, squares, squares_gradient
from scipy import optimize

import sgdjax
from sgdjax import L1, L2, SGD, Ball, Box, ElasticNet, GradientNorm, Penalized, Status

pytestmark = pytest.mark.usefixtures("x64")
DATA = regression()
CENTER = np.array([1.0, 0, 0])


def apply_soft_threshold(w, t):
    return np.sign(w) * np.maximum(np.abs(w) - t, 0)


def project_onto_ball(w):
    return CENTER + (w - CENTER) / max(1, np.linalg.norm(w - CENTER) / 2)


PROX_CASES = {
    "l2": (Penalized(squares, L2(0.5)), lambda w, t: w / (1 + 0.5 * t)),
    "l1": (Penalized(squares, L1(2.5)), lambda w, t: apply_soft_threshold(w, 2.5 * t)),
    "elastic net": (
        Penalized(squares, ElasticNet(2.5, 0.5)),
        lambda w, t: apply_soft_threshold(w, 2.5 * t) / (1 + 0.5 * t),
    ),
    "box": (Penalized(squares, Box(np.array([1.5, 0, 0]), 2.5)), lambda w, t: np.clip(w, [1.5, 0, 0], 2.5)),
    "ball and l2": (
        Penalized(Penalized(squares, L2(0.1)), Ball(2.0, CENTER)),
        lambda w, t: project_onto_ball(w / (1 + 0.1 * t)),
    ),
    "masked": (
        Penalized(squares, L1(9.0), np.array([True, False, True])),
        lambda w, t: apply_soft_threshold(w, t * np.array([9, 0, 9])),
    ),
}


@pytest.mark.parametrize("name", PROX_CASES)
def test_proximal_steps_replay_and_reach_a_fixed_point(name):
    objective, prox = PROX_CASES[name]
    w = prox(np.zeros(3), 0)
    for rows in batches(23, 50):
        w = prox(w - 0.05 * squares_gradient(w, DATA, rows), 0.05)
    np.testing.assert_allclose(
        sgdjax.minimize(objective, np.zeros(3), DATA, SGD(0.05), key=KEY, steps=50).params, w, rtol=1e-11
    )

    fit = sgdjax.minimize(objective, w, DATA, SGD(0.2), key=KEY, steps=999, batch_size=23, stop=GradientNorm(1e-10))
    w = np.asarray(fit.params)
    assert fit.status is Status.CONVERGED
    np.testing.assert_allclose(prox(w - squares_gradient(w, DATA), 1), w, atol=1e-9)
    assert fit.history.batch_loss[-1] == pytest.approx(sgdjax.evaluate(objective, w, DATA))


def test_evaluate_includes_the_penalty():
    w = np.array([1.0, -2, 0])
    unpenalized_loss = float(sgdjax.evaluate(squares, np.array([1.0, -2, 0]), DATA))
    assert sgdjax.evaluate(Penalized(squares, ElasticNet(2.0, 4.0)), w, DATA) == pytest.approx(
        unpenalized_loss + 6 + 10
    )
    assert sgdjax.evaluate(Penalized(squares, Ball(3.0)), w, DATA) == unpenalized_loss


def test_evaluate_is_infinite_outside_the_feasible_set():
    w = np.array([1.0, -2, 0])
    assert sgdjax.evaluate(Penalized(squares, Box(0.0, np.inf)), w, DATA) == np.inf


def test_adam_with_l2_and_a_box_finds_the_constrained_ridge():
    x = np.vstack([DATA[0], np.sqrt(23 / 2) * np.eye(3)])
    y = np.append(DATA[1], np.zeros(3))
    objective = Penalized(Penalized(squares, L2(1.0)), Box(0.0, 1.5))
    fit = sgdjax.minimize(objective, np.zeros(3), DATA, optax.adam(0.05), key=KEY, steps=600)
    np.testing.assert_allclose(fit.params, optimize.lsq_linear(x, y, (0, 1.5), tol=1e-14).x, atol=1e-6)


@pytest.mark.slow
def test_strength_can_be_swept_and_differentiated():
    def solve_ridge(s):
        return sgdjax.minimize(
            Penalized(squares, L2(s)), np.zeros(3), DATA, SGD(0.2), key=KEY, steps=150, batch_size=23
        ).params

    hessian = 2 * DATA[0].T @ DATA[0] / 23 + np.eye(3)
    expected = np.linalg.solve(hessian, 2 * DATA[0].T @ DATA[1] / 23)
    np.testing.assert_allclose(sgdjax.sweep(solve_ridge, s=[0.5, 1.0])[1], expected)
    np.testing.assert_allclose(jax.jacrev(solve_ridge)(1.0), -np.linalg.solve(hessian, expected))


@pytest.mark.parametrize(
    ("objective", "method", "message"),
    [
        (Penalized(squares, L1(1.0)), optax.adam(0.1), "L1 or ElasticNet after this optax"),
        (Penalized(squares, Ball(1.0)), optax.adam(0.1), "Ball after"),
        (Penalized(squares, Box(0.0, 1.0)), optax.lbfgs(), "Box after"),
        (Penalized(squares, Box(1.0, 0.0)), SGD(0.1), "empty"),
        (Penalized(squares, Box(np.zeros(2), 1.0)), SGD(0.1), "shapes of params"),
        (Penalized(Penalized(squares, L1(1.0)), Ball(1.0)), SGD(0.1), "Ball combines only"),
    ],
)
def test_invalid_penalty_or_method_combination_is_rejected(objective, method, message):
    with pytest.raises(ValueError, match=message):
        sgdjax.minimize(objective, np.zeros(3), DATA, method, key=KEY, steps=1)
