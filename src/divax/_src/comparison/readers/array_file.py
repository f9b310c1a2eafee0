"""One array, saved as any number of batches in a file, a folder or the files of a pattern."""

import glob
import itertools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from divax._src.comparison import row_shapes
from divax._src.comparison.readers.formats import SUFFIXES, read_file

_NUMBER = re.compile(r"([0-9]+)")


class ArrayFile:
    """The array that `FILES` or `FILES:NAME` names. Opening it reads only headers.

    `has_classes` is false for an array with one number a row, such as labels. `key` takes the place
    of `NAME`.
    """

    def __init__(self, argument: str, has_classes: bool = True, key: str | None = None) -> None:
        paths, wanted = locate(argument)
        self.name = argument
        self.paths = paths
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
        values = np.empty(math.prod(self.shape), self.dtype)
        start = 0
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


def locate(argument: str) -> tuple[list[Path], str | None]:
    """The files and the array's name in `FILES` or `FILES:NAME`. Either may contain colons."""
    if not argument:  # `Path` would take it for the current folder.
        raise ValueError("A file's name is empty. Is a shell variable unset?")
    for cut in [len(argument), *(n for n, letter in enumerate(argument) if letter == ":" and n)]:
        if paths := _files(argument[:cut]):
            return sorted(paths, key=_natural_order), argument[cut + 1 :] or None
    state = "is not a regular file" if Path(argument).exists() else "does not exist"
    raise ValueError(f"{argument} {state}. Give a file, a folder or a pattern that matches files.")


def _natural_order(path: Path) -> list[str | int]:
    """Puts batch_2 before batch_10."""
    return [int(part) if n % 2 else part for n, part in enumerate(_NUMBER.split(str(path)))]


def _matches(pattern: Path) -> list[Path]:
    """The files that match. Brackets are read as part of a name first, and then as a set."""
    folder = next((x for x in pattern.parents if x.is_dir()), Path())
    rest = str(pattern.relative_to(folder))
    for reading in (rest.replace("[", "[[]"), rest):
        matches = [folder / name for name in glob.glob(reading, root_dir=folder)]
        if files := [match for match in matches if match.is_file()]:
            return files
    return []


def _files(text: str) -> list[Path]:
    path = Path(os.path.expanduser(text))  # The shell leaves ~ alone in a quoted pattern.
    if path.is_file():
        return [path]
    if not path.is_dir():
        return _matches(path)
    files = sorted(x for x in path.glob("[!.]*") if x.suffix.lower() in SUFFIXES)
    if not files:
        raise ValueError(
            f"{path} has no {', '.join(SUFFIXES)} files. For others, give a pattern in quotes, "
            f"such as '{path / '*.bin'}'."
        )
    # Joining logits_0.npy to labels_0.npy, or to another model's logits, would be silently wrong.
    patterns = {_NUMBER.sub("*", file.name): file.name for file in files}
    if len(patterns) > 1:
        pattern = next(iter(patterns))
        first, second = list(patterns.values())[:2]
        raise ValueError(
            f"{path} holds {first} and {second}, which are not numbered batches of one array. "
            f"Give a pattern in quotes, such as '{path / pattern}'."
        )
    return files
