"""The public `AutoSGD` class, and the checks of its arguments."""

import jax
import jax.numpy as jnp
import numpy as np

from sgdjax.base.pytrees import PyTree, is_traced
from sgdjax.objectives.problem import Problem
from sgdjax.runs.method import Method
from sgdjax.runs.update_rule import UpdateRule
from sgdjax.state.settings import broadcast_setting
from sgdjax.stochastic.methods.auto_sgd.rule import AutoSgdRule

_DEFAULT_BATCH_SIZE = 128
_MIN_BATCH_SIZE = 16
_MIN_EPOCH_STEPS = 8


class AutoSGD(Method):
    """Trains or fine-tunes a network on minibatches, with no step size or schedule to choose.

    It runs Adam in the eigenbasis of each weight matrix's gradient covariances, and adapts the step size η of each
    leaf: w ← w·exp(−s·η·weight_decay) − s·η·direction, where s is `step_scale`. The answer is an average of recent
    iterates, and statistics in the model state are averaged with it. Nothing depends on the budget, so the run may stop
    at any step. After a non-finite loss it returns to the average, with shorter steps. A table that the loss reads by
    row costs only the rows read.

    It needs a budget or a stopping rule. The default batch size is 128, or less for under 1,024 rows.

    Args:
        step_scale: A factor on the step sizes: a number, or a prefix of the parameters. 0 freezes a leaf.
        weight_decay: Decoupled weight decay, as in AdamW: a number, or a prefix of the parameters.

    >>> x = np.linspace(-2, 2, 200)
    >>> loss = lambda w, row: (jnp.tanh(row[0] * w[0] + w[1]) @ w[2] - row[1]) ** 2
    >>> start = list(np.random.default_rng(0).normal(0, 0.5, (3, 16)))
    >>> fit = sgdjax.minimize(loss, start, (x, np.sin(2 * x)), sgdjax.AutoSGD(), key=jax.random.key(0), steps=9000)
    >>> bool(sgdjax.evaluate(loss, fit.params, (x, np.sin(2 * x))) < 1e-3)
    True
    """

    step_scale: PyTree = 1.0
    weight_decay: PyTree = 0.0

    name = "AutoSGD"
    allows_no_budget = True

    def choose_batch_size(self, row_count: int | None, params: PyTree, is_linear: bool) -> int:
        if row_count is None:
            return _DEFAULT_BATCH_SIZE
        return min(row_count, _DEFAULT_BATCH_SIZE, max(row_count // _MIN_EPOCH_STEPS, _MIN_BATCH_SIZE))

    def prepare(self, problem: Problem, params: PyTree) -> UpdateRule:
        if any(map(jnp.iscomplexobj, jax.tree.leaves(params))):
            raise TypeError("AutoSGD needs real parameters. Split real and imaginary parts, or use SGD or optax.")
        if problem.penalty.l1 is not None or not problem.penalty.is_separable:
            raise ValueError("AutoSGD takes L2 and Box, but not L1, Ball or Prox. Use SGD, SAGA or SVRG for those.")
        return AutoSgdRule(
            tuple(sorted(problem.summands.embedding_tables)),
            _stack_setting("step_scale", self.step_scale, problem, params, 1.0),
            _stack_setting("weight_decay", self.weight_decay, problem, params, 0.0),
        )


def _stack_setting(name: str, setting: PyTree, problem: Problem, params: PyTree, default: float) -> PyTree:
    """Returns a vector with the value of `setting` for each trained leaf."""
    values = jax.tree.leaves(broadcast_setting(name, setting, problem.layout, params, default))
    if any(value.ndim for value in values):
        raise ValueError(f"{name} takes one number for each leaf or subtree of params, not an array.")
    if is_traced(values):
        return jnp.array(values, float)
    vector = np.array(values, float)
    if not np.all(np.isfinite(vector) & (vector >= 0)):
        raise ValueError(f"{name} must be finite and at least 0, not {setting!r}.")
    return vector
