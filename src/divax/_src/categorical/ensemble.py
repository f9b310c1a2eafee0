"""A mixture of distributions over the same classes, which is one distribution over them.

With weights w and members p, class c has the probability m_c = Σ_k w_k p_kc. The measures read it
as logits ℓ_c = log m_c. They normalise logits themselves, and take the likeliest class's 1 - m from
the other classes, so a confident ensemble keeps its digits.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from divax._src.autodiff.slopes import with_value
from divax._src.backends.backend import Backend
from divax._src.categorical.base import Categorical
from divax._src.categorical.linear import ProjectedRows
from divax._src.categorical.logits import LogitRows
from divax._src.categorical.pairing import layout_of
from divax._src.categorical.side import Side, decode
from divax._src.categorical.tangents import differentiable_view
from divax._src.core.form import working_dtype
from divax._src.core.layout import Layout, Shape, with_rank
from divax._src.core.problems import Problem
from divax._src.core.sharding import broadcast_like
from divax._src.numerics import double_word as dw
from divax._src.numerics.logarithms import log


class Ensemble(Categorical):
    """What makes a `Mixture` categorical. The members lie along the components' last batch axis."""

    weights: Any
    components: Any

    @property
    def classes(self) -> int | None:  # type: ignore[override]
        return self.components.classes

    @property
    def is_binary(self) -> bool:  # type: ignore[override]
        return self.components.is_binary

    @property
    def tolerates_masked_rows(self) -> bool:  # type: ignore[override]
        return self.weights.tolerates_masked_rows and self.components.tolerates_masked_rows

    @property
    def probs(self) -> Array:
        """The probabilities Σ w p, with classes last. For `Bernoulli` members, that of a yes."""
        probs = self.class_probs()
        return probs[..., 1] if self.is_binary else probs

    def _probabilities(self) -> Array:
        members = self.components._probabilities()
        weights = self.weights._probabilities()[..., None]
        dtype = working_dtype(*self.arrays)
        rank = max(weights.ndim, members.ndim)
        shares = with_rank(weights.astype(dtype), rank) * with_rank(members.astype(dtype), rank)
        return shares.sum(-2)

    @property
    def shape(self) -> Shape:
        members = self.components
        members.check_is_complete()
        width: Any = members.shape[-1] if members.has_class_axis else members.classes
        return (*self.batch_shape, width)

    @property
    def arrays(self) -> tuple[Array, ...]:
        return (*self.weights.arrays, *self.components.arrays)

    def _layouts(self, layout: Layout) -> tuple[Layout, Layout]:
        """The weights' layout and the members', each with its own rows."""
        of_weights = replace(layout_of({"weights": self.weights}, -1), dtype=layout.dtype)
        batch = self.components.batch_shape
        return of_weights, replace(layout, batch=batch, axis=len(batch))

    def rows(self, layout: Layout) -> LogitRows:
        of_weights, of_members = self._layouts(layout)
        rank = len(layout.batch) + 2  # The rows, the members and the classes.
        weights = _factor(self.weights, of_weights)
        weights = jax.tree.map(lambda x: with_rank(x[..., None], rank), weights)
        members = jax.tree.map(lambda x: with_rank(x, rank), _factor(self.components, of_members))

        support = weights.support & members.support
        terms = weights.log + members.log
        top = lax.stop_gradient(jnp.where(support, terms, -jnp.inf)).max(-2, keepdims=True)
        present = top != -jnp.inf
        top = jnp.where(present, top, 0)
        # Only a term whose other factors are 0 can exceed the top. It must not overflow.
        limit = 0.9 * math.log(jnp.finfo(layout.dtype).max)
        shares = weights.linear * members.linear * jnp.exp(jnp.minimum(terms - top, limit))
        logits = top + log(jnp.where(present, shares.sum(-2, keepdims=True), 1))

        exact = dw.add(weights.exact_log, members.exact_log)
        low = _error_in_log_sum(exact, support, logits, lambda x: x.sum(-2, keepdims=True))
        valid = (weights.valid & members.valid).all(-2, keepdims=True)
        # Added and not selected, so that an invalid row's NaN reaches its gradient.
        logits = jnp.where(present, logits, -jnp.inf) + jnp.where(valid, 0, jnp.nan)
        return LogitRows(logits[..., 0, :], low=low[..., 0, :])

    def problems(self, name: str, layout: Layout) -> Iterator[Problem]:
        of_weights, of_members = self._layouts(layout)
        rank = len(layout.batch) + 1
        for rows, text in self.weights.problems(f"{name}.weights", of_weights):
            yield Problem(with_rank(rows, rank), text)
        for rows, text in self.components.problems(f"{name}.components", of_members):
            yield Problem(with_rank(rows, rank + 1).any(-2), text)


class _Factor(NamedTuple):
    """Probabilities as `linear * exp(log)`.

    On the support, `linear` is 1, and the logarithm cannot underflow. Off it `log` is 0, and
    `linear` is the probability itself: a 0 that still has a slope.
    """

    linear: Array
    log: Array
    exact_log: dw.DoubleWord
    support: Array
    valid: Array


def _factor(form: Categorical, layout: Layout) -> _Factor:
    """A form's probabilities, with those of a valid row in place of each invalid one.

    The mask is not known here. So an invalid row must pass a masked row's gradient of 0 back as 0,
    and a kept row's NaN as NaN, which finite stand-ins do.
    """
    axis = layout.class_axis
    encoded = form.rows(layout)
    finite = None
    if isinstance(encoded, ProjectedRows):
        finite = jnp.isfinite(encoded.hidden.array).all(-1, keepdims=True)
    (rows,), _ = decode((encoded,), finite, Backend(axis, layout.dtype))
    held = lax.stop_gradient(rows)
    valid = Side(held, axis, layout.dtype).valid
    valid = valid if finite is None else valid & finite
    held = held.with_filler(valid, axis)

    def with_derivatives_of(value: Array, x: Array) -> Array:
        if not jnp.issubdtype(value.dtype, jnp.floating):
            return value
        return with_value(value, broadcast_like(x.astype(value.dtype), value))

    rows = jax.tree.map(with_derivatives_of, held, rows)
    (side,) = differentiable_view((rows,), None, axis, layout.dtype).sides
    constant = Side(held, axis, layout.dtype)
    error = _error_in_log_sum(constant.log_weight_words, side.support, constant.log_sum, axis.sum)
    return _Factor(
        linear=jnp.where(side.support, 1, side.prob),
        log=jnp.where(side.support, side.log_prob, 0),
        exact_log=dw.add(constant.log_weight_words, dw.DoubleWord(-constant.log_sum, -error)),
        support=side.support,
        valid=valid,
    )


def _error_in_log_sum(
    terms: dw.DoubleWord, support: Array, rounded: Array, add_up: Callable[[Array], Array]
) -> Array:
    """The rounding error log Σ exp(terms) - rounded, given that logarithm in one float.

    Two ensembles that nearly agree differ only in these last digits. The error is tiny, so it
    equals Σ exp(terms - rounded) - 1. Multiples of eps add up exactly in a sum near 1, so each
    share is split into such a multiple and a remainder.
    """
    rounded = lax.stop_gradient(rounded)
    # A class as far down as a mask puts it has no digits to recover.
    counts = support & (abs(rounded) < 1e4) & (terms.hi - rounded > -100)
    logs = dw.subtract(terms, dw.DoubleWord(rounded, jnp.zeros_like(rounded)))
    shares = dw.exp(dw.DoubleWord(*(jnp.where(counts, x, 0) for x in logs)))
    hi, lo = (jnp.where(counts, x, 0) for x in shares)
    eps = float(jnp.finfo(rounded.dtype).eps)
    multiple = jnp.round(hi / eps) * eps
    error = (add_up(multiple) - 1) + add_up((hi - multiple) + lo)
    return jnp.where(error > -0.5, error, 0)  # It is -1 where no share counts.
