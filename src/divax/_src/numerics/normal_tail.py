"""The logarithm of a normal distribution's tail, from operations that the CPU kernel has.

For z >= 0 and t = 1 / (1 + z/√8),

    P(Z > z) = exp(-z²/2) · t · exp(g(t)) / 2,

where g is so smooth on 0 <= t <= 1 that one polynomial gives it.
"""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from divax._src.autodiff.slopes import Slopes, with_slopes
from divax._src.numerics.double_word import horner
from divax._src.numerics.logarithms import log, log1p
from divax._src.numerics.ratio import divide


def _exact_g(t: float) -> float:
    w = 2 / t - 2  # z/√2
    if w < 3:
        return math.log(math.erfc(w) / t) + w * w
    fraction = w  # Laplace's continued fraction, as erfc itself would underflow.
    for n in range(100, 0, -1):
        fraction = w + n / 2 / fraction
    return -math.log(math.sqrt(math.pi) * fraction * t)


@functools.cache
def _coefficients(degree: int) -> list[float]:
    """The coefficients of g, in powers of 2t - 1."""
    chebyshev = np.polynomial.Chebyshev.interpolate(
        lambda nodes: np.array([_exact_g((node + 1) / 2) for node in nodes]), degree
    )
    return np.real(chebyshev.convert(kind=np.polynomial.Polynomial).coef).tolist()


def _parts(z: Array) -> tuple[Array, Array]:
    """exp(-z²/2), and the tail beyond |z| over that."""
    t = 1 / (1 + jnp.minimum(jnp.where(z < 0, -z, z), 1e30) / math.sqrt(8))
    g = horner(2 * t - 1, _coefficients(11 if z.dtype == jnp.float32 else 26))
    return jnp.exp(-z * (z / 2)), t * jnp.exp(g) / 2


def _slopes(z: Array, wanted: Array) -> Slopes:
    """Minus the density over the tail."""
    bell, scaled = _parts(z)
    hazard = jnp.where(z < 0, bell / (1 - bell * scaled), divide(jnp.ones_like(z), scaled))
    return [jnp.where(wanted, -hazard / math.sqrt(2 * math.pi), 0)]


@with_slopes(_slopes)
def log_normal_tail(z: Array, wanted: Array) -> Array:
    """log P(Z > z) where it is `wanted`, and else 0. Elsewhere, the CPU kernel skips the work."""
    bell, scaled = _parts(z)
    return jnp.where(wanted, jnp.where(z < 0, log1p(-bell * scaled), log(scaled) - z * (z / 2)), 0)
