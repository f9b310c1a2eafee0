"""The three encodings of a categorical distribution that the engine reads.

Every array has the same rank, with classes last. Per-row options have length 1 there, and
batch axes broadcast. An option that is `None` costs nothing.

Where divax itself computed and rounded the values, `low` is what that took off each log-weight.
It is a constant to derivatives.
"""

import math
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from divax.kernels import double_word as dw
from divax.kernels.class_axis import ClassAxis

SUM_TOLERANCE = 0.02
# A log-weight below this comes from a mask such as -1e9, and not from a model.
MASKED = -1e6


class Relative(NamedTuple):
    """Each class, relative to the largest of its row. Absent classes have weight 0, log 0.

    The logarithm of `weight` is `(log_hi - origin) + log_lo`. Leaving `origin` apart lets
    plain logits stand for their own logarithms, with no rounding.
    """

    weight: Array
    log_hi: Array
    log_lo: Array | None
    origin: Array

    @property
    def log(self) -> dw.DoubleWord:
        """The logarithm of `weight`."""
        hi, lo = dw.two_sum(self.log_hi, -self.origin)
        return dw.DoubleWord(hi, _plus(lo, self.log_lo))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LogitRows:
    """Log-weights `values / option`; `option` is the temperature."""

    values: Array
    option: Array | None = None
    where: Array | None = None
    low: Array | None = None
    linear: ClassVar[bool] = False

    def support(self, axis: ClassAxis) -> Array:
        """The classes that have not been removed."""
        present = self.values != -jnp.inf
        return present if self.where is None else present & self.where

    def top(self, axis: ClassAxis, dtype: np.dtype) -> Array:
        """The largest value of each row."""
        values = self.values.astype(dtype)
        return axis.max(values if self.where is None else jnp.where(self.where, values, -jnp.inf))

    def relative(self, top: Array, axis: ClassAxis) -> Relative:
        """Weights and log-weights, given `top`."""
        info, support = jnp.finfo(top.dtype), self.support(axis)
        values = jnp.where(support, self.values.astype(top.dtype), top)
        if self.option is None:
            # A large offset is safe to subtract: that is exact for each class that counts.
            offset = jnp.where(abs(top) >= -2 * math.log(info.tiny), top, 0)
            hi, lo, origin = jnp.maximum(values - offset, info.min), None, top - offset
        else:
            origin = jnp.zeros_like(top)
            gap = dw.two_sum(values, -top)
            inverse = dw.divide(jnp.ones_like(self.option), dw.DoubleWord(self.option, origin))
            hi, lo = dw.multiply(gap, inverse)
            # A class masked with finfo.min may overflow here, and must stay in the support.
            overflow = gap.hi * inverse.hi < info.min / 2
            rounded = jnp.maximum(gap.hi * inverse.hi, info.min)
            hi, lo = jnp.where(overflow, rounded, hi), jnp.where(overflow, 0, lo)
        lo = lo if self.low is None else _plus(self.low, lo)
        return Relative(jnp.where(support, jnp.exp(hi - origin), 0), hi, lo, origin)

    def valid(self, top: Array, log_sum: Array, axis: ClassAxis) -> Array:
        """Whether each row is a distribution."""
        finite = jnp.isfinite(top)
        return (
            finite if self.option is None else finite & (self.option > 0) & (self.option < jnp.inf)
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class WeightRows:
    """Weights `values + option`; `option` is the pseudocount. Probabilities are `normalised`."""

    values: Array
    option: Array | None = None
    normalised: bool = field(default=False, metadata={"static": True})
    low: Array | None = None
    linear: ClassVar[bool] = True

    def _parts(self, dtype: np.dtype) -> tuple[Array, Array | None]:
        """The weights, and their rounding errors if there can be any."""
        values, error = self.values, None
        if jnp.issubdtype(values.dtype, jnp.integer) and values.dtype.itemsize >= dtype.itemsize:
            low = values & (2 ** (values.dtype.itemsize * 3) - 1)
            values, error = dw.two_sum((values - low).astype(dtype), low.astype(dtype))
        values = _widen(values, dtype)
        if self.option is not None:
            total = dw.two_sum(values, self.option)
            error = _plus(total.lo, error)
            # A negative count stays negative, and a subnormal one is not flushed by adding 0.
            values = jnp.where((values < 0) | (self.option == 0), values, total.hi)
        return values, error

    def support(self, axis: ClassAxis) -> Array:
        """The classes with some weight."""
        present = dw.is_nonzero(self.values)
        return present if self.option is None else present | (self.option != 0)

    def top(self, axis: ClassAxis, dtype: np.dtype) -> Array:
        """The largest weight of each row; or a negative one or NaN, whose bits are larger."""
        bits = jnp.where(self.support(axis), dw.bits_of(self._parts(dtype)[0]), 0)
        return lax.bitcast_convert_type(axis.max(bits), dtype)

    def relative(self, top: Array, axis: ClassAxis) -> Relative:
        """Weights and log-weights, given `top`."""
        support = self.support(axis)
        values, error = self._parts(top.dtype)
        values = jnp.where(support, values, top)
        (mantissa, exponent), (top_mantissa, top_exponent) = map(dw.split_exponent, (values, top))
        weight = mantissa / top_mantissa * dw.power_of_two(exponent - top_exponent, top.dtype)
        is_top = dw.bits_of(values) == dw.bits_of(top)
        weight = jnp.where(support, jnp.where(is_top, 1, weight), 0)
        hi, lo = dw.log_ratio(values, top)
        if error is not None:
            top_error = axis.max(jnp.where(is_top & support, error, -jnp.inf))
            lo = lo + (_relative_error(error, values) - _relative_error(top_error, top))
            hi, lo = dw.two_sum(hi, jnp.where(support, lo, 0))
        return Relative(weight, hi, _plus(lo, self.low), jnp.zeros_like(top))

    def valid(self, top: Array, log_sum: Array, axis: ClassAxis) -> Array:
        """Whether each row is a distribution."""
        valid = dw.is_nonzero(top) & ~jnp.signbit(top) & jnp.isfinite(top)
        if self.normalised:
            valid &= abs(top * jnp.exp(log_sum) - 1) <= SUM_TOLERANCE + 1e-6
        return valid if self.option is None else valid & (self.option >= 0)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BinaryRows(WeightRows):
    """The weights `[1 - p, p]`, with the rounding of `1 - p` undone."""

    def _parts(self, dtype: np.dtype) -> tuple[Array, Array | None]:
        values = _widen(self.values, dtype)
        chance = values[..., 1:]
        error = dw.two_sum(jnp.ones_like(chance), -chance).lo
        return values, jnp.concatenate([error, jnp.zeros_like(error)], axis=-1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LabelRows:
    """One class a row; `option` is the share of the mass that is spread evenly over `where`."""

    values: Array
    option: Array | None = None
    where: Array | None = None
    linear: ClassVar[bool] = True

    def beside(self, other: "Rows", axis: ClassAxis) -> Self:
        """These labels, smoothed over the classes that `other` has not removed."""
        if self.option is None or not isinstance(other, LogitRows):
            return self
        return replace(self, where=other.support(axis))

    def is_label(self, axis: ClassAxis) -> Array:
        """One-hot rows, which XLA fuses into whatever reads them."""
        return axis.index(self.values.ndim) == self.values

    def spread(self, axis: ClassAxis, dtype: np.dtype) -> tuple[Array, Array]:
        """The classes that smoothing reaches, and how many they are."""
        is_label = self.is_label(axis)
        if self.where is None:
            return jnp.ones_like(is_label), jnp.full_like(self.values, axis.total_size, dtype)
        reached = self.where | is_label
        return reached, axis.sum(reached.astype(dtype))

    def support(self, axis: ClassAxis) -> Array:
        """The label, and the classes that smoothing gives some mass."""
        if self.option is None:
            return self.is_label(axis)
        return self.is_label(axis) | (self.spread(axis, self.option.dtype)[0] & (self.option > 0))

    def top(self, axis: ClassAxis, dtype: np.dtype) -> Array:
        """The label's weight, which is 1."""
        return jnp.ones_like(self.values, dtype)

    def relative(self, top: Array, axis: ClassAxis) -> Relative:
        """Weights and log-weights."""
        is_label, zero = self.is_label(axis), jnp.zeros_like(top)
        if self.option is None:
            return Relative(is_label.astype(top.dtype), zero, None, zero)
        # With smoothing s over K classes, the weights are s + K(1 - s) and s.
        share, count = self.option, self.spread(axis, top.dtype)[1]
        kept = dw.multiply(dw.two_sum(top, -share), dw.DoubleWord(count, zero))
        label = dw.add(kept, dw.DoubleWord(share, zero))
        hi, lo = dw.log_ratio(jnp.where(share > 0, share, label.hi), label.hi)
        other = self.support(axis) & ~is_label
        return Relative(
            jnp.where(other, share / label.hi, is_label.astype(top.dtype)),
            jnp.where(other, hi, 0),
            jnp.where(other, lo - label.lo / label.hi, 0),
            zero,
        )

    def valid(self, top: Array, log_sum: Array, axis: ClassAxis) -> Array:
        """Whether each row is a distribution."""
        valid = (self.values >= 0) & (self.values < axis.total_size)
        return valid if self.option is None else valid & (self.option >= 0) & (self.option <= 1)


Rows = LogitRows | WeightRows | LabelRows


def _plus(x: Array, extra: Array | None) -> Array:
    return x if extra is None else x + extra


def _relative_error(error: Array, value: Array) -> Array:
    return jnp.where(error == 0, 0, error / value)


def _widen(x: Array, dtype: np.dtype) -> Array:
    """`x.astype(dtype)`, without the flush of subnormals on the way to float64."""
    if dtype != jnp.float64 or x.dtype not in (jnp.float32, jnp.bfloat16):
        return x.astype(dtype)
    info, bits = jnp.finfo(x.dtype), dw.bits_of(x)
    subnormal = bits.astype(dtype) * 2.0 ** (info.minexp - info.nmant)
    return jnp.where(bits < 2**info.nmant, subnormal, x.astype(dtype))


def blank(rows: Rows, keep: Array, axis: ClassAxis) -> Rows:
    """`rows` with each masked row replaced by a valid one."""
    filler = axis.index(keep.ndim) == 0 if isinstance(rows, WeightRows) else False
    values = jnp.where(keep, rows.values, jnp.asarray(filler, rows.values.dtype))
    others = jax.tree.map(lambda x: jnp.where(keep, x, x.dtype.type(1)), rows)
    return replace(others, values=values)
