"""Methods that wrap another method."""

import operator
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from sgdjax.base import pytrees
from sgdjax.base.checks import validate_integer
from sgdjax.base.pytrees import PyTree, cast_like, is_all_finite
from sgdjax.base.summation import CompensatedSum
from sgdjax.base.values import static, value
from sgdjax.data.randomness import KeyUse, derive_key
from sgdjax.objectives.problem import Problem
from sgdjax.objectives.summands import LossOutput
from sgdjax.runs.method import Method
from sgdjax.runs.update_rule import StepInput, UpdateRule
from sgdjax.state.parameters import promote_to_float32
from sgdjax.stochastic.methods.from_optax import MethodLike, as_method


class Wrapper(Method):
    method: MethodLike
    label = ""

    def __post_init__(self) -> None:
        if as_method(self.method).default_epochs is not None:
            raise ValueError(f"{type(self).__name__} cannot wrap Auto, which chooses its own answer. Use Auto alone.")

    @property
    def name(self) -> str:
        return f"{self.label}({as_method(self.method).name})"

    @property
    def needs_finite_sum(self) -> bool:
        return as_method(self.method).needs_finite_sum

    @property
    def supports_padding(self) -> bool:
        return as_method(self.method).supports_padding

    def choose_batch_size(self, row_count: int | None, params: PyTree, is_linear: bool) -> int:
        return as_method(self.method).choose_batch_size(row_count, params, is_linear)

    def prepare_inner(self, problem: Problem, params: PyTree) -> UpdateRule:
        return as_method(self.method).prepare(problem, params)


def _forward_to_inner(name: str) -> Any:
    return property(operator.attrgetter(f"inner.{name}"))


class WrappingRule(UpdateRule):
    """The state is a pair: the inner rule's state and the wrapper's."""

    inner: UpdateRule

    has_epochs = _forward_to_inner("has_epochs")
    derivative_order = _forward_to_inner("derivative_order")
    depends_on_data = _forward_to_inner("depends_on_data")
    is_averaging = _forward_to_inner("is_averaging")
    counts_gradients = _forward_to_inner("counts_gradients")
    skips_nonfinite_batches = _forward_to_inner("skips_nonfinite_batches")
    min_refresh_period = _forward_to_inner("min_refresh_period")
    divergence_remedy = _forward_to_inner("divergence_remedy")

    def get_next_refresh(self, step: jax.Array) -> jax.Array:
        return self.inner.get_next_refresh(step)

    def refresh(self, state: PyTree) -> PyTree:
        return self.inner.refresh(state[0]), state[1]

    def get_averaging_weight(self, step: jax.Array) -> chex.Numeric:
        return self.inner.get_averaging_weight(step)

    def resume(
        self, problem: Problem, params: PyTree, state: PyTree, has_new_data: chex.Array
    ) -> tuple[PyTree, PyTree]:
        new_params, inner_state = self.inner.resume(problem, promote_to_float32(params), state[0], has_new_data)
        return cast_like(new_params, params), (inner_state, state[1])

    def end_epoch(
        self, problem: Problem, params: PyTree, state: PyTree, epoch: jax.Array, key: jax.Array
    ) -> tuple[PyTree, PyTree, chex.Numeric]:
        new_params, inner_state, status = self.inner.end_epoch(
            problem, promote_to_float32(params), state[0], epoch, key
        )
        return cast_like(new_params, params), (inner_state, state[1]), status

    def report_progress(
        self, problem: Problem, state: PyTree, step: jax.Array, passes: jax.Array, loss: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        return self.inner.report_progress(problem, state[0], step, passes, loss)

    def is_finite(self, params: PyTree, state: PyTree) -> jax.Array:
        return self.inner.is_finite(promote_to_float32(params), state[0]) & is_all_finite(state[1])


class Averaged(Wrapper):
    """Polyak–Ruppert averaging: runs a method, and returns the mean of its iterates w_k for k > `start_step`.

    The mean is not fed back into the updates. Statistics in the model state, such as those of BatchNorm, are averaged
    with the same weights.

    Args:
        method: Any method but `Auto`, or an optax optimiser.
        start_step: The number of initial steps to exclude. Until then the result is the iterate itself.

    >>> y = jnp.array([1.0, 2.0, 3.0, 6.0])
    >>> method = sgdjax.Averaged(sgdjax.SGD(0.5), start_step=100)
    >>> fit = sgdjax.minimize(lambda w, y: (w - y) ** 2 / 2, 0.0, y, method, key=jax.random.key(0), epochs=500)
    >>> round(float(fit.params), 2)
    3.0
    """

    start_step: chex.Numeric = 0
    label = "Averaged"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not pytrees.is_traced(self.start_step):
            validate_integer("start_step", self.start_step, 0)

    def prepare(self, problem: Problem, params: PyTree) -> UpdateRule:
        return AveragingRule(self.prepare_inner(problem, params), jnp.asarray(self.start_step, jnp.int32))


@value
class AveragingRule(WrappingRule):
    inner: UpdateRule
    start_step: jax.Array

    is_averaging = True

    def get_averaging_weight(self, step: jax.Array) -> chex.Numeric:
        return 1 / jnp.maximum(step + 1 - self.start_step, 1).astype(float)

    def init(self, problem: Problem, params: PyTree) -> tuple[PyTree, PyTree]:
        inner_params, inner_state = self.inner.init(problem, params)
        return inner_params, (inner_state, CompensatedSum.from_value(params))

    def step(
        self, problem: Problem, params: PyTree, state: PyTree, step_input: StepInput
    ) -> tuple[PyTree, PyTree, LossOutput]:
        params, inner_state, output = self.inner.step(problem, params, state[0], step_input)
        iterate = self.inner.get_answer(problem, params, inner_state)
        mean = state[1]
        iterate_count = step_input.step + 1 - self.start_step
        change = jax.tree.map(lambda w, u: (w - u) / jnp.maximum(iterate_count, 1).astype(w.dtype), iterate, mean.total)
        mean = optax.tree.where(iterate_count > 1, mean.add(change), CompensatedSum.from_value(iterate))
        return params, (inner_state, mean), output

    def get_answer(self, problem: Problem, params: PyTree, state: PyTree) -> PyTree:
        return problem.penalty.project(state[1].total)  # earlier iterates may have had another constraint


class StochasticRounding(Wrapper):
    """Runs a method with half-precision parameters kept in their own dtype, and rounds each update at random.

    A value x between the neighbours lo and hi becomes hi with probability (x − lo) / (hi − lo). That is unbiased, so
    updates too small to survive rounding to nearest still count on average. Wider dtypes are not rounded.

    Args:
        method: Any method but `Auto`, or an optax optimiser.

    >>> method = sgdjax.StochasticRounding(sgdjax.SGD(2.0**-9))
    >>> fit = sgdjax.minimize(lambda w, _: -w, jnp.bfloat16(1), jnp.zeros(1), method, key=jax.random.key(0), steps=256)
    >>> bool(1.3 < fit.params < 1.7)
    True
    """

    label = "StochasticRounding"

    def prepare(self, problem: Problem, params: PyTree) -> UpdateRule:
        return RoundingRule(self.prepare_inner(problem, params), problem.layout.dtypes)


@value
class RoundingRule(WrappingRule):
    inner: UpdateRule
    dtypes: tuple[np.dtype, ...] = static()

    def init(self, problem: Problem, params: PyTree) -> tuple[PyTree, PyTree]:
        params, state = self.inner.init(problem, params)
        leaves, structure = jax.tree.flatten(params)
        return jax.tree.unflatten(structure, map(jnp.astype, leaves, self.dtypes)), (state, ())

    def step(
        self, problem: Problem, params: PyTree, state: PyTree, step_input: StepInput
    ) -> tuple[PyTree, PyTree, LossOutput]:
        unrounded, state, output = self.inner.step(problem, promote_to_float32(params), state[0], step_input)
        leaves, structure = jax.tree.flatten(unrounded)
        key = derive_key(step_input.key, KeyUse.ROUNDING, step_input.step)
        keys = [jax.random.fold_in(key, leaf_index) for leaf_index in range(len(leaves))]
        return jax.tree.unflatten(structure, map(_round_stochastically, leaves, self.dtypes, keys)), (state, ()), output

    def get_answer(self, problem: Problem, params: PyTree, state: PyTree) -> PyTree:
        return self.inner.get_answer(problem, promote_to_float32(params), state[0])


def _round_stochastically(x: jax.Array, dtype: np.dtype, key: jax.Array) -> jax.Array:
    if x.dtype == dtype:
        return x
    detached = lax.stop_gradient(x)
    # The barrier stops XLA from cancelling the two casts.
    nearest = lax.optimization_barrier(detached.astype(dtype))
    near = nearest.astype(x.dtype)
    far = jnp.nextafter(nearest, jnp.where(detached > near, jnp.inf, -jnp.inf).astype(dtype)).astype(x.dtype)
    uniform = jax.random.uniform(key, x.shape, x.dtype)
    rounded = jnp.where(uniform * jnp.abs(far - near) < jnp.abs(detached - near), far, near)
    return (rounded + (x - detached)).astype(dtype)  # the derivative is 1, that of the expected value
