"""Elementary functions in forms that do not cancel, and that JAX can differentiate.

Each branch of a `where` is given harmless input where it is not taken, or its derivative
would bring NaN into the other.
"""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from divax._src.autodiff.replaceable import replaceable
from divax._src.autodiff.slopes import with_value
from divax._src.numerics.double_word import horner
from divax._src.numerics.logarithms import log1p
from divax._src.numerics.ratio import log1p_excess_near_zero

# Beyond this log-ratio, the rounding errors of p and q grow less than fourfold in KL's term.
KL_SERIES_RADIUS = 1.5
# (exp(-x) - 1 + x) / x² within that radius, with four terms fewer than its series.
# benchmarks/polynomials.py fits it, and measures its error: 2.2e-7.
KL_MINIMAX = (
    *(0.49999994, -0.166666761, 0.0416674241, -0.00833306927),
    *(0.00138715445, -0.000198554582, 2.60521283e-05, -2.79255323e-06),
)


def exp_remainder(x: Array, radius: float) -> Array:
    """`(exp(x) - 1 - x) / x²` by its series, to full precision for `|x| <= radius`."""
    precision = float(jnp.finfo(x.dtype).eps) / 2
    terms = next(n for n in itertools.count(2) if radius**n / math.factorial(n + 2) < precision)
    return horner(x, [1 / math.factorial(n + 2) for n in range(terms)])


@replaceable
def exp_of_negative(x: Array) -> Array:
    """`exp(x)` for `x <= 0`, which needs no care for overflow."""
    return jnp.exp(x)


@replaceable
def _decay(x: Array) -> tuple[Array, Array]:
    return jnp.exp(-x), -jnp.expm1(-x)


@jax.custom_jvp
def decay(x: Array) -> tuple[Array, Array]:
    """`exp(-x)` and `1 - exp(-x)` for `x >= 0`, each to full relative precision."""
    return _decay(x)


@decay.defjvp
def _decay_jvp(primals: tuple[Array], tangents: tuple[Array]) -> Any:
    results = decay(*primals)
    change = results[0] * tangents[0]
    return results, (-change, change)


def is_near(log_ratio: Array) -> Array:
    """Where `kl_terms` uses its series. False for NaN."""
    return abs(log_ratio) < KL_SERIES_RADIUS


def kl_terms(
    p: Array, q: Array, log_ratio: Array, common: Array, near: Array | None = None
) -> tuple[Array, Array]:
    """`p log(p/q) - p + q`, which is never negative, and `p - q`.

    `log_ratio` is 0 outside `common`, the classes that are in both supports.
    """
    near = common & is_near(log_ratio) if near is None else near
    small = jnp.where(near, log_ratio, 0.0)
    if p.dtype == jnp.float32:
        curve = horner(small, KL_MINIMAX)
    else:
        curve = exp_remainder(-small, KL_SERIES_RADIUS)
    moment = p * log_ratio
    term = jnp.where(near, (p * small) * (small * curve), moment - (p - q))
    return term, jnp.where(near, moment - term, p - q)


def finite_exp(x: Array) -> Array:
    """`exp(x)`, except that it and its derivatives stop just short of overflow."""
    ceiling = math.log(jnp.finfo(x.dtype).max) - 1e-4
    return jnp.exp(jnp.where(x > ceiling, with_value(jnp.full_like(x, ceiling), x), x))


def safe_exp(x: Array) -> Array:
    """`exp(x)`. If that overflows, its derivatives are huge but finite, and so never NaN."""
    return finite_exp(x) + jnp.where(x > math.log(jnp.finfo(x.dtype).max), jnp.inf, 0)


def in_range_of_exp(x: Array) -> tuple[Array, Array]:
    """`(x, 0)`; or `(0, inf)` where `exp(x)` overflows, for a result with a gradient of 0 there."""
    overflows = x > math.log(jnp.finfo(x.dtype).max) - 1e-4
    return jnp.where(overflows, 0, x), jnp.where(overflows, jnp.inf, 0)


def safe_sqrt(x: Array) -> Array:
    """The square root, with derivative 0 at 0."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def one_minus_exp(x: Array) -> Array:
    """`1 - exp(-x)` for `x >= 0`. The derivative of `expm1` alone would round to 0."""
    return jnp.where(x < 1, -jnp.expm1(-x), 1 - jnp.exp(-x))


def log1p_excess(x: Array) -> Array:
    """`log(1 + x) / x - 1` for `x > -1`."""
    near = (x > -0.5) & (x < 1)
    far = jnp.where(near, 1, x)
    return jnp.where(near, log1p_excess_near_zero(jnp.where(near, x, 0)), log1p(far) / far - 1)
