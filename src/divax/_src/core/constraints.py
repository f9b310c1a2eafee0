"""The values that a parameter may take, and the layout of a call on such parameters."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from divax._src.autodiff.linear import saturating
from divax._src.core.form import working_dtype
from divax._src.core.layout import Layout, broadcast_shapes, with_rank
from divax._src.core.sharding import split_alike
from divax._src.numerics.ratio import is_from_zero_to, is_positive


@dataclass(frozen=True)
class Constraint:
    """The valid values of a parameter.

    Attributes:
        holds: Whether each row's value is valid. It is false for NaN.
        requirement: Ends the sentence "p's scale must be ...", with a remedy if there is one.
        from_real: Maps any real numbers to valid values, so that `fit` can optimise them.
        to_real: Its inverse.
        filler: A valid value, which stands in for masked rows; for a matrix, its diagonal.
        event_rank: How many of the last axes belong to one row: 0, 1 or 2.
        steep: Whether ordinary gradients in it overflow float16, and so must saturate.
    """

    holds: Callable[[Array], Array]
    requirement: str
    from_real: Callable[[Array], Array] = lambda x: x
    to_real: Callable[[Array], Array] = lambda x: x
    filler: float = 1
    event_rank: int = 0
    steep: bool = False

    def vector(self) -> "Constraint":
        """The constraint on a vector whose every entry meets this one."""
        return replace(self, holds=lambda x: self.holds(x).all(-1), event_rank=self.event_rank + 1)

    def arranged(self, x: Array, layout: Layout, keep: Array | None = None) -> Array:
        """`x` in the layout's rank and dtype, with the filler in the masked rows."""
        x = (saturating(x) if self.steep else x).astype(layout.dtype)
        x = with_rank(x, len(layout.batch) + self.event_rank)
        if keep is None:
            return x
        x, keep = split_alike((x, keep), len(layout.batch))
        filler: Any = self.filler
        if self.event_rank == 2:
            filler = with_rank(filler * jnp.eye(x.shape[-1], dtype=x.dtype), x.ndim)
        return jnp.where(keep.reshape(keep.shape[:-1] + (1,) * self.event_rank), x, filler)

    def has_nan(self, x: Array) -> Array:
        """The rows with a NaN. That is passed on, and is no error."""
        return jnp.isnan(x).any(tuple(range(-self.event_rank, 0)))


REAL = Constraint(jnp.isfinite, "finite.")
POSITIVE = Constraint(is_positive, "positive and finite.", jnp.exp, jnp.log)
UNIT_INTERVAL = Constraint(
    lambda x: is_from_zero_to(x, 1),
    "from 0 to 1.",
    jax.nn.sigmoid,
    lambda x: jnp.log(x) - jnp.log1p(-x),
    filler=0.5,
    steep=True,
)


def layout_of_events(arrays: Mapping[str, tuple[Array, int]]) -> Layout:
    """The layout of a call on these arrays, each with its event rank. No axis holds classes."""
    shapes = {name: x.shape[: x.ndim - rank] for name, (x, rank) in arrays.items()}
    sizes = {
        name: set(x.shape[x.ndim - rank :]) if x.ndim >= rank else {0, 1}
        for name, (x, rank) in arrays.items()
        if rank
    }
    if len(set().union(*sizes.values())) > 1:
        listed = ", ".join(f"{name} {arrays[name][0].shape}" for name in sizes)
        raise ValueError(
            f"The last axes must have the same length, but the shapes are {listed}. Vectors need "
            "the shape (..., d), and matrices (..., d, d)."
        )
    batch = broadcast_shapes(shapes, "batch axes")
    return Layout(batch, 0, len(batch), working_dtype(*(x for x, _ in arrays.values())))
