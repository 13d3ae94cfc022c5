"""Device placement: the platform of arrays, and the mesh in their types."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from sgdjax.base.pytrees import PyTree, is_traced

_NO_MESH = AbstractMesh((), ())


def get_platform(arrays: PyTree = None) -> str:
    """The platform of the first committed array in `arrays`, or else that of JAX's default device."""
    for leaf in jax.tree.leaves(arrays):
        if isinstance(leaf, jax.Array) and not is_traced(leaf) and leaf.committed:
            return next(iter(leaf.devices())).platform
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.default_backend() if default is None else getattr(default, "platform", default)


def get_explicit_mesh(aval: Any) -> AbstractMesh | None:
    """The mesh of `aval` if it has Explicit axes (the default of `jax.make_mesh`), else None."""
    mesh = getattr(getattr(aval, "sharding", None), "mesh", _NO_MESH)
    return mesh if mesh.explicit_axes else None


def get_varying_axes(aval: Any) -> frozenset[Any]:
    """Inside `shard_map`, the axes along which a value of this type differs between devices."""
    return getattr(getattr(aval, "manual_axis_type", None), "varying", frozenset())


def make_automatic(mesh: Any) -> Any:
    """Returns `mesh` with its Explicit axes changed to Auto."""
    axis_types = tuple(AxisType.Auto if axis_type is AxisType.Explicit else axis_type for axis_type in mesh.axis_types)
    return mesh.update(axis_types=axis_types) if mesh.explicit_axes else mesh


def disable_explicit_mesh() -> contextlib.AbstractContextManager[Any]:
    mesh = jax.sharding.get_abstract_mesh()
    return jax.sharding.use_abstract_mesh(
        make_automatic(mesh) if mesh.manual_axes or not mesh.explicit_axes else _NO_MESH
    )


def find_explicit_mesh(arguments: PyTree) -> AbstractMesh | None:
    """The current mesh if it has Explicit axes, or else the first such mesh of `arguments`."""
    current = jax.sharding.get_abstract_mesh()
    argument_meshes = filter(None, (get_explicit_mesh(jax.typeof(leaf)) for leaf in jax.tree.leaves(arguments)))
    return current if current.explicit_axes else next(argument_meshes, None)


def call_with_automatic_axes(function: Callable[..., PyTree], mesh: AbstractMesh, *arguments: PyTree) -> PyTree:
    """Calls `function` with compiler-chosen partitioning, and replicates the results on `mesh`."""
    with jax.sharding.use_abstract_mesh(make_automatic(mesh)):
        results = function(*jax.sharding.reshard(arguments, PartitionSpec()))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.reshard(results, PartitionSpec())


def attach_current_mesh(tree: PyTree) -> PyTree:
    """Gives the current automatic mesh to the leaves that have no mesh, such as constants.

    Under `jax.set_mesh`, the backward pass of a scan would give them the caller's Explicit mesh and then reject them.
    """
    if not jax.sharding.get_abstract_mesh().auto_axes:
        return tree
    return jax.tree.map(
        lambda x: jax.sharding.reshard(x, PartitionSpec()) if jax.typeof(x).sharding.mesh.empty else x, tree
    )


def shard_like(array: jax.Array, template: Any) -> jax.Array:
    """Shards `array` along the same Explicit axes as `template`."""
    aval = jax.typeof(template)
    if get_explicit_mesh(aval) is None or not any(aval.sharding.spec):
        return array
    mesh = aval.sharding.mesh if is_traced(template) else template.sharding.mesh
    return jax.sharding.reshard(array, NamedSharding(mesh, aval.sharding.spec))
