"""What `torch.save` writes: a tensor, or dicts, tuples and lists of tensors."""

import functools
import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np

from divax._src.comparison.readers.npz import open_archive
from divax._src.comparison.readers.saved_array import (
    SavedArray,
    Spans,
    choose,
    damaged,
    not_real_numbers,
)

if TYPE_CHECKING:
    from torch import Tensor

# Before this, a crafted file could run code even with weights_only=True (CVE-2026-24747).
_SAFE_TORCH = "2.10"
# torch maps the whole file, and what has been read stays resident until the file is loaded again.
_RELOAD_BYTES = 2**28


def is_pytorch(path: Path) -> bool:
    """Whether this zip file is one of torch's."""
    with open_archive(path) as archive:
        return any(name.endswith("/data.pkl") for name in archive.namelist())


def read_pytorch(path: Path, wanted: str | None) -> list[SavedArray]:
    """The tensors of one name. A list's items are batches; keys and places in tuples are names."""
    with open_archive(path) as archive:
        if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
            raise ValueError(f"{path} was compressed after torch saved it. Load and save it again.")
    loaded = _load(path)
    name = choose(path, list(loaded), wanted)
    reader = _Reader(path, name, len(loaded[name]))
    return [
        SavedArray(path, tuple(x.shape), _dtype(path, x), functools.partial(reader.rows, number))
        for number, x in enumerate(loaded[name])
    ]


def _import_torch(path: Path) -> ModuleType:
    remedy = f"Install it with: pip install 'torch>={_SAFE_TORCH}'"
    try:
        import torch
    except ImportError:
        raise ValueError(f"{path} needs torch to be read. {remedy}") from None
    if torch.__version__ < _SAFE_TORCH:  # torch's version string compares as a version.
        raise ValueError(f"{path} needs a newer torch to be read safely. {remedy}")
    return torch


def _load(path: Path) -> dict[str, list["Tensor"]]:
    """The file's tensors by name, mapped and not yet read."""
    torch = _import_torch(path)
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise ValueError(
            f"{path} is damaged, or holds Python objects, which are not safe to load. Save only "
            "tensors, as in torch.save(outputs.logits, file)."
        ) from None
    except Exception as error:  # A damaged pickle can raise anything.
        raise damaged(path, str(error).partition("\n")[0][:100]) from None
    tensors: dict[str, list[Tensor]] = {}

    def collect(x: object, keys: tuple[object, ...]) -> None:
        if isinstance(x, torch.Tensor):
            tensors.setdefault(".".join(map(str, keys)), []).append(x.detach())
        elif isinstance(x, dict | tuple | list):
            for key, item in x.items() if isinstance(x, dict) else enumerate(x):
                collect(item, keys if isinstance(x, list) else (*keys, key))

    collect(saved, ())
    return tensors


def _dtype(path: Path, tensor: "Tensor") -> np.dtype:
    if str(tensor.layout) != "torch.strided" or tensor.is_nested or tensor.is_meta:
        raise ValueError(f"{path} holds a sparse, nested or meta tensor. Save a dense one.")
    # torch and JAX name their dtypes alike. JAX has none of the quantised ones.
    name = str(tensor.dtype).removeprefix("torch.")
    if tensor.is_complex() or not hasattr(jnp, name):
        raise not_real_numbers(path, tensor.dtype)
    return np.dtype(getattr(jnp, name))


class _Reader:
    """Reads a list of tensors in order, and lets go of the file after the last."""

    def __init__(self, path: Path, name: str, count: int) -> None:
        self.path = path
        self.name = name
        self.count = count
        self.tensors: list[Tensor] = []
        self.resident = 0

    def rows(self, number: int, spans: Spans) -> Iterator[np.ndarray]:
        """The rows of the tensor with this number, a span at a time."""
        torch = _import_torch(self.path)
        for start, stop in spans:
            if not self.tensors or self.resident > _RELOAD_BYTES:
                self.tensors = _load(self.path)[self.name]
                self.resident = 0
            tensor = torch.atleast_2d(self.tensors[number])
            if tensor.is_contiguous():
                rows = tensor.flatten(end_dim=-2)[start:stop]
            else:  # Such as logits[:, :-1], which `flatten` would copy whole.
                rows = tensor[np.unravel_index(np.arange(start, stop), tensor.shape[:-1])]
            self.resident += rows.nbytes
            # A lone element counts as contiguous at any stride, but a view as bytes needs 1.
            flat = rows.resolve_neg().contiguous().as_strided((rows.numel(),), (1,))
            data = flat.view(torch.uint8).numpy()
            yield data.view(_dtype(self.path, tensor)).reshape(rows.shape)
        if number == self.count - 1:
            self.tensors = []
