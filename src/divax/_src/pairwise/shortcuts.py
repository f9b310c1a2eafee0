"""Gives a table fast first derivatives that JAX could not work out, and keeps every transform.

A loop of unknown length has no reverse mode. So the table's tangent is a `linear` map with a
transpose of its own, and higher orders come from a slow equivalent that JAX can differentiate.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
from jax import Array
from jax.custom_batching import sequential_vmap

from divax._src.autodiff.linear import Map, linear, vectorized
from divax._src.autodiff.primitive import Changes, Operation, Target, partial_jvp
from divax._src.core.sharding import as_varying, varying_axes

Function = Callable[[list[Array]], Array]


class Shortcut(NamedTuple):
    """A function from a list of arrays to one table. None of these may close over a tracer.

    Attributes:
        value: The function.
        tangent: Takes the arrays, and the tangents of some of them by position.
        gradients: Takes the arrays, some positions and a cotangent; returns a gradient for each.
        reference: The function again, in a form that JAX can differentiate to any order.
    """

    value: Function
    tangent: Callable[[list[Array], Mapping[int, Array]], Array]
    gradients: Callable[[list[Array], Sequence[int], Array], list[Array]]
    reference: Function

    def __call__(self, arrays: list[Array]) -> Array:
        """The value. The first array has two axes."""
        # Marking the arrays here leaves it to JAX to sum a shared one's gradient over shards.
        axes = varying_axes(arrays)
        return _Value(self)([as_varying(x, axes) for x in arrays])[0]

    def jacobian(self, moving: Sequence[int]) -> tuple[Map, Map]:
        """The derivative in the arrays at these positions, and its transpose."""

        def push(arrays: list[Array], tangents: Changes) -> list[Array]:
            given = {k: x for k, x in zip(moving, tangents, strict=True) if x is not None}
            return [self.tangent(arrays, given)]

        def pull(arrays: list[Array], cotangents: list[Array]) -> list[Array]:
            return self.gradients(arrays, moving, cotangents[0])

        return push, pull


def tangent_of(function: Function, arrays: list[Array], tangents: Mapping[int, Array]) -> Array:
    """A `Shortcut.tangent`, by JAX's forward mode."""
    changes: list[Array] = [tangents.get(k) for k in range(len(arrays))]  # type: ignore[misc]
    return partial_jvp(lambda moved: [function(moved)], arrays, changes)[1][0]


def gradients_of(
    function: Function, arrays: list[Array], moving: Sequence[int], cotangent: Array
) -> list[Array]:
    """A `Shortcut.gradients`, by JAX's reverse mode."""

    def of_moving(*values: Array) -> Array:
        moved = dict(zip(moving, values, strict=True))
        return function([moved.get(k, x) for k, x in enumerate(arrays)])

    return list(jax.vjp(of_moving, *(arrays[k] for k in moving))[1](cotangent))


@dataclass(frozen=True)
class _Value(Operation[list[Array]]):
    """Under `vmap` each table runs by itself, so that its loops stop as soon as it is done."""

    shortcut: Shortcut

    @functools.partial(jax.jit, static_argnums=0)  # So that it is traced once for both its uses.
    def abstract_eval(self, arrays: list[Array]) -> list[Array]:
        return [vectorized(sequential_vmap(self.shortcut.value), arrays, arrays[0].ndim - 2)]

    def lower(self, arrays: list[Array], target: Target) -> list[Array]:
        return self.abstract_eval(arrays)

    def jvp(self, arrays: list[Array], tangents: list[Array]) -> tuple[list[Array], Changes]:
        moving = [k for k, x in enumerate(tangents) if x is not None]
        reference = self.shortcut.reference
        slow = self.shortcut._replace(
            tangent=functools.partial(tangent_of, reference),
            gradients=functools.partial(gradients_of, reference),
        )
        push, pull = map(sequential_vmap, self.shortcut.jacobian(moving))
        changes = [tangents[k] for k in moving]
        return self(arrays), linear(
            push, pull, arrays, changes, references=slow.jacobian(moving), rank=2
        )
