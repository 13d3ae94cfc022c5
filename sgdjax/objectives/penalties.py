"""The public penalty and constraint types."""

import abc
from collections.abc import Callable, Iterable
from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sgdjax._jax.staging import stage
from sgdjax.base import pytrees
from sgdjax.base.checks import check_non_negative
from sgdjax.base.pytrees import PyTree
from sgdjax.base.values import Value
from sgdjax.objectives.coverage import Coverage, get_array_module
from sgdjax.objectives.terms import CustomTerm, PenaltyTerms
from sgdjax.state import splitting


class Penalty(Value):
    """The base class of penalties and constraints h(w). A subclass declares its settings as fields, and defines `prox`.

    Its functions get the parameters with None for each leaf that is untrained or outside the mask of `Penalized`.

    >>> class NonNegative(sgdjax.extend.Penalty):
    ...     def prox(self, params, step_size):
    ...         return jax.tree.map(jax.nn.relu, params)
    >>> objective = sgdjax.Penalized(lambda w, y: (w - y) ** 2, NonNegative())
    >>> float(sgdjax.minimize(objective, 1.0, -jnp.ones(9), sgdjax.SAGA(), key=jax.random.key(0), epochs=9).params)
    0.0
    """

    needs_real_parameters = False

    @abc.abstractmethod
    def prox(self, params: PyTree, step_size: jax.Array) -> PyTree:
        """Returns argmin_v h(v) + |v − params|² / (2 step_size). For a constraint, that is the projection onto it."""

    def cost(self, params: PyTree) -> ArrayLike | None:
        """Returns h(params), which is added to the reported losses. The default, None, suits a constraint."""
        return None

    def add_to(self, terms: PenaltyTerms, coverage: Coverage) -> PenaltyTerms:
        """Returns `terms` with this penalty added."""
        name = type(self).__name__
        params = coverage.params
        if terms.custom is not None:
            raise ValueError(f"{name} cannot join another penalty of your own. Write one whose prox does both.")

        def prox(params: PyTree, step_size: jax.Array) -> PyTree:
            covered = coverage.select_covered(params)
            result = self.prox(covered, step_size)
            if list(map(jnp.shape, jax.tree.leaves(result))) != list(map(jnp.shape, jax.tree.leaves(covered))):
                raise ValueError(
                    f"The prox of {name} must return the shapes that it gets, {jax.tree.map(jnp.shape, covered)}, "
                    f"but it returned {jax.tree.map(jnp.shape, result)}."
                )
            return coverage.replace_covered(params, result)

        def cost(params: PyTree) -> jax.Array | None:
            penalty_value = self.cost(coverage.select_covered(params))
            if penalty_value is not None and jnp.shape(penalty_value) != ():
                raise ValueError(
                    f"The value of {name} must be one number, but it has shape {jnp.shape(penalty_value)}."
                )
            return None if penalty_value is None else jnp.asarray(penalty_value, dtype)

        dtype = pytrees.get_real_dtype(params)
        staged_prox = stage(prox, params, np.zeros((), dtype))
        staged_cost = stage(cost, params)
        custom = CustomTerm(staged_prox, None if staged_cost.outputs is None else staged_cost, coverage.mask)
        return replace(terms, custom=custom)


class Prox(Penalty):
    """A penalty or a constraint h(w) of your own, given by its proximal step.

    It works with `SGD`, `SAGA`, `SVRG` and methods of your own. Both functions get the parameters with None for each
    leaf that is untrained or outside the mask of `Penalized`, such as the bias of a `Linear`.

    Args:
        fn: The function `fn(params, step_size)`, which returns argmin_v h(v) + |v − params|² / (2 step_size).
        value: The function `value(params)`, which returns h(params). Without it, the reported losses leave h out.

    >>> onto_simplex = sgdjax.Prox(lambda w, step_size: optax.projections.projection_simplex(w))
    >>> objective = sgdjax.Penalized(lambda w, y: jnp.sum((w - y) ** 2), onto_simplex)
    >>> y = jnp.array([[2.0, 1.5]])
    >>> fit = sgdjax.minimize(objective, jnp.zeros(2), y, sgdjax.SGD(0.5), key=jax.random.key(0), steps=1)
    >>> fit.params.tolist()
    [0.75, 0.25]
    """

    fn: Callable[[PyTree, jax.Array], PyTree]
    value: Callable[[PyTree], ArrayLike] | None = None

    def __post_init__(self) -> None:
        if not callable(self.fn) or not (self.value is None or callable(self.value)):
            raise TypeError("Prox takes the functions fn(params, step_size) and, optionally, value(params).")

    def prox(self, params: PyTree, step_size: jax.Array) -> PyTree:
        return self.fn(params, step_size)

    def cost(self, params: PyTree) -> ArrayLike | None:
        return None if self.value is None else self.value(params)


class _StructuredPenalty(Penalty):
    """A penalty of known form, so that `Auto` can model it and sparse steps can defer its proximal step."""

    needs_real_parameters = True

    def _create_terms(self, params: PyTree) -> PenaltyTerms:
        trained, layout = splitting.split_params(params)
        return self.add_to(PenaltyTerms(), Coverage.from_mask(None, True, layout, trained))

    def prox(self, params: PyTree, step_size: jax.Array) -> PyTree:
        return self._create_terms(params).prox(params, step_size)

    def cost(self, params: PyTree) -> jax.Array:
        return self._create_terms(params).compute_value(params)


def _check_strength(name: str, strength: PyTree) -> None:
    for leaf in jax.tree.leaves(strength) or [strength]:
        if np.ndim(leaf) == 0:
            check_non_negative(name, leaf)
        elif not pytrees.is_traced(leaf) and not np.all(np.isfinite(values := np.asarray(leaf)) & (values >= 0)):
            raise ValueError(f"{name} must be finite and at least 0 for every parameter.")


def _merge_settings(old: PyTree, new: PyTree, function_name: str) -> PyTree:
    return (
        new
        if old is None
        else jax.tree.map(lambda a, b: getattr(get_array_module(a, b), function_name)(a, b), old, new)
    )


class L2(_StructuredPenalty):
    """The penalty Σ_j strength_j w_j² / 2.

    Args:
        strength: A number, an array with one for each parameter, or a pytree of those in the structure of the
            parameters. A dict may name only some of them.

    >>> float(sgdjax.evaluate(sgdjax.Penalized(lambda w, y: w * y, sgdjax.L2(1.0)), 2.0, jnp.zeros(1)))
    2.0
    """

    strength: PyTree
    needs_real_parameters = False

    def __post_init__(self) -> None:
        _check_strength("L2's strength", self.strength)

    def add_to(self, terms: PenaltyTerms, coverage: Coverage) -> PenaltyTerms:
        return replace(
            terms, l2=_merge_settings(terms.l2, coverage.broadcast("L2's strength", self.strength, 0), "add")
        )


class L1(_StructuredPenalty):
    """The penalty Σ_j strength_j |w_j|. Its proximal step gives exact zeros.

    Args:
        strength: A number, an array with one for each parameter, or a pytree of those in the structure of the
            parameters. A dict may name only some of them.

    >>> float(sgdjax.evaluate(sgdjax.Penalized(lambda w, y: w * y, sgdjax.L1(0.5)), -2.0, jnp.zeros(1)))
    1.0
    """

    strength: PyTree

    def __post_init__(self) -> None:
        _check_strength("L1's strength", self.strength)

    def add_to(self, terms: PenaltyTerms, coverage: Coverage) -> PenaltyTerms:
        return replace(
            terms, l1=_merge_settings(terms.l1, coverage.broadcast("L1's strength", self.strength, 0), "add")
        )


class ElasticNet(_StructuredPenalty):
    """The penalty Σ_j l1_j |w_j| + l2_j w_j² / 2.

    Args:
        l1: The strength of the first term, in any form that `L1` takes.
        l2: The strength of the second term, in any form that `L2` takes.

    >>> float(sgdjax.evaluate(sgdjax.Penalized(lambda w, y: w * y, sgdjax.ElasticNet(0.5, 1.0)), 2.0, jnp.zeros(1)))
    3.0
    """

    l1: PyTree
    l2: PyTree

    def __post_init__(self) -> None:
        _check_strength("ElasticNet's l1", self.l1)
        _check_strength("ElasticNet's l2", self.l2)

    def add_to(self, terms: PenaltyTerms, coverage: Coverage) -> PenaltyTerms:
        return L2(self.l2).add_to(L1(self.l1).add_to(terms, coverage), coverage)


class Box(_StructuredPenalty):
    """The constraint lower ≤ w ≤ upper.

    Args:
        lower: A number, an array with one for each parameter, or a pytree of those in the structure of the parameters.
            None is no bound, and a dict may name only some of the parameters.
        upper: The upper bounds, in the same forms.

    >>> objective = sgdjax.Penalized(lambda w, y: (w["a"] - y) ** 2 + (w["b"] - y) ** 2, sgdjax.Box(None, {"a": 1.0}))
    >>> start = {"a": 0.0, "b": 0.0}
    >>> fit = sgdjax.minimize(objective, start, jnp.full(9, 5.0), sgdjax.SGD(0.5), key=jax.random.key(0), steps=1)
    >>> float(fit.params["a"]), float(fit.params["b"])
    (1.0, 5.0)
    """

    lower: PyTree = None
    upper: PyTree = None

    def add_to(self, terms: PenaltyTerms, coverage: Coverage) -> PenaltyTerms:
        lower = _merge_settings(terms.lower, coverage.broadcast("Box's lower", self.lower, -np.inf), "maximum")
        upper = _merge_settings(terms.upper, coverage.broadcast("Box's upper", self.upper, np.inf), "minimum")

        def is_ordered(low: np.ndarray, high: np.ndarray) -> bool:
            return bool(np.all(low <= high))

        if not pytrees.is_traced((lower, upper)) and not jax.tree.all(jax.tree.map(is_ordered, lower, upper)):
            raise ValueError("This Box is empty: each lower bound must be at most its upper bound.")
        return replace(terms, lower=lower, upper=upper)


class Ball(_StructuredPenalty):
    """The constraint |w − center| ≤ radius, over all the penalised parameters together.

    Args:
        radius: A number above 0.
        center: A number, or a pytree in the structure of the parameters. The default is 0.

    >>> objective = sgdjax.Penalized(lambda w, y: (w - y) ** 2, sgdjax.Ball(2.0))
    >>> float(sgdjax.minimize(objective, 0.0, jnp.full(9, 5.0), sgdjax.SGD(0.1), key=jax.random.key(0), steps=9).params)
    2.0
    """

    radius: chex.Numeric
    center: PyTree = None

    def __post_init__(self) -> None:
        check_non_negative("Ball's radius", self.radius, zero=False)

    def add_to(self, terms: PenaltyTerms, coverage: Coverage) -> PenaltyTerms:
        if terms.radius is not None:
            raise ValueError("Two Balls have no joint projection here. Keep one.")
        center = coverage.broadcast("Ball's center", self.center, 0)
        return replace(terms, center=center, in_ball=coverage.mask, radius=self.radius)


def combine_penalties(penalties: Iterable[tuple[Penalty, Coverage]]) -> PenaltyTerms:
    """Sums the penalties. Raises if the composition of their proximal steps is not the proximal step of the sum."""
    terms = PenaltyTerms()
    for penalty, coverage in penalties:
        if penalty.needs_real_parameters and any(map(jnp.iscomplexobj, jax.tree.leaves(coverage.params))):
            raise TypeError(f"{type(penalty).__name__} needs real parameters. Hold real and imaginary parts apart.")
        terms = penalty.add_to(terms, coverage)
    if terms.radius is not None and (
        terms.l1 is not None or terms.lower is not None or _is_nonuniform(terms.l2, terms.in_ball)
    ):
        raise ValueError("Ball combines only with an L2 on the same parameters. Drop the Ball or the other penalty.")
    if terms.custom is None:
        return terms
    covered = terms.custom.covered
    others = [(terms.l1, 0), (terms.lower, -np.inf), (terms.upper, np.inf)]
    if (
        terms.radius is not None
        or _is_nonuniform(terms.l2, covered)
        or any(_has_effect(*other, covered) for other in others)
    ):
        raise ValueError(
            "A penalty of your own can share its parameters only with an L2 of one strength, and cannot join a Ball. "
            "Give the penalties separate masks, or write one prox for their sum."
        )
    if terms.l2 is None:
        return terms
    module = get_array_module(terms.l2, covered)
    strengths = jax.tree.map(lambda s, flags: module.where(flags, s, 0).max(initial=0), terms.l2, covered)
    return replace(terms, custom=replace(terms.custom, ridge=module.stack(jax.tree.leaves(strengths)).max()))


def _get_covered_values(setting: PyTree, covered: PyTree) -> np.ndarray:
    """Returns the distinct values of `setting` among the covered parameters."""
    covered_values = jax.tree.map(lambda s, flags: np.extract(*np.broadcast_arrays(flags, s)), setting, covered)
    return np.unique(np.concatenate(jax.tree.leaves(covered_values)))


def _is_nonuniform(setting: PyTree, covered: PyTree) -> bool:
    if setting is None:
        return False
    if pytrees.is_traced((setting, covered)):  # only the shapes are known
        return any(s.size > flags.size for s, flags in zip(*map(jax.tree.leaves, (setting, covered)), strict=True))
    return len(_get_covered_values(setting, covered)) > 1


def _has_effect(setting: PyTree, neutral: float, covered: PyTree) -> bool:
    """Whether `setting` may differ from `neutral` on a covered parameter. A traced value is assumed to differ."""
    if setting is None:
        return False
    for leaf, flags in zip(jax.tree.leaves(setting), jax.tree.leaves(covered), strict=True):
        if pytrees.is_traced(flags):
            return True
        if flags.any() and (pytrees.is_traced(leaf) or np.any(_get_covered_values(leaf, flags) != neutral)):
            return True
    return False
