"""Fast all-pairs tables for the measures that factor, with a bound on each entry's rounding.

These forms cancel when two rows are close. The bound says which entries to compute again.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from divax.kernels import double_word as dw
from divax.kernels.class_axis import long_sum
from divax.measures.f_divergences import hellinger_distance
from divax.measures.jensen_shannon import js_distance, js_divergence
from divax.measures.shannon import cross_entropy, kl_divergence
from divax.measures.terms import at_most

# On repeated values, the rounding errors of a sum in sequence all lean one way. So a matrix product
# takes few classes at a time, and groups of classes are added with their rounding errors.
_PRODUCT_CLASSES = 64
_GROUP = 256
# XLA on CPU runs smaller groups about eight times slower.
_JS_CLASSES = 16
_BLOCK_ENTRIES = 2**20


class Estimate(NamedTuple):
    """How to estimate a measure from log-probabilities of shapes (N, classes) and (M, classes).

    Attributes:
        table: Returns the values in nats, and the size of the terms that cancel in each.
        power: The measure is that value to this power.
    """

    table: Callable[[Array, Array], tuple[Array, Array]]
    power: float = 1


def _in_groups(x: Array, size: int) -> Array:
    """`x`, padded with zeros and cut along its first axis into groups of at most `size`."""
    size = min(size, len(x))
    return jnp.pad(x, [(0, -len(x) % size), (0, 0)]).reshape(-1, size, x.shape[1])


def _sum_over_groups(term: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    """The sum of `term`'s tables over groups of classes, which it gets as first axes."""
    b_groups = _in_groups(b.T, _GROUP)

    def add(total: dw.DoubleWord, group: tuple[Array, Array]) -> tuple[dw.DoubleWord, None]:
        return dw.two_sum(total.hi, term(*group) + total.lo), None

    def of_rows(rows: Array) -> Array:
        zeros = jnp.zeros_like(rows[:, :1] + b[:, :1].T)
        groups = _in_groups(rows.T, _GROUP), b_groups
        return lax.scan(add, dw.DoubleWord(zeros, zeros), groups)[0].hi

    blocks = lax.map(of_rows, _in_groups(a, max(1, _BLOCK_ENTRIES // len(b))))
    return blocks.reshape(-1, len(b))[: len(a)]


def _inner(a: Array, b: Array) -> Array:
    def product(a: Array, b: Array) -> Array:
        runs = zip(_in_groups(a, _PRODUCT_CLASSES), _in_groups(b, _PRODUCT_CLASSES), strict=True)
        products = [jnp.matmul(x.T, y, precision=lax.Precision.HIGHEST) for x, y in runs]
        return sum(products[1:], products[0])

    return _sum_over_groups(product, a, b)


def _finite(log_probs: Array) -> Array:
    return jnp.where(log_probs == -jnp.inf, 0, log_probs)


def _entropies(log_probs: Array) -> Array:
    return -long_sum(jnp.exp(log_probs) * _finite(log_probs), axis=-1)


def _infinite_if_unsupported(table: Array, log_p: Array, log_q: Array) -> Array:
    def marked() -> Array:
        has, lacks = (x.astype(table.dtype) for x in (log_p != -jnp.inf, log_q == -jnp.inf))
        return table + jnp.where(has @ lacks.T > 0, jnp.inf, 0)

    return lax.cond(jnp.any(log_q == -jnp.inf), marked, lambda: table)


def _cross_entropy(log_p: Array, log_q: Array) -> tuple[Array, Array]:
    table = 0 - _inner(jnp.exp(log_p), _finite(log_q))
    return _infinite_if_unsupported(table, log_p, log_q), jnp.zeros_like(table)


def _kl(log_p: Array, log_q: Array) -> tuple[Array, Array]:
    table, entropy = _cross_entropy(log_p, log_q)[0], _entropies(log_p)[:, None]
    return table - entropy, jnp.broadcast_to(entropy, table.shape)


def _squared_hellinger(log_p: Array, log_q: Array) -> tuple[Array, Array]:
    overlap = _inner(jnp.exp(log_p / 2), jnp.exp(log_q / 2))
    return 1 - overlap, overlap


def _js(log_p: Array, log_q: Array) -> tuple[Array, Array]:
    """H(M) - (H(P) + H(Q)) / 2. It does not factor, but takes one logarithm a term."""

    # Adding whole tables, a few classes at a time, is elementwise work that XLA fuses. A
    # reduction over the classes would first store all its terms.
    def add_group(total: Array, group: tuple[Array, Array]) -> tuple[Array, None]:
        mixtures = [a[:, None] + b[None] for a, b in zip(*group, strict=True)]
        return total - sum(m * jnp.log(jnp.where(m > 0, m, 1)) for m in mixtures), None

    def part_of_entropy(half_p: Array, half_q: Array) -> Array:
        zeros = jnp.zeros_like(half_p[:1].T + half_q[:1])
        groups = _in_groups(half_p, _JS_CLASSES), _in_groups(half_q, _JS_CLASSES)
        return lax.scan(add_group, zeros, groups)[0]

    mixtures = _sum_over_groups(part_of_entropy, jnp.exp(log_p) / 2, jnp.exp(log_q) / 2)
    table = mixtures - (_entropies(log_p)[:, None] + _entropies(log_q)[None]) / 2
    return at_most(table, math.log(2)), 1 + mixtures


ESTIMATES: dict[Callable[..., Array], Estimate] = {
    cross_entropy: Estimate(_cross_entropy),
    kl_divergence: Estimate(_kl),
    js_divergence: Estimate(_js),
    js_distance: Estimate(_js, 0.5),
    hellinger_distance: Estimate(_squared_hellinger, 0.5),
}
