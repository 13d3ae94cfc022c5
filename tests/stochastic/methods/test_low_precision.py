import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import KEY, assert_mean, half_square, keys

import sgdjax
from sgdjax import SGD, StochasticRounding


@pytest.mark.parametrize(("dtype", "stalled_value"), [(jnp.bfloat16, 0.8046875), (jnp.float16, 0.9755859375)])
def test_float32_copy_and_stochastic_rounding_converge_where_round_to_nearest_stalls(dtype, stalled_value):
    w = np.float32(0)
    for _ in range(3000):
        w = np.float32(np.dtype(dtype).type(w - np.float32(0.01) * (w - 1)))
    assert w == stalled_value
    for method in (SGD(0.01), StochasticRounding(SGD(0.01))):
        assert sgdjax.minimize(half_square, dtype(0), jnp.ones(1, dtype), method, key=KEY, steps=3000).params == 1


@pytest.mark.parametrize(("dtype", "step_size", "sign"), [(jnp.bfloat16, 2.0**-9, 1), (jnp.float16, 2.0**-12, -1)])
def test_stochastic_rounding_has_the_expected_mean_and_variance(dtype, step_size, sign):
    method = StochasticRounding(SGD(step_size))
    start = jnp.full(2, sign, dtype)

    def run_fit(key):
        return sgdjax.minimize(lambda w, _: -sign * w.sum(), start, np.zeros(1), method, key=key, steps=256)

    result = sgdjax.sweep(run_fit, key=keys(4000))
    displacements = sign * np.asarray(result.params, float) - 1
    assert_mean(displacements[:, 0], 256 * step_size)
    assert_mean((displacements[:, 0] - 256 * step_size) ** 2, 256 * 3 * step_size**2)  # 3/1024 for bfloat16
    assert_mean(np.prod(displacements - 256 * step_size, axis=1), 0)
    assert jax.tree.leaves(result.state.params)[0].dtype == dtype
