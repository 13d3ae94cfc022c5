"""Contract tests for user-defined methods, samplers, stopping rules and penalties."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from sgdjax.api import evaluate, minimize, resume
from sgdjax.base.pytrees import PyTree
from sgdjax.data.batching import draw_batches
from sgdjax.data.samplers import Sampler, Shuffle
from sgdjax.objectives.forms import Penalized
from sgdjax.objectives.penalties import L2, Penalty
from sgdjax.runs.method import Method
from sgdjax.runs.stopping import Stop
from sgdjax.state.results import ConvergenceWarning, DivergenceError, Result, Status
from sgdjax.stochastic.methods.sgd import SGD

_ROW_COUNT = 22  # not a multiple of _BATCH_SIZE, so the last batch is short
_COLUMN_COUNT = 4
_BATCH_SIZE = 4
_STEP_COUNT = 20
_SPLIT_STEP = 7  # in the middle of an epoch
_CONVERGENCE_EPOCHS = 300
_SAMPLING_EPOCHS = 2000
_TRIAL_COUNT = 64
_MAX_STANDARD_ERRORS = 6  # between a row's mean weight and its expected weight


def _create_regression_data(row_count: int = _ROW_COUNT) -> tuple[np.ndarray, np.ndarray]:
    """The Hessian is near the identity, and each row's curvature equals the number of columns."""
    rng = np.random.default_rng(0)
    x = rng.choice([-1.0, 1.0], (row_count, _COLUMN_COUNT))
    return x, x @ np.arange(_COLUMN_COUNT) / 2 + rng.normal(0, 0.1, row_count)


def _compute_loss(params: PyTree, example: PyTree) -> jax.Array:
    return (example[0] @ jnp.append(params["w"], params["b"]) - example[1]) ** 2 / 2


def _create_initial_params() -> PyTree:
    return {"w": np.full(_COLUMN_COUNT - 1, 0.1), "b": np.float64(0.1)}


@contextlib.contextmanager
def _check_contract(description: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning), jax.enable_x64(True):
            yield
    except (AssertionError, DivergenceError) as error:
        raise AssertionError(f"Contract violated: {description}. {error}") from error


def _check_runs(
    method: Method, sampler: Sampler = Shuffle(), stop: Stop | None = None, row_count: int = _ROW_COUNT
) -> None:
    """Checks the contracts that apply to every run, whichever component is user-defined."""
    x, y = _create_regression_data(row_count)
    options: dict[str, Any] = dict(batch_size=min(_BATCH_SIZE, row_count), sampler=sampler, stop=stop)

    def run_method(key: chex.PRNGKey, steps: int = _STEP_COUNT, shift: chex.Numeric = 0.0) -> Result:
        params = _create_initial_params()
        return minimize(_compute_loss, params, (x, y + shift), method, key=key, steps=steps, **options)

    def sum_fitted_params(shift: chex.Numeric) -> chex.Numeric:
        return optax.tree.sum(run_method(jax.random.key(0), shift=shift).params)

    with _check_contract("a run that is split and resumed equals the whole run, bit for bit"):
        full_run = run_method(jax.random.key(0))
        partial_run = run_method(jax.random.key(0), _SPLIT_STEP)
        if partial_run.status == Status.COMPLETED:
            resumed_run = resume(
                _compute_loss, partial_run.state, (x, y), method, steps=_STEP_COUNT - _SPLIT_STEP, stop=stop
            )
            chex.assert_trees_all_equal(resumed_run.params, full_run.params)
    with _check_contract("runs under jit and vmap equal eager ones, so all randomness comes from the given keys"):
        mapped = jax.jit(jax.vmap(lambda key: run_method(key).params))(
            jnp.stack([jax.random.key(0), jax.random.key(1)])
        )
        eager = jax.tree.map(lambda *w: jnp.stack(w), full_run.params, run_method(jax.random.key(1)).params)
        chex.assert_trees_all_close(mapped, eager, rtol=1e-8, atol=1e-10)
    with _check_contract("the derivative of a run agrees with finite differences"):
        h = 1e-6
        actual = jax.jit(jax.grad(sum_fitted_params))(0.0)
        expected = (sum_fitted_params(h) - sum_fitted_params(-h)) / (2 * h)
        chex.assert_trees_all_close(actual, expected, rtol=1e-4, atol=1e-7)


def check_method(method: Method) -> None:
    """Tests a method on a small regression whose curvature is about 1, where step sizes near 0.05 work well.

    A run must resume exactly, agree under jit and vmap, have the correct derivative, and close nine tenths of the gap
    to the minimum, with and without a penalty.

    Args:
        method: An instance of your subclass of `Method`.

    Raises:
        AssertionError: If the method violates one of these contracts. The message names it.

    >>> sgdjax.extend.check_method(sgdjax.SGD(0.05))
    """
    _check_runs(method)
    x, y = _create_regression_data()
    strength = 1.0
    for loss, ridge in ((_compute_loss, 0.0), (Penalized(_compute_loss, L2(strength)), strength)):
        with _check_contract("a long run closes nine tenths of the gap to the minimum"):
            w = np.linalg.solve(x.T @ x / _ROW_COUNT + ridge * np.eye(_COLUMN_COUNT), x.T @ y / _ROW_COUNT)
            fit = minimize(
                loss,
                _create_initial_params(),
                (x, y),
                method,
                key=jax.random.key(0),
                epochs=_CONVERGENCE_EPOCHS,
                batch_size=_ROW_COUNT // 2,
            )
            points = {"w": w[:-1], "b": w[-1]}, _create_initial_params(), fit.params
            min_loss, initial_loss, final_loss = (evaluate(loss, params, (x, y)) for params in points)
            chex.assert_scalar_in(float((final_loss - min_loss) / (initial_loss - min_loss)), -1e-9, 0.1)


def check_sampler(sampler: Sampler, rows: int = _ROW_COUNT) -> None:
    """Tests a sampler on a small data set.

    Its indices must be in range, and its runs must resume exactly and agree under jit and vmap. Over many epochs
    each row must get its expected weight, or else a run would minimise an objective other than Q.

    Args:
        sampler: An instance of your subclass of `Sampler`.
        rows: The number of rows to test with, for a sampler that is made for a certain number.

    Raises:
        AssertionError: If the sampler violates one of these contracts. The message names it.
        ValueError: If it returns indices that are out of range or of the wrong shape.

    >>> sgdjax.extend.check_sampler(sgdjax.Weighted(np.arange(1.0, 11.0)), rows=10)
    """
    _check_runs(SGD(0.01), sampler, row_count=rows)
    with _check_contract("each row gets its due weight on average, by its frequency times its scale"):
        batch_size = min(_BATCH_SIZE, rows)
        step_count = -(-rows // batch_size) * _SAMPLING_EPOCHS // _TRIAL_COUNT

        def draw_trial(key: chex.PRNGKey) -> PyTree:
            return draw_batches(key, rows, steps=step_count, batch_size=batch_size, sampler=sampler)

        indices, weights = map(np.asarray, jax.vmap(draw_trial)(jax.random.split(jax.random.key(0), _TRIAL_COUNT)))
        chex.assert_scalar_in(int(indices.min()), 0, rows - 1)
        chex.assert_scalar_in(int(indices.max()), 0, rows - 1)
        mean_weights = np.array(
            [
                np.bincount(i.ravel(), w.ravel(), rows) / np.count_nonzero(w)
                for i, w in zip(indices, weights, strict=True)
            ]
        )
        expected = (
            np.full(rows, 1 / rows) if sampler.row_probabilities is None else np.asarray(sampler.row_probabilities)
        )
        tolerance = _MAX_STANDARD_ERRORS * mean_weights.std(0) / _TRIAL_COUNT**0.5 + 0.05 / rows
        chex.assert_trees_all_close(np.maximum(np.abs(mean_weights.mean(0) - expected) - tolerance, 0), np.zeros(rows))


def check_stop(stop: Stop) -> None:
    """Tests a stopping rule on a small regression, whose parameters are a dict of a vector "w" and a number "b".

    Its runs must resume exactly, agree under jit and vmap, and have the correct derivative.

    Args:
        stop: An instance of your subclass of `Stop`.

    Raises:
        AssertionError: If the rule violates one of these contracts. The message names it.

    >>> sgdjax.extend.check_stop(sgdjax.GradientNorm(0.5))
    """
    _check_runs(SGD(0.1), stop=stop)


def check_penalty(penalty: Penalty, params: PyTree) -> None:
    """Tests that `prox` is the proximal step of `cost`, or a projection if there is no cost, at random points.

    Args:
        penalty: An instance of your subclass of `Penalty`.
        params: Parameters in the structure and shapes that the penalty expects.

    Raises:
        AssertionError: If the result of `prox` is not finite, or if another point has a lower proximal objective.

    >>> sgdjax.extend.check_penalty(sgdjax.L1(0.5), np.zeros(3))
    """
    with _check_contract("prox(v, t) is finite, and minimises cost(w) + |w − v|² / 2t"):
        flat, unravel = ravel_pytree(jax.tree.map(lambda w: np.asarray(w, float), params))
        rng = np.random.default_rng(0)

        def apply_prox(v: jax.Array, step_size: jax.Array) -> jax.Array:
            return ravel_pytree(penalty.prox(unravel(v), step_size))[0]

        def compute_suboptimality(v: jax.Array, step_size: jax.Array, candidates: jax.Array) -> jax.Array:
            def compute_prox_objective(u: jax.Array) -> jax.Array:
                w = apply_prox(u, step_size)  # so that every candidate satisfies any constraint
                cost = penalty.cost(unravel(w))
                return jnp.sum((w - v) ** 2) / (2 * step_size) + (0.0 if cost is None else cost)

            actual = compute_prox_objective(v)
            return (actual - jax.vmap(compute_prox_objective)(candidates).min()) / (1 + jnp.abs(actual))

        def draw_points(*shape: int) -> np.ndarray:
            return rng.normal(size=(*shape, flat.size)) * 10 ** rng.uniform(-2, 1, (*shape, 1))

        # The first point is 0, where a norm is not differentiable.
        points = draw_points(_TRIAL_COUNT) * (np.arange(_TRIAL_COUNT) > 0)[:, None]
        step_sizes = 10 ** rng.uniform(-2, 1, _TRIAL_COUNT)
        candidates = points[:, None] + draw_points(_TRIAL_COUNT, _TRIAL_COUNT)
        suboptimality = jax.jit(jax.vmap(compute_suboptimality))(points, step_sizes, candidates)
        chex.assert_tree_all_finite(suboptimality)
        chex.assert_scalar_in(float(suboptimality.max()), -np.inf, 1e-9)
