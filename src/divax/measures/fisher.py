"""Products with the Fisher information matrix."""

from collections.abc import Callable
from typing import Literal, TypeVar

import jax
from jax import Array

from divax.distributions.categorical import as_form
from divax.distributions.form import Numbers
from divax.measures.definition import Distribution
from divax.measures.shannon import kl_divergence

Params = TypeVar("Params")


def fisher_vector_product(
    distribution_fn: Callable[[Params], Distribution],
    params: Params,
    vector: Params,
    *,
    axis: int = -1,
    mask: Numbers | None = None,
    reduction: Literal["mean", "sum"] = "mean",
) -> Params:
    """F v, where F is the Hessian in θ of KL(P‖Q(θ)) at P = Q(`params`). F is never built.

    Args:
        distribution_fn: A function from parameters to a distribution in any form.
        params: A pytree of arrays.
        vector: A pytree like `params`.
        axis: The class axis.
        mask: The rows to keep.
        reduction: Whether F is the `"mean"` over the kept rows, as in TRPO, or the `"sum"`.

    Returns:
        A pytree like `params`.

    Examples:
        >>> product = dx.fisher_vector_product(dx.Logits, jnp.zeros(2), jnp.array([1.0, 0.0]))
        >>> print(product)
        [ 0.25 -0.25]
    """
    if reduction not in ("mean", "sum"):
        raise ValueError(f"reduction must be 'mean' or 'sum', not {reduction!r}.")
    p = as_form(distribution_fn(params), "the distribution")

    def kl(params: Params) -> Array:
        return kl_divergence(p, distribution_fn(params), axis=axis, mask=mask, reduction=reduction)

    return jax.jvp(jax.grad(kl), (params,), (vector,))[1]
