"""Embedding tables: a sparse step equals the dense step, and its cost depends only on the rows that it reads."""

import re

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from problems import KEY, batches

import sgdjax
from sgdjax import L2, SGD, Lazy, Penalized
from sgdjax._jax.control import TransformContext
from sgdjax._jax.lookups import find_embedding_tables
from sgdjax._jax.staging import stage
from sgdjax.runs.update_rule import StepInput
from sgdjax.stochastic.methods.from_optax import as_method

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.slow]
TABLE_ROW_COUNT = 4099
EMBEDDING_SIZE = 4
ROW_COUNT = 23
RNG = np.random.default_rng(0)
DATA = RNG.choice([0, 5, 77, TABLE_ROW_COUNT - 1], (ROW_COUNT, 3)), RNG.normal(size=ROW_COUNT)
START = {"table": RNG.normal(size=(TABLE_ROW_COUNT, EMBEDDING_SIZE)), "w": RNG.normal(size=EMBEDDING_SIZE)}
EMBED = nn.Embed(TABLE_ROW_COUNT, EMBEDDING_SIZE, param_dtype=float)
SPARSE_LOOKUPS = {
    "index": lambda table, ids: table[ids[0]] * table[ids[1] - TABLE_ROW_COUNT],
    "many": lambda table, ids: table[ids].sum(0),
    "part of a row": lambda table, ids: (
        table[ids[0], 1] + table[ids, ids % EMBEDDING_SIZE].sum() + table[ids, 1:3].sum() * jnp.ones(4)
    ),
    "fill": lambda table, ids: table.at[ids + 1].get(mode="fill", fill_value=0).sum(0),
    "Equinox": lambda table, ids: eqx.nn.Embedding(weight=table)(ids[0]),
    "Flax": lambda table, ids: EMBED.apply({"params": {"embedding": table}}, ids).mean(0),
}
DENSE_LOOKUPS = {
    "tied": lambda table, ids: table[ids[0]] + jnp.mean(table @ table[ids[1]]),
    "columns": lambda table, ids: table[:EMBEDDING_SIZE, ids[0] % EMBEDDING_SIZE],
}


def create_loss(look_up):
    return lambda p, row: (jnp.tanh(look_up(p["table"], row[0])) @ p["w"] - row[1]) ** 2


def create_gradient_fn(loss):
    return jax.jit(
        lambda p, rows: jax.grad(
            lambda p: jax.vmap(loss, (None, 0))(p, jax.tree.map(lambda x: jnp.asarray(x)[rows], DATA)).mean()
        )(p)
    )


def run_dense_sgd(loss, step_count, batch_size, l1=0.0, l2=0.0):
    params = START
    compute_gradient = create_gradient_fn(loss)
    for rows in batches(ROW_COUNT, step_count, batch_size=batch_size):
        updated = jax.tree.map(lambda w, g: np.asarray(w - 0.1 * g), params, compute_gradient(params, rows))
        params = jax.tree.map(lambda w: np.sign(w) * np.maximum(abs(w) - 0.1 * l1, 0) / (1 + 0.1 * l2), updated)
    return params


def run_fit(loss, method, step_count=12, batch_size=5):
    return sgdjax.minimize(loss, START, DATA, method, key=KEY, steps=step_count, batch_size=batch_size)


@pytest.mark.parametrize("name", [*SPARSE_LOOKUPS, *DENSE_LOOKUPS])
def test_sparse_sgd_equals_dense_sgd(name):
    loss = create_loss((SPARSE_LOOKUPS | DENSE_LOOKUPS)[name])
    assert find_embedding_tables(stage(loss, START, (DATA[0][0], DATA[1][0]))) == (
        {0} if name in SPARSE_LOOKUPS else set()
    )
    chex.assert_trees_all_close(run_fit(loss, SGD(0.1)).params, run_dense_sgd(loss, 12, 5), rtol=1e-10)


@pytest.mark.parametrize(("l1", "l2", "step_count", "batch_size"), [(0.3, 0.5, 12, 5), (1e-6, 9.0, 20, 1)])
def test_deferred_penalty_equals_dense_sgd_and_resumes_exactly(l1, l2, step_count, batch_size):
    loss = create_loss(SPARSE_LOOKUPS["index"])
    objective = Penalized(loss, sgdjax.ElasticNet(l1, l2))
    uninterrupted = run_fit(objective, SGD(0.1), step_count, batch_size)
    interrupted = run_fit(objective, SGD(0.1), 7, batch_size)
    chex.assert_trees_all_close(
        uninterrupted.params, run_dense_sgd(loss, step_count, batch_size, l1, l2), rtol=1e-9, atol=1e-15
    )
    chex.assert_trees_all_equal(
        sgdjax.resume(objective, interrupted.state, DATA, SGD(0.1), steps=step_count - 7).state, uninterrupted.state
    )
    chex.assert_trees_all_close(
        sgdjax.resume(loss, interrupted.state, DATA, SGD(0.1), steps=0).params, interrupted.params, rtol=1e-12
    )


def test_batch_loss_and_its_derivative_equal_dense_sgd_with_a_short_last_batch():
    loss = create_loss(SPARSE_LOOKUPS["Flax"])
    batch_loss = sgdjax.BatchLoss(
        lambda p, state, rows, key: (jax.vmap(loss, (None, 0))(p, rows).mean(), (state, None))
    )
    chex.assert_trees_all_close(run_fit(batch_loss, SGD(0.1)).params, run_dense_sgd(loss, 12, 5), rtol=1e-10)
    derivative = jax.grad(lambda l2: run_fit(Penalized(batch_loss, L2(l2)), SGD(0.1)).params["table"][5].sum())(0.5)
    perturbed_sums = [run_dense_sgd(loss, 12, 5, l2=0.5 + h)["table"][5].sum() for h in (1e-6, -1e-6)]
    assert derivative == pytest.approx((perturbed_sums[0] - perturbed_sums[1]) / 2e-6, rel=1e-6)


def test_lazy_adam_matches_a_loop_over_the_rows_read():
    loss = create_loss(SPARSE_LOOKUPS["many"])
    params = jax.tree.map(np.copy, START)
    first_moment, second_moment = (jax.tree.map(np.zeros_like, START) for _ in range(2))
    compute_gradient = create_gradient_fn(loss)
    last_visit_step = np.zeros((TABLE_ROW_COUNT, 1))
    for k, rows in enumerate(batches(ROW_COUNT, 12, batch_size=2), 1):
        gradients = compute_gradient(params, rows)
        ids = np.unique(DATA[0][rows])
        for name, index, elapsed_steps in (("table", ids, k - last_visit_step[ids]), ("w", slice(None), 1)):
            g = np.asarray(gradients[name])[index] + 0.1 * elapsed_steps * params[name][index]
            first_moment[name][index] = 0.9 * first_moment[name][index] + 0.1 * g
            second_moment[name][index] = 0.999 * second_moment[name][index] + 0.001 * g**2
            params[name][index] -= (
                0.05
                * first_moment[name][index]
                / (1 - 0.9**k)
                / (np.sqrt(second_moment[name][index] / (1 - 0.999**k)) + 1e-8)
            )
        last_visit_step[ids] = k
    objective = Penalized(loss, L2(0.1))
    method = Lazy(optax.adam(0.05))
    result = sgdjax.resume(objective, run_fit(objective, method, 5, 2).state, DATA, method, steps=7)
    chex.assert_trees_all_close(result.state.params, params, rtol=1e-9)
    np.testing.assert_allclose(result.params["table"], params["table"] * (last_visit_step > 0), rtol=1e-9)


def test_lazy_rejects_optimizer_state_that_is_not_elementwise():
    with pytest.raises(ValueError, match="keeps its state for each number"):
        run_fit(create_loss(SPARSE_LOOKUPS["index"]), Lazy(optax.adafactor(0.1, min_dim_size_to_factor=2)))


def test_auto_sgd_averages_rows_outside_the_batch():
    iterates = []
    record = sgdjax.Record(at=range(30), callback=lambda result: iterates.append(result.state.params["table"]))
    options = dict(key=KEY, steps=30, batch_size=1, record=record)
    result = sgdjax.minimize(create_loss(SPARSE_LOOKUPS["index"]), START, DATA, sgdjax.AutoSGD(), **options)
    mean = 0
    for k, iterate in enumerate(iterates, 1):
        mean = mean + 13 / (k + 12) * (np.asarray(iterate) - mean)
    assert result.state.method[0].visits
    assert not np.allclose(mean, iterates[-1])
    np.testing.assert_allclose(result.params["table"], mean, rtol=1e-10)


@pytest.mark.usual_compiler
@pytest.mark.parametrize(
    "method",
    [SGD(0.1), Lazy(optax.adam(0.1)), sgdjax.AutoSGD(), as_method(optax.adam(0.1))],
    ids=lambda method: method.name,
)
def test_sparse_step_does_not_materialize_the_full_table(method):
    """Only in-place updates may output a full table, so step time is independent of TABLE_ROW_COUNT."""
    prepared = []

    class Spy(sgdjax.extend.Method):
        def prepare(self, problem, params):
            prepared.append((problem, method.prepare(problem, params)))
            raise StopIteration

    with pytest.raises(StopIteration):
        run_fit(create_loss(SPARSE_LOOKUPS["Flax"]), Spy())
    problem, rule = prepared[0]

    def take_step(carry, batch):
        return rule.step(
            problem,
            *carry,
            StepInput(batch, carry[0]["w"][0].astype(jnp.int32), np.zeros(2, np.uint32), TransformContext()),
        )[:2]

    carry = jax.eval_shape(rule.init, problem, START)
    hlo_text = jax.jit(take_step, donate_argnums=0).lower(carry, problem.source.batch_shapes).compile().as_text()
    entry = hlo_text[hlo_text.index("ENTRY") :]
    instruction_names = re.findall(
        rf"(\S+) = f64\[{TABLE_ROW_COUNT},{EMBEDDING_SIZE}\]\S* (?!parameter|get-tuple|bitcast)", entry
    )
    assert any("scatter" not in name and "update" not in name for name in instruction_names) == (
        method.name == "optax"
    ), instruction_names
