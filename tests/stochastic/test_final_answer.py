"""Returned params and losses of runs that end between checks, resume without their stop, or have short batches."""

import pickle
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from problems import KEY, A, batches, half_square, regression, replay_sgd, squares

import sgdjax

DATA = regression(40)
SGD = sgdjax.SGD(0.01)
OPTIONS = dict(key=KEY, batch_size=4, sampler=sgdjax.Cyclic())
SOURCES = {"arrays": DATA, "stream": sgdjax.Stream(lambda _: [DATA])}


def compute_iterates(step_count):
    return replay_sgd(np.zeros(3), DATA, batches(40, step_count, batch_size=4, sampler=sgdjax.Cyclic()), 0.01)


def get_printed_loss(result):
    return float(re.search(r"loss: (\S+)", repr(result))[1])


@pytest.mark.parametrize("source", SOURCES)
def test_plateau_evaluates_the_last_partial_epoch(source):
    result = sgdjax.minimize(squares, np.zeros(3), SOURCES[source], SGD, steps=19, stop=sgdjax.Plateau(3), **OPTIONS)
    expected = compute_iterates(19)[-1]
    np.testing.assert_allclose(result.params, expected, rtol=1e-5)
    assert result.history.metric[-1] == pytest.approx(np.mean((DATA[0] @ expected - DATA[1]) ** 2), rel=1e-5)


def test_traced_plateau_returns_the_better_of_the_last_step_and_the_last_check():
    iterates = compute_iterates(19)

    def fit_params(target):
        stop = [sgdjax.GradientNorm(0.0), sgdjax.Plateau(3, lambda w: jnp.sum((w - target) ** 2))]
        return sgdjax.minimize(squares, np.zeros(3), DATA, SGD, steps=19, stop=stop, **OPTIONS).params

    np.testing.assert_allclose(jax.vmap(fit_params)(iterates[[11, 18]]), iterates[[10, 19]], rtol=1e-5)


def test_scoring_the_last_step_does_not_change_a_resumed_run():
    target = compute_iterates(15)[-1]
    stop = sgdjax.Plateau(2, lambda w: jnp.sum((w - target) ** 2))
    uninterrupted = sgdjax.minimize(squares, np.zeros(3), DATA, SGD, steps=33, stop=stop, **OPTIONS)
    interrupted = sgdjax.minimize(squares, np.zeros(3), DATA, SGD, steps=15, stop=stop, **OPTIONS)
    resumed = sgdjax.resume(squares, interrupted.state, DATA, SGD, steps=18, stop=stop)
    chex.assert_trees_all_equal((resumed.params, resumed.state), (uninterrupted.params, uninterrupted.state))
    np.testing.assert_allclose(sgdjax.resume(squares, interrupted.state, DATA, SGD, steps=0).params, target, rtol=1e-5)


HALF_STEP_SGD = sgdjax.SGD(0.5)
PLATEAU = sgdjax.Plateau(3, metric=lambda w: (w - 1.5) ** 2)


def run_past_best_iterate(stop=PLATEAU, epochs=99):
    """The iterates are 3 (1 − 2^−k), and k = 1 minimises the metric of PLATEAU."""
    return sgdjax.minimize(half_square, 0.0, A, HALF_STEP_SGD, key=KEY, epochs=epochs, batch_size=4, stop=stop)


@pytest.mark.parametrize("stop", [None, sgdjax.GradientNorm(0.0), [sgdjax.GradientNorm(0.0), PLATEAU]])
def test_resume_with_other_rules_returns_the_best_point(stop):
    assert sgdjax.resume(half_square, run_past_best_iterate().state, A, HALF_STEP_SGD, steps=0, stop=stop).params == 1.5


def test_steps_without_plateau_return_the_iterate_and_retain_the_best_point(tmp_path):
    continued = sgdjax.resume(half_square, run_past_best_iterate().state, A, HALF_STEP_SGD, steps=2)
    assert continued.params == 3 * (1 - 2**-6)
    sgdjax.save(tmp_path / "state", continued.state)
    state = sgdjax.restore(tmp_path / "state", run_past_best_iterate(None, 0).state)
    assert sgdjax.resume(half_square, state, A, HALF_STEP_SGD, steps=0).params == continued.params
    assert sgdjax.resume(half_square, state, A, HALF_STEP_SGD, steps=0, stop=PLATEAU).params == 1.5


@pytest.mark.parametrize(
    "options",
    [
        dict(method=SGD, epochs=1),
        dict(method=sgdjax.Averaged(SGD), epochs=3),
        dict(method=SGD, epochs=9, stop=sgdjax.Plateau(2, lambda w: w @ w)),
        pytest.param(dict(record=sgdjax.Record(at=[0])), marks=pytest.mark.slow),
    ],
    ids=["sgd", "averaged", "plateau", "auto"],
)
def test_printed_loss_is_that_of_the_returned_parameters(options):
    result = sgdjax.minimize(sgdjax.Penalized(squares, sgdjax.L2(0.5)), np.zeros(3), DATA, key=KEY, **options)
    w = np.asarray(result.params, float)
    expected = np.mean((DATA[0] @ w - DATA[1]) ** 2) + w @ w / 4
    assert get_printed_loss(result) == pytest.approx(expected, rel=1e-4)
    assert get_printed_loss(pickle.loads(pickle.dumps(result))) == pytest.approx(expected, rel=1e-4)


def test_printed_loss_of_a_short_run_on_large_data_is_labelled_an_estimate():
    y = np.random.default_rng(0).standard_normal(5_000_000, np.float32)
    result = sgdjax.minimize(half_square, 3.0, y, SGD, key=KEY, steps=1)
    assert "estimated" in repr(result)
    assert get_printed_loss(result) == pytest.approx(np.mean((float(result.params) - y) ** 2) / 2, rel=0.1)


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("split_step", [0, 3])
def test_history_means_weight_each_row_equally(is_stream, split_step):
    y = np.arange(9.0)
    data = sgdjax.Stream(lambda _: [y]) if is_stream else y
    objective = sgdjax.BatchLoss(lambda w, state, rows, key: (rows.mean() + 0 * w, (state, (rows == 8).mean())))
    record = [sgdjax.Record(every=6), sgdjax.Record(at=[4])]
    interrupted = sgdjax.minimize(objective, 0.0, data, SGD, steps=split_step, record=record, **OPTIONS)
    two_epoch_history, four_step_history = sgdjax.resume(
        objective, interrupted.state, data, SGD, steps=6 - split_step, record=record
    ).history
    np.testing.assert_allclose([two_epoch_history.aux[-1], two_epoch_history.batch_loss[-1]], [1 / 9, 4], rtol=1e-6)
    np.testing.assert_allclose(
        [four_step_history.aux[-1], four_step_history.batch_loss[-1]], [1 / 13, 42 / 13], rtol=1e-6
    )


BATCH_SIZE_LOSS = sgdjax.BatchLoss(lambda w, state, rows, key: (len(rows) + 0 * w, (state, None)))


@pytest.mark.parametrize(("batch_size", "expected"), [(None, (256**2 + 44**2) / 300), (100, 100), (999, 300)])
def test_evaluate_calls_a_batch_loss_at_the_given_size(batch_size, expected):
    for data in (np.zeros(300), sgdjax.Stream(lambda _: [np.zeros(300)])):
        assert sgdjax.evaluate(BATCH_SIZE_LOSS, 0.0, data, batch_size=batch_size) == pytest.approx(expected)


def test_evaluate_inside_a_run_uses_its_batch_size():
    stop = sgdjax.Plateau(1, lambda w: sgdjax.evaluate(BATCH_SIZE_LOSS, w, np.zeros(300)))
    result = sgdjax.minimize(
        BATCH_SIZE_LOSS, 0.0, np.zeros(20), optax.sgd(0.1), key=KEY, epochs=1, batch_size=10, stop=stop
    )
    assert result.history.metric[-1] == pytest.approx(10)
