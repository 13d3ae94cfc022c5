"""Verdicts of `check_gradient` on correct and slightly incorrect gradients, against jax.test_util.check_grads.

python benchmarks/gradient_checks.py [--seed 0] [--cases 240]
"""

import argparse
import collections

import jax
import jax.numpy as jnp
import numpy as np
from jax.test_util import check_grads
from timing import print_header, print_machine_info, print_row, time_call

import sgdjax

# Functions of u, whose entries have magnitude near 1, and of a constant vector c.
FUNCTIONS = {
    "quadratic": lambda u, c: jnp.sum(c * (u - c) ** 2),
    "sines": lambda u, c: jnp.sum(jnp.sin(3 * c * u)),
    "logs": lambda u, c: jnp.sum(c * jnp.log(u**2)),
    "logsumexp": lambda u, c: jax.nn.logsumexp(c * u),
    "rosenbrock": lambda u, c: jnp.sum(100 * (u[1:] - u[:-1] ** 2) ** 2 + (1 - u[:-1]) ** 2),
    "offset": lambda u, c: 1e3 + jnp.sum(jnp.tanh(c * u)),
    "cancelling": lambda u, c: jnp.mean((u + 30) ** 2) - jnp.mean(u + 30) ** 2,
    "relu": lambda u, c: jnp.sum(jax.nn.relu(u * c) ** 1.5 + jnp.abs(u) * c),
}
FAULTS = {
    "all 3% off": lambda g: 1.03 * g,
    "all 0.3% off": lambda g: 1.003 * g,
    "one entry 3% off": lambda g: g.at[len(g) // 2].multiply(1.03),
    "one sign": lambda g: g.at[0].multiply(-1),
    "one entry missing": lambda g: g.at[-1].set(0),
    "two entries swapped": lambda g: g.at[:2].set(g[1::-1]),
}


def create_case(rng, fault):
    """Returns a function whose VJP applies `fault`, and a point. Input and output scales range from 1e-8 to 1e8."""
    function = FUNCTIONS[rng.choice(list(FUNCTIONS))]
    size = rng.choice([3, 10, 200])
    dtype = rng.choice([np.float32, np.float64])
    input_scale, output_scale = (dtype(10.0 ** rng.uniform(-8, 8)) for _ in range(2))
    u, c = (jnp.asarray(rng.uniform(0.3, 2, size) * rng.choice([-1, 1], size), dtype) for _ in range(2))

    def compute_scaled(x, input_scale, output_scale, c):
        return output_scale * function(x / input_scale, c)

    custom_function = jax.custom_vjp(compute_scaled)
    custom_function.defvjp(
        lambda *a: (compute_scaled(*a), a), lambda a, t: (t * fault(jax.grad(compute_scaled)(*a)), None, None, None)
    )
    input_scale = jnp.asarray(input_scale)
    output_scale = jnp.asarray(output_scale)
    return (lambda x: custom_function(x, input_scale, output_scale, c)), u * input_scale


def get_peer_verdict(fn, x):
    try:
        check_grads(fn, (x,), order=1, modes=["rev"])
    except AssertionError:
        return "FAIL"
    return "PASS"


def count_verdicts(seed, case_count, checkers):
    """Returns counts keyed by (checker name, is_faulty, verdict)."""
    rng = np.random.default_rng(seed)
    counts = collections.Counter()
    with jax.enable_x64(True):
        for index in range(2 * case_count):
            is_faulty = index % 2 == 1
            fn, x = create_case(rng, FAULTS[rng.choice(list(FAULTS))] if is_faulty else lambda g: g)
            for name, get_verdict in checkers.items():
                with jax.enable_x64(x.dtype == np.float64):
                    counts[name, is_faulty, get_verdict(fn, x)] += 1
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=240, help="number of correct gradients, and of incorrect ones")
    options = parser.parse_args()
    print_machine_info()
    checkers = {"sgdjax": lambda fn, x: sgdjax.check_gradient(fn, x).verdict.name, "check_grads": get_peer_verdict}
    counts = count_verdicts(options.seed, options.cases, checkers)
    print_header(f"{options.cases} right, {options.cases} wrong", "false passes", "false fails", "inconclusive")
    for name in checkers:
        inconclusive_count = counts[name, True, "INCONCLUSIVE"] + counts[name, False, "INCONCLUSIVE"]
        print_row(name, counts[name, True, "PASS"], counts[name, False, "FAIL"], inconclusive_count)
    x = jnp.linspace(-1, 2, 10**6)
    for name, grad in [("right", None), ("wrong", lambda x: (jnp.cos(x) + 2 * x).at[123_456].multiply(1.5))]:
        elapsed, check = time_call(
            lambda grad=grad: sgdjax.check_gradient(lambda x: jnp.sum(jnp.sin(x) + x**2), x, grad=grad)
        )
        print(f"\nA million parameters, {name}, {elapsed:.1f} s with compilation. {check}")


if __name__ == "__main__":
    main()
