"""The results, exceptions and warnings of a run."""

import enum
from typing import Any

import chex
import jax
import numpy as np

from sgdjax.base.pytrees import PyTree, count_elements, is_traced
from sgdjax.base.values import static, value
from sgdjax.state import naming
from sgdjax.state.run_state import BestModel, State, find_best_models


class Status(enum.IntEnum):
    """Why a run ended. Under jit or vmap it is an integer array that compares equal to these."""

    COMPLETED = 0
    """The budget is exhausted."""
    CONVERGED = 1
    """An optimality test held."""
    STALLED = 2
    """Progress ceased, but no optimality test held."""
    DIVERGED = 3
    """Values became non-finite, or the run ended with a far higher loss than it began."""
    STOPPED = 4
    """`StopWhen`, a stopping rule of your own or a callback ended the run."""

    def __str__(self) -> str:
        return self.name


RUNNING = np.int32(Status.COMPLETED)  # the status of a run in progress


@value
class History:
    """The entries that a `Record` made during one call, along the first axis of every field.

    Under jit the length is fixed beforehand. Entries that a run never reached have step -1 and NaN.
    """

    step: chex.Array
    """The number of steps taken."""
    passes: chex.Array
    """The number of rows read, divided by N."""
    batch_loss: chex.Array
    """The mean loss of the rows since the previous entry, each taken before its step, plus the penalty now."""
    values: PyTree = None
    """What `Record.fn` returned."""
    aux: PyTree = None
    """The mean of a `BatchLoss`'s aux since the previous entry, with each batch weighted by its size."""
    metric: PyTree = None
    """The score that `Plateau` watches, or a tuple for several. It is NaN unless the entry ends an epoch or the run."""


@value
class Result:
    """What `minimize` and `resume` return."""

    params: PyTree
    """The solution, in the structure and dtypes of the start. An eager `Auto` keeps NumPy float64 as it is."""
    status: Any
    """The `Status`, which says why the run ended."""
    history: Any
    """The `History`. Given a list or a dict of records, it is a list or a dict of histories."""
    state: State
    """The state that `resume` continues from."""
    model_state: PyTree = None
    """The state of a `BatchLoss`, to go with `params`."""
    columns: tuple[str, ...] | None = static(default=None)
    """The names of the columns of a `Linear` model's X, which are empty unless it was a DataFrame."""

    def _get_recorded_loss(self) -> str | None:
        """Returns the formatted loss of `params` if the history holds it, which is the case only for `Auto`."""
        if self.state.method_name != "Auto" or find_best_models((self.state.stop, self.state.retained)):
            return None
        history = jax.tree.leaves(self.history, is_leaf=lambda node: isinstance(node, History))[0]
        losses = np.asarray(history.batch_loss)[np.asarray(history.step) == int(self.state.step)]
        return f"{losses[-1]:.6g}" if len(losses) and not np.isnan(losses[-1]) else None

    def __repr__(self) -> str:
        if is_traced(self) or not hasattr(self.state.step, "shape"):
            return f"Result(params={self.params}, status={self.status})"
        if np.ndim(self.status):
            codes, counts = np.unique(self.status, return_counts=True)
            summary = ", ".join(f"{count} {Status(code).name}" for code, count in zip(codes, counts, strict=True))
            return f"Result of {np.size(self.status)} runs: {summary}"
        step_count = int(self.state.step)
        batching = self.state.batching
        lines = [f"Result: {Status(int(self.status)).name} after {step_count:,} steps of {self.state.method_name}"]
        lines[0] += f", batch size {batching.batch_size}"
        if (loss := vars(self).get("_loss") or self._get_recorded_loss()) is not None:  # see runs/result_builder.py
            lines.append(f"  loss: {loss}")
        if isinstance(best := self.state.stop, BestModel) and best.age > 0 and np.isfinite(best.score):
            lines.append(f"  The answer is from Plateau's best check. Later checks: {int(best.age):,}.")
        if (element_count := count_elements(self.state.params)) > naming.MAX_TABLE_ROWS:
            return "\n".join([*lines, f"  params: {element_count:,} numbers"])
        trained_leaves = self.state.layout.select_trained(jax.tree.leaves(self.params))
        elements = [x for leaf in trained_leaves for x in np.ravel(leaf).tolist()]
        rows = list(zip(naming.list_parameter_names(self.state.params, self.columns), elements, strict=True))
        return "\n".join([*lines, *naming.format_table((), rows)])


class DivergenceError(ArithmeticError):
    """An eager run diverged. The attribute `result` is a `Result` that holds the last good state."""

    def __init__(self, message: str, result: Result | None = None) -> None:
        super().__init__(message)
        self.result = result


class ConvergenceWarning(UserWarning):
    """`Auto` ended without its optimality test holding, or another method ended clearly worse than it began."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped an eager run. The attribute `result` is a `Result` with the work so far, ready for `resume`."""

    result: Result
