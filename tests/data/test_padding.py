"""Small datasets with similar row counts share one compiled program. Padding changes neither indices nor results."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from problems import KEY

import sgdjax
from sgdjax.data import randomness

LOGISTIC = sgdjax.Linear(optax.sigmoid_binary_cross_entropy)
RUN_OPTIONS = {
    "Auto": {},
    "SGD": dict(method=sgdjax.SGD(0.05), epochs=3),
    "descent": dict(method=sgdjax.SGD(0.5), epochs=9, batch_size="all"),
    "Adam": dict(method=optax.adam(0.05), epochs=3, sampler=sgdjax.Shuffle(drop_last=True)),
    "SAGA": dict(method=sgdjax.Averaged(sgdjax.SAGA()), epochs=3, batch_size=5),
    "SVRG": dict(method=sgdjax.SVRG(), epochs=3, sampler=sgdjax.WithReplacement(), stop=sgdjax.GradientNorm(1e-9)),
    "AutoSGD": dict(method=sgdjax.AutoSGD(), epochs=3, batch_size=16),
}


def create_dataset(row_count):
    rng = np.random.default_rng(row_count)
    x = rng.standard_normal((row_count, 3))
    return x, 1.0 * (x[:, 0] + rng.logistic(size=row_count) > 0)


def run_method(name, data):
    options = {key: len(data[0]) if setting == "all" else setting for key, setting in RUN_OPTIONS[name].items()}
    return sgdjax.minimize(LOGISTIC, np.zeros(3), data, key=KEY, **options)


@pytest.mark.parametrize("name", RUN_OPTIONS)
def test_similar_row_counts_do_not_recompile(name, compilations):
    sgdjax.evaluate(LOGISTIC, run_method(name, create_dataset(70)).params, create_dataset(70))
    compilations.clear()
    # Full-batch descent evaluates the padding rows at every step, so it uses less padding.
    for row_count in (65, 96, 101, 128) + (201, 256) * (name != "descent"):
        sgdjax.evaluate(LOGISTIC, run_method(name, create_dataset(row_count)).params, create_dataset(row_count))
    assert not compilations


@pytest.mark.parametrize("name", RUN_OPTIONS)
def test_padded_run_matches_the_unpadded_run(name, x64):
    data = create_dataset(83)
    eager, traced = run_method(name, data), jax.jit(lambda: run_method(name, data))()  # a traced run is never padded
    np.testing.assert_allclose(eager.params, traced.params, rtol=1e-9)
    chex.assert_trees_all_equal_shapes_and_dtypes(eager.state, traced.state)
    np.testing.assert_array_equal(eager.state.metadata, traced.state.metadata)
    if name != "Auto":
        chex.assert_trees_all_close(eager.history, traced.history, rtol=1e-9)


def test_resumed_saga_state_is_bitwise_equal_to_the_uninterrupted_state():
    data = create_dataset(83)
    method = sgdjax.SAGA()
    partial_fit = sgdjax.minimize(LOGISTIC, np.zeros(3), data, method, key=KEY, steps=100)
    expected = sgdjax.minimize(LOGISTIC, np.zeros(3), data, method, key=KEY, steps=250)
    chex.assert_trees_all_equal(
        sgdjax.resume(LOGISTIC, partial_fit.state, data, method, steps=150).state, expected.state
    )


@pytest.mark.parametrize("sample_indices", [randomness.permute, randomness.draw_uniform])
def test_traced_row_count_gives_the_same_indices(sample_indices):
    seeds = randomness.hash_seeds(jnp.array([3, 4], jnp.uint32), jnp.uint32(5))
    sample_jitted = jax.jit(lambda positions, row_count: sample_indices(seeds, positions, row_count))
    for row_count in (1, 2, 3, 4, 7, 15, 16, 17, 41, 255, 256, 1625, 1626, 2**15):
        positions = jnp.arange(16, dtype=jnp.uint32) % row_count
        np.testing.assert_array_equal(
            sample_jitted(positions, np.int32(row_count)), sample_indices(seeds, positions, row_count)
        )


def test_infinite_row_gives_an_infinite_mean():
    assert sgdjax.evaluate(lambda w, y: -jnp.log(w * y), 1.0, np.arange(5.0)) == np.inf
