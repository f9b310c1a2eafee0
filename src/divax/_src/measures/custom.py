"""Turns a user's formula into a measure."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from divax._src.adapters.registry import as_form
from divax._src.autodiff.slopes import with_value
from divax._src.categorical.pair import Pair
from divax._src.core.class_axis import AxisName, ClassAxis
from divax._src.core.closures import Program, trace
from divax._src.core.keywords import Keywords
from divax._src.core.layout import Layout
from divax._src.measures.slots import has_slots, traced_for_slots
from divax._src.measures.traced import run_traced


class SideRow(NamedTuple):
    """One row of one distribution. Each array has the shape `(classes,)`.

    Attributes:
        prob: The probabilities.
        log_prob: Their logarithms on the support, also where `prob` underflows. Off the support
            they are finite and meaningless, so `prob * log_prob` is 0 there.
        support: The classes whose probability is not 0.
    """

    prob: Array
    log_prob: Array
    support: Array


class PairRow(NamedTuple):
    """One row of P and of Q, as a formula sees it. Each array has the shape `(classes,)`.

    Attributes:
        p: P's `prob`, `log_prob` and `support`.
        q: Q's.
        log_ratio: log(p/q), accurate however near the two are. It is 0 outside `common`.
        difference: p - q, as accurate.
        common: The classes in both supports.
        axis_name: The mesh axes that split the classes inside `shard_map`, or `None`.
    """

    p: SideRow
    q: SideRow
    log_ratio: Array
    difference: Array
    common: Array
    axis_name: AxisName = None

    def sum(self, x: Array) -> Array:
        """The sum over the classes, with an error that does not grow with their number."""
        return ClassAxis(len(x), self.axis_name).sum(x).squeeze(-1)

    def any(self, x: Array) -> Array:
        """Whether any class is true."""
        return ClassAxis(len(x), self.axis_name).any(x).squeeze(-1)

    def max(self, x: Array) -> Array:
        """The maximum over the classes. Ties share its gradient."""
        top = ClassAxis(len(x), self.axis_name).max(x).squeeze(-1)
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return top
        is_top = (x == top) & jnp.isfinite(top)
        ties = jnp.maximum(self.sum(is_top.astype(x.dtype)), 1)
        return with_value(top, self.sum(jnp.where(is_top, x, 0)) / ties)


def _on_pair(function: Callable[..., Array], pair: Pair, **parameters: Array) -> Array:
    sides = [x for side in pair.sides for x in (side.prob, side.log_prob, side.support)]
    numbers = [parameters[name] for name in sorted(parameters)]  # As JAX flattens a dict.
    return function(*sides, pair.log_ratio, pair.difference, pair.common, *numbers)


def categorical_measure(formula: Callable[..., Array]) -> Callable[..., Array]:
    """A decorator that turns `formula(pair, ...)` into `measure(p, q, ...)`.

    The formula sees one row, a `PairRow`, and returns a scalar. The measure takes every categorical
    form and the keywords of `kl_divergence`, works under every transform, and runs as one CPU
    kernel if it uses only elementwise operations, `pair.sum`, `pair.max` and `pair.any`.

    The formula's other arguments become the measure's. A number or an array is a scalar or one
    number a row, and can be differentiated; a string, a `bool` or `None` arrives as it is. The
    formula is traced on each call, so it may close over arrays, learned ones too.

    Examples:
        >>> from divax import extend
        >>> @extend.categorical_measure
        ... def triangular(pair, scale=1.0):
        ...     total = pair.p.prob + pair.q.prob
        ...     return scale * pair.sum(pair.difference**2 / jnp.where(total > 1e-18, total, 1))
        >>> print(f"{triangular([0.5, 0.5], dx.Counts([1, 0]), scale=3.0):.4f}")
        2.0000
    """
    name = getattr(formula, "__name__", "the measure")
    own = list(inspect.signature(formula).parameters.values())[1:]
    if any(
        x.name in ("p", "q", *Keywords._fields) or x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD)
        for x in own
    ):
        raise TypeError(
            f"Name each of {name}'s arguments after the pair, and use none of the names that "
            f"every measure has: p, q, {', '.join(Keywords._fields)}."
        )
    kind = inspect.Parameter
    signature = inspect.Signature(
        [kind(side, kind.POSITIONAL_OR_KEYWORD) for side in "pq"]
        + own
        + [kind(key, kind.KEYWORD_ONLY, default=x) for key, x in Keywords()._asdict().items()]
    )

    @functools.wraps(formula)
    def measure(*args: Any, **kwargs: Any) -> Array:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        keywords = Keywords.among(bound.arguments)
        values = {x.name: bound.arguments[x.name] for x in own}
        static = {key: x for key, x in values.items() if x is None or isinstance(x, str | bool)}
        numbers = {key: x for key, x in values.items() if key not in static}

        forms = {side: as_form(bound.arguments[side], side) for side in "pq"}

        def for_classes(layout: Layout, arrays: Any) -> tuple[Program, list[Any]]:
            def of_row(pair: PairRow, numbers: Mapping[str, Array]) -> Array:
                return formula(pair._replace(axis_name=layout.axis_name), **static, **numbers)

            real, flags = (jax.ShapeDtypeStruct((layout.classes,), x) for x in (layout.dtype, bool))
            side: Any = real, real, flags
            row: Any = SideRow(*side), SideRow(*side), *side
            scalars = dict.fromkeys(numbers, jax.ShapeDtypeStruct((), layout.dtype))
            program, closure, result = trace(of_row, PairRow(*row), scalars, beside=arrays)
            if getattr(result, "shape", None) != ():
                raise ValueError(
                    f"{name} must return one number for its row, but gave "
                    f"{jax.tree.map(jnp.shape, result)}. Add up the classes with pair.sum."
                )
            return program, closure

        def for_slots(layout: Layout, arrays: Any) -> tuple[Program, list[Any]]:
            return traced_for_slots(name, for_classes, layout, arrays)

        trace_in = for_slots if has_slots(forms.values()) else for_classes
        return run_traced(name, trace_in, _on_pair, forms, keywords, numbers)

    vars(measure)["__signature__"] = signature
    return measure
