"""Hellinger distance, total variation and chi-squared."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from divax.distributions.form import Numbers
from divax.kernels.class_axis import AxisName, ClassAxis
from divax.kernels.gradients import renormalised
from divax.kernels.row_measure import Gradient, RowMeasure
from divax.kernels.series import finite_exp, quotient, safe_exp, safe_sqrt
from divax.kernels.views import Pair
from divax.measures.definition import Distribution, Implementation, Measure, Options, Reduction
from divax.measures.evaluate import evaluate
from divax.measures.terms import Ordered, at_least_zero, ordered


def _drift(order: Ordered, gap: Array, axis: ClassAxis) -> Array:
    """Σ (p - q) from `|p - q|`. It is the normalisers' error, which enters at second order."""
    return axis.sum(lax.stop_gradient(jnp.where(order.p_larger, gap, -gap)))


def _hellinger_sums(pair: Pair) -> tuple[Ordered, Array, Array]:
    """The classes in order; ½ Σ (√p - √q)²; and the overlap Σ √(pq), which is 1 less that."""
    order = ordered(pair, power=0.5)
    root_gap = order.larger * order.shortfall
    total, overlap = pair.axis.sum_both(root_gap * order.shortfall, order.larger * order.ratio)
    drift = _drift(order, root_gap * (1 + order.ratio), pair.axis)
    return order, at_least_zero((total - drift * drift / 4) / 2), overlap


def _squared_hellinger(pair: Pair) -> Array:
    _, distance, overlap = _hellinger_sums(pair)
    return jnp.where(distance < 0.5, distance, 1 - overlap)  # Each is accurate when it is small.


def _total_variation(pair: Pair) -> Array:
    sign = lax.stop_gradient(jnp.sign(pair.difference))  # Unlike abs, it gives slope 0 at 0.
    overlap = jnp.where(sign > 0, pair.q.prob, pair.p.prob)
    distance, overlap = pair.axis.sum_both(sign * pair.difference / 2, overlap)
    return jnp.where(distance < 0.5, distance, 1 - overlap)


def _lead(pair: Pair, order: Ordered, exp: Callable[[Array], Array]) -> Array:
    """`larger² / q` on the common support, and q off it."""
    # Where q is tiny beside p it comes from logarithms: it can be large though both underflow.
    tiny = order.gap > 40
    lead = quotient(pair.p.prob, jnp.where(tiny | ~pair.common, 1, order.ratio))
    lead = jnp.where(tiny, exp(pair.p.log_prob + order.gap), lead)
    return jnp.where(order.p_larger & pair.common, lead, pair.q.prob)


def _chi_squared(pair: Pair) -> Array:
    order = ordered(pair)
    total = pair.axis.sum(_lead(pair, order, safe_exp) * order.shortfall**2)
    total -= _drift(order, order.larger * order.shortfall, pair.axis) ** 2
    return at_least_zero(total) + jnp.where(pair.unsupported, jnp.inf, 0)


def _chi_squared_gradient(in_p: bool, pair: Pair) -> Array:
    """With r = p/q, a term's slope is 2 (r - 1) in p, and 1 - r² in q."""
    order, side = ordered(pair), pair.p if in_p else pair.q
    above = order.p_larger & pair.common
    ceiling = jnp.finfo(pair.dtype).max / (4 * pair.axis.total_size)  # So that sums stay finite.
    lead = jnp.minimum(_lead(pair, order, finite_exp), ceiling)
    factor = order.shortfall * (2 if in_p else 1 + order.ratio)
    factor = jnp.where(above == in_p, factor, -factor)
    growth = jnp.minimum(finite_exp(order.gap * (1 if in_p else 2)), ceiling)
    moment = factor * jnp.where(above, lead, side.prob)
    return renormalised(side, moment, factor * jnp.where(above, growth, 1))


_HELLINGER = Measure("hellinger_distance", (RowMeasure(_squared_hellinger),), finish=safe_sqrt)
_TOTAL_VARIATION = Measure("total_variation", (RowMeasure(_total_variation),))
_CHI_SQUARED = Measure(
    "chi_squared_divergence",
    (
        RowMeasure(
            _chi_squared,
            gradients=tuple(
                Gradient(functools.partial(_chi_squared_gradient, x), ("identical",))
                for x in (True, False)
            ),
        ),
    ),
)


def hellinger_distance(
    p: Distribution,
    q: Distribution,
    *,
    axis: int = -1,
    mask: Numbers | None = None,
    reduction: Reduction = "none",
    implementation: Implementation = None,
    axis_name: AxisName = None,
    batch_axis_name: AxisName = None,
) -> Array:
    """The Hellinger distance √(½ Σ (√p - √q)²), from 0 to 1.

    Takes the keywords of `kl_divergence`, except `base`.

    Returns:
        Shape `(...)` for inputs of shape `(..., classes)`, or a scalar if reduced.

    Examples:
        >>> print(f"{dx.hellinger_distance([0.5, 0.5], [1.0, 0.0]):.4f}")
        0.5412
    """
    options = Options(axis, reduction, implementation, axis_name, batch_axis_name)
    return evaluate(_HELLINGER, {"p": p, "q": q}, options, mask=mask)[0]


def total_variation(
    p: Distribution,
    q: Distribution,
    *,
    axis: int = -1,
    mask: Numbers | None = None,
    reduction: Reduction = "none",
    implementation: Implementation = None,
    axis_name: AxisName = None,
    batch_axis_name: AxisName = None,
) -> Array:
    """The total variation distance ½ Σ |p - q|, from 0 to 1.

    Takes the keywords of `kl_divergence`, except `base`.

    Returns:
        Shape `(...)` for inputs of shape `(..., classes)`, or a scalar if reduced.

    Examples:
        >>> print(f"{dx.total_variation([0.6, 0.3, 0.1], [0.3, 0.3, 0.4]):.4f}")
        0.3000
    """
    options = Options(axis, reduction, implementation, axis_name, batch_axis_name)
    return evaluate(_TOTAL_VARIATION, {"p": p, "q": q}, options, mask=mask)[0]


def chi_squared_divergence(
    p: Distribution,
    q: Distribution,
    *,
    axis: int = -1,
    mask: Numbers | None = None,
    reduction: Reduction = "none",
    implementation: Implementation = None,
    axis_name: AxisName = None,
    batch_axis_name: AxisName = None,
) -> Array:
    """Pearson's divergence Σ (p - q)² / q.

    Takes the keywords of `kl_divergence`, except `base`.

    Returns:
        Shape `(...)` for inputs of shape `(..., classes)`, or a scalar if reduced.

    Examples:
        >>> print(f"{dx.chi_squared_divergence([0.8, 0.2], [0.5, 0.5]):.4f}")
        0.3600
    """
    options = Options(axis, reduction, implementation, axis_name, batch_axis_name)
    return evaluate(_CHI_SQUARED, {"p": p, "q": q}, options, mask=mask)[0]
