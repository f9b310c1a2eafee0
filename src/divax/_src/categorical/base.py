"""What all forms of a distribution over classes share."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from divax._src.categorical.side import Rows, Side
from divax._src.core.class_axis import ClassAxis
from divax._src.core.form import Form, Numbers
from divax._src.core.layout import Layout, Shape, as_shape, merge_axes
from divax._src.core.problems import Problem, advice

_DIRECT_DTYPES = (jnp.float64, jnp.float32, jnp.bfloat16, jnp.float16)


class Categorical(Form, ABC):
    """A distribution over classes."""

    # The number of real classes, if the form states it.
    classes: int | None = None
    # Whether the class axis is always last, whatever `axis` says.
    classes_last: ClassVar[bool] = False
    # Whether each element is a row of two classes, which are no axis of the user's array.
    is_binary: ClassVar[bool] = False
    # Whether the last axis lists some of the classes, and so does not tell their number.
    lists_classes: ClassVar[bool] = False
    # A sample is one class number, which carries no gradient.
    reparameterized: ClassVar[bool] = False

    @property
    def event_shape(self) -> Shape:
        """The shape of one sample of one row."""
        return ()

    def log_prob(self, x: Numbers) -> Array:
        """The log-probability of the classes `x`, which broadcast against the rows.

        The classes lie along the form's last axis. A number that is no class gives `-inf`.

        Examples:
            >>> print(dx.Logits([0.0, 0.0, -jnp.inf]).log_prob([1, 2]))
            [-0.693   -inf]
        """
        from divax._src.categorical import sampling  # That needs every form.

        return sampling.log_prob(self, x)

    def sample(self, key: Array, shape: int | Sequence[int] = ()) -> Array:
        """Class numbers, of shape `shape + batch_shape`.

        Examples:
            >>> print(dx.Counts([0, 0, 5]).sample(jax.random.key(0), (3,)))
            [2 2 2]
        """
        from divax._src.categorical import sampling

        return sampling.sample(self, key, as_shape(shape))

    def sample_and_log_prob(
        self, key: Array, shape: int | Sequence[int] = ()
    ) -> tuple[Array, Array]:
        """`sample(key, shape)`, and its `log_prob`. Both have the shape `shape + batch_shape`.

        Examples:
            >>> action, log_prob = dx.Logits([0.0, -jnp.inf]).sample_and_log_prob(jax.random.key(0))
            >>> print(action, jnp.exp(log_prob))
            0 1.0
        """
        x = self.sample(key, shape)
        return x, self.log_prob(x)

    def mode(self) -> Array:
        """The likeliest class of each row, of shape `batch_shape`. A tie goes to the first.

        Examples:
            >>> print(dx.Logits([1.0, 2.0, 9.0], where=[True, True, False]).mode())
            1
        """
        from divax._src.categorical import sampling

        return sampling.mode(self)

    def _probabilities(self) -> Array:
        """The probabilities, with classes last and no padding, and NaN in an invalid row."""
        from divax._src.categorical import sampling

        return sampling.probabilities(self)

    @property
    @abstractmethod
    def shape(self) -> Shape:
        """The shape of the rows, with the class axis if there is one."""

    @property
    @abstractmethod
    def arrays(self) -> tuple[Array, ...]:
        """The arrays that decide which dtype to compute in."""

    @abstractmethod
    def rows(self, layout: Layout) -> Any:
        """Its `Rows`, or an encoding that `materialize` turns into them."""

    @abstractmethod
    def problems(self, name: str, layout: Layout) -> Iterator[Problem]:
        """Why a row might be NaN. Runs only after one has been found."""

    def kept(self, layout: Layout) -> Array | None:
        """The rows that count, if the form masks any."""
        return None

    def with_merged_axes(self, axes: tuple[int, ...]) -> Self:
        """This form with these axes, counted from the end, merged into a last one."""
        if self.classes_last or self.classes is not None:
            raise ValueError(
                f"This {type(self).__name__} has one class axis. Give axis as one integer."
            )
        shape, changes = self.shape, dict[str, Any]()
        for name, rank in self.event_ranks.items():
            x = getattr(self, name)
            if isinstance(x, Categorical):
                changes[name] = x.with_merged_axes(axes)
            elif rank and x is not None:
                changes[name] = merge_axes(x, axes, shape)
            elif getattr(x, "ndim", 0) == len(shape):  # As `keepdims` leaves it.
                changes[name] = merge_axes(x, axes)
        return self.with_fields(changes)

    def options_with_class_axis(self) -> dict[str, Array]:
        """The per-row options that were given with a last axis of 1, as `keepdims` leaves it."""
        per_row = {name: getattr(self, name) for name, rank in self.event_ranks.items() if not rank}
        return {
            name: x
            for name, x in per_row.items()
            if getattr(x, "ndim", 0) == len(self.shape) and x.shape[-1] == 1
        }

    def map_rows(self, function: Callable[[str, Array, int], Any], event_rank: int = 0) -> Self:
        squeezed = {name: x[..., 0] for name, x in self.options_with_class_axis().items()}
        return Form.map_rows(self.with_fields(squeezed), function, event_rank)


class Dense(Categorical, ABC):
    """A form with one number for each class."""

    x: Array

    @property
    def probs(self) -> Array:
        """The probabilities, of shape `batch_shape + (classes,)`, with every option applied.

        Examples:
            >>> print(dx.Counts([0, 2], pseudocount=1).probs)
            [0.25 0.75]
        """
        from divax._src.categorical import sampling

        return sampling.probs(self)

    @property
    def shape(self) -> Shape:
        if self.x.ndim == 0:
            raise ValueError(
                advice(
                    "A distribution needs a class axis, but got a scalar.",
                    "Give one number for each class.",
                    Bernoulli="For the chance of one event, pass divax.Bernoulli(probs=...).",
                )
            )
        return tuple(self.x.shape)

    @property
    def arrays(self) -> tuple[Array, ...]:
        return (self.x,)

    def floats(self, layout: Layout) -> Array:
        """`x` in a dtype that `Rows` read, with no copy if it is in one."""
        return self.x if self.x.dtype in _DIRECT_DTYPES else self.x.astype(layout.dtype)


def explained(rows: Rows, layout: Layout, **messages: str) -> Iterator[Problem]:
    """Each of `Rows.faults` with the message under its name, in the messages' order."""
    faults = _faults(rows, ClassAxis(layout.classes), layout.dtype)
    return (Problem(faults[name], text) for name, text in messages.items() if name in faults)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _faults(rows: Rows, axis: ClassAxis, dtype: np.dtype) -> dict[str, Array]:
    side = Side(rows, axis, dtype)
    # A row with a NaN has no fault, though a maximum may pass NaN by and make it look empty.
    where = getattr(rows, "where", None)
    has_nan = axis.any(jnp.isnan(rows.values) & (True if where is None else where))
    return {name: x & ~has_nan for name, x in rows.faults(side.top, side.log_sum, axis).items()}
