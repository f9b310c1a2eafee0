"""All-pairs tables, against scipy and nested vmap."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from scipy.spatial.distance import cdist

import divax as dx
from benchmarks.race import Entrant, Row, jax_entrant, race
from tests import oracle


def _textbook_kl(p: jax.Array, q: jax.Array) -> jax.Array:
    return jnp.sum(p * (jnp.log(p) - jnp.log(q)))


def race_pairwise(seconds: float) -> Iterator[Row]:
    """1000 × 1000 × 256, where row i of Q is a near-duplicate of row i of P."""
    rng = np.random.default_rng(0)
    p = rng.dirichlet(np.ones(256), 1000)
    q = p * np.exp(1e-3 * rng.standard_normal(p.shape))
    p = np.float32(p)
    q = np.float32(q / q.sum(-1, keepdims=True))
    inputs = (jnp.asarray(p), jnp.asarray(q))
    exact = oracle.pair(p[:8, None], q[None])
    nested = jax.vmap(jax.vmap(_textbook_kl, (None, 0)), (0, None))
    rel_entr = jax.vmap(
        jax.vmap(lambda *x: jax.scipy.special.rel_entr(*x).sum(), (None, 0)), (0, None)
    )
    peers = {
        "kl_divergence": {
            "nested vmap": jax_entrant(nested, *inputs),
            "nested vmap of rel_entr": jax_entrant(rel_entr, *inputs),
        },
        "js_distance": {"scipy cdist": Entrant(lambda: cdist(p, q, "jensenshannon"))},
    }
    for name, others in peers.items():
        ours = jax_entrant(functools.partial(dx.pairwise, getattr(dx, name)), *inputs)
        expected = getattr(oracle, name)(*exact)
        yield from race(
            f"pairwise {name}, 1000 × 1000 × 256",
            {"divax": ours} | others,
            seconds,
            lambda table, expected=expected: oracle.relative_error(table[:8], expected),
        )
