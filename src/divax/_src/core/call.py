"""What happens in every call: convert the arguments, compile, and explain a NaN."""

import functools
import itertools
import operator
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from divax._src.core.debugging import CallSite, call_site, nan_problems, report, unexplained
from divax._src.core.form import real_array
from divax._src.core.host import IndexedArray
from divax._src.core.indexes import check_indexes
from divax._src.core.keywords import Keywords
from divax._src.core.layout import Layout, fit_to_rows
from divax._src.core.precision import in_host_precision, needs_float64, read_once
from divax._src.core.problems import Problem, any_of, is_concrete, raise_first
from divax._src.core.reduction import Reducer, divisor_of, kept_by_all, reduced
from divax._src.core.sharding import split_alike


class Batch(NamedTuple):
    """A call's inputs, checked and laid out.

    Attributes:
        layout: Where the rows and classes are.
        values: Gives each result's `Reducer.row_values`; or if the reducer has a divisor, arrays
            that add up to the sum or the mean. An invalid row must give NaN.
        problems: Says why a row is invalid. It runs only after a NaN has been found, so valid
            input never pays for it.
        keep: The rows that the inputs themselves do not mask.
        invalid: Problems of the inputs that `values` does not turn into NaN.
        share: What each row adds to the divisor of a mean, if not 1.
    """

    layout: Layout
    values: Callable[[Reducer], list[Array]]
    problems: Callable[[], Iterable[Problem]]
    keep: Array | None = None
    invalid: Sequence[Problem] = ()
    share: Array | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Computation(ABC):
    """Something with one number a row, which takes the common keywords.

    Attributes:
        check: Takes the parameters by name, and says which of their values are invalid.
        postprocess: As in `Reducer`.
        log_power: As in `Reducer`.
    """

    check: Callable[..., Iterable[Problem]] = lambda **parameters: ()
    postprocess: Callable[..., Array] = lambda value, **parameters: value
    log_power: float = 1

    @abstractmethod
    def batch(self, inputs: Mapping[str, Any], keywords: Keywords) -> Batch:
        """Checks the shapes and types of the inputs, which are named as the user knows them."""

    def run(self, inputs: Mapping[str, Any], keywords: Keywords, **parameters: Any) -> list[Array]:
        """The results. The parameters are scalars or one number a row; `None` leaves one out."""
        static, arrays = keywords.split()
        arguments = Arguments(
            OrderedDict(inputs),  # JAX would sort a dict.
            {name: real_array(x, name) for name, x in parameters.items() if x is not None},
            {name: real_array(x, name) for name, x in arrays.items()},
        )
        leaves = jax.tree.leaves(arguments)
        if IndexedArray in map(type, leaves):
            self.check_indexes({**inputs, **arguments.parameters, **arguments.keywords}, keywords)
        run: Callable[..., Any] = operator.call
        if keywords.is_local and needs_float64(leaves):
            run = in_host_precision
        results: list[Array]
        results, any_nan = run(compiled, self, static, call_site(), arguments)
        if is_concrete(any_nan) and any_nan:
            run(_diagnose, self, static, arguments)
        return results

    def check_indexes(self, arguments: Mapping[str, Any], keywords: Keywords) -> None:
        """Raises if pandas objects among the arguments would be paired differently by label."""
        check_indexes(arguments, keywords.axis)


class Arguments(NamedTuple):
    """The traced arguments of a call."""

    inputs: Mapping[str, Any]
    parameters: dict[str, Array]
    keywords: dict[str, Array]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def compiled(
    computation: Computation, keywords: Keywords, site: CallSite | None, arguments: Arguments
) -> tuple[list[Array], Array]:
    """The results, and whether any has a NaN. With a call's `site`, it also reports the reason."""
    with unexplained():
        batch, reducer, _ = prepare(computation, keywords, arguments)
        results = [reduced(values, keywords) for values in batch.values(reducer)]
    any_nan = any_of(jnp.isnan(x).any() for x in results)
    if site is not None:
        report_nan(computation, keywords, site, arguments, any_nan)
    return results, any_nan


def report_nan(
    computation: Computation,
    keywords: Keywords,
    site: CallSite,
    arguments: Arguments,
    any_nan: Array,
) -> None:
    """Has the compiled program tell `explain_nans` the reason, if there is a NaN."""
    with unexplained():
        problems = list(_problems(computation, keywords, arguments))
    given = nan_problems({**arguments.inputs, **arguments.parameters, **arguments.keywords}, site)
    report([Problem(rows & any_nan, text) for rows, text in (*problems, *given)], site)


def _diagnose(computation: Computation, keywords: Keywords, arguments: Arguments) -> None:
    raise_first(_problems(computation, keywords, arguments))


def _problems(
    computation: Computation, keywords: Keywords, arguments: Arguments
) -> Iterator[Problem]:
    """Every way in which a kept row can be invalid."""
    batch, reducer, problems = prepare(computation, keywords, lax.stop_gradient(arguments))
    everything = itertools.chain(problems, batch.problems())
    return (Problem(_in_kept(rows, reducer.keep), text) for rows, text in everything)


def _in_kept(rows: Array, keep: Array | None) -> Array:
    return rows if keep is None else rows & keep


def prepare(
    computation: Computation, keywords: Keywords, arguments: Arguments
) -> tuple[Batch, Reducer, list[Problem]]:
    """The batch, its reducer, and the ways in which the keywords and parameters can be invalid."""
    inputs, parameters, arrays = read_once(arguments)
    batch = computation.batch(inputs, keywords)
    layout = batch.layout
    parameters = {n: layout.per_row(x.astype(layout.dtype), n) for n, x in parameters.items()}
    base = layout.option(arrays.get("base"), "base")
    mask, weights = (
        fit_to_rows(arrays[name], name, layout.batch)[..., None] if name in arrays else None
        for name in ("mask", "row_weights")
    )
    keep, share, mask, weights, base, parameters = split_alike(
        (batch.keep, batch.share, mask, weights, base, parameters), len(layout.batch)
    )
    problems = [*batch.invalid, *computation.check(**parameters)]
    if base is not None:
        text = "base must be above 1: use 2 for bits, None for nats."
        problems.append(Problem(~(base > 1), text))
    if mask is not None:
        keep = kept_by_all(keep, mask.astype(bool))
        if mask.dtype != bool:
            text = (
                "mask must hold booleans, or 0 and 1. For an additive mask, pass mask=(mask == 0). "
                "To weight rows, pass row_weights=."
            )
            problems.append(Problem((mask != 0) & (mask != 1), text))
    if weights is not None:
        weights = weights.astype(layout.dtype)
        keep = kept_by_all(keep, weights != 0)
        assert keep is not None
        weights = jnp.where(keep, weights, 0)
        text = "row_weights must be finite and not negative. To apply signs, multiply the result."
        problems.append(Problem((weights < 0) | (weights == jnp.inf), text))
    valid = ~_in_kept(any_of(rows for rows, _ in problems), keep) if problems else None
    shares = [x for x in (weights, share) if x is not None]
    divisor = divisor_of(
        keywords, layout, keep, functools.reduce(jnp.multiply, shares) if shares else None
    )
    finishing = computation.postprocess, computation.log_power
    return batch, Reducer(keep, valid, weights, base, divisor, parameters, *finishing), problems
