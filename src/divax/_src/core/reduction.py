"""Masks, weights, units and reductions, on plain arrays with one number a row."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from divax._src.autodiff.poison import poison
from divax._src.core.keywords import Keywords
from divax._src.core.layout import Layout, Shared, with_rank
from divax._src.core.sharding import split_alike
from divax._src.numerics.logarithms import log
from divax._src.numerics.sums import long_sum


def unchanged(value: Array, **parameters: object) -> Array:
    """The `postprocess` of most measures."""
    return value


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Reducer:
    """Takes a measure from each row's raw value in nats to what the user asked for.

    The arrays have the batch's rank and then an axis of length 1. `None` costs nothing.

    Attributes:
        keep: The rows that count.
        valid: The rows whose keywords and parameters are valid.
        weights: What each row's value is multiplied by.
        base: The base of the logarithm.
        divisor: If the rows are summed: 1, or for a mean the kept rows' total weight.
        parameters: The measure's own numbers, by name.
        postprocess: Takes a raw value and the parameters, as a distance takes a square root.
        log_power: The power of the logarithm in the result, which says how `base` scales it.
    """

    keep: Array | None
    valid: Array | None = None
    weights: Array | None = None
    base: Array | None = None
    divisor: Array | None = None
    parameters: dict[str, Any] = field(default_factory=dict)
    postprocess: Callable[..., Array] = field(default=unchanged, metadata={"static": True})
    log_power: float = field(default=1, metadata={"static": True})

    def masked(self, keep: Array | None = None) -> "Reducer":
        """With `keep` as a further mask, and harmless numbers in every masked row."""
        if (keep := kept_by_all(self.keep, keep)) is None:
            return self
        parameters = {
            name: jnp.where(keep, x, 0.5) if _is_float_by_row(x) else x
            for name, x in self.parameters.items()
        }
        valid = None if self.valid is None else self.valid | ~keep
        base = None if self.base is None else jnp.where(keep, self.base, 2)
        return replace(self, keep=keep, valid=valid, base=base, parameters=parameters)

    def row_values(self, value: Array) -> Array:
        """Each row's weighted value in its final unit: NaN if it is invalid, and 0 if masked."""
        value, reducer = split_alike((value, self), value.ndim)
        value = reducer.postprocess(value, **reducer.parameters)
        if reducer.base is not None:
            value /= log(reducer.base) ** reducer.log_power
        if reducer.weights is not None:
            value *= reducer.weights
        value = value if reducer.valid is None else poison(value, reducer.valid)
        return value if reducer.keep is None else jnp.where(reducer.keep, value, 0)

    def divided(self, total: Array) -> Array:
        """A sum of `row_values` as its part of the result."""
        return total if self.divisor is None else total / self.divisor


def _is_float_by_row(x: Array | Shared) -> bool:
    return not isinstance(x, Shared) and x.shape[-1] == 1 and jnp.issubdtype(x.dtype, jnp.floating)


def kept_by_all(*masks: Array | None) -> Array | None:
    """The rows that every mask keeps, or `None` if none is set."""
    given = [mask for mask in masks if mask is not None]
    return functools.reduce(jnp.logical_and, given) if given else None


def divisor_of(
    keywords: Keywords, layout: Layout, keep: Array | None, weights: Array | None
) -> Array | None:
    """What the sum of the rows is divided by, or `None` if they are not summed."""
    if keywords.reduction == "none":
        return None
    total = jnp.ones((), layout.dtype)
    if keywords.reduction == "mean":
        each = total if weights is None else weights
        each = with_rank(each if keep is None else jnp.where(keep, each, 0), len(layout.batch) + 1)
        # In floats, as there may be more rows than an int32 counts. Shares repeat along some axes.
        total = long_sum(each)
        for rows, given in zip(layout.batch, each.shape, strict=False):
            total *= jnp.asarray(rows if given == 1 else 1, layout.dtype)
        # A mean of the shards' means would weight their rows unequally.
        if keywords.batch_axis_name is not None:
            total = lax.psum(total, keywords.batch_axis_name)
    return with_rank(jnp.where(total == 0, 1, total), len(layout.batch) + 1)


def reduced(values: Array, keywords: Keywords) -> Array:
    """The result of a call, from its rows' values or from the parts of their sum."""
    if keywords.reduction == "none":
        return values[..., 0]
    shards = keywords.batch_axis_name
    return jnp.sum(values) if shards is None else lax.psum(jnp.sum(values), shards)
