"""Conversion and validation of data containers, parameters and arguments."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from problems import KEY, half_square, regression, squares

import sgdjax

X, Y = regression()


def run_sgd(data=(X, Y), loss=squares, params=None, **options):
    options = {"key": KEY, "epochs": 3} | options
    return sgdjax.minimize(loss, np.zeros(3) if params is None else params, data, sgdjax.SGD(0.02), **options)


def copy_with_value(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize(
    "data",
    [
        (jnp.asarray(X), jnp.asarray(Y)),
        (np.asfortranarray(X), np.repeat(Y, 2)[::2]),
        (X.astype(">f8"), Y.astype(np.longdouble)),
        (X.tolist(), Y.tolist()),
        (X.astype(object), np.ma.masked_invalid(Y)),
        (pd.DataFrame(X, index=np.arange(23)[::-1]), pd.Series(Y, index=np.arange(23) + 5)),
        (pd.DataFrame(X).astype("Float64"), pd.Series(Y, dtype="Float64")),
        [X, Y],
    ],
)
def test_every_container_gives_bitwise_equal_params(data):
    np.testing.assert_array_equal(run_sgd(data).params, run_sgd().params)


def test_large_arrays_are_copied_and_validated_in_chunks(monkeypatch):
    expected = run_sgd().params
    monkeypatch.setattr("sgdjax.data.arrays._BYTES_PER_THREAD", 32)
    monkeypatch.setattr("os.cpu_count", lambda: 4)
    np.testing.assert_array_equal(run_sgd((np.asfortranarray(X), Y)).params, expected)
    for value, message in [(np.nan, "NaN at row 22"), (1e300, "too large for float32")]:
        with pytest.raises(ValueError, match=message):
            run_sgd((copy_with_value(X, (22, 2), value), Y))


def test_dataframe_with_mixed_dtypes_matches_a_float_array():
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1] > 0, "c": pd.array(np.arange(23) % 3, "Int64")})
    np.testing.assert_array_equal(run_sgd((frame, Y)).params, run_sgd((frame.astype(float).to_numpy(), Y)).params)


def test_list_of_numeric_rows_is_one_array():
    rows = [(1.0, 2.0), (2.0, 4.0), (3.0, 6.0)]
    assert sgdjax.evaluate(lambda w, row: (w * row[0] - row[1]) ** 2, 1.0, rows) == pytest.approx(14 / 3)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((X, Y[:20]), r"data\[0\] has 23 rows but data\[1\] has 20"),
        ((copy_with_value(X, (7, 2), np.nan), Y), r"data\[0\] holds NaN at row 7, column 2"),
        ({"y": jnp.asarray(copy_with_value(Y, 4, -np.inf))}, r"data\['y'\] holds -inf at row 4"),
        ((jnp.asarray(copy_with_value(X, (3, 0), np.nan), jnp.bfloat16), Y), "NaN at row 3"),
        ((X, pd.Series([*Y[:-1], None], dtype="Float64")), "NaN at row 22"),
        ((copy_with_value(X, (1, 1), 1e39), Y), "too large for float32"),
        ((X[:0], Y[:0]), "empty"),
        ((), "no arrays"),
        ((X, 3.0), "single value"),
        (list(zip(X, Y, strict=True)), "np.stack"),
        (list(X), "np.stack"),
        (([[1.0, 2.0], [3.0]], Y), "rectangular"),
        ((copy_with_value(X, (slice(None), 1), 1.7e9 + np.arange(23)), Y), r"flatten column 1 of data\[0\]"),
        ((X, np.full(23, 2**32 + 5)), "does not fit int32"),
        ((X, np.ma.masked_less(Y, 0)), "masked"),
        ((scipy.sparse.csr_array(X), Y), "sparse"),
        ((pd.DataFrame({"a": Y, "town": "Leeds"}), Y), "column 'town'"),
        ((pd.DataFrame({"day": pd.date_range("2020", periods=23)}), Y), "column 'day'"),
        ((X, np.array(["a"] * 23)), "Convert it to numbers"),
        (np.broadcast_to(0.0, 2**30 + 1), "past the limit"),
    ],
)
def test_invalid_data_raises_a_specific_error(data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run_sgd(data)


def test_large_finite_values_and_constant_columns_are_accepted():
    data = np.stack([np.full(23, 3e38), np.full(23, 0.1), (0.1 + X[:, 0]) - X[:, 0]], axis=1)
    assert sgdjax.evaluate(lambda w, row: w * row[1], 1.0, data) == pytest.approx(0.1)


def test_single_column_target_matches_a_vector_target():
    np.testing.assert_allclose(run_sgd((X, Y[:, None])).params, run_sgd().params, rtol=1e-6)
    objective = sgdjax.LeastSquares(lambda w, x: x @ w)
    np.testing.assert_allclose(run_sgd((X, Y[:, None]), objective).params, run_sgd().params, rtol=1e-6)


def test_target_with_a_different_shape_than_the_prediction_is_rejected():
    objective = sgdjax.LeastSquares(lambda w, x: x @ w)
    with pytest.raises(ValueError, match=r"shape \(\) but the target has shape \(2,\)"):
        run_sgd((X, np.c_[Y, Y]), objective)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(batch_size=24), "batch_size=24 is larger than the 23 rows"),
        (dict(batch_size=0), "batch_size must be between 1"),
        (dict(batch_size=2.5), "whole number"),
        (dict(epochs=None), "epochs or steps"),
        (dict(steps=5), "not both"),
        (dict(epochs=-1), "epochs must be between 0"),
        (dict(epochs=10**8), "past the limit"),
        (dict(sampler="shuffle"), "sampler must be"),
        (dict(stop=1e-6), "stop must be"),
        (dict(record=print), "record must be"),
        (dict(loss=lambda w, row: w * row[0]), r"scalar.*shape \(3,\)"),
        (dict(loss=lambda w, row: (row[1], row[1])), r"scalar.*shape \(\(\), \(\)\)"),
        (dict(loss=lambda w, row: (row[0] @ w > 0).astype(int)), "floating-point"),
        (dict(params=np.zeros(3, int)), "nothing to train"),
        (dict(params=np.array([0, np.nan, 0])), "params holds NaN"),
    ],
)
def test_invalid_argument_raises_a_specific_error(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run_sgd(**options)


@pytest.mark.parametrize(
    ("construct", "message"),
    [
        (lambda: sgdjax.SGD(-1.0), r"must be.*at least 0.*-1\.0"),
        (lambda: sgdjax.SGD(np.ones(2)), r"step.size.*must be"),
        (lambda: sgdjax.InverseTime(1.0, 0.0), "offset must be"),
    ],
)
def test_invalid_step_size_is_rejected(construct, message):
    with pytest.raises(ValueError, match=message):
        construct()


def test_sampling_with_replacement_allows_batch_size_above_row_count():
    assert run_sgd(batch_size=50, sampler=sgdjax.WithReplacement()).state.step == 3


def test_only_floating_point_leaves_are_trained():
    start = {"w": np.zeros(3), "order": np.array([2, 1, 0]), "name": "model", "f": jnp.negative}
    result = run_sgd(loss=lambda p, row: squares(p["f"](p["w"][p["order"]]), row), params=start)
    np.testing.assert_allclose(-result.params["w"][::-1], run_sgd().params, rtol=1e-6)
    assert all(result.params[name] is start[name] for name in ("order", "name", "f"))


def test_python_ints_among_floats_are_trained():
    def compute_loss(w, row):
        return squares(jnp.stack(w), row)

    np.testing.assert_allclose(run_sgd(loss=compute_loss, params=[0, 0.0, 0]).params, run_sgd().params, rtol=1e-6)


def test_python_int_beside_an_array_is_rejected():
    with pytest.raises(TypeError, match=r"write 1\.0 for 1"):
        run_sgd(loss=lambda w, row: squares(w[0], row) + w[1], params=(np.zeros(3), 0), epochs=0)


def test_complex_parameters_converge():
    def compute_loss(w, y):
        return jnp.abs(w - y) ** 2

    assert run_sgd(np.full(50, 1 + 2j), compute_loss, 0j, epochs=10).params == pytest.approx(1 + 2j, abs=1e-4)


def test_half_precision_parameters_accumulate_steps_below_their_resolution():
    method = sgdjax.SGD(1e-4)
    result = sgdjax.minimize(
        half_square, jnp.bfloat16(1), jnp.full(100, 2, jnp.bfloat16), method, key=KEY, steps=10_000
    )
    assert result.params.dtype == jnp.bfloat16
    assert float(result.params) == pytest.approx(2 - np.exp(-1), abs=0.01)


def test_input_arrays_and_jax_config_are_unchanged():
    start = jnp.zeros(3)
    data = (jnp.asarray(X), Y.copy())
    settings = dict(jax.config.values)
    run_sgd(data, params=start)
    np.testing.assert_array_equal(start, 0)
    np.testing.assert_array_equal(data[0], X.astype(np.float32))
    np.testing.assert_array_equal(data[1], Y)
    assert dict(jax.config.values) == settings


@pytest.mark.parametrize("square", [lambda x: x**2, lambda x: x * x, jnp.square])
def test_integer_overflow_in_a_product_is_rejected(square):
    def compute_loss(w, x):
        return w * square(x)

    assert sgdjax.evaluate(compute_loss, 1.0, np.array([3, 40_000])) == pytest.approx(8e8)
    for column in (pd.Series([3, 70_000], dtype="int32"), np.uint8([3, 20])):
        with pytest.raises(ValueError, match=r"astype\(float\)"):
            sgdjax.evaluate(compute_loss, 1.0, column)


def test_integer_initial_params_are_trained_eagerly_and_rejected_in_a_sweep():
    def compute_loss(w, y):
        return (w[0] - y) ** 2 + w[1] ** 2

    y = np.full(3, 7.5)

    def run_minimize(a):
        return sgdjax.minimize(compute_loss, (a, 1.0), y, sgdjax.SGD(0.5), key=KEY, steps=1).params

    assert run_minimize(np.int64(2)) == run_minimize(2) == (7.5, 0)
    with pytest.raises(TypeError, match="are not trained"):
        sgdjax.sweep(run_minimize, a=[1, 2])


def test_error_from_the_loss_describes_the_calling_convention():
    with pytest.raises(TypeError, match=r"loss\(params, example\).*dict\(table\)"):
        sgdjax.evaluate(lambda w, row: w * row["a"], 1.0, pd.DataFrame({"a": [1.0]}))
