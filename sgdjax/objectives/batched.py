"""A loss of a whole batch, with model state and a random key."""

import functools
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import cast

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from sgdjax._jax import dataflow
from sgdjax._jax.lookups import Read, find_embedding_tables
from sgdjax._jax.optimizations.rewrites import optimize_loss
from sgdjax._jax.staging import Staged, stage
from sgdjax.base import pytrees
from sgdjax.base.checks import add_error_note
from sgdjax.base.pytrees import PyTree
from sgdjax.base.values import static, value
from sgdjax.data.arrays import count_rows
from sgdjax.data.batches import Batch, select_spaced_rows
from sgdjax.data.randomness import KEY_SHAPE, KeyUse, derive_key, wrap_key
from sgdjax.data.sources import Source
from sgdjax.objectives.embedding_rows import EmbeddingRows, call_with_rows, compute_embedding_gradients, record_reads
from sgdjax.objectives.row_functions import validate_scalar_loss
from sgdjax.objectives.summands import AuditedLoss, BatchContext, LossOutput, Summands
from sgdjax.state.parameters import InPlace, Layout, Model, get_user_state


@value
class BatchSummands(Summands):
    """A batch loss cannot mask padding, so it is traced separately for a short last batch."""

    full: Staged
    short: Staged | None
    size: int = static()
    short_size: int = static()
    context: BatchContext
    microbatch_size: int | None = static(default=None)
    has_row_losses = False

    @property
    def dtype(self) -> np.dtype:
        return self.full.outputs.loss.dtype

    @property
    def output_spec(self) -> LossOutput:
        return self.full.outputs

    def get_audited_loss(self, params: PyTree) -> AuditedLoss:
        return AuditedLoss(
            self.full, (params, self.context.model_state), (wrap_key(np.zeros(2, np.uint32)),), self.size
        )

    def with_context(self, context: BatchContext) -> "BatchSummands":
        return replace(self, context=context)

    def update_mean_state(self, mean: PyTree, model_state: PyTree, weight: chex.Numeric) -> PyTree:
        """Only statistics that depend on the parameters are averaged, so counters and keys keep their latest values."""
        jaxpr = self.full.code.jaxpr
        param_variables = jaxpr.invars[self.full.code.first_argument_slice]
        is_dependent = iter(dataflow.find_numeric_outputs(jaxpr, param_variables, ignored=())[1:])  # after the loss

        def update_leaf(old: jax.Array, new: jax.Array) -> jax.Array:
            if next(is_dependent) and pytrees.is_inexact(new):
                return pytrees.add_scaled(old, weight, new.astype(old.dtype) - old)
            return new if new.dtype == old.dtype else new.astype(old.dtype)

        return jax.tree.map(update_leaf, mean, model_state)

    def _dispatch_on_batch_size(
        self,
        batch: Batch,
        call: Callable[..., PyTree],
        pad_to_full: Callable[[PyTree, PyTree], PyTree] = lambda x, _: x,
    ) -> PyTree:
        """Returns `call(function, model_state, rows, key)`, where `function` is the trace for the size of `batch`."""
        model_state, key, step = self.context

        def call_staged(staged: Staged, rows: PyTree) -> PyTree:
            return call(optimize_loss(staged), model_state, rows, derive_key(key, KeyUse.LOSS, step))

        def call_full() -> PyTree:
            return call_staged(self.full, batch.rows)

        def call_short() -> PyTree:
            return call_staged(cast(Staged, self.short), jax.tree.map(lambda x: x[: self.short_size], batch.rows))

        if count_rows(batch.rows) < self.size:
            return call_short()
        if self.short is None or batch.row_weights is None:
            return call_full()
        return lax.cond(batch.row_weights[-1] > 0, call_full, lambda: pad_to_full(call_short(), call_full))

    def _compute_output(self, params: PyTree, batch: Batch) -> LossOutput:
        return self._dispatch_on_batch_size(batch, lambda function, *args: function(params, *args))

    @property
    def embedding_tables(self) -> frozenset[int]:
        return find_embedding_tables(self.full) & find_embedding_tables(self.short or self.full)

    def compute_row_sparse_gradient(
        self, params: PyTree, batch: Batch, tables: Collection[int], read: Read
    ) -> tuple[LossOutput, PyTree, dict[int, EmbeddingRows]]:
        if not tables:
            return super().compute_row_sparse_gradient(params, batch, tables, read)

        def compute_gradients(function: Staged, *args: PyTree) -> PyTree:
            def compute_loss(params: PyTree, rows: PyTree) -> tuple[jax.Array, LossOutput]:
                output = call_with_rows(function, rows, params, *args)
                return output.loss, output

            return compute_embedding_gradients(
                compute_loss, params, record_reads(function, tables, read, params, *args)
            )

        def pad_to_full(result: PyTree, call_full: Callable[[], PyTree]) -> PyTree:
            shapes = jax.eval_shape(call_full)[2]
            padded = {
                leaf_index: rows.pad_to_length(len(shapes[leaf_index].ids)) for leaf_index, rows in result[2].items()
            }
            return *result[:2], padded

        return self._dispatch_on_batch_size(batch, compute_gradients, pad_to_full)

    def compute_mean_loss(self, params: PyTree, block: Batch) -> jax.Array:
        return self._compute_output(params, block).loss

    def compute_output_and_gradient(self, params: PyTree, batch: Batch) -> tuple[LossOutput, PyTree]:
        def compute_loss(params: PyTree) -> tuple[jax.Array, LossOutput]:
            output = self._compute_output(params, batch)
            return output.loss, output

        gradient, output = jax.grad(compute_loss, has_aux=True)(params)
        return output, jax.tree.map(jnp.conj, gradient)

    def average(self, function: Callable[[Batch], PyTree], batch: Batch) -> PyTree:
        """Averages `function` over consecutive batches, all with the same model state."""
        if count_rows(batch.rows) == self.size:
            return function(batch)
        if batch.row_weights is not None:  # the full dataset, under a weighted sampler
            batch = select_spaced_rows(batch, count_rows(batch.rows))
        batch_count, remainder = divmod(count_rows(batch.rows), self.size)
        remainder = remainder if self.short is not None and remainder == self.short_size else 0
        row_count = batch_count * self.size + remainder

        def evaluate_slice(start: ArrayLike, size: int) -> PyTree:
            return function(Batch(jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), batch.rows)))

        def add_batch(index: jax.Array, total: PyTree) -> PyTree:
            return pytrees.add_scaled(total, self.size / row_count, evaluate_slice(index * self.size, self.size))

        zeros = pytrees.zeros_like(jax.eval_shape(lambda: evaluate_slice(0, self.size)))
        total = lax.fori_loop(0, batch_count, add_batch, zeros)
        if not remainder:
            return total
        return pytrees.add_scaled(total, remainder / row_count, evaluate_slice(batch_count * self.size, remainder))


def _is_pair(node: object) -> bool:
    return isinstance(node, tuple) and len(node) == 2


def call_batch_loss(
    fn: Callable[..., PyTree], layout: Layout, params: PyTree, state: PyTree, rows: PyTree, key: chex.PRNGKey
) -> LossOutput:
    def call_fn(model: PyTree) -> PyTree:
        with add_error_note("sgdjax calls BatchLoss's function as fn(params, model_state, batch, key)."):
            returned = fn(model, get_user_state(state), rows, key)
        if not (_is_pair(returned) and _is_pair(returned[1])):
            raise TypeError("BatchLoss's fn must return (loss, (model_state, aux)). Either of those two may be None.")
        return returned

    (mean_loss, (new_state, aux)), carried = layout.call(call_fn, params, state)
    if jnp.shape(mean_loss) != ():
        raise ValueError(
            f"BatchLoss's fn must return the batch's mean loss, a scalar, not shape {jnp.shape(mean_loss)}."
        )
    mean_loss = validate_scalar_loss(mean_loss, params, rows)
    new_state = InPlace(new_state, carried) if isinstance(state, InPlace) else new_state
    return LossOutput(mean_loss, new_state, jax.tree.map(lambda x: jnp.asarray(x, mean_loss.dtype), aux))


def call_row_by_row(
    row_loss: Callable[[PyTree, PyTree], jax.Array],
    layout: Layout,
    params: PyTree,
    state: InPlace,
    rows: PyTree,
    key: chex.PRNGKey,
) -> LossOutput:
    """Evaluates a per-example loss that mutates its model. Each row sees the state left by the previous row."""

    def evaluate_row(leaves: list[jax.Array], row: PyTree) -> tuple[jax.Array, list[jax.Array]]:
        loss, carried = layout.call(lambda model: row_loss(model, row), params, InPlace(None, leaves))
        return loss, _cast_model_state(carried, leaves)

    # XLA keeps only the part of this scan that updates the state, which for a random key is a counter.
    final_leaves, leaves_per_row = lax.scan(
        lambda leaves, row: (lax.stop_gradient(evaluate_row(leaves, row)[1]), leaves), state.leaves, rows
    )
    return LossOutput(jnp.mean(jax.vmap(evaluate_row)(leaves_per_row, rows)[0]), InPlace(None, final_leaves))


def _cast_model_state(new_state: PyTree, state: PyTree) -> PyTree:
    """Casts `new_state` to the dtypes of `state`."""
    new_leaves, new_structure = jax.tree.flatten(new_state)
    old_leaves, structure = jax.tree.flatten(state)
    if len({new_structure, structure}) > 1 or list(map(jnp.shape, new_leaves)) != list(map(jnp.shape, old_leaves)):
        raise ValueError("The loss must leave a model state with the structure and shapes of the one it gets.")

    def cast_leaf(new: jax.Array, old: jax.Array) -> jax.Array:
        return new if new.dtype == old.dtype else new.astype(old.dtype)

    return jax.tree.unflatten(structure, map(cast_leaf, map(jnp.asarray, new_leaves), old_leaves))


def _call_in_microbatches(
    function: Callable[..., LossOutput], size: int | None, params: PyTree, state: PyTree, rows: PyTree, key: jax.Array
) -> LossOutput:
    """Each slice gets its own key, and the state that the previous slice left. A gradient recomputes the slices."""
    row_count = count_rows(rows)
    if size is None or row_count <= size:
        return function(params, state, rows, key)
    slice_count, remainder = divmod(row_count, size)
    keys = jax.random.split(key, slice_count + 1)

    @jax.checkpoint
    def call_slice(state: PyTree, inputs: tuple[PyTree, jax.Array]) -> tuple[PyTree, PyTree]:
        output = function(params, state, *inputs)
        weight = count_rows(inputs[0]) / row_count
        return output.model_state, jax.tree.map(lambda mean: weight * mean, (output.loss, output.aux))

    slices = jax.tree.map(lambda x: x[: slice_count * size].reshape(slice_count, size, *x.shape[1:]), rows)
    state, terms = lax.scan(call_slice, state, (slices, keys[:-1]))
    totals = jax.tree.map(lambda term: term.sum(0), terms)
    if remainder:
        state, terms = call_slice(state, (jax.tree.map(lambda x: x[-remainder:], rows), keys[-1]))
        totals = jax.tree.map(jnp.add, totals, terms)
    return LossOutput(totals[0], state, totals[1])


def stage_batch_summands(
    function: Callable[..., LossOutput], model: Model, source: Source, microbatch_size: int | None
) -> BatchSummands:
    """Traces function(params, model_state, rows, key) for a full batch and for a short one."""
    if source.is_scaled:
        raise ValueError(
            "A BatchLoss, or a model that changes in place, cannot weigh its rows as this sampler asks. "
            "Use a loss of one example, or pass Weighted(..., unbiased=False)."
        )
    size = source.batching.batch_size
    short_size = source.short_size
    if source.has_short_batch and source.batching.sampler.shards > 1:
        raise ValueError(
            "BatchLoss cannot take a short last batch from several shards. Use Shuffle(drop_last=True, shards=...)."
        )

    def call_and_cast_state(params: PyTree, model_state: PyTree, rows: PyTree, key: jax.Array) -> LossOutput:
        state_spec = pytrees.get_shapes(model_state)  # the loss may invalidate its input state, as Equinox does
        output = function(params, model_state, rows, key)
        return output._replace(model_state=_cast_model_state(output.model_state, state_spec))

    def stage_for_size(row_count: int) -> Staged:
        call = functools.partial(_call_in_microbatches, call_and_cast_state, microbatch_size)
        return stage(call, *model, source.get_batch_spec(row_count), KEY_SHAPE)

    full = stage_for_size(size)
    short = stage_for_size(short_size) if short_size else None
    if short is not None and not pytrees.have_same_types(short.outputs, full.outputs):
        raise ValueError("BatchLoss's aux is averaged over steps, so its shapes cannot depend on the batch size.")
    context = BatchContext(model.state, np.zeros(2, np.uint32), np.int32(0))
    return BatchSummands(full, short, size, short_size, context, microbatch_size)
