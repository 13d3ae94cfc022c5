"""XLA and `_jax/tuning.py` select different code paths at certain sizes. The results must be the same."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import KEY, batches, half_square, keys, regression, replay, squares

import sgdjax

pytestmark = pytest.mark.usual_compiler
MODELS = {
    "dot": lambda w, x: x @ w,
    "column": lambda w, x: (x @ w[:, None])[0],
    "sum": lambda w, x: jnp.sum(x * w),
    "max": lambda w, x: jnp.max(x * w),
    "matrix": lambda w, x: jnp.tanh(w.reshape(2, -1) @ x[::2]) @ x[:2],
}


@pytest.mark.parametrize(("width", "batch_size"), [(4094, 1), (4096, 1), (20_000, 1), (4096, 2)])
@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_wide_rows_take_the_same_steps_as_a_plain_loop(model, width, batch_size):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(6, width)).astype("f4") / width**0.5
    start = rng.normal(size=width).astype("f4")

    def compute_loss(w, x):
        return (model(w, x) - 1) ** 2

    options = dict(key=KEY, epochs=1, batch_size=batch_size, sampler=sgdjax.Cyclic())
    result = sgdjax.minimize(compute_loss, start, x, sgdjax.SGD(0.1), **options)
    w = start
    compute_gradient = jax.jit(jax.grad(lambda w, rows: jax.vmap(compute_loss, (None, 0))(w, rows).mean()))
    for rows in x.reshape(-1, batch_size, width):
        w = w - 0.1 * compute_gradient(w, rows)
    np.testing.assert_allclose(result.params, w, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("sampler", [sgdjax.Shuffle(), sgdjax.Cyclic()])
@pytest.mark.parametrize(("name", "method"), [("sgd", sgdjax.SGD), ("saga", sgdjax.SAGA)])
def test_many_runs_with_a_short_batch_match_the_replay(x64, name, method, sampler):
    data = regression()
    seeds = keys(130)
    options = dict(steps=70, batch_size=4, sampler=sampler)

    def fit_params(key):
        return sgdjax.minimize(squares, np.ones(3), data, method(0.05), key=key, **options).params

    actual = jax.vmap(fit_params)(seeds)
    for run_index in (0, 129):
        expected = replay(name, np.ones(3), data, batches(23, key=seeds[run_index], **options), 0.05, epoch_steps=6)
        np.testing.assert_allclose(actual[run_index], expected, rtol=1e-10)


def test_gradient_through_a_large_batch_matches_the_closed_form(x64):
    y = np.linspace(0, 2, 5000)

    def run_two_steps(rate):
        return sgdjax.minimize(half_square, 0.0, y, sgdjax.SGD(rate), key=KEY, steps=2, batch_size=5000).params

    assert jax.grad(run_two_steps)(0.25) == pytest.approx(2 * (1 - 0.25))  # params = 1 − (1 − rate)²


def test_hessian_of_a_mean_over_many_rows_is_correct(x64):
    y = np.linspace(0, 2, 5000)
    hessians = jax.vmap(jax.hessian(lambda w: sgdjax.evaluate(half_square, w, y)))(jnp.zeros(2))
    np.testing.assert_allclose(hessians, 1)
