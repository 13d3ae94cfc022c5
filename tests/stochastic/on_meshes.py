"""Runs on four host devices, in a process that test_devices.py starts: python on_meshes.py GROUP."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sgdjax

jax.config.update("jax_num_cpu_devices", 4)

from problems import KEY, batches, regression, replay_sgd, squares  # noqa: E402 (initializes the backend)

MESH = jax.make_mesh((4,), ("rows",))
SAMPLER = sgdjax.Shuffle(shards=4)
DATA = tuple(leaf.astype(np.float32) for leaf in regression(64, 4))


def place_on_mesh(tree, *axes):
    return jax.device_put(tree, jax.NamedSharding(MESH, jax.P(*axes)))


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)


def run_fit(data=DATA, rate=0.05, loss=squares, start=np.zeros(4, np.float32), key=KEY, method=sgdjax.SGD, **options):
    options = dict(steps=20, batch_size=8, sampler=SAMPLER) | options
    return sgdjax.minimize(loss, start, data, method(rate), key=key, **options)


def compute_expected_params(rate=0.05, data=DATA, step_count=20, sampler=SAMPLER):
    return replay_sgd(np.zeros(4), data, batches(len(data[1]), step_count, batch_size=8, sampler=sampler), rate)[-1]


@jax.custom_vjp
def double_value(x):
    return 2 * x


double_value.defvjp(lambda x: (2 * x, None), lambda _, g: (2 * g,))


def create_closure_loss(ones):
    """Returns a loss equal to `squares` that uses custom derivative rules and a scan that closes over `ones`."""

    def compute_loss(w, row):
        w = jax.lax.scan(lambda w, _: (double_value(w * ones) / 2, None), w * ones, length=2)[0]
        return jax.nn.relu(squares(w, row))

    return compute_loss


def check_explicit_axes():
    data = place_on_mesh(DATA, "rows")
    interrupted = run_fit(
        data, key=place_on_mesh(KEY), loss=create_closure_loss(place_on_mesh(np.ones(4, np.float32))), steps=7
    )
    resumed = sgdjax.resume(squares, interrupted.state, data, sgdjax.SGD(0.05), steps=13)
    assert_close(data[0] @ resumed.params, DATA[0] @ compute_expected_params())
    assert_close(
        sgdjax.evaluate(squares, resumed.params, data), np.mean((DATA[0] @ compute_expected_params() - DATA[1]) ** 2)
    )
    compiled_predict = jax.jit(lambda data: data[0] @ run_fit(data).params).lower(data).compile()
    assert_close(compiled_predict(data), DATA[0] @ compute_expected_params())
    assert "all-reduce" in compiled_predict.as_text()
    assert "all-gather" not in compiled_predict.as_text()
    sharded_params = run_fit(data, start=place_on_mesh(np.zeros(4, np.float32), "rows")).params
    assert sharded_params.sharding.spec == jax.P("rows")
    assert_close(sharded_params, compute_expected_params())
    assert_close(
        sgdjax.sweep(lambda rate: run_fit(data, rate).params, rate=[0.05, 0.1])[1], compute_expected_params(0.1)
    )


def check_set_mesh():
    with jax.set_mesh(MESH):
        data = place_on_mesh(DATA, "rows")
        loss = create_closure_loss(jnp.ones(4))

        def create_scheduled_sgd(rate):
            return optax.sgd(lambda count: rate)

        result = run_fit(
            data, loss=loss, key=jax.random.key(0), method=create_scheduled_sgd, record=sgdjax.Record(jnp.sum)
        )
        assert_close(data[0] @ result.params, DATA[0] @ compute_expected_params())
        assert_close(
            sgdjax.sweep(lambda rate: run_fit(data, rate, loss).params, rate=[0.05, 0.1]),
            [compute_expected_params(), compute_expected_params(0.1)],
        )
        derivative = jax.grad(lambda rate: run_fit(data, rate).params.sum())(0.05)
        np.testing.assert_allclose(
            derivative,
            (compute_expected_params(0.05 + 1e-6) - compute_expected_params(0.05 - 1e-6)).sum() / 2e-6,
            rtol=1e-3,
        )
        stream = sgdjax.Stream(lambda _: [DATA])
        assert_close(run_fit(stream, sampler=sgdjax.Cyclic()).params, compute_expected_params(sampler=sgdjax.Cyclic()))


def check_shard_map():
    rates = np.float32([0.02, 0.04, 0.06, 0.08])
    shard_map_options = dict(mesh=MESH, in_specs=jax.P("rows"), out_specs=jax.P("rows"))

    def fit_shard(data, rate):
        loss = create_closure_loss(rate[0] / rate[0])
        return run_fit(data, rate[0], loss, method=optax.sgd, sampler=sgdjax.Shuffle()).params[None]

    shards = list(zip(*(np.split(leaf, 4) for leaf in DATA), strict=True))
    expected = [
        compute_expected_params(rate, shard, sampler=sgdjax.Shuffle())
        for rate, shard in zip(rates, shards, strict=True)
    ]
    for check_vma in (True, False):
        assert_close(
            jax.jit(jax.shard_map(fit_shard, **shard_map_options, check_vma=check_vma))(
                *place_on_mesh((DATA, rates), "rows")
            ),
            expected,
        )

    def solve_shard(data):
        return sgdjax.minimize(squares, np.zeros(4), data, key=KEY).params[None]

    assert_close(
        jax.jit(jax.shard_map(solve_shard, **shard_map_options))(place_on_mesh(DATA, "rows")),
        [np.linalg.lstsq(*shard)[0] for shard in shards],
    )

    def fit_with_pmean_loss(data):
        return run_fit(data, loss=lambda w, row: jax.lax.pmean(squares(w, row), "rows")).params

    with pytest.raises(ValueError, match=r"Shuffle\(shards="):
        jax.jit(jax.shard_map(fit_with_pmean_loss, **shard_map_options))(place_on_mesh(DATA, "rows"))

    def compute_sharded_loss(w, row):
        compute_dot_product = jax.shard_map(lambda a, b: jax.lax.psum(a @ b, "rows"), mesh=MESH, out_specs=jax.P())
        return (compute_dot_product(*jax.reshard((w, row[0]), jax.P("rows"))) - row[1]) ** 2

    with jax.set_mesh(MESH):
        assert_close(run_fit(loss=compute_sharded_loss).params, compute_expected_params())


def check_placement():
    device = jax.devices()[2]
    assert run_fit(jax.device_put(DATA, device)).params.devices() == {device}
    with jax.default_device(device):
        assert run_fit().params.devices() == {device}
        assert sgdjax.sweep(lambda rate: run_fit(rate=rate).params, rate=[0.05, 0.1]).devices() == {device}
    # With an accelerator backend, CPU arrays or a CPU default device must still select the CPU tuning parameters.
    jax.default_backend = lambda: "gpu"
    assert not sgdjax._jax.tuning.is_on_cpu()
    assert sgdjax._jax.tuning.is_on_cpu(jax.device_put(DATA, device))
    with jax.default_device(device):
        assert sgdjax._jax.tuning.is_on_cpu()


globals()[f"check_{sys.argv[1]}"]()
print("all checks passed")
