"""Distributions over classes, given class by class or as labels."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from divax.distributions.form import Form, Numbers, real_array
from divax.distributions.layout import Layout, Shape, broadcast_shapes, with_rank
from divax.distributions.problems import Problem
from divax.kernels.double_word import is_nonzero
from divax.kernels.resolve import AnyRows
from divax.kernels.rows import SUM_TOLERANCE, LabelRows, LogitRows, WeightRows

_DIRECT_DTYPES = (jnp.float64, jnp.float32, jnp.bfloat16, jnp.float16)


class Categorical(Form, ABC):
    """A distribution over classes."""

    # Whether the class axis is always last, whatever `axis` says.
    classes_last: ClassVar[bool] = False
    # Whether the last axis lists some of the classes, and so does not tell their number.
    lists_classes: ClassVar[bool] = False

    @property
    @abstractmethod
    def shape(self) -> Shape:
        """The shape of the rows, with the class axis if there is one."""

    @property
    @abstractmethod
    def arrays(self) -> tuple[Array, ...]:
        """The arrays that decide which dtype to compute in."""

    @abstractmethod
    def rows(self, layout: Layout) -> AnyRows:
        """The distribution as the engine reads it."""

    @abstractmethod
    def problems(self, name: str, layout: Layout) -> Iterator[Problem]:
        """Why a row might be NaN. Runs only after one has been found."""

    def kept(self, layout: Layout) -> Array | None:
        """The rows that count, if the form masks any."""
        return None


def _floats(x: Array, layout: Layout) -> Array:
    """`x` in a dtype that the engine reads, with no copy if it is in one."""
    return x if x.dtype in _DIRECT_DTYPES else x.astype(layout.dtype)


def _any(x: Array) -> Array:
    return jnp.any(x, axis=-1, keepdims=True)


@dataclass(frozen=True, eq=False)
class _Dense(Categorical, ABC):
    x: Any

    @property
    def shape(self) -> Shape:
        if self.x.ndim == 0:
            raise ValueError(
                "A distribution needs a class axis, but got a scalar. "
                "For the chance of one event, pass divax.Bernoulli(probs=...)."
            )
        return tuple(self.x.shape)

    @property
    def arrays(self) -> tuple[Array, ...]:
        return (self.x,)


@dataclass(frozen=True, eq=False)
class Probabilities(_Dense):
    """What a plain array stands for."""

    event_ranks: ClassVar = {"x": 1}

    def __post_init__(self) -> None:
        self._convert("x")

    def rows(self, layout: Layout) -> WeightRows:
        return WeightRows(layout.per_class(_floats(self.x, layout)), normalised=True)

    def problems(self, name: str, layout: Layout) -> Iterator[Problem]:
        x = layout.per_class(self.x).astype(layout.dtype)
        yield Problem(
            _any(is_negative(x)),
            f"{name} has negative entries, so it is not a probability vector. "
            f"If these are logits, pass divax.Logits({name}).",
        )
        sums = jnp.sum(x, axis=-1, keepdims=True)
        integers = not jnp.issubdtype(self.x.dtype, jnp.floating)
        other = ("class labels", "Labels") if integers else ("logits", "Logits")
        yield Problem(
            abs(sums - 1) > SUM_TOLERANCE,
            f"{name} does not sum to 1 (within {SUM_TOLERANCE}) along the class axis. If these "
            f"are counts or weights, pass divax.Counts({name}); if {other[0]}, "
            f"divax.{other[1]}({name}); if the classes lie along another axis, set axis=.",
        )


def as_form(distribution: Form | Numbers, name: str) -> Form:
    """A plain array stands for probabilities."""
    if isinstance(distribution, Form):
        return distribution
    return Probabilities(real_array(distribution, name))


def is_negative(x: Array) -> Array:
    """`x < 0`, for subnormals too."""
    return jnp.signbit(x) & is_nonzero(x) & ~jnp.isnan(x)


@dataclass(frozen=True, eq=False)
class Logits(_Dense):
    """Unnormalised log-probabilities: `softmax(x / temperature)`.

    Log-probabilities are logits too.

    Args:
        x: Shape `(..., classes)`. `-inf` removes a class.
        temperature: Positive; a scalar, or one number a row.
        where: Booleans that broadcast against `x`. `False` removes a class.

    Examples:
        >>> legal = jnp.array([True, True, False])
        >>> print(dx.entropy(dx.Logits([1.0, 1.0, 7.0], where=legal), base=2))
        1.0
    """

    temperature: Any = 1.0
    where: Any = None
    event_ranks: ClassVar = {"x": 1, "temperature": 0, "where": 1}

    def __post_init__(self) -> None:
        self._convert("x", "where", options=["temperature"])
        if self.where is not None and jnp.issubdtype(self.where.dtype, jnp.floating):
            raise TypeError(
                f"Logits' where has dtype {self.where.dtype}. Pass booleans, True for the classes "
                "to keep; an additive mask of 0 and -inf is simply added to the logits."
            )

    @property
    def shape(self) -> Shape:
        if self.where is None:
            return super().shape
        return broadcast_shapes({"x": super().shape, "where": self.where.shape}, "Logits' arrays")

    def rows(self, layout: Layout) -> LogitRows:
        def arranged(x: Array) -> Array:
            ranked = layout.per_class(with_rank(x, len(self.shape)))
            return jnp.broadcast_to(ranked, (*ranked.shape[:-1], layout.classes))

        return LogitRows(
            arranged(_floats(self.x, layout)),
            layout.option(self.option("temperature"), "temperature"),
            None if self.where is None else arranged(self.where.astype(bool)),
        )

    def problems(self, name: str, layout: Layout) -> Iterator[Problem]:
        rows = self.rows(layout)
        x = rows.values if rows.where is None else jnp.where(rows.where, rows.values, -jnp.inf)
        yield Problem(
            ~_any(x != -jnp.inf),
            f"{name} has a row with no class left: every logit is -inf or removed by where. "
            "To skip such rows, pass mask=.",
        )
        yield Problem(
            _any(x == jnp.inf),
            f"{name} has a logit of +inf, which defines no distribution. Look for an overflow; "
            "to make a class certain, give the others -inf.",
        )
        if rows.option is not None:
            yield positive_problem(rows.option, f"{name}'s temperature")


def positive_problem(x: Array, name: str) -> Problem:
    """The rows in which a per-row option is not a positive, finite number."""
    return Problem((x <= 0) | (x == jnp.inf), f"{name} must be positive and finite.")


@dataclass(frozen=True, eq=False)
class Counts(_Dense):
    """Weights on any scale, such as a histogram or a spectrum: `(x + pseudocount) / sum`.

    Args:
        x: Shape `(..., classes)`, not negative. Integers are read exactly.
        pseudocount: Added to every class; a scalar, or one number a row.

    Examples:
        >>> print(dx.entropy(dx.Counts([30, 30, 0]), base=2))
        1.0
    """

    pseudocount: Any = 0.0
    event_ranks: ClassVar = {"x": 1, "pseudocount": 0}

    def __post_init__(self) -> None:
        self._convert("x", options=["pseudocount"])

    def rows(self, layout: Layout) -> WeightRows:
        x = self.x if jnp.issubdtype(self.x.dtype, jnp.integer) else _floats(self.x, layout)
        pseudocount = layout.option(self.option("pseudocount"), "pseudocount")
        return WeightRows(layout.per_class(x), pseudocount)

    def problems(self, name: str, layout: Layout) -> Iterator[Problem]:
        rows = self.rows(layout)
        x = rows.values.astype(layout.dtype)
        yield Problem(
            _any(is_negative(x)),
            f"{name} has negative counts. If these are logits, pass divax.Logits instead.",
        )
        yield Problem(_any(x == jnp.inf), f"{name} has an infinite count. Scale the counts down.")
        if rows.option is not None:
            yield Problem(
                (rows.option < 0) | (rows.option == jnp.inf),
                f"{name}'s pseudocount must be finite and not negative.",
            )
        yield Problem(
            ~_any(is_nonzero(rows.parts(layout.dtype)[0])),
            f"{name} has a row whose counts are all 0. Add a pseudocount, or skip it with mask=.",
        )


@dataclass(frozen=True, eq=False)
class Labels(Categorical):
    """Integer classes. No one-hot array is built.

    Args:
        y: One class number a row.
        smoothing: The share of the mass, from 0 to 1, that is spread evenly over the classes
            that Q has not removed (with `-inf` or `where`); a scalar, or one number a row.
        ignore: Rows with this label are masked.
        classes: The number of classes. Needed only to smooth labels that have no Q to tell it.

    Examples:
        >>> labels = dx.Labels([0, -100], ignore=-100)
        >>> print(dx.cross_entropy(labels, dx.Logits(jnp.zeros((2, 4))), base=2))
        [2. 0.]
    """

    y: Any
    smoothing: Any = 0.0
    ignore: Any = None
    _: KW_ONLY
    classes: Any = None
    event_ranks: ClassVar = {"y": 0, "smoothing": 0, "ignore": 0}

    def __post_init__(self) -> None:
        if isinstance(self.y, np.ndarray) and self.y.dtype.kind in "iu" and self.y.itemsize > 4:
            vars(self)["y"] = as_int32(self.y)
        if self.classes is not None:
            vars(self)["classes"] = operator.index(self.classes)
        self._convert("y", options=["smoothing", "ignore", "classes"])
        if jnp.issubdtype(self.y.dtype, jnp.floating) and self.y.size:
            raise TypeError(
                f"Labels must be integers, not {self.y.dtype}. Cast class numbers with "
                ".astype(int); pass one-hot or soft targets as a plain array."
            )

    @property
    def shape(self) -> Shape:
        return tuple(self.y.shape)

    @property
    def arrays(self) -> tuple[Array, ...]:
        return ()

    def _numbers(self, layout: Layout) -> Array:
        return with_rank(as_int32(self.y), len(layout.batch))[..., None]

    def rows(self, layout: Layout) -> LabelRows:
        smoothing = layout.option(self.option("smoothing"), "smoothing")
        return LabelRows(self._numbers(layout), smoothing)

    def kept(self, layout: Layout) -> Array | None:
        if self.ignore is None:
            return None
        return self._numbers(layout) != layout.per_row(as_int32(jnp.asarray(self.ignore)), "ignore")

    def problems(self, name: str, layout: Layout) -> Iterator[Problem]:
        rows = self.rows(layout)
        remedy = "If it marks padding, pass it as Labels(..., ignore=)."
        yield Problem(rows.values < 0, f"{name} has a negative label, out of range. {remedy}")
        yield Problem(
            rows.values >= layout.classes,
            f"{name} has a label out of range: the classes are 0 to {layout.classes - 1}. {remedy}",
        )
        if rows.option is not None:
            yield Problem(
                (rows.option < 0) | (rows.option > 1), f"{name}'s smoothing must be from 0 to 1."
            )


def as_int32(integers: Any) -> Any:
    """As int32. A plain cast could wrap a huge label round to a valid one."""
    if integers.dtype.kind in "iu" and integers.dtype.itemsize >= 4:
        low = -(2**31) if integers.dtype.kind == "i" else 0
        integers = integers.clip(low, 2**31 - 1)
    return integers.astype(np.int32)
