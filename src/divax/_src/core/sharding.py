"""Runs a function of rows on each shard of explicitly sharded inputs.

Under Explicit mesh axes an array's type says how it is split, so divax can enter
`shard_map` by itself: kernels then see whole local rows, and a split class axis costs only
collectives of per-row numbers. Under Auto axes the split is unknown until compilation, so
the primitive lowers to plain XLA, which the partitioner handles.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.sharding import NamedSharding, PartitionSpec

from divax._src.core.class_axis import AxisName, ClassAxis
from divax._src.core.layout import Features, Shared, is_marked

Tree = TypeVar("Tree")


def axis_names(entry: AxisName) -> tuple[str, ...]:
    """The mesh axes in one entry of a `PartitionSpec`."""
    return () if entry is None else (entry,) if isinstance(entry, str) else tuple(entry)


def varying_axes(tree: object) -> frozenset[str]:
    """Inside `shard_map`, the mesh axes along which any of these arrays differs."""
    types = (x if isinstance(x, ShapedArray) else jax.typeof(x) for x in jax.tree.leaves(tree))
    return frozenset().union(*(each.manual_axis_type.varying for each in types))


def _dimensions(node: Any, rank: int) -> tuple[Array, list[int | None]]:
    """The array, and which of the call's `rank` dimensions each of its axes is."""
    if isinstance(node, Shared):
        return node.array, [*[None] * node.array.ndim, rank - 1][1:]
    if isinstance(node, Features):
        return node.array, [*range(rank - 1), None]
    return node, list(range(node.ndim))


class _Split(NamedTuple):
    """The Explicit mesh axes that split each of a call's dimensions."""

    mesh: Any
    entries: dict[int | None, AxisName]
    rank: int

    @classmethod
    def of(cls, inputs: object, rank: int, dimensions: int) -> "_Split | None":
        """`None` if no input is split. Only the first `dimensions` stay split."""
        # The first input that splits a dimension decides how; a mesh axis can serve only once.
        entries: dict[int | None, AxisName] = {}
        used: set[str] = set()
        mesh = None
        for node in jax.tree.leaves(inputs, is_leaf=is_marked):
            array, places = _dimensions(node, rank)
            sharding = jax.typeof(array).sharding
            for place, entry in zip(places, sharding.spec, strict=True):
                mesh = sharding.mesh if entry else mesh
                free = place in range(dimensions) and place not in entries
                if entry and free and used.isdisjoint(axis_names(entry)):
                    entries[place] = entry
                    used.update(axis_names(entry))
        return None if mesh is None else cls(mesh, entries, rank)

    def specs(self, inputs: object) -> Any:
        """A `PartitionSpec` for each array."""

        def spec_of(node: Any) -> Any:
            array, places = _dimensions(node, self.rank)
            sizes = zip(places, array.shape, strict=True)
            spec = PartitionSpec(*(None if n == 1 else self.entries.get(x) for x, n in sizes))
            return type(node)(spec) if is_marked(node) else spec

        return jax.tree.map(spec_of, inputs, is_leaf=is_marked)

    def applied(self, inputs: Tree) -> Tree:
        """The arrays, split so."""
        shardings = jax.tree.map(partial(NamedSharding, self.mesh), self.specs(inputs))
        with jax.sharding.use_abstract_mesh(self.mesh):
            return jax.tree.map(jax.reshard, inputs, shardings)


def split_alike(inputs: Tree, batch_rank: int) -> Tree:
    """The arrays with their batch axes split alike, as `jnp.where` needs, and any others whole."""
    split = _Split.of(inputs, batch_rank + 1, batch_rank)
    return inputs if split is None else split.applied(inputs)


def on_shards(
    function: Callable[[Tree, ClassAxis], list[Array]],
    inputs: Tree,
    axis: ClassAxis,
    rank: int,
    split_classes: bool = True,
) -> list[Array]:
    """`function(inputs, axis)`, for a function whose results have the batch axes and one more."""
    split = _Split.of(inputs, rank, rank if split_classes else rank - 1)
    if split is None:
        return function(inputs, axis)
    mesh, entries, _ = split
    by_class = axis_names(entries.get(rank - 1))
    size = axis.size // math.prod(mesh.shape[name] for name in by_class)
    local = replace(axis, size=size, name=axis_names(axis.name) + by_class or None)

    def without_padding(node: Any) -> Any:
        """A shard cannot cut the padding off its own columns of an output layer."""
        is_layer = by_class and isinstance(node, Shared) and node.array.shape[-1] != 1
        return Shared(resized(node.array, axis.size)) if is_layer else node

    inputs = split.applied(jax.tree.map(without_padding, inputs, is_leaf=is_marked))
    # Going manual over every axis keeps the kernel. `set()` means all that vmap has left.
    used = {name for entry in entries.values() for name in axis_names(entry)}
    with jax.sharding.use_abstract_mesh(mesh):
        results: list[Array] = jax.shard_map(
            lambda shard: function(shard, local),
            mesh=mesh,
            in_specs=(split.specs(inputs),),
            out_specs=PartitionSpec(*map(entries.get, range(rank - 1)), None),
            axis_names=used if mesh.auto_axes or mesh.manual_axes else set(),
        )(inputs)
    return results


def replicated(x: Array) -> Array:
    """`x` whole on every device, if Explicit mesh axes split it."""
    sharding = jax.typeof(x).sharding
    return jax.reshard(x, sharding.update(spec=PartitionSpec())) if any(sharding.spec) else x


def whole_rows(x: Array) -> Array:
    """`x` with its last axis on one device, if Explicit mesh axes split that."""
    sharding = jax.typeof(x).sharding
    *leading, last = (*sharding.spec,) or (None,)
    return jax.reshard(x, sharding.update(spec=PartitionSpec(*leading, None))) if last else x


def resized(x: Array, width: int) -> Array:
    """`x` with its last axis cut, or padded with zeros, to `width`. It stays split if it can."""

    def resize(x: Array) -> Array:
        widths = [(0, 0, 0)] * (x.ndim - 1) + [(0, width - x.shape[-1], 0)]
        return x[..., :width] if width < x.shape[-1] else lax.pad(x, x.dtype.type(0), widths)

    if x.shape[-1] == width:
        return x
    sharding = jax.typeof(x).sharding
    shards = math.prod(sharding.mesh.shape[name] for name in axis_names(sharding.spec[-1]))
    if shards == 1 or width % shards:
        return resize(whole_rows(x))
    # Columns move between neighbouring devices, which only XLA's own partitioner arranges.
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        return jax.sharding.auto_axes(resize, out_sharding=sharding.spec)(x)


def pick(values: Array, numbers: Array, axis: ClassAxis) -> Array:
    """Each row's value for the class with that row's number. Both arrays have one rank."""
    if any(jax.typeof(values).sharding.spec) or any(jax.typeof(numbers).sharding.spec) or axis.name:
        return axis.sum(jnp.where(axis.index(numbers.ndim) == numbers, values, 0))  # No gather.
    return jnp.take_along_axis(values, numbers, axis=-1, mode="clip")


def broadcast_like(x: Array, like: Array) -> Array:
    """`x`, broadcast against `like`, and sharded and varying as it is. Keeps subnormals."""
    return jnp.where(jnp.zeros_like(like, bool), jnp.zeros_like(like, x.dtype), x)


def as_varying(x: Array, axes: Iterable[str]) -> Array:
    """`x`, typed as differing along those of `axes` that belong to `shard_map`."""
    missing = set(axes) - varying_axes(x)
    names = tuple(name for name in jax.sharding.get_abstract_mesh().manual_axes if name in missing)
    return lax.pcast(x, names, to="varying") if names else x
