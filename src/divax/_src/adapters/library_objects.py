"""Tells which class of distrax, numpyro, TFP or SciPy an object is, and repairs its stale shapes.

A class is known by its module and its name, so none of those libraries is imported, and a subclass
is never taken for its base.

distrax and numpyro store `batch_shape` when an object is built. `vmap` and `scan` then add or
remove leading axes of its arrays, and leave that shape as it was. TFP builds the object again.
"""

import copy
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from divax._src.core.layout import Shape

_PACKAGES = {
    "distrax._src.": "distrax",
    "numpyro.distributions.": "numpyro",
    "tensorflow_probability.substrates.jax.": "tfp",
    "scipy.stats.": "scipy",
}
# These modules of distrax make subclasses that change no probability: one stands in for a TFP
# object, and the other gives samples a straight-through gradient.
_STAND_INS = ("distribution_from_tfp", "straight_through")
# The axes that one row has in distrax's arrays, where they are not those of the event.
_DISTRAX_EVENT_RANKS = {
    "_covariance_matrix": 2,
    "_scale_tri": 2,
    "_scale_u_matrix": 2,
    "_scale_v_matrix": 2,
    "_total_count": 0,
}
# A distribution of distrax, numpyro, TFP or SciPy, which divax cannot import to name its type.
LibraryObject = Any


def library_of(definition: object) -> str | None:
    """The library that defines a class or a method."""
    module = getattr(definition, "__module__", None) or ""
    return next((name for start, name in _PACKAGES.items() if module.startswith(start)), None)


def class_of(x: object) -> tuple[str | None, str]:
    """The library of an object's class, and that class's name."""
    kind = type(x)
    maker = getattr(vars(kind).get("sample"), "__module__", "")
    if maker.removeprefix("distrax._src.distributions.") in _STAND_INS:
        kind = kind.__bases__[-1]
    # TFP builds a twin class, such as _Independent, around parts that it cannot flatten.
    return library_of(kind), kind.__qualname__.removeprefix("_")


def refreshed(d: LibraryObject) -> LibraryObject:
    """A copy of a distribution, and of those inside it, with the batch shapes of their arrays."""
    libraries = {library_of(base) for base in type(d).__mro__}
    if "tfp" in libraries or not libraries & {"distrax", "numpyro"}:
        return d
    parts: list[tuple[LibraryObject, LibraryObject]] = []

    def part(x: Any) -> Any:
        if not hasattr(x, "log_prob"):
            return x
        parts.append((x, refreshed(x)))
        return parts[-1][1]

    fresh = copy.copy(d)
    vars(fresh).update(
        jax.tree.map(part, vars(d), is_leaf=lambda x: not isinstance(x, list | tuple | dict))
    )
    if vars(d).get("_batch_shape") is None:
        return fresh
    return _of_numpyro(fresh, parts) if "numpyro" in libraries else _of_distrax(fresh)


def _of_distrax(d: LibraryObject) -> LibraryObject:
    arrays = {name: x for name, x in vars(d).items() if isinstance(x, jax.Array | np.ndarray)}
    if hasattr(d, "bijector") and "_loc" not in arrays:
        d._batch_shape = None  # A Transformed works it out again.
        return d
    if not library_of(type(d).batch_shape.fget):
        return d
    event_rank = len(d.event_shape)
    ranks = {n: x.ndim - _DISTRAX_EVENT_RANKS.get(n, event_rank) for n, x in arrays.items()}
    rank = max(ranks.values())
    if (added := rank - len(d._batch_shape)) > 0:
        # Every array got the new axes in front, a shared scalar too, so they line up from there.
        for name, x in arrays.items():
            arrays[name] = x[(*[slice(None)] * added, *[None] * (rank - ranks[name]))]
            ranks[name] = rank
    d.__dict__.update(arrays)
    d._batch_shape = jnp.broadcast_shapes(*(x.shape[: ranks[n]] for n, x in arrays.items()))
    return d


def _of_numpyro(
    d: LibraryObject, parts: list[tuple[LibraryObject, LibraryObject]]
) -> LibraryObject:
    """`parts` pairs each distribution inside `d` with its refreshed copy."""
    stored = tuple(d.batch_shape)
    if parts and all(old.batch_shape == new.batch_shape for old, new in parts):
        return d
    if class_of(d) == ("numpyro", "ExpandedDistribution"):
        return _expanded_again(d, *parts[0])
    shapes = _parameter_batches(d) if library_of(type(d)) else []
    for old, new in parts:
        inner = len(old.batch_shape) - len(stored)  # Its axes that are an event of `d`.
        if inner < 0:  # It is shared by some of the rows, as a mixture's weights may be.
            new.__dict__.update(vars(_with_axes_of_one(old, new, -inner)))
        elif old.batch_shape[: len(stored)] == stored:
            shapes.append(new.batch_shape[: len(new.batch_shape) - inner])
    d._batch_shape = jnp.broadcast_shapes(*shapes) if shapes else stored
    return d


def _parameter_batches(d: LibraryObject) -> list[Shape]:
    batches = []
    for name, constraint in d.arg_constraints.items():
        try:
            event_rank = constraint.event_dim
        except NotImplementedError:
            continue
        if vars(d).get(name) is not None:
            shape = np.shape(vars(d)[name])
            batches.append(shape[: len(shape) - event_rank])
    return batches


def _with_axes_of_one(old: LibraryObject, new: LibraryObject, count: int) -> LibraryObject:
    """`new`, with `count` axes of length 1 behind the leading ones that it has and `old` lacks."""
    added = len(new.batch_shape) - len(old.batch_shape)
    if added <= 0:
        return new
    return refreshed(jax.tree.map(lambda x: jnp.expand_dims(x, range(added, added + count)), old))


def _expanded_again(d: LibraryObject, old: LibraryObject, new: LibraryObject) -> LibraryObject:
    """An `expand` of numpyro puts axes in front of its base's, and stretches those of length 1."""
    count = len(d.batch_shape) - len(old.batch_shape)
    added = max(len(new.batch_shape) - len(old.batch_shape), 0)
    own = new.batch_shape[added:]
    before, stretched = (x[len(x) - len(own) :] for x in (old.batch_shape, d.batch_shape))
    sizes = [to if was == 1 else now for was, to, now in zip(before, stretched, own, strict=True)]
    shape = (*new.batch_shape[:added], *d.batch_shape[:count], *sizes)
    return type(d)(_with_axes_of_one(old, new, count), shape)
