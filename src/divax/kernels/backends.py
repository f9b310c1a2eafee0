"""Which kernel, if any, serves a call."""

from collections.abc import Collection
from typing import Protocol

import numpy as np
from jax import Array

from divax.kernels import cpu
from divax.kernels.class_axis import ClassAxis
from divax.kernels.operands import Operands


class Kernel(Protocol):
    """Computes per-row statistics, which are named after the quantities of a view."""

    @property
    def platform(self) -> str:
        """The lowering platform that it runs on."""

    @property
    def statistics(self) -> Collection[str]:
        """The names that it can compute."""

    @property
    def pullbacks(self) -> Collection[str]:
        """The measures, by their statistic's name, whose gradients it can write."""

    def obstacle(self, operands: Operands, dtype: np.dtype) -> str | None:
        """Why it cannot serve these operands, if it cannot."""

    def run(self, operands: Operands, names: list[str], classes: int) -> dict[str, Array]:
        """The named statistics. A measure's value is NaN in invalid rows and 0 in masked ones."""

    def pull_back(
        self, operands: Operands, name: str, cotangent: Array, sides: list[int], classes: int
    ) -> list[Array]:
        """The gradient of a measure in each side's values, times `cotangent`."""


KERNELS: dict[str, Kernel] = {"cpu": cpu.CpuKernel()}
_DEFAULTS = {"cpu": "cpu"}


def choose_kernel(
    implementation: str | None,
    platform: str | None,
    operands: Operands,
    axis: ClassAxis,
    dtype: np.dtype,
) -> Kernel | None:
    """The kernel to use, or `None` for XLA. Raises if a kernel was forced and cannot serve."""
    name = implementation or _DEFAULTS.get(str(platform), "xla")
    if name == "xla":
        return None
    kernel = KERNELS[name]
    obstacle: str | None
    if axis.name is not None:
        obstacle = "the classes are split across devices"
    elif platform is None:
        obstacle = "an Auto mesh would gather its inputs (Explicit axes and shard_map do not)"
    elif platform != kernel.platform:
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
    built = cpu.instruction_sets()
    return f"xla, cpu ({built[-1]})" if built else "xla (no cpu kernel: built without a compiler)"
