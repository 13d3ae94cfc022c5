"""Multi-device checks. The device count is fixed at startup, so test_devices.py runs them in a subprocess.

python on_devices.py                 4 host devices
python on_devices.py PORT RANK       one of two processes, with 2 devices each
"""

import re
import sys

import jax
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import sgdjax

jax.config.update("jax_num_cpu_devices", 2 if sys.argv[1:] else 4)
if sys.argv[1:]:
    address = f"127.0.0.1:{sys.argv[1]}"
    jax.distributed.initialize(
        address, 2, int(sys.argv[2]), coordinator_bind_address=address, cluster_detection_method="deactivate"
    )

from problems import KEY, batches, keys, regression, replay_sgd, squares  # noqa: E402 (initializes the backend)

DATA = tuple(leaf.astype(np.float32) for leaf in regression(20_004, 7))
SAMPLER = sgdjax.Shuffle(shards=4)


def shard_data(axis_type, data=DATA):
    sharding = NamedSharding(jax.make_mesh((4,), ("rows",), (axis_type,)), PartitionSpec("rows"))
    return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, sharding, lambda index: x[index]), data)


def run_fit(data, method=sgdjax.SGD(1e-3), sampler=SAMPLER, **options):
    return sgdjax.minimize(
        squares, np.zeros(7), data, method, key=KEY, steps=400, batch_size=64, sampler=sampler, **options
    )


def compute_expected_params(sampler):
    return replay_sgd(np.zeros(7), DATA, batches(20_004, 400, batch_size=64, sampler=sampler), 1e-3)[-1]


np.testing.assert_allclose(run_fit(shard_data(AxisType.Explicit)).params, compute_expected_params(SAMPLER), rtol=1e-5)

single_device_params = sgdjax.minimize(
    squares, np.zeros(7), DATA, sgdjax.AutoSGD(), key=KEY, steps=50, sampler=SAMPLER
).params
sharded_result = sgdjax.minimize(
    squares, np.zeros(7), shard_data(AxisType.Auto), sgdjax.AutoSGD(), key=KEY, steps=50, sampler=SAMPLER
)
np.testing.assert_allclose(sharded_result.params, single_device_params, rtol=1e-3)
large_data = tuple(leaf.astype(np.float32) for leaf in regression(2**20, 8))
subsampled_result = sgdjax.minimize(squares, np.zeros(8), shard_data(AxisType.Auto, large_data))
assert subsampled_result.status is sgdjax.Status.CONVERGED
assert subsampled_result.state.method.subsample.passes > 0
np.testing.assert_allclose(subsampled_result.params, np.linalg.lstsq(*large_data)[0], atol=1e-4)

if not sys.argv[1:]:
    data = shard_data(AxisType.Auto)
    np.testing.assert_allclose(run_fit(DATA).params, compute_expected_params(SAMPLER), rtol=1e-5)
    np.testing.assert_allclose(
        run_fit(data, sampler=sgdjax.Shuffle()).params, compute_expected_params(sgdjax.Shuffle()), rtol=1e-5
    )
    np.testing.assert_allclose(
        sgdjax.minimize(squares, np.zeros(7), data, key=KEY).params, np.linalg.lstsq(*DATA)[0], rtol=1e-4
    )

    program = (
        jax.jit(lambda data: run_fit(data, optax.adam(0.1), stop=sgdjax.GradientNorm(0.0)))
        .lower(data)
        .compile()
        .as_text()
    )
    collectives = re.findall(r"= (.*?) (all-gather|all-reduce|all-to-all|collective-permute)(?:-start)?\(", program)
    assert {kind for _, kind in collectives} == {"all-reduce"}, collectives
    shapes = [shape for operands, _ in collectives for shape in re.findall(r"\[(.*?)\]", operands)]
    assert max(np.prod([int(n) for n in shape.split(",") if n]) for shape in shapes) <= 7, collectives

    def fit_params(key):
        result = sgdjax.minimize(squares, np.zeros(7), DATA, sgdjax.SGD(0.01), key=key, steps=50)
        return result.params

    np.testing.assert_allclose(sgdjax.sweep(fit_params, key=keys(10))[9], fit_params(keys(10)[9]), rtol=1e-5)
    used_devices = set()
    original_join = sgdjax.stochastic.sweep._join

    def record_devices_and_join(grid, *parts):
        used_devices.update(parts[0].devices())
        return original_join(grid, *parts)

    sgdjax.stochastic.sweep._join = record_devices_and_join
    sgdjax.sweep(fit_params, key=keys(10))
    assert len(used_devices) == 4
print("all checks passed")
