"""Measures of a joint distribution, given as a table on the last two axes."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from divax.distributions.categorical import Counts, Logits, Probabilities, as_form
from divax.distributions.form import Numbers
from divax.distributions.layout import with_rank
from divax.kernels import double_word as dw
from divax.kernels.class_axis import AxisName, long_sum
from divax.kernels.row_measure import RowMeasure
from divax.kernels.series import kl_terms, with_value
from divax.kernels.views import Side
from divax.measures.definition import Distribution, Measure, Options, Reduction
from divax.measures.evaluate import evaluate

_Shape = tuple[int, int]


def _table(x: Array, shape: _Shape) -> Array:
    return x.reshape(*x.shape[:-1], *shape)


def _marginals(table: Array) -> tuple[Array, Array]:
    return long_sum(table, -1, keepdims=True), long_sum(table, -2, keepdims=True)


def _positive(x: Array) -> Array:
    return jnp.where(x > 0, x, 1)


def _pointwise_information(joint: Side, shape: _Shape) -> Array:
    """`log(p / (row * column))` to full relative precision, as a constant."""
    exact = Side(lax.stop_gradient(joint.rows), joint.axis, joint.dtype)
    relative, p = exact.relative, _table(lax.stop_gradient(joint.prob), shape)
    low = jnp.zeros_like(relative.log_hi) if relative.log_lo is None else relative.log_lo
    log_p = dw.add(
        dw.DoubleWord(relative.log_hi, low), dw.two_sum(-relative.origin, -exact.log_sum)
    )
    ratio = dw.DoubleWord(_table(log_p.hi, shape), _table(log_p.lo, shape))
    rows, columns = map(_positive, _marginals(p))
    for marginal in (rows, columns):
        ratio = dw.add(ratio, dw.log_ratio(jnp.ones_like(marginal), marginal))
    rough = jnp.where(p > 0, ratio.hi + ratio.lo, 0)
    # Each marginal's rounding error shows as p - row * column not summing to 0 along it.
    product = functools.reduce(jnp.multiply, _marginals(p))
    difference = kl_terms(p, product, rough, p > 0)[1]
    by_row, by_column = _marginals(difference)
    drift = by_row / rows + by_column / columns - difference.sum((-2, -1), keepdims=True)
    return jnp.where(p > 0, (ratio.hi - drift) + ratio.lo, 0)


def _mutual_information(shape: _Shape, joint: Side) -> Array:
    p = _table(joint.prob, shape)
    rows, columns = _marginals(p)
    plain = _table(joint.log_prob, shape) - jnp.log(_positive(rows)) - jnp.log(_positive(columns))
    ratio = with_value(_pointwise_information(joint, shape), jnp.where(p > 0, plain, 0))
    return kl_terms(p, rows * columns, ratio, p > 0)[0].sum((-2, -1))[..., None]


def _conditional_entropy(shape: _Shape, joint: Side) -> Array:
    p, log_weight = _table(joint.prob, shape), _table(joint.log_weight, shape)
    # Each row is measured against its own largest cell, which stays out of the sum.
    column = lax.broadcasted_iota(jnp.int32, p.shape, p.ndim - 1)
    is_top = column == jnp.argmax(p, axis=-1, keepdims=True).astype(jnp.int32)
    log_top = jnp.where(is_top, log_weight, 0).sum(-1, keepdims=True)
    other = (p > 0) & ~is_top
    below = jnp.where(other, log_weight - log_top, 0)
    log_sum = jnp.log1p(jnp.where(other, jnp.exp(below), 0).sum(-1, keepdims=True))
    return joint.axis.sum((p * (log_sum - below)).reshape(joint.prob.shape))


@functools.cache
def _measure_of(formula: Callable[..., Array], shape: _Shape) -> Measure:
    return Measure(formula.__name__[1:], (RowMeasure(functools.partial(formula, shape)),))


def _of_table(
    formula: Callable[..., Array],
    joint: Distribution,
    mask: Numbers | None,
    options: Options,
    base: Numbers | None,
) -> Array:
    form = as_form(joint, "joint")
    if not isinstance(form, Probabilities | Logits | Counts):
        raise TypeError(f"joint cannot be {type(form).__name__}. Give an array, Counts or Logits.")
    if len(form.shape) < 2:
        raise ValueError(f"joint has shape {form.shape}, but needs (..., rows, columns).")
    shape = form.shape[-2], form.shape[-1]

    def flat(x: Array) -> Array:
        batch = with_rank(x, max(x.ndim, 2)).shape[:-2]
        return jnp.broadcast_to(x, batch + shape).reshape(*batch, shape[0] * shape[1])

    tables = {name: x for name in ("x", "where") if (x := getattr(form, name, None)) is not None}
    forms = {"joint": form.with_fields({name: flat(x) for name, x in tables.items()})}
    return evaluate(_measure_of(formula, shape), forms, options, mask=mask, base=base)[0]


def mutual_information(
    joint: Distribution,
    *,
    mask: Numbers | None = None,
    reduction: Reduction = "none",
    base: Numbers | None = None,
    batch_axis_name: AxisName = None,
) -> Array:
    """The mutual information Σ p(x, y) log(p(x, y) / (p(x) p(y))) of a table's rows and columns.

    `joint` is probabilities, `Counts` or `Logits`. The keywords are those of `kl_divergence`.

    Returns:
        Shape `(...)` for a `joint` of shape `(..., rows, columns)`, or a scalar if reduced.

    Examples:
        >>> print(f"{dx.mutual_information(dx.Counts([[10, 0], [0, 10]]), base=2):.4f}")
        1.0000
    """
    options = Options(reduction=reduction, batch_axis_name=batch_axis_name)
    return _of_table(_mutual_information, joint, mask, options, base)


def conditional_entropy(
    joint: Distribution,
    *,
    mask: Numbers | None = None,
    reduction: Reduction = "none",
    base: Numbers | None = None,
    batch_axis_name: AxisName = None,
) -> Array:
    """The entropy of a table's column given its row: -Σ p(x, y) log p(y | x).

    `joint` is probabilities, `Counts` or `Logits`. The keywords are those of `kl_divergence`.

    Returns:
        Shape `(...)` for a `joint` of shape `(..., rows, columns)`, or a scalar if reduced.

    Examples:
        >>> print(f"{dx.conditional_entropy([[0.25, 0.25], [0.5, 0.0]], base=2):.4f}")
        0.5000
    """
    options = Options(reduction=reduction, batch_axis_name=batch_axis_name)
    return _of_table(_conditional_entropy, joint, mask, options, base)
