"""f(x) = log I₀(x), its slope A = I₁/I₀, and their differences.

For large x, 1 - A and A' = 1 - A/x - A² are lost if A is computed first. There they come from
the asymptotic series 1 - A = Σ dₙ/xⁿ. Putting that into the equation for A' gives d₁ = 1/2 and
2 dₙ = (n - 2) dₙ₋₁ + Σ dᵢ dₙ₋ᵢ. For small x, I₀ and I₁ come from their power series.
"""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from divax._src.autodiff.slopes import Slopes, with_slopes
from divax._src.numerics.double_word import horner
from divax._src.numerics.ratio import Ratio, quotient


@functools.cache
def _asymptotic(terms: int) -> list[float]:
    d = [0.0, 0.5]
    for n in range(2, terms):
        d.append(((n - 2) * d[n - 1] + sum(d[i] * d[n - i] for i in range(1, n))) / 2)
    return d


class BesselRatio(NamedTuple):
    """A(x), 1 - A(x), A'(x) and I₀(x) e^-|x|, each to its own relative precision."""

    value: Array
    deficit: Array
    slope: Array
    i0e: Array


def bessel_ratio(x: Array) -> BesselRatio:
    """I₁(x)/I₀(x). JAX can differentiate it."""
    limit, terms, far_terms = (8, 15, 11) if x.dtype == jnp.float32 else (20, 36, 30)
    small = abs(x) < limit
    y = jnp.where(small, x, 0)
    inverse = quotient(1.0, jnp.where(small, limit, abs(x)))
    i0, i1_over_x = (
        horner(
            y * y / 4, [0.5**n / math.factorial(k) / math.factorial(k + n) for k in range(terms)]
        )
        for n in (0, 1)
    )
    over_x = quotient(i1_over_x, i0)
    d = _asymptotic(far_terms)
    near = y * over_x
    far = horner(inverse, d)
    far = jnp.where(x < 0, 2 - far, far)
    far_slope = inverse * horner(inverse, [n * each for n, each in enumerate(d)])
    integral = horner(inverse, [0, *(d[n] / (n - 1) for n in range(2, far_terms))])
    scale = jnp.where(small, i0, jnp.sqrt(inverse / (2 * math.pi)))
    return BesselRatio(
        jnp.where(small, near, 1 - far),
        jnp.where(small, 1 - near, far),
        jnp.where(small, 1 - over_x - near * near, far_slope),
        scale * jnp.exp(jnp.where(small, -abs(x), integral)),
    )


@with_slopes(lambda x: [-bessel_ratio(x).deficit])
def log_i0e(x: Array) -> Array:
    """f(x) - x, for `x >= 0`."""
    return Ratio(bessel_ratio(x).i0e, jnp.ones_like(x)).log


def _mean_curvatures(a: Array, change: Array) -> tuple[Array, Array, Array]:
    """Whether the step is short; and if so ∫ A' ds and ∫ (1 - s) A' ds along it, by quadrature."""
    near = abs(change) < 0.125 * jnp.maximum(a, 1)
    nodes, weights = np.polynomial.legendre.leggauss(2 if a.dtype == jnp.float32 else 6)
    plain = tapered = jnp.zeros_like(change)
    for s, weight in zip(((nodes + 1) / 2).tolist(), (weights / 2).tolist(), strict=True):
        term = weight * bessel_ratio(a + s * change).slope
        plain = plain + term
        tapered = tapered + (1 - s) * term
    return near, plain, tapered


def _log_i0_gap_slopes(a: Array, b: Array, lost: Array | None = None) -> Slopes:
    change = b - a if lost is None else (b - a) + lost
    near, mean, _ = _mean_curvatures(a, change)
    start = bessel_ratio(a)
    far = start.deficit - bessel_ratio(b).deficit
    return -change * start.slope, jnp.where(near, change * mean, far)


@with_slopes(_log_i0_gap_slopes)
def log_i0_gap(a: Array, b: Array, lost: Array | None = None, /) -> Array:
    """`f(b) - f(a) - (b - a) A(a)` for `a >= 0`, where rounding has taken `lost` from b - a."""
    change = b - a if lost is None else (b - a) + lost
    near, _, tapered = _mean_curvatures(a, change)
    start = bessel_ratio(a)
    far = Ratio(bessel_ratio(b).i0e, start.i0e).log + change * start.deficit
    return jnp.where(near, change * (change * tapered), far + (abs(b) - b))
