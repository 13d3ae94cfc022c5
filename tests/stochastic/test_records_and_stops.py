import pickle
from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from problems import KEY, A, batches, half_square, regression, replay_sgd, squares, squares_gradient

import sgdjax
from sgdjax import SGD, GradientNorm, Plateau, Record, Status

pytestmark = pytest.mark.usefixtures("x64")
DATA = regression()
ROWS_BY_STEP = batches(23, 200, batch_size=5)
ITERATES = replay_sgd(np.zeros(3), DATA, ROWS_BY_STEP, 0.05)


def run_fit(rate=0.05, **options):
    return sgdjax.minimize(squares, np.zeros(3), DATA, SGD(rate), key=KEY, batch_size=5, **options)


@pytest.mark.parametrize(
    ("record_options", "steps"),
    [({}, [5, 10, 15, 17]), ({"every": 4}, [4, 8, 12, 16]), ({"at": [17, 0, 1, 99, 6]}, [0, 1, 6, 17])],
)
def test_records_match_the_replay(record_options, steps):
    losses = [
        np.mean((DATA[0][rows] @ w - DATA[1][rows]) ** 2) for w, rows in zip(ITERATES, ROWS_BY_STEP, strict=False)
    ]
    batch_sizes = list(map(len, ROWS_BY_STEP))
    spans = zip([0, *steps], steps, strict=False)
    means = [np.average(losses[a:b], weights=batch_sizes[a:b]) if b else np.nan for a, b in spans]

    def get_history():
        return run_fit(steps=17, record=Record(lambda w: {"w": w}, **record_options)).history

    for history in (get_history(), jax.jit(get_history)()):
        np.testing.assert_array_equal(history.step, steps)
        np.testing.assert_allclose(history.values["w"], ITERATES[steps], rtol=1e-11)
        np.testing.assert_allclose(history.batch_loss, means, rtol=1e-11)
        np.testing.assert_allclose(history.passes, [sum(map(len, ROWS_BY_STEP[:k])) / 23 for k in steps])


def test_histories_of_a_resumed_run_concatenate_to_the_full_history():
    record = Record(lambda w: w, every=3)
    first = run_fit(steps=7, record=record)

    def resume_run(state):
        return sgdjax.resume(squares, state, DATA, SGD(0.05), steps=9, record=record)

    joined = jax.tree.map(lambda *x: np.concatenate(x), first.history, resume_run(first.state).history)
    chex.assert_trees_all_equal(joined, run_fit(steps=16, record=record).history)
    traced = jax.jit(resume_run)(first.state)
    assert traced.history.step.tolist() == [9, 12, 15]
    np.testing.assert_allclose(traced.params, ITERATES[16], rtol=1e-11)


@pytest.mark.slow
def test_default_history_is_downsampled_after_1024_epochs():
    steps = run_fit(epochs=100_000).history.step
    np.testing.assert_array_equal(steps[:1024], 5 * np.arange(1, 1025))
    assert steps[-1] == 500_000
    assert len(steps) < 5000
    np.testing.assert_array_equal(jax.jit(lambda: run_fit(epochs=100_000).history.step)(), steps)


def test_callback_receives_the_result_at_each_recorded_step():
    results = []
    run_fit(steps=12, record=Record(every=4, callback=results.append))
    assert [result.history.step.tolist() for result in results] == [[4], [4, 8], [4, 8, 12]]
    np.testing.assert_allclose([result.params for result in results], ITERATES[[4, 8, 12]], rtol=1e-11)


def test_callback_is_rejected_under_jit():
    with pytest.raises(ValueError, match="eager"):
        jax.jit(lambda: run_fit(steps=12, record=Record(callback=print)))()


def find_first_converged_step(tol):
    """Returns the first step at the end of an epoch where the full gradient norm is at most `tol`."""
    return next(k for k in range(5, 200, 5) if np.linalg.norm(squares_gradient(ITERATES[k], DATA)) <= tol)


def test_gradient_norm_stops_at_the_first_epoch_within_tolerance():
    result = run_fit(epochs=40, stop=GradientNorm(0.1))
    assert result.status is Status.CONVERGED
    assert result.state.step == result.history.step[-1] == find_first_converged_step(0.1)


def test_unreached_gradient_norm_gives_status_completed():
    assert run_fit(epochs=40, stop=GradientNorm(0.0)).status is Status.COMPLETED


@pytest.mark.slow
def test_vmapped_runs_stop_independently():
    result = jax.vmap(lambda tol: run_fit(epochs=40, stop=GradientNorm(tol)))(jnp.array([2.0, 0.1]))
    expected = [find_first_converged_step(2.0), find_first_converged_step(0.1)]
    assert result.state.step.tolist() == result.history.step.max(1).tolist() == expected
    np.testing.assert_allclose(result.params, ITERATES[expected], rtol=1e-11)


@pytest.mark.slow
def test_transformed_run_skips_the_epochs_after_a_stop():
    calls = []

    def compute_metric(w):
        jax.debug.callback(lambda: calls.append(1))
        return jnp.sum((w - 1) ** 2)

    def compute_params_sum(rate):
        return jnp.sum(run_fit(rate, epochs=2000, stop=Plateau(2, compute_metric)).params)

    for transformed, rate in [
        (jax.jit(compute_params_sum), 0.05),
        (jax.vmap(compute_params_sum), jnp.array([0.05, 0.02])),
        (jax.grad(compute_params_sum), 0.05),
    ]:
        calls.clear()
        jax.block_until_ready(transformed(rate))
        assert 3 <= len(calls) < 100


@pytest.mark.slow
def test_gradient_through_an_early_stop_equals_finite_differences():
    k = find_first_converged_step(0.5)
    h = 1e-6
    perturbed_sums = [replay_sgd(np.zeros(3), DATA, ROWS_BY_STEP[:k], 0.05 + s)[-1].sum() for s in (h, -h)]
    derivative = jax.grad(lambda rate: run_fit(rate, epochs=40, stop=GradientNorm(0.5)).params.sum())(0.05)
    assert derivative == pytest.approx((perturbed_sums[0] - perturbed_sums[1]) / (2 * h), rel=1e-6)


@pytest.mark.slow
def test_gradient_through_a_long_run_uses_bounded_memory():
    data = regression(4096, 100)

    def fit_large_problem(rate):
        return sgdjax.minimize(squares, np.zeros(100), data, SGD(rate), key=KEY, steps=10**6, batch_size=32)

    usage = jax.jit(jax.grad(lambda rate: fit_large_problem(rate).params.sum())).lower(0.01).compile().memory_analysis()
    assert usage.temp_size_in_bytes < 20e6


def test_plateau_returns_the_best_params_and_resumes_exactly():
    stop = Plateau(3, metric=lambda w: jnp.sum((w - ITERATES[10]) ** 2))
    uninterrupted = run_fit(epochs=40, stop=stop)
    assert (uninterrupted.status, uninterrupted.state.step) == (Status.STALLED, 25)
    np.testing.assert_allclose(uninterrupted.params, ITERATES[10], rtol=1e-11)
    state = pickle.loads(pickle.dumps(run_fit(steps=17, stop=stop).state))
    chex.assert_trees_all_equal(
        sgdjax.resume(squares, state, DATA, SGD(0.05), steps=99, stop=stop).state, uninterrupted.state
    )


def test_plateau_ignores_decreases_within_min_delta():
    losses = [np.mean((DATA[0] @ w - DATA[1]) ** 2) for w in ITERATES[5::5]]
    epochs = 2 + next(i for i, decrease in enumerate(-np.diff(losses)) if decrease <= 0.5)
    assert run_fit(epochs=40, stop=Plateau(1, min_delta=0.5)).state.step == 5 * epochs


def test_resume_rejects_a_different_row_count_or_method():
    state = run_fit(steps=3).state
    with pytest.raises(ValueError, match="23 rows, but is resumed with data: 4 rows"):
        sgdjax.resume(squares, state, regression(4), SGD(0.05), steps=1)
    with pytest.raises(ValueError, match="method: SGD, but is resumed with method: optax"):
        sgdjax.resume(squares, state, DATA, optax.adam(0.1), steps=1)


def test_resume_rejects_a_different_optax_optimizer():
    adam_state = sgdjax.minimize(half_square, 0.0, A, optax.adam(0.1), key=KEY, steps=1).state
    with pytest.raises(ValueError, match="another optimiser"):
        sgdjax.resume(half_square, adam_state, A, optax.rmsprop(0.1), steps=1)


def test_draws_follow_their_documented_keys():
    draws = sgdjax.Draws(lambda key: 3 + jax.random.normal(key))
    method = SGD(sgdjax.InverseTime(1.0))
    interrupted = sgdjax.minimize(half_square, 0.0, draws, method, key=KEY, steps=2, batch_size=2)
    result = sgdjax.resume(half_square, interrupted.state, draws, method, steps=3)
    samples = [draws.fn(jax.random.fold_in(jax.random.fold_in(KEY, k), j)) for k in range(5) for j in range(2)]
    assert result.params == pytest.approx(np.mean(samples), rel=1e-12)


@pytest.mark.parametrize(
    ("options", "message"), [({"epochs": 1}, "no epochs"), ({"steps": 1, "stop": GradientNorm(1.0)}, "full gradient")]
)
def test_draws_reject_options_that_require_a_finite_dataset(options, message):
    draws = sgdjax.Draws(lambda key: 3 + jax.random.normal(key))
    with pytest.raises(ValueError, match=message):
        sgdjax.minimize(half_square, 0.0, draws, SGD(sgdjax.InverseTime(1.0)), key=KEY, **options)


def test_result_repr_shows_status_step_count_and_params():
    text = repr(run_fit(epochs=2))
    assert "COMPLETED after 10 steps of SGD" in text
    assert f"{ITERATES[10][0]:.6g}" in text


def test_traced_run_uses_scan_and_no_sort():
    program = str(jax.make_jaxpr(lambda key: sgdjax.minimize(half_square, 0.0, A, SGD(0.1), key=key, steps=10**6))(KEY))
    assert "scan" in program
    assert "sort" not in program.replace("sorted", "")


@pytest.mark.parametrize(
    "create_source", [lambda y: y, lambda y: sgdjax.Stream(lambda _: [y])], ids=["arrays", "stream"]
)
@pytest.mark.slow
def test_plateau_resets_its_best_metric_when_resumed_on_new_data(create_source):
    options = dict(method=sgdjax.SGD(0.5), epochs=30, stop=sgdjax.Plateau(3))
    first = sgdjax.minimize(half_square, 0.0, create_source(A), key=KEY, batch_size=4, **options)
    assert sgdjax.resume(half_square, first.state, create_source(3 * A), **options).params == pytest.approx(9, abs=0.01)


def test_non_finite_metric_warns_and_does_not_stop_the_run():
    stop = sgdjax.Plateau(2, metric=lambda w: w * jnp.nan)
    with pytest.warns(UserWarning, match="never finite"):
        assert sgdjax.minimize(half_square, 0.0, A, sgdjax.SGD(0.1), key=KEY, epochs=9, stop=stop).state.step == 36


@pytest.mark.slow
def test_several_records_equal_separate_records_and_resume_exactly():
    records = {
        "periodic": Record(lambda w: w[0], every=3),
        "epochs": Record(),
        "twice": Record(lambda w: w, at=[0, 11]),
    }
    separate_histories = {name: run_fit(steps=20, record=record).history for name, record in records.items()}
    uninterrupted = run_fit(steps=20, record=records)
    chex.assert_trees_all_equal(uninterrupted.history, separate_histories)
    chex.assert_trees_all_close(
        jax.jit(lambda: run_fit(steps=20, record=records).history)(), separate_histories, rtol=1e-11
    )
    resumed = sgdjax.resume(squares, run_fit(steps=7, record=records).state, DATA, SGD(0.05), steps=13, record=records)
    chex.assert_trees_all_equal(
        (resumed.state, resumed.history["periodic"].batch_loss),
        (uninterrupted.state, separate_histories["periodic"].batch_loss[2:]),
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("record_options", "steps"), [({}, [5, 10, 12]), ({"every": 1}, range(1, 13)), ({"at": [0, 7]}, [0, 7])]
)
def test_record_receives_the_gradient_of_the_step(record_options, steps):
    expected_gradients = np.array(
        [squares_gradient(ITERATES[k], DATA, ROWS_BY_STEP[k]) for k in np.maximum(np.array(steps) - 1, 0)]
    )
    record = Record(lambda w, gradient: (w, gradient), with_gradient=True, **record_options)

    def get_recorded_values(rate):
        return run_fit(rate, steps=12, record=record).history.values

    for values in (get_recorded_values(0.05), jax.jvp(get_recorded_values, (0.05,), (1.0,))[0]):
        chex.assert_trees_all_close(values, (ITERATES[steps], expected_gradients), rtol=1e-11)


def test_callback_stops_the_run_by_stop_iteration_not_by_return_value():
    def stop_at_step_8(result):
        if result.state.step == 8:
            raise StopIteration
        return True

    result = run_fit(steps=99, record=Record(every=4, callback=stop_at_step_8))
    assert (result.status, result.history.step.tolist()) == (Status.STOPPED, [4, 8])
    np.testing.assert_allclose(result.params, ITERATES[8], rtol=1e-11)


@pytest.mark.slow
def test_first_triggered_stop_determines_status_and_params():
    plateau = Plateau(3, metric=lambda w: -jnp.sum((w - ITERATES[10]) ** 2), maximize=True)

    def create_stop_at_step(k):
        return sgdjax.StopWhen(lambda w: jnp.abs(w - jnp.asarray(ITERATES)[k]).max() < 1e-9)

    def fit_until_step(k):
        return run_fit(epochs=8, stop=[plateau, create_stop_at_step(k)])

    for result in (
        jax.vmap(fit_until_step)(jnp.array([20, 30])),
        jax.tree.map(lambda *x: np.stack(x), *(replace(fit_until_step(k), history=None) for k in (20, 30))),
    ):
        assert (result.status.tolist(), result.state.step.tolist()) == ([Status.STOPPED, Status.STALLED], [20, 25])
        np.testing.assert_allclose(result.params, ITERATES[[20, 10]], rtol=1e-11)


@pytest.mark.slow
@pytest.mark.parametrize("data", [DATA, sgdjax.Stream(lambda _: [DATA])], ids=["arrays", "stream"])
def test_history_contains_the_plateau_metric(data):
    records = [Record(lambda w: w[0]), Record(every=2)]
    stop = Plateau(99, lambda w: w[0], maximize=True)
    options = dict(key=KEY, epochs=4, batch_size=5, record=records, stop=stop)
    epoch_history, periodic_history = sgdjax.minimize(squares, np.zeros(3), data, SGD(0.05), **options).history
    np.testing.assert_array_equal(epoch_history.metric, epoch_history.values)
    np.testing.assert_array_equal(
        periodic_history.metric, [*[np.nan] * 4, epoch_history.values[1], *[np.nan] * 4, epoch_history.values[3]]
    )


@pytest.mark.slow
def test_params_selected_by_a_metric_have_status_stalled():
    stop = Plateau(99, metric=lambda w: jnp.abs(w))
    result = sgdjax.minimize(lambda w, y: jnp.cosh(w - y), 0.0, A, key=KEY, stop=stop)
    assert result.status is Status.STALLED
    assert 0 < result.params < 3
