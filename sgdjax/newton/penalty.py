"""The penalties and constraints as arrays shaped like the solver's parameter matrix."""

from typing import NamedTuple

from sgdjax.newton.backend import Array, get_namespace

_BOUNDARY_ROUNDINGS = 16  # within which a point counts as on the surface of a ball


class FlatPenalty(NamedTuple):
    """Each field is None if its term is absent."""

    l1: Array
    l2: Array
    lower: Array
    upper: Array
    center: Array
    in_ball: Array
    radius: Array

    @property
    def is_smooth(self) -> bool:
        return self.l1 is None and self.lower is None and self.radius is None

    def compute_value(self, x: Array) -> Array:
        l1_value = 0 if self.l1 is None else (self.l1 * abs(x)).sum()
        return l1_value if self.l2 is None else l1_value + (self.l2 * x * x).sum() / 2

    def compute_l1_change(self, old: Array, new: Array) -> Array:
        """Without the cancellation of a difference of two sums."""
        return 0 if self.l1 is None else (self.l1 * (abs(new) - abs(old))).sum()

    def add_l2_gradient(self, x: Array, gradient: Array) -> Array:
        return gradient if self.l2 is None else gradient + self.l2 * x

    def compute_ball_offset(self, x: Array) -> Array:
        return get_namespace(x).where(self.in_ball, x - self.center, 0)

    def compute_ball_slack(self, x: Array) -> Array:
        """The distance from x to the surface of the ball, relative to its radius."""
        xp = get_namespace(x)
        slack = 1 - xp.norm(self.compute_ball_offset(x)) / self.radius
        return xp.where(slack <= _BOUNDARY_ROUNDINGS * xp.finfo(x.dtype).eps, 0, slack)

    def estimate_ball_multiplier(self, x: Array, gradient: Array, scale: Array) -> Array:
        """Fitted in scaled coordinates, so that no stiff parameter's rounding error decides it."""
        xp = get_namespace(x)
        normal = self.compute_ball_offset(x) / scale
        length = xp.norm(normal)
        multiplier = -xp.vdot(gradient / scale, normal / length) / length
        return xp.where(self.compute_ball_slack(x) == 0, xp.maximum(multiplier, 0), 0)

    def project(self, x: Array) -> Array:
        xp = get_namespace(x)
        if self.lower is not None:
            return xp.minimum(xp.maximum(x, self.lower), self.upper)
        if self.radius is None:
            return x
        offset = self.compute_ball_offset(x)
        factor = self.radius / xp.maximum(xp.norm(offset), self.radius)
        return xp.where(self.in_ball & (factor < 1), self.center + factor * offset, x)

    def compute_projected_gradient(self, x: Array, gradient: Array, scale: Array) -> Array:
        """The shortest subgradient, which is 0 at a minimiser. `gradient` is that of the loss and L2."""
        xp = get_namespace(x)
        if self.radius is not None:
            return gradient + self.estimate_ball_multiplier(x, gradient, scale) * self.compute_ball_offset(x)
        if self.l1 is not None:
            gradient = gradient + xp.where(x == 0, -xp.clip(gradient, -self.l1, self.l1), self.l1 * xp.sign(x))
        if self.lower is not None:
            gradient = xp.where(
                ((x <= self.lower) & (gradient > 0)) | ((x >= self.upper) & (gradient < 0)), 0, gradient
            )
        return gradient

    def find_penalised(self, x: Array) -> Array:
        """A mask of the parameters on which L1, L2 or the surface of the ball acts at x."""
        mask = get_namespace(x).zeros(x.shape, bool)
        for strengths in (self.l1, self.l2):
            if strengths is not None:
                mask = mask | (strengths > 0)
        return mask if self.radius is None else mask | (self.in_ball & (self.compute_ball_slack(x) == 0))

    def keep_unbounded(self, x: Array, direction: Array) -> Array:
        """`direction`, with 0 for each entry that a penalty or a constraint keeps from growing without limit."""
        xp = get_namespace(x)
        is_bounded = self.find_penalised(x)
        if self.radius is not None:
            is_bounded = is_bounded | self.in_ball
        if self.lower is not None:
            is_bounded = is_bounded | xp.isfinite(xp.where(direction > 0, self.upper, self.lower))
        return xp.where(is_bounded, 0, direction)
