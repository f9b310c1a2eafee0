"""Gumbel distributions, with r = scale(P)/scale(Q) and z = (loc(P) - loc(Q))/scale(Q).

With Euler's γ, g = log Γ(r) + γ (r - 1) and w = log Γ(1 + r) - z, KL is g + (e^w - 1 - w). Neither
term is negative, and g is the KL between the gamma distributions of concentrations 1 and r.
"""

import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from divax._src.core.constraints import POSITIVE, REAL
from divax._src.core.layout import Shape
from divax._src.families import gamma
from divax._src.families.base import Family, Parameter, cross_entropy_from
from divax._src.families.points import Chart, Point
from divax._src.families.renyi_orders import off_zero
from divax._src.families.scales import exp_excess, log_times
from divax._src.numerics.ratio import (
    divide,
    log_quotient,
    relative_excess,
)
from divax._src.numerics.series import in_range_of_exp


def _log_gamma_gap(x: Array, lost: Array | None = None) -> Array:
    """log Γ(x) + γ (x - 1), where rounding has taken `lost` from x - 1."""
    one = jnp.ones((1,) * x.ndim, x.dtype)
    return gamma.kl(one, one, x, one, *(() if lost is None else (lost, 0 * one)))


class Gumbel(Family):
    """Independent Gumbel distributions of maxima, with the cdf exp(-exp(-(x - loc) / scale)).

    Rényi's divergence has no closed form here.

    Args:
        loc: The modes.
        scale: Positive. Broadcasts against `loc`.

    Examples:
        >>> print(f"{dx.kl_divergence(dx.Gumbel(1.0, 1.0), dx.Gumbel(0.0, 1.0)):.4f}")
        0.3679
    """

    loc: Parameter = Parameter(REAL)
    scale: Parameter = Parameter(POSITIVE)
    reparameterized = True
    _charts = (Chart.LINE,)

    def _entropy(self) -> Array:
        return log_times(self.scale, constant=math.exp(1 + np.euler_gamma))

    def _cross_entropy(self, q: Self) -> Array:
        """log scale(Q) + z + γ r + e^w."""
        r = divide(self.scale, q.scale)
        z = divide(self.loc - q.loc, q.scale)
        w, infinite = in_range_of_exp(_log_gamma_gap(1 + r) - np.euler_gamma * r - z)
        direct = log_times(q.scale, constant=1) + z + np.euler_gamma * r + jnp.exp(w) + infinite
        return cross_entropy_from(direct, self._entropy(), self._kl_divergence(q))

    def _kl_divergence(self, q: Self) -> Array:
        r = divide(self.scale, q.scale)
        z = divide(self.loc - q.loc, q.scale)
        excess = relative_excess(self.scale, q.scale)
        lost = lax.stop_gradient(jnp.where(abs(excess) < 0.5, excess - (r - 1), 0))
        g = _log_gamma_gap(r, lost)
        w = g - np.euler_gamma * excess + log_quotient(self.scale, q.scale) - z
        w, infinite = in_range_of_exp(w)
        return g + exp_excess(w, factor=1) + infinite

    def _renyi_entropy(self, alpha: Array) -> Array:
        """log scale + (α log α - log Γ(α))/β, which is H less a KL of gammas over β."""
        order, infinite = off_zero(alpha)
        one = jnp.ones_like(alpha)
        eps = float(jnp.finfo(alpha.dtype).eps)
        # At α = 1 that term is 0. A small step gives its slope in α.
        other = jnp.where(order == 1, 1 + eps, order)
        weight = jnp.where(order == 1, (order - 1) / eps, 1) / (other - 1)
        return self._entropy() - weight * gamma.kl(one, one, other, other) + infinite

    def _standard_score(self, z: Array) -> Array:
        w, infinite = in_range_of_exp(-z)
        return w - jnp.exp(w) - log_times(self.scale, constant=1) - infinite

    def _score(self, point: Point) -> Array:
        shift = point.minus(self.loc)
        value = self._standard_score(divide(shift, self.scale))
        return jnp.where(jnp.isinf(shift), -jnp.inf, value)

    def _draw(self, key: Array, shape: Shape) -> tuple[Point, Array]:
        z = jax.random.gumbel(key, shape, self.loc.dtype)
        return Point(self.loc, self.scale * z), self._standard_score(z)

    def _mode(self) -> Array:
        return self.loc
