"""Searches for counterexamples to the theory's hypotheses. Finding none is evidence, not proof."""

import dataclasses
from collections.abc import Callable, Iterator
from statistics import NormalDist

import jax
import numpy as np

from sgdjax.base import pytrees
from sgdjax.base.checks import check_non_negative, validate_integer
from sgdjax.base.pytrees import PyTree
from sgdjax.objectives.forms import Loss
from sgdjax.theory.finite_sum import FiniteSum, create_float64_sum

_FALSE_POSITIVE_RATE = 1e-6
_KRYLOV_DIMENSION = 12


@dataclasses.dataclass(frozen=True)
class Counterexample:
    """At these `points`, the quantity that `claim` describes is `found`, against the `limit` claimed."""

    claim: str
    points: tuple[PyTree, ...]
    found: float
    limit: float


def check_unbiased(
    estimator: Callable[[PyTree, jax.Array], PyTree],
    loss: Loss,
    params: PyTree,
    data: PyTree,
    *,
    key: jax.Array,
    draws: int = 10_000,
) -> Counterexample | None:
    """Tests E estimator(params, key) = ∇Q(params), entry by entry. The false positive rate is about 1e-6.

    Args:
        estimator: The function `estimator(params, key)`, which returns a random gradient.
        loss: A loss of one example, or an objective.
        params: The point at which to test.
        data: The data, in memory.
        key: A random key.
        draws: The number of estimates to average.

    Returns:
        A `Counterexample`, or None if none was found.

    Raises:
        ValueError: If the estimator does not return one number for each parameter.

    >>> y = jnp.array([1.0, 2.0, 3.0, 6.0])
    >>> never_last = lambda w, key: w - y[jax.random.randint(key, (), 0, 3)]
    >>> sgdjax.theory.check_unbiased(never_last, lambda w, y: (w - y) ** 2 / 2, 0.0, y, key=jax.random.key(0)).limit
    -3.0
    """
    keys = jax.random.split(key, validate_integer("draws", draws, 100))
    with create_float64_sum(loss, params, data) as q:
        exact_gradient = q.run_kernel(FiniteSum.compute_loss_and_gradient, q.flat_params)[1]
    draw_estimates = jax.jit(jax.vmap(lambda key: pytrees.ravel(estimator(params, key))))
    error_sum = 0 * exact_gradient
    squared_error_sum = 0 * exact_gradient
    block_size = int(np.clip(2**22 // len(exact_gradient), 1, draws))
    for start in range(0, draws, block_size):
        block = np.asarray(draw_estimates(keys[start : start + block_size]))
        if block.shape[1:] != exact_gradient.shape:
            raise ValueError(f"The estimator returns {block.shape[1]} elements, but params has {len(exact_gradient)}.")
        error_sum = error_sum + (block - exact_gradient).sum(0)
        squared_error_sum = squared_error_sum + ((block - exact_gradient) ** 2).sum(0)
    bias = error_sum / draws
    standard_deviation = np.sqrt(np.maximum(squared_error_sum / draws - bias**2, 0))
    z_score = -NormalDist().inv_cdf(_FALSE_POSITIVE_RATE / (2 * len(exact_gradient)))  # with Bonferroni correction
    tolerance = z_score * standard_deviation / np.sqrt(draws)
    # The first term covers a rare large draw that the sample missed, and the second covers rounding error.
    tolerance += (
        15 * np.abs(block).max() / draws + 100 * jax.numpy.finfo(block.dtype).eps * np.abs(exact_gradient).max()
    )
    worst_index = int(np.argmax(np.nan_to_num(np.abs(bias) - tolerance, nan=np.inf)))
    if abs(bias[worst_index]) <= tolerance[worst_index]:
        return None
    claim = f"the mean of the estimator's entry {worst_index}"
    return Counterexample(
        claim, (params,), float(exact_gradient[worst_index] + bias[worst_index]), float(exact_gradient[worst_index])
    )


def check_smoothness(
    loss: Loss, params: PyTree, data: PyTree, L: float, *, key: jax.Array, radius: float = 1.0, trials: int = 32
) -> Counterexample | None:
    """Searches within `radius` of `params` for w, z with |∇Q(z) − ∇Q(w)| > L |z − w|.

    Args:
        loss: A loss of one example, or an objective.
        params: The centre of the search.
        data: The data, in memory.
        L: The smoothness that is claimed.
        key: A random key.
        radius: The maximum distance from `params`.
        trials: The number of points from which to search.

    Returns:
        A `Counterexample`, or None if none was found.

    >>> result = sgdjax.theory.check_smoothness(lambda w, y: (w - y) ** 2, 0.0, np.ones(3), 1.5, key=jax.random.key(0))
    >>> round(result.found, 6)
    2.0
    """
    with create_float64_sum(loss, params, data) as q:
        for w, z, gradient_change, noise in _generate_point_pairs(q, key, radius, trials, 1):
            distance = np.linalg.norm(z - w)
            if not np.linalg.norm(gradient_change) <= L * distance * (1 + 1e-9) + noise:
                ratio = np.linalg.norm(gradient_change) / distance
                return _create_counterexample(q, "|∇Q(z) − ∇Q(w)| / |z − w|", w, z, ratio, L)
    return None


def check_strong_convexity(
    loss: Loss, params: PyTree, data: PyTree, m: float, *, key: jax.Array, radius: float = 1.0, trials: int = 32
) -> Counterexample | None:
    """Searches within `radius` of `params` for w, z with (∇Q(z) − ∇Q(w))·(z − w) < m |z − w|².

    Args:
        loss: A loss of one example, or an objective.
        params: The centre of the search.
        data: The data, in memory.
        m: The strong convexity that is claimed.
        key: A random key.
        radius: The maximum distance from `params`.
        trials: The number of points from which to search.

    Returns:
        A `Counterexample`, or None if none was found.

    >>> sgdjax.theory.check_strong_convexity(lambda w, y: w**4, 0.0, np.ones(3), 0.01, key=jax.random.key(0)).limit
    0.01
    """
    with create_float64_sum(loss, params, data) as q:
        for w, z, gradient_change, noise in _generate_point_pairs(q, key, radius, trials, -1):
            distance = np.linalg.norm(z - w)
            if not gradient_change @ (z - w) >= (m - 1e-9 * abs(m)) * distance**2 - noise * distance:
                ratio = gradient_change @ (z - w) / distance**2
                return _create_counterexample(q, "(∇Q(z) − ∇Q(w))·(z − w) / |z − w|²", w, z, ratio, m)
    return None


def _generate_point_pairs(
    q: FiniteSum, key: jax.Array, radius: float, trials: int, sign: int
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, float]]:
    """Yields w, z, ∇Q(z) − ∇Q(w) and its rounding error, for pairs of points at distances of many magnitudes.

    In high dimensions a random direction measures only the mean curvature. Each trial therefore builds a Krylov basis
    from gradient differences, and ends with its direction of maximum (`sign` = 1) or minimum (−1) curvature.
    """
    check_non_negative("radius", radius, zero=False)
    rng = np.random.default_rng(np.asarray(jax.random.bits(key, (4,), np.uint32)))
    center = q.flat_params

    def compute_gradient(x: np.ndarray) -> np.ndarray:
        return q.run_kernel(FiniteSum.compute_loss_and_gradient, x)[1]

    for trial in range(validate_integer("trials", trials, 1)):
        offset = radius * rng.uniform() if trial % 8 else 0.0
        w = center + offset * _normalise(rng.standard_normal(len(center)))
        distance = (radius - offset) * 10 ** rng.uniform(-3, 0)
        gradient = compute_gradient(w)
        noise = 1e-12 * (np.linalg.norm(gradient) + np.sqrt(q.run_kernel(FiniteSum.compute_variance, w)))
        basis = [_normalise(rng.standard_normal(len(center)))]
        gradient_changes = []
        for _ in range(min(len(center), 4 * _KRYLOV_DIMENSION if trial == 0 else _KRYLOV_DIMENSION)):
            gradient_changes.append(compute_gradient(w + distance * basis[-1]) - gradient)
            yield w, w + distance * basis[-1], gradient_changes[-1], noise
            residual = gradient_changes[-1] - np.array(basis).T @ (np.array(basis) @ gradient_changes[-1])
            if not np.linalg.norm(residual) > 1e-6 * np.linalg.norm(gradient_changes[-1]):
                break
            basis.append(_normalise(residual))
        subspace = np.array(basis[: len(gradient_changes)])
        curvature = subspace @ np.array(gradient_changes).T
        eigenvalues, eigenvectors = np.linalg.eigh(curvature + curvature.T)
        direction = _normalise(eigenvectors[:, np.abs(eigenvalues).argmax() if sign > 0 else 0] @ subspace)
        for z in (w + distance * direction, w - distance * direction):
            yield w, z, compute_gradient(z) - gradient, noise


def _normalise(v: np.ndarray) -> np.ndarray:
    return v / np.linalg.norm(v)


def _create_counterexample(
    q: FiniteSum, claim: str, w: np.ndarray, z: np.ndarray, actual: float | np.floating | np.ndarray, limit: float
) -> Counterexample:
    points = tuple(q.problem.layout.merge(q.unravel(x)) for x in (w, z))
    return Counterexample(claim, points, float(actual), limit)
