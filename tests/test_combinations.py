"""Pairwise feature tests: each pair either matches a SciPy solution or raises an error that names both features."""

import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.optimize
import scipy.sparse
from problems import KEY

import sgdjax

# The parameters are the means of three groups, so the model is both linear and an embedding table. WEIGHTS shifts each
# mean by 0.5, and each penalty shifts at least one mean by 0.4 or more.
ROW_COUNT = 66
BATCH_SIZE = 12
EPOCH_STEPS = 6
STEP_COUNT = 1800
STEP_SIZE = 0.015
GROUPS = np.arange(ROW_COUNT) % 3
X = np.eye(3)[GROUPS]
OFFSETS = np.where(np.arange(ROW_COUNT) % 2 == 0, 1.0, -1.0)
Y = np.array([2.0, -2.0, 1.0])[GROUPS] + OFFSETS
WEIGHTS = 1 + OFFSETS / 2
TOLERANCE = 0.2
L1_STRENGTH = 0.4
L2_STRENGTH = 0.3
BOUND = 1.2
RADIUS = 1.5


def apply_soft_threshold(w, step_size):
    return jnp.sign(w) * jnp.maximum(jnp.abs(w) - L1_STRENGTH * step_size, 0)


def compute_row_loss(prediction, row):
    return (prediction - row[1]) ** 2 * (row[2] if len(row) == 3 else 1)


def compute_mean_loss(w, rows):
    return jnp.mean(compute_row_loss(rows[0] @ w, rows))


FEATURES = {
    "method": {
        "default": None,
        "Auto": sgdjax.Auto(),
        "AutoSGD": sgdjax.AutoSGD(),
        "SGD": sgdjax.SGD(STEP_SIZE),
        "optax": optax.sgd(STEP_SIZE / 2, momentum=0.5),
        "Lazy": sgdjax.Lazy(optax.sgd(STEP_SIZE)),
        "SAGA": sgdjax.SAGA(),
        "SVRG": sgdjax.SVRG(),
    },
    "wrapper": {
        "unwrapped": lambda method: method,
        "Averaged": lambda method: sgdjax.Averaged(method, STEP_COUNT // 2),
        "StochasticRounding": sgdjax.StochasticRounding,
    },
    "sampler": {
        "Shuffle": sgdjax.Shuffle(),
        "drop_last": sgdjax.Shuffle(drop_last=True),
        "ShuffleOnce": sgdjax.ShuffleOnce(),
        "Cyclic": sgdjax.Cyclic(),
        "WithReplacement": sgdjax.WithReplacement(),
        "Weighted": sgdjax.Weighted(2 - OFFSETS),
    },
    "form": {
        "bare": lambda w, row: compute_row_loss(row[0] @ w, row),
        "embedding": lambda w, row: compute_row_loss(w[row[0]], row),
        "LeastSquares": sgdjax.LeastSquares(lambda w, x: x @ w),
        "Linear": sgdjax.Linear(optax.squared_error),
        "sparse": sgdjax.Linear(optax.squared_error),
        "BatchLoss": sgdjax.BatchLoss(
            lambda w, state, rows, _: (compute_row_loss(w[rows[0]], rows).mean(), (state, None))
        ),
        "TableLoss": sgdjax.TableLoss(compute_mean_loss),
    },
    "penalty": {
        "unpenalised": None,
        "L2": sgdjax.L2(L2_STRENGTH),
        "L1": sgdjax.L1(L1_STRENGTH),
        "Box": sgdjax.Box(-BOUND, BOUND),
        "Ball": sgdjax.Ball(RADIUS),
        "Prox": sgdjax.Prox(apply_soft_threshold, lambda w: L1_STRENGTH * jnp.abs(w).sum()),
    },
    "weights": dict.fromkeys(["unweighted", "weights"]),
    "source": dict.fromkeys(["arrays", "pandas", "Stream", "memory map", "Draws"]),
    "stop": {
        "budget": None,
        "GradientNorm": sgdjax.GradientNorm(1e-3),
        "Plateau": sgdjax.Plateau(40),
        "StopWhen": sgdjax.StopWhen(lambda w: w[0] > 99),
    },
    "record": {
        "no record": None,
        "Record": sgdjax.Record(lambda w: w),
        "two records": [sgdjax.Record(lambda w: w), sgdjax.Record(lambda w, g: g, every=7, with_gradient=True)],
    },
    "split": {"unsplit": None, "within an epoch": 1, "between epochs": 2 * 5 * EPOCH_STEPS},
}
EXTERNAL_SOURCES = ["Stream", "memory map", "Draws"]
# Each conflict lists the names that its error must contain.
CONFLICTS = [
    *itertools.product(["Auto"], ["Averaged", "StochasticRounding", "Prox", "BatchLoss", "Draws"]),
    *itertools.product(["SAGA", "SVRG"], ["BatchLoss", *EXTERNAL_SOURCES]),
    *itertools.product(["optax", "Lazy", "AutoSGD"], ["L1", "Prox"]),
    *itertools.product(["Lazy", "AutoSGD"], ["Ball"]),
    *itertools.product(["Weighted"], ["BatchLoss", *EXTERNAL_SOURCES]),
    *itertools.product(["TableLoss"], EXTERNAL_SOURCES),
    ("GradientNorm", "Draws"),
    ("WithReplacement", "Stream"),
    ("sparse", "memory map"),
]
# These conflict unless Auto reads the stream, as blocks of rows.
STREAM_CONFLICTS = [
    ("sparse", "Stream"),
    *itertools.product(["weights"], ["Stream"], ["Linear", "LeastSquares", "sparse"]),
]


def resolve_default_method(names):
    """Returns the documented default method for a call with `steps` and without `batch_size`."""
    is_regression = names & {"Linear", "sparse"} or ("LeastSquares" in names and "budget" in names)
    is_external = names & set(EXTERNAL_SOURCES)
    return "AutoSGD" if names & {"BatchLoss", "Draws"} or (is_external and not is_regression) else "Auto"


def list_conflicts(choice):
    names = set(choice) | ({resolve_default_method(set(choice))} if "default" in choice else set())
    reads_blocks = "Auto" in names and names & {"Stream", "memory map"}
    candidates = CONFLICTS + ([] if reads_blocks else STREAM_CONFLICTS)
    if "Lazy" in names and not names & {"embedding", "BatchLoss"}:
        candidates = [*candidates, ("Lazy",)]
    ignored = {"WithReplacement", "Weighted"} if reads_blocks else set()  # full passes use no sampler
    return [conflict for conflict in candidates if set(conflict) <= names - ignored]


def is_expressible(choice):
    """Returns False for a wrapped default method, sparse pandas or Draws data, or TableLoss with Weighted."""
    names = set(choice)
    return not (
        ("default" in names and "unwrapped" not in names)
        or ("sparse" in names and names & {"pandas", "Draws"})
        or {"TableLoss", "Weighted"} <= names
    )


def draw_choices(count):
    rng = random.Random(0)
    choices = {tuple(rng.choice(list(options)) for options in FEATURES.values()): None for _ in range(count)}
    return list(filter(is_expressible, choices))


def cover_pairs(choices):
    """Greedily yields a subset of `choices` that covers every pair of features in `choices`."""
    pairs = {choice: set(itertools.combinations(choice, 2)) for choice in choices}
    missing = set().union(*pairs.values())
    while missing:
        best = max(choices, key=lambda choice: len(pairs[choice] & missing))
        missing -= pairs[best]
        yield best


CHOICES = draw_choices(12_000)
ACCEPTED = list(cover_pairs([choice for choice in CHOICES if not list_conflicts(choice)]))
REJECTED = {conflicts[0]: choice for choice in CHOICES if len(conflicts := list_conflicts(choice)) == 1}


def create_data(names, directory):
    x = GROUPS if names & {"embedding", "BatchLoss"} else scipy.sparse.csr_array(X) if "sparse" in names else X
    columns = (x, Y, WEIGHTS) if "weights" in names else (x, Y)
    if "pandas" in names:
        return tuple(pd.DataFrame(column) if column.ndim == 2 else pd.Series(column) for column in columns)
    if "Stream" in names:
        return sgdjax.Stream(lambda _: [tuple(column[rows] for column in columns) for rows in np.s_[:23, 23:]])
    if "memory map" in names:
        np.save(directory / "y.npy", Y)
        return x, np.load(directory / "y.npy", mmap_mode="r"), *columns[2:]
    if "Draws" in names:
        return sgdjax.Draws(
            lambda key: tuple(jnp.asarray(c)[jax.random.randint(key, (), 0, ROW_COUNT)] for c in columns)
        )
    return columns


def run_choice(choice, directory):
    names = set(choice)
    method, wrap, sampler, loss, penalty, _, _, stop, record, split_step = (
        options[name] for options, name in zip(FEATURES.values(), choice, strict=True)
    )
    loss = loss if penalty is None else sgdjax.Penalized(loss, penalty)
    method = wrap(method)
    data = create_data(names, directory)
    is_full_batch = names & {"default", "TableLoss"} or ("Auto" in names and names & {"Stream", "memory map"})
    options = dict(key=KEY, sampler=sampler, batch_size=None if is_full_batch else BATCH_SIZE, stop=stop, record=record)
    uninterrupted = sgdjax.minimize(loss, np.zeros(3), data, method, steps=STEP_COUNT, **options)
    if split_step is None or split_step >= uninterrupted.state.step:
        return uninterrupted, uninterrupted
    with pytest.MonkeyPatch.context() as patch:
        # Suppress convergence warnings: this run stops early, at split_step.
        patch.setattr(sgdjax.stochastic.eager_driver.warnings, "warn", lambda *_, **__: None)
        interrupted = sgdjax.minimize(loss, np.zeros(3), data, method, steps=split_step, **options)
    return uninterrupted, sgdjax.resume(
        loss, interrupted.state, data, method, steps=STEP_COUNT - split_step, stop=stop, record=record
    )


def solve_with_scipy(names):
    """SLSQP on w = positive − negative, in which the L1 term is linear."""
    weights = WEIGHTS if "weights" in names else 1
    l1 = L1_STRENGTH * bool(names & {"L1", "Prox"})
    l2 = L2_STRENGTH * ("L2" in names)

    def compute_objective(parts):
        w = parts[:3] - parts[3:]
        return np.mean(weights * (X @ w - Y) ** 2) + l1 * parts.sum() + l2 * w @ w / 2

    ball = dict(type="ineq", fun=lambda parts: RADIUS**2 - np.sum((parts[:3] - parts[3:]) ** 2))
    bounds = [(0, BOUND if "Box" in names else None)] * 6
    parts = scipy.optimize.minimize(
        compute_objective,
        np.full(6, 0.1),
        method="SLSQP",
        bounds=bounds,
        constraints=[ball] * ("Ball" in names),
        tol=1e-12,
    ).x
    return parts[:3] - parts[3:]


@pytest.fixture(autouse=True)
def _stream_small_memory_maps(monkeypatch):
    monkeypatch.setattr(sgdjax.data.streams.readers, "WINDOW_BYTES", 512)


def test_every_pair_is_accepted_rejected_or_inexpressible():
    covered = {pair for choice in ACCEPTED for pair in itertools.combinations(choice, 2)}
    all_pairs = [pair for a, b in itertools.combinations(FEATURES.values(), 2) for pair in itertools.product(a, b)]
    for pair in set(all_pairs) - covered:
        assert all(list_conflicts(choice) for choice in CHOICES if set(pair) <= set(choice)), pair
    assert {*CONFLICTS, STREAM_CONFLICTS[0], ("Lazy",)} <= REJECTED.keys()


@pytest.mark.slow
@pytest.mark.parametrize("choice", ACCEPTED, ids="-".join)
def test_accepted_combination_reaches_the_minimiser(choice, tmp_path):
    names = set(choice)
    uninterrupted, resumed = run_choice(choice, tmp_path)
    is_exact = "Auto" in uninterrupted.state.method_name.split() or names & {"SAGA", "SVRG"}
    np.testing.assert_allclose(uninterrupted.params, solve_with_scipy(names), atol=0.01 if is_exact else TOLERANCE)
    np.testing.assert_array_equal(resumed.params, uninterrupted.params)
    if not names & {"no record", "Plateau"}:
        history = resumed.history if "Record" in names else resumed.history[0]
        np.testing.assert_allclose(history.values[-1], uninterrupted.params, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("conflict", REJECTED, ids="-".join)
def test_rejected_combination_names_its_conflict(conflict, tmp_path):
    with pytest.raises((TypeError, ValueError)) as exc_info:
        run_choice(REJECTED[conflict], tmp_path)
    for name in conflict[:2]:
        assert name in str(exc_info.value)
