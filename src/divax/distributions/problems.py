"""Invalid values: an error where they can be read, and NaN where they cannot."""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class Problem(NamedTuple):
    """A way to be invalid: the rows that are (with a last axis of 1), and what to tell the user."""

    rows: Array
    message: str


def is_concrete(x: Array) -> bool:
    """Whether the value of `x` can be read now."""
    return not isinstance(x, jax.core.Tracer)


def raise_first(problems: Iterable[Problem]) -> None:
    """Raises the first problem that has a row, and says which row."""
    for rows, message in problems:
        if is_concrete(rows) and rows.any():
            if rows.size > 1:
                first = jnp.unravel_index(jnp.argmax(rows), rows.shape[:-1])
                message += f" The first such row is {[int(index) for index in first]}."
            raise ValueError(message)
