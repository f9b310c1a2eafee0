"""Weights at a temperature."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from divax.kernels.class_axis import ClassAxis
from divax.kernels.differentiable import differentiable_view
from divax.kernels.operands import Operands
from divax.kernels.poison import poison
from divax.kernels.rows import LogitRows, WeightRows
from divax.kernels.views import Side, sides_of


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TemperedRows:
    """`weights` to the power `1 / temperature`."""

    weights: WeightRows
    temperature: Array

    def as_logits(self, keep: Array | None, axis: ClassAxis, dtype: np.dtype) -> LogitRows:
        """The same distribution as logits, with their rounding errors."""
        (side,) = sides_of(differentiable_view(Operands((self.weights,), keep), axis, dtype))
        rows, rounded, temperature = lax.stop_gradient(
            (side.rows, side.log_weight, self.temperature)
        )
        exact = Side(rows, axis, dtype).log_weight_words
        return LogitRows(
            poison(jnp.where(side.support, side.log_weight, -jnp.inf), side.valid),
            self.temperature,
            low=((exact.hi - rounded) + exact.lo) / temperature,
        )
