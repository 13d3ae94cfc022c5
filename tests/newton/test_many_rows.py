"""Auto with growing subsamples, and on streams that do not fit in memory."""

import chex
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from problems import KEY, squares
from reference_problems.oracles import FAMILIES, solve_with_newton

import sgdjax
from sgdjax import Auto, Linear, Penalized, Status, Stream
from sgdjax.data.streams import blocks, readers

pytestmark = pytest.mark.slow
LOGISTIC = Linear(optax.sigmoid_binary_cross_entropy)
FAMILY = FAMILIES["logistic"]


def generate_data(row_count, column_count=6):
    """Logistic data with unscaled columns: a constant, a year, and others with scales from 1e-2 to 1e3."""
    rng = np.random.default_rng(0)
    z = rng.standard_normal((row_count, column_count))
    y = (z[:, 1:].sum(1) / column_count**0.5 + rng.logistic(size=row_count) > 0).astype(np.float32)
    x = np.c_[np.ones(row_count), 2000 + 10 * z[:, 1], z[:, 2:] * np.geomspace(1e-2, 1e3, column_count - 2)]
    return x.astype(np.float32), y


def compute_excess_loss(w, x, y, weights=None):
    weights = np.ones(len(y)) if weights is None else weights
    x = x.astype(float)

    def compute_objective(w):
        return np.average(FAMILY.loss(x @ np.asarray(w, float), y), weights=weights)

    return compute_objective(w) - compute_objective(solve_with_newton(FAMILY, x, y=y, weights=weights))


def create_stream(*arrays, read_epochs=None):
    def iterate_chunks(epoch):
        if read_epochs is not None:
            read_epochs.append(epoch)
        return (tuple(array[offset : offset + 3001] for array in arrays) for offset in range(0, len(arrays[1]), 3001))

    return Stream(iterate_chunks)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "_MAX_BLOCK_ROWS", 8192)


def fit_and_check_subsampling(x, y):
    """Asserts that the fit uses subsamples and reaches the minimiser of the full dataset."""
    fit = sgdjax.minimize(LOGISTIC, np.zeros(8), (x, y), key=KEY)
    assert fit.status is Status.CONVERGED and fit.state.method.subsample.passes > 0
    assert compute_excess_loss(fit.params, x, y) < 3e-6
    return fit


def test_subsampling_reduces_pass_count(monkeypatch):
    x, y = generate_data(1_100_000, 8)
    fit = fit_and_check_subsampling(x, y)
    monkeypatch.setattr(sgdjax.newton.subsampling, "_MIN_ROWS", 2**30)
    assert fit.history.passes[-1] < sgdjax.minimize(LOGISTIC, np.zeros(8), (x, y)).history.passes[-1]


def test_subsampling_converges_on_rows_sorted_by_label():
    x, y = generate_data(1_100_000, 8)
    fit_and_check_subsampling(x[np.argsort(y)], np.sort(y))


def test_subsampling_fits_column_with_four_nonzero_rows():
    x, y = generate_data(1_100_000, 8)
    x[:, -1] = np.isin(np.arange(len(y)), [5000, 5001, 5002, 5003])
    y[5000:5004] = [1, 1, 1, 0]
    fit = fit_and_check_subsampling(x, y)
    assert x[5000] @ fit.params == pytest.approx(np.log(3), abs=1.5)


@pytest.mark.parametrize(("is_sorted", "max_passes"), [(False, 4), (True, 6)])
def test_stream_converges_within_max_passes(is_sorted, max_passes):
    x, y = generate_data(100_000)
    read_epochs = []
    x, y = (x[np.argsort(y)], np.sort(y)) if is_sorted else (x, y)
    fit = sgdjax.minimize(LOGISTIC, np.zeros(6), create_stream(x, y, read_epochs=read_epochs), key=KEY)
    assert fit.status is Status.CONVERGED and compute_excess_loss(fit.params, x, y) < 3e-6
    assert fit.history.passes[-1] == len(read_epochs) <= max_passes


def test_one_pass_gives_resumable_fit_within_sampling_error():
    x, y = generate_data(100_000)
    read_epochs = []
    stream = create_stream(x, y, read_epochs=read_epochs)
    first = sgdjax.minimize(LOGISTIC, np.zeros(6), stream, key=KEY, epochs=1)
    assert read_epochs == [0] and compute_excess_loss(first.params, x, y) < 6 / (2 * len(y))
    uninterrupted = sgdjax.minimize(LOGISTIC, np.zeros(6), stream, key=KEY)
    chex.assert_trees_all_equal(sgdjax.resume(LOGISTIC, first.state, stream).params, uninterrupted.params)


def test_separable_row_outside_subsample_is_reported():
    x, y = generate_data(100_000)
    x[:, -1] = np.arange(len(y)) == 70_000
    y[70_000] = 1
    with pytest.warns(sgdjax.ConvergenceWarning, match=r"no finite minimiser along params\[5\]"):
        sgdjax.minimize(LOGISTIC, np.zeros(6), create_stream(x, y), key=KEY)


def test_weighted_sparse_stream_with_l1_matches_in_memory_fit(x64):
    rng = np.random.default_rng(0)
    x = scipy.sparse.random_array((20_000, 300), density=0.02, rng=rng, format="csr")
    data = x, x @ rng.normal(size=300) + rng.normal(size=20_000), rng.random(20_000) * (np.arange(20_000) // 3001 != 2)
    objective = Penalized(Linear(optax.l2_loss), sgdjax.ElasticNet(1e-3, 1e-3))
    actual, expected = (
        sgdjax.minimize(objective, (np.zeros(300), 0.0), source, key=KEY) for source in (create_stream(*data), data)
    )
    assert actual.status is Status.CONVERGED
    chex.assert_trees_all_close(actual.params, expected.params, atol=1e-5)


@pytest.mark.parametrize(("source", "row_count"), [("memory map", 20_000), ("single-block stream", 99)])
def test_bare_loss_on_external_data_matches_lstsq(source, row_count, x64, tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "WINDOW_BYTES", 2**16)
    x, y = (column.astype(float)[:row_count] for column in generate_data(20_000))
    np.save(tmp_path / "x.npy", x)
    data = (np.load(tmp_path / "x.npy", mmap_mode="r"), y) if source == "memory map" else create_stream(x, y)
    actual = sgdjax.minimize(squares, np.zeros(6), data, Auto(), key=KEY).params
    np.testing.assert_allclose(actual, np.linalg.lstsq(x, y)[0], rtol=1e-5)


def test_stream_whose_rows_change_between_epochs_is_rejected():
    x, y = generate_data(20_000)
    with pytest.raises(ValueError, match="the same rows in each epoch"):
        sgdjax.minimize(LOGISTIC, np.zeros(6), Stream(lambda epoch: [(x[epoch:], y[epoch:])]), key=KEY)


def test_nonsmooth_loss_on_stream_is_rejected():
    with pytest.raises(ValueError, match="kinks only in memory"):
        sgdjax.minimize(
            Linear(lambda z, y: jnp.abs(z - y)), np.zeros(6), create_stream(*generate_data(20_000)), key=KEY
        )


def test_invalid_label_in_stream_is_reported_with_row_index():
    x, y = generate_data(20_000)
    with pytest.raises(ValueError, match="At row 17000"):
        sgdjax.minimize(LOGISTIC, np.zeros(6), create_stream(x, np.where(np.arange(20_000) == 17_000, 2, y)), key=KEY)


def test_one_pass_from_nonfinite_start_raises_divergence_error():
    with pytest.raises(sgdjax.DivergenceError, match="starting parameters"):
        sgdjax.minimize(
            Linear(lambda z, y: (jnp.log(z) - y) ** 2),
            -np.ones(6),
            create_stream(*map(abs, generate_data(20_000))),
            epochs=1,
        )
