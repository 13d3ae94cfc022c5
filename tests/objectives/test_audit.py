"""Data that JAX would silently clamp, wrap or round is rejected with its row index, in memory and in streams."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.sparse
from problems import KEY

import sgdjax
from sgdjax._jax.compilation import clear_program_cache

IDS = np.array([0, 1, 2, 0, 3, 1])
TIMES = 1_700_000_000 + 18 * np.arange(6)


def look_up_embedding(w, i):
    return eqx.nn.Embedding(weight=w[:, None])(i)[0]


def create_batch_loss(fn):
    return sgdjax.BatchLoss(lambda w, _, rows, key: (jax.vmap(fn, (None, 0))(w, rows).mean(), (None, None)))


INVALID_CASES = {
    "index": (lambda w, i: w[i], IDS, "row 4 .* index 3 in an axis of length 3"),
    "id in a float table": (lambda w, x: w[x.astype(int)], 1.0 * IDS, "row 4 .* index 3"),
    "far below 0": (lambda w, i: w[i], np.where(IDS == 3, -9, IDS), "row 4 .* index -9"),
    "multiplied by zero": (lambda w, i: w[i] * w[0], IDS, "row 4"),
    "embedding": (look_up_embedding, IDS, "row 4 .* index 3"),
    "in a scan": (lambda w, i: jax.lax.scan(lambda h, i: (h + w[i], h), 0.0, i)[0], np.c_[IDS, IDS], "row 4"),
    "in a branch": (lambda w, i: jax.lax.cond(i > 0, lambda: w[i], lambda: w[0]), IDS, "row 4"),
    "in a batch": (create_batch_loss(lambda w, i: w[i]), IDS, "row 4 .* index 3"),
    "class": (optax.softmax_cross_entropy_with_integer_labels, IDS, "row 4 .* labels must count from 0"),
    "one-hot": (lambda w, i: w @ jax.nn.one_hot(i, 3), IDS, "row 4 .* label 3 with only 3 classes"),
    "labels -1 and 1": (
        lambda w, y: optax.sigmoid_binary_cross_entropy(w[0], y),
        np.int32([1, 1, 1, 1, -1, 1]),
        "row 4 .* label -1",
    ),
    "labels 1 and 2": (
        create_batch_loss(lambda w, y: optax.sigmoid_binary_cross_entropy(w[0], y)),
        1.0 + (IDS == 3),
        "row 4 .* label 2",
    ),
    "labels that the loss doubles": (
        lambda w, y: optax.sigmoid_binary_cross_entropy(w[0], 2 * y),
        1.0 * (IDS == 3),
        "row 4 .* label 2",
    ),
    "jitted power": (jax.jit(lambda w, x: w[0] * x**2), 20_000 * IDS, r"row 4 .* 3.6e\+09.*astype"),
    "product": (lambda w, x: w[0] * (x @ x), 15_000 * np.c_[IDS, IDS], "row 4 .*astype"),
    "unsigned": (lambda w, x: w[0] * (2 - x), IDS.astype(np.uint32), "row 4 .* -1,"),
    "running product": (lambda w, x: w[0] * jnp.cumprod(x)[1], 20_000 * np.c_[IDS, IDS], "row 4 .*astype"),
    "unsigned remainder": (lambda w, x: w[0] * ((2 - x) % 24), IDS.astype(np.uint32), "row 4 .* -1,"),
    "broadcast labels": (
        lambda w, y: optax.sigmoid_binary_cross_entropy(jnp.outer(w, w[:1]), y[None][None]).sum(),
        1.0 + (IDS == 3),
        "row 4 .* label 2",
    ),
    "timestamps": (lambda w, t: w[0] * t, TIMES, "float32, which would flatten"),
}


@pytest.mark.parametrize("is_stream", [False, True], ids=["in memory", "stream"])
@pytest.mark.parametrize("name", INVALID_CASES)
def test_invalid_data_is_rejected_with_its_row_index(name, is_stream):
    loss, rows, message = INVALID_CASES[name]
    data = sgdjax.Stream(lambda _: [rows[:0], rows]) if is_stream else rows
    with pytest.raises(ValueError, match=message):
        sgdjax.minimize(loss, np.zeros(3), data, sgdjax.SGD(0.0), key=KEY, epochs=1, sampler=sgdjax.Cyclic())


@pytest.mark.parametrize("dtype", [bool, np.int32, np.float32])
def test_binary_labels_need_no_compiled_audit(dtype, compilations):
    clear_program_cache()
    x = np.ones((6, 2), np.float32)
    sgdjax.evaluate(sgdjax.Linear(optax.sigmoid_binary_cross_entropy), x[0], (x, (IDS > 1).astype(dtype)))
    assert len(compilations) == 1


def test_error_names_the_row_in_a_shuffled_stream_and_in_a_sweep():
    def run_minimize(data, rate=0.1):
        return sgdjax.minimize(lambda w, i: w[i], np.zeros(3), data, sgdjax.SGD(rate), key=KEY, epochs=1)

    with pytest.raises(ValueError, match="epoch 0, chunk 1, row 4 "):
        run_minimize(sgdjax.Stream(lambda _: [IDS[:3], IDS]))
    with pytest.raises(ValueError, match="row 4 "):
        sgdjax.sweep(lambda rate: run_minimize(IDS, rate), rate=[0.1, 0.2])


VALID_CASES = {
    "padding with -1": (lambda w, i: w[i] * (i >= 0), np.array([1, -1]), 1),
    "masked padding past the end": (lambda w, i: jnp.where(i < 3, w[i], 0), np.array([1, 3]), 1),
    "ignored label": (
        lambda w, y: (y >= 0) * optax.sigmoid_binary_cross_entropy(0 * w[0], y),
        np.array([1, -1]),
        np.log(2) / 2,
    ),
    "explicit clip mode": (lambda w, i: jnp.take(w, i, mode="clip"), np.array([0, 9]), 2),
    "explicit clip mode with a scalar index": (lambda w, i: w.at[i].get(mode="clip"), np.array([0, 9]), 2),
    "underflow in an unselected branch": (lambda w, x: w[0] * jnp.where(x > 5, x - 5, 5 - x), np.uint8([1, 9]), 4),
    "wraparound that cancels": (lambda w, x: w[0] * (x - 5 + 6), np.uint8([1, 3]), 3),
    "a hash": (lambda w, i: w[i * np.uint32(2654435761) % 2], np.uint32([4, 7]), 1.5),
    "a hash's high bits": (lambda w, i: w[i * np.uint32(2654435761) // np.uint32(2**31)], np.uint32([2, 3]), 1.5),
    "large numbers beside times": (lambda w, row: w[0] * row[1] / 1e9, np.c_[TIMES, 10**8 * IDS + 1], 0.7 / 6),
    "times counted from their start": (lambda w, t: w[0] * (t - 1_700_000_000), TIMES, 45),
}


@pytest.mark.parametrize("name", VALID_CASES)
def test_masked_or_intentional_out_of_range_values_are_accepted(name):
    loss, rows, expected = VALID_CASES[name]
    assert sgdjax.evaluate(loss, np.array([1.0, 2, 3]), rows) == pytest.approx(expected)


@pytest.mark.parametrize(
    "create_data",
    [
        lambda x, y: (x, y),
        lambda x, y: (scipy.sparse.csr_array(x), y),
        lambda x, y: sgdjax.Stream(lambda _: [(x[:3], y[:3]), (x[3:], y[3:])]),
        lambda x, y: sgdjax.Stream(lambda _: [(x[i : i + 1] * 1.0, y[i : i + 1]) for i in range(6)]),
    ],
    ids=["integers", "sparse", "a stream of integers", "a stream of single rows"],
)
def test_linear_model_on_timestamps_is_rejected_by_sgd_and_evaluated_exactly(create_data):
    objective = sgdjax.Linear(optax.l2_loss)
    data = create_data(np.c_[IDS, TIMES], 1.0 * IDS)
    with pytest.raises(ValueError, match="float32 would flatten column 1"):
        sgdjax.minimize(objective, np.zeros(2), data, sgdjax.SGD(0.1), key=KEY, epochs=1)
    expected = np.mean((TIMES - TIMES[0] - IDS) ** 2) / 2
    assert sgdjax.evaluate(objective, (np.array([0.0, 1]), -1.0 * TIMES[0]), data) == pytest.approx(expected)


def test_rows_of_weight_zero_may_have_any_label():
    data = np.ones((2, 1)), np.array([1, -1]), np.array([1.0, 0])
    objective = sgdjax.Linear(optax.sigmoid_binary_cross_entropy)
    assert sgdjax.evaluate(objective, np.zeros(1), data) == pytest.approx(np.log(2))


def test_pandas_objects_with_different_index_orders_are_rejected():
    frame = pd.DataFrame({"a": 1.0 * IDS, "b": 2.0})

    def compute_loss(w, row):
        return w * row[1]

    pair = frame, frame["a"].sort_values()
    for data in (pair, sgdjax.Stream(lambda _: [pair])):
        with pytest.raises(ValueError, match=r"data\[1\] has the same index labels .* from row 1"):
            sgdjax.evaluate(compute_loss, 1.0, data)


def test_chunks_with_different_column_orders_are_rejected():
    frame = pd.DataFrame({"a": 1.0 * IDS, "b": 2.0})

    def compute_loss(w, row):
        return w * row[1]

    with pytest.raises(ValueError, match="chunk 1: data has column 'b' at position 0"):
        sgdjax.evaluate(compute_loss, 1.0, sgdjax.Stream(lambda _: [frame, frame[["b", "a"]]]))
    with pytest.raises(ValueError, match=r"chunk 1: data\[0\] is column 'b'"):
        sgdjax.evaluate(
            compute_loss, 1.0, sgdjax.Stream(lambda _: [(frame["a"], frame["b"]), (frame["b"], frame["a"])])
        )
