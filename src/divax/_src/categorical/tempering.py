"""Raises a categorical form to the power 1/T."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from divax._src.autodiff.poison import poison
from divax._src.backends.backend import Backend
from divax._src.categorical.base import Categorical
from divax._src.categorical.logits import LogitRows
from divax._src.categorical.side import Encoding, Rows, Side
from divax._src.categorical.tangents import differentiable_view
from divax._src.core.class_axis import ClassAxis
from divax._src.core.form import Form, Numbers, real_array
from divax._src.core.layout import Layout, Shape
from divax._src.core.problems import Problem


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _TemperedRows(Encoding):
    """`rows` to the power `1 / temperature`."""

    rows: Rows
    temperature: Array

    def decoded(self, keep: Array | None, backend: Backend) -> LogitRows:
        """The same distribution as logits, with their rounding errors."""
        (side,) = differentiable_view((self.rows,), keep, backend.axis, backend.dtype).sides
        exact = Side(lax.stop_gradient(side.rows), side.axis, side.dtype).log_weight_words
        lost = (exact.hi - lax.stop_gradient(side.log_weight)) + exact.lo
        logits = poison(jnp.where(side.support, side.log_weight, -jnp.inf), side.valid)
        return LogitRows(logits, self.temperature, low=lost / lax.stop_gradient(self.temperature))

    def problems(self, axis: ClassAxis, dtype: np.dtype) -> Iterator[Problem]:
        return self.rows.problems(axis, dtype)


class _Tempered(Categorical):
    form: Categorical
    temperature: Array
    event_ranks = {"form": 0, "temperature": 0}
    nested = ("form",)

    @property
    def classes(self) -> int | None:  # type: ignore[override]
        return self.form.classes

    @property
    def classes_last(self) -> bool:  # type: ignore[override]
        return self.form.classes_last

    @property
    def tolerates_masked_rows(self) -> bool:  # type: ignore[override]
        return self.form.tolerates_masked_rows

    @property
    def shape(self) -> Shape:
        return self.form.shape

    @property
    def arrays(self) -> tuple[Array, ...]:
        return self.form.arrays

    def rows(self, layout: Layout) -> _TemperedRows:
        temperature = layout.per_row(self.temperature.astype(layout.dtype), "temperature")
        return _TemperedRows(cast(Rows, self.form.rows(layout)), temperature)

    def problems(self, name: str, layout: Layout) -> Iterator[Problem]:
        return self.form.problems(name, layout)


def tempered(form: Form, temperature: Numbers, name: str) -> Form:
    """`form` with its log-probabilities divided by `temperature`."""
    if isinstance(temperature, int | float) and temperature == 1:
        return form
    extra = real_array(temperature, "temperature")
    if isinstance(form, Categorical) and not (form.is_binary or form.lists_classes):
        if "temperature" in form.options:
            return form.with_option("temperature", _times_own(extra, form, name))
        if form.has_class_axis:
            return _Tempered(form=form, temperature=extra)
        if form.is_hard:
            return form
    raise TypeError(
        f"{name} as {type(form).__name__} cannot be given a temperature. Give it as Logits, or "
        "pass no temperature here."
    )


def _times_own(extra: Array, form: Form, name: str) -> Array:
    """The product of a temperature and the form's own."""
    if form.given("temperature") is None:
        return extra
    own = real_array(vars(form)["temperature"], "temperature")
    if own.ndim and extra.ndim and own.ndim != extra.ndim:
        raise ValueError(
            f"temperature has shape {extra.shape}, and {name}'s own has {own.shape}. "
            "Give both the same rank, or make one a scalar."
        )
    return own.astype(float) * extra.astype(float)
