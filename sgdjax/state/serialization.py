"""The stored form of a state: its metadata, and a flat mapping from keys to arrays.

A checkpoint library restores only a state's arrays, and takes the rest from a template. The metadata is therefore a
byte array: JSON text padded with spaces, whose last bytes may hold a checksum of the data.
"""

import functools
import json
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from sgdjax.base.pytrees import PyTree, is_key

FORMAT_VERSION = 3
_METADATA_BYTES = 256
_CHECKSUM_BYTES = 8

Keys = tuple[str, ...]


def encode_metadata(fields: list[object]) -> np.ndarray:
    return np.frombuffer(json.dumps([FORMAT_VERSION, *fields]).encode().ljust(_METADATA_BYTES), np.uint8)


def decode_metadata(metadata: chex.Array) -> tuple[int, list[object]]:
    """Returns the format version and the remaining fields."""
    version, *fields = json.loads(np.asarray(metadata)[:-_CHECKSUM_BYTES].tobytes())
    if version > FORMAT_VERSION:
        raise ValueError(f"This state has format version {version}, from a later sgdjax. Upgrade.")
    return version, fields


def with_current_version(metadata: jax.Array) -> jax.Array:
    """Overwrites byte 1, the single-digit version that follows the opening bracket of the JSON text."""
    xp = metadata.__array_namespace__()
    return xp.where(np.arange(_METADATA_BYTES) == 1, np.uint8(ord(str(FORMAT_VERSION))), metadata)


def with_checksum(metadata: jax.Array, checksum: jax.Array) -> jax.Array:
    letters = ord("a") + ((checksum >> (4 * np.arange(_CHECKSUM_BYTES, dtype=np.uint32))) & 15)
    return jnp.asarray(metadata).at[-_CHECKSUM_BYTES:].set(letters.astype(jnp.uint8))


def has_checksum(metadata: jax.Array) -> jax.Array:
    return metadata[-1] != ord(" ")


def get_path_keys(path: jax.tree_util.KeyPath) -> Keys:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def flatten_by_keys(tree: PyTree) -> dict[Keys, Any]:
    return {get_path_keys(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def escape_keys(leaves: dict[Keys, Any]) -> dict[Keys, Any]:
    """Orbax names an array by its keys joined with dots. If two names would collide, the dots in keys are escaped."""
    if len({".".join(keys) for keys in leaves}) == len(leaves):
        return leaves
    return {tuple(key.replace("%", "%25").replace(".", "%2E") for key in keys): leaf for keys, leaf in leaves.items()}


def unflatten_keys(leaves: dict[Keys, Any]) -> dict[str, Any]:
    """Nests the leaves in plain dicts. Orbax cannot read a node that mixes integer and string keys, as in NNX."""
    root: dict[str, Any] = {}
    for (*parent_keys, last_key), leaf in leaves.items():
        functools.reduce(lambda node, key: node.setdefault(key, {}), parent_keys, root)[last_key] = leaf
    return root


def create_mismatch_error(keys: Keys, reason: str) -> ValueError:
    return ValueError(
        f"The checkpoint does not fit `like`: state.{'.'.join(keys)} {reason}. Pass as `like` the state of the call "
        "that made it, with the same parameters, method, penalty and stop, and steps=0."
    )


def check_shapes(stored: dict[Keys, Any], expected: dict[Keys, Any]) -> None:
    for keys, leaf in expected.items():
        if keys not in stored:
            raise create_mismatch_error(keys, "is not in it")
        if is_key(leaf):
            continue
        actual = stored[keys]
        if (tuple(actual.shape), actual.dtype) != (leaf.shape, leaf.dtype):
            raise create_mismatch_error(
                keys, f"is {actual.dtype}{list(actual.shape)} in it, and {leaf.dtype}{list(leaf.shape)} in `like`"
            )


def read_metadata(metadata: chex.Array) -> tuple[int, list[object]]:
    """Decodes the metadata of the first run. All runs of a sweep have the same metadata."""
    return decode_metadata(np.reshape(metadata, (-1, metadata.shape[-1]))[0])
