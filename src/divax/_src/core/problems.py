"""Invalid values: an error where they can be read, and NaN where they cannot."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_REMEDIES: ContextVar[Mapping[str, str]] = ContextVar("remedies")


class Problem(NamedTuple):
    """A way to be invalid: the rows that are (with a last axis of 1), and what to tell the user."""

    rows: Array
    message: str


def about(name: str, problems: Iterable[Problem]) -> Iterator[Problem]:
    """These problems, with an argument's name in place of "{name}" in their messages."""
    return (Problem(rows, text.replace("{name}", name)) for rows, text in problems)


def advice(cause: str, otherwise: str = "", **remedies: str) -> str:
    """An error message: `cause`, then the remedies that the function being called accepts.

    Each remedy is named after the keyword or form that it needs. `otherwise` stands in for them
    if none is left.
    """
    usable = [
        text for needs, own in remedies.items() if (text := _REMEDIES.get({}).get(needs, own))
    ]
    return " ".join([cause, *(usable or [otherwise])]).strip()


@contextlib.contextmanager
def advising(**remedies: str) -> Iterator[None]:
    """Words these remedies of `advice` differently, as a command line must. "" drops one."""
    token = _REMEDIES.set({**_REMEDIES.get({}), **remedies})
    try:
        yield
    finally:
        _REMEDIES.reset(token)


def not_advising(*keywords_and_forms: str) -> "contextlib._GeneratorContextManager[None]":
    """Decorates a function that lacks these keywords or forms, so that no error suggests them."""
    return advising(**dict.fromkeys(keywords_and_forms, ""))


def any_of(conditions: Iterable[Array]) -> Array:
    """Where at least one of the conditions holds."""
    return functools.reduce(jnp.logical_or, conditions)


def skip_rows_advice(cause: str) -> str:
    """The message for rows that hold no distribution, as padding does."""
    return advice(cause, "Leave such rows out.", mask="To skip such rows, pass mask=.")


def is_concrete(x: Array) -> bool:
    """Whether the value of `x` can be read now."""
    return not isinstance(x, jax.core.Tracer)


def first_message(problems: Iterable[Problem]) -> str | None:
    """The message of the first problem that has a row, and which row it is."""
    for rows, message in problems:
        if is_concrete(rows) and (found := np.asarray(rows)).any():
            first = [int(index) for index in np.argwhere(found)[0, :-1]]
            return message + (f" The first such row is {first}." if found.size > 1 else "")
    return None


def raise_first(problems: Iterable[Problem]) -> None:
    """Raises that message, if there is one."""
    if message := first_message(problems):
        raise ValueError(message)
