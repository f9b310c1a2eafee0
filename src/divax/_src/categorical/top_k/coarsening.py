"""Reduces a pair to k listed classes and one bucket for all the others.

With L the listed classes, both sides become distributions over k + 1 outcomes:

    p' = (p_i for i in L, 1 - Σ_L p)          q' = (q_i for i in L, Σ q_j for j not in L).

Merging outcomes can only lower an f-divergence, so the result is a lower bound of the full one. P's
bucket is its **tail**. It is given, or is inferred from the listed classes; bucket.py sums Q's.

If Q is a list too, some of q' is unknown. It is filled in as near to P as Q's list allows, which
keeps the lower bound. Apart from the classes that both list, let

    a = P's mass on the classes that only P lists          t = P's tail
    b = Q's mass on the classes that only Q lists          u = Q's tail.

By Jensen's inequality, it would be nearest to spread Q's b + u in proportion to P's a + t. But the
classes that only P lists are in Q's tail, and so can get at most u. That limit binds if ab > tu:

                  q_i, if only P lists i          Q's bucket
    ab <= tu      p_i (b + u) / (a + t)           t (b + u) / (a + t)
    ab >  tu      p_i u / a                       b

This gives every f-divergence its least value over all pairs that have these lists. The smallest
listed probability would be a tighter limit, and a wrong one: a list need not hold the likeliest.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from divax._src.autodiff.poison import poison
from divax._src.autodiff.slopes import with_value
from divax._src.backends.backend import Backend
from divax._src.backends.operation import fused
from divax._src.categorical.logits import is_masked_out
from divax._src.categorical.side import Encoding, Rows
from divax._src.categorical.top_k.bucket import (
    coarsened,
    finite_rows,
    joined,
    log_sum_exp,
    remaining_mass,
)
from divax._src.categorical.top_k.slots import Slots, distinct_slots, find_slots
from divax._src.categorical.weights import SUM_TOLERANCE
from divax._src.core.class_axis import ClassAxis
from divax._src.core.layout import Features
from divax._src.core.problems import Problem, any_of
from divax._src.numerics import double_word as dw
from divax._src.numerics.logarithms import log


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TopKRows(Encoding):
    """Normalised log-probabilities of some classes; that of the rest, and their count, if known."""

    log_probs: Features
    indices: Features
    log_tail: Array | None
    classes: int | None = field(metadata={"static": True})

    def slots(self, dtype: np.dtype) -> Slots:
        """Each listed class once."""
        return distinct_slots(self.log_probs.array.astype(dtype), self.indices.array)

    def coarsened(
        self, sides: tuple[Encoding, ...], keep: Array | None, backend: Backend
    ) -> tuple[Rows, ...]:
        return _coarsen(cast(tuple[Rows | TopKRows, ...], sides), keep, backend)

    def problems(self, axis: ClassAxis, dtype: np.dtype) -> Iterator[Problem]:
        return self.slots(dtype).faults(self.classes, self.log_tail)


def _inferred_tail(log_probs: Array) -> tuple[Array, Array, Array]:
    """The mass that `log_probs` leave, its logarithm, and that logarithm's low word."""
    held = lax.stop_gradient(log_probs)
    exact = remaining_mass(dw.DoubleWord(held, jnp.zeros_like(held)), ClassAxis(held.shape[-1]))
    tail = with_value(exact.hi, -jnp.sum(jnp.exp(log_probs), axis=-1, keepdims=True))
    positive = jnp.where(tail > 0, exact.hi, 1)
    words = dw.log_ratio(positive, jnp.ones_like(positive))
    log_tail = with_value(words.hi, log(jnp.where(tail > 0, tail, 1)))
    low = jnp.where(tail > 0, words.lo + exact.lo / positive, 0)
    return tail, jnp.where(tail > 0, log_tail, -jnp.inf), low


class _List(NamedTuple):
    """A checked list. `log_tail + tail_low` is the tail's logarithm in two floats."""

    slots: Slots
    valid: Array
    log_probs: Array
    tail: Array
    log_tail: Array
    tail_low: Array

    def rows(self, log_probs: Array, log_bucket: Array) -> Rows:
        """These k + 1 outcomes, as rows that are NaN where this list is invalid."""
        logits = poison(joined(log_probs, log_bucket), self.valid > 0)
        return finite_rows(logits, joined(jnp.zeros_like(log_probs), self.tail_low))

    def with_tail_raised(self, log_tail: Array) -> "_List":
        """This list, with its tail raised to the given one if it is below that."""
        raised = log_tail > self.log_tail
        return self._replace(
            log_tail=jnp.where(raised, log_tail, self.log_tail),
            tail_low=jnp.where(raised, 0, self.tail_low),
        )


def _log_hidden_mass(log_probs: Array, stored: np.dtype) -> Array:
    """The log of the most that rounding can hide from an inferred tail: about 1e-7 in float32.

    A confident row's tail rounds to 0. Taken at its word, that would make KL infinite, and not a
    lower bound. So a tail may be raised by this much toward the other side's.
    """
    logs = lax.stop_gradient(jnp.where(log_probs == -jnp.inf, 0, log_probs))
    spread = jnp.sum(jnp.exp(logs) * abs(logs), axis=-1, keepdims=True)
    return log(spread * float(jnp.finfo(stored).eps) + 2 * float(jnp.finfo(logs.dtype).eps))


def _teacher(
    classes: int | None, slots: Slots, log_tail: Array | None, keep: Array | None
) -> list[Array]:
    """The fields of a `_List` that follow its slots."""
    slots = slots._replace(log_probs=jnp.where(slots.indices < 0, -jnp.inf, slots.log_probs))
    log_probs = slots.log_probs if keep is None else jnp.where(keep, slots.log_probs, -1)
    invalid = any_of(rows for rows, _ in slots.faults(classes, log_tail))
    if log_tail is None:
        tail = _inferred_tail(log_probs)
    else:
        log_tail = log_tail if keep is None else jnp.where(keep, log_tail, -1)
        tail = jnp.exp(log_tail), log_tail, jnp.zeros_like(log_tail)
    valid = ~invalid if keep is None else ~(invalid & keep)
    return [valid.astype(log_probs.dtype), log_probs, *tail]


def _checked(top_k: TopKRows, keep: Array | None, backend: Backend) -> _List:
    slots = top_k.slots(backend.dtype)
    of_list = replace(backend, axis=ClassAxis(slots.indices.shape[-1]))
    # A gradient keeps a kernel's inputs, and `debug_infs` would stop at an empty slot's -inf.
    finite = slots._replace(log_probs=jnp.where(slots.indices < 0, 0, slots.log_probs))
    check = functools.partial(_teacher, top_k.classes)
    return _List(slots, *fused(check, finite, top_k.log_tail, keep, backend=of_list))


def _log_total(*logs: Array) -> Array:
    """The log of the total mass of these outcomes."""
    parts = functools.reduce(joined, logs)
    return log_sum_exp(parts, ClassAxis(parts.shape[-1]))


def _log_share(part: Array, whole: Array) -> Array:
    """`log(part / whole)` from their logarithms, where 0 / 0 is 1."""
    return jnp.where(whole == -jnp.inf, 0, part - jnp.where(whole == -jnp.inf, 0, whole))


def _two_lists(
    p_rows: TopKRows, q_rows: TopKRows, keep: Array | None, backend: Backend
) -> tuple[Rows, Rows]:
    """P, and the Q that is nearest to it, in P's slots. a, b, t and u are logarithms here."""
    p = _checked(p_rows, keep, backend)
    q = _checked(q_rows, keep, backend)
    in_q, places = find_slots(p.slots.indices, q.slots.indices)
    in_p, _ = find_slots(q.slots.indices, p.slots.indices)
    a = _log_total(jnp.where(in_q, -jnp.inf, p.log_probs))
    b = _log_total(jnp.where(in_p, -jnp.inf, q.log_probs))

    def allowing_for_rounding(
        rows: TopKRows, side: _List, only_here: Array, only_there: Array, other_tail: Array
    ) -> _List:
        """If Q's tail is inferred, and can hide h: u becomes clip(a + min(t, h) [t > b], u, u + h).

        That is as near as it can get to the mass that P has in Q's tail. P's is treated alike.
        """
        if rows.log_tail is not None:
            return side
        hidden = _log_hidden_mass(side.log_probs, rows.log_probs.array.dtype)
        unlisted = jnp.where(other_tail > only_here, jnp.minimum(other_tail, hidden), -jnp.inf)
        wanted = _log_total(only_there, unlisted)
        return side.with_tail_raised(jnp.minimum(wanted, _log_total(side.log_tail, hidden)))

    p_tail = p.log_tail
    p = allowing_for_rounding(p_rows, p, a, b, q.log_tail)
    q = allowing_for_rounding(q_rows, q, b, a, p_tail)
    t = p.log_tail
    u = q.log_tail

    is_limited = a + b > t + u
    p_rest = _log_total(a, t)
    q_rest = _log_total(b, u)
    # Dividing first makes the bucket exactly u when both sides list the same classes.
    filled = jnp.where(
        is_limited, _log_share(p.log_probs, a) + u, _log_share(p.log_probs, p_rest) + q_rest
    )
    bucket = jnp.where(is_limited, b, _log_share(t, p_rest) + q_rest)
    filled = jnp.where(p.log_probs == -jnp.inf, -jnp.inf, filled)
    q_listed = jnp.where(in_q, jnp.take_along_axis(q.log_probs, places, axis=-1), filled)
    return p.rows(p.log_probs, t), q.rows(q_listed, bucket)


def _coarsen(
    sides: tuple[Rows | TopKRows, ...], keep: Array | None, backend: Backend
) -> tuple[Rows, ...]:
    """`sides`, of which at least one is `TopKRows`, over k + 1 classes."""
    top_k, *second = (side for side in sides if isinstance(side, TopKRows))
    if second:
        return _two_lists(top_k, second[0], keep, backend)
    others = [side for side in sides if not isinstance(side, TopKRows)]
    stored = top_k.log_probs.array.dtype
    listed = _checked(top_k, keep, backend)

    coarse = None
    if others:
        partner = listed.log_probs, listed.log_tail
        coarse, log_bucket = coarsened(others[0], keep, listed.slots.indices, partner, backend)
        if top_k.log_tail is None:
            # With no class left to hold it, a tail this small is the input's rounding.
            rounding = 8 * float(max(jnp.finfo(stored).eps, jnp.finfo(jnp.float32).eps))
            limit = jnp.where(listed.slots.listed == top_k.classes, SUM_TOLERANCE, rounding)
            nothing_left = is_masked_out(log_bucket, jnp.zeros_like(log_bucket))
            is_rounding = nothing_left & (listed.tail <= limit)
            listed = listed._replace(log_tail=jnp.where(is_rounding, -jnp.inf, listed.log_tail))
            if top_k is sides[1]:
                hidden = _log_hidden_mass(listed.log_probs, stored)
                listed = listed.with_tail_raised(jnp.minimum(log_bucket, hidden))
    rows = listed.rows(listed.log_probs, listed.log_tail)
    return tuple(rows if side is top_k or coarse is None else coarse for side in sides)
