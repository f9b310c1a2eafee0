"""Evaluates row measures on the best implementation, and differentiates them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from divax.kernels import primitive
from divax.kernels.blocks import in_blocks
from divax.kernels.differentiable import differentiable_view
from divax.kernels.gradients import pushforward
from divax.kernels.operands import Operands
from divax.kernels.poison import poison
from divax.kernels.primitive import Target
from divax.kernels.row_measure import RowMeasure
from divax.kernels.setting import Setting
from divax.kernels.views import LOG_RATIO_NEEDS


@dataclass(frozen=True)
class Evaluation:
    """Measures to take from one read of the data."""

    measures: tuple[RowMeasure, ...]
    setting: Setting

    def __call__(self, operands: Operands) -> list[Array]:
        """Their values, with a class axis of length 1. Invalid rows give NaN; masked rows, 0."""
        if any(measure.inline for measure in self.measures):
            return self.differentiable(operands)
        return primitive.apply(self, operands)

    def sketch(self, operands: Operands) -> list[Array]:
        """Arrays of the values' types."""
        axis = self.setting.axis
        return [axis.sum(operands.zeros(axis, self.setting.dtype))] * len(self.measures)

    def evaluate(self, operands: Operands, target: Target) -> list[Array]:
        """The values, by the fastest route. JAX cannot differentiate it."""
        kernel, classes = self.setting.kernel(operands, target), self.setting.axis.size
        names = [measure.statistic or "" for measure in self.measures]
        if kernel is not None and all(name in kernel.statistics for name in names):
            return list(kernel.run(operands, names, classes).values())

        def by_formula(block: Operands) -> list[Array]:
            if kernel is None:
                view = self.setting.xla_view(block, target)
            else:
                view = self.setting.view(block, target, LOG_RATIO_NEEDS * (len(block.rows) - 1))
            values = [measure.formula(view, *block.parameters) for measure in self.measures]
            return [block.finish(jnp.where(view.valid, value, jnp.nan)) for value in values]

        if self.setting.wants_blocks(target):
            return in_blocks(by_formula, operands, classes)
        return by_formula(operands)

    def differentiable(self, operands: Operands) -> list[Array]:
        """The values, by a route that JAX can differentiate."""
        view = differentiable_view(operands, self.setting.axis, self.setting.dtype)
        values = [measure.formula(view, *operands.parameters) for measure in self.measures]
        return [operands.finish(value) for value in poison(values, view.valid)]

    def differentiate(
        self, operands: Operands, tangents: Operands
    ) -> tuple[list[Array], Sequence[Array | None]]:
        """The values and their tangents."""
        if jax.tree.leaves(tangents.parameters) or not all(m.gradients for m in self.measures):
            return primitive.jvp(self.differentiable, operands, tangents)
        push = functools.partial(pushforward, setting=self.setting, operands=operands)
        return self(operands), [push(measure, tangents=tangents.rows) for measure in self.measures]
