"""The table of a measure between every row of one stack and every row of another."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from divax.distributions.categorical import Counts, Logits, Probabilities, as_form
from divax.distributions.form import Form, Numbers, working_dtype
from divax.distributions.pairing import log_probabilities
from divax.distributions.problems import is_concrete
from divax.evaluation.estimates import ESTIMATES, Estimate
from divax.measures.definition import Distribution

_Measure = Callable[..., Array]
_BLOCK_ELEMENTS = 2**20
_REPAIR_ELEMENTS = 2**17


def pairwise(
    measure: _Measure, ps: Distribution, qs: Distribution | None = None, **keywords: Numbers
) -> Array:
    """The table whose entry (i, j) is `measure(ps[i], qs[j])`.

    Memory is the table plus a block, in the gradient too. Cross-entropy, KL, JS and Hellinger
    take a fast route, and compute again only the entries that it would get wrong.

    Args:
        measure: Any function of P and Q whose batch axes broadcast.
        ps: N distributions, in any form.
        qs: M distributions; `ps` by default.
        **keywords: Numbers for `measure`, such as `base` or `alpha`.

    Returns:
        Shape `(N, M)`.

    Examples:
        >>> print(dx.pairwise(dx.kl_divergence, [[0.5, 0.5], [1.0, 0.0]], base=2))
        [[ 0. inf]
         [ 1.  0.]]
    """
    p = as_form(ps, "ps")
    q = p if qs is None else as_form(qs, "qs")
    for name, form in (("ps", p), ("qs", q)):
        if len(form.batch_shape) != 1:
            raise ValueError(
                f"{name} has rows of shape {form.batch_shape}, but must be one stack, such as "
                "(N, classes). Reshape it, or use jax.vmap for several tables."
            )
    for name, value in keywords.items():
        if name in ("axis", "mask") or isinstance(value, str):
            raise TypeError(
                f"pairwise does not take {name}=. It takes only numbers such as base and alpha: "
                "put the classes last, and mask or reduce the table yourself."
            )
    table, any_nan = _table(measure, p, q, keywords)
    if is_concrete(any_nan) and any_nan:
        # The measure itself explains invalid values; each side's rows keep their numbers.
        rows, columns = (form.row_reader(form.batch_shape) for form in (p, q))
        for i, j in ((jnp.arange(len(table)), 0), (0, jnp.arange(table.shape[1]))):
            measure(_plain(rows(jnp.asarray(i))), _plain(columns(jnp.asarray(j))), **keywords)
    return table


def _plain(form: Form) -> Any:
    return form.x if isinstance(form, Probabilities) else form


def _replicated(x: Array) -> Array:
    """Every row meets every other, so no explicit split of the rows could stay."""
    sharding = jax.typeof(x).sharding
    return jax.reshard(x, sharding.update(spec=PartitionSpec())) if any(sharding.spec) else x


@functools.partial(jax.jit, static_argnums=0)
def _table(measure: _Measure, p: Form, q: Form, keywords: dict[str, Any]) -> tuple[Array, Array]:
    p, q = jax.tree.map(_replicated, (p, q))
    exact = functools.partial(_exact, measure)
    result = jax.eval_shape(exact, p, q, keywords)  # Also checks that the arguments fit.
    dense = all(isinstance(form, Probabilities | Logits | Counts) for form in (p, q))
    if result.size and dense and measure in ESTIMATES and set(keywords) <= {"base"}:
        fast = jax.custom_jvp(functools.partial(_repaired, measure, ESTIMATES[measure]))
        fast.defjvp(lambda primals, tangents: jax.jvp(exact, primals, tangents))
        table = fast(p, q, keywords)
    else:
        table = exact(p, q, keywords)
    return table, jnp.isnan(table).any()


def _width(*forms: Form) -> int:
    """About how many numbers a pair of rows involves."""
    sizes = [x.size // max(1, form.batch_shape[0]) for form in forms for x in jax.tree.leaves(form)]
    return max(1, *sizes)


def _entries(measure: _Measure, p: Form, q: Form, keywords: dict[str, Any]) -> Callable[..., Array]:
    rows, columns = p.row_reader(p.batch_shape), q.row_reader(q.batch_shape)
    return lambda i, j: measure(_plain(rows(i)), _plain(columns(j)), **keywords)


def _exact(measure: _Measure, p: Form, q: Form, keywords: dict[str, Any]) -> Array:
    """Every entry by the measure itself, a tile at a time."""
    (n,), (m,), entries = p.batch_shape, q.batch_shape, _entries(measure, p, q, keywords)
    pairs = max(1, _BLOCK_ELEMENTS // _width(p, q))
    if n * m <= pairs:
        return entries(jnp.arange(n)[:, None], jnp.arange(m)[None])
    height = min(n, max(math.isqrt(pairs), pairs // m))
    width = min(m, pairs // height)
    down, across = math.ceil(n / height), math.ceil(m / width)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def tile(number: Array) -> Array:
        i = jnp.minimum(number // across * height + jnp.arange(height), n - 1)
        j = jnp.minimum(number % across * width + jnp.arange(width), m - 1)
        return entries(i[:, None], j[None])

    tiles = lax.map(tile, jnp.arange(down * across)).reshape(down, across, height, width)
    return tiles.transpose(0, 2, 1, 3).reshape(down * height, across * width)[:n, :m]


def _repaired(
    measure: _Measure, estimate: Estimate, p: Any, q: Any, keywords: dict[str, Any]
) -> Array:
    """The estimated table, with each doubtful entry replaced by the measure's own."""
    log_p, log_q = log_probabilities(p), log_probabilities(q)
    dtype = working_dtype(log_p, log_q)
    table, scale = estimate.table(log_p.astype(dtype), log_q.astype(dtype))
    # Rounding is a few units of the cancelling terms, and the contract allows 1e-4 in float32.
    doubtful = table <= 0.02 * estimate.power * scale
    table = jnp.maximum(table, 0)
    if keywords.get("base") is not None:
        table /= jnp.log(jnp.where(keywords["base"] > 1, keywords["base"], jnp.nan).astype(dtype))
    table = table if estimate.power == 1 else jnp.sqrt(table)

    entries, (n, m) = _entries(measure, p, q, keywords), table.shape
    size = min(n * m, max(1, _REPAIR_ELEMENTS // log_p.shape[-1]))
    ends = jnp.cumsum(doubtful.sum(-1, dtype=jnp.int32))

    def repair(step: Array, table: Array) -> Array:
        # The k-th doubtful entry: its row from the running count, then its place in that row.
        k = jnp.minimum(step * size + jnp.arange(size, dtype=jnp.int32), ends[-1] - 1)
        i = jnp.searchsorted(ends, k, side="right")
        from_end = lax.cumsum(doubtful[i].astype(jnp.int32), axis=1, reverse=True)
        j = jnp.sum(from_end >= (ends[i] - k)[:, None], axis=-1, dtype=jnp.int32) - 1
        return table.at[i, j].set(entries(i, j))

    return lax.fori_loop(0, (ends[-1] + size - 1) // size, repair, table)
