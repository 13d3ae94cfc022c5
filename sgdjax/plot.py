"""Plots of runs. Each function draws on `ax`, or on new axes, and returns the axes. Requires the `plot` extra."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax.typing import DTypeLike

import sgdjax
from sgdjax import Scheme, theory
from sgdjax.base.checks import require_extra
from sgdjax.base.pytrees import PyTree
from sgdjax.objectives.forms import split_penalties

with require_extra("plot"):
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes
    from matplotlib.typing import ColorType

_COLUMN_GID = "sgdjax column"  # the gid of a line whose label is a column name, which must not be read as markup
_PLAIN_TEXT: dict[str, Any] = dict(parse_math=False, usetex=False)
_CURVE_POINT_COUNT = 200

__all__ = ["convergence", "difference_errors", "fitted_curve", "path", "regularisation_path", "step_size_sweep"]


def _get_or_create_axes(ax: Axes | None) -> Axes:
    return ax or plt.subplots(layout="constrained")[1]


def _format_axes(ax: Axes, **settings: Any) -> Axes:
    ax.set(**settings)
    ax.grid(alpha=0.2)
    column_lines = [line for line in ax.lines if line.get_gid() == _COLUMN_GID]
    handles = [handle for handle in ax.get_legend_handles_labels()[0] if handle not in column_lines] + column_lines
    if handles:
        # Matplotlib may drop a label that begins with an underscore, so the texts are set afterwards.
        legend = ax.legend(handles, [" "] * len(handles), fontsize="small")
        for handle, text in zip(handles, legend.get_texts(), strict=True):
            text.set(text=handle.get_label(), **(_PLAIN_TEXT if handle in column_lines else {}))
    return ax


def _draw_curve(ax: Axes, x: np.ndarray, values: npt.ArrayLike, **style: Any) -> tuple[np.ndarray, ColorType]:
    """Draws one curve, or the mean and 95% band of several. Returns the mean and its colour."""
    curves = np.atleast_2d(np.asarray(values, np.float64))
    if curves.shape[1:] != x.shape:
        raise ValueError(f"Expected {len(x)} values for each run, along the last axis, but got shape {curves.shape}.")
    band = theory.mean_band(curves) if len(curves) > 1 else theory.Band(*[curves[0]] * 3)
    color = ax.plot(x, band.mean, **style)[0].get_color()
    if len(curves) > 1:
        lower = np.where(band.lower > 0, band.lower, band.mean / 10)  # a log axis needs positive values
        ax.fill_between(x, lower, band.upper, color=color, alpha=0.2, lw=0)
    return band.mean, color


def convergence(
    steps: npt.ArrayLike,
    errors: npt.ArrayLike,
    *,
    label: str | None = None,
    bound: npt.ArrayLike | None = None,
    slope: float | None = None,
    ax: Axes | None = None,
    passes: bool = False,
) -> Axes:
    """Draws the error against the steps on log axes. For several runs, it draws their mean and its 95% band.

    A cross marks where a run's error ceases to be finite.

    Args:
        steps: The steps at which the errors were recorded, or `history.passes` with `passes=True`.
        errors: One curve, or one row for each run.
        label: The name of the curve in the legend.
        bound: A number, or one value for each step, which is drawn dashed.
        slope: The power of a reference line k^slope, which is drawn under the end of the curve.
        ax: The axes to draw on. By default, new ones.
        passes: Whether `steps` holds passes over the data. That axis is linear, so a linear rate is a straight line.

    Returns:
        The axes.

    >>> k = np.array([1, 10, 100])
    >>> len(sgdjax.plot.convergence(k, 1 / k, bound=2 / k, slope=-1).lines)
    3
    """
    ax = _get_or_create_axes(ax)
    steps = np.asarray(steps, np.float64)
    steps = np.fmax.reduce(steps.reshape(-1, steps.shape[-1]))  # a sweep's history repeats them for each run
    positions = np.where(steps >= 0 if passes else steps > 0, steps, np.nan)
    mean, color = _draw_curve(ax, positions, errors, label=label)
    _mark_divergence(ax, positions, np.atleast_2d(np.asarray(errors, np.float64)), color)
    if bound is not None:
        bound_label = f"bound for {label}" if label else "bound"
        ax.plot(steps, np.broadcast_to(bound, steps.shape), "--", color=color, label=bound_label)
    if slope is not None:
        last_index = np.flatnonzero(np.isfinite(mean) & (steps > 0))[-1]
        endpoints = np.array([np.sqrt(steps[last_index] * steps[steps > 0][0]), steps[last_index]])
        ax.plot(
            endpoints,
            mean[last_index] / 3 * (endpoints / steps[last_index]) ** slope,
            ":",
            color="black",
            label=f"slope {slope:g}",
        )
    x_axis = dict(xscale="linear", xlabel="passes over the data") if passes else dict(xscale="log", xlabel="step")
    return _format_axes(ax, **x_axis, yscale="log", ylabel="error")


def _mark_divergence(ax: Axes, positions: np.ndarray, curves: np.ndarray, color: ColorType) -> None:
    """Marks the last finite point of each curve that ends in infinity, or in NaN after a rise."""
    marks = []
    for curve in curves:
        indices = np.flatnonzero(np.isfinite(curve) & np.isfinite(positions))
        # NaN also fills the entries after an early stop, which does not end above the start.
        if len(indices) and not np.isfinite(curve[-1]):
            has_risen = np.isinf(curve[indices[-1] :]).any() or curve[indices[-1]] >= curve[indices[0]]
            marks += [positions[indices[-1]]] * bool(has_risen)
    if marks:
        ax.plot(
            marks, np.full(len(marks), 0.97), "x", color=color, transform=ax.get_xaxis_transform(), label="diverged"
        )


def difference_errors(
    increments: npt.ArrayLike,
    errors: npt.ArrayLike,
    *,
    dtype: DTypeLike,
    scheme: Scheme = Scheme.FORWARD,
    ax: Axes | None = None,
) -> Axes:
    """Draws the errors against h, with a dotted line at the predicted optimal h: √eps forward, ∛eps central.

    Args:
        increments: The increments h.
        errors: The result of `sgdjax.difference_errors`.
        dtype: The floating-point type in which the differences are taken.
        scheme: The kind of difference.
        ax: The axes to draw on. By default, new ones.

    Returns:
        The axes.

    >>> h = np.logspace(-7, -1, 7)
    >>> errors = sgdjax.difference_errors(jnp.sin, 1.0, increments=h, dtype=jnp.float32)
    >>> sgdjax.plot.difference_errors(h, errors, dtype=jnp.float32).get_xscale()
    'log'
    """
    ax = _get_or_create_axes(ax)
    label = f"{scheme.name.lower().replace('_', ' ')}, {jnp.dtype(dtype).name}"
    _, color = _draw_curve(ax, np.asarray(increments), errors, label=label)
    if scheme is not Scheme.COMPLEX_STEP:
        ax.axvline(float(jnp.finfo(dtype).eps) ** (1 / 2 if scheme is Scheme.FORWARD else 1 / 3), color=color, ls=":")
    return _format_axes(ax, xscale="log", yscale="log", xlabel="increment h", ylabel="error of the gradient")


def step_size_sweep(
    step_sizes: npt.ArrayLike, losses: npt.ArrayLike, *, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """Draws the final loss against the step size. A cross marks where any run diverged.

    Args:
        step_sizes: The step sizes that were tried.
        losses: The final losses, with the step sizes along the last axis.
        label: The name of the curve in the legend.
        ax: The axes to draw on. By default, new ones.

    Returns:
        The axes.

    >>> sgdjax.plot.step_size_sweep([0.01, 0.1, 1.0], [0.5, 0.1, np.nan]).get_xlabel()
    'step size'
    """
    ax = _get_or_create_axes(ax)
    sizes = np.asarray(step_sizes)
    mean, color = _draw_curve(ax, sizes, losses, label=label, marker=".")
    diverged_sizes = sizes[~np.isfinite(mean)]
    if len(diverged_sizes):
        ax.plot(
            diverged_sizes,
            np.full(len(diverged_sizes), 0.97),
            "x",
            color=color,
            transform=ax.get_xaxis_transform(),
            label="diverged",
        )
    return _format_axes(ax, xscale="log", yscale="log", xlabel="step size", ylabel="final loss")


def path(
    fn: Callable[[jax.Array], Any] | None,
    points: npt.ArrayLike,
    *,
    label: str | None = None,
    limits: Sequence[Sequence[float]] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draws the path of a run with two parameters, over the contours of fn(w).

    Args:
        fn: The function whose contours are drawn, or None to add a path to contours already drawn.
        points: The iterates, in an array of shape (steps, 2).
        label: The name of the curve in the legend.
        limits: The view, as ((left, right), (bottom, top)). By default it surrounds the path.
        ax: The axes to draw on. By default, new ones.

    Returns:
        The axes.

    Raises:
        ValueError: If the points are not pairs.

    >>> sgdjax.plot.path(lambda w: w @ w, [[1.0, 1.0], [0.5, 0.2], [0.0, 0.0]]).get_xlabel()
    'w[0]'
    """
    ax = _get_or_create_axes(ax)
    points = np.asarray(points, np.float64)
    if points.ndim != 2 or points.shape[1] != 2:
        raise ValueError(f"points must have shape (steps, 2), not {points.shape}.")
    if fn is not None:
        lower = np.nanmin(points, 0)
        upper = np.nanmax(points, 0)
        margin = 0.25 * np.where(upper > lower, upper - lower, 1)
        x, y = (
            np.linspace(start, stop, 120) for start, stop in limits or zip(lower - margin, upper + margin, strict=True)
        )
        values = np.asarray(sgdjax.sweep(lambda y, x: fn(jnp.stack([x, y])), y=y, x=x))
        levels = np.unique(np.nanquantile(values, np.linspace(0.03, 0.97, 14) ** 2))
        ax.contour(x, y, values, levels, colors="0.75", linewidths=0.8)
    ax.plot(*points.T, ".-", markersize=3, linewidth=1, label=label)
    return _format_axes(ax, xlabel="w[0]", ylabel="w[1]")


def fitted_curve(
    objective: Any,
    params: PyTree,
    data: PyTree,
    *,
    level: float = 0.95,
    axes: Sequence[Axes] | None = None,
    errors: sgdjax.Errors | None = None,
    prediction_band: bool = False,
    error_bars: bool = False,
) -> tuple[Axes, Axes]:
    """Draws the data, the fitted curve with its confidence band and, below them, the residuals.

    The band is that of the curve itself, by `Uncertainty.propagate_errors`.

    Args:
        objective: The `LeastSquares` objective of the fit, with any penalties.
        params: The parameters of the fit.
        data: Its data `(x, y)` or `(x, y, weights)`, with one number in each row of x and of y.
        level: The confidence level of the band.
        axes: The two axes to draw on. By default, new ones.
        errors: The kind of `Errors`, as for `uncertainty`.
        prediction_band: Whether to add the band of a new observation. Its noise is interpolated between the rows.
        error_bars: Whether to draw one standard deviation of each row's noise, which is proportional to 1/√weight.

    Returns:
        The axes of the curve, and those of the residuals.

    Raises:
        ValueError: If the fit is not a curve of one variable, or if `uncertainty` rejects it.

    >>> t = np.linspace(0, 5, 20)
    >>> decay, data = sgdjax.LeastSquares(lambda w, t: w[0] * jnp.exp(-w[1] * t)), (t, np.exp(-t) + np.sin(99 * t) / 50)
    >>> sgdjax.plot.fitted_curve(decay, sgdjax.minimize(decay, np.ones(2), data).params, data)[1].get_ylabel()
    'residual'
    """
    form = split_penalties(objective)[0]
    x, y, *weights = (np.asarray(column, float).squeeze() for column in data)
    if not isinstance(form, sgdjax.LeastSquares) or x.ndim != 1 or y.ndim != 1:
        raise ValueError("fitted_curve needs a LeastSquares objective, with one number in each row of x and of y.")
    x, y = (column[weights[0] > 0] if weights else column for column in (x, y))
    report = sgdjax.uncertainty(objective, params, data, errors=errors)
    grid = np.linspace(x.min(), x.max(), _CURVE_POINT_COUNT)
    points = np.concatenate([grid, x]).reshape(-1, *np.shape(data[0])[1:])
    curve = report.propagate_errors(lambda w: jax.vmap(lambda point: form.model(w, point))(points).ravel())
    fitted, predictions = np.split(np.asarray(curve.params, float), [len(grid)])
    residuals = y - predictions
    curve_errors = np.asarray(curve.standard_error, float)[: len(grid)]
    curve_errors = np.where(np.isnan(curve_errors), 0, curve_errors)  # where only constrained parameters matter
    noise_variances = 1 / (weights[0][weights[0] > 0] if weights else np.ones_like(x))
    if report.errors is not sgdjax.Errors.LIKELIHOOD:
        estimate = np.mean(residuals**2 / noise_variances) if report.is_penalised else report.reduced_chi_square
        noise_variances *= float(estimate)

    options: dict[str, Any] = dict(sharex=True, height_ratios=(3, 1), layout="constrained")
    curve_axes, residual_axes = plt.subplots(2, **options)[1] if axes is None else axes
    curve_axes.plot(x, y, ".", color="0.4", label="data")
    color = curve_axes.plot(grid, fitted, label="fit")[0].get_color()

    def draw_band(standard_errors: np.ndarray, name: str, alpha: float) -> None:
        half_width = report.quantile(level) * standard_errors
        label = f"{level:.0%} {name}"
        curve_axes.fill_between(
            grid, fitted - half_width, fitted + half_width, color=color, alpha=alpha, lw=0, label=label
        )

    draw_band(curve_errors, "band", 0.25)
    if prediction_band:
        order = np.argsort(x)
        draw_band(np.sqrt(curve_errors**2 + np.interp(grid, x[order], noise_variances[order])), "prediction band", 0.1)
    if error_bars:
        for ax, heights in ((curve_axes, y), (residual_axes, residuals)):
            ax.errorbar(x, heights, np.sqrt(noise_variances), fmt="none", ecolor="0.4", elinewidth=0.8)
    residual_axes.plot(x, residuals, ".", color="0.4")
    residual_axes.axhline(0, color=color, lw=1)
    x_name, y_name = (getattr(column, "name", None) or name for column, name in zip(data, "xy", strict=False))
    curve_axes.yaxis.label.set(**_PLAIN_TEXT)
    residual_axes.xaxis.label.set(**_PLAIN_TEXT)
    return _format_axes(curve_axes, ylabel=y_name), _format_axes(residual_axes, xlabel=x_name, ylabel="residual")


def regularisation_path(
    strengths: npt.ArrayLike, weights: npt.ArrayLike, *, names: Sequence[str] | None = None, ax: Axes | None = None
) -> Axes:
    """Draws each weight against the strength of the penalty.

    Args:
        strengths: The strengths, which go on a log axis.
        weights: The fitted weights, with one row for each strength, as `sweep` gives them.
        names: The name of each weight, for the legend. Weights that are 0 throughout are left out of it.
        ax: The axes to draw on. By default, new ones.

    Returns:
        The axes.

    Raises:
        ValueError: If there is not one row of weights for each strength.

    >>> len(sgdjax.plot.regularisation_path([0.1, 1.0], [[2.0, 1.0], [1.0, 0.0]], names=["age", "income"]).lines)
    2
    """
    ax = _get_or_create_axes(ax)
    strengths = np.asarray(strengths)
    weights = np.asarray(weights)
    if weights.shape[:1] != strengths.shape:
        raise ValueError(
            f"Expected one row of weights for each of {strengths.size} strengths, not shape {weights.shape}."
        )
    columns = weights.reshape(len(strengths), -1).T
    for column, name in zip(columns, [None] * len(columns) if names is None else names, strict=True):
        line = ax.plot(strengths, column)[0]
        if name is not None and column.any():
            line.set(label=str(name), gid=_COLUMN_GID)
    return _format_axes(ax, xscale="log", xlabel="strength of the penalty", ylabel="weight")
