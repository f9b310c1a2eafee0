"""A linear map with a transpose of its own, under every transform."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from divax._src.autodiff.primitive import Changes, Operation, Target, partial_jvp

Tree = TypeVar("Tree")
Result = TypeVar("Result")
# Takes a pytree of fixed arrays, and the list that it is linear in, with `None` for zero.
Map = Callable[[Any, Any], list[Array]]
_Operands = tuple[Any, Changes]


def linear(
    forward: Map,
    transpose: Map,
    fixed: object,
    arrays: list[Array],
    *,
    references: tuple[Map, Map] | None = None,
    rank: int | None = None,
) -> list[Array]:
    """`forward(fixed, arrays)`, for which reverse mode calls `transpose(fixed, cotangents)`.

    Neither map may close over a tracer. For derivatives in `fixed`, JAX differentiates the maps; or
    if it cannot, their equivalents in `references`. If the maps take the first array at a lower
    `rank` than it has, they are mapped over the leading axes of all arrays.
    """
    rank = jax.tree.leaves((fixed, arrays))[0].ndim if rank is None else rank
    return _Linear((forward, transpose), references, rank)((fixed, arrays))


@dataclass(frozen=True)
class _Linear(Operation[_Operands]):
    """`rank` is that of the first operand. `vmap` puts further axes in front of every array."""

    maps: tuple[Map, Map]
    references: tuple[Map, Map] | None
    rank: int

    def _mapped(self, function: Map, operands: _Operands) -> list[Array]:
        extra = jax.tree.leaves(operands)[0].ndim - self.rank
        return vectorized(lambda each: function(*each), operands, extra)

    @partial(jax.jit, static_argnums=0)  # So that it is traced once for all its uses.
    def abstract_eval(self, operands: _Operands) -> list[Array]:
        return self._mapped(self.maps[0], operands)

    def lower(self, operands: _Operands, target: Target) -> list[Array]:
        return self.abstract_eval(operands)

    def jvp(self, operands: _Operands, tangents: _Operands) -> tuple[list[Array], Changes]:
        fixed, _ = operands
        if not jax.tree.leaves(tangents[0]) and all(x is not None for x in tangents[1]):
            return self(operands), self((fixed, tangents[1]))
        if self.references is None:
            return partial_jvp(self.abstract_eval, operands, tangents)
        reference = partial(self._mapped, self.references[0])
        return self(operands), partial_jvp(reference, operands, tangents)[1]

    def transpose(self, fixed: object, cotangents: Changes) -> Changes:
        references = None if self.references is None else self.references[::-1]
        return replace(self, maps=self.maps[::-1], references=references)((fixed, cotangents))


def vectorized(function: Callable[[Tree], Result], arrays: Tree, rank: int) -> Result:
    """Maps `function` over the first `rank` axes of a pytree's arrays, which broadcast."""
    if rank == 0:
        return function(arrays)
    leaves, tree = jax.tree.flatten(arrays)
    axes = [None if x.shape[0] == 1 else 0 for x in leaves]
    leaves = [x.squeeze(0) if axis is None else x for x, axis in zip(leaves, axes, strict=True)]

    def inner(*leaves: Array) -> Result:
        return vectorized(function, jax.tree.unflatten(tree, leaves), rank - 1)

    if 0 in axes:
        return jax.vmap(inner, axes)(*leaves)
    return jax.tree.map(lambda x: x[None], inner(*leaves))


def saturating(x: Array) -> Array:
    """`x`; or if it is float16, `x` in float32 with a gradient that stops at float16's largest.

    The gradient in a probability is -p/q, which passes 65504 for an ordinary q.
    """
    return linear(_widen, _narrow, None, [x])[0] if x.dtype == jnp.float16 else x


def _widen(_: None, arrays: list[Array]) -> list[Array]:
    return [arrays[0].astype(jnp.float32)]


def _narrow(_: None, arrays: list[Array]) -> list[Array]:
    limit = float(jnp.finfo(jnp.float16).max)
    return [jnp.clip(arrays[0], -limit, limit).astype(jnp.float16)]
