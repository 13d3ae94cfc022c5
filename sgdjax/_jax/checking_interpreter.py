"""Tracks the data through a loss and detects operations whose result JAX silently changes.

JAX clamps out-of-range indices, wraps integers on overflow and rounds them to float32, all without an error.
`CheckingInterpreter` evaluates the loss and records the first such fault. It can also perturb each faulty value, to
test whether the loss depends on it.
"""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from sgdjax._jax import jaxprs
from sgdjax._jax.jaxprs import Equation, Jaxpr


class Fault(enum.IntEnum):
    NONE = 0
    INDEX = 1
    CLASS = 2
    LABEL = 3
    WRAP = 4
    ROUNDING = 5
    NEGATIVE = 6


class IndexRanges(NamedTuple):
    """Bounds on the indices that come from the data, with one slot for each axis of each indexed array."""

    max_index: Any  # maximum over the non-negative indices
    min_wrapped: Any  # minimum over the negative indices, after adding the axis length

    def join(self, other: "IndexRanges") -> "IndexRanges":
        return IndexRanges(jnp.maximum(self[0], other[0]), jnp.minimum(self[1], other[1]))


class Tracked(NamedTuple):
    array: Any
    from_data: bool = False
    from_params: bool = False
    exact: Any = None  # the result of integer arithmetic without overflow, in float32
    producer: str = ""  # the name of the jitted function that returned this value
    complement: Any = None  # y, if this value is 1 − y
    is_probability: bool = False  # whether this value is known to lie in [0, 1]
    was_negative: Any = None  # mask of the index entries to which JAX added the axis length
    is_sum: bool = False  # whether this value is the result of + or −
    is_shifted: bool = False  # whether this index was a sum before normalisation, as in x[i - 1]

    @property
    def is_data(self) -> bool:
        return self.from_data and not self.from_params


# These operations commute with wraparound, so only the last result in a chain of them must fit in the dtype.
_RING_OPERATIONS = {"add", "sub", "mul", "neg", "integer_pow", "square", "dot_general"}
_RING_OPERATIONS |= {"reduce_sum", "reduce_prod", "cumsum", "cumprod"}
_DATA_MOVEMENT = {
    "broadcast_in_dim",
    "reshape",
    "squeeze",
    "slice",
    "transpose",
    "concatenate",
    "copy",
    "select_n",
    "stack",
}
_VALUE_PRESERVING = ("broadcast_in_dim", "convert_element_type", "reshape")
# Bitwise operations, as in a hash function, imply that arithmetic modulo 2^n is intended.
_BITWISE_PREFIXES = ("and", "or", "xor", "not", "shift_", "bitcast")
_IS_NEGATIVE = "< 0"  # the `producer` of the comparison with which JAX normalises an index
_MIN_HASH_FACTOR = 2**24
_LABEL_TOLERANCE = 1e-5  # allows for rounding error in smoothed labels
_SLOT_COUNT = 32  # any further indexed axes share the last slot
NO_FAULT = np.zeros(3, np.float32)
NO_INDICES = IndexRanges(np.full(_SLOT_COUNT, -1, np.int32), np.full(_SLOT_COUNT, 2**31 - 1, np.int32))


_Findings = tuple[Any, IndexRanges]  # the first fault and the index ranges of a loop body or branch
_RunNested = Callable[[Jaxpr, list[Tracked], list[Any]], tuple[list[Any], _Findings]]


class _MarkerNames(NamedTuple):
    one_hot: str
    log_sigmoid: str


@functools.cache
def _get_marker_names() -> _MarkerNames:
    """The names under which two public functions appear in a jaxpr."""
    one_hot = jax.make_jaxpr(lambda label: jax.nn.one_hot(label, 2))(0)
    log_sigmoid = jax.make_jaxpr(lambda logit: jax.nn.log_sigmoid(logit))(0.0)
    return _MarkerNames(one_hot.eqns[-1].params["name"], log_sigmoid.eqns[-1].params["name"])


def is_integer(x: Any) -> bool:
    return isinstance(x, int) or jnp.issubdtype(getattr(x, "dtype", float), jnp.integer)


def _is_modular(equation: Equation) -> bool:
    name = equation.primitive.name
    types = [atom.aval for atom in equation.invars]
    return name.startswith(_BITWISE_PREFIXES) or (
        name == "convert_element_type" and _is_hash_type(types[0]) and is_integer(equation.outvars[0].aval)
    )


def _is_hash_type(aval: Any) -> bool:
    return aval.dtype in (np.uint32, np.uint64)


def _is_multiplicative_hash(equation: Equation) -> bool:
    """Whether `equation` multiplies an unsigned integer by a constant greater than `_MIN_HASH_FACTOR`."""
    factors = [atom.val for atom in equation.invars if isinstance(atom, core.Literal)]
    is_product = equation.primitive.name == "mul" and _is_hash_type(equation.outvars[0].aval)
    return is_product and any(factor > _MIN_HASH_FACTOR for factor in factors)


def _has_explicit_mode(equation: Equation) -> bool:
    """Whether the user chose the out-of-bounds mode of this lookup."""
    params = equation.params
    if equation.primitive.name == "dynamic_slice":  # x.at[i].get(mode="clip") is visible only in the traceback
        frames = getattr(equation.source_info.traceback, "frames", ())
        return any(frame.function_name.endswith("IndexUpdateRef.get") for frame in frames)
    if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:  # the default fill is NaN, or an extreme integer
        return bool(np.abs(np.float64(np.real(params["fill_value"]))) < np.iinfo(np.int8).max)
    # vmap turns x[i] into a clipping gather too, but one that keeps all of its axes.
    return params["mode"] == lax.GatherScatterMode.CLIP and bool(params["dimension_numbers"].collapsed_slice_dims)


def get_explicit_mode_flags(jaxpr: Jaxpr) -> tuple[bool, ...]:
    return tuple(
        _has_explicit_mode(each) for each in jaxprs.iterate_equations(jaxpr) if each.primitive.name == "dynamic_slice"
    )


def may_fault(jaxpr: Jaxpr, has_integers: bool) -> bool:
    """A cheap static test. If it returns False, as it does for most losses, the audit is skipped."""
    for equation in jaxprs.iterate_equations(jaxpr):
        casts_to_integer = equation.primitive.name == "convert_element_type" and is_integer(equation.outvars[0].aval)
        casts_from_float = casts_to_integer and jnp.issubdtype(equation.invars[0].aval.dtype, jnp.floating)
        if casts_from_float or equation.params.get("name") in _get_marker_names():
            return True
    return has_integers


class CheckingInterpreter:
    """Evaluates a jaxpr and stores the first fault in `finding`, as [kind, faulty value, limit].

    `finding` is None if no operation needed a check. A negative index is a fault if it wraps to at most the entry of
    `max_indices` for its slot.
    """

    def __init__(
        self, perturbs: bool, lossy_ranges: np.ndarray, max_indices: Any, slots: list[tuple[object, int]]
    ) -> None:
        self._perturbs = perturbs
        self._lossy_ranges = lossy_ranges  # (min, max) of each column whose variation float32 would round away
        self._max_indices = max_indices
        self._slots = slots  # shared with the interpreters of loop bodies and branches
        self.finding: Any = None
        self.index_ranges = NO_INDICES

    def run(self, code: Jaxpr, inputs: list[Tracked]) -> list[Tracked]:
        jaxpr, constants = jaxprs.split_closed_jaxpr(code)
        return jaxprs.interpret(
            jaxpr, [*map(Tracked, constants), *inputs], self._apply_equation, lambda atom: Tracked(atom.val)
        )

    def _record_fault(self, fault: Fault, is_faulty: Any, values: Any, limit: Any) -> None:
        is_faulty, values, limit = (
            x.ravel() for x in jnp.broadcast_arrays(is_faulty, jnp.asarray(values), jnp.asarray(limit))
        )

        def masked_max(x: jax.Array) -> jax.Array:
            return jnp.max(jnp.where(is_faulty, x.astype(jnp.float32), -jnp.inf))

        if is_faulty.size:
            has_fault = jnp.any(is_faulty)
            finding = jnp.stack([np.float32(fault), masked_max(values), masked_max(limit)])
            self._add_finding(jnp.where(has_fault, finding, 0))

    def _add_finding(self, finding: Any) -> None:
        self.finding = finding if self.finding is None else _select_first_fault(self.finding, finding)

    def _perturb(self, is_faulty: Any, x: Any) -> Any:
        if not self._perturbs:
            return x
        x = jnp.asarray(x)
        return jnp.where(is_faulty, ~x if x.dtype == bool or is_integer(x) else 1.5 * x + 1, x)

    def _apply_equation(self, equation: Equation, operands: list[Tracked]) -> list[Tracked]:
        name = equation.primitive.name
        producer = equation.params.get("name", "")
        if not equation.outvars:  # it has only side effects, such as printing
            return []
        from_data = any(x.from_data for x in operands) and not (
            name.startswith("random_") or _is_multiplicative_hash(equation)
        )
        merged = Tracked(None, from_data, any(x.from_params for x in operands), producer=producer)
        arrays = [x.array for x in operands]
        result_type = equation.outvars[0].aval
        if not from_data:
            return [merged._replace(array=x) for x in jaxprs.bind(equation, arrays)]
        if (inner := jaxprs.get_called_jaxpr(equation)) is not None:
            results = [x._replace(producer=producer) for x in self.run(inner, operands)]
            if producer == _get_marker_names().one_hot and merged.is_data:
                return [self._check_one_hot(operands[0], results[0])]
            return results
        if (
            merged.is_data
            and is_integer(result_type)
            and (exact := self._compute_exact(equation, operands)) is not None
        ):
            result = merged._replace(array=jaxprs.bind(equation, arrays)[0], exact=exact)
            return [_track_negatives(equation, operands, result)]
        if name == "rem" and _is_hash_type(result_type):  # overflow is intended here, but a negative value is not
            operands = [
                x if x.exact is None else x._replace(exact=jnp.where(x.exact < 0, x.exact, x.array)) for x in operands
            ]
        if not _is_modular(equation):
            operands = [x._replace(array=self._check_overflow(x), exact=None) for x in operands]
        if name in _CONTROL_FLOW and "branches_platforms" not in equation.params:
            results, (finding, index_ranges) = _CONTROL_FLOW[name](self._run_nested, equation, operands, merged)
            self._add_finding(finding)
            self.index_ranges = self.index_ranges.join(index_ranges)
            return [merged._replace(array=x) for x in results]
        is_complement = (
            name == "sub" and isinstance(equation.invars[0], core.Literal) and np.all(operands[0].array == 1)
        )
        if is_complement and not operands[1].is_probability:
            merged = merged._replace(complement=operands[1].array)
        if name in _VALUE_PRESERVING:
            merged = merged._replace(is_probability=operands[0].is_probability)
        arrays = self._bind_checked(equation, operands)
        if name in _VALUE_PRESERVING and operands[0].complement is not None:
            merged = merged._replace(complement=1 - arrays[0])
        if name == "lt" and isinstance(equation.invars[1], core.Literal) and np.all(operands[1].array == 0):
            merged = merged._replace(producer=_IS_NEGATIVE)
        return [_track_negatives(equation, operands, merged._replace(array=x)) for x in arrays]

    def _run_nested(self, code: Jaxpr, templates: list[Tracked], arrays: list[Any]) -> tuple[list[Any], _Findings]:
        """Runs a loop body or branch on `arrays`, which take `from_data` and `from_params` from `templates`."""
        inner = CheckingInterpreter(self._perturbs, self._lossy_ranges, self._max_indices, self._slots)
        inputs = [Tracked(x, each.from_data, each.from_params) for x, each in zip(arrays, templates, strict=True)]
        outputs = [inner._check_overflow(x) for x in inner.run(code, inputs)]
        return outputs, (NO_FAULT if inner.finding is None else inner.finding, inner.index_ranges)

    def _compute_exact(self, equation: Equation, operands: list[Tracked]) -> Any:
        """Repeats integer arithmetic in float32, where it cannot wrap. Returns None for other operations."""
        name = equation.primitive.name
        start = 1 if name == "select_n" else 0  # skips the predicate
        is_integer_cast = (
            name == "convert_element_type" and is_integer(equation.invars[0].aval) and not _is_modular(equation)
        )
        propagates_exact = name in _DATA_MOVEMENT and any(x.exact is not None for x in operands[start:])
        if not (name in _RING_OPERATIONS or is_integer_cast or propagates_exact):
            return None
        floats = [jnp.asarray(x.array).astype(jnp.float32) if x.exact is None else x.exact for x in operands[start:]]
        if is_integer_cast:
            return floats[0]
        overrides = {"preferred_element_type": None} if name == "dot_general" else {}
        return jaxprs.bind(equation, [*(x.array for x in operands[:start]), *floats], **overrides)[0]

    def _check_overflow(self, x: Tracked) -> Any:
        """Returns the array of `x`, checked for overflow if it ends a chain of integer arithmetic."""
        if x.exact is None:
            return x.array
        error = jnp.abs(x.exact - jnp.asarray(x.array).astype(jnp.float32))
        # Overflow changes a value by a multiple of the dtype's range (at least 2^8), far more than float32 rounding.
        is_faulty = error > jnp.maximum(2.0**7, 2.0**-12 * jnp.iinfo(x.array.dtype).max)
        self._record_fault(Fault.WRAP, is_faulty, x.exact, 0)
        return self._perturb(is_faulty, x.array)

    def _bind_checked(self, equation: Equation, operands: list[Tracked]) -> list[Any]:
        """Evaluates an equation that is not control flow, and checks its labels, indices and casts to float32."""
        name = equation.primitive.name
        arrays = (
            list(map(self._check_label, operands, operands[::-1])) if name == "mul" else [x.array for x in operands]
        )
        results = jaxprs.bind(equation, arrays)
        is_data_lookup = name in ("gather", "dynamic_slice") and any(x.is_data for x in operands[1:])
        if is_data_lookup and not _has_explicit_mode(equation):
            return [self._perturb(self._check_indices(equation, operands), results[0])]
        to_float = name in ("convert_element_type", "dot_general") and equation.outvars[0].aval.dtype == np.float32
        for x, array in zip(operands, arrays, strict=True):
            if len(self._lossy_ranges) and to_float and x.is_data and is_integer(array):
                is_faulty = jnp.asarray(array).astype(jnp.float32).astype(array.dtype) != array
                in_ranges = [(low <= array) & (array <= high) for low, high in self._lossy_ranges]
                is_faulty &= jnp.any(jnp.stack(in_ranges), 0)
                self._record_fault(Fault.ROUNDING, is_faulty, array, 0)
                results = [self._perturb(jnp.any(is_faulty), results[0])]
        return results

    def _check_indices(self, equation: Equation, operands: list[Tracked]) -> Any:
        """Returns the mask of result entries that come from a clamped index or a faulty negative index."""
        arrays = [x.array for x in operands]
        params = equation.params
        shape = np.shape(arrays[0])
        max_starts = np.subtract(shape, params["slice_sizes"])
        if equation.primitive.name == "dynamic_slice":
            starts = jnp.stack([jnp.asarray(x).astype(int) for x in arrays[1:]])
            axes = list(range(len(shape)))
        else:
            starts = jnp.asarray(arrays[1]).astype(int)
            axes = list(params["dimension_numbers"].start_index_map)

        def broadcast_to_starts(per_axis: Sequence[int]) -> jax.Array:
            return jnp.broadcast_to(np.asarray(per_axis)[axes], starts.shape)

        is_faulty = (starts < 0) | (starts > broadcast_to_starts(max_starts))
        # JAX has added the axis length to a negative index, so subtract it to report the original value.
        self._record_fault(
            Fault.INDEX,
            is_faulty,
            jnp.where(starts < 0, starts - broadcast_to_starts(shape), starts),
            broadcast_to_starts(shape),
        )
        masks = [np.zeros(np.shape(x.array), bool) if x.was_negative is None else x.was_negative for x in operands[1:]]
        was_negative = jnp.stack(masks) if equation.primitive.name == "dynamic_slice" else masks[0]
        # x[i] and x[i - 1] both read the last entry of a periodic array, so a shifted index gets a separate slot.
        owner = arrays[1] if any(x.is_shifted for x in operands[1:]) else arrays[0]
        slots = np.array([self._get_slot(owner, axis) for axis in axes], np.int32)
        self._add_index_ranges(slots, starts.astype(jnp.int32), ~is_faulty & ~was_negative, ~is_faulty & was_negative)
        if self._max_indices is not None:
            collides = ~is_faulty & was_negative & (starts <= jnp.broadcast_to(self._max_indices[slots], starts.shape))
            self._record_fault(
                Fault.NEGATIVE, collides, starts - broadcast_to_starts(shape), broadcast_to_starts(shape)
            )
            is_faulty |= collides
        offsets = params["dimension_numbers"].offset_dims if "dimension_numbers" in params else range(len(shape))
        return jnp.expand_dims(jnp.any(is_faulty, -1), tuple(offsets))

    def _get_slot(self, owner: object, axis: int) -> int:
        slot = next((i for i, pair in enumerate(self._slots) if pair[0] is owner and pair[1] == axis), len(self._slots))
        if slot == len(self._slots):
            self._slots.append((owner, axis))
        return min(slot, _SLOT_COUNT - 1)

    def _add_index_ranges(self, slots: np.ndarray, starts: Any, is_non_negative: Any, is_wrapped: Any) -> None:
        """The last axis of `starts` has one entry for each of the `slots`."""
        for column, slot in enumerate(slots):
            indices = starts[..., column]
            ranges = IndexRanges(
                jnp.max(indices, where=is_non_negative[..., column], initial=NO_INDICES.max_index[0]),
                jnp.min(indices, where=is_wrapped[..., column], initial=NO_INDICES.min_wrapped[0]),
            )
            is_slot = np.arange(_SLOT_COUNT) == slot
            self.index_ranges = self.index_ranges.join(IndexRanges(*map(jnp.where, [is_slot] * 2, ranges, NO_INDICES)))

    def _check_one_hot(self, labels: Tracked, result: Tracked) -> Tracked:
        shape = jnp.shape(result.array)
        label_shape = jnp.shape(labels.array)
        axis = max(i for i in range(len(shape)) if shape[:i] + shape[i + 1 :] == label_shape)
        is_faulty = jnp.asarray(labels.array).astype(jnp.float32) >= shape[axis]
        self._record_fault(Fault.CLASS, is_faulty, labels.array, shape[axis])
        return result._replace(array=self._perturb(jnp.expand_dims(is_faulty, axis), result.array))

    def _check_label(self, x: Tracked, other: Tracked) -> Any:
        """Returns the array of `x`. If it is 1 − y in the logistic term (1 − y) log σ(−z), checks 0 ≤ y ≤ 1."""
        if x.complement is None or not x.is_data or other.producer != _get_marker_names().log_sigmoid:
            return x.array
        is_faulty = (x.complement < -_LABEL_TOLERANCE) | (x.complement > 1 + _LABEL_TOLERANCE)
        self._record_fault(Fault.LABEL, is_faulty, x.complement, 1)
        return self._perturb(is_faulty, x.array)


def _select_first_fault(finding: Any, later: Any) -> Any:
    return jnp.where(finding[0] > 0, finding, later)


def _join_findings(findings: _Findings, later: _Findings) -> _Findings:
    return _select_first_fault(findings[0], later[0]), findings[1].join(later[1])


def _track_negatives(equation: Equation, operands: list[Tracked], result: Tracked) -> Tracked:
    """Recognises JAX's select(i < 0, i + n, i), and propagates its mask through reshapes to the lookup."""
    name = equation.primitive.name
    if name == "select_n":
        is_wrap = operands[0].producer == _IS_NEGATIVE and operands[2].is_sum
        return result._replace(was_negative=operands[0].array, is_shifted=operands[1].is_sum) if is_wrap else result
    if name in ("add", "sub"):
        return result._replace(is_sum=True)
    if name not in _DATA_MOVEMENT and name != "convert_element_type":
        return result
    result = result._replace(is_sum=any(x.is_sum for x in operands), is_shifted=any(x.is_shifted for x in operands))
    if all(x.was_negative is None for x in operands):
        return result
    masks = [np.zeros(np.shape(x.array), bool) if x.was_negative is None else x.was_negative for x in operands]
    return result._replace(was_negative=masks[0] if name == "convert_element_type" else jaxprs.bind(equation, masks)[0])


def _track_carry(operands: list[Tracked], merged: Tracked) -> list[Tracked]:
    """Assumes that a float in a loop's carry depends on every operand, and that an integer is a counter."""
    return [x if is_integer(x.array) else merged for x in operands]


def _run_scan(
    run_nested: _RunNested, equation: Equation, operands: list[Tracked], merged: Tracked
) -> tuple[list[Any], _Findings]:
    params = equation.params
    carry_range = jaxprs.get_carry_range(equation)
    carry_start = carry_range.start
    carry_end = carry_range.stop
    carry_count = len(carry_range)
    arrays = [x.array for x in operands]
    templates = [*operands[:carry_start], *_track_carry(operands[carry_start:carry_end], merged), *operands[carry_end:]]

    def run_iteration(carry: Any, rows: Any) -> Any:
        results, finding = run_nested(params["jaxpr"], templates, [*arrays[:carry_start], *carry[0], *rows])
        return (results[:carry_count], _join_findings(carry[1], finding)), results[carry_count:]

    initial = arrays[carry_start:carry_end], (NO_FAULT, NO_INDICES)
    (final_carry, finding), stacked = lax.scan(
        run_iteration, initial, arrays[carry_end:], params["length"], params["reverse"]
    )
    return [*final_carry, *stacked], finding


def _run_while(
    run_nested: _RunNested, equation: Equation, operands: list[Tracked], merged: Tracked
) -> tuple[list[Any], _Findings]:
    params = equation.params
    arrays = [x.array for x in operands]
    cond_end = params["cond_nconsts"]
    carry_start = cond_end + params["body_nconsts"]

    def should_continue(carry: Any) -> jax.Array:
        return core.jaxpr_as_fun(params["cond_jaxpr"])(*arrays[:cond_end], *carry[0])[0]

    def run_iteration(carry: Any) -> Any:
        templates = [*operands[cond_end:carry_start], *_track_carry(operands[carry_start:], merged)]
        results, finding = run_nested(params["body_jaxpr"], templates, [*arrays[cond_end:carry_start], *carry[0]])
        return results, _join_findings(carry[1], finding)

    return lax.while_loop(should_continue, run_iteration, (arrays[carry_start:], (NO_FAULT, NO_INDICES)))


def _run_cond(
    run_nested: _RunNested, equation: Equation, operands: list[Tracked], merged: Tracked
) -> tuple[list[Any], _Findings]:
    arrays = [x.array for x in operands[1:]]  # closed over, so that an indexed array keeps its slot
    branches = [functools.partial(run_nested, branch, operands[1:], arrays) for branch in equation.params["branches"]]
    return lax.switch(operands[0].array, branches)


_CONTROL_FLOW = {"scan": _run_scan, "while": _run_while, "cond": _run_cond}
