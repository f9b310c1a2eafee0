"""`Labels`: their encoding, their validity and their chain rule."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from divax._src.categorical.base import Categorical, explained
from divax._src.categorical.side import ExactLog, Side, plus
from divax._src.categorical.weights import LinearRows
from divax._src.core.class_axis import ClassAxis
from divax._src.core.form import Numbers, is_jax
from divax._src.core.host import fits, host_array, indexes_of, with_indexes
from divax._src.core.layout import Layout, Shape, broadcast_shapes, with_rank
from divax._src.core.problems import Problem
from divax._src.numerics import double_word as dw

_INT32 = np.iinfo(np.int32)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LabelRows(LinearRows):
    """One class a row; `smoothing` is the share of the mass that is spread evenly over `where`."""

    values: Array
    smoothing: Array | None = None
    where: Array | None = None
    option_name: ClassVar[str] = "smoothing"

    @property
    def is_one_hot(self) -> bool:
        return self.smoothing is None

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

    def top(self, axis: ClassAxis, dtype: np.dtype) -> Array:
        """The label's weight, which is 1."""
        return jnp.ones_like(self.values, dtype)

    def support(self, top: Array, axis: ClassAxis) -> Array:
        """The label, and the classes that smoothing gives some mass."""
        if self.smoothing is None:
            return self.is_label(axis)
        return self.is_label(axis) | (self.spread(axis, top.dtype)[0] & (self.smoothing > 0))

    def _label_weight(self, share: Array, axis: ClassAxis) -> dw.DoubleWord:
        """With smoothing s over K classes, the label has s + K(1 - s) where another has s."""
        count, zero = self.spread(axis, share.dtype)[1], jnp.zeros_like(share)
        kept = dw.multiply(dw.two_sum(jnp.ones_like(share), -share), dw.DoubleWord(count, zero))
        return dw.add(kept, dw.DoubleWord(share, zero))

    def weight(self, top: Array, axis: ClassAxis) -> Array:
        if self.smoothing is None:
            return self.is_label(axis).astype(top.dtype)
        other = self.smoothing / self._label_weight(self.smoothing, axis).hi
        return jnp.where(
            self.is_label(axis), 1, jnp.where(self.spread(axis, top.dtype)[0], other, 0)
        )

    def log_weight(self, top: Array, axis: ClassAxis) -> Array:
        logs = self.exact_log(top, axis)
        return plus(logs.hi, logs.lo)

    def exact_log(self, top: Array, axis: ClassAxis) -> ExactLog:
        is_label, zero = self.is_label(axis), jnp.zeros_like(top)
        if self.smoothing is None:
            return ExactLog(jnp.where(is_label, zero, -jnp.inf), None, zero)
        label = self._label_weight(self.smoothing, axis)
        hi, lo = dw.log_ratio(jnp.where(self.smoothing > 0, self.smoothing, label.hi), label.hi)
        hi = jnp.where(is_label, 0, jnp.where(self.support(top, axis), hi, -jnp.inf))
        return ExactLog(hi, jnp.where(is_label, 0, lo - label.lo / label.hi), zero)

    def faults(self, top: Array, log_sum: Array, axis: ClassAxis) -> dict[str, Array]:
        faults = {"negative": self.values < 0, "too_large": self.values >= axis.total_size}
        if self.smoothing is not None:
            faults["smoothing"] = (self.smoothing < 0) | (self.smoothing > 1)
        return faults

    def prob_per_unit(self, side: Side) -> Array:
        return jnp.ones_like(side.top)

    def direction(self, side: Side) -> Array:
        """As p = (1 - s) one_hot + s uniform, dp/ds = uniform - one_hot."""
        reached, count = self.spread(side.axis, side.dtype)
        return reached.astype(side.dtype) / count - self.is_label(side.axis).astype(side.dtype)

    def gradient(self, side: Side, field: str, natural: Array, factor: Array) -> Array:
        return factor * side.sum(natural * self.direction(side))


class Labels(Categorical):
    """Integer classes. No one-hot array is built.

    Args:
        y: One class number a row.
        smoothing: The share of the mass, from 0 to 1, that is spread evenly over the classes
            that Q has not masked (with `where`, or a logit over 5,000 below the row's largest);
            a scalar, or one number a row.
        ignore: Rows with this label are masked. It is compared as a number, whatever y's dtype.
        classes: The number of classes. Needed for `sample` and `log_prob`, and to smooth labels
            that have no Q to tell it.

    Examples:
        >>> labels = dx.Labels([0, -100], ignore=-100)
        >>> print(dx.cross_entropy(labels, dx.Logits(jnp.zeros((2, 4))), base=2))
        [2. 0.]
    """

    y: Array
    smoothing: Array | float = 0.0
    ignore: Array | int | None = None
    event_ranks = {"y": 0, "smoothing": 0, "ignore": 0}
    options = ("smoothing", "ignore", "classes")

    def __init__(
        self,
        y: Numbers,
        smoothing: Numbers = 0.0,
        ignore: Numbers | None = None,
        *,
        classes: int | None = None,
    ) -> None:
        if ignore is not None and not is_jax(ignore):
            number = host_array(ignore, "Labels' ignore")
            if number.ndim == 0 and float(number).is_integer():
                ignore = int(number)
        if not is_jax(y):
            y, ignore = _in_32_bits(host_array(y, "Labels' y"), ignore)
        classes = None if classes is None else operator.index(classes)
        super().__init__(y=y, smoothing=smoothing, ignore=ignore, classes=classes)
        if jnp.issubdtype(self.y.dtype, jnp.floating) and self.y.size:
            raise TypeError(
                f"Labels must be integers, not {self.y.dtype}. Cast class numbers with "
                ".astype(int); pass one-hot or soft targets as a plain array."
            )
        dtype = getattr(self.ignore, "dtype", type(self.ignore))
        if self.ignore is not None and not jnp.issubdtype(dtype, jnp.integer):
            raise TypeError("Labels' ignore must be an integer: the label of the rows to skip.")

    def options_with_class_axis(self) -> dict[str, Array]:
        return {}

    def kept_rows(self) -> Array | None:
        """Whether each row's label differs from `ignore`, or `None` if that is not set."""
        if self.ignore is None:
            return None
        broadcast_shapes({"y": self.shape, "ignore": np.shape(self.ignore)}, "arrays of Labels")
        return _differs(self.y, self.ignore)

    @property
    def shape(self) -> Shape:
        return tuple(self.y.shape)

    @property
    def arrays(self) -> tuple[Array, ...]:
        return ()

    def _numbers(self, layout: Layout) -> Array:
        return with_rank(as_int32(self.y), len(layout.batch))[..., None]

    def rows(self, layout: Layout) -> LabelRows:
        smoothing = layout.option(self.given("smoothing"), "smoothing")
        numbers, is_real = self._numbers(layout), layout.is_real
        if is_real is not None and layout.real_classes:  # A padded class is out of range.
            numbers = jnp.where(numbers >= layout.real_classes, _INT32.max, numbers)
        return LabelRows(numbers, smoothing, None if smoothing is None else is_real)

    def kept(self, layout: Layout) -> Array | None:
        if self.ignore is None:
            return None
        ignore = self.ignore
        if not isinstance(ignore, int):
            ignore = layout.per_row(ignore, "ignore")
        return _differs(with_rank(self.y, len(layout.batch))[..., None], ignore)

    def problems(self, name: str, layout: Layout) -> Iterator[Problem]:
        remedy = "If it marks padding, pass it as Labels(..., ignore=)."
        return explained(
            self.rows(layout),
            layout,
            negative=f"{name} has a negative label, or one too large for int32. {remedy}",
            too_large=f"{name} has a label out of range: the classes are 0 to "
            f"{(layout.real_classes or 0) - 1}. {remedy}",
            smoothing=f"{name}'s smoothing must be from 0 to 1.",
        )


def _in_32_bits(y: np.ndarray, ignore: Any) -> tuple[np.ndarray, Any]:
    """Narrows host labels and `ignore`, since `jit` would wrap a huge label to a valid one."""
    narrow = y
    if y.dtype.kind in "iu" and y.itemsize > 4:
        exact = next((each for each in (np.int32, np.uint32) if fits(y, each)), None)
        narrow = as_int32(y) if exact is None else y.astype(exact)
        if exact is None and isinstance(ignore, int):
            # Clipping merges the huge labels, so the ignored ones get a number of their own.
            narrow, ignore = (
                np.where(y == ignore, _INT32.min, narrow.clip(_INT32.min + 1)),
                _INT32.min,
            )
    return with_indexes(np.asarray(narrow), indexes_of(y)), ignore


def _differs(labels: Array, ignore: Array | int) -> Array:
    """`labels != ignore` as numbers. In uint8, `!=` would take -100 for 156."""
    labels = jnp.asarray(labels)
    labels = labels if jnp.issubdtype(labels.dtype, jnp.integer) else labels.astype(jnp.int32)
    if isinstance(ignore, int):
        limits = jnp.iinfo(labels.dtype)
        if limits.min <= ignore <= limits.max:
            return labels != labels.dtype.type(ignore)
        return jnp.ones_like(labels, bool)
    rank, unsigned = max(labels.ndim, ignore.ndim), jax.dtypes.canonicalize_dtype(np.uint64)
    labels, ignore = with_rank(labels, rank), with_rank(ignore, rank)
    # Two integers are equal if their signs are, and their bits in the widest type.
    return ((labels < 0) != (ignore < 0)) | (labels.astype(unsigned) != ignore.astype(unsigned))


def as_int32(integers: Any) -> Any:
    """As int32. A plain cast could wrap a huge label round to a valid one."""
    if integers.dtype.kind in "iu" and integers.dtype.itemsize >= 4:
        low = -(2**31) if integers.dtype.kind == "i" else 0
        integers = integers.clip(low, 2**31 - 1)
    return integers.astype(np.int32)
