"""Raises any categorical form to the power 1/T."""

from dataclasses import replace

import jax.numpy as jnp

from divax.distributions.categorical import Counts, Labels, Logits, Probabilities
from divax.distributions.form import Form, Numbers, real_array
from divax.distributions.layout import with_rank
from divax.distributions.linear import LinearLogits
from divax.distributions.pairing import layout_of, log_probabilities
from divax.distributions.problems import raise_first


def tempered(form: Form, temperature: Numbers, name: str, axis: int) -> Form:
    """`form` with its log-probabilities divided by `temperature`."""
    if isinstance(temperature, int | float) and temperature == 1:
        return form
    if isinstance(form, Logits | LinearLogits):
        own, extra = form.option("temperature"), real_array(temperature, "temperature")
        if own is not None:
            rank = max(own.ndim, extra.ndim)
            extra = with_rank(own, rank).astype(float) * with_rank(extra, rank).astype(float)
        return replace(form, temperature=extra)
    if isinstance(form, Labels) and form.option("smoothing") is None:
        return form
    if isinstance(form, Probabilities | Counts):
        axis = axis if form.x.ndim > 1 else -1
        raise_first(form.problems(name, layout_of({name: form}, axis)))
        logits = log_probabilities(replace(form, x=jnp.moveaxis(form.x, axis, -1)))
        return Logits(jnp.moveaxis(logits, -1, axis), temperature)
    raise TypeError(
        f"{name} as {type(form).__name__} cannot be given a temperature. Build it from logits "
        "at that temperature, give the other side the same, and leave temperature=1 here."
    )
