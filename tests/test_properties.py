"""Random shapes, pytrees, dtypes, batch sizes, samplers, methods and split points, against a NumPy replay."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from problems import batches, regression, replay, squares

import sgdjax

STEP_SIZE = 0.02
TREE_BUILDERS = [
    lambda w: w,
    lambda w: [w[:1], w[1:]],
    lambda w: {"a": w[0], "b": (None, w[1:].reshape(1, -1))},
]
ARRAY_CONVERTERS = [np.asarray, np.asfortranarray, jnp.asarray, np.ndarray.tolist, lambda x: np.repeat(x, 2, 0)[::2]]
SAMPLERS = [sgdjax.Shuffle(), sgdjax.Shuffle(drop_last=True), sgdjax.WithReplacement(), sgdjax.Cyclic()]
METHODS = {
    "sgd": sgdjax.SGD(STEP_SIZE),
    "momentum": optax.sgd(STEP_SIZE, momentum=0.9),
    "averaged": sgdjax.Averaged(sgdjax.SGD(STEP_SIZE)),
    "saga": sgdjax.SAGA(STEP_SIZE),
    "svrg": sgdjax.SVRG(STEP_SIZE),
}


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 5)) for seed in range(30)])
def test_random_run_matches_the_replay_and_resumes_exactly(seed):
    rng = np.random.default_rng(seed)

    def choose_option(options):
        return options[rng.integers(len(options))]

    row_count = choose_option([1, 2, 7, 16, 61, 300])
    feature_count = choose_option([1, 2, 5])
    step_count = int(rng.integers(1, 200))
    name = list(METHODS)[seed % 5]
    sampler = choose_option(SAMPLERS)
    build_tree = choose_option(TREE_BUILDERS)
    convert_array = choose_option(ARRAY_CONVERTERS)
    batch_size = choose_option([1, row_count, int(rng.integers(1, row_count + 1))])
    dtype = choose_option([np.float32, np.float64])
    key = jax.random.key(seed)
    data = regression(row_count, feature_count, seed)
    split_step = int(rng.integers(step_count + 1))

    def concatenate_leaves(w):
        return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(w)])

    def compute_loss(w, row):
        return squares(concatenate_leaves(w), (row["x"], row["y"]))

    with jax.enable_x64(dtype == np.float64):
        start = build_tree(np.zeros(feature_count, dtype))
        converted_data = {"x": convert_array(data[0]), "y": convert_array(data[1])}
        options = dict(key=key, batch_size=batch_size, sampler=sampler)
        uninterrupted = sgdjax.minimize(compute_loss, start, converted_data, METHODS[name], steps=step_count, **options)
        interrupted = sgdjax.minimize(compute_loss, start, converted_data, METHODS[name], steps=split_step, **options)
        resumed = sgdjax.resume(
            compute_loss, interrupted.state, converted_data, METHODS[name], steps=step_count - split_step
        )
        chex.assert_trees_all_equal_shapes_and_dtypes(uninterrupted.params, start)
        chex.assert_trees_all_equal((resumed.params, resumed.state), (uninterrupted.params, uninterrupted.state))
        actual = np.asarray(concatenate_leaves(uninterrupted.params))

    epoch_steps = row_count // batch_size if getattr(sampler, "drop_last", False) else -(-row_count // batch_size)
    expected = replay(
        name, np.zeros(data[0].shape[1]), data, batches(row_count, step_count, **options), STEP_SIZE, epoch_steps
    )
    np.testing.assert_allclose(actual, expected, atol=1e-11 if dtype == np.float64 else 1e-4)
