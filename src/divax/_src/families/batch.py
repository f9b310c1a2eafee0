"""A call on parametric forms, or on products of forms: from the forms to each row's value."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from divax._src.backends.elementwise import closed_form_values
from divax._src.core.form import Form, cannot_compare
from divax._src.core.keywords import Keywords
from divax._src.core.layout import Layout, Shared, is_marked, with_rank
from divax._src.core.measure import Batch
from divax._src.core.problems import Problem, any_of
from divax._src.core.reduction import Reducer, kept_by_all
from divax._src.core.sharding import split_alike
from divax._src.families.base import Family, family_layout, nan_if_invalid
from divax._src.families.product import (
    Independent,
    add_parts,
    check_has_axes,
    check_same_rows,
)
from divax._src.numerics.sums import long_sum


@dataclass(frozen=True, kw_only=True)
class FamilyBatch(Batch):
    """Each formula takes `(*forms, **parameters)`. The rest is as in `closed_form_values`."""

    formulas: tuple[Callable[..., Array], ...]
    forms: Mapping[str, Family]
    kernel: bool
    summed: bool

    @classmethod
    def of(
        cls,
        formulas: tuple[Callable[..., Array], ...],
        forms: Mapping[str, Family],
        keywords: Keywords,
        summed: bool = False,
    ) -> Self:
        """The batch of these formulas, or an error if a keyword is for categorical forms only."""
        name = type(next(iter(forms.values()))).__name__
        if keywords.implementation not in (None, "xla") or keywords.axis_name is not None:
            raise ValueError(
                f"{name} has no kernel or class axis. Leave implementation and axis_name unset."
            )
        if keywords.axis != -1:
            raise ValueError(f"{name} has no class axis to move. Leave axis=-1.")
        kernel = keywords.implementation is None and all(
            form.cpu_kernel and not any(form.event_ranks.values()) for form in forms.values()
        )
        layout = family_layout(forms)
        return cls(layout=layout, formulas=formulas, forms=forms, kernel=kernel, summed=summed)

    def problems(self) -> Iterator[Problem]:
        for name, form in self.forms.items():
            yield from form.problems(name, self.layout)

    def values(self, reducer: Reducer) -> list[Array]:
        forms = [form.arranged(self.layout, reducer.keep) for form in self.forms.values()]
        formula = functools.partial(_values, self.formulas)
        batch = self.layout.batch
        _, reducer = split_alike((forms, reducer), len(batch))
        return closed_form_values(formula, forms, batch, reducer.masked(), self.kernel, self.summed)


def _values(
    formulas: Sequence[Callable[..., Array]], forms: Sequence[Family], **parameters: Array
) -> list[Array]:
    return [nan_if_invalid(formula(*forms, **parameters), forms) for formula in formulas]


def factors(inputs: Mapping[str, Form]) -> tuple[list[dict[str, Form]], int]:
    """The inputs of each term of a product's sum, and how many batch axes each is summed over."""
    forms = list(inputs.values())
    if joined := [form.ndims for form in forms if isinstance(form, Independent)]:
        ndims = min(joined)

        def opened(name: str, form: Form) -> Form:
            if isinstance(form, Independent):
                rest = form.ndims - ndims
                return Independent(form.form, rest) if rest else form.form
            if ndims and form.batch_shape:
                remedy = f"Wrap {name} in divax.Independent too, with the same event."
                raise cannot_compare(inputs, remedy)
            return form

        return [{name: opened(name, form) for name, form in inputs.items()}], ndims
    parts = [getattr(form, "parts", ()) for form in forms]
    if len(set(map(len, parts))) > 1:
        raise cannot_compare(inputs, "Give both as tuples with the same number of forms.")
    return [
        {f"{name}[{i}]": part for name, part in zip(inputs, each, strict=True)}
        for i, each in enumerate(zip(*parts, strict=True))
    ], 0


@dataclass(frozen=True, kw_only=True)
class ProductBatch(Batch):
    """The batch whose rows add up the `terms`, and their axes that make up the `event`."""

    terms: Sequence[Batch]
    event: tuple[int, ...]

    @classmethod
    def of(cls, terms: Sequence[Batch], ndims: int) -> Self:
        """The event is the terms' last `ndims` batch axes."""
        whole = terms[0].layout.batch
        check_same_rows([term.layout.batch for term in terms])
        check_has_axes(whole, ndims)
        rank = len(whole) - ndims
        event = tuple(range(rank, len(whole)))
        dtype = max((term.layout.dtype for term in terms), key=lambda dtype: dtype.itemsize)
        # A row counts unless all of its elements are ignored.
        kept = [term.keep.any(event) for term in terms if term.keep is not None]
        keep = any_of(kept) if len(kept) == len(terms) else None
        return cls(layout=Layout(whole[:rank], 0, rank, dtype), keep=keep, terms=terms, event=event)

    def problems(self) -> Iterator[Problem]:
        for term in self.terms:
            for rows, text in term.problems():
                rows = rows if term.keep is None else rows & term.keep
                yield Problem(with_rank(rows, len(term.layout.batch) + 1).any(self.event), text)

    def values(self, reducer: Reducer) -> list[Array]:
        results = zip(*(self._summed(term, reducer) for term in self.terms), strict=True)
        return [reducer.divided(reducer.masked().row_values(add_parts(each))) for each in results]

    def _summed(self, term: Batch, reducer: Reducer) -> list[Array]:
        """A term's values in nats, added up over the event."""

        def for_elements(x: Array | Shared) -> Array | Shared:
            if isinstance(x, Shared):
                return x
            return jnp.expand_dims(
                x if x.dtype == bool else x.astype(term.layout.dtype), self.event
            )

        given = reducer.keep, reducer.parameters
        keep, parameters = jax.tree.map(for_elements, given, is_leaf=is_marked)
        raw = Reducer(kept_by_all(keep, term.keep), parameters=parameters)
        return [long_sum(x, self.event) for x in term.values(raw)]
