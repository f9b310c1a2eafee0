"""Unconstrained parameters for a Q that is free to be any distribution of its kind."""

from typing import Any

import jax.numpy as jnp

from divax.distributions.categorical import Categorical, Labels, Logits
from divax.distributions.form import Form, Problem
from divax.distributions.pairing import layout_of, log_probabilities
from divax.measures.evaluate import raise_first


def default_start(p: Form) -> Form:
    """The uniform distribution over P's classes."""
    assert isinstance(p, Categorical)
    if isinstance(p, Labels) and p.classes is None:
        raise ValueError("Labels do not say how many classes Q has. Pass classes= or init=.")
    layout = layout_of({"p": p}, axis=-1)
    return Logits(jnp.zeros(layout.classes, layout.dtype))


def to_parameters(start: Form) -> Any:
    """The parameters that stand for `start`."""
    assert isinstance(start, Categorical)
    logits = log_probabilities(start)
    message = "init gives a class no mass, which no step can change. Give each class a little."
    raise_first([Problem(jnp.any(logits == -jnp.inf, axis=-1, keepdims=True), message)])
    return logits


def from_parameters(kind: type[Form], parameters: Any) -> Form:
    """The Q that these parameters stand for."""
    return Logits(parameters)
