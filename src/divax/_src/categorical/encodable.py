"""What a categorical form tells the measures about itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

import jax
from jax import Array

from divax._src.categorical.side import Encoding
from divax._src.core.class_axis import ClassAxis
from divax._src.core.form import Form
from divax._src.core.layout import Layout, Shape, merge_axes
from divax._src.core.problems import Problem, about


class Encodable(Form, ABC):
    """A form over classes. It must give `event_ranks`, `shape` and `rows`."""

    # The number of real classes, if the form states it.
    classes: int | None = None
    # Whether `shape` has an axis for the classes, as that of labels has not.
    has_class_axis: ClassVar[bool] = True
    # Whether the class axis is always last, whatever `axis` says.
    classes_last: ClassVar[bool] = True
    # Whether each element is a row of two classes, which are no axis of the user's array.
    is_binary: ClassVar[bool] = False
    # Whether the last axis lists some of the classes, and so does not tell their number.
    lists_classes: ClassVar[bool] = False
    # Whether it holds a model's logits, so that labels of its shape, or as its Q, must be a slip.
    has_logits: ClassVar[bool] = False
    # Whether `rows` keeps a masked row's NaN from every gradient. If not, such rows are replaced.
    tolerates_masked_rows: ClassVar[bool] = False

    @property
    @abstractmethod
    def shape(self) -> Shape:
        """The shape of its probabilities, with the class axis where the user has put it."""

    @abstractmethod
    def rows(self, layout: Layout) -> Encoding:
        """Its `LogitRows`, `WeightRows` or other encoding, with classes last.

        Every array has the rank `len(layout.batch) + 1`: see `layout.per_class` and `per_row`.
        """

    @property
    def arrays(self) -> tuple[Array, ...]:
        """The arrays that decide which dtype to compute in. By default, all but the options."""
        return tuple(jax.tree.leaves([x for n, x in vars(self).items() if n not in self.options]))

    @property
    def is_hard(self) -> bool:
        """Whether its type alone shows that each row is certain of one class."""
        return False

    def problems(self, name: str, layout: Layout) -> Iterator[Problem]:
        """The messages for the rows that `rows` has made NaN. Runs only after one is found."""
        return about(name, self.rows(layout).problems(ClassAxis(layout.classes), layout.dtype))

    def check_is_complete(self) -> None:
        """Raises unless every row gives the probability of every class."""

    def renumbered(self, first: Self) -> Self:
        """Recoded over two stand-in classes, as neither it nor the `first` has a class count."""
        raise NotImplementedError

    def kept(self, layout: Layout) -> Array | None:
        """The rows that count, if the form masks any."""
        return None

    def with_merged_axes(self, axes: tuple[int, ...]) -> Self:
        """This form with these axes, counted from the end, merged into a last one."""
        if self.classes_last or self.classes is not None:
            raise ValueError(
                f"This {type(self).__name__} has one class axis. Give axis as one integer."
            )
        shape = self.shape
        changes = dict[str, Any]()
        for name, rank in self.event_ranks.items():
            x = getattr(self, name)
            if isinstance(x, Encodable):
                changes[name] = x.with_merged_axes(axes)
            elif rank and x is not None:
                changes[name] = merge_axes(x, axes, shape)
            elif getattr(x, "ndim", 0) == len(shape):  # As `keepdims` leaves it.
                changes[name] = merge_axes(x, axes)
        return self.with_fields(changes)

    def options_with_class_axis(self) -> dict[str, Array]:
        """The per-row options that were given with a last axis of 1, as `keepdims` leaves it."""
        fields = {name: getattr(self, name) for name in self.event_ranks}
        arrays = {name: x for name, x in fields.items() if hasattr(x, "ndim")}
        rank = max((x.ndim for name, x in arrays.items() if self.event_ranks[name]), default=None)
        return {
            name: x
            for name, x in arrays.items()
            if not self.event_ranks[name] and x.ndim == rank and x.shape[-1:] == (1,)
        }

    def map_rows(self, function: Callable[[str, Array, int], Any], event_rank: int = 0) -> Self:
        squeezed = {name: x[..., 0] for name, x in self.options_with_class_axis().items()}
        return Form.map_rows(self.with_fields(squeezed), function, event_rank)
