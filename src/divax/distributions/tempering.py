"""Raises any categorical form to the power 1/T."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from divax.distributions.categorical import Counts, Labels, Logits, Probabilities
from divax.distributions.form import Form, Numbers, real_array
from divax.distributions.layout import Layout, with_rank
from divax.distributions.linear import LinearLogits
from divax.distributions.pairing import layout_of, log_probabilities
from divax.distributions.problems import raise_first
from divax.kernels import double_word as dw
from divax.kernels.class_axis import ClassAxis
from divax.kernels.rows import LogitRows
from divax.kernels.views import Side


@dataclass(frozen=True, eq=False)
class _Logarithms(Logits):
    """The logits `x + low`."""

    low: Any = None

    def rows(self, layout: Layout) -> LogitRows:
        rows, low = super().rows(layout), layout.per_class(self.low).astype(layout.dtype)
        return replace(
            rows, low=low if rows.option is None else low / lax.stop_gradient(rows.option)
        )


@jax.jit
def _logarithms(form: Probabilities | Counts) -> tuple[Array, Array]:
    """The log-probabilities, and what rounding took off each, up to a constant in each row."""
    layout, logits = layout_of({"the distribution": form}, axis=-1), log_probabilities(form)
    held, rows = lax.stop_gradient((logits, form.rows(layout)))
    side = Side(rows, ClassAxis(layout.classes), layout.dtype)
    low = dw.subtract(side.relative.log, dw.two_sum(held, -side.axis.max(held))).hi
    return logits, jnp.where(side.support, low, 0)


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
        logits, low = _logarithms(replace(form, x=jnp.moveaxis(form.x, axis, -1)))
        low = jnp.moveaxis(low, -1, axis)
        return _Logarithms(jnp.moveaxis(logits, -1, axis), temperature, low=low)
    raise TypeError(
        f"{name} as {type(form).__name__} cannot be given a temperature. Build it from logits "
        "at that temperature, give the other side the same, and leave temperature=1 here."
    )
