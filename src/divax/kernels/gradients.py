"""First derivatives in closed form.

Forward mode contracts the gradient with a tangent. Reverse mode transposes that into one
operation that writes the scaled gradient, so the only residuals are the inputs themselves.
Both recompute the per-row statistics, which XLA merges with the value's where it can.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from divax.kernels import primitive
from divax.kernels.differentiable import (
    differentiable_view,
    smoothing_direction,
    temperature_lever,
)
from divax.kernels.operands import Operands
from divax.kernels.poison import poison
from divax.kernels.primitive import Target
from divax.kernels.row_measure import RowMeasure
from divax.kernels.rows import LabelRows, LogitRows, Rows
from divax.kernels.setting import Setting
from divax.kernels.views import Side, View, sides_of

# The operands, and either a tangent for each input or one cotangent.
_Arguments = tuple[Operands, list[Array]]


class _Input(NamedTuple):
    """The values (`per_class`) or the option of P (side 0) or Q (side 1)."""

    side: int
    per_class: bool


def pushforward(
    measure: RowMeasure, setting: Setting, operands: Operands, tangents: tuple[Rows, ...]
) -> Array | None:
    """The tangent of the measure's value, or `None` if it is zero."""
    moving = {
        _Input(side, per_class): tangent
        for side, rows in enumerate(tangents[: len(measure.gradients)])
        for per_class, tangent in ((True, rows.values), (False, rows.option))
        if tangent is not None
    }
    if not moving:
        return None
    # Broadcasting here leaves it to JAX to sum the gradient over shared rows and shards.
    zeros = operands.zeros(setting.axis, setting.dtype)
    whole = [
        tangent + (zeros if wrt.per_class else setting.axis.sum(zeros)).astype(tangent.dtype)
        for wrt, tangent in moving.items()
    ]
    return primitive.apply(_Pushforward(measure, setting, tuple(moving)), (operands, whole))[0]


@dataclass(frozen=True)
class _Derivative:
    measure: RowMeasure
    setting: Setting
    wrt: tuple[_Input, ...]

    def combine(
        self, gradients: list[Array], operands: Operands, given: list[Array]
    ) -> list[Array]:
        raise NotImplementedError

    def evaluate(self, arguments: _Arguments, target: Target) -> list[Array]:
        operands, given = arguments
        needs = tuple(name for wrt in self.wrt for name in self.measure.gradients[wrt.side].needs)
        view = self.setting.view(operands, target, needs)
        gradients = [jnp.where(view.valid, x, jnp.nan) for x in self._gradients(view, operands)]
        return self.combine([operands.finish(x) for x in gradients], operands, given)

    def differentiate(
        self, arguments: _Arguments, tangents: _Arguments
    ) -> tuple[list[Array], Sequence[Array | None]]:
        def differentiable(arguments: _Arguments) -> list[Array]:
            operands, given = arguments
            view = differentiable_view(operands, self.setting.axis, self.setting.dtype)
            gradients = poison(self._gradients(view, operands), view.valid)
            return self.combine([operands.finish(x) for x in gradients], operands, given)

        return primitive.jvp(differentiable, arguments, tangents)

    def _gradients(self, view: View, operands: Operands) -> list[Array]:
        return [
            _chain(
                sides_of(view)[wrt.side],
                self.measure.gradients[wrt.side].formula(view, *operands.parameters),
                wrt.per_class,
            )
            for wrt in self.wrt
        ]


class _Pushforward(_Derivative):
    """Gradient times tangent, summed over each row."""

    def sketch(self, arguments: _Arguments) -> list[Array]:
        operands, tangents = arguments
        zeros = operands.zeros(self.setting.axis, self.setting.dtype)
        return [self.setting.axis.sum(sum((t.astype(zeros.dtype) for t in tangents), zeros))]

    def combine(
        self, gradients: list[Array], operands: Operands, given: list[Array]
    ) -> list[Array]:
        axis, terms = self.setting.axis, []
        for wrt, gradient, tangent in zip(self.wrt, gradients, given, strict=True):
            # Whatever made a masked row or a removed class may have given it a NaN tangent.
            rows, tangent = operands.rows[wrt.side], operands.finish(tangent.astype(gradient.dtype))
            if wrt.per_class and isinstance(rows, LogitRows):
                tangent = jnp.where(rows.support(axis), tangent, 0)
            terms.append(axis.sum(gradient * tangent) if wrt.per_class else gradient * tangent)
        return [functools.reduce(jnp.add, terms)]

    def transpose(self, operands: Operands, cotangents: list[Array]) -> list[Array]:
        return primitive.apply(
            _Pullback(self.measure, self.setting, self.wrt), (operands, cotangents)
        )


class _Pullback(_Derivative):
    """Gradient times cotangent, in the input's dtype."""

    def sketch(self, arguments: _Arguments) -> list[Array]:
        operands, (cotangent,) = arguments
        zeros = operands.zeros(self.setting.axis, self.setting.dtype) + cotangent
        gradients = [zeros if wrt.per_class else self.setting.axis.sum(zeros) for wrt in self.wrt]
        return self.combine(gradients, operands, [cotangent])

    def combine(
        self, gradients: list[Array], operands: Operands, given: list[Array]
    ) -> list[Array]:
        scaled = [gradient * operands.finish(given[0]) for gradient in gradients]
        return [
            x.astype(operands.rows[wrt.side].values.dtype) if wrt.per_class else x
            for wrt, x in zip(self.wrt, scaled, strict=True)
        ]

    def evaluate(self, arguments: _Arguments, target: Target) -> list[Array]:
        operands, (cotangent,) = arguments
        kernel, name = self.setting.kernel(operands, target), self.measure.statistic or ""
        if kernel and name in kernel.statistics and all(wrt.per_class for wrt in self.wrt):
            sides = [wrt.side for wrt in self.wrt]
            if written := kernel.pull_back(
                operands, name, cotangent, sides, self.setting.axis.size
            ):
                return written
        return super().evaluate(arguments, target)

    def transpose(self, operands: Operands, cotangents: list[Array]) -> list[Array]:
        operation = _Pushforward(self.measure, self.setting, self.wrt)
        return primitive.apply(operation, (operands, cotangents))


def _chain(side: Side, natural: Array, per_class: bool) -> Array:
    """The gradient in the values or the option, from the one that a `Gradient` returns."""
    rows = side.rows
    if isinstance(rows, LogitRows):
        gradient = jnp.where(side.support, natural, 0)
        gradient = gradient if rows.option is None else gradient / rows.option
        return gradient if per_class else -side.axis.sum(gradient * temperature_lever(side))
    if isinstance(rows, LabelRows):
        return side.axis.sum(natural * smoothing_direction(side, rows))
    # The gradient at a subnormal weight can overflow, and inf times a zero tangent is NaN.
    limit = jnp.finfo(side.dtype).max
    gradient = jnp.clip(natural * side.unit, -limit, limit)
    return gradient if per_class else side.axis.sum(gradient)
