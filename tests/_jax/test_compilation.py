"""An eager call uses the current closure values of the loss, and compiles only on a program cache miss."""

import gc
import weakref

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from problems import KEY, A, half_square, regression, squares

import sgdjax
from sgdjax._jax import compilation


def run_one_sgd_step(loss, method=sgdjax.SGD(1.0)):
    return float(sgdjax.minimize(loss, 0.0, A, method, key=KEY, steps=1, batch_size=4).params)


def test_changed_closure_values_take_effect(compilations):
    scale = 1.0
    offset = np.zeros(1)

    def compute_loss(w, y):
        return half_square(w, scale * y + jnp.sum(offset))

    assert run_one_sgd_step(compute_loss) == 3
    compilations.clear()
    offset[0] = 10
    assert run_one_sgd_step(compute_loss) == 13
    assert not compilations  # arrays are arguments of the program
    scale = 2.0
    assert run_one_sgd_step(compute_loss) == 16


@pytest.mark.parametrize("shape", [(), (1,)])
@pytest.mark.parametrize(
    "apply_in_context",
    [
        lambda f, y: f(y),
        lambda f, y: jax.lax.cond(y > -9, f, lambda y: y, y),
        lambda f, y: jax.lax.scan(lambda y, _: (f(y), None), y, length=1)[0],
    ],
)
def test_in_place_change_of_a_float64_closure_array_takes_effect(shape, apply_in_context):
    compilation.clear_program_cache()
    scale = np.ones(shape)

    def compute_loss(w, y):
        return half_square(w, apply_in_context(lambda y: jnp.sum(scale * y), y))

    assert run_one_sgd_step(compute_loss) == 3
    scale *= 2
    assert run_one_sgd_step(compute_loss) == 6


def test_changed_optimizer_hyperparameters_take_effect():
    rate = 1.0
    scale = np.array(-1.0)
    scheduled = optax.sgd(lambda count: rate)
    array_scaled = optax.scale(scale)
    assert run_one_sgd_step(half_square, scheduled) == run_one_sgd_step(half_square, array_scaled) == 3
    rate = 2.0
    scale[()] = -2.0
    assert run_one_sgd_step(half_square, scheduled) == run_one_sgd_step(half_square, array_scaled) == 6

    def create_chained_sgd(rate):
        return optax.chain(optax.identity(), optax.sgd(optax.constant_schedule(rate)))

    assert [
        run_one_sgd_step(half_square, create_optimizer(r))
        for create_optimizer in (optax.sgd, create_chained_sgd)
        for r in (1.0, 2.0)
    ] == [3, 6, 3, 6]


def test_equal_optimizer_is_not_retraced(monkeypatch):
    compilation.clear_program_cache()
    chex.clear_trace_counter()
    monkeypatch.setattr(optax, "apply_updates", chex.assert_max_traces(optax.apply_updates, n=1))
    assert (
        run_one_sgd_step(half_square, optax.adam(0.5))
        == run_one_sgd_step(half_square, optax.adam(0.5))
        == pytest.approx(0.5, rel=1e-4)
    )
    with pytest.raises(AssertionError, match="traced"):
        run_one_sgd_step(half_square, optax.adam(0.25))


def test_changed_custom_derivative_rules_take_effect():
    def create_jvp_loss(factor):
        identity = jax.custom_jvp(lambda x: x)
        identity.defjvp(lambda x, t: (x[0], factor * t[0]))
        return lambda w, y: half_square(identity(w), y)

    def create_vjp_loss(factor):
        identity = jax.custom_vjp(lambda x: x)
        identity.defvjp(lambda x: (x, None), lambda _, g: (factor * g,))
        return jax.jit(lambda w, y: half_square(identity(w), y))

    assert [
        run_one_sgd_step(create_loss(s)) for create_loss in (create_jvp_loss, create_vjp_loss) for s in (1.0, 2.0)
    ] == [3, 6, 3, 6]


def create_scaled_exp(depth, factor):
    """Returns exp with a custom JVP that multiplies derivatives of order `depth` and above by `factor`."""
    if depth == 0:
        return lambda x: factor * jnp.exp(x)
    function = jax.custom_jvp(lambda x: jnp.exp(x))
    derivative = create_scaled_exp(depth - 1, factor)
    function.defjvp(lambda x, t: (function(*x), derivative(*x) * t[0]))
    return function


@pytest.mark.parametrize("order", [1, 3])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "call_api",
    [
        lambda f, x: sgdjax.sweep(lambda scale: f(scale * x), scale=[1.0])[0],
        lambda f, x: sgdjax.evaluate(lambda w, y: f(w * y), x, np.ones(2)),
    ],
    ids=["sweep", "evaluate"],
)
def test_changed_custom_jvp_of_any_order_takes_effect(call_api, transform, order):
    for factor in (1.0, 5.0):
        derivative = transform(lambda x, factor=factor: call_api(create_scaled_exp(order, factor), x))
        for _ in range(order):
            derivative = jax.jacfwd(derivative)
        assert derivative(0.0) == factor


@pytest.mark.slow
def test_changed_second_derivative_affects_a_run_and_its_gradient():
    def run_one_step(loss, w, method):
        return sgdjax.minimize(loss, w, np.ones(1), method, key=KEY, steps=1).params

    for factor in (1.0, 5.0):

        def compute_loss(w, _, factor=factor):
            return create_scaled_exp(2, factor)(w)

        assert run_one_step(compute_loss, 0.0, sgdjax.SVRG()) == pytest.approx(-1 / (2 * 1.25 * factor))
        assert jax.grad(run_one_step, 1)(compute_loss, 0.0, sgdjax.SGD(0.1)) == pytest.approx(1 - 0.1 * factor)


def test_equation_context_is_part_of_the_cache_key():
    def compute_loss(w, y):
        return half_square(w, jax.random.uniform(KEY, (5,))[3])

    for is_partitionable in (True, False):

        def compute_loss_with_flag(w, y, is_partitionable=is_partitionable):
            with jax.threefry_partitionable(is_partitionable):
                return compute_loss(w, y)

        assert run_one_sgd_step(compute_loss_with_flag) == pytest.approx(
            -jax.jit(jax.grad(compute_loss_with_flag))(0.0, 0.0)
        )


def test_equal_inline_functions_and_new_scalars_do_not_recompile(compilations):
    def run_fits(tol):
        def compute_loss(w, row):
            return jax.nn.relu(squares(w, row)) + jax.nn.softplus(w[0])

        method = optax.adam(optax.cosine_decay_schedule(1e-3, 100))
        options = dict(record=sgdjax.Record(lambda w: w[0]), stop=sgdjax.GradientNorm(tol))
        sgdjax.minimize(compute_loss, np.zeros(3), regression(), method, key=KEY, epochs=2, **options)
        run_one_sgd_step(lambda w, y: half_square(w, y), sgdjax.SGD(tol))

    run_fits(0.1)
    assert compilations
    compilations.clear()
    run_fits(0.2)
    assert not compilations


@pytest.mark.parametrize("transform", [jax.vmap, jax.jacfwd, jax.jacrev, jax.jit])
def test_run_independent_of_traced_inputs_works_under_a_transformation(transform):
    def scale_solution(x):
        return x * sgdjax.minimize(half_square, 0.0, A, sgdjax.SGD(1.0), key=KEY, steps=1, batch_size=4).params

    assert transform(scale_solution)(jnp.ones(1)).item() == 3


def test_program_cache_does_not_retain_closure_arrays():
    table = jnp.arange(5.0)
    table_reference = weakref.ref(table)
    run_one_sgd_step(lambda w, y, table=table: half_square(w, y * table[2]))
    del table
    gc.collect()
    assert table_reference() is None


def test_program_cache_evicts_the_oldest_entry_at_capacity():
    first = weakref.ref(compilation.get_program(jnp.sin, np.zeros(0)))
    for size in range(compilation.MAX_PROGRAMS):
        compilation.get_program(jnp.sin, np.zeros(size + 1))
    assert first() is None


def test_float64_closure_is_exact_after_a_float32_run():
    offset = np.array([0.1])

    def compute_loss(w, y):
        return half_square(w, y + jnp.sum(offset))

    jitted_loss = jax.jit(compute_loss)
    jitted_loss(0.0, 1.0)
    run_one_sgd_step(compute_loss)
    with jax.enable_x64(True):
        assert run_one_sgd_step(compute_loss) == pytest.approx(3.1, rel=1e-15)


def test_clearing_the_program_cache_frees_executables():
    def count_live_executables_after_run(power):
        sgdjax.minimize(lambda w, y: (w - y) ** power, 0.0, np.ones(4), sgdjax.SGD(0.01), key=KEY, steps=3)
        compilation.clear_program_cache()
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    assert count_live_executables_after_run(2) >= count_live_executables_after_run(4)
