"""Names the cause of a NaN inside `jit`, where a measure cannot raise."""

import contextlib
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from divax._src.core.problems import Problem, any_of, first_message, is_concrete, raise_first


@dataclass(frozen=True, eq=False)
class _Inbox:
    """Where compiled programs leave their messages for one thread."""

    messages: list[str]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.inbox = _Inbox([])


class _Request(NamedTuple):
    """What to explain, and to whom. With `invalid_only`, a NaN among the arguments is no error."""

    inbox: _Inbox
    invalid_only: bool


class CallSite(NamedTuple):
    """The user's file and line that called divax, inside `explain_nans`."""

    place: str
    request: _Request


# The `_Request`, if any. It is part of jit's cache key, so each thread compiles its functions again
# with checks that write to its own inbox, and later runs them without.
_EXPLAINING = jax.make_user_context(default_value=None)
_SCOPE = ContextVar("scope", default="")
_THREAD = _Thread()


def explain_nans() -> contextlib.AbstractContextManager[None]:
    """Inside this block, invalid values raise under `jit` too, once the block ends.

    The error is the one that a call outside `jit` would raise, with the line of the call. It also
    says which argument, if any, had a NaN already. Compiled functions are compiled again, with
    checks that are slow, so wrap just the step that fails. A NaN that your code later discards, as
    a line search does, counts too.

    Examples:
        >>> step = jax.jit(lambda y, z: dx.cross_entropy(dx.Labels(y), dx.Logits(z)).mean())
        >>> with dx.explain_nans():
        ...     loss = step(jnp.array([0, 3]), jnp.zeros((2, 3)))  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        ValueError: p has a label out of range: the classes are 0 to 2. ... row is [1]...
    """
    return explaining(invalid_only=False)


@contextlib.contextmanager
def explaining(invalid_only: bool) -> Iterator[None]:
    """`explain_nans`. With `invalid_only`, a NaN among the arguments is no error."""
    messages = _THREAD.inbox.messages
    earlier = len(messages)
    try:
        with _EXPLAINING(_Request(_THREAD.inbox, invalid_only)):
            yield
        jax.effects_barrier()
        if messages[earlier:]:
            raise ValueError(messages[earlier])
    finally:
        del messages[earlier:]


def unexplained() -> contextlib.AbstractContextManager[None]:
    """For code whose caller explains its NaN, as only that knows the mask and the rows' numbers."""
    return _EXPLAINING(None)


@contextlib.contextmanager
def on_one_block() -> Iterator[None]:
    """For code that sees a block of the rows, and so cannot know their numbers."""
    token = _SCOPE.set(", and numbers the rows within one block")
    try:
        yield
    finally:
        _SCOPE.reset(token)


def call_site() -> CallSite | None:
    """The call's site, if `explain_nans` is on."""
    if not _EXPLAINING.value:
        return None
    packages = (str(Path(x).parent) for x in (jax.__file__, Path(__file__).parent))
    skipped = (*packages, contextlib.__file__)
    frames = (x for x in reversed(traceback.extract_stack()) if not x.filename.startswith(skipped))
    frame = next(frames)
    return CallSite(f"{frame.filename}, line {frame.lineno}{_SCOPE.get()}", _EXPLAINING.value)


def needs_explaining(failed: Array) -> bool:
    """Whether a call has failed; or if that cannot be read yet, whether `explain_nans` is on."""
    return bool(failed) if is_concrete(failed) else bool(_EXPLAINING.value)


def explain(failed: Array, problems: Callable[[], Iterable[Problem]]) -> None:
    """If a call has failed, raises the reason; or under `jit`, tells `explain_nans`."""
    if is_concrete(failed):
        raise_first(problems() if failed else ())
    elif site := call_site():
        report([Problem(rows & failed, text) for rows, text in problems()], site)


def report(problems: Iterable[Problem], site: CallSite) -> None:
    """Has the compiled program note the first of these problems that has a row."""
    listed = list(problems)

    def note(*rows: Array) -> None:
        if message := first_message(
            Problem(x, each.message) for x, each in zip(rows, listed, strict=True)
        ):
            site.request.inbox.messages.append(f"{message} The call is in {site.place}.")

    jax.debug.callback(note, *(rows for rows, _ in listed))


def nan_problems(arguments: Mapping[str, Any], site: CallSite) -> Iterator[Problem]:
    """For each argument, whether it has a NaN anywhere."""
    for name, argument in arguments.items():
        floats = [x for x in jax.tree.leaves(argument) if jnp.issubdtype(x.dtype, jnp.floating)]
        if floats and not site.request.invalid_only:
            found = any_of(jnp.isnan(x).any() for x in floats)[None]
            yield Problem(found, f"{name} has a NaN already. Look at the code that computes it.")
