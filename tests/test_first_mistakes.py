"""Common usage errors raise exceptions that state the cause and the fix."""

import importlib
import sys

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import polars as pl
import pytest
from problems import KEY, regression, squares

import sgdjax
from sgdjax import BatchLoss, Linear, Plateau, Stream

X, Y = regression()
START = np.zeros(3)
LINEAR_LOSS = Linear(optax.l2_loss)


def run_fit(loss=squares, params=START, data=(X, Y), **options):
    return sgdjax.minimize(loss, params, data, key=KEY, epochs=1, **options)


def compute_loss_without_state(model, state, batch, key):
    model["seen"] += 1
    return jnp.mean((batch[0] @ model["w"] - batch[1]) ** 2)


@pytest.mark.parametrize(
    ("invalid_arguments", "message"),
    [
        (dict(loss=LINEAR_LOSS, data="table.csv"), "use sgdjax.Stream"),
        (dict(loss=LINEAR_LOSS, data=Stream(lambda _: [pd.DataFrame(X)])), "Each chunk"),
        (dict(data=Stream(lambda: [(X, Y)])), r"fn\(epoch\)"),
        (dict(loss=BatchLoss(lambda w, batch: 0.0)), r"fn\(params, model_state, batch, key\)"),
        (dict(loss=BatchLoss(compute_loss_without_state), params=dict(w=START, seen=jnp.zeros(()))), "must return"),
        (dict(stop=Plateau(2, lambda w: float(w[0]))), "Plateau's metric into the run"),
        (dict(data=pd.DataFrame({"user": ["a", "b"]})), "pd.factorize"),
    ],
)
def test_invalid_argument_error_states_the_fix(invalid_arguments, message):
    with pytest.raises(TypeError, match=message):
        run_fit(**invalid_arguments)


def test_result_passed_as_params_is_rejected():
    with pytest.raises(TypeError, match=r"Pass its \.params"):
        sgdjax.uncertainty(squares, run_fit(method=sgdjax.SGD(0.01)), (X, Y))


@pytest.mark.slow
def test_streamed_regression_with_a_stop_reaches_the_minimiser():
    x = X * [1, 1e3, 1e-3]
    result = sgdjax.minimize(LINEAR_LOSS, START, Stream(lambda _: [(x, Y)]), key=KEY, stop=Plateau(2))
    np.testing.assert_allclose(result.params, np.linalg.lstsq(x, Y)[0], rtol=1e-3)


@pytest.mark.slow
def test_large_streamed_regression_with_a_stop_is_rejected():
    x = X * [1, 1e3, 1e-3]
    with pytest.raises(ValueError, match="Drop stop"):
        sgdjax.minimize(
            LINEAR_LOSS, START, Stream(lambda _: [(x.repeat(1000, 0), Y.repeat(1000))] * 9), stop=Plateau(2)
        )


@pytest.mark.slow
def test_early_stopping_of_auto_on_a_large_model_suggests_auto_sgd():
    rng = np.random.default_rng(0)

    def compute_loss(table, row):
        return (table[row[0]] @ table[row[1]] - row[2]) ** 2

    data = *rng.integers(200, size=(2, 3000)), rng.normal(size=3000)
    with pytest.warns(sgdjax.ConvergenceWarning, match="held-out score.*AutoSGD"):
        sgdjax.minimize(
            compute_loss, rng.normal(0, 0.1, (200, 5)), data, stop=Plateau(2, lambda table: jnp.sum(table**2))
        )


def test_keras_model_as_params_names_stateless_call():
    model = type("Sequential", (), {"stateless_call": None, "__call__": None})()
    with pytest.raises(TypeError, match=r"Keras.*stateless_call"):
        run_fit(params=model)


@pytest.mark.parametrize(
    ("module", "extra", "use_extra"),
    [
        ("matplotlib.pyplot", "plot", lambda: importlib.import_module("sgdjax.plot")),
        ("sklearn.base", "estimators", lambda: importlib.import_module("sgdjax.estimators")),
        ("orbax.checkpoint", "checkpoint", lambda: sgdjax.save("unused", run_fit(method=sgdjax.SGD(0.01)).state)),
    ],
)
def test_missing_extra_names_its_install_command(module, extra, use_extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, f"sgdjax.{extra}", raising=False)
    with pytest.raises(ImportError, match=rf"pip install .*\[{extra}\]"):
        use_extra()


def test_status_prints_its_name():
    assert f"{sgdjax.Status.CONVERGED} {sgdjax.Status.STALLED!s}" == "CONVERGED STALLED"


def test_plot_column_names_are_not_parsed_as_mathtext():
    names = ["price_$ / tax_$", "_offset"]
    axes = sgdjax.plot.regularisation_path([0.1, 1.0], np.ones((2, 2)), names=names)
    axes.figure.canvas.draw()  # as mathtext, the first name is a syntax error
    assert [text.get_text() for text in axes.get_legend().get_texts()] == names


TIMES = pd.Series(pd.to_datetime(["2020-01-01", "2020-01-02", "2020-01-09"]), name="time")


@pytest.mark.parametrize(
    "times", [TIMES, TIMES.dt.tz_localize("UTC"), TIMES - TIMES[0], TIMES.to_numpy(), pl.Series(TIMES.to_numpy())]
)
def test_time_column_error_suggests_a_conversion_that_keeps_the_spacing(times):
    line = sgdjax.LeastSquares(lambda w, t: w * t)
    with pytest.raises(TypeError, match=r"asarray\(t - t.min\(\)\) / np.timedelta64\(1, 'D'\)"):
        sgdjax.minimize(line, 0.0, (times, [0.0, 2.0, 16.0]))
    days = np.asarray(times - times.min()) / np.timedelta64(1, "D")
    assert sgdjax.minimize(line, 0.0, (days, [0.0, 2.0, 16.0])).params == pytest.approx(2)


def test_printed_result_says_that_plateau_chose_an_earlier_point():
    def run_with_metric(metric):
        stop = Plateau(3, metric=metric)
        return sgdjax.minimize(lambda w, y: -w * y, 0.0, np.ones(1), sgdjax.SGD(1.0), key=KEY, epochs=9, stop=stop)

    assert "best check. Later checks: 3." in repr(run_with_metric(lambda w: (w - 2) ** 2))
    assert "best check" not in repr(run_with_metric(lambda w: -w))
