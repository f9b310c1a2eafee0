"""What a measure's formula sees: accurate probabilities, logarithms and log-ratios.

This is also the XLA implementation. Each quantity is computed when first read, unless a
kernel has supplied it, so a formula pays only for what it uses.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from divax.kernels import double_word as dw
from divax.kernels.class_axis import ClassAxis
from divax.kernels.rows import LabelRows, Relative, Rows
from divax.kernels.series import exp_remainder, kl_terms

_DIFFERENCE_SERIES_RADIUS = 1.0
# The per-row quantities behind `Pair.log_ratio`, besides the normalisers.
LOG_RATIO_NEEDS = ("drift", "identical")


class Side:
    """One distribution a row. Per-row quantities have a class axis of length 1."""

    def __init__(self, rows: Rows, axis: ClassAxis, dtype: np.dtype) -> None:
        self.rows, self.axis, self.dtype = rows, axis, dtype

    @cached_property
    def top(self) -> Array:
        """The input's largest value."""
        return self.rows.top(self.axis, self.dtype)

    @cached_property
    def relative(self) -> Relative:
        """Each class relative to the largest."""
        # XLA would store the weights from the pass that sums them, rather than compute them
        # again. Behind the barrier it cannot see that they are the same.
        return self.rows.relative(lax.optimization_barrier(self.top), self.axis)

    @cached_property
    def support(self) -> Array:
        """Where the probability is truly positive, however far it underflows."""
        return self.rows.support(self.axis)

    @cached_property
    def log_sum(self) -> Array:
        """The logarithm of the sum of the relative weights."""
        # The top class's 1 stays out of the sum, or it would round a peaked row's tail away.
        weight = self.rows.relative(self.top, self.axis).weight
        rest, tops = self.axis.sum_both(
            jnp.where(weight >= 1, 0, weight), jnp.where(weight >= 1, weight, 0)
        )
        return jnp.log1p(rest + (tops - 1))

    @cached_property
    def valid(self) -> Array:
        """Whether the row is a distribution."""
        return self.rows.valid(self.top, self.log_sum, self.axis) & ~jnp.isnan(self.log_sum)

    @cached_property
    def prob(self) -> Array:
        """The probabilities."""
        return self.relative.weight * jnp.exp(-self.log_sum)

    @cached_property
    def log_weight(self) -> Array:
        """`log_prob + log_sum`, which is more accurate than `log_prob` for flat rows."""
        return self.relative.log_hi - self.relative.origin

    @cached_property
    def log_prob(self) -> Array:
        """The log-probabilities on the support; finite and meaningless off it."""
        return self.log_weight - self.log_sum

    @cached_property
    def unit(self) -> Array:
        """The probability that one unit of a weight stands for."""
        if isinstance(self.rows, LabelRows):
            return jnp.ones_like(self.top)
        return jnp.exp(-self.log_sum) / jnp.maximum(self.top, jnp.finfo(self.dtype).tiny)

    @cached_property
    def dominant(self) -> Array:
        """The class, if there is one, that holds most (over 77%) of the mass."""
        return (self.relative.weight >= 1) & (self.log_sum < 0.25)

    def centred(self, x: Array, mean: Array, tail: Array) -> Array:
        """`x` less its expectation `mean`. `tail` is `mean` without the dominant class's term.

        At that class the subtraction would cancel, so the result comes from the other terms.
        """
        return jnp.where(self.dominant, -x * jnp.expm1(-self.log_sum) - tail, x - mean)

    @cached_property
    def mean_log_weight(self) -> Array:
        """The expectation of `log_weight`."""
        return self.axis.sum(self.prob * self.log_weight)

    @cached_property
    def entropy(self) -> Array:
        """H(P), as a sum of two terms that are not negative."""
        return self.log_sum - self.mean_log_weight


class Pair:
    """Two distributions a row, and how they differ."""

    def __init__(self, p: Side, q: Side) -> None:
        self.p, self.q, self.axis, self.dtype = p, q, p.axis, p.dtype

    @cached_property
    def valid(self) -> Array:
        """Whether both rows are distributions."""
        return self.p.valid & self.q.valid

    @cached_property
    def common(self) -> Array:
        """The classes in both supports."""
        return self.p.support & self.q.support

    @cached_property
    def unsupported(self) -> Array:
        """Whether P has mass where Q has none."""
        return self.axis.any(self.p.support & ~self.q.support)

    @cached_property
    def identical(self) -> Array:
        """Whether the inputs are equal. XLA may round two copies of a sum differently."""
        p_tree: Any
        (p, p_tree), (q, q_tree) = map(jax.tree.flatten, (self.p.rows, self.q.rows))
        differs = self.p.support != self.q.support
        if p_tree != q_tree or p[0].dtype != q[0].dtype:
            return jnp.zeros_like(self.p.top, bool)
        for a, b in zip(p, q, strict=True):
            if a.dtype != bool:
                differs |= (dw.bits_of(a) != dw.bits_of(b)) & self.common
        return ~self.axis.any(differs)

    @cached_property
    def rough_log_ratio(self) -> Array:
        """`log_ratio + drift`: exact but for an error that all classes of a row share."""
        p, q = self.p.relative, self.q.relative
        origin = dw.two_sum(p.origin, -q.origin)
        shift = dw.two_sum(origin.hi, self.p.log_sum - self.q.log_sum)
        gap = dw.two_sum(p.log_hi, -q.log_hi)
        low = (gap.lo - origin.lo) - shift.lo
        low = low if p.log_lo is None else low + p.log_lo
        low = low if q.log_lo is None else low - q.log_lo
        return jnp.where(self.common & ~self.identical, (gap.hi - shift.hi) + low, 0)

    @cached_property
    def _kl_sums(self) -> tuple[Array, Array]:
        """The sums of `kl_terms`."""
        terms = kl_terms(self.p.prob, self.q.prob, self.rough_log_ratio, self.common)
        return self.axis.sum_both(*terms)

    @cached_property
    def drift(self) -> Array:
        """The error of the normalisers, which shows as `p - q` not summing to 0."""
        return self._kl_sums[1]

    @cached_property
    def log_ratio(self) -> Array:
        """`log(p/q)` to full relative precision on the common support, and 0 off it."""
        return jnp.where(self.common, self.rough_log_ratio - self.drift, 0)

    @cached_property
    def difference(self) -> Array:
        """`p - q`, with no cancellation."""
        near = self.common & (abs(self.log_ratio) < _DIFFERENCE_SERIES_RADIUS)
        small = jnp.where(near, self.log_ratio, 0)
        expm1 = small + small * small * exp_remainder(small, _DIFFERENCE_SERIES_RADIUS)
        return jnp.where(near, self.q.prob * expm1, self.p.prob - self.q.prob)

    @cached_property
    def finite_kl(self) -> Array:
        """KL where it is finite. The drift enters at second order, so it needs no new pass."""
        total = self._kl_sums[0] - self.drift * self.drift / 2
        return jnp.where(total < 0, 0, total)

    @cached_property
    def kl_divergence(self) -> Array:
        """KL(P‖Q)."""
        return self.finite_kl + jnp.where(self.unsupported, jnp.inf, 0)

    @cached_property
    def mean_q_log_weight(self) -> Array:
        """The expectation under P of Q's `log_weight`."""
        return self.axis.sum(self.p.prob * self.q.log_weight)

    @cached_property
    def cross_entropy(self) -> Array:
        """H(P, Q), as a sum of two terms that are not negative."""
        return self.q.log_sum - self.mean_q_log_weight + jnp.where(self.unsupported, jnp.inf, 0)

    @cached_property
    def tail_q_log_weight(self) -> Array:
        """`mean_q_log_weight` without the term of P's dominant class."""
        return self.axis.sum(jnp.where(self.p.dominant, 0, self.p.prob * self.q.log_weight))

    @cached_property
    def tail_log_ratio(self) -> Array:
        """The sum of `p * rough_log_ratio` without the term of P's dominant class."""
        return self.axis.sum(jnp.where(self.p.dominant, 0, self.p.prob * self.rough_log_ratio))


class _HardLabelPair(Pair):
    """A pair whose P is one-hot. Nothing can cancel, so the series are skipped."""

    @cached_property
    def drift(self) -> Array:
        return jnp.zeros_like(self.q.log_sum)

    @cached_property
    def identical(self) -> Array:
        return jnp.zeros_like(self.q.log_sum, bool)

    @cached_property
    def finite_kl(self) -> Array:
        return self.q.log_sum - self.mean_q_log_weight

    @cached_property
    def difference(self) -> Array:
        missing = jnp.where(self.q.dominant, -jnp.expm1(-self.q.log_sum), 1 - self.q.prob)
        return jnp.where(self.p.support, missing, -self.q.prob)


View = Side | Pair


def sides_of(view: View) -> tuple[Side, ...]:
    """P, and Q if there is one."""
    return (view.p, view.q) if isinstance(view, Pair) else (view,)


def _owner(view: View, name: str) -> tuple[View, str]:
    """Resolves a name such as `"p.top"` or `"drift"`."""
    side, _, attribute = name.rpartition(".")
    return (sides_of(view)["pq".index(side)] if side else view), attribute


def read(view: View, name: str) -> Array:
    """The quantity with this name."""
    return getattr(*_owner(view, name))


def view_of(
    rows: tuple[Rows, ...], axis: ClassAxis, dtype: np.dtype, known: Mapping[str, Array]
) -> View:
    """The view of one or two distributions, given the quantities that are already known."""
    p = rows[0]
    view: View = Side(p, axis, dtype)
    if len(rows) == 2:
        kind = Pair
        if isinstance(p, LabelRows):
            p, kind = p.beside(rows[1], axis), _HardLabelPair if p.option is None else Pair
        view = kind(Side(p, axis, dtype), Side(rows[1], axis, dtype))
    for name, quantity in known.items():
        setattr(*_owner(view, name), quantity)
    return view
