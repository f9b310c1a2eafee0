"""Counts how often each label, or each pair of labels, occurs."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from divax._src.core.debugging import explain
from divax._src.core.form import positive_integer, real_array
from divax._src.core.indexes import check_indexes
from divax._src.core.problems import Problem, is_concrete
from divax._src.core.sharding import replicated

# A larger table, that nobody asked for, means that the labels are identifiers.
_MOST_CELLS = 2**26
_RENUMBER = (
    "To number any labels, use np.unique({0}, return_inverse=True)[1]; for two data sets that you "
    "will compare, on both joined together."
)


def histogram(columns: Mapping[str, Any], classes: int | Sequence[int] | None) -> Array:
    """A table with an axis for each column. If a traced label is no class, it is all -1."""
    labels = {name: _column(x, name) for name, x in columns.items()}
    if len({len(x) for x in labels.values()}) > 1:
        lengths = " and ".join(str(len(x)) for x in labels.values())
        raise ValueError(f"x and y need one label for each observation, but have {lengths}.")
    check_indexes(columns)
    given = classes if isinstance(classes, Sequence) else [classes] * len(labels)
    if len(given) != len(labels):
        raise ValueError(f"classes must be a number, or one for each column, not {classes!r}.")
    shape = tuple(map(_class_count, labels, labels.values(), given))
    if classes is None and math.prod(shape) > _MOST_CELLS:
        raise ValueError(
            f"The largest labels ask for a table of shape {shape}. If that is meant, pass "
            f"classes={shape}. {_RENUMBER.format('x')}"
        )
    counts = _counted(list(labels.values()), shape)
    if not all(map(is_concrete, labels.values())):  # Otherwise a bad label has raised above.
        text = f"from_samples has a label that is no class number below {shape}. Raise classes=."
        explain(counts.ravel()[0] < 0, lambda: [Problem(jnp.ones(1, bool), text)])
    return counts


def _column(labels: Any, name: str) -> Array:
    try:
        x = real_array(labels, name)
    except TypeError as error:
        if np.ma.is_masked(labels):
            raise
        raise TypeError(f"{name} must hold class numbers. {_RENUMBER.format(name)}") from error
    if x.ndim == 0 or x.shape[1:] not in ((), (1,)):
        raise ValueError(
            f"{name} must be one column of labels, but has shape {x.shape}. To count them all "
            f"together, pass {name}.ravel(); for a histogram of each row, use jax.vmap."
        )
    return x


def _class_count(name: str, x: Array, classes: int | None) -> int:
    """The number of classes, once the labels that can be read have been checked against it."""
    count = None if classes is None else positive_integer(classes, "classes")
    if not is_concrete(x):
        if count is None:
            raise TypeError("Under jit or vmap the labels cannot be read, so pass classes=.")
        return count
    values = np.asarray(x, np.float64)
    if not np.isfinite(values).all():
        raise ValueError(f"{name} has missing or infinite labels. Drop those observations.")
    if (values % 1).any():
        raise ValueError(
            f"{name} must hold whole class numbers. Bin continuous values with np.digitize, or "
            "use knn_entropy, knn_kl_divergence or knn_mutual_information."
        )
    if (values < 0).any():
        raise ValueError(
            f"{name} has negative labels. If they are padding, drop them. {_RENUMBER.format(name)}"
        )
    needed = int(values.max(initial=0)) + 1
    if count is not None and count < needed:
        raise ValueError(f"{name} has the label {needed - 1}, so classes must be over {count}.")
    return count or needed


@functools.partial(jax.jit, static_argnums=1)
def _counted(columns: Sequence[Array], shape: tuple[int, ...]) -> Array:
    cell = jnp.int32(0)
    valid = jnp.array(True)
    cells = math.prod(shape)
    for column, classes in zip(columns, shape, strict=True):
        labels = replicated(column).reshape(-1)
        index = labels.astype(jnp.int32)
        valid &= (index.astype(labels.dtype) == labels) & (index >= 0) & (index < classes)
        cell = cell * classes + index
    # One more cell counts the labels that are no class.
    cell = jnp.where(valid, cell, cells)
    counts = jnp.zeros(cells + 1, jnp.int32).at[cell].add(1, wrap_negative_indices=False)
    return jnp.where(counts[-1] == 0, counts[:-1], -1).reshape(shape)
