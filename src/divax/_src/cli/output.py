"""Files and JSON that the commands write."""

import json
import math
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path


def strict_json(value: object) -> str:
    """JSON has no infinity or NaN, so those become the strings "inf", "-inf" and "nan"."""

    def convert(x: object) -> object:
        if hasattr(x, "tolist"):
            x = x.tolist()
        if isinstance(x, dict):
            return {key: convert(item) for key, item in x.items()}
        if isinstance(x, list | tuple):
            return [convert(item) for item in x]
        return str(x) if isinstance(x, float) and not math.isfinite(x) else x

    return json.dumps(convert(value), indent=2, allow_nan=False)


def check_output(path: Path, option: str) -> None:
    """Refuses, before any work is done, a path that could not be written."""
    if path.is_dir():
        raise ValueError(f"{option} {path} is a folder. Give the name of a file.")
    if not path.parent.is_dir():
        raise ValueError(f"{option} {path}: the folder {path.parent} does not exist. Create it.")
    if not os.access(path.parent, os.W_OK):
        raise ValueError(f"{option} {path}: the folder is not writable. Choose another.")


def check_plot(path: Path) -> None:
    """Refuses a figure that could not be written: a bad path or format, or no matplotlib."""
    check_output(path, "--plot")
    if path.suffix.lower() not in (".png", ".pdf", ".svg", ".jpg"):
        raise ValueError(f"--plot {path} must end in .png, .pdf, .svg or .jpg.")
    if find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib. Install it with: pip install matplotlib")


@contextmanager
def whole_or_not_at_all(path: Path) -> Iterator[Path]:
    """A path to write to, which replaces `path` only if the block succeeds."""
    path = path.resolve()
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".divax-") as folder:
        draft = Path(folder) / path.name
        yield draft
        draft.replace(path)
