"""Chooses how a function of rows runs, once the platform is known."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import jax
import numpy as np
from jax import Array

from divax._src.autodiff.primitive import Target
from divax._src.backends import cpu, gpu
from divax._src.core.blocks import cache_block_rows, in_blocks
from divax._src.core.class_axis import ClassAxis

Tree = TypeVar("Tree")
# What a function is told while it is being traced for the CPU kernel.
CPU_KERNEL = Target("cpu kernel")


@dataclass(frozen=True)
class Backend:
    """What the operations of one call share.

    Attributes:
        axis: The class axis.
        dtype: The dtype to compute in.
        implementation: The user's choice, or `None` for the best.
        staged: Whether the function is too large for one kernel, and calls `fused` on its parts.
    """

    axis: ClassAxis
    dtype: np.dtype
    implementation: str | None = None
    staged: bool = False

    def unsupported_reason(self, platform: str, target: Target) -> str | None:
        """Why no kernel for `platform` can serve this call, whatever its operands."""
        if self.axis.name is not None:
            return "the classes are split across devices"
        if target.partitioned:
            return "on an Auto mesh, or under vmap of a split axis, it would gather its inputs"
        if target.platform != platform:
            return f"the program is not being compiled for {platform}, or is being exported"
        return None

    def refuse(self, reason: str | None) -> NoReturn:
        """Raises, for an implementation that was asked for by name."""
        raise ValueError(
            f"implementation={self.implementation!r} cannot serve this call: {reason}. "
            "Leave implementation=None to use the best one that can."
        )

    def run(
        self, function: Callable[[Tree, Target], list[Array]], tree: Tree, target: Target
    ) -> list[Array]:
        """`function(tree, target)` by the fastest route, for a function of each row by itself."""
        if self.staged or self.implementation == "gpu":
            return function(tree, target)
        reason = self.unsupported_reason("cpu", target)
        whole_rows_on_cpu = reason is None
        if whole_rows_on_cpu and self.implementation != "xla":
            structure: Any
            leaves, structure = jax.tree.flatten(tree)
            try:
                return cpu.fuse(lambda *row: function(structure.unflatten(row), CPU_KERNEL), leaves)
            except cpu.UnsupportedError as error:
                reason = str(error)
        if self.implementation == "cpu":
            self.refuse(reason)
        if whole_rows_on_cpu:
            size = cache_block_rows(tree, self.axis.size)
            return in_blocks(lambda block: function(block, target), tree, size)
        return function(tree, target)


def describe_implementations() -> str:
    """Which implementations this installation has."""
    names, missing = ["xla"], cpu.unavailable_reason()
    if missing is None:
        names.append(f"cpu ({8 * cpu.processor().vector_bytes}-bit vectors)")
    if gpu.is_supported():
        names.append("gpu (on request)")
    return ", ".join(names) + ("" if missing is None else f"; no cpu kernel, as {missing}")
