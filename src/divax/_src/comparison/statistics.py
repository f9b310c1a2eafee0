"""Statistics of one number a row. One that does not exist, such as a mean of no rows, is `None`."""

import math
from collections.abc import Sequence
from typing import TypedDict

import numpy as np


class Spread(TypedDict):
    """How one quantity is distributed over the rows."""

    mean: float | None
    standard_error: float | None
    clustered_standard_error: float | None
    min: float | None
    percentiles: dict[str, float | None]
    max: float | None


def mean(x: np.ndarray) -> float | None:
    """The mean, summed in float64."""
    return float(x.mean(dtype=np.float64)) if len(x) else None


def percentiles(x: np.ndarray, levels: Sequence[float]) -> list[float | None]:
    """`numpy.percentile`, but interpolating toward an infinite row gives inf and not NaN."""
    if not len(x):
        return [None] * len(levels)
    ordered = np.sort(x)  # Vectorised, and so faster than selecting several places. NaN is last.
    places = np.divide(levels, 100) * (len(x) - 1)
    low = ordered[np.floor(places).astype(int)].astype(float)
    high = ordered[np.ceil(places).astype(int)].astype(float)
    with np.errstate(invalid="ignore"):
        values = np.where(high == np.inf, high, low + (high - low) * (places % 1))
    return [math.nan] * len(levels) if np.isnan(ordered[-1]) else values.tolist()


def clusters(starts_sequence: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """Where each group of dependent rows starts, among the kept rows.

    The groups are the sequences. If there are not two, they are √n runs of neighbouring rows,
    which is the method of batch means.
    """
    count = np.count_nonzero(kept)
    # A sequence starts after as many kept rows as there are rows before it, less the masked ones.
    firsts = np.flatnonzero(starts_sequence)
    starts = np.union1d([0], firsts - np.searchsorted(np.flatnonzero(~kept), firsts))
    starts = starts[starts < count]
    if len(starts) > 1:
        return starts
    return np.linspace(0, count, math.isqrt(count), endpoint=False, dtype=int)


def spread(x: np.ndarray, cluster_starts: np.ndarray, levels: Sequence[float]) -> Spread:
    """The mean, its standard errors, and the percentiles."""
    least, *middle, most = percentiles(x, [0, *levels, 100])
    error = None
    clustered_error = None
    if len(x) and np.isfinite(x).all():
        deviations = x - x.mean(dtype=np.float64)
        error = _standard_error(deviations, len(x))
        clustered_error = _standard_error(np.add.reduceat(deviations, cluster_starts), len(x))
    return {
        "mean": mean(x),
        "standard_error": error,
        "clustered_standard_error": clustered_error,
        "min": least,
        "percentiles": {f"{level:g}": value for level, value in zip(levels, middle, strict=True)},
        "max": most,
    }


def _standard_error(sums: np.ndarray, rows: int) -> float | None:
    """√(G/(G - 1) Σ s²)/n, where s is the sum of x - mean in each of G independent groups."""
    groups = len(sums)
    return math.sqrt(groups / (groups - 1) * (sums @ sums)) / rows if groups > 1 else None


def largest(x: np.ndarray, count: int) -> np.ndarray:
    """The places of the `count` largest, NaN first and earlier before later, with no full sort."""
    keys = np.where(np.isnan(x), np.inf, x)
    count = min(count, len(x))
    if count < 1:
        return np.arange(0)
    places = np.flatnonzero(keys >= np.partition(keys, -count)[-count])
    return places[np.lexsort((-keys[places], ~np.isnan(x[places])))[:count]]
