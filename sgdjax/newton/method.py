"""`Auto` as users choose it, and the rule by which a traced run calls the solver."""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp

from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree
from sgdjax.base.values import value
from sgdjax.newton.backend import JAX
from sgdjax.newton.implicit import attach_minimiser_derivatives
from sgdjax.newton.objective import FlatObjective
from sgdjax.newton.solver import Solver, SolverState
from sgdjax.objectives.problem import Problem
from sgdjax.objectives.summands import LossOutput
from sgdjax.runs.method import Method
from sgdjax.runs.update_rule import RunOutput, StepInput, UpdateRule
from sgdjax.state.parameters import promote_to_float32


class Auto(Method):
    """Finds a minimiser with nothing to tune, and never returns a point worse than its start.

    Each step, which is also an epoch, minimises the quadratic model g·s + s·H·s / 2 of Q within a trust region, and
    keeps the result only if the full loss falls. Without a budget it takes at most 2,000 steps. A `batch_size` only
    bounds the number of rows that are in memory side by side.

    An eager call computes in float64, and compiles only the loss and its derivatives.

    The run is CONVERGED only if a test holds at the point returned: the Hessian has no negative eigenvalue, Newton's
    step gains next to nothing, and the quadratic model is valid around it. Otherwise it warns, and names the cause.

    With very many rows it starts on growing samples. It reads a `Stream` or a large memory map in whole passes, of
    which the first counts as an epoch and already gives an answer within the sampling error.

    >>> t = jnp.linspace(0, 5, 20)
    >>> decay = sgdjax.LeastSquares(lambda w, t: w[0] * jnp.exp(-w[1] * t))
    >>> fit = sgdjax.minimize(decay, jnp.ones(2), (t, 300 * jnp.exp(-0.5 * t)), key=jax.random.key(0))
    >>> fit.status.name, [round(w, 2) for w in fit.params.tolist()]
    ('CONVERGED', [300.0, 0.5])
    """

    name = "Auto"
    default_epochs = 2000
    needs_finite_sum = True
    is_full_batch_method = True
    needs_key = False

    def choose_batch_size(self, row_count: int | None, params: PyTree, is_linear: bool) -> int:
        assert row_count is not None
        return row_count

    def prepare(self, problem: Problem, params: PyTree) -> "NewtonRule":
        if any(map(jnp.iscomplexobj, jax.tree.leaves(params))):
            raise TypeError("Auto needs real parameters. Split real and imaginary parts, or use SGD or optax.")
        if problem.penalty.custom is not None:
            raise ValueError(
                "Auto does not support Prox, or a penalty of your own. Use SAGA() or SVRG(), which need no step "
                "size, with a budget such as epochs=100."
            )
        return NewtonRule()


@value
class NewtonRule(UpdateRule):
    """All the work is at the end of an epoch. The loop's parameters are always the best point so far."""

    derivative_order = 2
    has_epochs = True
    can_end_run = True
    can_increase_loss = False

    def _create_solver(self, problem: Problem, params: PyTree) -> tuple[Solver, FlatObjective]:
        objective = FlatObjective.from_problem(problem, params, JAX)
        return Solver.from_objective(objective), objective

    def init(self, problem: Problem, params: PyTree) -> tuple[PyTree, PyTree]:
        solver, objective = self._create_solver(problem, params)
        with jax.default_matmul_precision("highest"):
            return params, pytrees.remove_weak_types(solver.create_state(objective, objective.pack(params)))

    def resume(
        self, problem: Problem, params: PyTree, state: SolverState, has_new_data: chex.Array
    ) -> tuple[PyTree, PyTree]:
        solver, objective = self._create_solver(problem, params)
        with jax.default_matmul_precision("highest"):
            state = solver.resume(objective, state, objective.pack(params))
        # The run goes on, so an earlier verdict must not mark it as one that has stopped.
        return params, pytrees.remove_weak_types(state._replace(test=state.test._replace(verdict=jnp.int32(0))))

    def step(
        self, problem: Problem, params: PyTree, state: SolverState, step_input: StepInput
    ) -> tuple[PyTree, PyTree, LossOutput]:
        return params, state, LossOutput(jnp.zeros((), problem.dtype))

    def end_epoch(
        self, problem: Problem, params: PyTree, state: SolverState, epoch: jax.Array, key: jax.Array
    ) -> tuple[PyTree, PyTree, chex.Numeric]:
        solver, objective = self._create_solver(problem, params)
        with jax.default_matmul_precision("highest"):
            state = solver.run_epoch(objective, state, key)
        return objective.loss.unpack(state.get_answer()[0]), state, state.status

    def report_progress(
        self, problem: Problem, state: SolverState, step: jax.Array, passes: jax.Array, loss: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        return state.total_passes.astype(passes.dtype), state.get_answer()[1].astype(loss.dtype)

    def is_finite(self, params: PyTree, state: PyTree) -> jax.Array:
        return jnp.bool_(True)  # a trial may be NaN, and the run must survive that

    def differentiate_run(
        self, problem: Problem, run_steps: Callable[[], RunOutput], run_without_derivative: Callable[[], RunOutput]
    ) -> RunOutput:
        """The answer has a minimiser's derivatives, whatever steps led to it."""
        answer, end, rest = run_without_derivative()
        params = promote_to_float32(answer.params)
        state = end.method
        solver, objective = self._create_solver(problem, params)
        objective = solver.globalization.get_objective(objective, state.region)
        x = attach_minimiser_derivatives(objective, objective.pack(params), state.curvature.hessian.scale)
        return answer._replace(params=problem.layout.cast_to_user_dtypes(objective.loss.unpack(x))), end, rest
