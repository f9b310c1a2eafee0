"""A Mosaic GPU kernel for entropy, cross-entropy and KL that reads each logit once."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from divax.kernels.class_axis import ClassAxis
from divax.kernels.gpu.chunks import Statistics, combine
from divax.kernels.operands import Operands
from divax.kernels.rows import LabelRows, LogitRows, Rows
from divax.kernels.views import View, read, sides_of, view_of

# Each statistic, and the optional sum over a chunk that it needs.
_SUMS = {
    "p.top": None,
    "p.log_sum": None,
    "q.top": None,
    "q.log_sum": None,
    "identical": "kl",
    "p.mean_log_weight": "entropy",
    "p.entropy": "entropy",
    "mean_q_log_weight": "cross_entropy",
    "cross_entropy": "cross_entropy",
    "drift": "kl",
    "finite_kl": "kl",
    "kl_divergence": "kl",
}
_VALUES = ("p.entropy", "cross_entropy", "kl_divergence")
_FLOAT32 = np.dtype(np.float32)


def is_supported() -> bool:
    """Whether this JAX has the Mosaic GPU interface that the kernel is written for."""
    return tuple(jax.__version_info__) >= (0, 11)


def _is_given_logits(rows: Rows) -> bool:
    return isinstance(rows, LogitRows) and rows.low is None


class GpuKernel:
    """The kernel, for Hopper and later."""

    platform = "cuda"
    statistics = tuple(_SUMS)

    def obstacle(self, operands: Operands, dtype: np.dtype) -> str | None:
        """Why the kernel cannot serve these operands, if it cannot."""
        if not is_supported():
            return "the kernel needs jax 0.11 or later"
        if dtype != jnp.float32:
            return f"the kernel computes in float32, and the inputs need {dtype}"
        p, q = operands.rows[0], operands.rows[-1]
        hard_labels = isinstance(p, LabelRows) and p.option is None
        if not _is_given_logits(q) or not (hard_labels or _is_given_logits(p)):
            return "the kernel takes Logits, and Labels without smoothing as P"
        return None

    def launch(
        self, logits: Sequence[Array], temperatures: Sequence[Array | None], sums: Sequence[str]
    ) -> Statistics:
        """The statistics of each chunk of each row."""
        from divax.kernels.gpu.launch import launch  # Pallas is slow to import.

        return launch(logits, temperatures, tuple(sums))

    def run(self, operands: Operands, names: list[str], classes: int) -> dict[str, Array]:
        """The named statistics."""
        if math.prod(operands.batch_shape) == 0:
            view = view_of(operands.rows, ClassAxis(classes), _FLOAT32, {})
        elif isinstance(operands.rows[0], LabelRows):
            view = self._label_view(operands, classes)
        else:
            sums = sorted({needed for name in names if (needed := _SUMS[name])})
            view = self._view(operands, classes, sums)
        known = {name: read(view, name) for name in names}
        for name in set(names) & set(_VALUES):
            known[name] = operands.finish(jnp.where(view.valid, known[name], jnp.nan))
        return known

    def pull_back(
        self, operands: Operands, name: str, cotangent: Array, sides: list[int], classes: int
    ) -> None:
        """No gradients: from the statistics, XLA writes them in one fused pass."""

    def _view(self, operands: Operands, classes: int, sums: Sequence[str]) -> View:
        batch = operands.batch_shape
        sides = [rows for rows in operands.rows if isinstance(rows, LogitRows)]

        def flat(x: Array, width: int) -> Array:
            return jnp.broadcast_to(x, (*batch, width)).reshape(-1, width)

        chunks = self.launch(
            [
                flat(
                    s.values if s.where is None else jnp.where(s.where, s.values, -jnp.inf), classes
                )
                for s in sides
            ],
            [None if s.option is None else flat(s.option, 1)[:, 0] for s in sides],
            sums,
        )
        chunks = {name: x.reshape(*batch, -1) for name, x in chunks.items()}
        return combine(chunks, [side.option for side in sides])

    def _label_view(self, operands: Operands, classes: int) -> View:
        """Against hard labels, only Q's normalisers take a pass over the logits."""
        labels, logits = operands.rows
        assert isinstance(logits, LogitRows)
        (q,) = sides_of(self._view(operands, classes, []))

        def at_label(x: Array | None) -> Array:
            assert x is not None
            return jnp.take_along_axis(x, labels.values, axis=-1, mode="clip")

        where = None if logits.where is None else at_label(logits.where)
        picked = LogitRows(at_label(logits.values), logits.option, where)
        relative = picked.relative(q.top, ClassAxis(1))
        zero = jnp.zeros_like(q.top)
        known = {
            "q.top": q.top,
            "q.log_sum": q.log_sum,
            "p.log_sum": zero,
            "p.mean_log_weight": zero,
        }
        known["mean_q_log_weight"] = relative.log_hi - relative.origin
        known["unsupported"] = ~picked.support(ClassAxis(1))
        return view_of(operands.rows, ClassAxis(classes), _FLOAT32, known)
