"""Networks of each kind of layer, against a Python loop over a jitted step and a hand-written scan.

python benchmarks/layers.py [--seed 0] [--repeats 5] [--only conv] [--scan]
"""

import argparse
import statistics

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import peers
from timing import print_header, print_machine_info, print_row, time_contenders

import sgdjax

BATCH_SIZE = 32
CLASS_COUNT = 10
TARGET_SECONDS = 0.7
LOSS_TOLERANCE = 0.05


def define_flax_network(*layers):
    """Applies `layers`, a mean over the spatial axes, and a dense layer."""
    network = nn.Sequential([*layers, lambda x: x.mean(range(1, x.ndim - 1)), nn.Dense(CLASS_COUNT)])
    return lambda x: (network.init(jax.random.key(0), x[None]), lambda params, x: network.apply(params, x[None])[0])


def define_equinox_network(*layer_factories):
    """Each of `layer_factories` takes a key. The channel axis is first."""

    def build_network(x):
        layers = [
            create_layer(key)
            for create_layer, key in zip(
                layer_factories, jax.random.split(jax.random.key(0), len(layer_factories)), strict=True
            )
        ]
        params, static = eqx.partition(layers, eqx.is_inexact_array)

        def apply_network(params, x):
            for layer in eqx.combine(params, static):
                x = jax.nn.relu(layer(x))
            return x.mean(range(1, x.ndim))[:CLASS_COUNT]

        return params, apply_network

    return build_network


def define_solve_network(solve, feature_count):
    def apply_network(w, x):
        features = jnp.tanh(x @ w[0])
        return solve(features @ features.T + jnp.eye(len(x)), x[:, 0]) @ features @ w[1]

    rng = np.random.default_rng(0)
    return lambda x: (
        [jnp.asarray(rng.normal(size=s) / 4) for s in [(x.shape[1], feature_count), (feature_count, CLASS_COUNT)]],
        apply_network,
    )


def create_cases(rng):
    """Returns {name: (example shape, network builder)}, with sizes drawn from `rng`."""
    side = int(rng.integers(24, 33))
    length = int(rng.integers(200, 300))
    channels = 4 * int(rng.integers(3, 6))
    image_shape = (side, side, 3)
    input_layers = (nn.Conv(channels, (3, 3)), nn.relu)

    def create_flax_case(*layers):
        return (image_shape, define_flax_network(*input_layers, *layers, nn.relu))

    def bind_layer(layer_class, *sizes, **options):
        return lambda key: layer_class(*sizes, **options, key=key)

    def create_equinox_case(*layer_factories):
        return (image_shape[::-1], define_equinox_network(bind_layer(eqx.nn.Conv2d, 3, channels, 3), *layer_factories))

    def solve_cholesky(a, b):
        return jax.scipy.linalg.solve(a, b, assume_a="pos")

    return {
        "conv 1-D": (
            (length, 4),
            define_flax_network(nn.Conv(channels, (5,)), nn.relu, nn.Conv(2 * channels, (5,)), nn.relu),
        ),
        "conv 1-D, 31 taps": (
            (length, 4),
            define_flax_network(nn.Conv(channels, (31,)), nn.relu, nn.Conv(channels, (31,)), nn.relu),
        ),
        "conv 2-D": create_flax_case(nn.Conv(2 * channels, (3, 3))),
        "conv 2-D, 7 x 7": create_flax_case(nn.Conv(channels, (7, 7))),
        "conv 2-D, deep": (
            (8, 8, 6 * channels),
            define_flax_network(nn.Conv(6 * channels, (3, 3)), nn.relu, nn.Conv(6 * channels, (3, 3)), nn.relu),
        ),
        "conv strided": create_flax_case(nn.Conv(2 * channels, (3, 3), 2)),
        "conv dilated": create_flax_case(nn.Conv(channels, (3, 3), kernel_dilation=2)),
        "conv transposed": create_flax_case(nn.ConvTranspose(channels, (4, 4), (2, 2))),
        "conv grouped": create_flax_case(nn.Conv(2 * channels, (3, 3), feature_group_count=4)),
        "conv depthwise": create_flax_case(nn.Conv(channels, (3, 3), feature_group_count=channels)),
        "conv depthwise, 7 x 7": create_flax_case(nn.Conv(channels, (7, 7), feature_group_count=channels)),
        "conv 1-D, Equinox": (
            (4, length),
            define_equinox_network(
                bind_layer(eqx.nn.Conv1d, 4, channels, 5), bind_layer(eqx.nn.Conv1d, channels, 2 * channels, 5)
            ),
        ),
        "conv 2-D, Equinox": create_equinox_case(bind_layer(eqx.nn.Conv2d, channels, 2 * channels, 3)),
        "conv strided, Equinox": create_equinox_case(bind_layer(eqx.nn.Conv2d, channels, 2 * channels, 3, 2)),
        "conv dilated, Equinox": create_equinox_case(bind_layer(eqx.nn.Conv2d, channels, channels, 3, dilation=2)),
        "conv transposed, Equinox": create_equinox_case(bind_layer(eqx.nn.ConvTranspose2d, channels, channels, 3, 2)),
        "conv grouped, Equinox": create_equinox_case(bind_layer(eqx.nn.Conv2d, channels, 2 * channels, 3, groups=4)),
        "max pooling": create_flax_case(lambda x: nn.max_pool(x, (2, 2), (2, 2)), nn.Conv(2 * channels, (3, 3))),
        "max pooling, overlapping": create_flax_case(lambda x: nn.max_pool(x, (3, 3), (2, 2), "SAME")),
        "max pooling, Equinox": create_equinox_case(
            lambda _: eqx.nn.MaxPool2d(2, 2), bind_layer(eqx.nn.Conv2d, channels, 2 * channels, 3)
        ),
        "mean pooling": create_flax_case(lambda x: nn.avg_pool(x, (2, 2), (2, 2)), nn.Conv(2 * channels, (3, 3))),
        "attention": (
            (2 * side, 4 * channels),
            define_flax_network(nn.SelfAttention(4), nn.LayerNorm(), nn.Dense(4 * channels), nn.gelu),
        ),
        "LSTM": ((side, channels), define_flax_network(nn.RNN(nn.OptimizedLSTMCell(4 * channels)))),
        "GRU": ((side, channels), define_flax_network(nn.RNN(nn.GRUCell(2 * channels)))),
        "LU solve": ((side, 8), define_solve_network(jnp.linalg.solve, channels)),
        "Cholesky solve": ((side, 8), define_solve_network(solve_cholesky, channels)),
    }


def run_case(rng, shape, build_network, repeats, with_scan):
    row_count = 8 * BATCH_SIZE
    key = jax.random.key(0)
    adam = optax.adam(1e-4)
    data = (
        jnp.asarray(rng.standard_normal((row_count, *shape), np.float32)),
        jnp.asarray(rng.integers(0, CLASS_COUNT, row_count)),
    )
    params, apply = build_network(data[0][0])

    def compute_loss(w, row):
        return optax.softmax_cross_entropy_with_integer_labels(apply(w, row[0]), row[1])

    loop = peers.create_python_loop(compute_loss, adam, BATCH_SIZE)
    epochs = int(np.clip(TARGET_SECONDS / time_contenders({"": lambda: loop(params, data, 8)}, 1)[1][""], 2, 100))

    def run_sgdjax(params, data):
        return sgdjax.minimize(compute_loss, params, data, adam, key=key, epochs=epochs).params

    jitted = jax.jit(run_sgdjax)
    scan = peers.create_optax_scan(compute_loss, adam, epochs, BATCH_SIZE)
    contenders = {"eager": lambda: run_sgdjax(params, data), "jit": lambda: jitted(params, data)}
    contenders["loop"] = lambda: loop(params, data, 8 * epochs)
    _, warm_seconds, results = time_contenders(contenders, repeats)
    if with_scan:
        warm_seconds |= time_contenders({"scan": lambda: scan(params, data, key)}, 1)[1]
    losses = {name: float(sgdjax.evaluate(compute_loss, w, data)) for name, w in results.items()}
    if max(losses.values()) > min(losses.values()) * (1 + LOSS_TOLERANCE):
        raise SystemExit(f"Final losses differ by more than {LOSS_TOLERANCE:.0%}: {losses}")
    return {name: time / (8 * epochs) for name, time in warm_seconds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", nargs="*", default=[""], help="run the cases whose name contains one of these texts")
    parser.add_argument("--scan", action="store_true", help="also time the scan, which takes minutes on convolutions")
    options = parser.parse_args()
    print_machine_info()
    rng = np.random.default_rng(options.seed)
    ratios = []
    print_header("Layer", "Python loop, ms a step", "Speed-up, eager", "Under jit", "Over the scan")
    for name, case in create_cases(rng).items():
        if any(text in name for text in options.only):
            times = run_case(rng, *case, options.repeats, options.scan)
            ratios.append([times["loop"] / times[contender] for contender in ("eager", "jit")])
            over_scan = f"{times['scan'] / times['jit']:.1f}" if options.scan else ""
            print_row(name, f"{1e3 * times['loop']:.2f}", *(f"{ratio:.2f}" for ratio in ratios[-1]), over_scan)
    print(f"\nGeometric mean {statistics.geometric_mean(np.ravel(ratios)):.2f}, minimum {np.min(ratios):.2f}")


if __name__ == "__main__":
    main()
