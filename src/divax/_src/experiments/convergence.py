"""Judges a fit by how far Q could still move while the objective falls.

The size of a gradient depends on the units of the parameters and on the scale of the objective.
So this follows the natural gradient for as long as the slope is downhill, and measures that move
between the distributions. Only slopes are used, so it also serves objectives with an offset, with
a kink at the optimum, or with an optimum at infinite logits.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from divax._src.categorical.base import Categorical
from divax._src.core.form import Form
from divax._src.experiments.geometry import (
    FlatModel,
    bisect,
    first_units,
    log_probs,
    natural_direction,
    natural_units,
    scaled_to_one,
    separation,
    without_reversals,
)

# The conjugate-gradient iterations behind each line search. Few suit a model that is far from
# linear, and many suit one whose parameters are correlated. With none, it only takes the gradient.
_ITERATIONS = (0, 1, 1, 8, 32, 1, 32)
# A search stops at this distance, so that it cannot jump to another local optimum.
_HORIZON = 0.01


def distance(q: Form, origin: Form) -> Array:
    """KL(q‖origin), or the largest change in a probability if that is more; a mean over rows."""
    apart = separation(q, origin)
    if isinstance(q, Categorical) and isinstance(origin, Categorical):
        change = jnp.exp(log_probs(q)) - jnp.exp(log_probs(origin))
        return jnp.maximum(apart, jnp.mean(abs(change).max(-1)))
    return apart


def _longest(model: FlatModel, unit: Array) -> Array:
    """log2 of the longest step: a few nats for each row.

    A longer one could only follow redundant parameters, and would move Q by their rounding errors.
    """
    return 2 + jnp.maximum(model.next_float(unit), math.log2(model.rows) / 2)


def remaining_distance(
    gradient: Callable[[Array], Array], model: FlatModel, tolerance: Array
) -> tuple[Array, Array]:
    """The `distance` that a few line searches move Q, and the first gradient's largest entry."""
    unit = natural_units(model, first_units(model.start))
    longest = _longest(model, unit)
    horizon = jnp.maximum(_HORIZON, 10 * tolerance)

    def search(carry: tuple[Array, Array, Array], iterations: Array) -> Any:
        x, first_gradient, last = carry
        direction, _ = natural_direction(model, unit, first_gradient, iterations)
        last = jnp.where(iterations == 1, last, 0)
        direction = without_reversals(direction, last, first_gradient, unit)

        def probe(step: Array, _: Array) -> tuple[Array, Array]:
            here = gradient(x + step * direction)
            slope = jnp.sum(scaled_to_one(here)[0] * direction)
            moved = distance(model(x + step * direction), model.origin).astype(step.dtype)
            measured = jnp.append(jnp.stack([step, jnp.where(slope <= 0, moved, 0)]), here)
            return (slope < 0) & (moved <= horizon), measured

        low, high = bisect(probe, longest, 2 + len(x))
        # Coarsely rounded parameters may have no value short of the horizon, so the probe beyond
        # it counts too, unless the objective has begun to rise there.
        found = jnp.fmax(low[1], high[1]), jnp.max(abs(low[2:]))
        return (x + low[0] * direction, low[2:], direction), found

    first = model.start, jnp.zeros_like(unit), jnp.zeros_like(unit)
    moved, sizes = lax.scan(search, first, jnp.array(_ITERATIONS))[1]
    return jnp.max(moved), sizes[0]


def remaining_distance_in_noise(
    gradient: Callable[[Array, Array], Array], model: FlatModel, tolerance: Array, keys: Array
) -> tuple[Array, Array]:
    """The KL to the lowest point along the natural gradient, and the mean gradient's largest entry.

    The first row of `keys` gives the direction. The second gives the mean slope at the tolerance
    on each side of Q, and the lowest point is where a straight line through the two crosses 0. New
    keys keep the direction's noise from looking like a slope. The point's standard error is added
    to its distance, in quadrature, so a fit that is too noisy to judge has not converged.
    """
    unit = natural_units(model, first_units(model.start))
    longest = _longest(model, unit)

    def moved(step: Array, direction: Array) -> Array:
        return separation(model(model.start + step * direction), model.origin)

    def visit(direction: Array, turn: tuple[Array, Array]) -> Any:
        side, keys = turn
        ends = bisect(lambda x, _: (moved(side * x, direction) <= tolerance, x[None]), longest, 1)
        step = side * jnp.maximum(*ends)[0]
        point = model.start + step * direction

        def add(total: Array, key: Array) -> tuple[Array, Array]:
            here = gradient(point, key)
            return total + here / len(keys), jnp.sum(here * direction)

        mean, slopes = lax.scan(add, jnp.zeros_like(point), keys)
        natural, _ = natural_direction(model, unit, mean, jnp.where(side == 0, 32, 0))
        return direction + natural, (step, slopes, jnp.max(abs(mean)))

    turns = jnp.array([0, -1, 1], unit.dtype), keys[jnp.array([0, 1, 1])]
    direction, (steps, slopes, sizes) = lax.scan(visit, jnp.zeros_like(unit), turns)
    _, back, ahead = steps
    _, behind, before = slopes
    rise = jnp.mean(before - behind)
    crossings = back - (ahead - back) * behind / rise
    lowest = jnp.sqrt(jnp.mean(crossings) ** 2 + jnp.var(crossings) / len(crossings))
    # With no upward curvature, the line has no lowest point unless it is flat.
    lowest = jnp.where(rise > 0, lowest, jnp.where((before == 0).all(), 0, jnp.inf))
    # KL goes as the square of the step, so this stops at about ten times the tolerance.
    step = jnp.copysign(jnp.minimum(lowest, 3 * ahead), -jnp.mean(before + behind))
    return moved(step, direction), sizes[0]
