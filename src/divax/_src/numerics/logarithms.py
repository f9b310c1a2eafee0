"""Logarithms that are accurate on every platform.

https://docs.jax.dev/en/latest/accuracy.html gives `log` and `log1p` thousands of ulps of error on
TPUs up to v5e. So there, and in the CPU kernel, they come from the series
log((1 + s) / (1 - s)) = 2 (s + s³/3 + s⁵/5 + ...).
"""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from divax._src.autodiff.primitive import PORTABLE, Operation, Target
from divax._src.numerics import double_word as dw


def log(x: Array) -> Array:
    """`jnp.log` of a float32 or float64 array."""
    return _Logarithm(of_one_plus=False)(jnp.asarray(x))[0]


def log1p(x: Array) -> Array:
    """`jnp.log1p` of a float32 or float64 array."""
    return _Logarithm(of_one_plus=True)(jnp.asarray(x))[0]


@dataclass(frozen=True)
class _Logarithm(Operation[Array]):
    of_one_plus: bool

    def abstract_eval(self, x: Array) -> list[Array]:
        return [x]

    def lower(self, x: Array, target: Target) -> list[Array]:
        if target.platform == PORTABLE.platform:
            return [log1p_by_series(x) if self.of_one_plus else log_by_series(x)]
        return [jnp.log1p(x) if self.of_one_plus else jnp.log(x)]

    def jvp(self, x: Array, tangent: Array) -> tuple[list[Array], list[Array]]:
        return self(x), [tangent / (1 + x if self.of_one_plus else x)]


def atanh_terms(square: Array, first: int, last: int) -> Array:
    """The terms of atanh s from s^first/first to s^last/last, divided by s^first."""
    return dw.horner(square, [1 / power for power in range(first, last + 1, 2)])


def series_tail(s: Array) -> Array:
    """`log((1 + s) / (1 - s)) / 2s - 1`, for `|s| < 0.23`."""
    return s * s * atanh_terms(s * s, 3, 9 if s.dtype == jnp.float32 else 23)


def near_one(x: Array) -> tuple[Array, Array]:
    """`(m, k)` with `x = m * 2**k` and `√½ <= m < √2`, for a normal positive `x`."""
    bits = dw.signed_bits(x)
    width = jnp.finfo(x.dtype).nmant
    octaves = (bits - np.sqrt(x.dtype.type(0.5)).view(bits.dtype)) >> width
    mantissa = lax.bitcast_convert_type(bits - (octaves << width), x.dtype)
    return mantissa, octaves.astype(jnp.int32).astype(x.dtype)


def _logarithm(x: Array, fraction: Array, octaves: Array) -> Array:
    """`log(x)`, given that `x = (1 + fraction) * 2**octaves` if it is positive and finite."""
    s = fraction / (2 + fraction)
    # 2s = fraction - s * fraction, which keeps the rounding of s out of the leading term.
    value = octaves * math.log(2) + (fraction - s * (fraction - 2 * series_tail(s)))
    special = jnp.where(x == 0, -jnp.inf, jnp.where(x < 0, jnp.nan, x))
    return jnp.where((x > 0) & (x < jnp.inf), value, special)


def log_by_series(x: Array) -> Array:
    """`log(x)` to about an ulp. JAX cannot differentiate it."""
    mantissa, octaves = near_one(x)
    return _logarithm(x, mantissa - 1, octaves)


def log1p_by_series(x: Array) -> Array:
    """`log(1 + x)` to about 3 ulps. JAX cannot differentiate it."""
    mantissa, octaves = near_one(1 + x)
    return _logarithm(1 + x, jnp.where(octaves == 0, x, mantissa - 1), octaves)
