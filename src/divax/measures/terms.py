"""Pieces that several measures are built from."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from divax.kernels.series import with_value
from divax.kernels.views import Pair


class Ordered(NamedTuple):
    """Each class seen from its larger probability, so that no exponential can overflow.

    Attributes:
        p_larger: Whether the larger one is P's.
        larger: The larger probability.
        gap: `|log(p/q)|` on the common support, and 0 off it.
    """

    p_larger: Array
    larger: Array
    gap: Array


def ordered(pair: Pair, log_ratio: Array) -> Ordered:
    """Orders each class by the sign of `log_ratio`."""
    p_larger = jnp.where(pair.common, log_ratio >= 0, pair.p.support)
    larger = jnp.where(p_larger, pair.p.prob, pair.q.prob)
    return Ordered(p_larger, larger, jnp.where(p_larger, log_ratio, -log_ratio))


def at_most(value: Array, bound: Array | float) -> Array:
    """`value`, or exactly its upper `bound` if only rounding separates the two."""
    reached = value > bound * (1 - 8 * float(jnp.finfo(value.dtype).eps))
    return jnp.where(reached, with_value(jnp.zeros_like(value) + bound, value), value)
