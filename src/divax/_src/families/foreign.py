"""Samples and scores an object that no form stands for, whichever library's spelling it has."""

import inspect
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from divax._src.core.layout import Shape

Gradient = Literal["path", "score"] | None

# distrax has no flag for it, so these are its classes whose samplers are differentiable.
_DISTRAX_REPARAMETERIZED = {
    *("Beta", "Dirichlet", "Gamma", "Gumbel", "Laplace", "Logistic", "Normal", "Uniform"),
}


def _is_reparameterized(distribution: Any) -> bool:
    """False unless it is known: the score is then noisier, where a broken path would be wrong."""
    for flag in ("reparameterized", "has_rsample"):  # divax's, and numpyro's.
        if hasattr(distribution, flag):
            return bool(getattr(distribution, flag))
    if hasattr(distribution, "reparameterization_type"):  # TFP's.
        return "FULLY_REPARAMETERIZED" in repr(distribution.reparameterization_type)
    sampler = getattr(distribution, "_sample_n", None)
    if sampler is None or not _is_distrax(sampler) or not _is_distrax(distribution.sample):
        return False
    owner = sampler.__qualname__.partition(".")[0]
    if owner in ("Independent", "Transformed"):
        return _is_reparameterized(distribution.distribution)
    return owner in _DISTRAX_REPARAMETERIZED


def _is_distrax(method: Any) -> bool:
    return bool(getattr(method, "__module__", "").startswith("distrax."))


def _is_tfp(distribution: Any) -> bool:
    return type(distribution).__module__.startswith("tensorflow_probability.")


def _onto_support(distribution: Any) -> Any:
    """TFP's bijector from the real line onto the support, or `None` if it has none."""
    try:
        return distribution.experimental_default_event_space_bijector()
    except NotImplementedError:
        return None


class Foreign:
    """An object with `log_prob`, or a log-density function, with the methods of a form."""

    def __init__(self, distribution: Any, gradient: Gradient) -> None:
        self.distribution = distribution
        self.event_shape = getattr(distribution, "event_shape", None)
        self.reparameterized = _is_reparameterized(distribution) or gradient == "path"

    def log_prob(self, x: Any) -> Array:
        d = self.distribution
        value = jnp.asarray(d.log_prob(x) if hasattr(d, "log_prob") else d(x))
        # numpyro's formulas run on past their support, unless validation is on.
        if hasattr(d, "has_rsample") and hasattr(support := d.support, "event_dim"):
            value = jnp.where(support(x) | jnp.isnan(value), value, -jnp.inf)
        # So do TFP's. There, a number is off the support if no real number is mapped onto it.
        if _is_tfp(d) and d.event_shape == () and (bijector := _onto_support(d)) is not None:
            outside = jnp.isnan(bijector.inverse(lax.stop_gradient(x))) & ~jnp.isnan(x)
            value = jnp.where(outside, -jnp.inf, value)
        return value

    def sample(self, key: Array, shape: Shape) -> Any:
        if not hasattr(self.distribution, "sample"):
            kind = type(self.distribution).__name__
            raise TypeError(f"p is sampled, so {kind} needs a method sample(key, shape).")
        sample = self.distribution.sample
        if "seed" in inspect.signature(sample).parameters:  # distrax and TFP.
            return sample(seed=key, sample_shape=shape)
        return sample(key, shape)

    def sample_and_log_prob(self, key: Array, shape: Shape) -> tuple[Any, Array]:
        """Where it can, without inverting a bijector, which may be slow or have saturated."""
        d = self.distribution
        if not self.reparameterized:
            x = lax.stop_gradient(self.sample(key, shape))
            return x, jax.vmap(self.log_prob)(x)
        if _is_tfp(d):
            return d.experimental_sample_and_log_prob(shape, seed=key)
        if all(_is_distrax(getattr(d, name, None)) for name in ("log_prob", "sample_and_log_prob")):
            return d.sample_and_log_prob(seed=key, sample_shape=shape)
        x = self.sample(key, shape)
        return x, jax.vmap(self.log_prob)(x)
