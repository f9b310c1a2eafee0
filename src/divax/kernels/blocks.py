"""Runs a row function a block at a time.

XLA on CPU stores whatever feeds a reduction. In blocks, those temporaries stay in cache and
memory stays flat. An accelerator fuses them instead, and blocks would only serialise it.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from divax.kernels.operands import Operands

_BLOCK_ELEMENTS = 2**18


def in_blocks(
    function: Callable[[Operands], list[Array]], operands: Operands, classes: int
) -> list[Array]:
    """`function(operands)`, for a function that treats each row by itself."""
    batch = operands.batch_shape
    count, size = math.prod(batch), max(1, _BLOCK_ELEMENTS // classes)
    if count <= size:
        return function(operands)

    def block_of(leaf: Array, start: Array) -> Array:
        flat = leaf.reshape(-1, leaf.shape[-1])
        if len(flat) == 1:
            return flat
        if len(flat) == count:
            return lax.dynamic_slice_in_dim(flat, start, size)
        index = jnp.unravel_index(start + jnp.arange(size, dtype=start.dtype), batch)
        return flat[jnp.ravel_multi_index(index, leaf.shape[:-1], mode="clip")]

    def run(start: Array) -> list[Array]:
        results = function(jax.tree.map(lambda leaf: block_of(leaf, start), operands))
        return [jnp.broadcast_to(result, (size, result.shape[-1])) for result in results]

    # The last block overlaps the one before it, so that all have one shape.
    whole = count // size
    starts = jnp.minimum(jnp.arange(math.ceil(count / size)) * size, count - size)
    return [
        jnp.concatenate(
            [blocks[:whole].ravel(), blocks[whole:, size - count % size :].ravel()]
        ).reshape(*batch, blocks.shape[-1])
        for blocks in lax.map(run, starts)
    ]
