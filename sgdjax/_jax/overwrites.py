"""Distinguishes a local reparameterisation from a state update by how the new value is computed."""

from collections.abc import Sequence

from jax.extend import core

from sgdjax._jax import dataflow, jaxprs
from sgdjax._jax.staging import Staged


def find_local_overwrites(staged: Staged, indices: Sequence[int], param_count: int) -> list[bool]:
    """For each new value, whether the function computes it only for its own use, as in p["s"] = exp(p["s"]).

    `staged` takes `param_count` parameters followed by data. It returns a loss and the new values of the parameters at
    `indices`. A value is local if the loss has a gradient through it, it is independent of the data (unlike a running
    mean), and it is not a constant shift or scaling of the old value (unlike a counter).
    """
    jaxpr = staged.code.jaxpr
    constant_count = len(staged.constants)
    data_inputs = jaxpr.invars[constant_count + param_count :]
    differentiable = jaxpr.replace(eqns=[e for e in jaxpr.eqns if e.primitive.name != "stop_gradient"])
    producers = {id(variable): equation for equation in jaxpr.eqns for variable in equation.outvars}

    def has_path(code: jaxprs.Jaxpr, sources: Sequence[core.Var], output: core.Var) -> bool:
        return any(
            equation is producers.get(id(output)) for equation in dataflow.find_dependent_equations(code, sources)
        )

    def is_local(old: core.Var, new: core.Var) -> bool:
        producer = producers.get(id(new))
        if producer is None or has_path(jaxpr, data_inputs, new):
            return False
        has_constant_operand = all(isinstance(atom, core.Literal) or atom is old for atom in producer.invars)
        is_counter = has_constant_operand and producer.primitive.name in ("add", "sub", "mul")
        return not is_counter and has_path(differentiable, [old], jaxpr.outvars[0])

    return [is_local(jaxpr.invars[constant_count + i], new) for i, new in zip(indices, jaxpr.outvars[1:], strict=True)]
