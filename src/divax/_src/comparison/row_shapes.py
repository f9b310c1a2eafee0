"""How rows are arranged. A shape here has no class axis: (sequences, tokens), or (rows,)."""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence

import numpy as np

Shape = tuple[int, ...]


def joined(shapes: Sequence[Shape]) -> Shape:
    """Batches join along their first axis if their other axes agree, and else as a list of rows."""
    first = shapes[0]
    if len(shapes) == 1:
        return first
    if all(shape and shape[1:] == first[1:] for shape in shapes):
        return (sum(shape[0] for shape in shapes), *first[1:])
    return (sum(map(math.prod, shapes)),)


def same_rows(a: Shape, b: Shape) -> bool:
    """Whether merging axes turns one shape into the other: (2, 24) into (48,), but not (24, 2)."""
    # Merging axes only removes running products: {1, 2, 48} becomes {1, 48}.
    x = {1, *itertools.accumulate(a, operator.mul)}
    y = {1, *itertools.accumulate(b, operator.mul)}
    return math.prod(a) == math.prod(b) and (x <= y or y <= x)


def sequence_starts(shapes: Iterable[Shape], least_rank: int = 2) -> np.ndarray:
    """Whether each row of these batches is the first of a sequence, which is the last axis.

    A batch with fewer axes than `least_rank` is a plain list of rows, and starts none.
    """
    parts = []
    for shape in shapes:
        starts = np.zeros(shape or (1,), bool)
        starts[..., :1] = len(shape) >= least_rank
        parts.append(starts.ravel())
    return np.concatenate(parts)


def batch_of(row: int, shapes: Sequence[Shape]) -> tuple[int, int]:
    """The number of the batch that holds a row, and the row's number in it."""
    firsts = np.cumsum([0, *map(math.prod, shapes)])
    number = int(np.searchsorted(firsts, row, "right")) - 1
    return number, row - int(firsts[number])


def index_of(row: int, shapes: Sequence[Shape]) -> list[int]:
    """Where a row is, as [sequence, token], with the first axis counted through all batches.

    The batches may differ in length. If they differ in rank, they are a plain list of rows.
    """
    shapes = [shape or (1,) for shape in shapes if math.prod(shape)]
    if len(set(map(len, shapes))) > 1:
        return [row]
    number, row = batch_of(row, shapes)
    first, *rest = map(int, np.unravel_index(row, shapes[number]))
    return [first + sum(shape[0] for shape in shapes[:number]), *rest]


def block_of(x: np.ndarray, first: int, size: int) -> np.ndarray:
    """`size` entries from `first` on, padded with zeros past the end."""
    part = x[first : first + size]
    return np.pad(part, (0, size - len(part)))
