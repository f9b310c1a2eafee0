"""Arithmetic on unevaluated sums `hi + lo`, which carry twice a float's precision.

When Q is near P, the log-ratio is a tiny difference of large logarithms. These routines
keep the digits that the subtraction needs, without float64, which accelerators lack.

They rest on Fast2Sum (https://en.wikipedia.org/wiki/2Sum): for |a| >= |b| and s = fl(a + b), the
rounding error a + b - s is exactly b - (s - a).

Two compiler freedoms shape the code. XLA (jaxlib 0.10.2) regroups additions of constants, so
`two_sum` orders its operands with a select. LLVM may fuse a product into the next addition, so no
`hi` is ever a rounded product. Nothing here is differentiated.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from divax._src.autodiff.replaceable import replaceable

_LN2 = Fraction("0.693147180559945309417232121458176568075500134360255")


class DoubleWord(NamedTuple):
    """The number `hi + lo`, where `lo` is about a rounding error of `hi`."""

    hi: Array
    lo: Array


def bits_of(x: Array) -> Array:
    """The bits of `x`, as unsigned integers. XLA on CPU reads subnormal floats as 0."""
    return lax.bitcast_convert_type(x, np.dtype(f"uint{8 * x.dtype.itemsize}"))


def signed_bits(x: Array) -> Array:
    """The bits of `x`, as signed integers."""
    return lax.bitcast_convert_type(x, np.dtype(f"int{8 * x.dtype.itemsize}"))


def is_nonzero(x: Array) -> Array:
    """`x != 0`, for subnormals too."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x != 0
    # LLVM turns a test of all the bits but the sign back into a float comparison.
    fraction: Array = bits_of(x) & (2 ** jnp.finfo(x.dtype).nmant - 1)
    return (x != 0) | (fraction != 0)


def _clear_low_bits(x: Array, count: int) -> Array:
    bits = bits_of(x)
    return lax.bitcast_convert_type(bits & ~bits.dtype.type(2**count - 1), x.dtype)


def _halves(x: Array) -> tuple[Array, Array]:
    upper = _clear_low_bits(x, jnp.finfo(x.dtype).nmant // 2 + 1)
    return upper, x - upper


def _constant(value: Fraction, dtype: np.dtype) -> DoubleWord:
    hi = dtype.type(value)
    return DoubleWord(hi, dtype.type(value - Fraction(float(hi))))


def horner(x: Array, coefficients: Sequence[float]) -> Array:
    """The polynomial in `x` with these coefficients, lowest power first."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


@replaceable
def two_sum(a: Array, b: Array) -> DoubleWord:
    """`a + b`, exactly."""
    total = a + b
    ordered = abs(a) >= abs(b)
    larger = jnp.where(ordered, a, b)
    smaller = jnp.where(ordered, b, a)
    return DoubleWord(total, smaller - (total - larger))


@replaceable
def ordered_sum(larger: Array, smaller: Array) -> DoubleWord:
    """`two_sum`, for a `larger` that is 0 or at least as large as `smaller`."""
    return two_sum(larger, smaller)


@replaceable
def two_product(a: Array, b: Array) -> DoubleWord:
    """`a * b`, exactly: products of half-length numbers do not round."""
    (a1, a2) = _halves(jnp.asarray(a))
    (b1, b2) = _halves(jnp.asarray(b))
    first = a1 * b1
    second = a1 * b2
    third = a2 * b1
    last = a2 * b2
    total = first + (second + third + last)
    return DoubleWord(total, (first - total) + second + third + last)


@replaceable
def residual(c: Array, a: Array, b: Array) -> Array:
    """`c - a * b` to full relative precision, however nearly the two cancel."""
    product = two_product(a, b)
    return (c - product.hi) - product.lo


def add(a: DoubleWord, b: DoubleWord) -> DoubleWord:
    """`a + b`."""
    total = two_sum(a.hi, b.hi)
    return DoubleWord(total.hi, total.lo + (a.lo + b.lo))


def subtract(a: DoubleWord, b: DoubleWord) -> DoubleWord:
    """`a - b`, renormalised, as the high words may cancel."""
    return two_sum(*add(a, DoubleWord(-b.hi, -b.lo)))


def multiply(a: DoubleWord, b: DoubleWord) -> DoubleWord:
    """`a * b`."""
    product = two_product(a.hi, b.hi)
    return DoubleWord(product.hi, product.lo + (a.hi * b.lo + a.lo * b.hi))


def divide(a: Array, b: DoubleWord) -> DoubleWord:
    """`a / b`."""
    # XLA (jaxlib 0.10.2) may turn the division into a product, and fuse that into the next
    # addition without rounding it. A bit operation forces the rounding.
    quotient = _clear_low_bits(a / b.hi, 1)
    return DoubleWord(quotient, (residual(a, quotient, b.hi) - quotient * b.lo) / b.hi)


def extended_bits(x: Array) -> Array:
    """The signed bits of `x >= 0`, with the exponent continued below 0 for subnormals."""
    info = jnp.finfo(x.dtype)
    bits = signed_bits(x)
    # A subnormal's bits, read as an integer, count units of the smallest subnormal.
    rescaled = signed_bits(bits.astype(x.dtype)) + ((info.minexp - info.nmant) << info.nmant)
    return jnp.where(bits < 2**info.nmant, rescaled, bits)


def split_exponent(x: Array) -> tuple[Array, Array]:
    """`(m, k)` with `x = m * 2**k` and `1 <= m < 2`, for positive `x`, subnormals too."""
    info = jnp.finfo(x.dtype)
    bits = extended_bits(x)
    exponent = (bits >> info.nmant).astype(jnp.int32) - (info.maxexp - 1)
    mantissa = (bits & (2**info.nmant - 1)) | ((info.maxexp - 1) << info.nmant)
    return lax.bitcast_convert_type(mantissa, x.dtype), exponent


def power_of_two(exponent: Array, dtype: np.dtype) -> Array:
    """`2**exponent`, exactly; 0 below the normal range."""
    info = jnp.finfo(dtype)
    biased = jnp.clip(exponent + (info.maxexp - 1), 0, 2 * info.maxexp - 2)
    return lax.bitcast_convert_type(biased.astype(f"uint{info.bits}") << info.nmant, dtype)


def log_ratio(x: Array, y: Array) -> DoubleWord:
    """`log(x / y)` for positive `x` and `y`, subnormals too. Exactly 0 where they are equal."""
    dtype = x.dtype
    mx, kx = split_exponent(x)
    my, ky = split_exponent(y)
    above = mx > my * math.sqrt(2)
    below = my > mx * math.sqrt(2)
    my = jnp.where(above, 2 * my, jnp.where(below, 0.5 * my, my))
    octaves = (kx - ky + above.astype(jnp.int32) - below.astype(jnp.int32)).astype(dtype)

    # log(mx/my) = 2s (1 + s²/3 + s⁴/5 + ...) with s = (mx - my)/(mx + my), so s² < 0.03.
    # Only the first few terms are large enough for their rounding to matter.
    exact_terms, terms = (2, 8) if dtype == jnp.float32 else (5, 16)
    s = divide(mx - my, two_sum(mx, my))
    square = multiply(s, s)
    tail = horner(square.hi, [2 / (2 * n + 1) for n in range(exact_terms, terms)])
    series = two_product(square.hi, tail)
    series = series._replace(lo=series.lo + square.lo * tail)
    for n in reversed(range(exact_terms)):
        series = _add_smaller(_constant(Fraction(2, 2 * n + 1), dtype), series)
        series = multiply(series, square if n else s)

    ln2 = _constant(_LN2, dtype)
    whole = two_product(octaves, ln2.hi)
    return ordered_sum(*_add_smaller(DoubleWord(whole.hi, whole.lo + octaves * ln2.lo), series))


def exp(x: DoubleWord) -> DoubleWord:
    """`exp(x)`, for `x` from far below 0 to about 1. It is 0 below the normal range."""
    dtype = x.hi.dtype
    ln2 = _constant(_LN2, dtype)
    hi = jnp.maximum(x.hi, 2 * math.log(jnp.finfo(dtype).tiny))
    # x = n log 2 + r + shift, where |r| < 0.35 is exact and the shift is about a rounding error.
    octaves = jnp.round(hi * math.log2(math.e))
    r = residual(hi, octaves, jnp.full_like(hi, ln2.hi))
    shift = jnp.where(hi == x.hi, x.lo, 0) - octaves * ln2.lo
    # Only the first few terms of 1 + r + r²/2 + ... are large enough for their rounding to matter.
    exact_terms, terms = (4, 10) if dtype == jnp.float32 else (7, 19)
    series = two_product(r, horner(r, [1 / math.factorial(n) for n in range(exact_terms, terms)]))
    for n in reversed(range(exact_terms)):
        series = _add_smaller(_constant(Fraction(1, math.factorial(n)), dtype), series)
        if n:
            product = two_product(series.hi, r)
            series = DoubleWord(product.hi, product.lo + series.lo * r)
    # Adding 1.5 * 2**23 leaves an integer in a float32's low bits.
    exponent = signed_bits(octaves.astype(jnp.float32) + 1.5 * 2**23) - 0x4B400000
    scale = power_of_two(exponent, dtype)
    return DoubleWord(series.hi * scale, (series.lo + series.hi * shift) * scale)


def _add_smaller(a: DoubleWord, b: DoubleWord) -> DoubleWord:
    total = ordered_sum(a.hi, b.hi)
    return DoubleWord(total.hi, total.lo + (a.lo + b.lo))
