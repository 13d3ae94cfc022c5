"""AutoSGD on one regression, stated in many ways. Each figure is the unexplained fraction of held-out variance.

python benchmarks/robustness.py DATA_DIRECTORY [--steps 3000]
"""

import argparse

import equinox as eqx
import jax
import numpy as np
import workloads
from timing import print_header, print_machine_info, print_row

import sgdjax


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory")
    parser.add_argument("--steps", type=int, default=3000, help="at the default batch size")
    options = parser.parse_args()
    print_machine_info()
    job = workloads.create_tabular(options.data_directory)

    def compute_error(loss=1.0, unit=1.0, offset=0.0, weights=1.0, batch_size=128):
        factors = np.float32([loss, unit, offset])

        def compute_loss(model, row):
            return factors[0] * (model(row[0]) - (factors[1] * row[1] + factors[2])) ** 2

        start = jax.tree.map(lambda w: weights * w if eqx.is_array(w) else w, job.start)
        budget = dict(steps=int(options.steps * (128 / batch_size) ** 0.5), batch_size=batch_size)
        model = sgdjax.minimize(compute_loss, start, job.data, sgdjax.AutoSGD(), key=jax.random.key(0), **budget).params
        return float(job.compute_held_out_loss(lambda x: (model(x) - offset) / unit, None))

    print_header("Variant", "Unexplained variance")
    for name, changes in {
        "standardised": {},
        "loss times 1e6": dict(loss=1e6),
        "loss times 1e-6": dict(loss=1e-6),
        "targets in dollars": dict(unit=115e3, offset=207e3),
        "targets times 1e-3": dict(unit=1e-3),
        "weights times 0.01": dict(weights=0.01),
        "weights times 10": dict(weights=10.0),
        "weights times 100": dict(weights=100.0),
        "batch size 16": dict(batch_size=16),
        "batch size 1,024": dict(batch_size=1024),
    }.items():
        print_row(name, f"{compute_error(**changes):.3f}")


if __name__ == "__main__":
    main()
