"""Pieces that several measures are built from."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from divax._src.autodiff.slopes import with_value
from divax._src.categorical.pair import Pair
from divax._src.numerics.series import decay


class Ordered(NamedTuple):
    """Each class seen from its larger probability, so that no exponential can overflow.

    Attributes:
        p_larger: Whether the larger one is P's.
        larger: The larger probability.
        gap: `|log(p/q)|` on the common support, and 0 off it.
        ratio: The smaller over the larger, `exp(-gap)`; 0 off the common support.
        shortfall: `1 - ratio`, without cancellation.
    """

    p_larger: Array
    larger: Array
    gap: Array
    ratio: Array
    shortfall: Array


def ordered(pair: Pair) -> Ordered:
    """Orders each class by `rough_log_ratio`."""
    log_ratio = pair.rough_log_ratio
    p_larger = jnp.where(pair.common, log_ratio >= 0, pair.p.support)
    larger = jnp.where(p_larger, pair.p.prob, pair.q.prob)
    gap = jnp.where(p_larger, log_ratio, -log_ratio)
    ratio, shortfall = decay(gap)
    ratio = jnp.where(pair.common, ratio, 0)
    shortfall = jnp.where(pair.common, shortfall, 1)
    return Ordered(p_larger, larger, gap, ratio, shortfall)


def at_least_zero(value: Array) -> Array:
    """`value`, or 0 if rounding took it below that. Its derivatives are kept."""
    return jnp.where(value < 0, with_value(0, value), value)


def at_most(value: Array, bound: Array | float) -> Array:
    """`value`, or exactly its upper `bound` if only rounding separates the two."""
    reached = value > bound * (1 - 8 * float(jnp.finfo(value.dtype).eps))
    return jnp.where(reached, with_value(bound, value), value)


def by_overlap(distance: Array, overlap: Array) -> Array:
    """`distance`, which equals `1 - overlap`: each is accurate when it is small."""
    return jnp.where(distance < 0.5, distance, 1 - overlap)


def both_gradients(function: Callable[..., Array]) -> tuple[Callable[..., Array], ...]:
    """The gradients in P and in Q, from a function whose first argument is whether it is in P."""
    return tuple(functools.partial(function, in_p) for in_p in (True, False))
