"""Jobs sized for an accelerator.

Each factory takes a random generator and a factor on the sizes. It returns the contenders, as calls by name, and a
function that gives the loss of a contender's result. `AutoSGD` takes as many steps as Adam, so compare its loss too.
"""

import functools
import importlib.util
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import peers
import problems
import scipy.sparse
from jax import lax

import sgdjax

LOGISTIC_LOSS = problems.LOSSES["logistic"]
CROSS_ENTROPY = optax.sigmoid_binary_cross_entropy
ADAM_RATE = 1e-3


def create_training_job(loss, start, data, optimizer, batch_size, epochs, **other_methods):
    start, data = jax.device_put((start, data))
    key = jax.random.key(0)
    scan = peers.create_optax_scan(loss, optimizer, epochs, batch_size)
    loop = peers.create_python_loop(loss, optimizer, batch_size)

    def train(method):
        return sgdjax.minimize(loss, start, data, method, key=key, epochs=epochs, batch_size=batch_size).params

    def compute_loss(result):
        return result if isinstance(result, float) else sgdjax.evaluate(loss, result, data)

    contenders = {
        name: functools.partial(train, method) for name, method in dict(sgdjax=optimizer, **other_methods).items()
    }
    contenders["scan"] = lambda: scan(start, data, key)
    contenders["Python loop"] = lambda: loop(start, data, epochs * (len(data[0]) // batch_size))
    return contenders, compute_loss


def create_network_job(loss, start, data, batch_size, epochs):
    return create_training_job(loss, start, data, optax.adam(ADAM_RATE), batch_size, epochs, AutoSGD=sgdjax.AutoSGD())


def count_rows(full_count, scale, batch_size=1):
    return max(int(full_count * scale) // batch_size, 2) * batch_size


def create_small_steps(rng, scale):
    data = problems.generate_linear_data(rng, "logistic", count_rows(1e5, scale, 32), 100, np.float32)
    return create_training_job(LOGISTIC_LOSS, np.zeros(100, np.float32), data, optax.sgd(0.1), 32, 1)


def create_perceptron(rng, scale):
    widths = 784, 256, 256, 10
    data = problems.generate_mlp_data(rng, count_rows(3e4, scale, 128), widths, np.float32)
    start = problems.init_mlp_params(rng, widths, np.float32)
    contenders, compute_loss = create_network_job(problems.compute_mlp_loss, start, data, 128, 3)
    if importlib.util.find_spec("torch"):
        contenders["PyTorch"] = create_torch_perceptron(start, data, 128, 3)
    return contenders, compute_loss


def create_torch_perceptron(start, data, batch_size, epochs):
    """Returns a call that trains the network with fused Adam, and returns its loss."""
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.set_float32_matmul_precision("high")  # TF32, as in JAX
    x, y, *initial_leaves = (torch.tensor(np.array(leaf), device=device) for leaf in jax.tree.leaves((data, start)))

    def compute_loss(leaves, x, y):
        for index in range(0, len(leaves), 2):
            x = torch.addmm(leaves[index + 1], x.relu() if index else x, leaves[index])
        return (x - y).square().sum(1).mean()

    def train():
        leaves = [leaf.clone().requires_grad_() for leaf in initial_leaves]
        optimizer = torch.optim.Adam(leaves, ADAM_RATE, fused=True)
        for _ in range(epochs):
            for rows in torch.randperm(len(x), device=device).split(batch_size):
                optimizer.zero_grad()
                compute_loss(leaves, x[rows], y[rows]).backward()
                optimizer.step()
        return compute_loss(leaves, x, y).item()

    return train


def create_convolutional(rng, scale):
    def compute_loss(kernels, row):
        x = row[0][None]
        for kernel in kernels:
            x = jax.nn.relu(lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")))
        return (x.mean() - row[1]) ** 2

    side = 32 if scale >= 1 else 8
    x = rng.standard_normal((count_rows(1e4, scale, 128), side, side, 4), np.float32)
    start = [rng.standard_normal((3, 3, width, 32), np.float32) / 20 for width in (4, 32, 32)]
    return create_network_job(compute_loss, start, (x, 1 + x.mean((1, 2, 3))), 128, 2)


def create_transformer(rng, scale):
    """Two causal blocks, which learn to repeat the previous token."""
    width, length = (256, 128) if scale >= 1 else (32, 16)

    def create_matrix(row_count, column_count):
        return rng.standard_normal((row_count, column_count), np.float32) / np.float32(row_count**0.5)

    def compute_loss(w, row):
        x = w["tokens"][row[0]] + w["positions"]
        for attention, projection, expansion, contraction in w["blocks"]:
            heads = (jax.nn.standardize(x) @ attention).reshape(length, 3, 4, -1).swapaxes(0, 1)
            x += jax.nn.dot_product_attention(*heads, is_causal=True).reshape(length, -1) @ projection
            x += jax.nn.gelu(jax.nn.standardize(x) @ expansion) @ contraction
        logits = jax.nn.standardize(x[1:]) @ w["head"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, row[0][:-1]).mean()

    shapes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    start = dict(tokens=create_matrix(64, width), positions=create_matrix(length, width), head=create_matrix(width, 64))
    start["blocks"] = [list(itertools.starmap(create_matrix, shapes)) for _ in range(2)]
    return create_network_job(compute_loss, start, (rng.integers(0, 64, (count_rows(6400, scale, 32), length)),), 32, 1)


def create_scatter_job(loss, start, data, apply_step, peer_data, batch_size, step_size):
    """The peer is a scan of apply_step(params, *batch), which scatters its update by hand."""
    key = jax.random.key(0)
    start, peer_data = jax.device_put((start, peer_data))

    @jax.jit
    def scan(w, data):
        return peers.scan_epochs(lambda w, i, data: apply_step(w, *(x[i] for x in data)), w, data, key, 5, batch_size)[
            0
        ]

    def train():
        return sgdjax.minimize(
            loss, start, data, sgdjax.SGD(step_size), key=key, epochs=5, batch_size=batch_size
        ).params

    return {"sgdjax": train, "scan": lambda: scan(start, peer_data)}, lambda w: sgdjax.evaluate(loss, w, data)


def create_embeddings(rng, scale):
    def compute_loss(table, row):
        return (table[row[0]] @ table[row[1]] - row[2]) ** 2

    def apply_step(table, users, items, ratings):
        slopes = 0.02 * ((table[users] * table[items]).sum(1) - ratings)[:, None]
        return table.at[jnp.append(users, items)].add(-jnp.vstack([slopes * table[items], slopes * table[users]]))

    start = rng.standard_normal((count_rows(1e6, scale, 512), 32), np.float32) / 6
    data = jax.device_put((*rng.integers(0, len(start), (2, len(start))), rng.standard_normal(len(start), np.float32)))
    return create_scatter_job(compute_loss, start, data, apply_step, data, 512, 0.01 * 512)


def create_sparse_rows(rng, scale):
    """The peer's rows are padded to the longest."""
    row_count = count_rows(1e5, scale, 256)
    column_count = 10**6
    lengths = np.minimum(1 + rng.lognormal(3.5, 0.9, row_count).astype(int), 512)
    is_stored = np.arange(lengths.max()) < lengths[:, None]
    columns = rng.integers(0, column_count, is_stored.shape, np.int32)
    values = is_stored * rng.standard_normal(is_stored.shape, np.float32) / 7
    y = np.float32(rng.random(row_count) < 0.5)
    indices = np.nonzero(is_stored)[0], columns[is_stored]
    x = scipy.sparse.csr_array((values[is_stored], indices), (row_count, column_count))

    def apply_step(w, columns, values, y):
        slopes = jax.vmap(jax.grad(CROSS_ENTROPY))((w[columns] * values).sum(1), y)
        return w.at[columns].add(-0.1 * slopes[:, None] * values)

    start = np.zeros(column_count, np.float32)
    return create_scatter_job(sgdjax.Linear(CROSS_ENTROPY), start, (x, y), apply_step, (columns, values, y), 256, 25.6)


def create_seeds(rng, scale):
    loss = problems.LOSSES["least squares"]
    data = jax.device_put(problems.generate_linear_data(rng, "least squares", 100, 2, np.float32))
    keys = jax.random.split(jax.random.key(0), count_rows(1e5, scale))
    scan = jax.jit(jax.vmap(peers.create_optax_scan(loss, optax.sgd(0.02), 30, 1), (None, None, 0)))

    def train(key):
        return sgdjax.minimize(loss, jnp.zeros(2), data, sgdjax.SGD(0.02), key=key, epochs=30).params

    contenders = {"sgdjax": lambda: sgdjax.sweep(train, key=keys), "scan": lambda: scan(jnp.zeros(2), data, keys)}
    return contenders, lambda w: jax.vmap(peers.compute_mean_loss, (None, 0, None))(loss, w, data).mean()


def create_stream(rng, scale):
    """The peer runs one jitted scan for each chunk."""
    chunks = [problems.generate_linear_data(rng, "logistic", count_rows(1e5, scale, 256), 50, np.float32)] * 20
    start = jnp.zeros(50)
    key = jax.random.key(0)
    scan = peers.create_optax_scan(LOGISTIC_LOSS, optax.sgd(0.1), 1, 256)

    def train():
        stream = sgdjax.Stream(lambda _: chunks)
        return sgdjax.minimize(LOGISTIC_LOSS, start, stream, sgdjax.SGD(0.1), key=key, epochs=1, batch_size=256).params

    contenders = {
        "sgdjax": train,
        "scan": lambda: functools.reduce(lambda w, chunk: scan(w, chunk, key), chunks, start),
    }
    return contenders, lambda w: sgdjax.evaluate(LOGISTIC_LOSS, w, chunks[0])


def create_many_rows(rng, scale):
    """The peer is optax's L-BFGS in one jitted loop, with the fewest iterations that come within 1e-6 of `Auto`."""
    x = rng.standard_normal((count_rows(8e6, scale), 50), np.float32)
    x = np.cumsum(x, 1) / np.sqrt(np.arange(1, 51, dtype=np.float32))  # correlated columns
    data = jax.device_put((x, np.float32(x[:, 0] - x[:, -1] + rng.logistic(size=len(x)) > 0)))
    start = jnp.zeros(50)
    optimizer = optax.lbfgs()

    @jax.jit
    def run_lbfgs(data, iteration_count):
        compute_mean = functools.partial(peers.compute_mean_loss, LOGISTIC_LOSS, batch=data)

        def take_step(_, carry):
            w, state = carry
            value, gradient = optax.value_and_grad_from_state(compute_mean)(w, state=state)
            updates, state = optimizer.update(gradient, state, w, value=value, grad=gradient, value_fn=compute_mean)
            return w + updates, state

        return lax.fori_loop(0, iteration_count, take_step, (start, optimizer.init(start)))[0]

    def fit():
        return sgdjax.minimize(sgdjax.Linear(CROSS_ENTROPY), start, data).params

    def compute_loss(w):
        return sgdjax.evaluate(LOGISTIC_LOSS, w, data)

    target = compute_loss(fit()) * (1 + 1e-6)
    counts = np.geomspace(5, 500, 30, dtype=int)
    iteration_count = next((count for count in counts if compute_loss(run_lbfgs(data, count)) <= target), counts[-1])
    return {"sgdjax": fit, "L-BFGS": lambda: run_lbfgs(data, iteration_count)}, compute_loss


def create_curves(rng, scale):
    """The peer is vmap of 20 hand-written Levenberg-Marquardt iterations."""
    t = jnp.linspace(0, 5, 50)
    amplitudes, rates = rng.uniform(0.3, 3, (2, count_rows(1e5, scale), 1))
    curves = jnp.asarray(amplitudes * np.exp(-rates * np.asarray(t)) + rng.normal(0, 0.05, (len(rates), 50)))

    def predict(w, t):
        return w[0] * jnp.exp(-w[1] * t)

    def compute_error(w, y):
        return jnp.mean((predict(w, t) - y) ** 2)

    @jax.jit
    @jax.vmap
    @jax.default_matmul_precision("highest")
    def run_peer(y):
        def take_step(_, carry):
            w, damping = carry
            jacobian = jax.jacfwd(predict)(w, t)
            trial = w - jnp.linalg.solve(jacobian.T @ jacobian + damping * jnp.eye(2), (predict(w, t) - y) @ jacobian)
            is_better = compute_error(trial, y) < compute_error(w, y)
            return jnp.where(is_better, trial, w), damping * jnp.where(is_better, 0.3, 5.0)

        return lax.fori_loop(0, 20, take_step, (jnp.ones(2), jnp.float32(0.1)))[0]

    def fit(y):
        return sgdjax.minimize(sgdjax.LeastSquares(predict), jnp.ones(2), (t, y)).params

    contenders = {"sgdjax": lambda: sgdjax.sweep(fit, y=curves), "Levenberg-Marquardt": lambda: run_peer(curves)}
    return contenders, lambda w: jax.vmap(compute_error)(w, curves).mean()


JOBS = {
    "small steps": create_small_steps,
    "MLP": create_perceptron,
    "convolutional": create_convolutional,
    "transformer": create_transformer,
    "embeddings": create_embeddings,
    "sparse rows": create_sparse_rows,
    "seeds": create_seeds,
    "stream": create_stream,
    "Auto, many rows": create_many_rows,
    "Auto, many curves": create_curves,
}
SMALL_JOBS = ("small steps", "MLP", "sparse rows", "stream")  # bound by kernel launches, so they get every variant
