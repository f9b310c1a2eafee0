"""Finds rows that hold a filler and no model's output.

A memory map that a run never finished, or padding, leaves rows of one number. Those are uniform
distributions, also after a softmax or a mask on some classes. Two of them agree perfectly, so they
would pull every mean toward a pass.

A real model may tie a few classes now and then. So `blank_rows` marks the rows that are fillers on
their own evidence, and `frequent_ties` those that are because there are too many of them.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from divax._src.categorical.base import Categorical
from divax._src.categorical.linear import LinearLogits
from divax._src.categorical.logits import Logits
from divax._src.categorical.side import Side
from divax._src.categorical.top_k.form import TopK
from divax._src.categorical.weights import Counts, Probabilities
from divax._src.core.layout import Layout

# Fewer numbers than this can all be equal by chance, in 8 or 16 bits.
_LEAST_FOR_A_FILLER = 5
# Ties are taken for fillers if they are more than this many rows, and this share of the rows.
_FEW_TIES = 4
_SHARE_OF_TIES = 0.1
# Above this KL, two uniform rows are over different classes, and flatter no model.
_AGREEING_KL = 0.01


class _Evidence(NamedTuple):
    """What each row of one side looks like.

    Attributes:
        certain: It is blank, whatever the other side holds.
        likely: It is blank if the other side's row is `likely` too.
        even: Its numbers are equal, which a real model's may be.
    """

    certain: Array
    likely: Array
    even: Array


def evenness(side: Side) -> Array:
    """The number n of a row's unmasked classes if they all hold one number, and else 0.

    It is -n if that number is 0. One float says both, so that it is read with the divergences.
    """
    differs = side.axis.any(side.unmasked & (side.rows.values.astype(side.dtype) != side.top))
    count = side.axis.sum(side.unmasked.astype(side.dtype))
    return jnp.where(differs, 0, jnp.where(side.top == 0, -count, count))


def _evidence(form: Categorical, found: Array | None, layout: Layout) -> _Evidence:
    """`found` is the side's `evenness`, which a `TopK` lacks."""
    if isinstance(form, TopK):
        return _of_list(form, layout)
    if isinstance(form, LinearLogits):  # A bias would make its logits differ.
        hidden = form.rows(layout).hidden.array
        even = hidden.max(-1) == hidden.min(-1)
        certain = even & (hidden.shape[-1] >= _LEAST_FOR_A_FILLER)
        return _Evidence(certain, certain | (hidden == 0).all(-1), even)
    never = jnp.zeros(layout.batch, bool)
    if found is None or not isinstance(form, Logits | Probabilities | Counts):
        return _Evidence(never, never, never)
    count = abs(found)
    even = count > 1  # One class that has all the mass is no tie.
    wide = count >= _LEAST_FOR_A_FILLER
    if isinstance(form, Logits):
        return _Evidence(wide, wide | (even & (found == -layout.classes)), even)
    # A uniform baseline is written as probabilities, and sparse counts are often all 1.
    return _Evidence(never, wide & (2 * count > layout.classes), even)


def _of_list(form: TopK, layout: Layout) -> _Evidence:
    """A list is blank if it is all zeros, or was made from equal logits."""
    rows = form.rows(layout)
    stored = rows.log_probs.array
    equal = stored.max(-1) == stored.min(-1)
    even = equal & (stored.shape[-1] > 1)
    zeros = even & ((rows.indices.array == 0) & (stored == 0)).all(-1)
    if rows.classes is None:
        return _Evidence(zeros, zeros, even)
    rounding = 4 * float(max(jnp.finfo(stored.dtype).eps, jnp.finfo(jnp.float32).eps))
    uniform = jnp.isclose(stored.astype(layout.dtype), -math.log(rows.classes), rounding).all(-1)
    uniform &= equal
    certain = zeros | (uniform & (rows.classes >= _LEAST_FOR_A_FILLER))
    return _Evidence(certain, certain | uniform, even | uniform)


def blank_rows(
    forms: Mapping[str, Categorical], found: Mapping[str, Array | None], layout: Layout
) -> dict[str, Array]:
    """Whether each row is blank in P, blank in Q, and `tied`, which is even in both.

    `found` holds each side's `evenness`.
    """
    p = _evidence(forms["p"], found["p"], layout)
    q = _evidence(forms["q"], found["q"], layout)
    both = p.likely & q.likely
    return {"blank_p": p.certain | both, "blank_q": q.certain | both, "tied": p.even & q.even}


def frequent_ties(rows: Mapping[str, np.ndarray], tied: np.ndarray) -> np.ndarray:
    """The `tied` rows if they are too many to be a real model's, and else none."""
    agreeing = tied & (rows["kl_divergence"] < _AGREEING_KL)
    allowed = max(_FEW_TIES, _SHARE_OF_TIES * np.count_nonzero(rows["kept"]))
    return agreeing & (np.count_nonzero(agreeing) > allowed)
