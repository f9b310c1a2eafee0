"""Notices files that were given as logits but hold something else.

Any numbers are valid logits, so one row proves nothing. But no model's logits keep to another
form's normalisation in every row.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from divax._src.categorical.weights import SUM_TOLERANCE


class _Reading(NamedTuple):
    """What a file might hold, how to get probabilities from that, and the rows that prove it."""

    name: str
    decode: Callable[[np.ndarray], np.ndarray]
    remedy: str
    least_rows: int = 8


# A peaked row fits several readings, so the right one, natural logarithms, comes before its rivals.
_READINGS = (
    _Reading("probabilities", np.asarray, "Leave out --logits if both files do, or save log(x)", 1),
    _Reading("log-probabilities", np.exp, "", 1),
    _Reading("percentages", lambda x: x / 100, "Pass --counts in place of --logits"),
    _Reading("negated log-probabilities", lambda x: np.exp(-x), "Save it again as -x"),
    _Reading("log-probabilities in base 2", np.exp2, "Save it again as x * log(2)"),
    _Reading("log-probabilities in base 10", lambda x: 10**x, "Save it again as x * log(10)"),
)
# Only integers are taken for counts: floats that are whole may be logits that were written by hand.
_COUNTS = _Reading(
    "counts", lambda x: x / abs(x).sum(-1, keepdims=True), "Pass --counts in place of --logits"
)


class LogitsCheck:
    """The readings that every row of one file has fitted so far."""

    def __init__(self, name: str, dtype: np.dtype) -> None:
        self.name = name
        self.readings = [*_READINGS, _COUNTS] if dtype.kind in "iu" else list(_READINGS)
        self.rows = 0

    def see(self, block: np.ndarray, keep: np.ndarray) -> None:
        """Takes in a block of rows. Real logits rule out every mistake within their first row."""
        for rows in np.split(np.flatnonzero(keep), [1]):
            if not any(reading.remedy for reading in self.readings):
                return
            x = block[rows].astype(np.float32)
            x = x[x.any(axis=-1)]  # A row of zeros is padding in any form.
            self.rows += len(x)
            with np.errstate(all="ignore"):
                self.readings = [r for r in self.readings if _is_distribution(r.decode(x))]

    def conclude(self) -> None:
        """Raises if all the rows were something other than logits."""
        reading = next((r for r in self.readings if self.rows >= r.least_rows), None)
        if reading is not None and reading.remedy:
            raise ValueError(
                f"{self.name} was given as logits, but every row holds {reading.name}. "
                f"{reading.remedy}. If these really are logits, save x + 10.0: it means the same."
            )


def _is_distribution(rows: np.ndarray) -> bool:
    return bool((rows >= 0).all() and (abs(rows.sum(axis=-1) - 1) <= SUM_TOLERANCE).all())
