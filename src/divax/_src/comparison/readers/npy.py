"""NumPy's .npy files. Nothing is unpickled."""

import functools
import math
import tempfile
import tokenize
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import ml_dtypes
import numpy as np

from divax._src.comparison.readers.saved_array import (
    SavedArray,
    Spans,
    choose,
    damaged,
    mapped_rows,
    not_real_numbers,
    row_width,
)
from divax._src.comparison.row_shapes import Shape

_TILE = 1024
_COPY_BYTES = 2**24


class Header(NamedTuple):
    """What one call of `numpy.save` wrote. Its numbers start at byte `offset`."""

    shape: Shape
    fortran: bool
    dtype: np.dtype
    offset: int

    @property
    def nbytes(self) -> int:
        """The size of the numbers."""
        return math.prod(self.shape) * self.dtype.itemsize


def read_npy(path: Path, wanted: str | None) -> list[SavedArray]:
    """Every array in the file: `numpy.save` to an open file appends one after another."""
    choose(path, [""], wanted)
    batches = []
    size = path.stat().st_size
    with path.open("rb") as stream:
        while stream.tell() < size:
            header = read_header(path, stream, size)
            read = functools.partial(_rows, path, header)
            batches.append(SavedArray(path, header.shape, header.dtype, read))
            stream.seek(header.offset + header.nbytes)
    return batches


def read_header(path: Path, stream: IO[bytes], size: int) -> Header:
    """The header at the stream's position, in a stream of `size` bytes."""
    start = stream.tell()
    try:
        old = np.lib.format.read_magic(stream) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        header = Header(*read(stream), stream.tell())
    except (ValueError, SyntaxError, TypeError, tokenize.TokenError):
        problem = (
            f"{size - start} bytes after its last whole array, which are no array"
            if start
            else "a truncated or damaged header, or a dtype that NumPy cannot load"
        )
        raise ValueError(f"{path} has {problem}. Save it again with numpy.save.") from None
    # NumPy saves the dtypes that it does not know as untyped bytes. This is `jnp.load`'s rule.
    if header.dtype == "V2":
        header = header._replace(dtype=np.dtype(ml_dtypes.bfloat16))
    elif header.dtype == "V1":
        raise ValueError(
            f"{path} holds untyped bytes, as NumPy saves every kind of float8. Save it in a "
            ".safetensors file, which records the kind."
        )
    elif header.dtype.kind not in "biuf":
        raise not_real_numbers(path, header.dtype)
    if header.nbytes > size - header.offset or min(header.shape, default=0) < 0:
        claim = f"its header claims shape {header.shape}, or {header.nbytes} bytes"
        raise damaged(path, f"{claim}, but it holds {size - header.offset}")
    return header


def _rows(path: Path, header: Header, spans: Spans) -> Iterator[np.ndarray]:
    if header.fortran:
        with path.open("rb") as stream:
            stream.seek(header.offset)
            yield from transposed_rows(stream, header, spans)
    else:
        yield from mapped_rows(path, header.offset, header.dtype, row_width(header.shape), spans)


def transposed_rows(stream: IO[bytes], header: Header, spans: Spans) -> Iterator[np.ndarray]:
    """Fortran order scatters each row over the whole file, so transpose it once, on disk."""
    *leading, width = (1, *header.shape)
    rows = math.prod(leading)
    with tempfile.TemporaryFile() as columns, tempfile.TemporaryFile() as result:
        for start in range(0, header.nbytes, _COPY_BYTES):
            length = min(_COPY_BYTES, header.nbytes - start)
            columns.write(stream.read(length))
            # Writing the zeros reports a full disk now, where a mapped write would crash.
            result.write(bytes(length))
        columns.flush()
        result.flush()
        height = max(_TILE, _TILE**2 // width)
        for top in range(0, rows, height):
            stored = np.arange(top, min(top + height, rows))
            places = np.ravel_multi_index(np.unravel_index(stored, leading, order="F"), leading)
            for left in range(0, width, _TILE):
                # Mapping afresh for each tile keeps the resident memory flat.
                source = np.memmap(columns, header.dtype, "r", shape=(width, rows))
                target = np.memmap(result, header.dtype, "r+", shape=(rows, width))
                tile = slice(left, left + _TILE)
                target[places, tile] = source[tile, top : top + height].T
        yield from mapped_rows(result, 0, header.dtype, width, spans)
