"""The divergences of a report. They share one log-ratio, and so cost little more than KL alone."""

import math

import jax.numpy as jnp
from jax import Array

from divax._src.categorical.measurement import Formula
from divax._src.categorical.pair import Pair
from divax._src.measures.cross_entropy import CROSS_ENTROPY
from divax._src.measures.entropy import row_entropy
from divax._src.measures.kl import KL
from divax._src.measures.total_variation import row_total_variation
from divax._src.numerics.ratio import log1p_excess_near_zero


def _kl_terms(pair: Pair) -> tuple[Array, Array]:
    """The terms of KL(P‖Q) and of KL(Q‖P), from one log-ratio r: pr - p + q and p - q - qr.

    Near r = 0 the second would cancel. But the two are alike there, and add up to (p - q) r.
    """
    difference = pair.rough_difference
    ratio = pair.rough_log_ratio
    forward = pair.remainder
    far = difference - pair.q.prob * ratio
    return forward, jnp.where(pair.near, difference * ratio - forward, far)


def _reverse_kl(pair: Pair) -> Array:
    total = jnp.maximum(pair.sum(_kl_terms(pair)[1]) - pair.drift**2 / 2, 0)
    return jnp.where(pair.unsupported_by_p, jnp.inf, total)


def _js(pair: Pair) -> Array:
    """JS from KL's terms, at half the cost of `js_divergence`'s formula, which does without them.

    With d = |p - q| and t = d / (p + q), twice a term is k + d (log(1 + t) / t - 1), where k is
    KL's term from the smaller probability to the larger. That cancels at most half of k.
    """
    forward, reverse = _kl_terms(pair)
    gap = abs(pair.rough_difference)
    t = gap / (pair.p.prob + pair.q.prob + jnp.finfo(pair.dtype).tiny)
    terms = jnp.where(pair.rough_difference > 0, reverse, forward) + gap * log1p_excess_near_zero(t)
    return jnp.clip(pair.sum(terms) / 2 - pair.drift**2 / 8, 0, math.log(2))


DIVERGENCES = {
    "kl_divergence": KL,
    "entropy_p": Formula(lambda pair: row_entropy(pair.p)),
    "entropy_q": Formula(lambda pair: row_entropy(pair.q)),
    "cross_entropy": CROSS_ENTROPY,
    "reverse_kl": Formula(_reverse_kl),
    "js_divergence": Formula(_js),
    "total_variation": Formula(row_total_variation),
}
