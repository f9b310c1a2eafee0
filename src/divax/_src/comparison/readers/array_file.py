"""One array, which may have been saved as many batches in many files."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from divax._src.comparison import row_shapes
from divax._src.comparison.readers.formats import read_file
from divax._src.comparison.readers.locating import locate


class ArrayFile:
    """The array that `FILES` or `FILES:NAME` names. Opening it reads only headers.

    `has_classes` is false for an array with one number a row, such as labels. `key` takes the place
    of `NAME`.
    """

    def __init__(self, argument: str, has_classes: bool = True, key: str | None = None) -> None:
        paths, wanted = locate(argument)
        self.name, self.paths = argument, paths
        batches = [batch for path in paths for batch in read_file(path, key or wanted)]
        self.batches = [batch for batch in batches if math.prod(batch.shape)]
        first = (self.batches or batches)[0]
        if not self.batches or (has_classes and not first.shape):
            raise ValueError(
                f"{argument} has shape {first.shape}, with no distributions. Save (..., classes)."
            )
        last_axis = first.shape[-1:] if has_classes else ()
        for batch in self.batches:
            if has_classes and batch.shape[-1:] != last_axis:
                raise ValueError(
                    f"{argument} holds arrays of shapes {first.shape} and {batch.shape}, which are "
                    "not batches over the same classes. Save the distributions in a file of their "
                    "own."
                )
        self.row_shapes = [batch.shape[: -1 if has_classes else None] for batch in self.batches]
        self.row_shape = row_shapes.joined(self.row_shapes)
        self.shape = self.row_shape + last_axis
        dtypes = {batch.dtype.newbyteorder("=") for batch in self.batches}
        self.dtype = dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float64)

    def blocks(self, size: int) -> Iterator[np.ndarray]:
        """The rows in blocks of one size, which compile once. The last is padded with zeros."""
        filled = 0
        for batch in self.batches:
            cuts = [0, *range(size - filled, batch.rows, size), batch.rows]
            for rows in batch.read(itertools.pairwise(cuts)):
                if len(rows) == size:
                    yield rows.astype(self.dtype, copy=False)
                    continue
                if not filled:
                    block = np.zeros((size, self.shape[-1]), self.dtype)
                block[filled : filled + len(rows)] = rows
                filled = (filled + len(rows)) % size
                if not filled:
                    yield block
        if filled:
            yield block

    def whole(self) -> np.ndarray:
        """The whole array."""
        values, start = np.empty(math.prod(self.shape), self.dtype), 0
        for batch in self.batches:
            for rows in batch.read([(0, batch.rows)]):
                values[start : start + rows.size] = rows.ravel()
                start += rows.size
        return values.reshape(self.shape)

    def find(self, row: int) -> tuple[str, int, list[int]]:
        """The file that holds a row, and the row's number and index in that file."""
        if len(self.paths) == 1:
            return self.name, row, row_shapes.index_of(row, self.row_shapes)
        number, row = row_shapes.batch_of(row, self.row_shapes)
        path = self.batches[number].path
        own = [n for n, batch in enumerate(self.batches) if batch.path == path]
        row += sum(math.prod(self.row_shapes[n]) for n in own if n < number)
        return str(path), row, row_shapes.index_of(row, [self.row_shapes[n] for n in own])

    def place(self, row: int) -> tuple[str, str]:
        """The file that holds a row and where it is there, as words for a message."""
        name, row, index = self.find(row)
        return name, f"row {row}" + (f" (at {index})" if len(index) > 1 else "")
