"""The CPU rewrite of logaddexp (softplus) matches the exact value and derivatives."""

import jax
import numpy as np
import optax
import pytest
from scipy.special import expit

from sgdjax._jax.optimizations.rewrites import optimize_loss
from sgdjax._jax.staging import stage


@pytest.mark.parametrize("other", [0.0, -2.5])
def test_rewritten_logaddexp_has_exact_value_gradient_and_hessian(x64, other):
    z = other + np.array([-np.inf, -800, -40, -1, 0, 1e-9, 3, 40, 800, np.inf, np.nan])
    function = optimize_loss(stage(jax.jit(jax.numpy.logaddexp), z[0], z[0]))

    def map_over_inputs(f):
        return jax.vmap(f, (0, None))(z, other)

    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(map_over_inputs(function), np.logaddexp(z, other), rtol=1e-14)
    np.testing.assert_allclose(
        map_over_inputs(jax.grad(function, (0, 1))), [expit(z - other), expit(other - z)], rtol=1e-14
    )
    np.testing.assert_allclose(map_over_inputs(jax.hessian(function)), expit(z - other) * expit(other - z), rtol=1e-14)
    assert function(-np.inf, -np.inf) == -np.inf


@pytest.mark.usual_compiler
def test_cross_entropy_and_its_gradient_share_one_exponential():
    if jax.default_backend() != "cpu":
        pytest.skip("the rewrite applies only to the CPU backend")
    z = np.ones(100, np.float32)
    staged = stage(optax.sigmoid_binary_cross_entropy, z[0], z[0])

    def compile_to_hlo(f):
        return jax.jit(jax.vmap(jax.value_and_grad(f))).lower(z, z).compile().as_text()

    def count_exponentials(f):
        return compile_to_hlo(lambda z, y: f(z, y)).count(" exponential(")

    assert count_exponentials(optimize_loss(staged)) == 1 < count_exponentials(staged)
