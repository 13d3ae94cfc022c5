"""Limits JAX's debug_nans and debug_infs to the user's values, excluding the library's sentinels."""

import contextlib
from collections.abc import Iterator

import jax

from sgdjax.base.pytrees import PyTree, is_inexact


def is_enabled() -> bool:
    return bool(jax.debug_nans.value or jax.debug_infs.value)


@contextlib.contextmanager
def disable_checks() -> Iterator[None]:
    """For programs that use infinity as the initial best score, or reject a trial point whose loss is NaN."""
    with jax.debug_nans(False), jax.debug_infs(False):
        yield


def check_values(tree: PyTree) -> PyTree:
    """Returns `tree`, multiplied by 1 if the checks are enabled, because JAX checks only results of operations."""
    return jax.tree.map(lambda x: x * 1 if is_inexact(x) else x, tree) if is_enabled() else tree
