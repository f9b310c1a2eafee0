"""Closed forms for normal distributions."""

import math

import jax.numpy as jnp
from jax import Array, lax

from divax.distributions.parametric import MultivariateNormal, Normal
from divax.kernels.series import exp_excess, log_quotient


def _log_times(scale: Array, constant: float) -> Array:
    """`log(scale * constant)`, accurate where that crosses 0."""
    inverse = scale.dtype.type(1 / constant)
    return log_quotient(scale, jnp.full_like(scale, inverse)) + math.log(float(inverse) * constant)


def _entropy(scale: Array) -> Array:
    return _log_times(scale, math.sqrt(2 * math.pi * math.e))


def normal_entropy(p: Normal) -> Array:
    """log(σ √(2πe))."""
    return _entropy(p.scale) + 0 * p.loc  # The product passes a NaN on.


def normal_cross_entropy(p: Normal, q: Normal) -> Array:
    """log(σq √(2π)) + (σp² + (μp - μq)²) / (2 σq²)."""
    # H + KL keeps the gradient accurate near P, but its two terms cancel when σp is much smaller.
    spread = jnp.square(p.scale / q.scale) + jnp.square((p.loc - q.loc) / q.scale)
    value = _log_times(q.scale, math.sqrt(2 * math.pi)) + spread / 2
    total = normal_entropy(p) + normal_kl(p, q)
    return jnp.where(abs(jnp.square(p.scale / q.scale) - 1) < 0.5, total, value)


def normal_kl(p: Normal, q: Normal) -> Array:
    """(r - 1 - log r + z²) / 2, where r is the ratio of the variances and z = (μp - μq) / σq."""
    shift = (p.loc - q.loc) / q.scale
    return (exp_excess(2 * log_quotient(p.scale, q.scale)) + shift * shift) / 2


def _diagonal(matrix: Array) -> Array:
    return jnp.diagonal(matrix, axis1=-2, axis2=-1)


def _solve(factor: Array, x: Array) -> Array:
    batch = jnp.broadcast_shapes(factor.shape[:-2], x.shape[:-2])
    factor, x = (jnp.broadcast_to(a, batch + a.shape[-2:]) for a in (factor, x))
    return lax.linalg.triangular_solve(factor, x, left_side=True, lower=True)


def _covariance(form: MultivariateNormal) -> tuple[Array, Array]:
    """The covariance as an exact part and a small remainder."""
    if form.covariance is not None:
        return form.covariance, jnp.zeros_like(form.covariance)
    # Rounded to a coarse grid in each row, the factor multiplies without rounding.
    factor = form.factor
    norms = jnp.linalg.norm(lax.stop_gradient(factor), axis=-1, keepdims=True)
    unit = jnp.ldexp(jnp.ones_like(norms), jnp.frexp(norms)[1] - jnp.finfo(factor.dtype).nmant // 2)
    head = jnp.round(lax.stop_gradient(factor) / unit) * unit
    tail = factor - head

    def product(a: Array, b: Array) -> Array:
        return jnp.matmul(a, b.mT, precision=lax.Precision.HIGHEST)

    return product(head, head), product(tail, factor) + product(head, tail)


def multivariate_entropy(p: MultivariateNormal) -> Array:
    """The sum of the entropies of the factor's diagonal."""
    unnoticed = 0 * p.loc.sum(-1) + 0 * p.factor.sum((-2, -1))  # The products pass a NaN on.
    return _entropy(_diagonal(p.factor)).sum(-1) + unnoticed


def multivariate_kl(p: MultivariateNormal, q: MultivariateNormal) -> Array:
    """KL in coordinates where Q is standard, as a sum of terms that are not negative.

    There P has a Cholesky factor M, and KL is half the sum of the squared shift, the squared
    entries below M's diagonal, and `m² - 1 - log m²` along it.
    """
    p_factor, q_factor = p.factor, q.factor
    # Two rounded factors lose a small difference, so M then comes from the covariances' own.
    (p_head, p_tail), (q_head, q_tail) = _covariance(p), _covariance(q)
    change = _solve(q_factor, _solve(q_factor, (p_head - q_head) + (p_tail - q_tail)).mT)
    near = jnp.sum(jnp.square(lax.stop_gradient(change)), (-2, -1), keepdims=True) < 0.25
    change = jnp.where(near, change, 0)
    identity = jnp.expand_dims(
        jnp.eye(change.shape[-1], dtype=change.dtype), range(change.ndim - 2)
    )
    below = jnp.tril(
        jnp.where(near, jnp.linalg.cholesky(identity + change), _solve(q_factor, p_factor)), -1
    )
    squares = jnp.sum(below * below, axis=-1)
    log_variance = jnp.where(
        near[..., 0],
        jnp.log1p(jnp.where(near[..., 0], _diagonal(change) - squares, 0)),
        2 * log_quotient(_diagonal(p_factor), _diagonal(q_factor)),
    )
    shift = _solve(q_factor, (p.loc - q.loc)[..., None])[..., 0]
    return jnp.sum(exp_excess(log_variance) + squares + shift * shift, axis=-1) / 2
