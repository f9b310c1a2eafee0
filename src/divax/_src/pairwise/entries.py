"""Entries of an all-pairs table, computed by the measure itself: all of them, or a chosen few."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from divax._src.autodiff.linear import saturating
from divax._src.backends.operation import fused
from divax._src.categorical.weights import Counts, Probabilities
from divax._src.core.form import Form
from divax._src.core.precision import widened
from divax._src.pairwise.shortcuts import Shortcut, gradients_of, tangent_of

Tree = TypeVar("Tree")
# P, Q and the keywords.
Stacks = tuple[Form, Form, dict[str, Any]]
# Takes the stacks, and row and column numbers that broadcast; returns those entries.
Entries = Callable[[Stacks, Array, Array], Array]

_TILE_ELEMENTS = 2**20
_REPAIR_ELEMENTS = 2**17
_GROUP = 64


def plain(form: Form) -> Any:
    """A form as the user gave it."""
    return form.x if isinstance(form, Probabilities) else form


def entries_of(measure: Callable[..., Array], stacks: Stacks, i: Array, j: Array) -> Array:
    """`measure` of these rows of P and of Q."""
    p, q, keywords = stacks
    rows = p.row_reader(p.batch_shape)
    columns = q.row_reader(q.batch_shape)
    return measure(plain(rows(i)), plain(columns(j)), **keywords)


def widened_forms(tree: Tree) -> Tree:
    """16-bit floats as float32, so that the many parts of a gradient add up in float32."""

    def widen_form(node: Any) -> Any:
        weights = isinstance(node, Probabilities | Counts)
        return jax.tree.map(lambda x: widened(saturating(x) if weights else x), node)

    return jax.tree.map(widen_form, tree, is_leaf=lambda node: isinstance(node, Form))


def _row_size(forms: Iterable[Form]) -> int:
    """About how many numbers a pair of rows involves."""
    sizes = [x.size // max(1, form.batch_shape[0]) for form in forms for x in jax.tree.leaves(form)]
    return max(1, *sizes)


def first_tile(stacks: Stacks) -> tuple[Array, Array]:
    """The row numbers, as a column, and the column numbers, as a row, of the table's first tile."""
    (height,) = stacks[0].batch_shape
    (width,) = stacks[1].batch_shape
    pairs = max(1, _TILE_ELEMENTS // _row_size(stacks[:2]))
    if height * width > pairs:
        height = min(height, max(math.isqrt(pairs), pairs // width))
        width = min(width, pairs // height)
    return jnp.arange(height, dtype=jnp.int32)[:, None], jnp.arange(width, dtype=jnp.int32)[None]


def in_tiles(entries: Entries, stacks: Stacks) -> Array:
    """Every entry, a tile at a time."""
    (n,) = stacks[0].batch_shape
    (m,) = stacks[1].batch_shape
    i, j = first_tile(stacks)
    height = i.size
    width = j.size
    if (height, width) == (n, m):
        return entries(stacks, i, j)
    down = math.ceil(n / height)
    across = math.ceil(m / width)
    wide = widened_forms(stacks)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def tile(number: Array) -> Array:
        given = jax.tree.map(lambda x, like: x if x is like else x.astype(like.dtype), wide, stacks)
        rows = jnp.minimum(number // across * height + i, n - 1)
        return entries(given, rows, jnp.minimum(number % across * width + j, m - 1))

    tiles = lax.map(tile, jnp.arange(down * across, dtype=jnp.int32))
    tiles = tiles.reshape(down, across, height, width).transpose(0, 2, 1, 3)
    return tiles.reshape(down * height, across * width)[:n, :m]


def _over_chosen(
    chosen: Array, size: int, step: Callable[[Tree, Array, Array, Array], Tree], start: Tree
) -> Tree:
    """Folds `step(state, i, j, is_new)` over the true entries, `size` of them at a time.

    The last step repeats the last entry, with `is_new` false, to fill its arrays.
    """
    # Usually no entry is chosen, and seeing that is much quicker than numbering them.
    (counts,) = fused(lambda x: [jnp.sum(x, -1, jnp.float32, keepdims=True)], chosen)
    fold = functools.partial(_fold, chosen, min(size, chosen.size), step)
    result: Tree = lax.cond(jnp.max(counts) > 0, fold, lambda state: state, start)
    return result


def _fold(
    chosen: Array, size: int, step: Callable[[Tree, Array, Array, Array], Tree], start: Tree
) -> Tree:
    padded = jnp.pad(chosen.astype(jnp.uint8), [(0, 0), (0, -chosen.shape[1] % _GROUP)])
    groups = padded.reshape(-1, _GROUP)
    groups_in_a_row = padded.shape[1] // _GROUP
    ends = jnp.cumsum(groups.sum(-1, dtype=jnp.uint8), dtype=jnp.int32)

    def body(number: Array, state: Tree) -> Tree:
        # The k-th entry: its group from the running count, then its place in that group.
        wanted = number * size + jnp.arange(size, dtype=jnp.int32)
        k = jnp.minimum(wanted, ends[-1] - 1)
        group = jnp.searchsorted(ends, k, side="right")
        from_end = lax.cumsum(groups[group].astype(jnp.int32), axis=1, reverse=True)
        place = jnp.sum(from_end >= (ends[group] - k)[:, None], axis=-1, dtype=jnp.int32) - 1
        i = group // groups_in_a_row
        j = group % groups_in_a_row * _GROUP + place
        return step(state, i, j, wanted == k)

    return lax.fori_loop(jnp.int32(0), (ends[-1] + size - 1) // size, body, start)


def repaired(entries: Entries, stacks: Stacks, table: Array, doubtful: Array) -> Array:
    """`table`, with the measure's own value and derivatives in each doubtful entry."""
    leaves, tree = jax.tree.flatten(stacks)
    size = max(1, _REPAIR_ELEMENTS // _row_size(stacks[:2]))

    def at(i: Array, j: Array, arrays: list[Array]) -> Array:
        return entries(jax.tree.unflatten(tree, arrays[2:]), i, j)

    def value(arrays: list[Array]) -> Array:
        def put(table: Array, i: Array, j: Array, _: Array) -> Array:
            return table.at[i, j].set(at(i, j, arrays))

        return _over_chosen(arrays[1], size, put, arrays[0])

    def gradients(arrays: list[Array], moving: Sequence[int], cotangent: Array) -> list[Array]:
        inputs = [position for position in moving if position > 0]

        def move(state: list[Array], i: Array, j: Array, is_new: Array) -> list[Array]:
            """Takes these entries' cotangents out of the table, and pulls them back exactly."""
            rest, *totals = state
            weights = jnp.where(is_new, rest[i, j], 0)
            parts = gradients_of(functools.partial(at, i, j), arrays, inputs, weights)
            # Subtracting, unlike setting to 0, comes after the read, so XLA needs no copy.
            return [rest.at[i, j].subtract(weights), *map(jnp.add, totals, parts)]

        # A step adds to the whole gradient, so it takes at least as many entries as that has rows.
        start = [cotangent, *(jnp.zeros_like(arrays[position]) for position in inputs)]
        rest, *totals = _over_chosen(arrays[1], max(size, *cotangent.shape), move, start)
        # Each entry's gradient saturates if it would overflow, and so does their sum.
        totals = [jnp.clip(x, jnp.finfo(x.dtype).min, jnp.finfo(x.dtype).max) for x in totals]
        return [rest] * (0 in moving) + totals

    def reference(arrays: list[Array]) -> Array:
        return jnp.where(
            arrays[1], in_tiles(entries, jax.tree.unflatten(tree, arrays[2:])), arrays[0]
        )

    shortcut = Shortcut(value, functools.partial(tangent_of, value), gradients, reference)
    return shortcut([table, doubtful, *leaves])
