"""Small problems with known answers, and the NumPy loop that runs are compared with."""

import jax
import numpy as np

import sgdjax

KEY = jax.random.key(0)

# Mean estimation: w* = 3 and σ² = 3.5.
A = np.array([1.0, 2.0, 3.0, 6.0])
# Least squares: w* = (22, 15) / 17.
P = (np.array([[1.0, 0], [0, 1], [1, 1], [1, -2]]), np.array([1.0, 2, 2, 0]))
P_OPTIMUM = np.array([22, 15]) / 17


def half_square(w, y):
    return (w - y) ** 2 / 2


def squares(w, row):
    return (row[0] @ w - row[1]) ** 2


def regression(n=23, d=3, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((n, d))
    return x, x @ np.arange(1.0, d + 1) + 0.1 * rng.standard_normal(n)


def squares_gradient(w, data, rows=slice(None)):
    x = data[0][rows]
    y = data[1][rows]
    return 2 * x.T @ (x @ w - y) / len(y)


def batches(n, steps, key=KEY, **options):
    """The real rows of each step."""
    indices, weights = map(np.asarray, sgdjax.draw_batches(key, n, steps=steps, **options))
    return [rows[real == 1] for rows, real in zip(indices, weights, strict=True)]


def replay_sgd(w, data, rows_by_step, step_size):
    """Every iterate of SGD on `squares`, from w_0."""
    path = [np.asarray(w, float)]
    for count, rows in enumerate(rows_by_step):
        size = step_size(count) if callable(step_size) else step_size
        path.append(path[-1] - size * squares_gradient(path[-1], data, rows))
    return np.array(path)


def replay(name, w, data, rows_by_step, rate, epoch_steps):
    """The answer from `w` on `squares` of sgd, averaged, momentum (0.9), saga or svrg."""
    velocity = 0
    table = np.zeros_like(data[0])
    path = []
    for k, rows in enumerate(rows_by_step):
        direction = squares_gradient(w, data, rows)
        if k % epoch_steps == 0:
            anchor = w
        if name == "momentum":
            direction = velocity = 0.9 * velocity + direction
        if name == "svrg":
            direction += squares_gradient(anchor, data) - squares_gradient(anchor, data, rows)
        if name == "saga":
            direction += table.mean(0) - table[rows].mean(0)
            table[rows] = [squares_gradient(w, data, [row]) for row in rows]
        path.append(w := w - rate * direction)
    return np.mean(path, 0) if name == "averaged" else w


def assert_mean(samples, expected):
    """Within five standard errors."""
    samples = np.asarray(samples, float)
    assert abs(samples.mean() - expected) <= 5 * samples.std() / np.sqrt(len(samples))


def keys(count):
    return jax.random.split(jax.random.key(1), count)
