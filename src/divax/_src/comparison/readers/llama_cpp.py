"""The logits that llama.cpp saves with `llama-perplexity --kl-divergence-base FILE`.

The layout is from its tools/perplexity/perplexity.cpp, in native byte order:

    "_logits_", int32 context, classes, chunks, int32 tokens[chunks][context]
    for each token in the second half of a chunk, but its last:
        float32 scale, float32 floor, uint16 codes[classes, padded to even]

A log-probability is `scale * code + floor`.
"""

import functools
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from divax._src.backends.operation import fused
from divax._src.comparison.readers.saved_array import (
    SavedArray,
    Spans,
    choose,
    damaged,
    mapped_rows,
)

MAGIC = b"_logits_"
# The codes span at most 16 nats below the top logit.
_WIDEST_STEP = 16 / 65535
# `floor` is a float32 near -16, so no mass is known to better than this.
_MASS_RESOLUTION = 2e-6


def read_llama_cpp(path: Path, wanted: str | None) -> list[SavedArray]:
    """The log-probabilities, of shape `(chunks, scored tokens, classes)`, with their labels."""
    choose(path, [""], wanted)
    sizes = np.fromfile(path, np.int32, 3, offset=len(MAGIC))
    if len(sizes) < 3 or sizes.min() < 1:
        raise damaged(path, "llama-perplexity wrote no logits: was its text too short?")
    context, classes, chunks = sizes.tolist()
    first_label = context // 2 + 1
    tokens_start = len(MAGIC) + sizes.nbytes
    shape = (chunks, context - first_label, classes)
    width = 4 + classes + classes % 2
    start = tokens_start + 4 * chunks * context
    # The writer does not check its writes, so a full disk leaves a short file and no error.
    size = path.stat().st_size
    expected = start + 2 * chunks * shape[1] * width
    if size != expected:
        raise damaged(path, f"its {chunks} chunks take {expected} bytes, but it has {size}")
    tokens = np.fromfile(path, np.int32, chunks * context, offset=tokens_start)
    labels = tokens.reshape(chunks, context)[:, first_label:]

    def read(spans: Spans) -> Iterator[np.ndarray]:
        for records in mapped_rows(path, start, np.dtype(np.uint16), width, spans):
            scale, floor = np.split(records[:, :4].view(np.float32), 2, axis=1)
            yield np.asarray(_decode(records, scale, floor, classes))

    return [SavedArray(path, shape, np.dtype(np.float32), read, labels=labels, step=_WIDEST_STEP)]


@functools.partial(jax.jit, static_argnums=3)
def _decode(records: Array, scale: Array, floor: Array, classes: int) -> Array:
    return fused(_log_probabilities, records[:, 4 : 4 + classes], scale, floor)[0]


def _log_probabilities(codes: Array, scale: Array, floor: Array) -> list[Array]:
    """In a row that spans all 16 nats, code 0 means "at most `floor`".

    Those classes get equal shares of the mass that the others leave. At `floor` itself they could
    hold 0.5% of a large vocabulary's mass, and at 0 they would make KL infinite.
    """
    codes = codes.astype(jnp.float32)
    logs = scale * codes + floor
    clipped = (codes == 0) & (scale > 0.9999 * _WIDEST_STEP)
    left = 1 - jnp.sum(jnp.where(clipped, 0, jnp.exp(logs)), axis=-1, keepdims=True)
    count = jnp.sum(clipped.astype(jnp.float32), axis=-1, keepdims=True)
    share = jnp.log(jnp.maximum(left, _MASS_RESOLUTION) / jnp.maximum(count, 1))
    return [jnp.where(clipped, jnp.minimum(share, floor), logs)]
