"""The initial state of a call: the user's parameters, or the state of an earlier call."""

from dataclasses import replace
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree
from sgdjax.base.summation import CompensatedSum
from sgdjax.base.values import value
from sgdjax.data.streams.window import Cursor
from sgdjax.runs.config import RunConfig
from sgdjax.runs.stopping import EpochEnd
from sgdjax.state import serialization
from sgdjax.state.parameters import Model, promote_to_float32
from sgdjax.state.run_state import RecentSums, RetainedBest, State, find_best_models, is_best_model


@value
class NewRun:
    model: Model
    key: jax.Array
    metadata: chex.Array
    cursor: Cursor | None
    method_name: str
    is_new = True

    def create_first_state(self, run: RunConfig) -> State:
        feasible = run.problem.penalty.project(self.model.params)
        params, method = run.rule.init(run.problem, feasible)
        stop = () if run.stop is None else run.stop.create_state(Model(feasible, self.model.state))
        state = replace(
            self.create_host_state(run, params),
            method=method,
            stop=stop,
            metadata=_add_data_checksum(run, self.metadata),
        )
        return jax.tree.map(lambda leaf: leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf), state)

    def create_host_state(self, run: RunConfig, params: PyTree) -> State:
        """The part of `create_first_state` that needs no compilation."""
        problem = run.problem
        (loss, start_step, aux, padding), *other_sums = [_create_zero_sums(run, np.int32(0))] * len(run.recorders)
        state = State(
            step=np.int32(0),  # type: ignore[arg-type]
            params=params,
            start=params,
            method=None,
            stop=(),
            key=self.key,
            loss_sum=loss,
            loss_start_step=start_step,
            model_state=self.model.state,
            aux_sum=aux,
            cursor=self.cursor,
            metadata=self.metadata,  # type: ignore[arg-type]
            layout=problem.layout,
            batching=None,  # type: ignore[arg-type]
            method_name=self.method_name,
            other_sums=tuple(other_sums),
            padding_sum=padding,
        )
        return _add_optional_fields(run, state)


@value
class ResumedRun:
    state: State
    is_new = False

    @property
    def model(self) -> Model:
        return Model(self.state.params, self.state.model_state)

    def create_first_state(self, run: RunConfig) -> State:
        """Updates the parts of the state that depend on the problem, which may have changed."""
        problem = run.problem
        state = self.state
        old_metadata = serialization.with_current_version(state.metadata)
        metadata = _add_data_checksum(run, old_metadata)
        has_new_data = serialization.has_checksum(state.metadata) & jnp.any(metadata != old_metadata)
        params, method = run.rule.resume(problem, state.params, state.method, has_new_data)
        params = pytrees.cast_like(problem.make_feasible(promote_to_float32(params)), params)
        return resume_stop_state(run, replace(self.create_host_state(run, params), method=method, metadata=metadata))

    def create_host_state(self, run: RunConfig, params: PyTree) -> State:
        """The part of `create_first_state` that needs no compilation."""
        state = self.state
        recorder_count = len(run.recorders)
        zero_sums = _create_zero_sums(run, state.step)
        sums = [*state.sums, *[zero_sums] * recorder_count][:recorder_count]
        metadata = serialization.with_current_version(state.metadata)
        return _add_optional_fields(run, replace(state, params=params, metadata=metadata).with_sums(sums))


InitialState = NewRun | ResumedRun


def create_first_state(run: RunConfig, initial_state: InitialState) -> State:
    """Omits `start` for a new run, because it equals `params` and XLA would copy the arrays twice."""
    state = initial_state.create_first_state(run)
    return replace(state, start=None) if initial_state.is_new else state


def create_stop_state(run: RunConfig, state: State) -> State:
    assert run.stop is not None
    return replace(state, stop=run.stop.create_state(Model(state.params, state.model_state)))


def resume_stop_state(run: RunConfig, state: State) -> State:
    """Updates the stopping rule's state. For a stream, which must be read again, `StreamProvider` does so instead."""
    state = _with_stop_state(run, state)
    if run.stop is None or not run.problem.source.ends_epochs:
        return state

    def create_epoch_end(model: Model, _: jax.Array) -> EpochEnd:
        return EpochEnd(state.step, model, state.key, lax.stop_gradient(run.get_problem_at(model.state, state.key)))

    return replace(state, stop=run.stop.resume(state.stop, run.problem.make_feasible, create_epoch_end))


def _with_stop_state(run: RunConfig, state: State) -> State:
    """Adapts the state to this run's stopping rule. Each old best model goes to a `Plateau`, or else is retained."""
    stop = () if run.stop is None else run.stop.create_state(Model(promote_to_float32(state.params), state.model_state))
    if pytrees.have_same_shapes(stop, state.stop):  # an eager run of Auto has a higher precision than a traced one
        state = replace(state, stop=pytrees.cast_floats_like(state.stop, stop))
    unassigned = list(state.retained)
    if pytrees.have_same_types(stop, state.stop):
        stop = state.stop
    else:
        unassigned = [RetainedBest(best, state.step) for best in find_best_models(state.stop)] + unassigned
        stop = jax.tree.map(
            lambda node: unassigned.pop(0).best if is_best_model(node) and unassigned else node,
            stop,
            is_leaf=is_best_model,
        )

    def project(entry: RetainedBest) -> RetainedBest:
        model = entry.best.model
        feasible = model._replace(params=run.problem.make_feasible(model.params))
        return entry._replace(best=entry.best._replace(model=feasible))

    return replace(state, stop=stop, retained=tuple(map(project, unassigned)))


def _add_optional_fields(run: RunConfig, state: State) -> State:
    """Creates the fields that the method needs, unless a resumed state has them."""
    if run.rule.is_averaging and state.mean_model_state is None and jax.tree.leaves(state.model_state):
        mean = jax.tree.map(lambda x: promote_to_float32(x) if pytrees.is_inexact(x) else x, state.model_state)
        state = replace(state, mean_model_state=mean)
    if run.rule.counts_gradients and state.gradient_counts is None:
        state = replace(state, gradient_counts=jnp.zeros(2, jnp.uint32))
    return state


def _create_zero_sums(run: RunConfig, step: Any) -> RecentSums:
    spec = run.problem.summands.output_spec
    loss, aux = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), (spec.loss, spec.aux))
    padding = loss if run.problem.source.has_irregular_batches or run.rule.skips_nonfinite_batches else None
    return RecentSums(CompensatedSum(loss, loss), step, CompensatedSum(aux, aux), padding)


def _add_data_checksum(run: RunConfig, metadata: Any) -> jax.Array:
    if not run.rule.depends_on_data:
        return metadata
    return serialization.with_checksum(
        metadata, pytrees.compute_checksum((run.problem.source.identity, run.problem.summands))
    )
