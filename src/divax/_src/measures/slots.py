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

from divax._src.categorical.encodable import Encodable
from divax._src.categorical.pairing import is_uncounted
from divax._src.core.closures import Program
from divax._src.core.form import Form
from divax._src.core.layout import Layout
from divax._src.core.precision import at_once
from divax._src.measures.traced import Tracing

# The spread of the logits in each trial row, from nearly uniform to peaked.
_SPREADS = np.array([[0.1], [0.5], [1], [2], [8]])
# If nothing tells the number of classes, the trial takes as many as a large vocabulary has.
_MANY_CLASSES = 2**17


def has_slots(forms: Collection[Form]) -> bool:
    """Whether a formula would not see each class by its number.

    Labels that state no number of classes are renumbered: P's class is 0, and any other is 1.
    """
    known = [form for form in forms if isinstance(form, Encodable)]
    return bool(known) and (is_uncounted(known) or any(form.lists_classes for form in known))


def traced_for_slots(
    name: str, trace_in: Tracing, layout: Layout, arrays: Any
) -> tuple[Program, list[Any]]:
    """`trace_in(layout, arrays)`, or an error if the formula can tell slots from classes."""
    refusal = TypeError(
        f"{name} depends on the order or the number of the classes, which it cannot see beside a "
        "TopK, or between Labels with no classes=. Give every class, as Logits does."
    )
    classes = max(layout.real_classes or _MANY_CLASSES, layout.classes + 1)
    try:
        program, closure = trace_in(layout, arrays)
        # In float64, so that one class among very many still shows in the value.
        with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
            exact = replace(layout, dtype=np.dtype(np.float64))
            of_slots, closed_over = trace_in(exact, ())
            of_classes, _ = trace_in(replace(exact, classes=classes), ())
    except (TypeError, ValueError) as error:
        if "shape" not in str(error):
            raise
        raise refusal from error  # It holds an array with one entry a class.
    if not _agree(of_slots, of_classes, len(closed_over)):
        raise refusal
    return program, closure


def _pair(p: np.ndarray, q: np.ndarray) -> list[np.ndarray]:
    """The leaves of a `PairRow`, for rows that have the same zeros."""
    support = p > 0
    log_p, log_q = (np.log(np.where(support, x, x.max(-1, keepdims=True))) for x in (p, q))
    log_ratio = np.where(support, log_p - log_q, 0)
    return [p, log_p, support, q, log_q, support, log_ratio, p - q, support]


@functools.lru_cache(maxsize=64)
def _agree(of_slots: Program, of_classes: Program, closed_over: int) -> bool:
    """Whether shuffling the classes changes no value, and nor does leaving out the empty ones."""
    rng = np.random.default_rng(0)
    (slots,) = of_slots.types[closed_over].shape
    (classes,) = of_classes.types[closed_over].shape
    order = rng.permutation(classes)

    def random_rows(width: int) -> np.ndarray:
        weights = np.exp(_SPREADS * rng.normal(size=(2, len(_SPREADS), width)))
        return weights / weights.sum(-1, keepdims=True)

    def values(program: Program, rows: np.ndarray) -> np.ndarray:
        def of_row(pair: list[jax.Array]) -> jax.Array:
            # The closure and the parameters may be traced, so a plain number stands in for them.
            others = [jnp.full(x.shape, 0.75).astype(x.dtype) for x in program.types]
            return program(others[:closed_over], pair, others[closed_over + len(pair) :])

        with jax.debug_nans(False), jax.debug_infs(False):
            return np.asarray(jax.jit(jax.vmap(of_row))(_pair(*rows)), float)

    listed = random_rows(slots)
    dense = random_rows(classes)
    scattered = np.pad(listed, [(0, 0), (0, 0), (0, classes - slots)])[..., order]
    rows = np.concatenate([dense, dense[..., order], scattered], axis=1)
    in_order, shuffled, among_zeros = np.split(at_once(values, of_classes, rows), 3)
    alone = at_once(values, of_slots, listed)
    # If an empty class gives NaN, as 0/0 does, so would an empty slot: that is no wrong number.
    among_zeros = np.where(np.isnan(among_zeros), alone, among_zeros)
    return np.allclose([shuffled, among_zeros], [in_order, alone], 1e-6, 1e-12, equal_nan=True)
