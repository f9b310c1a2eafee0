"""How a call is to be computed."""

from dataclasses import dataclass

import numpy as np
from jax import Array

from divax.kernels.backends import Kernel, choose_kernel
from divax.kernels.blocks import in_blocks
from divax.kernels.class_axis import ClassAxis
from divax.kernels.operands import Operands
from divax.kernels.views import View, read, view_of


@dataclass(frozen=True)
class Setting:
    """What the operations of one call share: the class axis, the dtype and the user's choice."""

    axis: ClassAxis
    dtype: np.dtype
    implementation: str | None = None

    def kernel(self, operands: Operands, platform: str | None) -> Kernel | None:
        """The kernel that serves these operands, or `None` for XLA."""
        return choose_kernel(self.implementation, platform, operands, self.axis, self.dtype)

    def wants_blocks(self, platform: str | None) -> bool:
        """Whether XLA's part of the work should run a block of rows at a time."""
        return platform == "cpu" and self.axis.name is None

    def view(self, operands: Operands, platform: str | None, needs: tuple[str, ...]) -> View:
        """The view, with its normalisers and the per-row `needs` taken by the fastest route."""
        sides = "pq"[: len(operands.rows)]
        names = [f"{side}.{name}" for side in sides for name in ("top", "log_sum")]
        names = list(dict.fromkeys([*names, *needs]))

        def by_xla(block: Operands) -> list[Array]:
            view = view_of(block.rows, self.axis, self.dtype, {})
            return [read(view, name) for name in names]

        known: dict[str, Array] = {}
        if kernel := self.kernel(operands, platform):
            names = [name for name in names if name in kernel.statistics]
            known = kernel.run(operands, names, self.axis.size)
        elif self.wants_blocks(platform) and needs:
            known = dict(zip(names, in_blocks(by_xla, operands, self.axis.size), strict=True))
        return view_of(operands.rows, self.axis, self.dtype, known)
