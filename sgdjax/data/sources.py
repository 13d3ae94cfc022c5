"""The interface between the step loop and its data: a dataset, random draws, or a window of a stream."""

import abc
import functools
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from sgdjax._jax.control import TransformContext
from sgdjax._jax.staging import Staged, stage
from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree
from sgdjax.base.values import value
from sgdjax.data.arrays import count_rows
from sgdjax.data.batches import Batch
from sgdjax.data.batching import Batching, OpenBatching
from sgdjax.data.matrices import DenseRows, SparseRows
from sgdjax.data.randomness import KEY_SHAPE, wrap_key
from sgdjax.data.samplers import WithReplacement

_DRAWS_EPOCH_STEPS = 100  # `Draws` has no epochs, so records and stopping rules treat this many steps as one
_SAMPLE_ROWS = 1024


class Source(abc.ABC):
    """Every source provides a sample of rows. Only a `Dataset` provides all rows."""

    batching: Batching | OpenBatching
    matrix: DenseRows | SparseRows = DenseRows()  # the storage format of the X of a `Linear` objective
    ends_epochs = True  # whether the compiled loop can detect epoch boundaries; otherwise only the host can
    has_short_batch = False  # whether some batches are short, and padded with rows of weight 0
    short_size = 0  # the number of real rows in a short batch
    is_scaled = False  # whether the real rows of a batch have unequal weights
    has_irregular_batches = False  # whether the step number does not determine which batches are short
    data_bytes = 0

    @property
    @abc.abstractmethod
    def row_spec(self) -> PyTree:
        """The shapes of one row."""

    @property
    def period(self) -> int | None:
        """The number of steps between checks and default records, if it is known beforehand."""
        return self.batching.epoch_steps

    @property
    def row_bytes(self) -> int:
        return pytrees.count_bytes(self.row_spec) + self.matrix.extra_row_bytes

    def count_step_bytes(self, context: TransformContext) -> int:
        """Returns the cache footprint of one step of a block."""
        return self.batching.batch_size * self.row_bytes

    def get_batch_spec(self, row_count: int) -> PyTree:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((row_count, *x.shape), x.dtype), self.row_spec)

    @property
    def batch_shapes(self) -> Batch:
        batch_size = self.batching.batch_size
        weights: Any = jax.ShapeDtypeStruct((batch_size,), jax.dtypes.canonicalize_dtype(float))
        return Batch(self.get_batch_spec(batch_size), weights if self.has_short_batch or self.is_scaled else None)

    def compute_batch_weight(self, step: jax.Array) -> jax.Array | None:
        """Returns the size of this step's batch divided by the batch size, or None if every batch is full."""
        return 1 - jnp.asarray(self.sum_padding(step, step + 1)) if self.has_short_batch else None

    def sum_padding(self, first_step: jax.Array, end_step: jax.Array) -> chex.Numeric:
        """Returns Σ (1 − weight) over the steps, assuming that only the last batch of an epoch can be short."""
        batching = self.batching
        if not isinstance(batching, Batching) or not batching.has_short_batch or batching.is_full_batch:
            return 0
        epoch_steps = jnp.int32(batching.epoch_steps)
        epoch_count = jax.lax.div(end_step, epoch_steps) - jax.lax.div(first_step, epoch_steps)
        return epoch_count.astype(float) * (
            jnp.asarray(-batching.real_count % batching.batch_size, float) / batching.batch_size
        )

    @abc.abstractmethod
    def count_passes(self, step: jax.Array) -> jax.Array:
        """Returns the number of passes over the data in the first `step` steps."""

    @abc.abstractmethod
    def get_sample(self) -> Batch:
        """Returns a fixed, representative batch on which losses can be compared."""

    @property
    def identity(self) -> PyTree:
        """The arrays whose checksum verifies that a resumed run has the same data."""
        return self

    def get_stored_rows(self) -> tuple[PyTree, chex.Numeric]:
        """Returns the rows in memory, in stored order, and the number that are not padding."""
        rows = self.get_sample().rows
        return rows, count_rows(rows)

    @abc.abstractmethod
    def fetch_block(
        self, key: jax.Array, first_step: jax.Array, step_count: int, context: TransformContext
    ) -> Callable[[ArrayLike], Batch]:
        """Fetches `step_count` batches from `first_step`, and returns a function that selects the i-th."""


@value
class Draws:
    """Data for an objective that is an expectation, Q(w) = E loss(w, ξ).

    Slot j of step k gets the key fold_in(fold_in(key, k), j). There are no epochs, so give the budget as `steps`.

    Args:
        fn: The function `fn(key)`, which makes one fresh example ξ.

    >>> noise = sgdjax.Draws(lambda key: 3 + jax.random.normal(key))
    >>> method = sgdjax.SGD(sgdjax.InverseTime(1.0))
    >>> fit = sgdjax.minimize(lambda w, x: (w - x) ** 2 / 2, 0.0, noise, method, key=jax.random.key(0), steps=9000)
    >>> round(float(fit.params), 1)
    3.0
    """

    fn: Callable[[chex.PRNGKey], PyTree]


@value
class DrawSource(Source):
    draw: Staged
    batching: OpenBatching
    period = _DRAWS_EPOCH_STEPS

    @classmethod
    def from_draws(cls, draws: Draws, batch_size: int) -> "DrawSource":
        return cls(stage(draws.fn, KEY_SHAPE), OpenBatching(batch_size, WithReplacement()))

    @property
    def row_spec(self) -> PyTree:
        return self.draw.outputs

    def count_passes(self, step: jax.Array) -> jax.Array:
        return step.astype(float) / _DRAWS_EPOCH_STEPS

    def get_sample(self) -> Batch:
        row_count = max(_SAMPLE_ROWS, self.batching.batch_size)
        # Consecutive integers serve as keys, because hashing them is slow to compile.
        keys = wrap_key(jnp.arange(2 * row_count, dtype=jnp.uint32).reshape(row_count, 2))
        return Batch(jax.vmap(lambda key: self.draw(key))(keys))

    def fetch_block(
        self, key: jax.Array, first_step: jax.Array, step_count: int, context: TransformContext
    ) -> Callable[[ArrayLike], Batch]:
        def draw_rows(step: jax.Array) -> PyTree:
            step_key = jax.random.fold_in(wrap_key(key), step)
            slots = jnp.arange(self.batching.batch_size, dtype=jnp.uint32)
            return jax.vmap(lambda slot: self.draw(jax.random.fold_in(step_key, slot)))(slots)

        batches = Batch(jax.vmap(draw_rows)(first_step + jnp.arange(step_count, dtype=jnp.int32)))
        return functools.partial(pytrees.index_leaves, batches)
