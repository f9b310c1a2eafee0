"""How a formula reads one distribution: `Rows` encode it, and a `Side` derives the rest.

Every array has the same rank, with classes last. Per-row numbers have length 1 there, and batch
axes broadcast. A class's weight is its probability over the largest of its row, so the weights lie
in [0, 1] and their sum cannot overflow, whatever the input's scale.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from divax._src.backends.fusion import fused
from divax._src.core.class_axis import ClassAxis
from divax._src.core.problems import any_of
from divax._src.numerics import double_word as dw
from divax._src.numerics.logarithms import log1p
from divax._src.numerics.series import exp_of_negative


class ExactLog(NamedTuple):
    """Log-weights in two floats, as `(hi - origin) + lo`. `hi` is `-inf` for an absent class.

    Leaving `origin` apart lets plain logits stand for their own logarithms, with no rounding.
    """

    hi: Array
    lo: Array | None
    origin: Array


class Rows(ABC):
    """The arrays behind a categorical form: logits, weights or labels.

    `top` is the row's largest input. Where divax itself computed and rounded the values, a field
    `low` holds what that took off each log-weight, and is a constant to derivatives.
    """

    values: Array
    # Whether the values are logarithms. Gradients are then in the log-weights, and else in p.
    log_space: ClassVar[bool] = False

    @property
    def is_one_hot(self) -> bool:
        """Whether each row is certain of one class, by construction."""
        return False

    @abstractmethod
    def top(self, axis: ClassAxis, dtype: np.dtype) -> Array:
        """The largest input of each row."""

    @abstractmethod
    def support(self, top: Array, axis: ClassAxis) -> Array:
        """The classes whose probability is not 0."""

    @abstractmethod
    def weight(self, top: Array, axis: ClassAxis) -> Array:
        """The weights."""

    @abstractmethod
    def log_weight(self, top: Array, axis: ClassAxis) -> Array:
        """Their logarithms on the support."""

    @abstractmethod
    def exact_log(self, top: Array, axis: ClassAxis) -> ExactLog:
        """The same, to twice a float's precision."""

    @abstractmethod
    def faults(self, top: Array, log_sum: Array, axis: ClassAxis) -> dict[str, Array]:
        """The rows that are no distribution, under a name for each reason. NaN is no fault."""

    @abstractmethod
    def tangents(self, side: "Side", tangent: Self) -> dict[str, Array]:
        """Forward mode: those of `weight` and `log_weight`. A field of `tangent` may be `None`."""

    @abstractmethod
    def gradient(self, side: "Side", field: str, natural: Array, factor: Array) -> Array:
        """Reverse mode: `factor` times the gradient in a field, from what a `Gradient` returns."""

    def valid(self, top: Array, log_sum: Array, axis: ClassAxis) -> Array:
        """Whether each row is a distribution."""
        return ~any_of([jnp.isnan(top), *self.faults(top, log_sum, axis).values()])

    def unmasked(self, side: "Side") -> Array:
        """As `Side.unmasked`."""
        return side.support

    def prob_per_unit(self, side: "Side") -> Array:
        """As `Side.prob_per_unit`."""
        return side.top_prob / jnp.maximum(side.top, jnp.finfo(side.dtype).tiny)

    def filler(self, axis: ClassAxis) -> Array | bool:
        """The values of some valid row."""
        return False

    def with_filler(self, keep: Array, axis: ClassAxis) -> Self:
        """These rows with each masked one replaced by a valid one."""
        values = self.values
        if jnp.issubdtype(values.dtype, jnp.floating) and values.dtype.itemsize < 4:
            values = values.astype(jnp.float32)  # Rows that share it add gradients in float32.
        others = jax.tree.map(lambda x: jnp.where(keep, x, x.dtype.type(1)), self)
        filler = jnp.asarray(self.filler(axis), values.dtype)
        return replace(others, values=jnp.where(keep, values, filler))


class View(ABC):
    """What a formula sees. Each quantity is computed when first read, unless it was supplied.

    So a formula pays only for what it uses. XLA runs this code, and the CPU kernel is generated
    from it.
    """

    axis: ClassAxis
    dtype: np.dtype

    @property
    @abstractmethod
    def valid(self) -> Array:
        """Whether each row is made of distributions."""

    @property
    @abstractmethod
    def sides(self) -> tuple["Side", ...]:
        """P, and Q if there is one."""

    def sum(self, x: Array) -> Array:
        """The sum over the classes."""
        return self.axis.sum(x)

    def any(self, x: Array) -> Array:
        """Whether any class is true."""
        return self.axis.any(x)

    def _owner(self, name: str) -> tuple["View", str]:
        side, _, attribute = name.rpartition(".")
        return (self.sides["pq".index(side)] if side else self), attribute

    def read(self, name: str) -> Array:
        """The quantity or `statistic` with a name such as `"p.top"` or `"drift"`."""
        return _STATISTICS[name](self) if name in _STATISTICS else getattr(*self._owner(name))

    def supply(self, known: Mapping[str, Array]) -> None:
        """Sets quantities by name, so that they are not computed."""
        for name, quantity in known.items():
            setattr(*self._owner(name), quantity)

    def primals(self) -> dict[str, Array]:
        """The quantities from which all others derive. See tangents.py."""
        names = [f"{side}.{name}" for side in "pq"[: len(self.sides)] for name in _PRIMALS]
        return {name: self.read(name) for name in names}


_PRIMALS = (
    *("weight", "log_weight", "log_sum", "top_prob", "prob_per_unit"),
    *("top", "support", "dominant", "valid"),
)
_STATISTICS: dict[str, Callable[[Any], Array]] = {}
ViewType = TypeVar("ViewType", bound=View)


def statistic(function: Callable[[ViewType], Array]) -> Callable[[ViewType], Array]:
    """Makes a measure's own per-row sum a quantity of the view: cached, and known by its name."""

    @functools.wraps(function)
    def cached(view: ViewType) -> Array:
        if function.__name__ not in vars(view):
            setattr(view, function.__name__, function(view))
        return getattr(view, function.__name__)

    _STATISTICS[function.__name__] = cached
    return cached


class Side(View):
    """One distribution a row, with P's probabilities p as weights w = p / max(p)."""

    def __init__(self, rows: Rows, axis: ClassAxis, dtype: np.dtype) -> None:
        self.rows, self.axis, self.dtype = rows, axis, dtype

    @property
    def sides(self) -> tuple["Side", ...]:
        return (self,)

    @cached_property
    def top(self) -> Array:
        """The input's largest value."""
        return self.rows.top(self.axis, self.dtype)

    @cached_property
    def weight(self) -> Array:
        """Each class's probability over the largest of its row."""
        # XLA (jaxlib 0.10.2) would store the weights from the pass that sums them, which costs
        # more than computing them again. Behind the barrier it cannot see that they are the same.
        return self.rows.weight(lax.optimization_barrier(self.top), self.axis)

    @cached_property
    def support(self) -> Array:
        """Where the probability is truly positive, however far it underflows."""
        return self.rows.support(self.top, self.axis)

    @cached_property
    def unmasked(self) -> Array:
        """The support, less the classes that a mask such as -1e9 was meant to remove."""
        return self.rows.unmasked(self)

    @cached_property
    def log_sum(self) -> Array:
        """The logarithm of the sum of the weights."""
        if self.rows.is_one_hot:
            return jnp.zeros_like(self.top)
        weight = self.rows.weight(self.top, self.axis)
        total, below_top = self.axis.sum_both(weight, jnp.where(weight < 1, weight, 0))
        # In a peaked row, the top class's 1 would round the rest of the sum away.
        return log1p(jnp.where(total < 1.5, below_top, total - 1))

    @cached_property
    def top_prob(self) -> Array:
        """The largest probability."""
        return exp_of_negative(-self.log_sum)

    @cached_property
    def valid(self) -> Array:
        """Whether the row is a distribution."""
        return self.rows.valid(self.top, self.log_sum, self.axis) & ~jnp.isnan(self.log_sum)

    @cached_property
    def prob(self) -> Array:
        """The probabilities."""
        return self.weight * self.top_prob

    @cached_property
    def log_weight(self) -> Array:
        """`log_prob + log_sum`, which is more accurate than `log_prob` for flat rows."""
        return jnp.where(self.support, self.rows.log_weight(self.top, self.axis), 0)

    @cached_property
    def exact_log(self) -> ExactLog:
        """`log_weight` to twice a float's precision, and `-inf` off the support."""
        return self.rows.exact_log(self.top, self.axis)

    @cached_property
    def log_weight_words(self) -> dw.DoubleWord:
        """`log_weight` to twice a float's precision."""
        hi, lo = dw.two_sum(self.exact_log.hi, -self.exact_log.origin)
        hi, lo = (hi, lo) if self.exact_log.lo is None else dw.two_sum(hi, lo + self.exact_log.lo)
        return dw.DoubleWord(jnp.where(self.support, hi, 0), jnp.where(self.support, lo, 0))

    @cached_property
    def log_prob(self) -> Array:
        """The log-probabilities on the support; finite and meaningless off it."""
        return self.log_weight - self.log_sum

    @cached_property
    def prob_per_unit(self) -> Array:
        """The probability that 1 stands for in the input: 1 / Σ counts. Not for logits."""
        return self.rows.prob_per_unit(self)

    @cached_property
    def dominant(self) -> Array:
        """The class, if there is one, that holds most (over 77%) of the mass."""
        return (self.weight >= 1) & (self.log_sum < 0.25)

    def centred(self, x: Array, mean: Array, tail: Array) -> Array:
        """`x - mean`, for mean = Σ p x. `tail` is that sum without the dominant class's term.

        At that class d the subtraction would cancel, so it is taken as x_d (1 - p_d) - tail.
        """
        return jnp.where(self.dominant, -x * jnp.expm1(-self.log_sum) - tail, x - mean)

    @cached_property
    def mean_log_weight(self) -> Array:
        """The expectation of `log_weight`. Summing weights lets it share the normaliser's pass."""
        return self.axis.sum(self.weight * self.log_weight) * self.top_prob


def renormalised(side: Side, moment: Array, slope: Array) -> Array:
    """What a `Gradient` returns, from the derivative of each class's term by itself.

    `slope` is that in the class's probability p, and `moment` is `p * slope`, which survives the
    underflow of p. Probabilities sum to 1, so the gradient is `slope - Σ moment` in p, and
    `moment - p Σ moment` in the log-weights.
    """
    mean, tail = side.axis.sum_both(moment, jnp.where(side.dominant, 0, moment))
    if not side.rows.log_space:
        limit = jnp.finfo(side.dtype).max  # `centred` may multiply an overflow by 1 - p = 0.
        return side.centred(jnp.clip(slope, -limit, limit), mean, tail)
    # As in `Side.centred`, the dominant class's comes from the other terms.
    at_top = -moment * jnp.expm1(-side.log_sum) - side.top_prob * tail
    return jnp.where(side.dominant, at_top, moment - side.prob * mean)


def precompute(side: Side, *names: str) -> None:
    """Computes these floating quantities of `side` in one kernel, as constants."""
    missing = [name for name in names if name not in vars(side)]
    leaves, tree = jax.tree.flatten(lax.stop_gradient(side.rows))

    def quantities(*arrays: Array) -> list[Array]:
        fresh = Side(jax.tree.unflatten(tree, arrays), side.axis, side.dtype)
        return [getattr(fresh, name) for name in missing]

    if missing:
        vars(side).update(zip(missing, fused(quantities, *leaves), strict=True))


def plus(x: Array, extra: Array | None) -> Array:
    """`x + extra`, where `None` is 0 and costs nothing."""
    return x if extra is None else x + extra
