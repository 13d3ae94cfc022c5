"""Samplers, which choose the rows of each step."""

import abc
import dataclasses
import functools
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sgdjax._jax.control import call_on_host
from sgdjax.base import pytrees
from sgdjax.base.checks import validate_integer
from sgdjax.base.pytrees import take
from sgdjax.base.values import Value, stored_as
from sgdjax.data import arrays
from sgdjax.data.randomness import KeyUse, derive_key, draw_uniform, hash_seeds, permute, random_bits

_u32 = np.uint32
_MAX_CUTOFF = 2**32 - 1


@dataclasses.dataclass(frozen=True)
class BatchRequest:
    """The description of the step for which a sampler chooses rows."""

    rows: int
    """The number of rows in the data."""
    batch_size: int
    """The number of indices to return."""
    step: jax.Array
    """The number of steps taken before this one."""
    epoch: jax.Array
    """The number of whole epochs before this step."""
    positions: jax.Array
    """The positions of this batch in its epoch: 0 to batch_size − 1 at the first step, and so on, all below `rows`."""
    seed: jax.Array
    """The two words of the run's key, for choices that hold throughout the run."""

    @property
    def key(self) -> chex.PRNGKey:
        """A random key that is fresh at each step."""
        return derive_key(self.seed, KeyUse.SAMPLER_STEP, self.step)

    @property
    def epoch_key(self) -> chex.PRNGKey:
        """A random key that stays the same throughout an epoch."""
        return derive_key(self.seed, KeyUse.SAMPLER_EPOCH, self.epoch)


class Sampler(Value):
    """The base class of samplers. A subclass declares its settings as fields, and defines `sample`.

    >>> class Backwards(sgdjax.extend.Sampler):
    ...     distinct = True
    ...     def sample(self, request):
    ...         return request.rows - 1 - request.positions
    >>> sgdjax.draw_batches(jax.random.key(0), 3, steps=4, sampler=Backwards())[0].ravel().tolist()
    [2, 1, 0, 2]
    """

    distinct = False
    """Set this to True if an epoch visits each row once. The padding of its last batch is then ignored."""
    is_well_mixed = False
    """Set this to True if batches are independent, or if each epoch is a new uniform permutation.

    Otherwise the default step sizes of `SAGA` and `SVRG` are those that are stable for any order of the rows.
    """
    drop_last = False
    shards = 1
    is_sequential = False  # whether it reads the rows in their stored order
    needs_validation = True  # whether its indices are checked before a run

    @abc.abstractmethod
    def sample(self, request: BatchRequest) -> jax.Array:
        """Returns `request.batch_size` indices from 0 to `request.rows` − 1, as a pure JAX function of the request."""

    def scales(self, indices: jax.Array) -> jax.Array | None:
        """Returns a factor for the gradient of each of these rows, or None for no factor, which is the default.

        If row i comes with probability p_i, the factor 1/(N p_i) keeps the gradient unbiased.
        """
        return None

    @property
    def row_probabilities(self) -> jax.Array | None:
        """The p of a sampler that makes a run minimise Σ p_i Q_i, or None if the run minimises Q."""
        return None

    @property
    def label(self) -> str:
        """The identifier of the sampler in saved states. Override it to keep old states if you rename the class."""
        return type(self).__name__

    def check_rows(self, rows: int) -> None:
        """Raises an error if the sampler does not support a dataset of this length."""

    def get_chunk_order(self, seed: np.ndarray, epoch: int, chunk: int, rows: int) -> np.ndarray:
        """The order of the rows within one chunk of a `Stream`."""
        raise ValueError(
            f"A Stream is read in order, so it cannot be sampled with replacement or by {type(self).__name__}. "
            "Use Shuffle(), ShuffleOnce() or Cyclic()."
        )


def _permute_positions(request: BatchRequest, counter: jax.Array) -> jax.Array:
    return permute(hash_seeds(request.seed, counter.astype(_u32)), request.positions.astype(_u32), request.rows)


def _permute_chunk(seed: np.ndarray, epoch: int, chunk_index: int, row_count: int) -> np.ndarray:
    # RandomState, unlike Generator, gives the same draws in every NumPy version.
    return np.random.RandomState([*seed, epoch, chunk_index]).permutation(row_count)


class Shuffle(Sampler):
    """Each epoch visits every row once, in a fresh random order.

    Args:
        drop_last: Whether an epoch leaves out the N mod b rows that would form a short batch.
        shards: With k shards, the rows are k equal consecutive parts. Each part is shuffled on its own and gives b/k
            rows to every batch, so rows that are spread over k devices never leave their device.

    >>> indices, _ = sgdjax.draw_batches(jax.random.key(0), 5, steps=5, sampler=sgdjax.Shuffle())
    >>> sorted(indices.ravel().tolist())
    [0, 1, 2, 3, 4]
    """

    drop_last: bool = False
    shards: int = 1
    distinct = True
    needs_validation = False
    is_well_mixed = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "shards", validate_integer("shards", self.shards, 1))

    @property
    def label(self) -> str:
        return f"Shuffle {self.drop_last} {self.shards}"

    def sample(self, request: BatchRequest) -> jax.Array:
        return _permute_positions(request, request.epoch)

    def get_chunk_order(self, seed: np.ndarray, epoch: int, chunk: int, rows: int) -> np.ndarray:
        return _permute_chunk(seed, epoch, chunk, rows)


class ShuffleOnce(Sampler):
    """Each epoch visits every row once, in one random order that is kept for the whole run.

    >>> indices, _ = sgdjax.draw_batches(jax.random.key(0), 5, steps=10, sampler=sgdjax.ShuffleOnce())
    >>> bool((indices[:5] == indices[5:]).all())
    True
    """

    distinct = True
    needs_validation = False
    label = "ShuffleOnce"

    def sample(self, request: BatchRequest) -> jax.Array:
        return _permute_positions(request, jnp.int32(0))

    def get_chunk_order(self, seed: np.ndarray, epoch: int, chunk: int, rows: int) -> np.ndarray:
        return _permute_chunk(seed, 0, chunk, rows)


class WithReplacement(Sampler):
    """Each index is uniform on 0 to N − 1, independently of all others. Every batch is full.

    >>> sgdjax.draw_batches(jax.random.key(0), 3, steps=2, batch_size=5, sampler=sgdjax.WithReplacement())[0].shape
    (2, 5)
    """

    needs_validation = False
    label = "WithReplacement"
    is_well_mixed = True

    def sample(self, request: BatchRequest) -> jax.Array:
        slots = jnp.arange(request.batch_size, dtype=_u32)
        return draw_uniform(hash_seeds(request.seed, request.step.astype(_u32)), slots, request.rows)


class Cyclic(Sampler):
    """Each epoch visits the rows in their stored order.

    >>> sgdjax.draw_batches(jax.random.key(0), 3, steps=4, sampler=sgdjax.Cyclic())[0].ravel().tolist()
    [0, 1, 2, 0]
    """

    distinct = True
    is_sequential = True
    needs_validation = False
    label = "Cyclic"

    def sample(self, request: BatchRequest) -> jax.Array:
        return request.positions

    def get_chunk_order(self, seed: np.ndarray, epoch: int, chunk: int, rows: int) -> np.ndarray:
        return np.arange(rows)


class Weighted(Sampler):
    """Each index is i with probability p_i = weights_i / Σ weights, independently of all others.

    A draw takes constant time, however many rows there are.

    Args:
        weights: One finite number for each row. None may be negative, and with `unbiased` none may be 0.
        unbiased: If true, the gradient of row i is multiplied by 1/(N p_i), so the run still minimises Q. This is
            importance sampling. If false, the run minimises Σ p_i Q_i.

    >>> sampler = sgdjax.Weighted([0.0, 1.0, 0.0], unbiased=False)
    >>> sgdjax.draw_batches(jax.random.key(0), 3, steps=4, sampler=sampler)[0].ravel().tolist()
    [1, 1, 1, 1]
    """

    weights: ArrayLike
    unbiased: bool = True
    table: "_AliasTable" = dataclasses.field(init=False, repr=False)
    needs_validation = False
    is_well_mixed = True

    def __post_init__(self) -> None:
        weights = arrays.validate_weights("Weighted's weights", self.weights)
        if hasattr(self.weights, "to_numpy"):  # not a dataclass field, so it is excluded from the state
            object.__setattr__(self, "labelled_weights", self.weights)
        dtype = jax.dtypes.canonicalize_dtype(float)
        if pytrees.is_traced(weights):  # on the host, so that the indices are those of an eager call
            shapes = _AliasTable(
                *(jax.ShapeDtypeStruct(weights.shape, field_dtype) for field_dtype in (np.uint32, np.int32, dtype))
            )
            build_table = functools.partial(_build_alias_table, dtype=dtype)
            table = call_on_host(build_table, shapes, weights)
        elif self.unbiased and not weights.all():
            raise ValueError(
                f"Row {weights.argmin()} has weight 0, so it is never drawn and the gradient cannot be unbiased. "
                "Add a small number to the weights, or pass unbiased=False to minimise the weighted mean."
            )
        else:
            with jax.ensure_compile_time_eval():
                table = jax.device_put(_build_alias_table(weights, dtype))
        object.__setattr__(self, "table", table)
        object.__setattr__(self, "weights", table.probabilities)

    @property
    def label(self) -> str:
        return f"Weighted {self.unbiased}"

    def check_rows(self, rows: int) -> None:
        if (weight_count := len(self.table.aliases)) != rows:
            raise ValueError(
                f"Weighted has {weight_count} weights, but the data has {rows} rows. Give one for each row."
            )

    def sample(self, request: BatchRequest) -> jax.Array:
        seeds = hash_seeds(request.seed, request.step.astype(np.uint32))
        slots = jnp.arange(request.batch_size, dtype=np.uint32)
        candidates = draw_uniform(seeds, slots, request.rows).astype(jnp.int32)
        is_accepted = random_bits(seeds, ~slots) < take(self.table.cutoffs, candidates)
        return jnp.where(is_accepted, candidates, take(self.table.aliases, candidates))

    def scales(self, indices: jax.Array) -> jax.Array | None:
        probabilities = self.table.probabilities
        return 1 / (len(probabilities) * take(probabilities, indices)) if self.unbiased else None

    @property
    def row_probabilities(self) -> jax.Array | None:
        return None if self.unbiased else self.table.probabilities


@stored_as("cutoffs aliases probabilities")
class _AliasTable(NamedTuple):
    """A uniform draw i is accepted if 32 random bits are below cutoffs[i], and replaced by aliases[i] otherwise."""

    cutoffs: Any
    aliases: Any
    probabilities: Any


stored_as("weights table")(Weighted)


def _build_alias_table(weights: np.ndarray, dtype: np.dtype) -> _AliasTable:
    """Builds the alias table without a loop.

    With the weights scaled to mean 1, a row below 1 has a deficit and a row above 1 has a surplus. A binary search in
    their cumulative sums assigns each deficit to the row whose surplus covers its start.
    """
    scaled_weights = np.asarray(weights, np.float64) / np.mean(weights, dtype=np.float64)
    cumulative_deficits = np.cumsum(np.maximum(1 - scaled_weights, 0))
    cumulative_surpluses = np.cumsum(np.maximum(scaled_weights - 1, 0))
    has_surplus = scaled_weights > 1
    row_count = len(scaled_weights)
    # A row covers each deficit in full, which may exceed its surplus. The next such row covers the difference.
    last_covered = np.minimum(np.searchsorted(cumulative_deficits, cumulative_surpluses), row_count - 1)
    excess = cumulative_deficits[last_covered] - cumulative_surpluses
    acceptance = np.clip(np.where(has_surplus, 1 - excess, scaled_weights), 0, 1)
    deficit_starts = np.where(has_surplus, cumulative_surpluses, np.append(0, cumulative_deficits[:-1]))
    donors = np.searchsorted(cumulative_surpluses, deficit_starts, side="right")
    donors = np.where(donors < row_count, donors, scaled_weights.argmax())
    aliases = np.where(acceptance == 1, np.arange(row_count), donors)
    return _AliasTable(
        np.ceil(acceptance * _MAX_CUTOFF).astype(np.uint32),
        aliases.astype(np.int32),
        (scaled_weights / row_count).astype(dtype),
    )
