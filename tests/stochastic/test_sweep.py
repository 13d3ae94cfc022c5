import io
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from problems import KEY, keys, regression, squares

import sgdjax
from sgdjax import Status, sweep
from sgdjax._jax.staging import stage
from sgdjax.stochastic.traced_driver import has_compactable_run

DATA = regression()


def run_fit(key, rate):
    return sgdjax.minimize(squares, np.zeros(3), DATA, optax.sgd(rate), key=key, epochs=4, batch_size=2)


def test_grid_equals_single_runs_and_compiles_once(compilations):
    rates = [0.01, 0.05, 50.0]
    seeds = keys(5)
    grid = sweep(run_fit, rate=rates, key=seeds)
    assert grid.params.shape == (3, 5, 3)
    np.testing.assert_allclose(grid.params[1, 4], run_fit(seeds[4], 0.05).params, rtol=1e-5)
    np.testing.assert_array_equal(grid.status, np.repeat([[Status.COMPLETED]] * 2 + [[Status.DIVERGED]], 5, axis=1))
    assert np.isnan(grid.params[2]).all()
    compilations.clear()
    sweep(lambda rate, key: run_fit(key, rate), rate=[0.1, 0.2, 0.3], key=seeds)
    assert not compilations


def test_large_uneven_grid_is_correct_eagerly_and_under_jit_and_grad():
    a = np.arange(1009.0)
    b = np.arange(7.0)

    def compute_grid(b):
        return sweep(lambda a, b: {"sum": 10 * a + b}, a=a, b=b)["sum"]

    np.testing.assert_array_equal(compute_grid(b), 10 * a[:, None] + b)
    np.testing.assert_array_equal(jax.jit(compute_grid)(b), 10 * a[:, None] + b)
    np.testing.assert_array_equal(jax.grad(lambda b: compute_grid(b).sum())(b), 1009)


def test_memory_is_bounded_and_data_shared():
    def run_grid(data, rates):
        def fit_at_rate(rate):
            return sgdjax.minimize(squares, jnp.zeros(2000), data, sgdjax.SGD(rate), key=jax.random.key(0), steps=9)

        return sweep(lambda rate: fit_at_rate(rate).params[0], rate=rates)

    def create_shape_struct(*shape):
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    program = (
        jax.jit(run_grid)
        .lower((create_shape_struct(50_000, 2000), create_shape_struct(50_000)), create_shape_struct(100_000))
        .compile()
    )
    assert program.memory_analysis().temp_size_in_bytes < 100e6  # data: 400 MB; params of all runs: 800 MB


@pytest.mark.parametrize(
    ("axes", "error_type", "message"),
    [
        ({}, ValueError, "at least one axis"),
        ({"x": []}, ValueError, "non-empty"),
        ({"x": 3.0}, ValueError, "leading dimension"),
        ({"x": ["a", "b"]}, TypeError, "numbers or keys"),
        ({"x": [optax.adam(0.1), optax.sgd(0.1)]}, TypeError, "Python loop"),
    ],
)
def test_invalid_axis_is_rejected(axes, error_type, message):
    with pytest.raises(error_type, match=message):
        sweep(lambda x: x, **axes)


def test_sweep_over_batch_size_is_rejected():
    def fit_with_batch_size(b):
        return sgdjax.minimize(squares, np.zeros(3), DATA, sgdjax.SGD(0.1), key=keys(1)[0], steps=1, batch_size=b)

    with pytest.raises(TypeError, match="batch_size fixes the shape"):
        sweep(fit_with_batch_size, b=[1, 2])


@pytest.mark.parametrize("shares_key", [True, False])
def test_batch_compaction_does_not_change_results(shares_key, x64):
    """A batch of 130 runs is compacted as runs stop. A batch of 65 is not, and serves as the reference."""
    data = regression()
    seeds = jax.random.split(KEY, 130)
    records = [sgdjax.Record(lambda w: w), sgdjax.Record(lambda w: w[0], at=[0, 30, 500, 901])]

    def fit_svrg(rate, key):
        options = dict(key=KEY if shares_key else key, epochs=60, stop=sgdjax.GradientNorm(1e-3), record=records)
        return sgdjax.minimize(squares, np.zeros(3), data, sgdjax.SVRG(rate), **options)

    rates = np.geomspace(1e-4, 3, 130)
    compacted = jax.vmap(fit_svrg)(rates, seeds)
    references = [jax.vmap(fit_svrg)(rates[i::2], seeds[i::2]) for i in (0, 1)]
    assert set(compacted.status.tolist()) == {sgdjax.Status.COMPLETED, sgdjax.Status.CONVERGED, sgdjax.Status.DIVERGED}
    for i, expected in enumerate(references):
        actual = jax.tree.map(lambda x, i=i: x[i::2], compacted)
        np.testing.assert_array_equal(actual.status, expected.status)
        not_diverged = np.asarray(expected.status) != sgdjax.Status.DIVERGED
        chex.assert_trees_all_close(
            *jax.tree.map(lambda x, mask=not_diverged: x[mask], (actual, expected)), rtol=1e-6, atol=1e-9
        )


def run_script(source):
    return subprocess.run(
        [sys.executable, "-c", source], timeout=100, check=True, capture_output=True, text=True
    ).stdout


@pytest.mark.slow
def test_batched_lapack_calls_on_every_core_terminate():
    source = """
import jax, jax.numpy as jnp, numpy as np, sgdjax
matrix = np.diag(np.arange(1, 129, dtype=np.float32))
def add_eigenvalues(_, total):
    return total + jnp.linalg.eigvalsh(matrix + 0 * total)[0] + jnp.linalg.cholesky(4 * matrix + 0 * total)[0, 0]
print(sgdjax.sweep(lambda total: jax.lax.fori_loop(0, 10, add_eigenvalues, total), total=np.zeros(256)).mean())
"""
    assert float(run_script(source)) == pytest.approx(30)


@pytest.mark.slow
def test_interrupt_cancels_the_running_programs():
    """Without cancellation, these runs would take hours and the process could not exit."""
    source = """
import jax, numpy as np, os, signal, sgdjax
def send_interrupt(_):
    os.kill(os.getpid(), signal.SIGINT)
    return np.float32(0)
def compute_loss(w, y):
    return ((w - y) ** 2).sum()
def fit_params(rate, step_count=10**9):
    shape = jax.ShapeDtypeStruct((), np.float32)
    start = jax.pure_callback(send_interrupt, shape, rate[()] * 0, vmap_method="sequential")
    y = np.ones((100, 1000))
    record = sgdjax.Record(at=[1])
    options = dict(key=jax.random.key(0), steps=step_count, record=record)
    return sgdjax.minimize(compute_loss, start + np.zeros(1000), y, sgdjax.SGD(rate), **options).params
try:
    sgdjax.sweep(fit_params, rate=[0.01])
except KeyboardInterrupt:
    print(sgdjax.sweep(lambda x: 2 * x, x=[3.0])[0])
"""
    assert float(run_script(source)) == 6


def test_run_that_polls_for_cancellation_equals_the_eager_run(monkeypatch):
    monkeypatch.setattr(sgdjax.stochastic.cancellation, "_WORK_PER_POLL", 5000)

    def fit_params(rate):
        return sgdjax.minimize(squares, np.zeros(3), DATA, sgdjax.SGD(rate), key=KEY, steps=57).params

    np.testing.assert_allclose(sweep(fit_params, rate=[0.01, 0.02]), [fit_params(0.01), fit_params(0.02)], rtol=1e-5)
    expected_derivative = (fit_params(0.0101) - fit_params(0.0099)).sum() / 2e-4
    np.testing.assert_allclose(
        sweep(lambda r: jax.grad(lambda r: fit_params(r).sum())(r), r=[0.01]), expected_derivative, rtol=1e-2
    )


def test_progress_bar_counts_every_point(monkeypatch):
    output = io.StringIO()
    monkeypatch.setattr(output, "isatty", lambda: True)
    monkeypatch.setattr(sys, "stderr", output)
    monkeypatch.setattr(sgdjax.stochastic.cancellation, "BAR_DELAY_SECONDS", 0)
    sweep(lambda x: x, x=np.arange(1025))
    assert "1025/1025" in output.getvalue()


@pytest.mark.parametrize("stop", [None, sgdjax.Plateau(2)])
def test_sweep_detects_runs_that_can_stop_early(stop):
    def run_sgd(key):
        return sgdjax.minimize(
            lambda w, y: (w - y) ** 2, 0.0, jnp.ones(8), sgdjax.SGD(0.1), key=key, epochs=9, stop=stop
        )

    assert has_compactable_run(stage(run_sgd, jax.random.key(0))) == (stop is not None)
