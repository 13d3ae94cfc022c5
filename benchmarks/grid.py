"""Times every feature against a hand-written equivalent: eager, under jit, and on the first call.

python benchmarks/grid.py [--seed 0] [--repeats 3] [--only SAGA] [--float64] [--runs 16]

The seed draws the sizes. A speed-up is the peer's median time over sgdjax's. With --runs, each cell that takes a key
runs that many seeds, with `sweep` and with `jit(vmap(...))`, against `vmap` of the peer.
"""

import argparse
import statistics

import cells
import jax
import numpy as np
from timing import print_header, print_machine_info, print_row, time_contenders

import sgdjax
from sgdjax.base.pytrees import is_key

SINGLE_RUN_CELLS = ("N=1e7", "SAGA, b=1, N=1e6", "gradient descent")  # too large to repeat, or independent of the key
MIN_SECONDS = 0.1  # shorter cells mostly measure call overhead


def create_sweep_contenders(cell, run_count):
    """Returns contenders that map over `run_count` keys and return the result for the first key."""

    def map_over_seeds(function, map_over):
        def run_seeds(*arguments):
            results = map_over(lambda key: function(*arguments[:-1], key), jax.random.split(arguments[-1], run_count))
            return jax.tree.map(lambda x: x[0], results)

        return run_seeds

    # The barrier keeps XLA from dropping the other runs.
    def apply_vmap(function, keys):
        return jax.lax.optimization_barrier(jax.vmap(function)(keys))

    return {
        "peer": jax.jit(map_over_seeds(cell.run_peer, apply_vmap)),
        "eager": map_over_seeds(cell.run_sgdjax, lambda function, keys: sgdjax.sweep(function, key=keys)),
        "jit": jax.jit(map_over_seeds(cell.run_sgdjax, apply_vmap)),
    }


def create_calls(cell, run_count):
    contenders = {"peer": cell.run_peer, "eager": cell.run_sgdjax} | (
        {"jit": jax.jit(cell.run_sgdjax)} if cell.is_traceable else {}
    )
    contenders = create_sweep_contenders(cell, run_count) if run_count else contenders
    return {contender: lambda call=call: call(*cell.arguments) for contender, call in contenders.items()}


def compare_contenders(name, cell, calls, repeats):
    """Returns first-call times, warm times and speed-ups. Exits if the scores differ by more than `cell.tolerance`."""
    first_seconds, warm_seconds, results = time_contenders(calls, repeats)
    scores = {contender: float(cell.compute_score(result)) for contender, result in results.items()}
    if not np.allclose(list(scores.values()), scores["peer"], rtol=cell.tolerance, atol=0):
        raise SystemExit(f"{name}: scores differ by more than rtol={cell.tolerance}: {scores}")
    return (
        first_seconds,
        warm_seconds,
        {
            contender: warm_seconds["peer"] / warm_seconds[contender]
            for contender in warm_seconds
            if contender != "peer"
        },
    )


def run_cell(name, cell, repeats, run_count):
    if run_count and (not (cell.arguments and is_key(cell.arguments[-1])) or name in SINGLE_RUN_CELLS):
        return []
    first_seconds, warm_seconds, ratios = compare_contenders(name, cell, create_calls(cell, run_count), repeats)
    ratio_cells = [f"{ratios[contender]:.2f}" if contender in ratios else "" for contender in ("eager", "jit")]
    print_row(
        name,
        f"{warm_seconds['eager'] * 1e3:,.0f}",
        *ratio_cells,
        f"{first_seconds['eager']:.1f}",
        f"{first_seconds['eager'] / first_seconds['peer']:.1f}",
    )
    return [ratio for contender, ratio in ratios.items() if warm_seconds[contender] >= MIN_SECONDS]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default=[""], nargs="*", help="run the cells whose name contains one of these")
    parser.add_argument("--float64", action="store_true")
    parser.add_argument("--runs", type=int, default=0)
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", options.float64)
    print_machine_info()
    print_header("Cell", "eager, ms", "speed-up, eager", "under jit", "first call, s", "over the peer's")
    ratios = []
    for index, (name, create_cell) in enumerate(cells.CELLS.items()):
        if any(text in name for text in options.only):
            ratios += run_cell(
                name, create_cell(np.random.default_rng([options.seed, index])), options.repeats, options.runs
            )
    if ratios:
        mean = statistics.geometric_mean(ratios)
        print(f"\nCells of 0.1 s or more: geometric mean {mean:.2f}, minimum {min(ratios):.2f}")


if __name__ == "__main__":
    main()
