"""Views that JAX can differentiate, to any order.

A view's values come from double-word arithmetic and from kernels, which cannot be
differentiated. Its tangents are simple functions of the view itself, so the rule recurses.
"""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from divax.kernels import primitive
from divax.kernels.class_axis import ClassAxis
from divax.kernels.operands import Operands
from divax.kernels.poison import poison
from divax.kernels.primitive import Target
from divax.kernels.rows import LabelRows, LogitRows, Rows, blank
from divax.kernels.views import Pair, Side, View, read, sides_of, view_of

_SIDE_QUANTITIES = ("prob", "log_weight", "log_sum", "unit", "dominant", "valid")


def differentiable_view(operands: Operands, axis: ClassAxis, dtype: np.dtype) -> View:
    """The view of `operands`, with masked rows replaced by valid ones."""
    rows = operands.rows
    if operands.keep is not None:
        rows = tuple(blank(side, operands.keep, axis) for side in rows)
    expand = _Expand(axis, dtype)
    return expand.view(rows, primitive.apply(expand, rows))


def temperature_lever(side: Side) -> Array:
    """`-T` times the log-weights' derivative in T, kept finite for classes at `finfo.min`."""
    return jnp.maximum(side.log_weight, -(jnp.finfo(side.dtype).max ** 0.5))


def smoothing_direction(side: Side, rows: LabelRows) -> Array:
    """The probabilities' derivative in the smoothing."""
    reached, count = rows.spread(side.axis, side.dtype)
    return reached.astype(side.dtype) / count - rows.is_label(side.axis).astype(side.dtype)


@dataclass(frozen=True)
class _Expand:
    """The operation from rows to the quantities that the rest of a view derives from."""

    axis: ClassAxis
    dtype: np.dtype

    def names(self, rows: tuple[Rows, ...]) -> list[str]:
        names = [f"{side}.{name}" for side in "pq"[: len(rows)] for name in _SIDE_QUANTITIES]
        return [*names, "log_ratio"] if len(rows) == 2 else names

    def view(self, rows: tuple[Rows, ...], results: list[Array]) -> View:
        known = dict(zip(self.names(rows), results, strict=True))
        if len(rows) == 2:
            known["rough_log_ratio"] = known["log_ratio"]
            known["drift"] = jnp.zeros_like(known["p.log_sum"])
        return view_of(rows, self.axis, self.dtype, known)

    def sketch(self, rows: tuple[Rows, ...]) -> list[Array]:
        return self.evaluate(rows, Target("other"))

    def evaluate(self, rows: tuple[Rows, ...], target: Target) -> list[Array]:
        view = view_of(rows, self.axis, self.dtype, {})
        # Every side takes the shape of `valid`, since the other side can poison its tangents.
        quantities = [read(view, name) for name in self.names(rows)]
        return [jnp.where(view.valid, x, jnp.zeros_like(x)) for x in quantities]

    def differentiate(
        self, rows: tuple[Rows, ...], tangents: tuple[Rows, ...]
    ) -> tuple[list[Array], list[Array | None]]:
        results = primitive.apply(self, rows)
        view = self.view(rows, results)
        moved: dict[str, Array] = {}
        for name, side, tangent in zip("pq", sides_of(view), tangents, strict=False):
            if tangent.values is None and tangent.option is None:
                continue
            change = _side_tangents(side, tangent)
            moved |= {f"{name}.{quantity}": value for quantity, value in change.items()}
            if isinstance(view, Pair):
                log_prob = jnp.where(view.common, change["log_weight"] - change["log_sum"], 0)
                moved["log_ratio"] = (
                    log_prob if name == "p" else moved.get("log_ratio", 0) - log_prob
                )
        return results, [moved.get(name) for name in self.names(rows)]


def _side_tangents(side: Side, tangent: Rows) -> dict[str, Array]:
    """Tangents of one side's quantities.

    The dominant class's weight is held still and the others move against it. Otherwise its
    gradient would be a difference of nearly equal numbers.
    """
    rows, axis, dominant = side.rows, side.axis, side.dominant
    tangent = poison(tangent, side.valid)
    change = jnp.zeros_like(side.prob)
    if tangent.values is not None:
        change += tangent.values.astype(side.dtype)
    extra = {}
    if isinstance(rows, LogitRows):
        change = jnp.where(side.support, change, 0)
        log_weight = change - axis.sum(jnp.where(dominant, change, 0))
        log_weight = jnp.where(side.support & ~dominant, log_weight, 0)
        if tangent.option is not None:
            log_weight -= temperature_lever(side) * tangent.option
        if rows.option is not None:
            log_weight /= rows.option
        weight = side.prob * log_weight
    else:
        if tangent.option is not None:
            direction = smoothing_direction(side, rows) if isinstance(rows, LabelRows) else 1
            change += tangent.option * direction
        change *= side.unit
        extra["unit"] = -side.unit * axis.sum(change)
        inverse = jnp.exp(jnp.minimum(-side.log_prob, -np.log(jnp.finfo(side.dtype).tiny)))
        growth = axis.sum(jnp.where(dominant, change, 0) * inverse)
        weight = jnp.where(dominant, 0, change - side.prob * growth)
        log_weight = jnp.where(side.support, weight, 0) * inverse
    log_sum = axis.sum(weight)
    prob = weight - side.prob * log_sum
    return {"prob": prob, "log_weight": log_weight, "log_sum": log_sum, **extra}
