"""Faster forms of a loss's operations on the CPU. Each has the same value and derivatives, up to rounding."""

import jax
import jax.numpy as jnp
import numpy as np

from sgdjax._jax import jaxprs
from sgdjax._jax.jaxprs import Equation
from sgdjax._jax.optimizations.convolutions import convolution_to_products
from sgdjax._jax.staging import Staged
from sgdjax._jax.tracing import compute_jaxpr_key
from sgdjax._jax.tuning import is_on_cpu


def optimize_loss(function: Staged) -> Staged:
    if not is_on_cpu():
        return function
    return function.rewrite_equations(lambda e: rewrite_softplus(e) or convolution_to_products(e))


def _exp_negative_abs(z: jax.Array) -> jax.Array:
    """exp(−|z|), in a form that lets XLA share the computation between z and −z."""
    return jnp.exp(jnp.minimum(z, -z))


@jax.custom_jvp
def _sigmoid(z: jax.Array) -> jax.Array:
    exponential = _exp_negative_abs(z)
    return jnp.where(z < 0, exponential, 1) / (1 + exponential)


_sigmoid.defjvps(lambda t, s, z: t * s * _sigmoid(-z))


@jax.custom_jvp
def _logaddexp(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.maximum(a, b) + jnp.where(jnp.isnan(a - b), 0, jnp.log1p(_exp_negative_abs(a - b)))


_logaddexp.defjvps(lambda t, _, a, b: t * _sigmoid(a - b), lambda t, _, a, b: t * _sigmoid(-(a - b)))


def rewrite_softplus(equation: Equation) -> Equation | None:
    """A scalar logaddexp whose value and derivative share their exponential."""
    if equation.primitive.name != "custom_jvp_call":
        return None
    inputs = [v.aval for v in equation.invars]
    if len(inputs) != 2 or any(x.shape or x.dtype != inputs[0].dtype for x in inputs):
        return None
    if not isinstance(inputs[0].dtype, np.dtype) or inputs[0].dtype.kind != "f":  # PRNG keys have no NumPy dtype
        return None
    # The match is by jaxpr, so any other function, or a different implementation of logaddexp, is unchanged.
    with equation.ctx.manager:
        reference = jax.make_jaxpr(jnp.logaddexp)(*inputs).jaxpr
    calls = [each for each in jaxprs.iterate_equations(reference) if each.primitive is equation.primitive]
    expected_keys = [compute_jaxpr_key(jaxprs.get_called_jaxpr(call)) for call in calls]
    if expected_keys != [compute_jaxpr_key(jaxprs.get_called_jaxpr(equation))]:
        return None
    return equation.replace(params=jax.make_jaxpr(_logaddexp)(*inputs).eqns[0].params)
