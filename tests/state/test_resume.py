"""A resumed run uses the penalty, step size and data passed to `resume`."""

import chex
import numpy as np
import optax
import pytest
import scipy.sparse
from problems import KEY, regression

import sgdjax
from sgdjax import L1, L2, SAGA, SGD, SVRG, Box, Penalized

pytestmark = pytest.mark.usefixtures("x64")
X, Y = regression(40)
SQUARES = sgdjax.Linear(optax.l2_loss)


def run_and_resume(before, after, epochs=2):
    """Runs `before` for 2 epochs and resumes with `after`. Both are (loss, data, method) tuples."""
    state = sgdjax.minimize(before[0], np.zeros(3), *before[1:], key=KEY, epochs=2).state
    return sgdjax.resume(after[0], state, *after[1:], epochs=epochs).params


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old_penalty", "new_penalty", "wrap_method"),
    [
        (L2(0.3), None, lambda method: method),
        (L2(0.3), None, sgdjax.Averaged),
        (L1(0.3), L2(0.1), sgdjax.StochasticRounding),
        (sgdjax.ElasticNet(0.1, 0.3), Box(0.0, 1.0), lambda method: method),
        (None, L1(0.3), lambda method: method),
    ],
)
def test_sparse_sgd_matches_dense_sgd_after_a_penalty_change(old_penalty, new_penalty, wrap_method):
    def run_minimize(x):
        def create_arguments(penalty, rate):
            return (
                SQUARES if penalty is None else Penalized(SQUARES, penalty),
                (x, Y),
                wrap_method(SGD(rate)),
            )

        return run_and_resume(create_arguments(old_penalty, 0.02), create_arguments(new_penalty, 0.005))

    np.testing.assert_allclose(run_minimize(scipy.sparse.csr_array(X)), run_minimize(X), rtol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old_method", "new_method", "old_x"),
    [
        (SAGA(1e-4), SAGA(), 10 * X),
        (sgdjax.StochasticRounding(SVRG(1e-4)), sgdjax.StochasticRounding(SVRG()), 10 * X),
        (SAGA(), SAGA(), X[::-1]),
        (SVRG(), SVRG(), X),
    ],
)
def test_variance_reduction_converges_to_the_new_minimizer(old_method, new_method, old_x):
    actual = run_and_resume((SQUARES, (old_x, Y), old_method), (SQUARES, (10 * X, Y), new_method), epochs=100)
    np.testing.assert_allclose(actual, np.linalg.lstsq(10 * X, Y)[0], rtol=1e-6)


@pytest.mark.parametrize(
    "wrap_method", [lambda method: method, lambda method: sgdjax.Averaged(optax.MultiSteps(method, 2))]
)
def test_injected_learning_rate_changes_on_resume_like_a_constant_one(wrap_method):
    def run_minimize(create_optimizer):
        return run_and_resume(
            *((SQUARES, (X, Y), wrap_method(create_optimizer(rate, momentum=0.5))) for rate in (1e-3, 0.1))
        )

    chex.assert_trees_all_close(run_minimize(optax.inject_hyperparams(optax.sgd)), run_minimize(optax.sgd), rtol=1e-10)


def test_best_iterate_satisfies_a_new_constraint():
    options = dict(epochs=5, stop=sgdjax.Plateau(9))
    state = sgdjax.minimize(SQUARES, np.zeros(3), (X, Y), SGD(0.05), key=KEY, **options).state
    assert sgdjax.resume(Penalized(SQUARES, Box(0.0, 0.5)), state, (X, Y), SGD(0.05), **options).params.max() == 0.5
