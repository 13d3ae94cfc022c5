import itertools

import jax
import numpy as np
import pytest
from problems import KEY, batches, keys, regression, replay_sgd, squares
from scipy import stats

import sgdjax
from sgdjax import Cyclic, Shuffle, WithReplacement, draw_batches

SAMPLERS = [Shuffle(), Shuffle(drop_last=True), WithReplacement(), Cyclic()]


def draw_epoch_orders(row_count, epoch_count, key=KEY):
    return np.asarray(draw_batches(key, row_count, steps=row_count * epoch_count)[0]).reshape(epoch_count, row_count)


def assert_uniform(counts):
    assert 1e-4 < stats.chisquare(np.ravel(counts)).pvalue < 1 - 1e-4


@pytest.mark.parametrize("batch_size", [1, 5])
@pytest.mark.parametrize("sampler", SAMPLERS, ids=repr)
def test_sgd_matches_a_numpy_replay_of_the_sampled_batches(x64, sampler, batch_size):
    data = regression()
    fit = sgdjax.minimize(
        squares,
        np.zeros(3),
        data,
        sgdjax.SGD(0.02),
        key=KEY,
        steps=3000,
        batch_size=batch_size,
        sampler=sampler,
    )
    rows = batches(23, 3000, batch_size=batch_size, sampler=sampler)
    np.testing.assert_allclose(fit.params, replay_sgd(np.zeros(3), data, rows, 0.02)[-1], rtol=1e-11)


@pytest.mark.parametrize("row_count", [1, 2, 3, 4, 7, 16, 17, 255, 1000, 65537, 1_000_003])
def test_shuffle_visits_each_row_once_per_epoch(row_count):
    order = draw_epoch_orders(row_count, 2)
    np.testing.assert_array_equal(np.sort(order, axis=1), np.tile(np.arange(row_count), (2, 1)))
    assert row_count < 7 or (order[0] != order[1]).any()


@pytest.mark.parametrize("row_count", [3, 4, 5])
def test_all_permutations_are_equally_likely(row_count):
    orders_by_key = jax.vmap(lambda seed: draw_batches(jax.random.key(seed), row_count, steps=row_count)[0][:, 0])(
        np.arange(120_000)
    )
    for orders in (draw_epoch_orders(row_count, 120_000), np.asarray(orders_by_key)):
        counts = np.unique(orders @ row_count ** np.arange(row_count), return_counts=True)[1]
        assert len(counts) == len(list(itertools.permutations(range(row_count))))
        assert_uniform(counts)


def test_index_pairs_are_equally_likely():
    orders = draw_epoch_orders(100, 100_000)
    for first, second in [(0, 1), (0, 8), (37, 38), (98, 99), (3, 99)]:
        counts = np.bincount(orders[:, first] * 100 + orders[:, second], minlength=10_000)
        assert_uniform(counts[~np.eye(100, dtype=bool).ravel()])


def test_adjacent_indices_in_a_large_shuffle_have_uniform_differences():
    order = draw_epoch_orders(300_007, 1)[0]
    assert_uniform(np.bincount((np.diff(order) % 300_007) * 1000 // 300_007))
    assert_uniform(np.bincount(np.diff(order) % 512))


@pytest.mark.parametrize("row_count", [7, 2**25, 10**9])
def test_replacement_is_uniform_at_any_size(row_count):
    indices = np.asarray(
        draw_batches(KEY, row_count, steps=50_000, batch_size=4, sampler=WithReplacement())[0], np.int64
    )
    bin_count = min(row_count, 64)
    assert_uniform(np.bincount(indices.ravel() * bin_count // row_count))
    assert_uniform(np.bincount(indices[:, 0] % bin_count * bin_count + indices[:, 1] % bin_count))


def test_short_batch_is_padded_with_its_own_rows():
    indices, weights = map(np.asarray, draw_batches(KEY, 10, steps=6, batch_size=4))
    np.testing.assert_array_equal(weights.sum(1), [4, 4, 2, 4, 4, 2])
    assert set(indices[2]) == set(indices[2, :2])


@pytest.mark.parametrize(("sampler", "steps_per_epoch"), list(zip(SAMPLERS, [5, 4, 5, 5], strict=True)), ids=repr)
def test_steps_per_epoch_depend_on_the_sampler(sampler, steps_per_epoch):
    fit = sgdjax.minimize(
        squares, np.zeros(3), regression(), sgdjax.SGD(0.02), key=KEY, epochs=3, batch_size=5, sampler=sampler
    )
    np.testing.assert_array_equal(fit.history.step, steps_per_epoch * np.arange(1, 4))


def test_indices_match_the_recorded_values():
    """Reproducibility requires the same indices on every device and JAX version."""
    assert batches(1000, 1, batch_size=6)[0].tolist() == [333, 656, 713, 77, 931, 797]
    assert batches(1000, 1, batch_size=6, sampler=WithReplacement())[0].tolist() == [
        950,
        979,
        747,
        462,
        254,
        449,
    ]


@pytest.mark.parametrize("sampler", [Shuffle(), WithReplacement()], ids=repr)
def test_indices_are_independent_of_step_count_jax_config_and_key_format(sampler):
    def draw_indices(key=KEY, steps=50):
        return np.asarray(draw_batches(key, 37, steps=steps, sampler=sampler)[0])[:50]

    expected = draw_indices()
    with jax.enable_x64(True), jax.threefry_partitionable(False):
        np.testing.assert_array_equal(draw_indices(), expected)
    np.testing.assert_array_equal(draw_indices(steps=90), expected)
    np.testing.assert_array_equal(draw_indices(jax.random.PRNGKey(0)), expected)
    assert (draw_indices(jax.random.key(1)) != expected).any()


@pytest.mark.parametrize(
    ("key", "message"),
    [(0, "jax.random.key"), (jax.random.key(0, impl="rbg"), "threefry"), (keys(3), "3 keys")],
)
def test_invalid_key_is_rejected(key, message):
    with pytest.raises((TypeError, ValueError), match=message):
        draw_batches(key, 5, steps=1)
