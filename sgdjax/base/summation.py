"""Sums that stay accurate over billions of terms."""

import jax
import optax

from sgdjax.base.pytrees import PyTree, zeros_like
from sgdjax.base.values import stored_as, value


@stored_as("total excess")
@value
class CompensatedSum:
    """Kahan's running sum of pytrees."""

    total: PyTree
    excess: PyTree

    @classmethod
    def from_value(cls, tree: PyTree) -> "CompensatedSum":
        return cls(tree, zeros_like(tree))

    def add(self, term: PyTree) -> "CompensatedSum":
        term = jax.tree.map(lambda t, e: t.astype(e.dtype) - e, term, self.excess)
        total = jax.tree.map(jax.lax.add, self.total, term)
        return CompensatedSum(total, optax.tree.sub(optax.tree.sub(total, self.total), term))
