"""Builds the `Result` of a run, including a run that an error or Ctrl-C has ended.

The history holds the losses of earlier iterates, so the final loss needs its own pass and compilation. It is computed
when the result is first printed, unless deferring it would keep a large dataset alive.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import cast

import jax
from jax.typing import ArrayLike

from sgdjax._jax import debugging
from sgdjax._jax.compilation import run_compiled
from sgdjax._jax.meshes import shard_like
from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree
from sgdjax.base.values import StaticArgument
from sgdjax.data.batches import select_spaced_rows
from sgdjax.data.batching import Batching, OpenBatching
from sgdjax.data.datasets import Dataset
from sgdjax.data.sharding import spans_processes
from sgdjax.objectives.problem import Problem
from sgdjax.runs.config import RunConfig
from sgdjax.state.parameters import Layout, Model, get_user_state, promote_to_float32
from sgdjax.state.results import DivergenceError, History, Interrupted, Result
from sgdjax.state.run_state import State

WARNING_STACK_LEVEL = 4  # the number of frames from a driver's warning to the user's call
_MAX_RETAINED_BYTES = 2**24
_MIN_EPOCHS_FOR_FULL_PASS = 32  # after this many epochs, one more pass without gradients is negligible
_SAMPLE_ROWS = 1024


@dataclasses.dataclass(frozen=True)
class ResultBuilder:
    """The parts of a `Result` that are not passed to the compiled run."""

    layout: Layout  # includes the untrained leaves, which are returned unchanged
    batching: Batching | OpenBatching
    start: PyTree  # the result gets the same sharding
    unflatten_histories: Callable[[Sequence[History]], PyTree]
    columns: tuple[str, ...] | None
    is_padded: bool  # whether the run's dataset has more rows than the caller's

    def build(self, answer: Model, state: State, status: ArrayLike, histories: Sequence[History]) -> Result:
        params, iterate = (jax.tree.map(shard_like, tree, self.start) for tree in (answer.params, state.params))
        state = state.resize_rows(cast(Batching, self.batching).row_count) if self.is_padded else state
        state = replace(state, params=iterate, layout=self.layout, batching=self.batching)
        return Result(
            self.layout.merge(params, answer.state),
            status,
            self.unflatten_histories(histories),
            state,
            get_user_state(answer.state),
            self.columns,
        )


class _DeferredLoss:
    """The formatted final loss, computed on the first conversion to a str. It is pickled as a str."""

    def __init__(self, problem: Problem, answer: Model, key: jax.Array, is_sampled: bool) -> None:
        self._arguments: tuple | None = problem, answer, key, StaticArgument(is_sampled)
        self._uses_x64 = jax.enable_x64.value
        self._text = " (estimated from a sample of the rows)" if is_sampled else ""

    def __str__(self) -> str:
        if self._arguments is not None:
            with debugging.disable_checks(), jax.enable_x64(self._uses_x64):
                loss = run_compiled(_compute_loss, *self._arguments)
            self._text = f"{float(loss):.6g}{self._text}"
            self._arguments = None
        return self._text

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (str(self),)


def _compute_loss(problem: Problem, answer: Model, key: jax.Array, is_sampled: StaticArgument) -> jax.Array:
    problem = problem.with_context(answer.state, key, 0)
    params = promote_to_float32(answer.params)
    rows = problem.source.get_sample()
    if is_sampled.value:
        rows = select_spaced_rows(rows, max(_SAMPLE_ROWS, problem.source.batching.batch_size))
    return problem.compute_loss(params, rows) + problem.penalty.compute_value(params)


def _is_large(problem: Problem) -> bool:
    """Also true for rows on several hosts, since one host cannot compute their loss alone."""
    arrays = [leaf for leaf in jax.tree.leaves(problem) if hasattr(leaf, "dtype")]
    return pytrees.count_bytes(arrays) > _MAX_RETAINED_BYTES or spans_processes(arrays)


def attach_deferred_loss(
    result: Result, run: RunConfig, answer: Model, step_count: int, is_sample: bool = False
) -> None:
    """`step_count` is the number of steps of this call. `is_sample` means that the dataset is a sample of a stream."""
    problem = run.problem
    source = problem.source
    is_sampled = is_sample or not isinstance(source, Dataset)
    if isinstance(source, Dataset) and source.batching.row_count > _SAMPLE_ROWS and _is_large(problem):
        is_sampled |= step_count < _MIN_EPOCHS_FOR_FULL_PASS * source.batching.epoch_steps
    vars(result)["_loss"] = _DeferredLoss(problem, answer, result.state.key, is_sampled)


def attach_known_loss(result: Result, loss: float) -> None:
    vars(result)["_loss"] = f"{loss:.6g}"


def release_large_data(result: Result, run: RunConfig) -> None:
    if _is_large(run.problem):
        vars(result)["_loss"] = str(vars(result)["_loss"])


@contextlib.contextmanager
def attach_partial_result(get_result: Callable[[], Result | None]) -> Iterator[None]:
    """Sets the attribute `result` on any error, unless `get_result` returns None because no work would be lost."""
    try:
        yield
    except KeyboardInterrupt:
        if (result := get_result()) is None:
            raise
        interrupt = Interrupted(f"Stopped at step {int(result.state.step):,}. Resume from this error's .result.state.")
        interrupt.result = result
        raise interrupt from None
    except Exception as error:  # from a callback, a stream or the loss
        if not isinstance(error, DivergenceError) and (result := get_result()) is not None:
            error.result = result  # type: ignore[attr-defined]
            error.add_note(f"This error's .result holds the run so far, at step {int(result.state.step):,}.")
        raise
