"""Reads a distribution as people type it."""

import math
import re

from divax._src.categorical.weights import SUM_TOLERANCE

EXAMPLES = "0.6,0.3,0.1 or 3/5 3/10 1/10 or 60%,30%,10% or the counts 6,3,1"
_SLACK = SUM_TOLERANCE + 1e-9


def _number(text: str) -> float:
    top, slash, bottom = text.removesuffix("%").partition("/")
    return float(top) / (float(bottom) if slash else 1) / (100 if text.endswith("%") else 1)


def read_probabilities(words: list[str], option: str) -> list[float]:
    """Probabilities that sum to 1, from decimals, fractions, percentages, counts or a ratio."""
    typed = " ".join(" ".join(words).split())
    text = re.sub(r" ?(/) ?| (%)", r"\1\2", typed.strip("[](){} "))
    parts = re.split(r" ?[,;:] ?| ", text.rstrip(",; "))
    try:
        values = [_number(part) for part in parts]
    except (ValueError, ZeroDivisionError):
        values = [math.nan]
    if not math.isfinite(sum(values)):
        raise ValueError(f"{option} {typed!r} is not a list of numbers, such as {EXAMPLES}")
    if min(values) < 0:
        raise ValueError(f"{option} {typed} has a negative entry. Give probabilities or counts.")
    # "0,6 0,4" and "1,000,500" would otherwise pass for lists of counts.
    mixes_separators = re.search(r"\d,\d", text) and re.search(r"[\d%] ?[ ;:] ?\d|\d, \d", text)
    if "." not in text and (mixes_separators or re.search(r"\d,0\d", text)):
        raise ValueError(
            f"{option} {typed} may have commas inside its numbers. Write 0.5 and 1000, and put "
            "the same separator between all classes."
        )

    total = sum(values)
    is_plain = not re.search("[%/]", text)
    is_weights = ":" in text or (is_plain and all(x.is_integer() for x in values))
    wholes = (1, 100) if is_plain else (1,)
    if not (total > 0 if is_weights else min(abs(total / x - 1) for x in wholes) <= _SLACK):
        found = f"{100 * total:g}%" if "%" in text else f"{total:g}"
        raise ValueError(
            f"{option} {typed} sums to {found}. Make it sum to 1 or 100%, or give whole counts."
        )
    return [x / total for x in values]
