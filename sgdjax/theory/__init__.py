"""Convergence theory: the constants of a problem, the bounds that follow from them, and checks of both."""

from sgdjax.theory.bounds import (
    constant_step_bound,
    gradient_descent_bound,
    gradient_descent_error_bound,
    heavy_ball,
    noise_floor,
    nonconvex_bound,
    reshuffling_bound,
    shifted_bound,
    shifted_schedule,
    theorem_bound,
    theorem_schedule,
    variance_factor,
)
from sgdjax.theory.hypotheses import Counterexample, check_smoothness, check_strong_convexity, check_unbiased
from sgdjax.theory.measure import Constants, constants
from sgdjax.theory.moments import averaging_limit, expected_error, minibatch_variance
from sgdjax.theory.rates import (
    Band,
    Rate,
    fit_rate,
    linear_iterations,
    log_steps,
    mean_band,
    quadratic_iterations,
    sublinear_iterations,
)

__all__ = [
    "Band",
    "Constants",
    "Counterexample",
    "Rate",
    "averaging_limit",
    "check_smoothness",
    "check_strong_convexity",
    "check_unbiased",
    "constant_step_bound",
    "constants",
    "expected_error",
    "fit_rate",
    "gradient_descent_bound",
    "gradient_descent_error_bound",
    "heavy_ball",
    "linear_iterations",
    "log_steps",
    "mean_band",
    "minibatch_variance",
    "noise_floor",
    "nonconvex_bound",
    "quadratic_iterations",
    "reshuffling_bound",
    "shifted_bound",
    "shifted_schedule",
    "sublinear_iterations",
    "theorem_bound",
    "theorem_schedule",
    "variance_factor",
]
