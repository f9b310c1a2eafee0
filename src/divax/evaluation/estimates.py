"""Fast all-pairs tables for the measures that factor, with a bound on each entry's rounding.

These forms cancel when two rows are close. The bound says which entries to compute again.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from divax.measures.f_divergences import hellinger_distance
from divax.measures.jensen_shannon import js_distance, js_divergence
from divax.measures.shannon import cross_entropy, kl_divergence
from divax.measures.terms import at_most

# XLA on CPU runs smaller groups about eight times slower.
_GROUP = 16


class Estimate(NamedTuple):
    """How to estimate a measure from log-probabilities of shapes (N, classes) and (M, classes).

    Attributes:
        table: Returns the values in nats, and the size of the terms that cancel in each.
        power: The measure is that value to this power.
    """

    table: Callable[[Array, Array], tuple[Array, Array]]
    power: float = 1


def _inner(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b.T, precision=lax.Precision.HIGHEST)


def _finite(log_probs: Array) -> Array:
    return jnp.where(log_probs == -jnp.inf, 0, log_probs)


def _entropies(log_probs: Array) -> Array:
    return -jnp.sum(jnp.exp(log_probs) * _finite(log_probs), axis=-1)


def _infinite_if_unsupported(table: Array, log_p: Array, log_q: Array) -> Array:
    def marked() -> Array:
        missing = _inner(*(x.astype(table.dtype) for x in (log_p != -jnp.inf, log_q == -jnp.inf)))
        return table + jnp.where(missing > 0, jnp.inf, 0)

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

    def in_groups(log_probs: Array) -> Array:
        half = jnp.pad(jnp.exp(log_probs.T) / 2, [(0, -log_probs.shape[1] % _GROUP), (0, 0)])
        return half.reshape(-1, _GROUP, len(log_probs))

    # Adding whole tables, a few classes at a time, is elementwise work that XLA fuses. A
    # reduction over the classes would first store all its terms.
    def add_group(total: Array, group: tuple[Array, Array]) -> tuple[Array, None]:
        mixtures = [a[:, None] + b[None] for a, b in zip(*group, strict=True)]
        return total - sum(m * jnp.log(jnp.where(m > 0, m, 1)) for m in mixtures), None

    zeros = jnp.zeros_like(log_p[:, :1] + log_q[:, :1].T)
    mixtures = lax.scan(add_group, zeros, (in_groups(log_p), in_groups(log_q)))[0]
    table = mixtures - (_entropies(log_p)[:, None] + _entropies(log_q)[None]) / 2
    return at_most(table, math.log(2)), 1 + mixtures


ESTIMATES: dict[Callable[..., Array], Estimate] = {
    cross_entropy: Estimate(_cross_entropy),
    kl_divergence: Estimate(_kl),
    js_divergence: Estimate(_js),
    js_distance: Estimate(_js, 0.5),
    hellinger_distance: Estimate(_squared_hellinger, 0.5),
}
