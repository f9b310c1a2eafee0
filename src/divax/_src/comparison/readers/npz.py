"""NumPy's .npz files: zip archives of .npy files, compressed or not."""

import functools
import lzma
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from divax._src.comparison.readers.npy import read_header, transposed_rows
from divax._src.comparison.readers.saved_array import SavedArray, Spans, choose, damaged, row_width

_ZIP_END = b"PK\x05\x06"
_ZIP_END_BYTES = 22
_ENCRYPTED = 1  # A bit of a member's flags.
# What zipfile and its decompressors raise. bz2's error, and a wild offset's, is an OSError.
_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, UnicodeDecodeError)


@contextmanager
def open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    """A zip file, whose faults are reported by name until it is closed."""
    try:
        with zipfile.ZipFile(path) as archive:
            if any(member.flag_bits & _ENCRYPTED for member in archive.infolist()):
                raise ValueError(f"{path} is encrypted. Unzip it, and give the file inside.")
            yield archive
    except NotImplementedError as error:
        raise ValueError(
            f"{path} is damaged, or zipped in a way that Python cannot read ({error}). Unzip it, "
            "and give the file inside."
        ) from None
    except _DAMAGE as error:
        raise damaged(path, error) from None


def read_npz(path: Path, wanted: str | None) -> list[SavedArray]:
    """One array of the archive."""
    with open_archive(path) as archive:
        _check_nothing_appended(path, archive)
        names = [name[:-4] for name in archive.namelist() if name.endswith(".npy")]
        if archive.namelist() and not names:
            raise ValueError(f"{path} is a zip file with no .npy in it. Unzip it first.")
        member = archive.getinfo(choose(path, names, wanted) + ".npy")
        with archive.open(member) as stream:
            header = read_header(path, stream, member.file_size)
    if header.offset + header.nbytes < member.file_size:
        raise ValueError(
            f"{path} has more bytes in {member.filename} than one array. Unzip it, and give that."
        )
    return [SavedArray(path, header.shape, header.dtype, functools.partial(_rows, path, member))]


def _rows(path: Path, member: zipfile.ZipInfo, spans: Spans) -> Iterator[np.ndarray]:
    # Reading from start to end, with no seek, is what makes zipfile verify the checksum.
    with open_archive(path) as archive, archive.open(member) as stream:
        header = read_header(path, stream, member.file_size)
        if header.fortran:
            yield from transposed_rows(stream, header, spans)
            return
        width = row_width(header.shape)
        for start, stop in spans:
            size = (stop - start) * width * header.dtype.itemsize
            if len(data := stream.read(size)) < size:
                raise EOFError("the array ends early")
            yield np.frombuffer(data, header.dtype).reshape(-1, width)


def _check_nothing_appended(path: Path, archive: zipfile.ZipFile) -> None:
    """Refuses what `zipfile` would skip: another archive or other data, or a name used twice."""
    members = archive.infolist()
    with path.open("rb") as stream:
        stream.seek(-_ZIP_END_BYTES - len(archive.comment), os.SEEK_END)
        ends_there = stream.read(len(_ZIP_END)) == _ZIP_END
    if (
        not ends_there
        or min((member.header_offset for member in members), default=0) > 0
        or len(set(archive.namelist())) < len(members)
    ):
        raise ValueError(
            f"{path} has had more appended to it, which a .npz cannot hold. Join the batches and "
            "save them once, or append each to one open .npy file with numpy.save."
        )
