"""Which kernel, if any, serves a call."""

from collections.abc import Collection
from typing import Protocol

import numpy as np
from jax import Array

from divax.kernels import cpu, gpu
from divax.kernels.class_axis import ClassAxis
from divax.kernels.operands import Operands
from divax.kernels.primitive import Target


class Kernel(Protocol):
    """Computes per-row statistics, which are named after the quantities of a view."""

    @property
    def platform(self) -> str:
        """The lowering platform that it runs on."""

    @property
    def statistics(self) -> Collection[str]:
        """The names that it can compute."""

    def obstacle(self, operands: Operands, dtype: np.dtype) -> str | None:
        """Why it cannot serve these operands, if it cannot."""

    def run(self, operands: Operands, names: list[str], classes: int) -> dict[str, Array]:
        """The named statistics. A measure's value is NaN in invalid rows and 0 in masked ones."""

    def pull_back(
        self, operands: Operands, name: str, cotangent: Array, sides: list[int], classes: int
    ) -> list[Array] | None:
        """A measure's gradient in each side's values, times `cotangent`; or `None` if it cannot."""


KERNELS: dict[str, Kernel] = {"cpu": cpu.CpuKernel(), "gpu": gpu.GpuKernel()}
# The GPU kernel joins these once it has beaten XLA on a real card.
_DEFAULTS = {"cpu": "cpu"}


def choose_kernel(
    implementation: str | None,
    target: Target,
    operands: Operands,
    axis: ClassAxis,
    dtype: np.dtype,
) -> Kernel | None:
    """The kernel to use, or `None` for XLA. Raises if a kernel was forced and cannot serve."""
    name = implementation or _DEFAULTS.get(target.platform, "xla")
    if name == "xla":
        return None
    kernel = KERNELS[name]
    obstacle: str | None
    if axis.name is not None:
        obstacle = "the classes are split across devices"
    elif target.partitioned:
        obstacle = "an Auto mesh would gather its inputs (Explicit axes and shard_map do not)"
    elif target.platform != kernel.platform:
        obstacle = f"the program is not being compiled for {kernel.platform}"
    else:
        obstacle = kernel.obstacle(operands, dtype)
    if obstacle is not None and implementation is not None:
        raise ValueError(
            f"implementation={name!r} cannot serve this call: {obstacle}. "
            "Leave implementation=None to use the best one that can."
        )
    return kernel if obstacle is None else None


def describe_implementations() -> str:
    """Which implementations this installation has. Starts no backend."""
    names = ["xla", *(f"cpu ({best})" for best in cpu.instruction_sets()[-1:])]
    if gpu.is_supported():
        names.append("gpu (on request)")
    missing = "" if cpu.instruction_sets() else "; no cpu kernel, as it was not compiled"
    return ", ".join(names) + missing
