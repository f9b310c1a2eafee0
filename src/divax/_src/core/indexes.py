"""Checks that the pandas objects of one call list the same classes and rows in the same order."""

from collections.abc import Iterator, Mapping
from typing import Any

from divax._src.core.form import Form
from divax._src.core.host import check_same_index, indexes_of

_CLASSES = "classes"


def check_indexes(
    arguments: Mapping[str, Any],
    axis: int | tuple[int, ...] = -1,
    rows: bool = True,
    event_ranks: Mapping[str, int] | None = None,
) -> None:
    """Raises if two arguments have different pandas indexes along axes that are paired.

    Args:
        arguments: Forms, and arrays with one entry a row, by name.
        axis: The class axis.
        rows: Whether rows are paired too, and not only classes.
        event_ranks: For the arrays that have more than one entry a row, how many axes a row has.
    """
    axis = axis if isinstance(axis, int) else -1
    first: dict[str | int, tuple[str, Any]] = {}
    for name, argument in arguments.items():
        for role, index in _indexes(argument, name, axis, (event_ranks or {}).get(name, 0)):
            if index is not None and (rows or role == _CLASSES):
                other_name, other = first.setdefault(role, (name, index))
                names = (
                    f"The arrays of {name}" if name == other_name else f"{other_name} and {name}"
                )
                check_same_index(other, index, names)


def _indexes(
    argument: object, name: str, axis: int, event_rank: int = 0
) -> Iterator[tuple[str | int, Any]]:
    """Each index with its role: the classes, or a batch axis counted from the last."""
    if isinstance(argument, Form):
        for field in argument.nested:
            yield from _indexes(getattr(argument, field), name, axis)
        ranks = argument.event_ranks
        arrays = [(x, ranks[field]) for field, x in argument._indexes.items() if field in ranks]
    else:
        arrays = [(indexes_of(argument, name), event_rank)]
    for given, event_rank in arrays:
        indexes = list(given)
        if event_rank == 1 and len(indexes) > 1 and -len(indexes) <= axis < len(indexes):
            indexes.append(indexes.pop(axis))
        for position, index in enumerate(reversed(indexes)):
            if position >= event_rank:
                # An axis of length 1 is repeated, and not paired.
                if index is not None and len(index) > 1:
                    yield position - event_rank, index
            elif not getattr(argument, "classes_last", False):  # There: features, or top-k slots.
                yield _CLASSES, index
