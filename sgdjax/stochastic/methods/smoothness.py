"""Base classes of SAGA and SVRG, whose default step size and batch size are derived from the problem."""

import chex
import jax
import jax.numpy as jnp
from jax import lax

from sgdjax._jax import control
from sgdjax._jax.control import compute_if
from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree
from sgdjax.data.batches import select_spaced_rows
from sgdjax.objectives.problem import Problem
from sgdjax.objectives.summands import estimate_largest_curvature
from sgdjax.runs.method import Method
from sgdjax.runs.update_rule import UpdateRule
from sgdjax.stochastic.methods.schedules import StepSize, check_step_size, get_step_size

_SAMPLE_ROWS = 1024
_POWER_STEPS = 6
_SAFETY_FACTOR = 1.25  # a few power iterations underestimate the largest eigenvalue
# In a fixed order, the stale part of the direction acts undamped for up to an epoch of m steps. On sorted rows the
# linearised epoch is stable up to about η = 2 / (m L), for both methods.
_FIXED_ORDER_DIVISOR = 4
_UNMEASURED = 1.0  # sentinel for the smoothness in the state of a run with an explicit step size


class VarianceReducedMethod(Method):
    step_size: StepSize | None = None
    needs_finite_sum = True

    def __post_init__(self) -> None:
        if self.step_size is not None:
            check_step_size(self.step_size)

    def choose_batch_size(self, row_count: int | None, params: PyTree, is_linear: bool) -> int:
        # Up to about d rows, the stable step size grows with the batch size. An epoch should have 256 steps or more.
        return max(1, min(pytrees.count_elements(params), (row_count or 0) // 256, 64))


class VarianceReducedRule(UpdateRule):
    """The state is a named tuple with a `smoothness` field."""

    step_size: StepSize | None
    depends_on_data = True

    @property
    def derivative_order(self) -> int:  # type: ignore[override]
        return 2 if self.step_size is None else 1

    def resume(
        self, problem: Problem, params: PyTree, state: PyTree, has_new_data: chex.Array
    ) -> tuple[PyTree, PyTree]:
        def restart_run() -> tuple[PyTree, PyTree]:
            return self.init(problem, params)

        if not pytrees.have_same_types(state, jax.eval_shape(restart_run)[1]):
            return params, state
        needs_estimate = (state.smoothness == _UNMEASURED) & (self.step_size is None)
        return compute_if(has_new_data | needs_estimate, restart_run, (params, state))


def choose_step_size(
    step_size: StepSize | None, count: jax.Array, smoothness: jax.Array, fraction: float
) -> chex.Numeric:
    return fraction / smoothness if step_size is None else get_step_size(step_size, count)


def estimate_initial_smoothness(problem: Problem, params: PyTree, step_size: StepSize | None) -> jax.Array:
    """Returns the larger estimate before and after one descent step, since curvature may grow as the loss falls."""
    dtype = pytrees.get_real_dtype(params)
    if step_size is not None:
        return jnp.asarray(_UNMEASURED, dtype)
    problem, params = lax.stop_gradient((problem, params))
    sample = select_spaced_rows(problem.dataset.get_full_batch(), _SAMPLE_ROWS)

    def measure_and_descend(_: jax.Array, carry: PyTree) -> PyTree:
        params, max_smoothness = carry
        full_smoothness, batch_smoothness = _estimate_smoothness(problem, params)
        loss, gradient = problem.compute_loss_and_gradient(params, sample)

        def descend_by(size: jax.Array) -> PyTree:
            return pytrees.add_scaled(params, -size, gradient)

        def is_too_large(size: jax.Array) -> jax.Array:
            return ~(problem.compute_loss(descend_by(size), sample) <= loss) & (size > 0)

        size = lax.while_loop(
            is_too_large, lambda size: size / 2, jnp.where(full_smoothness > 0, 1 / full_smoothness, 1)
        )
        return descend_by(size), jnp.fmax(max_smoothness, batch_smoothness)

    max_smoothness = lax.fori_loop(0, 2, measure_and_descend, (params, jnp.zeros((), dtype)))[1]
    return _avoid_sentinel(jnp.where(max_smoothness > 0, max_smoothness, 1))


def _avoid_sentinel(smoothness: jax.Array) -> jax.Array:
    return jnp.where(smoothness == _UNMEASURED, _UNMEASURED + jnp.finfo(smoothness.dtype).eps, smoothness)


def update_smoothness(problem: Problem, params: PyTree, previous: jax.Array, epoch: jax.Array) -> jax.Array:
    """Re-estimates the smoothness after epochs 1, 2, 4, 8 and so on. It never falls, so the step size never grows."""
    problem, params = lax.stop_gradient((problem, params))

    def update_estimate(current: jax.Array) -> jax.Array:
        return _avoid_sentinel(jnp.fmax(current, _estimate_smoothness(problem, params)[1]))

    return control.update_if(epoch & (epoch - 1) == 0, update_estimate, previous)


def _estimate_smoothness(problem: Problem, params: PyTree) -> tuple[jax.Array, jax.Array]:
    """Returns L, from a sample, and L + L_max/b, from every row. In a fixed order the second is at least m L / 4."""
    summands = problem.summands
    batching = problem.dataset.batching
    full_batch = problem.dataset.get_full_batch()
    full_smoothness = estimate_largest_curvature(
        summands, params, select_spaced_rows(full_batch, _SAMPLE_ROWS), _POWER_STEPS
    )
    if batching.is_full_batch:
        return full_smoothness, _SAFETY_FACTOR * estimate_largest_curvature(summands, params, full_batch, _POWER_STEPS)
    row_smoothness = summands.compute_row_smoothness(params, full_batch.rows).astype(full_smoothness.dtype)
    if batching.is_scaled:
        scales = batching.compute_scales(jnp.arange(batching.row_count, dtype=jnp.int32)[None])[0]
        row_smoothness *= scales.astype(full_smoothness.dtype)
    batch_size = batching.batch_size
    epoch_steps = jnp.asarray(batching.epoch_steps, full_smoothness.dtype)
    last_batch_size = jnp.asarray(
        (batching.real_count - 1) % batch_size + 1 if batching.has_short_batch else batch_size, full_smoothness.dtype
    )
    if batching.sampler.is_well_mixed:  # 1/b is averaged over the steps of an epoch
        max_row_smoothness = row_smoothness.max()
        inverse_size_sum = (epoch_steps - 1) / batch_size + 1 / last_batch_size
        return full_smoothness, full_smoothness + max_row_smoothness * inverse_size_sum / epoch_steps
    full_bound = _SAFETY_FACTOR * estimate_largest_curvature(summands, params, full_batch, _POWER_STEPS)
    return full_smoothness, jnp.maximum(
        full_bound + row_smoothness.max() / last_batch_size, epoch_steps * full_bound / _FIXED_ORDER_DIVISOR
    )
