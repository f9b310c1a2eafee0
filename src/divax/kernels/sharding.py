"""Runs the engine on each shard of explicitly sharded operands.

Under Explicit mesh axes an array's type says how it is split, so the engine can enter
`shard_map` by itself: kernels then see whole local rows, and a split class axis costs only
collectives of per-row numbers. Under Auto axes the split is unknown until compilation, so
the primitive lowers to plain XLA, which the partitioner handles.
"""

from collections.abc import Callable
from dataclasses import replace

import jax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from divax.kernels.class_axis import AxisName, ClassAxis
from divax.kernels.operands import Operands


def axis_names(entry: AxisName) -> tuple[str, ...]:
    """The mesh axes in one entry of a `PartitionSpec`."""
    return () if entry is None else (entry,) if isinstance(entry, str) else tuple(entry)


def on_shards(
    function: Callable[[Operands, ClassAxis], list[Array]], operands: Operands, axis: ClassAxis
) -> list[Array]:
    """`function(operands, axis)`, for a function whose results have one number a row."""
    leaves = jax.tree.leaves(operands)
    shardings = [jax.typeof(leaf).sharding for leaf in leaves]
    sharded = [sharding for sharding in shardings if any(sharding.spec)]
    if not sharded:
        return function(operands, axis)

    # The first operand that splits a dimension decides how; a mesh axis can serve only once.
    mesh = sharded[0].mesh
    entries: list[AxisName] = [None] * leaves[0].ndim
    used: set[str] = set()
    for sharding in sharded:
        for dimension, entry in enumerate(sharding.spec):
            if entries[dimension] is None and used.isdisjoint(axis_names(entry)):
                entries[dimension] = entry
                used.update(axis_names(entry))

    def spec_of(leaf: Array) -> PartitionSpec:
        sizes = zip(entries, leaf.shape, strict=True)
        return PartitionSpec(*(None if size == 1 else entry for entry, size in sizes))

    size = axis.size
    for name in axis_names(entries[-1]):
        size //= mesh.shape[name]
    local = replace(axis, size=size, name=axis_names(axis.name) + axis_names(entries[-1]) or None)
    with jax.sharding.use_abstract_mesh(mesh):
        results: list[Array] = jax.shard_map(
            lambda shard: function(shard, local),
            mesh=mesh,
            in_specs=(jax.tree.map(spec_of, operands),),
            out_specs=PartitionSpec(*entries[:-1], None),
            # Going manual over every axis keeps the kernel, where nothing else claims them.
            axis_names=used if mesh.auto_axes or mesh.manual_axes else set(),
        )(jax.tree.map(lambda x: jax.reshard(x, NamedSharding(mesh, spec_of(x))), operands))
    return results
