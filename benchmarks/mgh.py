"""The 18 least-squares problems of Moré, Garbow and Hillstrom (1981), from x0, 10 x0 and 100 x0.

python benchmarks/mgh.py

A run is solved if its sum of squares is within 1e-4 of the published minimum, or below 1e-8 if that minimum is 0.
"""

import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from reference import mgh, modes
from scipy import optimize
from timing import print_header, print_machine_info, print_row

import sgdjax


def solve_with_auto(compute_residuals, start, mode):
    row_indices = np.arange(len(compute_residuals(start)))
    with warnings.catch_warnings(action="ignore"):
        objective = sgdjax.LeastSquares(lambda x, row: compute_residuals(x)[row])
        try:
            fit = modes.minimize_in_mode(mode, objective, start, (row_indices, 0.0 * row_indices))
        except sgdjax.DivergenceError:
            return start, "overflows at the start"
    return np.asarray(fit.params, float), f"{sgdjax.Status(int(fit.status)).name.lower()}, {fit.state.step}"


def solve_with_scipy(compute_residuals, compute_jacobian, start):
    try:
        with warnings.catch_warnings(action="ignore"):
            return optimize.least_squares(compute_residuals, start, compute_jacobian).x, ""
    except ValueError:
        return start, ""


def main():
    mode_names = sys.argv[1:] or ["eager", "traced"]
    jax.config.update("jax_enable_x64", True)
    print_machine_info()
    print_header("From x0, 10 x0 and 100 x0", *(f"Auto, {mode}" for mode in mode_names), "SciPy's trf")
    solved_counts = np.zeros(len(mode_names) + 1, int)
    for name, (compute_residuals, x0, min_sum_of_squares) in mgh.PROBLEMS.items():
        jitted_residuals = jax.jit(compute_residuals)
        compute_jacobian = jax.jit(jax.jacfwd(compute_residuals))
        cells = []
        for column, mode in enumerate([*mode_names, None]):
            runs = [
                solve_with_scipy(jitted_residuals, compute_jacobian, x)
                if mode is None
                else solve_with_auto(compute_residuals, x, mode)
                for x in mgh.create_starts(x0)
            ]
            sums = [float(jnp.sum(jitted_residuals(x) ** 2)) for x, _ in runs]
            solved = [total <= min_sum_of_squares * (1 + 1e-4) + 1e-8 * (min_sum_of_squares == 0) for total in sums]
            solved_counts[column] += sum(solved)
            marks = ["✓" if is_solved else f"{total:.4g}" for is_solved, total in zip(solved, sums, strict=True)]
            cells.append("; ".join(f"{mark} {note}".strip() for mark, (_, note) in zip(marks, runs, strict=True)))
        print_row(name, *cells)
    print_row("Solved, of 54", *solved_counts)


if __name__ == "__main__":
    main()
