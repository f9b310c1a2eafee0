"""Runs a differentiable function of rows a block at a time, in the value and in the gradient.

For per-row results, reverse mode computes each block again. For a sum it need not: every row has
the same cotangent, so each block's gradient is taken while its logits still exist. The tangent of
the sum is then the inner product of that gradient with the inputs' tangents.

Masked rows are sorted to the end, and a block that has no other rows is skipped.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from divax._src.autodiff.linear import Map, linear
from divax._src.autodiff.primitive import Changes
from divax._src.core.blocks import Blocks
from divax._src.core.class_axis import AxisName
from divax._src.core.layout import Shared, batch_of
from divax._src.core.precision import widened
from divax._src.core.sharding import as_varying, axis_names, varying_axes

State = TypeVar("State")
# Takes a block of the inputs, the mask of its rows that count, and the closure.
BlockFunction = Callable[[Any, Array | None, list[Array]], list[Array]]
# Some of a list's arrays, by their places in it; and a block's results as a function of them.
_ByPlace = dict[int, Array]
_OfMoving = Callable[[_ByPlace], list[Array]]


class _Plan(NamedTuple):
    """Each block's rows, and which of them count (`None` for all). Shape `(blocks, size)`."""

    numbers: Array
    counts: Array | None


class Stream:
    """A pytree of arrays, cut into blocks. `Shared` arrays go to every block whole.

    Args:
        inputs: Arrays of one rank, whose batch axes broadcast.
        keep: The rows that count, or `None` for all.
        axis_name: The mesh axes that split the classes.
        block_rows: The most rows in a block.
    """

    def __init__(
        self, inputs: Any, keep: Array | None, axis_name: AxisName, block_rows: int
    ) -> None:
        nodes = jax.tree.leaves(inputs, lambda x: isinstance(x, Shared))
        self._tree = jax.tree.structure(inputs)
        self._batch = batch_of([x for x in nodes if not isinstance(x, Shared)])
        partitioned = any(jax.typeof(x).sharding.mesh.auto_axes for x in jax.tree.leaves(inputs))
        self.blocks = Blocks.of(math.prod(self._batch), block_rows, keep is not None, partitioned)
        self._by_row = [not isinstance(x, Shared) and math.prod(x.shape[:-1]) != 1 for x in nodes]
        # Inside shard_map, a gradient is then summed over the shards once, and not for each block.
        self._row_axes = varying_axes(inputs) - set(axis_names(axis_name))
        self._arrays = [as_varying(x, self._row_axes) for x in map(self._flat, nodes, self._by_row)]

        keep = None if keep is None else self._as_rows(keep)
        numbers = self.blocks.numbers(keep)
        counts = None
        if keep is not None:
            counts = keep[:, 0].at[numbers].get(mode="fill", fill_value=False)
        elif numbers.size > self.blocks.rows:
            counts = numbers < self.blocks.rows
        self._plan = _Plan(numbers, counts)
        self._skips = keep is not None

    def _as_rows(self, x: Array) -> Array:
        return jnp.broadcast_to(x, (*self._batch, x.shape[-1])).reshape(-1, x.shape[-1])

    def _flat(self, node: Any, by_row: bool) -> Array:
        if not by_row:
            return node.array if isinstance(node, Shared) else node.reshape(1, node.shape[-1])
        # The rows that share an array add up its gradient, so in float32.
        return self.blocks.arrange(
            self._as_rows(node if node.shape[:-1] == self._batch else widened(node))
        )

    def example(self, size: int) -> Any:
        """A block of one of `blocks.sizes`, to trace a function on."""
        pairs = zip(self._arrays, self._by_row, strict=True)
        numbers = self._plan.numbers[0, :size]
        return jax.tree.unflatten(
            self._tree, [self.blocks.take(x, numbers) if each else x for x, each in pairs]
        )

    def run(
        self, function: BlockFunction, total: bool, closure: Sequence[Array] = ()
    ) -> list[Array]:
        """The results of `function` for all rows, or their sums if `total`.

        It returns arrays of shape `(rows, width)`, which are 0 in the rows that do not count; or
        if `total`, any arrays that add up to the block's sums. It must close over no tracer.
        """
        tree = self._tree
        inputs = len(self._arrays)

        def on_block(block: Sequence[Array], counts: Array | None) -> list[Array]:
            mask = None if counts is None else counts[:, None]
            results = function(jax.tree.unflatten(tree, block[:inputs]), mask, list(block[inputs:]))
            return [x.sum() for x in results] if total else results

        by_row = (*self._by_row, *[False] * len(closure))
        arrays = self._arrays + [as_varying(x, self._row_axes) for x in closure]
        results = _Loop(on_block, self.blocks, by_row, self._skips, total)(arrays, self._plan)
        return [
            x.reshape(*((1,) * len(self._batch) if total else self._batch), -1) for x in results
        ]


@dataclass(frozen=True)
class _Loop:
    """The loop over blocks, and its derivatives. Arrays that are not `by_row` go in whole."""

    on_block: Callable[[Sequence[Array], Array | None], list[Array]]
    blocks: Blocks
    by_row: tuple[bool, ...]
    skips: bool
    total: bool

    def __call__(self, arrays: list[Array], plan: _Plan) -> list[Array]:
        function = jax.custom_jvp(self._values)
        function.defjvp(self._jvp, symbolic_zeros=True)
        return function(arrays, plan)

    def _take(self, arrays: Mapping[int, Array], rows: _Plan) -> dict[int, Array]:
        return {
            k: self.blocks.take(x, rows.numbers) if self.by_row[k] else x for k, x in arrays.items()
        }

    def _of_block(
        self, arrays: list[Array], rows: _Plan, moving: Iterable[int]
    ) -> tuple[_OfMoving, _ByPlace]:
        """The block's results as a function of its part of the arrays `moving`, and that part."""
        block = self._take(dict(enumerate(arrays)), rows)

        def function(moved: _ByPlace) -> list[Array]:
            return self.on_block(list((block | moved).values()), rows.counts)

        return function, {k: block[k] for k in moving}

    def _scan(
        self, step: Callable[[State, _Plan], tuple[State, list[Array]]], state: State, plan: _Plan
    ) -> tuple[State, list[Array]]:
        """Scans `step` over the blocks, each at the size that it needs, and joins its results."""

        def at_size(size: int, state: State, rows: _Plan) -> tuple[State, list[Array]]:
            def padded(x: Array) -> Array:
                whole = jnp.broadcast_to(x, (size, x.shape[-1]))
                return jnp.pad(whole, [(0, self.blocks.size - size), (0, 0)])

            state, results = step(state, jax.tree.map(lambda x: x[:size], rows))
            return state, results if self.total else list(map(padded, results))

        branches = [jax.jit(partial(at_size, size)) for size in self.blocks.sizes]

        def skip(state: State, rows: _Plan) -> tuple[State, list[Array]]:
            types = jax.make_jaxpr(lambda: branches[0](state, rows)[1])().out_avals
            return state, [
                as_varying(jnp.zeros(x.shape, x.dtype), x.manual_axis_type.varying) for x in types
            ]

        @partial(jax.checkpoint, prevent_cse=False)
        def body(state: State, rows: _Plan) -> tuple[State, list[Array]]:
            if not self.skips or rows.counts is None:
                return branches[0](state, rows)
            sizes = jnp.asarray((0, *self.blocks.sizes[:-1]), jnp.int32)
            too_small = sizes < rows.counts.sum(dtype=jnp.int32)
            return lax.switch(too_small.sum(), [skip, *branches], state, rows)

        state, stacked = lax.scan(body, state, plan)
        return state, [
            x.sum() if self.total else self.blocks.joined(x, plan.numbers) for x in stacked
        ]

    def _values(self, arrays: list[Array], plan: _Plan) -> list[Array]:
        return self._scan(
            lambda _, rows: (None, self._of_block(arrays, rows, ())[0]({})), None, plan
        )[1]

    def _added(
        self, totals: dict[int, Array], parts: dict[int, Array], rows: _Plan
    ) -> dict[int, Array]:
        """Gradients, with one more block's."""

        def add(k: int) -> Array:
            if self.by_row[k]:
                return self.blocks.put(totals[k], rows.numbers, parts[k])
            return parts[k] if self.blocks.count == 1 else totals[k] + parts[k]

        return {k: add(k) for k in totals}

    def _jvp(self, primals: Any, tangents: Any) -> tuple[list[Array], list[Any]]:
        arrays = list(primals[0])
        plan = primals[1]
        changes = {k: t for k, t in enumerate(tangents[0]) if not isinstance(t, SymbolicZero)}
        for k in changes:
            if not self.by_row[k]:  # Its gradient adds up over the blocks, so in float32.
                arrays[k] = widened(arrays[k])
                changes[k] = widened(changes[k])
        if self.total:
            values, gradients = self._sums_and_gradients(arrays, plan, tuple(changes))
            return values, [
                functools.reduce(
                    jnp.add, (_inner_product(value, each[k], changes[k]) for k in changes)
                )
                for value, each in zip(values, gradients, strict=True)
            ]
        values = self(arrays, plan)
        floats = tuple(i for i, x in enumerate(values) if jnp.issubdtype(x.dtype, jnp.floating))
        push, pull = self._jacobian(tuple(changes), floats)
        found = iter(linear(push, pull, (plan, arrays), list(changes.values())))
        return values, [
            next(found) if i in floats else zero_from_primal(x, symbolic_zeros=True)
            for i, x in enumerate(values)
        ]

    def _sums_and_gradients(
        self, arrays: list[Array], plan: _Plan, moving: tuple[int, ...]
    ) -> tuple[list[Array], list[dict[int, Array]]]:
        def step(gradients: Any, rows: _Plan) -> tuple[Any, list[Array]]:
            function, moved = self._of_block(arrays, rows, moving)
            sums, push = jax.linearize(function, moved)

            # Transposing each sum by itself lets JAX drop the gradients that nobody reads.
            def gradient(n: int) -> dict[int, Array]:
                return jax.linear_transpose(lambda t: push(t)[n], moved)(jnp.ones_like(sums[n]))[0]

            return [self._added(x, gradient(n), rows) for n, x in enumerate(gradients)], sums

        sums = jax.eval_shape(self._of_block(arrays, jax.tree.map(lambda x: x[0], plan), ())[0], {})
        gradients, sums = self._scan(
            step, [{k: jnp.zeros_like(arrays[k]) for k in moving} for _ in sums], plan
        )
        return sums, gradients

    def _jacobian(self, moving: tuple[int, ...], places: tuple[int, ...]) -> tuple[Map, Map]:
        """The Jacobian of the per-row results at `places`, and its transpose.

        JAX could transpose the first, but would then store the weights for each block, and add
        a gradient of zeros for each one that is skipped.
        """

        def of_block(
            arrays: list[Array], rows: _Plan, moving: Iterable[int], places: Iterable[int]
        ) -> tuple[_OfMoving, _ByPlace]:
            function, moved = self._of_block(arrays, rows, moving)

            def wanted(moved: _ByPlace) -> list[Array]:
                results = function(moved)
                size = len(rows.numbers)
                return [jnp.broadcast_to(results[i], (size, results[i].shape[-1])) for i in places]

            return wanted, moved

        def push(fixed: tuple[_Plan, list[Array]], tangents: Changes) -> list[Array]:
            plan, arrays = fixed
            given = {k: x for k, x in zip(moving, tangents, strict=True) if x is not None}

            def step(_: None, rows: _Plan) -> tuple[None, list[Array]]:
                function, moved = of_block(arrays, rows, given, places)
                return None, jax.jvp(function, (moved,), (self._take(given, rows),))[1]

            return self._scan(step, None, plan)[1]

        def pull(fixed: tuple[_Plan, list[Array]], cotangents: Changes) -> list[Array]:
            plan, arrays = fixed
            pairs = zip(places, cotangents, strict=True)
            read = {i: self.blocks.arrange(x) for i, x in pairs if x is not None}

            def step(gradients: _ByPlace, rows: _Plan) -> tuple[_ByPlace, list[Array]]:
                _, transposed = jax.vjp(*of_block(arrays, rows, moving, read))
                (parts,) = transposed([self.blocks.take(x, rows.numbers) for x in read.values()])
                return self._added(gradients, parts, rows), []

            zeros = {k: jnp.zeros_like(arrays[k]) for k in moving}
            return list(self._scan(step, zeros, plan)[0].values())

        return push, pull


def _inner_product(value: Array, gradient: Array, change: Array) -> Array:
    local = jnp.sum(gradient.astype(value.dtype) * change.astype(value.dtype))
    split_classes = tuple(sorted(varying_axes(local) - varying_axes(value)))
    return lax.psum(local, split_classes) if split_classes else local
