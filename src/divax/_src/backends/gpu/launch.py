"""The Mosaic GPU kernel. A block streams through a stretch of one row, and stores its statistics.

Each thread keeps a chunk of its own, into which it merges a few classes at each step, so threads
meet only once, at the end. A load takes one logit a thread, and so a row may start anywhere.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from divax._src.backends.gpu.chunks import Chunk, ChunkAxis, Mass, Tempering, merge

_THREADS = 128
_LOADS_A_STEP = 16
# Each step rounds a thread's totals again, and each block pays for one merge across its threads.
_FEWEST_STEPS = 4
_MOST_STEPS = 64
_BLOCKS_THAT_FILL_A_CARD = 2048
_COMPILER = plgpu.CompilerParams(
    # The hardware's exp is within 2 ulps, and the drift measures what its log misses.
    approx_math=True,
    # The default semantics infers layouts, which takes half a minute on this much unrolled code.
    lowering_semantics=plgpu.LoweringSemantics.Lane,
)


def _split(rows: int, steps: int) -> tuple[int, int]:
    """The blocks that share a row of this many steps, and the steps that each takes."""
    if steps == 0:
        return 1, 0
    to_fill_the_card = min(_BLOCKS_THAT_FILL_A_CARD // rows, steps // _FEWEST_STEPS)
    each = math.ceil(steps / max(to_fill_the_card, math.ceil(steps / _MOST_STEPS)))
    return math.ceil(steps / each), each


def _stretch(
    logits: Sequence[Any], row: Array, number: Array, steps: int, tempering: Tempering | None
) -> Chunk:
    """The statistics of a row's stretch with this `number`, which takes up to `steps` steps."""
    classes = logits[0].shape[1]
    width = _THREADS * _LOADS_A_STEP
    layout = plgpu.Layout.WG_STRIDED((_THREADS,), vec_size=1)

    def load(start: Array | int, keep: Array | None = None) -> Chunk:
        loaded = (plgpu.layout_cast(ref[row, pl.ds(start, _THREADS)], layout) for ref in logits)
        values = (x.astype(jnp.float32) for x in loaded)
        return Chunk(
            tuple(Mass(x if keep is None else jnp.where(keep, x, -jnp.inf)) for x in values)
        )

    def step(i: Array, so_far: Chunk) -> Chunk:
        new = [load(i * width + offset) for offset in range(0, width, _THREADS)]
        return merge([*new, so_far], tempering)

    # The row's ragged end goes to its first stretch. The last load slides back to stay in the row.
    whole_steps = (classes - 1) // width
    *starts, last = range(whole_steps * width, classes, _THREADS)
    thread = plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, (_THREADS,), 0), layout)
    unread = thread >= last - (classes - _THREADS) + number * _THREADS
    end = [*(load(start, number == 0) for start in starts), load(classes - _THREADS, unread)]
    so_far = merge(end, tempering)
    if steps:
        stop = jnp.minimum((number + 1) * steps, whole_steps)
        so_far = lax.fori_loop(number * steps, stop, step, so_far)
    return merge([so_far], tempering, ChunkAxis(jnp.max, jnp.sum))


# Under jit, the value and the gradient emit the same call, and XLA merges the two.
@functools.partial(jax.jit, static_argnames="interpret")
def launch(logits: Sequence[Array], tempering: Tempering | None, interpret: Any = None) -> Chunk:
    """Chunks of shape `(rows, stretches)`, from logits of shape `(rows, classes)`."""
    if (short := _THREADS - logits[0].shape[1]) > 0:
        logits = [jnp.pad(x, ((0, 0), (0, short)), constant_values=-jnp.inf) for x in logits]
    rows, classes = logits[0].shape
    stretches, steps = _split(rows, (classes - 1) // (_THREADS * _LOADS_A_STEP))
    sample = Chunk(tuple(Mass(jnp.zeros(rows, jnp.float32)) for _ in logits))
    fields, results = jax.tree.flatten(jax.eval_shape(merge, [sample], tempering))
    inputs, tree = jax.tree.flatten((logits, tempering))

    def kernel(*refs: Any) -> None:
        logit_refs, tempering_refs = jax.tree.unflatten(tree, refs[: len(inputs)])
        block = lax.axis_index("block")
        row = lax.div(block, stretches)
        number = lax.rem(block, stretches)
        own_tempering = jax.tree.map(lambda ref: ref[row], tempering_refs)
        chunk = _stretch(logit_refs, row, number, steps, own_tempering)
        for output, x in zip(refs[len(inputs) :], jax.tree.leaves(chunk), strict=True):
            output[block] = x

    with jax.enable_x64(False):
        outputs = plgpu.kernel(
            kernel,
            out_type=[jax.ShapeDtypeStruct((rows * stretches,), jnp.float32)] * len(fields),
            grid=(rows * stretches,),
            grid_names=("block",),
            compiler_params=_COMPILER,
            interpret=interpret,
        )(*inputs)
    return jax.tree.unflatten(results, [x.reshape(rows, stretches) for x in outputs])
