"""The 18 least-squares problems of Moré, Garbow and Hillstrom (1981).

Sizes are the first in MINPACK's test driver, except for Watson (6), Chebyquad (8) and Brown almost-linear (10).
"""

import jax.numpy as jnp
import numpy as np
from jax.numpy import exp


def _parse_floats(text):
    return np.array(text.split(), float)


_BARD = _parse_floats(".14 .18 .22 .25 .29 .32 .35 .39 .37 .58 .73 .96 1.34 2.1 4.39")
_KOWALIK = _parse_floats(".1957 .1947 .1735 .16 .0844 .0627 .0456 .0342 .0323 .0235 .0246")
_KOWALIK_U = _parse_floats("4 2 1 .5 .25 .167 .125 .1 .0833 .0714 .0625")
_MEYER = _parse_floats("34780 28610 23650 19630 16370 13720 11540 9744 8261 7030 6005 5147 4427 3820 3307 2872")
_OSBORNE_1 = _parse_floats(
    ".844 .908 .932 .936 .925 .908 .881 .85 .818 .784 .751 .718 .685 .658 .628 .603 .58 .558 .538 .522 .506 .49 "
    ".478 .467 .457 .448 .438 .431 .424 .42 .414 .411 .406"
)
_OSBORNE_2 = _parse_floats(
    "1.366 1.191 1.112 1.013 .991 .885 .831 .847 .786 .725 .746 .679 .608 .655 .616 .606 .602 .626 .651 .724 .649 "
    ".649 .694 .644 .624 .661 .612 .558 .533 .495 .5 .423 .395 .375 .372 .391 .396 .405 .428 .429 .523 .562 .607 "
    ".653 .672 .708 .633 .668 .645 .632 .591 .559 .597 .625 .739 .71 .729 .72 .636 .581 .428 .292 .162 .098 .054"
)


def _arange_from_one(n):
    return jnp.arange(1.0, n + 1)


def compute_helical_valley_residuals(x):
    theta = jnp.arctan(x[1] / x[0]) / (2 * np.pi) + jnp.where(x[0] < 0, 0.5, 0)
    return jnp.stack([10 * (x[2] - 10 * theta), 10 * (jnp.hypot(x[0], x[1]) - 1), x[2]])


def compute_watson_residuals(x):
    t = _arange_from_one(29) / 29
    residuals = jnp.polyval(jnp.polyder(x[::-1]), t) - jnp.polyval(x[::-1], t) ** 2 - 1
    return jnp.append(residuals, jnp.stack([x[0], x[1] - x[0] ** 2 - 1]))


def compute_chebyquad_residuals(x):
    previous = 1.0
    current = 2 * x - 1
    means = []
    for degree in range(1, 9):
        means.append(current.mean() + (1 / (degree**2 - 1) if degree % 2 == 0 else 0))
        previous, current = current, 2 * (2 * x - 1) * current - previous
    return jnp.stack(means)


def compute_brown_dennis_residuals(x):
    t = _arange_from_one(20) / 5
    return (x[0] + t * x[1] - exp(t)) ** 2 + (x[2] + x[3] * jnp.sin(t) - jnp.cos(t)) ** 2


def compute_osborne_2_residuals(x):
    t = jnp.arange(65) / 10
    return _OSBORNE_2 - x[0] * exp(-t * x[4]) - sum(x[k] * exp(-((t - x[k + 7]) ** 2) * x[k + 4]) for k in (1, 2, 3))


# name: (residual function, x0, minimum sum of squares).
PROBLEMS = {
    "linear, full rank": (lambda x: jnp.pad(x, (0, 5)) - x.sum() / 5 - 1, [1] * 5, 5),
    "linear, rank 1": (lambda x: _arange_from_one(10) * (_arange_from_one(5) @ x) - 1, [1] * 5, 90 / 42),
    "linear, rank 1 with zeros": (
        lambda x: jnp.pad(_arange_from_one(8), 1) * (_arange_from_one(4)[1:] @ x[1:4]) - 1,
        [1] * 5,
        124 / 34,
    ),
    "Rosenbrock": (lambda x: jnp.stack([10 * (x[1] - x[0] ** 2), 1 - x[0]]), [-1.2, 1], 0),
    "helical valley": (compute_helical_valley_residuals, [-1, 0, 0], 0),
    "Powell singular": (
        lambda x: jnp.stack(
            [x[0] + 10 * x[1], 5**0.5 * (x[2] - x[3]), (x[1] - 2 * x[2]) ** 2, 10**0.5 * (x[0] - x[3]) ** 2]
        ),
        [3, -1, 0, 1],
        0,
    ),
    "Freudenstein and Roth": (
        lambda x: x[0] + x[1] * jnp.stack([(5 - x[1]) * x[1] - 2, (1 + x[1]) * x[1] - 14]) - np.array([13, 29]),
        [0.5, -2],
        48.9842,  # the local minimum that the paper's codes reach; the global one is 0
    ),
    "Bard": (
        lambda x: (
            _BARD
            - x[0]
            - _arange_from_one(15)
            / ((16 - _arange_from_one(15)) * x[1] + jnp.minimum(_arange_from_one(15), 16 - _arange_from_one(15)) * x[2])
        ),
        [1, 1, 1],
        8.21487e-3,
    ),
    "Kowalik and Osborne": (
        lambda x, u=_KOWALIK_U: _KOWALIK - x[0] * (u**2 + u * x[1]) / (u**2 + u * x[2] + x[3]),
        [0.25, 0.39, 0.415, 0.39],
        3.07505e-4,
    ),
    "Meyer": (lambda x: x[0] * exp(x[1] / (45 + 5 * _arange_from_one(16) + x[2])) - _MEYER, [0.02, 4000, 250], 87.9458),
    "Watson": (compute_watson_residuals, [0] * 6, 2.28767e-3),
    "Box": (
        lambda x, t=np.arange(1, 11) / 10: exp(-t * x[0]) - exp(-t * x[1]) - x[2] * (np.exp(-t) - np.exp(-10 * t)),
        [0, 10, 20],
        0,
    ),
    "Jennrich and Sampson": (
        lambda x: 2 + 2 * _arange_from_one(10) - exp(_arange_from_one(10) * x[0]) - exp(_arange_from_one(10) * x[1]),
        [0.3, 0.4],
        124.362,
    ),
    "Brown and Dennis": (compute_brown_dennis_residuals, [25, 5, -5, -1], 85822.2),
    "Chebyquad": (compute_chebyquad_residuals, np.arange(1, 9) / 9, 3.51687e-3),
    "Brown almost-linear": (lambda x: jnp.append(x[:-1] + x.sum() - 11, x.prod() - 1), [0.5] * 10, 0),
    "Osborne 1": (
        lambda x, t=np.arange(33) * 10.0: _OSBORNE_1 - x[0] - x[1] * exp(-t * x[3]) - x[2] * exp(-t * x[4]),
        [0.5, 1.5, -1, 0.01, 0.02],
        5.46489e-5,
    ),
    "Osborne 2": (compute_osborne_2_residuals, [1.3, 0.65, 0.65, 0.7, 0.6, 3, 5, 7, 2, 4.5, 5.5], 4.01377e-2),
}


def create_starts(x0):
    return [
        np.asarray(x0, float) * factor if np.any(x0) or factor == 1 else np.full(len(x0), float(factor))
        for factor in (1, 10, 100)
    ]
