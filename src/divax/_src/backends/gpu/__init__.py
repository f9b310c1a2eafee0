"""A Mosaic GPU kernel for entropy, cross-entropy and KL that reads each logit once."""

from collections.abc import Sequence
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from divax._src.backends.gpu.chunks import Chunk, ChunkAxis, Tempering, merge
from divax._src.core.class_axis import ClassAxis
from divax._src.numerics import double_word as dw

_LOADABLE = (jnp.float32, jnp.bfloat16, jnp.float16)
_HOPPER = 9
PLATFORM = "cuda"


def is_supported() -> bool:
    """Whether the Mosaic GPU interface that the kernel is written for can be imported."""
    return tuple(jax.__version_info__) >= (0, 11) and find_spec("absl") is not None


def generations() -> set[int]:
    """The major compute capabilities of this process's NVIDIA cards."""
    try:
        cards = jax.local_devices(backend="cuda")
    except RuntimeError:  # A program can be compiled for a card that is elsewhere.
        return set()
    return {int(float(card.compute_capability)) for card in cards}


def unsupported_reason(logits: Sequence[Array], dtype: np.dtype) -> str | None:
    """Why the kernel cannot read these logits for a call in `dtype`, if it cannot."""
    if not is_supported():
        return "the kernel needs jax 0.11 or later, and absl-py (the `gpu` extra)"
    if min(generations(), default=_HOPPER) < _HOPPER:
        return "the kernel needs a Hopper card or a later one"
    if dtype != jnp.float32 or any(x.dtype not in _LOADABLE for x in logits):
        return f"the kernel computes in float32, and the inputs need {dtype}"
    return None


def launch_kernel(logits: Sequence[Array], tempering: Tempering | None) -> Chunk:
    """The statistics of each stretch of each row."""
    from divax._src.backends.gpu.launch import launch  # Pallas is slow to import.

    return launch(logits, tempering)


def row_statistics(
    logits: Sequence[Array], temperatures: Sequence[Array | None], batch: tuple[int, ...]
) -> Chunk:
    """The statistics of each whole row of one or two arrays of logits."""

    def flat(x: Array) -> Array:
        return jnp.broadcast_to(x, (*batch, x.shape[-1])).reshape(-1, x.shape[-1])

    tempering = _tempering(temperatures)
    by_row = jax.tree.map(lambda x: flat(jnp.atleast_1d(x))[:, 0], tempering)
    stretches = launch_kernel([flat(x) for x in logits], by_row)
    stretches = jax.tree.map(lambda x: x.reshape(*batch, -1), stretches)
    axis = ClassAxis(stretches.masses[0].top.shape[-1])
    return (
        stretches
        if axis.size == 1
        else merge([stretches], tempering, ChunkAxis(axis.max, axis.sum))
    )


def _tempering(given: Sequence[Array | None]) -> Tempering | None:
    if all(x is None for x in given):
        return None
    temperatures = [jnp.float32(1) if x is None else x for x in given]
    # The barrier stops XLA (jaxlib 0.11.2) regrouping exact sums of constants.
    temperatures = lax.optimization_barrier(temperatures)
    p = temperatures[0]
    q = temperatures[-1]
    ratio = dw.divide(p, dw.DoubleWord(q, jnp.zeros_like(q)))
    return Tempering(
        tuple(1 / temperature for temperature in temperatures),
        dw.DoubleWord(jnp.where(p == q, 1, ratio.hi), jnp.where(p == q, 0, ratio.lo)),
    )
