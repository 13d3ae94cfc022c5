"""The step size of each leaf: a default from its shape, a factor from its coherence, and a limit from the loss.

Coherence is the squared momentum over the squared gradient, scaled so that pure noise gives 1. Far above 1, the leaf is
far from its optimum, and its step grows. Far below 1, the steps overshoot, so all of them shrink. In between, where
training spends most of its time, they return to the default.

The limit bounds the first-order change in the loss from one step, Σ step size · ‖gradient‖₁, in proportion to
the loss. It shortens the steps of wide and of pretrained networks, where the default would destroy the features.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sgdjax.base.values import stored_as
from sgdjax.stochastic.methods.auto_sgd.eigenbasis import MOMENTUM, SQUARES_DECAY, Moments, get_matrix_shape

ADAPTATION_PERIOD = 5  # steps

# The default step size is this fraction of a typical weight, 1/√(the longer side of the matrix).
_DEFAULT_FRACTION = 0.1
_MIN_SIDE = 100
_TABLE_STEP_SIZE = 0.02  # each row of an embedding table gets few steps
_MIN_RELATIVE_STEP = 0.07  # of a matrix's root mean square
_MAX_RELATIVE_STEP = 0.1  # of a leaf's root mean square, unless the default is larger
_WARMUP_STEPS = 20
_DECAY_STEPS = 1000

_NOISE_POWER = (1 - MOMENTUM) / (1 + MOMENTUM)  # of the momentum of white noise
_HIGH_COHERENCE = 6.0
_LOW_COHERENCE = 0.4
_POWER_DECAY = 0.7

# Changes in the logarithm of a step size.
_INCREASE = 0.25
_DECREASE = 0.1
_RELAXATION = 0.02
_BACKOFF = 1.0
_UNCONDITIONAL_DECREASE = 1.0
_MIN_LOG_FACTOR = -30.0

# The first-order change in the loss that a step may cause.
_LOSS_CHANGE = 1.0  # of the recent loss
_MIN_LOSS_CHANGE = 0.3  # of the loss scale, because a loss near 0 need not be near its minimum
_MAX_LOSS_CHANGE = 0.8  # of the loss scale
_LOSS_WINDOW = 10  # steps


@stored_as("boosts signals powers sizes length limits loss_scale recent_loss initial_penalty")
class StepSizes(NamedTuple):
    """The first four fields and `limits` have one element per leaf."""

    log_factors: jax.Array  # the logarithm of the step size over its default
    momentum_powers: jax.Array  # moving sums of the squared normalised momentum
    gradient_powers: jax.Array  # the same of the gradient
    magnitudes: jax.Array  # the root mean square of the leaf
    gradient_norm: jax.Array  # before the steps began to shrink
    limits: jax.Array  # factors of at most 1
    loss_scale: jax.Array
    recent_loss: jax.Array  # a moving average of |loss|
    initial_penalty: jax.Array

    @classmethod
    def create(cls, leaf_count: int, initial_penalty: jax.Array) -> "StepSizes":
        zeros = jnp.zeros(leaf_count, initial_penalty.dtype)
        zero = jnp.zeros_like(initial_penalty)
        return cls(zeros, zeros, zeros, zeros, zero, zeros + 1, zero, zero, initial_penalty)

    def _compute_defaults(self, leaves: Sequence[jax.Array], tables: Collection[int], decay: chex.Numeric) -> jax.Array:
        """A step in proportion to the leaf's magnitude has positive feedback, so that term decays faster."""
        sides = np.array([max(*get_matrix_shape(leaf.shape), _MIN_SIDE) for leaf in leaves])
        fixed = np.where([i in tables for i in range(len(leaves))], _TABLE_STEP_SIZE, _DEFAULT_FRACTION / sides**0.5)
        relative = _MIN_RELATIVE_STEP * decay * jnp.where(np.array([w.ndim > 1 for w in leaves]), self.magnitudes, 0)
        return jnp.maximum(fixed.astype(relative.dtype), relative)

    def _compute_unlimited(self, leaves: Sequence[jax.Array], tables: Collection[int], step: jax.Array) -> jax.Array:
        decay = lax.rsqrt(1 + (step + 1).astype(self.limits.dtype) / _DECAY_STEPS)
        return self._compute_defaults(leaves, tables, decay) * jnp.exp(self.log_factors) * decay

    def compute(self, leaves: Sequence[jax.Array], tables: Collection[int], step: jax.Array) -> jax.Array:
        warmup = jnp.minimum((step + 1).astype(self.limits.dtype) / _WARMUP_STEPS, 1)
        return self._compute_unlimited(leaves, tables, step) * self.limits * warmup

    def back_off(self) -> "StepSizes":
        return self._replace(log_factors=jnp.minimum(self.log_factors, 0) - _BACKOFF)

    def update_loss_scale(self, loss: jax.Array, step: jax.Array) -> "StepSizes":
        """The scale is the mean |loss| of the first steps. It grows later only if the loss falls below -scale."""
        loss = lax.stop_gradient(loss).astype(self.loss_scale.dtype)
        weight = jnp.maximum(1 / (step + 1).astype(loss.dtype), 1 / _LOSS_WINDOW)
        recent_loss = self.recent_loss + weight * (abs(loss) - self.recent_loss)
        is_measuring = (step < _LOSS_WINDOW) | (self.loss_scale == 0)
        loss_scale = jnp.where(is_measuring, recent_loss, jnp.maximum(self.loss_scale, -loss))
        return self._replace(loss_scale=loss_scale, recent_loss=recent_loss)

    def adapt(
        self,
        leaves: Sequence[jax.Array],
        tables: Collection[int],
        moments: Sequence[Moments],
        rotated_gradients: Sequence[jax.Array],
        recent_norm: jax.Array,
        step: jax.Array,
    ) -> "StepSizes":
        """`recent_norm` is the moving average of the gradient's norm, by which the gradients have been divided."""
        sums = lax.stop_gradient(jnp.array(list(map(_compute_sums, leaves, moments, rotated_gradients))))
        momentum_squares, gradient_squares, leaf_squares, l1_norms = sums.T.astype(self.limits.dtype)
        adapted = self._replace(
            momentum_powers=_POWER_DECAY * self.momentum_powers + momentum_squares / _NOISE_POWER,
            gradient_powers=_POWER_DECAY * self.gradient_powers + gradient_squares,
            magnitudes=jnp.sqrt(leaf_squares / np.array([max(w.size, 1) for w in leaves], leaf_squares.dtype)),
        )._update_log_factors(leaves, tables, recent_norm)
        bias_correction = -jnp.expm1((step + 1).astype(l1_norms.dtype) * math.log(SQUARES_DECAY))
        loss_changes = adapted._compute_unlimited(leaves, tables, step) * l1_norms * recent_norm / bias_correction**0.5
        scale = self.loss_scale + self.initial_penalty
        allowed_change = jnp.clip(_LOSS_CHANGE * self.recent_loss, _MIN_LOSS_CHANGE * scale, _MAX_LOSS_CHANGE * scale)
        # A leaf that uses less than an equal part of the allowed change, such as a new head, keeps its step size.
        limits = allowed_change / jnp.minimum(loss_changes.sum(), len(leaves) * loss_changes)
        return adapted._replace(limits=jnp.where(allowed_change > 0, jnp.minimum(limits, 1), 1))

    def _update_log_factors(
        self, leaves: Sequence[jax.Array], tables: Collection[int], recent_norm: jax.Array
    ) -> "StepSizes":
        # One leaf's overshoot makes every gradient oscillate. A table's rows are read too rarely to show it.
        is_dense = np.array([i not in tables for i in range(len(leaves))])
        coherence = self.momentum_powers.sum(where=is_dense) / self.gradient_powers.sum(where=is_dense)
        coherence = jnp.nan_to_num(coherence, nan=1)
        # Short epochs also lower the coherence. Only after real overshoot does the gradient fall with the step size.
        reference_norm = jnp.where(self.log_factors.min() >= 0, recent_norm, self.gradient_norm)
        floor = jnp.minimum(jnp.nan_to_num(jnp.log(recent_norm / reference_norm)), 0) - _UNCONDITIONAL_DECREASE
        may_recover = (coherence > 1) | (self.log_factors < floor - _DECREASE)
        change = -jnp.clip(self.log_factors, -_RELAXATION * may_recover, _RELAXATION)
        change = jnp.where((coherence < _LOW_COHERENCE) & (self.log_factors > floor), -_DECREASE, change)
        change = jnp.where(self.momentum_powers > _HIGH_COHERENCE * self.gradient_powers, _INCREASE, change)
        ceiling = jnp.log(jnp.fmax(_MAX_RELATIVE_STEP * self.magnitudes / self._compute_defaults(leaves, tables, 1), 1))
        log_factors = jnp.clip(self.log_factors + change, _MIN_LOG_FACTOR, ceiling)
        return self._replace(log_factors=log_factors, gradient_norm=reference_norm)


def _compute_sums(leaf: jax.Array, moments: Moments, rotated_gradient: jax.Array) -> list[jax.Array]:
    squared_terms = moments.normalize(moments.momentum), moments.normalize(rotated_gradient), leaf
    return [*(jnp.sum(x**2) for x in squared_terms), jnp.sum(jnp.sqrt(moments.squares))]
