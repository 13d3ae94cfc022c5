"""With very many rows, the solver first works on growing samples of them (Byrd, Chin, Nocedal and Wu, 2012).

A sample is left once the Newton decrement is within its sampling error. The verdict always rests on all rows.
"""

import math
from typing import NamedTuple

from sgdjax.base.values import stored_as
from sgdjax.newton.backend import Array
from sgdjax.newton.objective import FlatObjective

GROWTH_FACTOR = 8
_MIN_ROWS, _MIN_ROWS_PER_PARAMETER = 2**19, 2000  # of data that is worth sampling
_FIRST_ROWS = 2**14
_FIRST_ROWS_PER_PARAMETER = 100


@stored_as("stride passes start_loss")
class Subsample(NamedTuple):
    stride: Array  # the sample is one block of rows in so many
    passes: Array  # spent on earlier samples
    start_loss: Array  # on the first sample


def choose_first_stride(objective: FlatObjective) -> int:
    """1 if the problem is solved on all rows from the start."""
    rows = objective.loss.dataset.batching.row_count
    size = objective.size
    if objective.loss.summands.is_nonsmooth or rows < max(_MIN_ROWS, _MIN_ROWS_PER_PARAMETER * size):
        return 1
    return GROWTH_FACTOR ** int(math.log(rows / max(_FIRST_ROWS, _FIRST_ROWS_PER_PARAMETER * size), GROWTH_FACTOR))


def estimate_sampling_error(objective: FlatObjective, variation: Array, loss: Array, stride: Array) -> Array:
    """About twice the excess loss of the sample's minimiser."""
    variation = objective.xp.where(variation > 0, variation, 2 * abs(loss))
    return objective.size / objective.loss.dataset.batching.row_count * variation * stride.astype(loss.dtype)
