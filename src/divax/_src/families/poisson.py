"""Poisson distributions, with rates p and q."""

import math
from collections.abc import Callable, Iterator
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from divax._src.autodiff.slopes import Slopes, with_slopes
from divax._src.core.layout import Shape
from divax._src.core.problems import Problem
from divax._src.families.base import NOT_NEGATIVE, Family, Parameter
from divax._src.families.noise import by_rejection, open_uniform
from divax._src.families.points import Chart, Point
from divax._src.families.renyi_orders import finite_order, skewed
from divax._src.families.scales import log_times, times_exp
from divax._src.numerics.double_word import horner
from divax._src.numerics.log_gamma import h
from divax._src.numerics.logarithms import log
from divax._src.numerics.ratio import (
    Ratio,
    divide,
    is_positive,
    log_quotient,
    quotient,
    relative_excess,
)
from divax._src.numerics.series import exp_remainder

# The entropy less log(2πe λ)/2, as a series in 1/λ.
_ASYMPTOTIC = (0, -1 / 12, -1 / 24, -19 / 360, -9 / 80, -863 / 2520, -1375 / 1008)


@with_slopes(lambda p, q: (log_quotient(p, q), -relative_excess(p, q)))
def _kl(p: Array, q: Array) -> Array:
    """p log(p/q) - p + q."""
    return Ratio(p, q).generalized_kl


def _by_size(rate: Array, of_count: Callable[[int], float]) -> tuple[Array, Array, Array]:
    """Whether the rate is small, the mean of a function of the count if so, and else 1/rate."""
    limit, terms = (10, 36) if rate.dtype == jnp.float32 else (80, 170)
    small = rate < limit
    x = jnp.where(small, rate, 0)
    coefficients = [of_count(k) * (limit**k / math.factorial(k)) for k in range(terms)]
    mean = jnp.exp(-x) * horner(x / limit, coefficients)
    return small, mean, quotient(1.0, jnp.where(small, limit, rate))


def _entropy_slopes(rate: Array) -> Slopes:
    small, mean, inverse = _by_size(rate, math.log1p)
    far = inverse * (0.5 - horner(inverse, [n * c for n, c in enumerate(_ASYMPTOTIC)]))
    return [jnp.where(small, mean - log_times(rate, constant=1), far)]


@with_slopes(_entropy_slopes)
def _entropy(rate: Array) -> Array:
    """λ (1 - log λ) + E log k!, of which the slope is E log(k + 1) - log λ."""
    small, mean, inverse = _by_size(rate, lambda k: math.lgamma(k + 1))
    log_rate = log_times(rate, constant=1)
    far = (log_rate + math.log(2 * math.pi * math.e)) / 2 + horner(inverse, _ASYMPTOTIC)
    return jnp.where(small, rate * (1 - log_rate) + mean, far)


def _renyi(p: Array, q: Array, alpha: Array) -> Array:
    """p (e^y - 1)/β - p + q, with y = β log(p/q). For small y, that is KL and a series."""
    swap, beta, factor = skewed(alpha)
    a = jnp.where(swap, q, p)
    b = jnp.where(swap, p, q)
    log_ratio = log_quotient(a, b)
    small = abs(beta * log_ratio) < 1
    y = jnp.where(small, beta, 0) * log_ratio
    near = _kl(a, b) + a * (log_ratio * y * exp_remainder(y, 1))
    lead = quotient(a, jnp.where(small, 1, beta))
    grown = times_exp(lead, beta * log_ratio)
    overflows = ~small & (grown == jnp.finfo(a.dtype).max)
    far = (jnp.where(overflows, 0, grown) - lead) - (a - b)
    return factor * jnp.where(small, near, far) + jnp.where(overflows, jnp.inf, 0)


def _allowing_zeros(formula: Callable[..., Array], p: Array, q: Array, alpha: Array) -> Array:
    """A Rényi divergence, from its `formula(p, q)` for positive rates.

    It is (p^α q^(1-α) - α p)/(α - 1) + q. At a rate of 0, the first term is 0 or infinite.
    """
    both = is_positive(p) & is_positive(q)
    value = formula(jnp.where(both, p, 1), jnp.where(both, q, 1))
    order = jnp.where(alpha == 1, 0, finite_order(alpha))
    at_zero = jnp.where(is_positive(p) & (alpha >= 1), jnp.inf, q + p * (order / (1 - order)))
    return jnp.where(both, value, at_zero)


def _log_chance_slopes(rate: Array, count: Array, excess: Array) -> Slopes:
    return [jnp.where(count == 0, -1, divide(excess, rate))]


@with_slopes(_log_chance_slopes)
def _log_chance(rate: Array, count: Array, excess: Array) -> Array:
    """k log λ - λ - log k!, where `excess` is k - λ.

    As log k! = k log k - k + h(k) + log k, the large terms come to -(k log(k/λ) - k + λ).
    """
    value = -Ratio(count, rate, excess).generalized_kl - (h(count) + log_times(count, constant=1))
    return jnp.where(count == 0, -rate, value)


def _by_inversion(key: Array, rate: Array, shape: Shape) -> Array:
    """Counts for a small rate: takes the chances of 0, 1, 2... off a uniform number in turn."""
    negligible = float(jnp.finfo(rate.dtype).eps) / 8

    def goes_on(state: tuple[Array, Array, Array]) -> Array:
        _, left, chance = state
        return (left > 0) & (chance > negligible)  # The chances may add up to just under 1.

    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, left, chance = state
        going = goes_on(state)
        following = jnp.where(going, chance * rate / (count + 2), 0)
        return count + going.astype(count.dtype), left - chance, following

    left = open_uniform(key, shape, rate.dtype) - jnp.exp(-rate)
    start = jnp.zeros_like(left), left, rate * jnp.exp(-rate) * jnp.ones_like(left)
    return lax.while_loop(lambda state: goes_on(state).any(), step, start)[0]


def _by_transformed_rejection(key: Array, rate: Array, shape: Shape, wanted: Array) -> Array:
    """Counts less floor(rate), for a rate from 10 up, by Hörmann's method PTRS."""
    whole = jnp.floor(rate)
    fraction = rate - whole
    b = 0.931 + 2.53 * jnp.sqrt(rate)
    a = 0.02483 * b - 0.059
    height = 1.1239 + 1.1328 / (b - 3.4)

    def propose(key: Array) -> tuple[Array, Array]:
        first, second = jax.random.split(key)
        u = open_uniform(first, shape, rate.dtype) - 0.5
        margin = 0.5 - abs(u)
        offset = jnp.floor((2 * a / margin + b) * u + (fraction + 0.43))
        under_hat = open_uniform(second, shape, rate.dtype) * height / (a / margin**2 + b)
        too_high = log(under_hat) > _log_chance(rate, whole + offset, offset - fraction)
        return offset, (whole + offset < 0) | too_high

    return by_rejection(key, propose, wanted)


class Poisson(Family):
    """Independent Poisson distributions. The entropy has no closed form, and comes from series.

    Args:
        rate: The mean. At 0, the count is certain to be 0.

    Examples:
        >>> print(f"{dx.kl_divergence(dx.Poisson(1e6), dx.Poisson(1e6 + 100)):.4f}")
        0.0050
    """

    rate: Parameter = Parameter(NOT_NEGATIVE)
    _charts = (Chart.COUNT, Chart.LINE)

    def _entropy(self) -> Array:
        positive = is_positive(self.rate)
        return jnp.where(positive, _entropy(jnp.where(positive, self.rate, 1)), 0)

    def _kl_divergence(self, q: Self) -> Array:
        return _allowing_zeros(_kl, self.rate, q.rate, jnp.ones_like(self.rate))

    def _renyi_divergence(self, q: Self, alpha: Array) -> Array:
        return _allowing_zeros(lambda p, q: _renyi(p, q, alpha), self.rate, q.rate, alpha)

    def _score(self, point: Point) -> Array:
        point = lax.stop_gradient(point)
        count = point.coordinate
        possible = (count == 0) | (is_positive(count) & is_positive(self.rate))
        possible &= count == jnp.floor(count)
        value = _log_chance(self.rate, jnp.where(possible, count, 0), point.minus(self.rate))
        return jnp.where(possible, value, -jnp.inf)

    def _draw(self, key: Array, shape: Shape) -> tuple[Point, None]:
        rate = lax.stop_gradient(self.rate)
        large = (rate >= 10) & (rate < jnp.inf)
        small_key, large_key = jax.random.split(key)
        offset = _by_inversion(small_key, jnp.where(large, 0, rate), shape)
        offset += _by_transformed_rejection(large_key, jnp.where(large, rate, 10), shape, large)
        return Point(jnp.where(large, jnp.floor(rate), 0), offset, chart=Chart.COUNT), None

    def _mode(self) -> Array:
        return jnp.floor(self.rate).astype(int)

    def _value_violations(self) -> Iterator[Problem]:
        integers = jnp.iinfo(jax.dtypes.canonicalize_dtype(int))
        yield Problem(
            self.rate > 0.999 * integers.max,
            f"rate gives counts that {integers.dtype} cannot hold. Turn on jax_enable_x64, or "
            "draw from divax.Normal(rate, rate**0.5), which is as good at such a rate.",
        )
