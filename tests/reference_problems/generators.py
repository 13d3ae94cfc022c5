"""Seeded problems with known solutions. Problems of one kind have the same shapes and share a compiled program."""

import functools
import itertools
import warnings
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
import scipy.sparse
from scipy import optimize
from sklearn import svm

from reference_problems import oracles
from reference_problems.oracles import FAMILIES
from sgdjax import L1, L2, Ball, Box, LeastSquares, Linear, Penalized

LOSS_TOLERANCE = {np.float32: 1e-4, np.float64: 1e-6}  # relative


class Case(NamedTuple):
    objective: Any
    start: Any
    data: Any
    compute_error: Callable[[np.ndarray], float] | None  # excess loss / tolerance; None if no minimiser exists
    is_convex: bool = True


def sample_log_uniform(rng, max_exponent, size=None):
    return 10 ** rng.uniform(-max_exponent, max_exponent, size)


def generate_features(rng, n, d, dtype):
    """Returns correlated features with random scales and offsets (column 0 is 1), and a standardised linear signal."""
    z = rng.standard_normal((n, d))
    correlation = 1 - 10 ** rng.uniform(-3, 0)
    for j in range(1, d):
        z[:, j] = correlation * z[:, j - 1] + np.sqrt(1 - correlation**2) * z[:, j]
    z[:, -1] = rng.random(n) < 0.3
    signal = z @ (rng.standard_normal(d) * (np.arange(d) > 0) * (np.arange(d) < 12))
    offsets = 10 ** rng.uniform(-1, 2.5 if dtype is np.float32 else 6, d) * (rng.random(d) < min(0.3, 3 / d))
    x = (z + offsets) * sample_log_uniform(rng, rng.choice([0, 2, 6]), d)
    x[:, 0] = 1
    return round_to_dtype(x, dtype), (signal - signal.mean()) / signal.std()


def generate_collinear_case(rng, dtype, form, n=300):
    """Least squares on a quadratic in calendar years or on two nearly equal columns, stored in float64."""
    t = rng.uniform(-1, 1, n)
    centred = np.c_[np.ones(n), t, t**2]
    years = 2000 + t * 10 ** rng.uniform(0.5, 1.5)
    collinear_columns = np.c_[np.ones(n), t, t + t**2 * 10 ** rng.uniform(-8, -3)]
    x = years[:, None] ** np.arange(3) if rng.random() < 0.5 else collinear_columns
    y = centred @ rng.normal(size=3)
    y += 10 ** rng.uniform(-2, 0) * rng.normal(size=n)
    x = round_to_dtype(x, dtype)  # jit rounds its arguments to dtype before sgdjax receives them
    optimum = np.linalg.lstsq(x / abs(x).max(0), y, rcond=0)[0] / abs(x).max(0)

    def compute_objective(w):
        return np.mean((x @ w - y) ** 2) / 2

    objective, data = create_objective(form, FAMILIES["squared"].jax_loss, x, y, np.ones(n))
    # In float32 a column may be collinear up to its rounding errors, which explain about 1/n of the loss by chance.
    rounding_loss = compute_objective(optimum) * 10 / n if dtype is np.float32 else 0
    return Case(
        objective,
        np.ones(3),
        data,
        create_error_function(compute_objective, optimum, compute_objective(optimum), dtype, rounding_loss),
    )


def round_to_dtype(x, dtype):
    return np.asarray(x, dtype).astype(float)


def convert_to_full_csr(x):
    """Returns a CSR array with explicit zeros, because each distinct entry count triggers a compilation."""
    n, d = x.shape
    return scipy.sparse.csr_array((x.ravel(), np.tile(np.arange(d), n), np.arange(n + 1) * d))


def estimate_rounding_loss(curvatures, x, w, dtype):
    """Estimates the increase in loss from perturbing each entry of `w` by one ulp of `dtype`."""
    return np.mean(curvatures * (x**2 @ (np.finfo(dtype).eps * w) ** 2)) / 2


def create_error_function(compute_objective, optimum, loss_scale, dtype, rounding_loss=0.0):
    min_loss = compute_objective(optimum)
    return lambda w: (compute_objective(w) - min_loss) / (LOSS_TOLERANCE[dtype] * loss_scale + rounding_loss)


def create_objective(form, fn, x, y, weights, factor=1.0, constant=0.0):
    """Returns the objective mean(weights · (factor · fn + constant)) in the given `form`, and its data."""
    weights = weights / weights.mean()
    if form == "LeastSquares":
        root_weights = np.sqrt(factor * weights / 2)
        return LeastSquares(lambda w, row: row[1] * (row[0] @ w)), ((x, root_weights), root_weights * y)
    loss_parameters = np.full(len(y), factor), np.full(len(y), constant)

    def compute_scaled_loss(z, target):
        return target[1] * fn(z, target[0]) + target[2]

    if form == "bare":
        return lambda w, row: row[2] * compute_scaled_loss(row[0] @ w, row[1]), (x, (y, *loss_parameters), weights)
    features = convert_to_full_csr(x) if form == "sparse" else x
    return Linear(compute_scaled_loss), (features, (y, *loss_parameters), weights)


def generate_smooth_case(rng, dtype, family_name, form, penalty, n, d):
    """A regression whose penalty or bounds are chosen so that a known point satisfies the optimality conditions."""
    family = FAMILIES[family_name]
    x, signal = generate_features(rng, n, d, dtype)
    y = family.sample_targets(signal, rng)
    factor = sample_log_uniform(rng, rng.choice([0, 10]))
    weights = sample_log_uniform(rng, 3 if d > n else rng.choice([0, 1]), n)
    if family is FAMILIES["squared"]:
        y = (y + rng.choice([0, 300])) * factor**0.5
        factor = 1.0
    y = round_to_dtype(y, dtype)
    column_rms = np.sqrt(np.mean(x**2, 0))
    penalty_mask = np.arange(d) > 0
    solve = functools.partial(oracles.solve_with_newton, family, y=y, weights=weights)

    def compute_row_derivatives(w):
        return weights * family.derivative(x @ w, y) / weights.sum()

    def compute_penalty(w):
        return 0

    penalty_term = None
    if penalty == "L1":
        support = ~penalty_mask | (rng.random(d) < min(0.6, 15 / d))
        unpenalized_optimum = solve(x[:, support])
        optimum = np.zeros(d)
        unpenalized_loss = np.average(family.loss(x[:, support] @ unpenalized_optimum, y), weights=weights)
        strength = unpenalized_loss / abs(unpenalized_optimum[1:]).sum(initial=1e-300)
        signs = np.sign(unpenalized_optimum) * penalty_mask[support]
        strength = min(strength, 1e10) * 10 ** rng.uniform(-3, -1)
        while np.any(signs * (support_optimum := solve(x[:, support], linear_term=strength * signs)) < 0):
            strength /= 4
        optimum[support] = support_optimum
        row_derivatives = compute_row_derivatives(optimum)
        target_gradient = strength * rng.uniform(-0.95, 0.95, d)
        correction = ~support * (row_derivatives @ x - target_gradient) / (row_derivatives @ row_derivatives)
        x = round_to_dtype(x - np.outer(row_derivatives, correction), dtype)

        def compute_penalty(w):
            return strength * abs(w[1:]).sum()

        penalty_term = L1(factor * strength)
    elif penalty in ("L2", "Ball"):
        ridge = np.median(column_rms) ** 2 * 10 ** rng.uniform(-5, 0)
        optimum = solve(x, ridge=ridge * penalty_mask)
        radius = float(dtype(np.linalg.norm(optimum[1:])))
        if penalty == "L2":

            def compute_penalty(w):
                return ridge * w[1:] @ w[1:] / 2

            penalty_term = L2(factor * ridge)
        else:  # the Lagrange multiplier converts a constraint violation from rounding into a loss

            def compute_penalty(w):
                return ridge * radius * max(np.linalg.norm(w[1:]) - radius, 0)

            penalty_term = Ball(radius)
    else:
        if penalty is None and rng.random() < 0.3:
            x[:, 2] = rng.choice([0, 2]) * x[:, 1]
            column_rms[2] = 2 * column_rms[1]  # otherwise the start can overflow the loss
        optimum = solve(x)
    if penalty == "Box":
        active_set = penalty_mask & (rng.random(d) < rng.choice([0, 0.4]))
        optimum[active_set] = round_to_dtype(
            (optimum + np.minimum(abs(optimum), 3 / column_rms) * rng.uniform(-1, 1, d))[active_set], dtype
        )
        optimum[~active_set] = solve(x[:, ~active_set], offset=x[:, active_set] @ optimum[active_set])
        bound_distance = abs(optimum) * 10 ** rng.uniform(-1, 3, d)
        gradient = compute_row_derivatives(optimum) @ x
        penalty_term = Box(
            np.where(active_set & (gradient > 0), optimum, optimum - bound_distance),
            np.where(active_set & (gradient <= 0), optimum, optimum + bound_distance),
        )

    def compute_objective(w):
        return np.average(family.loss(x @ w, y), weights=weights) + compute_penalty(w)

    if not np.isfinite(compute_objective(optimum)):  # the oracle failed, so draw another problem
        return generate_smooth_case(rng, dtype, family_name, form, penalty, n, d)
    constant = factor * compute_objective(optimum) * rng.choice([0, 0, -1, 1e3]) * (form != "LeastSquares")
    objective, data = create_objective(form, family.jax_loss, x, y, weights, factor, constant)
    objective = objective if penalty_term is None else Penalized(objective, penalty_term, mask=penalty_mask)
    start = rng.standard_normal(d) / column_rms / d**0.5 * rng.choice([0, 0, 1, 3])
    if penalty == "Box":  # projecting a distant start could overflow the loss
        start = np.clip(start, penalty_term.lower, penalty_term.upper)
        start = optimum + (start - optimum) / max(abs(x @ (start - optimum)).max() / 10, 1)
    rounding_loss = estimate_rounding_loss(
        weights / weights.mean() * family.second_derivative(x @ optimum, y), x, optimum, dtype
    )
    return Case(
        objective,
        start,
        data,
        create_error_function(compute_objective, optimum, compute_objective(optimum), dtype, 4 * rounding_loss),
    )


def generate_nonsmooth_case(rng, dtype, loss_name, form, penalty, n, d):
    """A piecewise linear loss. The oracle is a linear program, or libsvm for the hinge loss."""
    x, signal = generate_features(rng, n, d, dtype)
    weights = np.ones(n)
    penalty_mask = np.arange(d) > 0
    unit = sample_log_uniform(rng, rng.choice([0, 8]))
    y = signal + rng.standard_t(3, n) + rng.choice([0, 30])
    y = round_to_dtype(unit * (np.round(y) if rng.random() < 0.3 else y), dtype)
    level = rng.uniform(0.05, 0.95)
    margin = unit * rng.uniform(0.05, 1)
    slopes, margin = {"quantile": ((1 - level, level), 0), "absolute": ((1, 1), 0)}.get(loss_name, ((1, 1), margin))
    targets = y, np.full(n, level if loss_name == "quantile" else margin)
    jax_loss = {
        "quantile": lambda z, y: jnp.maximum(y[1] * (y[0] - z), (y[1] - 1) * (y[0] - z)),
        "absolute": lambda z, y: jnp.abs(z - y[0]),
        "ε-insensitive": lambda z, y: jnp.maximum(jnp.abs(z - y[0]) - y[1], 0),
        "hinge": lambda z, y: optax.hinge_loss(z, y[0]),
    }[loss_name]

    def compute_row_losses(z):
        return slopes[0] * np.maximum(z - y - margin, 0) + slopes[1] * np.maximum(y - z - margin, 0)

    strength = 10 ** rng.uniform(-3, -1)

    def compute_penalty(w):
        return 0

    penalty_term = None
    options = {}
    if loss_name == "hinge":  # libsvm needs columns of similar scale
        x[:, 1:] = round_to_dtype((x[:, 1:] - x[:, 1:].mean(0)) / x[:, 1:].std(0), dtype)
        y = np.sign(signal + rng.choice([0, 1]) * rng.normal(size=n))
        classifier = svm.SVC(kernel="linear", C=1 / (n * strength), tol=1e-8, max_iter=10**6).fit(x[:, 1:], y)
        optimum = np.r_[classifier.intercept_, classifier.coef_[0]]
        targets = (y, y)

        def compute_row_losses(z):
            return np.maximum(1 - y * z, 0)

        def compute_penalty(w):
            return strength * w[1:] @ w[1:] / 2

        penalty_term = L2(strength)
    else:
        if penalty == "L1":

            def compute_penalty(w):
                return strength * abs(w[1:]).sum()

            penalty_term = L1(strength)
            options = dict(l1=strength * penalty_mask)
        if penalty == "Box":
            penalty_term = Box(0.0, np.inf)
            options = dict(bounds=(np.where(penalty_mask, 0, -np.inf), None))
        optimum = oracles.solve_linear_program(x, y, weights, *slopes, margin, **options)

    def compute_objective(w):
        return compute_row_losses(x @ w).mean() + compute_penalty(w)

    objective = (lambda w, row: jax_loss(row[0] @ w, row[1])) if form == "bare" else Linear(jax_loss)
    objective = objective if penalty_term is None else Penalized(objective, penalty_term, mask=penalty_mask)
    rounding_loss = np.sqrt(2 * estimate_rounding_loss(1, x, optimum, dtype))
    data = convert_to_full_csr(x) if form == "sparse" else x, targets
    return Case(
        objective,
        np.zeros(d),
        data,
        create_error_function(compute_objective, optimum, compute_objective(optimum), dtype, rounding_loss),
        form != "bare",
    )


def generate_case_without_minimiser(rng, dtype, family_name, form, n, d):
    """Separable classes, or a group whose Poisson counts are all 0."""
    x, signal = generate_features(rng, n, d, dtype)
    y = FAMILIES[family_name].sample_targets(signal, rng)
    group_mask = np.arange(n) < rng.choice([1, 5, n // 4])
    x[:, -1] = group_mask if rng.random() < 0.5 else ~group_mask
    y[group_mask] = family_name == "logistic" and rng.integers(2)
    if family_name == "logistic" and rng.random() < 0.3:
        y = 1.0 * (x[:, 1] > np.median(x[:, 1]))
    objective, data = create_objective(
        form, FAMILIES[family_name].jax_loss, x, y, np.ones(n), sample_log_uniform(rng, rng.choice([0, 6]))
    )
    return Case(objective, np.zeros(d), data, None, False)


# name: (model, true parameters, exponent of the unit of y in each parameter, exponent of the unit of t).
CURVES = {
    "decay": (lambda w, t, xp: w[0] * xp.exp(-w[1] * t) + w[2], [2, 0.8, 0.5], [1, 0, 1], [0, -1, 0]),
    "growth": (lambda w, t, xp: w[0] / (1 + xp.exp(-w[1] * (t - w[2]))), [2, 2, 2.5], [1, 0, 0], [0, -1, 1]),
    "dose": (lambda w, t, xp: w[0] / (1 + (t / w[1]) ** w[2]), [2, 1, 0.8], [1, 0, 0], [0, 1, 0]),
    "peak": (
        lambda w, t, xp: w[0] * xp.exp(-(((t - w[1]) / w[2]) ** 2)) + w[3],
        [2, 2.5, 0.7, 1],
        [1, 0, 0, 1],
        [0, 1, 1, 0],
    ),
}


def generate_curve_case(rng, dtype, name, form, variant=None, n=40):
    """A curve fit. The reference is SciPy's refinement of the result, or the global fit if a parameter is inactive."""
    model, true_params, y_powers, t_powers = CURVES[name]
    y_unit, t_unit = (
        sample_log_uniform(rng, rng.choice([0, 12 if dtype is np.float64 else max_exponent]))
        for max_exponent in (12, 6)
    )
    if variant == "from ones":
        y_unit = 10 ** rng.uniform(0, 3)
        t_unit = sample_log_uniform(rng, 0.5)
    units = y_unit ** np.array(y_powers) * t_unit ** np.array(t_powers)
    t = round_to_dtype(t_unit * np.linspace(0, 5, n), dtype)
    if variant == "with an offset":  # in the baseline, which is the last parameter
        true_params = np.r_[true_params[:-1], 10 ** rng.uniform(1, 3 if dtype is np.float32 else 8)]
    y = round_to_dtype(
        model(true_params * units, t, np) + y_unit * rng.choice([0, 0.01, 0.1]) * rng.normal(size=n), dtype
    )

    def compute_residuals(v):
        return np.nan_to_num((model(v * units, t, np) - y) / y_unit, nan=1e10)

    def refine_with_scipy(v):
        return optimize.least_squares(compute_residuals, v, ftol=1e-14, xtol=1e-14, gtol=1e-14, max_nfev=300)

    global_cost = refine_with_scipy(np.array(true_params, float)).cost

    def compute_error(w):
        cost = np.sum(compute_residuals(w / units) ** 2) / 2
        refined = refine_with_scipy(w / units)
        has_inactive_parameter = np.linalg.norm(refined.jac * refined.x, axis=0).min() < 1e-9
        reference_cost = global_cost if has_inactive_parameter else refined.cost
        return (cost - reference_cost) / (
            LOSS_TOLERANCE[dtype] * reference_cost + n * (4 * max(true_params) * np.finfo(dtype).eps) ** 2
        )

    def predict(w, t):
        return model(w, t, jnp)

    objective = LeastSquares(predict) if form == "LeastSquares" else lambda w, row: (predict(w, row[0]) - row[1]) ** 2
    start = true_params * units * sample_log_uniform(rng, rng.choice([0.2, 1]), len(true_params))
    return Case(objective, np.ones(len(true_params)) if variant == "from ones" else start, (t, y), compute_error, False)


def generate_location_scale_case(rng, dtype, n=200):
    """A normal likelihood, whose mean may be far larger than its standard deviation."""
    unit = sample_log_uniform(rng, rng.choice([0, 6]))
    y = round_to_dtype(unit * (rng.normal(size=n) + 10 ** rng.uniform(0, 5 if dtype is np.float32 else 11)), dtype)

    def compute_objective(w):
        return np.mean(np.log(w[1]) + ((y - w[0]) / w[1]) ** 2 / 2)

    optimum = np.array([y.mean(), y.std()])
    compute_error = create_error_function(
        compute_objective, optimum, 1, dtype, (np.finfo(dtype).eps * optimum[0] / optimum[1]) ** 2
    )
    return Case(
        lambda w, y: jnp.log(w[1]) + ((y - w[0]) / w[1]) ** 2 / 2, np.array([0.0, 1.0]), y, compute_error, False
    )


def _list_generators():
    """Returns {kind: (generator, arguments)}."""
    penalties = (None, "L2", "L1", "Box", "Ball")
    forms = itertools.cycle(["Linear", "bare", "Linear", "sparse"])
    entries = [
        (generate_smooth_case, family, next(forms), penalty, 300, 8) for family in FAMILIES for penalty in penalties
    ]
    entries += [(generate_smooth_case, "squared", "LeastSquares", penalty, 300, 8) for penalty in (None, "L1")]
    entries += [(generate_smooth_case, "logistic", "Linear", penalty, 6000, 120) for penalty in penalties]
    entries += [(generate_smooth_case, "Poisson", "bare", penalty, 20000, 60) for penalty in (None, "Box")]
    entries += [(generate_smooth_case, "squared", form, None, 2500, 1100) for form in ("Linear", "bare")]
    entries += [
        (generate_smooth_case, "squared", "Linear", "L1", 200, 1500),
        (generate_smooth_case, "logistic", "sparse", "L2", 1500, 1100),
    ]
    entries += [
        (generate_nonsmooth_case, loss, "Linear", None, 300, 8)
        for loss in ("quantile", "absolute", "ε-insensitive", "hinge")
    ]
    entries += [(generate_nonsmooth_case, "quantile", "Linear", penalty, 300, 8) for penalty in ("L1", "Box")]
    entries += [
        (generate_nonsmooth_case, "quantile", "sparse", None, 2000, 40),
        (generate_nonsmooth_case, "hinge", "Linear", "L2", 600, 300),
    ]
    entries += [(generate_nonsmooth_case, "quantile", "bare", None, 300, 8)]
    entries += [
        (generate_case_without_minimiser, "logistic", "Linear", 300, 8),
        (generate_case_without_minimiser, "logistic", "bare", 300, 8),
    ]
    entries += [
        (generate_case_without_minimiser, "Poisson", "Linear", 300, 8),
        (generate_case_without_minimiser, "logistic", "Linear", 20000, 60),
    ]
    entries += [(generate_curve_case, name, "LeastSquares") for name in CURVES]
    entries += [(generate_curve_case, name, "bare") for name in ("decay", "dose")]
    entries += [(generate_curve_case, name, "LeastSquares", "from ones") for name in CURVES]
    entries += [(generate_curve_case, name, "LeastSquares", "with an offset") for name in ("decay", "peak")]
    entries += [(generate_location_scale_case,), (generate_collinear_case, "Linear"), (generate_collinear_case, "bare")]
    # A kind is hashed into the seed, so changing a prefix changes the generated data.
    prefixes = {
        generate_smooth_case: "smooth",
        generate_nonsmooth_case: "kinked",
        generate_case_without_minimiser: "endless",
        generate_curve_case: "curve",
        generate_location_scale_case: "location_and_scale",
        generate_collinear_case: "near_collinear",
    }
    return {
        " ".join(str(part) for part in (prefixes[generate], *arguments) if part): (generate, arguments)
        for generate, *arguments in entries
    }


GENERATORS = _list_generators()


def generate_case(kind, seed, dtype):
    generate, arguments = GENERATORS[kind]
    with warnings.catch_warnings(action="ignore"):
        return generate(np.random.default_rng([seed, zlib.crc32(kind.encode())]), dtype, *arguments)
