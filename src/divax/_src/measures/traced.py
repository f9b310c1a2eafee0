"""Measures that call a user's function, which may close over arrays that are being learned.

A kernel cannot close over a traced array, and `jit` would miss a change in a concrete one. So the
function is traced on each call, and its closure becomes parameters of the measure.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from divax._src.adapters.registry import Distribution, as_forms
from divax._src.autodiff.linear import vectorized
from divax._src.categorical.base import Categorical
from divax._src.categorical.batch import CategoricalBatch
from divax._src.categorical.measurement import Formula
from divax._src.categorical.pair import Pair
from divax._src.categorical.pairing import is_uncounted, paired
from divax._src.core.closures import Program, hoisted
from divax._src.core.form import real_array
from divax._src.core.keywords import Keywords
from divax._src.core.layout import Layout, Shared, with_rank
from divax._src.core.measure import Batch, Inputs
from divax._src.core.precision import needs_float64
from divax._src.measures.definition import DistributionMeasure


@dataclass(frozen=True, eq=False, kw_only=True)
class _TracedMeasure(DistributionMeasure):
    """`formula(function, pair, **parameters)`, where `function` is `program` on every row.

    Attributes:
        row: The shape of the program's arguments: `(classes,)`, or `()` if it is elementwise.
    """

    program: Program
    formula: Callable[..., Array]
    parameters: tuple[str, ...]
    row: tuple[int, ...]

    def lay_out(self, inputs: Inputs, keywords: Keywords, summed: bool = False) -> Batch:
        forms = {name: x for name, x in inputs.items() if isinstance(x, Categorical)}
        program, closure = hoisted(self.program, [x for n, x in inputs.items() if n not in forms])
        names = tuple(f"closure {place}" for place in range(len(closure)))

        def formula(pair: Pair, **parameters: Any) -> Array:
            values = [parameters.pop(name) for name in names]
            return self.formula(partial(self._on_rows, program, values), pair, **parameters)

        formulas = (Formula(formula, parameters=names + self.parameters),)
        batch = CategoricalBatch.of(formulas, forms, keywords, real_rows=bool(self.row))
        rank = len(batch.layout.batch) + 1
        laid_out = [
            with_rank(x, rank) if x.shape in ((), self.row) else Shared(x[..., None])
            for x in closure
        ]
        return replace(batch, parameters=dict(zip(names, laid_out, strict=True)))

    def _on_rows(self, program: Program, closure: list[Any], *arguments: Array) -> Array:
        rank = arguments[0].ndim - len(self.row)
        given = [
            x.array[(None,) * rank] if isinstance(x, Shared) else x for x in (*closure, *arguments)
        ]

        def on_row(arrays: list[Array]) -> Array:
            arrays = [x.reshape(t.shape) for x, t in zip(arrays, program.types, strict=True)]
            return program(arrays[: len(closure)], *arrays[len(closure) :])

        result = vectorized(on_row, given, rank)
        return result.reshape(result.shape + (1,) * len(self.row)).astype(arguments[0].dtype)


# Traces the user's function for a layout, as `closures.trace` does `beside` the call's arrays.
Tracing = Callable[[Layout, Any], tuple[Program, list[Any]]]
_measure_of = functools.lru_cache(maxsize=64)(_TracedMeasure)


def run_traced(
    name: str,
    trace_in: Tracing,
    formula: Callable[..., Array],
    distributions: Mapping[str, Distribution],
    keywords: Keywords,
    parameters: Mapping[str, Any],
) -> Array:
    """Runs `formula` with the program that `trace_in` gives for the call's classes and dtype."""
    forms = as_forms(**distributions)
    for form in forms.values():
        if not isinstance(form, Categorical):
            raise TypeError(
                f"{name} does not take {type(form).__name__}. Give a categorical form, or "
                "estimate KL with divax.monte_carlo_kl."
            )
    _, layout = paired(forms, keywords, real_rows=True)
    if slots := [form.shape[-1] for form in forms.values() if form.lists_classes]:
        # Beside a TopK, its slots and one bucket are the classes, on every device.
        layout = replace(layout, classes=slots[0] + 1, axis_name=None)
    elif is_uncounted(forms.values()):
        layout = replace(layout, real_classes=None)
    given = {n: real_array(x, n) for n, x in parameters.items() if x is not None}
    program, closure = trace_in(layout, (forms, given))
    arrays = [real_array(x, n) for n, x in keywords.split()[1].items()]
    if keywords.is_local and needs_float64((forms, closure, given, arrays)):
        with jax.enable_x64(True):
            program, closure = trace_in(replace(layout, dtype=np.dtype(np.float64)), ())
    row = program.types[len(closure)].shape
    measure = _measure_of(name, program=program, formula=formula, parameters=tuple(given), row=row)
    closed_over = {f"closure {place}": x for place, x in enumerate(closure)}
    return measure(forms | closed_over, keywords, **parameters)[0]
