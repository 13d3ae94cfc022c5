"""Lets a run advance past its frequent callbacks, since each return to the host costs many small steps.

The callbacks then get results whose fields are computed lazily. A small answer is stored for each entry. For any other
field the run is replayed up to the entry, which is bitwise reproducible, and lookahead is disabled from then on.
"""

import bisect
import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sgdjax._jax.compilation import run_compiled
from sgdjax._jax.staging import find_staged
from sgdjax._jax.tuning import is_on_cpu
from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree
from sgdjax.runs.config import RunConfig
from sgdjax.runs.recording import HistoryLog
from sgdjax.runs.result_builder import ResultBuilder
from sgdjax.state.parameters import Model
from sgdjax.state.results import Result, Status
from sgdjax.state.run_state import State
from sgdjax.stochastic.data_providers import RunSnapshot

MAX_ENTRIES = 128
_MAX_SECONDS = 0.002  # bounds the delay of a callback, which may read the time
_MAX_ANSWER_LEAVES = 8
_MAX_ANSWER_BYTES = 2**13

Entry = tuple[int, int, int]  # the step, the index of the record, and the index of the entry in the segment


def can_replay(run: RunConfig) -> bool:
    """Only a CPU repeats a run bit for bit. The scatter of a GPU adds in a varying order."""
    return is_on_cpu(run) and not any(staged.has_callback or staged.code.jaxpr.effects for staged in find_staged(run))


def with_answer_recording(run: RunConfig, state: State, is_enabled: Sequence[bool]) -> RunConfig:
    """Returns a run whose records also store the answer where `is_enabled` is true, if the answer is small."""
    model = state.params, state.model_state
    is_small = len(jax.tree.leaves(model)) <= _MAX_ANSWER_LEAVES and pytrees.count_bytes(model) <= _MAX_ANSWER_BYTES
    pairs = zip(run.recorders, is_enabled, strict=True)
    return replace(
        run, recorders=tuple(replace(recorder, records_answers=is_small and flag) for recorder, flag in pairs)
    )


def choose_entry_limit(entry_count: int, seconds: float) -> int:
    """Returns the entry limit of the next segment, given the entry count and the duration of the last one."""
    return max(int(entry_count * _MAX_SECONDS / seconds), 1)


def _unstack_leaves(leaves: list[jax.Array]) -> list[tuple[jax.Array, ...]]:
    return [jnp.unstack(x) for x in leaves]


def _create_answer_reader(answers: Model) -> Callable[[int], Model]:
    """Returns a function that selects one of a segment's answers. Its first call unstacks all of them."""
    leaves, structure = jax.tree.flatten(answers)
    columns = functools.cache(lambda: run_compiled(_unstack_leaves, leaves))
    return lambda index: jax.tree.unflatten(structure, [column[index] for column in columns()])


class SegmentEntries:
    """The entries of the segment from `previous` to `current`, for its callbacks.

    replay(snapshot, step) advances the run from a snapshot towards a step. build_result(snapshot) returns a `Result`.
    """

    def __init__(
        self,
        previous: RunSnapshot,
        current: RunSnapshot,
        logs: Sequence[HistoryLog],
        builder: ResultBuilder,
        replay: Callable[[RunSnapshot, int], RunSnapshot],
        build_result: Callable[[RunSnapshot], Result],
    ) -> None:
        self._replayed = previous
        self._current = current
        self._builder = builder
        self._replay = replay
        self._build_result = build_result
        self._readers = [
            None if answers is None else _create_answer_reader(answers) for answers in current.recorded_answers
        ]
        parts = zip(logs, previous.entry_counts, current.entry_counts, strict=True)
        self._records = [
            (log, old_count, log.get_history(new_count).step[old_count:].tolist())
            for log, old_count, new_count in parts
        ]

    def iterate_entries(self, record_indices: Iterable[int]) -> Iterable[tuple[int, Iterable[Entry]]]:
        """Groups the entries of the records with these indices by step."""
        entries = sorted((step, i, index) for i in record_indices for index, step in enumerate(self._records[i][2]))
        return itertools.groupby(entries, operator.itemgetter(0))

    def get_snapshot(self, step: int) -> RunSnapshot:
        """Steps must be requested in increasing order."""
        if step == self._current.step:
            return self._current
        while self._replayed.step < step or self._replayed.answer is None:
            self._replayed = self._replay(self._replayed, step)
        return self._replayed

    def _get_history_at(self, step: int) -> PyTree:
        return self._builder.unflatten_histories(
            [log.get_history(old_count + bisect.bisect(new_steps, step)) for log, old_count, new_steps in self._records]
        )

    def invoke_callback(self, entry: Entry, callback: Callable[[Result], object]) -> None:
        step, record_index, index = entry
        if step == self._current.step:
            callback(self._build_result(self._current))
            return
        read_answer = self._readers[record_index]
        sources = LazyFields(
            history=lambda: self._get_history_at(step),
            params=None if read_answer is None else lambda: self._builder.layout.merge(*read_answer(index)),
            result=lambda: self._build_result(self.get_snapshot(step)),
        )
        lazy_result = LazyResult.from_sources(sources, self._builder.columns)
        reference = weakref.ref(lazy_result)
        try:
            callback(lazy_result)
        finally:
            del lazy_result
            # If the callback kept a reference, compute all fields before the run advances.
            if isinstance(retained := reference(), LazyResult):
                retained.complete()


class LazyFields(NamedTuple):
    """The functions that compute the parts of a `LazyResult`."""

    history: Callable[[], PyTree]
    params: Callable[[], PyTree] | None
    result: Callable[[], Result]


class LazyResult(Result):
    """The `Result` at an entry that the run has already passed. Its fields are computed when first read."""

    _sources: LazyFields

    @classmethod
    def from_sources(cls, sources: LazyFields, columns: tuple[str, ...] | None) -> "LazyResult":
        lazy_result = object.__new__(cls)
        lazy_result.__dict__.update(_sources=sources, status=Status.COMPLETED, columns=columns)
        return lazy_result

    def __new__(cls, *fields: Any, **named_fields: Any) -> Any:
        return Result(*fields, **named_fields)  # for dataclasses.replace

    def __getattr__(self, name: str) -> Any:
        """Python calls this only for a field that has not been computed yet."""
        if name == "history" or (name == "params" and self._sources.params is not None):
            self.__dict__[name] = getattr(self._sources, name)()
        elif name in ("params", "state"):
            self.complete()
        else:
            raise AttributeError(name)
        return self.__dict__[name]

    @property
    def model_state(self) -> PyTree:  # type: ignore[override]
        return self.complete().model_state

    def complete(self) -> Result:
        """Computes all fields, releases the run, and returns the equivalent plain `Result`."""
        if "_result" not in self.__dict__:
            result = self.__dict__.pop("_sources").result()
            self.__dict__.update(vars(result), _result=result)
        return self.__dict__["_result"]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ([self.complete()], 0)


jax.tree_util.register_pytree_node(
    LazyResult, lambda lazy_result: ([lazy_result.complete()], None), lambda _, children: children[0]
)
