"""Dense and sparse storage for the X of a linear model. The cost of a sparse row is linear in its non-zeros."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from sgdjax._jax import jax_0_10, tuning
from sgdjax._jax.control import Carry, TransformContext
from sgdjax.base.pytrees import PyTree, index_leaves, take
from sgdjax.base.values import value
from sgdjax.data.arrays import to_device
from sgdjax.data.batches import expand_to_rank, map_rows
from sgdjax.data.rounding import SAMPLE_ROWS, ColumnRange

_CPU_CHUNK_SIZE = 8  # entries per loop iteration on the CPU
_ACCELERATOR_CHUNK = 2**22  # the maximum number of entries per loop iteration on an accelerator
_UNROLLED_ROWS = 8
_CACHE_LINE_BYTES = 64
_PREFETCHED_ENTRIES = 64


@value
class DenseRows:
    """A dense X. It has no fields, because each example holds its own row."""

    is_sparse = False
    extra_row_bytes = 8  # for the row's index and weight

    def multiply(self, x: jax.Array, w: jax.Array) -> jax.Array:
        """x @ w."""
        return map_rows(lambda row: row.astype(w.dtype) @ w, x)

    def multiply_transposed(self, x: jax.Array, factors: jax.Array, like: jax.Array) -> jax.Array:
        """x.T @ factors."""
        if len(factors) == 1:
            return expand_to_rank(x[0].astype(factors.dtype), like.ndim) * factors
        return jnp.tensordot(factors, x.astype(factors.dtype), (0, 0)).T

    def get_values(self, x: jax.Array) -> jax.Array:
        return x

    def count_columns(self, row: jax.ShapeDtypeStruct) -> int:
        return row.shape[0]

    def square_entries(self, x: jax.Array, dtype: DTypeLike) -> tuple["DenseRows", jax.Array]:
        return self, x.astype(dtype) ** 2

    def densify(self, x: jax.Array) -> jax.Array:
        return x

    def to_host(self, x: np.ndarray) -> np.ndarray:
        return x

    def prefetch(self, rows: PyTree) -> PyTree:
        return rows


@value
class Chunk:
    """A fixed number of entries of a batch's rows. Padding lanes hold the value 0 and a valid column index."""

    rows: jax.Array  # the batch index of each entry's row, or a single index for all entries
    columns: jax.Array
    values: jax.Array

    def gather_by_row(self, row_values: jax.Array) -> jax.Array:
        """Gathers the element of `row_values` for each entry's row."""
        return index_leaves(row_values, self.rows[0])[None] if len(self.rows) == 1 else take(row_values, self.rows)

    def scale_values(self, factors: jax.Array) -> jax.Array:
        """Multiplies each value by its row's `factors`."""
        return expand_to_rank(self.values.astype(factors.dtype), factors.ndim) * self.gather_by_row(factors)


@value
class SparseRows:
    """The non-zeros in CSR order. A row is represented by its span (start, end), so it is gathered like dense data."""

    values: jax.Array
    columns: jax.Array
    width: int
    max_row_length: int
    is_sparse = True
    extra_row_bytes = 512  # the cache footprint of a row, excluding its span

    def fold(
        self,
        spans: jax.Array,
        body: Callable[[Carry, Chunk], Carry],
        carry: Carry,
        context: TransformContext = TransformContext(),
    ) -> Carry:
        """Folds `body(carry, chunk)` over the entries of the rows in `spans`, one row at a time.

        The result is differentiable only if `context` is differentiated.
        """
        if not tuning.is_on_cpu():

            def scan_row(carry: Carry, row: jax.Array) -> tuple[Carry, None]:
                return self._fold_vectorized(index_leaves(spans, row)[None], body, carry, context, row), None

            return lax.scan(scan_row, carry, jnp.arange(len(spans), dtype=jnp.int32), unroll=_UNROLLED_ROWS)[0]

        def fold_row(row: jax.Array, carry: Carry) -> Carry:
            start, end = index_leaves(spans, row)

            def fold_chunk(state: tuple[jax.Array, Carry]) -> tuple[jax.Array, Carry]:
                offset, carry = state

                def slice_entries(entries: jax.Array) -> jax.Array:
                    return lax.dynamic_slice_in_dim(entries, offset, _CPU_CHUNK_SIZE, allow_negative_indices=False)

                is_real = offset + jnp.arange(_CPU_CHUNK_SIZE, dtype=jnp.int32) < end
                next_offset = offset + _CPU_CHUNK_SIZE
                chunk = Chunk(row[None], slice_entries(self.columns), jnp.where(is_real, slice_entries(self.values), 0))
                return next_offset, body(carry, chunk)

            max_chunk_count = -(-self.max_row_length // _CPU_CHUNK_SIZE)
            return context.run_loop(lambda state: state[0] < end, fold_chunk, (start, carry), max_chunk_count)[1]

        if len(spans) == 1:
            return fold_row(jnp.int32(0), carry)
        return context.run_steps(jnp.int32(0), jnp.int32(len(spans)), fold_row, carry, len(spans))

    def fold_in_any_order(self, spans: jax.Array, body: Callable[[Carry, Chunk], Carry], carry: Carry) -> Carry:
        """Like `fold`, but a chunk may mix rows."""
        return (self.fold if tuning.is_on_cpu() else self._fold_vectorized)(spans, body, carry, TransformContext())

    def _fold_vectorized(
        self,
        spans: jax.Array,
        body: Callable[[Carry, Chunk], Carry],
        carry: Carry,
        context: TransformContext,
        first_row: ArrayLike = 0,
    ) -> Carry:
        """Folds over a single chunk of all entries, unless there may be more than `_ACCELERATOR_CHUNK`.

        On an accelerator, a loop with a data-dependent trip count synchronises with the host at each iteration.
        Row indices start at `first_row`.
        """
        ends = lax.associative_scan(jnp.add, spans[:, 1] - spans[:, 0])
        max_entries = len(spans) * self.max_row_length
        chunk_size = min(max_entries, _ACCELERATOR_CHUNK)

        def fold_chunk(state: tuple[ArrayLike, Carry]) -> tuple[ArrayLike, Carry]:
            lanes = state[0] + jnp.arange(chunk_size, dtype=jnp.int32)
            rows = jnp.searchsorted(ends[:-1], lanes, "right", method="scan_unrolled") if len(spans) > 1 else 0 * ends
            is_real = lanes < ends[-1]
            # Padding lanes use different columns, so that their scatter-adds do not contend.
            indices = jnp.where(is_real, take(spans[:, 1] - ends, rows) + lanes, lanes % len(self.values))
            chunk = Chunk(
                rows + first_row, take(self.columns, indices), jnp.where(is_real, take(self.values, indices), 0)
            )
            return state[0] + chunk_size, body(state[1], chunk)

        initial_state = jnp.int32(0), carry
        if chunk_size == max_entries:
            return fold_chunk(initial_state)[1]
        return context.run_loop(
            lambda state: state[0] < ends[-1], fold_chunk, initial_state, -(-max_entries // chunk_size)
        )[1]

    def multiply(self, spans: jax.Array, w: jax.Array) -> jax.Array:
        """X[rows] @ w."""
        return _multiply_sparse(self, spans, w)

    def multiply_transposed(self, spans: jax.Array, factors: jax.Array, like: jax.Array) -> jax.Array:
        """X[rows].T @ factors."""
        return self.add_transposed(spans, factors.astype(like.dtype), jnp.zeros_like(like))

    def pad_to_power_of_two(self) -> "SparseRows":
        """Pads the entries, so that matrices with similar numbers of non-zeros share compiled programs."""

        def round_up(count: int) -> int:
            return 1 << (count - 1).bit_length()

        def pad_array(array: jax.Array) -> jax.Array:
            return jax.device_put(np.pad(array, (0, round_up(len(array)) - len(array))))

        return SparseRows(pad_array(self.values), pad_array(self.columns), self.width, round_up(self.max_row_length))

    def get_values(self, spans: jax.Array) -> jax.Array:
        """Returns the stored values of all rows."""
        return self.values

    def count_columns(self, spans: jax.ShapeDtypeStruct) -> int:
        return self.width

    def square_entries(self, spans: jax.Array, dtype: DTypeLike) -> tuple["SparseRows", jax.Array]:
        """Returns the elementwise square of the matrix, and the unchanged `spans`."""
        return replace(self, values=self.values**2), spans

    def add_transposed(self, spans: jax.Array, factors: jax.Array, total: jax.Array) -> jax.Array:
        """total + X[rows].T @ factors."""
        return _add_transposed(self, spans, factors, total)

    def to_padded_rows(self, spans: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns columns and values of shape (rows, max_row_length). Unlike `fold`, JAX can transpose this."""
        indices = spans[:, :1] + jnp.arange(self.max_row_length, dtype=jnp.int32)[None]
        columns = self.columns.at[indices].get(mode="clip")
        values = jnp.where(indices < spans[:, 1:], self.values.at[indices].get(mode="clip"), 0)
        return columns, values

    def densify(self, spans: jax.Array) -> jax.Array:
        """Returns the rows as a dense array. Intended for few rows and few columns."""

        def add_chunk(flat: jax.Array, chunk: Chunk) -> jax.Array:
            return jax_0_10.add_at(flat, chunk.rows * self.width + chunk.columns, chunk.values)

        flat = self.fold_in_any_order(spans, add_chunk, jnp.zeros(len(spans) * self.width, self.values.dtype))
        return flat.reshape(len(spans), self.width)

    def to_host(self, spans: np.ndarray) -> Any:
        """Returns a SciPy view of the matrix, given the spans of all its rows."""
        from scipy import sparse

        entries = (np.asarray(array)[: spans[-1, 1]] for array in (self.values, self.columns))
        return sparse.csr_array((*entries, np.append(spans[:, 0], spans[-1, 1])), (len(spans), self.width))

    def prefetch(self, rows: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        """Reads the start of each row and returns `rows`. The reads are independent, so their cache misses overlap."""
        spans = rows[0]
        flat_spans = spans.reshape(-1, 2)

        def read_cache_lines(entries: jax.Array) -> jax.Array:
            offsets = np.arange(0, _PREFETCHED_ENTRIES, _CACHE_LINE_BYTES // entries.dtype.itemsize, dtype=np.int32)
            return take(entries, jnp.minimum(flat_spans[:, :1] + offsets[None], flat_spans[:, 1:]))

        # Always false, but the data dependence keeps XLA from eliminating the reads.
        always_false = jnp.min(read_cache_lines(self.columns)) + jnp.any(read_cache_lines(self.values) > 0) < 0
        return spans + always_false.astype(jnp.int32), *rows[1:]


@jax.custom_jvp
def _multiply_sparse(entries: SparseRows, spans: jax.Array, w: jax.Array) -> jax.Array:
    def add_chunk(products: jax.Array, chunk: Chunk) -> jax.Array:
        terms = expand_to_rank(chunk.values.astype(w.dtype), w.ndim) * take(w, chunk.columns)
        return jax_0_10.add_at(products, chunk.rows, terms.sum(0, keepdims=True) if len(chunk.rows) == 1 else terms)

    return entries.fold_in_any_order(spans, add_chunk, jnp.zeros((len(spans), *w.shape[1:]), w.dtype))


@_multiply_sparse.defjvp
def _multiply_sparse_jvp(primals: tuple, tangents: tuple) -> tuple:
    # The primal output also avoids the loop, because a second derivative may not use this rule.
    columns, values = primals[0].to_padded_rows(primals[1])

    def multiply_padded(w: jax.Array) -> jax.Array:
        return jnp.sum(expand_to_rank(values.astype(w.dtype), w.ndim + 1) * w[columns], 1)

    return multiply_padded(primals[2]), multiply_padded(tangents[2])


@jax.custom_jvp
def _add_transposed(entries: SparseRows, spans: jax.Array, factors: jax.Array, total: jax.Array) -> jax.Array:
    def add_chunk(total: jax.Array, chunk: Chunk) -> jax.Array:
        return jax_0_10.add_at(total, chunk.columns, chunk.scale_values(factors))

    return entries.fold_in_any_order(spans, add_chunk, total)


@_add_transposed.defjvp
def _add_transposed_jvp(primals: tuple, tangents: tuple) -> tuple:
    columns, values = primals[0].to_padded_rows(primals[1])

    def scale_values(factors: jax.Array) -> jax.Array:
        return expand_to_rank(values.astype(factors.dtype), factors.ndim + 1) * factors[:, None]

    return tuple(total.at[columns].add(scale_values(factors)) for factors, total in (primals[2:], tangents[2:]))


def _check_full_columns(csr: Any, stored_values: np.ndarray) -> None:
    """Checks the columns stored in every probed row. A column that contains a zero cannot lose its variation."""
    dtype = jax.dtypes.canonicalize_dtype(stored_values.dtype)
    row_count = csr.shape[0]
    if dtype == stored_values.dtype or not row_count:
        return
    probed_rows = np.linspace(0, row_count - 1, min(row_count, 32), dtype=int)
    row_columns = (csr.indices[csr.indptr[row] : csr.indptr[row + 1]] for row in probed_rows)
    common_columns = functools.reduce(np.intersect1d, row_columns)
    sample = (
        csr[:: max(1, row_count // SAMPLE_ROWS)][:, common_columns].toarray()
        if len(common_columns)
        else np.zeros((1, 0))
    )
    for column in common_columns[ColumnRange.from_array(sample, dtype).is_coarse()]:
        ColumnRange.from_array(csr[:, [column]].toarray()[:, 0], dtype).check("X", column)


def load_sparse(matrix: Any) -> tuple[SparseRows, np.ndarray]:
    """Returns the entries and row spans of a scipy.sparse matrix, without modifying it."""
    if matrix.ndim != 2:
        raise ValueError(f"X must be a matrix with one row for each example, but it has shape {matrix.shape}.")
    if max(matrix.nnz, matrix.shape[1]) > 2**31 - 2**16:
        raise ValueError("X has over 2^31 non-zeros or columns, which is past the limit. Fit it in parts.")
    csr = matrix.tocsr()
    if not csr.has_canonical_format:
        csr = csr.copy()
        csr.sum_duplicates()
    stored_values = csr.data[: csr.nnz] if csr.dtype.kind == "f" else csr.data[: csr.nnz].astype(float)
    has_finite_sum = np.isfinite(np.einsum("i->", stored_values))
    if not has_finite_sum and len(nonfinite_indices := np.flatnonzero(~np.isfinite(stored_values))):
        row = np.searchsorted(csr.indptr, nonfinite_indices[0], side="right") - 1
        raise ValueError(
            f"X holds NaN or infinity at row {row}, column {csr.indices[nonfinite_indices[0]]}. Drop or replace it."
        )
    _check_full_columns(csr, stored_values)
    values = to_device("The list of X's non-zeros", stored_values, padding=_CPU_CHUNK_SIZE, check_columns=False)
    columns = to_device("X's columns", csr.indices[: csr.nnz].astype(np.int32, copy=False), padding=_CPU_CHUNK_SIZE)
    spans = np.stack([csr.indptr[:-1], csr.indptr[1:]], axis=1).astype(np.int32)
    return SparseRows(values, columns, csr.shape[1], max(int(np.diff(csr.indptr).max(initial=0)), 1)), spans
