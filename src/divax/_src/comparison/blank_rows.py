"""Finds rows that hold a filler and no model's output.

A memory map that a run never finished, or padding, leaves rows of zeros. As logits those are valid,
and two of them agree perfectly, so they would pull every mean toward a pass.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from divax._src.categorical.linear import LinearLogits
from divax._src.categorical.logits import LogitRows, Logits
from divax._src.categorical.side import Side
from divax._src.categorical.top_k.form import TopK
from divax._src.core.layout import Layout

# Fewer numbers than this can all be equal by chance, in 8 or 16 bits.
_LEAST_FOR_A_FILLER = 5
_UNEVEN, _EQUAL, _ZERO = 0, 1, 2


class _Evidence(NamedTuple):
    """The rows of one side that are blank, and those that are if the other side's look so too."""

    certain: Array
    likely: Array


def evenness(side: Side) -> Array:
    """Whether a row's logits differ, are equal, or are all 0. It is read with the divergences."""
    if not isinstance(side.rows, LogitRows):
        return jnp.full_like(side.top, _UNEVEN)
    differs = side.axis.any(side.rows.values.astype(side.dtype) != side.top)
    return jnp.where(differs, _UNEVEN, jnp.where(side.top == 0, _ZERO, _EQUAL)).astype(side.dtype)


def _evidence(form: Any, found: Array | None, layout: Layout) -> _Evidence:
    if isinstance(form, TopK):
        return _of_list(form, layout)
    if isinstance(form, LinearLogits):  # A bias would make its logits differ.
        hidden = form.rows(layout).hidden.array
        equal = hidden.max(-1) == hidden.min(-1)
        return _Evidence(equal & (hidden.shape[-1] >= _LEAST_FOR_A_FILLER), (hidden == 0).all(-1))
    if isinstance(form, Logits) and found is not None:
        return _Evidence(
            (found > _UNEVEN) & (layout.classes >= _LEAST_FOR_A_FILLER), found == _ZERO
        )
    # Zeros are no probabilities or counts, and are refused as such.
    return _Evidence(jnp.zeros(layout.batch, bool), jnp.zeros(layout.batch, bool))


def _of_list(form: TopK, layout: Layout) -> _Evidence:
    """A list is blank if it is all zeros, or was made from equal logits."""
    rows = form.rows(layout)
    stored = rows.log_probs.array
    indices = rows.indices.array
    zeros = ((indices == 0) & (stored == 0)).all(-1) & (stored.shape[-1] > 1)
    if rows.classes is None:
        return _Evidence(zeros, zeros)
    rounding = 4 * float(max(jnp.finfo(stored.dtype).eps, jnp.finfo(jnp.float32).eps))
    uniform = jnp.isclose(stored.astype(layout.dtype), -math.log(rows.classes), rounding).all(-1)
    uniform &= stored.max(-1) == stored.min(-1)
    return _Evidence(zeros | (uniform & (rows.classes >= _LEAST_FOR_A_FILLER)), uniform)


def blank_rows(
    forms: Mapping[str, Any], found: Mapping[str, Array | None], layout: Layout
) -> dict[str, Array]:
    """Whether each row of P, and of Q, is blank. `found` holds each side's `evenness`."""
    p, q = (_evidence(forms[side], found[side], layout) for side in "pq")
    both = p.likely & q.likely
    return {"blank_p": p.certain | both, "blank_q": q.certain | both}
