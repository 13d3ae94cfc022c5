"""Linear objectives, sparse rows, SAGA and SVRG."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from problems import KEY, batches, keys, regression, squares
from sklearn import linear_model

import sgdjax
from sgdjax import L2, SAGA, SGD, SVRG, ElasticNet, Linear, Penalized

pytestmark = pytest.mark.usefixtures("x64")
RNG = np.random.default_rng(0)
X = RNG.normal(size=(61, 40)) * (RNG.random((61, 40)) < 0.15) / 2
X[5], X[6], X[:, 7] = RNG.normal(size=40) / 4, 0, 0  # a long row, an empty row and an empty column
Y = X @ RNG.normal(size=40) + 1
WEIGHTS = RNG.integers(0, 4, 61)
SPARSE = scipy.sparse.csr_array(X)
OBJECTIVE = Linear(optax.l2_loss)
START = (np.full(40, 0.1), 0.0)


def replay_proximal_sgd(start, y, batch_size, step_count, schedule, l1, l2):
    w, bias = map(np.array, start)
    for k, rows in enumerate(batches(61, step_count, batch_size=batch_size)):
        output_gradients = ((X[rows] @ w + bias - y[rows]).T * WEIGHTS[rows]).T / WEIGHTS.mean() / len(rows)
        step_size = schedule(k)
        w = w - step_size * X[rows].T @ output_gradients
        bias = bias - step_size * output_gradients.sum(0)
        w = np.sign(w) * np.maximum(np.abs(w) - step_size * l1, 0) / (1 + step_size * l2)
    return w, bias


@pytest.mark.parametrize(
    ("x", "batch_size", "output_count", "l1", "l2"),
    [(X, 4, 2, 0.01, 0.1), (SPARSE, 1, 0, 0.003, 0), (SPARSE, 1, 0, 0, 3.0), (SPARSE, 4, 2, 0.01, 1.0)],
    ids=["dense", "sparse l1", "sparse strong l2", "sparse batches"],
)
@pytest.mark.slow
def test_sgd_matches_a_numpy_replay_with_weights_bias_outputs_and_penalty(x, batch_size, output_count, l1, l2):
    start, y = ((np.full((40, 2), 0.1), np.zeros(2)), np.c_[Y, -Y]) if output_count else (START, Y)
    penalty = ElasticNet(l1, l2) if l1 and l2 else sgdjax.L1(l1) if l1 else L2(l2)
    problem = (Penalized(OBJECTIVE, penalty), start, (x, y, WEIGHTS))
    method = SGD(sgdjax.InverseTime(0.3, power=0.1))
    fit = sgdjax.minimize(*problem, method, key=KEY, steps=3000, batch_size=batch_size)
    expected = replay_proximal_sgd(start, y, batch_size, 3000, lambda k: 0.3 / (k + 1) ** 0.1, l1, l2)
    for actual_leaf, expected_leaf in zip(fit.params, expected, strict=True):
        np.testing.assert_allclose(actual_leaf, expected_leaf, rtol=1e-8, atol=1e-13)
    if l1:
        np.testing.assert_array_equal(fit.params[0] == 0, expected[0] == 0)
    partial_fit = sgdjax.minimize(*problem, method, key=KEY, steps=1234, batch_size=batch_size)
    np.testing.assert_array_equal(
        sgdjax.resume(problem[0], partial_fit.state, problem[2], method, steps=1766).params[0], fit.params[0]
    )


def test_every_sparse_format_gives_the_dense_loss():
    coo = SPARSE.tocoo()
    with_duplicates = scipy.sparse.csr_array(
        (np.repeat(SPARSE.data / 2, 2), np.repeat(SPARSE.indices, 2), 2 * SPARSE.indptr), X.shape
    )
    expected = np.average((X @ START[0] - Y) ** 2 / 2, weights=WEIGHTS)
    for x in [
        *(coo.asformat(name) for name in ("coo", "csc", "lil", "dok", "bsr")),
        scipy.sparse.csr_matrix(X),
        with_duplicates,
    ]:
        assert sgdjax.evaluate(OBJECTIVE, START, (x, Y, WEIGHTS)) == pytest.approx(expected, rel=1e-13)
    assert with_duplicates.nnz == 2 * SPARSE.nnz


def create_adam(rate):
    return optax.adam(rate, eps_root=1e-12)  # With eps_root=0, the derivative is NaN at a zero gradient.


@pytest.mark.slow
@pytest.mark.parametrize("method", [SGD, SAGA, create_adam])
def test_sparse_run_supports_vmap_and_grad(method):
    objective = OBJECTIVE if method is create_adam else Penalized(OBJECTIVE, ElasticNet(1e-3, 0.1))

    def run_minimize(rate, key=KEY):
        return sgdjax.minimize(
            objective, START[0], (SPARSE, Y), method(rate), key=key, steps=9, batch_size=2
        ).params.sum()

    if method is SAGA:
        np.testing.assert_allclose(
            jax.vmap(lambda key: run_minimize(0.1, key))(keys(2)), [run_minimize(0.1, key) for key in keys(2)]
        )
    else:
        assert jax.jit(jax.grad(run_minimize))(0.1) == pytest.approx(
            float(run_minimize(0.1 + 1e-6) - run_minimize(0.1 - 1e-6)) / 2e-6, rel=1e-5
        )


@pytest.mark.parametrize(
    ("method", "x", "options"),
    [
        (SAGA(), X, {}),
        (SAGA(), SPARSE, {}),
        (SAGA(), SPARSE, dict(batch_size=8, sampler=sgdjax.WithReplacement())),
        (SVRG(), SPARSE, dict(batch_size=4)),
    ],
    ids=["saga", "sparse saga", "sparse saga with repeats", "svrg"],
)
@pytest.mark.slow
def test_default_step_size_converges_to_the_elastic_net_solution(method, x, options):
    reference = linear_model.ElasticNet(0.02, l1_ratio=0.5, tol=1e-14).fit(X, Y, WEIGHTS)
    objective = Penalized(OBJECTIVE, ElasticNet(0.01, 0.01))
    stop = sgdjax.GradientNorm(1e-11)
    fit = sgdjax.minimize(objective, START, (x, Y, WEIGHTS), method, key=KEY, epochs=5000, stop=stop, **options)
    assert fit.status is sgdjax.Status.CONVERGED
    np.testing.assert_allclose(fit.params[0], reference.coef_, rtol=1e-6)


def test_saga_with_repeated_rows_reaches_the_exact_optimum():
    data = regression(5, 2)
    fit = sgdjax.minimize(
        squares, np.zeros(2), data, SAGA(), key=KEY, steps=3000, batch_size=8, sampler=sgdjax.WithReplacement()
    )
    np.testing.assert_allclose(fit.params, np.linalg.lstsq(*data)[0], rtol=1e-12)


def test_default_step_size_converges_when_curvature_increases():
    x = np.random.default_rng(1).normal(size=(300, 2)) / 3
    y = np.random.default_rng(2).poisson(np.exp(4 + x @ [1, -1]))
    reference = linear_model.PoissonRegressor(alpha=0, solver="newton-cholesky", tol=1e-12).fit(x, y)
    fit = sgdjax.minimize(
        Linear(lambda z, y: jnp.exp(z) - y * z), (np.zeros(2), 0.0), (x, y), SAGA(), key=KEY, epochs=200
    )
    np.testing.assert_allclose(fit.params[0], reference.coef_, rtol=1e-7)


def test_saga_gradient_table_has_one_scalar_per_row_for_linear_and_is_rejected_when_too_large():
    data = jax.ShapeDtypeStruct((10**6, 1000), float), jax.ShapeDtypeStruct((10**6,), float)

    def trace_minimize(loss):
        return jax.eval_shape(
            lambda data: sgdjax.minimize(loss, np.zeros(1000), data, SAGA(0.1), key=KEY, epochs=1), data
        )

    assert trace_minimize(OBJECTIVE).state.method.table.shape == (10**6,)
    with pytest.raises(ValueError, match="Use SVRG"):
        trace_minimize(squares)


@pytest.mark.parametrize(
    ("start", "data", "message"),
    [
        (START, X, r"\(X, y\)"),
        (np.zeros(1), (Y, Y), r"x\[:, None\]"),
        (np.zeros(39), (SPARSE, Y), "40 columns"),
        ((np.zeros((40, 2)), 0.0), (X, Y), "40 columns"),
        (START, (SPARSE, Y[:9]), "61 rows but data.1. has 9"),
        (START, (X, Y, -WEIGHTS), "weights must be at least 0"),
        (START, (scipy.sparse.csr_array(np.where(X[5, 3] == X, np.nan, X)), Y), "row 5, column 3"),
    ],
)
def test_invalid_input_raises_a_specific_error(start, data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sgdjax.evaluate(OBJECTIVE, start, data)


@pytest.mark.slow
def test_saga_step_does_not_copy_the_gradient_table():
    def count_saga_copies(batch_size):
        def run_minimize(data):
            return sgdjax.minimize(
                Linear(optax.l2_loss), np.zeros(3), data, SAGA(0.1), key=KEY, steps=99, batch_size=batch_size
            )

        data = jax.ShapeDtypeStruct((99_998, 3), "float32"), jax.ShapeDtypeStruct((99_998,), "float32")
        return count_copies(run_minimize, data)

    def count_copies(function, *arguments):
        return jax.jit(function).lower(*arguments).compile().as_text().count("[99998]{0} copy(")

    def swap_buffers(a, b):
        return jax.lax.fori_loop(0, 9, lambda i, c: (c[1], c[0].at[i].set(c[1][0])), (a, b))

    assert count_copies(swap_buffers, *[jax.ShapeDtypeStruct((99_998,), "float32")] * 2) > 0  # positive control
    assert count_saga_copies(1) == count_saga_copies(2) == 0
