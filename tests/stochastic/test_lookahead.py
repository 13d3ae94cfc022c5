"""A run may compute steps ahead of its callbacks without changing the results that they receive."""

import copy
import dataclasses

import chex
import jax
import numpy as np
import pytest
from problems import KEY, batches, regression, replay_sgd, squares

import sgdjax
from sgdjax.stochastic import lookahead
from sgdjax.stochastic.lookahead import LazyResult

STEP_COUNT = 300


@pytest.fixture(autouse=True)
def _force_lookahead(monkeypatch):
    monkeypatch.setattr(lookahead, "_MAX_SECONDS", 1e3)  # makes lookahead independent of machine speed


def run_fit(record=None, step_count=STEP_COUNT, rate=0.01):
    return sgdjax.minimize(
        squares, np.zeros(3), regression(), sgdjax.SGD(rate), key=KEY, steps=step_count, record=record
    )


def create_per_step_record(callback):
    return sgdjax.Record(every=1, callback=callback)


def test_each_callback_receives_the_result_of_its_step(x64):
    calls = []
    result_types = set()

    def record_call(result):
        result_types.add(type(result))
        calls.append((result.history.step[-1], result.params))

    run_fit(create_per_step_record(record_call))
    steps, params = zip(*calls, strict=True)
    assert steps == tuple(range(1, STEP_COUNT + 1))
    assert LazyResult in result_types
    assert all(isinstance(w, jax.Array) for w in params)
    np.testing.assert_allclose(
        params, replay_sgd(np.zeros(3), regression(), batches(23, STEP_COUNT), 0.01)[-STEP_COUNT:], 1e-9
    )


@pytest.mark.parametrize(
    "transform_result",
    [lambda r: r, lambda r: jax.tree.map(lambda x: x, r), copy.deepcopy, lambda r: dataclasses.replace(r, params=0)],
    ids=["itself", "mapped", "copied", "replaced"],
)
def test_result_retained_by_a_callback_is_complete(transform_result):
    retained = []
    run_fit(
        create_per_step_record(
            lambda result: len(result.history.step) == 150 and retained.append(transform_result(result))
        )
    )
    assert isinstance(retained[0], sgdjax.Result)
    assert len(retained[0].history.step) == 150
    chex.assert_trees_all_equal(retained[0].state, run_fit(create_per_step_record(id), 150).state)


@pytest.mark.parametrize("error_type", [StopIteration, KeyError])
def test_callback_exception_ends_the_run_at_that_step(error_type):
    def raise_at_step_150(result):
        if result.history.step[-1] == 150:
            raise error_type

    try:
        final_result = run_fit(create_per_step_record(raise_at_step_150))
    except KeyError as error:
        final_result = error.result
    assert (final_result.status is sgdjax.Status.STOPPED) == (error_type is StopIteration)
    assert len(final_result.history.step) == 150
    chex.assert_trees_all_equal(final_result.state, run_fit(create_per_step_record(id), 150).state)


def test_callbacks_of_several_records_run_in_step_order():
    calls = []

    def record_history_lengths(result):
        calls.append((len(result.history[0].step), len(result.history[1].step)))

    run_fit(
        [
            sgdjax.Record(every=2, callback=record_history_lengths),
            sgdjax.Record(every=3, callback=record_history_lengths),
        ]
    )
    assert calls == [
        (step // 2, step // 3) for step in range(1, STEP_COUNT + 1) for period in (2, 3) if step % period == 0
    ]


def test_callback_receives_every_finite_loss_before_divergence():
    losses = []
    with pytest.raises(sgdjax.DivergenceError):
        run_fit(create_per_step_record(lambda result: losses.append(result.history.batch_loss[-1])), rate=1.0)
    assert np.isfinite(losses).all()
    assert max(losses) > 1e33
