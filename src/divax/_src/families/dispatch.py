"""Finds the closed form of a measure for the types of P and Q."""

import functools
import itertools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from divax._src.core.form import Form
from divax._src.core.measure import forget_compiled_measures
from divax._src.families.base import Family

ClosedForm = Callable[..., Array]
Function = TypeVar("Function", bound=ClosedForm)
_REGISTERED_KL: dict[tuple[type, type], ClosedForm] = {}
# The measures that are Rényi's divergence at an order, times a factor.
FIXED_ORDERS = {"bhattacharyya_distance": (0.5, 0.5), "log1p_chi_squared": (2.0, 1.0)}


def register_kl(p: type[Family], q: type[Family]) -> Callable[[Function], Function]:
    """A decorator for the function `(p, q)` that gives KL between two families.

    It serves their subclasses too. If several formulas fit, the one nearest to P's class wins, and
    then the one nearest to Q's. Cross-entropy follows if P has an entropy.

    Examples:
        >>> from divax import extend
        >>> class StandardNormal(extend.Family):
        ...     loc: extend.Parameter = extend.Parameter(extend.REAL)
        >>> @extend.register_kl(StandardNormal, StandardNormal)
        ... def kl(p, q):
        ...     return (p.loc - q.loc) ** 2 / 2
        >>> print(dx.kl_divergence(StandardNormal(3.0), StandardNormal(1.0)))
        2.0
    """
    for family in (p, q):
        if not (isinstance(family, type) and issubclass(family, Family)):
            raise TypeError(
                f"register_kl takes subclasses of divax.extend.Family, not {family!r}. For "
                "another library's class, use register_adapter."
            )

    def register(formula: Function) -> Function:
        _REGISTERED_KL[p, q] = formula
        forget_compiled_measures()  # A call may have been compiled with a less specific formula.
        return formula

    return register


def closed_form(name: str, p: Form, *q: Form) -> ClosedForm | None:
    """The function of `(p, *q, **parameters)` that gives the measure `name`, if there is one."""
    if name in ("entropy", "renyi_entropy"):
        method = getattr(type(p), f"_{name}", None)
        return method and (lambda p, *q, **parameters: method(p, **parameters))
    if isinstance(p, Family) and isinstance(q[0], Family):
        return _between(name, type(p), type(q[0]))
    return None


def _between(name: str, first: type[Family], second: type[Family]) -> ClosedForm | None:
    for a, b in itertools.product(first.__mro__, second.__mro__):
        if name == "kl_divergence" and (a, b) in _REGISTERED_KL:
            return _REGISTERED_KL[a, b]
        if a is b and f"_{name}" in vars(a):
            return vars(a)[f"_{name}"]
    return _converted(name, first, second) or _derived(name, first, second)


def _converted(name: str, first: type[Family], second: type[Family]) -> ClosedForm | None:
    """The closed form once one side is converted to the other's family."""
    for source, target, convert in (*first._conversions(), *second._conversions()):
        if issubclass(first, source) and issubclass(second, target):
            formula = _between(name, target, second)
            return formula and functools.partial(_after_converting, formula, convert, 0)
        if issubclass(second, source) and issubclass(first, target):
            formula = _between(name, first, target)
            return formula and functools.partial(_after_converting, formula, convert, 1)
    return None


def _after_converting(
    formula: ClosedForm,
    convert: Callable[[Family], Family],
    position: int,
    *forms: Family,
    **parameters: Array,
) -> Array:
    converted = [convert(x) if place == position else x for place, x in enumerate(forms)]
    return formula(*converted, **parameters)


def _derived(name: str, first: type[Family], second: type[Family]) -> ClosedForm | None:
    """The measures that follow from entropy, KL and Rényi's divergence."""
    if name == "kl_divergence":
        return None
    kl = _between("kl_divergence", first, second)
    if name == "cross_entropy" and hasattr(first, "_entropy") and kl:
        return lambda p, q: p._entropy() + kl(p, q)
    if name == "jeffreys_divergence" and kl and (back := _between("kl_divergence", second, first)):
        return lambda p, q: kl(p, q) + back(q, p)
    if name in FIXED_ORDERS and (renyi := _between("renyi_divergence", first, second)):
        order, factor = FIXED_ORDERS[name]

        def at_order(p: Family, q: Family) -> Array:
            alpha = jnp.full((1,) * len(p.batch_shape), order, jax.tree.leaves(p)[0].dtype)
            return factor * renyi(p, q, alpha)

        return at_order
    return None
