"""Checks that a resumed state matches the problem and the method."""

import zlib

import jax
import numpy as np

from sgdjax._jax.compilation import get_program
from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree
from sgdjax.data.sources import Source
from sgdjax.runs.config import RunConfig
from sgdjax.runs.method import Method
from sgdjax.state import serialization
from sgdjax.state.parameters import promote_to_float32
from sgdjax.state.run_state import State

_MAX_FIELD_LENGTH = 56  # so that the fields fit in `State.metadata`
_RESUME_HINT = (
    "Pass resume the arguments that created the state, or start a new run with minimize(loss, result.params, ...)."
)


def _describe_run(source: Source, method: Method, params: PyTree) -> dict[str, object]:
    batching = source.batching
    sampler = batching.sampler
    shapes = [leaf.shape for leaf in jax.tree.leaves(params)]
    return {
        "data": f"{batching.row_count} rows" if batching.row_count is not None else "Draws or a Stream",
        "method": method.name[:_MAX_FIELD_LENGTH],
        "batch size": batching.batch_size,
        "sampler": sampler.label[:_MAX_FIELD_LENGTH],
        "parameter shapes": f"{pytrees.count_elements(params)} numbers, checksum {zlib.crc32(repr(shapes).encode())}",
    }


def create_metadata(source: Source, method: Method, params: PyTree) -> np.ndarray:
    return serialization.encode_metadata(list(_describe_run(source, method, params).values()))


def check_metadata(state: State, source: Source, method: Method) -> None:
    current = _describe_run(source, method, state.params)
    if pytrees.is_traced(state.metadata):  # only the static fields of the state can be read
        stored: dict[str, object] = dict(current, method=state.method_name[:_MAX_FIELD_LENGTH])
        if state.batching.row_count != source.batching.row_count:
            stored["data"] = f"{state.batching.row_count} rows"
    else:
        stored = dict(zip(current, serialization.decode_metadata(state.metadata)[1], strict=True))
    for name, current_value in current.items():
        if str(stored[name])[:_MAX_FIELD_LENGTH] != str(current_value)[:_MAX_FIELD_LENGTH]:
            raise ValueError(
                f"This state was made with {name}: {stored[name]}, but is resumed with {name}: {current_value}. "
                f"{_RESUME_HINT}"
            )


def _create_method_states(run: RunConfig, state: State) -> tuple[PyTree, PyTree]:
    """Returns the method's state for a new run, and for the resumed run."""
    new_state = run.rule.init(run.problem, promote_to_float32(state.params))[1]
    return new_state, run.rule.resume(run.problem, state.params, state.method, np.False_)[1]


def check_method_state(run: RunConfig, state: State) -> None:
    if not pytrees.have_same_types(*get_program(_create_method_states, run, state).run.eval_shape(run, state)):
        raise ValueError(
            "state.method does not match the method: it was created by another optimiser, or with another penalty, "
            f"precision or matrix format. {_RESUME_HINT}"
        )
