"""Each row's label and sequence, and whether it counts, from the labels and the mask."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from divax._src.categorical.labels import Labels
from divax._src.comparison.readers.array_file import ArrayFile
from divax._src.comparison.row_order import Batching, check_shapes
from divax._src.comparison.row_shapes import (
    Shape,
    joined,
    same_rows,
    sequence_starts,
)
from divax._src.core.form import Numbers
from divax._src.core.problems import advice

IGNORED_LABEL = -100  # torch's and Hugging Face's mark for a row to skip.
SHIFT_REMEDY = "For token ids as a tokenizer gives them, pass shift=True."
_NO_SHIFT_REMEDY = "If the labels were shifted already, leave out shift=True."


class Targets(NamedTuple):
    """Arrays with one entry a row, and how each file is cut. A row not kept has the label 0."""

    keep: np.ndarray
    labels: np.ndarray | None
    starts_sequence: np.ndarray
    batchings: Sequence[Batching]


class _Tokens(NamedTuple):
    """The layout of an array of labels or of a mask, beside rows of a known shape.

    Attributes:
        shapes: Its batches.
        has_extra: Whether each sequence has one more token than rows, as beside logits[:, :-1].
    """

    shapes: Sequence[Shape]
    has_extra: bool

    @classmethod
    def of(cls, name: str, shapes: Sequence[Shape], rows: Shape, shift: bool) -> "_Tokens":
        """Raises unless these batches have an entry for each of the `rows`."""
        if same_rows(joined(shapes), rows):
            return cls(shapes, has_extra=False)
        if shift and all(shapes) and same_rows(joined(cls(shapes, True).row_shapes), rows):
            return cls(shapes, has_extra=True)
        cause = f"{name} has shape {joined(shapes)}. It needs one entry a row: {rows}."
        raise ValueError(cause if shift else advice(cause, shift=SHIFT_REMEDY))

    @property
    def row_shapes(self) -> list[Shape]:
        """The batches of rows that it describes. A column, (n, 1), says nothing of sequences."""
        if self.has_extra:
            return [(*x[:-1], x[-1] - 1) for x in self.shapes]
        return [x[:-1] if x[-1:] == (1,) else x for x in self.shapes]

    def shifted(
        self, values: np.ndarray, starts: np.ndarray, past_end: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The entry of each row's own token, and that of the next, which the row predicts."""
        firsts = sequence_starts(self.shapes, least_rank=1)
        if self.has_extra:
            return values[~np.roll(firsts, -1)], values[~firsts]
        is_last = np.roll(starts if starts.any() else firsts, -1)
        is_last[-1:] = True
        return values, np.where(is_last, past_end, np.roll(values, -1))


def _sequences(arrays: Iterable[Sequence[Shape]]) -> np.ndarray:
    """Where sequences start, by the first of these arrays that has an axis for them."""
    for shapes in arrays:
        if (starts := sequence_starts(shapes)).any():
            break
    return starts


def shifted_targets(
    labels: Labels | None, mask: Numbers | None, shape: Shape
) -> tuple[Labels, np.ndarray, np.ndarray]:
    """From token ids and an attention mask: the rows' labels, their mask, and their sequences."""
    if labels is None:
        raise ValueError("shift=True needs token ids to shift. Give them as labels.")

    def flat(name: str, numbers: Numbers) -> tuple[_Tokens, np.ndarray]:
        x = np.asarray(numbers)
        if x.ndim == 0:
            x = np.broadcast_to(x, shape)
        elif x.ndim == len(shape):  # As in a measure, an axis of length 1 is repeated.
            x = np.broadcast_to(
                x, [m if n == 1 else n for n, m in zip(x.shape, shape, strict=True)]
            )
        return _Tokens.of(name, [x.shape], shape, shift=True), x.ravel()

    tokens, ids = flat("labels", labels.y)
    starts = _sequences([[shape], tokens.row_shapes])
    not_ignored = labels.kept_rows()
    labelled = np.ones(labels.shape, bool) if not_ignored is None else not_ignored
    keep = tokens.shifted(flat("labels", labelled)[1], starts, 0)[1]
    if mask is not None:
        attended, values = flat("mask", mask)
        here, following = attended.shifted(values, starts, 0)
        keep = keep * here * following
    following_ids = tokens.shifted(ids, starts, 0)[1].reshape(shape)
    return Labels(following_ids, classes=labels.classes), keep.reshape(shape), starts


def read_targets(
    outputs: Sequence[ArrayFile],
    shape: Shape,
    classes: int | None,
    labels: ArrayFile | None,
    mask: ArrayFile | None,
    shift: bool,
) -> Targets:
    """The targets of rows of this `shape`. With `shift`, row t predicts the token at t + 1."""
    if shift and labels is None:
        raise ValueError("--shift needs token ids to shift. Give them with --labels.")
    tokens = {x: _Tokens.of(x.name, x.row_shapes, shape, shift) for x in (labels, mask) if x}
    batchings = [
        Batching(file.name, file.row_shapes, f"top_class_{side}")
        for side, file in zip("pq", outputs, strict=True)
    ]
    for file, layout in tokens.items():
        key = "label" if file is labels else None
        batchings.append(Batching(file.name, layout.row_shapes, key))
    check_shapes(batchings)
    # Outputs of shape (n, 1, classes) are steps or single rows, and not sequences of one token.
    starts = _sequences(_Tokens(x.shapes, False).row_shapes for x in batchings)

    keep = np.ones(math.prod(shape), bool)
    if mask is not None:
        keep = _mask_values(mask) == 1
        if shift:
            keep = np.logical_and(*tokens[mask].shifted(keep, starts, 0))
    values = _own_labels(outputs)
    if labels is not None:
        values = _label_values(labels, classes)
        if shift:
            values = tokens[labels].shifted(values, starts, IGNORED_LABEL)[1]
        keep &= values != IGNORED_LABEL
    if not keep.any():
        names = " with ".join(x.name for x in (labels, mask) if x)
        raise ValueError(
            f"{names} keeps no rows. A row is kept if its mask is 1, its label is not "
            f"{IGNORED_LABEL}, and under --shift a token follows it."
        )
    if values is None:
        return Targets(keep, None, starts, batchings)
    limit = classes or np.iinfo(np.int32).max
    whole = values.dtype.kind in "iu" or values == np.round(values)
    bad = keep & ~((values >= 0) & (values < limit) & whole)
    remedy = (
        f"Labels are whole numbers from 0 to {limit - 1}; skip padding with {IGNORED_LABEL} or "
        "--mask."
    )
    _refuse(labels or outputs[0], bad, values, remedy, "for" if shift else "in")
    return Targets(keep, np.where(keep, values, 0).astype(np.int32), starts, batchings)


def _own_labels(outputs: Sequence[ArrayFile]) -> np.ndarray | None:
    """The labels that the files of distributions hold themselves, as llama.cpp's do."""
    found = []
    for file in outputs:
        parts = [batch.labels.ravel() for batch in file.batches if batch.labels is not None]
        if len(parts) == len(file.batches):
            found.append(np.concatenate(parts))
    if len(found) == 2 and not np.array_equal(found[0], found[1]):
        raise ValueError(
            f"{outputs[0].name} and {outputs[1].name} were computed on different tokens. Run both "
            "models on the same text, with the same context size and tokenizer."
        )
    return found[0] if found else None


def _mask_values(mask: ArrayFile) -> np.ndarray:
    values = mask.whole().ravel().astype(np.float32)
    remedy = "A mask holds 1 to keep a row, and 0 to skip it."
    _refuse(mask, (values != 0) & (values != 1), values, remedy)
    return values


def _label_values(labels: ArrayFile, classes: int | None) -> np.ndarray:
    if labels.dtype == bool and classes != 2:
        raise ValueError(f"{labels.name} holds booleans, not class numbers. Pass it as --mask.")
    return (
        labels.whole().ravel().astype(np.int64 if labels.dtype.kind == "i" else float, copy=False)
    )


def _refuse(
    file: ArrayFile, bad: np.ndarray, values: np.ndarray, remedy: str, preposition: str = "in"
) -> None:
    """Raises for the first `bad` row, with its value and its place in the file."""
    if bad.any():
        name, place = file.place(int(bad.argmax()))
        raise ValueError(f"{name} has {values[bad.argmax()]:g} {preposition} {place}. {remedy}")


def misalignment(rows: dict[str, np.ndarray], shift: bool) -> str | None:
    """A warning if P predicts its neighbours' labels far better than its own."""
    if "label" not in rows:
        return None
    top = rows["top_class_p"]
    labels = rows["label"]
    kept = rows["kept"]
    step = 1 if shift else -1
    pairs = kept & np.roll(kept, step)
    own = np.count_nonzero(pairs & (top == labels))
    other = np.count_nonzero(pairs & (top == np.roll(labels, step)))
    if other < 2 * own + 20:
        return None
    neighbour = "previous" if shift else "next"
    cause = f"P's top class is the {neighbour} row's label {other} times, and its own {own}."
    return advice(cause, no_shift=_NO_SHIFT_REMEDY) if shift else advice(cause, shift=SHIFT_REMEDY)
