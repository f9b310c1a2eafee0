"""Draws classes in proportion to their weights."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array

from divax._src.core.class_axis import ClassAxis
from divax._src.core.layout import Features, Shape
from divax._src.core.sharding import on_shards


@functools.partial(jax.jit, static_argnums=2)
def sample_classes(weights: Array, key: Array, shape: Shape) -> Array:
    """Class numbers of shape `shape + weights.shape[:-1]`. A row with a NaN gives -1."""
    *batch, classes = weights.shape
    count = math.prod(shape)
    levels = (classes - 1).bit_length()
    bits = jax.random.bits(key, (levels, *batch, count), jnp.uint32)

    def on_shard(inputs: list[Features], axis: ClassAxis) -> list[Array]:
        weights, *bits = (x.array for x in inputs)
        return [_descend(weights, bits, count)]

    inputs = [Features(x) for x in (weights, *bits)]
    (drawn,) = on_shards(on_shard, inputs, ClassAxis(classes), weights.ndim)
    return jnp.moveaxis(drawn, -1, 0).reshape((*shape, *batch))


def _descend(weights: Array, bits: list[Array], count: int) -> Array:
    """`count` classes for each row, on a last axis, by a walk down a binary tree of sums.

    Folding a row in half adds node i + n/2 to node i, and doing so until one node is left builds
    the tree. A sample starts at that root, and picks a child in proportion to its weight. So memory
    grows as classes + samples × log(classes). And each choice is between two sums, with 32 fresh
    bits, so a long tail of tiny probabilities keeps its mass. In float32 a running sum rounds such
    a tail away, and the Gumbel-max trick's noise never reaches it.
    """
    tree = []
    for _ in bits:
        padding = [(0, 0)] * (weights.ndim - 1) + [(0, weights.shape[-1] % 2)]
        left, right = jnp.split(jnp.pad(weights, padding), 2, axis=-1)
        tree.append((left, right))
        weights = left + right

    node = jnp.zeros_like(weights, jnp.int32, shape=(*weights.shape[:-1], count))
    for children, random in zip(reversed(tree), bits, strict=True):
        half = children[0].shape[-1]
        left, right = (jnp.take_along_axis(x, node, -1, mode="clip") for x in children)
        # Floats are densest near 0, so the small uniform numbers pick the lighter child.
        uniform = (random.astype(weights.dtype) + 0.5) * 2.0**-32
        lighter = uniform * (left + right) < jnp.minimum(left, right)
        node += half * (lighter == (right < left)).astype(jnp.int32)
    return jnp.where(jnp.isnan(weights), -1, node)
