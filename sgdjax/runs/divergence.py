"""Divergence detection: non-finite values, a finite blow-up of the loss, and a smaller increase beyond noise."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from sgdjax._jax.control import compute_if
from sgdjax._jax.staging import find_staged
from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree
from sgdjax.data.arrays import count_rows
from sgdjax.data.batches import Batch, select_spaced_rows
from sgdjax.data.batching import Batching
from sgdjax.data.padding import PaddedBatching
from sgdjax.data.samplers import WithReplacement
from sgdjax.objectives.problem import Problem
from sgdjax.runs.config import LoopCounters, RunConfig, RunProgress
from sgdjax.state.parameters import promote_to_float32
from sgdjax.state.results import Status
from sgdjax.state.run_state import State

BLOW_UP_FACTOR = 100
_MAX_COPIED_BYTES = 2**22
_SCREENING_ROWS = 32
_NOISE_BATCHES = 16
_SAMPLE_ROWS = 1024
_MIN_RELATIVE_INCREASE = 1e-2  # relative to |Q(start)|
_MIN_SCALED_INCREASE = 1e-4  # relative to the scale of Q


def screen_for_divergence(
    problem: Problem, start: PyTree, end: PyTree, recent_loss: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns whether a small sample of rows suggests a blow-up, and whether it suggests any increase of the loss.

    The expensive comparisons run only if it does.
    """
    summands = problem.summands
    batching = problem.source.batching
    rows = select_spaced_rows(
        problem.source.get_sample(), _SCREENING_ROWS if summands.has_row_losses else batching.batch_size
    )
    mean = rows.mean if summands.has_row_losses else jnp.mean

    def compute_losses(params: PyTree) -> jax.Array:
        if summands.has_row_losses:
            return summands.compute_losses(params, rows.rows)
        return problem.compute_loss(params, rows)[None]

    def compute_std(values: jax.Array) -> jax.Array:
        return jnp.sqrt(mean((values - mean(values)) ** 2))

    losses = _evaluate_at_endpoints(compute_losses, start, end)
    start_loss, end_loss = map(mean, losses)
    row_count = losses.shape[1] if rows.real_row_count is None else rows.real_row_count.astype(losses.dtype)
    start_loss += problem.penalty.compute_value(start).astype(start_loss.dtype)
    increase = end_loss + problem.penalty.compute_value(end).astype(end_loss.dtype) - start_loss
    # The threshold is under half that of `has_increased`. An increase in one row is just over one standard error.
    batch_noise = 0 if batching.is_full_batch else compute_std(losses[0]) / batching.batch_size**0.5
    noise = jnp.maximum(batch_noise, compute_std(losses[1] - losses[0]) / row_count**0.5)
    min_increase = _MIN_SCALED_INCREASE if summands.has_row_losses else _MIN_RELATIVE_INCREASE
    may_have_increased = increase > noise + min_increase * jnp.abs(start_loss)
    may_have_blown_up = ~(jnp.maximum(end_loss, recent_loss) <= start_loss + 2 * jnp.abs(start_loss))
    return may_have_blown_up, may_have_increased


def _evaluate_at_endpoints(function: Callable[[PyTree], jax.Array], start: PyTree, end: PyTree) -> jax.Array:
    """`lax.map` compiles `function` only once but copies the parameters, so large parameters use two calls."""
    if pytrees.count_bytes(start) > _MAX_COPIED_BYTES:
        return jnp.stack([function(start), function(end)])
    return jax.lax.map(function, _stack_points(start, end))


def _stack_points(*points: PyTree) -> PyTree:
    return jax.tree.map(lambda *w: jnp.stack(w), *points)


class Comparison(NamedTuple):
    """Q at the `points` that `compare_losses` chooses, and the increase that noise can explain."""

    points: PyTree
    losses: jax.Array
    noise: jax.Array | float = 0.0

    def _compute_scale(self) -> jax.Array:
        """The larger of |Q| at the start and at zero, so that noise around an optimal start is not a blow-up."""
        at_start, _, at_zero, at_one = jnp.abs(self.losses)
        scale = jnp.maximum(at_start, jnp.where(jnp.isfinite(at_zero), at_zero, 0))
        return jnp.where(scale > 0, scale, at_one)

    def has_blown_up(self) -> jax.Array:
        return ~(self.losses[1] - self.losses[0] <= BLOW_UP_FACTOR * self._compute_scale())

    def has_increased(self) -> jax.Array:
        # A constant in the loss makes |Q| large, but not its variation.
        variation = jnp.max(jnp.abs(self.losses[2:] - self.losses[0]))
        min_increase = (
            _MIN_RELATIVE_INCREASE * jnp.fmin(jnp.abs(self.losses[0]), variation)
            + _MIN_SCALED_INCREASE * self._compute_scale()
        )
        return self.losses[1] - self.losses[0] > self.noise + min_increase


def compare_losses(problem: Problem, start: PyTree, end: PyTree, rows: Batch) -> Comparison:
    """Evaluates Q on `rows` at `start` and `end`, and at all zeros and all ones to estimate its scale."""
    references = [jax.tree.map(fill, start) for fill in (jnp.zeros_like, jnp.ones_like)]
    if any(staged.has_callback for staged in find_staged(problem.summands)):  # it may raise far from the start
        references = [jax.tree.map(lambda w, factor=factor: factor * w, start) for factor in (0.5, 2)]
    points = _stack_points(start, end, *references)

    def compute_objective(params: PyTree) -> jax.Array:
        return problem.compute_loss(params, rows) + problem.penalty.compute_value(params).astype(problem.dtype)

    return Comparison(points, jax.lax.map(compute_objective, points))


def compare_with_noise(problem: Problem, start: PyTree, end: PyTree) -> Comparison:
    sample = select_spaced_rows(problem.source.get_sample(), max(_SAMPLE_ROWS, problem.source.batching.batch_size))
    at_start, at_end = jax.lax.map(lambda w: _estimate_batch_loss_iqr(problem, w), _stack_points(start, end))
    # The range at `end` grows when the loss increases, so it gets a lower weight.
    return compare_losses(problem, start, end, sample)._replace(noise=2 * at_start + at_end / 2)


def _estimate_batch_loss_iqr(problem: Problem, params: PyTree) -> jax.Array:
    """The interquartile range of the loss of one batch."""
    batching = problem.source.batching
    sample = problem.source.get_sample()
    if isinstance(batching, PaddedBatching):
        rows = sample.rows
        random_batching = cast(Batching, replace(batching, sampler=WithReplacement()))
    else:
        rows = (sample if sample.row_weights is None else select_spaced_rows(sample, _SAMPLE_ROWS)).rows
        random_batching = Batching(count_rows(rows), batching.batch_size, WithReplacement())

    def compute_batch_loss(step: jax.Array) -> jax.Array:
        indices = random_batching.draw_indices(jnp.zeros(2, jnp.uint32), step, 1)[0][0]
        batch = Batch(rows if batching.is_full_batch else jax.tree.map(lambda x: pytrees.take(x, indices), rows))
        return problem.with_step(step).compute_loss(params, batch)

    losses = jnp.sort(jax.lax.map(compute_batch_loss, jnp.arange(_NOISE_BATCHES, dtype=jnp.int32)))
    return losses[-1 - _NOISE_BATCHES // 4] - losses[_NOISE_BATCHES // 4]


class DivergenceFlags(NamedTuple):
    is_finite: ArrayLike = True
    may_have_blown_up: ArrayLike = False  # a finite blow-up, which `compare_iterate` must confirm
    may_have_increased: ArrayLike = False  # estimated from a small sample of rows


def compute_divergence_flags(run: RunConfig, progress: RunProgress, counters: LoopCounters) -> DivergenceFlags:
    run, (state, status, histories) = lax.stop_gradient((run, progress))
    is_finite = pytrees.is_all_finite((state.params, run.get_answer(state).params)) & (status != Status.DIVERGED)
    is_finite &= run.rule.is_finite(state.params, state.method)
    if not run.rule.can_increase_loss:
        return DivergenceFlags(is_finite)
    recorded_loss = histories[0].batch_loss[jnp.maximum(counters.entry_counts[0] - 1, 0)]
    has_unrecorded_steps = state.step > state.loss_start_step
    recent_loss = jnp.where(
        has_unrecorded_steps, state.sums[0].compute_means(state.step, run.problem.source)[0], recorded_loss
    )
    problem = run.get_problem_at(state.model_state, state.key)
    may_have_blown_up, may_have_increased = screen_for_divergence(
        problem,
        promote_to_float32(state.start),
        run.get_answer_params(state),
        jnp.where(jnp.isnan(recent_loss), -jnp.inf, recent_loss),
    )
    # A penalty whose value is unknown may legitimately increase the loss.
    return DivergenceFlags(
        is_finite, may_have_blown_up & (state.step > 0), may_have_increased & problem.penalty.has_value
    )


def has_diverged(run: RunConfig, progress: RunProgress, counters: LoopCounters) -> jax.Array:
    """The complete divergence test, for a traced run."""
    is_finite, may_have_blown_up, _ = compute_divergence_flags(run, progress, counters)
    if may_have_blown_up is False:
        return jnp.logical_not(is_finite)

    def has_blown_up() -> jax.Array:
        return compare_iterate(run, progress.state).has_blown_up()

    return jnp.logical_not(is_finite) | compute_if(
        jnp.logical_and(is_finite, may_have_blown_up), has_blown_up, jnp.bool_(False)
    )


def compare_iterate(run: RunConfig, state: State) -> Comparison:
    run, state = lax.stop_gradient((run, state))
    problem = run.get_problem_at(state.model_state, state.key)
    start = promote_to_float32(state.start)
    comparison = compare_losses(problem, start, run.get_answer_params(state), problem.source.get_sample())
    if run.rule.skips_nonfinite_batches:  # some rows are then expected to have no finite loss
        return comparison._replace(losses=jnp.where(jnp.isfinite(comparison.losses[:2]).all(), comparison.losses, 0))
    return comparison


def compare_answer(run: RunConfig, state: State) -> Comparison:
    problem = run.get_problem_at(state.model_state, state.key)
    return compare_with_noise(
        problem, promote_to_float32(state.start), promote_to_float32(run.get_answer(state).params)
    )


def evaluate_without_jit(run: RunConfig, state: State) -> None:
    """Computes the gradient of the next batch and of all rows op by op, so that debug_nans can locate a NaN."""
    source = run.problem.source
    problem = run.problem.with_context(state.model_state, state.key, state.step)
    with jax.disable_jit():
        for batch in (source.fetch_block(state.key, state.step, 1, run.context)(0), source.get_sample()):
            problem.compute_loss_and_gradient(promote_to_float32(state.params), batch)


def format_increase_message(comparison: Comparison) -> str:
    before, after = np.asarray(comparison.losses)[:2]
    return (
        f"The run ended worse than it began: the loss rose from {before:.6g} to {after:.6g}, beyond its noise. "
        "The step size may be too large, or the columns may need standardising. "
        "Or the optimiser may ascend: optax's scale_by_... transformations "
        "do so without a learning rate, masked does on the leaves it leaves out, and polyak_sgd does once the loss "
        "is below its f_min."
    )


def format_divergence_message(
    location: str, flags: DivergenceFlags, detected_step: int, last_good_step: int, remedy: str
) -> str:
    if flags.is_finite:
        cause = f"it ended over {BLOW_UP_FACTOR} times worse than it began"
    else:
        cause = f"values were no longer finite by step {detected_step:,}"
    start_hint = (
        "Check that the loss and its gradient are finite at the starting parameters, for every row: "
        "the usual causes are a log or square root of 0, and class labels that do not start at 0."
    )
    result_hint = f"This error's .result holds the last good state, from step {last_good_step:,}."
    sentences = [
        f"The run diverged {location}: {cause}.",
        start_hint if last_good_step == 0 else "",
        remedy,
        result_hint,
    ]
    return " ".join(filter(None, sentences))
