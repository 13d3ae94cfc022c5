"""Builds the objective that `Auto`'s solver sees, for tests of its parts."""

from sgdjax.newton.backend import NUMPY
from sgdjax.newton.objective import FlatObjective
from sgdjax.runs.data_loading import prepare_full_problem


def create_objective(loss, start, data, xp=NUMPY):
    problem, (params, _), _ = prepare_full_problem(loss, start, data, in_blocks=True)
    return FlatObjective.from_problem(problem.with_derivative_order(2), params, xp)
