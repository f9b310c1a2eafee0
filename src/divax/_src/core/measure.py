"""What happens in every call: convert the arguments, lay them out, measure, and reduce."""

import functools
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from divax._src.core.debugging import checked, nan_problems, unexplained
from divax._src.core.form import Form, real_array
from divax._src.core.indexes import check_indexes
from divax._src.core.keywords import Keywords
from divax._src.core.layout import Layout, Shared, fit_to_rows
from divax._src.core.precision import read_once
from divax._src.core.problems import Problem, any_of
from divax._src.core.reduction import Reducer, divisor_of, kept_by_all, reduced, unchanged
from divax._src.core.sharding import split_alike

# Forms and arrays, named as the user knows them.
Inputs = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Batch(ABC):
    """A call's inputs, checked and laid out.

    Attributes:
        layout: Where the rows and classes are.
        keep: The rows that the inputs themselves do not mask.
        share: What each row adds to the divisor of a mean, if not 1.
        parameters: Further parameters of the measure, which are laid out already.
    """

    layout: Layout
    keep: Array | None = None
    share: Array | None = None
    parameters: Mapping[str, Array | Shared] = field(default_factory=dict)

    @abstractmethod
    def values(self, reducer: Reducer) -> list[Array]:
        """Each result's `Reducer.row_values`, with NaN in invalid rows.

        If the reducer has a divisor, they are any arrays that add up to the sum or the mean.
        """

    def problems(self) -> Iterable[Problem]:
        """Why a row is invalid. It runs only after a NaN is found, so valid input never pays."""
        return ()


@dataclass(frozen=True, eq=False, kw_only=True)
class Measure(ABC):
    """Something with one number a row, which takes the common keywords.

    Attributes:
        check: Takes the parameters by name, and says which of their values are invalid.
        postprocess: As in `Reducer`.
        log_power: As in `Reducer`.
    """

    check: Callable[..., Iterable[Problem]] = lambda **parameters: ()
    postprocess: Callable[..., Array] = unchanged
    log_power: float = 1

    @abstractmethod
    def lay_out(self, inputs: Inputs, keywords: Keywords) -> Batch:
        """Checks the shapes and types of the inputs."""

    def __call__(self, inputs: Inputs, keywords: Keywords, **parameters: object) -> list[Array]:
        """The results. The parameters are scalars or one number a row; `None` leaves one out."""
        static, numbers = keywords.split()
        numbers |= {name: x for name, x in parameters.items() if x is not None}
        self.check_indexes({**inputs, **numbers}, keywords)
        return checked(
            functools.partial(self._compute, static),
            functools.partial(self.problems, static),
            self._converted(inputs),
            {name: real_array(x, name) for name, x in numbers.items()},
            is_local=keywords.is_local,
        )

    def _converted(self, inputs: Inputs) -> Inputs:
        """JAX would sort a plain dict, and P must come first."""
        return OrderedDict(
            (name, x if isinstance(x, Form) and self.takes_form(name) else real_array(x, name))
            for name, x in inputs.items()
        )

    def takes_form(self, name: str) -> bool:
        """Whether this input may be a form, and not only an array."""
        return True

    def check_indexes(self, arguments: Inputs, keywords: Keywords) -> None:
        """Raises if pandas objects among the arguments would be paired differently by label."""
        check_indexes(arguments, keywords.axis)

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def _compute(
        self, keywords: Keywords, inputs: Inputs, numbers: Inputs
    ) -> tuple[list[Array], Array]:
        """The results, and whether any has a NaN."""
        inputs, numbers = read_once((inputs, numbers))
        batch = self.lay_out(inputs, keywords)
        reducer, _ = self.reducer(batch, keywords, numbers)
        results = [reduced(values, keywords) for values in batch.values(reducer)]
        return results, any_of(jnp.isnan(x).any() for x in results)

    def problems(self, keywords: Keywords, inputs: Inputs, numbers: Inputs) -> Iterator[Problem]:
        """Every way in which a kept row can be invalid."""
        with unexplained():
            batch = self.lay_out(inputs, keywords)
            reducer, problems = self.reducer(batch, keywords, numbers)
            problems += batch.problems()
        yield from (Problem(_in_kept(rows, reducer.keep), text) for rows, text in problems)
        yield from nan_problems({**inputs, **numbers})

    def reducer(
        self, batch: Batch, keywords: Keywords, numbers: Inputs
    ) -> tuple[Reducer, list[Problem]]:
        """The reducer for the keywords and parameters, and the ways they can be invalid."""
        layout = batch.layout

        def by_row(name: str, x: Array) -> Array:
            if name == "mask":
                return fit_to_rows(x, name, layout.batch)[..., None]
            if name == "row_weights":
                return fit_to_rows(x.astype(layout.dtype), name, layout.batch)[..., None]
            return layout.per_row(x.astype(layout.dtype), name)

        given = {name: by_row(name, x) for name, x in numbers.items()}
        given, keep, share = split_alike((given, batch.keep, batch.share), len(layout.batch))
        mask = given.pop("mask", None)
        weights = given.pop("row_weights", None)
        base = given.pop("base", None)
        parameters = {**given, **batch.parameters}
        problems = [*self.check(**parameters), *_keyword_problems(mask, weights, base)]
        keep = kept_by_all(keep, *(x != x.dtype.type(0) for x in (mask, weights) if x is not None))
        valid = ~_in_kept(any_of(rows for rows, _ in problems), keep) if problems else None
        if weights is not None and keep is not None:
            weights = jnp.where(keep, weights, 0)
            share = weights if share is None else weights * share
        divisor = divisor_of(keywords, layout, keep, share)
        reducer = Reducer(
            keep, valid, weights, base, divisor, parameters, self.postprocess, self.log_power
        )
        return reducer, problems


def forget_compiled_measures() -> None:
    """For when a measure has gained a formula that it would have chosen."""
    Measure._compute.clear_cache()  # type: ignore[attr-defined]


def _in_kept(rows: Array, keep: Array | None) -> Array:
    return rows if keep is None else rows & keep


def _keyword_problems(
    mask: Array | None, weights: Array | None, base: Array | None
) -> Iterator[Problem]:
    if base is not None:
        yield Problem(~(base > 1), "base must be above 1: use 2 for bits, None for nats.")
    if mask is not None and mask.dtype != bool:
        yield Problem(
            (mask != 0) & (mask != 1),
            "mask must hold booleans, or 0 and 1. For an additive mask, pass mask=(mask == 0). "
            "To weight rows, pass row_weights=.",
        )
    if weights is not None:
        yield Problem(
            (weights < 0) | (weights == jnp.inf),
            "row_weights must be finite and not negative. To apply signs, multiply the result.",
        )
