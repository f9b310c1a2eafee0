"""Closed forms for Dirichlet and beta distributions.

The textbook forms subtract log-gamma values that grow like x log x. Here log Γ(x) is split
into x log x - x + h(x). The large parts cancel on paper, or become a categorical KL, and only
the slowly growing h is left to floating point.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from divax.distributions.parametric import Beta, Dirichlet
from divax.kernels.class_axis import ClassAxis
from divax.kernels.differentiable import differentiable_view
from divax.kernels.double_word import horner
from divax.kernels.operands import Operands
from divax.kernels.rows import WeightRows
from divax.kernels.series import log1p_excess, log_quotient
from divax.kernels.views import Pair

# Stirling's series holds from here on; smaller arguments are stepped up to it.
_STEPS = 8
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730)


def _ladder(x: Array) -> Array:
    """x, x + 1, ... on a new last axis."""
    return x[..., None] + lax.broadcasted_iota(x.dtype, (1,) * x.ndim + (_STEPS,), x.ndim)


def _stirling(x: Array, derivative: int) -> Array:
    """The sum in Stirling's series for h, h' or h'', in powers of 1/x² and without its sign."""
    divisors = [(2 * n * (2 * n - 1), 2 * n, 1)[derivative] for n in range(1, len(_BERNOULLI) + 1)]
    return horner(jnp.square(1 / x), [b / d for b, d in zip(_BERNOULLI, divisors, strict=True)])


def _h(x: Array) -> Array:
    step, far = 1 / _ladder(x), x + _STEPS
    series = (math.log(2 * math.pi) - jnp.log(far)) / 2 + _stirling(far, 0) / far
    return series + jnp.sum(log1p_excess(step) + jnp.log1p(step), axis=-1)


def _h_slope(x: Array) -> Array:
    step, far = 1 / _ladder(x), x + _STEPS
    return jnp.sum(step * log1p_excess(step), axis=-1) - (0.5 + _stirling(far, 1) / far) / far


def _h_curvature(x: Array, change: Array) -> Array:
    """`change² h''(x)`, from positive terms."""
    ladder, far = _ladder(x), x + _STEPS
    series = jnp.square(change / far) * (0.5 + _stirling(far, 2) / far)
    return series + jnp.sum(jnp.square(change[..., None] / ladder) / (ladder + 1), axis=-1)


def _h_gap(a: Array, b: Array, change: Array) -> Array:
    """`h(b) - h(a) - (b - a) h'(a)`; for b near a, as the integral of h'' that it equals."""
    near = abs(change) < a / 2
    small = jnp.where(near, change, 0)[..., None]
    nodes, weights = np.polynomial.legendre.leggauss(6 if a.dtype == jnp.float32 else 12)
    t, w = (
        jnp.expand_dims(x.astype(a.dtype), range(a.ndim)) for x in ((nodes + 1) / 2, weights / 2)
    )
    points = a[..., None] + t * small
    integral = jnp.sum(w * (1 - t) * _h_curvature(points, small), axis=-1)
    return jnp.where(near, integral, _h(b) - _h(a) - change * _h_slope(a))


def _concentration(form: Beta | Dirichlet) -> Array:
    if isinstance(form, Beta):
        return jnp.stack(jnp.broadcast_arrays(form.a, form.b), axis=-1)
    return form.concentration


def _with_total(x: Array) -> Array:
    return jnp.concatenate([x, x.sum(-1, keepdims=True)], axis=-1)


def _less_last(x: Array) -> Array:
    return x[..., :-1].sum(-1) - x[..., -1]


def dirichlet_entropy(p: Beta | Dirichlet) -> Array:
    """Log B(a) + (a₀ - d) ψ(a₀) - Σ (a - 1) ψ(a), where a₀ = Σ a."""
    a = _concentration(p)
    log_means = log_quotient(a, a.sum(-1, keepdims=True)).sum(-1)
    both, ones = _with_total(a), _with_total(jnp.ones_like(a))
    return log_means + _less_last(_h(both) - (both - ones) * _h_slope(both))


def dirichlet_kl(p: Beta | Dirichlet, q: Beta | Dirichlet) -> Array:
    """Log B(b) - log B(a) + Σ (a - b)(ψ(a) - ψ(a₀)), for P with a and Q with b."""
    a, b = jnp.broadcast_arrays(_concentration(p), _concentration(q))
    means = differentiable_view(
        Operands((WeightRows(b), WeightRows(a))), ClassAxis(a.shape[-1]), a.dtype
    )
    assert isinstance(means, Pair)
    gaps = _less_last(_h_gap(_with_total(a), _with_total(b), _with_total(b - a)))
    total = b.sum(-1) * means.finite_kl[..., 0] + gaps
    return jnp.where(total < 0, 0, total)
