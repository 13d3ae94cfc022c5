import runpy
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest

EXAMPLES_DIRECTORY = Path(__file__).parent.parent / "examples"
SMALL_ARGUMENTS = {
    "cancellation": dict(point_count=5),
    "theorem": dict(run_count=20, step_count=300),
    "broken_theorem": dict(run_count=4, step_count=300),
    "equal_work": dict(run_count=2, epochs=2),
    "optimisers": dict(run_count=2, step_count=50),
    "low_precision": dict(run_count=2, step_count=50),
}


def load_example(name):
    return runpy.run_path(str(EXAMPLES_DIRECTORY / f"{name}.py"))


@pytest.mark.parametrize("name", SMALL_ARGUMENTS)
@pytest.mark.slow
def test_figure_has_finite_curves(name):
    figure = load_example(name)["main"](**SMALL_ARGUMENTS[name])
    for ax in figure.axes:
        curves = [np.asarray(line.get_ydata(), float) for line in ax.lines if len(line.get_ydata()) > 2]
        assert any(np.ptp(curve) > 0 for curve in curves)
        assert all(np.isfinite(curve).all() for curve in curves)
        assert ax.get_xlabel()
    figure.canvas.draw()
    plt.close(figure)


@pytest.mark.slow
def test_samplers_show_their_predicted_rates():
    figure = load_example("samplers")["main"](run_count=100, epochs=300)
    curves = {line.get_label(): line.get_data() for line in figure.axes[0].lines}

    def fit_slope(label):
        return np.polyfit(*np.log(curves[label])[:, -15:], 1)[0]

    assert [fit_slope("with replacement"), fit_slope("importance sampling")] == pytest.approx([-1, -1], abs=0.25)
    assert fit_slope("shuffled once") == pytest.approx(-2, abs=0.25)
    assert fit_slope("reshuffled") < -2
    assert curves["importance sampling"][1][-15:].mean() < 0.8 * curves["with replacement"][1][-15:].mean()
    plt.close(figure)


def test_quickstart_explains_half_the_test_variance():
    with jax.numpy_rank_promotion("allow"):
        namespace = load_example("quickstart")
    (w, bias) = namespace["fit"].params
    (x, y) = namespace["test"]
    assert namespace["fit"].status.name == "CONVERGED"
    assert np.mean((x @ np.asarray(w) + float(bias) - y) ** 2) < 0.5 * y.var()


@pytest.mark.slow
def test_digits_accuracy_reaches_97_percent():
    with jax.numpy_rank_promotion("allow"):
        assert load_example("digits")["main"]() >= 0.97


@pytest.mark.slow
def test_recommender_rmse_is_near_the_noise_level():
    assert 0.3 < load_example("recommender")["main"]() < 0.36


@pytest.mark.slow
def test_interval_coverage_matches_the_nominal_level():
    figure = load_example("intervals")["main"](run_count=500)
    auto_coverage, one_pass_coverage = (dict(zip(*line.get_data(), strict=True)) for line in figure.axes[0].lines[:2])
    assert 0.93 <= auto_coverage[0.95] <= 0.97
    assert 0.93 <= one_pass_coverage[0.95] <= 0.97
    plt.close(figure)


@pytest.mark.slow
def test_fine_tuning_accuracy_reaches_95_percent():
    with jax.numpy_rank_promotion("allow"):
        assert load_example("fine_tuning")["main"]() >= 0.95
