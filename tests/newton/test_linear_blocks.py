"""The kernels of a `Linear` loss, on the host and compiled, against closed forms in NumPy."""

import gc
import weakref
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flat_objectives import create_objective
from scipy import sparse, special
from sklearn.linear_model import ElasticNet

import sgdjax
from sgdjax.data.batches import BlockSelection
from sgdjax.newton import linear_blocks, linear_kernels, objective
from sgdjax.newton.backend import JAX, NUMPY

pytestmark = pytest.mark.usefixtures("x64")
LOGISTIC = sgdjax.Linear(optax.sigmoid_binary_cross_entropy)


def generate_table(row_count, column_count):
    rng = np.random.default_rng(row_count)
    x = rng.normal(size=(row_count, column_count)) * (rng.random((row_count, column_count)) < 0.5)
    return np.float64(np.float32(x)), 1.0 * (rng.random(row_count) < 0.5), rng.uniform(0.5, 2, row_count)


@pytest.mark.parametrize("convert", [np.asarray, np.float32, np.asfortranarray, sparse.csr_array])
@pytest.mark.parametrize("is_large", [False, True])
def test_weighted_logistic_derivatives_match_the_closed_form(convert, is_large, monkeypatch):
    if is_large:  # the passes are then compiled, and split among threads
        monkeypatch.setattr(linear_blocks, "_MAX_SMALL_SIZE", 0)
        monkeypatch.setattr(objective, "_PART_BYTES", 2**17)
    x, y, weights = generate_table(20_001, 4)
    point, vector = np.random.default_rng(0).normal(size=(2, 1, 5))
    flat = create_objective(LOGISTIC, (np.zeros(4), 0.0), (convert(x), y, weights))

    design = np.c_[x, np.ones(len(x))]
    z = design @ point[0]
    probabilities = special.expit(z)
    weights = weights / weights.sum()
    hessian = design.T * (weights * probabilities * (1 - probabilities)) @ design
    _, loss, gradient = flat.evaluate(point)
    np.testing.assert_allclose(loss, weights @ (np.logaddexp(0, z) - y * z), rtol=1e-12)
    np.testing.assert_allclose(gradient[0], (weights * (probabilities - y)) @ design, rtol=1e-10)
    np.testing.assert_allclose(flat.compute_hessian_product(point, vector), vector @ hessian, rtol=1e-10)
    arguments = point, np.eye(5)[None], np.True_, np.ones((1, 5)), 0.0, None
    np.testing.assert_allclose(flat.call_kernel(linear_kernels.compute_hessian, *arguments)[0][0], hessian, rtol=1e-10)
    diagonal = flat.call_kernel(linear_kernels.compute_diagonals, point, 1.0, 0.0, None)[0]
    np.testing.assert_allclose(diagonal[0], np.diag(hessian), rtol=1e-10)


@pytest.mark.parametrize("xp", [NUMPY, JAX], ids=["NumPy", "JAX"])
@pytest.mark.parametrize("output_count", [2, 6, 20])
def test_hessian_block_of_each_output_matches_the_closed_form(output_count, xp):
    rng = np.random.default_rng(output_count)
    x = generate_table(300, 3)[0]
    point = rng.normal(size=(output_count, 3))
    scales = rng.uniform(0.1, 10, point.shape)
    flat = create_objective(LOGISTIC, point.T, (x, rng.random((300, output_count))), xp)

    basis = scales[:, None] * np.eye(3)
    arguments = jax.tree.map(xp.asarray, (point, basis, True, 1 / scales, 0.0, None))
    probabilities = special.expit(x @ point.T)
    expected = np.einsum("nk,ni,nj,ki,kj->kij", probabilities * (1 - probabilities) / 300, x, x, scales, scales)
    np.testing.assert_allclose(flat.call_kernel(linear_kernels.compute_hessian, *arguments)[0], expected, rtol=1e-10)


@pytest.mark.parametrize("xp", [NUMPY, JAX], ids=["NumPy", "JAX"])
@pytest.mark.parametrize("has_basis", [False, True])
def test_signed_hessian_keeps_negative_curvature(has_basis, xp):
    rng = np.random.default_rng(0)
    x, y, _ = generate_table(300, 3)
    point = rng.normal(size=(1, 4))
    basis = rng.normal(size=(4, 4)) if has_basis else np.eye(4)
    flat = create_objective(sgdjax.Linear(lambda z, y: jnp.cos(z - y)), (np.zeros(3), 0.0), (x, y), xp)

    design = np.c_[x, np.ones(300)]
    expected = basis.T @ (design.T * -np.cos(design @ point[0] - y) @ design / 300) @ basis
    actual = flat.call_kernel(linear_kernels.compute_signed_hessian, xp.asarray(point), basis if has_basis else None)
    np.testing.assert_allclose(actual, expected, rtol=1e-10)


@pytest.mark.parametrize("scale", [1e-170, 1e-30, 1e30, 1e170])
def test_fit_is_invariant_to_a_column_whose_square_is_out_of_range(scale):
    x, y, _ = generate_table(300, 3)
    scales = np.array([1, scale, 1])
    fit = sgdjax.minimize(sgdjax.Linear(optax.l2_loss), np.zeros(3), (x * scales, y))
    np.testing.assert_allclose(fit.params * scales, np.linalg.lstsq(x, y)[0], rtol=1e-8)


@pytest.mark.parametrize("is_non_negative", [False, True])
def test_sparse_elastic_net_solved_on_column_subsets_matches_scikit_learn(is_non_negative):
    rng = np.random.default_rng(0)
    x = sparse.random_array((400, 6000), density=0.02, rng=rng, data_sampler=rng.standard_normal).tocsr()
    y = x[:, :40] @ rng.normal(0, 3, 40) + rng.normal(2, 0.1, 400)
    loss = sgdjax.Penalized(sgdjax.Linear(optax.l2_loss), sgdjax.ElasticNet(0.01, 0.01))
    loss = sgdjax.Penalized(loss, sgdjax.Box(0.0)) if is_non_negative else loss
    with mock.patch.object(linear_kernels, "create_subset_product", wraps=linear_kernels.create_subset_product) as spy:
        w, bias = sgdjax.minimize(loss, (np.zeros(6000), 0.0), (x, y)).params

    peer = ElasticNet(0.02, positive=is_non_negative, tol=1e-12, max_iter=10**5).fit(x.toarray(), y)
    np.testing.assert_allclose(np.r_[w, bias], np.r_[peer.coef_, peer.intercept_], atol=1e-5)
    assert spy.called


def test_median_regression_converges_if_all_rows_but_outliers_fit_exactly():
    x = np.c_[np.ones(51), np.arange(18.0, 69), np.random.default_rng(0).integers(0, 300, (51, 4))]
    y = x[:, 1] - 17 + 12 * (np.arange(51) % 8 == 2)
    fit = sgdjax.minimize(sgdjax.Linear(lambda z, y: jnp.abs(z - y)), np.zeros(6), (x, y))
    assert fit.status is sgdjax.Status.CONVERGED
    np.testing.assert_allclose(fit.params, [-17, 1, 0, 0, 0, 0], atol=1e-8)


def test_strided_pass_is_the_mean_of_the_selected_blocks():
    y = np.repeat(np.arange(4.0), 8192)
    flat = create_objective(sgdjax.Linear(lambda z, y: (z - y) ** 2), np.zeros(1), (np.ones((len(y), 1)), y))
    loss = flat.with_loss(selection=BlockSelection(2)).evaluate(np.zeros((1, 1))).loss
    assert loss == pytest.approx((0**2 + 2**2) / 2)


def test_objective_frees_its_host_blocks_without_the_garbage_collector():
    flat = create_objective(LOGISTIC, np.zeros(3), generate_table(300, 3))
    flat.evaluate(np.zeros((1, 3)))
    reference = weakref.ref(flat.host_loss.pass_blocks[0])
    gc.disable()
    try:
        del flat
        assert reference() is None
    finally:
        gc.enable()


def test_fit_with_other_rows_and_columns_compiles_nothing(compilations):
    def fit(row_count, column_count):
        data = generate_table(row_count, column_count)[:2]
        params = sgdjax.minimize(LOGISTIC, np.zeros(column_count), data).params
        return sgdjax.uncertainty(LOGISTIC, params, data)

    fit(400, 3)
    compilations.clear()
    fit(900, 11)
    assert not compilations
