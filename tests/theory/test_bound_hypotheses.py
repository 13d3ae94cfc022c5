"""Each bound raises on a problem that violates one hypothesis in its row of the manual's table."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from problems import A, half_square

import sgdjax
from sgdjax import theory

CURVATURES = np.array([10.5, -9.5])  # Q = w²/4, and E|g|² = 401 |∇Q|²


def compute_parabola(w, curvature):
    return jnp.sum(curvature * w**2) / 2


@pytest.fixture(scope="module")
def nonconvex():
    return theory.constants(compute_parabola, 1.0, CURVATURES)


@pytest.mark.parametrize(
    "compute_bound",
    [
        lambda c: theory.constant_step_bound(c, 100, 1.0, 1e-3),
        lambda c: theory.noise_floor(c, 1e-3),
        lambda c: theory.shifted_bound(c, 100, 1.0),
        lambda c: theory.shifted_schedule(c),
        lambda c: theory.reshuffling_bound(c, 100, 1.0, 1e-3),
        lambda _: theory.averaging_limit(compute_parabola, 1.0, CURVATURES),
    ],
)
def test_nonconvex_summands_are_rejected(nonconvex, compute_bound):
    with pytest.raises(ValueError, match="every Q_i to be convex"):
        compute_bound(nonconvex)


@pytest.mark.parametrize(("first_curvature", "expected"), [(-0.1, False), (0.0, True)])
def test_convexity_of_summands_is_measured_without_a_matrix(first_curvature, expected):
    curvatures = np.ones((2, 900))
    curvatures[0, 0] = first_curvature
    assert theory.constants(compute_parabola, np.ones(900), curvatures).has_convex_summands is expected


def test_nonconvex_bound_checks_the_second_moment(nonconvex):
    schedule = sgdjax.InverseTime(4.0, 1000.0)
    assert theory.nonconvex_bound(nonconvex, 0, 0.25, schedule, 0.0, 401.0) == 0.25
    with pytest.raises(ValueError, match="Raise m0 or m1"):
        theory.nonconvex_bound(nonconvex, 0, 0.25, schedule, 0.0, 400.0)
    noisy_constants = theory.constants(half_square, 0.0, A)  # σ² = 3.5
    assert theory.nonconvex_bound(noisy_constants, 0, 4.5, schedule, 1.75, 1.0, batch_size=2) == 4.5
    with pytest.raises(ValueError, match="Raise m0 or m1"):
        theory.nonconvex_bound(noisy_constants, 0, 4.5, schedule, 1.75, 1.0)


def test_heavy_ball_needs_a_quadratic():
    with pytest.raises(ValueError, match="quadratic"):
        theory.heavy_ball(theory.constants(lambda w, y: jnp.cosh(w - y), 0.0, A))


def test_gradient_descent_bound_needs_a_minimiser():
    with pytest.raises(ValueError, match="needs a minimiser"):
        theory.gradient_descent_bound(theory.constants(lambda w, y: w * y, 0.0, A), 1, 1.0)


def test_bound_needs_a_feasible_minimiser():
    c = theory.constants(sgdjax.Penalized(half_square, sgdjax.Box(upper=1.0)), 0.0, A)
    with pytest.raises(ValueError, match="unconstrained minimiser"):
        theory.gradient_descent_error_bound(c, 1, 1.0)


def test_inconsistent_constants_are_rejected(nonconvex):
    with pytest.raises(ValueError, match="m ≤ L"):
        theory.gradient_descent_error_bound(dataclasses.replace(nonconvex, m=2.0), 1, 1.0)
