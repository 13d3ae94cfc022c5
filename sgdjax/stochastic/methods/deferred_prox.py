"""Defers the proximal steps of L1 and L2, so that a step costs only the rows of an array that it touches."""

from collections.abc import Collection
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from sgdjax._jax import jax_0_10, tuning
from sgdjax._jax.control import TransformContext
from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree, replace_leaves, take
from sgdjax.base.summation import CompensatedSum
from sgdjax.base.values import stored_as
from sgdjax.data.batches import expand_to_rank
from sgdjax.objectives.terms import PenaltyTerms, soft_threshold

_SLICE_ROWS = 32
_MAX_DECAY = 10.0  # the scale exp(−decay) is folded into the weights once decay exceeds this value


def can_defer_prox(terms: PenaltyTerms, leaf_index: int) -> bool:
    """Whether the penalty on this leaf is only L1 and L2, each with one strength for all elements."""

    def is_unbounded(bound: np.ndarray | None) -> bool:
        return bound is None or (not pytrees.is_traced(bound) and bool(np.isinf(bound).all()))

    leaf_terms = terms.select_leaf(leaf_index)
    is_uniform = all(strength is None or strength.ndim == 0 for strength in (leaf_terms.l1, leaf_terms.l2))
    return terms.is_separable and is_uniform and is_unbounded(leaf_terms.lower) and is_unbounded(leaf_terms.upper)


@stored_as("decay threshold paid")
class DeferredProx(NamedTuple):
    """The true weights are exp(−decay) · soft_threshold(stored, threshold − applied), for the loop's `stored`."""

    decay: CompensatedSum
    threshold: CompensatedSum
    applied: jax.Array | None  # None without L1

    @classmethod
    def create_empty(cls, stored: jax.Array, terms: PenaltyTerms) -> "DeferredProx":
        zero = CompensatedSum.from_value(jnp.zeros((), pytrees.get_real_dtype(stored)))
        return cls(zero, zero, None if terms.l1 is None else jnp.zeros_like(stored))

    def get_scale(self, terms: PenaltyTerms) -> chex.Numeric:
        """Returns the ratio of stored to true weights, after the pending threshold is applied."""
        return 1 if terms.l2 is None else jnp.exp(self.decay.total)

    def apply_threshold(self, stored: jax.Array, rows: jax.Array | None = None) -> jax.Array:
        """Returns `rows` of `stored`, or all rows, with the pending L1 steps applied."""

        def take_rows(x: jax.Array) -> jax.Array:
            return x if rows is None else take(x, rows)

        if self.applied is None:
            return take_rows(stored)
        return soft_threshold(take_rows(stored), self.threshold.total - take_rows(self.applied))

    def compute_weights(self, stored: jax.Array) -> jax.Array:
        return jnp.exp(-self.decay.total) * self.apply_threshold(stored)

    def update_rows(self, stored: jax.Array, rows: jax.Array) -> tuple[jax.Array, "DeferredProx"]:
        """Applies the pending L1 steps to `rows`, which may repeat."""
        if self.applied is None:
            return stored, self
        shrunk = self.apply_threshold(stored, rows)
        # The dependency on `shrunk` makes XLA finish reading both arrays first, so it can write to them in place.
        applied_threshold = jnp.where(jnp.isnan(shrunk), shrunk, self.threshold.total)
        stored = jax_0_10.set_at(stored, rows, shrunk)
        return stored, self._replace(applied=jax_0_10.set_at(self.applied, rows, applied_threshold))

    def defer_step(self, terms: PenaltyTerms, step_size: jax.Array) -> "DeferredProx":
        """Adds one pending proximal step. `terms` must be those of this leaf."""
        threshold = (
            self.threshold if terms.l1 is None else self.threshold.add(step_size * terms.l1 * self.get_scale(terms))
        )
        decay = self.decay if terms.l2 is None else self.decay.add(jnp.log1p(step_size * terms.l2))
        return DeferredProx(decay, threshold, self.applied)

    def adapt_to_penalty(self, stored: jax.Array, terms: PenaltyTerms) -> tuple[jax.Array, "DeferredProx"]:
        """Converts the weights and state for a resumed run, whose penalty may have changed."""
        reset = self.compute_weights(stored), DeferredProx.create_empty(stored, terms)
        if not pytrees.have_same_types(self, reset[1]):  # L1 was added or removed
            return reset
        # Without L2, steps ignore the pending decay, so it must be applied now.
        return optax.tree.where((self.decay.total != 0) & (terms.l2 is None), reset, (stored, self))

    def rescale(
        self, stored: jax.Array, terms: PenaltyTerms, context: TransformContext
    ) -> tuple[jax.Array, "DeferredProx"]:
        """Folds a large decay into the weights before it overflows.

        It works in slices because XLA compiles a loop into one kernel only if each operation in it is small.
        """
        if terms.l2 is None:
            return stored, self
        is_due = self.decay.total > _MAX_DECAY
        slice_rows = min(len(stored), _SLICE_ROWS)
        factor = jnp.exp(-self.decay.total)

        def rescale_slice(carry: PyTree) -> PyTree:
            done_count, arrays = carry
            start = jnp.minimum(done_count, len(stored) - slice_rows)
            factors = expand_to_rank(
                jnp.where(start + jnp.arange(slice_rows, dtype=jnp.int32) >= done_count, factor, 1), stored.ndim
            )

            def scale_array(x: jax.Array) -> jax.Array:
                return lax.dynamic_update_slice_in_dim(
                    x, factors * lax.dynamic_slice_in_dim(x, start, slice_rows), start, 0
                )

            return done_count + slice_rows, jax.tree.map(scale_array, arrays)

        def is_unfinished(carry: PyTree) -> jax.Array:
            return is_due & (carry[0] < len(stored))

        initial_carry = jnp.int32(0), (stored, self.applied)
        if tuning.prefers_select_to_branch(stored.size):
            scaled, applied = jax.tree.map(lambda x: jnp.where(is_due, factor, 1) * x, initial_carry[1])
        else:
            slice_count = -(-len(stored) // slice_rows)
            scaled, applied = context.run_loop(is_unfinished, rescale_slice, initial_carry, slice_count)[1]
        folded = pytrees.zeros_like(self.decay), jax.tree.map(lambda x: factor * x, self.threshold)
        decay, threshold = optax.tree.where(is_due, folded, (self.decay, self.threshold))
        return scaled, DeferredProx(decay, threshold, applied)


def get_deferred_proxes(state: PyTree) -> dict[int, DeferredProx]:
    """Returns the deferred steps by leaf index, from the state of any SGD rule."""
    if isinstance(state, DeferredProx):
        return {0: state}
    return {int(leaf_index): deferred for leaf_index, deferred in dict(state).items()}


def apply_deferred_prox(params: PyTree, state: PyTree, excluded_indices: Collection[int] = ()) -> PyTree:
    """Returns the true parameters. The leaves at `excluded_indices` keep their stored values."""
    leaves = jax.tree.leaves(params)
    proxes = get_deferred_proxes(state)
    return replace_leaves(
        params, {i: proxes[i].compute_weights(leaves[i]) for i in proxes if i not in excluded_indices}
    )
