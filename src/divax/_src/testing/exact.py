"""Arrays of so many digits that textbook formulas cannot go wrong on them.

Small arrays hold mpmath's numbers, at its current precision, and large ones long doubles.
"""

from collections.abc import Callable
from typing import Any

import mpmath
import numpy as np
from numpy.typing import ArrayLike

LARGEST_EXACT_INPUT = 4000


def exact(x: ArrayLike, large: bool | None = None) -> np.ndarray:
    """`x` in high precision, with no rounding."""
    x = np.asarray(x)
    if x.dtype in (object, np.longdouble):
        return x
    if x.size > LARGEST_EXACT_INPUT if large is None else large:
        return x.astype(np.float64).astype(np.longdouble)
    x = x if x.dtype.kind in "iu" else x.astype(np.float64)
    return np.array([mpmath.mpf(v) for v in x.ravel().tolist()], object).reshape(x.shape)


def _elementwise(name: str, x: ArrayLike) -> np.ndarray:
    if np.asarray(x).dtype == object:
        return np.asarray(np.frompyfunc(getattr(mpmath, name), 1, 1)(x), object)
    return getattr(np, name)(x)


def exp(x: ArrayLike) -> np.ndarray:
    """`np.exp`, for a reference formula."""
    return _elementwise("exp", x)


def log(x: ArrayLike) -> np.ndarray:
    """`np.log`, for a reference formula."""
    return _elementwise("log", x)


def sqrt(x: ArrayLike) -> np.ndarray:
    """`np.sqrt`, for a reference formula."""
    return _elementwise("sqrt", x)


def rounded(x: ArrayLike) -> np.ndarray:
    """`x` in float64."""
    return np.asarray(x).astype(np.float64)


def normalised(weights: np.ndarray) -> np.ndarray:
    """Each row over its sum."""
    return weights / weights.sum(-1, keepdims=True)


def softmax(x: np.ndarray) -> np.ndarray:
    """The probabilities of these logits."""
    weights = exp(x - x.max(-1, keepdims=True))
    if weights.dtype != object:  # Underflow must not remove a class from the support.
        weights = np.where(x > -np.inf, np.maximum(weights, np.finfo(x.dtype).tiny ** 0.9), 0)
    return normalised(weights)


def row_gradients(
    function: Callable[[np.ndarray], Any],
    x: ArrayLike,
    moves: ArrayLike = True,
    scale: float = np.inf,
) -> np.ndarray:
    """Central differences of a function with one number a row, in the entries that `moves`.

    A step is a tiny share of its entry, or of `scale` if that is less.
    """
    x = exact(x, large=False)
    moves = np.broadcast_to(moves, x.shape)
    result = np.zeros(x.shape)
    for column in range(x.shape[-1]):
        size = np.where(moves[:, column] & (x[:, column] != 0), abs(x[:, column]), 1)
        step = np.minimum(size, scale) * mpmath.mpf(10) ** (-mpmath.mp.dps // 3)
        change = np.where(moves & (np.arange(x.shape[-1]) == column), step[:, None], 0)
        result[:, column] = (function(x + change) - function(x - change)) / (2 * step)
    return result


def relative_error(actual: ArrayLike, expected: ArrayLike, floor: float = 0.0) -> float:
    """The largest relative error, with true values below `floor` judged against `floor`."""
    actual, expected = np.broadcast_arrays(rounded(actual), rounded(expected))
    with np.errstate(invalid="ignore", divide="ignore"):
        errors = abs(actual - expected) / np.maximum(abs(expected), floor)
    return np.nan_to_num(np.where(actual == expected, 0, errors), nan=np.inf).max(initial=0)


def require(condition: ArrayLike, failure: str) -> None:
    """An `assert` that `python -O` does not remove."""
    if not np.all(condition):
        raise AssertionError(failure)


def require_values(
    actual: ArrayLike, expected: ArrayLike, tolerance: float, what: str, floor: float = 1e-10
) -> None:
    """Holds float32 values to a relative tolerance, and names the first row that misses it."""
    expected = rounded(expected)
    expected = np.where(expected > np.finfo(np.float32).max, np.inf, expected)
    require(
        np.shape(actual) == expected.shape,
        f"{what}: shape {np.shape(actual)}, not {expected.shape}",
    )
    for row, (a, b) in enumerate(zip(np.ravel(actual), expected.ravel(), strict=True)):
        require(relative_error(a, b, floor) <= tolerance, f"{what}: row {row} is {a!r}, not {b!r}")


def require_gradients(actual: ArrayLike, expected: np.ndarray, tolerance: float, what: str) -> None:
    """Holds each row's gradient to a tolerance that is relative to its norm."""
    for a, b in zip(rounded(actual), expected, strict=True):
        close = np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b) + 1e-30
        require(close, f"{what}: a row's gradient is {a}, not {b}")
