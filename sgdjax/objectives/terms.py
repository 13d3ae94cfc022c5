"""The combined penalties and constraints of an objective, in the form that methods apply."""

from collections.abc import Callable
from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from sgdjax._jax.staging import Staged
from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree
from sgdjax.base.values import value

_PROJECTION_STEP_SIZE = 1e-30  # a proximal step this small only projects, and unlike 0 cannot cause 0 / 0
_RELATIVE_MAPPING_STEP = 0.01  # step length of the gradient mapping, as a fraction of the parameter norm


@value
class CustomTerm:
    """A user's penalty. Its functions take all the trained parameters, and leave uncovered ones unchanged."""

    prox: Staged
    cost: Staged | None
    covered: PyTree
    ridge: ArrayLike = 0.0  # the strength of L2 on the covered parameters


@value
class PenaltyTerms:
    """All of an objective's penalties. Each field is None, or has a weight or bound for each trained leaf."""

    l1: PyTree = None
    l2: PyTree = None
    lower: PyTree = None
    upper: PyTree = None
    center: PyTree = None
    in_ball: PyTree = None
    radius: chex.Numeric | None = None
    custom: CustomTerm | None = None

    @property
    def is_smooth(self) -> bool:
        return self.l1 is None and self.lower is None and self.is_separable

    @property
    def is_separable(self) -> bool:
        """Whether the proximal step acts on each element independently."""
        return self.radius is None and self.custom is None

    @property
    def has_value(self) -> bool:
        """Whether `compute_value` includes every penalty."""
        return self.custom is None or self.custom.cost is not None

    def map_settings(self, transform: Callable[[PyTree], PyTree]) -> "PenaltyTerms":
        """Returns the terms that apply to `transform(params)`."""
        names = ("l1", "l2", "lower", "upper", "center", "in_ball")
        return replace(
            self, **{name: transform(getattr(self, name)) for name in names if getattr(self, name) is not None}
        )

    def select_leaf(self, leaf_index: int) -> "PenaltyTerms":
        return self.map_settings(lambda tree: jax.tree.leaves(tree)[leaf_index])

    def without_l2(self) -> "PenaltyTerms":
        return replace(self, l2=None)

    def compute_value(self, params: PyTree) -> jax.Array:
        """Returns the penalty at a feasible point."""
        dtype = pytrees.get_real_dtype(params)
        total = jnp.zeros((), dtype)
        for strengths, compute_term in ((self.l1, jnp.abs), (self.l2, lambda w: (w * w.conj()).real / 2)):
            if strengths is not None:
                for strength, w in zip(jax.tree.leaves(strengths), jax.tree.leaves(params), strict=True):
                    total += jnp.sum(strength * compute_term(w)).astype(dtype)
        return total if self.custom is None or self.custom.cost is None else total + self.custom.cost(params)

    def add_l2_gradient(self, params: PyTree, gradient: PyTree) -> PyTree:
        return gradient if self.l2 is None else jax.tree.map(lambda g, s, w: g + s * w, gradient, self.l2, params)

    def prox(self, params: PyTree, step_size: PyTree) -> PyTree:
        """Returns argmin_v penalty(v) + |v − params|² / (2 step_size). If separable, `step_size` may be per element."""
        step_sizes = jax.tree.broadcast(step_size, params)
        if self.l1 is not None:
            params = jax.tree.map(
                lambda w, s, size: soft_threshold(w, jnp.asarray(size, s.dtype) * s), params, self.l1, step_sizes
            )
        if self.l2 is not None:
            params = jax.tree.map(
                lambda w, s, size: w / (1 + jnp.asarray(size, s.dtype) * s), params, self.l2, step_sizes
            )
        if self.custom is not None:
            # With r = ridge, prox of h + r |v|² / 2 at step t is prox of h at w / (1 + t r) and step t / (1 + t r).
            size = jnp.asarray(step_size, pytrees.get_real_dtype(params))
            params = self.custom.prox(params, size / (1 + size * jnp.asarray(self.custom.ridge, size.dtype)))
        return self._project_onto_box_or_ball(params)

    def project(self, params: PyTree) -> PyTree:
        """Returns the nearest point that satisfies the constraints."""
        if self.custom is not None:
            projected = self.custom.prox(params, jnp.asarray(_PROJECTION_STEP_SIZE, pytrees.get_real_dtype(params)))
            params = optax.tree.where(pytrees.is_all_finite(projected), projected, params)
        return self._project_onto_box_or_ball(params)

    def _project_onto_box_or_ball(self, params: PyTree) -> PyTree:
        if self.lower is not None:
            params = jax.tree.map(jnp.clip, params, self.lower, self.upper)
        if self.radius is None:
            return params
        offset = self._compute_ball_offset(params)
        distance = pytrees.norm(offset)
        scale = self.radius / jnp.maximum(distance, self.radius)

        def project_leaf(w: jax.Array, center: jax.Array, leaf_offset: jax.Array, in_ball: jax.Array) -> jax.Array:
            return jnp.where(in_ball & (scale < 1), center + scale.astype(w.dtype) * leaf_offset, w)

        return jax.tree.map(project_leaf, params, self.center, offset, self.in_ball)

    def is_infeasible(self, params: PyTree, eps: float) -> jax.Array | bool:
        """Whether `params` violates the constraints by more than a relative distance of 4 `eps`."""
        projected = self.project(params)
        if projected is params:
            return False
        return pytrees.norm(optax.tree.sub(params, projected)) > 4 * eps * pytrees.norm(projected)

    def compute_min_subgradient(self, params: PyTree, gradient: PyTree) -> PyTree:
        """Returns the minimum-norm subgradient of loss plus penalty, given the loss's `gradient`."""
        gradient = self.add_l2_gradient(params, gradient)
        if self.l1 is not None:
            gradient = jax.tree.map(_add_l1_subgradient, gradient, params, self.l1)
        if self.lower is not None:
            gradient = jax.tree.map(_zero_at_active_bounds, gradient, params, self.lower, self.upper)
        if self.custom is not None:
            return self._compute_gradient_mapping(self.custom, params, gradient)
        if self.radius is None:
            return gradient
        offset = self._compute_ball_offset(params)
        is_on_boundary = pytrees.norm(offset) >= self.radius * (1 - 16 * jnp.finfo(pytrees.get_real_dtype(params)).eps)
        multiplier = jnp.maximum(-pytrees.dot(gradient, offset), 0) / self.radius**2
        return pytrees.add_scaled(gradient, jnp.where(is_on_boundary, multiplier, 0), offset)

    def _compute_gradient_mapping(self, custom: CustomTerm, params: PyTree, gradient: PyTree) -> PyTree:
        """Returns (w − prox(w − t g, t)) / t, which tends to the minimum-norm subgradient as t → 0."""
        step_size = _RELATIVE_MAPPING_STEP * pytrees.norm(params) / pytrees.norm(gradient)
        step_size = jnp.where(jnp.isfinite(step_size) & (step_size > 0), step_size, 1)
        next_params = custom.prox(pytrees.add_scaled(params, -step_size, gradient), step_size)

        def map_leaf(g: jax.Array, w: jax.Array, next_w: jax.Array, covered: jax.Array) -> jax.Array:
            return jnp.where(covered, (w - next_w) / step_size.astype(w.dtype), g)

        return jax.tree.map(map_leaf, gradient, params, next_params, custom.covered)

    def _compute_ball_offset(self, params: PyTree) -> PyTree:
        return jax.tree.map(lambda w, z, inside: jnp.where(inside, w - z, 0), params, self.center, self.in_ball)


def soft_threshold(w: jax.Array, threshold: chex.Numeric) -> jax.Array:
    return w - jnp.clip(w, -threshold, threshold)


def _add_l1_subgradient(gradient: jax.Array, w: jax.Array, strength: jax.Array) -> jax.Array:
    return jnp.where(w == 0, soft_threshold(gradient, strength), gradient + strength * jnp.sign(w))


def _zero_at_active_bounds(gradient: jax.Array, w: jax.Array, lower: jax.Array, upper: jax.Array) -> jax.Array:
    return jnp.where(((w <= lower) & (gradient > 0)) | ((w >= upper) & (gradient < 0)), 0, gradient)
