"""The file format of a `TopK`.

It is safetensors, with the metadata format="divax.TopK", version="1" and, if it is known, classes.
The tensors are log_probs, indices, temperature (1 if it is missing) and, if it is known, log_tail.
"""

import os
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

FORMAT = "divax.TopK"
_VERSION = "1"
_REQUIRED = {"log_probs", "indices"}
_OPTIONAL = {"log_tail", "temperature"}


def write_top_k(
    path: str | os.PathLike[str], arrays: Mapping[str, Any], classes: int | None
) -> None:
    """Writes the file."""
    metadata = {"format": FORMAT, "version": _VERSION} | (
        {"classes": str(classes)} if classes else {}
    )
    # safetensors writes a buffer as it lies in memory.
    tensors = {name: np.asarray(x, order="C") for name, x in arrays.items()}
    try:
        safetensors.numpy.save_file(tensors, os.fspath(path), metadata)
    except safetensors.SafetensorError as error:
        raise OSError(f"Cannot write {path} ({error}). Check its folder, and the disk.") from None


def read_top_k(path: str | os.PathLike[str], without: Collection[str] = ()) -> dict[str, Any]:
    """The arguments of `TopK` that the file holds, `without` those that the caller streams."""
    try:
        with safetensors.safe_open(os.fspath(path), "numpy") as file:
            metadata = file.metadata() or {}
            names = file.keys()
            if metadata.get("format") != FORMAT:
                raise ValueError(
                    f"{path} was not written by TopK.save. Read its arrays yourself, and pass them "
                    "to TopK(log_probs, indices)."
                )
            if metadata.get("version") != _VERSION:
                raise ValueError(
                    f"{path} has version {metadata.get('version')} of the format. Upgrade divax."
                )
            if not _REQUIRED <= set(names) <= _REQUIRED | _OPTIONAL:
                raise _misfit(path, f"the arrays {', '.join(names)}")
            fields = {name: file.get_tensor(name) for name in names if name not in without}
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is truncated, damaged or no safetensors file ({error}). Save or copy it again."
        ) from None
    temperature = fields.get("temperature", np.ones(()))
    if not (np.isfinite(temperature) & (temperature > 0)).all():
        raise _misfit(path, "a temperature that is not positive and finite")
    classes = metadata.get("classes")
    if classes is not None and not (classes.isdecimal() and int(classes) > 0):
        raise _misfit(path, f"the class count {classes!r}")
    return fields | {
        # As a Python number it is static again.
        "temperature": temperature if temperature.ndim else float(temperature),
        "classes": None if classes is None else int(classes),
    }


def _misfit(path: str | os.PathLike[str], what: str) -> ValueError:
    return ValueError(
        f"{path} has {what}, which TopK.save would not write. Save it again with "
        "TopK(log_probs, indices, ...).save."
    )
