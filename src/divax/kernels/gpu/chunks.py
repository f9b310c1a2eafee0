"""Statistics of a chunk of classes, and how chunks combine into rows.

KL's accurate form needs a row's normalisers before its terms, which would take two reads. The
chain rule gets round that: KL(P‖Q) is the KL between the chunks' masses, plus each chunk's own
KL weighted by its mass. A chunk fits in registers, so it is read once, and both parts are sums
of terms that are not negative.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from divax.kernels import double_word as dw
from divax.kernels.class_axis import ClassAxis
from divax.kernels.rows import LogitRows

Relative = None
from divax.kernels.series import kl_terms
from divax.kernels.views import Pair, Side, View

_FLOAT32 = np.dtype(np.float32)
_LOWEST = float(np.finfo(np.float32).min)

Statistics = dict[str, Array]


class _ChunkSide:
    """One distribution within a chunk. Its per-chunk numbers are scalars."""

    def __init__(self, x: Array, temperature: Array | None) -> None:
        self.top = jnp.max(x)
        top = jnp.where(self.top == -jnp.inf, 0.0, self.top)
        self.lo = None
        if temperature is None:
            # As in LogitRows, but short of the sizes at which the subtraction could overflow.
            large = (abs(top) >= -2 * math.log(np.finfo(np.float32).tiny)) & (abs(top) < 1e30)
            offset = jnp.where(large, top, 0.0)
            self.hi, self.origin = x - offset, top - offset
        else:
            # Mosaic takes the bits of vectors only.
            rows = LogitRows(x, jnp.broadcast_to(temperature, x.shape))
            relative = rows.relative(top, ClassAxis(x.size))
            self.hi = jnp.where(x == -jnp.inf, x, relative.log_hi)
            self.lo, self.origin = relative.log_lo, relative.origin
        self.weight = jnp.exp(self.hi - self.origin)
        tops = jnp.sum(jnp.where(self.weight >= 1, np.float32(1), 0.0))
        self.rest = jnp.sum(jnp.where(self.weight >= 1, 0.0, self.weight)) + (tops - 1)
        self.prob = self.weight * (1 / jnp.maximum(1 + self.rest, 1.0))

    def mean_log_weight(self, prob: Array) -> Array:
        return jnp.sum(prob * jnp.maximum(self.hi - self.origin, _LOWEST))


def chunk_statistics(
    logits: Sequence[Array], temperatures: Sequence[Array | None], sums: Sequence[str]
) -> Statistics:
    """The statistics of one chunk, with the optional `sums`. This is the kernel's arithmetic."""
    sides = [_ChunkSide(x, t) for x, t in zip(logits, temperatures, strict=True)]
    p, q = sides[0], sides[-1]
    results: Statistics = {}
    for name, side in zip("pq", sides, strict=False):
        results |= {f"{name}.top": side.top, f"{name}.rest": side.rest}
    if "entropy" in sums:
        results["p.mean"] = p.mean_log_weight(p.prob)
    if len(sides) == 1:
        return results

    results["unsupported"] = jnp.max(jnp.where(p.hi - q.hi == jnp.inf, np.float32(1), 0.0))
    if "cross_entropy" in sums:
        results["q.mean"] = q.mean_log_weight(p.prob)
    if "kl" in sums:
        # Any shift near log(Sp/Sq) will do: the drift measures what it misses.
        shift = jnp.log(jnp.maximum(1 + p.rest, 1.0)) - jnp.log(jnp.maximum(1 + q.rest, 1.0))
        shift = jnp.where(jnp.maximum(p.rest, q.rest) < 1e-4, p.rest - q.rest, shift)
        origin = dw.two_sum(p.origin, -q.origin)
        # Knuth's two-sum, which needs no selects.
        hi = p.hi - q.hi
        q_part = p.hi - hi
        lo = ((p.hi - (hi + q_part)) + (q_part - q.hi)) - origin.lo
        lo = lo if p.lo is None else lo + p.lo
        lo = lo if q.lo is None else lo - q.lo
        ratio = ((hi - origin.hi) - shift) + lo
        common = ratio == ratio
        term, difference = kl_terms(p.prob, q.prob, jnp.where(common, ratio, 0.0), common)
        results |= {"shift": shift, "kl": jnp.sum(term), "drift": jnp.sum(difference)}
    return results


def _coarse_side(chunks: Statistics, name: str, temperature: Array | None) -> tuple[Side, Relative]:
    """The distribution over chunks, with the row's normalisers; and the chunks' tops in it."""
    tops, axis = chunks[f"{name}.top"], ClassAxis(chunks[f"{name}.top"].shape[-1])
    side = Side(LogitRows(tops, temperature), axis, _FLOAT32)
    peak = Relative(side.relative.weight, *side.relative.log, 0 * side.top)
    # An empty chunk reports a rest of -1, and has weight 0. A NaN rest must still get through.
    rest = peak.weight * chunks[f"{name}.rest"]
    others = jnp.where(peak.weight >= 1, 0, peak.weight)
    side.log_sum = jnp.log1p(axis.sum(rest + others) + (axis.sum(peak.weight - others) - 1))
    side.prob = (peak.weight + rest) * jnp.exp(-side.log_sum)
    return side, peak


def combine(chunks: Statistics, temperatures: Sequence[Array | None]) -> View:
    """A view that knows the rows' statistics. `chunks` has a last axis over each row's chunks."""
    p, p_peak = _coarse_side(chunks, "p", temperatures[0])
    if "p.mean" in chunks:
        p.mean_log_weight = p.axis.sum(p.prob * (p_peak.log_hi + chunks["p.mean"]))
    if len(temperatures) == 1:
        return p

    q, q_peak = _coarse_side(chunks, "q", temperatures[1])
    pair = Pair(p, q)
    pair.unsupported = pair.axis.any(chunks["unsupported"] > 0)
    if "q.mean" in chunks:
        # An unsupported row is infinite anyway, but its gradient needs a finite mean.
        inner = jnp.where(chunks["unsupported"] > 0, 0, chunks["q.mean"])
        pair.mean_q_log_weight = pair.axis.sum(p.prob * (q_peak.log_hi + inner))
    if "kl" in chunks:
        # The kernel treats both sides alike, so equal inputs give equal chunks and exact zeros.
        pair.identical &= ~pair.axis.any((chunks["kl"] != 0) | (chunks["shift"] != 0))
        ratio = dw.add(
            dw.two_sum(p_peak.log_hi, -q_peak.log_hi),
            dw.two_sum(chunks["shift"], q.log_sum - p.log_sum),
        )
        low = ratio.lo + (p_peak.log_lo - q_peak.log_lo) + chunks["drift"]  # type: ignore[operator]
        pair.rough_log_ratio = jnp.where(pair.common & ~pair.identical, ratio.hi + low, 0)
        within = jnp.maximum(chunks["kl"] - chunks["drift"] ** 2 / 2, 0)
        pair.finite_kl += jnp.where(pair.identical, 0, pair.axis.sum(p.prob * within))
    return pair
