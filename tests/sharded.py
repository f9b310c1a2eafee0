"""Meshes of virtual CPU devices, and a reading of what a compiled program sends between them."""

import math
import re

import jax

_COLLECTIVE = re.compile(
    r"= (.*?) (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
)


def make_mesh(kind):
    return jax.make_mesh((2, 2), ("x", "y"), (kind, kind), devices=jax.devices("cpu"))


def sent_shapes(compiled):
    """The shape of every array that a collective produces."""
    return [
        tuple(int(size) for size in dims.split(",") if size)
        for types, _ in _COLLECTIVE.findall(compiled.as_text())
        for dims in re.findall(r"\[([\d,]*)\]", types)
    ]


def assert_only_row_statistics_cross(compiled, rows):
    shapes = sent_shapes(compiled)
    assert shapes, "the program is not partitioned at all"
    assert max(map(math.prod, shapes)) <= rows, shapes
