"""Rényi's divergence and entropy.

Both are log(Σ ...)/(α - 1). While the sum is near 1, it is taken as 1 + (α - 1) J, where J has
terms of one sign and is KL or -H at α = 1. Otherwise a log-sum-exp is accurate.
"""

from collections.abc import Iterator

import jax.numpy as jnp
from jax import Array, lax

from divax.distributions.form import Numbers
from divax.distributions.problems import Problem
from divax.kernels.class_axis import AxisName, ClassAxis
from divax.kernels.row_measure import RowMeasure
from divax.kernels.rows import MASKED
from divax.kernels.series import exp_remainder, kl_terms, log1p_excess
from divax.kernels.views import Pair, Side
from divax.measures.definition import Distribution, Implementation, Measure, Options, Reduction
from divax.measures.evaluate import evaluate


def _from_sum(
    total: Array, beta: Array, exponents: Array, scale: Array, present: Array, axis: ClassAxis
) -> tuple[Array, Array]:
    """Whether no class is present; and log(1 + β total) / β = log(Σ exp(scale exponents)) / β."""
    change = beta * total
    near = (change > -0.8) & (change < 4)
    top = axis.max(jnp.where(present, exponents, -jnp.inf))
    empty = top == -jnp.inf
    top = jnp.where(empty, 0, top)
    shifted = jnp.maximum(jnp.where(present, exponents - top, 0), -1e30)
    weights = axis.sum(jnp.where(present, jnp.exp(scale * shifted), 0))
    log_sum = top + jnp.log(jnp.where(empty, 1, weights)) / scale
    far = log_sum * (scale / jnp.where(near, 1, beta))
    close = jnp.where(near, total, 0) * (1 + log1p_excess(jnp.where(near, change, 0)))
    return empty, jnp.where(near, close, far)


def _maximum(x: Array, present: Array, axis: ClassAxis) -> Array:
    """The largest present entry, with its gradient shared among ties."""
    top = axis.max(jnp.where(present, x, -jnp.inf))
    ties = present & (x == top)
    return axis.sum(jnp.where(ties, x, 0)) / jnp.maximum(axis.sum(ties.astype(x.dtype)), 1)


def _renyi_divergence(pair: Pair, order: Array) -> Array:
    p, q, axis, ratio = pair.p, pair.q, pair.axis, pair.log_ratio
    alpha = jnp.where(order == jnp.inf, 2, order)
    beta = alpha - 1
    masked = (p.log_weight < MASKED) & (q.log_weight < MASKED)
    common = pair.common & ~masked
    # log(p^α q^(1 - α)) / scale, in whichever form does not cancel.
    scale = lax.stop_gradient(jnp.maximum(beta, 1))
    mixed = jnp.minimum(alpha, 1) * p.log_prob - jnp.minimum(beta, 0) * q.log_prob
    exponents = jnp.where(alpha < 1, mixed, p.log_prob / scale + beta / scale * ratio)

    # Below α = ½, the terms are those of order 1 - α with P and Q exchanged, times α/(1 - α).
    swap = alpha < 0.5
    first, second = jnp.where(swap, q.prob, p.prob), jnp.where(swap, p.prob, q.prob)
    power, lift = jnp.where(swap, -alpha, beta), jnp.where(swap, -ratio, ratio)
    kl_term, difference = kl_terms(first, second, lift, common)
    small = abs(power * lift) < 1
    x = jnp.where(small, power, 0) * lift
    tilted = jnp.exp(jnp.minimum(scale * jnp.maximum(exponents, -1e4), 30))
    terms = jnp.where(
        small,
        kl_term + first * lift * x * exp_remainder(x, 1),
        (tilted - first) / jnp.where(small, 1, power) - difference,
    )
    odds = alpha / jnp.where(alpha < 1, -beta, 1)
    terms *= jnp.where(swap, odds, 1)
    outside = jnp.where(p.support, odds * p.prob, q.prob)
    total = axis.sum(jnp.where(common, terms, outside))
    disjoint, finite = _from_sum(total, beta, exponents, scale, common, axis)

    value = jnp.where(order == jnp.inf, _maximum(ratio, common, axis), finite)
    infinite = disjoint | (pair.unsupported & (alpha >= 1))
    return jnp.where(value < 0, 0, value) + jnp.where(infinite, jnp.inf, 0)


def _renyi_entropy(p: Side, order: Array) -> Array:
    alpha = jnp.where(order == jnp.inf, 2, order)
    beta = alpha - 1
    present = p.support & (p.log_weight >= MASKED)
    log_p = jnp.where(present, p.log_prob, 0)
    small = abs(beta * log_p) < 1
    x = jnp.where(small, beta, 0) * log_p
    terms = jnp.where(
        small,
        p.prob * log_p * (1 + x * exp_remainder(x, 1)),
        (jnp.exp(alpha * log_p) - p.prob) / jnp.where(small, 1, beta),
    )
    scale = lax.stop_gradient(jnp.maximum(beta, 1))
    _, finite = _from_sum(p.axis.sum(terms), beta, alpha / scale * log_p, scale, present, p.axis)
    return 0 - jnp.where(order == jnp.inf, _maximum(log_p, present, p.axis), finite)


def _problems(alpha: Array) -> Iterator[Problem]:
    yield Problem(~(alpha >= 0), "alpha must be from 0 to inf.")


_DIVERGENCE = Measure("renyi_divergence", (RowMeasure(_renyi_divergence),), problems=_problems)
_ENTROPY = Measure("renyi_entropy", (RowMeasure(_renyi_entropy),), problems=_problems)


def renyi_divergence(
    p: Distribution,
    q: Distribution,
    alpha: Numbers,
    *,
    axis: int = -1,
    mask: Numbers | None = None,
    reduction: Reduction = "none",
    base: Numbers | None = None,
    implementation: Implementation = None,
    axis_name: AxisName = None,
    batch_axis_name: AxisName = None,
) -> Array:
    """The Rényi divergence log(Σ p^α q^(1-α)) / (α - 1), for α from 0 to `inf`.

    It is -log Q(p > 0) at α = 0, KL at 1, and log max(p/q) at `inf`. `alpha` may be traced and
    differentiated. Takes the keywords of `kl_divergence`.

    Returns:
        Shape `(...)` for inputs of shape `(..., classes)`, or a scalar if reduced.

    Examples:
        >>> print(f"{dx.renyi_divergence([0.5, 0.5], [0.125, 0.875], jnp.inf, base=2):.4f}")
        2.0000
    """
    options = Options(axis, reduction, implementation, axis_name, batch_axis_name)
    return evaluate(_DIVERGENCE, {"p": p, "q": q}, options, mask=mask, base=base, alpha=alpha)[0]


def renyi_entropy(
    p: Distribution,
    alpha: Numbers,
    *,
    axis: int = -1,
    mask: Numbers | None = None,
    reduction: Reduction = "none",
    base: Numbers | None = None,
    implementation: Implementation = None,
    axis_name: AxisName = None,
    batch_axis_name: AxisName = None,
) -> Array:
    """The Rényi entropy log(Σ p^α) / (1 - α), for α from 0 to `inf`.

    It is the log of the support's size at α = 0, H(P) at 1, and -log max(p) at `inf`. `alpha`
    may be traced and differentiated. Takes the keywords of `kl_divergence`.

    Returns:
        Shape `(...)` for inputs of shape `(..., classes)`, or a scalar if reduced.

    Examples:
        >>> print(f"{dx.renyi_entropy([0.5, 0.25, 0.25], 2.0):.4f}")
        0.9808
    """
    options = Options(axis, reduction, implementation, axis_name, batch_axis_name)
    return evaluate(_ENTROPY, {"p": p}, options, mask=mask, base=base, alpha=alpha)[0]
