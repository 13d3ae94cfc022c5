"""Data in pandas, polars and xarray gives the same result as NumPy arrays, or an error that names the column."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from problems import KEY, regression, squares

import sgdjax

X, Y = regression(24, 2)
W = np.array([0.5, -1.0])
EXPECTED = np.mean((X @ W - Y) ** 2)
LINEAR = sgdjax.Linear(optax.squared_error)
FRAME = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "y": Y})


def compute_named_loss(w, row):
    return (w[0] * row["a"] + w[1] * row["b"] - row["y"]) ** 2


@pytest.mark.parametrize("objective", [LINEAR, sgdjax.LeastSquares(lambda w, x: x @ w)], ids=["linear", "squares"])
def test_one_column_target_and_weights_equal_vectors(objective):
    data = FRAME[["a", "b"]], FRAME[["y"]], FRAME[["y"]] * 0 + 1
    assert sgdjax.evaluate(objective, W, data) == pytest.approx(EXPECTED, rel=1e-5)


@pytest.mark.parametrize("unused_value", ["text", pd.Timestamp(2020, 1, 1), np.nan, 2**40], ids=str)
def test_unused_column_is_not_validated(unused_value):
    data = dict(FRAME.assign(note=unused_value))
    assert sgdjax.evaluate(compute_named_loss, W, data) == pytest.approx(EXPECTED, rel=1e-5)
    with pytest.raises((TypeError, ValueError), match="note"):
        jax.jit(lambda: sgdjax.evaluate(lambda w, row: compute_named_loss(w, row) * (row["note"] == 1), W, data))()


def test_stream_may_have_an_unused_text_column():
    stream = sgdjax.Stream(lambda _: [dict(FRAME[rows].assign(note="text")) for rows in np.s_[:9, 9:]])
    assert sgdjax.evaluate(compute_named_loss, W, stream) == pytest.approx(EXPECTED, rel=1e-5)


@pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])
@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize(
    "column", [np.where(np.arange(24) == 5, np.nan, 1), 1.7e9 + np.arange(24), ["a"] * 24], ids=["nan", "time", "text"]
)
def test_error_names_the_column(library, is_stream, column):
    data = library.DataFrame({"age": X[:, 0], "income": column}), Y
    with pytest.raises((TypeError, ValueError), match="column 'income'"):
        sgdjax.minimize(
            LINEAR, W, sgdjax.Stream(lambda _: [data]) if is_stream else data, sgdjax.SGD(0.1), key=KEY, epochs=1
        )


def test_stream_of_polars_objects_equals_arrays_and_names_the_coefficients():
    stream = sgdjax.Stream(lambda _: [(pl.DataFrame(X, ["age", "income"]), pl.Series("y", Y))])
    assert sgdjax.evaluate(LINEAR, W, stream) == pytest.approx(EXPECTED, rel=1e-5)
    assert "income" in repr(sgdjax.minimize(LINEAR, W, stream, sgdjax.SGD(0.1), key=KEY, steps=1))


CYLINDERS = pd.Series(np.tile([4, 6, 8], 8), dtype="category", name="cylinders")


@pytest.mark.parametrize(
    ("loss", "data"),
    [
        (LINEAR, (FRAME[["a"]].assign(cylinders=CYLINDERS), Y)),
        (LINEAR, (pl.DataFrame({"a": Y, "cylinders": ["4", "6"] * 12}).cast({"cylinders": pl.Categorical}), Y)),
        (compute_named_loss, dict(FRAME.assign(note="text")) | {"b": CYLINDERS}),
        (sgdjax.LeastSquares(lambda w, x: w[0] * x), (CYLINDERS, Y)),
    ],
    ids=["pandas", "polars", "dict", "series"],
)
def test_category_used_as_a_number_is_rejected(loss, data):
    with pytest.raises(TypeError, match="cylinders"):
        sgdjax.evaluate(loss, W, data)


def test_category_used_as_an_index_is_accepted():
    assert sgdjax.evaluate(lambda w, index: w[index], np.arange(9.0), CYLINDERS) == pytest.approx(6)


def test_xarray_coordinates_in_another_order_are_rejected():
    x = xr.DataArray(X, {"time": np.arange(24)}, ("time", "feature"))
    y = xr.DataArray(Y, {"time": np.arange(24)})
    assert sgdjax.evaluate(squares, W, (x, y)) == pytest.approx(EXPECTED, rel=1e-5)
    for other in (y[::-1], y.to_series()[::-1]):
        with pytest.raises(ValueError, match="another order"):
            sgdjax.evaluate(squares, W, (x, other))


def test_xarray_dimensions_that_pair_differently_are_rejected():
    grid = xr.DataArray(np.eye(2), {"row": [0, 1], "column": [0, 1]})
    for other, message in [(grid.T, "transpose"), (grid[:, ::-1], "another order")]:
        with pytest.raises(ValueError, match=message):
            sgdjax.evaluate(lambda w, row: w @ (row[0] - row[1]), W, (grid, other))


def test_sampling_weights_in_another_order_are_rejected():
    sampler = sgdjax.Weighted(FRAME.y.abs()[::-1])
    with pytest.raises(ValueError, match="another order"):
        sgdjax.minimize(compute_named_loss, W, dict(FRAME), sgdjax.SGD(0.1), key=KEY, steps=1, sampler=sampler)


def create_chunks(dtypes):
    """Yields one (x, y) chunk per dtype. Only floating-point chunks have non-integer values."""
    rng = np.random.default_rng(0)
    for dtype in dtypes:
        x = rng.uniform(0, 9, (21, 2))
        yield x.astype(dtype), (x @ W + rng.normal(size=21)).astype(dtype)


DTYPE_ORDERS = [(int, float, int), (float, int, float), (bool, np.int8, np.float16, float)]


@pytest.mark.parametrize("dtypes", DTYPE_ORDERS, ids=str)
def test_sgd_on_chunks_of_varying_dtype_equals_sgd_on_their_concatenation(dtypes):
    def run_sgd(data):
        options = dict(key=KEY, epochs=2, batch_size=4, sampler=sgdjax.Cyclic())
        return sgdjax.minimize(squares, np.zeros(2), data, sgdjax.SGD(0.01), **options).params

    concatenated = jax.tree.map(lambda *parts: np.concatenate(parts), *create_chunks(dtypes))
    np.testing.assert_allclose(
        run_sgd(sgdjax.Stream(lambda _: create_chunks(dtypes))), run_sgd(concatenated), rtol=1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("dtypes", DTYPE_ORDERS[:2], ids=str)
def test_auto_on_chunks_of_varying_dtype_finds_the_least_squares_solution(dtypes, monkeypatch):
    monkeypatch.setattr(sgdjax.data.streams.blocks, "BLOCK_BYTES", 200)
    stream = sgdjax.Stream(lambda _: create_chunks(dtypes))
    x, y = jax.tree.map(lambda *parts: np.concatenate(parts), *create_chunks(dtypes))
    expected, residual_sum = np.linalg.lstsq(x, y)[:2]
    np.testing.assert_allclose(sgdjax.minimize(LINEAR, np.zeros(2), stream).params, expected, rtol=1e-3)
    uncertainty = sgdjax.uncertainty(LINEAR, expected, stream, errors=sgdjax.Errors.RESIDUAL)
    np.testing.assert_allclose(
        uncertainty.covariance, np.linalg.inv(x.T @ x) * residual_sum[0] / (len(y) - 2), rtol=1e-3
    )


@pytest.mark.parametrize("start", [np.array([1, 1]), jnp.array([1, 1]), 1], ids=["numpy", "jax", "python"])
def test_integer_leaf_used_as_real_weights_is_rejected(start):
    def compute_loss(params, row):
        return (jnp.sum(row[0] * params["w"]) + params["b"][0] - row[1]) ** 2

    with pytest.raises(TypeError, match=r"params\['w'\] holds integers"):
        sgdjax.minimize(compute_loss, {"w": start, "b": np.zeros(1)}, (X, Y))


def test_integer_leaf_used_as_an_index_or_a_size_passes_through():
    def compute_loss(params, row):
        return squares(params["w"][params["order"]][: params["size"]], row)

    start = {"w": W, "order": np.array([1, 0]), "size": 2}
    fit = sgdjax.minimize(compute_loss, start, (X, Y), sgdjax.SGD(0.1), key=KEY, steps=1)
    assert fit.params["order"].tolist() == [1, 0] and fit.params["size"] == 2
