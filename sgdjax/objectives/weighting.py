"""Data of the form (x, y, weights)."""

import chex
import jax
import jax.numpy as jnp
import numpy as np

from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree
from sgdjax.data import arrays
from sgdjax.data.batches import expand_to_rank
from sgdjax.objectives.coverage import get_array_module


def prepare_weighted_columns(
    objective_name: str, data: object, reads_x_safely: bool, is_chunk: bool = False
) -> tuple[PyTree, ...]:
    """Scales the weights of `data` to a mean of 1, and overwrites each row of weight 0 with the row of largest weight.

    A row of weight 0 then has no effect, even if it held NaN. If `reads_x_safely`, a finite x is left unchanged.
    The weights of one chunk of a stream are not scaled, and may all be 0.
    """
    if not isinstance(data, tuple | list) or len(data) not in (2, 3):
        x_name = "X" if reads_x_safely else "x"
        hint = "Each chunk of a Stream must have it." if is_chunk else "For a file read in chunks, use sgdjax.Stream."
        raise TypeError(f"{objective_name} needs data of the form ({x_name}, y) or ({x_name}, y, weights). {hint}")
    if len(data) == 2 or data[2] is None:
        return tuple(data[:2])
    if is_chunk and not np.any(data[2]):
        return jax.tree.map(lambda x: x[:0], (*data[:2], np.asarray(data[2])))
    weights = arrays.validate_weights("weights", data[2])
    weights = weights if is_chunk else weights / (weights.mean() if len(weights) else 1)
    if not pytrees.is_traced(weights) and weights.all():
        return *data[:2], weights

    def fill_column(column: chex.Array) -> chex.Array:
        if isinstance(column, np.memmap) or len(column) != len(weights):  # unequal lengths are reported later
            return column
        module = get_array_module(column, weights) if isinstance(column, np.ndarray) else jnp
        return module.where(
            expand_to_rank(weights > 0, column.ndim), column, module.asarray(column)[weights.argmax()][None]
        )

    def is_safe_to_read(x: PyTree) -> bool:
        if hasattr(x, "tocsr"):
            return True
        return not pytrees.is_traced(x) and all(
            np.isfinite(np.sum(a)) for a in jax.tree.leaves(arrays.as_arrays(x, "data[0]"))
        )

    def fill_entry(index: int) -> PyTree:
        return jax.tree.map(fill_column, arrays.as_arrays(data[index], f"data[{index}]"))

    x = data[0] if reads_x_safely and is_safe_to_read(data[0]) else fill_entry(0)
    return x, fill_entry(1), weights
