"""Baselines for the benchmarks: hand-written JAX loops and scikit-learn."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from sklearn.linear_model import SGDClassifier, SGDRegressor


def compute_mean_loss(loss, params, batch):
    return jax.vmap(loss, (None, 0))(params, batch).mean()


def _compute_gradient(loss, params, row_indices, data):
    batch = jax.tree.map(lambda x: x[row_indices], data)
    return jax.grad(loss if row_indices.ndim == 0 else functools.partial(compute_mean_loss, loss))(params, batch)


def _create_step_function(loss, optimizer):
    def apply_step(carry, row_indices, data):
        params, state = carry
        updates, state = optimizer.update(_compute_gradient(loss, params, row_indices, data), state, params)
        return optax.apply_updates(params, updates), state

    return apply_step


def sample_permutation(key, n, shape):
    return jax.random.permutation(key, n)[: np.prod(shape)].reshape(shape)


def sample_with_replacement(key, n, shape):
    return jax.random.randint(key, shape, 0, n)


def create_cyclic_indices(key, n, shape):
    return jnp.arange(np.prod(shape)).reshape(shape)


def scan_epochs(
    step, carry, data, key, epochs, batch_size, sample_indices=sample_permutation, end_epoch=lambda carry: (carry, None)
):
    """Runs carry = step(carry, row_indices, data) per batch, and carry, record = end_epoch(carry) per epoch."""
    n = len(jax.tree.leaves(data)[0])
    shape = (n,) if batch_size == 1 else (n // batch_size, batch_size)

    def run_epoch(c, key):
        return end_epoch(
            lax.scan(lambda c, row_indices: (step(c, row_indices, data), None), c, sample_indices(key, n, shape))[0]
        )

    return lax.scan(run_epoch, carry, jax.random.split(key, epochs))


def create_optax_scan(loss, optimizer, epochs, batch_size, sample_indices=sample_permutation, monitor=None):
    """Returns a jitted (params, data, key) -> params, plus monitor(params, data) per epoch if `monitor` is set."""

    def run_training(params, data, key):
        step = _create_step_function(loss, optimizer)
        carry = (params, optimizer.init(params))

        def end_epoch(carry):
            return (carry, monitor and monitor(carry[0], data))

        (params, _), records = scan_epochs(step, carry, data, key, epochs, batch_size, sample_indices, end_epoch)
        return (params, records) if monitor else params

    return jax.jit(run_training)


def create_update_scan(update, init_carry, get_params, loss, epochs, batch_size):
    """A scan of carry = update(carry, gradient), starting at init_carry(params). The parameters are carry[0]."""

    def apply_step(carry, row_indices, data):
        return update(carry, _compute_gradient(loss, carry[0], row_indices, data))

    return jax.jit(
        lambda w, data, key: get_params(scan_epochs(apply_step, init_carry(w), data, key, epochs, batch_size)[0])
    )


def create_saga_scan(fn, step_size, epochs, batch_size):
    """SAGA for a linear model. The gradient table has one scalar per row."""

    def apply_step(carry, row_indices, data):
        row_indices = row_indices.reshape(batch_size)
        w, gradient_table, mean_gradient = carry
        x = data[0][row_indices]
        change = jax.vmap(jax.grad(fn))(x @ w, data[1][row_indices]) - gradient_table[row_indices]
        total = change @ x
        return (
            w - step_size * (total / batch_size + mean_gradient),
            gradient_table.at[row_indices].add(change),
            mean_gradient + total / len(gradient_table),
        )

    def init_carry(w, data):
        return (w, jnp.zeros_like(data[1]), jnp.zeros_like(w))

    return jax.jit(
        lambda w, data, key: scan_epochs(apply_step, init_carry(w, data), data, key, epochs, batch_size)[0][0]
    )


def create_svrg_scan(loss, step_size, epochs, batch_size):
    def apply_step(carry, row_indices, data):
        w, snapshot, full_gradient = carry
        gradient = _compute_gradient(loss, w, row_indices, data)
        snapshot_gradient = _compute_gradient(loss, snapshot, row_indices, data)
        return w - step_size * (gradient - snapshot_gradient + full_gradient), snapshot, full_gradient

    def run_training(w, data, key):
        def create_snapshot(w):
            return (w, w, jax.grad(compute_mean_loss, 1)(loss, w, data))

        carry, _ = scan_epochs(
            apply_step,
            create_snapshot(w),
            data,
            key,
            epochs,
            batch_size,
            end_epoch=lambda c: (create_snapshot(c[0]), None),
        )
        return carry[0]

    return jax.jit(run_training)


def create_python_loop(loss, optimizer, batch_size):
    """A Python loop over a jitted step: (params, data, steps) -> params."""
    step = jax.jit(_create_step_function(loss, optimizer))

    def run_training(params, data, steps):
        n = len(jax.tree.leaves(data)[0])
        rng = np.random.default_rng(0)
        carry = (params, optimizer.init(params))
        steps_per_epoch = n // batch_size
        for k in range(steps):
            if k % steps_per_epoch == 0:
                order = rng.permutation(n)[: steps_per_epoch * batch_size].reshape(steps_per_epoch, -1).squeeze()
            carry = step(carry, order[k % steps_per_epoch], data)
        return carry[0]

    return run_training


def fit_sklearn_sgd(kind, x, y, step_size, epochs, **options):
    settings = dict(penalty=None, fit_intercept=False, learning_rate="constant", tol=None, random_state=0)
    settings |= dict(max_iter=epochs, **options)
    if kind == "logistic":
        return SGDClassifier("log_loss", eta0=step_size, **settings).fit(x, y).coef_[0]
    return SGDRegressor(eta0=2 * step_size, **settings).fit(x, y).coef_  # its squared loss has a factor ½
