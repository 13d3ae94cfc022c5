"""Counts how often marked lines of a traced function run, also inside its conditionals and loops."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sgdjax._jax import jaxprs
from sgdjax._jax.jaxprs import Equation, Jaxpr
from sgdjax.base.pytrees import PyTree


@jax.jit
def _increment_first_counter(x: jax.Array) -> jax.Array:
    return -x


@jax.jit
def _increment_second_counter(x: jax.Array) -> jax.Array:
    return -x


_MARKERS = (_increment_first_counter, _increment_second_counter)
_MARKER_NAMES = ("_increment_first_counter", "_increment_second_counter")


def mark_call(counter_index: int, result: jax.Array) -> None:
    """Increments a counter. `result` is a scalar, so that a call under vmap counts once for each of its entries."""
    _MARKERS[counter_index](lax.stop_gradient(result))


def call_and_count(function: Callable[[], PyTree]) -> tuple[PyTree, jax.Array]:
    """Returns function(), and the value of each counter."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)()
    outputs, counts = _evaluate(closed, [])
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs), counts


def _count_statically(equation: Equation) -> np.ndarray:
    """Exact unless the equation holds a conditional or a while loop."""
    is_marker = np.array([equation.params.get("name") == name for name in _MARKER_NAMES], np.uint32)
    if is_marker.any():
        return is_marker * equation.invars[0].aval.size
    inner = [each for code in jaxprs.list_subjaxprs(equation) for each in jaxprs.split_closed_jaxpr(code)[0].eqns]
    return sum(map(_count_statically, inner), is_marker) * equation.params.get("length", 1)


def _evaluate(code: Jaxpr, inputs: Sequence[Any]) -> tuple[list[Any], jax.Array]:
    total = jnp.zeros(len(_MARKERS), jnp.uint32)

    def apply(equation: Equation, operands: list[Any]) -> list[Any]:
        nonlocal total
        outputs, counts = _evaluate_equation(equation, operands)
        total = total + counts
        return outputs

    jaxpr, constants = jaxprs.split_closed_jaxpr(code)
    return jaxprs.interpret(jaxpr, [*constants, *inputs], apply), total


def _evaluate_equation(equation: Equation, operands: list[Any]) -> tuple[list[Any], Any]:
    counts = _count_statically(equation)
    name = equation.primitive.name if counts.any() else None
    if name == "cond":
        branches = [functools.partial(_evaluate, branch) for branch in equation.params["branches"]]
        return lax.switch(operands[0], branches, operands[1:])
    if name == "while":
        return _evaluate_while(equation.params, operands)
    if name == "jit" and any(
        _count_statically(each).any() for each in jaxprs.iterate_equations(equation.params["jaxpr"])
    ):
        return _evaluate(equation.params["jaxpr"], operands)
    return jaxprs.bind(equation, operands), counts


def _evaluate_while(params: dict[str, Any], operands: list[Any]) -> tuple[list[Any], jax.Array]:
    body_start = params["cond_nconsts"]
    carry_start = body_start + params["body_nconsts"]

    def add_condition(carry: list[Any], counts: jax.Array | int) -> PyTree:
        (flag,), condition_counts = _evaluate(params["cond_jaxpr"], [*operands[:body_start], *carry])
        return flag, carry, counts + condition_counts

    def run_body(state: PyTree) -> PyTree:
        carry, counts = _evaluate(params["body_jaxpr"], [*operands[body_start:carry_start], *state[1]])
        return add_condition(carry, state[2] + counts)

    return lax.while_loop(lambda state: state[0], run_body, add_condition(operands[carry_start:], 0))[1:]
