"""Uniform distributions."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Self

import jax.numpy as jnp
from jax import Array, lax

from divax._src.core.constraints import REAL
from divax._src.core.layout import Shape
from divax._src.core.problems import Problem
from divax._src.families.base import Family, Parameter
from divax._src.families.noise import open_uniform
from divax._src.families.points import Chart, Point
from divax._src.families.renyi_orders import finite_order
from divax._src.families.scales import log_times
from divax._src.numerics.double_word import two_sum
from divax._src.numerics.ratio import (
    divide,
    is_positive,
    log_quotient,
)


class Uniform(Family):
    """Independent uniform distributions. KL is `inf` unless Q's interval holds P's.

    Args:
        low: The lower ends.
        high: The upper ends, above `low`.

    Examples:
        >>> print(dx.kl_divergence(dx.Uniform(0.0, [1.0, 5.0]), dx.Uniform(0.0, 4.0), base=2))
        [ 2. inf]
    """

    low: Parameter = Parameter(replace(REAL, filler=0))
    high: Parameter = Parameter(REAL)
    reparameterized = True
    fixed_support = False
    _charts = (Chart.LINE,)

    def violations(self) -> Iterator[Problem]:
        yield from super().violations()
        yield Problem(~is_positive(self.high - self.low), "high must be above its low.")

    def to_real(self) -> dict[str, Array]:
        """The lower end, and in place of the upper one the logarithm of the width."""
        return {"low": self.low, "high": jnp.log(jnp.subtract(self.high, self.low))}

    @classmethod
    def from_real(cls, values: Mapping[str, Array]) -> Self:
        return cls(values["low"], values["low"] + jnp.exp(values["high"]))

    def _log_width_over(self, low: Array, high: Array) -> Array:
        """The logarithm of the width over that of another interval."""
        margins = (self.high - high) + (low - self.low)
        return log_quotient(self.high - self.low, high - low, margins)

    def _infinite_unless_within(self, q: Self) -> Array:
        return jnp.where((self.low < q.low) | (self.high > q.high), jnp.inf, 0)

    def _entropy(self) -> Array:
        width = two_sum(*lax.stop_gradient((self.high, -self.low)))
        # Near a width of 1, its rounding would show.
        return log_times(self.high - self.low, constant=1) + divide(width.lo, width.hi)

    def _cross_entropy(self, q: Self) -> Array:
        # The product lets an invalid row's NaN reach P too.
        return q._entropy() + self._infinite_unless_within(q)

    def _kl_divergence(self, q: Self) -> Array:
        return q._log_width_over(self.low, self.high) + self._infinite_unless_within(q)

    def _renyi_divergence(self, q: Self, alpha: Array) -> Array:
        """log(width(Q)/o) + log(width(P)/o) α/(1 - α) for the overlap o; from α = 1 up, KL."""
        below = alpha < 1
        low = jnp.where(below & (q.low > self.low), q.low, self.low)
        high = jnp.where(below & (q.high < self.high), q.high, self.high)
        apart = high <= low
        low = jnp.where(apart, self.low, low)
        high = jnp.where(apart, self.high, high)
        order = jnp.where(below, alpha, 0)
        value = q._log_width_over(low, high) + order / (1 - order) * self._log_width_over(low, high)
        infinite = jnp.where(below, jnp.where(apart, jnp.inf, 0), self._infinite_unless_within(q))
        return value + infinite

    def _renyi_entropy(self, alpha: Array) -> Array:
        return self._entropy() + 0 * finite_order(alpha)

    def _score(self, point: Point) -> Array:
        inside = (point.minus(self.low) >= 0) & (point.minus(self.high) <= 0)
        return jnp.where(inside, -self._entropy(), -jnp.inf)

    def _draw(self, key: Array, shape: Shape) -> tuple[Point, Array]:
        share = open_uniform(key, shape, self.low.dtype)
        return Point(self.low, (self.high - self.low) * share), -self._entropy()

    def _mode(self) -> Array:
        return self.low / 2 + self.high / 2
