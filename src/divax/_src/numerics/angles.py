"""Angles, with whole turns taken off in two floats."""

import math

import jax.numpy as jnp
from jax import Array, lax

from divax._src.autodiff.slopes import with_value
from divax._src.numerics.double_word import residual


def wrapped(angle: Array, offset: Array) -> Array:
    """`angle + offset`, from -π to π. The offset keeps its digits if the angle is near a turn."""
    turn = angle.dtype.type(2 * math.pi)
    whole, small = lax.stop_gradient((angle, offset))
    turns = jnp.round(whole * (1 / turn))
    # sin(turn) is what rounding has added to 2π.
    rest = residual(whole, turns, jnp.full_like(whole, turn)) + (small + turns * math.sin(turn))
    rest -= jnp.round(rest * (1 / turn)) * turn  # The offset may have crossed ±π.
    return with_value(jnp.clip(rest, -turn / 2, turn / 2), angle + offset)
