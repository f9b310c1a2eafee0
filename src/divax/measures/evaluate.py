"""Runs a measure: compiles it, masks and reduces its rows, and reports invalid values."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from divax.distributions.categorical import as_form
from divax.distributions.form import Numbers, Problem, real_array
from divax.distributions.layout import Layout, fit_to_rows
from divax.distributions.pairing import layout_of, with_class_count
from divax.kernels.class_axis import ClassAxis
from divax.kernels.engine import Evaluation
from divax.kernels.operands import Operands
from divax.kernels.poison import poison
from divax.kernels.setting import Setting
from divax.kernels.sharding import on_shards
from divax.measures.definition import Distribution, Measure, Options


class _Arguments(NamedTuple):
    """The traced arguments of a call."""

    forms: tuple[Any, ...]
    parameters: dict[str, Array]
    mask: Array | None
    base: Array | None


def evaluate(
    measure: Measure,
    distributions: Mapping[str, Distribution],
    options: Options,
    *,
    mask: Numbers | None = None,
    base: Numbers | None = None,
    **parameters: Numbers,
) -> list[Array]:
    """The measure's results on these distributions, which are named as the user knows them."""
    arguments = _Arguments(
        tuple(as_form(value, name).with_traced_options() for name, value in distributions.items()),
        {name: real_array(value, name) for name, value in parameters.items()},
        None if mask is None else real_array(mask, "mask"),
        None if base is None else real_array(base, "base"),
    )
    names = tuple(distributions)
    results: list[Array]
    results, any_nan = _compiled(measure, names, options, arguments)
    # The engine marks an invalid row with NaN, so valid input never pays for a diagnosis.
    if is_concrete(any_nan) and any_nan:
        raise_first(_Call(measure, names, options, lax.stop_gradient(arguments)).problems())
    return results


def is_concrete(x: Array) -> bool:
    """Whether the value of `x` can be read now."""
    return not isinstance(x, jax.core.Tracer)


def raise_first(problems: Iterable[Problem]) -> None:
    """Raises the first problem that has a row, and says which row."""
    for rows, message in problems:
        if is_concrete(rows) and rows.any():
            if rows.size > 1:
                first = jnp.unravel_index(jnp.argmax(rows), rows.shape[:-1])
                message += f" The first such row is {[int(index) for index in first]}."
            raise ValueError(message)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _compiled(
    measure: Measure, names: tuple[str, ...], options: Options, arguments: _Arguments
) -> tuple[list[Array], Array]:
    results = _Call(measure, names, options, arguments).results()
    return results, functools.reduce(jnp.logical_or, [jnp.isnan(x).any() for x in results])


class _Call:
    """A call, with its arguments checked and laid out."""

    def __init__(
        self, measure: Measure, names: tuple[str, ...], options: Options, arguments: _Arguments
    ) -> None:
        self.measure, self.options = measure, options
        self.forms = with_class_count(dict(zip(names, arguments.forms, strict=True)))
        shards = 1 if options.axis_name is None else lax.axis_size(options.axis_name)
        self.layout: Layout = layout_of(self.forms, options.axis, shards)
        self.parameters = {
            name: self.layout.per_row(value.astype(self.layout.dtype), name)
            for name, value in arguments.parameters.items()
        }
        self.base = self.layout.option(arguments.base, "base")
        self.mask = arguments.mask
        kept = [form.kept(self.layout) for form in self.forms.values()]
        if self.mask is not None:
            self.mask = fit_to_rows(self.mask, "mask", self.layout.batch)[..., None]
            kept.append(self.mask.astype(bool))
        masks = [keep for keep in kept if keep is not None]
        self.keep = functools.reduce(jnp.logical_and, masks) if masks else None

    def _keyword_problems(self) -> Iterator[Problem]:
        yield from self.measure.problems(**self.parameters)
        if self.base is not None:
            yield Problem(~(self.base > 1), "base must be above 1: use 2 for bits, None for nats.")
        if self.mask is not None and self.mask.dtype != bool:
            yield Problem(
                (self.mask != 0) & (self.mask != 1),
                "mask must hold booleans, or 0 and 1. To weight rows, multiply the result.",
            )

    def _in_kept_rows(self, rows: Array) -> Array:
        return rows if self.keep is None else rows & self.keep

    def problems(self) -> Iterator[Problem]:
        """Every way in which a kept row can be invalid."""
        found = [form.problems(name, self.layout) for name, form in self.forms.items()]
        for problems in (self._keyword_problems(), *found):
            for rows, message in problems:
                yield Problem(self._in_kept_rows(rows), message)

    def results(self) -> list[Array]:
        """The reduced results."""
        layout, options = self.layout, self.options

        def run(operands: Operands, axis: ClassAxis) -> list[Array]:
            setting = Setting(axis, layout.dtype, options.implementation)
            return Evaluation(self.measure.rows, setting)(operands)

        rows = tuple(form.rows(layout) for form in self.forms.values())
        operands = Operands(rows, self.keep, tuple(self.parameters.values()))
        values = on_shards(run, operands, ClassAxis(layout.classes, options.axis_name))
        for problem in self._keyword_problems():
            values = poison(values, ~self._in_kept_rows(problem.rows))
        if self.base is not None:
            values = [value / jnp.log(self.base) for value in values]
        return [self._reduce(value[..., 0]) for value in values]

    def _reduce(self, values: Array) -> Array:
        if self.options.reduction == "none":
            return values
        total = jnp.sum(values)
        if self.options.reduction == "sum":
            return total
        count: Array = jnp.asarray(math.prod(self.layout.batch), jnp.int32)
        if self.keep is not None and self.keep.size:
            count = jnp.sum(self.keep, dtype=jnp.int32) * (count // self.keep.size)
        # Inside shard_map, a mean of the shards' means would weight their rows unequally.
        if shards := tuple(sorted(jax.typeof(total).manual_axis_type.varying)):
            total, count = lax.psum((total, count + jnp.zeros_like(total, jnp.int32)), shards)
        return total / jnp.maximum(count, 1).astype(total.dtype)
