"""Checks whether projecting after each step of an optax optimiser converges to the constrained minimiser.

That requires the step and the projection to use the same metric. For a `Box`, no parameter's step may depend on the
sign of another's gradient. For a `Ball`, the step must also be parallel to the gradient. optax does not expose its
metric, so the optimiser is run on synthetic gradients and its updates are inspected.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sgdjax._jax import debugging
from sgdjax._jax.compilation import run_compiled
from sgdjax._jax.staging import Staged, replace_tracers, stage
from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree
from sgdjax.objectives.terms import PenaltyTerms
from sgdjax.stochastic.methods.optimizer import Optimizer, stores_separate_answer

_UPDATE_COUNT = 8  # nonzero updates per scenario, enough to fill the optimiser's moment estimates
_MAX_STEPS = 4096  # some steps produce a zero update, as in MultiSteps
_LATE_STEP = 720_720  # a multiple of every period up to 16
_GRADIENT_SCALES = (1e-3, 1.0, 1e3, 1e6)  # clipping affects only large gradients
_MIN_AXIS_LENGTH = 4  # with fewer elements, the direction of an update cannot be measured
_MAX_MIXING_SINE = 1e-3
_MAX_ROTATION_SINE = 2e-2  # allows for half-precision momentum
# Updates that grow by _MAX_GROWTH_RATIO within _LONG_UPDATE_COUNT updates are considered unbounded.
_LONG_UPDATE_COUNT = 64
_MAX_GROWTH_RATIO = 1e6
_FAULT_MESSAGES = (
    "its steps mix the parameters",
    "its steps are not parallel to the gradient",
    "its steps grow without limit while a parameter is held",
)


def check_constraint_support(optimizer: Optimizer, state: PyTree, penalty: PenaltyTerms, params: PyTree) -> None:
    if penalty.is_smooth:
        return
    name = "L1 or ElasticNet" if penalty.l1 is not None else "Box" if penalty.radius is None else "Ball"
    name = name if penalty.custom is None else "Prox, or a penalty of your own,"
    if penalty.l1 is not None or penalty.custom is not None:
        reason = "optax does not reveal the scale of its steps"
    elif stores_separate_answer(state):
        reason = "the optimiser keeps its answer where the constraint cannot reach it"
    else:
        faults = _probe_optimizer(
            optimizer, _find_constrained_leaves(penalty, params), params, penalty.radius is not None
        )
        if not faults.any():
            return
        reason = _FAULT_MESSAGES[faults.argmax()]
    raise ValueError(
        f"{name} after this optax optimiser, with or without Lazy, would settle at the wrong point, "
        f"because {reason}. Use {'Auto, ' * (penalty.custom is None)}SAGA, SVRG or SGD. "
        "If the optimiser freezes some leaves, leave them out with Penalized's mask."
    )


def _find_constrained_leaves(penalty: PenaltyTerms, params: PyTree) -> PyTree:
    """Returns, for each leaf, whether the constraint covers any of its elements."""
    if pytrees.is_traced((penalty.lower, penalty.upper, penalty.in_ball)):
        return jax.tree.map(lambda _: True, params)
    if penalty.radius is not None:
        return jax.tree.map(lambda inside: bool(np.any(inside)), penalty.in_ball)
    return jax.tree.map(lambda a, b: bool(np.isfinite(a).any() or np.isfinite(b).any()), penalty.lower, penalty.upper)


def _probe_optimizer(optimizer: Optimizer, constrained: PyTree, params: PyTree, is_ball: bool) -> np.ndarray:
    def enlarge_shape(x: jax.Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(tuple(max(n, _MIN_AXIS_LENGTH) for n in x.shape or (1,)), x.dtype)

    def stage_trials(shapes: PyTree) -> Staged:
        return stage(functools.partial(_run_early_and_late_trials, optimizer, shapes, constrained, is_ball))

    try:
        trial = stage_trials(jax.tree.map(enlarge_shape, params))
    except (TypeError, ValueError):  # the optimiser holds arrays shaped like the parameters
        trial = stage_trials(pytrees.get_shapes(params))
    with jax.core.eval_context(), debugging.disable_checks():
        return np.asarray(run_compiled(Staged.__call__, replace_tracers(trial)))


def _run_early_and_late_trials(optimizer: Optimizer, shapes: PyTree, constrained: PyTree, is_ball: bool) -> jax.Array:
    """Some optimisers, such as RAdam, switch update rule after a number of steps."""
    run_trial = functools.partial(_run_trial, optimizer, shapes, constrained, is_ball)
    return lax.map(run_trial, np.array([0, _LATE_STEP], np.int32)).any(0)


def _run_trial(
    optimizer: Optimizer, shapes: PyTree, constrained: PyTree, is_ball: bool, step_offset: jax.Array
) -> jax.Array:
    """Returns a flag for each of `_FAULT_MESSAGES`, with `step_offset` added to the optimiser's counters."""

    def advance_counter(x: jax.Array) -> jax.Array:
        is_counter = x.shape == () and jnp.issubdtype(x.dtype, jnp.signedinteger)
        return x + step_offset.astype(x.dtype) if is_counter else x

    def draw_uniform(seed: int) -> jax.Array:
        return jax.random.uniform(jax.random.key(seed), covered.shape, dtype, 0.5, 2)

    # At a late step a schedule may have reached 0, so that no nonzero update ever occurs.
    max_steps = jnp.where(step_offset > 0, 2 * _LONG_UPDATE_COUNT, _MAX_STEPS)
    covered = pytrees.ravel(jax.tree.map(lambda x, flag: jnp.full(x.shape, flag), shapes, constrained)) > 0
    dtype = pytrees.get_real_dtype(shapes)
    start = draw_uniform(0)
    base_gradient = draw_uniform(1) * jnp.where(draw_uniform(2) > 1.25, 1, -1)
    phase = draw_uniform(3)
    subset = covered & (jnp.arange(len(covered)) % 3 == 0)

    def run_scenario(scenario: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        """Returns the last update and the sum of all updates.

        `final_signs` multiplies the last gradient. If `is_pinned`, the parameters stay at `start`.
        """
        scale, final_signs, is_pinned, max_updates = scenario

        def run_step(carry: PyTree) -> PyTree:
            step_count, update_count, x, state, _, total_update = carry
            modulation = jnp.where(is_pinned, 1, 1 + jnp.sin(phase * step_count.astype(dtype)) / 2)
            gradient = scale * base_gradient * modulation * jnp.where(update_count == _UPDATE_COUNT, final_signs, 1)

            def compute_loss(w: PyTree) -> jax.Array:
                quadratic_term = jnp.abs(scale) * (1 + jnp.sum((pytrees.ravel(w) - x) ** 2) / 2)
                return quadratic_term + gradient @ (pytrees.ravel(w) - x)

            params = pytrees.unravel(x, shapes)
            params, state, update = optimizer.apply_step(
                params, state, compute_loss(params), pytrees.unravel(gradient, shapes), compute_loss
            )
            flat_update = pytrees.ravel(update)
            x = jnp.where(is_pinned, x, pytrees.ravel(params))
            return (
                step_count + 1,
                update_count + jnp.any(flat_update != 0),
                x,
                state,
                flat_update,
                total_update + flat_update,
            )

        state = jax.tree.map(advance_counter, optimizer.create_state(pytrees.unravel(start, shapes)))
        initial_carry = jnp.int32(0), jnp.int32(0), start, state, 0 * start, 0 * start
        return lax.while_loop(
            lambda carry: (carry[0] < max_steps) & (carry[1] <= max_updates), run_step, initial_carry
        )[-2:]

    # Scenario 0 is the baseline, and 1 and 2 flip complementary subsets of its last gradient. The rest are pinned:
    # 3 and 4 differ only in length, and for a Ball pairs of opposite gradients follow. The difference within a pair
    # cancels any term that the optimiser adds to the gradient, such as weight decay or noise.
    pinned_scales = [1.0, 1.0, *(sign * scale for scale in _GRADIENT_SCALES for sign in (1, -1) if is_ball)]
    flipped = jnp.stack([subset & False, subset, covered & ~subset, *[subset & False] * len(pinned_scales)])
    scales = np.array([1, 1, 1, *pinned_scales], dtype)
    scenario_indices = np.arange(3 + len(pinned_scales))
    signs = jnp.where(flipped, -1, 1).astype(dtype)
    update_limits = np.where(scenario_indices == 4, _LONG_UPDATE_COUNT, _UPDATE_COUNT)
    last_update, total_update = lax.map(run_scenario, (scales, signs, scenario_indices >= 3, update_limits))

    def has_mixing(scenario_index: int) -> jax.Array:
        unflipped_updates = (
            jax.tree.leaves(pytrees.unravel(jnp.where(flipped[scenario_index], 0, last_update[i]), shapes))
            for i in (0, scenario_index)
        )
        return jnp.any(
            jnp.stack([_compute_sine(a, b) > _MAX_MIXING_SINE for a, b in zip(*unflipped_updates, strict=True)])
        )

    is_rotated = [
        _compute_sine(covered * base_gradient, covered * (total_update[i] - total_update[i + 1])) > _MAX_ROTATION_SINE
        for i in range(5, len(total_update), 2)
    ]
    is_unbounded = pytrees.norm(last_update[4]) > _MAX_GROWTH_RATIO * pytrees.norm(last_update[3])
    return jnp.stack([has_mixing(1) | has_mixing(2), jnp.any(jnp.array(is_rotated, bool)), is_unbounded])


def _compute_sine(a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns the sine of the angle between `a` and `b`, or NaN if either is 0."""
    a = a / pytrees.norm(a)
    b = b / pytrees.norm(b)
    return pytrees.norm(b - jnp.sum(a * b) * a)
