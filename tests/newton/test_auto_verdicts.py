"""CONVERGED is reported only at a minimiser, and other statuses warn with the cause, in float64 and float32."""

import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from problems import KEY, A, half_square
from reference_problems import mgh, oracles
from reference_problems.generators import generate_case
from reference_problems.modes import MODES
from reference_problems.outcomes import Outcome, evaluate_case
from scipy import optimize

import sgdjax
from sgdjax import L2, Box, ConvergenceWarning, LeastSquares, Linear, Penalized, Status

pytestmark = pytest.mark.slow
Z = np.random.default_rng(7).standard_normal((3, 400))
SQUARES = Linear(optax.l2_loss)
LOGISTIC = Linear(optax.sigmoid_binary_cross_entropy)
ABSOLUTE = Linear(lambda z, y: jnp.abs(z - y))
TIMES = np.linspace(0, 5, 40)
DECAY = LeastSquares(lambda w, t: w[0] * jnp.exp(-w[1] * t) + w[2])
PRECISION_WARNING = re.compile(r"float32 (is|may be) too coarse.* Turn on float64 with .*jax_enable_x64")


@pytest.fixture(autouse=True, params=["eager", "fallback"])
def mode(request, monkeypatch):
    if request.param == "fallback":
        monkeypatch.setattr(sgdjax._jax.placement, "_FLOAT64_PLATFORMS", ())
    return request.param


fallback_mode_only = pytest.mark.parametrize("mode", ["fallback"], indirect=True)
eager_mode_only = pytest.mark.parametrize("mode", ["eager"], indirect=True)


def fit_to_convergence(objective, start, data, **options):
    fit = sgdjax.minimize(objective, start, data, key=KEY, **options)
    assert fit.status is Status.CONVERGED
    return np.asarray(fit.params, float)


def get_stall_warning(objective, start, data, **options):
    with pytest.warns(ConvergenceWarning) as caught:
        fit = sgdjax.minimize(objective, start, data, key=KEY, **options)
    message = str(caught[0].message)
    assert fit.status is Status.STALLED and "resume" not in message
    return message


@pytest.mark.parametrize(
    "kind",
    [
        "smooth Poisson Linear L1 300 8",
        "smooth Huber sparse Box 300 8",
        "smooth logistic bare Ball 300 8",
        "kinked quantile Linear 300 8",
        "kinked quantile Linear L1 300 8",
        "kinked hinge Linear 300 8",
        "kinked ε-insensitive Linear 300 8",
        "curve dose LeastSquares",
        "location_and_scale",
    ],
)
def test_generated_problem_matches_oracle(kind, mode):
    for seed in range(6):
        case = generate_case(kind, seed, MODES[mode])
        outcome, summary = evaluate_case(case, mode)
        assert outcome is Outcome.SOLVED, (seed, summary)


@pytest.mark.parametrize("kind", ["endless logistic Linear 300 8", "endless Poisson Linear 300 8"])
def test_generated_problem_without_minimiser_is_reported(kind, mode):
    for seed in range(6):
        _, summary = evaluate_case(generate_case(kind, seed, MODES[mode]), mode)
        assert "no finite minimiser along params[" in summary, (seed, summary)


def test_unbounded_loss_is_reported():
    assert "unbounded below" in get_stall_warning(lambda w, x: (w[0] - x) ** 2 - w[1], np.ones(2), Z[0])


def generate_separable_data():
    x = np.c_[Z[0], np.arange(400) < 3]
    return x, 1.0 * ((x[:, 1] == 1) | (Z[0] + Z[1] > 0))


def test_warning_names_separating_column():
    message = get_stall_warning(LOGISTIC, (np.zeros(2), 0.0), generate_separable_data())
    assert "no finite minimiser along params[0][1]:" in message


def test_l2_penalty_makes_separable_problem_converge():
    fit = sgdjax.minimize(Penalized(LOGISTIC, L2(1e-9)), (np.zeros(2), 0.0), generate_separable_data(), key=KEY)
    assert fit.status is Status.CONVERGED


def test_auto_escapes_plateau():
    y = 3 * np.exp(-0.7 * TIMES) + 1
    np.testing.assert_allclose(fit_to_convergence(DECAY, np.array([1, 1e4, 0.0]), (TIMES, y)), [3, 0.7, 1], rtol=1e-4)


def test_warning_names_parameter_on_plateau():
    # The loss on these targets is minimal in the limit of an infinite decay rate.
    assert "params[1] have no effect" in get_stall_warning(
        DECAY, np.array([1, 1e4, 0.0]), (TIMES, 1.0 * (TIMES == 0) - 0.1 * (TIMES[1] == TIMES))
    )


def test_only_used_parameters_change():
    actual = fit_to_convergence(lambda w, y: jnp.cosh(w[1] - y), np.array([1e12, 9.0, 0.0]), np.array([2.0, 4]))
    np.testing.assert_allclose(actual, [1e12, 3, 0], rtol=1e-6)


def test_small_term_is_minimised_despite_large_term():
    def compute_loss(w, y):
        return 1e10 * (w[0] - y) ** 2 + jnp.cosh(w[1] - 3)

    np.testing.assert_allclose(fit_to_convergence(compute_loss, np.zeros(2), Z[0]), [Z[0].mean(), 3], rtol=1e-3)


@fallback_mode_only
def test_insufficient_float32_precision_is_reported():
    x = np.c_[np.ones(400), 3e4 + np.round(3 * Z[1])]
    message = get_stall_warning(ABSOLUTE, np.zeros(2), (x, 100 * (x[:, 1] - 3e4) + Z[2]))
    assert PRECISION_WARNING.search(message), message


def test_warning_names_row_with_infinite_gradient():
    y = np.array([1.0, 2, 0, 4])
    assert "not finite at row 2" in get_stall_warning(lambda w, y: jnp.sqrt(w + y), 0.0, y)


def test_incorrect_gradient_is_reported():
    def compute_loss_with_wrong_gradient(w, y):
        return half_square(w, y) + 5 * (w - jax.lax.stop_gradient(w))

    assert "gradient may be wrong" in get_stall_warning(compute_loss_with_wrong_gradient, 1.0, A)


def test_nondifferentiable_point_is_reported():
    assert "The loss has a kink here" in get_stall_warning(
        lambda w, row: jnp.abs(row[0] @ w - row[1]), np.zeros(2), (Z[:2, :21].T, Z[2, :21])
    )


def compute_log_loss(w, y):
    return (jnp.log(w) - y) ** 2


def test_exhausted_budget_is_resumable():
    with pytest.warns(ConvergenceWarning, match=r"budget before converging.*sgdjax\.resume"):
        fit = sgdjax.minimize(compute_log_loss, 1e4, A, key=KEY, epochs=1)
    assert fit.status is Status.COMPLETED
    # Some trial steps of the resumed run have w < 0 and a NaN loss.
    assert sgdjax.resume(compute_log_loss, fit.state, A).params == pytest.approx(np.exp(3))


def test_nan_loss_at_start_raises_divergence_error():
    with pytest.raises(sgdjax.DivergenceError, match="starting parameters"):
        sgdjax.minimize(compute_log_loss, -1.0, A, key=KEY)


@eager_mode_only
def test_status_under_vmap_is_per_run():
    x = np.c_[Z[0], np.ones(400)]

    def get_status(y):
        return sgdjax.minimize(LOGISTIC, np.zeros(2), (x, y), key=KEY).status

    statuses = jax.jit(jax.vmap(get_status))(jnp.asarray([Z[0] + Z[1] > 0, Z[0] > 0], float))
    assert statuses.tolist() == [Status.CONVERGED, Status.STALLED]


@pytest.mark.parametrize("penalty", [Box(-1e7, 1e7), sgdjax.Ball(1e7), sgdjax.L1(1e-12)], ids=["Box", "Ball", "L1"])
def test_inactive_penalty_does_not_reduce_accuracy(penalty):
    years = 2005 + 8 * Z[1]
    x = years[:, None] ** np.arange(3)
    y = 0.05 * (years - 2005) ** 2 + Z[0]
    w = fit_to_convergence(Penalized(SQUARES, penalty), np.zeros(3), (x, y))
    assert np.sum((x @ w - y) ** 2) < 1.01 * np.linalg.lstsq(x / x[0], y)[1][0]


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_curve_fit_converges_at_extreme_target_scales(size):
    y = size * (3 * np.exp(-0.7 * TIMES) + 1)
    np.testing.assert_allclose(fit_to_convergence(DECAY, np.ones(3), (TIMES, y)), [3 * size, 0.7, size], rtol=1e-3)


def test_least_squares_escapes_saddle():
    model = LeastSquares(lambda w, x: w[0] * jnp.tanh(w[1] * x) + w[2])
    np.testing.assert_allclose(
        abs(fit_to_convergence(model, np.zeros(3), (Z[0], 2 * np.tanh(Z[0]) + 1))), [2, 1, 1], rtol=1e-3
    )


def test_auto_escapes_saddle_without_dense_hessian():
    row_indices = np.arange(3000)
    target = np.outer(np.sin(np.arange(3000)), [1, -2])

    def compute_factorization_loss(w, row):
        return jnp.sum((w[0][row[0]] * w[1] - row[1]) ** 2)

    fit = sgdjax.minimize(compute_factorization_loss, (np.zeros(3000), np.zeros(2)), (row_indices, target), key=KEY)
    assert fit.status is Status.CONVERGED and fit.history.batch_loss[-1] < 1e-10


def test_large_residual_problem_reaches_published_minimiser():
    i = np.arange(1.0, 11)  # Jennrich and Sampson, 1968
    model = LeastSquares(lambda w, i: jnp.exp(i * w[0]) + jnp.exp(i * w[1]))
    np.testing.assert_allclose(fit_to_convergence(model, np.array([0.3, 0.4]), (i, 2 + 2 * i)), 0.2578, rtol=1e-3)


@pytest.mark.parametrize("form", ["LeastSquares", "bare"])
def test_overflowing_sigmoid_matches_curve_fit(form):
    t = np.linspace(0, 300, 25)

    def predict(w, t, xp=jnp):
        return w[0] / (1 + xp.exp(-w[1] * (t - w[2])))

    y = predict([2, 0.05, 140], t, np) + 0.01 * Z[0, :25]
    expected = optimize.curve_fit(lambda t, *w: predict(w, t, np), t, y, [2, 0.05, 140])[0]
    objective = LeastSquares(predict) if form == "LeastSquares" else lambda w, row: (predict(w, row[0]) - row[1]) ** 2
    np.testing.assert_allclose(fit_to_convergence(objective, np.array([2, 1, 150.0]), (t, y)), expected, rtol=1e-3)


@pytest.mark.parametrize("outlier", [1e9, 1e20])
def test_median_regression_is_invariant_to_outlier_magnitude(outlier):
    x = np.c_[Z[0], np.ones(400)]
    y = 2 * Z[0] + Z[1]
    expected = oracles.solve_linear_program(x, np.r_[1e3, y[1:]], np.ones(400), 1, 1)

    def compute_loss(w):
        return (abs(x[1:] @ w - y[1:]).sum() - x[0] @ w) / 400  # omits the outlier's constant term

    assert compute_loss(fit_to_convergence(ABSOLUTE, np.zeros(2), (x, np.r_[outlier, y[1:]]))) == pytest.approx(
        compute_loss(expected), rel=1e-4
    )


def test_multiple_quantiles_match_linear_programs():
    x = np.c_[Z[0], np.ones(400)]
    y = 2 * Z[0] + Z[1]
    levels = np.array([0.11, 0.503, 0.907])
    pinball = Linear(lambda z, y: jnp.maximum(levels * (y - z), (levels - 1) * (y - z)).sum())
    expected = [oracles.solve_linear_program(x, y, np.ones(400), 1 - level, level) for level in levels]
    np.testing.assert_allclose(fit_to_convergence(pinball, np.zeros((2, 3)), (x, y)).T, expected, atol=5e-3)


@pytest.mark.parametrize("penalty", [sgdjax.Ball(100.0), Box(0.0, 10.0)], ids=["Ball", "Box"])
def test_constrained_product_escapes_zero(penalty):
    product = Penalized(LeastSquares(lambda w, t: w[0] * w[1] * w[2] * t), penalty)
    assert fit_to_convergence(product, np.zeros(3), (TIMES, 2 * TIMES)).prod() == pytest.approx(2, rel=1e-4)


def test_mixture_separates_identically_initialized_components():
    y = Z[0] + np.where(np.arange(400) % 2, 3, -3)

    def compute_log_density(y, mean, log_sd, odds):
        return jax.nn.log_sigmoid(odds) - log_sd - ((y - mean) / jnp.exp(log_sd)) ** 2 / 2

    def compute_mixture_loss(w, y):
        return -jnp.logaddexp(compute_log_density(y, w[0], w[2], w[4]), compute_log_density(y, w[1], w[3], -w[4]))

    np.testing.assert_allclose(
        np.sort(fit_to_convergence(compute_mixture_loss, np.zeros(5), y)[:2]),
        [y[::2].mean(), y[1::2].mean()],
        atol=0.05,
    )


def predict_peak(w, t):
    return w[0] * jnp.exp(-((t - w[1]) ** 2)) + w[2]


def generate_peak_data():
    t = 1000 + TIMES
    return t, 1 + 5 * np.exp(-((t - 1002) ** 2))


def test_underflowing_peak_is_reported_as_plateau():
    t, y = generate_peak_data()
    assert "params[0], params[1] have no effect" in get_stall_warning(
        LeastSquares(predict_peak), np.array([1.0, 0, 0]), (t, y)
    )


def test_parameter_multiplied_by_zero_is_not_a_plateau():
    t, y = generate_peak_data()
    actual = fit_to_convergence(
        LeastSquares(lambda w, t: predict_peak(w, t) + 0 * w[3]), np.array([1.0, 1001.5, 0, 7]), (t, y)
    )
    np.testing.assert_allclose(actual, [5, 1002, 1, 7], rtol=1e-4)


def test_warning_names_parameter_under_stop_gradient():
    def compute_loss(w, row):
        return (w[0] * row[0] + jax.lax.stop_gradient(w[1]) * row[1] - row[2]) ** 2

    assert "params[1] have no effect" in get_stall_warning(
        compute_loss, np.ones(2), (Z[0], Z[1], Z[0] + 3 * Z[1] + Z[2])
    )


@eager_mode_only
def test_fit_with_zero_dose_has_exact_derivative():
    doses = np.array([0, 1, 2, 4, 8.0])
    hill = LeastSquares(lambda w, x: w[0] / (1 + (x / w[1]) ** w[2]))

    def fit_hill_curve(amplitude):
        return sgdjax.minimize(hill, jnp.ones(3), (doses, amplitude / (1 + (doses / 3) ** 0.7)), key=KEY).params

    np.testing.assert_allclose(jax.jacrev(fit_hill_curve)(2.0), [1, 0, 0], atol=1e-3)


@pytest.mark.parametrize("strength", [1e-1, 1e-4])
def test_wide_lasso_satisfies_optimality_conditions(strength, x64):
    rng = np.random.default_rng(0)
    x = (rng.standard_normal((60, 700)) + rng.standard_normal((60, 1))) * rng.lognormal(0, 1, 700)
    y = x[:, :5].sum(1) + 3 + rng.standard_normal(60)
    fit = sgdjax.minimize(Penalized(SQUARES, sgdjax.L1(strength)), (np.zeros(700), 0.0), (x, y))
    w, bias = map(np.asarray, fit.params)
    scaled_gradient = x.T @ (y - x @ w - bias) / 60 / strength
    assert fit.status is Status.CONVERGED and np.count_nonzero(w) < 60 and np.abs(scaled_gradient).max() < 1 + 1e-5
    np.testing.assert_allclose(scaled_gradient[w != 0], np.sign(w[w != 0]), atol=1e-5)


@pytest.mark.parametrize(("seed", "mode"), [(2000, "eager"), (2000, "fallback"), (2004, "eager")], indirect=["mode"])
def test_single_separable_row_in_large_dataset_is_reported(seed, mode):
    outcome, summary = evaluate_case(generate_case("endless logistic Linear 20000 60", seed, MODES[mode]), mode)
    assert outcome is Outcome.NO_MINIMISER_REPORTED and "no finite minimiser along params[" in summary


@pytest.mark.parametrize("factor", [10, 100])
def test_bard_problem_converges_from_distant_start(factor):
    compute_residuals, start, min_sum_of_squares = mgh.PROBLEMS["Bard"]
    row_indices = np.arange(15)
    actual = fit_to_convergence(
        LeastSquares(lambda w, i: compute_residuals(w)[i]),
        factor * np.array(start, float),
        (row_indices, 0.0 * row_indices),
    )
    assert np.sum(compute_residuals(actual) ** 2) == pytest.approx(min_sum_of_squares, rel=1e-4)


def test_geodesic_acceleration_reduces_iterations_on_meyer_problem(monkeypatch, x64):
    compute_residuals, start, min_sum_of_squares = mgh.PROBLEMS["Meyer"]
    row_indices = np.arange(16)

    def count_iterations():
        objective = LeastSquares(lambda w, i: compute_residuals(w)[i])
        fit = sgdjax.minimize(objective, np.array(start, float), (row_indices, 0.0 * row_indices))
        assert fit.status is Status.CONVERGED
        assert np.sum(compute_residuals(fit.params) ** 2) == pytest.approx(min_sum_of_squares, rel=1e-5)
        return int(fit.state.step)

    accelerated_count = count_iterations()
    monkeypatch.setattr(sgdjax.newton.trust_region, "_MAX_ACCELERATION", 0.0)
    assert accelerated_count < count_iterations()


@fallback_mode_only
def test_degenerate_decay_is_solved_or_reports_insufficient_precision(mode):
    outcome, summary = evaluate_case(generate_case("curve decay bare", 2026, np.float32), mode)
    assert outcome is Outcome.SOLVED or PRECISION_WARNING.search(summary), summary


@pytest.mark.parametrize(
    ("name", "factor"), [("Meyer", 10), ("Osborne 1", 10), ("Osborne 1", 100), ("Brown almost-linear", 10)]
)
def test_distant_starts_converge_only_at_local_minima(name, factor):
    """The models degenerate to a constant, to two cancelling exponentials, and to a vanishing product."""
    compute_residuals, start, _ = mgh.PROBLEMS[name]
    row_indices = np.arange(len(compute_residuals(np.array(start, float))))
    objective = LeastSquares(lambda w, i: compute_residuals(w)[i])
    starts = factor * np.array(start) * np.random.default_rng(0).normal(1, 0.02, (6, len(start)))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        fits = [sgdjax.minimize(objective, w, (row_indices, 0.0 * row_indices)) for w in starts]
    solutions = [np.asarray(fit.params, float) for fit in fits if fit.status is Status.CONVERGED]
    assert solutions
    with jax.enable_x64(True):
        compiled = jax.jit(compute_residuals)
        for w in solutions:
            refined = optimize.least_squares(compiled, w, x_scale="jac", gtol=1e-14)
            assert 2 * refined.cost > 0.99 * np.sum(compiled(w) ** 2) - 1e-8


@fallback_mode_only
def test_amplitude_near_float32_overflow_reports_insufficient_precision():
    compute_residuals = mgh.PROBLEMS["Meyer"][0]
    row_indices = np.arange(16)
    start = np.array([3.4e33, 1.2855e5, -1974.0])
    message = get_stall_warning(
        LeastSquares(lambda w, i: compute_residuals(w)[i]), start, (row_indices, 0.0 * row_indices)
    )
    assert PRECISION_WARNING.search(message), message
