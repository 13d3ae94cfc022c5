"""Models that cover JAX features and libraries. Each maps parameters `w` and features `x`, of length 3, to a scalar."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
from jax import lax
from jax.experimental import io_callback
from jax.experimental.ode import odeint
from problems import KEY

MATRIX = jnp.array([[2.0, 0.5, 0], [0.5, 2, 0.5], [0, 0.5, 2]])
MODELS = {}


def register_model(function):
    """Adds `function` to MODELS, keyed by its name without the `predict_with_` prefix."""
    MODELS[function.__name__.removeprefix("predict_with_")] = function
    return function


def create_squared_loss(name):
    return lambda w, row: (MODELS[name](w, row[0]) - row[1]) ** 2


def create_diffrax_model(adjoint):
    def predict_output(w, x):
        term = diffrax.ODETerm(lambda t, y, args: args[0] @ args[1] - y)
        options = dict(args=(w, x), max_steps=4, adjoint=adjoint)
        return diffrax.diffeqsolve(term, diffrax.Heun(), 0, 1, 0.25, w[0], **options).ys[0]

    return predict_output


MODELS["diffrax_checkpointed"] = create_diffrax_model(diffrax.RecursiveCheckpointAdjoint())
MODELS["diffrax_backsolve"] = create_diffrax_model(diffrax.BacksolveAdjoint())
MODELS["diffrax_direct"] = create_diffrax_model(diffrax.DirectAdjoint())
MODELS["diffrax_forward"] = create_diffrax_model(diffrax.ForwardMode())


@register_model
def predict_with_diffrax_implicit(w, x):
    term = diffrax.ODETerm(lambda t, y, target: target - y)
    options = dict(args=w @ x, max_steps=4, adjoint=diffrax.ImplicitAdjoint())
    return diffrax.diffeqsolve(term, diffrax.Euler(), 0, 2, 1.0, 0.0, **options).ys[0]


@register_model
def predict_with_odeint(w, x):
    return odeint(lambda y, t, drive: drive - y, w[0], jnp.array([0.0, 1.0]), w @ x, rtol=1e-6, atol=1e-6)[1]


@register_model
def predict_with_error_if(w, x):
    return eqx.error_if(w, jnp.all(w == 0) | jnp.all(w == 1), "an unlikely point") @ x


@register_model
def predict_with_custom_vjp_over_an_array(w, x):
    multiply_matrix = jax.custom_vjp(lambda w: MATRIX @ w)
    multiply_matrix.defvjp(lambda w: (MATRIX @ w, None), lambda _, g: (MATRIX.T @ g,))
    return multiply_matrix(w) @ x


@register_model
def predict_with_custom_jvp_with_a_key(w, x):
    add_noise = jax.custom_jvp(lambda z, key: z + 0.01 * jax.random.normal(key))
    add_noise.defjvp(lambda primals, tangents: (add_noise(*primals), tangents[0]))
    return add_noise(w @ x, jax.random.fold_in(KEY, (x[0] > 0).astype(int)))


@register_model
def predict_with_custom_gradient(w, x):
    return jax.custom_gradient(lambda z: (jnp.sinh(z), lambda g: g * jnp.cosh(z)))(w / 2) @ x


def create_callback_model(**options):
    def call_numpy(function, z):
        return jax.pure_callback(function, jax.ShapeDtypeStruct(z.shape, z.dtype), z, **options)

    sinh = jax.custom_jvp(lambda z: call_numpy(np.sinh, z))
    sinh.defjvp(lambda z, t: (sinh(*z), call_numpy(np.cosh, *z) * t[0]))
    return lambda w, x: sinh(w @ x / 4)


MODELS["callback"] = create_callback_model(vmap_method="expand_dims")
MODELS["callback_without_vmap"] = create_callback_model()


@register_model
def predict_with_ordered_callback(w, x):
    return w @ io_callback(np.tanh, jax.ShapeDtypeStruct(x.shape, x.dtype), x, ordered=True)


@register_model
def predict_with_debug_callback(w, x):
    jax.debug.callback(lambda _: None, w)
    return w @ x


SCALE = jax.new_ref(jnp.full(3, 0.5))


@register_model
def predict_with_ref_read(w, x):
    return (w * SCALE[...]) @ x


@register_model
def predict_with_numpyro_density(w, x):
    def sample_hierarchy():
        level = numpyro.sample("level", dist.Normal(0, 3).expand([3]).to_event())
        numpyro.sample("x", dist.StudentT(5, level, jnp.exp(level[0] / 9)).to_event(1), obs=x)

    return numpyro.infer.util.log_density(sample_hierarchy, (), {}, {"level": w})[0] / 4 + 2


@register_model
def predict_with_numpyro_elbo(w, x):
    def sample_target():
        return numpyro.sample("z", dist.Gamma(3, 2 + jnp.tanh(x[0])))

    def sample_guide():
        return numpyro.sample("z", dist.LogNormal(w[:2] @ x[:2] / 4, jax.nn.sigmoid(w[2])))

    return numpyro.infer.Trace_ELBO().loss(KEY, {}, sample_target, sample_guide)


@register_model
def predict_with_scan(w, x):
    return lax.scan(lambda h, x: (jnp.tanh(w[0] * h / 2 + w[1] * x) + w[2], h), 0.0, x)[0]


@register_model
def predict_with_associative_scan(w, x):
    return lax.associative_scan(jnp.logaddexp, w * x)[-1]


@register_model
def predict_with_while_loop(w, x):
    return lax.while_loop(lambda c: c[0] < 2 + x[0], lambda c: (c[0] + 1, c[1] / 2 + w @ x), (0, w[0]))[1]


@register_model
def predict_with_switch(w, x):
    return lax.switch((x[0] > 0).astype(int) + (x[1] > 0), [lambda z: z, jnp.tanh, lambda z: z / 2], w @ x)


@register_model
def predict_with_rematerialization(w, x):
    return jax.checkpoint(lambda w: jax.nn.gelu(w) @ x)(w)


@register_model
def predict_with_inner_gradient(w, x):
    return jax.grad(lambda x: jnp.sum(jax.nn.softplus(w * x)))(x) @ x


@register_model
def predict_with_linear_solve(w, x):
    return jnp.linalg.solve(MATRIX + jnp.diag(w**2) / 9, w) @ x


@register_model
def predict_with_cholesky(w, x):
    return jax.scipy.stats.multivariate_normal.logpdf(x, w, MATRIX + jnp.outer(w, w) / 9) / 4 + 2


@register_model
def predict_with_eigenvalues(w, x):
    return jnp.linalg.eigvalsh(MATRIX + jnp.diag(w)) @ x


@register_model
def predict_with_matrix_exponential(w, x):
    return jax.scipy.linalg.expm(MATRIX * w[0] / 9)[0] @ (w * x)


@register_model
def predict_with_conjugate_gradients(w, x):
    return jax.scipy.sparse.linalg.cg(lambda v: MATRIX @ v + w[0] ** 2 * v / 9, w, tol=1e-7)[0] @ x


@register_model
def predict_with_implicit_root(w, x):
    def run_newton(f, z):
        return lax.fori_loop(0, 20, lambda _, z: z - f(z) / jax.grad(f)(z), z)

    return lax.custom_root(lambda z: z + z**3 / 9 - w @ x, 0.0, run_newton, lambda g, y: y / g(1.0))


@register_model
def predict_with_fft(w, x):
    return jnp.fft.irfft(jnp.fft.rfft(w, 4) * jnp.fft.rfft(x, 4))[2]


@register_model
def predict_with_sort_and_interpolate(w, x):
    return jnp.interp(jnp.sort(x)[1], jnp.array([-1.0, 0, 1]), w) + lax.top_k(x, 2)[0] @ w[:2]


@register_model
def predict_with_lookups(w, x):
    return w[jnp.argmax(x)] + jax.ops.segment_sum(w * x, (x > 0).astype(int), 2)[1]


@register_model
def predict_with_convolution(w, x):
    return jnp.convolve(w, x)[2] + lax.reduce_window(w * x, -jnp.inf, lax.max, (2,), (1,), "SAME").mean()


@register_model
def predict_with_attention(w, x):
    return jax.nn.dot_product_attention(*(v.reshape(3, 1, 1) for v in (x, w / 4, w * x))).sum()


@register_model
def predict_with_special_functions(w, x):
    return jax.scipy.special.log_ndtr(w @ x / 4) + jax.scipy.special.gammaln(3 + jnp.tanh(w[0]))


@register_model
def predict_with_ctc(w, x):
    return optax.ctc_loss(jnp.outer(x, w)[None] / 4, np.zeros((1, 3)), np.array([[1]]), np.zeros((1, 1)))[0]


FORWARD_ONLY = {"diffrax_forward", "while_loop"}  # These support only forward-mode differentiation.
