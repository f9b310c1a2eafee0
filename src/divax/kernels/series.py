"""Elementary functions with their leading terms removed, so that nothing cancels near 0."""

import itertools
import math

import jax.numpy as jnp
from jax import Array

from divax.kernels.double_word import horner

# Beyond this log-ratio, the rounding errors of p and q grow less than fourfold in KL's term.
_KL_SERIES_RADIUS = 1.5
# (exp(-x) - 1 + x) / x² within that radius, to 1e-7, with four terms fewer than its series.
_KL_MINIMAX = (
    *(0.49999994, -0.166666761, 0.0416674241, -0.00833306927),
    *(0.00138715445, -0.000198554582, 2.60521283e-05, -2.79255323e-06),
)


def exp_remainder(x: Array, radius: float) -> Array:
    """`(exp(x) - 1 - x) / x²` by its series, to full precision for `|x| <= radius`."""
    precision = float(jnp.finfo(x.dtype).eps) / 2
    terms = next(n for n in itertools.count(2) if radius**n / math.factorial(n + 2) < precision)
    return horner(x, [1 / math.factorial(n + 2) for n in range(terms)])


def kl_terms(p: Array, q: Array, log_ratio: Array, common: Array) -> tuple[Array, Array]:
    """`p log(p/q) - p + q`, which is never negative, and `p - q`.

    `log_ratio` is 0 outside `common`, the classes that are in both supports.
    """
    near = common & (abs(log_ratio) < _KL_SERIES_RADIUS)
    small = jnp.where(near, log_ratio, 0.0)
    if p.dtype == jnp.float32:
        curve = small * small * horner(small, _KL_MINIMAX)
    else:
        curve = small * small * exp_remainder(-small, _KL_SERIES_RADIUS)
    term = jnp.where(near, p * curve, p * log_ratio - (p - q))
    return term, jnp.where(near, p * (small - curve), p - q)
