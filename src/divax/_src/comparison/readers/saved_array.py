"""What every reader returns, and the steps that several of them take."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from mmap import PAGESIZE
from pathlib import Path
from typing import IO

import numpy as np

from divax._src.comparison.row_shapes import Shape

# Ranges of rows, as (start, stop). They follow one another, from the first row to the last.
Spans = Iterable[tuple[int, int]]


@dataclass(frozen=True)
class SavedArray:
    """One saved array. It holds no file open, as a folder may have thousands.

    Attributes:
        path: The file that it is in.
        shape: Its shape. A row is its last axis.
        dtype: The dtype of the rows that `read` gives.
        read: Gives an array of shape `(stop - start, width)` for each span.
        metadata: What the file says about its arrays.
        labels: Each row's right class, if the format stores that.
        step: The gap between neighbouring values, if the format stores them on an even grid.
    """

    path: Path
    shape: Shape
    dtype: np.dtype
    read: Callable[[Spans], Iterator[np.ndarray]]
    metadata: dict[str, str] = field(default_factory=dict)
    labels: np.ndarray | None = None
    step: float = 0

    @property
    def rows(self) -> int:
        """The number of rows."""
        return math.prod(self.shape[:-1])


def row_width(shape: Shape) -> int:
    """The length of a row. A scalar is a row of one number."""
    return shape[-1] if shape else 1


def mapped_rows(
    file: Path | IO[bytes], offset: int, dtype: np.dtype, width: int, spans: Spans
) -> Iterator[np.ndarray]:
    """Reads rows that are stored one after another from byte `offset`, without copying them."""
    for start, stop in spans:
        # Mapping afresh for each span keeps the resident memory flat.
        first = start * width * dtype.itemsize
        size = (stop - start) * width * dtype.itemsize
        data = np.asarray(np.memmap(file, np.uint8, "r", offset + first, size))
        data[::PAGESIZE].max()  # Wait for the disk here, and not in the threads that compute.
        yield data.view(dtype).reshape(-1, width)


def choose(path: Path, names: Sequence[str], wanted: str | None) -> str:
    """The name of the array to read, of those in a file."""
    if wanted in names or (wanted is None and len(names) == 1):
        return wanted or names[0]
    if not names:
        raise ValueError(f"{path} holds no arrays. Save one into it.")
    if list(names) == [""]:
        raise ValueError(f"{path} holds one array, with no name. Leave out :{wanted}")
    problem = "holds several arrays" if wanted is None else f"has no array named {wanted!r}"
    listed = ", ".join(names[:8]) + (", ..." if len(names) > 8 else "")
    raise ValueError(f"{path} {problem}; it has {listed}. Name one, as in {path}:{names[0]}")


def damaged(path: Path, cause: object) -> ValueError:
    """The error for a file that breaks its format's rules."""
    return ValueError(f"{path} is truncated or damaged ({cause}). Save or copy it again.")


def not_real_numbers(path: Path, dtype: object) -> ValueError:
    """The error for an array of strings, objects, complex numbers and the like."""
    return ValueError(f"{path} holds {dtype} values, not real numbers. Save a float32 array.")
