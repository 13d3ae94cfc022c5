"""Each optimization applies to the pattern that it matches and leaves other programs unchanged."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from problems import KEY, regression, squares

import sgdjax
from sgdjax._jax.compilation import clear_program_cache
from sgdjax._jax.optimizations.closures import make_hashable
from sgdjax._jax.optimizations.rewrites import optimize_loss
from sgdjax._jax.staging import stage

cpu_only = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the optimization applies only to the CPU backend")


def test_optax_optimizers_are_compared_without_tracing():
    def make_update_hashable(optimizer):
        return make_hashable(optimizer.update, "optax")

    assert make_update_hashable(optax.adam(0.1)) is not None
    assert (
        make_update_hashable(optax.adam(0.1))
        == make_update_hashable(optax.adam(0.1))
        != make_update_hashable(optax.adam(0.2))
    )
    assert make_update_hashable(optax.adam(lambda count: 0.1)) is None
    assert make_update_hashable(optax.adam(jnp.float32(0.1))) is None


def test_another_function_named_logaddexp_keeps_its_own_rule():
    @jax.custom_jvp
    def logaddexp(a, b):
        return jnp.logaddexp(a, b)

    logaddexp.defjvps(lambda t, *_: 7 * t, None)
    assert jax.grad(optimize_loss(stage(logaddexp, np.float32(0), np.float32(0))))(np.float32(1), np.float32(2)) == 7


@cpu_only
def test_eager_run_passes_compiler_options_to_xla(monkeypatch):
    jit_options = []
    jit = jax.jit
    monkeypatch.setattr(jax, "jit", lambda *a, **options: (jit_options.append(options), jit(*a, **options))[1])
    clear_program_cache()
    sgdjax.minimize(squares, np.zeros(3), regression(), sgdjax.SGD(0.01), key=KEY, steps=1, batch_size=8)
    assert {"xla_backend_optimization_level": 1} in [options.get("compiler_options") for options in jit_options]
    # XLA rejects unknown options, so the run above fails if XLA removes this one.
    with pytest.raises(Exception, match="No such compile option"):
        jit(jnp.sin, compiler_options={"xla_unheard_of": 1})(1.0)


@cpu_only
@pytest.mark.skipif(jax.__version_info__ >= (0, 11), reason="JAX 0.11 and later do not need xla_cpu_small_call")
@pytest.mark.usual_compiler
@pytest.mark.parametrize(("loss", "is_marked"), [(squares, True), (lambda w, row: squares(jnp.sort(w), row), False)])
def test_only_a_simple_step_loop_is_marked_as_one_kernel(loss, is_marked):
    run = jax.jit(lambda w: sgdjax.minimize(loss, w, regression(), sgdjax.SGD(0.01), key=KEY, steps=99).params)
    assert ("xla_cpu_small_call" in run.lower(np.zeros(3, np.float32)).as_text()) == is_marked
