"""Which classes a distribution likes best. Of classes that tie, the first comes first."""

import jax.numpy as jnp
from jax import Array

from divax._src.categorical.side import Side
from divax._src.core.class_axis import ClassAxis

_LAST = jnp.iinfo(jnp.int32).max


class Ranking:
    """Each row's classes, by their `numbers`, and `scores` in the order of their probabilities.

    A probability of 0 has the score -inf. Results are floats, with a last axis of length 1.
    """

    def __init__(self, scores: Array, numbers: Array, axis: ClassAxis) -> None:
        self.scores = scores
        self.numbers = numbers
        self.axis = axis

    @classmethod
    def of(cls, side: Side) -> "Ranking":
        """The ranking of a distribution that is given class by class."""
        scores = side.rows.scores(side)
        return cls(scores, side.axis.index(scores.ndim), side.axis)

    def top_class(self) -> Array:
        """The likeliest class."""
        is_top = self.scores == self.axis.max(self.scores)
        # ~n is -n - 1, so this is the least number; kernels reduce only by the maximum.
        first = ~self.axis.max(jnp.where(is_top, ~self.numbers, ~_LAST))
        return first.astype(self.scores.dtype)

    def rank(self, number: Array) -> Array:
        """How many classes come before this one; inf if its probability is 0."""
        number = number.astype(jnp.int32)
        own = self.axis.sum(jnp.where(self.numbers == number, self.scores, 0))
        earlier = self.numbers < number
        before = (self.scores > own) | ((self.scores == own) & earlier)
        return jnp.where(own == -jnp.inf, jnp.inf, self.axis.sum(before.astype(own.dtype)))


def log_prob(side: Side, label: Array) -> Array:
    """The label's log-probability. Of logits, only that one is converted."""
    is_label = side.axis.index(label.ndim) == label.astype(jnp.int32)
    if (own := side.rows.only(side, is_label)) is not None:
        return jnp.where(own.support, own.log_weight - side.log_sum, -jnp.inf)
    return side.sum(jnp.where(is_label, jnp.where(side.support, side.log_prob, -jnp.inf), 0))
