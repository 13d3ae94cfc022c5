"""Student's t distribution."""

import numpy as np
import numpy.typing as npt


def compute_t_quantile(level: float, degrees_of_freedom: npt.ArrayLike) -> np.ndarray:
    """The two-sided quantile, which is NaN unless `degrees_of_freedom` > 0."""
    from scipy import special  # imported on first use, because it adds 0.2 s to `import sgdjax`

    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, not {level}.")
    return -special.stdtrit(np.asarray(degrees_of_freedom, np.float64), (1 - level) / 2)


def compute_p_value(statistic: npt.ArrayLike, degrees_of_freedom: npt.ArrayLike) -> np.ndarray:
    """The two-sided tail probability of a t statistic."""
    from scipy import special

    return 2 * special.stdtr(np.asarray(degrees_of_freedom, np.float64), -np.abs(np.asarray(statistic, np.float64)))
