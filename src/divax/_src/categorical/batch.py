"""A call on categorical forms: from the forms to each row's value."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from jax import Array

from divax._src.backends.backend import Backend
from divax._src.categorical.base import Categorical
from divax._src.categorical.formula import Formula
from divax._src.categorical.linear import ProjectedRows
from divax._src.categorical.materialize import AnyRows, materialize
from divax._src.categorical.measurement import Measurement, Operands
from divax._src.categorical.pairing import (
    check_pairing,
    layout_of,
    with_class_count,
    with_one_class_axis,
)
from divax._src.categorical.totals import Total
from divax._src.core.call import Batch
from divax._src.core.class_axis import ClassAxis
from divax._src.core.keywords import Keywords
from divax._src.core.layout import Layout, Shared
from divax._src.core.precision import at_most
from divax._src.core.problems import Problem
from divax._src.core.reduction import Reducer, kept_by_all
from divax._src.core.sharding import on_shards
from divax._src.core.streaming import Stream

_Inputs = tuple[tuple[AnyRows, ...], Reducer]


def paired(
    forms: Mapping[str, Categorical], keywords: Keywords, real_rows: bool = False
) -> tuple[Mapping[str, Categorical], Layout]:
    """The forms with one class axis, and their layout. `real_rows` slices padding off."""
    check_pairing(forms)
    if keywords.axis_name is not None and any(x.is_binary for x in forms.values()):
        raise ValueError(
            "Bernoulli has no class axis to split. Leave axis_name out; to reduce over the "
            "elements of all shards, pass batch_axis_name=."
        )
    forms = with_class_count(forms)
    axis = keywords.axis
    if isinstance(axis, tuple):
        forms, axis = with_one_class_axis(forms, axis), -1
    keep_padding = not real_rows or keywords.axis_name is not None  # Shards must stay equal.
    return forms, layout_of(forms, axis, keywords.axis_name, keep_padding)


def layout_seen_by_formula(forms: Mapping[str, Categorical], keywords: Keywords) -> Layout:
    """The layout for a user's formula. With a `TopK`, its slots and bucket are the classes."""
    layout = paired(forms, keywords, real_rows=True)[1]
    slots = [form.shape[-1] for form in forms.values() if form.lists_classes]
    return replace(layout, classes=slots[0] + 1, axis_name=None) if slots else layout


def _measurement(
    backend: Backend, formulas: tuple[Formula, ...], reducer: Reducer
) -> tuple[Measurement, dict[str, Array]]:
    """The operation and its parameters. `Shared` ones fit no kernel, so the formula holds them."""
    parameters = {n: x for n, x in reducer.parameters.items() if n in formulas[0].parameters}
    shared = {n: parameters.pop(n) for n, x in list(parameters.items()) if isinstance(x, Shared)}
    if shared:
        formulas = tuple(Formula(partial(x.function, **shared)) for x in formulas)
    return Measurement(backend, formulas, is_inline=bool(shared)), parameters


def categorical_batch(
    formulas: tuple[Formula, ...],
    forms: Mapping[str, Categorical],
    keywords: Keywords,
    real_rows: bool = False,
) -> Batch:
    """The batch of these formulas.

    With `real_rows` they see each row as it is meant: unpadded, and whole under an Explicit mesh.
    """
    forms, layout = paired(forms, keywords, real_rows)
    forms = {name: at_most(form, layout.dtype) for name, form in forms.items()}

    def on_block(inputs: _Inputs, counts: Array | None, axis: ClassAxis) -> list[Array]:
        sides, reducer = inputs[0], inputs[1].masked(counts)
        on_xla = keywords.implementation == "xla"
        rows, axis = materialize(sides, reducer.keep, axis, layout.dtype, on_xla)
        backend = Backend(axis, layout.dtype, keywords.implementation, formulas[0].staged)
        measurement, parameters = _measurement(backend, formulas, reducer)
        operands = Operands(rows, reducer.keep, parameters)
        if reducer.divisor is None:
            return [reducer.row_values(value) for value in measurement(operands)]
        return Total(measurement, rank=reducer.divisor.ndim)((operands, reducer))

    def on_shard(inputs: _Inputs, axis: ClassAxis) -> list[Array]:
        sizes = [side.block_rows for side in inputs[0] if isinstance(side, ProjectedRows)]
        if not sizes or 0 in layout.batch:
            return on_block(inputs, None, axis)
        stream = Stream(inputs, inputs[1].keep, axis.name, min(sizes))
        total = inputs[1].divisor is not None  # A part of a product is asked for every row.
        return stream.run(lambda block, counts, _: on_block(block, counts, axis), total)

    def values(reducer: Reducer) -> list[Array]:
        inputs = tuple(form.rows(layout) for form in forms.values()), reducer
        return on_shards(on_shard, inputs, layout.class_axis, len(layout.batch) + 1, not real_rows)

    def problems() -> Iterator[Problem]:
        for name, form in forms.items():
            yield from form.problems(name, layout)

    return Batch(layout, values, problems, kept_by_all(*(x.kept(layout) for x in forms.values())))
