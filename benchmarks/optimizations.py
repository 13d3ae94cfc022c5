"""Times each optimisation alone: the same job with it and without it.

python benchmarks/optimizations.py [--seed 0] [--repeats 3] [--only padding]
"""

import argparse
import contextlib
import statistics
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import problems
from jax import lax
from timing import print_header, print_machine_info, print_row, time_call

import sgdjax
from sgdjax._jax.compilation import clear_program_cache

KEY = jax.random.key(0)
LOGISTIC = sgdjax.Linear(optax.sigmoid_binary_cross_entropy)


class Case(NamedTuple):
    optimization: str
    description: str
    run: Callable
    target: str  # the attribute that disables the optimisation
    replacement: object = lambda *_: None
    is_cold: bool = False


def create_convolution_job(rng, group_count):
    def compute_loss(kernel, row):
        layout = "NHWC", "HWIO", "NHWC"
        features = lax.conv_general_dilated(row[0][None], kernel, (1, 1), "SAME", None, None, layout, group_count)
        return (jnp.tanh(features).mean() - row[1]) ** 2

    data = rng.standard_normal((320, 24, 24, 8), np.float32), rng.standard_normal(320, np.float32)
    start = rng.standard_normal((3, 3, 8 // group_count, 16), np.float32) / 10
    return lambda: sgdjax.minimize(compute_loss, start, data, optax.adam(1e-3), key=KEY, epochs=2)


def create_cases(rng):
    row_count = int(1e5 * rng.uniform(0.9, 1.1))
    data = jax.device_put(problems.generate_linear_data(rng, "logistic", row_count, 10, np.float32))
    wide_data = jax.device_put(problems.generate_linear_data(rng, "logistic", row_count, 100, np.float32))
    small_data = problems.generate_linear_data(rng, "logistic", 500, 10, np.float32)

    def run_sgd(data=data, step_size=0.01, **options):
        start = jnp.zeros(data[0].shape[1])
        return sgdjax.minimize(LOGISTIC, start, data, sgdjax.SGD(step_size), key=KEY, **options)

    def run_adam_on_leaves():
        start = [jnp.zeros(10)] * 100
        return sgdjax.minimize(
            lambda w, row: (row[0] @ sum(w) - row[1]) ** 2, start, data, optax.adam(1e-4), key=KEY, steps=1000
        )

    def run_auto_on_scalars():
        x = rng.standard_normal((1000, 100))
        model = sgdjax.LeastSquares(lambda w, x: sum(w[j] * x[j] for j in range(100)))
        return sgdjax.minimize(model, [0.0] * 100, (x, x.sum(1) + rng.standard_normal(1000)))

    def run_on_each_length():
        return [run_sgd([column[:length] for column in small_data], epochs=5) for length in range(400, 500, 10)]

    def run_until_converged(step_size):
        options = dict(epochs=3000, batch_size=500, stop=sgdjax.GradientNorm(1e-3))
        return run_sgd(small_data, step_size, **options).params

    def run_with_callback():
        losses = []
        record = sgdjax.Record(every=1, callback=lambda result: losses.append(result.history.batch_loss[-1]))
        return run_sgd(steps=2000, record=record)

    def run_in_box():
        objective = sgdjax.Penalized(LOGISTIC, sgdjax.Box(0.0))
        return sgdjax.minimize(objective, jnp.zeros(10), data, optax.adam(1e-2), key=KEY, epochs=5)

    rewrites = "sgdjax._jax.optimizations.rewrites"
    step_sizes = jnp.geomspace(0.1, 8.0, 1024)
    return [
        Case("softplus", "logistic SGD, b=1", lambda: run_sgd(epochs=20), f"{rewrites}.rewrite_softplus"),
        Case(
            "closure hashing",
            "Adam on 100 leaves",
            run_adam_on_leaves,
            "sgdjax.stochastic.methods.from_optax.make_hashable",
        ),
        Case(
            "compiler options",
            "first call of Adam on 100 leaves",
            run_adam_on_leaves,
            "sgdjax.stochastic.eager_driver.get_loop_options",
            lambda *_: (),
            is_cold=True,
        ),
        Case(
            "kernel options",
            "first call of Auto",
            lambda: sgdjax.minimize(LOGISTIC, jnp.zeros(10), small_data),
            "sgdjax.newton.objective.get_kernel_options",
            lambda *_: (),
            is_cold=True,
        ),
        Case(
            "fused loop",
            "logistic SGD, b=1, d=100",
            lambda: run_sgd(wide_data, epochs=3),
            "sgdjax._jax.jax_0_10._IS_JAX_0_10",
            False,
        ),
        Case("lookahead", "a callback at each step", run_with_callback, "sgdjax.stochastic.lookahead.can_replay"),
        Case(
            "leaf vectorisation",
            "first call of Auto on 100 scalar leaves",
            run_auto_on_scalars,
            "sgdjax._jax.staging.Staged.vectorize_leaves",
            is_cold=True,
        ),
        Case(
            "padding",
            "first calls of SGD on 10 lengths",
            run_on_each_length,
            "sgdjax.data.padding.pad_source",
            lambda source, *_: source,
            is_cold=True,
        ),
        Case(
            "batch compaction",
            "1,024 step sizes under vmap, with a stopping rule",
            lambda: jax.vmap(run_until_converged)(step_sizes),
            "sgdjax.stochastic.batch_compaction.supports_compaction",
        ),
        Case("convolution", "depthwise 3 x 3", create_convolution_job(rng, 8), f"{rewrites}.convolution_to_products"),
        Case(
            "constraint check",
            "first call of Adam in a Box",
            run_in_box,
            "sgdjax.stochastic.methods.from_optax.check_constraint_support",
            is_cold=True,
        ),
    ]


def time_case(case, context):
    with context:
        clear_program_cache()
        jax.clear_caches()
        cold_seconds = time_call(case.run)[0]
        return cold_seconds if case.is_cold else statistics.median(time_call(case.run)[0] for _ in range(3))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="", help="run the optimisations whose name contains this text")
    options = parser.parse_args()
    print_machine_info()
    print_header("Optimisation", "Job", "Enabled, s", "Speed-up")
    for case in create_cases(np.random.default_rng(options.seed)):
        if options.only not in case.optimization:
            continue
        contexts = contextlib.nullcontext(), mock.patch(case.target, case.replacement)
        samples = [[time_case(case, context) for context in contexts] for _ in range(options.repeats)]
        enabled, disabled = map(statistics.median, zip(*samples, strict=True))
        print_row(case.optimization, case.description, f"{enabled:.3f}", f"{disabled / enabled:.2f}")


if __name__ == "__main__":
    main()
