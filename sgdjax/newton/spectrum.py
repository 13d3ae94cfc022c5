"""Computes the eigenvectors and eigenvalues of a measured symmetric matrix, including the smallest ones."""

from collections.abc import Callable
from typing import Any, NamedTuple

from sgdjax.newton.backend import Array, compute_geometric_mean, get_namespace, zero_nonfinite

OTHER_LENGTH = 1.37  # real curvature repeats at another length of the basis, and rounding noise does not
_MAX_REFINEMENTS = 2
_TRUSTED_ROUNDINGS = 100  # relative to the largest eigenvalue: a smaller one is measured again
_RESOLVED_ROUNDINGS = 16
_SCALE_DECAY = 0.8
_SCALE_MEMORY = 0.25  # an old scale exceeds the current one by at most eps to minus this power


class Spectrum(NamedTuple):
    """P = S V diag(values) Vᵀ S for each block, where S = diag(scale). The values may be negative."""

    scale: Array
    vectors: Array
    values: Array
    root_diagonal: Array  # √|diag P|


def get_resolution(eps: float) -> float:
    """The fraction of the largest eigenvalue below which one is lost in rounding."""
    return (_RESOLVED_ROUNDINGS * eps) ** 2


def compute_scale(root_diagonal: Array, old_scale: Array = 0.0, min_scale: Array = 0.0) -> Array:
    """A scale shrinks slowly, or a parameter whose effect fades would diverge (Moré, 1978)."""
    xp = get_namespace(root_diagonal)
    max_scale = xp.where(root_diagonal > 0, root_diagonal / xp.finfo(root_diagonal.dtype).eps ** _SCALE_MEMORY, xp.inf)
    scale = xp.maximum(xp.maximum(root_diagonal, xp.minimum(_SCALE_DECAY * old_scale, max_scale)), min_scale)
    return xp.compute_if(~(scale > 0).all(), lambda: xp.where(scale > 0, scale, compute_geometric_mean(scale)), scale)


def compute_spectrum(
    measure: Callable[[Array, Array, Any], tuple[Array, Any]],
    carry: Any,
    ridge: Array,
    unit: Array,
    eps: float,
    choose_scale: Callable[[Array], Array] = compute_scale,
) -> tuple[Spectrum, Any]:
    """Of H + diag(ridge), where measure(basis, is_first, carry) returns basisᵀ H basis and the next `carry`.

    The first basis is diag(1 / unit), where `unit` is a guess at the scale that keeps H from overflowing. Rounding H
    hides eigenvalues below eps, as a column of years beside an intercept has in float32. If there are any, H is
    measured again in the basis of its eigenvectors, which resolves them down to eps².
    """
    xp = get_namespace(unit)
    identity = xp.eye(unit.shape[1], dtype=unit.dtype)[None]

    def find_unresolved(values: Array, measured_values: Array) -> tuple[Array, Array]:
        sizes = abs(values)
        largest = abs(measured_values).max(1, keepdims=True)
        threshold = _TRUSTED_ROUNDINGS * eps * largest
        needs_refinement = ((sizes < threshold) & (threshold > get_resolution(eps) * sizes.max(1, keepdims=True))).any()
        return sizes < eps**0.5 * largest, needs_refinement

    def refine(state: Any) -> Any:
        count, old, is_unresolved, _ = state
        basis = old.vectors / old.scale[:, :, None]
        matrix = zero_nonfinite(measure(basis, xp.asarray(False), carry)[0]) + basis.mT @ (ridge[:, :, None] * basis)
        # One Jacobi step removes what rounding left of the resolved directions, and leaves the Schur complement.
        coupling = xp.where(is_unresolved[:, :, None] & ~is_unresolved[:, None], matrix / old.values[:, None], 0)
        matrix = xp.where(is_unresolved[:, :, None] & is_unresolved[:, None], matrix - coupling @ matrix.mT, 0)
        vectors = old.vectors + old.vectors @ (coupling - coupling.mT)
        # The resolved directions get distinct, larger placeholders, so that eigh leaves them as they are.
        bound = abs(matrix).sum(1).max(1, keepdims=True) + eps**2
        placeholders = xp.where(is_unresolved, 0, bound * xp.linspace(2, 3, unit.shape[1], dtype=unit.dtype)[None])
        values, rotation = xp.eigh(matrix + identity * placeholders[:, None])
        is_placeholder = values > 1.5 * bound
        merged = xp.where(is_placeholder, xp.take_along_axis(old.values, abs(rotation).argmax(1), 1), values)
        spectrum = old._replace(vectors=vectors @ rotation, values=merged)
        return count + 1, spectrum, *find_unresolved(merged, xp.where(is_placeholder, 0, values))

    matrix, carry = measure(identity / unit[:, None], xp.asarray(True), carry)
    matrix = zero_nonfinite(matrix) + identity * (ridge / unit / unit)[:, None]
    root_diagonal = unit * xp.sqrt(abs(matrix.diagonal(axis1=1, axis2=2)))
    scale = choose_scale(root_diagonal)
    factors = scale / unit
    values, vectors = xp.eigh(matrix / factors[:, None] / factors[:, :, None])
    state = 0, Spectrum(scale, vectors, values, root_diagonal), *find_unresolved(values, values)
    return xp.while_loop(lambda state: state[3] & (state[0] < _MAX_REFINEMENTS), refine, state)[1], carry
