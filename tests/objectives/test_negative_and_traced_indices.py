"""An index that would silently read another row's entry raises in an eager call and fails a traced run."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from problems import KEY

import sgdjax

TABLE = np.array([1.0, 2.0, 4.0])
LOOKUPS = {
    "scalar": lambda w, i: w[i],
    "vector": lambda w, i: w[i[None]].sum(),
    "take": lambda w, i: jnp.take(w, i),
    "matrix": lambda w, i: jnp.outer(w, w)[i, i],
    "from float": lambda w, i: w[(1.0 * i).astype(int)],
    "in a scan": lambda w, i: jax.lax.scan(lambda total, j: (total + w[j], None), 0.0, i[None])[0],
    "label": lambda w, i: optax.softmax_cross_entropy_with_integer_labels(w, i),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_minus_one_beside_the_last_index_is_rejected(name):
    with pytest.raises(ValueError, match=r"row 2 .*index -1"):
        sgdjax.evaluate(LOOKUPS[name], TABLE, np.array([0, 1, -1, 2]))


def test_minus_one_is_accepted_when_the_last_index_is_unused():
    assert sgdjax.evaluate(LOOKUPS["scalar"], TABLE, np.array([0, 1, -1, 1])) == 9 / 4


def test_masked_minus_one_is_accepted():
    assert sgdjax.evaluate(lambda w, i: w[i] * (i >= 0), TABLE, np.array([0, 1, -1, 2])) == 7 / 4


def test_periodic_neighbour_is_accepted():
    assert sgdjax.evaluate(lambda w, i: (w[i] - w[i - 1]) ** 2, TABLE, np.arange(3)) == pytest.approx(14 / 3)


def test_each_table_has_its_own_last_index():
    data = np.array([0, -1]), np.array([2, 0])
    assert sgdjax.evaluate(lambda w, row: w[0][row[0]] + w[1][row[1]], (TABLE, TABLE), data) == 5
    with pytest.raises(ValueError, match="index -1"):
        sgdjax.evaluate(lambda w, row: w[row[0]] + w[row[1]], TABLE, data)


@pytest.mark.parametrize("order", [1, -1])
def test_minus_one_and_the_last_index_in_different_windows_are_rejected(order, monkeypatch):
    monkeypatch.setattr(sgdjax.data.streams.readers, "WINDOW_BYTES", 64)
    stream = sgdjax.Stream(lambda _: [np.repeat([-1, 0, 1, 2], 40)[::order]])
    with pytest.raises(ValueError, match="index -1"):
        sgdjax.minimize(LOOKUPS["scalar"], TABLE, stream, sgdjax.SGD(0.1), key=KEY, epochs=1, sampler=sgdjax.Cyclic())


def test_index_validation_is_independent_of_earlier_calls():
    data = np.array([0, 1, 9])
    for _ in range(2):
        assert sgdjax.evaluate(lambda w, i: w.at[i].get(mode="clip"), TABLE, data) == pytest.approx(7 / 3)
        with pytest.raises(ValueError, match="row 2"):
            sgdjax.evaluate(lambda w, i: w[i], TABLE, data)


def test_only_the_traced_run_with_a_bad_index_fails():
    def run_minimize(indices):
        return sgdjax.minimize(lambda w, i: w[i] ** 2, TABLE, indices, sgdjax.SGD(0.25), key=KEY, epochs=1)

    fits = jax.jit(jax.vmap(run_minimize))(np.array([[0, 1, 2], [0, 1, 3], [0, -1, 2], [0, 1, -1]]))
    assert (fits.status == sgdjax.Status.DIVERGED).tolist() == [False, True, True, False]
    np.testing.assert_allclose(fits.params, [TABLE / 2, np.nan * TABLE, np.nan * TABLE, TABLE / 2])


def test_traced_evaluate_is_nan_only_for_an_unmasked_bad_index():
    data = np.array([0, 1, 3])
    assert np.isnan(jax.jit(lambda data: sgdjax.evaluate(LOOKUPS["scalar"], TABLE, data))(data))
    compute_masked_loss = jax.value_and_grad(lambda w, data: sgdjax.evaluate(lambda w, i: w[i] * (i < 3), w, data))
    value, gradient = jax.jit(compute_masked_loss)(TABLE, data)
    np.testing.assert_allclose([value, *gradient], [1, 1 / 3, 1 / 3, 0])
