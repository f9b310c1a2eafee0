"""The slowly growing part of log Γ: h(x) = log Γ(x) - x log x + x, and its differences.

Stirling's series gives h(x) = (log 2π - log x)/2 + Σ B₂ₙ / (2n (2n - 1) x²ⁿ⁻¹) for large x. Smaller
x is stepped up to it by h(x) - h(x + 1) = (x + 1) log(1 + 1/x) - 1.
"""

import math

import jax.numpy as jnp
from jax import Array

from divax._src.autodiff.slopes import with_slopes
from divax._src.numerics.double_word import horner
from divax._src.numerics.ratio import (
    Ratio,
    log1p_excess_near_zero,
    log_quotient,
    quotient,
    saturate,
)

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730)


def _steps(x: Array) -> int:
    return 3 if x.dtype == jnp.float32 else 8


def _stirling(x: Array, derivative: int) -> list[float]:
    """The coefficients, in powers of 1/x² and without their common sign, for h, h' or h''."""
    numbers = enumerate(_BERNOULLI[: 4 if x.dtype == jnp.float32 else None], start=1)
    return [b / (2 * n * (2 * n - 1), 2 * n, 1)[derivative] for n, b in numbers]


@with_slopes(lambda x: [saturate(h_slope(x))])
def h(x: Array) -> Array:
    """The function itself."""
    far = x + _steps(x)
    inverse = quotient(1.0, far)
    total = Ratio(jnp.full_like(x, 2 * math.pi), far).log / 2
    total += inverse * horner(inverse * inverse, _stirling(x, 0))
    total += (x + 1) * Ratio(x + 1, x, jnp.ones_like(x)).log - 1
    for n in range(1, _steps(x)):
        step = quotient(1.0, x + n)
        total += step + (1 + step) * log1p_excess_near_zero(step)
    return total


def h_slope(x: Array) -> Array:
    """h'(x) = ψ(x) - log x."""
    # Large x is not stepped, as the steps' sum would then be lost to cancellation.
    small = x < _steps(x)
    far = jnp.where(small, x + _steps(x), x)
    inverse = quotient(1.0, far)
    series = -inverse * (0.5 + inverse * horner(inverse * inverse, _stirling(x, 1)))
    steps = log_quotient(far, x) - sum(quotient(1.0, x + n) for n in range(_steps(x)))
    return series + jnp.where(small, steps, 0)


def times_h_curvature(factor: Array, x: Array) -> Array:
    """`factor · h''(x)`, which may be finite where h'' is not. h''(x) = ψ'(x) - 1/x."""
    *steps, last = inverses = [quotient(1.0, x + n) for n in range(_steps(x) + 1)]
    total = factor * last * last * (0.5 + last * horner(last * last, _stirling(x, 2)))
    pairs = zip(steps, inverses[1:], strict=True)
    return sum((factor * step * step * following for step, following in pairs), total)


def small_step(x: Array) -> float:
    """The relative step at which a central difference's rounding and truncation are alike."""
    return 3 * float(jnp.finfo(x.dtype).eps) ** (1 / 3)


def h_slope_change(a: Array, b: Array, change: Array) -> Array:
    """`h'(b) - h'(a)`, where `change` is b - a. By the midpoint rule if they are close."""
    near = abs(change) < small_step(a) * a
    midpoint = times_h_curvature(jnp.where(near, change, 0), (a + b) / 2)
    return jnp.where(near, midpoint, h_slope(b) - h_slope(a))


def h_gap(a: Array, b: Array, change: Array) -> Array:
    """`h(b) - h(a) - (b - a) h'(a)`, where `change` is b - a. Not differentiable.

    Each piece of h has its own such gap, in which the first order cancels on paper.
    """
    # A step's gap is (b + 1) log(1 + w) + u, for u = (b - a)/a and 1 + w = a (b + 1) / (b (a + 1)).
    over_a = [quotient(1.0, a + n) for n in range(_steps(a) + 1)]
    total = jnp.zeros_like(change)
    for n in range(_steps(a)):
        u = change * over_a[n]
        w = quotient(-change * over_a[n + 1], b + n)
        gap = w * ((b + (n + 1)) * log1p_excess_near_zero(w) - u)
        if n == 0:  # Only here can w leave the range of the series.
            far = (b + 1) * Ratio(a * over_a[1], quotient(b, b + 1)).log + u
            gap = jnp.where((w > -0.5) & (w < 1), gap, far)
        total += gap

    # Stirling's sum is a polynomial P in 1/x. With α = 1/a, β = 1/b, its gap is
    # (b - a)² α² β (P'(α) + β P[α, α, β]), and Horner's rule gives that divided difference too.
    far_a = a + _steps(a)
    far_b = b + _steps(a)
    alpha = over_a[-1]
    beta = quotient(1.0, far_b)
    value = slope = second = jnp.zeros_like(alpha)
    for coefficient in reversed([c for odd in _stirling(a, 0) for c in (0, odd)]):
        second = second * beta + slope
        slope = slope * alpha + value
        value = value * alpha + coefficient
    series = (change * alpha) * (change * beta) * alpha * (slope + beta * second)
    return total + series + Ratio(far_b, far_a, change).itakura_saito / 2
