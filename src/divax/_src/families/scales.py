"""Divergences between two scales of one shape, which several families share.

With x = log(the ratio of the means), two exponential distributions have KL = e^x - 1 - x. Two
centred normals have half of that, with x for their variances. So it is with Rényi's divergence.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from divax._src.autodiff.slopes import Slopes, with_slopes
from divax._src.families.renyi_orders import finite_order, skewed
from divax._src.numerics.ratio import (
    Ratio,
    divide,
    log1p_excess_near_zero,
    quotient,
    reciprocal,
    relative_excess,
    saturate,
)
from divax._src.numerics.series import decay, exp_remainder


@with_slopes(lambda scale, constant: [reciprocal(scale)])
def log_times(scale: Array, *, constant: float) -> Array:
    """`log(scale * constant)`, accurate where that crosses 0."""
    inverse = scale.dtype.type(1 / constant)
    return Ratio(scale, jnp.full_like(scale, inverse)).log + math.log(float(inverse) * constant)


def _times_expm1(factor: float, x: Array) -> Array:
    far = times_exp(jnp.full_like(x, factor), x) - factor
    small = jnp.where(abs(x) < 1, x, 0)
    return jnp.where(abs(x) < 1, factor * (small + small * small * exp_remainder(small, 1)), far)


@with_slopes(lambda x, factor: [_times_expm1(factor, x)])
def exp_excess(x: Array, *, factor: float) -> Array:
    """`factor * (exp(x) - 1 - x)`, which overflows only if the whole does."""
    root = jnp.exp(x / 2)
    far = (factor * root) * root - factor * (1 + saturate(x))
    return jnp.where(abs(x) < 1, factor * x * x * exp_remainder(x, 1), far)


def _times_exp_slopes(x: Array, power: Array) -> Slopes:
    return times_exp(jnp.ones_like(x), power), times_exp(x, power)


@with_slopes(_times_exp_slopes)
def times_exp(x: Array, power: Array) -> Array:
    """`x * exp(power)`, which may be finite where the exponential is not. It saturates."""
    root = saturate(jnp.exp(power / 2))
    return saturate(x * root * root)


def _scale_kl_slopes(x: Array, y: Array) -> Slopes:
    excess = relative_excess(x, y)
    return divide(excess, x), -divide(excess, y)


@with_slopes(_scale_kl_slopes)
def scale_kl(x: Array, y: Array) -> Array:
    """KL between the exponential distributions with these means."""
    return Ratio(x, y).itakura_saito


def _decay_of_size(x: Array) -> tuple[Array, Array]:
    return decay(jnp.where(x < 0, -x, x))


def blended_mean(x: Array, alpha: Array) -> tuple[Array, Array]:
    """α mean(Q) + (1 - α) mean(P) over the larger mean (or 1), and where that is positive."""
    ratio, shortfall = _decay_of_size(x)
    alpha = finite_order(alpha)
    first = jnp.where(x < 0, alpha, 1 - alpha)
    second = jnp.where(x < 0, 1 - alpha, alpha)
    blend = jnp.where(second < 0, 1 - second * shortfall, first + second * ratio)
    blend = jnp.where(first < 0, ratio + first * shortfall, blend)
    return jnp.where(blend > 0, blend, 1), blend > 0


def _scale_renyi(x: Array, alpha: Array, excess: Array | None) -> Array:
    ratio, shortfall = _decay_of_size(x)
    swap, beta, factor = skewed(alpha)
    x = jnp.where(swap, -x, x)
    cap = math.log(jnp.finfo(x.dtype).max) - 2
    near = abs(x) < 1
    beyond = x > cap
    e = jnp.where(x < 0, -shortfall, quotient(shortfall, jnp.where(abs(x) > cap, 1, ratio)))
    e = jnp.where(beyond, math.exp(cap), e)
    if excess is not None:
        e = jnp.where((beta > 0) & ~beyond, excess, e)
    diverges = (beta * e >= 1) | (beyond & (alpha >= 1))
    u = -beta * jnp.where(diverges, 0, e)

    # While u is small, log(1 + u)/u is a series, in which β = 0 is no special case.
    mild = (u > -0.5) & (u < 1)
    small = jnp.where(near, x, 0)
    bend = e * log1p_excess_near_zero(jnp.where(mild, u, 0))
    curve = jnp.where(near, small * small * exp_remainder(small, 1), e - x)
    logarithm = log_times(1 + u, constant=1) + jnp.where(beyond, x - cap, 0)
    value = jnp.where(mild, curve + bend, logarithm * (-1 / jnp.where(beta == 0, 1, beta)) - x)
    return factor * value + jnp.where(diverges, jnp.inf, 0)


def _scale_renyi_slopes(x: Array, alpha: Array, excess: Array | None) -> Slopes:
    """In x it is α e/(1 - β e). The slope in α is seldom needed, and is left to JAX."""
    shortfall = _decay_of_size(x)[1]
    blend, _ = blended_mean(x, alpha)
    in_x = quotient(finite_order(alpha) * jnp.where(x < 0, -shortfall, shortfall), blend)
    _, in_alpha = jax.jvp(lambda a: _scale_renyi(x, a, excess), (alpha,), (jnp.ones_like(alpha),))
    return in_x, in_alpha


@with_slopes(_scale_renyi_slopes)
def scale_renyi(x: Array, alpha: Array, excess: Array | None, /) -> Array:
    """Rényi's divergence -log(1 - β e)/β - x, with β = α - 1 and e = exp(x) - 1.

    It is `inf` if β e >= 1. Give `excess`, which is e, if it is known better than x tells.
    """
    return _scale_renyi(x, alpha, excess)
