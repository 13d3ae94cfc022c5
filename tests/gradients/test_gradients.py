import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import sgdjax
from sgdjax import Scheme, Verdict, check_gradient, difference_errors

FORWARD = Scheme.FORWARD
CENTRAL = Scheme.CENTRAL
GRADIENT_NORM = 3.68976


@jax.jit
def compute_test_function(x):
    return jnp.sin(x[0]) + x[2] * jnp.cos(x[1]) - 2 * x[1] + x[0] ** 2 + x[1] ** 2 + x[2] ** 2


@pytest.mark.parametrize(
    ("scheme", "dtype", "expected"),  # A negative entry gives the approximate magnitude of the rounding error.
    [
        (FORWARD, "float64", [1.366868e-3, 1.37e-6, -4.7e-7, -6.0e-4]),
        (CENTRAL, "float64", [1.6667e-7, -2.4e-10, -1.8e-7, -2.1e-4]),
        (FORWARD, "float32", [-1.5e-3, -0.22, GRADIENT_NORM, GRADIENT_NORM]),
        (CENTRAL, "float32", [-9.0e-5, -0.090, GRADIENT_NORM, GRADIENT_NORM]),
        (FORWARD, "bfloat16", [GRADIENT_NORM] * 4),
        (CENTRAL, "bfloat16", [GRADIENT_NORM] * 4),
        (CENTRAL, "float16", [-1.0, GRADIENT_NORM, GRADIENT_NORM, GRADIENT_NORM]),
    ],
)
def test_difference_errors_match_reference_values(scheme, dtype, expected):
    options = dict(increments=[1e-3, 1e-6, 1e-9, 1e-12], dtype=dtype, scheme=scheme)
    errors = difference_errors(compute_test_function, jnp.ones(3), **options)
    assert not jax.config.jax_enable_x64
    for error, value in zip(errors, expected, strict=True):
        assert error == pytest.approx(value, rel=3e-3) if value > 0 else -value / 100 < error < -10 * value
    with jax.enable_x64(True):
        np.testing.assert_array_equal(difference_errors(compute_test_function, np.ones(3), **options), errors)


def test_differences_equal_numpy_in_float32():
    x = np.float32(0.7)
    h = np.float32(1e-4)
    c = np.array(1.3)

    def compute_quadratic(x):
        return x * x * np.float32(c) + np.float32(5)

    expected = abs(float(compute_quadratic(x + h) - compute_quadratic(x)) / 1e-4 - 2 * 1.3 * float(x))
    assert difference_errors(lambda x: x * x * c + 5, x, increments=1e-4, dtype="float32") == pytest.approx(expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-15), ("float32", 1e-6)])
def test_complex_step_has_no_cancellation(dtype, tolerance):
    small_step_error, large_step_error = difference_errors(
        compute_test_function, np.ones(3), increments=[1e-20, 0.1], dtype=dtype, scheme=Scheme.COMPLEX_STEP
    )
    assert small_step_error < tolerance
    assert large_step_error == pytest.approx(0.1**2 / 6, rel=0.01)


@jax.custom_vjp
def compute_sine_with_wrong_vjp(x):
    return jnp.sin(x)


compute_sine_with_wrong_vjp.defvjp(lambda x: (jnp.sin(x), x), lambda x, t: (t * jnp.cos(1.05 * x),))


def run_float32_scan(x):
    return jax.lax.scan(lambda c, _: (jnp.sin(c) + x, None), jnp.float32(0), length=5)[0]


PASS = Verdict.PASS
FAIL = Verdict.FAIL
INCONCLUSIVE = Verdict.INCONCLUSIVE
CASES = {
    "large": (jnp.square, np.float32(1e4), None, PASS),
    "small": (jnp.log, np.float32(1e-6), None, PASS),
    "large argument": (jnp.sin, np.float32(1e8), None, PASS),
    "optimum": (lambda x: jnp.sum((x - 1) ** 2) + 5, np.ones(3), None, PASS),
    "inflection": (lambda x: x**3, 0.0, None, PASS),
    "unused input and inactive relu": (
        lambda x: x[0] ** 2 + jax.nn.relu(x[1]),
        np.array([1.0, -0.01, 3.0]),
        None,
        PASS,
    ),
    "hidden cancellation": (lambda x: x + ((x + 1e8) - 1e8), 0.3, None, PASS),
    "casts inside": (lambda x: jnp.sum(jnp.tanh(x.astype(jnp.float32))), np.array([0.5, 1.0]), None, PASS),
    "requires float32": (run_float32_scan, np.float32(0.3), None, PASS),
    "numpy gradient": (lambda x: jnp.sum(jnp.sin(x)), np.arange(3.0), np.cos, PASS),
    "float16": (lambda x: jnp.sum(jnp.exp(x)), np.array([0.1, 2], np.float16), None, PASS),
    "3% off": (jnp.sin, np.float32(1), lambda x: 1.03 * jnp.cos(x), FAIL),
    "tiny wrong sign": (lambda x: 1e-6 * x, 1.0, lambda x: -1e-6, FAIL),
    "wrong sign near an optimum": (lambda x: (x - 1) ** 2, 1 + 1e-6, lambda x: 2 * (1 - x), FAIL),
    "nan": (jnp.sin, 1.0, lambda x: jnp.nan * x, FAIL),
    "nan in float32 only": (lambda x: 1 / (1 + jnp.exp(x)) + x, np.float32(100), None, FAIL),
    "custom_vjp": (compute_sine_with_wrong_vjp, 1.0, None, FAIL),
    "stop_gradient": (lambda x: x * jax.lax.stop_gradient(x), 2.0, None, FAIL),
    "abs": (jnp.abs, 0.0, None, INCONCLUSIVE),
    "relu": (jax.nn.relu, 0.0, None, INCONCLUSIVE),
    "maximum": (lambda x: jnp.maximum(x, 2.0), 2.0, None, INCONCLUSIVE),
    "nonsmooth point in a large leaf": (lambda x: jnp.sum(jnp.abs(x)), np.arange(500.0), None, INCONCLUSIVE),
    "variation below rounding error": (lambda x: 1e17 + jnp.sin(x), 1.0, None, INCONCLUSIVE),
    "nan value": (jnp.log, -1.0, None, INCONCLUSIVE),
}


@pytest.mark.parametrize("name", CASES)
def test_check_gradient_returns_the_expected_verdict(name):
    fn, params, grad, expected = CASES[name]
    check = check_gradient(fn, params, grad=grad)
    assert check.verdict is expected, check


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_correct_half_precision_gradients_never_fail(dtype):
    def compute_value(x):
        return jnp.sum(jnp.sin(x.astype(dtype)) * x.astype(dtype))

    for x in np.random.default_rng(0).normal(size=(6, 4)) * np.logspace(-4, 2, 6)[:, None]:
        assert check_gradient(compute_value, jnp.asarray(x, dtype)).verdict is not FAIL


def test_worst_leaf_and_index_are_named():
    params = {"big": jnp.linspace(1, 2, 100_000).reshape(100, -1), "small": jnp.float32(0.5), "label": "x"}

    def compute_value(p):
        return jnp.sum(p["big"] ** 2) + p["small"] ** 2

    check = check_gradient(compute_value, params, grad=lambda p: {"big": 2 * p["big"], "small": 2.06 * p["small"]})
    assert "FAIL" in str(check)
    assert "params['small']" in str(check)
    check = check_gradient(
        compute_value, params, grad=lambda p: {"big": 2 * p["big"].at[41, 7].mul(1.03), "small": 2 * p["small"]}
    )
    assert (check.verdict, check.leaf, check.index) == (FAIL, "params['big']", (41, 7))
    assert check.claimed / check.measured == pytest.approx(1.03)


@pytest.mark.slow
def test_float64_closure_is_exact_before_and_after_float32_use():
    weights = np.array([0.1, 0.7])

    def compute_value(x):
        return jnp.sum(jnp.sin(weights * x))

    for candidate in (compute_value, jitted := jax.jit(compute_value)):
        expected = jitted(jnp.ones(2))
        check = check_gradient(candidate, jnp.ones(2))
        assert check.verdict is PASS
        assert check.measured == pytest.approx((weights * np.cos(weights))[check.index], rel=1e-10)
        assert jax.jit(lambda x: compute_value(x))(jnp.ones(2)) == expected


def test_checks_after_a_float32_jit_are_exact_and_leave_its_program_compiled(compilations):
    weights = np.array([0.1, 0.7])

    def compute_value(x):
        return jnp.sum(jnp.exp(weights * x))

    x = jnp.float32(0.3)
    jitted = jax.jit(compute_value)
    jitted(x)
    for candidate in (compute_value, jitted):
        assert difference_errors(candidate, 0.3, increments=1e-5, dtype="float64", scheme=CENTRAL) < 1e-9
        assert check_gradient(candidate, 0.3).measured == pytest.approx(weights @ np.exp(0.3 * weights), rel=1e-10)
    compilations.clear()
    jitted(x)
    assert not compilations


@pytest.mark.parametrize(
    ("fn", "grad", "x"),
    [
        (scipy.optimize.rosen, scipy.optimize.rosen_der, np.linspace(-1, 2, 100)),
        (lambda x: math.log(x), lambda x: 1 / x, 1e-3),
        (lambda x: float(np.sum(np.sin(np.float32(x)))), np.cos, np.array([0.0, 1.0, 3.0])),
        (lambda p: np.linalg.norm(p["a"]), lambda p: {"a": p["a"] / np.linalg.norm(p["a"])}, {"a": np.ones(3)}),
    ],
    ids=["scipy", "a narrow domain", "float32 inside", "a tree"],
)
def test_numpy_function_is_checked_against_its_explicit_gradient(fn, grad, x):
    assert check_gradient(fn, x, grad=grad).verdict is PASS
    assert check_gradient(fn, x, grad=lambda x: jax.tree.map(lambda g: 1.05 * g, grad(x))).verdict is FAIL
    with pytest.raises(TypeError, match="grad="):
        check_gradient(fn, x)


def test_assert_gradient_raises_on_an_incorrect_gradient():
    with pytest.raises(AssertionError, match="FAIL"):
        sgdjax.assert_gradient(compute_sine_with_wrong_vjp, 1.0)


def test_non_scalar_function_is_rejected():
    with pytest.raises(ValueError, match=r"scalar.*\(2,\)"):
        check_gradient(jnp.sin, np.ones(2))


def test_gradient_with_the_wrong_shape_is_rejected():
    with pytest.raises(ValueError, match=r"shapes.*\(1,\)"):
        check_gradient(jnp.sum, np.ones(2), grad=lambda x: x[:1])


def compute_numpy_value(x):
    return np.sin(x[0]) + x[1] ** 2


def compute_numpy_gradient(x):
    return [np.cos(x[0]), 2 * x[1]]


@pytest.mark.parametrize("shape", [(2,), (2, 1)])
def test_check_gradient_accepts_numpy_column_vectors(shape):
    assert sgdjax.check_gradient(compute_numpy_value, np.ones(shape), grad=compute_numpy_gradient)
    assert not sgdjax.check_gradient(compute_numpy_value, np.ones(shape), grad=np.cos)
    assert sgdjax.check_gradient(lambda x: x.T @ x, np.ones(shape))


@pytest.mark.parametrize(
    ("scheme", "dtype", "increment", "expected"),
    [
        (sgdjax.Scheme.FORWARD, np.float64, 1e-3, 1e-3 * np.hypot(np.sin(1) / 2, 1)),
        (sgdjax.Scheme.CENTRAL, np.float64, 1e-3, 1e-6 * np.cos(1) / 6),
        (sgdjax.Scheme.COMPLEX_STEP, np.float64, 1e-3, 1e-6 * np.cos(1) / 6),
        (sgdjax.Scheme.FORWARD, np.float32, 1e-9, np.hypot(np.cos(1), 2)),  # 1 + h rounds to 1
    ],
)
def test_difference_errors_of_a_numpy_function(scheme, dtype, increment, expected):
    options = dict(increments=[increment], dtype=dtype, scheme=scheme, grad=compute_numpy_gradient)
    assert sgdjax.difference_errors(compute_numpy_value, np.ones((2, 1)), **options)[0] == pytest.approx(expected, 0.01)
