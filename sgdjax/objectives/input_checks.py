"""Rejects inputs whose dtype would silently change the loss: integers used as reals, and coarse float32 columns."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from sgdjax._jax import dataflow, debugging
from sgdjax._jax.compilation import run_compiled
from sgdjax._jax.staging import replace_tracers
from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree, replace_leaves
from sgdjax.data import frames
from sgdjax.data.arrays import count_rows
from sgdjax.data.rounding import USE_X64, CoarseColumns
from sgdjax.data.sources import Source
from sgdjax.objectives.forms import Objective
from sgdjax.objectives.summands import AuditedLoss, Summands
from sgdjax.state import splitting
from sgdjax.state.naming import Labels
from sgdjax.state.parameters import InPlaceUpdateError, Layout, Model

_SAMPLE_ROWS = 128
_MAX_GRADIENT_SIZE = 256  # up to this parameter count, row gradients are compared as well as row losses
# Relative to the variation between rows. One unit in the last place is four times the mean rounding error.
_MAX_RELATIVE_CHANGE = 0.1


def check_integer_params(objective: Objective, params: PyTree, layout: Layout, source: Source) -> None:
    """Raises a `TypeError` for an integer leaf, which is not trained, if as a float it would have a gradient."""
    named_leaves = jax.tree.leaves_with_path(params)
    for index in splitting.find_untrained_integers(params, layout):
        path, leaf = named_leaves[index]
        float_params = replace_leaves(params, {index: np.ones(np.shape(leaf))})
        trained, float_layout = splitting.split_params(
            float_params, [i for i, carried in layout.list_untrained_slots() if carried]
        )
        model = Model(trained, float_layout.create_model_state(float_params, objective.initial_model_state))
        try:
            function = objective.create_summands(float_layout, model, source, None).get_audited_loss(trained).function
        except (TypeError, ValueError, IndexError, AssertionError, InPlaceUpdateError):
            # The loss requires an integer here, such as an index or a size.
            continue
        position = float_layout.select_trained(list(range(len(named_leaves)))).index(index)
        jaxpr = function.code.jaxpr
        if dataflow.find_numeric_outputs(jaxpr, [jaxpr.invars[len(function.constants) + position]])[0]:
            raise TypeError(
                f"params{jax.tree_util.keystr(path)} holds integers, which are not trained, but the loss uses it as "
                "real numbers. To train it, write 1.0 for 1 or use .astype(float). To hold it fixed, close over it in "
                "the loss, or give a mask the dtype bool."
            )


def check_categorical_columns(loss: AuditedLoss, data: PyTree, example: PyTree) -> None:
    """A categorical Series may be an index or a label. Used as a number, its categories would share one slope."""
    # With two categories, a slope is the same model as a dummy variable.
    columns = {_get_keys(path): leaf for path, leaf in frames.list_columns(data) if frames.count_categories(leaf) > 2}
    if loss.targets_only or not columns:
        return
    jaxpr = loss.function.code.jaxpr
    first_input = len(loss.function.constants) + len(jax.tree.leaves(loss.leading_args))
    for variable, (path, _) in zip(jaxpr.invars[first_input:], jax.tree.leaves_with_path(example), strict=False):
        column = columns.get(_get_keys(path))
        if column is not None and dataflow.find_numeric_outputs(jaxpr, [variable])[0]:
            raise TypeError(
                f"Column {column.name!r} has dtype category, but the loss uses it as a number. Encode it with "
                "pd.get_dummies, index a parameter with its .cat.codes, or convert it with .astype(float)."
            )


def _get_keys(path: jax.tree_util.KeyPath) -> tuple[str, ...]:
    """Returns the keys of `path`, except the attribute under which a `PartialDict` holds its columns."""
    return tuple(str(key) for key in path if key != jax.tree_util.GetAttrKey("valid"))


def check_rounding(summands: Summands, params: PyTree, rows: PyTree, candidates: Sequence[CoarseColumns]) -> None:
    """Perturbs the candidate columns of each leaf by one unit in the last place, and compares losses and gradients.

    A `Linear` loss needs no such check, since the range of a column determines its rounding error.
    """
    if not candidates or summands.is_linear or not summands.has_row_losses or pytrees.is_traced((summands, rows)):
        return
    indices = np.linspace(0, count_rows(rows) - 1, _SAMPLE_ROWS).astype(int)
    with jax.core.eval_context(), debugging.disable_checks(), np.errstate(all="ignore"):
        sample = jax.tree.map(lambda leaf: np.asarray(leaf)[indices], rows)
        params = replace_tracers(params)
        original = np.asarray(run_compiled(_compute_row_outputs, summands, params, sample))
        variation = np.mean(abs(original - np.median(original, 0)), 0)
        for candidate in candidates:
            perturbed = np.asarray(
                run_compiled(_compute_row_outputs, summands, params, _perturb_columns(sample, candidate))
            )
            if np.any((np.mean(abs(perturbed - original), 0) > _MAX_RELATIVE_CHANGE * variation) & (variation > 0)):
                raise ValueError(
                    f"Rounding data{candidate.path} to float32 changes the loss materially, since its values are far "
                    f"from 0. Subtract a constant from them, use the default method in an eager call, or {USE_X64}"
                )


def _perturb_columns(rows: PyTree, candidate: CoarseColumns) -> PyTree:
    def perturb_leaf(path: jax.tree_util.KeyPath, leaf: np.ndarray) -> np.ndarray:
        if jax.tree_util.keystr(path) != candidate.path:
            return leaf
        is_perturbed = np.isin(np.arange(leaf[0].size), candidate.indices).reshape(leaf.shape[1:])
        return np.where(is_perturbed, np.nextafter(leaf, leaf.dtype.type(np.inf)), leaf)

    return jax.tree.map_with_path(perturb_leaf, rows)


def _compute_row_outputs(summands: Summands, params: PyTree, rows: PyTree) -> jax.Array:
    """Returns a matrix with one row per example: its loss and, for a small model, its gradient."""
    if pytrees.count_elements(params) > _MAX_GRADIENT_SIZE:
        return summands.compute_losses(params, rows)[:, None]
    leaves = jax.tree.leaves(summands.compute_row_slopes(params, rows))
    return jnp.concatenate([leaf.real.reshape(len(leaf), -1) for leaf in leaves], 1)


def match_column_labels(loss: AuditedLoss, data: PyTree, row_spec: PyTree) -> Labels:
    """For each trained leaf that the loss multiplies directly by a DataFrame's row, the names of its columns."""
    tables = {_get_keys(path): frames.get_column_labels(leaf) for path, leaf in frames.list_columns(data)}
    if loss.targets_only or not any(tables.values()):
        return ()
    jaxpr = loss.function.code.jaxpr
    variables = jaxpr.invars[len(loss.function.constants) :]
    leaf_count = len(jax.tree.leaves(loss.leading_args))
    labels = {}
    for variable, (path, _) in zip(variables[leaf_count:], jax.tree.leaves_with_path(row_spec), strict=True):
        if columns := tables.get(_get_keys(path)):
            for index in dataflow.find_coefficients(jaxpr, variable, dict(enumerate(variables[:leaf_count]))):
                labels[index] = tuple(map(str, columns))
    return tuple(labels.items())
