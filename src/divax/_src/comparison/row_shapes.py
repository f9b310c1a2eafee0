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
    x, y = ({1, *itertools.accumulate(shape, operator.mul)} for shape in (a, b))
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


def check_same_order(files: Sequence[tuple[str, Sequence[Shape]]]) -> None:
    """Raises if two files, given by name and batches, may list their rows in different orders."""
    for (name, shapes), (other, other_shapes) in itertools.permutations(files, 2):
        if _may_be_steps(shapes, other_shapes):
            raise ValueError(
                f"{name} has batches that may each be a step of the sequences in {other}, and so "
                "pair with other rows. If they are, join them along the token axis, as "
                "np.stack(steps, axis=1) does; if they are consecutive rows, along the first."
            )
    for (name, shapes), (other, other_shapes) in itertools.combinations(files, 2):
        # One may have more axes than the other, and so more sequences; but not different ones.
        starts = sequence_starts(shapes)
        other_starts = sequence_starts(other_shapes)
        if (starts & ~other_starts).any() and (other_starts & ~starts).any():
            raise ValueError(
                f"{name} and {other} have sequences of different lengths. Save the same "
                "sequences in both, in the same order and with the same padding."
            )


def _may_be_steps(pieces: Sequence[Shape], whole: Sequence[Shape]) -> bool:
    """Whether joining `pieces` along the tokens, and not row after row, also gives `whole`.

    Generation gives 4 sequences of 6 tokens as six batches of (4,) or (4, 1), or as (4, 5) for the
    prompt and then (4, 1). Row after row, those would be in another order than (4, 6).
    """
    if any(len(shape) < 2 or 0 in shape for shape in whole):
        return False
    heights = [math.prod(shape[:-1]) for shape in whole]
    lengths = np.repeat([shape[-1] for shape in whole], heights)
    grids = ((math.prod(x[:-1]), x[-1]) if len(x) > 1 else (math.prod(x), 1) for x in pieces)
    is_flat = max(map(len, pieces)) < 2
    is_reordered = False
    for height, width in grids:
        length = lengths[0]
        if len(lengths) < height or (lengths[:height] != length).any():
            return False
        # Whole sequences, flattened, are far likelier than steps of a batch that `whole` lacks.
        if is_flat and height % length == 0 and height not in heights:
            return False
        is_reordered |= height > 1 and width < length
        while width < length:
            next_height, next_width = next(grids, (0, 0))
            if next_height != height:
                return False
            width += next_width
        if width != length:
            return False
        lengths = lengths[height:]
    return is_reordered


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
    return np.pad(part := x[first : first + size], (0, size - len(part)))
