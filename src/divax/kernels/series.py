"""Elementary functions with their leading terms removed, so that nothing cancels near 0."""

import itertools
import math

import jax.numpy as jnp
from jax import Array

from divax.kernels.double_word import horner


def exp_remainder(x: Array, radius: float) -> Array:
    """`(exp(x) - 1 - x) / x²` by its series, to full precision for `|x| <= radius`."""
    precision = float(jnp.finfo(x.dtype).eps) / 2
    terms = next(n for n in itertools.count(2) if radius**n / math.factorial(n + 2) < precision)
    return horner(x, [1 / math.factorial(n + 2) for n in range(terms)])
