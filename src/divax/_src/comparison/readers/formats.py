"""Tells a file's format by its first bytes, whatever its name."""

from pathlib import Path

import numpy as np

from divax._src.comparison.readers import llama_cpp
from divax._src.comparison.readers.npy import read_npy
from divax._src.comparison.readers.npz import read_npz
from divax._src.comparison.readers.pytorch import is_pytorch, read_pytorch
from divax._src.comparison.readers.safetensors import read_safetensors
from divax._src.comparison.readers.saved_array import SavedArray

SUFFIXES = (".npy", ".npz", ".safetensors", ".pt", ".pth", ".kld")
_SAVE = "and save the array with numpy.save."
_OTHER_FORMATS: dict[bytes | tuple[bytes, ...], str] = {
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): (
        f"a pickle, which could run code. If you trust it, load it in Python, {_SAVE}"
    ),
    b"\x89HDF": f"an HDF5 file. Read it with h5py, {_SAVE}",
    b"MATLAB": f"a MATLAB file. Read it with scipy.io.loadmat, {_SAVE}",
    (b"PAR1", b"ARROW1"): f"a Parquet or Arrow table. Read it with pyarrow, {_SAVE}",
    b"GGUF": "a model, not its logits. Save those with llama-perplexity --kl-divergence-base FILE.",
    (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"7z\xbc"): (
        "compressed. Decompress it first."
    ),
    (b"Salted__", b"age-encryption", b"-----BEGIN PGP"): "encrypted. Decrypt it first.",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the real file with git lfs pull.",
}


def read_file(path: Path, wanted: str | None) -> list[SavedArray]:
    """The batches of the file's array; of the `wanted` one, if it has several."""
    with path.open("rb") as stream:
        start = stream.read(64)
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        return read_npy(path, wanted)
    if start.startswith(llama_cpp.MAGIC):
        return llama_cpp.read_llama_cpp(path, wanted)
    if start[4:9] == b"\0\0\0\0{":  # A 64-bit length, then JSON.
        return read_safetensors(path, wanted)
    if start.startswith(b"PK"):
        return (read_pytorch if is_pytorch(path) else read_npz)(path, wanted)
    raise ValueError(f"{path} is {_other_format(start)}")


def _other_format(start: bytes) -> str:
    """What a file is, and how to convert it."""
    if not start:
        return "empty. Save or copy it again."
    for signatures, description in _OTHER_FORMATS.items():
        if start.startswith(signatures):
            return description
    if "".join(start.decode("utf-8-sig", "surrogateescape").split()).isprintable():
        return f"text. Read it with numpy.loadtxt, pandas.read_csv or json.load, {_SAVE}"
    return (
        "damaged, encrypted or in an unknown format. Save the array with numpy.save, torch.save "
        "or safetensors; to read raw numbers first, use numpy.fromfile."
    )
