"""Statistics of a chunk of classes, and how chunks merge. This is the kernel's arithmetic.

KL's accurate form needs a row's normalisers before its terms, which would take two reads. KL's
chain rule gets round that. Split the classes into chunks c, with masses P(c) and Q(c), and let
P|c and Q|c be the distributions renormalised within c. Then

    KL(P‖Q) = Σ_c [P(c) log(P(c)/Q(c)) - P(c) + Q(c)] + Σ_c P(c) KL(P|c ‖ Q|c).

No term is negative, and a chunk's own KL needs only its own classes. A class is a chunk of one, so
`merge` serves at every level: a thread's running total, the threads of a block, and the blocks.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from divax._src.numerics import double_word as dw
from divax._src.numerics.series import kl_terms

_LOWEST = np.finfo(np.float32).min
_ZERO = np.float32(0)
_ONE = np.float32(1)
# Beyond this, subtracting the top is exact for every class whose weight does not underflow.
_LARGE_OFFSET = -2 * math.log(np.finfo(np.float32).tiny)


class Mass(NamedTuple):
    """One side's mass in a chunk: `exp(top / T) * (1 + rest)`.

    The top class's 1 stays out of `rest`, or it would round a peaked row's tail away.
    """

    top: Array
    rest: Array | None = None


class Divergence(NamedTuple):
    """How P and Q differ, given that the class is in the chunk.

    Attributes:
        kl: The KL, where it is finite.
        shift: A rounded `log((1 + p.rest) / (1 + q.rest))`.
        drift: What `shift` misses.
        unsupported: 1 if P has mass where Q has none, else 0.
    """

    kl: Array
    shift: Array
    drift: Array
    unsupported: Array


class Chunk(NamedTuple):
    """Some classes of a row. For a single class, all but the tops are `None`.

    Attributes:
        masses: P's, and Q's if there is one.
        mean_log_weight: The expectation under P of `(logit - top) / T`.
        divergence: `None` if there is no Q.
    """

    masses: tuple[Mass, ...]
    mean_log_weight: Array | None = None
    divergence: Divergence | None = None


class Tempering(NamedTuple):
    """`1 / T` for each side, and P's temperature over Q's."""

    inverses: tuple[Array, ...]
    ratio: dw.DoubleWord


class ChunkAxis(NamedTuple):
    """How to reduce the arrays that hold chunks side by side."""

    max: Callable[[Array], Array]
    sum: Callable[[Array], Array]


_KEEP_APART = ChunkAxis(lambda x: x, lambda x: x)


def _total(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)


def _indicator(condition: Array) -> Array:
    return jnp.where(condition, _ONE, _ZERO)


class _Side:
    """One side's distribution over the chunks."""

    def __init__(self, masses: Sequence[Mass], inverse: Array | None, over: ChunkAxis) -> None:
        def tempered(x: Array) -> Array:
            return x if inverse is None else x * inverse

        top = over.max(functools.reduce(lax.max, (mass.top for mass in masses)))
        finite_top = jnp.where(top == -jnp.inf, _ZERO, top)
        # Two floats cannot hold a huge offset, the logit and its error. Past 1e30, x - offset
        # could overflow.
        large = (tempered(abs(finite_top)) >= _LARGE_OFFSET) & (abs(finite_top) < 1e30)
        offset = jnp.where(large, finite_top, _ZERO)
        self.logits = [mass.top - offset for mass in masses]
        self.origin = finite_top - offset
        self.log_weights = [tempered(x - self.origin) for x in self.logits]

        weights = [jnp.exp(x) for x in self.log_weights]
        # A knock-out: all weights but one of the largest go to the rest.
        largest = weights[0]
        others = []
        for weight in weights[1:]:
            others.append(lax.min(largest, weight))
            largest = lax.max(largest, weight)
        others.append(jnp.where(largest >= 1, _ZERO, largest))
        for i, mass in enumerate(masses):
            if mass.rest is not None:
                others.append(weights[i] * mass.rest)
                weights[i] += others[-1]
        # A chunk with no mass gets a rest of -1.
        self.rest = over.sum(_total(others)) + (over.sum(_indicator(largest >= 1)) - 1)
        self.mass = Mass(top, self.rest)
        self.sum = jnp.maximum(1 + self.rest, _ONE)
        unit = 1 / self.sum
        self.probs = [weight * unit for weight in weights]


def _difference(a: Array, b: Array, tempering: Tempering | None) -> dw.DoubleWord:
    """`a - b` exactly, with `b` brought to P's temperature."""
    low = None
    if tempering is not None:
        # Mosaic takes the bits of vectors only.
        product = dw.two_product(b, jnp.broadcast_to(tempering.ratio.hi, b.shape))
        low = product.lo + b * tempering.ratio.lo
        b = product.hi
    # Knuth's two-sum, which needs no selects.
    hi = a - b
    b_part = a - hi
    lo = (a - (hi + b_part)) + (b_part - b)
    return dw.DoubleWord(hi, lo if low is None else lo - low)


def _divergence(
    p: _Side,
    q: _Side,
    inner: Sequence[Divergence | None],
    tempering: Tempering | None,
    over: ChunkAxis,
) -> Divergence:
    # Any shift near log(Sp/Sq) will do. Both sides are treated alike, so equal inputs give zeros.
    peaked = jnp.maximum(p.rest, q.rest) < 1e-4
    shift = jnp.where(peaked, p.rest - q.rest, jnp.log(p.sum) - jnp.log(q.sum))
    origin = _difference(p.origin, jnp.broadcast_to(q.origin, q.logits[0].shape), tempering)
    terms = []
    differences = []
    unsupported = []
    within = []
    for i, own in enumerate(inner):
        a = p.logits[i]
        b = q.logits[i]
        gap = _difference(a, b, tempering)
        hi = gap.hi - origin.hi
        lo = gap.lo - origin.lo
        if tempering is not None:
            hi = hi * tempering.inverses[0]
            lo = lo * tempering.inverses[0]
        if own is None:
            ratio = (hi - shift) + lo
        else:
            ratio = (hi + (own.shift - shift)) + (lo + own.drift)
            within.append(p.probs[i] * own.kl)
            unsupported.append(own.unsupported > 0)
        common = abs(ratio) < jnp.inf
        if tempering is not None:
            # A class masked with finfo.min may overflow, and must stay in the support.
            rough = lax.max(p.log_weights[i], _LOWEST) - lax.max(q.log_weights[i], _LOWEST)
            ratio = jnp.where(common, ratio, rough)
            common = lax.min(a, b) > -jnp.inf
        term, difference = kl_terms(p.probs[i], q.probs[i], jnp.where(common, ratio, _ZERO), common)
        terms.append(term)
        differences.append(difference)
        unsupported.append(a - b == jnp.inf)
    # The sum of p - q is 1 - exp(-drift), and the drift adds half its square to the terms.
    missed = over.sum(_total(differences))
    excess = missed * missed / 2
    return Divergence(
        jnp.maximum(over.sum(_total(terms + within)) - excess, _ZERO),
        shift,
        missed + excess,
        over.max(_indicator(functools.reduce(operator.or_, unsupported))),
    )


def merge(
    chunks: Sequence[Chunk], tempering: Tempering | None, over: ChunkAxis = _KEEP_APART
) -> Chunk:
    """The union of all `chunks`, and of whatever `over` reduces."""
    sides = [
        _Side(masses, None if tempering is None else tempering.inverses[i], over)
        for i, masses in enumerate(zip(*(chunk.masses for chunk in chunks), strict=True))
    ]
    p = sides[0]
    means = []
    for chunk, prob, log_weight in zip(chunks, p.probs, p.log_weights, strict=True):
        own = chunk.mean_log_weight
        means.append(prob * lax.max(log_weight if own is None else log_weight + own, _LOWEST))
    inner = [chunk.divergence for chunk in chunks]
    return Chunk(
        tuple(side.mass for side in sides),
        over.sum(_total(means)),
        _divergence(p, sides[1], inner, tempering, over) if len(sides) == 2 else None,
    )
