"""Brings a call's arrays to one rank with classes last, and explains shapes that do not fit."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from divax._src.core.class_axis import AxisName, ClassAxis
from divax._src.core.host import is_host

Shape = tuple[int, ...]


def broadcast_shapes(shapes: Mapping[str, Shape], what: str) -> Shape:
    """The common shape, or an error that names the arguments.

    `(n,)` against `(n, 1)` is refused: it gives `(n, n)`, whose mean is a plausible wrong loss.
    Shapes of one rank, such as `(n, 1)` and `(1, n)`, ask for all pairs on purpose.
    """
    common = _broadcast(*shapes.values())
    if common is not None and any(_spans(shape, common) for shape in shapes.values()):
        return common
    _refuse_stray_axis(shapes, what)
    if common is None:
        listed = " and ".join(f"{shape} in {name}" for name, shape in shapes.items())
        raise ValueError(f"The {what} do not broadcast: {listed}.")
    return common


def _refuse_stray_axis(shapes: Mapping[str, Shape], what: str) -> None:
    for (name, shape), (other_name, other) in itertools.permutations(shapes.items(), 2):
        if _has_stray_axis(shape, other):
            raise ValueError(
                f"The {what} do not line up: {shape} in {name} and {other} in {other_name}. "
                f"If {name} has a stray axis of length 1, drop it with .squeeze(axis). For every "
                "row against every other, give both the same rank, as in a[:, None] and b[None]."
            )


def as_shape(shape: int | Sequence[int]) -> Shape:
    """The shape of a draw of samples, which may be given as their number."""
    return tuple(shape) if isinstance(shape, Sequence) else (shape,)


def broadcast_samples(samples: Shape, batch: Shape) -> Shape:
    """The shape of the log-probabilities of samples, or an error."""
    _refuse_stray_axis({"x": samples, "the distribution": batch}, "rows")
    if (common := _broadcast(samples, batch)) is None:
        raise ValueError(
            f"x has rows of shape {samples}, which do not broadcast against the distribution's, "
            f"{batch}. Put the axes of the samples first."
        )
    return common


def _broadcast(*shapes: Shape) -> Shape | None:
    try:
        return jnp.broadcast_shapes(*shapes)
    except (ValueError, TypeError):
        return None


def _spans(shape: Shape, common: Shape) -> bool:
    """Whether broadcasting `shape` to `common` repeats nothing."""
    return (1,) * (len(common) - len(shape)) + tuple(shape) == common


def _nested(a: Shape, b: Shape) -> bool:
    """Whether one shape broadcasts to the other."""
    common = _broadcast(a, b)
    return common is not None and (_spans(a, common) or _spans(b, common))


def _has_stray_axis(shape: Shape, other: Shape) -> bool:
    """Whether `shape` has extra axes of length 1, and lines up with `other` only without them."""
    ones = [axis for axis, size in enumerate(shape) if size == 1]
    squeezed = (
        tuple(size for axis, size in enumerate(shape) if axis not in dropped)
        for count in range(1, len(shape) - len(other) + 1)
        for dropped in itertools.combinations(ones, count)
    )
    return not _nested(shape, other) and any(_nested(each, other) for each in squeezed)


def with_rank(x: Array, rank: int) -> Array:
    """`x` with leading axes of length 1 added, as broadcasting would. NumPy stays NumPy."""
    if x.ndim >= rank:
        return x
    return x[(None,) * (rank - x.ndim)] if is_host(x) else jnp.expand_dims(x, range(rank - x.ndim))


def fit_to_rows(x: Array, name: str, batch: Shape) -> Array:
    """`x` at the rank of `batch`. A lower rank is refused: it might align with the wrong axis."""
    if x.ndim not in (0, len(batch)) or any(
        size not in (1, rows) for size, rows in zip(x.shape, batch, strict=False)
    ):
        raise ValueError(
            f"{name} has shape {x.shape}, but there is one result for each row of shape {batch}. "
            "Give one entry a row, with length 1 on the axes where it repeats."
        )
    return with_rank(x, len(batch))


@dataclass(frozen=True)
class Layout:
    """Where a call's rows and classes are.

    Attributes:
        batch: The shape of the result.
        classes: The length of the class axis on this device, with any padding.
        axis: The class axis's place among the `len(batch) + 1` axes of the inputs.
        dtype: The dtype to compute in.
        real_classes: The number of classes on all devices, without padding, if it is known.
        axis_name: The mesh axes over which the user's `shard_map` has split the classes.
    """

    batch: Shape
    classes: int
    axis: int
    dtype: np.dtype
    real_classes: int | None = None
    axis_name: AxisName = None

    @property
    def class_axis(self) -> ClassAxis:
        """The class axis, once it is last."""
        return ClassAxis(self.classes, self.axis_name)

    @property
    def is_real(self) -> Array | None:
        """Which classes are not padding, or `None` if there is none."""
        if self.real_classes in (None, self.class_axis.total_size):
            return None
        return self.class_axis.index(len(self.batch) + 1) < self.real_classes

    def per_class(self, x: Array) -> Array:
        """An array with a class axis. A single vector is a distribution, whatever the axis."""
        ranked = with_rank(x, len(self.batch) + 1)
        return ranked if x.ndim == 1 else jnp.moveaxis(ranked, self.axis, -1)

    def per_row(self, x: Array, name: str) -> Array:
        """An array with one number a row, with or without a class axis of length 1."""
        if x.ndim == len(self.batch) + 1 and x.shape[self.axis] == 1:
            x = jnp.squeeze(x, self.axis)
        return fit_to_rows(x, name, self.batch)[..., None]

    def option(self, x: Array | None, name: str) -> Array | None:
        """A numeric option, if it is set."""
        return None if x is None else self.per_row(x.astype(self.dtype), name)


class Shared(NamedTuple):
    """Marks an array with no batch axes, and classes last: an output layer's weight or bias."""

    array: Array


class Features(NamedTuple):
    """Marks an array with batch axes, and a last axis that is not the classes: hidden states."""

    array: Array


def is_marked(node: object) -> bool:
    """An `is_leaf` for tree functions. An unmarked array has batch axes, and then classes."""
    return isinstance(node, Shared | Features)


def batch_of(arrays: Any) -> Shape:
    """The common shape of a pytree's arrays, less their last axis."""
    return jnp.broadcast_shapes(*(x.shape[:-1] for x in jax.tree.leaves(arrays)))


def from_the_end(axes: tuple[int, ...], rank: int) -> tuple[int, ...]:
    """These axes as negative numbers, which mean the same in arrays of a lower rank."""
    if not all(-rank <= axis < rank for axis in axes) or len({x % rank for x in axes}) < len(axes):
        shown = axes[0] if len(axes) == 1 else axes
        raise ValueError(
            f"axis={shown} is out of range for inputs with {rank} axes, or repeats one."
        )
    return tuple(axis % rank - rank for axis in axes)


def merge_axes(x: Array, axes: tuple[int, ...], like: Shape | None = None) -> Array:
    """`x` with these negative axes merged into a last one, after broadcasting them to `like`'s."""
    x = with_rank(x, len(like or ()))
    if x.ndim < -min(axes):
        raise ValueError(
            f"An input of shape {x.shape} lacks one of the axes {axes}. "
            "Give both sides the same rank."
        )
    sizes = tuple((like or x.shape)[axis] for axis in axes)
    x = jnp.moveaxis(x, axes, range(-len(axes), 0))
    batch = x.shape[: -len(axes)]
    x = jnp.broadcast_to(x, batch + sizes)
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec):
        return x.reshape(*batch, math.prod(sizes))
    # The merged axis is split over all the mesh axes that split its parts.
    parts = tuple(jax.tree.leaves(tuple(sharding.spec)[len(batch) :]))
    merged = PartitionSpec(*tuple(sharding.spec)[: len(batch)], parts or None)
    return lax.reshape(x, (*batch, math.prod(sizes)), out_sharding=sharding.update(spec=merged))
