"""The C++ kernel, called through `jax.ffi`."""

import ctypes
import functools
from dataclasses import dataclass
from importlib import resources

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from divax.kernels.operands import Operands
from divax.kernels.rows import BinaryRows, LabelRows, LogitRows, Rows

# The order of each of these follows an enum in task.h.
INSTRUCTION_SETS = ("baseline", "AVX2", "AVX-512")
_FORMS = ("absent", "logits", "counts", "probabilities", "labels")
_STATISTICS = (
    "p.top",
    "p.log_sum",
    "q.top",
    "q.log_sum",
    "p.mean_log_weight",
    "p.entropy",
    "mean_q_log_weight",
    "tail_q_log_weight",
    "cross_entropy",
    "drift",
    "identical",
    "finite_kl",
    "tail_log_ratio",
    "kl_divergence",
    "scaled_js",
)
_FIELDS = ("values", "option", "where", "low")  # Those of its `Distribution`.
_TARGET = "divax_row_statistics"


@functools.cache
def _library() -> ctypes.CDLL | None:
    """The compiled kernel, or `None` if divax was installed without a C++ compiler."""
    path = resources.files(__name__) / "libdivax_cpu.so"
    return ctypes.CDLL(str(path)) if path.is_file() else None


@functools.cache
def _register(library: ctypes.CDLL) -> None:
    # Not at import: a version mismatch would then stop the whole CPU backend from starting.
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(library.DivaxRows), platform="cpu")


def instruction_sets() -> tuple[str, ...]:
    """The kernel's variants that this processor runs, best last. Empty if it was not built."""
    library = _library()
    return INSTRUCTION_SETS[: library.DivaxBestInstructionSet() + 1] if library else ()


def _form(rows: Rows | None) -> np.int32:
    if rows is None:
        name = "absent"
    elif isinstance(rows, LogitRows | LabelRows):
        name = "logits" if isinstance(rows, LogitRows) else "labels"
    else:
        name = "probabilities" if rows.normalised else "counts"
    return np.int32(_FORMS.index(name))


@dataclass(frozen=True)
class CpuKernel:
    """The kernel, on the given instruction set or else on the best."""

    instruction_set: str | None = None
    platform = "cpu"
    statistics = _STATISTICS

    def obstacle(self, operands: Operands, dtype: np.dtype) -> str | None:
        """Why the kernel cannot serve these operands, if it cannot."""
        if _library() is None:
            return "divax was installed without a C++ compiler"
        if dtype != jnp.float32:
            return f"the kernel computes in float32, and the inputs need {dtype}"
        if isinstance(operands.rows[-1], LabelRows):
            return "the kernel takes Labels only as P, beside a Q of another form"
        for rows in operands.rows:
            if isinstance(rows, BinaryRows):
                return "the kernel takes a Bernoulli only by its logits"
            if not isinstance(rows, LabelRows) and jnp.issubdtype(rows.values.dtype, jnp.integer):
                return "the kernel does not read integer counts"
        return None

    def run(self, operands: Operands, names: list[str], classes: int) -> dict[str, Array]:
        """The named statistics."""
        types = [jax.ShapeDtypeStruct((*operands.batch_shape, 1), jnp.float32)] * len(names)
        wanted = [_STATISTICS.index(name) for name in names]
        known = zip(names, self._call(operands, classes, types, wanted), strict=True)
        return {name: x != 0 if name == "identical" else x for name, x in known}

    def pull_back(
        self, operands: Operands, name: str, cotangent: Array, sides: list[int], classes: int
    ) -> list[Array] | None:
        """The gradient of a measure in each side's values, times `cotangent`."""
        if name == "scaled_js" and any(operands.rows[side].linear for side in sides):
            return None
        shape = jnp.broadcast_shapes((*operands.batch_shape, classes), cotangent.shape)
        dtypes = [operands.rows[side].values.dtype for side in sides]
        # The kernel writes float32 and bfloat16, and leaves float16 for XLA to round.
        written = [jnp.float32 if dtype == jnp.float16 else dtype for dtype in dtypes]
        types = [jax.ShapeDtypeStruct(shape, dtype) for dtype in written]
        results = self._call(operands, classes, types, sides, cotangent, _STATISTICS.index(name))
        return [result.astype(dtype) for result, dtype in zip(results, dtypes, strict=True)]

    def _call(
        self,
        operands: Operands,
        classes: int,
        types: list[jax.ShapeDtypeStruct],
        wanted: list[int],
        cotangent: Array | None = None,
        measure: int = 0,
    ) -> list[Array]:
        _register(_library())
        p, q = (*operands.rows, None)[:2]
        fields = [getattr(x, name, None) for x in (p, q) for name in _FIELDS]
        arrays = [*fields, operands.keep, (*operands.parameters, None)[0], cotangent]
        instruction_set = self.instruction_set or instruction_sets()[-1]
        results = jax.ffi.ffi_call(_TARGET, types)(
            *(np.zeros(0, np.float32) if array is None else array for array in arrays),
            p_form=_form(p),
            q_form=_form(q),
            classes=np.int64(classes),
            wanted=np.array(wanted, np.int32),
            measure=np.int32(measure),
            instruction_set=np.int32(INSTRUCTION_SETS.index(instruction_set)),
        )
        return list(results)
