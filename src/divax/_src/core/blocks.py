"""Cuts rows into blocks, so that temporaries stay in cache and memory stays flat."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from divax._src.core.layout import batch_of
from divax._src.core.sharding import broadcast_like

Tree = TypeVar("Tree")
# A gradient stores up to about 20 arrays of a block's size.
_LEAST_BLOCKS = 128
_BLOCK_ELEMENTS = range(2**13, 2**18)
# A block's next smaller size is half of the last, with some room for a random mask's spread.
_SHRINK = 0.55


def cache_block_rows(operands: object, classes: int) -> int:
    """How many rows XLA on CPU should take at once, as it stores whatever feeds a reduction."""
    elements = math.prod(batch_of(operands)) * classes // _LEAST_BLOCKS
    return min(max(elements, _BLOCK_ELEMENTS.start), _BLOCK_ELEMENTS.stop) // classes


def in_blocks(function: Callable[[Tree], list[Array]], operands: Tree, size: int) -> list[Array]:
    """`function(operands)` on `size` rows at a time, for a function of each row by itself."""
    batch = batch_of(operands)
    count = math.prod(batch)
    size = max(1, size)
    if count <= size or count >= 2**31:  # Without x64, no index could reach so many rows.
        return function(operands)

    def block_of(leaf: Array, start: Array) -> Array:
        flat = leaf.reshape(-1, leaf.shape[-1])
        if len(flat) == 1:
            return flat
        if len(flat) == count:
            return lax.dynamic_slice_in_dim(flat, start, size)
        index = jnp.unravel_index(start + jnp.arange(size, dtype=start.dtype), batch)
        return flat[jnp.ravel_multi_index(index, leaf.shape[:-1], mode="clip")]

    @jax.jit
    def on_block(start: Array) -> list[Array]:
        results = function(jax.tree.map(lambda leaf: block_of(leaf, start), operands))
        return [jnp.broadcast_to(result, (size, result.shape[-1])) for result in results]

    def step(i: Array, results: list[Array]) -> list[Array]:
        # The last block overlaps the one before it, so that all have one shape.
        start = jnp.minimum(i * size, count - size)
        blocks = zip(results, on_block(start), strict=True)
        return [lax.dynamic_update_slice_in_dim(x, block, start, 0) for x, block in blocks]

    # The first block gives the results their sharding types. Its values are dead code.
    empty = [
        broadcast_like(jnp.zeros((count, 1), x.dtype), x[:1]) for x in on_block(jnp.zeros((), int))
    ]
    numbers = jnp.arange(math.ceil(count / size))
    results, _ = lax.scan(lambda results, i: (step(i, results), None), empty, numbers)
    return [x.reshape(*batch, x.shape[-1]) for x in results]


@dataclass(frozen=True)
class Blocks:
    """A way to cut `rows` rows into `count` blocks of `size`, of which the last ones are padding.

    Attributes:
        sizes: The sizes at which a block may run. It takes the smallest that holds its kept rows.
        partitioned: Whether XLA will split the rows over devices. Then block i holds rows i,
            i + count, i + 2 count, ..., some from every device, and a reshape cuts it out.
            Otherwise the kept rows come first, and are gathered by their numbers.
    """

    rows: int
    size: int
    count: int
    sizes: tuple[int, ...]
    partitioned: bool

    @classmethod
    def of(cls, rows: int, most: int, masked: bool, partitioned: bool) -> "Blocks":
        """Blocks of at most `most` rows."""
        if jax.export.is_symbolic_dim(rows):
            raise ValueError(
                "LinearLogits and blockwise cannot cut a symbolic batch into blocks. Export a "
                "fixed number of rows, or pass Logits(hidden @ weight)."
            )
        if rows + most >= 2**31:
            raise ValueError(
                f"LinearLogits and blockwise take fewer than 2**31 rows on a device, not {rows}. "
                "Split the batch, and add up the results of reduction='sum'."
            )
        count = max(1, math.ceil(rows / most))
        size = rows if count == 1 else min(most, _rounded_up(rows / count))
        # With few blocks, a last one that is nearly empty would be a large part of the work.
        steps = min(3, math.ceil(12 / count)) if masked and not partitioned and size >= 64 else 1
        sizes = {min(size, _rounded_up(size * _SHRINK**step)) for step in range(steps)}
        return cls(rows, size, count, tuple(sorted(sizes)), partitioned)

    def numbers(self, keep: Array | None) -> Array:
        """The rows of each block, of shape `(count, size)`. From `rows` up they are padding."""
        numbers = jnp.arange(self.count * self.size, dtype=jnp.int32)
        if self.partitioned:
            return numbers.reshape(self.size, self.count).T
        if keep is not None:
            skipped = jnp.pad(~keep[:, 0], (0, len(numbers) - self.rows), constant_values=True)
            numbers = jnp.argsort(skipped, stable=True).astype(jnp.int32)
        return numbers.reshape(self.count, self.size)

    def arrange(self, x: Array) -> Array:
        """An array of shape `(rows, width)`, as `take` and `put` need it."""
        if not self.partitioned:
            return x
        x = jnp.pad(x, [(0, self.size * self.count - self.rows), (0, 0)])
        return x.reshape(self.size, self.count, x.shape[-1])

    def take(self, x: Array, numbers: Array) -> Array:
        """The block with these rows."""
        if self.partitioned:
            return lax.dynamic_index_in_dim(x, numbers[0], 1, keepdims=False)
        return x.at[numbers].get(mode="clip")

    def put(self, x: Array, numbers: Array, block: Array) -> Array:
        """`x` with `block` in these rows."""
        if self.partitioned:
            return lax.dynamic_update_index_in_dim(x, block, numbers[0], 1)
        return x.at[numbers].set(block, mode="drop", unique_indices=True)

    def joined(self, blocks: Array, numbers: Array) -> Array:
        """The array of shape `(rows, width)` that has these blocks."""
        width = blocks.shape[-1]
        if self.partitioned:
            return blocks.swapaxes(0, 1).reshape(-1, width)[: self.rows]
        return blocks.reshape(-1, width)[jnp.argsort(numbers.ravel())[: self.rows]]


def _rounded_up(rows: float) -> int:
    """Matrix products are fastest on multiples of 16 rows."""
    return math.ceil(rows / 16) * 16
