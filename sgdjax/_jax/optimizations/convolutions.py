"""Convolutions that stay fast inside a loop on the CPU.

XLA has one fast CPU kernel, for channels-last operands in one group. Outside loops it transposes other convolutions
to that layout. Inside a loop it falls back to scalar code, which is tens of times slower. The convolutions of a
gradient never have the fast layout.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

from sgdjax._jax import jaxprs, tuning
from sgdjax._jax.jaxprs import Equation
from sgdjax._jax.staging import find_staged
from sgdjax.base.pytrees import PyTree

_CONVOLUTION = "conv_general_dilated"
_PATCH_PRODUCT_THRESHOLD = 64  # products per output up to which extracting patches costs more than it saves
MAX_WINDOW_SIZE = 27  # each window offset adds an operation to compile


def convolution_to_products(equation: Equation) -> Equation | None:
    """Rewrites a small-window convolution as slices and matrix products, where XLA's kernel is slow."""
    if equation.primitive.name != _CONVOLUTION or not all(map(is_nonempty_float, equation.invars)):
        return None
    params = equation.params
    kernel_shape = equation.invars[1].aval.shape
    _, channels, *window = (kernel_shape[axis] for axis in params["dimension_numbers"].rhs_spec)
    tap_count = math.prod(window)
    if tap_count > MAX_WINDOW_SIZE or params["batch_group_count"] > 1:
        return None
    is_strided = max(params["window_strides"], default=1) > 1 and tap_count * channels > _PATCH_PRODUCT_THRESHOLD
    is_transposed = max(params["lhs_dilation"], default=1) > 1
    if is_transposed and params["feature_group_count"] == 1:
        convolve = _convolve_overlap_add
    elif is_strided or tap_count == 1 or params["feature_group_count"] > 1:
        convolve = _convolve_patches
    else:
        return None
    return jaxprs.create_call_equation(
        functools.partial(_convolve_channels_last, convolve, jnp.transpose, params), equation
    )


def _convolve_channels_last(
    convolve: Callable[..., jax.Array],
    transpose: Callable[..., jax.Array],
    params: dict[str, Any],
    x: jax.Array,
    kernel: jax.Array,
) -> jax.Array:
    """Calls `convolve` with `x` as (batch, *space, channels) and `kernel` as (*window, channels, outputs)."""
    (batch, channels, *space), (outputs, inputs, *window), result = params["dimension_numbers"]
    y = convolve(params, transpose(x, (batch, *space, channels)), transpose(kernel, (*window, inputs, outputs)))
    axes = [result[0], *result[2:], result[1]]
    return y.transpose([axes.index(axis) for axis in range(y.ndim)])


def _add_outer_axes(spatial_values: Sequence[Any], fill: Any) -> tuple[Any, ...]:
    """Extends values for the spatial axes with `fill` for the batch and channel axes."""
    return (fill, *spatial_values, fill)


def _convolve_patches(params: dict[str, Any], x: jax.Array, kernel: jax.Array) -> jax.Array:
    """For each group, multiplies the matrix of input patches, one per row, by the kernel (im2col)."""
    *window, channels, outputs = kernel.shape
    group_count = params["feature_group_count"]
    x = pad_input(x, 0, _add_outer_axes(params["padding"], (0, 0)), _add_outer_axes(params["lhs_dilation"], 1))
    taps = slice_window_offsets(
        x, *(_add_outer_axes(sizes, 1) for sizes in (window, params["window_strides"], params["rhs_dilation"]))
    )
    kernel = kernel.reshape(len(taps), channels, group_count, outputs // group_count)
    options = {name: params[name] for name in ("precision", "preferred_element_type")}
    dtype = options["preferred_element_type"] or x.dtype
    if channels == 1 and group_count > 1:  # depthwise: there is nothing to sum over channels
        leading_axes = (None,) * (x.ndim - 1)
        y = sum(
            tap[..., None].astype(dtype) * weights[0][leading_axes] for tap, weights in zip(taps, kernel, strict=True)
        )
        return jnp.reshape(y, (*taps[0].shape[:-1], outputs))

    def convolve_group(group: int) -> jax.Array:
        patches = jnp.concatenate([tap[..., group * channels : (group + 1) * channels] for tap in taps], -1)
        return jnp.matmul(lax.collapse(patches, 0, -1), lax.collapse(kernel[:, :, group], 0, 2), **options)

    return jnp.concatenate([convolve_group(group) for group in range(group_count)], -1).reshape(
        *taps[0].shape[:-1], outputs
    )


def _convolve_overlap_add(params: dict[str, Any], x: jax.Array, kernel: jax.Array) -> jax.Array:
    """A transposed convolution by overlap-add: multiplies each input by the kernel, then pads and sums the products."""
    *window, channels, _ = kernel.shape
    options = {name: params[name] for name in ("precision", "preferred_element_type")}
    products = jnp.matmul(lax.collapse(x, 0, -1), jnp.moveaxis(kernel, -2, 0).reshape(channels, -1), **options)
    parts = jnp.split(products.reshape(*x.shape[:-1], -1), math.prod(window), -1)

    def pad_product(part: jax.Array, offset: tuple[int, ...]) -> jax.Array:
        axes = zip(params["padding"], offset, window, params["rhs_dilation"], strict=True)
        padding = [(low - i * rate, high - (size - 1 - i) * rate) for (low, high), i, size, rate in axes]
        return pad_input(part, 0, [(0, 0), *padding, (0, 0)], (1, *params["lhs_dilation"], 1))

    y = functools.reduce(jnp.add, map(pad_product, parts, np.ndindex(*window)))
    return lax.slice(y, (0,) * y.ndim, y.shape, (1, *params["window_strides"], 1))


def needs_fast_layouts(arguments: PyTree) -> bool:
    return tuning.is_on_cpu() and any(_CONVOLUTION in staged.code.operations for staged in find_staged(arguments))


def call_with_fast_layouts(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """Calls `function` with every convolution, including those of gradients, in the layout of XLA's fast kernel."""
    closed, outputs = jax.make_jaxpr(lambda: function(*arguments), return_shape=True)()
    results = jax.core.eval_jaxpr(jaxprs.rewrite(closed.jaxpr, _rewrite_to_fast_layout), closed.consts)
    return jax.tree.unflatten(jax.tree.structure(outputs), results)


def _rewrite_to_fast_layout(equation: Equation) -> Equation | None:
    if equation.primitive.name != _CONVOLUTION or not all(map(is_nonempty_float, equation.invars)):
        return None
    params = equation.params
    is_fast = params["dimension_numbers"] == _get_fast_layout(equation.outvars[0].aval.ndim)
    if is_fast and params["feature_group_count"] == params["batch_group_count"] == 1:
        return None
    return jaxprs.create_call_equation(
        functools.partial(_convolve_channels_last, _convolve_native, _materialize_transpose, params), equation
    )


def _materialize_transpose(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """A transpose that XLA does not fold back into the convolution that reads it."""
    identity_order = tuple(range(x.ndim))
    return x if axes == identity_order else with_layout_constraint(x.transpose(axes), Layout(identity_order))


def _get_fast_layout(rank: int) -> lax.ConvDimensionNumbers:
    image = (0, rank - 1, *range(1, rank - 1))
    return lax.ConvDimensionNumbers(image, (rank - 1, rank - 2, *range(rank - 2)), image)


def _convolve_native(params: dict[str, Any], x: jax.Array, kernel: jax.Array) -> jax.Array:
    names = ("window_strides", "padding", "lhs_dilation", "rhs_dilation", "precision", "preferred_element_type")
    options = {name: params[name] for name in names}

    def convolve(operands: tuple[jax.Array, jax.Array]) -> jax.Array:
        return lax.conv_general_dilated(*operands, dimension_numbers=_get_fast_layout(x.ndim), **options)

    group_count = params["feature_group_count"] * params["batch_group_count"]
    if group_count == 1:
        return convolve((x, kernel))

    def split_groups(array: jax.Array, axis: int) -> jax.Array:
        return jnp.stack(jnp.split(array, group_count, axis))

    input_axis = 0 if params["batch_group_count"] > 1 else -1
    y = lax.map(convolve, (split_groups(x, input_axis), split_groups(kernel, -1)))
    return lax.collapse(jnp.moveaxis(y, 0, -2), -2)


def is_nonempty_float(atom: Any) -> bool:
    return atom.aval.size > 0 and jnp.issubdtype(atom.aval.dtype, jnp.floating)


def pad_input(x: jax.Array, fill: float, padding: Sequence[tuple[int, int]], dilation: Sequence[int]) -> jax.Array:
    widths = [(low, high, rate - 1) for (low, high), rate in zip(padding, dilation, strict=True)]
    return lax.pad(x, np.array(fill, x.dtype), widths)


def slice_window_offsets(
    x: jax.Array, window: Sequence[int], strides: Sequence[int], dilation: Sequence[int]
) -> list[jax.Array]:
    """For each offset in `window`, in row-major order, the entries of `x` at that offset from every window origin."""
    spans = np.maximum(np.array(x.shape) - (np.array(window) - 1) * dilation, 0)
    starts = (np.minimum(np.multiply(offset, dilation), x.shape) for offset in itertools.product(*map(range, window)))
    return [lax.slice(x, start.tolist(), (start + spans).tolist(), strides) for start in starts]
