"""Checks every method against the method contract. To cover a new method, add an entry to `TABLE`."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from problems import KEY, batches, keys, regression, replay, replay_sgd, squares, squares_gradient

import sgdjax

pytestmark = pytest.mark.filterwarnings("ignore::sgdjax.ConvergenceWarning")
DATA = regression()
STEP_COUNT = 20
BATCH_SIZE = 4
STEP_SIZE = 0.05


def create_replay(name):
    return lambda w, rows_by_step: replay(name, w, DATA, rows_by_step, STEP_SIZE, epoch_steps=6)


def replay_adam(w, rows_by_step):
    first_moment = second_moment = 0
    for k, rows in enumerate(rows_by_step, 1):
        g = squares_gradient(w, DATA, rows)
        first_moment = 0.9 * first_moment + 0.1 * g
        second_moment = 0.999 * second_moment + 0.001 * g**2
        w = w - STEP_SIZE * first_moment / (1 - 0.9**k) / (np.sqrt(second_moment / (1 - 0.999**k)) + 1e-8)
    return w


class MethodCase(NamedTuple):
    create_method: Any  # step size -> method
    replay: Any  # (start, rows_by_step) -> expected params


TABLE = {
    "sgd": MethodCase(sgdjax.SGD, lambda w, rows: replay_sgd(w, DATA, rows, STEP_SIZE)[-1]),
    "averaged": MethodCase(
        lambda rate: sgdjax.Averaged(sgdjax.SGD(sgdjax.InverseTime(rate, 2.0, 0.6)), start_step=5),
        lambda w, rows: replay_sgd(w, DATA, rows, lambda k: STEP_SIZE / (k + 2) ** 0.6)[6:].mean(0),
    ),
    "stochastic rounding": MethodCase(
        lambda rate: sgdjax.StochasticRounding(sgdjax.SGD(rate)),
        lambda w, rows: replay_sgd(w, DATA, rows, STEP_SIZE)[-1],
    ),
    "momentum": MethodCase(lambda rate: optax.sgd(rate, momentum=0.9), create_replay("momentum")),
    "adam": MethodCase(optax.adam, replay_adam),
    "saga": MethodCase(sgdjax.SAGA, create_replay("saga")),
    "svrg": MethodCase(sgdjax.SVRG, create_replay("svrg")),
    "auto": MethodCase(lambda _: sgdjax.Auto(), lambda w, rows: np.linalg.lstsq(*DATA)[0]),
}


@pytest.fixture(params=TABLE)
def case(request, x64):
    return TABLE[request.param]


def run_fit(case, rate=STEP_SIZE, key=KEY, steps=STEP_COUNT, start=None, data=DATA):
    start = np.zeros(3) if start is None else start
    return sgdjax.minimize(squares, start, data, case.create_method(rate), key=key, steps=steps, batch_size=BATCH_SIZE)


@pytest.mark.usual_compiler
def test_eager_run_matches_the_replay_resumes_exactly_and_compiles_once(case, compilations):
    uninterrupted = run_fit(case)
    expected = case.replay(np.zeros(3), batches(23, STEP_COUNT, batch_size=BATCH_SIZE))
    np.testing.assert_allclose(uninterrupted.params, expected, rtol=1e-11)

    for split_step in (
        s
        for s in (0, 1, 6, 13, STEP_COUNT)
        if s < uninterrupted.state.step or s == STEP_COUNT == uninterrupted.state.step
    ):
        interrupted = run_fit(case, steps=split_step)
        resumed = sgdjax.resume(
            squares, interrupted.state, DATA, case.create_method(STEP_SIZE), steps=STEP_COUNT - split_step
        )
        chex.assert_trees_all_equal((resumed.params, resumed.state), (uninterrupted.params, uninterrupted.state))

    other_key = jax.random.key(5)
    compilations.clear()
    run_fit(case, key=other_key, steps=77, start=np.ones(3))
    assert not compilations


@pytest.mark.slow
def test_jit_and_vmap_equal_eager(case):
    chex.clear_trace_counter()
    fit_params = chex.assert_max_traces(lambda key, rate: run_fit(case, rate, key).params, n=1)
    vmapped_fit = jax.jit(jax.vmap(fit_params, (0, None)))
    for rate in (STEP_SIZE, STEP_SIZE / 2):
        np.testing.assert_allclose(
            vmapped_fit(keys(3), rate), [run_fit(case, rate, key).params for key in keys(3)], rtol=1e-11
        )


@pytest.mark.slow
def test_grad_equals_finite_differences(case):
    def compute_score(rate, shift):
        return jnp.sum(run_fit(case, rate, data=(DATA[0], DATA[1] + shift)).params ** 2)

    h = 1e-6
    gradient = jax.jit(jax.grad(compute_score, (0, 1)))(STEP_SIZE, 0.0)
    rate_derivative = (compute_score(STEP_SIZE + h, 0.0) - compute_score(STEP_SIZE - h, 0.0)) / (2 * h)
    shift_derivative = (compute_score(STEP_SIZE, h) - compute_score(STEP_SIZE, -h)) / (2 * h)
    np.testing.assert_allclose(gradient, (rate_derivative, shift_derivative), rtol=1e-5, atol=1e-7)


@pytest.mark.slow
def test_params_structure_and_dtypes_are_preserved(case):
    start = {"a": jnp.zeros(1, jnp.bfloat16), "b": (jnp.zeros(1, jnp.float32), jnp.zeros(1, jnp.float64))}

    def concatenate_leaves(w):
        return jnp.concatenate([leaf.astype(float) for leaf in jax.tree.leaves(w)])

    def compute_loss(w, example):
        return squares(concatenate_leaves(w), example)

    result = sgdjax.minimize(
        compute_loss, start, DATA, case.create_method(STEP_SIZE), key=KEY, steps=STEP_COUNT, batch_size=BATCH_SIZE
    )
    chex.assert_trees_all_equal_shapes_and_dtypes(result.params, start)
    np.testing.assert_allclose(concatenate_leaves(result.params), run_fit(case).params, atol=0.05)
