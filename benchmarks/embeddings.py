"""Matrix factorisation with embedding tables that are indexed by row.

python benchmarks/embeddings.py [--seed 0] [--repeats 3] [--only MovieLens]

Surprise and PyTorch are included if they are installed. All contenders use the same step size per rating and the same
number of epochs. Held-out errors are printed with the times.
"""

import argparse
import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import workloads
from timing import print_header, print_machine_info, print_row, time_contenders

import sgdjax

STEP_SIZE, L2_STRENGTH = 0.005, 0.02  # Surprise's defaults


def generate_ratings(rng, id_count, rating_count):
    """Ratings of rank 4 with biases, where some users and items are far more common than others."""
    users, items = (
        rng.permutation(id_count)[(id_count * rng.random(rating_count) ** 3).astype(int)].astype(np.int32)
        for _ in range(2)
    )
    user_factors, item_factors = rng.normal(0, 0.5, (2, id_count, 5)).astype(np.float32)
    return (
        users,
        items,
        3.5
        + user_factors[users, 0]
        + item_factors[items, 0]
        + np.sum(user_factors[users, 1:] * item_factors[items, 1:], 1),
    )


def compute_residual(user, item, ratings):
    """The first column of each table is a bias."""
    return 3.5 + user[..., 0] + item[..., 0] + (user[..., 1:] * item[..., 1:]).sum(-1) - ratings


def compute_rating_loss(user, item, ratings):
    return (compute_residual(user, item, ratings) ** 2 + L2_STRENGTH * ((user**2).sum(-1) + (item**2).sum(-1))) / 2


def compute_loss(tables, row):
    return compute_rating_loss(tables[0][row[0]], tables[1][row[1]], row[2])


def create_sgd_scan(data, epochs, batch_size):
    """The rows of `data` are shuffled once in advance, which is not timed."""
    batches = jax.tree.map(lambda x: x[: len(x) // batch_size * batch_size].reshape(-1, batch_size), data)

    def apply_step(tables, batch):
        rows = tables[0][batch[0]], tables[1][batch[1]]
        gradients = jax.lax.optimization_barrier(
            jax.grad(lambda rows: compute_rating_loss(*rows, batch[2]).sum())(rows)
        )
        return tuple(
            table.at[ids].add(-STEP_SIZE * g) for table, ids, g in zip(tables, batch, gradients, strict=False)
        ), None

    run = jax.jit(
        lambda tables, batches: jax.lax.fori_loop(
            0, epochs, lambda _, t: jax.lax.scan(apply_step, t, batches)[0], tables
        )
    )
    return lambda tables: run(tables, batches)


def create_surprise_contender(start, data, epochs):
    import surprise

    frame = pd.DataFrame(dict(zip("uir", map(np.asarray, data), strict=True)))
    trainset = surprise.Dataset.load_from_df(frame, surprise.Reader(rating_scale=(-99, 99))).build_full_trainset()
    ids = [list(trainset._raw2inner_id_users), list(trainset._raw2inner_id_items)]

    def convert_to_tables(model):
        tables = [np.zeros(x.shape, np.float32) for x in start]
        tables[0][ids[0]] = np.c_[model.bu, model.pu]
        tables[1][ids[1]] = np.c_[model.bi, model.qi]
        tables[0][:, 0] += trainset.global_mean - 3.5
        return tables

    return lambda: surprise.SVD(start[0].shape[1] - 1, epochs, random_state=0).fit(trainset), convert_to_tables


def train_with_pytorch(start, data, epochs, batch_size, create_optimizer):
    import torch

    tables = [torch.nn.Embedding.from_pretrained(torch.tensor(np.array(x)), freeze=False, sparse=True) for x in start]
    optimizer = create_optimizer(torch.optim, [table.weight for table in tables])
    columns = [torch.tensor(np.array(x)) for x in data]
    for _ in range(epochs):
        order = torch.randperm(len(columns[0]))
        for users, items, ratings in zip(*(x[order].split(batch_size) for x in columns), strict=True):
            optimizer.zero_grad()
            compute_rating_loss(tables[0](users), tables[1](items), ratings).mean().backward()
            optimizer.step()
    return [table.weight.detach().numpy() for table in tables]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="", help="run the cases whose name contains this text")
    options = parser.parse_args()
    print_machine_info()
    rng = np.random.default_rng(options.seed)
    key = jax.random.key(0)
    cases = {
        "MovieLens, 100 factors": (workloads.load_ratings, 100, 20, 128),
        "a million rows, 32 factors": (
            lambda: generate_ratings(rng, 10**6, int(2.5e6 * rng.uniform(0.9, 1.1))),
            32,
            3,
            512,
        ),
    }
    print_header("Tables", "Contender", "Seconds", "Held-out RMSE", "Over sgdjax's time")
    for name, (load_ratings, factor_count, epochs, batch_size) in cases.items():
        if options.only not in name:
            continue
        columns = load_ratings()
        data, test = workloads.split_rows(*columns)

        def init_table(ids, factor_count=factor_count):
            return np.c_[np.zeros(ids.max() + 1), rng.normal(0, 0.1, (ids.max() + 1, factor_count))]

        start = tuple(jnp.asarray(init_table(ids), np.float32) for ids in columns[:2])
        report_case(name, start, data, test, key, epochs, batch_size, options.repeats)


def report_case(name, start, data, test, key, epochs, batch_size, repeats):
    def create_call(method):
        return lambda: (
            sgdjax.minimize(compute_loss, start, data, method, key=key, epochs=epochs, batch_size=batch_size).params
        )

    scan = create_sgd_scan(data, epochs, batch_size)
    converters = {}
    sgd_contenders = {"SGD": create_call(sgdjax.SGD(STEP_SIZE * batch_size)), "hand scan": lambda: scan(start)}
    adam_contenders = {"Lazy(adam)": create_call(sgdjax.Lazy(optax.adam(STEP_SIZE)))}
    if importlib.util.find_spec("surprise"):
        sgd_contenders["Surprise"], converters["Surprise"] = create_surprise_contender(start, data, epochs)
    if importlib.util.find_spec("torch"):
        sgd_contenders["PyTorch SGD"] = lambda: train_with_pytorch(
            start, data, epochs, batch_size, lambda optim, w: optim.SGD(w, STEP_SIZE * batch_size)
        )
        adam_contenders["PyTorch SparseAdam"] = lambda: train_with_pytorch(
            start, data, epochs, batch_size, lambda optim, w: optim.SparseAdam(w, STEP_SIZE)
        )
    for contenders in (sgd_contenders, adam_contenders):
        _, times, results = time_contenders(contenders, repeats)
        for contender, elapsed in times.items():
            users, items = map(np.asarray, converters.get(contender, lambda tables: tables)(results[contender]))
            rmse = np.sqrt(np.mean(compute_residual(users[test[0]], items[test[1]], test[2]) ** 2))
            print_row(name, contender, f"{elapsed:.2f}", f"{rmse:.4f}", f"{elapsed / next(iter(times.values())):.2f}")


if __name__ == "__main__":
    main()
