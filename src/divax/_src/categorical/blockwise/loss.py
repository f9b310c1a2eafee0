"""The loop that runs the user's loss."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from divax._src.categorical.base import Categorical
from divax._src.categorical.blockwise.arguments import (
    Block,
    FlatArguments,
    as_arrays,
    with_masked_rows_filled,
)
from divax._src.categorical.blockwise.meshes import Tracer, on_row_shards
from divax._src.core.call import Arguments, Batch, Computation, prepare, report_nan
from divax._src.core.closures import Program, compiled_anew, trace
from divax._src.core.debugging import call_site, on_one_block
from divax._src.core.form import real_array, working_dtype
from divax._src.core.keywords import Keywords
from divax._src.core.layout import Layout
from divax._src.core.precision import at_most
from divax._src.core.reduction import Reducer, kept_by_all, reduced
from divax._src.core.streaming import Stream


@dataclass(frozen=True, eq=False)
class _Blockwise(Computation):
    """`metrics` is filled in while tracing, with the type of one row's metrics."""

    loss: Callable[..., Any]
    has_aux: bool
    metrics: list[Any] = field(default_factory=list)

    def batch(self, inputs: Mapping[str, Any], keywords: Keywords) -> Batch:
        flat = FlatArguments(inputs["an argument"], keywords.axis_name)
        if 0 in flat.batch:
            raise ValueError("blockwise has no rows. Give at least one; it may be masked.")
        if not flat.batch:
            raise ValueError(
                "blockwise's forms have no batch axis. Give them one, or call the loss directly."
            )
        categorical = [form for form in flat.forms if isinstance(form, Categorical)]
        layout = Layout(flat.batch, 0, len(flat.batch), working_dtype())

        def values(reducer: Reducer) -> list[Array]:
            rows = jnp.zeros((*flat.batch, 1), bool)  # In case every array repeats along an axis.
            run, trace_loss = partial(_on_shard, flat, keywords), partial(self._traced, flat)
            return on_row_shards(
                run, (flat.arrays, reducer, rows), flat.arrays, trace_loss, rows.ndim
            )

        return Batch(layout, values, tuple, kept_by_all(*(x.kept(layout) for x in categorical)))

    def _traced(self, flat: FlatArguments, block: Block, size: int) -> tuple[Program, list[Array]]:
        """The loss as a program, as a custom derivative cannot close over what it does."""
        with on_one_block():
            program, closure, result = trace(self.loss, *flat.rebuild(block, size))
        if self.has_aux and not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError("With has_aux=True, the loss must return a pair: (loss, metrics).")
        loss, metrics = result if self.has_aux else (result, None)
        shapes = [x.shape for x in jax.tree.leaves(metrics)]
        if getattr(loss, "shape", None) != (size,) or any(x[:1] != (size,) for x in shapes):
            raise ValueError(
                f"On a block of {size} rows, the loss gave {jax.tree.map(jnp.shape, result)}, and "
                "not one number a row. Leave reduction= to blockwise; to return metrics too, pass "
                "has_aux=True."
            )
        self.metrics[:] = [
            jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), metrics)
        ]
        return program, closure


def _on_shard(
    flat: FlatArguments, keywords: Keywords, shard: Any, trace_loss: Tracer
) -> list[Array]:
    """The loss and each metric: one entry a row, or their part of the sum."""
    stream = Stream(shard, shard[1].keep, keywords.axis_name, flat.block_rows)
    traced = {size: trace_loss(stream.example(size)[0], size) for size in stream.blocks.sizes}
    closures, tree = jax.tree.flatten({size: closure for size, (_, closure) in traced.items()})

    # The loop keeps `on_block` for its derivatives, so that must hold no tracer.
    programs, rebuild = {size: program for size, (program, _) in traced.items()}, flat.rebuild

    def on_block(inputs: Any, counts: Array | None, closures: list[Array]) -> list[Array]:
        block, reducer, size = inputs[0], inputs[1].masked(counts), max(programs)
        if counts is not None:
            block, size = with_masked_rows_filled(block, counts), len(counts)
        results = programs[size].results(
            jax.tree.unflatten(tree, closures)[size], rebuild(block, size)
        )
        loss, *metrics = (x.reshape(size, math.prod(x.shape[1:])) for x in results)
        dtype = working_dtype(loss)
        reducer = at_most(reducer, dtype)
        if reducer.divisor is None:
            masked = [
                x if counts is None else jnp.where(counts, x, jnp.zeros_like(x)) for x in metrics
            ]
            return [reducer.row_values(loss.astype(dtype)), *masked]
        if any(x.shape[1] != 1 for x in metrics):
            raise ValueError("To sum or average a metric, give one number a row.")
        floats = (x.astype(dtype) for x in (loss, *metrics))
        return [reducer.divided(reducer.row_values(x)) for x in floats]

    return stream.run(on_block, keywords.reduction != "none", closures)


def unchecked_blockwise(
    loss: Callable[..., Any], arguments: Sequence[Any], has_aux: bool, keywords: Keywords
) -> tuple[Array, Any]:
    """The loss and the metrics of `blockwise`, which may have NaN."""
    computation, (static, given) = _Blockwise(loss, has_aux), keywords.split()

    def results(arrays: Arguments) -> list[Array]:
        batch, reducer, _ = prepare(computation, static, arrays)
        values = batch.values(reducer)
        if site := call_site():  # The measures in the loss report their own problems.
            report_nan(computation, static, site, arrays, jnp.isnan(values[0]).any())
        if keywords.reduction != "none":
            return [reduced(x, static) for x in values]
        shapes = [(), *(x.shape for x in jax.tree.leaves(computation.metrics))]
        return [x.reshape(x.shape[:-1] + shape) for x, shape in zip(values, shapes, strict=True)]

    arrays = Arguments(
        {"an argument": as_arrays(arguments)}, {}, {n: real_array(x, n) for n, x in given.items()}
    )
    value, *metrics = compiled_anew(results, jax.tree.map(jnp.asarray, arrays))
    return value, jax.tree.unflatten(jax.tree.structure(computation.metrics[0]), metrics)
