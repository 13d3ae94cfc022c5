"""Checkpoints a run. If it is killed and restarted with the same directory, the result is bitwise identical.

python examples/checkpoint.py CHECKPOINT_DIRECTORY
"""

import sys
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp

import sgdjax

STEP_COUNT = 3_000_000
CHECKPOINT_INTERVAL = 500_000


def compute_loss(w, example):
    x, y = example
    return (x @ w - y) ** 2


def main(checkpoint_directory):
    x = np.random.default_rng(0).standard_normal((1000, 5))
    data = (x, np.sin(x.sum(1)))
    method = optax.adam(1e-3)
    # steps=0 returns the initial state, which is also the template that Orbax restores into.
    state = sgdjax.minimize(compute_loss, np.zeros(5), data, method, key=jax.random.key(0), steps=0, batch_size=4).state

    with ocp.CheckpointManager(
        Path(checkpoint_directory).resolve(), options=ocp.CheckpointManagerOptions(max_to_keep=2)
    ) as manager:
        if manager.latest_step() is not None:
            state = manager.restore(manager.latest_step(), args=ocp.args.StandardRestore(state))
        print(f"Starting at step {state.step}", flush=True)

        def save_checkpoint(result):
            manager.save(int(result.state.step), args=ocp.args.StandardSave(result.state))

        record = sgdjax.Record(every=CHECKPOINT_INTERVAL, callback=save_checkpoint)
        fit = sgdjax.resume(compute_loss, state, data, method, steps=STEP_COUNT - int(state.step), record=record)
    print(fit.params.tolist())


if __name__ == "__main__":
    main(sys.argv[1])
