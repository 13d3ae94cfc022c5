import itertools
import sqlite3

import chex
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from problems import KEY, half_square, regression, squares

import sgdjax
from sgdjax import SGD, Cyclic, Record, Shuffle, Stream
from sgdjax.data.streams import readers

pytestmark = pytest.mark.usefixtures("x64")
X, Y = regression(103)


@pytest.fixture(autouse=True)
def use_small_windows(monkeypatch):
    monkeypatch.setattr(readers, "WINDOW_BYTES", 1024)  # 32 rows


def create_stream(split_indices=(1, 1, 40, 47, 100), data=(X, Y)):
    return Stream(lambda epoch: zip(*(np.split(leaf, split_indices) for leaf in data), strict=True))


def run_minimize(data, loss=squares, method=SGD(0.05), **options):
    return sgdjax.minimize(loss, np.zeros(3), data, method, key=KEY, **{"batch_size": 4} | options)


@pytest.mark.parametrize(
    "options",
    [
        dict(epochs=3, record=Record(lambda w: w)),
        dict(steps=61, record=Record(lambda w: w, every=9), batch_size=1),
        dict(epochs=50, stop=sgdjax.GradientNorm(0.1)),
        dict(
            epochs=50,
            stop=sgdjax.Plateau(2, min_delta=1e-3),
            loss=sgdjax.BatchLoss(lambda w, _, b, key: (jnp.mean((b[0] @ w - b[1]) ** 2), (None, len(b[1])))),
        ),
    ],
    ids=["epochs", "steps", "gradient norm", "plateau and batch loss"],
)
@pytest.mark.slow
def test_cyclic_run_on_a_stream_matches_the_run_in_memory(options):
    actual = run_minimize(create_stream(), sampler=Cyclic(), **options)
    expected = run_minimize((X, Y), sampler=Cyclic(), **options)
    assert (actual.status, actual.state.step) == (expected.status, expected.state.step)

    def get_compared_fields(result):
        return (
            result.params,
            result.history.step,
            result.history.batch_loss,
            result.history.values,
            result.history.aux,
        )

    chex.assert_trees_all_close(get_compared_fields(actual), get_compared_fields(expected), rtol=1e-11)


@pytest.mark.parametrize(("drop_last", "row_count"), [(False, 103), (True, 96)])
def test_shuffle_visits_each_row_once_per_epoch_in_a_new_order(drop_last, row_count):
    def record_batch(w, state, batch, key):
        return w.sum(), (
            (state[0].at[state[1] + jnp.arange(len(batch[0]))].set(batch[0]), state[1] + len(batch[0])),
            None,
        )

    objective = sgdjax.BatchLoss(record_batch, (jnp.full(2 * row_count, -1), 0))
    visited_rows, count = run_minimize(
        create_stream(data=[np.arange(103)]), objective, epochs=2, batch_size=8, sampler=Shuffle(drop_last)
    ).model_state
    first, second = np.reshape(visited_rows, (2, row_count)).tolist()
    assert count == 2 * len(set(first)) == 2 * len(set(second)) == 2 * row_count
    assert sorted(first) != first != second


def test_resume_is_exact_and_new_chunk_sizes_do_not_recompile(compilations):
    method = optax.adam(0.1)
    expected = run_minimize(create_stream(), method=method, epochs=3)
    np.testing.assert_array_equal(expected.history.passes, [1, 2, 3])
    for split_step in (0, 5, 8, 26, 30):
        partial_fit = run_minimize(create_stream(), method=method, steps=split_step)
        chex.assert_trees_all_equal(
            sgdjax.resume(squares, partial_fit.state, create_stream(), method, steps=78 - split_step).state,
            expected.state,
        )
    assert sgdjax.resume(squares, partial_fit.state, create_stream(), method, epochs=2).state.step == 82
    compilations.clear()
    run_minimize(create_stream((3, 17, 90), regression(95)), method=method, epochs=2)
    assert not compilations


def test_read_error_carries_a_resumable_partial_result():
    def read_chunks_with_error(epoch):
        yield X[:50], Y[:50]
        if epoch == 1:
            raise OSError("disk gone")
        yield X[50:], Y[50:]

    with pytest.raises(OSError, match="disk gone") as caught:
        run_minimize(Stream(read_chunks_with_error), epochs=3)
    assert caught.value.result.state.step == 26 + 12
    resumed = sgdjax.resume(squares, caught.value.result.state, create_stream([50]), SGD(0.05), steps=40)
    np.testing.assert_array_equal(resumed.params, run_minimize(create_stream([50]), epochs=3).params)


def test_nan_in_a_chunk_raises_with_the_partial_result():
    with pytest.raises(ValueError, match=r"chunk 4: data\[1\] holds NaN at row 3") as caught:
        run_minimize(create_stream(data=(X, np.where(np.arange(103) == 50, np.nan, Y))), epochs=1)
    assert caught.value.result.state.step == 11


def test_divergence_on_a_stream_raises():
    with pytest.raises(sgdjax.DivergenceError):
        run_minimize(create_stream(), method=SGD(5.0), epochs=1)


@pytest.mark.slow
def test_memory_map_matches_in_memory_arrays(tmp_path):
    np.save(tmp_path / "x.npy", X)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r+")
    for sampler in (Shuffle(), sgdjax.WithReplacement()):
        actual, expected = (run_minimize((x, Y), epochs=2, sampler=sampler) for x in (mapped, X))
        chex.assert_trees_all_close((actual.params, actual.history), (expected.params, expected.history), rtol=1e-11)
    for data in ((mapped, Y), create_stream()):
        assert sgdjax.evaluate(squares, np.ones(3), data) == pytest.approx(np.mean((X.sum(1) - Y) ** 2))


@pytest.mark.slow
def test_only_sampled_rows_of_a_memory_map_are_read(tmp_path):
    np.save(tmp_path / "x.npy", X)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r+")
    mapped[90] = np.nan
    assert run_minimize((mapped, Y), steps=3, sampler=Cyclic()).state.step == 3
    with pytest.raises(ValueError, match="row 90"):
        run_minimize((mapped, Y), epochs=1)


def test_unsupported_options_and_inconsistent_streams_are_rejected():
    one_shot_iterator = iter([(X, Y)])
    for data, options, message in [
        (create_stream(), dict(method=sgdjax.SVRG()), "SVRG needs the whole data set"),
        (create_stream(), dict(sampler=sgdjax.WithReplacement()), "with replacement"),
        (Stream(lambda epoch: one_shot_iterator), {}, "fresh iterable"),
        (Stream(lambda epoch: [(X, Y), (X[:, :2], Y)]), {}, "which the loss cannot take"),
        (Stream(lambda epoch: [(X, Y), (X, Y, Y)]), {}, "first chunk had"),
    ]:
        with pytest.raises(ValueError, match=message):
            run_minimize(data, epochs=2, **options)


def test_stream_in_a_sweep_is_rejected():
    with pytest.raises(ValueError, match="eager"):
        sgdjax.sweep(lambda rate: run_minimize(create_stream(), method=SGD(rate), epochs=1), rate=[0.1])


def estimate_mean(stream, method=SGD(sgdjax.InverseTime(1.0)), **options):
    return sgdjax.minimize(half_square, 0.0, stream, method, key=KEY, **options)


def test_generator_runs_on_the_callers_thread_with_its_settings():
    connection = sqlite3.connect(":memory:")
    pd.DataFrame({"y": np.arange(1000.0)}).to_sql("t", connection)

    def read_frames():
        return pd.read_sql("select y from t", connection, chunksize=10)

    stream = Stream(lambda _: (jnp.asarray(frame["y"].to_numpy()) + 1e-9 for frame in read_frames()))
    assert estimate_mean(stream, epochs=2, stop=sgdjax.Plateau(5)).params == pytest.approx(499.5 + 1e-9, abs=1e-11)
    connection.close()


@pytest.mark.parametrize("order", [1, -1])
def test_sorted_stream_is_not_reported_as_diverged(order):
    stream = Stream(lambda _: [np.full(512, 0.01), np.full(512, 10.0)][::order])
    result = estimate_mean(stream, epochs=3)
    assert result.params == pytest.approx(5.005)
    resumed = sgdjax.resume(half_square, result.state, stream, SGD(sgdjax.InverseTime(1.0)), steps=5)
    assert resumed.status is sgdjax.Status.COMPLETED


def test_divergence_is_confirmed_on_an_infinite_or_one_shot_stream():
    one_shot_iterator = iter([np.ones(9)])
    for stream in (Stream(lambda _: itertools.repeat(np.ones(9))), Stream(lambda _: one_shot_iterator)):
        with pytest.raises(sgdjax.DivergenceError, match="times worse"):
            estimate_mean(stream, SGD(5.0), steps=8)


def test_method_that_needs_all_rows_is_rejected_before_any_is_read():
    with pytest.raises(ValueError, match="SAGA needs the whole data set"):
        sgdjax.minimize(half_square, 0.0, Stream(lambda _: pytest.fail("the stream was read")), sgdjax.SAGA(), key=KEY)


@pytest.mark.slow
@pytest.mark.parametrize("drop_last", [False, True])
def test_variable_length_rows_match_a_replay_and_resume_without_recompiling(x64, drop_last, compilations):
    rng = np.random.default_rng(0)
    ragged_chunks = [
        np.tile(rng.normal(size=length), (row_count, 1))
        for row_count, length in [(5, 2), (2, 2), (4, 3), (1, 2), (7, 5), (3, 3)]
    ]

    def compute_loss(w, row):
        return (w - row.sum()) ** 2 / 2

    method = optax.sgd(lambda count: 0.1)
    options = dict(key=KEY, batch_size=3, sampler=Shuffle(drop_last=True) if drop_last else Cyclic())
    ragged_chunks[1] = ragged_chunks[0][:2]
    w = 0.0
    step_count = 0
    for same_shape_rows in 2 * [np.concatenate(ragged_chunks[:2]), *ragged_chunks[2:]]:
        for start_index in range(0, len(same_shape_rows) - 2 * drop_last, 3):
            w = w - 0.1 * (w - same_shape_rows[start_index : start_index + 3].sum(1).mean())
            step_count = step_count + 1
    stream = Stream(lambda _: ragged_chunks)
    full_fit = sgdjax.minimize(compute_loss, 0.0, stream, method, epochs=2, **options)
    assert (full_fit.state.step, full_fit.params) == (step_count, pytest.approx(w, rel=1e-12))
    compilations.clear()
    for split_step in range(1, step_count // 2 + 2):
        partial_fit = sgdjax.minimize(compute_loss, 0.0, stream, method, steps=split_step, **options)
        assert split_step > 1 or not compilations
        assert (
            sgdjax.resume(compute_loss, partial_fit.state, stream, method, steps=step_count - split_step).params
            == full_fit.params
        )


@pytest.mark.slow
def test_stream_with_too_many_row_shapes_is_rejected():
    def compute_loss(w, row):
        return (w - row.sum()) ** 2 / 2

    with pytest.raises(ValueError, match="over 16 shapes"):
        sgdjax.evaluate(compute_loss, 0.0, Stream(lambda _: (np.ones((1, n)) for n in range(1, 99))))
