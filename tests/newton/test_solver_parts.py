"""Unit tests of the solver's components, against NumPy and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flat_objectives import create_objective
from scipy import optimize

import sgdjax
from sgdjax._jax import control, indeterminate
from sgdjax._jax.staging import stage
from sgdjax.newton import curvature, jacobi, spectrum, subproblem
from sgdjax.newton.backend import JAX, NUMPY
from sgdjax.newton.hessian import HessianApproximation
from sgdjax.newton.model import QuadraticModel
from sgdjax.newton.objective import Point
from sgdjax.newton.penalty import FlatPenalty
from sgdjax.newton.trust_region import Region, TrustRegion

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]
NO_PENALTY = FlatPenalty(*[None] * len(FlatPenalty._fields))
both_namespaces = pytest.mark.parametrize("xp", [NUMPY, JAX], ids=["NumPy", "JAX"])


def create_hessian(matrix):
    scale = np.sqrt(np.diag(matrix))
    values, vectors = np.linalg.eigh(matrix / np.outer(scale, scale))
    empty = HessianApproximation.create_empty(np.zeros((1, len(matrix))), len(matrix), is_convex=False)
    return empty._replace(
        scale=scale[None], root_diagonal=scale[None], vectors=vectors[None], values=values[None], is_dense=np.True_
    )


def generate_ill_conditioned_problem(seed, size=12):
    """A least-squares problem whose Hessian has a condition number near 1e10 even after scaling."""
    rng = np.random.default_rng(seed)
    left_vectors, right_vectors = (np.linalg.qr(rng.normal(size=(size, size)))[0] for _ in range(2))
    return (
        left_vectors * np.geomspace(1, 1e-5, size) @ right_vectors * 10 ** rng.uniform(-3, 3, size),
        rng.normal(size=size),
        rng,
    )


# Curvature


@pytest.mark.parametrize("form", ["Linear", "bare", "LeastSquares"])
@pytest.mark.parametrize("max_block_width", [2049, 3], ids=["dense", "block diagonal"])
def test_curvature_estimate_matches_closed_form(form, max_block_width, monkeypatch):
    monkeypatch.setattr(curvature, "_MAX_BLOCK_WIDTH", max_block_width)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(50, 5)) * [1e-6, 1, 1, 1, 1e6]
    y = rng.random(50)
    w = rng.normal(size=5) * [1e5, 0.1, 0.1, 0.1, 0]

    def compute_loss(z, y):
        return (jnp.exp(z) - y) ** 2

    forms = dict(
        Linear=sgdjax.Linear(compute_loss),
        bare=lambda w, row: compute_loss(row[0] @ w, row[1]),
        LeastSquares=sgdjax.LeastSquares(lambda w, x: jnp.exp(x @ w)),
    )
    objective = create_objective(forms[form], w, (x, y))
    fitted = np.exp(x @ w)
    policy = curvature.CurvaturePolicy.from_objective(objective)
    point = objective.evaluate(w[None])
    request = curvature.UpdateRequest(
        point, w[None], np.float64(1), np.zeros(2, np.uint32), np.False_, np.True_, np.True_
    )
    hessian = policy.update(objective, policy.create_state(objective, point.x), request)[0].hessian
    curvatures = 2 * fitted * (2 * fitted - y)
    assert curvatures.min() > 0
    blocks = np.arange(5) // max_block_width
    actual = np.stack([hessian.multiply(v[None])[0] for v in np.eye(5)])
    np.testing.assert_allclose(actual, (blocks[:, None] == blocks) * ((x.T * curvatures) @ x) / 50, rtol=1e-8)
    np.testing.assert_allclose(
        hessian.gradient_rms[0], np.sqrt((2 * fitted * (fitted - y)) ** 2 @ x**2 / 50), rtol=1e-8
    )


@both_namespaces
def test_eigenvalues_are_resolved_far_below_eps(xp):
    rng = np.random.default_rng(0)
    left_vectors, right_vectors = (np.linalg.qr(rng.normal(size=(n, 6)))[0] for n in (40, 6))
    roots = left_vectors * [1, 1e-3, 2e-7, 1e-10, 1e-12, 0] @ right_vectors

    def compute_gram_matrix(basis, _, extra):
        return ((roots @ basis).mT @ (roots @ basis), extra)

    actual = spectrum.compute_spectrum(
        compute_gram_matrix, None, xp.zeros((1, 6)), xp.ones((1, 6)), np.finfo(float).eps
    )[0]
    expected = np.linalg.svd(roots / np.linalg.norm(roots, axis=0))[1] ** 2
    np.testing.assert_allclose(np.sort(abs(actual.values[0]))[::-1], expected, rtol=1e-2, atol=1e-29)


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_jacobi_rotations_equal_lapack(size, dtype):
    roots = np.random.default_rng(0).normal(size=(500, size, size))
    matrices = np.r_[roots + roots.mT, roots[..., :1] @ roots[..., :1].mT, np.eye(size)[None], 0 * roots[:1]]
    values, vectors = map(np.asarray, jax.jit(jacobi.compute_eigh)(matrices.astype(dtype)))
    tolerance = 200 * np.finfo(dtype).eps
    np.testing.assert_allclose(np.sort(values), np.linalg.eigvalsh(matrices), atol=tolerance)
    np.testing.assert_allclose(vectors * values[:, None] @ vectors.mT, matrices, atol=tolerance)


def test_compute_rarely_equals_where_under_nested_vmap():
    x = np.random.default_rng(0).normal(size=(3, 5))
    function = jax.vmap(jax.vmap(lambda x: control.compute_rarely(x > 0.5, lambda: jnp.exp(x), jnp.zeros(()))))
    np.testing.assert_allclose(function(x), np.where(x > 0.5, np.exp(x), 0))


# Subproblem


def minimise_model(x, gradient, penalty, hessian):
    return subproblem.solve_subproblem(QuadraticModel(x, gradient, penalty, hessian, None, np.False_), 0.0, 1.0, None)


def solve_least_squares(xp, a, b, start, compute_penalty=lambda w: 0, **terms):
    """Returns the minimiser of |a w − b|² / 2 + compute_penalty(w), and checks the reported reduction."""
    penalty = NO_PENALTY._replace(**{name: term[None] if term.ndim else term for name, term in terms.items()})
    arguments = start[None], (a.T @ (a @ start - b))[None], penalty, create_hessian(a.T @ a)
    step = (jax.jit(minimise_model) if xp is JAX else minimise_model)(*arguments)

    def compute_objective(w):
        return np.sum((a @ w - b) ** 2) / 2 + compute_penalty(w)

    w = np.asarray(step.x[0])
    assert step.is_solved and step.reduction == pytest.approx(compute_objective(start) - compute_objective(w), rel=1e-5)
    return w


@both_namespaces
@pytest.mark.parametrize("seed", range(8))
def test_bounds_match_bounded_least_squares(seed, xp):
    a, b, rng = generate_ill_conditioned_problem(seed)
    lower, upper = rng.random((2, 12)) * [[-1], [1]] * abs(np.linalg.solve(a, b))
    expected = optimize.lsq_linear(a * upper, b, (lower / upper, 1), "bvls", tol=1e-15, max_iter=1000)
    actual = solve_least_squares(xp, a, b, np.zeros(12), lower=lower, upper=upper)
    assert expected.active_mask.any() and np.all((lower <= actual) & (actual <= upper))
    assert np.sum((a @ actual - b) ** 2) / 2 == pytest.approx(expected.cost, rel=1e-6)


@both_namespaces
@pytest.mark.parametrize("seed", range(8))
def test_l1_step_satisfies_optimality_conditions(seed, xp):
    a, b, rng = generate_ill_conditioned_problem(seed)
    strengths = np.linalg.norm(a, axis=0) * 10 ** rng.uniform(-5, -2)
    actual = solve_least_squares(xp, a, b, rng.normal(size=12), lambda w: strengths @ abs(w), l1=strengths)
    scaled_gradient = a.T @ (b - a @ actual) / strengths
    assert (actual == 0).any() and np.all(abs(scaled_gradient[actual == 0]) <= 1 + 1e-5)
    np.testing.assert_allclose(scaled_gradient[actual != 0], np.sign(actual[actual != 0]), rtol=1e-4)


@both_namespaces
@pytest.mark.parametrize("seed", range(8))
def test_ball_step_matches_ridge_with_equal_norm(seed, xp):
    a, b, rng = generate_ill_conditioned_problem(seed)
    expected = np.linalg.lstsq(np.r_[a, 10 ** rng.uniform(-4, 0) * np.eye(12)], np.r_[b, np.zeros(12)])[0]
    terms = dict(center=np.zeros(12), in_ball=np.ones(12, bool), radius=np.linalg.norm(expected))
    np.testing.assert_allclose(
        solve_least_squares(xp, a, b, np.zeros(12), **terms), expected, atol=1e-5 * terms["radius"]
    )


# Trust region


@pytest.mark.parametrize(
    ("loss", "expected_acceptance", "radius"),
    [
        (9.0, True, 8.0),
        (9.2, True, 4.0),
        (9.5, True, 2.0),
        (9.9, True, 1.0),
        (11.0, False, 2 / 3),
        (np.nan, False, 0.2),
    ],
)
def test_radius_update_depends_on_reduction_ratio(loss, expected_acceptance, radius):
    objective = create_objective(lambda w, y: w[0] * y, np.zeros(1), np.ones(1))
    zero = np.zeros((1, 1))
    old = Point(zero, np.float64(10), zero)
    new = Point(zero + 1, np.float64(loss), zero)
    region = Region(np.float64(2), np.int32(0))
    hessian = create_hessian(4 * np.eye(1))
    is_accepted, region = TrustRegion(None).evaluate_trial_step(
        objective, region, hessian, old, new, np.float64(1), 1e-15
    )
    assert (is_accepted, region.radius) == (expected_acceptance, pytest.approx(radius))


def test_damped_step_ends_on_trust_region_boundary():
    a, b, _ = generate_ill_conditioned_problem(0, 5)
    objective = create_objective(lambda w, y: w[0] * y, np.zeros(5), np.ones(1))
    x = np.zeros((1, 5))
    model = QuadraticModel(x, -(a.T @ b)[None], NO_PENALTY, create_hessian(a.T @ a), None, np.False_)
    trial = TrustRegion(None).propose(objective, Region(np.float64(3), np.int32(0)), model, None)[0].trial
    scale = np.linalg.norm(a, axis=0)

    def solve_damped(log_damping):
        return np.linalg.solve(a.T @ a + np.exp(log_damping) * np.diag(scale**2), a.T @ b)

    expected = solve_damped(
        optimize.brentq(lambda log_damping: np.linalg.norm(scale * solve_damped(log_damping)) - 3, -20, 20)
    )
    np.testing.assert_allclose(trial.x[0], expected, rtol=1e-4)
    assert trial.predicted_reduction == pytest.approx((b @ b - np.sum((a @ expected - b) ** 2)) / 2, rel=1e-4)


# Convergence


def fit_two_terms(second_term, unit):
    def compute_loss(w, y):
        return y[1] * ((w[0] - y[0]) ** 2 + second_term(w[1]))

    return sgdjax.minimize(compute_loss, np.array([0.0, 2]), np.array([[-1, unit], [1, unit]]))


@pytest.mark.parametrize("unit", [1.0, 1e-30])
def test_small_term_is_minimised(unit):
    assert fit_two_terms(lambda w: 1e-16 * (w - 1) ** 2, unit).params[1] == pytest.approx(1)


@pytest.mark.parametrize("unit", [1.0, 1e-30])
def test_term_without_minimiser_is_reported(unit):
    with pytest.warns(
        sgdjax.ConvergenceWarning, match=r"no finite minimiser along params\[1\]|params\[1\] have no effect"
    ):
        assert fit_two_terms(lambda w: jnp.exp(-w), unit).status is sgdjax.Status.STALLED


# Jaxpr transformations and analyses


def test_zero_times_infinity_is_zero_in_derivative():
    def evaluate_hill_curve(w):
        return 1 / (1 + (0.0 / w[0]) ** w[1]) + 3 * w[0]

    w = jnp.array([2.0, 0.7])
    assert np.isnan(jax.grad(evaluate_hill_curve)(w)[0])
    value, gradient = indeterminate.resolve_indeterminate_forms(
        lambda: jax.value_and_grad(evaluate_hill_curve)(w), value_count=1
    )
    assert (value, gradient.tolist()) == (7, [3, 0])


def test_zero_times_infinity_remains_nan_in_value():
    value, _ = indeterminate.resolve_indeterminate_forms(
        lambda: jax.value_and_grad(lambda w: w * jnp.log(w))(0.0), value_count=1
    )
    assert np.isnan(value)


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (optax.hinge_loss, True),
        (lambda z, y: (0.3 - (y < z)) * (y - z), True),
        (lambda z, y: jax.nn.relu(jnp.abs(z - y) - 1) * jnp.exp(y), True),
        (optax.huber_loss, False),
        (lambda z, y: optax.hinge_loss(z, y) ** 2, False),
        (optax.sigmoid_binary_cross_entropy, False),
    ],
    ids=["hinge", "pinball", "tube", "Huber", "squared hinge", "logistic"],
)
def test_piecewise_linear_losses_are_recognised(fn, expected):
    assert stage(fn, np.float64(0), np.float64(0)).is_piecewise_linear is expected


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda z, y: optax.hinge_loss(z, y).mean(), True),
        (lambda z, y: jax.nn.relu(jnp.where(y > 0, z, -z)).sum() + 1, True),
        (lambda z, y: jnp.max(z - y), False),
        (lambda z, y: jnp.abs(jnp.sum(z - y)), False),
        (lambda z, y: jnp.abs(z - z.mean()).sum(), False),
        (lambda z, y: jax.nn.relu(z - z[::-1]).sum(), False),
    ],
)
def test_sums_over_outputs_are_recognised(fn, expected):
    assert stage(fn, np.zeros(3), np.zeros(3)).is_sum_over_entries is expected
