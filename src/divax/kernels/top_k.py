"""Reduces a pair to k listed classes and one bucket for all the others."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from divax.kernels import double_word as dw
from divax.kernels.class_axis import ClassAxis
from divax.kernels.poison import poison
from divax.kernels.roles import Features
from divax.kernels.rows import SUM_TOLERANCE, LogitRows, Rows, WeightRows, blank
from divax.kernels.series import with_value
from divax.kernels.views import Side


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TopKRows:
    """Normalised log-probabilities of some classes, and that of the rest if it is known."""

    log_probs: Features
    indices: Features
    log_tail: Array | None

    def repeats(self) -> Array:
        """The rows that list a class twice."""
        ordered = jnp.sort(self.indices.array, axis=-1)
        return jnp.any(ordered[..., 1:] == ordered[..., :-1], axis=-1, keepdims=True)

    def out_of_range(self, classes: int | None) -> Array:
        """The rows that list a class that does not exist."""
        indices = self.indices.array
        beyond = indices < 0 if classes is None else (indices < 0) | (indices >= classes)
        return jnp.any(beyond, axis=-1, keepdims=True)


def remaining_mass(log_probs: Array) -> Array:
    """`1 - Σ exp(log_probs)`, accurate even when the sum is within a rounding error of 1."""
    probs = jnp.exp(log_probs)
    held, logs = lax.stop_gradient((probs, log_probs))
    # One Newton step on an exact logarithm recovers the rounding error of each exponential.
    exact = dw.log_ratio(jnp.where(held > 0, held, 1), jnp.ones_like(held))
    errors = held * ((jnp.where(held > 0, logs, 0) - exact.hi) - exact.lo)
    # Multiples of this unit add up exactly, and what is left of each is too small to round.
    unit = 2 * float(jnp.finfo(probs.dtype).eps)
    coarse = jnp.round(held / unit) * unit
    total = functools.partial(jnp.sum, axis=-1, keepdims=True)
    return with_value((1 - total(coarse)) - total((held - coarse) + errors), -total(probs))


def log_sum_exp(x: Array, axis: ClassAxis) -> Array:
    """`log Σ exp(x)`, with a zero gradient where all of `x` is `-inf`."""
    top = axis.max(x)
    empty = top == -jnp.inf
    total = axis.sum(jnp.exp(x - jnp.where(empty, 0, top)))
    return top + jnp.log(jnp.where(empty, 1, total))


def split_listed(x: Array, indices: Array, axis: ClassAxis, absent: float) -> tuple[Array, Array]:
    """The entries of `x` at `indices`, and `x` with `absent` in their place."""
    batch = jnp.broadcast_shapes(x.shape[:-1], indices.shape[:-1])
    x, indices = (jnp.broadcast_to(a, (*batch, a.shape[-1])) for a in (x, indices))
    local = indices if axis.name is None else indices - lax.axis_index(axis.name) * axis.size
    local = jnp.where(local < 0, axis.size, local)  # Another shard's; it must not wrap round.
    listed = jnp.take_along_axis(x, local, axis=-1, mode="fill", fill_value=0)
    others = jnp.put_along_axis(x, local, absent, axis=-1, inplace=False, mode="drop")
    return (listed if axis.name is None else lax.psum(listed, axis.name)), others


def _coarse(rows: Rows, indices: Array, axis: ClassAxis, dtype: np.dtype) -> tuple[Rows, Array]:
    """The other side over the listed classes and the bucket, and whether the bucket is empty."""
    values = rows.values.astype(dtype)
    if isinstance(rows, LogitRows):
        support = rows.support(axis)
        top = Side(rows, axis, dtype).top
        shifted = jnp.where(support, values - top, 0)
        if rows.option is not None:
            lowest = jnp.finfo(dtype).min * jnp.minimum(lax.stop_gradient(rows.option), 1) ** 2 / 2
            shifted = jnp.maximum(shifted, lowest) / rows.option
        listed, others = split_listed(jnp.where(support, shifted, -jnp.inf), indices, axis, -np.inf)
        bucket = log_sum_exp(others, axis)
        coarse = jnp.concatenate([listed, bucket], axis=-1)
        return LogitRows(poison(coarse, rows.valid(top, top, axis))), bucket == -jnp.inf
    valid = Side(lax.stop_gradient(rows), axis, dtype).valid
    listed, others = split_listed(
        values if rows.option is None else values + rows.option, indices, axis, 0
    )
    bucket = axis.sum(others)
    return WeightRows(poison(jnp.concatenate([listed, bucket], axis=-1), valid)), bucket == 0


def coarsen(
    sides: tuple[Rows | TopKRows, ...], keep: Array | None, axis: ClassAxis, dtype: np.dtype
) -> tuple[Rows, ...]:
    """`sides`, of which one is `TopKRows`, over k + 1 classes."""
    (top_k,) = (side for side in sides if isinstance(side, TopKRows))
    others = [side for side in sides if not isinstance(side, TopKRows)]
    indices, given = top_k.indices.array, top_k.log_probs.array
    log_probs = given.astype(dtype) if keep is None else jnp.where(keep, given.astype(dtype), -1)
    tail = remaining_mass(log_probs)
    invalid = top_k.repeats() | top_k.out_of_range(axis.total_size if others else None)
    invalid |= ~(tail >= -SUM_TOLERANCE)
    log_tail = top_k.log_tail
    if log_tail is None:
        log_tail = jnp.where(tail > 0, jnp.log(jnp.where(tail > 0, tail, 1)), -jnp.inf)

    coarse = None
    if others:
        other = others[0] if keep is None else blank(others[0], keep, axis)
        coarse, nothing_left = _coarse(other, indices, axis, dtype)
        if top_k.log_tail is None:
            # With no class left to hold it, a tail this small is the input's rounding.
            rounding = 8 * float(max(jnp.finfo(given.dtype).eps, jnp.finfo(jnp.float32).eps))
            limit = SUM_TOLERANCE if indices.shape[-1] == axis.total_size else rounding
            log_tail = jnp.where(nothing_left & (tail <= limit), -jnp.inf, log_tail)
    batch = jnp.broadcast_shapes(log_probs.shape[:-1], log_tail.shape[:-1])
    parts = [jnp.broadcast_to(x, (*batch, x.shape[-1])) for x in (log_probs, log_tail)]
    listed = LogitRows(
        poison(jnp.concatenate(parts, axis=-1), ~invalid if keep is None else ~(invalid & keep))
    )
    return tuple(listed if side is top_k or coarse is None else coarse for side in sides)
