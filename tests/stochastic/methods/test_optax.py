"""Compares optax optimisers with a plain Python loop over the same batches."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib
from problems import KEY, batches, regression, replay_sgd, squares

import sgdjax

pytestmark = pytest.mark.usefixtures("x64")
DATA = regression(24)
STEP_COUNT = 9


def run_fit(method, **options):
    return sgdjax.minimize(squares, np.full(3, 0.5), DATA, method, key=KEY, steps=STEP_COUNT, batch_size=8, **options)


def run_reference_loop(optimizer, extra_arg_names=(), wrap=lambda w: w, unwrap=lambda w: w):
    @jax.jit
    def take_step(params, state, x, y):
        def compute_loss(w):
            return jnp.mean((x @ w - y) ** 2)

        value, grad = jax.value_and_grad(compute_loss)(unwrap(params))
        available_args = dict(
            value=value,
            grad=grad,
            value_fn=compute_loss,
            obj_fn=compute_loss,
            grad_fn=lambda w, _: jax.grad(compute_loss)(w),
        )
        updates, state = optimizer.update(
            grad, state, params, **{name: available_args[name] for name in extra_arg_names}
        )
        return optax.apply_updates(params, updates), state

    params = wrap(jnp.full(3, 0.5, jnp.float64))
    state = optimizer.init(params)
    for rows in batches(24, STEP_COUNT, batch_size=8):
        params, state = take_step(params, state, DATA[0][rows], DATA[1][rows])
    return params, state


PLATEAU = contrib.reduce_on_plateau(factor=0.5, patience=1, accumulation_size=2)
LINE_SEARCH_ARGS = ("value", "grad", "value_fn")


@pytest.mark.parametrize(
    ("optimizer", "extra_arg_names"),
    [
        (optax.scale(-0.05), ()),
        (optax.inject_hyperparams(optax.adamw)(0.1), ()),
        (optax.MultiSteps(optax.sgd(0.05), 2), ()),
        (optax.polyak_sgd(0.1), ("value",)),
        (optax.chain(optax.sgd(0.05), contrib.reduce_on_plateau(patience=1)), ("value",)),
        (optax.MultiSteps(optax.chain(optax.sgd(0.05), PLATEAU), 2), ("value",)),
        (optax.apply_if_finite(optax.chain(optax.sgd(0.05), PLATEAU), 2), ("value",)),
        (optax.inject_hyperparams(lambda rate: optax.chain(optax.sgd(rate), PLATEAU))(0.05), ("value",)),
        (optax.chain(optax.monitor({"norm": optax.tree.norm, "odd": lambda g: jnp.log(-g @ g)}), optax.sgd(0.05)), ()),
        (optax.chain(optax.snapshot("norm", optax.tree.norm), optax.sgd(0.05)), ()),
        (contrib.momo(), ("value",)),
        (optax.lbfgs(), LINE_SEARCH_ARGS),
        (optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(10)), LINE_SEARCH_ARGS),
        (contrib.sophia(0.1), ("obj_fn",)),
        (contrib.sam(optax.sgd(0.05), optax.sgd(0.01), opaque_mode=True), ("grad_fn",)),
    ],
)
@pytest.mark.slow
def test_optimizer_matches_the_reference_loop(optimizer, extra_arg_names):
    np.testing.assert_allclose(run_fit(optimizer).params, run_reference_loop(optimizer, extra_arg_names)[0], rtol=1e-6)


def test_schedule_free_returns_its_evaluation_params():
    optimizer = contrib.schedule_free_sgd(0.1)
    params, state = run_reference_loop(optimizer)
    result = run_fit(optimizer, record=sgdjax.Record(lambda w: w))
    np.testing.assert_allclose(result.params, contrib.schedule_free_eval_params(state, params), rtol=1e-6)
    np.testing.assert_array_equal(result.history.values[-1], result.params)


@pytest.mark.parametrize("wrap_optimizer", [lambda inner: inner, lambda inner: optax.chain(optax.clip(1.0), inner)])
def test_lookahead_returns_its_slow_params(wrap_optimizer):
    optimizer = wrap_optimizer(optax.lookahead(optax.sgd(0.1), 4, 0.5))
    params, _ = run_reference_loop(optimizer, wrap=optax.LookaheadParams.init_synced, unwrap=lambda w: w.fast)
    np.testing.assert_allclose(run_fit(optimizer).params, params.slow, rtol=1e-11)


def test_sam_returns_the_unperturbed_params():
    optimizer = contrib.sam(optax.sgd(0.05), optax.sgd(0.01))
    np.testing.assert_allclose(run_fit(optimizer).params, run_reference_loop(optimizer)[1].cache, rtol=1e-11)


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [
        contrib.schedule_free_adamw(0.1),
        contrib.sam(optax.sgd(0.05), optax.sgd(0.01)),
        contrib.sam(optax.sgd(0.05), optax.sgd(0.01), opaque_mode=True),
        optax.chain(optax.sgd(0.05), PLATEAU),
    ],
    ids=["schedule-free", "SAM", "opaque SAM", "plateau"],
)
def test_frozen_leaf_does_not_affect_other_leaves(optimizer):
    method = optax.selective_transform(optimizer, freeze_mask={"w": False, "scale": True})

    def compute_loss(p, row):
        return squares(p["w"] * p["scale"], row)

    start = {"w": np.full(3, 0.5), "scale": 1.0}
    actual = sgdjax.minimize(compute_loss, start, DATA, method, key=KEY, steps=STEP_COUNT, batch_size=8).params
    assert actual["scale"] == 1
    np.testing.assert_allclose(actual["w"], run_fit(optimizer).params, rtol=1e-10)


TARGET = {"a": np.array([[3.0, -0.2], [0.1, 1.0]]), "b": np.array([0.3, -2.0])}
BALL_AND_BOX_OPTIMIZERS = {
    "MultiSteps": optax.MultiSteps(optax.sgd(0.1), 3),
    "injected": optax.inject_hyperparams(optax.sgd)(0.1, momentum=0.5),
    "clipped by norm": optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(optax.linear_schedule(0, 0.1, 20))),
}
BOX_ONLY_OPTIMIZERS = {
    "adam": optax.adam(0.02),
    "sign": optax.sign_sgd(optax.linear_schedule(0.02, 1e-4, 500)),
    "clip": optax.chain(optax.clip(0.5), optax.sgd(0.1)),
    "radam": optax.radam(0.1, threshold=20.0),
    "two rates": optax.partition({"a": optax.sgd(0.1), "b": optax.sgd(0.03)}, {"a": "a", "b": "b"}),
}
UNSUPPORTED_OPTIMIZERS = {
    "galore": contrib.galore(0.02, rank=1),
    "mechanize": contrib.mechanize(optax.adam(0.02)),
    "lookahead": optax.lookahead(optax.sgd(0.1), 5, 0.5),
    "d-adaptation": contrib.dadapt_adamw(),
    "muon": contrib.muon(0.02),
    "schedule-free": contrib.schedule_free_sgd(0.1),
    "centred": optax.chain(optax.stateless(lambda g, _: jax.tree.map(lambda x: x - x.mean() / 2, g)), optax.sgd(0.1)),
}


def fit_with_constraint(constraint, method):
    def compute_loss(w, _):
        return sum(jnp.sum((w[name] - target) ** 2) for name, target in TARGET.items())

    start = jax.tree.map(np.zeros_like, TARGET)
    return sgdjax.minimize(
        sgdjax.Penalized(compute_loss, constraint), start, np.zeros(1), method, key=KEY, steps=600
    ).params


@pytest.mark.slow
@pytest.mark.parametrize("name", BALL_AND_BOX_OPTIMIZERS | BOX_ONLY_OPTIMIZERS | UNSUPPORTED_OPTIMIZERS)
def test_constraint_yields_the_projection_or_is_rejected(name):
    method = (BALL_AND_BOX_OPTIMIZERS | BOX_ONLY_OPTIMIZERS | UNSUPPORTED_OPTIMIZERS)[name]
    for constraint, is_supported, project in [
        (sgdjax.Ball(1.0), name in BALL_AND_BOX_OPTIMIZERS, lambda x: x / optax.tree.norm(TARGET)),
        (sgdjax.Box(-0.5, 0.5), name not in UNSUPPORTED_OPTIMIZERS, lambda x: x.clip(-0.5, 0.5)),
    ]:
        if is_supported:
            chex.assert_trees_all_close(
                fit_with_constraint(constraint, method), jax.tree.map(project, TARGET), atol=1e-3
            )
        else:
            with pytest.raises(ValueError, match=f"{type(constraint).__name__} after this optax optimiser"):
                fit_with_constraint(constraint, method)


def test_ball_accepts_sgd_with_a_traced_rate():
    actual = sgdjax.sweep(lambda rate: fit_with_constraint(sgdjax.Ball(1.0), optax.sgd(rate))["b"], rate=[0.1, 0.2])
    np.testing.assert_allclose(actual, [TARGET["b"] / optax.tree.norm(TARGET)] * 2)


def test_ball_rejects_lars_with_a_traced_rate():
    with pytest.raises(ValueError, match="not parallel"):
        sgdjax.sweep(lambda rate: fit_with_constraint(sgdjax.Ball(1.0), optax.lars(rate)), rate=[0.1, 0.2])


def test_gradient_ascent_warns():
    with pytest.warns(sgdjax.ConvergenceWarning, match="rose from .* masked"):
        run_fit(optax.chain(optax.scale_by_adam(), optax.scale(0.2)))


def test_loss_increase_from_gradient_noise_does_not_warn():
    optimum = np.linalg.lstsq(*DATA)[0]
    noisy_params = sgdjax.minimize(squares, optimum, DATA, sgdjax.SGD(0.1), key=KEY, epochs=5).params
    assert sgdjax.evaluate(squares, noisy_params, DATA) > 1.1 * sgdjax.evaluate(squares, optimum, DATA)


def test_sgd_accepts_an_optax_schedule_as_step_size():
    expected = replay_sgd(
        np.full(3, 0.5), DATA, batches(24, STEP_COUNT, batch_size=8), lambda k: 0.125 / (1 + (k >= 4))
    )
    schedule = optax.piecewise_constant_schedule(0.125, {4: 0.5})
    np.testing.assert_allclose(run_fit(sgdjax.SGD(schedule)).params, expected[-1], rtol=1e-11)


@pytest.mark.parametrize(
    ("method", "error_type", "message"),
    [
        (contrib.dpsgd(0.1, 1.0, 1.0, 0), ValueError, "dpsgd"),
        (optax.adam, TypeError, "method must be a value"),
        ("adam", TypeError, "method must be a value"),
    ],
)
def test_unsupported_optimizer_is_rejected(method, error_type, message):
    with pytest.raises(error_type, match=message):
        run_fit(method)


@pytest.mark.parametrize(
    ("method", "row_count", "expected_batch_size"),
    [(sgdjax.SGD(0.1), 50, 1), (optax.sgd(0.1), 50, 32), (optax.sgd(0.1), 9, 9)],
)
def test_default_batch_size_depends_on_the_method_and_row_count(method, row_count, expected_batch_size):
    result = sgdjax.minimize(squares, np.zeros(3), regression(row_count), method, key=KEY, epochs=1)
    assert result.state.step == -(-row_count // expected_batch_size)
