"""Evaluates a function of hundreds of small leaves as a few vector operations.

XLA compiles at least one kernel per leaf for each occurrence of the function in a program. Code that treats many
leaves uniformly has many independent equations with the same primitive, parameters and types, which `vmap` merges into
one. Other equations are unchanged. The only numerical difference is the order of the terms in a long sum.
"""

import collections
import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from sgdjax._jax import jaxprs
from sgdjax._jax.jaxprs import Equation, Jaxpr

MIN_GROUP_SIZE = 16  # leaves of one shape, or equations with one grouping key
MAX_LEAF_SIZE = 64  # elements; a larger array amortises the overhead of its own kernel


class Lane(NamedTuple):
    """A lazy batch[batch_index], which is materialised only if an operation needs it separately."""

    batch: jax.Array
    batch_index: int


def split_vector(vector: jax.Array, shapes: Sequence[tuple[int, ...]]) -> list[Any]:
    """Splits `vector` into consecutive parts with `shapes`. Many small parts of one shape become lanes of a batch."""
    starts = np.cumsum([0, *(np.prod(shape, dtype=int) for shape in shapes)])
    parts: list[Any] = [None] * len(shapes)
    for shape in dict.fromkeys(shapes):
        indices = [i for i, other in enumerate(shapes) if other == shape]
        size = np.prod(shape, dtype=int)
        is_batched = len(indices) >= MIN_GROUP_SIZE and 0 < size <= MAX_LEAF_SIZE
        batch = vector[starts[indices][:, None] + np.arange(size)].reshape(-1, *shape) if is_batched else vector
        for lane, i in enumerate(indices):
            parts[i] = Lane(batch, lane) if is_batched else vector[starts[i] : starts[i + 1]].reshape(shape)
    return parts


def evaluate_jaxpr(jaxpr: Jaxpr, inputs: Sequence[Any]) -> list[Any]:
    """The outputs of a jaxpr with no constants or effects. Inputs may be lanes."""
    values = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> Any:
        return values[atom] if isinstance(atom, core.Var) else np.asarray(atom.val, atom.aval.dtype)

    for group in _schedule_equations(jaxpr):
        results = _evaluate_group(
            [equation for equation, _ in group], [[read(atom) for atom in atoms] for _, atoms in group]
        )
        for (equation, _), outputs in zip(group, results, strict=True):
            values.update(zip(equation.outvars, outputs, strict=True))
    return [_materialize(read(atom)) for atom in jaxpr.outvars]


def _schedule_equations(jaxpr: Jaxpr) -> list[list[tuple[Equation, list[Any]]]]:
    """Groups equations, with their operands, in topological order. A chain of additions becomes one n-ary sum."""
    use_counts = collections.Counter(map(id, itertools.chain(jaxpr.outvars, *(e.invars for e in jaxpr.eqns))))
    steps: dict[int, tuple[Equation, list[Any]]] = {}  # keyed by the id of the first output
    for equation in jaxpr.eqns:
        operands = []
        for atom in equation.invars:
            is_chained = _is_small_sum(equation) and use_counts[id(atom)] == 1 and id(atom) in steps
            operands += steps.pop(id(atom))[1] if is_chained and _is_small_sum(steps[id(atom)][0]) else [atom]
        if equation.outvars:
            steps[id(equation.outvars[0])] = equation, operands
    depths: dict[int, int] = {}
    groups = collections.defaultdict(list)
    for equation, operands in steps.values():
        depth = 1 + max((depths.get(id(atom), 0) for atom in operands), default=0)
        depths.update(dict.fromkeys(map(id, equation.outvars), depth))
        groups[depth, _get_grouping_key(equation, operands)].append((equation, operands))
    ordered = [groups[key] for key in sorted(groups, key=lambda key: key[0])]
    return [
        part for group in ordered for part in ([group] if len(group) >= MIN_GROUP_SIZE else [[step] for step in group])
    ]


def _is_small_sum(equation: Equation) -> bool:
    shapes = {atom.aval.shape for atom in equation.invars}
    return equation.primitive.name == "add" and len(shapes) == 1 and equation.outvars[0].aval.size <= MAX_LEAF_SIZE


def _get_grouping_key(equation: Equation, operands: list[Any]) -> Hashable:
    """Equations with equal keys can be vectorised together."""
    name = equation.primitive.name
    types = tuple((atom.aval.shape, atom.aval.dtype) for atom in operands)
    if not operands or any(result.aval.size > MAX_LEAF_SIZE for result in equation.outvars):
        return id(equation)
    if name == "slice" and equation.params["strides"] is None:
        return name, id(operands[0]), equation.outvars[0].aval.shape
    params = tuple(equation.params.items())
    return (name, params, types) if all(isinstance(value, Hashable) for _, value in params) else id(equation)


def _evaluate_group(equations: list[Equation], operands: list[list[Any]]) -> list[Sequence[Any]]:
    first = equations[0]
    batches: Sequence[jax.Array]
    if len(equations) == 1:
        return [_apply_equation(first, operands[0])]
    if first.primitive.name == "slice" and first.params["strides"] is None:
        source = _materialize(operands[0][0])
        shape = first.outvars[0].aval.shape
        starts = np.array([equation.params["start_indices"] for equation in equations], np.int32)
        batches = [jax.vmap(lambda start: lax.dynamic_slice(source, start, shape))(starts)]
    else:
        columns = list(zip(*operands, strict=True))
        axes = [None if all(x is column[0] for x in column) else 0 for column in columns]
        arguments = [
            _materialize(c[0]) if axis is None else _stack_values(c) for c, axis in zip(columns, axes, strict=True)
        ]
        batches = jax.vmap(lambda *x: _apply_equation(first, x), axes, axis_size=len(equations))(*arguments)
    return [[Lane(batch, index) for batch in batches] for index in range(len(equations))]


def _apply_equation(equation: Equation, operands: Sequence[Any]) -> Sequence[Any]:
    name = equation.primitive.name
    result = equation.outvars[0].aval
    if name == "add" and len(operands) > 2:
        terms_by_batch = collections.defaultdict(list)
        for term in operands:
            terms_by_batch[id(term.batch) if isinstance(term, Lane) else None].append(term)
        return [_stack_values([term for terms in terms_by_batch.values() for term in terms]).sum(0, result.dtype)]
    has_equal_shapes = len({atom.aval.shape for atom in equation.invars}) == 1
    if name in ("concatenate", "stack") and has_equal_shapes and any(isinstance(x, Lane) for x in operands):
        axis = equation.params["dimension" if name == "concatenate" else "axis"]
        return [jnp.moveaxis(_stack_values(operands), 0, axis).reshape(result.shape)]
    return jaxprs.bind(equation, [_materialize(x) for x in operands])


def _materialize(value: Any) -> Any:
    return value.batch[value.batch_index] if isinstance(value, Lane) else value


def _stack_values(values: Sequence[Any]) -> Any:
    if all(isinstance(x, np.ndarray) for x in values):
        return np.stack(values)
    parts = []
    for _, run in itertools.groupby(values, lambda x: id(x.batch) if isinstance(x, Lane) else object()):
        first, *rest = run
        if isinstance(first, Lane):
            indices = np.array([lane.batch_index for lane in (first, *rest)])
            is_full_batch = np.array_equal(indices, np.arange(len(first.batch)))
            parts.append(first.batch if is_full_batch else first.batch[indices])
        else:
            parts.append(jnp.expand_dims(first, 0))
    return lax.concatenate(parts, 0)
