"""A measure of plain arrays that are no distributions, such as spectra or samples."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from jax import Array

from divax._src.backends.elementwise import closed_form_values
from divax._src.core.constraints import Constraint, layout_of_events
from divax._src.core.indexes import check_indexes
from divax._src.core.keywords import Keywords
from divax._src.core.layout import from_the_end, merge_axes
from divax._src.core.measure import Batch, Inputs, Measure
from divax._src.core.problems import Problem
from divax._src.core.reduction import Reducer


@dataclass(frozen=True, eq=False)
class ArrayMeasure(Measure):
    """One number for each row of some arrays.

    Attributes:
        formula: Takes the arrays and the parameters by name. It gives NaN in invalid rows.
        constraints: The valid values of each array that may be given. With an event rank of 1,
            a row lies along the call's `axis`, which `formula` gets last.
    """

    formula: Callable[..., Array]
    constraints: Mapping[str, Constraint]

    def takes_form(self, name: str) -> bool:
        return False

    def check_indexes(self, arguments: Inputs, keywords: Keywords) -> None:
        ranks = {name: constraint.event_rank for name, constraint in self.constraints.items()}
        check_indexes(arguments, keywords.axis, event_ranks=ranks)

    def lay_out(self, inputs: Inputs, keywords: Keywords) -> Batch:
        ranks = {name: self.constraints[name].event_rank for name in inputs}
        arrays = _with_axis_last(inputs, keywords.axis) if any(ranks.values()) else inputs
        layout = layout_of_events({name: (x, ranks[name]) for name, x in arrays.items()})
        return _ArrayBatch(layout=layout, measure=self, arrays=arrays)


@dataclass(frozen=True, kw_only=True)
class _ArrayBatch(Batch):
    measure: ArrayMeasure
    arrays: Mapping[str, Array]

    def _arranged(self, keep: Array | None) -> dict[str, Array]:
        constraints = self.measure.constraints
        return {n: constraints[n].arranged(x, self.layout, keep) for n, x in self.arrays.items()}

    def values(self, reducer: Reducer) -> list[Array]:
        measure = self.measure
        is_elementwise = not any(measure.constraints[name].event_rank for name in self.arrays)

        def formula(arrays: Mapping[str, Array], **parameters: Array) -> list[Array]:
            return [measure.formula(**arrays, **parameters)]

        arrays = self._arranged(reducer.keep)
        rows = self.layout.batch
        return closed_form_values(formula, arrays, rows, reducer.masked(), is_elementwise)

    def problems(self) -> Iterator[Problem]:
        for name, x in self._arranged(None).items():
            constraint = self.measure.constraints[name]
            rows = ~constraint.holds(x) & ~constraint.has_nan(x)
            yield Problem(rows[..., None], f"{name} must be {constraint.requirement}")


def _with_axis_last(arrays: Mapping[str, Array], axis: int | tuple[int, ...]) -> dict[str, Array]:
    rank = max(1, *(x.ndim for x in arrays.values()))
    axes = from_the_end(axis if isinstance(axis, tuple) else (axis,), rank)
    return {
        name: x if x.ndim <= 1 == len(axes) else merge_axes(x, axes) for name, x in arrays.items()
    }
