"""sgdjax accepts every loss that jax.jit(jax.grad(loss)) accepts, and computes the same gradient."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from problems import KEY, batches, regression
from programs import FORWARD_ONLY, MODELS, create_squared_loss

import sgdjax

pytestmark = pytest.mark.slow
X, Y = (leaf.astype(np.float32) for leaf in regression(7))
START = np.float32([0.3, 0.6, 0.9])


@pytest.fixture(autouse=True)
def _allow_rank_promotion():
    with jax.numpy_rank_promotion("allow"):
        yield


@pytest.mark.parametrize("name", MODELS)
def test_sgd_matches_a_reference_loop(name):
    loss = create_squared_loss(name)
    w = START
    gradient = jax.jit((jax.jacfwd if name in FORWARD_ONLY else jax.grad)(loss))
    for rows in batches(7, 4, batch_size=3):
        w = w - 0.02 * np.mean([gradient(w, (X[i], Y[i])) for i in rows], 0)
    fit = sgdjax.minimize(loss, START, (X, Y), sgdjax.SGD(0.02), key=KEY, steps=4, batch_size=3)
    assert np.abs(w - START).max() > 1e-3
    np.testing.assert_allclose(fit.params, w, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "form", "method"),
    [
        ("diffrax_checkpointed", "per_example", sgdjax.Auto()),
        ("odeint", "squares", sgdjax.Auto()),
        ("callback_without_vmap", "squares", sgdjax.Auto()),
        ("callback", "per_example", sgdjax.SAGA()),
        ("while_loop", "per_example", sgdjax.SVRG()),
        ("error_if", "per_example", optax.lbfgs()),
    ],
    ids=lambda x: x if isinstance(x, str) else type(x).__name__,
)
def test_methods_that_use_curvature_recover_the_parameters(name, form, method):
    true_params = np.float32([0.5, -1, 1.5])
    predict = jax.jit(MODELS[name])
    y = np.array([predict(true_params, x) for x in X])
    loss = create_squared_loss(name) if form == "per_example" else sgdjax.LeastSquares(MODELS[name])
    fit = sgdjax.minimize(loss, START, (X, y), method, key=KEY, epochs=1500)
    np.testing.assert_allclose(fit.params, true_params, atol=2e-3)


def test_auto_backtracks_from_a_trial_point_at_which_the_loss_raises():
    def check_domain(w):
        return eqx.error_if(w, w < 0.8, "out of the domain")

    def compute_loss(w, y):
        return jnp.sqrt(1 + (check_domain(w) - y) ** 2)  # The Newton step overshoots to w < 0.8.

    assert sgdjax.minimize(compute_loss, 9.0, np.ones(2), key=KEY).params == pytest.approx(1, abs=1e-3)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="out of the domain"):
        sgdjax.minimize(compute_loss, 0.0, np.ones(2), key=KEY)


def test_solution_is_differentiable_when_the_loss_has_no_second_derivative():
    def compute_solution_sum(shift):
        return sgdjax.minimize(create_squared_loss("callback"), START, (X, Y / 9 + shift), key=KEY).params.sum()

    with jax.enable_x64(True):
        np.testing.assert_allclose(
            jax.grad(compute_solution_sum)(0.0),
            (compute_solution_sum(1e-2) - compute_solution_sum(-1e-2)) / 2e-2,
            rtol=1e-2,
        )


def test_equal_diffrax_solver_does_not_recompile(compilations):
    def run_minimize():
        return sgdjax.minimize(
            create_squared_loss("diffrax_checkpointed"), START, (X, Y), sgdjax.SGD(0.02), key=KEY, steps=4
        )

    run_minimize()
    compilations.clear()
    run_minimize()
    assert not compilations
