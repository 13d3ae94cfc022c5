"""Microbatches, checks between epochs, skipped batches, averaged model states, and the oracles of `Step`."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest
from problems import KEY, batches, regression, replay, replay_sgd, squares, squares_gradient

import sgdjax
import sgdjax.plot
from sgdjax import SGD, Status, extend

X, Y = DATA = regression()


def compute_batch_loss(w, state, batch, key):
    return jnp.mean((batch[0] @ w - batch[1]) ** 2), (state, None)


@pytest.mark.parametrize(
    ("name", "loss", "method"),
    [
        ("sgd", squares, SGD(0.05)),
        ("sgd", sgdjax.Linear(optax.squared_error), SGD(0.05)),
        ("sgd", sgdjax.BatchLoss(compute_batch_loss), SGD(0.05)),
        ("momentum", squares, optax.sgd(0.05, 0.9)),
        ("svrg", squares, sgdjax.SVRG(0.05)),
    ],
)
def test_microbatches_match_the_replay(name, loss, method, x64):
    fit = sgdjax.minimize(loss, np.zeros(3), DATA, method, key=KEY, steps=7, batch_size=8, microbatch_size=3)
    expected = replay(name, np.zeros(3), DATA, batches(23, 7, batch_size=8), 0.05, 3)
    np.testing.assert_allclose(fit.params, expected, rtol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("method", [sgdjax.SAGA(0.05), sgdjax.AutoSGD(), sgdjax.Auto()], ids=lambda method: method.name)
def test_resuming_with_microbatches_does_not_change_the_run(method, x64):
    options = dict(key=KEY, batch_size=8)
    state = sgdjax.minimize(squares, np.zeros(3), DATA, method, steps=0, **options).state
    actual = sgdjax.resume(squares, state, DATA, method, steps=7, microbatch_size=3).params
    np.testing.assert_allclose(actual, sgdjax.minimize(squares, np.zeros(3), DATA, method, steps=7, **options).params)


def test_microbatches_bound_the_scratch_memory():
    def measure_scratch_bytes(microbatch_size):
        def compute_loss(w, x):
            return jnp.sum(jnp.tanh(jnp.outer(x * w, w)) @ jnp.sin(jnp.outer(w, x * w)))

        def fit(w):
            options = dict(key=KEY, steps=2, batch_size=256, microbatch_size=microbatch_size)
            return sgdjax.minimize(compute_loss, w, np.linspace(0, 1, 256), SGD(0.1), **options).params

        return jax.jit(fit).lower(jnp.ones(64)).compile().memory_analysis().temp_size_in_bytes

    assert measure_scratch_bytes(8) < measure_scratch_bytes(None) / 8


@pytest.mark.parametrize("is_stream", [False, True])
def test_plateau_keeps_the_best_check_within_an_epoch(is_stream):
    # With a step of 0.1 on w ↦ -w, the iterate after k steps is k / 10.
    data = np.zeros(1000)
    if is_stream:
        data = sgdjax.Stream(lambda _: (np.zeros(2**20) for _ in range(10**9)))
    stop = sgdjax.Plateau(2, metric=lambda w: abs(w - 1.4), every=5)
    fit = sgdjax.minimize(lambda w, y: y - w, 0.0, data, SGD(0.1), key=KEY, steps=900, stop=stop)
    assert (fit.status, fit.state.step, fit.params) == (Status.STALLED, 25, pytest.approx(1.5))
    np.testing.assert_allclose(fit.history.metric, [0.9, 0.4, 0.1, 0.6, 1.1], rtol=1e-4)


def test_stop_when_checks_at_multiples_of_every_under_vmap():
    def count_steps(limit):
        stop = sgdjax.StopWhen(lambda w: w > limit, every=7)
        return sgdjax.minimize(lambda w, y: y - w, 0.0, np.zeros(99), SGD(1.0), key=KEY, steps=50, stop=stop).state.step

    assert jax.vmap(count_steps)(jnp.array([3.0, 20.0, 99.0])).tolist() == [7, 21, 50]


def test_apply_if_finite_skips_a_batch_with_a_non_finite_loss(x64):
    def compute_loss(w, row):
        return squares(w, row) * jnp.where(row[2] == 5, jnp.nan, 1)

    method = optax.apply_if_finite(optax.sgd(0.05), 3)
    fit = sgdjax.minimize(compute_loss, np.zeros(3), (X, Y, np.arange(23)), method, key=KEY, epochs=2, batch_size=1)
    finite_batches = [rows for rows in batches(23, 46) if rows[0] != 5]
    np.testing.assert_allclose(fit.params, replay_sgd(np.zeros(3), DATA, finite_batches, 0.05)[-1], rtol=1e-10)
    assert np.isfinite(fit.history.batch_loss).all()


@pytest.mark.parametrize("method", [sgdjax.Averaged(SGD(0.05), 4), sgdjax.AutoSGD()], ids=["Averaged", "AutoSGD"])
def test_model_state_is_averaged_like_the_parameters_and_counters_are_not(method, x64):
    """The state copies the parameters before each step, so its average is theirs, up to a lag of one step."""

    def compute_loss(w, state, batch, key):
        return compute_batch_loss(w, {"copy": w, "count": state["count"] + 1}, batch, key)

    objective = sgdjax.BatchLoss(compute_loss, {"copy": jnp.zeros(3), "count": jnp.int32(0)})
    record = sgdjax.Record(lambda w, state: (w, state["copy"]), at=[29, 30], with_model_state=True)
    fit = sgdjax.minimize(objective, np.zeros(3), DATA, method, key=KEY, steps=30, batch_size=1, record=record)
    path = replay_sgd(np.zeros(3), DATA, batches(23, 30), 0.05)
    expected = fit.params if method.name == "AutoSGD" else path[4:30].mean(0)
    np.testing.assert_allclose([fit.model_state["copy"], fit.history.values[1][-1]], [expected] * 2, rtol=1e-6)
    assert fit.model_state["count"] == 30


@pytest.mark.parametrize("method", [sgdjax.AutoSGD(), sgdjax.Lazy(optax.adam(0.01))], ids=["AutoSGD", "Lazy"])
@pytest.mark.slow
def test_l2_clears_unread_rows_and_the_table_size_has_no_effect(method, x64):
    rng = np.random.default_rng(0)
    start = rng.normal(size=(600, 32))
    data = rng.integers(0, 20, 200), rng.normal(size=200)
    objective = sgdjax.Penalized(lambda table, row: (table[row[0]].sum() - row[1]) ** 2, sgdjax.L2(0.01))
    small, large = (sgdjax.minimize(objective, start[:n], data, method, key=KEY, steps=40).params for n in (30, 600))
    assert not large[20:].any() and not small[20:].any()
    np.testing.assert_allclose(small[:20], large[:20], rtol=1e-8)


class ClippedExamples(extend.Method):
    def update(self, params, state, step):
        gradients, weights = step.compute_example_gradients()
        return weights @ jnp.clip(gradients, -1, 1), 0.05, state


class HalvedUnlessBetter(extend.Method):
    def update(self, params, state, step):
        is_better = step.compute_loss(params - 0.6 * step.gradient) < step.loss
        return step.gradient, jnp.where(is_better, 0.6, 0.05), state


def test_example_gradients_and_line_search_match_numpy_loops(x64):
    clipped = searched = np.zeros(3)
    for rows in batches(23, 12, batch_size=5):
        clipped = clipped - 0.05 * np.clip([squares_gradient(clipped, DATA, [row]) for row in rows], -1, 1).mean(0)
        gradient = squares_gradient(searched, DATA, rows)
        trial_loss, loss = (np.mean((X[rows] @ w - Y[rows]) ** 2) for w in (searched - 0.6 * gradient, searched))
        searched = searched - (0.6 if trial_loss < loss else 0.05) * gradient
    for method, expected in [(ClippedExamples(), clipped), (HalvedUnlessBetter(), searched)]:
        fit = sgdjax.minimize(squares, np.zeros(3), DATA, method, key=KEY, steps=12, batch_size=5)
        np.testing.assert_allclose(fit.params, expected, rtol=1e-9)


class Extragradient(extend.Method):
    def update(self, params, state, step):
        extrapolated = params - 0.01 * step.gradient
        is_first = step.count % step.epoch_steps == 0
        full = jax.lax.cond(is_first, lambda: step.full_gradient(params), lambda: jnp.zeros_like(params))
        return step.gradient_at(extrapolated) + full, 0.01, state


def test_passes_count_every_gradient_that_a_method_computes():
    fit = sgdjax.minimize(squares, np.zeros(3), DATA, Extragradient(), key=KEY, epochs=2)
    np.testing.assert_allclose(fit.history.passes, [3, 6], rtol=1e-6)


def test_convergence_plot_has_a_linear_pass_axis_and_marks_divergence():
    ax = sgdjax.plot.convergence([0, 1, 2, 3], [[1, 0.1, 0.01, 0.001], [1, 10, np.inf, np.nan]], passes=True)
    assert (ax.get_xscale(), ax.get_yscale()) == ("linear", "log")
    assert [list(line.get_xdata()) for line in ax.lines if line.get_marker() == "x"] == [[1]]
    plt.close(ax.figure)
