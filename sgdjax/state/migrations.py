"""Migrates states from earlier format versions.

An `Auto` state keeps its solution, step, key and stopping rule. Its curvature estimates are recomputed.
"""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sgdjax.base.pytrees import is_inexact
from sgdjax.state.run_state import State
from sgdjax.state.serialization import (
    Keys,
    check_shapes,
    create_mismatch_error,
    encode_metadata,
    flatten_by_keys,
    get_path_keys,
    read_metadata,
)

_DEFERRED_PROX_KEYS = (("decay",), ("threshold",), ("paid",))


def migrate_state(stored: dict[Keys, Any], like: State) -> State:
    """Converts `stored` to the structure of `like`.

    Format 1 trained every floating-point leaf. Leaves that are now carried or frozen move out of the parameters.
    """
    expected = flatten_by_keys(like)
    version, fields = read_metadata(stored.get(("stamp",), like.metadata))
    if like.method_name == fields[1] == "Auto":
        stored = migrate_auto_state(stored, expected, version)
    if version < 3 and "AutoSGD" in str(fields[1]):
        for prefix in [keys[:-1] for keys in stored if keys[0] == "method" and keys[-1] == "refresh_at"]:
            stored = _migrate_auto_sgd_state(stored, expected, prefix)
    if version == 1 and not any(keys[0] == "method" for keys in stored):
        # SGD now defers proximal steps. Format 1 applied them immediately, so none is pending.
        stored |= {keys: x for keys, x in expected.items() if keys[0] == "method" and keys[2:3] in _DEFERRED_PROX_KEYS}
    paths = [get_path_keys(path) for path, _ in jax.tree.leaves_with_path(like.layout.create_skeleton())]
    untrained = like.layout.list_untrained_slots() if version == 1 else []
    stored_frozen = (stored[keys] for i in range(len(paths)) if (keys := ("layout", "frozen", str(i))) in stored)
    moved_paths = {paths[i] for i, _ in untrained if ("params", *paths[i]) in stored}
    untrained_leaves = [
        (stored["params", *paths[i]] if paths[i] in moved_paths else next(stored_frozen, None), is_carried)
        for i, is_carried in untrained
    ]
    frozen_leaves = [leaf for leaf, is_carried in untrained_leaves if not is_carried]
    carried_leaves = [leaf for leaf, is_carried in untrained_leaves if is_carried]

    migrated = dict(stored)
    dropped_paths = moved_paths | {paths[i] for i in like.layout.ties}
    migrated |= {("layout", "frozen", str(i)): x for i, x in enumerate(frozen_leaves)}
    if carried_leaves:
        for prefix in (("model_state",), ("stop", "model", "state")):
            migrated |= {
                (*prefix, "given", *k[len(prefix) :]): x for k, x in stored.items() if k[: len(prefix)] == prefix
            }
            migrated |= {(*prefix, "leaves", str(i)): x for i, x in enumerate(carried_leaves)}
    check_shapes({keys: x for keys, x in migrated.items() if x is not None}, expected)
    for extra_keys in stored.keys() - expected.keys():
        was_moved = any(extra_keys[-len(suffix) :] == suffix for suffix in dropped_paths)
        was_renamed = untrained and {"frozen", "model_state", "state"} & {*extra_keys[:3]}
        if version > 1 or not (was_moved or was_renamed):
            raise create_mismatch_error(extra_keys, "is not in `like`")
    # The last field is the number of trained parameters. It comes from `like`, whose shapes were checked above.
    encoded = encode_metadata([*fields[:-1], read_metadata(like.metadata)[1][-1]])
    metadata = np.broadcast_to(encoded, like.metadata.shape)
    return replace(
        jax.tree.unflatten(jax.tree.structure(like), [migrated[keys] for keys in expected]), metadata=metadata
    )


def migrate_auto_state(stored: dict[Keys, Any], expected: dict[Keys, Any], version: int) -> dict[Keys, Any]:
    """Resets the solver state to that in `expected`, which holds the leaves of a run at step 0."""
    migrated = {keys: leaf for keys, leaf in stored.items() if keys[0] != "method"}
    migrated |= {keys: leaf for keys, leaf in expected.items() if keys[0] == "method"}
    if version < 3:
        migrated |= _unpack_solution(stored, [keys for keys in expected if keys[0] == "params"])
    for keys, like in expected.items():
        if is_inexact(like) and is_inexact(migrated.get(keys)) and keys[0] != "method":
            leaf = np.asarray(migrated[keys], like.dtype)
            migrated[keys] = jax.device_put(leaf, like.sharding) if isinstance(like, jax.Array) else leaf
    return migrated


def _unpack_solution(stored: dict[Keys, Any], parameter_keys: list[Keys]) -> dict[Keys, Any]:
    """Formats 1 and 2 stored the solution as a matrix with one row per output, after any sweep axes."""
    prefix = ("method",) if ("method", "x") in stored else ("method", "point")
    for keys in [(*prefix, "x"), *parameter_keys]:
        if keys not in stored:
            raise create_mismatch_error(keys, "is not in it")
    matrix = np.asarray(stored[*prefix, "x"])
    run_shape = matrix.shape[:-2]
    vector = matrix.mT.reshape(*run_shape, -1)
    # Steps on a smoothed loss may have increased the true loss. The solution is then the initial point.
    is_improved = np.asarray(stored[*prefix, "loss"]) <= np.asarray(stored["method", "first_loss"])
    solution = {}
    offset = 0
    for keys in parameter_keys:
        start = np.asarray(stored["start", *keys[1:]])
        size = math.prod(start.shape[len(run_shape) :])
        part = np.where(is_improved[..., None], vector[..., offset : offset + size], start.reshape(*run_shape, size))
        solution[keys] = part.reshape(start.shape)
        offset += size
    return solution


def _migrate_auto_sgd_state(stored: dict[Keys, Any], expected: dict[Keys, Any], prefix: Keys) -> dict[Keys, Any]:
    """Format 2 had no limit on the step sizes, and treated a small table as a matrix."""
    new_leaves = {keys: x for keys, x in expected.items() if keys[: len(prefix)] == prefix and keys not in stored}
    migrated = stored | new_leaves
    del migrated[*prefix, "refresh_at"]
    # The initial loss is unknown, so the run continues without a limit.
    keys = *prefix, "rates", "initial_penalty"
    migrated[keys] = jnp.full_like(expected[keys], jnp.finfo(expected[keys].dtype).max / 2)
    step = np.asarray(stored["step",])
    for keys in [keys for keys in new_leaves if keys[-2] == "visits"]:
        migrated[keys] = new_leaves[keys] + step[..., None]
        path = (*prefix, "moments", keys[-1])
        for side in [side for side in ("left", "right") if (*path, side, "basis") in stored]:
            del migrated[*path, side, "covariance"]
            basis = np.asarray(migrated.pop((*path, side, "basis")))
            for name, factor in [("momentum", basis), ("squares", basis**2)]:
                array = np.asarray(migrated[*path, name])
                if side == "left":
                    product = factor @ array.reshape(*factor.shape[:-1], -1)
                else:
                    product = array.reshape(*step.shape, -1, factor.shape[-1]) @ factor.mT
                migrated[*path, name] = product.reshape(array.shape)
    return migrated
