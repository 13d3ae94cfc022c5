"""The base class of methods, and the rule that runs one from its `update`: w ← prox(w − step size · direction)."""

import dataclasses
import functools
from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
import optax
from jax import lax

from sgdjax._jax import call_counter, debugging
from sgdjax._jax.compilation import run_compiled
from sgdjax._jax.staging import Staged, replace_tracers, stage
from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree
from sgdjax.base.values import Value, value
from sgdjax.data.batches import Batch
from sgdjax.data.batching import Batching, OpenBatching
from sgdjax.data.randomness import KeyUse, derive_key
from sgdjax.objectives.problem import Problem
from sgdjax.objectives.summands import LossOutput, Summands
from sgdjax.objectives.terms import PenaltyTerms
from sgdjax.runs.update_rule import StepInput, UpdateRule

# For `check_fixed_point`.
_TRIAL_STEPS = 64  # the directions are averaged over this many steps
_MAX_TRIALS = 64
_DIRECTION_TOLERANCE = 0.05  # on the relative distance from the mean direction to the gradient
_MIXING_TOLERANCE = 1e-3  # on the relative change in the direction when other components of the gradient change sign

# Indices into `LossOutput.gradient_counts`.
_BATCH_COUNTER = 0
_FULL_COUNTER = 1


@dataclasses.dataclass(frozen=True)
class Step:
    """The inputs of `Method.update` for one step.

    Gradients are means over the batch. They include any `L2` penalty, unless the method `estimates_gradient`.
    """

    count: jax.Array
    """The number of steps taken before this one."""
    loss: jax.Array
    """The batch's mean loss at the current parameters, without the penalty."""
    gradient: PyTree
    """The batch's gradient at the current parameters."""
    gradient_at: Callable[[PyTree], PyTree]
    """The function that gives the same batch's gradient at other parameters."""
    full_gradient: Callable[[PyTree], PyTree]
    """The function that gives the gradient of all rows. It costs a pass, and needs the data in memory."""
    prox: Callable[[PyTree, PyTree], PyTree]
    """The penalty's proximal step, prox(params, step_size), for a method that keeps a second sequence of points."""
    batching: Batching | OpenBatching
    batch: Batch
    seed: jax.Array
    summands: "Summands | _ConstantGradient | None" = None
    params: PyTree = None

    def compute_loss(self, params: PyTree) -> jax.Array:
        """Returns the same batch's mean loss at other parameters, without the penalty, as for a line search."""
        assert self.summands is not None
        return self.summands.compute_batch_loss(pytrees.cast_like(params, self.params), self.batch)

    def compute_example_gradients(self) -> tuple[PyTree, jax.Array]:
        """Returns the gradient of each row's loss along a leading axis, without the penalty, and each row's weight.

        The weighted sum is the batch's gradient. A row that pads a short batch has the weight 0.
        """
        assert self.summands is not None
        gradients = self.summands.compute_row_gradients(self.params, self.batch.rows)
        return gradients, self.batch.get_weights(self.loss.dtype)

    @property
    def epoch_steps(self) -> int:
        """The number of steps in an epoch. `Draws` and a `Stream` have none."""
        if self.batching.epoch_steps is None:
            raise ValueError(
                "step.epoch_steps is unknown for Draws and a Stream. Define the period as a field of your method."
            )
        return self.batching.epoch_steps

    @property
    def indices(self) -> jax.Array:
        """The indices of the batch's rows, for data in memory. A short batch is padded with N, which `.at` ignores."""
        if self.batch.indices is None:
            raise ValueError("step.indices needs the data in memory, and not Draws, a Stream or a large memory map.")
        weights = self.batch.row_weights
        if weights is None:
            return self.batch.indices
        return jnp.where(weights > 0, self.batch.indices, self.batching.row_count or 0)

    @property
    def key(self) -> chex.PRNGKey:
        """A random key that is fresh at each step, and unrelated to the choice of rows."""
        return derive_key(self.seed, KeyUse.METHOD, self.count)


@value
class ProximalRule(UpdateRule):
    method: "Method"

    counts_gradients = True

    def init(self, problem: Problem, params: PyTree) -> tuple[PyTree, PyTree]:
        return params, pytrees.remove_weak_types(self.method.init(params))

    def step(
        self, problem: Problem, params: PyTree, state: PyTree, step_input: StepInput
    ) -> tuple[PyTree, PyTree, LossOutput]:
        summands = problem.summands
        penalty = problem.penalty
        batch = step_input.batch
        ridge = PenaltyTerms(l2=None if self.method.estimates_gradient else penalty.l2)
        output, gradient = summands.compute_output_and_gradient(params, batch)

        def create_gradient_function(get_batch: Callable[[], Batch], counter_index: int) -> Callable[[PyTree], PyTree]:
            def compute_gradient(point: PyTree) -> PyTree:
                loss, loss_gradient = problem.compute_loss_and_gradient(pytrees.cast_like(point, params), get_batch())
                call_counter.mark_call(counter_index, loss)
                return ridge.add_l2_gradient(point, loss_gradient)

            return compute_gradient

        def prox(params: PyTree, step_size: PyTree) -> PyTree:
            if not penalty.is_separable and not (jax.tree_util.all_leaves([step_size]) and jnp.ndim(step_size) == 0):
                raise ValueError(
                    "Ball, Prox and custom penalties need one step size, "
                    f"but {self.method.name} has one for each parameter. Use L1, L2 or Box, or another method."
                )
            return (penalty if self.method.estimates_gradient else penalty.without_l2()).prox(params, step_size)

        step = Step(
            count=step_input.step,
            loss=output.loss,
            gradient=ridge.add_l2_gradient(params, gradient),
            gradient_at=create_gradient_function(lambda: batch, _BATCH_COUNTER),
            full_gradient=create_gradient_function(lambda: problem.dataset.get_full_batch(), _FULL_COUNTER),
            prox=prox,
            batching=problem.source.batching,
            batch=batch,
            seed=step_input.key,
            summands=summands,
            params=params,
        )
        update = functools.partial(call_update, self.method, params, state, step)
        (direction, step_size, state), counts = (
            call_counter.call_and_count(update) if self.counts_gradients else (update(), None)
        )
        output = output._replace(gradient_counts=counts)
        return prox(take_descent_step(params, direction, step_size), step_size), state, output

    def get_answer(self, problem: Problem, params: PyTree, state: PyTree) -> PyTree:
        answer = self.method.answer(params, state)
        return params if answer is params else problem.penalty.project(pytrees.cast_like(answer, params))

    def is_finite(self, params: PyTree, state: PyTree) -> jax.Array:
        return is_state_finite(state, self.method.init(jax.tree.map(jnp.ones_like, params)))


def is_state_finite(state: PyTree, initial_state: PyTree) -> jax.Array:
    """Checks only the leaves that are finite in `initial_state`, since infinity is a valid best value so far."""
    pairs = zip(jax.tree.leaves(state), jax.tree.leaves(pytrees.remove_weak_types(initial_state)), strict=True)
    flags = [pytrees.is_all_finite(current) | ~pytrees.is_all_finite(initial) for current, initial in pairs]
    return jnp.all(jnp.array(flags, bool))


def take_descent_step(params: PyTree, direction: PyTree, step_size: PyTree) -> PyTree:
    return jax.tree.map(
        lambda w, d, s: pytrees.add_scaled(w, -s, d), params, direction, jax.tree.broadcast(step_size, params)
    )


def call_update(method: "Method", params: PyTree, state: PyTree, step: Step) -> tuple[PyTree, PyTree, PyTree]:
    result = method.update(params, state, step)
    if not isinstance(result, tuple) or len(result) != 3 or not pytrees.have_same_shapes(result[0], params):
        raise TypeError(
            f"{method.name}.update must return (direction, step_size, state), with a direction shaped like params."
        )
    try:
        step_sizes = jax.tree.broadcast(result[1], params)
        jax.tree.map(lambda step_size, w: jnp.broadcast_to(step_size, w.shape), step_sizes, params)
    except (TypeError, ValueError):
        raise TypeError(
            f"{method.name}.update must return a step size that is one number, or a pytree shaped like params, "
            f"not {result[1]!r}. To follow a schedule, call it with step.count."
        ) from None
    return result[0], result[1], pytrees.validate_carry(f"{method.name}.update", result[2], state)


class Method(Value):
    """The base class of methods. A subclass declares its settings as fields, and defines `update`.

    The library takes the step w ← prox(w − step_size · direction), so penalties and constraints always apply.
    The parameters have the caller's structure, in float32 at least and with None for each untrained leaf.

    >>> class SignDescent(sgdjax.extend.Method):
    ...     step_size: float
    ...     def update(self, params, state, step):
    ...         return jax.tree.map(jnp.sign, step.gradient), self.step_size, state
    >>> y = jnp.array([1.0, 2.0, 30.0])
    >>> fit = sgdjax.minimize(lambda w, y: (w - y) ** 2, 0.0, y, SignDescent(0.01), key=jax.random.key(0), epochs=500)
    >>> round(float(fit.params), 1)  # the median
    2.0
    """

    estimates_gradient = False
    """Set this to True to declare that the direction is an estimate of the gradient, as in SGD or SVRG.

    `L2` is then applied in the proximal step instead of the gradients. Otherwise the method is first tested on a
    constant gradient, and any other penalty is rejected if the run would converge to the wrong point.
    """

    def init(self, params: PyTree) -> PyTree:
        """Returns the state before the first step: any pytree of arrays. The default is empty."""
        return ()

    def update(self, params: PyTree, state: PyTree, step: Step) -> tuple[PyTree, PyTree, PyTree]:
        """Returns `(direction, step_size, state)`. The step size is a number, or one for each parameter."""
        raise NotImplementedError(f"{type(self).__name__} must define update(self, params, state, step).")

    def answer(self, params: PyTree, state: PyTree) -> PyTree:
        """Returns the parameters that results, records and stopping rules see. The default is the iterate."""
        return params

    @property
    def name(self) -> str:
        """The name stored in a saved state. If you rename the class, override it so that old states still resume."""
        return type(self).__name__

    # The built-in methods that need more than `update` override what follows.

    is_full_batch_method = False  # whether it takes only full passes, so that a stream can be its finite sum
    needs_key = True  # false if the key hardly affects the answer
    allows_no_budget = False  # whether a stopping rule can replace the budget

    @property
    def supports_padding(self) -> bool:
        """Whether N may be traced. A user's `update` is guaranteed Python numbers."""
        return type(self).update is Method.update

    @property
    def default_epochs(self) -> int | None:
        """The budget if the caller passes none, or None if a budget is required."""
        return None

    @property
    def needs_finite_sum(self) -> bool:
        """Whether it takes full passes over rows that each have a fixed loss."""
        return False

    def choose_batch_size(self, row_count: int | None, params: PyTree, is_linear: bool) -> int:
        return 1

    def prepare(self, problem: Problem, params: PyTree) -> UpdateRule:
        """Stages the functions that the method holds, and raises for a problem that it cannot solve."""
        if not self.estimates_gradient:
            check_fixed_point(self, params, problem)
        return ProximalRule(self)


def check_unweighted_sampler(method: Method, problem: Problem) -> None:
    if problem.source.batching.sampler.row_probabilities is not None:
        raise ValueError(
            f"{method.name} minimises the plain mean of the rows, which this sampler does not. Pass the weights with "
            "the data, as in (X, y, weights), or use SGD, SVRG or optax."
        )


def check_fixed_point(method: "Method", params: PyTree, problem: Problem) -> None:
    """Tests the method on a constant gradient, and raises if it would miss the minimiser with this penalty.

    For a `Box`, no component of the direction may depend on the sign of another component of the gradient.
    For any other proximal step, the direction must tend to the gradient.
    """
    penalty = problem.penalty
    name = method.name
    if penalty.is_smooth:
        return
    probe = stage(functools.partial(_probe_direction, method, problem.source.batching), params)
    if pytrees.is_traced(probe) and (penalty.l1 is not None or not penalty.is_separable):
        raise ValueError(
            f"{name} has traced fields, so its compatibility with L1, Ball or Prox cannot be tested. "
            "If an eager call accepts these values, set estimates_gradient = True."
        )
    with jax.core.eval_context(), debugging.disable_checks():
        tends_to_gradient, mixes_params = map(
            bool, run_compiled(Staged.__call__, replace_tracers(probe), replace_tracers(params))
        )
    if not tends_to_gradient and (penalty.l1 is not None or not penalty.is_separable):
        raise ValueError(
            f"L1, Ball or Prox after {name} would settle at the wrong point, because its direction does not "
            "tend to a constant gradient. Move any scaling from the direction into the step size. If the direction "
            "is a noisy estimate of the gradient, set estimates_gradient = True."
        )
    if mixes_params and not tends_to_gradient:
        raise ValueError(
            f"Box after {name} would settle at the wrong point, because its direction mixes the parameters. "
            "Use a method with a step size for each parameter, or a change of variables such as exp."
        )


@dataclasses.dataclass(frozen=True)
class _ConstantGradient:
    """Stands in for the summands in `_probe_direction`: each row's loss is 1 + gradient · (w − origin)."""

    gradient: PyTree
    origin: PyTree

    def compute_batch_loss(self, params: PyTree, batch: Batch) -> jax.Array:
        return 1 + pytrees.dot(self.gradient, optax.tree.sub(params, self.origin))

    def compute_row_gradients(self, params: PyTree, rows: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (len(rows), *leaf.shape)), self.gradient)


def _probe_direction(
    method: "Method", batching: Batching | OpenBatching, params: PyTree
) -> tuple[jax.Array, jax.Array]:
    """Whether the direction tends to a constant gradient, and whether it mixes the parameters."""
    flat_params = pytrees.ravel(params)
    indices = jnp.arange(flat_params.size)
    loss = jnp.ones((), flat_params.dtype)
    flat_gradient = (3 + jnp.sin(indices)).astype(flat_params.dtype)
    row_indices = jnp.zeros(batching.batch_size, jnp.int32)
    batch = Batch(row_indices, None, row_indices)

    def compute_update(
        count: jax.Array, params: PyTree, state: PyTree, flat_gradient: jax.Array
    ) -> tuple[PyTree, PyTree, PyTree]:
        gradient = pytrees.unravel(flat_gradient, params)

        def get_gradient(_: PyTree) -> PyTree:
            return gradient

        seed = jnp.zeros(2, jnp.uint32)
        step = Step(
            count,
            loss,
            gradient,
            get_gradient,
            get_gradient,
            lambda w, _: w,
            batching,
            batch,
            seed,
            _ConstantGradient(gradient, params),
            params,
        )
        return call_update(method, params, state, step)

    def take_step(count: jax.Array, carry: PyTree) -> PyTree:
        params, state, mean = carry
        direction, step_size, state = compute_update(count, params, state, flat_gradient)
        return take_descent_step(params, direction, step_size), state, mean + pytrees.ravel(direction) / _TRIAL_STEPS

    def run_trial(carry: PyTree) -> PyTree:
        first_step, params, state, _ = carry
        params, state, mean = lax.fori_loop(
            first_step, first_step + _TRIAL_STEPS, take_step, (params, state, 0 * flat_gradient)
        )
        return (
            first_step + _TRIAL_STEPS,
            params,
            state,
            pytrees.norm(mean - flat_gradient) > _DIRECTION_TOLERANCE * pytrees.norm(flat_gradient),
        )

    def needs_trial(carry: PyTree) -> jax.Array:
        count, _, _, differs = carry
        return differs & (count < _TRIAL_STEPS * _MAX_TRIALS)

    start = jnp.int32(0), params, pytrees.remove_weak_types(method.init(params)), jnp.bool_(True)
    count, last_params, last_state, differs = lax.while_loop(needs_trial, run_trial, start)
    # Negate the odd components of the gradient, and compare the even components of the direction.
    is_negated = indices % 2 == 1
    baseline, perturbed = (
        jnp.where(is_negated, 0, pytrees.ravel(compute_update(count, last_params, last_state, sign * flat_gradient)[0]))
        for sign in (1, 1 - 2 * is_negated)
    )
    return ~differs, pytrees.norm(perturbed - baseline) > _MIXING_TOLERANCE * pytrees.norm(baseline)
