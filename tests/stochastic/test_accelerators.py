"""Properties of the programs for an accelerator, checked by lowering them and by emulation on the CPU."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from problems import KEY, batches, regression, replay_sgd, squares

import sgdjax
from sgdjax._jax import control, jaxprs, meshes
from sgdjax._jax.compilation import clear_program_cache

X, Y = DATA = regression()
TABLE_LOSS = sgdjax.TableLoss(
    lambda w, table: jax.nn.logsumexp(table[0] @ w) + jnp.mean((table[0] @ w - table[1]) ** 2)
)
OBJECTIVES = {
    "plain": squares,
    "least squares": sgdjax.LeastSquares(lambda w, x: jnp.tanh(x @ w)),
    "linear": sgdjax.Linear(optax.l2_loss),
    "table": TABLE_LOSS,
}
LIBRARY_CALLS = {"qr", "geqrf", "eigh", "cholesky", "lu", "svd", "triangular_solve"}


def count_tf32_products(function, *arguments):
    program = jax.export.export(jax.jit(function), platforms=["cuda"])(*arguments).mlir_module()
    products = [line for line in program.splitlines() if "stablehlo.dot_general" in line]
    assert products
    return sum("HIGHEST" not in line for line in products)


@pytest.mark.slow
@pytest.mark.parametrize("name", OBJECTIVES)
def test_auto_uncertainty_and_evaluate_have_no_tf32_product(name):
    def compute_outputs(w):
        params = sgdjax.minimize(OBJECTIVES[name], w, DATA).params
        report = sgdjax.uncertainty(OBJECTIVES[name], params, DATA)
        return report.standard_error, sgdjax.evaluate(OBJECTIVES[name], params, DATA)

    assert count_tf32_products(compute_outputs, np.zeros(3, np.float32)) == 0


def test_auto_sgd_has_no_tf32_product():
    def fit(w):
        return sgdjax.minimize(lambda w, y: jnp.sum((w - y) ** 2), w, Y, sgdjax.AutoSGD(), key=KEY, steps=9).params

    assert count_tf32_products(fit, np.zeros((3, 2), np.float32)) == 0


PROBLEMS = {
    "dense": (lambda w, row: (jnp.tanh(row[0] @ w).sum() - row[1]) ** 2, np.zeros((3, 2)), DATA),
    "sparse": (sgdjax.Linear(optax.l2_loss), np.zeros(3), (scipy.sparse.csr_array(X), Y)),
    "embedding": (lambda w, row: (w[row[0]].sum() - row[1]) ** 2, np.zeros((600, 32)), (np.arange(23), Y)),
}
METHODS = {
    "SGD": sgdjax.SGD(0.1),
    "Adam": optax.adam(0.1),
    "SAGA": sgdjax.SAGA(0.1),
    "SVRG": sgdjax.SVRG(0.1),
    "AutoSGD": sgdjax.AutoSGD(),
    "Averaged": sgdjax.Averaged(sgdjax.SGD(0.1)),
    "StochasticRounding": sgdjax.StochasticRounding(sgdjax.SGD(0.1)),
    "Lazy": sgdjax.Lazy(optax.adam(0.1)),
}


@pytest.mark.parametrize(
    ("method_name", "problem_name"),
    [pair for pair in itertools.product(METHODS, PROBLEMS) if pair[0] != "Lazy" or pair[1] == "embedding"],
)
def test_common_step_never_waits_for_the_host(method_name, problem_name, mock_gpu_backend, monkeypatch):
    operations = []

    def record_step(first, last, body, carry):
        jaxpr = jax.make_jaxpr(body)(first, carry).jaxpr
        operations.extend(equation.primitive.name for equation in jaxprs.iterate_equations(jaxpr))
        return carry

    monkeypatch.setattr(control, "_run_grouped_loop", record_step)
    loss, start, data = PROBLEMS[problem_name]
    objective = sgdjax.Penalized(loss, sgdjax.L2(0.1))
    jax.eval_shape(lambda w: sgdjax.minimize(objective, w, data, METHODS[method_name], key=KEY, steps=9).params, start)
    assert operations
    assert not {"while", *LIBRARY_CALLS, *jaxprs.CALLBACK_PRIMITIVES} & set(operations)


@pytest.mark.slow
def test_auto_sgd_gives_the_same_run_with_accelerator_control_flow(request, x64):
    def fit():
        # The first step overshoots to a negative rate, so that the run also backs off.
        def compute_loss(w, row):
            return 1e3 * w["rate"] - jnp.log(w["rate"]) + PROBLEMS["dense"][0](w["matrix"], row)

        start = {"rate": 2e-3, "matrix": np.eye(3, 2)}
        return sgdjax.minimize(compute_loss, start, DATA, sgdjax.AutoSGD(), key=KEY, steps=30).params

    expected = fit()
    request.getfixturevalue("mock_gpu_backend")
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), fit(), expected)


@pytest.mark.parametrize("backend", ["gpu", "tpu"])
@pytest.mark.parametrize(
    "call",
    [
        lambda loss: sgdjax.minimize(loss, np.zeros(3), DATA),
        lambda loss: sgdjax.uncertainty(loss, np.linalg.lstsq(X, Y)[0], DATA),
        lambda loss: sgdjax.theory.constants(loss, np.zeros(3), DATA),
        lambda loss: sgdjax.check_gradient(lambda w: loss(w, (X[0], Y[0])), np.zeros(3)),
    ],
    ids=["Auto", "uncertainty", "theory", "check_gradient"],
)
def test_small_eager_call_runs_on_the_host_in_float64(call, backend, monkeypatch):
    settings = set()

    def compute_loss(w, row):
        settings.add((meshes.get_platform(), w.dtype.name))
        return squares(w, row)

    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    call(compute_loss)
    assert settings == {("cpu", "float64")}


def test_large_data_stays_on_the_accelerator(mock_gpu_backend):
    platforms = set()

    def compute_loss(w, y):
        platforms.add(meshes.get_platform())
        return (w - y) ** 2

    assert sgdjax.evaluate(compute_loss, 0.0, np.ones(2**21, np.float32)) == 1
    assert platforms == {"gpu"}


@pytest.fixture
def noisy_squares(mock_gpu_backend):
    """A loss whose rounding differs between executions, as that of a scatter on a GPU does."""
    rng = np.random.default_rng(0)

    def draw_factor(_):
        return np.float32(1 + 1e-6 * rng.normal())

    def compute_loss(w, row):
        factor_type = jax.ShapeDtypeStruct((), np.float32)
        factor = jax.pure_callback(draw_factor, factor_type, jax.lax.stop_gradient(w), vmap_method="sequential")
        return factor * squares(w, row)

    yield compute_loss
    clear_program_cache()


def test_varying_rounding_keeps_callbacks_and_resume_consistent(noisy_squares):
    results = []
    record = sgdjax.Record(lambda w: w, every=1, callback=results.append)
    fit = sgdjax.minimize(noisy_squares, np.zeros(3), DATA, sgdjax.SGD(0.05), key=KEY, steps=30, record=record)
    np.testing.assert_array_equal([result.state.params for result in results], fit.history.values)
    resumed = sgdjax.resume(noisy_squares, results[9].state, DATA, sgdjax.SGD(0.05), steps=20, record=record)
    np.testing.assert_allclose(resumed.params, replay_sgd(np.zeros(3), DATA, batches(23, 30), 0.05)[-1], rtol=1e-4)


def test_callbacks_on_an_accelerator_never_replay(mock_gpu_backend, monkeypatch):
    monkeypatch.delattr(sgdjax.stochastic.lookahead.LazyResult, "from_sources")
    steps = []
    record = sgdjax.Record(every=1, callback=lambda result: steps.append(len(result.history.step)))
    sgdjax.minimize(squares, np.zeros(3), DATA, sgdjax.SGD(0.05), key=KEY, steps=200, record=record)
    assert steps == list(range(1, 201))


def test_varying_rounding_gives_a_finite_state_after_divergence(noisy_squares):
    with pytest.raises(sgdjax.DivergenceError) as caught:
        sgdjax.minimize(noisy_squares, np.zeros(3), DATA, sgdjax.SGD(3.0), key=KEY, steps=200)
    result = caught.value.result
    expected = replay_sgd(np.zeros(3), DATA, batches(23, int(result.state.step)), 3.0)[-1]
    assert result.state.step > 0
    np.testing.assert_allclose(result.params, expected, rtol=1e-2)


def test_varying_rounding_does_not_change_a_streamed_run(noisy_squares):
    stream = sgdjax.Stream(lambda _: [(X[:10], Y[:10]), (X[10:], Y[10:])])
    options = dict(key=KEY, epochs=3, sampler=sgdjax.Cyclic())
    fit = sgdjax.minimize(noisy_squares, np.zeros(3), stream, sgdjax.SGD(0.05), **options)
    expected = replay_sgd(np.zeros(3), DATA, [[step % 23] for step in range(69)], 0.05)[-1]
    np.testing.assert_allclose(fit.params, expected, rtol=1e-4)
