import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from problems import KEY, A, half_square, regression, squares
from reference_problems.modes import minimize_in_mode
from scipy import optimize
from sklearn import datasets, linear_model

import sgdjax
from sgdjax import L2, ElasticNet, LeastSquares, Linear, Penalized, Status
from sgdjax._jax.staging import stage

pytestmark = pytest.mark.usefixtures("x64")
HALF_SQUARES = Linear(optax.l2_loss)


def fit_to_convergence(objective, start, data, **options):
    fit = sgdjax.minimize(objective, start, data, key=KEY, **options)
    assert fit.status is Status.CONVERGED
    return fit


def generate_badly_scaled_data(n=600, seed=0):
    """Returns (x, signal, rng). x has scales from 1e-3 to 1e5, collinear columns and a high-leverage row."""
    rng = np.random.default_rng(seed)
    z = rng.standard_normal((n, 3))
    x = np.c_[z * [1e-3, 1, 1e5] + [0, 50, 0], np.ones(n), np.full(n, 7.0)]
    x[0, 0] = 4e-2
    return np.c_[x, x[:, 1] + x[:, 2]], z @ [0.2, 1, -0.5], rng


@pytest.mark.parametrize(
    ("fn", "sample_targets"),
    [
        (optax.sigmoid_binary_cross_entropy, lambda z, rng: 1.0 * (z + rng.logistic(size=len(z)) > 0)),
        (lambda z, y: jnp.exp(z) - y * z, lambda z, rng: 1.0 * rng.poisson(np.exp(z + 3))),
        (optax.huber_loss, lambda z, rng: 1e3 + 100 * (z + rng.standard_t(2, len(z)))),
    ],
    ids=["logistic", "poisson", "huber"],
)
@pytest.mark.slow
def test_bare_loss_matches_scipy_on_badly_scaled_data(fn, sample_targets):
    x, signal, rng = generate_badly_scaled_data()
    y = sample_targets(signal, rng)
    basis = np.linalg.qr(x[:, :4])[0] * np.sqrt(len(y))
    oracle = optimize.minimize(
        jax.jit(jax.value_and_grad(lambda v: fn(basis @ v, y).mean())), np.zeros(4), jac=True, tol=1e-10
    )
    history = fit_to_convergence(lambda w, row: fn(row[0] @ w, row[1]), np.zeros(6), (x, y)).history
    assert history.batch_loss[-1] == pytest.approx(oracle.fun, rel=1e-10)
    assert history.batch_loss[history.passes <= 50][-1] == pytest.approx(oracle.fun, rel=1e-6)


def test_nonlinear_fit_from_distant_start_matches_scipy():
    t = np.linspace(0, 10, 40)

    def predict(b, t):
        return b[0] / (1 + jnp.exp(b[1] - b[2] * t))

    y = predict([700.0, 5.0, 0.9], t) + np.random.default_rng(0).normal(size=40)
    expected = optimize.least_squares(
        lambda b: predict(b, t) - y, [700, 5, 0.9], jax.jacfwd(lambda b: predict(b, t)), xtol=1e-15, ftol=1e-15
    ).x
    np.testing.assert_allclose(
        fit_to_convergence(LeastSquares(predict), np.array([10.0, 1, 0.1]), (t, y)).params, expected, rtol=1e-8
    )


def test_ill_conditioned_polynomial_matches_lstsq():
    x = np.linspace(3, 9, 60)[:, None] ** np.arange(11)
    y = np.sin(np.linspace(3, 9, 60) * 2)
    expected = np.linalg.lstsq(x / x.max(0), y, rcond=0)[0] / x.max(0)
    np.testing.assert_allclose(fit_to_convergence(HALF_SQUARES, np.zeros(11), (x, y)).params, expected, rtol=1e-5)


@pytest.mark.slow
def test_one_feature_elastic_net_matches_closed_form():
    line = np.array([-1.0, 0, 1])
    for method in (sgdjax.Auto(), sgdjax.SAGA()):
        objective = Penalized(HALF_SQUARES, ElasticNet(0.15, 0.35))
        stop = sgdjax.GradientNorm(1e-9)
        for seed in range(8):
            fit = sgdjax.minimize(
                objective, np.zeros(1), (line[:, None], line), method, key=jax.random.key(seed), epochs=500, stop=stop
            )
            assert (fit.status, fit.params[0]) == (Status.CONVERGED, pytest.approx(31 / 61))


@pytest.mark.slow
def test_ridge_started_at_unpenalized_minimiser_matches_closed_form():
    assert fit_to_convergence(Penalized(half_square, L2(1.0)), 1.0, np.ones(1)).params == pytest.approx(0.5)


@pytest.mark.slow
def test_unequal_row_weights_give_weighted_mean():
    data = np.ones((2, 1)), [0, 1], [1, 999]
    assert fit_to_convergence(HALF_SQUARES, np.zeros(1), data).params == pytest.approx(0.999)


@pytest.mark.slow
def test_elastic_net_matches_coordinate_descent():
    x, y = datasets.load_diabetes(return_X_y=True, scaled=False)

    def fit_elastic_net(l1, l2):
        return fit_to_convergence(Penalized(HALF_SQUARES, ElasticNet(l1, l2)), (np.zeros(10), 0.0), (x, y)).params

    for alpha, l1_ratio in [(20.0, 1.0), (40.0, 0.5)]:
        peer = linear_model.ElasticNet(alpha, l1_ratio=l1_ratio, tol=1e-14, max_iter=10**6).fit(x, y)
        w, bias = fit_elastic_net(alpha * l1_ratio, alpha * (1 - l1_ratio))
        assert (peer.coef_ == 0).any()
        np.testing.assert_allclose(np.append(w, bias), np.append(peer.coef_, peer.intercept_), rtol=1e-7)


@pytest.mark.slow
def test_wide_lasso_matches_coordinate_descent():
    x = np.random.default_rng(0).standard_normal((100, 9000))
    y = x[:, -5:] @ np.arange(1.0, 6) + 3
    peer = linear_model.Lasso(0.3, tol=1e-14, max_iter=10**5).fit(x, y)
    w, bias = fit_to_convergence(Penalized(HALF_SQUARES, sgdjax.L1(0.3)), (np.zeros(9000), 0.0), (x, y)).params
    np.testing.assert_array_equal(w == 0, peer.coef_ == 0)
    np.testing.assert_allclose(np.append(w, bias), np.append(peer.coef_, peer.intercept_), atol=1e-5)


@pytest.mark.slow
def test_box_on_badly_scaled_columns_matches_bvls():
    x, y = regression(40)
    x = x * [1, 1e3, 0.1]
    boxed = fit_to_convergence(Penalized(squares, sgdjax.Box(0.0, 5.0)), np.ones(3), (x, y)).params
    np.testing.assert_allclose(boxed, optimize.lsq_linear(x, y, (0, 5), "bvls").x, rtol=1e-8)


@pytest.mark.slow
def test_ball_on_badly_scaled_columns_matches_ridge_with_equal_norm():
    x, y = regression(40)
    x = x * [1, 1e3, 0.1]

    def solve_ridge(s):
        return np.linalg.solve(x.T @ x + s * np.eye(3), x.T @ y)

    expected = solve_ridge(optimize.brentq(lambda s: np.linalg.norm(solve_ridge(s)) - 4, 0, 1e6, xtol=1e-14))
    np.testing.assert_allclose(
        fit_to_convergence(Penalized(squares, sgdjax.Ball(4.0)), np.zeros(3), (x, y)).params, expected, rtol=1e-7
    )


@pytest.mark.slow
def test_softmax_on_sparse_rows_matches_scikit_learn():
    x, y = datasets.load_digits(return_X_y=True)
    x = scipy.sparse.csr_array(x / 16)
    objective = Penalized(Linear(optax.softmax_cross_entropy_with_integer_labels), L2(1 / len(y)))
    fit = fit_to_convergence(objective, (np.zeros((64, 10)), np.zeros(10)), (x, y))
    peer = linear_model.LogisticRegression(solver="newton-cg", tol=1e-10).fit(x, y)
    np.testing.assert_allclose(fit.params[0], peer.coef_.T, atol=1e-4)
    assert fit.history.passes[-1] < 60


@pytest.mark.slow
def test_sparse_ridge_with_200000_parameters_matches_dual_solution():
    d = 200_000
    rng = np.random.default_rng(0)
    x = scipy.sparse.random_array((100, d), density=1e-4, rng=rng)
    y = rng.normal(size=100)
    expected = x.T @ np.linalg.solve((x @ x.T).toarray() + np.eye(100), y)
    np.testing.assert_allclose(
        fit_to_convergence(Penalized(HALF_SQUARES, L2(0.01)), np.zeros(d), (x, y)).params, expected, atol=1e-6
    )


@pytest.mark.slow
def test_bare_loss_with_200000_parameters_converges_to_the_mean():
    d = 200_000
    scales = np.linspace(1, 3, d)
    np.testing.assert_allclose(
        fit_to_convergence(lambda w, y: jnp.mean(scales * (w - y) ** 2), np.zeros(d), A).params, 3, rtol=1e-5
    )


@pytest.mark.slow
def test_float32_loss_on_badly_scaled_columns_matches_lstsq():
    x, signal, rng = generate_badly_scaled_data()
    y = 1e4 * (signal + rng.normal(size=len(x)))
    w = minimize_in_mode("fallback", squares, np.zeros(4), (x[:, :4], y)).params
    assert np.sum((x[:, :4] @ w - y) ** 2) == pytest.approx(np.linalg.lstsq(x[:, :4], y)[1][0], rel=1e-6)


@pytest.mark.slow
def test_lasso_jvp_under_vmap_matches_soft_thresholding():
    x = np.sqrt(3) * np.eye(3)
    y = np.sqrt(3) * np.array([3.0, -2, 0.5])

    def fit_lasso(s):
        return sgdjax.minimize(Penalized(HALF_SQUARES, sgdjax.L1(s)), np.zeros(3), (x, y), key=KEY).params

    path, derivatives = jax.jit(jax.vmap(lambda s: jax.jvp(fit_lasso, (s,), (1.0,))))(np.array([1.0, 2.5]))
    np.testing.assert_allclose(path, [[2, -1, 0], [0.5, 0, 0]], rtol=1e-9)
    np.testing.assert_allclose(derivatives, [[-1, 1, 0], [-1, 0, 0]], atol=1e-9)


def test_batch_size_is_retained_without_changing_the_solution():
    x, y = regression(40)
    for loss in (squares, HALF_SQUARES):
        fit = fit_to_convergence(loss, np.zeros(3), (x, y), batch_size=7)
        np.testing.assert_allclose(fit.params, np.linalg.lstsq(x, y)[0], rtol=1e-12)
        assert sgdjax.resume(loss, fit.state, (x, y)).state.batching.batch_size == 7


def test_auto_rejects_draws():
    with pytest.raises(ValueError, match="Auto needs the whole data set"):
        sgdjax.minimize(half_square, 0.0, sgdjax.Draws(jax.random.normal), sgdjax.Auto(), key=KEY, steps=5)


def test_averaged_rejects_auto():
    with pytest.raises(ValueError, match="cannot wrap Auto"):
        sgdjax.Averaged(sgdjax.Auto())


def test_auto_rejects_complex_parameters():
    with pytest.raises(TypeError, match="real parameters"):
        sgdjax.minimize(lambda w, y: jnp.abs(w - y) ** 2, 0j, A, key=KEY)


@pytest.fixture
def float32(x64):
    with jax.enable_x64(False):
        yield


def generate_year_trend(row_count):
    rng = np.random.default_rng(0)
    year = rng.integers(2020, 2025, row_count) * 1.0
    return year, 7 * (year - 2022) + rng.normal(size=row_count)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "row_count", "extra_column_count"),
    [("bare", 1000, 0), ("bare", 30_000, 60), ("squares", 30_000, 60), ("linear", 6000, 300), ("linear", 3000, 1100)],
)
def test_float32_slope_of_offset_column_matches_lstsq(form, row_count, extra_column_count, float32):
    year, y = generate_year_trend(row_count)
    x = np.c_[year, np.ones(row_count), np.random.default_rng(1).normal(size=(row_count, extra_column_count))]
    forms = dict(bare=squares, squares=sgdjax.LeastSquares(lambda w, x: x @ w), linear=sgdjax.Linear(optax.l2_loss))
    fit = minimize_in_mode("fallback", forms[form], jnp.zeros(extra_column_count + 2), (x, y))
    assert fit.history.batch_loss.dtype == np.float32
    assert fit.params[0] == pytest.approx(np.linalg.lstsq(x, y)[0][0], rel=2e-3)


def compute_double_well_loss(w, y):
    return (w**2 - y) ** 2


@pytest.mark.slow
def test_auto_escapes_local_maximum():
    y = np.array([1.0, 2, 3, 10])
    assert abs(sgdjax.minimize(compute_double_well_loss, 0.0, y, key=KEY).params) == pytest.approx(2, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("lower", "upper", "expected"), [(0.0, 9.0, 2), (-1.0, 0.0, -1)])
def test_auto_escapes_local_maximum_on_a_bound(lower, upper, expected):
    objective = Penalized(compute_double_well_loss, sgdjax.Box(lower, upper))
    fit = sgdjax.minimize(objective, 0.0, np.array([1.0, 2, 3, 10]), key=KEY)
    assert fit.params == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_auto_escapes_saddle_of_matrix_factorization():
    t = np.linspace(0, 5, 20)
    target = np.outer(t, [1, 2]) + np.outer(np.sin(t), [3, -1])

    def compute_factorization_loss(w, row):
        return jnp.sum((w[0][row[0]] @ w[1] - row[1]) ** 2)

    data = np.arange(20), target
    fit = sgdjax.minimize(compute_factorization_loss, (np.zeros((20, 2)), np.zeros((2, 2))), data, key=KEY)
    assert sgdjax.evaluate(compute_factorization_loss, fit.params, data) < 1e-6


@pytest.mark.slow
def test_resume_on_changed_problem_finds_new_minimiser(float32):
    y = np.array([1.0, 2, 3, 6])

    def compute_loss(w, y):
        return (w - y) ** 2 / 2

    def create_ridge(strength):
        return sgdjax.Penalized(compute_loss, sgdjax.L2(strength))

    state = sgdjax.minimize(create_ridge(0.0), 0.0, y, key=KEY).state
    assert sgdjax.resume(create_ridge(0.0), state, y + 10).params == pytest.approx(13)
    assert sgdjax.resume(create_ridge(0.0), state, y + 0.01).params == pytest.approx(3.01)
    assert sgdjax.resume(create_ridge(2.0), state, y).params == pytest.approx(1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sgdjax.ConvergenceWarning")
def test_resume_on_same_problem_is_bitwise_identical_in_float32(float32):
    year, y = generate_year_trend(40_000)

    def compute_loss(w, row):
        return optax.huber_loss(w[0] + w[1] * row[0], row[1])

    data = (year, y)
    uninterrupted = sgdjax.minimize(compute_loss, np.zeros(2), data, key=KEY)
    for split_epoch in range(1, int(uninterrupted.state.step)):
        interrupted = sgdjax.minimize(compute_loss, np.zeros(2), data, key=KEY, epochs=split_epoch)
        chex.assert_trees_all_equal(sgdjax.resume(compute_loss, interrupted.state, data).state, uninterrupted.state)


LEAF_LOSSES = {
    "stacked": lambda w, x: (jnp.stack(w) @ x[:40] - x[40]) ** 2,
    "summed": lambda w, x: (sum(a * x[i] for i, a in enumerate(w)) - x[40]) ** 2,
    "mixed": lambda w, x: (
        sum(jax.nn.softplus(a * (i % 3) - x[i] * w[0]) + jnp.where(x[i] > 0, a, -w[-i]) ** 2 for i, a in enumerate(w))
        + jnp.concatenate([a[None] for a in w[5:]])[3]
    ),
}


@pytest.mark.parametrize("name", LEAF_LOSSES)
def test_vectorize_leaves_shrinks_jaxpr_and_preserves_gradient(name):
    w, x = np.random.default_rng(0).normal(size=(2, 41))
    vectorized = stage(LEAF_LOSSES[name], list(w[:40]), x).vectorize_leaves()
    assert len(vectorized.code.jaxpr.eqns) < (200 if name == "mixed" else 40)
    actual = jax.value_and_grad(lambda w: vectorized(w, x))(w[:40])
    chex.assert_trees_all_close(actual, jax.value_and_grad(lambda w: LEAF_LOSSES[name](list(w), x))(w[:40]), rtol=1e-12)


@pytest.mark.slow
def test_box_on_many_leaves_matches_nnls():
    x = np.random.default_rng(0).normal(size=(90, 41))
    actual = fit_to_convergence(Penalized(LEAF_LOSSES["summed"], sgdjax.Box(0.0, 9.0)), [0.0] * 40, x).params
    np.testing.assert_allclose(actual, optimize.nnls(x[:, :40], x[:, 40])[0], atol=1e-9)


def compute_scanned_loss(w, row):
    state = jax.lax.scan(lambda y, _: (y + jnp.sin(y * w[:40]) @ w[40:] / 150, None), row[0], length=150)[0]
    return (state - row[1]) ** 2


def compute_convolution_loss(w, row):
    hidden = jax.lax.conv(row[0][None, None], w[0], (1, 1), "SAME")[0]
    return (jnp.tanh(hidden).mean((1, 2)) @ w[1] - row[1]) ** 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "start", "shape", "target_dtype"),
    [
        (Linear(optax.softmax_cross_entropy_with_integer_labels), np.zeros((20, 1000)), (5000, 20), int),
        (compute_scanned_loss, np.ones(80), (1500,), float),
        (compute_convolution_loss, (np.ones((8, 1, 3, 3)), np.ones(8)), (2000, 28, 28), float),
    ],
    ids=["many classes", "long scan", "wide activations"],
)
def test_scratch_memory_is_below_500_megabytes(loss, start, shape, target_dtype, float32):
    run = jax.jit(lambda data: sgdjax.minimize(loss, start, data, key=KEY, epochs=10).params)
    program = run.lower((jnp.zeros(shape), jnp.zeros(shape[0], target_dtype))).compile()
    assert program.memory_analysis().temp_size_in_bytes < 5e8
