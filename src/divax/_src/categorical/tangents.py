"""Views that JAX can differentiate, to any order.

A view's values come from bit operations and two-float arithmetic, which cannot be differentiated.
But its tangents are simple functions of the view itself. With weights w, log-weights ℓ = log w and
S = Σ w, each kind of `Rows` gives dw and dℓ, and then

    d log S = Σ dw / S          d log p = dℓ - d log S          dp = (dw - w d log S) / S
    d log(p/q) = d log p - d log q                              d(p - q) = dp - dq.

The right sides read a view that has these same tangents, so the rule recurses to higher orders.
The drift is rounding, and has no tangent.

Scaling all weights alike changes no probability, so `Rows.tangents` may choose that scale. It holds
the weight of a dominant class still. Otherwise 1 - p at that class, which is tiny, would come out
as a difference of two numbers near 1.
"""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from divax._src.autodiff.poison import poison
from divax._src.autodiff.primitive import Changes, Operation, Target
from divax._src.categorical.pair import Pair, view_of
from divax._src.categorical.side import Known, Rows, View, plus
from divax._src.core.class_axis import ClassAxis
from divax._src.core.sharding import broadcast_like

_Operands = tuple[tuple[Rows, ...], Known]


def with_tangents(view: View, rows: tuple[Rows, ...], guarded: bool = False) -> View:
    """`view`, which is of `rows`, with its derivatives in them.

    If `guarded`, an invalid row has harmless values and NaN derivatives.
    """
    known = view.primals()
    if guarded:
        known = jax.tree.map(lambda x: jnp.where(view.valid, x, jnp.zeros_like(x)), known)
    else:
        # A tangent has the batch axes of every array, and so must its value.
        leaves = [jnp.zeros_like(x[..., :1], bool) for x in jax.tree.leaves(rows)]
        everywhere = functools.reduce(jnp.logical_or, leaves)
        known = jax.tree.map(lambda x: broadcast_like(x, everywhere), known)
    return _Tangents(view.axis, view.dtype, guarded).view((rows, known))


def differentiable_view(
    rows: tuple[Rows, ...], keep: Array | None, axis: ClassAxis, dtype: np.dtype
) -> View:
    """The view of `rows`, with masked rows replaced by valid ones."""
    if keep is not None:
        rows = tuple(side.with_filler(keep, axis) for side in rows)
    return with_tangents(view_of(lax.stop_gradient(rows), axis, dtype), rows, guarded=True)


@dataclass(frozen=True)
class _Tangents(Operation[_Operands]):
    """Passes a view's known quantities through, and gives them their derivatives in the rows."""

    axis: ClassAxis
    dtype: np.dtype
    guarded: bool

    def view(self, operands: _Operands) -> View:
        rows, known = operands
        results = jax.tree.unflatten(jax.tree.structure(known), self(operands))
        return view_of(rows, self.axis, self.dtype, results, moving=True)

    def lower(self, operands: _Operands, target: Target) -> list[Array]:
        return jax.tree.leaves(operands[1])

    def jvp(self, operands: _Operands, tangents: _Operands) -> tuple[list[Array], Changes]:
        view = self.view(operands)
        moved: Known = [{} for _ in view.parts]
        for side, tangent, change in zip(view.sides, tangents[0], moved, strict=False):
            if not jax.tree.leaves(tangent):
                continue
            # Widened before it is broadcast, so that rows that share it add up in full precision.
            tangent = jax.tree.map(lambda x: x.astype(self.dtype), tangent)
            tangent = poison(tangent, side.valid) if self.guarded else tangent
            change |= side.rows.tangents(side, tangent)
            change["log_sum"] = side.sum(change["weight"]) * side.top_prob
            change["top_prob"] = -side.top_prob * change["log_sum"]
            if isinstance(view, Pair):
                log_prob = jnp.where(view.common, change["log_weight"] - change["log_sum"], 0)
                prob = (change["weight"] - side.weight * change["log_sum"]) * side.top_prob
                for name, x in (("rough_log_ratio", log_prob), ("rough_difference", prob)):
                    moved[-1][name] = plus(x if side is view.p else -x, moved[-1].get(name))
        names = [(place, name) for place, part in enumerate(operands[1]) for name in sorted(part)]
        return jax.tree.leaves(view.primals()), [moved[place].get(name) for place, name in names]
