"""Checks too long for the tests: many compilations, a billion steps, threads, and large inputs. Linux only.

python benchmarks/endurance.py [--calls 1000] [--steps 1e9] [--cap 4]
"""

import argparse
import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from timing import print_machine_info, read_memory_megabytes, time_call

import sgdjax

KEY = jax.random.key(0)
X = np.random.default_rng(0).standard_normal((100, 3))
DATA = (X, X.sum(1))
NOISY_DATA = (X, X.sum(1) + X[::-1, 0])


def fit_unique_loss(index, epochs=1):
    """Each `index` gives a distinct loss and optimiser, which require a new compilation."""

    def compute_loss(w, row):
        return (row[0] @ w - row[1] - index / 1000) ** 2

    return sgdjax.minimize(
        compute_loss, np.zeros(3), DATA, optax.sgd(0.01 + index / 1e6), key=KEY, epochs=epochs
    ).params


def analyze_unique_loss(index):
    """Compiles a distinct loss for each `index` with `Auto`, `uncertainty`, `AutoSGD`, and a stream."""

    def compute_loss(w, row):
        return (row[0] @ w - row[1] - index / 1000) ** 2

    sgdjax.uncertainty(compute_loss, sgdjax.minimize(compute_loss, np.zeros(3), NOISY_DATA).params, NOISY_DATA)
    sgdjax.minimize(compute_loss, np.zeros(3), sgdjax.Stream(lambda _: [DATA]), sgdjax.AutoSGD(), key=KEY, epochs=20)


def check_repeated_calls(call, call_count):
    usage = []
    for index in range(call_count):
        call(index)
        usage.append((read_memory_megabytes("VmRSS"), len(Path("/proc/self/maps").read_text().splitlines())))
    first_quarter, last_quarter = (np.max(part, 0) for part in np.array_split(usage, 4)[::3])
    print(
        f"{call_count} calls: {first_quarter[0]} MB and {first_quarter[1]} maps in the first quarter, "
        f"{last_quarter[0]} and {last_quarter[1]} in the last"
    )
    assert (last_quarter < 1.25 * first_quarter).all()


def check_many_steps(step_count):
    """Q = −w makes w the sum of the step sizes. With the squared loss and step size 1, w is the last sampled row."""

    def run_steps(loss, y, method, step_count):
        return sgdjax.minimize(loss, 0.0, y, method, key=KEY, steps=step_count)

    def run_averaged_sgd(step_count):
        return run_steps(
            lambda w, y: (w - y) ** 2 / 2, jnp.array([1, 1.01]), sgdjax.Averaged(sgdjax.SGD(1)), step_count
        )

    run_averaged_sgd(10**6)
    initial_megabytes = read_memory_megabytes("VmRSS")
    elapsed, fit = time_call(lambda: run_averaged_sgd(step_count))
    growth = read_memory_megabytes("VmRSS") - initial_megabytes
    print(f"{fit.state.step:,} steps in {elapsed:.0f} s and {growth} MB more: a float32 average of {fit.params:.7f}")
    assert fit.state.step == fit.history.step[-1] == step_count and abs(fit.params - 1.005) < 2e-7 and growth < 20
    with jax.enable_x64(True):
        total = float(run_steps(lambda w, _: -w, np.zeros(2), sgdjax.SGD(sgdjax.InverseTime(1.0)), step_count).params)
    harmonic = np.log(step_count) + np.euler_gamma + 1 / (2 * step_count)
    print(f"The steps 1/k sum to {total:.9f}, against {harmonic:.9f}")
    assert abs(total - harmonic) < 1e-8


def check_long_training(step_count):
    """`AutoSGD` and `Lazy` must stay at the minimiser, in float32."""
    expected = np.linalg.lstsq(*NOISY_DATA)[0]
    fit = sgdjax.minimize(
        sgdjax.Linear(optax.l2_loss), np.zeros(3), NOISY_DATA, sgdjax.AutoSGD(), key=KEY, steps=step_count
    )
    ids = np.arange(1000)
    lazy = sgdjax.Lazy(optax.adagrad(1.0))
    embedding_fit = sgdjax.minimize(
        lambda t, i: (t[i, 0] - i / 1000) ** 2, np.ones((1000, 1)), ids, lazy, key=KEY, steps=step_count
    )
    errors = np.abs(fit.params - expected).max(), np.abs(embedding_fit.params[:, 0] - ids / 1000).max()
    print(f"After {step_count:,} steps, AutoSGD is off by {errors[0]:.0e} and Lazy by {errors[1]:.0e}")
    assert max(errors) < 1e-2


def check_threads():
    def run_job(index):
        return fit_unique_loss(-1 - index % 6, epochs=5000 + index)

    with ThreadPoolExecutor(8) as pool:
        concurrent_results = list(pool.map(run_job, range(48)))
    assert np.array_equal(concurrent_results, list(map(run_job, range(48))))
    print("48 calls from 8 threads equal the same calls run sequentially")


def check_many_callbacks():
    memory_samples = []

    def record_memory(result):
        return result.history.step[-1] % 50_000 or memory_samples.append(read_memory_megabytes("VmRSS"))

    record = sgdjax.Record(every=1, callback=record_memory)
    sgdjax.minimize(
        sgdjax.Linear(optax.l2_loss), np.zeros(3), DATA, sgdjax.SGD(0.01), key=KEY, steps=10**6, record=record
    )
    print(f"A million callbacks add {memory_samples[-1] - memory_samples[0]} MB")
    assert len(memory_samples) == 20 and memory_samples[-1] - memory_samples[0] < 50  # the history itself takes 12 MB


def run_with_memory_limit(check, gigabytes):
    """Runs `check` in a new process, so that memory retained from earlier checks does not count towards the limit."""
    limit = resource.RLIMIT_DATA, (int(gigabytes * 2**30),) * 2
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), resource.setrlimit, limit) as process:
        process.submit(check).result()


def check_large_inputs():
    """Ten times the typical row, column, class and leaf counts."""
    rng = np.random.default_rng(0)
    squares = sgdjax.Linear(optax.l2_loss)

    def generate_data(row_count, column_count):
        x = rng.standard_normal((row_count, column_count), np.float32)
        return x, x[:, :3].sum(1) + rng.standard_normal(row_count, np.float32)

    softmax = sgdjax.Penalized(sgdjax.Linear(optax.softmax_cross_entropy_with_integer_labels), sgdjax.L2(1e-3))
    lasso = sgdjax.Penalized(squares, sgdjax.L1(0.05))

    def compute_stacked_loss(w, row):
        return (row[0] @ jnp.stack(w) - row[1]) ** 2

    problems = {
        "10 million rows": lambda: (squares, np.zeros(10), generate_data(10**7, 10)),
        "50,000 columns": lambda: (lasso, np.zeros(50_000), generate_data(500, 50_000)),
        "1,000 classes": lambda: (
            softmax,
            np.zeros((20, 1000)),
            (generate_data(5000, 20)[0], rng.integers(0, 1000, 5000)),
        ),
        "300 leaves": lambda: (compute_stacked_loss, [0.0] * 300, generate_data(3000, 300)),
        "1,000 leaves": lambda: (compute_stacked_loss, [0.0] * 1000, generate_data(3000, 1000)),
    }
    for name, create_problem in problems.items():
        problem = create_problem()
        elapsed, fit = time_call(lambda problem=problem: sgdjax.minimize(*problem))
        print(
            f"{name}: {fit.status.name} in {elapsed:.1f} s, with at most {read_memory_megabytes('VmHWM'):,} MB so far"
        )
        assert fit.status is sgdjax.Status.CONVERGED
    data = generate_data(10**7, 10)
    errors = sgdjax.uncertainty(squares, sgdjax.minimize(squares, np.zeros(10), data).params, data).standard_error
    assert np.allclose(errors, 10**-3.5, rtol=0.01)
    print(f"Standard errors from 10 million rows: at most {read_memory_megabytes('VmHWM'):,} MB so far")


def check_large_embedding():
    ids = np.random.default_rng(0).integers(0, 10**7, 10**6)

    def compute_loss(embedding_table, i):
        return jnp.sum((embedding_table[i] - 1) ** 2)

    for method in (sgdjax.AutoSGD(), sgdjax.Lazy(optax.adam(0.1))):
        fit = sgdjax.minimize(compute_loss, np.zeros((10**7, 4), np.float32), ids, method, key=KEY, epochs=2)
        assert fit.params[ids].mean() > 0 and np.count_nonzero(fit.params[:, 0]) <= len(ids)
        del fit
    print(f"An embedding table of 10 million rows: at most {read_memory_megabytes('VmHWM'):,} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1000)
    parser.add_argument("--steps", type=float, default=1e9)
    parser.add_argument("--cap", type=float, default=4, help="memory limit for the large inputs, in gigabytes")
    options = parser.parse_args()
    print_machine_info()
    check_threads()
    check_many_steps(int(options.steps))
    check_repeated_calls(fit_unique_loss, options.calls)
    check_repeated_calls(analyze_unique_loss, options.calls // 20)
    check_long_training(int(options.steps) // 50)
    check_many_callbacks()
    run_with_memory_limit(check_large_inputs, options.cap)
    run_with_memory_limit(check_large_embedding, options.cap)


if __name__ == "__main__":
    main()
