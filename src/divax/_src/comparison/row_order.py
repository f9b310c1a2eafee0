"""Checks that files list their rows in the same order.

Batches are read row after row. But generation gives a batch for each step: 4 sequences of 6 tokens
come as six batches of 4 rows, which look just like 24 consecutive rows cut into six.

Shapes tell which other orders a file could be in, and the top classes tell which is right: two
models, or a model and its labels, agree far more often on the same row than on different ones.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from divax._src.comparison.row_shapes import Shape, sequence_starts

_JOIN_STEPS = "join them along the token axis, as np.stack(steps, axis=1) does"
ORDER_HINT = (
    "Rows in different orders would also break a bound. If a file's batches are steps of "
    f"generation, {_JOIN_STEPS}."
)


class Batching(NamedTuple):
    """How one file is cut into batches.

    Attributes:
        name: The file's name.
        shapes: The shape of each batch's rows.
        key: The entry of `Comparison.rows` that has its class for each row. A mask has none.
    """

    name: str
    shapes: Sequence[Shape]
    key: str | None


def check_shapes(files: Sequence[Batching]) -> None:
    """Raises if the shapes alone show that two files may pair the wrong rows."""
    for file, other in itertools.permutations(files, 2):
        has_token_axis = max(map(len, file.shapes)) > 1
        if has_token_axis and _order_as_steps(file.shapes, other.shapes) is not None:
            raise _ambiguous(file, other)
    for file, other in itertools.combinations(files, 2):
        # One may have more axes than the other, and so more sequences; but not different ones.
        starts = sequence_starts(file.shapes)
        other_starts = sequence_starts(other.shapes)
        if (starts & ~other_starts).any() and (other_starts & ~starts).any():
            raise ValueError(
                f"{file.name} and {other.name} have sequences of different lengths. Save the same "
                "sequences in both, in the same order and with the same padding."
            )


def check_order(files: Sequence[Batching], rows: dict[str, np.ndarray]) -> None:
    """Raises if the top classes show steps, or fail to rule out those that shapes suggest."""
    for file in files:
        others = [other for other in files if other is not file]
        for other in others:
            order = _suspected_order(file.shapes, other.shapes)
            if order is None:
                continue
            # A file that is cut in the same way would agree with it even if both held steps.
            witnesses = [x for x in others if list(x.shapes) != list(file.shapes)]
            if not any(_is_clear(*_votes(file, x, order, rows)) for x in witnesses):
                raise _ambiguous(file, other)
        for order in _possible_orders(file.shapes):
            for other in others:
                as_saved, as_steps = _votes(file, other, order, rows)
                if _is_clear(as_steps, as_saved):
                    raise ValueError(
                        f"{file.name} matches {other.name} in {as_steps - as_saved} more rows if "
                        "each batch is a step of generation, so its rows are in another order. "
                        f"To pair them, {_JOIN_STEPS}."
                    )


def _ambiguous(file: Batching, other: Batching) -> ValueError:
    return ValueError(
        f"{file.name} has batches that may each be a step of the sequences in {other.name}, and so "
        f"pair with other rows. If they are, {_JOIN_STEPS}; if they are consecutive rows, along "
        "the first."
    )


def _votes(
    file: Batching, other: Batching, order: np.ndarray, rows: dict[str, np.ndarray]
) -> tuple[int, int]:
    """In how many rows the files' classes match only as saved, and only with `file` reordered."""
    if file.key is None or other.key is None:
        return 0, 0
    kept = rows["kept"] & rows["kept"][order]
    as_saved = kept & (rows[file.key] == rows[other.key])
    reordered = kept & (rows[file.key][order] == rows[other.key])
    return int((as_saved & ~reordered).sum()), int((reordered & ~as_saved).sum())


def _is_clear(votes: int, against: int) -> bool:
    """Whether a lead is beyond chance. Tosses of a fair coin give it at most once in 1000."""
    return votes >= 3 * against + 10


def _grid(shape: Shape) -> tuple[int, int]:
    """A batch as (sequences, tokens). A plain list of rows is read as one step."""
    return (math.prod(shape[:-1]), shape[-1]) if len(shape) > 1 else (math.prod(shape), 1)


def _suspected_order(pieces: Sequence[Shape], whole: Sequence[Shape]) -> np.ndarray | None:
    """The order of `pieces` as steps, if the shapes of `whole` make that as likely as not."""
    if set(pieces) == {(len(whole),)} and set(whole) == {(len(pieces),)}:
        # Six batches of 4 rows beside four of 6: one side may have a batch for each sequence.
        is_square = len(pieces) == len(whole)
        return None if is_square else _order_as_steps(pieces, [(len(whole), len(pieces))])
    heights, lengths = zip(*map(_grid, whole), strict=True)
    # A batch for each sequence is far likelier than steps of a batch size that `whole` lacks.
    if len(pieces[0]) == 1 and pieces[0][0] == lengths[0] and pieces[0][0] not in heights:
        return None
    return _order_as_steps(pieces, whole)


def _possible_orders(pieces: Sequence[Shape]) -> Iterator[np.ndarray]:
    """The order of `pieces` as steps, for each length that their sequences could have."""
    grids = [_grid(shape) for shape in pieces]
    if len(grids) < 2 or grids[-1][1] > 1:
        return
    # A sequence ends wherever the batch size changes.
    runs = itertools.groupby(grids, key=lambda grid: grid[0])
    longest = math.gcd(*(sum(width for _, width in run) for _, run in runs))
    total = sum(map(math.prod, pieces))
    for length in range(2, longest + 1):
        if longest % length == 0:
            order = _order_as_steps(pieces, [(total // length, length)])
            if order is not None:
                yield order


def _order_as_steps(pieces: Sequence[Shape], whole: Sequence[Shape]) -> np.ndarray | None:
    """For each row of `whole`, its number in `pieces` if those are joined along the tokens.

    Steps of (4, 6) are six batches of (4,) or (4, 1), or (4, 5) for the prompt and then (4, 1).
    The result is `None` if such a join does not give `whole`, or moves no row.
    """
    if any(len(shape) < 2 or 0 in shape for shape in whole):
        return None
    lengths = np.repeat([shape[-1] for shape in whole], [math.prod(x[:-1]) for x in whole])
    joined = []
    steps: list[np.ndarray] = []
    first = 0
    tokens = 0
    for height, width in map(_grid, pieces):
        if len(lengths) < height or (steps and height != len(steps[0])):
            return None
        steps.append(np.arange(first, first + height * width).reshape(height, width))
        first += height * width
        tokens += width
        if tokens >= lengths[0]:
            if (lengths[:height] != tokens).any():
                return None
            joined.append(np.hstack(steps).ravel())
            lengths = lengths[height:]
            steps = []
            tokens = 0
    if steps:
        return None
    order = np.concatenate(joined)
    return order if (np.diff(order) != 1).any() else None
