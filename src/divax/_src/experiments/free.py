"""Unconstrained parameters for a Q that is free to be any distribution of its kind."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from optax import Params

from divax._src.categorical.base import Categorical
from divax._src.categorical.labels import Labels
from divax._src.categorical.logits import Logits
from divax._src.categorical.top_k.form import TopK
from divax._src.core.form import Form, working_dtype
from divax._src.experiments.geometry import log_probs
from divax._src.families.base import Family
from divax._src.families.bernoulli import Bernoulli
from divax._src.measures.kl import kl_divergence


def _parts(form: Form) -> dict[str, Form]:
    return {name: x for name, x in vars(form).items() if isinstance(x, Form)}


def to_parameters(form: Form) -> Params:
    """The numbers that stand for `form`: logits, or a family's `to_real`. No two rows share any."""
    if parts := _parts(form):
        return {name: to_parameters(part) for name, part in parts.items()}
    if isinstance(form, Categorical):
        logits = log_probs(form)
        return logits[..., 1] - logits[..., 0] if isinstance(form, Bernoulli) else logits
    if not isinstance(form, Family):
        raise TypeError(
            f"A {type(form).__name__} has no free parameters. Pass model=, a function from your "
            "own parameters to Q, and their first values as init=."
        )
    dtype = working_dtype(*form.parameters.values())
    batch = form.batch_shape

    def whole(name: str, x: Array) -> Array:
        return jnp.broadcast_to(x, batch + x.shape[x.ndim - form.event_ranks[name] :]).astype(dtype)

    return form.with_fields({n: whole(n, x) for n, x in form.parameters.items()}).to_real()


def from_parameters(like: Form, parameters: Params) -> Form:
    """The inverse of `to_parameters`, which reads only the kind of `like`."""
    if parts := _parts(like):
        return like.with_fields({n: from_parameters(x, parameters[n]) for n, x in parts.items()})
    if isinstance(like, Categorical):
        return Bernoulli(logits=parameters) if isinstance(like, Bernoulli) else Logits(parameters)
    assert isinstance(like, Family)
    return like.from_real(parameters)


@dataclass(frozen=True)
class FreeModel:
    """The model of a free Q. Two are equal if their forms have one structure, so `jit` caches."""

    structure: Any

    def __call__(self, parameters: Params) -> Form:
        return from_parameters(
            self.structure.unflatten([0] * self.structure.num_leaves), parameters
        )


def has_units(form: Form) -> bool:
    """Whether any of a free Q's parameters is a family's, and so can be on any scale."""
    parts = _parts(form).values()
    return any(map(has_units, parts)) if parts else not isinstance(form, Categorical)


def is_whole(form: Form) -> bool:
    """Whether `form` gives the probability of every outcome by itself."""
    return all(map(is_whole, _parts(form).values())) and not isinstance(form, Labels | TopK)


def default_start(p: Form) -> Form:
    """The uniform or the standard distribution of P's kind.

    Where either KL between that and P is infinite, it is P with its last parameter e times larger.
    """
    if parts := _parts(p):
        return p.with_fields({name: default_start(part) for name, part in parts.items()})
    if isinstance(p, Labels | TopK):
        if p.classes is None:
            raise ValueError(f"{type(p).__name__} does not say how many classes Q has. Pass init=.")
        dtype = working_dtype(*jax.tree.leaves(p))
        return default_start(Logits(jnp.zeros((*p.batch_shape, p.classes), dtype)))
    own = to_parameters(p)
    # XLA would otherwise take seconds to normalise a large vocabulary's zeros as it compiles.
    zeros = lax.optimization_barrier(jax.tree.map(jnp.zeros_like, own))
    if isinstance(p, Categorical):
        return from_parameters(p, zeros)
    # No gradient leads out of an infinite KL, as from a uniform or a distant Gumbel distribution.
    there, back = (
        from_parameters(p, jax.tree.map(lambda *x: jnp.stack(x), *pair))
        for pair in ((own, zeros), (zeros, own))
    )
    in_reach = jnp.isfinite(kl_divergence(there, back)).all(0)
    *_, spread = own
    wider = own | {spread: own[spread] + 1}

    def chosen(x: Array) -> Array:
        return jnp.where(jnp.expand_dims(in_reach, range(in_reach.ndim, x.ndim)), 0, x)

    return from_parameters(p, jax.tree.map(chosen, wider))
