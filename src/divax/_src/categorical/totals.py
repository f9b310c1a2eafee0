"""The sum of a measure over the rows, whose value and gradient share their passes.

In a sum every row has the same cotangent, so a row's gradient can be written while the row is
still in cache. Reverse mode then only scales it, which XLA drops when the cotangent is 1.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from divax._src.autodiff.linear import linear
from divax._src.autodiff.primitive import Changes, Operation, Target, partial_jvp
from divax._src.backends.operation import Context, Derivative, Input, Kind, Pullback
from divax._src.categorical.measurement import Field, Measurement, Operands
from divax._src.core.reduction import Reducer
from divax._src.core.sharding import broadcast_like
from divax._src.numerics.sums import long_sum

_Operands = tuple[Operands, Reducer]


def total_of(values: Array, reducer: Reducer, rank: int) -> Array:
    """`Σ values / divisor` over the last `rank` axes. Any before those were added by `vmap`."""
    return reducer.divided(long_sum(values, tuple(range(-rank, 0)), keepdims=True))


@dataclass(frozen=True)
class Total(Operation[_Operands]):
    """`total_of` the rows' final values, for a measurement of one formula."""

    measurement: Measurement
    rank: int

    def lower(self, operands: _Operands, target: Target) -> list[Array]:
        inner, reducer = operands
        (values,) = self.measurement(inner)
        return [total_of(reducer.row_values(values), reducer, self.rank)]

    def jvp(self, operands: _Operands, tangents: _Operands) -> tuple[list[Array], Changes]:
        backend = self.measurement.backend
        changes = self.measurement.changes(operands, tangents[0])
        if jax.tree.leaves(tangents[1]) or not all(map(_can_be_stored, changes)):
            return partial_jvp(self.abstract_eval, operands, tangents)
        values, *gradients = _ValueAndGradient(backend, self.measurement, tuple(changes))(operands)
        total = total_of(values, operands[1], self.rank)
        inner_product = _InnerProduct(backend.dtype)
        tangent = linear(inner_product, _scaled, gradients, list(changes.values()), rank=self.rank)
        return [total], tangent


def _can_be_stored(wrt: Input) -> bool:
    """A float16 gradient would underflow before a loss scale could reach it."""
    return bool(Field.at(wrt.path)) and wrt.kind.per_class and wrt.kind.dtype != jnp.float16


@dataclass(frozen=True)
class _InnerProduct:
    """Σ gradient · tangent, in `dtype`. A masked row's tangent may be NaN, and counts as 0."""

    dtype: np.dtype

    def __call__(self, gradients: list[Array], tangents: Changes) -> list[Array]:
        terms = []
        for gradient, tangent in zip(gradients, tangents, strict=True):
            if tangent is not None:
                a = jnp.where((tangent == 0) & ~jnp.isfinite(gradient), 0, gradient)
                b = jnp.where((gradient == 0) & ~jnp.isfinite(tangent), 0, tangent)
                terms.append(long_sum(a.astype(self.dtype) * b.astype(self.dtype), keepdims=True))
        return [functools.reduce(jnp.add, terms)]


def _scaled(gradients: list[Array], cotangents: list[Array]) -> list[Array]:
    (factor,) = cotangents
    return [(x.astype(factor.dtype) * factor).astype(x.dtype) for x in gradients]


@dataclass(frozen=True)
class _ValueAndGradient(Derivative):
    """Each row's final value, and the gradients of the total."""

    def kinds(self) -> Sequence[Kind]:
        return [*self.operation.kinds(), *(x.kind for x in self.wrt)]

    def _final_value(self, value: Array, operands: _Operands) -> tuple[Array, Array]:
        """The final value, and the total's derivative in `value`."""
        _, reducer = operands
        (zeros,) = self.typed_zeros(operands, self.operation.kinds())
        final, slope = jax.jvp(reducer.row_values, (broadcast_like(value, zeros),), (zeros + 1,))
        return final, reducer.divided(slope)

    def results(self, operands: _Operands, context: Context) -> list[Array]:
        (value,) = self.operation.results(operands[0], context)
        final, cotangent = self._final_value(value, operands)
        return [final, *self.operation.pull(operands[0], context, self.wrt, [cotangent])]

    def lower(self, operands: _Operands, target: Target) -> list[Array]:
        if self.backend.unsupported_reason("cpu", target) is None:
            return super().lower(operands, target)
        # Off the CPU no cache holds a row, so joining the two gains nothing. XLA shares their sums.
        final, cotangent = self._final_value(self.operation(operands[0])[0], operands)
        pullback = Pullback(self.backend, self.operation, self.wrt)
        return [final, *pullback((operands[0], [cotangent]))]
