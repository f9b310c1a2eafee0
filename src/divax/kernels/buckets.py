"""Splits a row into listed classes and a bucket, and sums the bucket to twice a float's precision.

When Q is near P, one rounding of the bucket's mass would outweigh their difference.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from divax.kernels import double_word as dw
from divax.kernels import primitive
from divax.kernels.blocks import in_blocks
from divax.kernels.class_axis import ClassAxis
from divax.kernels.operands import Operands
from divax.kernels.primitive import Target
from divax.kernels.setting import Setting
from divax.kernels.views import Side

# If Σ (√p - √q)² exceeds this share of the bucket's mass, a relative error in that mass changes a
# divergence by at most about six times as much.
_NEAR = 0.1


def split_listed(x: Array, indices: Array, axis: ClassAxis, absent: float) -> tuple[Array, Array]:
    """The entries of `x` at `indices`, and `x` with `absent` in their place.

    A negative index is an empty slot, whose entry is `absent`.
    """
    batch = jnp.broadcast_shapes(x.shape[:-1], indices.shape[:-1])
    x, indices = (jnp.broadcast_to(a, (*batch, a.shape[-1])) for a in (x, indices))
    local = indices if axis.name is None else indices - lax.axis_index(axis.name) * axis.size
    local = jnp.where(local < 0, axis.size, local)  # Another shard's; it must not wrap round.
    listed = jnp.take_along_axis(x, local, axis=-1, mode="fill", fill_value=0)
    others = jnp.put_along_axis(x, local, absent, axis=-1, inplace=False, mode="drop")
    listed = listed if axis.name is None else lax.psum(listed, axis.name)
    return jnp.where(indices < 0, absent, listed), others


def joined(listed: Array, bucket: Array) -> Array:
    """The listed classes, followed by the bucket."""
    batch = jnp.broadcast_shapes(listed.shape[:-1], bucket.shape[:-1])
    parts = [jnp.broadcast_to(x, (*batch, x.shape[-1])) for x in (listed, bucket)]
    return jnp.concatenate(parts, axis=-1)


def remaining_mass(logs: dw.DoubleWord, axis: ClassAxis) -> dw.DoubleWord:
    """`1 - Σ exp(logs)`, to twice a float's precision, for a sum that is not far above 1."""
    probs = jnp.exp(logs.hi)
    # One Newton step on an exact logarithm recovers the rounding error of each exponential.
    exact = dw.log_ratio(jnp.where(probs > 0, probs, 1), jnp.ones_like(probs))
    errors = jnp.where(probs > 0, probs * ((logs.hi - exact.hi) + (logs.lo - exact.lo)), 0)
    # Multiples of a unit add up exactly, and what two units leave is too small to round.
    unit = 2 * float(jnp.finfo(probs.dtype).eps)
    finer = unit**2 * 2 ** (axis.total_size - 1).bit_length()
    first = jnp.round(probs / unit) * unit
    second = jnp.round((probs - first) / finer) * finer
    left = dw.two_sum(1 - axis.sum(first), -axis.sum(second))
    return dw.two_sum(left.hi, left.lo - axis.sum(((probs - first) - second) + errors))


def lost_to_rounding(side: Side, rounded: dw.DoubleWord, indices: Array, partner: Array) -> Array:
    """The exact log-weights of the listed classes and the bucket, less the `rounded` ones.

    The bucket's sum is costly, so rows that are far from the log-probabilities `partner` may
    get 0 for it.
    """
    p, q = jnp.exp(lax.stop_gradient(partner)), jax.nn.softmax(rounded.hi)
    distance = jnp.sum(jnp.square(jnp.sqrt(p) - jnp.sqrt(q)), axis=-1, keepdims=True)
    near = distance < _NEAR * jnp.maximum(p, q)[..., -1:]
    operands = Operands((side.rows,), near, (indices, *rounded))
    return primitive.apply(_Rounding(Setting(side.axis, side.dtype)), operands)[0]


@dataclass(frozen=True)
class _Rounding:
    """The operation behind `lost_to_rounding`. `keep` marks the rows whose bucket matters."""

    setting: Setting

    def sketch(self, operands: Operands) -> list[Array]:
        (rows,), (indices, hi, lo), near = operands.rows, operands.parameters, operands.keep
        assert near is not None
        axis = self.setting.axis

        def exact_logs() -> dw.DoubleWord:
            side = Side(rows, axis, self.setting.dtype)
            logs = side.log_weight_words
            return logs._replace(hi=jnp.where(side.support, logs.hi, -jnp.inf))

        def in_bucket() -> Array:
            logs, bucket = exact_logs(), dw.DoubleWord(hi[..., -1:], lo[..., -1:])
            others = split_listed(logs.hi, indices, axis, -np.inf)[1]
            shares = dw.subtract(logs._replace(hi=others), bucket)
            shares = shares._replace(hi=jnp.where(others == -jnp.inf, -jnp.inf, shares.hi))
            return jnp.where(near, jnp.log1p(-remaining_mass(shares, axis).hi), 0)

        listed_hi, listed_lo = (split_listed(x, indices, axis, 0)[0] for x in exact_logs())
        listed = (listed_hi - hi[..., :-1]) + (listed_lo - lo[..., :-1])
        bucket = lax.cond(near.any(), in_bucket, lambda: jnp.zeros_like(near, hi.dtype))
        low = joined(listed, bucket)
        # Anything larger belongs to a class that was removed, or has saturated.
        return [jnp.where(abs(low) < 1e-3, low, 0)]

    def evaluate(self, operands: Operands, target: Target) -> list[Array]:
        if self.setting.wants_blocks(target):
            return in_blocks(self.sketch, operands, self.setting.axis.size)
        return self.sketch(operands)

    def differentiate(
        self, operands: Operands, tangents: Operands
    ) -> tuple[list[Array], list[None]]:
        return primitive.apply(self, operands), [None]
