"""Times an MLP on the MNIST sample against PyTorch and a hand-written scan, and a stream under a memory limit.

python benchmarks/scale.py DATA_DIRECTORY [--stream] [--gigabytes 6]

PyTorch is included if it is installed. The stream reads a temporary file. Linux only.
"""

import argparse
import functools
import importlib.util
import resource
import tempfile

import datasets
import jax
import numpy as np
import optax
import peers
import problems
from timing import print_header, print_machine_info, print_row, read_memory_megabytes, time_contenders

import sgdjax

KEY = jax.random.key(0)
WIDTHS = (784, 128, 10)
BATCH_SIZE = 128
ADAM = optax.adam(1e-3)
CHUNK_ROWS = 10_007
MEMORY_LIMIT_BYTES = 2 * 10**9


def compute_loss(params, row):
    return optax.softmax_cross_entropy_with_integer_labels(problems.apply_mlp(params, row[0]), row[1])


def train_with_sgdjax(start, data, epochs, **options):
    return sgdjax.minimize(
        compute_loss, start, data, ADAM, key=KEY, epochs=epochs, batch_size=BATCH_SIZE, **options
    ).params


def train_with_pytorch(start, x, y, epochs):
    import torch

    params = jax.tree.map(lambda w: torch.tensor(np.asarray(w), requires_grad=True), start)
    (w1, b1), (w2, b2) = params
    optimizer = torch.optim.Adam([w1, b1, w2, b2], 1e-3, fused=True)
    x = torch.from_numpy(x)
    y = torch.from_numpy(y)
    for _ in range(epochs):
        for row_indices in torch.randperm(len(y)).split(BATCH_SIZE):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(
                torch.addmm(b2, torch.addmm(b1, x[row_indices], w1).relu(), w2), y[row_indices]
            ).backward()
            optimizer.step()
    return jax.tree.map(lambda w: w.detach().numpy(), params)


def time_mnist(start, x, y, epochs=30):
    print_header(f"MLP 784-128-10, 4,096 rows, {epochs} epochs", "seconds", "held-out accuracy")
    data = jax.device_put((x[:4096], y[:4096]))
    scan = peers.create_optax_scan(compute_loss, ADAM, epochs, BATCH_SIZE)
    contenders = {"sgdjax": lambda: train_with_sgdjax(start, data, epochs), "hand scan": lambda: scan(start, data, KEY)}
    if importlib.util.find_spec("torch"):
        contenders["PyTorch"] = lambda: train_with_pytorch(start, x[:4096], y[:4096], epochs)
    _, warm_seconds, results = time_contenders(contenders, 5)
    for name, params in results.items():
        print_row(
            name,
            f"{warm_seconds[name]:.2f}",
            f"{np.mean(problems.apply_mlp(params, x[4096:]).argmax(1) == y[4096:]):.1%}",
        )


def time_stream(start, x, y, gigabytes):
    copy_count = int(gigabytes * 1e9 / x.nbytes)
    resident_copy_count = 10  # the in-memory baseline processes the same number of rows in more epochs
    copy_count -= copy_count % resident_copy_count
    in_memory = jax.device_put((np.tile(x, (resident_copy_count, 1)), np.tile(y, resident_copy_count)))
    with tempfile.NamedTemporaryFile() as file:
        for _ in range(copy_count):
            x.tofile(file)
        file.flush()
        mapped = np.memmap(file.name, x.dtype, "r", shape=(copy_count * len(x), x.shape[1]))
        labels = np.tile(y, copy_count)

        def iterate_chunks(_):
            return ((mapped[i : i + CHUNK_ROWS], labels[i : i + CHUNK_ROWS]) for i in range(0, len(labels), CHUNK_ROWS))

        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
        print_header(
            f"A {mapped.nbytes / 1e9:.1f} GB file under a {MEMORY_LIMIT_BYTES / 1e9:g} GB cap",
            "share of in-memory speed",
            "MB used, minimum to maximum",
        )
        memory_samples = {}  # VmData during each source's last run, which excludes the page cache

        def train_and_record_memory(name, data):
            memory_samples[name] = []
            record = sgdjax.Record(
                every=1000, callback=lambda _: memory_samples[name].append(read_memory_megabytes("VmData"))
            )
            return train_with_sgdjax(start, data, 1, record=record)

        sources = {"Stream": sgdjax.Stream(iterate_chunks), "memory map passed directly": (mapped, labels)}
        calls = {name: functools.partial(train_and_record_memory, name, data) for name, data in sources.items()}
        _, warm_seconds, results = time_contenders(
            calls | {"in memory": lambda: train_with_sgdjax(start, in_memory, copy_count // resident_copy_count)}, 3
        )
        if max(losses := [sgdjax.evaluate(compute_loss, w, (x, y)) for w in results.values()]) > 0.01:
            raise SystemExit(f"Final losses must be at most 0.01; got {losses}")
        for name, megabytes in memory_samples.items():
            print_row(
                name, f"{warm_seconds['in memory'] / warm_seconds[name]:.0%}", f"{min(megabytes)} to {max(megabytes)}"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", metavar="DATA_DIRECTORY")
    parser.add_argument("--gigabytes", type=float, default=6)
    parser.add_argument("--stream", action="store_true", help="time the stream instead")
    options = parser.parse_args()
    print_machine_info()
    rng = np.random.default_rng(0)
    x, y = datasets.read_mnist(options.data_directory)
    order = rng.permutation(len(y))
    start = problems.init_mlp_params(rng, WIDTHS, np.float32)
    x = x[order].astype(np.float32)
    y = y[order]
    if options.stream:
        time_stream(start, x, y, options.gigabytes)
    else:
        time_mnist(start, x, y)


if __name__ == "__main__":
    main()
