"""Runs a user's loss on the shards of an Explicit mesh.

The rows are split by `shard_map`, so each device has the CPU kernel and skips its own masked rows.
Any other mesh axis is left to XLA, so the loss sees whole rows, as the user wrote it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec, get_abstract_mesh

from divax._src.blockwise.arguments import Block
from divax._src.core.class_axis import ClassAxis
from divax._src.core.closures import Program
from divax._src.core.layout import Shared, is_marked
from divax._src.core.sharding import axis_names, on_shards

# Traces the loss on a block of some size. Returns its program, and the arrays it closes over.
Tracer = Callable[[Block, int], tuple[Program, list[Array]]]


def on_row_shards(
    run: Callable[[Any, Tracer], list[Array]],
    inputs: Any,
    block: Block,
    trace_loss: Tracer,
    rank: int,
) -> list[Array]:
    """`run(inputs, trace_loss)` on each shard of the rows. `block` is what the loss reads."""
    # Inside shard_map, JAX lets no function touch an array of the Explicit mesh outside. So what
    # the loss closes over goes in as an argument, and the loss is traced as if it were outside.
    mesh = get_abstract_mesh()
    outside = list[Array]()
    if any(jax.typeof(x).sharding.mesh.explicit_axes for x in jax.tree.leaves(block)):
        outside = _on_explicit_mesh(trace_loss(_unsharded(block, 1), 1)[1])

    def on_shard(shard: Any, _: ClassAxis) -> list[Array]:
        inside = {id(x): passed.array for x, passed in zip(outside, shard[1], strict=True)}

        def trace_outside(block: Block, size: int) -> tuple[Program, list[Array]]:
            found = []
            with jax.sharding.use_abstract_mesh(mesh):
                jax.make_jaxpr(lambda: found.append(trace_loss(_unsharded(block, size), size)))()
            program, closure = found[0]
            return program, [inside.get(id(x), x) for x in closure]

        return run(shard[0], trace_outside if outside else trace_loss)

    by_rows = partial(on_shards, on_shard, axis=ClassAxis(0), rank=rank, split_classes=False)
    return _with_auto_classes(by_rows, (inputs, [Shared(x) for x in outside]), rank)


def _unsharded(block: Block, size: int) -> Block:
    """A block of zeros that belongs to no mesh."""
    shapes = [x.array.shape if isinstance(x, Shared) else (size, x.array.shape[-1]) for x in block]
    return [
        type(x)(jnp.zeros(shape, x.array.dtype)) for x, shape in zip(block, shapes, strict=True)
    ]


def _on_explicit_mesh(closure: Sequence[Array]) -> list[Array]:
    """The arrays that belong to an Explicit mesh."""
    for x in closure:
        if any(jax.typeof(x).sharding.spec):
            raise ValueError(
                f"The loss closes over an array that is split over devices, {jax.typeof(x)}. If it "
                "has the rows, pass it as an argument of blockwise. If not, replicate it first, "
                "with jax.reshard(x, PartitionSpec())."
            )
    return [x for x in closure if jax.typeof(x).sharding.mesh.explicit_axes]


def _with_auto_classes(run: Callable[[Any], list[Array]], inputs: Any, rank: int) -> list[Array]:
    """`run(inputs)`, with the Explicit mesh axes that do not split the rows left to XLA."""
    rows: dict[int, Any] = {}
    every: set[str] = set()
    for node in jax.tree.leaves(inputs, is_marked):
        sharding = jax.typeof(node.array if is_marked(node) else node).sharding
        for place, entry in enumerate(sharding.spec):
            if entry:
                mesh = sharding.mesh
                every.update(axis_names(entry))
                if not isinstance(node, Shared) and place < rank - 1:
                    rows.setdefault(place, entry)
    row_axes = {name for entry in rows.values() for name in axis_names(entry)}
    if every <= row_axes:
        return run(inputs)
    spec = PartitionSpec(*map(rows.get, range(rank - 1)), None)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(run, axes=tuple(every - row_axes), out_sharding=spec)(inputs)
