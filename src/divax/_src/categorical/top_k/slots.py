"""Cleans a top-k list as inference servers give it, and finds the rows that cannot be one."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from divax._src.backends.operation import fused
from divax._src.categorical.weights import SUM_TOLERANCE
from divax._src.core.class_axis import ClassAxis
from divax._src.core.problems import Problem, skip_rows_advice

# Up to this many slots, comparing every pair of them takes the place of a sort.
_FEW_SLOTS = 64
# Indices are int32, so this bounds a class count that nobody has given.
_MOST_CLASSES = 2**31
# The relative rounding of a log-probability that has ever been stored as bfloat16.
_LOG_ROUNDING = 2**-7


class Slots(NamedTuple):
    """Each listed class once, in any order. An empty slot has index -1 and log-probability -inf.

    `conflicting` marks the rows that gave one class two different log-probabilities.
    """

    log_probs: Array
    indices: Array
    conflicting: Array

    @property
    def listed(self) -> Array:
        """The number of listed classes in each row."""
        return jnp.sum(self.indices >= 0, axis=-1, keepdims=True, dtype=jnp.int32)

    @property
    def mass(self) -> Array:
        """The probability of the listed classes."""
        return jnp.sum(jnp.exp(self.log_probs), axis=-1, keepdims=True)

    def faults(self, classes: int | None, log_tail: Array | None) -> Iterator[Problem]:
        """The rows that are no distribution's list. "{name}" stands for the argument."""
        from_logits = "use TopK.from_logits on the whole row"
        unused = "give each unused slot the index -1"
        yield Problem(
            self.conflicting & ~jnp.isnan(self.mass),
            "{name} has repeated indices with different log-probabilities in a row. Keep one of "
            f"them, and {unused}.",
        )
        yield Problem(
            jnp.any(self.indices > (classes or _MOST_CLASSES) - 1, axis=-1, keepdims=True),
            "{name} has an index out of range. Check that both sides share one vocabulary, and "
            f"{unused}.",
        )
        yield Problem(
            self.mass == jnp.inf,
            "{name} has a huge or infinite log-probability. If these are logits, "
            f"{from_logits}; if they came from there, a logit was +inf: look for an overflow.",
        )
        # All of such a row is bucket, so it would agree with any other and lower a mean.
        empty = "{name} has a row with no class left: every slot is empty."
        yield Problem(self.listed == 0, skip_rows_advice(empty))
        if log_tail is not None:
            yield Problem(
                abs(self.mass + jnp.exp(log_tail) - 1) > SUM_TOLERANCE,
                "{name} has log_probs and log_tail that do not make up a mass of 1. Give both as "
                f"logarithms of probabilities, or {from_logits}.",
            )
            return
        not_normalised = f"so its log_probs are not normalised. If they are logits, {from_logits}."
        yield Problem(
            self.mass > 1 + SUM_TOLERANCE,
            f"{{name}} has probabilities that sum to more than 1, {not_normalised}",
        )
        yield Problem(
            self._leaves_too_much(classes),
            "{name} has probabilities that are too small to be the largest of a distribution, "
            f"{not_normalised} To list classes other than the likeliest, pass "
            "log_tail=log1p(-exp(log_probs).sum(-1)).",
        )

    def _leaves_too_much(self, classes: int | None) -> Array:
        """The rows with 1 - mass > (unlisted classes) * (largest listed probability).

        No distribution whose likeliest class is listed has such a tail, but logits at a negative
        offset do. The smallest listed probability would give a tighter bound, and a wrong one:
        a server lists the sampled token too, however unlikely it was.
        """
        largest = jnp.exp(jnp.max(self.log_probs, axis=-1, keepdims=True) * (1 - _LOG_ROUNDING))
        unlisted = float(classes or _MOST_CLASSES) - self.listed.astype(largest.dtype)
        return 1 - self.mass > unlisted * largest + SUM_TOLERANCE


def distinct_slots(log_probs: Array, indices: Array) -> Slots:
    """The list with its empty slots in one spelling, and each repeat of a class emptied."""
    empty = (indices < 0) | (log_probs == -jnp.inf)
    log_probs = jnp.where(empty, -jnp.inf, log_probs)
    indices = jnp.where(empty, -1, indices)
    if indices.shape[-1] <= _FEW_SLOTS:
        return _by_pairs(log_probs, indices)
    # Sorting the indices alone is the cheaper sort, and is all that a list with no repeats needs.
    repeats = _follows_its_like(jnp.sort(indices, axis=-1, stable=False))
    unchanged = Slots(log_probs, indices, jnp.zeros_like(empty[..., :1]))
    slots: Slots = lax.cond(
        repeats.any(), lambda: _by_sorting(log_probs, indices), lambda: unchanged
    )
    return slots


def find_slots(wanted: Array, listed: Array) -> tuple[Array, Array]:
    """Whether each wanted class is among those listed in its row, and in which slot."""
    if listed.shape[-1] <= _FEW_SLOTS:
        same = wanted[..., :, None] == listed[..., None, :]
        slots = jnp.where(same, ClassAxis(listed.shape[-1]).index(same.ndim), 0).max(-1)
    else:
        order = jnp.argsort(listed, axis=-1)
        search = jnp.vectorize(partial(jnp.searchsorted, method="sort"), signature="(n),(k)->(k)")
        ranks = search(jnp.take_along_axis(listed, order, axis=-1), wanted)
        slots = jnp.take_along_axis(order, ranks, axis=-1, mode="clip")
    return (wanted >= 0) & (jnp.take_along_axis(listed, slots, axis=-1) == wanted), slots


def _earlier_twins(*arrays: Array) -> list[Array]:
    """For one slot against all: 0 if no earlier one has its class, 1 if they agree, else 2."""
    own_slot, own_index, own_log_prob, slots, indices, log_probs = arrays
    same = (slots < own_slot) & (indices == own_index)
    code = jnp.where(same, jnp.where(log_probs == own_log_prob, 1, 2), 0)
    return [jnp.max(code.astype(jnp.int32), axis=-1, keepdims=True).astype(log_probs.dtype)]


def _by_pairs(log_probs: Array, indices: Array) -> Slots:
    arrays = ClassAxis(indices.shape[-1]).index(indices.ndim), indices, lax.stop_gradient(log_probs)
    each = [x[..., :, None] for x in arrays]
    against = [x[..., None, :] for x in arrays]
    twins = fused(_earlier_twins, *each, *against)[0][..., 0]
    return _emptied(log_probs, indices, twins > 0, twins > 1)


def _by_sorting(log_probs: Array, indices: Array) -> Slots:
    indices, log_probs = lax.sort((indices, log_probs), num_keys=1)
    repeats = _follows_its_like(indices)
    return _emptied(
        log_probs, indices, repeats, repeats & (log_probs != jnp.roll(log_probs, 1, -1))
    )


def _follows_its_like(ordered: Array) -> Array:
    later = ClassAxis(ordered.shape[-1]).index(ordered.ndim) > 0
    return later & (ordered >= 0) & (ordered == jnp.roll(ordered, 1, axis=-1))


def _emptied(log_probs: Array, indices: Array, repeats: Array, differs: Array) -> Slots:
    return Slots(
        jnp.where(repeats, -jnp.inf, log_probs),
        jnp.where(repeats, -1, indices),
        jnp.any(differs, axis=-1, keepdims=True),
    )
