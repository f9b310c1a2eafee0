"""Refuses a user's formula that would take slots for classes.

Beside a `TopK`, a formula sees the listed classes in any order, some empty slots, and a bucket.
That is the right row only for a formula that gives the same value however the slots are ordered,
and however many are empty. Any code may be in a formula, so this is tried on a few rows.
"""

import functools
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from divax._src.categorical.labels import Labels
from divax._src.core.closures import Program
from divax._src.core.form import Form
from divax._src.core.layout import Layout
from divax._src.core.precision import at_once
from divax._src.measures.traced import Tracing

# The spread of the logits in each trial row, from nearly uniform to peaked.
_SPREADS = np.geomspace(0.1, 10, 16)[:, None]


def has_slots(forms: Collection[Form]) -> bool:
    """Whether a formula would not see each class by its number.

    Labels that state no number of classes are renumbered: P's class is 0, and any other is 1.
    """
    uncounted = [isinstance(form, Labels) and form.classes is None for form in forms]
    return all(uncounted) or any(getattr(form, "lists_classes", False) for form in forms)


def traced_for_slots(
    name: str, trace_in: Tracing, layout: Layout, arrays: Any
) -> tuple[Program, list[Any]]:
    """`trace_in(layout, arrays)`, or an error if the formula can tell slots from classes."""
    refusal = TypeError(
        f"{name} depends on the order or the number of the classes, which it cannot see beside a "
        "TopK, or between Labels with no classes=. Give every class, as Logits does."
    )
    try:
        program, closure = trace_in(layout, arrays)
        wider, _ = trace_in(replace(layout, classes=layout.classes + 1), ())
    except (TypeError, ValueError) as error:
        if "shape" not in str(error):
            raise
        raise refusal from error  # It holds an array with one entry a class.
    if not _agree(program, wider, len(closure)):
        raise refusal
    return program, closure


def _pair(p: np.ndarray, q: np.ndarray) -> list[np.ndarray]:
    """The leaves of a `PairRow`, for rows that have the same zeros."""
    support = p > 0
    log_p, log_q = (np.log(np.where(support, x, x.max(-1, keepdims=True))) for x in (p, q))
    log_ratio = np.where(support, log_p - log_q, 0)
    return [p, log_p, support, q, log_q, support, log_ratio, p - q, support]


@functools.lru_cache(maxsize=64)
def _agree(program: Program, wider: Program, closed_over: int) -> bool:
    """Whether `wider` gives what `program` does, on its rows shuffled with one empty slot more."""
    rng = np.random.default_rng(0)
    (slots,) = program.types[closed_over].shape
    weights = np.exp(_SPREADS * rng.normal(size=(2, len(_SPREADS), slots)))
    rows = weights / weights.sum(-1, keepdims=True)
    orders = rng.random((1, len(_SPREADS), slots + 1)).argsort(-1)
    shuffled = np.take_along_axis(np.pad(rows, [(0, 0), (0, 0), (0, 1)]), orders, -1)

    def values(program: Program, rows: np.ndarray) -> np.ndarray:
        def of_row(pair: list[jax.Array]) -> jax.Array:
            # The closure and the parameters may be traced, so a plain number stands in for them.
            others = [jnp.full(x.shape, 0.75).astype(x.dtype) for x in program.types]
            return program(others[:closed_over], pair, others[closed_over + len(pair) :])

        with jax.debug_nans(False), jax.debug_infs(False):
            return np.asarray(jax.jit(jax.vmap(of_row))(_pair(*rows)), float)

    expected = at_once(values, program, rows)
    return np.allclose(
        at_once(values, wider, shuffled), expected, rtol=1e-3, atol=1e-6, equal_nan=True
    )
