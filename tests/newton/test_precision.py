"""Eager calls compute in float64 while JAX's x64 is off, and float32 runs never report a false minimiser."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from problems import KEY
from scipy import optimize

import sgdjax
from sgdjax import ConvergenceWarning, LeastSquares, Linear, Status

SQUARES = Linear(optax.l2_loss)
VALUES = np.array([1.0, 2, 3, 6]) + 1e-9


def compute_square(w, y):
    return (w - y) ** 2


def create_quadratic_trend(seed=0):
    rng = np.random.default_rng(seed)
    year = rng.integers(2015, 2024, 200).astype(float)
    y = (year - 2019) / 3 + ((year - 2019) / 3) ** 2 + 0.3 * rng.normal(size=200)
    return (np.c_[year, year**2], y), np.polyfit(year - 2019, y, 2)[0]


def predict_magnitude(w, date, xp=jnp):
    phase = 2 * np.pi * (date - 2458000.0) / 0.5668
    return w[0] + w[1] * xp.sin(phase) + w[2] * xp.cos(phase)


def create_light_curve():
    rng = np.random.default_rng(0)
    dates = 2458000.0 + rng.uniform(0, 1000, 400)
    return dates, predict_magnitude([7.6, 0.4, 0.1], dates, np) + rng.normal(0, 0.02, 400)


@pytest.mark.parametrize("is_stream", [False, True])
def test_analysis_of_julian_dates_matches_scipy(is_stream):
    dates, y = create_light_curve()
    objective = LeastSquares(predict_magnitude)
    data = sgdjax.Stream(lambda _: [(dates, y)]) if is_stream else (dates, y)
    expected, covariance = optimize.curve_fit(lambda date, *w: predict_magnitude(w, date, np), dates, y, [7, 1, 1])
    params = sgdjax.minimize(objective, np.array([7.0, 1, 1]), data).params
    np.testing.assert_allclose(params, expected, rtol=1e-6)
    np.testing.assert_allclose(sgdjax.uncertainty(objective, params, data).covariance, covariance, rtol=1e-3)
    expected_loss = np.mean((predict_magnitude(params, dates, np) - y) ** 2)
    assert sgdjax.evaluate(objective, params, data) == pytest.approx(expected_loss, rel=1e-9)
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("start", [[7.0, 1, 1], [0.0, 0, 0]], ids=["near", "zeros"])
def test_float32_method_rejects_julian_dates_only_if_the_loss_is_sensitive(start, is_stream):
    dates, y = create_light_curve()
    data = sgdjax.Stream(lambda _: [(dates, y)]) if is_stream else (dates, y)

    def fit_with_adam(model):
        return sgdjax.minimize(LeastSquares(model), np.array(start), data, optax.adam(0.01), key=KEY, steps=1)

    with pytest.raises(ValueError, match=r"Rounding data\[0\] to float32"):
        fit_with_adam(predict_magnitude)
    assert fit_with_adam(lambda w, date: w[0] + w[1] * (date - 2458500) / 500).state.step == 1


@pytest.mark.parametrize(
    ("start", "expected_type", "dtype"),
    [
        (0.0, np.float64, np.float64),
        (np.zeros(1), np.ndarray, np.float64),
        (np.zeros(1, np.float32), jax.Array, np.float32),
        (jnp.zeros(1), jax.Array, np.float32),
        (jnp.zeros(1, jnp.bfloat16), jax.Array, jnp.bfloat16),
    ],
    ids=["float", "NumPy float64", "NumPy float32", "JAX float32", "JAX bfloat16"],
)
def test_params_keep_type_and_dtype_of_start(start, expected_type, dtype):
    fit = sgdjax.minimize(compute_square, start, VALUES)
    for result in (fit, sgdjax.resume(compute_square, fit.state, VALUES)):
        assert (
            result.status is Status.CONVERGED
            and isinstance(result.params, expected_type)
            and result.params.dtype == dtype
        )
        np.testing.assert_allclose(np.float64(result.params), np.float64(dtype(VALUES.mean())), rtol=1e-14)


def test_float64_start_converges_on_nearly_collinear_columns():
    data, expected = create_quadratic_trend()
    fit = sgdjax.minimize(SQUARES, (np.zeros(2), 0.0), data)
    assert fit.status is Status.CONVERGED and fit.params[0][1] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("offset", [0, 1e3])
def test_solution_not_representable_in_float32_stalls(offset):
    (x, y), _ = create_quadratic_trend()
    with pytest.warns(ConvergenceWarning, match="rounding it to float32"):
        fit = sgdjax.minimize(SQUARES, (jnp.zeros(2), jnp.zeros(())), (x, y + offset))
    assert fit.status is Status.STALLED


@jax.jit
def fit_trend(data):
    return sgdjax.minimize(SQUARES, (jnp.zeros(2), 0.0), data)


@pytest.mark.slow
def test_traced_run_on_nearly_collinear_columns_is_correct_or_stalled():
    for seed in range(10):
        data, expected = create_quadratic_trend(seed)
        fit = fit_trend(data)
        assert fit.status == Status.STALLED or fit.params[0][1] == pytest.approx(expected, rel=0.05)


@pytest.mark.slow
def test_traced_run_on_exactly_collinear_columns_converges():
    (_, y), _ = create_quadratic_trend(seed=9)
    x = np.repeat([[1.0, 0], [0, 1]], 100, axis=0)  # collinear with the intercept
    fit = fit_trend((x, y))
    assert fit.status == Status.CONVERGED
    assert (x @ fit.params[0] + fit.params[1])[0] == pytest.approx(y[:100].mean(), rel=1e-5)


def test_float64_promotion_preserves_random_draws():
    expected = VALUES.mean() - float(jax.random.normal(KEY))
    fit = sgdjax.minimize(lambda w, y: (w + jax.random.normal(KEY) - y) ** 2, 0.0, VALUES)
    assert fit.params == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    "loss",
    [
        lambda w, y: jax.lax.scan(lambda total, _: (total + (w - y) ** 2, None), np.float32(0), length=2)[0],
        lambda w, y: (w.astype(jnp.float32) - y) ** 2,
    ],
    ids=["float32 carry", "cast"],
)
def test_loss_that_requires_float32_runs_in_float32(loss):
    fit = sgdjax.minimize(loss, 0.0, VALUES)
    assert fit.status is Status.CONVERGED and fit.params == pytest.approx(3, rel=1e-6)
    assert fit.history.batch_loss.dtype == np.float32


def test_callbacks_and_streams_use_callers_x64_setting():
    callback_dtypes = []
    stream = sgdjax.Stream(lambda _: (jax.random.normal(key, (5,)) for key in jax.random.split(KEY)))
    record = sgdjax.Record(callback=lambda _: callback_dtypes.append(jnp.zeros(1).dtype))
    fit = sgdjax.minimize(compute_square, 0.0, stream, record=record)
    assert set(callback_dtypes) == {np.dtype(np.float32)}
    assert fit.params == pytest.approx(np.mean(list(stream.fn(0)), dtype=float), rel=1e-12)


def compute_cosh(w, y):
    return jnp.cosh(w - y)


@pytest.mark.parametrize("start", [0.0, jnp.zeros(())], ids=["NumPy", "JAX"])
def test_resume_from_saved_state_is_bitwise_identical(start, tmp_path):
    options = dict(stop=sgdjax.Plateau(9), record=sgdjax.Record(lambda w: w, every=2))
    uninterrupted = sgdjax.minimize(compute_cosh, start, VALUES, **options)
    with pytest.warns(ConvergenceWarning, match="budget"):
        sgdjax.save(tmp_path / "state", sgdjax.minimize(compute_cosh, start, VALUES, steps=1, **options).state)
    state = sgdjax.restore(tmp_path / "state", sgdjax.minimize(compute_cosh, start, VALUES, steps=0, **options).state)
    chex.assert_trees_all_equal(sgdjax.resume(compute_cosh, state, VALUES, **options).state, uninterrupted.state)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sgdjax.ConvergenceWarning")
def test_state_is_interchangeable_between_eager_and_traced_runs(tmp_path):
    expected = np.log(np.exp(VALUES).sum() / np.exp(-VALUES).sum()) / 2
    stop = sgdjax.Plateau(9)

    def start_run(steps=1):
        return sgdjax.minimize(compute_cosh, 0.0, VALUES, steps=steps, stop=stop).state

    def continue_run(state):
        return sgdjax.resume(compute_cosh, state, VALUES, stop=stop).params

    eager = start_run()
    traced = jax.jit(start_run)()
    sgdjax.save(tmp_path / "traced", traced)
    restored = sgdjax.restore(tmp_path / "traced", start_run(0))
    results = (
        jax.jit(continue_run)(eager),
        jax.jit(lambda: continue_run(eager))(),
        continue_run(traced),
        continue_run(restored),
    )
    np.testing.assert_allclose(results, expected, rtol=1e-3)


@pytest.mark.parametrize("form", ["LeastSquares", "bare"])
def test_michaelis_menten_from_ones_matches_curve_fit(form):
    """The treated cells of R's Puromycin table (Treloar, 1974)."""
    concentration = np.repeat([0.02, 0.06, 0.11, 0.22, 0.56, 1.10], 2)
    rate = np.array([76.0, 47, 97, 107, 123, 139, 159, 152, 191, 201, 207, 200])

    def predict(w, x):
        return w[0] * x / (w[1] + x)

    objective = LeastSquares(predict) if form == "LeastSquares" else lambda w, row: (predict(w, row[0]) - row[1]) ** 2
    expected = optimize.curve_fit(lambda x, *w: predict(w, x), concentration, rate, [200, 0.1])[0]
    np.testing.assert_allclose(
        sgdjax.minimize(objective, np.ones(2), (concentration, rate)).params, expected, rtol=1e-4
    )


@pytest.mark.parametrize("seed", range(4))
def test_softmax_with_redundant_class_is_not_reported_as_saddle(seed):
    rng = np.random.default_rng(seed)
    data = rng.normal(size=(300, 2)) * [1, 15] + [4, 45], rng.integers(3, size=300)
    objective = Linear(optax.softmax_cross_entropy_with_integer_labels)
    params = sgdjax.minimize(objective, (np.zeros((2, 3)), np.zeros(3)), data).params
    assert len(sgdjax.uncertainty(objective, params, data, errors=sgdjax.Errors.LIKELIHOOD).notes) == 9


def test_plotted_curve_on_julian_dates_has_the_residuals_of_the_fit():
    data = create_light_curve()
    objective = LeastSquares(predict_magnitude)
    params = sgdjax.minimize(objective, np.array([7.0, 1, 1]), data).params
    residuals = sgdjax.plot.fitted_curve(objective, params, data)[1].lines[0].get_ydata()
    np.testing.assert_allclose(residuals, data[1] - predict_magnitude(params, data[0], np), atol=1e-6)


@pytest.mark.parametrize("row_count", [90, 20_000, 100_000])
def test_dataset_with_one_row_fewer_does_not_recompile(row_count, compilations):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, 8))
    y = 1.0 * rng.integers(2, size=row_count)
    objective = Linear(optax.sigmoid_binary_cross_entropy)
    sgdjax.minimize(objective, np.zeros(8), (x, y))
    compilations.clear()
    params = sgdjax.minimize(objective, np.zeros(8), (x[1:], y[1:])).params
    assert not compilations
    np.testing.assert_allclose((1 / (1 + np.exp(-x[1:] @ params)) - y[1:]) @ x[1:] / row_count, 0, atol=1e-6)
