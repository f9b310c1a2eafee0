"""Hugging Face's .safetensors files."""

import functools
import json
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors

from divax._src.categorical.top_k.files import FORMAT as TOP_K_FORMAT
from divax._src.comparison.readers.saved_array import (
    SavedArray,
    choose,
    damaged,
    mapped_rows,
    not_real_numbers,
    row_width,
)

_LENGTH_BYTES = 8  # The file starts with the length of its JSON header.
_DTYPES = {
    "BOOL": np.bool_,
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
}


def read_safetensors(path: Path, wanted: str | None) -> list[SavedArray]:
    """One array of the file; of a saved `TopK`, by default its log-probabilities.

    The library validates the file. It cannot hand float8 to NumPy, and it copies what it reads,
    so the numbers are mapped from where the header says they are.
    """
    try:
        with safetensors.safe_open(path, "numpy") as file:
            names = file.keys()
            metadata = file.metadata() or {}
            if wanted is None and metadata.get("format") == TOP_K_FORMAT:
                wanted = "log_probs"
            name = choose(path, names, wanted)
            shape = tuple(file.get_slice(name).get_shape())
            kind = file.get_slice(name).get_dtype()
    except safetensors.SafetensorError as error:
        raise damaged(path, error) from None
    if kind not in _DTYPES:
        raise not_real_numbers(path, kind)
    with path.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(_LENGTH_BYTES), "little")))
        offset = stream.tell() + header[name]["data_offsets"][0]
    dtype = np.dtype(_DTYPES[kind])
    read = functools.partial(mapped_rows, path, offset, dtype, row_width(shape))
    return [SavedArray(path, shape, dtype, read, metadata)]
