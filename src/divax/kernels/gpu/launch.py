"""The Mosaic GPU kernel: each block loads one chunk of one row, and stores its statistics."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from divax.kernels.gpu.chunks import Statistics, chunk_statistics

# Wide loads must start on 16 bytes, but a row of 50,257 classes starts anywhere. So a chunk is
# a window on the flattened array that starts on a multiple of this, masked to its row.
_ALIGNMENT = 8
_THREADS = 128
_LARGEST_WINDOW = 16 * _THREADS  # Twice this takes nearly all of a thread's registers.


# Under jit, the value and the gradient emit the same call, and XLA merges the two.
@functools.partial(jax.jit, static_argnames=("sums", "interpret"))
def launch(
    logits: Sequence[Array],
    temperatures: Sequence[Array | None],
    sums: Sequence[str],
    interpret: Any = None,
) -> Statistics:
    """Statistics of shape `(rows, chunks)`, from logits of shape `(rows, classes)`."""
    rows, classes = logits[0].shape
    total = rows * classes
    span = classes + (_ALIGNMENT - 1 if classes % _ALIGNMENT else 0)
    chunks = math.ceil(span / _LARGEST_WINDOW)
    window = math.ceil(span / chunks / (_THREADS * _ALIGNMENT)) * _THREADS * _ALIGNMENT
    flat = [x.ravel() for x in logits]
    if total < 2 * window or classes < _ALIGNMENT:
        flat = [jnp.pad(x, (0, window)) for x in flat]
    readable = len(flat[0]) // _ALIGNMENT * _ALIGNMENT
    given = [t for t in temperatures if t is not None]
    statistics = functools.partial(chunk_statistics, sums=sums)
    samples = [None if t is None else t[0] for t in temperatures]
    names = sorted(jax.eval_shape(statistics, [jnp.zeros(1, jnp.float32)] * len(flat), samples))
    index = jnp.int64 if total + 2 * window >= 2**31 else jnp.int32

    def kernel(*refs: Any) -> None:
        inputs, outputs = iter(refs[: -len(names)]), refs[-len(names) :]
        block = lax.axis_index("block")
        row = lax.div(block, jnp.int32(chunks))
        first = row.astype(index) * classes
        wanted = (first & -_ALIGNMENT) + (block - row * chunks).astype(index) * window
        # The array's last window slides back to stay inside it.
        start = jnp.minimum(wanted, readable - window)
        low = (jnp.maximum(first, wanted) - start).astype(jnp.int32)
        high = (first + classes - start).astype(jnp.int32)
        layout = plgpu.Layout.WG_STRIDED((window,), vec_size=_ALIGNMENT)
        loaded = [plgpu.layout_cast(next(inputs)[pl.ds(start, window)], layout) for _ in flat]
        values = [x.astype(jnp.float32) for x in loaded]

        def masked() -> list[Array]:
            lane = lax.broadcasted_iota(jnp.int32, (window,), 0)
            return [jnp.where((lane >= low) & (lane < high), x, -jnp.inf) for x in values]

        chunk = lax.cond((low > 0) | (high < window), masked, lambda: values)
        results = statistics(
            chunk, [None if t is None else next(inputs)[row] for t in temperatures]
        )
        for name, output in zip(names, outputs, strict=True):
            output[block] = results[name]

    with jax.enable_x64(index == jnp.int64):
        outputs = plgpu.kernel(
            kernel,
            out_type=[jax.ShapeDtypeStruct((rows * chunks,), jnp.float32)] * len(names),
            grid=(rows * chunks,),
            grid_names=("block",),
            interpret=interpret,
        )(*flat, *given)
    results = {name: x.reshape(rows, chunks) for name, x in zip(names, outputs, strict=True)}
    if readable >= total:
        return results

    # No aligned window reaches the array's last few elements, so XLA makes a chunk of them.
    leftover = [x[-1, readable - total :].astype(jnp.float32) for x in logits]
    leftover = lax.optimization_barrier(leftover)  # XLA would regroup a two-sum of constants.
    last = statistics(leftover, [None if t is None else t[-1] for t in temperatures])
    empty = statistics([jnp.full(1, -jnp.inf, jnp.float32)] * len(flat), samples)
    is_last = jnp.arange(rows)[:, None] == rows - 1
    return {
        name: jnp.concatenate([x, jnp.where(is_last, last[name], empty[name])], axis=1)
        for name, x in results.items()
    }
