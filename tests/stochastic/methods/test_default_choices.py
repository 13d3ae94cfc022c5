"""Default step sizes and methods converge to the minimiser, and unsupported optimisers are rejected."""

import itertools

import numpy as np
import optax
import pytest
from problems import KEY, regression, squares

import sgdjax


class ReversedSampler(sgdjax.extend.Sampler):
    distinct = True

    def sample(self, request):
        return request.rows - 1 - request.positions


@pytest.mark.slow
@pytest.mark.parametrize("method", [sgdjax.SAGA(), sgdjax.SVRG()], ids=["SAGA", "SVRG"])
@pytest.mark.parametrize("sampler", [sgdjax.ShuffleOnce(), sgdjax.Cyclic(), ReversedSampler()], ids=str)
def test_default_step_converges_on_sorted_rows_in_a_fixed_order(method, sampler):
    angles = np.linspace(0, np.pi, 240)
    for x in (np.c_[np.cos(angles), np.sin(angles)], np.repeat(np.eye(2), [30, 210], 0), np.c_[angles**0, angles - 1]):
        y = x.sum(1) + np.random.default_rng(0).normal(size=240)
        result = sgdjax.minimize(squares, np.zeros(2), (x, y), method, key=KEY, epochs=300, sampler=sampler)
        np.testing.assert_allclose(result.params, np.linalg.lstsq(x, y)[0], atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("method", [sgdjax.SAGA(), sgdjax.SVRG()], ids=["SAGA", "SVRG"])
def test_default_step_converges_with_a_last_batch_of_one_row(method):
    x, y = regression(401, 50)
    result = sgdjax.minimize(squares, np.zeros(50), (x, y), method, key=KEY, epochs=3000, batch_size=400)
    np.testing.assert_allclose(result.params, np.linalg.lstsq(x, y)[0], atol=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "objective", [sgdjax.Linear(optax.l2_loss), sgdjax.LeastSquares(lambda w, x: x @ w)], ids=["linear", "squares"]
)
def test_steps_and_batch_size_do_not_change_the_default_for_a_streamed_regression(objective):
    x, y = regression()
    x = x * [1, 1e3, 1e-3]
    result = sgdjax.minimize(objective, np.zeros(3), sgdjax.Stream(lambda _: [(x, y)]), steps=50, batch_size=8)
    np.testing.assert_allclose(result.params, np.linalg.lstsq(x, y)[0], rtol=1e-3)


@pytest.mark.slow
def test_default_method_rejects_an_infinite_stream():
    stream = sgdjax.Stream(lambda _: itertools.repeat((np.ones((2**18, 1), np.float32), np.ones(2**18, np.float32))))
    with pytest.raises(ValueError, match=r"endless.*AutoSGD"):
        sgdjax.minimize(sgdjax.Linear(optax.l2_loss), np.zeros(1), stream, steps=10)


def fit_embedding_table(method, loss=lambda table, index: table[index] ** 2):
    return sgdjax.minimize(loss, np.ones(5), np.arange(5), method, key=KEY, steps=2)


@pytest.mark.parametrize(
    "optimizer",
    [optax.MultiSteps(optax.sgd(0.1), 2), optax.chain(optax.apply_every(2), optax.sgd(0.1))],
    ids=["MultiSteps", "apply_every"],
)
def test_lazy_rejects_gradient_accumulation(optimizer):
    with pytest.raises(ValueError, match="Lazy cannot wrap MultiSteps"):
        fit_embedding_table(sgdjax.Lazy(optimizer))


def test_lazy_rejects_a_loss_without_an_embedding_table():
    with pytest.raises(ValueError, match="no embedding table"):
        fit_embedding_table(sgdjax.Lazy(optax.adam(0.1)), lambda table, index: table[index] * table.sum())


@pytest.mark.parametrize(
    "wrap",
    [
        lambda method: optax.MultiSteps(method, 2),
        lambda method: optax.MultiSteps(method, 2).gradient_transformation(),
        lambda method: optax.chain(optax.clip(1.0), method),
        lambda method: optax.apply_if_finite(method, 3),
        lambda method: optax.multi_transform({"all": method}, "all"),
    ],
    ids=["MultiSteps", "its transformation", "chain", "apply_if_finite", "multi_transform"],
)
def test_sgdjax_method_inside_an_optax_wrapper_is_rejected(wrap):
    with pytest.raises(TypeError, match=r"SGD is an sgdjax method.*optax"):
        fit_embedding_table(wrap(sgdjax.SGD(0.1)))


def test_leaf_outside_an_optax_mask_is_rejected():
    method = optax.masked(optax.sgd(0.1), {"a": True, "b": False})
    with pytest.raises(ValueError, match=r"params\['b'\].*ascent"):
        sgdjax.minimize(
            lambda w, y: (w["a"] + w["b"] - y) ** 2, {"a": 0.0, "b": 0.0}, np.ones(2), method, key=KEY, steps=1
        )
