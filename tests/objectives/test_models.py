import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from problems import KEY, batches, regression

import sgdjax

X, Y = (leaf.astype(np.float32) for leaf in regression())


def test_trained_equinox_module_keeps_its_structure_and_static_fields():
    network = eqx.nn.Sequential([eqx.nn.MLP(3, "scalar", 32, 1, key=KEY), eqx.nn.Dropout(0.25, inference=True)])
    objective = sgdjax.LeastSquares(lambda network, x: network(x))
    fit = sgdjax.minimize(objective, network, (X, Y), optax.adamw(0.05), key=KEY, epochs=200)
    assert jax.tree.structure(fit.params) == jax.tree.structure(network)
    assert fit.params[1].p == 0.25
    assert np.mean((jax.vmap(fit.params)(X) - Y) ** 2) < 0.05


class BatchNormModel(nn.Module):
    @nn.compact
    def __call__(self, x, training):
        return nn.Dense(1)(nn.BatchNorm(use_running_average=not training, momentum=0.5)(x))[:, 0]


@pytest.mark.slow
def test_flax_batch_norm_matches_a_reference_loop_and_plateau_returns_the_best_state():
    network = BatchNormModel()
    variables = network.init(KEY, X, True)

    def compute_loss(params, state, batch, key):
        outputs, updated = network.apply(
            {"params": params, "batch_stats": state}, batch[0], True, mutable="batch_stats"
        )
        return jnp.mean((outputs - batch[1]) ** 2), (updated["batch_stats"], {"rows": len(outputs)})

    params = variables["params"]
    state = variables["batch_stats"]
    expected_by_epoch = []
    compute_gradient = jax.jit(jax.grad(compute_loss, has_aux=True))
    for k, rows in enumerate(batches(23, 12, batch_size=10), 1):
        gradient, (state, _) = compute_gradient(params, state, (X[rows], Y[rows]), None)
        params = jax.tree.map(lambda w, g: w - 0.05 * g, params, gradient)
        expected_by_epoch += [(params, state)] * (k % 3 == 0)

    stop = sgdjax.Plateau(
        2,
        lambda _, state: jnp.abs(state["BatchNorm_0"]["mean"] - expected_by_epoch[1][1]["BatchNorm_0"]["mean"]).sum(),
        with_model_state=True,
    )
    problem = sgdjax.BatchLoss(compute_loss, variables["batch_stats"]), variables["params"], (X, Y), sgdjax.SGD(0.05)

    def run_minimize():
        return sgdjax.minimize(*problem, key=KEY, epochs=9, batch_size=10, stop=stop)

    for fit in (run_minimize(), jax.jit(run_minimize)()):
        assert fit.state.step == 12
        chex.assert_trees_all_close((fit.params, fit.model_state), expected_by_epoch[1], atol=1e-5)
        np.testing.assert_allclose(fit.history.aux["rows"][:4], (10 * 10 + 10 * 10 + 3 * 3) / 23, rtol=1e-6)


def test_equinox_state_matches_a_reference_loop():
    layer, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, "rows", mode="batch", momentum=0.5)

    def compute_loss(layer, state, rows, key):
        outputs, state = jax.vmap(layer, (0, None), (0, None), axis_name="rows")(rows, state)
        return jnp.mean((outputs - 1) ** 2), (state, None)

    fit = sgdjax.minimize(
        sgdjax.BatchLoss(compute_loss, state), layer, X, sgdjax.SGD(0.1), key=KEY, epochs=2, batch_size=10
    )
    compute_gradient = eqx.filter_jit(eqx.filter_grad(compute_loss, has_aux=True))
    for rows in batches(23, 6, batch_size=10):
        gradient, (state, _) = compute_gradient(layer, state, X[rows], None)
        layer = eqx.apply_updates(layer, jax.tree.map(lambda g: -0.1 * g, gradient))

    def get_array_leaves(*tree):
        return jax.tree.leaves(eqx.filter(tree, eqx.is_array))

    chex.assert_trees_all_close(
        get_array_leaves(fit.params, fit.model_state), get_array_leaves(layer, state), atol=1e-5
    )


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", reason="flax.nnx fails to import on some JAX versions", exc_type=ImportError)


def get_numeric_leaves(tree):
    def is_key(x):
        return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)

    return [jax.random.key_data(x) if is_key(x) else x for x in jax.tree.leaves(tree)]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["batch", "batch under nnx.jit", "row", "evaluation mode"])
def test_nnx_module_matches_the_nnx_training_loop(nnx, form):
    rngs = nnx.Rngs(0)
    optimizer = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.05))
    normalization = nnx.BatchNorm(4, momentum=0.5, rngs=rngs) if form != "row" else nnx.LayerNorm(4, rngs=rngs)
    model = nnx.Sequential(
        nnx.Linear(3, 4, rngs=rngs), normalization, nnx.Dropout(0.3, rngs=rngs), nnx.Linear(4, 1, rngs=rngs)
    )
    if form == "evaluation mode":
        model.eval()

    def compute_batch_loss(model, rows):
        return jnp.mean((model(rows[0])[..., 0] - rows[1]) ** 2)

    apply_loss = nnx.jit(compute_batch_loss) if form.endswith("jit") else compute_batch_loss
    loss = (
        sgdjax.BatchLoss(lambda m, s, rows, _: (apply_loss(m, rows), (s, None)))
        if form.startswith("batch")
        else compute_batch_loss
    )
    initial_leaves = get_numeric_leaves(model)
    partial_fit = sgdjax.minimize(loss, model, (X, Y), optimizer, key=KEY, steps=4, batch_size=10)
    fit = sgdjax.resume(loss, partial_fit.state, (X, Y), optimizer, steps=2)
    chex.assert_trees_all_equal(get_numeric_leaves(model), initial_leaves)
    assert fit.model_state is None

    def compute_mean_row_loss(model, rows):
        return sum(compute_batch_loss(model, row) for row in zip(*rows, strict=True)) / len(rows[1])

    reference_optimizer = nnx.Optimizer(model, optimizer, wrt=nnx.Param)
    gradient = nnx.grad(compute_mean_row_loss if form == "row" else compute_batch_loss)
    for rows in batches(23, 6, batch_size=10):
        reference_optimizer.update(model, gradient(model, (X[rows], Y[rows])))
    chex.assert_trees_all_close(get_numeric_leaves(fit.params), get_numeric_leaves(model), atol=1e-5)


@pytest.mark.slow
def test_shared_nnx_variables_stay_shared_through_records_and_checkpoints(nnx, tmp_path):
    layer = nnx.Linear(3, 3, rngs=nnx.Rngs(0))
    adam = optax.adam(0.1)
    model = nnx.Sequential(layer, nnx.Dropout(0.2, rngs=nnx.Rngs(1)), layer)

    def compute_batch_loss(model, rows):
        return jnp.mean((model(rows) - 1) ** 2)

    loss = sgdjax.BatchLoss(lambda model, _, rows, key: (compute_batch_loss(model, rows), (None, None)))

    def run_minimize(steps):
        return sgdjax.minimize(loss, model, X, adam, key=KEY, steps=steps).state

    sgdjax.save(tmp_path / "state", run_minimize(2))
    state = sgdjax.restore(tmp_path / "state", run_minimize(0))
    fit = sgdjax.resume(loss, state, X, adam, steps=1, record=sgdjax.Record(lambda model: model))
    reference_optimizer = nnx.Optimizer(model, adam, wrt=nnx.Param)
    for _ in range(3):
        reference_optimizer.update(model, nnx.grad(compute_batch_loss)(model, X))
    assert fit.params.layers[0].kernel is fit.params.layers[2].kernel
    for actual in (get_numeric_leaves(fit.params), [x[-1] for x in get_numeric_leaves(fit.history.values)]):
        chex.assert_trees_all_close(actual, get_numeric_leaves(model), atol=1e-5)


def test_leaf_that_is_overwritten_only_for_local_use_is_trained():
    def compute_loss(p, y):
        p["scale"] = jnp.exp(p["scale"])
        p["counter"] += 1.0
        return (p["scale"] - y) ** 2 + 1e-9 * p["counter"]

    fit = sgdjax.minimize(
        compute_loss, {"scale": 0.0, "counter": 0.0}, np.full(4, 2.0), sgdjax.SGD(0.05), key=KEY, steps=60
    )
    assert (fit.params["scale"], fit.params["counter"]) == (pytest.approx(np.log(2)), 60)


def compute_loss_and_update_counters(model, y):
    model["count"] += 1
    model["total"] += y
    return (model["w"] - y) ** 2


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_leaves_changed_in_place_are_carried_and_not_trained(transform):
    start = {"w": 0.0, "count": np.zeros(1, np.int32), "total": 0.0}
    objective = sgdjax.Penalized(compute_loss_and_update_counters, sgdjax.L2(1.0))
    method = sgdjax.Averaged(sgdjax.SGD(0.1))
    record = sgdjax.Record(lambda model: model["count"][0])

    def run_minimize():
        return sgdjax.minimize(objective, start, Y, method, key=KEY, epochs=2, batch_size=5, record=record)

    fit = transform(run_minimize)()
    assert fit.history.values.tolist() == [23, 46]
    assert fit.params["total"] == pytest.approx(2 * Y.sum(), rel=1e-5)
    assert start["count"] == 0


def test_auto_rejects_a_loss_that_mutates_its_model():
    start = {"w": 0.0, "count": np.zeros(1, np.int32), "total": 0.0}
    with pytest.raises(ValueError, match="changes its model in place"):
        sgdjax.minimize(compute_loss_and_update_counters, start, Y, sgdjax.Auto())


def test_per_step_keys_are_distinct_and_unchanged_by_resume():
    objective = sgdjax.BatchLoss(lambda w, _, batch, key: (w * w, (None, jax.random.uniform(key))))
    options = dict(record=sgdjax.Record(every=1))

    def run_minimize(key, steps):
        return sgdjax.minimize(objective, 1.0, Y, sgdjax.SGD(0.1), key=key, steps=steps, **options)

    draws = run_minimize(KEY, 50).history.aux
    assert len({*draws, *run_minimize(jax.random.key(1), 50).history.aux}) == 100
    resumed = sgdjax.resume(objective, run_minimize(KEY, 7).state, Y, sgdjax.SGD(0.1), steps=43, **options)
    np.testing.assert_array_equal(resumed.history.aux, draws[7:])


@pytest.mark.parametrize(
    ("fn", "method", "message"),
    [
        (lambda w, s, b, k: w, sgdjax.SGD(0.1), r"\(loss, \(model_state, aux\)\)"),
        (lambda w, s, b, k: (w * b, (s, None)), sgdjax.SGD(0.1), r"scalar.*shape \(\d+,\)"),
        (lambda w, s, b, k: (w, (b, None)), sgdjax.SGD(0.1), "model state"),
        (lambda w, s, b, k: (w, (s, b)), sgdjax.SGD(0.1), "aux"),
        (lambda w, s, b, k: (w, (s, None)), sgdjax.Auto(), "BatchLoss is not"),
    ],
)
def test_invalid_batch_loss_raises_a_specific_error(fn, method, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sgdjax.minimize(sgdjax.BatchLoss(fn), 1.0, Y, method, key=KEY, epochs=1, batch_size=4)
