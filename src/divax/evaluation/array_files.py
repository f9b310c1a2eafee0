"""Reads .npy, .npz and .safetensors files a block of rows at a time. Nothing is unpickled."""

import math
import shutil
import tempfile
import tokenize
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import ml_dtypes  # Also teaches NumPy, and so safetensors, the name "bfloat16".
import numpy as np
import safetensors

Shape = tuple[int, ...]
# Whole numbers for some leading axes, then one slice: a run of rows that are stored together.
Block = tuple[Any, ...]
_TILE = 1024
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, safetensors.SafetensorError)


def row_blocks(batch: Shape, rows: int) -> Iterator[tuple[Block, int]]:
    """Blocks of at most `rows` rows that cover `batch` in order, each with its row count."""
    if not batch:
        yield (), 1
        return
    axis = next(n for n in range(len(batch)) if math.prod(batch[n + 1 :]) <= rows)
    inner = math.prod(batch[axis + 1 :])
    step = math.ceil(batch[axis] / math.ceil(batch[axis] / (rows // inner)))
    for outer in np.ndindex(batch[:axis]):
        for start in range(0, batch[axis], step):
            stop = min(start + step, batch[axis])
            yield (*outer, slice(start, stop)), (stop - start) * inner


class ArrayFile(ABC):
    """One array in a file."""

    def __init__(self, name: str, shape: Sequence[int]) -> None:
        self.name, self.shape = name, tuple(shape)

    @abstractmethod
    def _read(self, block: Block, count: int) -> np.ndarray:
        """The `count` numbers of `block`."""

    def read(self, block: Block, count: int) -> np.ndarray:
        """The `count` numbers of `block`, flat, in native byte order. Read blocks in order."""
        with _naming_damage(self.name):
            values = self._read(block, count).ravel()
        return values if values.dtype.isnative else values.astype(values.dtype.newbyteorder("="))

    def whole(self) -> np.ndarray:
        """The whole array."""
        return self.read((), math.prod(self.shape)).reshape(self.shape)


@contextmanager
def _naming_damage(name: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise ValueError(
            f"{name} is truncated or damaged ({error}). Save or copy it again."
        ) from None


class _Npy(ArrayFile):
    def __init__(self, name: str, stream: IO[bytes], size: int, resources: ExitStack) -> None:
        try:
            old = np.lib.format.read_magic(stream) == (1, 0)
            read = (
                np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
            )
            shape, fortran, self.dtype = read(stream)
        except (ValueError, SyntaxError, TypeError, tokenize.TokenError):
            raise ValueError(f"{name} has a truncated or damaged header. Save it again.") from None
        super().__init__(name, shape)
        if self.dtype.kind == "V" and self.dtype.itemsize <= 2:
            raise ValueError(
                f"{name} holds untyped bytes, which is how NumPy saves bfloat16. "
                "Save it as float32, or in a .safetensors file."
            )
        if self.dtype.kind not in "biuf":
            raise ValueError(
                f"{name} holds {self.dtype} values, not real numbers. Save a plain array."
            )
        claimed, held = math.prod(shape) * self.dtype.itemsize, size - stream.tell()
        if claimed > held or min(shape, default=0) < 0:
            raise ValueError(
                f"{name} is truncated: its header claims shape {shape}, or {claimed} bytes, but it "
                f"holds {held}. Save or copy it again."
            )
        self.stream, self.resources = stream, resources
        self.by_column = fortran and len(shape) > 1 and claimed > 0

    def _read(self, block: Block, count: int) -> np.ndarray:
        if self.by_column:
            self.stream, self.by_column = self._row_major_copy(), False
        return np.frombuffer(self.stream.read(count * self.dtype.itemsize), self.dtype, count)

    def _row_major_copy(self) -> IO[bytes]:
        """Fortran order scatters each row over the whole file, so transpose it once, on disk."""
        *batch, classes = self.shape
        rows = math.prod(batch)
        result = self.resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        with tempfile.TemporaryFile() as columns:
            shutil.copyfileobj(self.stream, columns)
            columns.flush()
            # Writing the zeros reports a full disk now, where a mapped write would crash.
            for start in range(0, size := rows * classes * self.dtype.itemsize, 2**24):
                result.write(bytes(min(2**24, size - start)))
            result.flush()
            height = max(_TILE, _TILE**2 // classes)
            for top in range(0, rows, height):
                stored = np.arange(top, min(top + height, rows))
                places = np.ravel_multi_index(np.unravel_index(stored, batch, order="F"), batch)
                for left in range(0, classes, _TILE):
                    # Mapping afresh for each tile keeps the resident memory flat.
                    source = np.memmap(columns, self.dtype, "r", shape=(classes, rows))
                    target = np.memmap(result, self.dtype, "r+", shape=(rows, classes))
                    target[places, left : left + _TILE] = source[
                        left : left + _TILE, top : top + height
                    ].T
        result.seek(0)
        return result


class _Safetensors(ArrayFile):
    def __init__(self, name: str, path: Path, wanted: str | None) -> None:
        with safetensors.safe_open(path, "numpy") as file:
            self.path, self.key = path, _choose(path, file.keys(), wanted)
            tensor = file.get_slice(self.key)
            super().__init__(name, tensor.get_shape())
            if not tensor.get_dtype().startswith(("BOOL", "I", "U", "BF16", "F16", "F32", "F64")):
                raise ValueError(f"{name} holds {tensor.get_dtype()} values. Save it as float32.")

    def _read(self, block: Block, count: int) -> np.ndarray:
        # The library maps the file. Opening it for each block keeps the resident memory flat.
        with safetensors.safe_open(self.path, "numpy") as file:
            return file.get_slice(self.key)[block] if block else file.get_tensor(self.key)


def _choose(path: Path, names: Sequence[str], wanted: str | None) -> str:
    if wanted in names or (wanted is None and len(names) == 1):
        return wanted or names[0]
    if not names:
        raise ValueError(f"{path} holds no arrays. Save one into it with NumPy or safetensors.")
    problem = "holds several arrays" if wanted is None else f"has no array named {wanted!r}"
    listed = ", ".join(names[:8]) + (", ..." if len(names) > 8 else "")
    raise ValueError(f"{path} {problem}; it has {listed}. Name one, as in {path}:{names[0]}")


def locate(argument: str) -> tuple[Path, str | None]:
    """The path and the array's name in `FILE` or `FILE:NAME`. Either may contain colons."""
    cuts = [len(argument), *(n for n, letter in enumerate(argument) if letter == ":")]
    for cut in cuts:
        if Path(argument[:cut]).is_file():
            return Path(argument[:cut]), argument[cut + 1 :] or None
    state = "is not a regular file" if Path(argument).exists() else "does not exist"
    raise ValueError(f"{argument} {state}. Give a .npy, .npz or .safetensors file.")


def open_array(argument: str, resources: ExitStack) -> ArrayFile:
    """The array that `FILE` or `FILE:NAME` names. Its format is told by its first bytes."""
    path, wanted = locate(argument)
    stream = resources.enter_context(path.open("rb"))
    start = stream.read(9)
    stream.seek(0)
    with _naming_damage(argument):
        if start.startswith(np.lib.format.MAGIC_PREFIX):
            if wanted is not None:
                raise ValueError(f"{path} holds one array, with no name. Leave out :{wanted}")
            return _Npy(argument, stream, path.stat().st_size, resources)
        if start[8:] == b"{":
            return _Safetensors(argument, path, wanted)
        if start.startswith(b"PK"):
            archive = resources.enter_context(zipfile.ZipFile(stream))
            members = {
                m.filename[:-4]: m for m in archive.infolist() if m.filename.endswith(".npy")
            }
            if members or not archive.infolist():
                member = members[_choose(path, list(members), wanted)]
                return _Npy(
                    argument,
                    resources.enter_context(archive.open(member)),
                    member.file_size,
                    resources,
                )
    what = "not a .npy, .npz or .safetensors file" if start else "empty"
    raise ValueError(f"{argument} is {what}. Save the array with numpy.save or safetensors.")


def for_jax(values: np.ndarray) -> np.ndarray:
    """`values` in the narrowest float that divax computes from and that holds them exactly."""
    if values.dtype in (np.float64, np.float32, np.float16, ml_dtypes.bfloat16):
        return values
    small = (
        values.dtype.kind != "f" and int(values.min()) >= -(2**24) and int(values.max()) <= 2**24
    )
    return values.astype(np.float32 if small else np.float64)
