"""Auto on very many rows: in memory, and from a Parquet file larger than the memory limit.

ARROW_DEFAULT_MEMORY_POOL=system python benchmarks/large.py [--seed 0] [--gigabytes 6] [--cap 2]

Arrow's default pool reserves memory that would count towards the limit (--cap).

The peers take one pass. scikit-learn reads the same file; standardising its columns is not timed. Vowpal Wabbit
reads its own text format, written in advance for the first rows only, so its time is also extrapolated to all rows.
Auto is then timed on the shortest prefix of the file with which it reaches each peer's held-out loss.
"""

import argparse
import importlib.util
import itertools
import resource
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.linear_model import SGDClassifier
from timing import print_header, print_machine_info, print_row, read_memory_megabytes, time_call

import sgdjax

COLUMN_COUNT = 50
ROW_GROUP_SIZE = 2**17
TEXT_ROW_COUNT = 2**19
KEY = jax.random.key(0)
LOGISTIC = sgdjax.Linear(optax.sigmoid_binary_cross_entropy)
START = (np.zeros(COLUMN_COUNT), 0.0)


class DataGenerator:
    """Generates logistic data whose columns have unequal scales and nonzero means."""

    def __init__(self, rng):
        self.rng = rng
        self.true_weights = rng.normal(0, 2 / COLUMN_COUNT**0.5, COLUMN_COUNT)
        self.scales = np.float32(10 ** rng.uniform(-1, 2, COLUMN_COUNT))
        self.offsets = np.float32(rng.normal(0, 3, COLUMN_COUNT))

    def sample_rows(self, row_count):
        z = self.rng.standard_normal((row_count, COLUMN_COUNT), np.float32)
        return (z + self.offsets) * self.scales, np.float32(
            z @ self.true_weights + self.rng.logistic(size=row_count) > 0
        )

    def standardize_features(self, x):
        return x / self.scales - self.offsets

    def compute_excess_loss(self, predict_margins):
        """The expected loss on new rows, minus that of the true model."""
        x = self.sample_rows(20_000)[0]
        true_margins = self.standardize_features(x.astype(float)) @ self.true_weights
        z = predict_margins(x.astype(float))
        return np.mean(
            np.logaddexp(0, z) - np.logaddexp(0, true_margins) - (z - true_margins) / (1 + np.exp(-true_margins))
        )


def create_predictor(params):
    return lambda x: x @ np.asarray(params[0], float) + float(params[1])


def time_in_memory(generator, row_count):
    data = jax.device_put(generator.sample_rows(row_count))

    def run_auto():
        return sgdjax.minimize(LOGISTIC, START, data, key=KEY)

    first_seconds = time_call(run_auto)[0]
    warm_seconds, fit = time_call(run_auto)
    outcome = f"{fit.status.name} in {fit.history.passes[-1]:.2f} passes"
    print(f"{row_count:,} rows in memory: {outcome}, {warm_seconds:.2f} s, first call {first_seconds:.1f} s\n")


def read_chunks(path):
    for batch in pq.ParquetFile(path, pre_buffer=False).iter_batches(ROW_GROUP_SIZE):
        table = np.asarray(batch.to_tensor(row_major=True))
        yield table[:, :-1], table[:, -1]


def fit_sklearn(generator, path):
    model = SGDClassifier("log_loss", alpha=1e-8, learning_rate="invscaling", eta0=0.05, average=True, shuffle=False)
    scaling_seconds = 0
    for x, y in read_chunks(path):
        elapsed, x = time_call(lambda x=x: generator.standardize_features(x))
        model.partial_fit(x, y, classes=[0, 1])
        scaling_seconds += elapsed
    return scaling_seconds, lambda x: model.decision_function(generator.standardize_features(x))


def format_vw_lines(x, labels):
    line = "%d | " + " ".join(f"{j}:%.5g" for j in range(COLUMN_COUNT))
    return [line % (2 * label - 1, *row) for label, row in zip(labels.tolist(), x.tolist(), strict=True)]


def fit_vowpal_wabbit(generator, output_directory):
    from vowpalwabbit import Workspace

    with open(output_directory / "rows.txt", "w") as file:
        for _ in range(TEXT_ROW_COUNT // 2**15):
            x, y = generator.sample_rows(2**15)
            print(*format_vw_lines(generator.standardize_features(x), y), sep="\n", file=file)
    elapsed, model = time_call(
        lambda: Workspace(f"-d {output_directory / 'rows.txt'} --loss_function logistic --quiet")
    )
    return elapsed, lambda x: np.array(
        [model.predict(line) for line in format_vw_lines(generator.standardize_features(x), np.ones(len(x)))]
    )


def report_time_to_peer_loss(generator, path, group_count, peer, peer_seconds, peer_excess):
    for used_group_count in (2**power for power in range(group_count.bit_length())):
        stream = sgdjax.Stream(
            lambda _, used_group_count=used_group_count: itertools.islice(read_chunks(path), used_group_count)
        )
        budget = (
            1 if used_group_count > 1 else None
        )  # a single group is loaded into memory, where an epoch is one iteration

        def run_auto(stream=stream, budget=budget):
            return sgdjax.minimize(LOGISTIC, START, stream, epochs=budget).params

        if (excess := generator.compute_excess_loss(create_predictor(run_auto()))) <= peer_excess:
            elapsed = np.median([time_call(run_auto)[0] for _ in range(3)])
            times = f"{elapsed:.2f}, or {peer_seconds / elapsed:.1f}x"
            return print_row(
                f"Auto, to the loss of {peer}", times, f"{used_group_count / group_count:.3f}", f"{excess:.1e}"
            )
    print_row(f"Auto, to the loss of {peer}", "not reached", "", "")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--gigabytes", type=float, default=6)
    parser.add_argument(
        "--cap", type=float, default=0, help="memory limit in gigabytes; if 0, only the in-memory case runs"
    )
    options = parser.parse_args()
    print_machine_info()
    generator = DataGenerator(np.random.default_rng(options.seed))
    if not options.cap:
        return time_in_memory(generator, 4_000_000)
    group_count = int(options.gigabytes * 2**30 / (4 * (COLUMN_COUNT + 1) * ROW_GROUP_SIZE))
    row_count = group_count * ROW_GROUP_SIZE
    column_names = [*map(str, range(COLUMN_COUNT)), "y"]
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory) / "rows.parquet"
        with pq.ParquetWriter(
            path, pa.schema(dict.fromkeys(column_names, pa.float32())), use_dictionary=False
        ) as writer:
            for _ in range(group_count):
                x, y = generator.sample_rows(ROW_GROUP_SIZE)
                writer.write_table(pa.table([*x.T, y], column_names))
        resource.setrlimit(resource.RLIMIT_DATA, (int(options.cap * 2**30),) * 2)
        stream = sgdjax.Stream(lambda _: read_chunks(path))
        print(f"{row_count:,} rows in {path.stat().st_size / 2**30:.1f} GB.")
        print(f"The sampling error is {(COLUMN_COUNT + 1) / 2 / row_count:.1e}.\n")
        print_header("Contender", "Seconds", "Passes", "Excess held-out loss")
        print_row("reading alone", f"{time_call(lambda: sum(1 for _ in read_chunks(path)))[0]:.1f}", 1, "")
        for label, epochs in (("Auto, epochs=1, first call", 1), ("Auto, epochs=1", 1), ("Auto", None)):
            elapsed, fit = time_call(
                lambda epochs=epochs: sgdjax.minimize(LOGISTIC, START, stream, key=KEY, epochs=epochs)
            )
            passes = f"{fit.history.passes[-1]:g}, {fit.status.name}" if epochs is None else 1
            print_row(
                label, f"{elapsed:.1f}", passes, f"{generator.compute_excess_loss(create_predictor(fit.params)):.1e}"
            )
        elapsed, (scaling_seconds, predict_margins) = time_call(lambda: fit_sklearn(generator, path))
        print_row(
            "partial_fit",
            f"{elapsed - scaling_seconds:.1f}",
            1,
            f"{(excess := generator.compute_excess_loss(predict_margins)):.1e}",
        )
        report_time_to_peer_loss(generator, path, group_count, "partial_fit", elapsed - scaling_seconds, excess)
        if importlib.util.find_spec("vowpalwabbit"):
            elapsed, predict_margins = fit_vowpal_wabbit(generator, Path(temporary_directory))
            times = f"{elapsed:.1f}, or {elapsed * row_count / TEXT_ROW_COUNT:.0f} at that rate"
            print_row(
                "Vowpal Wabbit",
                times,
                f"{TEXT_ROW_COUNT / row_count:.3f}",
                f"{(excess := generator.compute_excess_loss(predict_margins)):.1e}",
            )
            report_time_to_peer_loss(generator, path, group_count, "Vowpal Wabbit", elapsed, excess)
        print(f"\nAt most {read_memory_megabytes('VmHWM'):,} MB were in memory.")


if __name__ == "__main__":
    main()
