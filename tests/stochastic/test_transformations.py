"""Runs under nested pairs of JAX transformations, and under JAX's debugging flags."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from problems import KEY, A, half_square, regression

import sgdjax


def run_two_steps(rate):
    def compute_loss(w, y):
        return jax.nn.relu(half_square(w, y))  # relu has a custom JVP rule

    return sgdjax.minimize(compute_loss, 0.0, A, sgdjax.SGD(rate), key=KEY, steps=2, batch_size=4).params


def compute_closed_form(rate):
    return 3 * (1 - (1 - rate) ** 2)


SCALES = np.float32([1, 0.5])
TRANSFORMATIONS = {
    "jit": jax.jit,
    "vmap": lambda f: lambda x: jax.vmap(f)(x * SCALES).sum(),
    "grad": jax.grad,
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x,))[1],
    "sweep": lambda f: lambda x: sgdjax.sweep(lambda x: f(x), x=x * SCALES).sum(),
}


@pytest.mark.slow
@pytest.mark.parametrize(("outer", "inner"), list(itertools.product(TRANSFORMATIONS, repeat=2)))
def test_nested_transformations_match_the_closed_form(outer, inner):
    def apply_nested(transformations, function):
        return transformations[outer](transformations[inner](function))(jnp.float32(0.2))

    expected = apply_nested(TRANSFORMATIONS | {"sweep": TRANSFORMATIONS["vmap"]}, compute_closed_form)
    assert apply_nested(TRANSFORMATIONS, run_two_steps) == pytest.approx(float(expected), rel=1e-5)


X, Y = regression()


@pytest.mark.slow
def test_second_derivative_on_sparse_rows_equals_dense():
    def compute_second_derivative(x):
        def compute_params_sum(rate):
            return sgdjax.minimize(RIDGE, np.zeros(3), (x, Y), sgdjax.SGD(rate), key=KEY, steps=3).params.sum()

        return float(jax.jit(jax.grad(jax.grad(compute_params_sum)))(0.1))

    assert compute_second_derivative(scipy.sparse.csr_array(X)) == pytest.approx(compute_second_derivative(X), rel=1e-3)


RIDGE = sgdjax.Penalized(sgdjax.Linear(optax.l2_loss), sgdjax.L2(1e-4))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "x", "transform"),
    [
        (sgdjax.Auto(), X, jax.jit),
        (sgdjax.Auto(), X, lambda f: f),
        (sgdjax.Averaged(sgdjax.SGD(optax.constant_schedule(0.05)), 500), X, jax.jit),
        (sgdjax.SAGA(), scipy.sparse.csr_array(X), lambda f: f),
        (
            optax.adam(lambda count: 0.1),
            X,
            lambda f: lambda: jax.tree.map(lambda x: x[0], sgdjax.sweep(lambda _: f(), _=[0])),
        ),
    ],
    ids=["Auto under jit", "Auto", "Averaged under jit", "sparse SAGA", "Adam in a sweep"],
)
def test_finite_run_passes_debug_nans_debug_infs_and_strict_promotion(method, x, transform):
    options = dict(key=KEY, epochs=200, stop=sgdjax.Plateau(50), record=sgdjax.Record(jnp.sum, at=[0, 9, 10**6]))
    with jax.debug_nans(True), jax.debug_infs(True), jax.numpy_dtype_promotion("strict"):
        result = transform(lambda: sgdjax.minimize(RIDGE, np.zeros(3), (x, Y), method, **options))()
    np.testing.assert_allclose(result.params, np.linalg.lstsq(X, Y)[0], atol=0.02)


@pytest.mark.parametrize(
    ("method", "transform"),
    [(sgdjax.SGD(0.1), lambda f: f), (sgdjax.SGD(0.1), jax.jit), (sgdjax.Auto(), lambda f: f)],
    ids=["SGD", "SGD under jit", "Auto"],
)
def test_debug_nans_names_the_users_operation(method, transform):
    def fit_params(y):
        return sgdjax.minimize(lambda w, y: (w - jnp.sqrt(y)) ** 2, 0.0, y, method, key=KEY, epochs=2).params

    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="in sqrt"):
        transform(fit_params)(jnp.array([1.0, 4, -1, 9]))
