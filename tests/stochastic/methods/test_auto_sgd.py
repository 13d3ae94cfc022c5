import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from problems import KEY, keys, regression, squares
from scipy import optimize

import sgdjax
from sgdjax import AutoSGD, Penalized, Status
from sgdjax.stochastic.methods.auto_sgd.eigenbasis import Moments, update_bases, update_covariances

pytestmark = pytest.mark.slow
X = np.random.default_rng(0).uniform(-1, 1, (2048, 3)).astype(np.float32)
Y = np.sin(3 * X[:, 0]) * X[:, 1] + X[:, 2] ** 2
NETWORK = eqx.nn.MLP(3, "scalar", 32, 2, key=KEY)
DRAWS = sgdjax.Draws(lambda key: 300 + jax.random.normal(key))


def compute_squared_error(w, x):
    return (w - x) ** 2


def compute_network_loss(model, row):
    return row[2] * (model(row[0]) - row[1]) ** 2


@pytest.mark.parametrize(
    ("loss_scale", "target_scale", "target_offset", "weight_scale"),
    [(1, 1, 0, 1), (1e6, 1, 0, 1), (1e-6, 1, 0, 1), (1, 1e4, 3e4, 1), (1, 1, 0, 0.01), (1, 1, 0, 10)],
)
def test_network_beats_tuned_adam_at_any_problem_scale(loss_scale, target_scale, target_offset, weight_scale):
    start = jax.tree.map(lambda w: weight_scale * w if eqx.is_array(w) else w, NETWORK)
    data = X, target_scale * Y + target_offset, np.full(len(X), loss_scale, np.float32)

    def compute_unexplained_variance(method):
        with jax.numpy_rank_promotion("allow"):
            fit = sgdjax.minimize(compute_network_loss, start, data, method, key=KEY, steps=3000, batch_size=128)
        return np.mean((jax.vmap(fit.params)(X) - data[1]) ** 2) / np.var(data[1])

    schedules = [optax.linear_schedule(np.float32(rate), 0, 3000) for rate in (1e-3, 1e-2, 1e-1)]
    adam_errors = [compute_unexplained_variance(optax.adam(schedule)) for schedule in schedules]
    # Adam fails on badly scaled problems, so R² must also exceed 0.99.
    assert compute_unexplained_variance(AutoSGD()) < min(*adam_errors, 0.01)


def test_resumed_and_vmapped_runs_equal_the_eager_run(x64):
    def compute_loss(w, row):
        return (jnp.tanh(row[0] @ w[0]) @ w[1] - row[1]) ** 2

    start = [np.eye(3, 4) + 0.1, np.ones(4)]

    def run_fit(step_count, key=KEY):
        return sgdjax.minimize(compute_loss, start, (X, Y), AutoSGD(), key=key, steps=step_count)

    for split_step in (1, 13):
        chex.assert_trees_all_equal(
            sgdjax.resume(compute_loss, run_fit(split_step).state, (X, Y), steps=40 - split_step).state,
            run_fit(40).state,
        )
    vmapped = jax.vmap(lambda key: run_fit(40, key).params[1])(keys(2))
    np.testing.assert_allclose(vmapped, [run_fit(40, key).params[1] for key in keys(2)], rtol=1e-5)


def test_momentum_is_rotated_into_the_converged_eigenbasis(x64):
    gradient = jnp.asarray(np.random.default_rng(0).normal(size=(3, 2, 5)))
    moments = Moments.create(gradient, True).add_gradient(gradient)
    moments = Moments(*moments[:2], *update_covariances(moments[2:], gradient))
    moments = jax.lax.fori_loop(0, 500, lambda _, current: update_bases([current])[0], moments)
    singular_values = np.linalg.svd(gradient.reshape(6, 5))[1]
    np.testing.assert_allclose(
        abs(moments.momentum.reshape(6, 5)), 0.1 * np.eye(6, 5) * singular_values[None], atol=1e-9
    )


def test_large_matrix_has_no_covariances_or_bases(x64):
    assert Moments.create(jnp.zeros((4096, 128)), True)[2:] == (None, None)


def test_step_to_a_non_finite_loss_is_backtracked():
    y = np.random.default_rng(0).exponential(1e3, 256)

    def compute_loss(rate, y):
        return rate * y - jnp.log(rate)  # the minimiser is less than one default step from 0

    result = sgdjax.minimize(compute_loss, 0.02, y, AutoSGD(), key=KEY, steps=2000)
    assert result.params == pytest.approx(1 / y.mean(), rel=0.02)


def test_row_with_a_non_finite_loss_raises_divergence_error():
    y = np.random.default_rng(0).exponential(1e3, 256)
    with pytest.raises(sgdjax.DivergenceError, match="not finite there either"):
        sgdjax.minimize(lambda w, y: (w - jnp.log(y)) ** 2, 0.0, np.append(y, -1), AutoSGD(), key=KEY, epochs=2)


def test_l2_and_box_give_the_penalised_minimiser():
    x, y = regression(512)
    objective = Penalized(Penalized(lambda w, row: squares(w.ravel(), row), sgdjax.L2(0.2)), sgdjax.Box(upper=2.0))
    expected = optimize.lsq_linear(np.r_[x, 51.2**0.5 * np.eye(3)], np.r_[y, 0, 0, 0], (-np.inf, 2), "bvls").x
    actual = sgdjax.minimize(objective, np.zeros((3, 1)), (x, y), AutoSGD(), key=KEY, steps=3000).params
    np.testing.assert_allclose(actual.ravel(), expected, atol=0.01)


def test_l1_penalty_is_rejected():
    x, y = regression(512)
    with pytest.raises(ValueError, match="but not L1"):
        sgdjax.minimize(Penalized(squares, sgdjax.L1(0.1)), np.zeros(3), (x, y), AutoSGD(), key=KEY, steps=1)


def test_default_method_for_draws_is_auto_sgd_and_accepts_a_stop_as_budget():
    result = sgdjax.minimize(compute_squared_error, 0.0, DRAWS, key=KEY, stop=sgdjax.Plateau(5))
    assert (result.status, result.state.method_name, result.params) == (
        Status.STALLED,
        "AutoSGD",
        pytest.approx(300, abs=0.1),
    )


def test_missing_budget_error_suggests_a_stopping_rule():
    with pytest.raises(ValueError, match="AutoSGD can also take a stopping rule"):
        sgdjax.minimize(compute_squared_error, 0.0, DRAWS, key=KEY)


def test_default_method_supports_a_loss_that_mutates_the_model():
    def compute_loss_and_count_rows(model, y):
        model["seen"] += 1
        return (model["w"] - y) ** 2

    result = sgdjax.minimize(
        compute_loss_and_count_rows, {"w": 0.0, "seen": np.zeros(1, np.int32)}, Y, key=KEY, epochs=1
    )
    assert result.params["seen"] == 2048


def test_step_scale_0_freezes_a_leaf_and_a_table_under_l2_and_weight_decay():
    def compute_loss(w, row):
        return (w["table"][row[0]].sum() + w["frozen"] + w["free"] - row[1]) ** 2

    start = {"table": np.ones((5, 2), np.float32), "frozen": 1.0, "free": 0.0}
    method = AutoSGD({"table": 0, "frozen": 0}, {"table": 1.0, "frozen": 1.0})
    objective = Penalized(compute_loss, sgdjax.L2(2.0))
    params = sgdjax.minimize(
        objective, start, (np.arange(64) % 3, np.full(64, 5.0)), method, key=KEY, steps=2000
    ).params
    assert (params["table"] == 1).all() and params["frozen"] == 1
    assert params["free"] == pytest.approx(1, rel=1e-2)  # the minimiser of (w - 2)² + w²


def test_weight_decay_balances_a_unit_step():
    """A constant gradient gives the direction ±1, so the fixed point of w ← w - η (λ w - 1) is 1 / λ."""
    fit = sgdjax.minimize(lambda w, y: y - w, 0.0, np.ones(64), AutoSGD(weight_decay=4.0), key=KEY, steps=2000)
    assert fit.params == pytest.approx(0.25, rel=0.05)


@pytest.mark.parametrize("options", [dict(step_scale=-1.0), dict(weight_decay=np.nan), dict(step_scale=np.ones(3))])
def test_invalid_setting_is_rejected(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} (must be finite|takes one number)"):
        sgdjax.minimize(squares, np.zeros(3), regression(), AutoSGD(**options), key=KEY, steps=1)


def test_loss_that_starts_at_0_is_minimised():
    fit = sgdjax.minimize(lambda w, y: w**2 - 2 * w * y, 0.0, np.full(64, 3.0), AutoSGD(), key=KEY, steps=2000)
    assert fit.params == pytest.approx(3, rel=0.01)


def test_fine_tuning_a_wide_network_is_within_5_percent_of_tuned_adamw():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(8000, 16)).astype(np.float32)
    features = np.tanh(x @ rng.normal(size=(16, 12)) / 2)
    pretraining_targets, targets = (features @ rng.normal(size=(12, size)) / 3 for size in (12, 1))
    targets = targets + 0.3 * rng.normal(size=targets.shape)

    def compute_loss(model, row):
        return jnp.mean((model[1](model[0](row[0])) - row[1]) ** 2)

    start = eqx.nn.MLP(16, 320, 320, 2, final_activation=jax.nn.relu, key=KEY), eqx.nn.Linear(320, 12, key=KEY)
    body = sgdjax.minimize(compute_loss, start, (x, pretraining_targets), optax.adam(1e-3), key=KEY, epochs=5).params[0]

    def fine_tune(method):
        start = body, eqx.nn.Linear(320, 1, key=KEY)
        fit = sgdjax.minimize(compute_loss, start, (x[:1600], targets[:1600]), method, key=KEY, epochs=1, batch_size=16)
        return sgdjax.evaluate(compute_loss, fit.params, (x[1600:], targets[1600:]))

    schedules = [optax.linear_schedule(np.float32(rate), 0, 100) for rate in (3e-4, 1e-3, 3e-3)]
    assert fine_tune(AutoSGD()) < 1.05 * min(fine_tune(optax.adamw(schedule)) for schedule in schedules)
