"""Results compared with values known in closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from problems import KEY, P_OPTIMUM, A, P, assert_mean, half_square, keys, squares

import sgdjax
from sgdjax import SGD, InverseTime, Record, Shuffle, WithReplacement

pytestmark = pytest.mark.usefixtures("x64")
MIN_EIGENVALUE = (9 - np.sqrt(13)) / 4


def simulate_squared_errors(problem, method, record_steps, run_count=4000, sampler=WithReplacement(), batch_size=1):
    loss, start, data, optimum = (half_square, 0.0, A, 3) if problem == "A" else (squares, np.zeros(2), P, P_OPTIMUM)
    record = Record(lambda w: jnp.sum((w - optimum) ** 2), at=record_steps)
    options = dict(steps=max(record_steps), sampler=sampler, batch_size=batch_size, record=record)
    return jax.vmap(lambda key: sgdjax.minimize(loss, start, data, method, key=key, **options).history.values)(
        keys(run_count)
    ).T


@pytest.mark.parametrize(
    ("problem", "method", "expected"),
    [
        ("A", SGD(InverseTime(1.0)), {10: 0.35}),
        ("A", SGD(0.1), {10: 1.256004718101, 300: 7 / 38}),
        ("A", optax.sgd(0.1, momentum=0.9), {300: 133 / 74}),
        ("P", SGD(0.05), {1: 2.11519896194, 10: 0.61189125996, 1000: 0.0280397721331}),
        ("P", SGD(InverseTime(2 / MIN_EIGENVALUE, offset=1 + 40 / MIN_EIGENVALUE)), {1000: 7.66164586033e-4}),
        ("P", sgdjax.Averaged(SGD(InverseTime(0.2, power=0.6))), {1000: 0.81987e-3}),
    ],
)
def test_mean_squared_error_with_replacement_matches_the_closed_form(problem, method, expected):
    for errors, value in zip(simulate_squared_errors(problem, method, list(expected)), expected.values(), strict=True):
        assert_mean(errors, value)


def test_reshuffled_running_mean_error_matches_the_closed_form():
    errors_at_step_5, errors_at_step_6, errors_at_step_8 = simulate_squared_errors(
        "A", SGD(InverseTime(1.0)), [5, 6, 8], sampler=Shuffle()
    )
    assert_mean(errors_at_step_5, 0.14)
    assert_mean(errors_at_step_6, 7 / 54)
    assert errors_at_step_8.max() < 1e-28


@pytest.mark.parametrize(("sampler", "variance"), [(WithReplacement(), 27 / 8), (Shuffle(), 9 / 4)])
def test_minibatch_variance_matches_the_closed_form(sampler, variance):
    def run_one_step(key):
        return sgdjax.minimize(
            squares, np.zeros(2), P, SGD(1.0), key=key, steps=1, batch_size=2, sampler=sampler
        ).state.params

    assert_mean(np.sum((-jax.vmap(run_one_step)(keys(4000)) - np.array([[-1.5, -2]])) ** 2, axis=1), variance)


def test_full_batch_adam_matches_reference_iterates():
    fit = sgdjax.minimize(half_square, 0.0, A, optax.adam(0.1), key=KEY, steps=3, record=Record(lambda w: w))
    np.testing.assert_allclose(fit.history.values, [0.0999999996667, 0.199897292249, 0.299618476042], rtol=1e-11)


def test_nemirovski_example_matches_the_closed_form():
    record = Record(lambda w: w, at=[10, 1000])
    fit = sgdjax.minimize(
        lambda w, _: w**2 / 10, 1.0, np.zeros(1), SGD(InverseTime(1.0)), key=KEY, steps=1000, record=record
    )
    np.testing.assert_allclose(fit.history.values, [0.537678389248, 0.215737966410], rtol=1e-11)


@pytest.mark.parametrize(("kappa", "peak"), [(20, 92378), (50, 63205303218876)])
def test_transient_growth_is_not_reported_as_divergence(kappa, peak):
    method = SGD(InverseTime(1.0))
    record = Record(jnp.abs, every=1)
    fit = sgdjax.minimize(
        lambda w, k: k * w**2 / 2, 1.0, np.array([float(kappa)]), method, key=KEY, steps=60, record=record
    )
    assert fit.history.values.max() == pytest.approx(peak, rel=1e-12)
    assert fit.status is sgdjax.Status.COMPLETED


def test_evaluate_matches_the_closed_form():
    objective = sgdjax.LeastSquares(lambda w, x: x @ w)
    assert sgdjax.evaluate(objective, P_OPTIMUM, P) == pytest.approx(27 / 68)
    assert sgdjax.evaluate(squares, np.zeros(2), P) == pytest.approx(9 / 4)


def test_gradient_of_evaluate_matches_the_closed_form():
    np.testing.assert_allclose(jax.grad(lambda w: sgdjax.evaluate(squares, w, P))(jnp.zeros(2)), [-1.5, -2])


def test_least_squares_sums_over_outputs():
    residuals = np.array([[1.0, 2], [3, 4]])
    assert sgdjax.evaluate(sgdjax.LeastSquares(lambda w, x: w * x), 0.0, (residuals, residuals)) == 15
