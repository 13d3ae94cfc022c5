"""Saves and restores a `State`, through Orbax."""

import os
import re
from dataclasses import replace
from pathlib import PurePath
from types import ModuleType
from typing import Any

import jax
import numpy as np

from sgdjax.base.checks import require_extra
from sgdjax.state.migrations import migrate_state
from sgdjax.state.parameters import Model, promote_to_float32
from sgdjax.state.run_state import BestModel, RetainedBest, State
from sgdjax.state.serialization import (
    Keys,
    check_shapes,
    escape_keys,
    flatten_by_keys,
    get_path_keys,
    read_metadata,
    unflatten_keys,
)

_FIELDS_THAT_RESUME_CREATES = {"mean_model_state", "gradient_counts"}  # format 2 has neither
_URL_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")
_SUPPORTED_URL_PREFIXES = ("gs://", "s3://", "az://", "hf://")  # the schemes that etils.epath supports


def save(path: str | os.PathLike[str], state: State) -> None:
    """Writes `state` to a new directory, which appears only once it is complete. It needs the `checkpoint` extra.

    Args:
        path: A local directory, or a URL such as gs://bucket/name. It must not exist yet, so that no earlier
            checkpoint is lost.
        state: The `.state` of a result.

    Raises:
        FileExistsError: If the directory exists.

    >>> import tempfile
    >>> run = lambda steps: sgdjax.minimize(lambda w, y: (w - y) ** 2, 0.0, jnp.ones(4), sgdjax.SGD(0.1),
    ...                                     key=jax.random.key(0), steps=steps).state
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     sgdjax.save(f"{directory}/7", run(7))
    ...     int(sgdjax.restore(f"{directory}/7", run(0)).step)
    7
    """
    _require_state("save", state)
    with _import_orbax().StandardCheckpointer() as checkpointer:
        directory = _resolve_path(path)
        if directory.exists():  # Orbax would report this later, from a background thread
            raise FileExistsError(
                f"{path} exists, and save overwrites nothing. Use a new directory, such as one for each step."
            )
        checkpointer.save(directory, unflatten_keys(escape_keys(flatten_by_keys(_replace_empty_arrays(state)))))


def restore(path: str | os.PathLike[str], like: State) -> State:
    """Reads a state of any format version, written by `save` or by Orbax's `StandardCheckpointer`.

    Args:
        path: The directory or URL of the checkpoint.
        like: The state of the same call, `stop` and `record` included, with `steps=0`. It gives the structure and
            the devices.

    Returns:
        The state to pass to `resume`. The example of `save` shows both calls.

    Raises:
        FileNotFoundError: If the directory holds no checkpoint.
        ValueError: If the checkpoint does not fit `like`, or comes from a later version of sgdjax.

    >>> sgdjax.restore("nowhere", None)
    Traceback (most recent call last):
    TypeError: restore takes the .state of a result, not a NoneType.
    """
    _require_state("restore", like)
    with _import_orbax().StandardCheckpointer() as checkpointer:
        directory = _resolve_path(path)
        if not (directory / "_METADATA").exists():
            raise FileNotFoundError(f"{path} holds no checkpoint. Pass the directory that save was given.")
        metadata = checkpointer.metadata(directory).item_metadata.tree
        stored_keys = flatten_by_keys(metadata).keys()
        like = _add_retained_slots(like, {keys[1] for keys in stored_keys if keys[0] == "retained"})
        absent: dict[str, Any] = dict.fromkeys(_FIELDS_THAT_RESUME_CREATES - {keys[0] for keys in stored_keys})
        like = replace(like, **absent)
        template = _replace_empty_arrays(like)
        expected = escape_keys(flatten_by_keys(template))
        if escape_keys(flatten_by_keys(metadata)).keys() != stored_keys:
            raise ValueError(
                f'{path} holds keys such as "a.b" and "a"/"b", which Orbax stores under one name, so one of their '
                "arrays was overwritten. Write such a state with sgdjax.save, which escapes them."
            )
        # Format 2 gave every batch of a stream the weight 1, so its sums of padding are 0.
        defaults = {
            keys: 0 * leaf for keys, leaf in expected.items() if _is_padding_sum(keys) and keys not in stored_keys
        }
        has_same_format = stored_keys | defaults.keys() == expected.keys()
        if has_same_format and like.method_name == "Auto":  # an eager run and a traced one differ in precision
            has_same_format = flatten_by_keys(metadata)["method", "start"].dtype == expected["method", "start"].dtype
        if has_same_format:
            check_shapes(flatten_by_keys(metadata) | defaults, expected)
            targets = jax.tree.map_with_path(lambda path, _: expected[get_path_keys(path)], metadata)
            stored = flatten_by_keys(checkpointer.restore(directory, targets)) | defaults
            state = jax.tree.unflatten(jax.tree.structure(template), [stored[keys] for keys in expected])
            read_metadata(state.metadata)
        else:
            state = migrate_state(flatten_by_keys(checkpointer.restore(directory)) | defaults, template)
    return jax.tree.map(lambda like_leaf, leaf: leaf if like_leaf.size else like_leaf, like, state)


def _import_orbax() -> ModuleType:
    with require_extra("checkpoint"):
        import orbax.checkpoint
    return orbax.checkpoint


def _resolve_path(path: str | os.PathLike[str]) -> Any:
    """An absolute path of Orbax's own type, which also represents URLs such as gs://bucket/name."""
    from etils import epath

    text = os.fspath(path)
    if not _URL_SCHEME.match(text):
        return epath.Path(os.path.expanduser(text)).resolve()
    if not text.startswith(_SUPPORTED_URL_PREFIXES):
        remedy = "Pass the URL as a str" if isinstance(path, PurePath) else "Use gs:// or a mounted directory"
        raise ValueError(f"path={text!r} looks like a URL, but Orbax supports it only as a local path. {remedy}.")
    return epath.Path(text)


def _is_padding_sum(keys: Keys) -> bool:
    return keys == ("padding_sum",) or (keys[0] == "other_sums" and keys[2:] == ("padding",))


def _add_retained_slots(like: State, indices: set[str]) -> State:
    """Adds slots for the best models that `resume` retained, which a template from `minimize` lacks."""
    if len(like.retained) == len(indices):
        return like
    best = BestModel.create_empty(Model(promote_to_float32(like.params), like.model_state))
    scalars = {name: np.broadcast_to(leaf, like.step.shape) for name, leaf in best._asdict().items() if name != "model"}
    return replace(like, retained=(RetainedBest(best._replace(**jax.device_put(scalars)), like.step),) * len(indices))


def _require_state(function_name: str, state: object) -> None:
    if not isinstance(state, State):
        raise TypeError(f"{function_name} takes the .state of a result, not a {type(state).__name__}.")


def _replace_empty_arrays(state: State) -> State:
    """Replaces empty arrays, which Orbax rejects, with scalars. `restore` recovers them from the template."""
    return jax.tree.map(lambda x: x if x.size else np.zeros((), np.uint8), state)
