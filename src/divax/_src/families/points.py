"""Draws in a family's own coordinates, before they are rounded to floats.

Rounding a sample and then scoring it gives the wrong density wherever the floats are too coarse:
tanh u is 1 for every u above 8, most draws of Gamma(0.001) underflow, and every draw of a narrow
normal is its mean. So a draw is kept as a `Point`:

    x = chart(u),    u = anchor + offset.

The chart is the last step of the sampler, such as tanh or exp. The anchor is the centre of the
distribution and the offset is the noise, and their sum is not taken until it has to be.

A point's *score* under Q is the log-density of u, which is log q(x) + log |dx/du|. The second term
can be huge, and is the same for every Q. So a difference of scores is log p - log q, and has not
lost its digits to that term.
"""

import enum
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from divax._src.core.layout import Shape
from divax._src.families.scales import times_exp
from divax._src.numerics.angles import wrapped
from divax._src.numerics.double_word import two_sum
from divax._src.numerics.logarithms import log, log1p


class Chart(enum.Enum):
    """How the coordinate u gives the value x."""

    LINE = "x = u"
    COUNT = "x = u, as an integer"
    ANGLE = "x = u, less whole turns"
    LOG = "x = exp(u)"
    LOGIT = "x = 1 / (1 + exp(-u))"
    TANH = "x = tanh(u)"
    SIMPLEX = "x = softmax(u), over the last axis"


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Point:
    """x = chart(anchor + offset · exp(log_unit)). The arrays have one rank, and broadcast.

    Attributes:
        anchor: For a value that was given as a number, that number.
        offset: `None` stands for 0.
        log_unit: For a scale that is given by its logarithm, and so need not be a float itself.
        chart: The function of the coordinate.
        stored_as: For a value that was given as a number, the dtype that it had been rounded to.
    """

    anchor: Array
    offset: Array | None = None
    log_unit: Array | None = None
    chart: Chart = field(default=Chart.LINE, metadata={"static": True})
    stored_as: np.dtype | None = field(default=None, metadata={"static": True})

    @property
    def shape(self) -> Shape:
        """The shape of x."""
        return jnp.broadcast_shapes(*(x.shape for x in jax.tree.leaves(self)))

    def astype(self, dtype: np.dtype) -> "Point":
        """In floats. An integer with more digits than they have keeps the rest as an offset."""
        x = self.anchor
        if jnp.issubdtype(x.dtype, jnp.integer) and x.dtype.itemsize >= 4:
            anchor, offset = two_sum((x - (x & 255)).astype(dtype), (x & 255).astype(dtype))
            return replace(self, anchor=anchor, offset=offset)
        return jax.tree.map(lambda x: x.astype(dtype), self)

    @property
    def _step(self) -> Array:
        assert self.offset is not None
        return self.offset if self.log_unit is None else times_exp(self.offset, self.log_unit)

    @property
    def coordinate(self) -> Array:
        """The coordinate u, rounded."""
        return self.anchor if self.offset is None else self.anchor + self._step

    def minus(self, centre: Array) -> Array:
        """`u - centre`, with all the digits of the offset if the centre is near the anchor."""
        return replace(self, anchor=self.anchor - centre).coordinate

    def _parts(self) -> tuple[Array, Array]:
        """The coordinate and its rounding error, which is a relative error in exp(u)."""
        u = self.coordinate
        lost = two_sum(*lax.stop_gradient((self.anchor, self._step))).lo
        return u, jnp.where(abs(u) < 1000, lost, 0)

    @property
    def value(self) -> Array:
        """The value x, rounded.

        At the end of an open support the density is 0 or infinite. So a value that would round to
        that end becomes the nearest float inside.
        """
        if self.chart is Chart.LINE:
            return self.coordinate
        if self.chart is Chart.COUNT:
            return self.anchor.astype(int) + self._step.astype(int)
        if self.chart is Chart.ANGLE:
            return wrapped(self.anchor, self._step)
        if self.chart is Chart.TANH:
            return _tanh(self.coordinate)
        u, lost = self._parts()
        if self.chart is Chart.LOG:
            return _exp(u, lost)
        if self.chart is Chart.LOGIT:
            odds = jnp.exp(-_size(u)) * (1 + jnp.where(u < 0, lost, -lost))
            rarer = odds / (1 + odds)
            x = jnp.where(u < 0, rarer, 1 - rarer)
        else:
            weights = jnp.exp((u - lax.stop_gradient(u.max(-1, keepdims=True))) + lost)
            x = weights / weights.sum(-1, keepdims=True)
        return jnp.clip(x, jnp.finfo(x.dtype).tiny, 1 - jnp.finfo(x.dtype).epsneg)

    def log_slope(self, event_rank: int) -> Array | float:
        """The term log |dx/du|, for events that are the last `event_rank` axes."""
        if self.chart in (Chart.LINE, Chart.COUNT, Chart.ANGLE):
            return 0.0
        u = self.coordinate
        if self.chart is Chart.LOG:
            terms = u
        elif self.chart is Chart.LOGIT:
            terms = _log_logistic_density(u)
        elif self.chart is Chart.TANH:
            terms = _log_logistic_density(2 * u) + math.log(4)
        else:
            shifted = u - lax.stop_gradient(u.max(-1, keepdims=True))
            terms = shifted - log(jnp.exp(shifted).sum(-1, keepdims=True))
        return terms.sum(tuple(range(-event_rank, 0)))

    def readings(self, event_rank: int) -> Iterator[tuple["Point", Array | float]]:
        """The same x in each chart that holds it, the most exact first.

        With each comes log |du'/du|, which turns a score in its coordinate u' into one in u.
        """
        yield self, 0.0
        if self.chart is Chart.LOGIT and event_rank == 0:  # The unit interval lies in two others.
            u = self.coordinate
            yield Point(-_softplus(-u), chart=Chart.LOG), -_softplus(u)
            doubled = u + math.log(2)  # (1 + x) / (1 - x) = 1 + 2 exp(u).
            yield (
                Point(_softplus(doubled) / 2, chart=Chart.TANH),
                -_softplus(-doubled) - math.log(2),
            )
        if self.chart is not Chart.LINE:
            x = self.coordinate if self.chart is Chart.COUNT else self.value
            yield Point(x), self.log_slope(event_rank)


def _size(u: Array) -> Array:
    """`abs(u)`, whose derivative at 0 takes the side that `u < 0` does."""
    return jnp.where(u < 0, -u, u)


def _softplus(u: Array) -> Array:
    return jnp.where(u < 0, 0, u) + log1p(jnp.exp(-_size(u)))


def _log_logistic_density(u: Array) -> Array:
    return -_size(u) - 2 * log1p(jnp.exp(-_size(u)))


def tanh_edge(dtype: np.dtype) -> float:
    """The u beyond which tanh u is stored as 1.

    That is where 1 - tanh u, about 2 exp(-2u), is half of the last step below 1. In float32 it
    would be 9, but XLA's tanh reaches 1 at 8, and actions from either sampler should score alike.
    """
    return 8.0 if dtype == jnp.float32 else math.log(4 / float(jnp.finfo(dtype).epsneg) - 1) / 2


@jax.custom_jvp
def _exp(u: Array, lost: Array) -> Array:
    return jnp.clip(jnp.exp(u) * (1 + lost), jnp.finfo(u.dtype).tiny, jnp.finfo(u.dtype).max)


@_exp.defjvp
def _exp_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    x = _exp(*primals)
    return x, jnp.where(x < jnp.finfo(x.dtype).max, x, 0) * tangents[0]


@jax.custom_jvp
def _tanh(u: Array) -> Array:
    """Near ±1, XLA's tanh is several floats off, which is a large error in 1 - |x|."""
    size = _size(u)
    decayed = jnp.exp(-2 * size)
    far = jnp.where(size > tanh_edge(u.dtype), 1, 1 - 2 * decayed / (1 + decayed))
    return jnp.where(size < 1, jnp.tanh(u), jnp.where(u < 0, -far, far))


# From the result, so that the backward pass keeps one array.
_tanh.defjvps(lambda tangent, x, u: tangent * ((1 - x) * (1 + x)))


# A draw of one form, or a tuple of those of a product's parts.
Points: TypeAlias = "Point | tuple[Points, ...]"


def is_point(x: object) -> bool:
    """An `is_leaf` for the draws of a product, which are tuples of points."""
    return isinstance(x, Point)


def values_of(points: Points) -> Any:
    """The samples that these points round to."""
    return jax.tree.map(lambda point: point.value, points, is_leaf=is_point)


def log_prob_from(scores: Array, points: Points) -> Array:
    """The log-density of x, from the scores of its points. Their further axes are the event."""
    for point in jax.tree.leaves(points, is_leaf=is_point):
        slope = point.log_slope(len(point.shape) - scores.ndim)
        scores = scores - jnp.asarray(slope).astype(scores.dtype)
    return scores


def draw(distribution: Any, key: Array, shape: Shape) -> tuple[Points, Array]:
    """Points of anything that has samples, and their scores under it.

    The points have a gradient only if the distribution is reparameterised.
    """
    if hasattr(distribution, "_draw_points"):
        return distribution._draw_points(key, shape)
    x, log_prob = distribution.sample_and_log_prob(key, shape)
    return jax.tree.map(Point, x), log_prob


def score(form: Any, points: Points) -> Array:
    """The scores of any distribution's points, under a form."""
    if hasattr(form, "_score_points"):
        return form._score_points(points)
    assert isinstance(points, Point)
    return form.log_prob(points.value) + points.log_slope(len(form.event_shape))
