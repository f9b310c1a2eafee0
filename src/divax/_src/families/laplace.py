"""Laplace distributions. The distance between the centres is u of P's scales, and v of Q's.

A divergence is that of two exponentials with those scales, plus a term for the distance.
"""

import math
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from divax._src.core.constraints import POSITIVE, REAL
from divax._src.core.layout import Shape
from divax._src.families.base import Family, Parameter, cross_entropy_from
from divax._src.families.points import Chart, Point
from divax._src.families.renyi_orders import (
    exponential_renyi_entropy,
    finite_order,
)
from divax._src.families.scales import log_times, scale_kl, scale_renyi
from divax._src.numerics.ratio import (
    divide,
    log_quotient,
    quotient,
    relative_excess,
    saturate,
)
from divax._src.numerics.series import decay, exp_remainder, log1p_excess


def _mean_decay(x: Array) -> tuple[Array, Array]:
    """E(x) = (1 - e^-x)/x and 1 - E(x), each to full relative precision, for `x >= 0`."""
    near = x < 1
    small = jnp.where(near, x, 0)
    large = jnp.where(near, 1, x)
    shortfall = small * exp_remainder(-small, 1)
    mean = quotient(decay(large)[1], large)
    return jnp.where(near, 1 - shortfall, mean), jnp.where(near, shortfall, 1 - mean)


class Laplace(Family):
    """Independent Laplace distributions, with density exp(-|x - loc| / scale) / (2 scale).

    Args:
        loc: The centres.
        scale: Positive. Broadcasts against `loc`.

    Examples:
        >>> print(f"{dx.kl_divergence(dx.Laplace(1.0, 1.0), dx.Laplace(0.0, 1.0)):.4f}")
        0.3679
    """

    loc: Parameter = Parameter(REAL)
    scale: Parameter = Parameter(POSITIVE)
    reparameterized = True
    _charts = (Chart.LINE,)

    def _distances(self, q: Self) -> tuple[Array, Array]:
        shift = self.loc - q.loc
        distance = jnp.where(shift < 0, -shift, shift)
        return divide(distance, self.scale), divide(distance, q.scale)

    def _entropy(self) -> Array:
        return log_times(self.scale, constant=2 * math.e)

    def _cross_entropy(self, q: Self) -> Array:
        """log(2 scale(Q)) + v + (v/u) e^-u."""
        u, v = self._distances(q)
        ratio = divide(self.scale, q.scale)
        # Both terms are linear in u, with opposite signs. For small u that is cancelled on paper.
        mean = jnp.where(u < 1, ratio + v * _mean_decay(u)[1], v + ratio * decay(u)[0])
        return cross_entropy_from(
            log_times(q.scale, constant=2) + mean, self._entropy(), self._kl_divergence(q)
        )

    def _kl_divergence(self, q: Self) -> Array:
        u, v = self._distances(q)
        return scale_kl(self.scale, q.scale) + v * _mean_decay(u)[1]

    def _renyi_divergence(self, q: Self, alpha: Array) -> Array:
        """The distance multiplies ∫ p^α q^(1-α) by e^-m (1 + m E(M - m)).

        Here m is the lesser of α u and -β v, and M is the greater.
        """
        scales = self.scale, q.scale
        spread = scale_renyi(log_quotient(*scales), alpha, relative_excess(*scales))
        u, v = (jnp.where(spread == jnp.inf, 0, x) for x in self._distances(q))
        alpha = finite_order(alpha)
        first = alpha * q.scale < (1 - alpha) * self.scale
        a = saturate(alpha * u)
        c = saturate((1 - alpha) * v)
        mean, shortfall = _mean_decay(saturate(jnp.where(first, c - a, a - c)))
        lead = jnp.where(first, a / jnp.where(first, 1 - alpha, 1), v)  # -m/β
        return spread + lead * (shortfall - mean * log1p_excess(jnp.where(first, a, c) * mean))

    def _renyi_entropy(self, alpha: Array) -> Array:
        return exponential_renyi_entropy(alpha) + log_times(self.scale, constant=2)

    def _standard_score(self, z: Array) -> Array:
        return -abs(z) - log_times(self.scale, constant=2)

    def _score(self, point: Point) -> Array:
        shift = point.minus(self.loc)
        value = self._standard_score(divide(shift, self.scale))
        return jnp.where(jnp.isinf(shift), -jnp.inf, value)

    def _draw(self, key: Array, shape: Shape) -> tuple[Point, Array]:
        z = jax.random.laplace(key, shape, self.loc.dtype)
        return Point(self.loc, self.scale * z), self._standard_score(z)

    def _mode(self) -> Array:
        return self.loc
