"""The kernels that use the structure of a `Linear` model, whose Hessian is Xᵀ diag(second derivatives) X.

Each runs on a `FlatLoss` in `jax.numpy`, or on a `HostLoss` in NumPy.
"""

from collections.abc import Callable

from sgdjax.base.pytrees import PyTree
from sgdjax.newton import kernels
from sgdjax.newton.backend import Array, LinearMap, draw_uniform, get_namespace
from sgdjax.newton.kernels import FlatLoss, RowSample, compute_block_grams
from sgdjax.newton.linear_blocks import Block, HostBlock, HostLoss, average_blocks, sum_terms

Kernel = Callable[..., PyTree]
Loss = FlatLoss | HostLoss

_MAX_EXACT_OUTPUTS = 16  # with more, the diagonal of a row's Hessian in its outputs is estimated
_SAFE_DECADES = 40  # of a column's scale, within which its unscaled squares neither overflow nor underflow
_SHIFT_ROUNDINGS = 100  # relative to the curvature, below which a common shift of the outputs has no effect


def _compute_row_derivatives(block: Block, x: Array) -> tuple[Array, Array]:
    """For each row and output, its weight times the absolute second derivative, and times the squared slope."""
    xp = get_namespace(x)
    if len(x) == 1:
        _, slopes, curvatures = block.differentiate_at(x)
    elif len(x) <= _MAX_EXACT_OUTPUTS:
        z = block.predict(x)
        derivatives = xp.map(lambda unit: block.differentiate(z, xp.zeros_like(z) + unit[None]), xp.eye(len(x)))
        slopes = derivatives.slopes[0]
        curvatures = derivatives.products.diagonal(axis1=0, axis2=2)
    else:
        # Hutchinson's estimate s ⊙ H s for random signs s. It is exact for a sum over the outputs, and within a factor
        # of 2 above for a softmax.
        z = block.predict(x)
        _, slopes, curvatures = block.differentiate(z, xp.sign(draw_uniform(z, xp.int32(0))))
    return block.apply_weights(abs(curvatures)), block.apply_weights(slopes**2)


def compute_step_statistics(loss: Loss, x: Array, step: Array, sample: RowSample | None) -> tuple[Array, Array, Array]:
    """The Hessian and the gradients' second moment along `step`, and whether shifting all outputs has no effect."""
    xp = get_namespace(x)

    def compute_sums(block: Block) -> tuple[Array, ...]:
        curvatures, squares = _compute_row_derivatives(block, x)
        moves = xp.where((step != 0).any(), block.predict(step).astype(x.dtype) ** 2, 1)
        trace = curvatures.sum()
        shift_response = block.apply_weights(abs(block.differentiate_at(x).products)).sum() if len(x) > 1 else trace
        return (curvatures * moves).sum(), (squares * moves).sum(), shift_response, trace

    curvature, second_moment, shift_response, trace = average_blocks(loss, compute_sums, sample, is_dense=False)
    return curvature, second_moment, shift_response < _SHIFT_ROUNDINGS * xp.finfo(loss.summands.dtype).eps * trace


def compute_hessian(
    loss: Loss, x: Array, basis: Array, is_diagonal: Array, unit: Array, fisher_weight: Array, sample: RowSample | None
) -> tuple[Array, Array]:
    """The blocks of H + fisher_weight · (the second moment) in the basis, and the mean of (gradient / unit)²."""
    xp = get_namespace(x)

    def compute_terms(block: Block) -> tuple[Array, Array]:
        curvatures, squares = _compute_row_derivatives(block, x)
        weights = (curvatures + fisher_weight * squares).T
        if (
            isinstance(block, HostBlock)
            and is_diagonal
            and len(basis) == 1
            and abs(xp.log10(unit)).max() < _SAFE_DECADES
        ):
            # Scaling the sums, and not the columns, spares three copies of the block.
            factors = basis.diagonal(axis1=1, axis2=2)
            gram = factors.T * block.compute_gram(weights.T) * factors
            return gram[None], block.square_entries().pull_back(squares) / unit**2
        matrix = block.get_columns()

        def compute_output(pair: tuple[Array, Array]) -> Array:
            return compute_block_grams(xp.sqrt(pair[0])[:, None] * matrix, pair[1], is_diagonal)

        scaled = matrix / unit[:1]
        if isinstance(block, HostBlock) and is_diagonal and len(basis) == len(x) > x.shape[1]:
            # With more outputs than columns, one product with each row's outer product is faster than a Gram for each.
            factors = basis.diagonal(axis1=1, axis2=2) * unit[:1]
            grams = weights @ (scaled[:, :, None] * scaled[:, None]).reshape(len(scaled), -1)
            blocks = grams.reshape(basis.shape) * factors[:, :, None] * factors[:, None]
        else:
            blocks = xp.map(compute_output, (weights, basis.reshape(len(x), -1, *basis.shape[1:])))
        return blocks.reshape(basis.shape), squares.T @ scaled**2

    return average_blocks(loss, compute_terms, sample)


def compute_diagonals(loss: Loss, x: Array, unit: Array, fisher_weight: Array, sample: RowSample | None) -> Array:
    """Like `compute_hessian`, for the diagonal alone. It reads only the non-zeros of a sparse matrix."""
    xp = get_namespace(x)

    def compute_terms(block: Block) -> Array:
        curvatures, squares = _compute_row_derivatives(block, x)
        factors = xp.stack([curvatures + fisher_weight * squares, squares / unit**2])
        return xp.map(block.square_entries().pull_back, factors)

    return average_blocks(loss, compute_terms, sample, is_dense=not loss.summands.matrix.is_sparse)  # type: ignore[attr-defined]


def compute_subset_hessian(loss: Loss, x: Array, indices: Array, scale: Array) -> Array:
    """The scaled Hessian among these parameters of a dense model with one output."""
    xp = get_namespace(x)

    def compute_gram(block: Block) -> Array:
        roots = xp.sqrt(xp.nan_to_num(_compute_row_derivatives(block, x)[0], posinf=0))
        columns = (roots * block.get_columns(indices) / scale[0, indices][None]).T
        return columns @ columns.T

    return average_blocks(loss, compute_gram, None, is_dense=False)


def compute_signed_hessian(loss: Loss, x: Array, basis: Array) -> Array:
    """For one output: the Hessian with any negative curvature, in `basis` unless that is None."""

    def compute_gram(block: Block) -> Array:
        return block.compute_gram(block.apply_weights(block.differentiate_at(x).products), basis)

    return average_blocks(loss, compute_gram, None)


def compute_gradient_moment(loss: Loss, x: Array, basis: Array) -> Array:
    """Like `compute_signed_hessian`, for the second moment of the rows' gradients."""

    def compute_gram(block: Block) -> Array:
        return block.compute_gram(block.apply_weights(block.differentiate_at(x).slopes ** 2), basis)

    return average_blocks(loss, compute_gram, None)


def create_subset_product(loss: HostLoss, x: Array, indices: Array) -> LinearMap:
    """For one output: the product with the Hessian among these parameters, which reads only their columns."""
    blocks = [block.select_columns(indices) for block in loss.pass_blocks]
    curvatures = [block.apply_weights(block.differentiate_at(x).products) for block in loss.pass_blocks]
    return lambda vector: sum(
        block.pull_back(factors * block.predict(vector)) for block, factors in zip(blocks, curvatures, strict=True)
    )


def _compute_value_and_gradient(loss: HostLoss, x: Array) -> tuple[Array, Array]:
    def compute_terms(block: Block) -> tuple[Array, Array]:
        losses, slopes, _ = block.differentiate_at(x)
        return block.apply_weights(losses).sum(), block.pull_back(block.apply_weights(slopes))

    return sum_terms(map(compute_terms, loss.pass_blocks))


def _compute_hessian_product(loss: HostLoss, x: Array, vector: Array) -> Array:
    def multiply(block: Block) -> Array:
        direction = block.predict(vector)
        if len(x) == 1:
            products = block.differentiate_at(x).products * direction
        else:
            products = block.differentiate(block.predict(x), direction).products
        return block.pull_back(block.apply_weights(products))

    return sum_terms(map(multiply, loss.pass_blocks))


_HOST_PASSES: dict[Kernel, Kernel] = {
    kernels.compute_value_and_gradient: _compute_value_and_gradient,
    kernels.compute_hessian_product: _compute_hessian_product,
}
_SHARED_KERNELS = (
    compute_step_statistics,
    compute_hessian,
    compute_diagonals,
    compute_subset_hessian,
    compute_signed_hessian,
    compute_gradient_moment,
)


def find_host_kernel(kernel: Kernel, loss: HostLoss) -> Kernel | None:
    """The function of `loss` that replaces a compiled kernel, if there is one."""
    if kernel in _SHARED_KERNELS:
        return kernel
    return None if loss.is_large else _HOST_PASSES.get(kernel)
