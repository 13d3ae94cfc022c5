"""Accumulates the moments over a dataset or the blocks of a stream, and encodes cluster labels."""

from dataclasses import replace

import jax
import numpy as np
import numpy.typing as npt

from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree
from sgdjax.base.values import StaticArgument
from sgdjax.data import frames
from sgdjax.inference.covariance import DataMoments
from sgdjax.inference.moments import Moments, ObjectiveAtPoint, compute_cluster_sums
from sgdjax.inference.report import Errors
from sgdjax.newton.backend import Array
from sgdjax.newton.stream_objective import BlockReader

TOO_FEW_CLUSTERS_MESSAGE = "clusters has only one label among the rows of weight above 0; at least 2 are required."


def compute_nearby_derivatives(
    point: ObjectiveAtPoint, reader: BlockReader | None, sums: DataMoments, *steps: Array
) -> tuple[Array, Array]:
    """`ObjectiveAtPoint.compute_nearby_derivatives` over all rows."""
    if reader is None:
        return point.with_conditioning(sums.spectrum).compute_nearby_derivatives(sums.basis, *steps)
    return reader.average(
        point.objective, lambda part, _: replace(point, objective=part).compute_nearby_derivatives(sums.basis, *steps)
    )


def compute_sums(
    point: ObjectiveAtPoint, reader: BlockReader | None, errors: Errors, codes: np.ndarray | None
) -> DataMoments:
    spectrum, basis = point.compute_eigenbasis()
    needs_moment = errors is Errors.ROBUST and codes is None

    def sum_clusters(block_point: ObjectiveAtPoint, first_row: int, row_count: int) -> Array:
        if codes is None:
            return None
        if len(codes) < first_row + row_count:
            raise ValueError(f"clusters has {len(codes):,} labels, but the data has more rows.")
        labels = codes[first_row : first_row + row_count]
        cluster_count = StaticArgument(int(codes.max()) + 1)
        return block_point.objective.call_kernel(compute_cluster_sums, block_point.x, basis, labels, cluster_count)

    if reader is None:
        row_count = int(point.objective.loss.dataset.batching.real_count)
        moments = point.with_conditioning(spectrum).compute_moments(basis, needs_moment)
        cluster_sums = sum_clusters(point, 0, row_count)
    else:
        # Each block's weights are normalised to a mean of 1, so its results are rescaled before they are summed.
        total = None
        for objective, block in reader.read_pass(point.objective):
            block_point = replace(point, objective=objective)
            weight = reader.blocks.get_weight(block)
            results = (
                block_point.compute_moments(basis, needs_moment),
                sum_clusters(block_point, block.first_row, block.row_count),
            )
            term = _rescale_sums(jax.tree.map(np.float64, results), weight, block.row_count)
            total = term if total is None else jax.tree.map(np.add, total, term)
        assert total is not None
        row_count = reader.row_count
        total = _rescale_sums(total, 1 / reader.weight_sum, 1 / reader.row_count)
        moments, cluster_sums = jax.tree.map(lambda leaf: leaf.astype(point.x.dtype), total)
    if codes is not None and len(codes) != row_count:
        raise ValueError(f"clusters has {len(codes):,} labels, but the data has {row_count:,} rows.")
    return DataMoments(spectrum, basis, moments, cluster_sums, row_count, errors, is_in_memory=reader is None)


def _rescale_sums(results: tuple[Moments, Array], weight: float, row_count: float) -> tuple[Moments, Array]:
    """Converts means with normalised weights to sums with the original weights. Reciprocal arguments invert that."""
    moments, cluster_sums = results
    factors = Moments(weight, weight, weight, weight**2 / row_count, row_count)
    scaled = Moments(*(moment * factor for moment, factor in zip(moments, factors, strict=True)))
    return scaled, None if cluster_sums is None else cluster_sums * (weight / row_count)


def encode_clusters(clusters: npt.ArrayLike, data: PyTree) -> np.ndarray:
    """Returns the index of each row's cluster."""
    if pytrees.is_traced(clusters):
        raise TypeError("clusters fixes the number of clusters, so it cannot be traced. Close over a NumPy array.")
    frames.check_alignment(data=data, clusters=clusters)
    # NumPy would convert a list of strings and NaN to strings.
    labels = np.asarray(clusters, object if isinstance(clusters, list | tuple) else None)
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if labels.ndim != 1:
        raise ValueError(f"clusters must hold one label for each row, but has shape {labels.shape}.")
    if labels.dtype == object:
        label_to_index: dict[object, int] = {}
        codes = np.array([label_to_index.setdefault(label, len(label_to_index)) for label in labels])
        unique_labels = np.fromiter(label_to_index, object)
    else:
        unique_labels, codes = np.unique(labels, return_inverse=True)
    is_missing = np.array([_is_missing(label) for label in unique_labels], bool)[codes]
    if np.ma.is_masked(clusters):
        is_missing |= np.ravel(np.ma.getmaskarray(clusters))  # type: ignore[arg-type]
    if is_missing.any():
        raise ValueError(
            f"clusters has a missing label at row {is_missing.argmax()}. Drop such rows, or give each its own label."
        )
    if not codes.any():
        raise ValueError(TOO_FEW_CLUSTERS_MESSAGE)
    return codes.astype(np.int32)


def _is_missing(label: object) -> bool:
    """NaN and NaT differ from themselves, and a comparison with pandas' NA gives NA."""
    is_equal = label == label
    return label is None or not isinstance(is_equal, bool | np.bool_) or not is_equal
