"""A teacher of which only the likeliest classes were kept."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array, lax

from divax.distributions.categorical import Categorical, Logits, as_int32
from divax.distributions.form import Numbers, working_dtype
from divax.distributions.layout import Layout, Shape, with_rank
from divax.distributions.pairing import log_probabilities
from divax.distributions.problems import Problem
from divax.kernels.buckets import split_listed
from divax.kernels.class_axis import ClassAxis
from divax.kernels.roles import Features
from divax.kernels.rows import SUM_TOLERANCE
from divax.kernels.top_k import TopKRows, log_sum_exp


@dataclass(frozen=True, eq=False)
class TopK(Categorical):
    """The k largest log-probabilities of a distribution.

    All other classes form one bucket, on both sides of a measure. So a divergence is never
    above its full value, and equals it when k is the number of classes.

    Args:
        log_probs: Shape `(..., k)`, normalised over all classes and not just these.
        indices: Their class numbers, of the same shape, with no repeats in a row.
        log_tail: Shape `(...)`: the log of the other classes' mass. By default it is inferred
            from `log_probs`, whose rounding hides a mass below about 1e-7.

    Example:
        >>> teacher = dx.TopK.from_logits(jnp.log(jnp.array([0.5, 0.3, 0.1, 0.1])), k=2)
        >>> print(f"{teacher.mass:.2f} {dx.kl_divergence(teacher, dx.Logits(jnp.zeros(4))):.4f}")
        0.80 0.2180
    """

    log_probs: Any
    indices: Any
    _: KW_ONLY
    log_tail: Any = None
    event_ranks: ClassVar = {"log_probs": 1, "indices": 1, "log_tail": 0}
    classes_last: ClassVar = True
    lists_classes: ClassVar = True

    def __post_init__(self) -> None:
        self._convert("log_probs", "indices", "log_tail")
        if not jnp.issubdtype(self.indices.dtype, jnp.integer):
            raise TypeError(
                f"TopK's indices must be integers, not {self.indices.dtype}. "
                "The order is TopK(log_probs, indices)."
            )

    @classmethod
    def from_logits(cls, logits: Numbers | Logits, k: int, temperature: Numbers = 1.0) -> Self:
        """The k likeliest classes of `softmax(logits / temperature)`, with their exact tail."""
        form = logits if isinstance(logits, Logits) else Logits(logits, temperature)
        if not 1 <= k <= form.shape[-1]:
            raise ValueError(
                f"k must be from 1 to the number of classes, {form.shape[-1]}, not {k}."
            )
        log_probs, axis = log_probabilities(form), ClassAxis(form.shape[-1])
        indices = lax.top_k(lax.stop_gradient(log_probs), k)[1]
        listed, others = split_listed(log_probs, indices, axis, -jnp.inf)
        return cls(listed, indices, log_tail=log_sum_exp(others, axis)[..., 0])

    @property
    def mass(self) -> Array:
        """The share of each row's probability that the k classes hold."""
        return jnp.minimum(self._sum(), 1)

    def _sum(self) -> Array:
        return jnp.sum(jnp.exp(self.log_probs.astype(working_dtype(self.log_probs))), axis=-1)

    @property
    def shape(self) -> Shape:
        if self.log_probs.shape != self.indices.shape or self.indices.shape[-1:] in ((), (0,)):
            raise ValueError(
                f"TopK has log_probs of shape {self.log_probs.shape} and indices of shape "
                f"{self.indices.shape}. Both need the shape (..., k), with k at least 1."
            )
        return tuple(self.indices.shape)

    @property
    def arrays(self) -> tuple[Array, ...]:
        return (self.log_probs,)

    def rows(self, layout: Layout) -> TopKRows:
        rank = len(layout.batch) + 1
        floating = jnp.issubdtype(self.log_probs.dtype, jnp.floating)
        return TopKRows(
            Features(
                with_rank(self.log_probs if floating else self.log_probs.astype(layout.dtype), rank)
            ),
            Features(with_rank(as_int32(self.indices), rank)),
            None
            if self.log_tail is None
            else with_rank(self.log_tail.astype(layout.dtype)[..., None], rank),
        )

    def problems(self, name: str, layout: Layout) -> Iterator[Problem]:
        rows = self.rows(layout)
        yield Problem(
            rows.repeats(), f"{name} has repeated indices in a row. List each class once."
        )
        yield Problem(
            rows.out_of_range(layout.classes or None),
            f"{name} has an index out of range. Check that both sides share one vocabulary.",
        )
        yield Problem(
            with_rank(self._sum()[..., None], len(layout.batch) + 1) > 1 + SUM_TOLERANCE,
            f"{name}'s probabilities sum to more than 1, so its log_probs are not normalised. "
            "If they are logits, use TopK.from_logits on the whole row.",
        )
