"""AutoSGD against the best of several runs of Adam, or of AdamW for fine-tuning.

python benchmarks/networks.py DATA_DIRECTORY [--only tabular] [--repeats 3]

Adam has warm-up and linear decay. AutoSGD is timed to the first check at which its held-out loss is within 2% of that
run's, or better. It gets up to twice the steps. Its constants were chosen on the tuning workloads alone.
"""

import argparse
import statistics

import equinox as eqx
import jax
import numpy as np
import optax
import pretrained
import workloads
from timing import print_header, print_machine_info, print_row, time_call

import sgdjax

KEY = jax.random.key(0)
TOLERANCE = 1.02
MAX_STEP_FACTOR = 2
GROUPS = {
    "tuning": [
        workloads.create_tabular,
        workloads.create_classifier,
        workloads.create_wide_classifier,
        workloads.create_character_model,
        workloads.create_physics,
        workloads.create_recommender,
        pretrained.create_encoder_top_layers,
    ],
    "untouched": [
        workloads.create_convolutional,
        workloads.create_transformer,
        workloads.create_autoencoder,
        workloads.create_variational,
        pretrained.create_encoder_lora,
        pretrained.create_encoder_large_batch,
        pretrained.create_encoder_full,
        pretrained.create_decoder_top_layers,
    ],
}


def train(job, method, steps, **options):
    return sgdjax.minimize(
        job.loss, job.start, job.data, method, key=KEY, steps=steps, batch_size=job.batch_size, **options
    )


def tune_adam(job, is_fine_tuning, compute_held_out_loss):
    """Returns the best run as a call, its held-out loss and its rate."""
    warmup_steps = job.steps // 20
    phases = [optax.linear_schedule(0.0, 1.0, warmup_steps), optax.linear_schedule(1.0, 0.0, job.steps - warmup_steps)]
    schedule = optax.join_schedules(phases, [warmup_steps])

    def run_adam(rate):
        rate = jax.numpy.float32(rate)  # an array, so that every rate shares one program
        fit = train(
            job, (optax.adamw if is_fine_tuning else optax.adam)(lambda step: rate * schedule(step + 1)), job.steps
        )
        return fit.params, fit.model_state

    losses = {rate: float(compute_held_out_loss(*run_adam(rate))) for rate in job.rates}
    best_rate = min(losses, key=lambda rate: np.nan_to_num(losses[rate], nan=np.inf))
    return lambda: run_adam(best_rate), losses[best_rate], best_rate


def find_steps_to_target(job, target, check_count, compute_held_out_loss):
    """Returns the run to the first check at the target as a call, or None, and the least loss within Adam's steps."""
    fractions = np.geomspace(check_count**-1.0, 1, check_count)
    checks = np.unique(np.int32(job.steps * np.append(fractions, [1.25, 1.5, MAX_STEP_FACTOR]))).tolist()
    losses = {}

    def evaluate(fit):
        step = int(fit.state.step)
        losses[step] = float(compute_held_out_loss(fit.params, fit.model_state))
        if step >= job.steps and min(losses.values()) <= TOLERANCE * target:
            raise StopIteration

    def run_auto_sgd(steps, callback):
        return train(job, sgdjax.AutoSGD(), steps, record=sgdjax.Record(at=checks, callback=callback)).params

    run_auto_sgd(checks[-1], evaluate)
    steps = next((step for step, loss in losses.items() if loss <= TOLERANCE * target), None)
    least_loss = min(loss for step, loss in losses.items() if step <= job.steps)
    return steps and (lambda: run_auto_sgd(steps, lambda _: None)), least_loss, losses[job.steps]


def compare_methods(name, job, is_fine_tuning, repeats):
    """Prints a row, and returns Adam's time over AutoSGD's, or None if AutoSGD did not reach the target."""
    compute_loss = eqx.filter_jit(job.compute_held_out_loss)
    run_adam, target, rate = tune_adam(job, is_fine_tuning, compute_loss)
    run_auto_sgd, least_loss, final_loss = find_steps_to_target(job, target, 4 if is_fine_tuning else 24, compute_loss)
    speedup = None
    if run_auto_sgd:
        seconds = np.median([[time_call(call)[0] for call in (run_adam, run_auto_sgd)] for _ in range(repeats)], 0)
        speedup = seconds[0] / seconds[1]
    ratios = [f"{loss / target:.3f}" for loss in (least_loss, final_loss)]
    print_row(name, rate, f"{target:.4g}", *ratios, f"{speedup:.2f}" if speedup else "not reached")
    return speedup


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory")
    parser.add_argument("--only", default=[""], nargs="*", help="run the workloads whose name contains one of these")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print_machine_info()
    print_header("Workload", "Adam's rate", "Adam's loss", "AutoSGD's least loss over it", "Its last", "Speed-up")
    for group, factories in GROUPS.items():
        speedups = []
        for create_job in factories:
            name = create_job.__name__.removeprefix("create_")
            if any(text in name for text in options.only):
                is_fine_tuning = create_job.__module__ == pretrained.__name__
                speedups.append(
                    compare_methods(name, create_job(options.data_directory), is_fine_tuning, options.repeats)
                )
        if reached := list(filter(None, speedups)):
            mean = statistics.geometric_mean(reached)
            print_row(f"{group}: geometric mean of {len(reached)} of {len(speedups)}", "", "", "", "", f"{mean:.2f}")


if __name__ == "__main__":
    main()
