"""The objective as the solver sees it: a penalty, and kernels that are called in the solver's namespace."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from sgdjax._jax import meshes, tuning
from sgdjax._jax.compilation import Program, get_program
from sgdjax._jax.staging import find_staged
from sgdjax._jax.tuning import get_kernel_options
from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree
from sgdjax.base.values import stored_as
from sgdjax.data.batches import BlockSelection
from sgdjax.data.batching import MAX_ROWS
from sgdjax.newton import kernels
from sgdjax.newton.backend import JAX, NUMPY, Array, Namespace
from sgdjax.newton.kernels import FlatLoss
from sgdjax.newton.linear_blocks import HostLoss, sum_terms, supports_host
from sgdjax.newton.linear_kernels import Kernel, find_host_kernel
from sgdjax.newton.penalty import FlatPenalty
from sgdjax.objectives.problem import Problem

_PART_BYTES = 2**26  # the most that one thread reads in a pass, unless that makes too many parts
_MAX_PARTS = 8
_TOLERANCE_POWER = 0.8  # of eps (Gill, Murray and Wright, 1981)


def get_relative_tolerance(dtype: np.dtype) -> float:
    return float(jax.dtypes.finfo(dtype).eps) ** _TOLERANCE_POWER


@stored_as("x loss gradient")
class Point(NamedTuple):
    x: Array
    loss: Array  # with the penalty
    gradient: Array  # of the loss and L2


@dataclasses.dataclass(frozen=True)
class _BoundKernel:
    """A kernel of the leaves of a `FlatLoss`. JAX dispatches a flat list far faster than a pytree of Python classes."""

    kernel: Kernel
    structure: Any

    @property
    def __name__(self) -> str:
        return self.kernel.__name__

    def __call__(self, leaves: list[jax.Array], *arguments: PyTree) -> PyTree:
        with jax.default_matmul_precision("default" if tuning.is_on_cpu() else "highest"):
            return self.kernel(jax.tree.unflatten(self.structure, leaves).merge_leaves(), *arguments)


@dataclasses.dataclass(frozen=True, eq=False)
class FlatObjective:
    """The penalised loss of one `Dataset`, as a function of the parameter matrix."""

    xp: Namespace
    loss: FlatLoss
    penalty: FlatPenalty
    precision: np.dtype  # the coarsest dtype in which the loss is computed
    tolerance: float  # the fraction of the loss below which a reduction is negligible

    has_all_rows = True  # false if the table is a sample of a stream
    has_exact_hessian = False  # whether `evaluate` computes the Hessian of all rows too

    @classmethod
    def from_problem(
        cls, problem: Problem, params: PyTree, xp: Namespace, splits_outputs: bool = True
    ) -> "FlatObjective":
        summands: Any = problem.summands
        if xp is NUMPY:  # so that an array in a closure is not copied again for each call of a kernel
            summands = jax.tree.map(lambda leaf: jax.device_put(leaf) if np.size(leaf) > 1 else leaf, summands)
        leaf_types, structure = jax.tree.flatten(pytrees.get_shapes(params))
        loss = FlatLoss(
            summands,
            problem.dataset,
            structure,
            tuple(leaf_types),
            min(
                summands.microbatch_size or MAX_ROWS,
                tuning.choose_chunk_size(summands.activation_count),
                problem.dataset.batching.row_count,
            ),
            summands.is_linear and (splits_outputs or summands.output_count == 1),
            is_platform_known=xp is NUMPY,
        )

        def pack(tree: PyTree) -> Array:
            if tree is None:
                return None
            return loss.pack(
                jax.tree.map(lambda part, leaf: xp.broadcast_to(xp.asarray(part), leaf.shape), tree, params)
            )

        terms = problem.penalty
        penalty = FlatPenalty(
            **{name: pack(getattr(terms, name)) for name in ("l1", "l2", "lower", "upper", "center")},
            in_ball=None if terms.radius is None else pack(terms.in_ball) > 0,
            radius=None if terms.radius is None else xp.asarray(terms.radius, loss.dtype),
        )
        dtypes = loss.dtype, *(staged.coarsest_dtype for staged in find_staged(summands))
        precision = pytrees.find_coarsest(dtypes)
        return cls(xp, loss, penalty, precision, get_relative_tolerance(precision))

    @functools.cached_property
    def eps(self) -> float:
        return float(jax.dtypes.finfo(self.precision).eps)

    def with_loss(self, **changes: Any) -> "FlatObjective":
        return replace(self, loss=replace(self.loss, **changes))

    def with_penalty(self, penalty: FlatPenalty) -> "FlatObjective":
        """The copy shares the bound kernels, which do not depend on the penalty."""
        copy = replace(self, penalty=penalty)
        vars(copy).update(_functions=self._functions, host_loss=self.host_loss)
        return copy

    @property
    def size(self) -> int:
        return pytrees.count_elements(self.loss.leaf_types)

    def pack(self, params: PyTree) -> Array:
        return self.loss.pack(jax.tree.map(self.xp.asarray, params))

    def call_kernel(self, kernel: Kernel, *arguments: PyTree) -> PyTree:
        """kernel(loss, *arguments) on the table."""
        result = self.dispatch_kernel(kernel, *arguments)
        return result if self.xp is JAX else jax.tree.map(_to_numpy, result)

    def summarise_rows(self, function: Kernel) -> Array:
        """function(loss, xp), which compiles nothing unless the rows are sharded and the host may not read them."""
        return self.call_kernel(function) if self.loss.dataset.shard_count > 1 else function(self.loss, self.xp)

    def average_kernel(self, kernel: Kernel, *arguments: PyTree) -> PyTree:
        """Like `call_kernel`, for a kernel that is a mean over the rows, and on all rows of a stream."""
        part_count = min(2 ** (self.loss.dataset.data_bytes // _PART_BYTES).bit_length(), _MAX_PARTS)
        if part_count == 1 or self.host_loss is None or not self.host_loss.is_large:
            return self.call_kernel(kernel, *arguments)
        # XLA multiplies a matrix by a vector on one core. The parts depend on no core count, so neither does the sum.
        stride = np.int32((self.loss.selection or BlockSelection()).stride)
        selections = (BlockSelection(stride, np.int32(index), np.int32(part_count)) for index in range(part_count))
        parts = [replace(self.loss, selection=selection) for selection in selections]
        program = self._get_program(kernel, parts[0])
        results = program.map_in_threads([(jax.tree.leaves(part), *arguments) for part in parts])
        return sum_terms(jax.tree.map(_to_numpy, result) for result in results)

    def dispatch_kernel(self, kernel: Kernel, *arguments: PyTree) -> PyTree:
        """Like `call_kernel`, but it does not wait for the result."""
        if kernel not in self._functions:
            self._functions[kernel] = self._bind(kernel)
        return self._functions[kernel](*arguments)

    @functools.cached_property
    def _functions(self) -> dict[Kernel, Kernel]:
        return {}

    @functools.cached_property
    def host_loss(self) -> HostLoss | None:
        return HostLoss(self.loss) if self.xp is NUMPY and supports_host(self.loss) else None

    def _bind(self, kernel: Kernel) -> Kernel:
        if self.xp is JAX:
            return jax.jit(functools.partial(kernel, self.loss.merge_leaves()))  # so that it is traced once
        if self.host_loss is not None and (host_kernel := find_host_kernel(kernel, self.host_loss)):
            return functools.partial(host_kernel, self.host_loss)
        return functools.partial(self._get_program(kernel, self.loss).run, jax.tree.leaves(self.loss))

    def _get_program(self, kernel: Kernel, loss: FlatLoss) -> Program:
        leaves, structure = jax.tree.flatten(loss)
        table = loss.dataset
        work: float = (
            pytrees.count_elements(jax.tree.leaves(table))
            + table.batching.row_count * self.loss.summands.activation_count
        )
        work = math.inf if self.loss.summands.may_raise else work * math.sqrt(self.size)
        options = get_kernel_options(meshes.get_platform(leaves), work, table.matrix.is_sparse)
        return get_program(_BoundKernel(kernel, structure), leaves, options=options)

    def evaluate(self, x: Array) -> Point:
        return self.add_penalty(x, *self.average_kernel(kernels.compute_value_and_gradient, x))

    def evaluate_trial(self, x: Array) -> Point:
        """On the host, a loss that raises an error, as an ODE solver may far from the start, counts as NaN."""
        if self.xp is JAX or not any(staged.has_callback for staged in find_staged(self.loss.summands)):
            return self.evaluate(x)
        try:
            return self.evaluate(x)
        except (jax.errors.JaxRuntimeError, ValueError):  # JAX wraps a callback's error in one of these
            return Point(x, x.dtype.type(np.nan), np.nan * x)

    def evaluate_trials(self, points: Sequence[Array]) -> list[Point]:
        if self.xp is NUMPY:
            return [self.evaluate_trial(x) for x in points]
        stacked = jax.lax.map(self.evaluate, self.xp.stack(points))  # so that the loss is compiled once
        return [Point(*(field[index] for field in stacked)) for index in range(len(points))]

    def add_penalty(self, x: Array, value: Array, gradient: Array) -> Point:
        return Point(x, value + self.penalty.compute_value(x), self.penalty.add_l2_gradient(x, gradient))

    def compute_hessian_product(self, x: Array, vector: Array) -> Array:
        """Of the loss and L2."""
        return self.penalty.add_l2_gradient(vector, self.average_kernel(kernels.compute_hessian_product, x, vector))


def _to_numpy(array: jax.Array) -> Array:
    return np.asarray(array)[()]
