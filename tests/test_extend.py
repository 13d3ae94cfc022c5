"""User-defined methods, samplers, stopping rules and penalties support the same features as the built-in ones."""

import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from problems import KEY, batches, keys, regression, squares, squares_gradient
from scipy import optimize
from sklearn.linear_model import ElasticNet

import sgdjax
from sgdjax import L1, L2, SGD, Penalized, Record, Status, extend

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.slow]
DATA = X, Y = regression()


class Storm(extend.Method):
    step_size: float
    forgetting: float = 0.3

    def init(self, params):
        return params, optax.tree.zeros_like(params)

    def update(self, params, state, step):
        momentum = jnp.where(step.count > 0, 1 - self.forgetting, 0)
        direction = jax.tree.map(
            lambda g, old, v: g + momentum * (v - old), step.gradient, step.gradient_at(state[0]), state[1]
        )
        return direction, self.step_size, (params, direction)


class HeavyBall(extend.Method):
    """Momentum 0.5: for a constant gradient, the direction converges to twice the gradient."""

    def init(self, params):
        return optax.tree.zeros_like(params)

    def update(self, params, velocity, step):
        velocity = optax.tree.add_scale(step.gradient, 0.5, velocity)
        return velocity, 0.1, velocity


def create_method(update):
    return type("Own", (extend.Method,), dict(update=lambda self, *arguments: update(*arguments)))()


def run_fit(method, loss=squares, **options):
    return sgdjax.minimize(loss, np.zeros(3), DATA, method, **dict(key=KEY, batch_size=4) | options)


def test_custom_method_resumes_and_sweeps_like_its_replay_and_compiles_once(compilations, tmp_path):
    w = previous = estimate = np.zeros(3)
    for k, rows in enumerate(batches(23, 20, batch_size=4)):
        estimate = squares_gradient(w, DATA, rows) + 0.7 * (k > 0) * (estimate - squares_gradient(previous, DATA, rows))
        previous = w
        w = w - 0.05 * estimate
    sgdjax.save(tmp_path / "state", run_fit(Storm(0.05), steps=7).state)
    state = sgdjax.restore(tmp_path / "state", run_fit(Storm(0.05), steps=0).state)
    np.testing.assert_allclose(sgdjax.resume(squares, state, DATA, Storm(0.05), steps=13).params, w, rtol=1e-11)
    compilations.clear()
    run_fit(Storm(0.01, 0.5), steps=9)
    assert not compilations
    swept = sgdjax.sweep(lambda method: run_fit(method, steps=20), method=[Storm(0.05), Storm(50.0)])
    np.testing.assert_allclose(swept.params[0], w, rtol=1e-11)
    assert swept.status.tolist() == [Status.COMPLETED, Status.DIVERGED]


ELASTIC_NET = Penalized(squares, sgdjax.ElasticNet(0.6, 0.6))


def create_per_coordinate_sgd():
    return create_method(lambda params, state, step: (step.gradient, jnp.array([0.02, 0.1, 0.2]), state))


def test_custom_method_converges_to_the_elastic_net_solution():
    expected = ElasticNet(0.6, l1_ratio=0.5, fit_intercept=False, tol=1e-14).fit(X, Y).coef_
    for method in (Storm(0.1), create_per_coordinate_sgd()):
        np.testing.assert_allclose(run_fit(method, ELASTIC_NET, steps=2000, batch_size=23).params, expected, atol=1e-9)


def test_momentum_method_converges_to_the_ridge_solution():
    expected = np.linalg.solve(X.T @ X / 23 + np.eye(3), X.T @ Y / 23)
    np.testing.assert_allclose(
        run_fit(HeavyBall(), Penalized(squares, L2(2.0)), steps=500, batch_size=23).params, expected
    )


def test_elastic_net_is_rejected_for_a_momentum_method():
    with pytest.raises(ValueError, match="after HeavyBall would settle at the wrong point"):
        run_fit(HeavyBall(), ELASTIC_NET, steps=1)


def test_ball_is_rejected_for_per_coordinate_step_sizes():
    with pytest.raises(ValueError, match="need one step size"):
        run_fit(create_per_coordinate_sgd(), Penalized(squares, sgdjax.Ball(1.0)), steps=1)


def test_each_step_receives_a_distinct_key():
    random_method = create_method(lambda params, state, step: (params - jax.random.uniform(step.key, (3,)), 1.0, state))
    draws = jax.vmap(
        lambda key: run_fit(random_method, key=key, steps=50, record=Record(lambda w: w, every=1)).history.values
    )(keys(2))
    assert len(np.unique(draws.round(9))) == 300


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda params, state, step: (params, state), r"must return \(direction, step_size, state\)"),
        (lambda params, state, step: (step.gradient, jnp.ones(2), state), "a step size that is one number"),
        (lambda params, state, step: (step.gradient, 0.1, params), "the structure and shapes that init gave it"),
    ],
)
def test_invalid_update_return_value_is_rejected(update, message):
    with pytest.raises(TypeError, match=message):
        run_fit(create_method(update), steps=1)


def test_check_method_accepts_a_valid_method():
    extend.check_method(Storm(0.05))


def test_check_method_rejects_a_trace_dependent_update():
    trace_counter = itertools.count(1)
    with pytest.raises(AssertionError, match="under jit and vmap"):
        extend.check_method(
            create_method(lambda params, state, step: (step.gradient, 0.1 / next(trace_counter), state))
        )


def test_check_method_rejects_a_biased_update():
    with pytest.raises(AssertionError, match="nine tenths"):
        extend.check_method(
            create_method(lambda params, state, step: (optax.tree.add(step.gradient, params), 0.1, state))
        )


def create_sampler(sample, **members):
    return type("Own", (extend.Sampler,), dict(sample=lambda self, request: sample(request), **members))()


def test_custom_sampler_determines_the_batch_rows():
    rotating_sampler = create_sampler(
        lambda request: (request.positions + jax.random.randint(request.epoch_key, (), 0, request.rows)) % request.rows,
        distinct=True,
    )
    rows_by_step = batches(23, 12, batch_size=4, sampler=rotating_sampler)
    w = np.zeros(3)
    for epoch in (np.concatenate(rows_by_step[:6]), np.concatenate(rows_by_step[6:])):
        np.testing.assert_array_equal(epoch, (epoch[0] + np.arange(23)) % 23)
    for rows in rows_by_step:
        w = w - 0.05 * squares_gradient(w, DATA, rows)
    np.testing.assert_allclose(run_fit(SGD(0.05), steps=12, sampler=rotating_sampler).params, w, rtol=1e-11)


def test_invalid_sampler_output_is_rejected():
    for sampler, message in [
        (create_sampler(lambda request: request.positions + 1), "returned the index 23"),
        (create_sampler(lambda request: request.positions // 2, distinct=True), "draws a row twice"),
        (create_sampler(lambda request: request.positions[:2]), "must return 4 integers"),
    ]:
        with pytest.raises(ValueError, match=message):
            run_fit(SGD(0.05), steps=1, sampler=sampler)


def test_check_sampler_rejects_a_biased_sampler():
    with pytest.raises(AssertionError, match="due weight"):
        extend.check_sampler(
            create_sampler(lambda request: jax.random.randint(request.key, (request.batch_size,), 0, request.rows - 1))
        )


class SlowDecreaseStop(extend.Stop):
    ratio: float

    def init(self, params):
        return jnp.inf

    def check(self, previous_loss, epoch):
        return epoch.loss() > self.ratio * previous_loss, epoch.loss()


@pytest.mark.parametrize("data", [DATA, sgdjax.Stream(lambda _: [DATA])], ids=["arrays", "stream"])
def test_custom_stop_receives_the_full_loss(data):
    record = Record(lambda w: jnp.mean((X @ w - Y) ** 2))
    options = dict(key=KEY, epochs=50, batch_size=4)
    losses = sgdjax.minimize(squares, np.zeros(3), data, SGD(0.05), record=record, **options).history.values
    result = sgdjax.minimize(squares, np.zeros(3), data, SGD(0.05), stop=SlowDecreaseStop(0.9), **options)
    assert (result.status, result.state.step) == (Status.STOPPED, 6 * (2 + np.argmax(losses[1:] > 0.9 * losses[:-1])))


def create_soft_threshold(factor):
    return lambda w, step_size: w - jnp.clip(w, -factor * step_size, factor * step_size)


def test_check_penalty_accepts_valid_penalties():
    extend.check_penalty(sgdjax.Prox(create_soft_threshold(1), lambda w: jnp.abs(w).sum()), np.zeros(3))
    extend.check_penalty(sgdjax.Ball(0.5), {"a": np.zeros(2), "b": 0.0})


def test_check_penalty_rejects_an_incorrect_prox():
    for penalty in (
        sgdjax.Prox(create_soft_threshold(1.5), lambda w: jnp.abs(w).sum()),
        sgdjax.Prox(lambda w, _: w / jnp.linalg.norm(w)),
    ):
        with pytest.raises(AssertionError, match="prox"):
            extend.check_penalty(penalty, np.zeros(3))


def test_l1_prox_soft_thresholds_a_pytree():
    chex.assert_trees_all_close(L1(1.0).prox({"a": jnp.array([3.0, -0.5])}, 1.0), {"a": np.array([2.0, 0.0])})


def test_box_is_rejected_for_a_non_diagonal_preconditioner():
    objective = Penalized(squares, sgdjax.Box(upper=1.5))
    preconditioner = jnp.eye(3) + 0.5
    with pytest.raises(ValueError, match="mixes the parameters"):
        run_fit(
            create_method(lambda params, state, step: (preconditioner @ step.gradient, 0.1, state)), objective, steps=1
        )


def test_momentum_method_converges_to_the_box_constrained_solution():
    objective = Penalized(squares, sgdjax.Box(upper=1.5))
    expected = optimize.lsq_linear(X, Y, (-np.inf, 1.5), "bvls").x
    np.testing.assert_allclose(run_fit(HeavyBall(), objective, steps=500, batch_size=23).params, expected, rtol=1e-9)


def test_l1_is_rejected_for_a_method_with_traced_fields():
    with pytest.raises(ValueError, match="has traced fields"):
        jax.jit(lambda forgetting: run_fit(Storm(0.1, forgetting), Penalized(squares, L1(0.1)), steps=1))(0.3)


def test_step_indices_exclude_padding_and_step_prox_applies_the_penalty():
    class CountingMethod(extend.Method):
        def init(self, params):
            return jnp.zeros(23), params

        def update(self, params, state, step):
            return step.gradient, 0.01, (state[0].at[step.indices].add(1), step.prox(params + 9, 1.0))

    visit_counts, projected = run_fit(
        CountingMethod(), Penalized(squares, sgdjax.Box(upper=2.0)), epochs=2
    ).state.method
    assert (visit_counts.tolist(), projected.tolist()) == ([2] * 23, [2] * 3)
