"""A teacher of which only the likeliest classes were kept."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array, lax

from divax.distributions.categorical import Categorical, Logits, as_int32, positive_problem
from divax.distributions.form import Numbers, real_array, working_dtype
from divax.distributions.layout import Layout, Shape, with_rank
from divax.distributions.pairing import log_probabilities
from divax.distributions.problems import Problem, raise_first
from divax.distributions.tempering import tempered
from divax.kernels.class_axis import ClassAxis
from divax.kernels.roles import Features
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

    Examples:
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
        form = tempered(
            logits if isinstance(logits, Logits) else Logits(logits), temperature, "logits"
        )
        assert isinstance(form, Logits)
        raise_first(
            [positive_problem(real_array(temperature, "temperature")[..., None], "temperature")]
        )
        if not 1 <= k <= form.shape[-1]:
            raise ValueError(
                f"k must be from 1 to the number of classes, {form.shape[-1]}, not {k}."
            )
        log_probs, axis = log_probabilities(form), ClassAxis(form.shape[-1])
        listed, indices = lax.top_k(log_probs, k)
        # Of equal classes, top_k lists the first. A scatter would not pass under Explicit axes.
        least, last = listed[..., -1:], indices[..., -1:]
        unlisted = (log_probs < least) | ((log_probs == least) & (axis.index(listed.ndim) > last))
        others = jnp.where(unlisted, log_probs, -jnp.inf)
        return cls(listed, indices, log_tail=log_sum_exp(others, axis)[..., 0])

    @property
    def mass(self) -> Array:
        """The share of each row's probability that the k classes hold."""
        probs = jnp.exp(self.log_probs.astype(working_dtype(self.log_probs)))
        return jnp.minimum(jnp.sum(probs, axis=-1), 1)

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
        log_tail = self.log_tail
        if log_tail is not None and log_tail.ndim == self.indices.ndim - 1:
            log_tail = with_rank(log_tail, rank - 1)
        elif log_tail is not None and log_tail.ndim:
            log_tail = with_rank(log_tail, rank)
        return TopKRows(
            Features(
                with_rank(self.log_probs if floating else self.log_probs.astype(layout.dtype), rank)
            ),
            Features(with_rank(as_int32(self.indices), rank)),
            layout.option(log_tail, "TopK's log_tail"),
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
            rows.misses_one(),
            f"{name}'s probabilities sum to more than 1, so its log_probs are not normalised. "
            "If they are logits, use TopK.from_logits on the whole row."
            if self.log_tail is None
            else f"{name}'s log_probs and log_tail do not make up a mass of 1. Give both as "
            "logarithms of probabilities, or use TopK.from_logits on the whole row.",
        )
