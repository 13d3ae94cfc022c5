"""Divergence, interruption, and accuracy over many steps."""

import os
import signal
import threading
from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from problems import KEY, A, batches, half_square, regression, squares

import sgdjax
from sgdjax import SGD, DivergenceError, Status

DATA = regression()


def run_fit(method, loss=squares, start=None, data=DATA, **options):
    return sgdjax.minimize(loss, np.zeros(3) if start is None else start, data, method, key=KEY, **options)


@pytest.mark.parametrize(("epochs", "cause"), [(100, "no longer finite"), (1, "times worse")])
def test_divergence_raises_with_the_last_good_state(epochs, cause):
    with pytest.raises(DivergenceError, match=rf"at step \d+: .*{cause}.*Lower the step size") as exc_info:
        run_fit(SGD(1.0), epochs=epochs)
    last_good = exc_info.value.result
    assert last_good.status is Status.DIVERGED
    assert sgdjax.evaluate(squares, last_good.params, DATA) <= 101 * sgdjax.evaluate(squares, np.zeros(3), DATA)
    with pytest.warns(sgdjax.ConvergenceWarning, match="worse than it began"):
        chex.assert_trees_all_equal(last_good.state, run_fit(SGD(1.0), steps=int(last_good.state.step)).state)
    resumed = sgdjax.resume(squares, last_good.state, DATA, SGD(0.02), epochs=20)
    np.testing.assert_allclose(resumed.params, [1, 2, 3], atol=0.1)


def test_divergence_error_reports_the_first_nan_step():
    y = np.ones(1000)
    y[777] = -1
    step = 1 + [rows[0] for rows in batches(1000, 1000)].index(777)
    with pytest.raises(DivergenceError, match=f"at step {step}:") as exc_info:
        run_fit(SGD(0.1), lambda w, y: (w - jnp.sqrt(y)) ** 2, 0.0, y, epochs=2)
    assert exc_info.value.result.state.step == step - 1


def test_divergence_error_reports_a_non_finite_initial_loss():
    with pytest.raises(DivergenceError, match="finite at the starting parameters") as exc_info:
        run_fit(SGD(0.1), lambda w, y: jnp.log(w) * y, -1.0, A, epochs=1)
    assert exc_info.value.result.params == -1


@pytest.mark.parametrize(
    ("method", "loss"),
    [
        (optax.scale_by_adam(), squares),  # no learning rate, so this is gradient ascent
        (optax.adam(0.1), lambda w, row: 1e21 * squares(w, row)),  # its second moment overflows
        (optax.apply_if_finite(optax.sgd(5.0), 3), squares),
    ],
)
def test_optax_divergence_raises(method, loss):
    with pytest.raises(DivergenceError):
        run_fit(method, loss, epochs=200)


def test_huge_gradient_is_not_convergence():
    method = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1))
    result = run_fit(method, lambda w, row: 1e20 * squares(w, row), epochs=2, stop=sgdjax.GradientNorm(1e-3))
    assert result.status is Status.COMPLETED


def test_adam_noise_around_an_optimal_start_is_not_divergence():
    noiseless_data = (DATA[0], DATA[0] @ np.array([1.0, 2, 3]))
    assert (
        run_fit(optax.adam(0.1), start=np.array([1.0, 2, 3]), data=noiseless_data, epochs=50).status is Status.COMPLETED
    )


def test_sgd_noise_around_an_optimal_start_is_not_divergence():
    assert run_fit(SGD(0.5), lambda w, y: w**2 / 2 - w * y, 0.0, A - 3, steps=7).status is Status.COMPLETED


def test_rare_large_rows_are_not_divergence():
    y = np.full(1000, 1e-3)
    y[501] = 1e6
    assert run_fit(SGD(0.5), half_square, 0.0, y, epochs=20, batch_size=1000).params == pytest.approx(1000, rel=1e-3)


def test_diverged_run_does_not_affect_other_vmapped_runs():
    result = jax.vmap(lambda rate: run_fit(SGD(rate), epochs=1))(jnp.array([0.02, 1.0, 1e9]))
    assert result.status.tolist() == [Status.COMPLETED, Status.DIVERGED, Status.DIVERGED]
    assert np.isnan(result.params[1:]).all()
    np.testing.assert_allclose(result.params[0], run_fit(SGD(0.02), epochs=1).params, rtol=1e-5)
    assert "2 DIVERGED" in repr(result)


def test_keyboard_interrupt_carries_a_resumable_state():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs inherit SIG_IGN
    run_fit(SGD(0.01), steps=10)
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt) as exc_info:
        run_fit(SGD(0.01), steps=2 * 10**9)
    state = exc_info.value.result.state
    assert state.step > 0
    resumed = sgdjax.resume(squares, state, DATA, SGD(0.01), steps=5)
    chex.assert_trees_all_equal(resumed.state, run_fit(SGD(0.01), steps=int(state.step) + 5).state)


def test_float32_average_and_loss_stay_accurate_over_2e7_steps():
    y = np.array([1.0, 1.01])
    record = sgdjax.Record(every=20_000_000)

    def compute_loss(w, y):
        return half_square(w, y) + 1

    result = run_fit(
        sgdjax.Averaged(SGD(1.0)), compute_loss, 0.0, y, steps=20_000_000, sampler=sgdjax.Cyclic(), record=record
    )
    assert result.params == pytest.approx(1.005, abs=2e-7)
    assert result.history.batch_loss[0] == pytest.approx(1.00005, abs=2e-7)


def test_float32_sums_stay_accurate_over_3e6_rows():
    x = jnp.full((3_000_001, 2), 0.1)

    def compute_loss(w, x):
        return x @ w

    assert sgdjax.evaluate(compute_loss, np.ones(2), x) == pytest.approx(0.2, rel=2e-5)
    np.testing.assert_allclose(
        run_fit(SGD(1.0), compute_loss, np.zeros(2), x, steps=1, batch_size=len(x)).params, -0.1, rtol=5e-5
    )


def test_memory_is_bounded_for_any_step_count_and_excludes_a_data_copy():
    data = jax.ShapeDtypeStruct((1_000_000, 3), jnp.float32), jax.ShapeDtypeStruct((1_000_000,), jnp.float32)
    for step_count in (10**3, 10**8):
        jitted_fit = jax.jit(lambda data, step_count=step_count: run_fit(SGD(0.01), data=data, steps=step_count))
        usage = jitted_fit.lower(data).compile().memory_analysis()
        assert usage.temp_size_in_bytes + usage.output_size_in_bytes < 1e6


def test_resume_runs_up_to_max_steps_and_no_further():
    limit = sgdjax.data.batching.MAX_STEPS
    state = replace(run_fit(SGD(0.01), steps=0).state, step=jnp.int32(limit - 100))
    assert sgdjax.resume(squares, state, DATA, SGD(0.01), steps=100).state.step == limit
    with pytest.raises(ValueError, match="past the limit"):
        sgdjax.resume(squares, state, DATA, SGD(0.01), steps=101)


@pytest.mark.parametrize(("progress", "is_shown"), [(True, True), (None, False), (False, False)])
def test_progress_bar_is_shown_without_a_tty_only_if_requested(progress, is_shown, capsys):
    run_fit(SGD(0.01), epochs=2, progress=progress)
    assert ("100%" in capsys.readouterr().err) == is_shown
