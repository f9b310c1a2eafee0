"""Gamma distributions. P has the concentration a and Q has b.

As for Dirichlet, log Γ(x) is split into x log x - x + h(x). With c = a rate(Q)/rate(P), so that
b/c is the ratio of the means, the large parts come to b log(b/c) - b + c.

The density has the same large parts. With t = log(x / mean), that of log x is

    exp(-a (e^t - 1 - t) - h(a)),

in which nothing cancels. Beta, Dirichlet and Poisson build theirs from it.
"""

import math
from typing import Self

import jax.numpy as jnp
from jax import Array, lax

from divax._src.autodiff.slopes import Slopes, with_slopes, with_value
from divax._src.core.constraints import POSITIVE
from divax._src.core.layout import Shape
from divax._src.families.base import Family, Parameter
from divax._src.families.noise import log_gamma_ratio
from divax._src.families.points import Chart, Point
from divax._src.families.renyi_orders import by_tilting, off_zero
from divax._src.families.scales import exp_excess
from divax._src.numerics import double_word
from divax._src.numerics.log_gamma import h, h_gap, h_slope, h_slope_change, times_h_curvature
from divax._src.numerics.ratio import (
    Ratio,
    divide,
    is_from_zero_to,
    is_positive,
    log_quotient,
    saturate,
)
from divax._src.numerics.series import in_range_of_exp


def _differences(
    a: Array, p_rate: Array, b: Array, q_rate: Array, *lost: Array
) -> tuple[Array, Array, Array]:
    """b - a, c, and b - c. `lost` is as in `by_tilting`."""
    change = b - a
    rate_change = q_rate - p_rate
    if lost:
        change = change + lost[0]
        rate_change = rate_change + lost[1]
    c = saturate(a * divide(q_rate, p_rate))
    near = change - saturate(a * divide(rate_change, p_rate))
    return change, c, jnp.where(abs(change) < b / 2, near, b - c)


def _kl_slopes(a: Array, p_rate: Array, b: Array, q_rate: Array, *lost: Array) -> Slopes:
    change, c, gap = _differences(a, p_rate, b, q_rate, *lost)
    return (
        saturate(-times_h_curvature(change, a) - divide(gap, a)),
        divide(gap, p_rate),
        saturate(log_quotient(b, c, gap) + h_slope_change(a, b, change)),
        -divide(gap, q_rate),
    )


@with_slopes(_kl_slopes)
def kl(a: Array, p_rate: Array, b: Array, q_rate: Array, /, *lost: Array) -> Array:
    """b log(b/c) - b + c, plus h(b) - h(a) - (b - a) h'(a). Neither is negative."""
    change, c, gap = _differences(a, p_rate, b, q_rate, *lost)
    return Ratio(b, c, gap).generalized_kl + h_gap(a, b, change)


def _slow_cross_entropy(a: Array, p_rate: Array, b: Array) -> Array:
    return h(b) + Ratio(a, p_rate).log + (1 - b) * h_slope(a)


def _slopes_in_p(a: Array, p_rate: Array, b: Array, rest: Array) -> Slopes:
    """Cross-entropy's slopes in P's parameters, where `rest` is 1 - b + c."""
    return saturate(times_h_curvature(1 - b, a) + divide(rest, a)), -divide(rest, p_rate)


@with_slopes(lambda a, rate: _slopes_in_p(a, rate, a, jnp.ones_like(a)))
def _entropy(a: Array, rate: Array) -> Array:
    return _slow_cross_entropy(a, rate, a)


def _cross_entropy_slopes(a: Array, p_rate: Array, b: Array, q_rate: Array) -> Slopes:
    _, c, gap = _differences(a, p_rate, b, q_rate)
    rest = jnp.where((b > 0.5) & (b < 2), (1 - b) + c, 1 - gap)
    return *_slopes_in_p(a, p_rate, b, rest), *_kl_slopes(a, p_rate, b, q_rate)[2:]


@with_slopes(_cross_entropy_slopes)
def _cross_entropy(a: Array, p_rate: Array, b: Array, q_rate: Array) -> Array:
    """H(P) + KL would cancel, as both grow like 1/a."""
    _, c, gap = _differences(a, p_rate, b, q_rate)
    return Ratio(b, c, gap).generalized_kl + _slow_cross_entropy(a, p_rate, b)


@with_slopes(lambda a, rate, x: (jnp.ones_like(a), -x, -rate))
def shortfall(a: Array, rate: Array, x: Array) -> Array:
    """`a - rate · x`, without rounding the product. It saturates."""
    return saturate(jnp.where(rate * x < 1e38, double_word.residual(a, rate, x), a - rate * x))


def _from_mean(a: Array, rate: Array, x: Array, lost: Array | None) -> tuple[Array, Array]:
    """t, and a - rate · x."""
    gap = shortfall(a, rate, x)
    gap = gap if lost is None else gap - rate * lost
    product = rate * x
    in_range = (product > 1e-30) & (product < 1e30)
    apart = log_quotient(x, jnp.ones_like(x)) - log_quotient(a, rate)
    return jnp.where(in_range, -log_quotient(a, product, gap), apart), gap


def _log_kernel_slopes(a: Array, rate: Array, x: Array, lost: Array | None) -> Slopes:
    t, gap = _from_mean(a, rate, x, lost)
    in_x = divide(jnp.where(a < 2, a - 1, gap - 1), x) - jnp.where(a < 2, rate, 0)
    return jnp.where(is_positive(x), t, 0), divide(gap, rate), saturate(in_x)


@with_slopes(_log_kernel_slopes)
def log_kernel(a: Array, rate: Array, x: Array, lost: Array | None) -> Array:
    """The log-density plus h(a), which is (a - 1) t + (a - rate · x) - log(mean).

    Rounding has taken `lost` from x. At x = 0 the result is finite, and right only if a is 1:
    `at_zero` has the rest.
    """
    t, gap = _from_mean(a, rate, x, lost)
    ratio = Ratio(a, rate * x, gap)
    return jnp.where(ratio.near, -ratio.generalized_kl - t, (a - 1) * t + gap) - log_quotient(
        a, rate
    )


def at_zero(a: Array, x: Array) -> Array:
    """The logarithm of x^(a - 1) where that is infinite, and else 0."""
    infinite = jnp.where(a < 1, jnp.inf, jnp.where(a > 1, -jnp.inf, jnp.zeros_like(a)))
    return jnp.where(is_positive(x), 0, infinite)


def log_mean(a: Array, rate: Array) -> tuple[Array, Array]:
    """log(a/rate) in two floats. One alone can be off by much of a standard deviation."""
    hi, lo = double_word.log_ratio(*lax.stop_gradient((a, rate)))
    return with_value(hi, log_quotient(a, rate)), lo


def log_fall(a: Array, t: Array) -> Array:
    """a (e^t - 1 - t), by which the log-density of t is below its peak."""
    t, infinite = in_range_of_exp(t)
    return a * exp_excess(t, factor=1) + infinite


class Gamma(Family):
    """Independent gamma distributions, with density ∝ x^(concentration - 1) exp(-rate x).

    Args:
        concentration: The positive shape.
        rate: Positive: 1 over the scale. Broadcasts against `concentration`.

    Examples:
        >>> print(f"{dx.kl_divergence(dx.Gamma(2.0, 1.0), dx.Exponential(0.5)):.4f}")
        0.1159
    """

    concentration: Parameter = Parameter(POSITIVE)
    rate: Parameter = Parameter(POSITIVE)
    reparameterized = True
    _charts = (Chart.LOG,)

    def _entropy(self) -> Array:
        return _entropy(self.concentration, self.rate)

    def _cross_entropy(self, q: Self) -> Array:
        return _cross_entropy(self.concentration, self.rate, q.concentration, q.rate)

    def _kl_divergence(self, q: Self) -> Array:
        return kl(self.concentration, self.rate, q.concentration, q.rate)

    def _renyi_divergence(self, q: Self, alpha: Array) -> Array:
        # With equal rates, p/q is a power of x.
        unbounded = (alpha == jnp.inf) & (self.rate == q.rate)
        unbounded &= self.concentration != q.concentration
        sides = (self.concentration, self.rate), (q.concentration, q.rate)
        return by_tilting(kl, *sides, alpha, lambda a, rate: (a <= 0) | (rate <= 0) | unbounded)

    def _renyi_entropy(self, alpha: Array) -> Array:
        order, infinite = off_zero(alpha)
        p = (self.concentration, self.rate)
        flat = jnp.ones_like(order), jnp.zeros_like(order)
        return by_tilting(kl, p, flat, order, lambda a, rate: a <= 0, _entropy) + infinite

    def _log_prob(self, x: Array) -> Array:
        a = self.concentration
        inside = is_from_zero_to(x, math.inf) & (self.rate * x < jnp.inf)
        infinite = jnp.where(inside, at_zero(a, x), -jnp.inf)
        value = log_kernel(a, self.rate, jnp.where(inside, x, 1), None) - h(a)
        return jnp.where(infinite == 0, value, infinite)

    def _standard_score(self, t: Array) -> Array:
        return -log_fall(self.concentration, t) - h(self.concentration)

    def _score(self, point: Point) -> Array:
        hi, lo = log_mean(self.concentration, self.rate)
        return self._standard_score(point.minus(hi) - lo)

    def _draw(self, key: Array, shape: Shape) -> tuple[Point, Array]:
        hi, lo = log_mean(self.concentration, self.rate)
        t = log_gamma_ratio(key, self.concentration, shape)
        return Point(hi, lo + t, chart=Chart.LOG), self._standard_score(t)

    def _mode(self) -> Array:
        return jnp.maximum(self.concentration - 1, 0) / self.rate
