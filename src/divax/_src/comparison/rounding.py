"""The KL that is only the rounding of stored numbers.

Rounding to a grid with gaps g adds an error of variance g²/12. Independent errors of variance v
in the logits move a distribution by KL = ½ Σ p (1 - p) v, to second order. So the cost grows with
the square of the logits' size: near -100, as GPT-2's are, bfloat16's gap is 0.5.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from divax._src.categorical.logits import LogitRows
from divax._src.categorical.side import Side

_SAMPLE = 32


class Grid(NamedTuple):
    """The values that could be stored: the gap is `eps` between 1 and 2, and at least `least`."""

    eps: float = 0
    least: float = 0

    @classmethod
    def of(cls, dtype: Any) -> "Grid":
        """A dtype's grid. Integers are exact."""
        if not jnp.issubdtype(dtype, jnp.floating):
            return cls()
        info = jnp.finfo(dtype)
        return cls(float(info.eps), float(info.smallest_subnormal))


def rounding_kl(side: Side, grid: Grid) -> Array:
    """The expected KL between a distribution and its copy on `grid`."""
    if not grid.eps:
        return jnp.zeros_like(side.top)
    x = side.rows.values.astype(side.dtype)
    info = jnp.finfo(side.dtype)
    bits = lax.bitcast_convert_type(x, np.dtype(f"int{info.bits}"))
    # In units of eps, the gap is the power of two below x. The limit keeps -inf's finite.
    exponent = jnp.minimum(
        bits & ((2**info.nexp - 1) << info.nmant), (info.maxexp + 40) << info.nmant
    )
    gap = lax.bitcast_convert_type(exponent, side.dtype)
    unit = jnp.full_like(side.top, grid.eps)
    if grid.least >= float(info.tiny):
        gap = jnp.maximum(gap, grid.least / grid.eps)
    if not isinstance(side.rows, LogitRows):
        gap = jnp.where(x >= info.tiny, gap / x, 0)  # The error of log x.
    elif side.rows.temperature is not None:
        unit /= side.rows.temperature
    moment = side.prob * gap
    return side.axis.sum(moment * (gap - moment)) * unit**2 / 24


def earlier_rounding(logits: Array) -> Array:
    """The factor on `rounding_kl` for float32 logits that were once in 16 bits, and else 1.

    `logits.float()` does not undo that rounding. It shows as last bits that are all 0.
    """
    sample = logits[..., :_SAMPLE]
    factor = jnp.ones(logits.shape[:-1], jnp.float32)
    bits = lax.bitcast_convert_type(sample, jnp.int32)
    # A few numbers may be round by chance, or because they were written by hand.
    enough = jnp.sum(jnp.isfinite(sample) & (sample != 0), axis=-1) >= _SAMPLE // 2
    for dtype in (jnp.float16, jnp.bfloat16):
        step = 2 ** (jnp.finfo(jnp.float32).nmant - jnp.finfo(dtype).nmant)
        factor = jnp.where(enough & jnp.all(bits % step == 0, axis=-1), float(step**2), factor)
    return factor
