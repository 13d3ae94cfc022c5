"""Classifies a run of `Auto` by comparing its status and its loss with those of the oracle."""

import enum
import warnings

import numpy as np

import sgdjax
from reference_problems.modes import minimize_in_mode


class Outcome(enum.StrEnum):
    SOLVED = "solved"
    FAILURE_REPORTED = "unsolved, and said so"
    NO_MINIMISER_REPORTED = "no minimiser, and said so"
    SPURIOUS_WARNING = "needless warning"
    FALSE_CONVERGENCE = "false CONVERGED"


def evaluate_case(case, mode):
    """Runs `case` in `mode`. Returns the `Outcome` and a summary that includes any convergence warning."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit = minimize_in_mode(mode, case.objective, case.start, case.data)
    with np.errstate(all="ignore"):
        error = np.inf if case.compute_error is None else case.compute_error(np.asarray(fit.params, float))
    message = " ".join(str(warning.message) for warning in caught if warning.category is sgdjax.ConvergenceWarning)
    if fit.status == sgdjax.Status.CONVERGED:
        outcome = Outcome.SOLVED if error <= 1 else Outcome.FALSE_CONVERGENCE
    elif case.compute_error is None:
        outcome = Outcome.NO_MINIMISER_REPORTED
    else:
        outcome = Outcome.SPURIOUS_WARNING if error <= 1 else Outcome.FAILURE_REPORTED
    return outcome, f"{error:.2g} tolerances after {fit.state.step} epochs. {message}"
