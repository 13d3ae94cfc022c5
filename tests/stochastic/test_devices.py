import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import scipy.sparse
from problems import KEY, batches, regression, replay_sgd, squares

import sgdjax


def run_subprocesses(*argument_lists, script_name="on_devices.py"):
    script = Path(__file__).with_name(script_name)
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    options = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment)
    processes = [subprocess.Popen([sys.executable, script, *arguments], **options) for arguments in argument_lists]
    try:
        for process in processes:
            output = process.communicate(timeout=240)[0]
            assert process.returncode == 0, output
            assert "all checks passed" in output
    finally:
        for process in processes:
            process.kill()


@pytest.mark.slow
def test_checks_pass_on_four_host_devices():
    run_subprocesses([])


@pytest.mark.parametrize("group", ["explicit_axes", "set_mesh", "shard_map", "placement"])
def test_mesh_checks_pass(group):
    run_subprocesses([group], script_name="on_meshes.py")


@pytest.mark.slow
def test_checks_pass_in_two_processes_on_loopback():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    run_subprocesses([port, "0"], [port, "1"])


def test_each_shard_yields_its_rows_once_per_epoch():
    epoch = batches(44, 6, batch_size=8, sampler=sgdjax.Shuffle(shards=4))
    assert sorted(np.concatenate(epoch)) == list(range(44))
    assert all((rows // 11 == np.repeat(np.arange(4), len(rows) // 4)).all() for rows in epoch)
    assert len({tuple(shard) for shard in np.hstack([rows.reshape(4, -1) for rows in epoch]) % 11}) == 4


def test_row_count_not_divisible_by_shards_is_rejected():
    with pytest.raises(ValueError, match="multiples of 4"):
        batches(45, 1, batch_size=8, sampler=sgdjax.Shuffle(shards=4))


def test_accelerator_tuning_matches_the_replay(mock_gpu_backend, x64):
    result = sgdjax.minimize(squares, np.zeros(3), regression(), sgdjax.SGD(0.01), key=KEY, steps=61)
    np.testing.assert_allclose(
        result.params, replay_sgd(np.zeros(3), regression(), batches(23, 61), 0.01)[-1], rtol=1e-11
    )


@pytest.mark.parametrize("method", [optax.adam(0.1), sgdjax.SAGA(), sgdjax.Auto()], ids=["adam", "sparse saga", "auto"])
@pytest.mark.slow
def test_accelerator_programs_contain_no_lapack_calls(method, mock_gpu_backend):
    x, y = regression()
    problem = (
        (sgdjax.Linear(optax.l2_loss), scipy.sparse.csr_array(x)) if isinstance(method, sgdjax.SAGA) else (squares, x)
    )
    fit_params = jax.jit(lambda w: sgdjax.minimize(problem[0], w, (problem[1], y), method, key=KEY, epochs=3).params)
    for platform in ("cuda", "tpu"):
        assert (
            "@lapack" not in jax.export.export(fit_params, platforms=[platform])(np.zeros(3, np.float32)).mlir_module()
        )


def create_ragged_sparse_data():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((23, 30)) * (rng.random((23, 30)) < np.linspace(0, 0.9, 23)[:, None])
    return x, rng.standard_normal(23)


ELASTIC_NET = sgdjax.Penalized(sgdjax.Penalized(sgdjax.Linear(optax.l2_loss), sgdjax.L1(0.01)), sgdjax.L2(2.0))
SPARSE_CASES = [(sgdjax.SGD(0.05), 1), (sgdjax.SGD(0.05), 4), (sgdjax.SAGA(0.01), 4), (sgdjax.SVRG(0.01), 4)]


def fit_elastic_net(x, y, method, batch_size, start=np.zeros(30)):
    return sgdjax.minimize(ELASTIC_NET, start, (x, y), method, key=KEY, steps=150, batch_size=batch_size).params


@pytest.mark.parametrize(("method", "batch_size"), SPARSE_CASES)
@pytest.mark.parametrize("chunk_size", [2**22, 16])
def test_sparse_rows_give_the_same_run_on_an_accelerator(method, batch_size, chunk_size, request, monkeypatch, x64):
    x, y = create_ragged_sparse_data()
    expected = fit_elastic_net(scipy.sparse.csr_array(x), y, method, batch_size)
    request.getfixturevalue("mock_gpu_backend")
    monkeypatch.setattr(sgdjax.data.matrices, "_ACCELERATOR_CHUNK", chunk_size)
    np.testing.assert_allclose(fit_elastic_net(scipy.sparse.csr_array(x), y, method, batch_size), expected, atol=1e-12)


@pytest.mark.parametrize(("method", "batch_size"), SPARSE_CASES)
def test_sparse_rows_add_no_loop_to_a_cuda_program(method, batch_size, mock_gpu_backend):
    def count_while_loops(x):
        fit_params = jax.jit(lambda w: fit_elastic_net(x, create_ragged_sparse_data()[1], method, batch_size, w))
        return (
            jax.export.export(fit_params, platforms=["cuda"])(np.zeros(30, np.float32))
            .mlir_module()
            .count("stablehlo.while")
        )

    assert (
        0
        < count_while_loops(scipy.sparse.csr_array(create_ragged_sparse_data()[0]))
        == count_while_loops(create_ragged_sparse_data()[0])
    )
