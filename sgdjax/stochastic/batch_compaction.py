"""Batch compaction for runs under vmap that may stop early.

Plain vmap would take every step of the longest run for all runs. Here the runs advance in rounds, one group at a
time, and each round regroups the active runs and skips those that have stopped.
"""

import functools
from dataclasses import replace
from typing import cast

import jax
import jax.numpy as jnp
from jax import lax

from sgdjax._jax import tuning
from sgdjax._jax.control import TransformContext, vmap_masked
from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree
from sgdjax.runs.config import LoopCounters, RunConfig, RunProgress
from sgdjax.runs.initial_state import InitialState, NewRun
from sgdjax.state.results import RUNNING, History
from sgdjax.stochastic import loop

_MIN_ROUND_EPOCHS = 2
_MAX_ROUND_EPOCHS = 16
_ROUND_DIVISOR = 4  # within those bounds, the length of a round is the number of steps so far divided by this
_MIN_ROUND_BLOCKS = 4  # for minibatch runs, since each round fetches its first block again


def supports_compaction(run: RunConfig, initial_state: InitialState, step_count: int) -> bool:
    """Resumed runs may each be at another step, so they cannot share loop counters."""
    is_long = run.has_epochs and step_count > _MIN_ROUND_EPOCHS * cast(int, run.problem.source.period)
    return run.can_stop and initial_state.is_new and is_long


def run_with_compaction(
    run_count: int, batched: tuple[RunConfig, NewRun], run: RunConfig, initial_state: NewRun, step_count: int
) -> loop.LoopCarry:
    """Returns the final progress of all runs along a leading axis, and their shared counters.

    `batched` marks the leaves that differ between runs.
    """
    group_size = tuning.choose_compaction_width(run_count)
    period = cast(int, run.problem.source.period)
    run, run_mask = (replace(each, context=TransformContext(run_count=group_size)) for each in (run, batched[0]))

    def start_run(run: RunConfig, initial_state: NewRun) -> loop.LoopCarry:
        return loop.create_carry(run, initial_state.create_first_state(run), True)

    all_progress, counters = vmap_masked((run_mask, batched[1]), start_run, run, initial_state, out_axes=(0, None))
    # The key is passed separately, so that runs with an unbatched key also share their batches.
    all_progress = _with_key(all_progress, None)

    is_full_batch = run.problem.source.batching.is_full_batch
    min_block_steps = 0 if is_full_batch else _MIN_ROUND_BLOCKS * loop.choose_block_size(run)
    min_steps = min(max(_MIN_ROUND_EPOCHS * period, min_block_steps), step_count)
    max_steps = min(max(_MAX_ROUND_EPOCHS * period, min_steps), step_count)
    capacities = [min(recorder.capacity, recorder.count_max_entries(None, max_steps) + 1) for recorder in run.recorders]
    inputs = (run.with_history_capacities(capacities), initial_state.key)
    input_mask = (run_mask.with_history_capacities(capacities), batched[1].key)

    def advance_member(inputs: PyTree, progress: RunProgress, counters: LoopCounters, end: jax.Array) -> loop.LoopCarry:
        run, key = inputs
        state = replace(progress.state, key=key)
        empty_progress, initial_counters = loop.create_carry(run, state, False)
        carry = (
            empty_progress._replace(status=progress.status),
            counters._replace(entry_counts=initial_counters.entry_counts),
        )
        progress, new_counters = loop.advance_run(run, carry, end, jnp.int32(step_count))
        entry_counts = tuple(
            old + new for old, new in zip(counters.entry_counts, new_counters.entry_counts, strict=True)
        )
        return _with_key(progress, None), new_counters._replace(entry_counts=entry_counts)

    def run_round(carry: loop.LoopCarry) -> loop.LoopCarry:
        all_progress, counters = carry
        is_running = all_progress.status == RUNNING
        active_indices = jnp.nonzero(is_running, size=run_count + group_size, fill_value=run_count)[0]
        round_steps = jnp.clip(counters.step // _ROUND_DIVISOR, min_steps, max_steps)
        end = counters.step + jnp.minimum(round_steps, step_count - counters.step)

        def run_group(group_index: jax.Array, carry: loop.LoopCarry) -> loop.LoopCarry:
            (state, status, histories), max_counters = carry
            members = lax.dynamic_slice_in_dim(active_indices, group_index * group_size, group_size)

            # A padding index repeats the first member, and its result is dropped.
            def gather(leaf: jax.Array) -> jax.Array:
                return pytrees.take(leaf, jnp.where(members < run_count, members, members[0]))

            def scatter(leaf: jax.Array, update: jax.Array) -> jax.Array:
                return leaf.at[members].set(update, mode="drop")

            group_inputs = jax.tree.map(lambda is_batched, x: gather(x) if is_batched else x, input_mask, inputs)
            group = jax.tree.map(gather, RunProgress(state, status, ()))
            group_progress, new_counters = vmap_masked(
                (input_mask, True, False, False), advance_member, group_inputs, group, counters, end, out_axes=(0, None)
            )
            write_entries = functools.partial(_write_entries, members)
            histories = tuple(map(write_entries, histories, counters.entry_counts, group_progress.histories))
            # A group's counters stop before `end` only if all its runs have stopped.
            max_counters = jax.tree.map(jnp.maximum, max_counters, new_counters)
            state = jax.tree.map(scatter, state, group_progress.state)
            return RunProgress(state, scatter(status, group_progress.status), histories), max_counters

        return lax.fori_loop(jnp.int32(0), -(-is_running.sum(dtype=jnp.int32) // group_size), run_group, carry)

    def is_unfinished(carry: loop.LoopCarry) -> jax.Array:
        progress, counters = carry
        return (counters.step < step_count) & jnp.any(progress.status == RUNNING)

    all_progress, counters = lax.while_loop(is_unfinished, run_round, (all_progress, counters))
    return _with_key(all_progress, jnp.broadcast_to(initial_state.key, (run_count, 2))), counters


def _with_key(progress: RunProgress, key: PyTree) -> RunProgress:
    return progress._replace(state=replace(progress.state, key=key))


def _write_entries(members: jax.Array, history: History, first_index: jax.Array, new: History) -> History:
    indices = first_index + jnp.arange(new.step.shape[1], dtype=jnp.int32)
    return jax.tree.map(lambda x, part: x.at[members[:, None], indices[None]].set(part, mode="drop"), history, new)
