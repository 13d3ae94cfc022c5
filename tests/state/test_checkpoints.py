import functools
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import scipy.sparse
from etils import epath
from problems import KEY, regression, squares

import sgdjax
from sgdjax.base import values
from sgdjax.base.values import stored_as

pytestmark = pytest.mark.filterwarnings("ignore::sgdjax.ConvergenceWarning")
TEST_DIRECTORY = Path(__file__).parent
X, Y = regression()
LASSO = sgdjax.Penalized(sgdjax.Linear(optax.l2_loss), sgdjax.L1(0.1))
# The states under stored/ were saved after 2 steps of these runs. Never regenerate them: they test compatibility.
STORED_CASES = {
    "averaged_adam": (squares, (X, Y), sgdjax.Averaged(optax.adam(0.1)), dict(stop=sgdjax.Plateau(9))),
    "sparse_saga": (LASSO, (scipy.sparse.csr_array(X), Y), sgdjax.SAGA(), {}),
    "sparse_sgd": (LASSO, (scipy.sparse.csr_array(X), Y), sgdjax.SGD(0.1), {}),
    "svrg": (squares, (X, Y), sgdjax.SVRG(0.05), {}),
    "stream": (squares, sgdjax.Stream(lambda _: [(X, Y)]), sgdjax.SGD(0.1), {}),
}


def run_stored_case(name, steps):
    loss, data, method, options = STORED_CASES[name]
    return sgdjax.minimize(loss, np.zeros(3), data, method, key=KEY, steps=steps, **options)


def restore_with_orbax(path, template):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path, template)


@pytest.mark.parametrize("name", STORED_CASES)
@pytest.mark.slow
def test_format_1_states_restore_and_resume(name):
    loss, data, method, options = STORED_CASES[name]
    directory = TEST_DIRECTORY / "stored" / "format_1" / name
    like = run_stored_case(name, 0).state
    state = sgdjax.restore(directory, like)
    chex.assert_trees_all_equal(state, restore_with_orbax(directory, like))
    assert state.step == 2
    np.testing.assert_allclose(
        sgdjax.resume(loss, state, data, method, steps=30, **options).params,
        run_stored_case(name, 32).params,
        rtol=1e-3,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "loss", "options"),
    [
        ("auto", lambda w, row: jnp.cosh(row[0] @ w - row[1]), {}),
        ("auto_minibatch_lasso", LASSO, dict(batch_size=12)),
        ("auto_absolute", sgdjax.Linear(lambda z, y: jnp.abs(z - y)), {}),
    ],
    ids=["auto", "minibatch lasso", "absolute"],
)
@pytest.mark.parametrize("version", [1, 2])
def test_old_auto_states_keep_their_iterate_and_resume_to_the_minimizer(version, name, loss, options):
    directory = TEST_DIRECTORY / "stored" / f"format_{version}" / name
    run = functools.partial(sgdjax.minimize, key=KEY, **options)
    state = sgdjax.restore(directory, run(loss, np.zeros(3), (X, Y), steps=0).state)
    with ocp.StandardCheckpointer() as checkpointer:
        solver_state = checkpointer.restore(directory)["method"]
        expected_params = solver_state.get("point", solver_state)["x"][0]
    assert state.step == 2 and np.all(expected_params != 0)
    np.testing.assert_array_equal(sgdjax.resume(loss, state, (X, Y), steps=0).params, expected_params)
    actual = sgdjax.resume(loss, state, (X, Y))
    assert actual.status is sgdjax.Status.CONVERGED
    np.testing.assert_allclose(actual.params, run(loss, np.zeros(3), (X, Y)).params, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2])
def test_swept_old_auto_states_resume_to_each_minimizer(version):
    def create_ridge_objective(strength):
        return sgdjax.Penalized(squares, sgdjax.L2(strength))

    strengths = np.array([0.1, 1.0])
    like = sgdjax.sweep(
        lambda s: sgdjax.minimize(create_ridge_objective(s), np.zeros(3), (X, Y), steps=0).state, s=strengths
    )
    states = sgdjax.restore(TEST_DIRECTORY / "stored" / f"format_{version}" / "auto_swept", like)
    actual = jax.vmap(lambda s, state: sgdjax.resume(create_ridge_objective(s), state, (X, Y)))(strengths, states)
    assert np.all(states.step == 1) and np.all(actual.status == sgdjax.Status.CONVERGED)
    expected = [np.linalg.solve(X.T @ X + len(Y) * s / 2 * np.eye(3), X.T @ Y) for s in strengths]
    np.testing.assert_allclose(actual.params, expected, rtol=1e-4)


def compute_loss_and_update_counters(model, row):
    model["seen"] += 1
    model["total"] += row[1]
    return squares(model["w"], row)


def run_mutating_model(steps, **options):
    start = {"w": np.zeros(3), "seen": jnp.zeros(1, np.int32), "total": 7.0, "order": np.arange(2)}
    return sgdjax.minimize(
        compute_loss_and_update_counters, start, (X, Y), optax.adam(0.1), key=KEY, steps=steps, **options
    )


@pytest.mark.slow
@pytest.mark.parametrize(("version", "stored_count"), [(1, 0), (2, 46)])
def test_stored_states_of_a_mutating_model_resume(version, stored_count):
    """Format 1 did not store in-place updates, and stored `total` as a trained parameter."""
    options = dict(stop=sgdjax.Plateau(9))
    state = sgdjax.restore(
        TEST_DIRECTORY / "stored" / f"format_{version}" / "in_place", run_mutating_model(0, **options).state
    )
    actual = sgdjax.resume(compute_loss_and_update_counters, state, (X, Y), optax.adam(0.1), steps=3, **options).params
    np.testing.assert_allclose(actual["w"], run_mutating_model(5, **options).params["w"], rtol=1e-5)
    assert (actual["seen"], actual["order"].tolist()) == (stored_count + 69, [0, 1])
    assert actual["total"] == pytest.approx(7 + (stored_count + 69) / 23 * Y.sum(), rel=1e-5)


def test_save_and_restore_preserve_empty_leaves_and_keys_and_reject_misuse(tmp_path):
    start = {"w": np.zeros(3), "none": np.zeros((0, 2)), "key": KEY}
    method = optax.adam(0.1)

    def compute_loss(p, row):
        return squares(p["w"], row) + p["none"].sum()

    def run_minimize(steps, method=method):
        return sgdjax.minimize(compute_loss, start, (X, Y), method, key=KEY, steps=steps)

    sgdjax.save(tmp_path / "state", run_minimize(3).state)
    state = sgdjax.restore(tmp_path / "state", run_minimize(0).state)
    actual = sgdjax.resume(compute_loss, state, (X, Y), method, steps=2).params
    assert actual.pop("key") == KEY
    chex.assert_trees_all_equal(actual, {name: run_minimize(5).params[name] for name in actual})
    with pytest.raises(FileExistsError, match="overwrites nothing"):
        sgdjax.save(tmp_path / "state", state)
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        sgdjax.restore(tmp_path / "other", state)
    with pytest.raises(ValueError, match=r"does not fit `like`: state\.method"):
        sgdjax.restore(tmp_path / "state", run_minimize(0, optax.sgd(0.1)).state)


@pytest.mark.slow
def test_resume_validates_the_metadata_of_a_restored_state(tmp_path):
    def run_minimize(params=np.zeros(3), data=(X, Y), method=sgdjax.SGD(0.1), **options):
        return sgdjax.minimize(squares, params, data, method, key=KEY, steps=3, **options).state

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", run_minimize())
    chex.assert_trees_all_equal(restore_with_orbax(tmp_path / "state", run_minimize(params=np.ones(3))), run_minimize())
    for overrides, message in [
        (dict(data=regression(20)), "23 rows, but is resumed with data: 20 rows"),
        (dict(batch_size=2), "batch size: 1, but"),
        (dict(sampler=sgdjax.Cyclic()), "sampler: Shuffle"),
    ]:
        with pytest.raises(ValueError, match=message):
            sgdjax.resume(
                squares,
                restore_with_orbax(tmp_path / "state", run_minimize(**overrides)),
                overrides.get("data", (X, Y)),
                sgdjax.SGD(0.1),
                steps=1,
            )
    with pytest.raises(ValueError, match="parameter shapes"):
        sgdjax.resume(squares, replace(run_minimize(), params=jnp.zeros(4)), (X, Y), sgdjax.SGD(0.1), steps=1)
    future_format_state = replace(run_minimize(), metadata=run_minimize().metadata.at[1].set(ord("9")))
    with pytest.raises(ValueError, match="format version 9"):
        sgdjax.resume(squares, future_format_state, (X, Y), sgdjax.SGD(0.1), steps=1)


@pytest.mark.slow
def test_killed_run_resumes_to_a_bitwise_equal_result(tmp_path):
    def build_command(directory_name):
        return [sys.executable, TEST_DIRECTORY.parent.parent / "examples" / "checkpoint.py", tmp_path / directory_name]

    with subprocess.Popen(build_command("killed")) as process:
        while process.poll() is None and not (tmp_path / "killed" / "500000").exists():
            time.sleep(0.002)
        process.send_signal(signal.SIGKILL)
    resumed, uninterrupted = (
        subprocess.check_output(build_command(name), text=True).splitlines() for name in ("killed", "uninterrupted")
    )
    assert process.returncode == -signal.SIGKILL
    assert 0 < int(resumed[0].split()[-1]) < 3_000_000
    assert resumed[-1] == uninterrupted[-1]


def test_stored_keys_are_independent_of_field_names():
    @stored_as("old")
    class Renamed(NamedTuple):
        new: float

    assert [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(Renamed(1.0))] == [".old"]


@pytest.mark.slow
def test_every_class_in_a_state_has_fixed_keys():
    """Without `stored_as`, renaming a field of the class makes existing checkpoints unreadable."""

    def collect_node_types(node):
        children = [] if jax.tree_util.all_leaves([node]) else jax.tree.leaves(node, is_leaf=lambda x: x is not node)
        return {type(node)}.union(*map(collect_node_types, children))

    nonsmooth_loss = sgdjax.Linear(lambda z, y: jnp.abs(z - y))
    stops = [sgdjax.Plateau(2), sgdjax.GradientNorm(0.0)]

    def run_minimize(loss, **options):
        return sgdjax.minimize(loss, np.zeros(3), (X, Y), key=KEY, steps=0, **options).state

    options = dict(sampler=sgdjax.Weighted(np.ones(23)), record=[sgdjax.Record()] * 2, stop=stops)
    states = [
        jax.eval_shape(lambda: [run_minimize(nonsmooth_loss), run_minimize(squares, **options)]),
        run_mutating_model(0).state,
    ]
    library_types = {
        node_type
        for node_type in collect_node_types([*states, *(run_stored_case(name, 0).state for name in STORED_CASES)])
        if "sgdjax" in node_type.__module__
    }
    assert len(library_types) > 20
    assert not library_types - values._stored_keys.keys()


@pytest.mark.slow
def test_format_1_state_with_a_penalized_embedding_table_resumes():
    loss = sgdjax.Penalized(lambda w, row: (w[row[0]] - row[1]) ** 2, sgdjax.L2(0.1))
    data = (np.arange(23), Y)

    def run_minimize(steps):
        return sgdjax.minimize(loss, np.zeros(2**14), data, sgdjax.SGD(0.1), key=KEY, steps=steps)

    state = sgdjax.restore(TEST_DIRECTORY / "stored" / "format_1" / "table", run_minimize(0).state)
    np.testing.assert_allclose(
        sgdjax.resume(loss, state, data, sgdjax.SGD(0.1), steps=30).params, run_minimize(32).params, rtol=1e-5
    )


def test_url_is_passed_to_orbax_unchanged():
    # Both are mocked, so that the test makes no network request.
    with (
        mock.patch("orbax.checkpoint.StandardCheckpointer") as checkpointer,
        mock.patch.object(type(epath.Path("gs://bucket")), "exists", return_value=False),
    ):
        sgdjax.save("gs://bucket/run/1", run_stored_case("stream", 0).state)
    assert str(checkpointer.return_value.__enter__.return_value.save.call_args[0][0]) == "gs://bucket/run/1"


@pytest.mark.parametrize("path", ["hdfs://cluster/run", Path("gs://bucket/run")], ids=str)
def test_url_that_would_become_a_local_path_is_rejected(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="local path"):
        sgdjax.save(path, run_stored_case("stream", 0).state)
    assert not list(tmp_path.iterdir())


def fit_dotted_keys(steps):
    start = {"a.b": 1.0, "a": {"b": 2.0}, "a%2Eb": 3.0, "c/d": 4.0, "c": {"d": 5.0}}
    return sgdjax.minimize(
        lambda w, _: optax.tree.norm(w, squared=True), start, Y, sgdjax.SGD(0.25), key=KEY, steps=steps
    )


def test_keys_that_orbax_would_join_stay_separate(tmp_path):
    sgdjax.save(tmp_path / "state", fit_dotted_keys(1).state)
    actual = sgdjax.restore(tmp_path / "state", fit_dotted_keys(0).state).params
    assert actual == {"a.b": 0.5, "a": {"b": 1.0}, "a%2Eb": 1.5, "c/d": 2.0, "c": {"d": 2.5}}


def test_checkpoint_in_which_orbax_joined_two_keys_is_rejected(tmp_path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", fit_dotted_keys(1).state)
    with pytest.raises(ValueError, match="overwritten"):
        sgdjax.restore(tmp_path / "state", fit_dotted_keys(0).state)


@pytest.mark.parametrize("version", [2, 3])
def test_stored_stream_state_with_short_batches_resumes(version):
    options = dict(stop=sgdjax.Plateau(9), record=[sgdjax.Record()] * 2)
    arguments = sgdjax.Stream(lambda _: [(X, Y)]), sgdjax.SGD(0.1)
    run = functools.partial(sgdjax.minimize, squares, np.zeros(3), *arguments, key=KEY, batch_size=4, **options)
    state = sgdjax.restore(TEST_DIRECTORY / "stored" / f"format_{version}" / "batched_stream", run(steps=0).state)
    actual = sgdjax.resume(squares, state, *arguments, steps=4, **options)
    expected = run(steps=12)
    np.testing.assert_allclose(actual.params, expected.params, rtol=1e-5)
    assert actual.history[1].batch_loss[-1] == pytest.approx(expected.history[1].batch_loss[-1], rel=1e-4)


def test_format_3_auto_state_resumes_like_the_uninterrupted_run():
    def compute_loss(w, row):
        return jnp.cosh(row[0] @ w - row[1])

    like, expected = (sgdjax.minimize(compute_loss, np.zeros(3), (X, Y), steps=steps) for steps in (0, 4))
    state = sgdjax.restore(TEST_DIRECTORY / "stored" / "format_3" / "auto", like.state)
    assert state.method.iteration_count == 3
    np.testing.assert_allclose(sgdjax.resume(compute_loss, state, (X, Y), steps=2).params, expected.params, rtol=1e-9)


@pytest.mark.slow
def test_format_2_auto_sgd_state_resumes():
    run = functools.partial(sgdjax.minimize, squares, np.zeros(3), (X, Y), sgdjax.AutoSGD(), key=KEY)
    state = sgdjax.restore(TEST_DIRECTORY / "stored" / "format_2" / "auto_sgd", run(steps=0).state)
    np.testing.assert_allclose(sgdjax.resume(squares, state, (X, Y), steps=5).params, run(steps=7).params, rtol=1e-4)


@pytest.mark.slow
def test_format_2_auto_sgd_state_with_a_small_table_keeps_its_answer_and_momentum():
    def compute_loss(table, row):
        return (table[row[0]] @ row[1] - row[2]) ** 2

    data = np.arange(23) % 4, X, Y
    directory = TEST_DIRECTORY / "stored" / "format_2" / "auto_sgd_table"
    like = sgdjax.minimize(compute_loss, np.zeros((4, 3)), data, sgdjax.AutoSGD(), key=KEY, steps=0).state
    state = sgdjax.restore(directory, like)
    with ocp.StandardCheckpointer() as checkpointer:
        stored = checkpointer.restore(directory)["method"]["0"]
    moments = stored["moments"]["0"]
    expected_momentum = moments["left"]["basis"] @ moments["momentum"] @ moments["right"]["basis"].T
    np.testing.assert_allclose(state.method[0].moments[0].momentum, expected_momentum, rtol=1e-4, atol=1e-7)
    np.testing.assert_allclose(sgdjax.resume(compute_loss, state, data, steps=0).params, stored["average"], rtol=1e-5)
    np.testing.assert_allclose(sgdjax.resume(compute_loss, state, data, steps=2000).params, [[1, 2, 3]] * 4, atol=0.3)
