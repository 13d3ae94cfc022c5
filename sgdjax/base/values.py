"""Frozen dataclasses that are pytrees, and the keys under which their fields are stored."""

import abc
import dataclasses
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar, dataclass_transform

import jax

T = TypeVar("T")
_STATIC_TYPES = (int, bool, str, "int", "bool", "str")
_stored_keys: dict[type, dict[str, str]] = {}


def static(**options: Any) -> Any:
    """Marks a field that shapes the compiled program, and so is never traced. Its value must be hashable.

    Args:
        options: Keywords for `dataclasses.field`, such as `default`.

    Returns:
        What to assign to the field in the body of the class.

    >>> class InBlocks(sgdjax.extend.Method):
    ...     sizes: tuple = sgdjax.extend.static(default=(2, 3))
    >>> jax.tree.leaves(InBlocks())
    []
    """
    return dataclasses.field(metadata={"static": True}, **options)


def stored_if_filled(**options: Any) -> Any:
    """Marks a field that is omitted from the pytree's children while it is empty, so older checkpoints still load."""
    return dataclasses.field(metadata={"stored_if_filled": True}, **options)


def _is_function(field: object) -> bool:
    """Whether `field` is a function that is not a pytree node, or a tuple of them, such as an optax optimiser."""
    if isinstance(field, tuple):
        return bool(field) and all(map(_is_function, field))
    return callable(field) and jax.tree_util.all_leaves([field])


def _is_empty(field: object) -> bool:
    return field is None or not jax.tree.leaves(field, is_leaf=lambda node: node is None)


def _get_static_predicate(field: dataclasses.Field) -> Callable[[object], bool]:
    if field.metadata.get("static") or field.type in _STATIC_TYPES:
        return lambda _: True
    return _is_empty if field.metadata.get("stored_if_filled") else _is_function


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field, static, stored_if_filled))
def value(cls: type[T]) -> type[T]:
    """Makes a frozen dataclass and a pytree.

    Functions, `static()` fields and fields declared as int, bool or str are static. The others are traced.
    """
    cls = dataclasses.dataclass(frozen=True)(cls)
    fields = [(field.name, _get_static_predicate(field)) for field in dataclasses.fields(cls)]  # type: ignore[arg-type]

    def flatten(node: T) -> tuple[list[object], tuple[tuple[str, ...], Hashable]]:
        children = []
        names = []
        static_items = []
        for name, is_static in fields:
            if is_static(field := getattr(node, name)):
                static_items.append((name, field))
            else:
                children.append(field)
                names.append(name)
        return children, (tuple(names), tuple(static_items))

    def flatten_with_keys(node: T) -> tuple[Iterable[tuple[object, object]], Hashable]:
        children, aux_data = flatten(node)
        keys = [_stored_keys.get(cls, {}).get(name, name) for name in aux_data[0]]
        return list(zip(map(jax.tree_util.GetAttrKey, keys), children, strict=True)), aux_data

    def unflatten(aux_data: Any, children: Iterable[object]) -> T:
        # JAX rebuilds nodes around placeholders, so the checks in __post_init__ must be bypassed.
        node = object.__new__(cls)
        node.__dict__.update(zip(aux_data[0], children, strict=True))
        node.__dict__.update(aux_data[1])
        return node

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    return cls


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field, static))
class Value(abc.ABC):  # noqa: B024
    """Base class that applies the `value` decorator to every subclass."""

    def __init_subclass__(cls) -> None:
        value(cls)


def stored_as(keys: str) -> Callable[[type[T]], type[T]]:
    """Fixes the keys of a `value` or a named tuple in checkpoints, one word for each traced field in order.

    The fields can then be renamed freely. Changing a key needs a new format version.
    """

    def decorate(cls: Any) -> Any:
        if dataclasses.is_dataclass(cls):
            traced = [
                f.name for f in dataclasses.fields(cls) if not (f.metadata.get("static") or f.type in _STATIC_TYPES)
            ]
            _stored_keys[cls] = dict(zip(traced, keys.split(), strict=True))  # type: ignore[index]
            return cls
        _stored_keys[cls] = dict(zip(cls._fields, keys.split(), strict=True))
        paths = list(map(jax.tree_util.GetAttrKey, keys.split()))

        def flatten_with_keys(node: Any) -> tuple[list[tuple[Any, Any]], None]:
            return list(zip(paths, node, strict=True)), None

        jax.tree_util.register_pytree_with_keys(
            cls, flatten_with_keys, lambda _, children: cls(*children), lambda node: (node, None)
        )
        return cls

    return decorate


@value
class StaticArgument:
    """Passes a setting into a compiled function without tracing it."""

    value: Any = static()
