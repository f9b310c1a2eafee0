"""The files that an argument names: one, a folder's, or a pattern's."""

import glob
import os
import re
from pathlib import Path

from divax._src.comparison.readers.formats import SUFFIXES

_NUMBER = re.compile(r"([0-9]+)")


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
        (pattern, first), (_, second), *_ = patterns.items()
        raise ValueError(
            f"{path} holds {first} and {second}, which are not numbered batches of one array. "
            f"Give a pattern in quotes, such as '{path / pattern}'."
        )
    return files
