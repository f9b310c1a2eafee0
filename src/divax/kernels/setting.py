"""How a call is to be computed."""

from dataclasses import dataclass, replace

import numpy as np
from jax import Array, lax

from divax.kernels.backends import Kernel, choose_kernel
from divax.kernels.blocks import in_blocks
from divax.kernels.class_axis import ClassAxis
from divax.kernels.operands import Operands
from divax.kernels.primitive import Target
from divax.kernels.views import View, read, view_of


@dataclass(frozen=True)
class Setting:
    """What the operations of one call share: the class axis, the dtype and the user's choice."""

    axis: ClassAxis
    dtype: np.dtype
    implementation: str | None = None

    def kernel(self, operands: Operands, target: Target) -> Kernel | None:
        """The kernel that serves these operands, or `None` for XLA."""
        return choose_kernel(self.implementation, target, operands, self.axis, self.dtype)

    def wants_blocks(self, target: Target) -> bool:
        """Whether XLA's part of the work should run a block of rows at a time."""
        return target == Target("cpu") and self.axis.name is None

    def xla_view(self, operands: Operands, target: Target) -> View:
        """The view, with everything left to XLA."""
        axis = replace(self.axis, fused=target.platform == "cuda")
        return view_of(operands.rows, axis, self.dtype, {})

    def view(self, operands: Operands, target: Target, needs: tuple[str, ...]) -> View:
        """The view, with its normalisers and the per-row `needs` taken by the fastest route."""
        sides = "pq"[: len(operands.rows)]
        names = [f"{side}.{name}" for side in sides for name in ("top", "log_sum")]
        names = list(dict.fromkeys([*names, *needs]))

        def by_xla(block: Operands) -> list[Array]:
            view = self.xla_view(block, target)
            return [read(view, name) for name in names]

        if kernel := self.kernel(operands, target):
            names = [name for name in names if name in kernel.statistics]
            known = list(kernel.run(operands, names, self.axis.size).values())
        elif self.wants_blocks(target):
            known = in_blocks(by_xla, operands, self.axis.size)
        else:
            # The barrier stops XLA storing per-class arrays from the passes that took the sums.
            known = lax.optimization_barrier(by_xla(operands))
        return view_of(operands.rows, self.axis, self.dtype, dict(zip(names, known, strict=True)))
