"""Gives a formula its first derivatives in closed form.

The formula is then never differentiated, so it is free to read bits and to branch. Higher
derivatives come from differentiating the slopes, so those must be ordinary differentiable code.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from divax._src.autodiff.primitive import Changes, Operation, Target

_Arguments = ParamSpec("_Arguments")
Tree = TypeVar("Tree")
Slopes = Sequence[Array | None]


@dataclass(frozen=True)
class _WithSlopes(Operation[Sequence[Any]]):
    value: Callable[..., Array]
    slopes: Callable[..., Slopes]
    keywords: tuple[tuple[str, object], ...]

    def _reduce(self, x: Array) -> Array:
        return x.sum(-1, keepdims=True) if dict(self.keywords).get("rowwise") else x

    def abstract_eval(self, operands: Sequence[Any]) -> list[Array]:
        leaves = jax.tree.leaves(operands)
        total = functools.reduce(operator.add, (x.astype(leaves[0].dtype) for x in leaves))
        return [self._reduce(total)]

    def lower(self, operands: Sequence[Any], target: Target) -> list[Array]:
        (like,) = self.abstract_eval(operands)
        return [self.value(*operands, **dict(self.keywords)) * jnp.ones_like(like)]

    def jvp(self, operands: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Array], Changes]:
        (value,) = self(operands)
        slopes = self.slopes(*operands, **dict(self.keywords))
        changes = [
            self._reduce(slope * jnp.ones_like(value) * tangent)
            for slope, argument in zip(slopes, tangents, strict=False)
            for tangent in jax.tree.leaves(argument)
            if slope is not None
        ]
        return [value], [functools.reduce(operator.add, changes) if changes else None]


def with_slopes(
    slopes: Callable[..., Slopes],
) -> Callable[[Callable[_Arguments, Array]], Callable[_Arguments, Array]]:
    """A decorator for an elementwise function whose partial derivatives are `slopes(...)`.

    Each positional argument holds one array or is `None`. The arrays have one rank, and the first
    has the result's dtype. Arguments whose slope is `None` or left off are not differentiated.
    Keywords are static. Called with `rowwise=True`, the function gives one number for each row,
    on a last axis of length 1.
    """

    def decorate(value: Callable[_Arguments, Array]) -> Callable[_Arguments, Array]:
        @functools.wraps(value)
        def function(*operands: _Arguments.args, **keywords: _Arguments.kwargs) -> Array:
            return _WithSlopes(value, slopes, tuple(keywords.items()))(operands)[0]

        return function

    return decorate


def without_gradient(tree: Tree, reason: str) -> Tree:
    """`tree`, but differentiating through it raises a `TypeError` with this reason."""

    def refuse(*_: object) -> NoReturn:
        raise TypeError(reason)

    identity = jax.custom_jvp(lambda tree: tree)
    identity.defjvp(refuse)
    return identity(tree)


@with_slopes(lambda x: [jnp.ones_like(x)])
def _zero(x: Array) -> Array:
    return jnp.zeros_like(x)


def with_value(value: Array | float, expression: Array) -> Array:
    """`value`, with the derivatives of the `expression` that approximates it.

    Unlike `value + (expression - stop_gradient(expression))`, this is not NaN where the expression
    is infinite, and the compiler drops the expression unless a derivative reads it.
    """
    return lax.stop_gradient(value) + _zero(jnp.asarray(expression))
