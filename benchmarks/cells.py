"""The cells of grid.py. Each factory takes a random generator, from which it draws the problem sizes."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import peers
import problems
from jax import lax
from jax.test_util import check_grads
from scipy import optimize
from sklearn.linear_model import LogisticRegression

import sgdjax
from sgdjax import SGD
from sgdjax.estimators import Classifier

STEP_SIZE = 0.02
MICROBATCH_SIZE = 256
CHECK_PERIOD = 100
LOGISTIC_LOSS = problems.LOSSES["logistic"]
SQUARED_LOSS = problems.LOSSES["least squares"]
CROSS_ENTROPY = optax.sigmoid_binary_cross_entropy


class Cell(NamedTuple):
    run_sgdjax: Any
    run_peer: Any
    arguments: tuple
    compute_score: Any  # result -> a number on which the contenders must agree
    tolerance: float = 0.03
    is_traceable: bool = True


def _get_float_dtype():
    return jax.dtypes.canonicalize_dtype(float).type


def jitter_size(rng, size):
    return int(size * rng.uniform(0.8, 1.25))


def _generate_arguments(rng, n, d, kind="logistic"):
    """Returns (params, data, key)."""
    data = jax.device_put(problems.generate_linear_data(rng, kind, n, d, _get_float_dtype()))
    return jnp.zeros(d), data, jax.random.key(0)


def configure_training_cell(
    method=SGD(STEP_SIZE),
    peer=None,
    *,
    n=5e4,
    d=30,
    b=1,
    epochs=30,
    objective=LOGISTIC_LOSS,
    kind="logistic",
    **options,
):
    """`peer` maps (epochs, batch size) to a function, and is plain SGD by default. An int n or d is not jittered."""

    def create_cell(rng):
        arguments = _generate_arguments(
            rng, n if isinstance(n, int) else jitter_size(rng, n), jitter_size(rng, d) if d > 2 else d, kind
        )
        settings = dict(epochs=epochs, batch_size=b, **options)

        def run_sgdjax(w, data, key):
            return sgdjax.minimize(objective, w, data, method, key=key, **settings)

        hand = (peer or configure_optax_peer(optax.sgd(STEP_SIZE), problems.LOSSES[kind]))(epochs, b)
        if "record" in options or "stop" in options:

            def get_result(fit):
                return (fit.params, fit.history.values)

            def get_params(result):
                return result[0]
        else:

            def get_result(fit):
                return fit.params

            def get_params(result):
                return result

        def compute_score(result):
            return sgdjax.evaluate(problems.LOSSES[kind], get_params(result), arguments[1])

        return Cell(lambda *a: get_result(run_sgdjax(*a)), hand, arguments, compute_score)

    return create_cell


def configure_optax_peer(optimizer, loss=LOGISTIC_LOSS, **options):
    return functools.partial(peers.create_optax_scan, loss, optimizer, **options)


def configure_update_peer(update, init_carry, get_params=lambda carry: carry[0]):
    return functools.partial(peers.create_update_scan, update, init_carry, get_params, LOGISTIC_LOSS)


def _update_average(carry, gradient):
    w = carry[0] - STEP_SIZE * gradient
    count = carry[2] + 1
    return w, carry[1] + (w - carry[1]) / count, count


def _update_lasso(carry, gradient):
    w = carry[0] - STEP_SIZE * gradient
    return (w - jnp.clip(w, -STEP_SIZE * 1e-4, STEP_SIZE * 1e-4),)


def _compute_batch_loss(w, state, batch, key):
    return peers.compute_mean_loss(LOGISTIC_LOSS, w, batch), (state, None)


class _Backtracking(sgdjax.extend.Method):
    """Halves the step once if it does not lower the batch's loss."""

    def update(self, params, state, step):
        is_lower = step.compute_loss(params - STEP_SIZE * step.gradient) < step.loss
        return step.gradient, jnp.where(is_lower, STEP_SIZE, STEP_SIZE / 2), state


def _apply_backtracking_step(w, batch):
    loss, gradient = jax.value_and_grad(peers.compute_mean_loss, 1)(LOGISTIC_LOSS, w, batch)
    is_lower = peers.compute_mean_loss(LOGISTIC_LOSS, w - STEP_SIZE * gradient, batch) < loss
    return w - jnp.where(is_lower, STEP_SIZE, STEP_SIZE / 2) * gradient


def _clip_rows(gradients):
    return gradients / jnp.maximum(2 * jnp.linalg.norm(gradients, axis=1, keepdims=True), 1)


class _ClippedSgd(sgdjax.extend.Method):
    def update(self, params, state, step):
        gradients, weights = step.compute_example_gradients()
        return weights @ _clip_rows(gradients), STEP_SIZE, state


def _apply_clipped_step(w, batch):
    return w - STEP_SIZE * _clip_rows(jax.vmap(jax.grad(LOGISTIC_LOSS), (None, 0))(w, batch)).mean(0)


def _apply_accumulated_step(w, batch):
    def add_gradient(total, rows):
        return total + jax.grad(peers.compute_mean_loss, 1)(LOGISTIC_LOSS, w, rows), None

    slices = jax.tree.map(lambda x: x.reshape(-1, MICROBATCH_SIZE, *x.shape[1:]), batch)
    return w - STEP_SIZE * lax.scan(add_gradient, jnp.zeros_like(w), slices)[0] / len(slices[1])


def configure_step_peer(apply_step):
    """A scan of w = apply_step(w, batch)."""

    def create_peer(epochs, batch_size):
        def step(w, row_indices, data):
            return apply_step(w, jax.tree.map(lambda x: x[row_indices], data))

        return jax.jit(lambda w, data, key: peers.scan_epochs(step, w, data, key, epochs, batch_size)[0])

    return create_peer


def configure_periodic_peer(monitor):
    """Plain SGD that calls monitor(w, data) after every CHECK_PERIOD steps, which must divide an epoch."""

    def create_peer(epochs, batch_size):
        def run_period(w, indices, data):
            def apply_step(w, rows):
                batch = jax.tree.map(lambda x: x[rows], data)
                return w - STEP_SIZE * jax.grad(peers.compute_mean_loss, 1)(LOGISTIC_LOSS, w, batch), None

            w = lax.scan(apply_step, w, indices)[0]
            return w, monitor(w, data)

        def run_training(w, data, key):
            def run_epoch(w, key):
                indices = jax.random.permutation(key, len(data[1])).reshape(-1, CHECK_PERIOD, batch_size)
                return lax.scan(functools.partial(run_period, data=data), w, indices)

            return lax.scan(run_epoch, w, jax.random.split(key, epochs))

        return jax.jit(run_training)

    return create_peer


def create_rounding_cell(rng):
    def update_carry(carry, gradient):
        key, subkey = jax.random.split(carry[1])
        exact = carry[0].astype(jnp.float32) - jnp.float32(STEP_SIZE) * gradient.astype(jnp.float32)
        bits = lax.bitcast_convert_type(exact, jnp.uint32) + (jax.random.bits(subkey, exact.shape, jnp.uint32) >> 16)
        return lax.bitcast_convert_type((bits >> 16).astype(jnp.uint16), jnp.bfloat16), key

    peer = configure_update_peer(update_carry, lambda w: (w, jax.random.key(1)))
    cell = configure_training_cell(sgdjax.StochasticRounding(SGD(STEP_SIZE)), peer, b=8, epochs=5)(rng)
    return cell._replace(arguments=(cell.arguments[0].astype(jnp.bfloat16), *cell.arguments[1:]))


def create_gradient_descent_cell(rng):
    arguments = _generate_arguments(rng, jitter_size(rng, 2e4), jitter_size(rng, 50))
    step_count = 500
    n = len(arguments[1][1])

    def run_sgdjax(w, data, key):
        return sgdjax.minimize(LOGISTIC_LOSS, w, data, SGD(1.0), key=key, steps=step_count, batch_size=n).params

    def apply_step(w, data):
        return w - jax.grad(peers.compute_mean_loss, 1)(LOGISTIC_LOSS, w, data)

    peer = jax.jit(lambda w, data, key: lax.fori_loop(0, step_count, lambda _, w: apply_step(w, data), w))
    return Cell(run_sgdjax, peer, arguments, lambda w: sgdjax.evaluate(LOGISTIC_LOSS, w, arguments[1]), 1e-4)


def create_draws_cell(rng):
    d = jitter_size(rng, 10)
    step_count = 200_000

    def sample_row(key):
        return 1 + jax.random.normal(key, (d,))

    def compute_loss(w, x):
        return jnp.sum((w - x) ** 2)

    def run_sgdjax(w, key):
        return sgdjax.minimize(compute_loss, w, sgdjax.Draws(sample_row), SGD(1e-4), key=key, steps=step_count).params

    def apply_step(w, key):
        return (w - 1e-4 * jax.grad(compute_loss)(w, sample_row(key)), None)

    peer = jax.jit(lambda w, key: lax.scan(apply_step, w, jax.random.split(key, step_count))[0])
    return Cell(run_sgdjax, peer, (jnp.zeros(d), jax.random.key(0)), jnp.mean)


def create_many_leaves_cell(rng):
    _, data, key = _generate_arguments(rng, jitter_size(rng, 2e4), 300)

    def compute_loss(w, row):
        return LOGISTIC_LOSS(jnp.concatenate(w), row)

    start = [jnp.zeros(3) for _ in range(100)]

    def run_sgdjax(w, data, key):
        return sgdjax.minimize(compute_loss, w, data, optax.adam(1e-3), key=key, epochs=20).params

    peer = peers.create_optax_scan(compute_loss, optax.adam(1e-3), 20, 32)
    return Cell(run_sgdjax, peer, (start, data, key), lambda w: sgdjax.evaluate(compute_loss, w, data))


def create_hypergradient_cell(rng):
    """The peer recomputes each epoch, so that its memory does not grow with the step count."""
    start, data, key = _generate_arguments(rng, jitter_size(rng, 2e4), jitter_size(rng, 30))
    epochs = 20

    def run_peer(step_size, data):
        run_epoch = jax.checkpoint(
            lambda w, key: (peers.create_optax_scan(LOGISTIC_LOSS, optax.sgd(step_size), 1, 8)(w, data, key), None)
        )
        return lax.scan(run_epoch, start, jax.random.split(key, epochs))[0]

    def run_sgdjax(step_size, data):
        return sgdjax.minimize(LOGISTIC_LOSS, start, data, SGD(step_size), key=key, epochs=epochs, batch_size=8).params

    def differentiate_run(run):
        return jax.grad(lambda step_size, data: peers.compute_mean_loss(LOGISTIC_LOSS, run(step_size, data), data))

    return Cell(
        differentiate_run(run_sgdjax), jax.jit(differentiate_run(run_peer)), (jnp.asarray(1e-3), data), lambda g: g
    )


def create_stream_cell(rng):
    """The peer runs one jitted scan for each chunk."""
    chunk_size = jitter_size(rng, 1e4)
    start, data, key = _generate_arguments(rng, 10**6, jitter_size(rng, 30))
    x, y = map(np.asarray, data)

    def iterate_chunks(_):
        return ((x[i : i + chunk_size], y[i : i + chunk_size]) for i in range(0, len(y), chunk_size))

    def run_sgdjax():
        return sgdjax.minimize(
            LOGISTIC_LOSS, start, sgdjax.Stream(iterate_chunks), SGD(STEP_SIZE), key=key, epochs=2, batch_size=32
        ).params

    scan = peers.create_optax_scan(LOGISTIC_LOSS, optax.sgd(STEP_SIZE), 1, 32)

    def run_peer():
        return functools.reduce(lambda w, chunk: scan(w, chunk, key), [*iterate_chunks(0), *iterate_chunks(1)], start)

    return Cell(run_sgdjax, run_peer, (), lambda w: sgdjax.evaluate(LOGISTIC_LOSS, w, data), is_traceable=False)


def create_evaluate_cell(rng):
    start, data, _ = _generate_arguments(rng, jitter_size(rng, 1e7), 10)
    peer = jax.jit(functools.partial(peers.compute_mean_loss, LOGISTIC_LOSS))
    return Cell(functools.partial(sgdjax.evaluate, LOGISTIC_LOSS), peer, (start + 0.1, data), lambda q: q, 1e-4)


def create_batch_evaluate_cell(rng):
    start, data, _ = _generate_arguments(rng, 1000 * jitter_size(rng, 1e4), 10)
    objective = sgdjax.BatchLoss(_compute_batch_loss)

    @jax.jit
    def run_peer(w, data):
        batches = jax.tree.map(lambda x: x.reshape(-1, 1000, *x.shape[1:]), data)
        return lax.map(functools.partial(peers.compute_mean_loss, LOGISTIC_LOSS, w), batches).mean()

    run_sgdjax = functools.partial(sgdjax.evaluate, objective, batch_size=1000)
    return Cell(run_sgdjax, run_peer, (start + 0.1, data), lambda q: q, 1e-4)


def create_propagation_cell(prediction_count, rng):
    """The errors of predicted probabilities. The peer is the bare delta method."""
    start, data, _ = _generate_arguments(rng, 5000, jitter_size(rng, 20))
    objective = sgdjax.Linear(CROSS_ENTROPY)
    report = sgdjax.uncertainty(objective, sgdjax.minimize(objective, start, data).params, data)
    x = _generate_arguments(rng, jitter_size(rng, prediction_count), len(start))[1][0]

    def run_sgdjax(report, x):
        return report.propagate_errors(lambda w: jax.nn.sigmoid(x @ w)).standard_error

    @jax.jit
    def run_peer(report, x):
        jacobian = jax.jacfwd(lambda w: jax.nn.sigmoid(x @ w))(report.params)
        return jnp.sqrt(jnp.sum(jacobian @ report.covariance * jacobian, 1))

    return Cell(run_sgdjax, run_peer, (report, x), jnp.mean, 1e-3)


def create_gradient_check_cell(rng):
    """The peer checks one direction at one step size, so it detects fewer errors than `check_gradient`."""

    def compute_loss(x):
        return jnp.mean(jnp.sin(x) + x**2)

    x = jnp.linspace(-1, 2, jitter_size(rng, 1e5))

    def run_peer(x):
        return check_grads(compute_loss, (x,), order=1, modes=["rev"], eps=1e-2) is None

    return Cell(
        lambda x: sgdjax.check_gradient(compute_loss, x).verdict is sgdjax.Verdict.PASS, run_peer, (x,), float, 0, False
    )


def create_constants_cell(rng):
    """The peer computes m, L, L_max and σ² from per-row Hessians and gradients, assuming a quadratic loss."""
    start, data, _ = _generate_arguments(rng, jitter_size(rng, 2e4), jitter_size(rng, 20), "least squares")

    @jax.jit
    def run_peer(w, data):
        row_hessians = jax.vmap(jax.hessian(SQUARED_LOSS), (None, 0))(w, data)

        def compute_row_gradients(w):
            return jax.vmap(jax.grad(SQUARED_LOSS), (None, 0))(w, data)

        hessian = row_hessians.mean(0)
        sigma2 = jnp.sum(
            compute_row_gradients(w - jnp.linalg.solve(hessian, compute_row_gradients(w).mean(0))) ** 2, 1
        ).mean()
        return jnp.linalg.eigvalsh(hessian)[np.array([0, -1])].sum() + jnp.linalg.eigvalsh(row_hessians).max() + sigma2

    def run_sgdjax(w, data):
        c = sgdjax.theory.constants(SQUARED_LOSS, w, data)
        return c.m + c.L + c.L_max + c.sigma2

    return Cell(run_sgdjax, run_peer, (start, data), float, 1e-3, False)


def create_weighted_cell(rng):
    """The peer draws each epoch's rows with `jax.random.choice`."""
    arguments = _generate_arguments(rng, n := jitter_size(rng, 5e4), jitter_size(rng, 30))
    weights = jnp.asarray(rng.uniform(0.5, 2, n))

    def sample_indices(key, n, shape):
        return jax.random.choice(key, n, shape, p=weights / weights.sum())

    settings = dict(epochs=30, sampler=sgdjax.Weighted(weights, unbiased=False))

    def run_sgdjax(w, data, key):
        return sgdjax.minimize(LOGISTIC_LOSS, w, data, SGD(STEP_SIZE), key=key, **settings).params

    peer = peers.create_optax_scan(LOGISTIC_LOSS, optax.sgd(STEP_SIZE), 30, 1, sample_indices)
    return Cell(run_sgdjax, peer, arguments, lambda w: sgdjax.evaluate(LOGISTIC_LOSS, w, arguments[1]))


def _create_shuffle_once_scan(epochs, batch_size):
    def run_training(w, data, key):
        order = peers.sample_permutation(key, len(data[1]), data[1].shape)
        return peers.create_optax_scan(LOGISTIC_LOSS, optax.sgd(STEP_SIZE), epochs, batch_size, lambda *_: order)(
            w, data, key
        )

    return jax.jit(run_training)


def _shrink_norm(w, step_size):
    return w * jnp.maximum(1 - 1e-4 * step_size / (jnp.linalg.norm(w) + 1e-30), 0)


def create_uncertainty_cell(row_count, column_count, rng):
    """The peer is the sandwich estimator, with no check of the point or of the Hessian."""
    start, data, _ = _generate_arguments(rng, jitter_size(rng, row_count), jitter_size(rng, column_count))

    @jax.jit
    def run_peer(w, data):
        inverse = jnp.linalg.inv(jax.hessian(peers.compute_mean_loss, 1)(LOGISTIC_LOSS, w, data))
        influences = jax.vmap(jax.grad(LOGISTIC_LOSS), (None, 0))(w, data) @ inverse
        return jnp.linalg.norm(influences, axis=0) / len(influences)

    def run_sgdjax(w, data):
        return sgdjax.uncertainty(sgdjax.Linear(CROSS_ENTROPY), w, data).standard_error

    return Cell(run_sgdjax, run_peer, (sgdjax.minimize(LOGISTIC_LOSS, start, data).params, data), jnp.mean, 1e-2)


def create_classifier_cell(row_count, column_count, rng):
    """The peer is scikit-learn's Newton solver, with the same penalty and a tolerance that reaches the same loss."""
    x, y = problems.generate_linear_data(
        rng, "logistic", jitter_size(rng, row_count), jitter_size(rng, column_count), _get_float_dtype()
    )

    def run_sgdjax():
        return [Classifier(penalty="l2", alpha=1 / len(y)).fit(x, y).coef_[0]]

    def run_peer():
        return [LogisticRegression(solver="newton-cholesky", tol=1e-6).fit(x, y).coef_[0]]

    return Cell(
        run_sgdjax,
        run_peer,
        (),
        lambda coefficients: sgdjax.evaluate(LOGISTIC_LOSS, coefficients[0], (x, y)),
        1e-5,
        False,
    )


def create_cox_cell(rng):
    """Cox's model, on rows sorted by time. The peer is SciPy's L-BFGS-B with a jitted gradient."""
    start, (x, y), _ = _generate_arguments(rng, jitter_size(rng, 1e5), jitter_size(rng, 20), "least squares")
    x = x[np.argsort(y + rng.gumbel(size=len(y)))]

    def compute_cox_loss(w, x):
        return jnp.mean(lax.cumlogsumexp(x @ w) - x @ w)

    value_and_grad = jax.jit(jax.value_and_grad(compute_cox_loss))

    def evaluate_in_float64(w):
        return jax.tree.map(lambda a: np.asarray(a, float), value_and_grad(w, x))

    def run_peer():
        return optimize.minimize(evaluate_in_float64, start, jac=True, method="L-BFGS-B").x

    def run_sgdjax():
        return sgdjax.minimize(sgdjax.TableLoss(compute_cox_loss), start, x).params

    return Cell(run_sgdjax, run_peer, (), lambda w: compute_cox_loss(w, x), 1e-5, False)


def _compute_gradient_norm(w, data):
    return jnp.linalg.norm(jax.grad(peers.compute_mean_loss, 1)(LOGISTIC_LOSS, w, data))


_SCHEDULE = sgdjax.InverseTime(1.0, 100.0, 0.6)
NEW_FEATURES = {
    "microbatch_size": dict(peer=configure_step_peer(_apply_accumulated_step), b=1280, microbatch_size=MICROBATCH_SIZE),
    "Step.compute_loss": dict(method=_Backtracking(), peer=configure_step_peer(_apply_backtracking_step), b=32),
    "Step.compute_example_gradients": dict(method=_ClippedSgd(), peer=configure_step_peer(_apply_clipped_step), b=32),
    "Plateau(every)": dict(
        peer=configure_periodic_peer(lambda w, _: -w @ w),
        stop=sgdjax.Plateau(10**6, lambda w: -w @ w, every=CHECK_PERIOD),
        b=32,
    ),
    "StopWhen(every)": dict(
        peer=configure_periodic_peer(lambda w, _: w @ w > 1e9),
        stop=sgdjax.StopWhen(lambda w: w @ w > 1e9, every=CHECK_PERIOD),
        b=32,
    ),
}
CELLS = {
    "SGD, b=1": configure_training_cell(),
    "SGD, b=64, a short last batch": configure_training_cell(b=64, n=100_003, epochs=100),
    "SGD, InverseTime": configure_training_cell(SGD(_SCHEDULE), configure_optax_peer(optax.sgd(_SCHEDULE))),
    "gradient descent": create_gradient_descent_cell,
    "momentum, b=32": configure_training_cell(
        optax.sgd(STEP_SIZE, 0.9), configure_optax_peer(optax.sgd(STEP_SIZE, 0.9)), b=32, epochs=100
    ),
    "Adam, b=32": configure_training_cell(optax.adam(1e-3), configure_optax_peer(optax.adam(1e-3)), b=32, epochs=100),
    "Adam, b=1": configure_training_cell(optax.adam(1e-3), configure_optax_peer(optax.adam(1e-3))),
    "Adam, 100 leaves": create_many_leaves_cell,
    "Averaged": configure_training_cell(
        sgdjax.Averaged(SGD(STEP_SIZE)), configure_update_peer(_update_average, lambda w: (w, w, 0.0), lambda c: c[1])
    ),
    "StochasticRounding": create_rounding_cell,
    "SAGA, b=32": configure_training_cell(
        sgdjax.SAGA(1.0),
        functools.partial(peers.create_saga_scan, CROSS_ENTROPY, 1.0),
        objective=sgdjax.Linear(CROSS_ENTROPY),
        b=32,
        epochs=100,
    ),
    "SAGA, b=1, N=1e6": configure_training_cell(
        sgdjax.SAGA(0.1),
        functools.partial(peers.create_saga_scan, CROSS_ENTROPY, 0.1),
        objective=sgdjax.Linear(CROSS_ENTROPY),
        n=1e6,
        epochs=1,
    ),
    "SVRG, b=32": configure_training_cell(
        sgdjax.SVRG(1.0), functools.partial(peers.create_svrg_scan, LOGISTIC_LOSS, 1.0), b=32, epochs=60
    ),
    "WithReplacement": configure_training_cell(
        peer=configure_optax_peer(optax.sgd(STEP_SIZE), sample_indices=peers.sample_with_replacement),
        sampler=sgdjax.WithReplacement(),
    ),
    "Cyclic": configure_training_cell(
        peer=configure_optax_peer(optax.sgd(STEP_SIZE), sample_indices=peers.create_cyclic_indices),
        sampler=sgdjax.Cyclic(),
    ),
    "ShuffleOnce": configure_training_cell(peer=_create_shuffle_once_scan, sampler=sgdjax.ShuffleOnce()),
    "Weighted": create_weighted_cell,
    "Draws": create_draws_cell,
    "LeastSquares": configure_training_cell(
        objective=sgdjax.LeastSquares(lambda w, x: x @ w), kind="least squares", epochs=60
    ),
    "Linear": configure_training_cell(objective=sgdjax.Linear(CROSS_ENTROPY)),
    "Penalized, L1": configure_training_cell(
        peer=configure_update_peer(_update_lasso, lambda w: (w,)),
        objective=sgdjax.Penalized(LOGISTIC_LOSS, sgdjax.L1(1e-4)),
    ),
    "Prox": configure_training_cell(
        peer=configure_update_peer(
            lambda carry, gradient: (_shrink_norm(carry[0] - STEP_SIZE * gradient, STEP_SIZE),), lambda w: (w,)
        ),
        objective=sgdjax.Penalized(LOGISTIC_LOSS, sgdjax.Prox(_shrink_norm)),
    ),
    "BatchLoss, b=32": configure_training_cell(objective=sgdjax.BatchLoss(_compute_batch_loss), b=32, epochs=100),
    "Record each epoch": configure_training_cell(
        peer=configure_optax_peer(optax.sgd(STEP_SIZE), monitor=lambda w, _: w),
        record=sgdjax.Record(lambda w: w),
        n=1e3,
        epochs=2000,
    ),
    "GradientNorm": configure_training_cell(
        peer=configure_optax_peer(optax.sgd(STEP_SIZE), monitor=_compute_gradient_norm), stop=sgdjax.GradientNorm(0.0)
    ),
    "Plateau": configure_training_cell(
        peer=configure_optax_peer(
            optax.sgd(STEP_SIZE), monitor=functools.partial(peers.compute_mean_loss, LOGISTIC_LOSS)
        ),
        stop=sgdjax.Plateau(99),
    ),
    "StopWhen": configure_training_cell(
        peer=configure_optax_peer(optax.sgd(STEP_SIZE), monitor=lambda w, _: w @ w > 1e9),
        stop=sgdjax.StopWhen(lambda w: w @ w > 1e9),
    ),
    **{
        f"{feature}, {size}": configure_training_cell(n=n, d=d, epochs=epochs, **options)
        for size, n, d, epochs in [("small", 6400, 10, 300), ("large", 256_000, 100, 5)]
        for feature, options in NEW_FEATURES.items()
    },
    "N=5, a million epochs": configure_training_cell(
        n=5, d=2, epochs=10**6, kind="least squares", objective=SQUARED_LOSS
    ),
    "N=101": configure_training_cell(n=101, d=10, epochs=30_000, kind="least squares", objective=SQUARED_LOSS),
    "N=1e7": configure_training_cell(n=1e7, d=10, epochs=1),
    "grad through a run": create_hypergradient_cell,
    "Stream": create_stream_cell,
    "evaluate, N=1e7": create_evaluate_cell,
    "evaluate(batch_size), N=1e7": create_batch_evaluate_cell,
    "propagate_errors, 100": functools.partial(create_propagation_cell, 100),
    "propagate_errors, 200,000": functools.partial(create_propagation_cell, 2e5),
    "uncertainty, 500 x 5": functools.partial(create_uncertainty_cell, 500, 5),
    "uncertainty, 500,000 x 50": functools.partial(create_uncertainty_cell, 5e5, 50),
    "Classifier, 500 x 5": functools.partial(create_classifier_cell, 500, 5),
    "Classifier, 500,000 x 50": functools.partial(create_classifier_cell, 5e5, 50),
    "TableLoss": create_cox_cell,
    "check_gradient": create_gradient_check_cell,
    "theory.constants": create_constants_cell,
}
