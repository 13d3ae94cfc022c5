"""How often Auto solves a problem, and whether its status is correct.

python benchmarks/verdicts.py [--seed 0] [--each 10] [--tables 100] [--only logistic] [--modes eager]

A problem is solved if the loss, in float64, is within 1e-6 of an independent solver's in a float64 run and 1e-4 in a
float32 run, or within the rounding error of the result. Slow problems and unexpected outcomes are listed.
"""

import argparse
import collections
import warnings

import numpy as np
from reference import generators, modes, outcomes
from timing import print_header, print_machine_info, print_row, time_call

SLOW_SECONDS = 30
Outcome = outcomes.Outcome


def iterate_cases(options, dtype):
    for name in generators.GENERATORS:
        for seed in range(options.seed, options.seed + options.each * (options.only in name)):
            yield "generated", f"{name}, seed {seed}", generators.generate_case(name, seed, dtype)
    if options.tables:
        import tables

        for name, x, y in tables.read_datasets(np.random.default_rng(options.seed), options.tables):
            for model in tables.MODELS:
                if options.only in f"{name} {model}":
                    with warnings.catch_warnings(action="ignore"):
                        case = tables.create_regression_case(model, x, y, dtype)
                    yield "real", f"{name} {model}", case


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--each", type=int, default=10, help="problems of each kind, in each mode")
    parser.add_argument("--tables", type=int, default=100)
    parser.add_argument("--only", default="", help="run the problems whose name contains this text")
    parser.add_argument("--modes", choices=modes.MODES, nargs="*", default=("eager", "traced"))
    options = parser.parse_args()
    print_machine_info()
    counts_by_group = collections.defaultdict(collections.Counter)
    for mode in options.modes:
        for source, name, case in iterate_cases(options, modes.MODES[mode]):
            elapsed, (outcome, summary) = time_call(lambda case=case, mode=mode: outcomes.evaluate_case(case, mode))
            counts_by_group[source, mode, "convex" if case.is_convex else "other"][outcome] += 1
            is_expected = outcome == Outcome.SOLVED or (
                outcome == Outcome.NO_MINIMISER_REPORTED and (mode == "traced" or "no finite minimiser" in summary)
            )
            if not is_expected or elapsed > SLOW_SECONDS:
                print(f"{outcome}: {name}, {mode}, {elapsed:.0f} s: {summary}", flush=True)
    print()
    print_header("Problems", "count", *Outcome)
    for group, counts in sorted(counts_by_group.items()):
        print_row(", ".join(group), counts.total(), *(counts[outcome] for outcome in Outcome))


if __name__ == "__main__":
    main()
