"""The delta method: the covariance of a function of the parameters, from its Jacobian."""

import enum
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sgdjax._jax.compilation import run_compiled
from sgdjax._jax.placement import with_host_preference
from sgdjax._jax.staging import Staged, stage
from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree
from sgdjax.newton.backend import Array, get_namespace
from sgdjax.runs.precision import prepare_in_float64
from sgdjax.state.parameters import Layout, promote_to_float64

MAX_PARAMETER_COUNT = 4096  # for which a covariance matrix is formed
_MAX_DIVERGENT_FRACTION = 0.01  # of a variance; with more along divergent directions, the quantity is undetermined


class Reason(enum.IntEnum):
    """Why a parameter has no finite error."""

    NONE = 0
    UNDETERMINED = 1
    FIXED = 2
    ON_A_BOUND = 3
    HELD_AT_ZERO = 4


def _sum_row_squares(matrix: Array) -> Array:
    return np.einsum("ij,ij->i", matrix, matrix) if isinstance(matrix, np.ndarray) else (matrix**2).sum(1)


class ErrorFactors(NamedTuple):
    """Matrices with a row for each estimated quantity. A function of those has its Jacobian times each matrix."""

    root: Array  # root @ root.T is the covariance
    resolved: Array  # the directions with curvature, scaled to a curvature of 1
    unresolved: Array  # the directions without any, scaled as if they had the least that rounding can show
    divergent: Array  # the resolved directions along which the minimiser is at infinity

    def find_undetermined(self, margin: float = 1.0) -> Array:
        """`margin` allows for the rounding errors of a Jacobian, which the unresolved directions magnify."""
        resolved, unresolved, divergent = map(_sum_row_squares, self[1:])
        return (unresolved > margin * resolved) | (divergent > _MAX_DIVERGENT_FRACTION * resolved)

    def compute_errors(self, reasons: Array) -> tuple[Array, Array]:
        """The standard errors, and the covariance or None if it is too large. A `root` of NaN marks a failure."""
        xp = get_namespace(self.root)
        variances = _sum_row_squares(self.root)
        has_error = reasons == Reason.NONE
        is_infinite = (reasons == Reason.UNDETERMINED) & ~xp.isnan(variances)
        errors = xp.where(is_infinite, xp.inf, xp.where(has_error, xp.sqrt(variances), xp.nan))
        if len(errors) > MAX_PARAMETER_COUNT:
            return errors, None
        covariance = xp.where(has_error[:, None] & has_error[None], self.root @ self.root.T, xp.nan)
        return errors, xp.where(xp.diag(is_infinite), xp.inf, covariance)


@with_host_preference
def propagate(
    fn: Callable[[PyTree], PyTree], params: PyTree, layout: Layout | None, factors: ErrorFactors, reasons: Array
) -> tuple[PyTree, ErrorFactors, Array]:
    """Returns fn(params), its factors and its reasons, in the dtype of `factors`."""

    def stage_function(_: None, is_promoted: bool) -> tuple[PyTree, Staged]:
        def call(point: PyTree) -> PyTree:
            outputs = fn(point if layout is None else replace(layout, is_promoted=is_promoted).restore(point))
            if any(map(jnp.iscomplexobj, jax.tree.leaves(outputs))) or not jax.tree.leaves(outputs):
                raise TypeError(f"fn must return a real array, or a pytree of real arrays, but it returned {outputs}.")
            return jax.tree.map(lambda leaf: jnp.asarray(leaf, float), outputs)

        point = promote_to_float64(params) if is_promoted else jax.tree.map(jnp.asarray, params)
        return point, stage(call, point)

    (point, function), precision = prepare_in_float64(stage_function, None, (params, factors))
    with precision.activate(), jax.default_matmul_precision("highest"):
        values, jacobian = run_compiled(_compute_jacobian, function, point)
        if not pytrees.is_traced((jacobian, factors)):
            values, jacobian, factors, reasons = jax.device_get((values, jacobian, factors, reasons))
        xp = get_namespace(jacobian)
        dtype = factors.root.dtype
        new_factors = ErrorFactors(*((jacobian @ matrix.astype(jacobian.dtype)).astype(dtype) for matrix in factors))
        margin = float(xp.finfo(dtype).eps) ** -0.5 / 16
        new_reasons = xp.where(new_factors.find_undetermined(margin), np.int32(Reason.UNDETERMINED), np.int32(0))
        # A function of constrained parameters alone inherits their reason.
        is_read = jacobian != 0
        is_free = (is_read & (reasons <= Reason.UNDETERMINED)[None]).any(1)
        new_reasons = xp.where(is_free, new_reasons, xp.where(is_read, reasons[None], 0).max(1))
        return jax.tree.map(lambda leaf: leaf.astype(dtype)[()], values), new_factors, new_reasons


def _compute_jacobian(function: Staged, params: PyTree) -> tuple[PyTree, jax.Array]:
    def call_flat(vector: jax.Array) -> tuple[jax.Array, PyTree]:
        outputs = function(pytrees.unravel(vector, params))
        return pytrees.ravel(outputs), outputs

    operations = function.code.operations
    is_wide = pytrees.count_elements(function.outputs) < pytrees.count_elements(params)
    is_reverse = "custom_vjp_call" in operations or (is_wide and "while" not in operations)
    return (jax.jacrev if is_reverse else jax.jacfwd)(call_flat, has_aux=True)(pytrees.ravel(params))[::-1]
