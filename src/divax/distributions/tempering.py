"""Raises any categorical form to the power 1/T."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from jax import Array

from divax.distributions.categorical import Categorical, Counts, Labels, Logits, Probabilities
from divax.distributions.form import Form, Numbers, real_array
from divax.distributions.layout import Layout, Shape, with_rank
from divax.distributions.linear import LinearLogits
from divax.distributions.problems import Problem
from divax.kernels.tempered import TemperedRows


@dataclass(frozen=True, eq=False)
class _Tempered(Categorical):
    weights: Probabilities | Counts
    temperature: Array

    def __post_init__(self) -> None:
        self._convert()

    @property
    def shape(self) -> Shape:
        return self.weights.shape

    @property
    def arrays(self) -> tuple[Array, ...]:
        return self.weights.arrays

    def rows(self, layout: Layout) -> TemperedRows:
        temperature = layout.per_row(self.temperature.astype(layout.dtype), "temperature")
        return TemperedRows(self.weights.rows(layout), temperature)

    def problems(self, name: str, layout: Layout) -> Iterator[Problem]:
        return self.weights.problems(name, layout)


def tempered(form: Form, temperature: Numbers, name: str) -> Form:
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
        return _Tempered(form, real_array(temperature, "temperature"))
    raise TypeError(
        f"{name} as {type(form).__name__} cannot be given a temperature. Build it from logits "
        "at that temperature, give the other side the same, and pass no temperature here."
    )
