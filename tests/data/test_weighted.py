import chex
import jax
import numpy as np
import optax
import pytest
from problems import KEY, batches, regression, squares
from scipy import stats

import sgdjax
from sgdjax import SAGA, SGD, SVRG, GradientNorm, Weighted

DATA = X, Y = regression()
WEIGHTS = np.random.default_rng(1).lognormal(size=23)


@pytest.mark.parametrize("seed", range(40))
def test_alias_table_gives_each_row_its_probability(seed):
    rng = np.random.default_rng(seed)
    row_count = rng.choice([1, 2, 7, 1000])
    weights = [rng.lognormal(0, 3, row_count), rng.integers(0, 3, row_count), np.full(row_count, 0.1)][seed % 3] + (
        np.arange(row_count) == 0
    ) * (seed % 3 == 1)
    cutoffs, aliases, _ = map(np.asarray, Weighted(weights, unbiased=False).table)
    acceptance_probabilities = cutoffs / 2**32
    actual = (acceptance_probabilities + np.bincount(aliases, 1 - acceptance_probabilities, row_count)) / row_count
    np.testing.assert_allclose(actual, weights / weights.sum(), atol=1e-9)
    assert not actual[weights == 0].any()


def test_draws_follow_the_weights_and_are_the_same_when_traced(x64):
    def draw_weighted_batches(weights):
        return sgdjax.draw_batches(KEY, 23, steps=4000, batch_size=25, sampler=Weighted(weights))

    indices, scales = draw_weighted_batches(WEIGHTS)
    assert stats.chisquare(np.bincount(indices.ravel()), 1e5 * WEIGHTS / WEIGHTS.sum()).pvalue > 1e-3
    np.testing.assert_allclose(scales, WEIGHTS.mean() / WEIGHTS[indices], rtol=1e-6)
    np.testing.assert_array_equal(
        jax.jit(jax.vmap(draw_weighted_batches))(np.stack([WEIGHTS[::-1], WEIGHTS]))[0][1], indices
    )


@pytest.mark.slow
def test_importance_sampling_matches_a_numpy_replay_across_a_checkpoint(x64, tmp_path):
    w = np.zeros(3)
    sampler = Weighted(WEIGHTS)
    for rows in np.asarray(sgdjax.draw_batches(KEY, 23, steps=20, batch_size=3, sampler=sampler)[0]):
        w = w - 0.01 * 2 * ((X[rows] @ w - Y[rows]) * WEIGHTS.mean() / WEIGHTS[rows]) @ X[rows] / 3

    def run_minimize(steps, sampler):
        return sgdjax.minimize(
            squares, np.zeros(3), DATA, SGD(0.01), key=KEY, steps=steps, batch_size=3, sampler=sampler
        )

    sgdjax.save(tmp_path / "state", run_minimize(7, sampler).state)
    state = sgdjax.restore(tmp_path / "state", run_minimize(0, Weighted(np.ones(23))).state)
    actual = sgdjax.resume(squares, state, DATA, SGD(0.01), steps=13)
    np.testing.assert_allclose(actual.params, w, rtol=1e-11)
    chex.assert_trees_all_equal(actual.state, run_minimize(20, sampler).state)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "unbiased"), [(SAGA(), True), (SVRG(), True), (sgdjax.Auto(), True), (SVRG(), False)]
)
def test_run_minimizes_the_weighted_mean_only_if_unbiased_is_false(x64, method, unbiased):
    sqrt_weights = np.ones(23) if unbiased else np.sqrt(WEIGHTS)
    options = dict(key=KEY, epochs=2000, batch_size=2, sampler=Weighted(WEIGHTS, unbiased), stop=GradientNorm(1e-9))
    fit = sgdjax.minimize(squares, np.zeros(3), DATA, method, **options)
    assert fit.status is sgdjax.Status.CONVERGED
    np.testing.assert_allclose(fit.params, np.linalg.lstsq(sqrt_weights[:, None] * X, sqrt_weights * Y)[0], rtol=1e-6)


def test_biased_sampling_that_raises_the_unweighted_loss_is_not_divergence():
    y = np.append(np.zeros(999), 50.0)
    sampler = Weighted(np.arange(1000) == 999, unbiased=False)
    fit = sgdjax.minimize(lambda w, y: (w - y) ** 2, 0.05, y, SGD(0.25), key=KEY, steps=99, sampler=sampler)
    assert fit.params == pytest.approx(50)


@pytest.mark.parametrize(
    ("create_sampler", "overrides", "message"),
    [
        (lambda: Weighted(-WEIGHTS), {}, "at least 0"),
        (lambda: Weighted(np.arange(23)), {}, "Row 0 has weight 0"),
        (lambda: Weighted(WEIGHTS[:9]), {}, "9 weights, but the data has 23 rows"),
        (lambda: Weighted(WEIGHTS, False), dict(method=SAGA()), "plain mean"),
        (lambda: Weighted(WEIGHTS), dict(data=sgdjax.Stream(lambda _: [DATA])), "read in order"),
        (
            lambda: Weighted(WEIGHTS),
            dict(loss=sgdjax.BatchLoss(lambda w, s, b, k: (w.sum(), (s, None)))),
            "cannot weigh",
        ),
    ],
)
def test_invalid_weighted_sampler_configuration_is_rejected(create_sampler, overrides, message):
    arguments = dict(loss=squares, params=np.zeros(3), data=DATA, method=optax.sgd(0.1), key=KEY, steps=1) | overrides
    with pytest.raises(ValueError, match=message):
        sgdjax.minimize(**arguments, sampler=create_sampler())


def test_shuffle_once_repeats_one_permutation_in_memory():
    first, second = np.concatenate(batches(23, 12, batch_size=4, sampler=sgdjax.ShuffleOnce())).reshape(2, 23)
    assert sorted(first) == list(range(23)) != first.tolist() == second.tolist()


def test_shuffle_once_repeats_one_permutation_on_a_stream():
    stream = sgdjax.Stream(lambda _: [np.arange(9.0)])
    record = sgdjax.Record(lambda w: w, every=1)
    options = dict(key=KEY, epochs=2, sampler=sgdjax.ShuffleOnce(), record=record)
    visited_rows = sgdjax.minimize(
        lambda w, y: (w - y) ** 2 / 2, 4.0, stream, SGD(1.0), **options
    ).history.values.tolist()
    assert sorted(visited_rows[:9]) == list(range(9)) != visited_rows[:9] == visited_rows[9:]
