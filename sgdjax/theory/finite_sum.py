"""An objective as a smooth function of one float64 vector, with the derivatives that the theory needs."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sgdjax._jax.compilation import run_compiled
from sgdjax._jax.tracing import use_full_precision
from sgdjax.base import pytrees
from sgdjax.base.pytrees import PyTree
from sgdjax.base.values import value
from sgdjax.data.batches import Batch, average_in_blocks
from sgdjax.data.datasets import Dataset
from sgdjax.objectives.forms import Loss
from sgdjax.objectives.problem import Problem
from sgdjax.runs.data_loading import prepare_full_problem
from sgdjax.state import splitting

_MAX_BLOCK_ELEMENTS = 2**20
_MAX_POWER_ITERATIONS = 500
_DERIVATIVE_ORDER = 3  # `compute_second_moment` takes the Hessian of a function of gradients
MAX_DENSE_PARAMETERS = 512  # above this, no d x d matrix is formed


@value
class FiniteSum:
    """The mean Q of per-row losses Q_i, each including the L2 penalty. Constraints are ignored."""

    problem: Problem
    params: PyTree

    @property
    def row_count(self) -> int:
        return self.problem.dataset.batching.row_count

    @property
    def flat_params(self) -> np.ndarray:
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(self.params)])

    def unravel(self, x: jax.Array | np.ndarray) -> PyTree:
        return pytrees.unravel(x, self.params)

    def run_kernel(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Compiles and runs a function of this object and `arguments`, and returns NumPy results."""
        return jax.device_get(run_compiled(method, self, *arguments))

    def compute_loss_and_gradient(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        params = self.unravel(x)
        loss, gradient = self.problem.compute_loss_and_gradient(params, self.problem.dataset.get_full_batch())
        penalty = self.problem.penalty
        return loss + penalty.compute_value(params), pytrees.ravel(penalty.add_l2_gradient(params, gradient))

    def multiply_hessian(self, x: jax.Array, v: jax.Array) -> jax.Array:
        return jax.jvp(lambda x: self.compute_loss_and_gradient(x)[1], (x,), (v,))[1]

    def compute_hessian(self, x: jax.Array) -> jax.Array:
        return lax.map(lambda v: self.multiply_hessian(x, v), jnp.eye(len(x)), batch_size=64)

    def compute_row_gradient(self, x: jax.Array, row: PyTree) -> jax.Array:
        params = self.unravel(x)
        gradient = self.problem.compute_row_loss_and_gradient(params, row)[1]
        return pytrees.ravel(self.problem.penalty.add_l2_gradient(params, gradient))

    def multiply_row_hessian(self, x: jax.Array, row: PyTree, v: jax.Array) -> jax.Array:
        return jax.jvp(lambda x: self.compute_row_gradient(x, row), (x,), (v,))[1]

    def map_rows(self, function: Callable[[PyTree], Any], elements_per_row: int) -> Any:
        """Applies `function` to every row, in blocks. `elements_per_row` estimates the memory use of one call."""
        rows = self.problem.dataset.get_full_batch().rows
        return lax.map(function, rows, batch_size=min(self.row_count, max(1, _MAX_BLOCK_ELEMENTS // elements_per_row)))

    def average_rows(self, function: Callable[[PyTree], Any], elements_per_row: int) -> Any:
        def average_block(batch: Batch) -> PyTree:
            return jax.tree.map(batch.mean, jax.vmap(function)(batch.rows))

        block_size = max(1, _MAX_BLOCK_ELEMENTS // elements_per_row)
        return average_in_blocks(average_block, self.problem.dataset.get_full_batch(), block_size)

    def compute_variance(self, x: jax.Array) -> jax.Array:
        """Computes V(w) = mean |∇Q_i − ∇Q|²."""
        mean = self.compute_loss_and_gradient(x)[1]
        return self.average_rows(lambda row: jnp.sum((self.compute_row_gradient(x, row) - mean) ** 2), len(x))

    def compute_gradient_outer_product(self, x: jax.Array) -> jax.Array:
        def average_block(batch: Batch) -> jax.Array:
            gradients = jax.vmap(lambda row: self.compute_row_gradient(x, row))(batch.rows)
            return gradients.T @ (gradients * batch.get_weights(x.dtype)[:, None])

        return average_in_blocks(average_block, self.problem.dataset.get_full_batch())

    def compute_second_moment(self, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Computes mean |∇Q_i|², its gradient and its Hessian."""

        def compute_moment(x: jax.Array) -> jax.Array:
            return self.average_rows(lambda row: jnp.sum(self.compute_row_gradient(x, row) ** 2), 16 * len(x))

        def compute_hessian_column(v: jax.Array) -> jax.Array:
            return jax.jvp(jax.grad(compute_moment), (x,), (v,))[1]

        moment, gradient = jax.value_and_grad(compute_moment)(x)
        return moment, gradient, lax.map(compute_hessian_column, jnp.eye(len(x)), batch_size=16)

    def compute_row_curvatures(self, x: jax.Array, probe: jax.Array, shift: float = 0.0) -> tuple[jax.Array, jax.Array]:
        """Returns each spectral norm |∇²Q_i − shift · I| by power iteration from `probe`, and whether it converged."""

        def should_continue(carry: PyTree) -> jax.Array:
            iteration, _, _, has_converged = carry
            return (iteration < _MAX_POWER_ITERATIONS) & ~has_converged

        def compute_spectral_norm(row: PyTree) -> PyTree:
            def iterate(carry: PyTree) -> PyTree:
                iteration, v, previous_norm, _ = carry
                product = self.multiply_row_hessian(x, row, v) - shift * v
                norm = jnp.linalg.norm(product)
                return iteration + 1, product / jnp.where(norm > 0, norm, 1), norm, norm - previous_norm <= 1e-14 * norm

            return lax.while_loop(should_continue, iterate, (0, probe / jnp.linalg.norm(probe), 0.0, False))[2:]

        return self.map_rows(compute_spectral_norm, 4 * len(x))

    def compute_min_row_eigenvalue(self, x: jax.Array) -> jax.Array:
        """Computes the smallest eigenvalue of any ∇²Q_i."""

        def compute_eigenvalue(row: PyTree) -> jax.Array:
            return jnp.linalg.eigvalsh(jax.jacfwd(self.compute_row_gradient)(x, row))[0]

        return self.map_rows(compute_eigenvalue, 4 * len(x) ** 2).min()

    def compute_curvature_change(self, x: jax.Array, y: jax.Array, v: jax.Array) -> jax.Array:
        """Computes the relative difference between the products ∇²Q_i v at `x` and at `y`, in the 1-norm."""

        def compute_norms(row: PyTree) -> jax.Array:
            product_at_x = self.multiply_row_hessian(x, row, v)
            product_at_y = self.multiply_row_hessian(y, row, v)
            return jnp.stack([jnp.abs(product_at_x - product_at_y).sum(), jnp.abs(product_at_x).sum()])

        change, magnitude = self.average_rows(compute_norms, 2 * len(x))
        return jnp.where(change == 0, 0, change / magnitude)


@contextlib.contextmanager
def create_float64_sum(loss: Loss, params: PyTree, data: PyTree) -> Iterator[FiniteSum]:
    with use_full_precision((loss, params, data)):
        trained, layout = splitting.split_params(params)
        if any(map(jnp.iscomplexobj, jax.tree.leaves(trained))):
            raise TypeError("The theory needs real parameters. Store real and imaginary parts as separate leaves.")
        float64_params = layout.merge(jax.tree.map(lambda x: np.asarray(x, np.float64), trained))
        problem, (trained, _), _ = prepare_full_problem(loss, float64_params, data)
        if not isinstance(problem.source, Dataset) or not problem.summands.has_row_losses:
            raise ValueError("The theory needs a loss for each example and data in memory, not BatchLoss or a Stream.")
        if problem.penalty.l1 is not None or problem.penalty.custom is not None:
            raise ValueError(
                "This theory needs a smooth objective, and L1 or Prox is not. Pass the objective without it."
            )
        yield FiniteSum(problem.with_derivative_order(_DERIVATIVE_ORDER), trained)
