import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from problems import KEY, P_OPTIMUM, A, P, assert_mean, half_square, keys, regression, replay_sgd, squares
from scipy import optimize, stats

import sgdjax
from sgdjax import SGD, InverseTime, Record, Shuffle, WithReplacement, theory

START = np.zeros(2)
START_ERROR = 709 / 289
MIN_EIGENVALUE = (9 - np.sqrt(13)) / 4
MAX_EIGENVALUE = (9 + np.sqrt(13)) / 4


@pytest.fixture(scope="module")
def constants():
    return theory.constants(squares, START, P, radius=2.0)


def test_least_squares_constants_match_the_closed_form(constants):
    np.testing.assert_allclose(
        [constants.m, constants.L, constants.L_max, constants.sigma2],
        [MIN_EIGENVALUE, MAX_EIGENVALUE, 10, 724 / 289],
        rtol=1e-12,
    )
    assert pytest.approx(134.9866, abs=1e-4) == constants.M
    np.testing.assert_allclose(constants.optimum, P_OPTIMUM, rtol=1e-12)
    assert constants.exact == {"m", "L", "L_max", "sigma2", "M"}
    assert not jax.config.jax_enable_x64


def test_constants_of_logistic_regression_are_local():
    x, y = regression(50)
    y = (y > 0).astype(float)
    loss = sgdjax.Penalized(lambda w, row: optax.sigmoid_binary_cross_entropy(row[0] @ w, row[1]), sgdjax.L2(0.1))
    actual = theory.constants(loss, np.zeros(3), (x, y), radius=5.0)

    def compute_row_gradients(w):
        return x * (1 / (1 + np.exp(-x @ w)) - y)[:, None] + 0.1 * w

    optimum = optimize.fsolve(lambda w: compute_row_gradients(w).mean(0), np.zeros(3), xtol=1e-12)
    curvatures = np.linalg.eigvalsh(x.T @ x / 200) + 0.1
    expected = [
        *curvatures[[0, -1]],
        (x**2).sum(1).max() / 4 + 0.1,
        (compute_row_gradients(optimum) ** 2).sum(1).mean(),
    ]
    np.testing.assert_allclose([actual.m, actual.L, actual.L_max, actual.sigma2], expected, rtol=1e-9)
    assert not actual.exact
    assert "local estimate" in repr(actual)


def test_matrix_free_constants_match_the_closed_form():
    scales = np.concatenate([[0.5], np.linspace(1, 2, 99_998), [7.0]])
    actual = theory.constants(lambda w, y: jnp.sum(scales * (w - y) ** 2) / 2, np.zeros(100_000), A)
    np.testing.assert_allclose(
        [actual.m, actual.L, actual.L_max, actual.sigma2], [0.5, 7, 7, 3.5 * scales @ scales], rtol=1e-6
    )


def test_minibatch_variance_matches_the_closed_form():
    def compute_variance(**options):
        return theory.minibatch_variance(squares, START, P, **options)

    actual = [compute_variance(), compute_variance(batch_size=2), compute_variance(batch_size=2, sampler=Shuffle())]
    np.testing.assert_allclose(actual, [27 / 4, 27 / 8, 9 / 4])


def test_averaging_limit_matches_the_reference_value():
    assert theory.averaging_limit(squares, START, P) == pytest.approx(0.370876785479, rel=1e-11)


def test_expected_error_matches_reference_values():
    errors = theory.expected_error(squares, START, P, 0.05, steps=1000)
    np.testing.assert_allclose(errors[[1, 10, 1000]], [2.11519896194, 0.61189125996, 0.0280397721331], rtol=1e-10)


def test_expected_error_rejects_dependent_batches():
    with pytest.raises(ValueError, match="independent batches"):
        theory.expected_error(squares, START, P, 0.05, steps=1000, batch_size=2, sampler=Shuffle())


def test_full_batch_expected_error_matches_gradient_descent():
    descent = replay_sgd(START, P, [slice(None)] * 10, 0.05)
    actual = theory.expected_error(squares, START, P, 0.05, steps=1000, batch_size=4, sampler=Shuffle())
    np.testing.assert_allclose(actual[:11], np.sum((descent - P_OPTIMUM) ** 2, 1), rtol=1e-10)


def test_bounds_require_global_constants(x64):
    rng = np.random.default_rng(0)
    loss = sgdjax.Linear(optax.sigmoid_binary_cross_entropy)
    start = np.full(2, 20.0)
    x, y = data = rng.standard_normal((200, 2)), rng.integers(0, 2, 200)
    measured = theory.constants(loss, start, data, radius=100.0)
    for bound, arguments in {
        theory.gradient_descent_bound: (9, 1.0),
        theory.gradient_descent_error_bound: (9, 1.0),
        theory.theorem_bound: (9,),
        theory.shifted_bound: (9, 1.0),
        theory.noise_floor: (1e-3,),
        theory.constant_step_bound: (9, 1.0, 1e-3),
        theory.reshuffling_bound: (9, 1.0, 1e-9),
        theory.nonconvex_bound: (9, 1.0, InverseTime(1e6, 1e9), 1.0, 1.0),
    }.items():
        with pytest.raises(ValueError, match=r"dataclasses.replace\(c, m="):
            bound(measured, *arguments)
    measured = dataclasses.replace(measured, m=0.0, L=np.linalg.norm(x, 2) ** 2 / (4 * len(y)))
    final_params = sgdjax.minimize(loss, start, data, SGD(1 / measured.L), key=KEY, steps=20, batch_size=200).params
    gap = sgdjax.evaluate(loss, final_params, data) - sgdjax.evaluate(loss, measured.optimum, data)
    assert 0 < gap <= theory.gradient_descent_bound(measured, 20, np.sum((start - measured.optimum) ** 2))


def test_bounds_lie_above_exact_errors(constants):
    k = np.arange(1001)

    def compute_errors(step_size):
        return theory.expected_error(squares, START, P, step_size, steps=1000)

    shifted = compute_errors(theory.shifted_schedule(constants, shift=40 / MIN_EIGENVALUE))
    bound = theory.shifted_bound(constants, k, START_ERROR, shift=40 / MIN_EIGENVALUE)
    np.testing.assert_allclose([shifted[-1], bound[-1]], [7.66164586033e-4, 0.0123727151052], rtol=1e-10)
    assert (shifted <= bound * (1 + 1e-12)).all()
    assert (compute_errors(0.05) <= theory.constant_step_bound(constants, k, START_ERROR, 0.05)).all()


def test_noise_floor_matches_the_closed_form(constants):
    assert theory.noise_floor(constants, 0.05) == pytest.approx(0.1 * 724 / 289 / MIN_EIGENVALUE)


def simulate_squared_errors(objective, method, record_steps, **options):
    record = Record(lambda w: jnp.sum((w - P_OPTIMUM) ** 2), at=record_steps)

    def run_minimize(key):
        return sgdjax.minimize(objective, START, P, method, key=key, steps=max(record_steps), record=record, **options)

    return sgdjax.sweep(lambda key: run_minimize(key).history.values, key=keys(1000))


def test_theorem_holds_with_slope_minus_one(constants):
    k = theory.log_steps(3000, 20)
    ball = sgdjax.Penalized(squares, sgdjax.Ball(2.0))
    errors = simulate_squared_errors(ball, SGD(theory.theorem_schedule(constants)), k, sampler=WithReplacement())
    assert (theory.mean_band(errors).upper < theory.theorem_bound(constants, k)).all()
    rate = theory.fit_rate(k[-6:], errors[:, -6:])
    assert abs(rate.slope + 1) < 4 * rate.standard_error < 0.15


def test_reshuffling_bound_holds(constants):
    epochs = np.array([1, 10, 100, 500])
    assert (
        simulate_squared_errors(squares, SGD(0.015), 4 * epochs).mean(0)
        < theory.reshuffling_bound(constants, epochs, START_ERROR, 0.015)
    ).all()


def test_descent_bounds_hold(constants, x64):
    def run_minimize(method):
        return sgdjax.minimize(squares, START, P, method, key=KEY, steps=20, batch_size=4, record=Record(lambda w: w))

    iterates = run_minimize(SGD(1 / constants.L)).history.values
    k = np.arange(1, 21)
    assert (
        ((iterates @ P[0].T - P[1]) ** 2).mean(1) - 27 / 68 <= theory.gradient_descent_bound(constants, k, START_ERROR)
    ).all()
    errors = ((iterates - P_OPTIMUM) ** 2).sum(1)
    assert (errors <= theory.gradient_descent_error_bound(constants, k, START_ERROR)).all()
    assert ((run_minimize(optax.sgd(*theory.heavy_ball(constants))).params - P_OPTIMUM) ** 2).sum() < 1e-9 * errors[-1]


def test_descent_on_huber_is_sublinear(x64):
    def compute_loss(w, y):
        return optax.huber_loss(w, y, delta=1 / 21)

    final_params = sgdjax.minimize(compute_loss, 1.0, np.zeros(1), SGD(1.0), key=KEY, steps=10).params
    assert compute_loss(final_params, 0.0) == pytest.approx(1 / 42)


def test_nonconvex_bound_holds():
    known_constants = theory.Constants(1, 1, 1, 3.5, rows=4)
    schedule = InverseTime(2.0, 2.0)
    k = np.arange(201)
    gaps = theory.expected_error(half_square, 0.0, A, schedule, steps=200) / 2
    assert (gaps <= theory.nonconvex_bound(known_constants, k, 4.5, schedule, m0=3.5, m1=1.0) + 1e-12).all()


def test_first_step_attains_the_theorem_bound():
    loss = sgdjax.Penalized(lambda w, s: w**2 / 2 + s * 2 / np.pi * jnp.sin(np.pi * w / 2), sgdjax.Box(-1.0, 1.0))
    first_iterate = sgdjax.minimize(loss, 0.0, np.array([1.0, -1]), SGD(InverseTime(1.0)), key=KEY, steps=1).params
    assert first_iterate**2 == pytest.approx(theory.theorem_bound(theory.Constants(1, 1, 1, 1, rows=2, M=1), 1))


def test_expected_smoothness_limits_the_step_size():
    weights = np.array([5.0] + [0] * 9)

    def compute_loss(w, a):
        return a * w**2

    np.testing.assert_allclose(theory.expected_error(compute_loss, 1.0, weights, 0.5, steps=2), [1, 2.5, 6.25])
    with pytest.raises(ValueError, match=r"at most 1/\(2Λ\) = 0.05"):
        theory.noise_floor(theory.constants(compute_loss, 1.0, weights), 0.5)


def test_violated_hypotheses_are_rejected(constants):
    singular_constants = theory.constants(lambda w, y: (w[0] + w[1] - y) ** 2, START, A, radius=9.0)
    for call, message in [
        (lambda: theory.theorem_bound(singular_constants, 1), "strongly convex"),
        (lambda: theory.shifted_schedule(singular_constants), "strongly convex"),
        (lambda: theory.theorem_bound(dataclasses.replace(constants, M=None), 1), "radius"),
        (lambda: theory.theorem_bound(theory.constants(squares, START, P, radius=1.0), 1), "contains the minimiser"),
        (lambda: theory.theorem_bound(constants, 0), "k ≥ 1"),
        (lambda: theory.shifted_bound(constants, 1, 1.0, shift=3.0), "shift must be"),
        (lambda: theory.quadratic_iterations(2.0, 0.6, 1e-6), "Start closer"),
        (lambda: theory.constants(sgdjax.Penalized(squares, sgdjax.L1(1.0)), START, P), "smooth"),
        (lambda: theory.expected_error(lambda w, y: optax.huber_loss(w, y), 0.0, A, 0.1, steps=1), "quadratic"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_linear_iterations_returns_the_minimum_count():
    for ratio, target in [(0.5, 0.25), (0.9, 1e-6), (0.3, 2.0)]:
        assert theory.linear_iterations(ratio, 1.0, target) == next(n for n in range(999) if ratio**n < target)


def test_quadratic_iterations_returns_the_minimum_count():
    for target in (1e-6, 2.0**-16, 0.4):
        assert theory.quadratic_iterations(1.0, 0.5, target) == next(n for n in range(9) if 0.5 ** (2**n) < target)


@pytest.mark.parametrize("run_count", [2, 5, 3000])
def test_mean_band_matches_the_student_t_interval(run_count):
    values = np.random.default_rng(0).normal(size=(run_count, 2))
    expected = stats.t.interval(0.99, run_count - 1, values.mean(0), stats.sem(values))
    np.testing.assert_allclose(theory.mean_band(values, level=0.99)[1:], expected, rtol=1e-5)


def test_rate_uncertainty_allows_for_correlated_steps():
    rng = np.random.default_rng(0)
    k = np.arange(10, 200)
    fits = [theory.fit_rate(k, (rng.normal(size=(100, 200)).cumsum(1)[:, k - 1] / k) ** 2) for _ in range(200)]
    assert_mean([fit.slope for fit in fits], -1)
    assert np.mean([fit.standard_error for fit in fits]) == pytest.approx(np.std([fit.slope for fit in fits]), rel=0.2)


def test_check_unbiased_detects_a_scaled_gradient():
    def create_estimator(scale):
        return lambda w, key: (
            scale * jax.grad(squares)(w, jax.tree.map(lambda x: jnp.asarray(x)[jax.random.randint(key, (), 0, 4)], P))
        )

    assert theory.check_unbiased(create_estimator(1.0), squares, START, P, key=KEY) is None
    counterexample = theory.check_unbiased(create_estimator(1.1), squares, START, P, key=KEY)
    assert counterexample.found / counterexample.limit == pytest.approx(1.1, abs=0.05)


def test_curvature_checks_find_one_direction_among_many():
    scales = np.concatenate([[0.5], np.linspace(1, 2, 998), [3.0]])
    problem = lambda w, y: jnp.sum(scales * (w - y) ** 2) / 2, np.zeros(1000), A
    options = dict(key=KEY, trials=3)
    assert theory.check_smoothness(*problem, 3.0, **options) is None
    assert theory.check_strong_convexity(*problem, 0.5, **options) is None
    w, z = theory.check_smoothness(*problem, 2.99, **options).points
    assert np.linalg.norm(scales * (z - w)) > 2.99 * np.linalg.norm(z - w)
    w, z = theory.check_strong_convexity(*problem, 0.51, **options).points
    assert scales @ (z - w) ** 2 < 0.51 * (z - w) @ (z - w)
