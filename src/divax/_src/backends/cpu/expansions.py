"""Operations that a processor lacks, or can do more cheaply, in terms of ones that it has."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from divax._src.numerics import double_word as dw
from divax._src.numerics.logarithms import log1p_by_series, log_by_series


@functools.cache
def growth_coefficients(degree: int) -> list[float]:
    """`(exp(r) - 1) / r` for `|r| <= log(2) / 2`: its Taylor series, economised to `degree`."""
    taylor = np.polynomial.Polynomial([1 / math.factorial(n + 1) for n in range(20)])
    chebyshev = taylor.convert([-0.35, 0.35], np.polynomial.Chebyshev).truncate(degree + 1)
    return np.real(chebyshev.convert(kind=np.polynomial.Polynomial).coef).tolist()


def _reduced(x: Array, degree: int) -> tuple[Array, Array]:
    """With `x = n log 2 + r`: the biased exponent of `2**n` in the low bits, and `exp(r) - 1`."""
    info = jnp.finfo(x.dtype)
    # Adding 1.5 * 2**nmant rounds to an integer, and leaves it in the mantissa.
    shifter = 1.5 * 2.0**info.nmant + (info.maxexp - 1)
    shifted = x * math.log2(math.e) + shifter
    r = dw.residual(x, shifted - shifter, jnp.full_like(x, math.log(2)))
    return dw.signed_bits(shifted), r * dw.horner(r, growth_coefficients(degree))


def _power_of_two(biased: Array, dtype: np.dtype) -> Array:
    return lax.bitcast_convert_type(biased << jnp.finfo(dtype).nmant, dtype)


def _underflow(x: Array) -> float:
    """The argument at which the biased exponent is 0, so that `2**n` reads as 0."""
    return (jnp.finfo(x.dtype).minexp - 1) * math.log(2)


def _exp_of_negative(x: Array) -> Array:
    """Within 4e-7 in float32, and exactly 1 at 0."""
    biased, growth = _reduced(jnp.maximum(x, _underflow(x)), 4 if x.dtype == jnp.float32 else 10)
    return (growth + 1) * _power_of_two(biased, x.dtype)


def _decay(x: Array) -> tuple[Array, Array]:
    biased, growth = _reduced(jnp.maximum(-x, _underflow(x)), 5 if x.dtype == jnp.float32 else 10)
    scale = _power_of_two(biased, x.dtype)
    return scale * growth + scale, (1 - scale) - scale * growth


def _exp_parts(x: Array) -> tuple[Array, Array, Array]:
    """`a`, `b` and `g` with `exp(x) = a * b * (1 + g)`. Near overflow `2**n` is no float."""
    x = jnp.clip(x, _underflow(x), jnp.finfo(x.dtype).maxexp * math.log(2) + 0.1)
    biased, growth = _reduced(x, 5 if x.dtype == jnp.float32 else 10)
    large = x > 1
    scale = _power_of_two(biased - large.astype(biased.dtype), x.dtype)
    return scale, 1 + large.astype(x.dtype), growth


def _exp(x: Array) -> Array:
    scale, rest, growth = _exp_parts(x)
    return (growth + 1) * scale * rest


def _with_zeros_of(x: Array, value: Array) -> Array:
    """For a function that is x to first order, and so keeps the sign of a zero."""
    return jnp.where(x == 0, x, value)


def _expm1(x: Array) -> Array:
    scale, _, growth = _exp_parts(x)
    return _with_zeros_of(x, jnp.where(x > 1, _exp(x) - 1, scale * growth + (scale - 1)))


def _pow(x: Array, y: Array) -> Array:
    y = y.astype(x.dtype)
    size = jnp.where((y == 0) | (abs(x) == 1), 1, jnp.exp(y * jnp.log(abs(x))))
    whole = jnp.floor(y) == y
    odd = whole & (jnp.floor(y / 2) != y / 2)
    value = jnp.where(odd & (dw.signed_bits(x) < 0), -size, size)
    return jnp.where((x < 0) & (x > -jnp.inf) & ~whole, jnp.nan, value)


def _tanh(x: Array) -> Array:
    shortfall = jnp.expm1(-2 * abs(x))
    return _with_zeros_of(x, jnp.where(x < 0, shortfall, -shortfall) / (2 + shortfall))


def integer_pow(x: Array, power: int) -> Array:
    """By repeated squaring."""
    if power <= 1:
        return x if power == 1 else 1 / integer_pow(x, -power) if power else jnp.ones_like(x)
    root = integer_pow(x, power // 2)
    return root * root * x if power % 2 else root * root


PRIMITIVES: dict[str, Callable[..., Array]] = {
    "exp": _exp,
    "exp2": lambda x: jnp.exp(x * math.log(2)),
    "expm1": _expm1,
    "log": log_by_series,
    "log2": lambda x: jnp.log(x) / math.log(2),
    "log1p": lambda x: _with_zeros_of(x, log1p_by_series(x)),
    "pow": _pow,
    "tanh": _tanh,
    "logistic": lambda x: 1 / (1 + jnp.exp(-x)),
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "rsqrt": lambda x: 1 / jnp.sqrt(x),
    "sign": lambda x: jnp.where(x > 0, 1, jnp.where(x < 0, -jnp.ones_like(x), x)),
    "is_finite": lambda x: abs(x) < jnp.inf,
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
}


def _knuth_two_sum(a: Array, b: Array) -> dw.DoubleWord:
    total = a + b
    b_part = total - a
    return dw.DoubleWord(total, (a - (total - b_part)) + (b - b_part))


def _fast_two_sum(larger: Array, smaller: Array) -> dw.DoubleWord:
    total = larger + smaller
    return dw.DoubleWord(total, smaller - (total - larger))


def _fused_two_product(a: Array, b: Array) -> dw.DoubleWord:
    product = lax.optimization_barrier(a * b)  # The graph reads a barrier as "round here".
    return dw.DoubleWord(product, a * b - product)


_ALWAYS: dict[str, Callable[..., Any]] = {
    "divax.exp_of_negative": _exp_of_negative,
    "divax._decay": _decay,
    "divax.two_sum": _knuth_two_sum,
    "divax.ordered_sum": _fast_two_sum,
}
_WITH_FMA: dict[str, Callable[..., Any]] = {
    "divax.two_product": _fused_two_product,
    "divax.residual": lambda c, a, b: c - a * b,
}


def replacement(name: str | None, fma: bool) -> Callable[..., Any] | None:
    """The cheaper form of a function marked `replaceable`, which XLA's rewrites would spoil."""
    return (_ALWAYS | _WITH_FMA if fma else _ALWAYS).get(name or "")


def _as_float(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _from_float16(bits: Array) -> Array:
    size = bits & 0x7FFF
    # The exponent's bias goes from 15 to 127, and that of inf and NaN to all ones.
    normal = (size << 13) + jnp.where(size >= 0x7C00, np.int32(224 << 23), np.int32(112 << 23))
    subnormal = dw.signed_bits(size.astype(jnp.float32) * 2.0**-24)
    return _as_float(jnp.where(size < 0x400, subnormal, normal) | ((bits ^ size) << 16))


def _rounded_down_by(bits: Array, count: int) -> Array:
    """`bits >> count`, to the nearest, with ties to even."""
    return (bits + ((1 << (count - 1)) - 1) + ((bits >> count) & 1)) >> count


def _to_float16(x: Array) -> Array:
    size = dw.signed_bits(abs(x))
    normal = jnp.minimum(_rounded_down_by(size - (112 << 23), 13), 0x7C00)
    # Floats from 0.5 to 1 are as far apart as float16's subnormals.
    subnormal = dw.signed_bits(abs(x) + 0.5) - 0x3F000000
    bits = jnp.where(x != x, 0x7E00, jnp.where(abs(x) < 2.0**-14, subnormal, normal))
    return bits | ((dw.signed_bits(x) >> 16) & 0x8000)


# From and to the 16 bits of a float, held in an int32.
WIDEN = {"bfloat16": lambda bits: _as_float(bits << 16), "float16": _from_float16}
NARROW = {
    "bfloat16": lambda x: jnp.where(
        x != x, 0x7FC0, _rounded_down_by(dw.signed_bits(x), 16) & 0xFFFF
    ),
    "float16": _to_float16,
}
