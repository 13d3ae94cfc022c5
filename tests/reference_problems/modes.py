"""Runs `Auto` in each of its four execution modes."""

from unittest import mock

import jax
import numpy as np

import sgdjax

# The compute dtype of each mode. "fallback" is an eager call whose loss or device does not support float64.
MODES = {"eager": np.float64, "x64": np.float64, "traced": np.float32, "fallback": np.float32}


def minimize_in_mode(mode, objective, start, data, **options):
    with jax.enable_x64(mode == "x64"):
        if mode == "traced":  # unlike jit, vmap reuses one program for objectives with the same structure
            fits = jax.vmap(lambda _: sgdjax.minimize(objective, start, data, **options))(np.zeros(1))
            return jax.tree.map(lambda leaf: np.asarray(leaf)[0], fits)
        with mock.patch.object(sgdjax._jax.placement, "_FLOAT64_PLATFORMS", ("cpu", "gpu") * (mode != "fallback")):
            return sgdjax.minimize(objective, start, data, **options)
