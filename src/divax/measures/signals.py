"""Divergences between non-negative arrays as they are, such as power spectra."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from divax.distributions.categorical import is_negative
from divax.distributions.form import Numbers, real_array
from divax.distributions.layout import with_rank
from divax.distributions.parametric import Parametric
from divax.distributions.problems import Problem
from divax.kernels.class_axis import AxisName
from divax.kernels.double_word import is_nonzero
from divax.kernels.series import exp_excess, kl_terms, log_quotient
from divax.measures.definition import Measure, Options, Reduction
from divax.measures.evaluate import evaluate


@dataclass(frozen=True, eq=False)
class _Signal(Parametric):
    power: Any
    event_ranks: ClassVar = {"power": 1}

    def __post_init__(self) -> None:
        self._convert("power")

    def invalid(self, name: str) -> Iterator[Problem]:
        yield Problem(
            (is_negative(self.power) | (self.power == jnp.inf)).any(-1),
            f"{name} has negative or infinite entries. Pass power, not decibels or a waveform.",
        )


def _log_ratio(x: Array, y: Array) -> tuple[Array, Array, Array]:
    """Where each side sounds, and `log(x/y)` where both do."""
    in_x, in_y = is_nonzero(x), is_nonzero(y)
    ratio = log_quotient(jnp.where(in_x & in_y, x, 1), jnp.where(in_x & in_y, y, 1))
    return in_x, in_y, ratio


def _generalized_kl(x: _Signal, y: _Signal) -> list[Array]:
    in_x, in_y, ratio = _log_ratio(x.power, y.power)
    total = kl_terms(x.power, y.power, ratio, in_x & in_y)[0].sum(-1)
    return [total + jnp.where((in_x & ~in_y).any(-1), jnp.inf, 0)]


def _itakura_saito(x: _Signal, y: _Signal) -> list[Array]:
    in_x, in_y, ratio = _log_ratio(x.power, y.power)
    total = (exp_excess(ratio) + 0 * x.power + 0 * y.power).sum(-1)  # The products pass a NaN on.
    return [total + jnp.where((in_x != in_y).any(-1), jnp.inf, 0)]


_GENERALIZED_KL = Measure("generalized_kl_divergence", closed_forms={_Signal: _generalized_kl})
_ITAKURA_SAITO = Measure("itakura_saito_divergence", closed_forms={_Signal: _itakura_saito})


def _of_signals(
    measure: Measure, x: Numbers, y: Numbers, axis: int, mask: Numbers | None, options: Options
) -> Array:
    arrays = {"x": real_array(x, "x"), "y": real_array(y, "y")}
    rank = max(array.ndim for array in arrays.values())
    forms = {
        name: _Signal(jnp.moveaxis(with_rank(array, rank), axis, -1) if array.ndim > 1 else array)
        for name, array in arrays.items()
    }
    return evaluate(measure, forms, options, mask=mask)[0]


def generalized_kl_divergence(
    x: Numbers,
    y: Numbers,
    *,
    axis: int = -1,
    mask: Numbers | None = None,
    reduction: Reduction = "none",
    batch_axis_name: AxisName = None,
) -> Array:
    """Σ x log(x/y) - x + y, on non-negative arrays that are not normalised.

    A bin that is 0 on both sides adds 0. The keywords are those of `kl_divergence`.

    Returns:
        Shape `(...)` for inputs of shape `(..., bins)`, or a scalar if reduced.

    Examples:
        >>> print(f"{dx.generalized_kl_divergence([2.0, 0.0], [1.0, 0.0]):.4f}")
        0.3863
    """
    options = Options(reduction=reduction, batch_axis_name=batch_axis_name)
    return _of_signals(_GENERALIZED_KL, x, y, axis, mask, options)


def itakura_saito_divergence(
    x: Numbers,
    y: Numbers,
    *,
    axis: int = -1,
    mask: Numbers | None = None,
    reduction: Reduction = "none",
    batch_axis_name: AxisName = None,
) -> Array:
    """Σ x/y - log(x/y) - 1, on non-negative arrays. A common gain does not change it.

    A bin that is 0 on both sides adds 0, and one that is 0 on one side makes it `inf`. The
    keywords are those of `kl_divergence`.

    Returns:
        Shape `(...)` for inputs of shape `(..., bins)`, or a scalar if reduced.

    Examples:
        >>> print(f"{dx.itakura_saito_divergence([2.0, 0.0], [1.0, 0.0]):.4f}")
        0.3069
    """
    options = Options(reduction=reduction, batch_axis_name=batch_axis_name)
    return _of_signals(_ITAKURA_SAITO, x, y, axis, mask, options)
