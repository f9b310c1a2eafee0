"""The conformance checks of a parametric family."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import mpmath
import numpy as np
from jax import Array

from divax._src.core.form import Numbers
from divax._src.families.base import Family
from divax._src.measures.chi_squared import chi_squared_divergence
from divax._src.measures.cross_entropy import cross_entropy
from divax._src.measures.entropy import entropy
from divax._src.measures.hellinger import bhattacharyya_distance, hellinger_distance
from divax._src.measures.jeffreys import jeffreys_divergence
from divax._src.measures.kl import kl_divergence
from divax._src.measures.renyi import renyi_divergence
from divax._src.testing.common import (
    check_refusal,
    check_special_rows,
    run_checks,
    values_and_gradients,
)
from divax._src.testing.exact import (
    exact,
    require_gradients,
    require_values,
    rounded,
    row_gradients,
)
from divax._src.testing.transforms import check_transforms

CHECKS = ("accuracy", "edges", "transforms")
# The rows of P beside which Q is put at two small distances, and at none.
_NEAR = [0, 1, 1]
Reference = Callable[..., Any]


def check_family(
    make: Callable[[Array], Family],
    references: Mapping[Callable[..., Array], Reference],
    p: Numbers,
    q: Numbers,
    *,
    invalid: Numbers,
    tolerance: float = 1e-5,
    gradient_tolerance: float = 1e-4,
    checks: Sequence[str] = CHECKS,
) -> None:
    """Raises `AssertionError` unless a family keeps the promises of divax's own.

    | Check | What it holds to the references |
    |---|---|
    | `"accuracy"` | Values and gradients on the given rows, and on rows with Q near and at P |
    | `"edges"` | Masked, NaN and invalid rows; a weighted mean |
    | `"transforms"` | `vmap`, both modes to second order, `checkpoint`, `scan` and `shard_map` |

    Args:
        make: Builds the form from an array whose last axis holds one row's parameters.
        references: For each function of P and Q to check, its true value. That takes the two rows
            of parameters as mpmath numbers. `by_quadrature` derives them from a density.
        p: Rows of P's parameters. The first two should be easy, as the transforms use them.
        q: As many rows of Q's.
        invalid: One row that is no distribution.
        tolerance: The relative error of values from 1e-10 up.
        gradient_tolerance: That of their gradients, in P and in Q, relative to a row's norm. The
            transforms, which take second derivatives too, get twice this.
        checks: Which checks to run.

    Examples:
        >>> import mpmath
        >>> from divax import testing
        >>> def textbook(p, q):
        ...     ratio, z = p[1] / q[1], (p[0] - q[0]) / q[1]
        ...     return (ratio**2 + z**2 - 1) / 2 - mpmath.log(ratio)
        >>> testing.check_family(
        ...     lambda x: dx.Normal(x[..., 0], x[..., 1]),
        ...     {dx.kl_divergence: textbook},
        ...     p=[[0, 1], [3, 0.5]],
        ...     q=[[1, 2], [2, 0.25]],
        ...     invalid=[0, -1],
        ...     checks=["accuracy"],
        ... )
    """
    a, b, bad = (np.asarray(x, np.float32) for x in (p, q, invalid))
    if a.ndim != 2 or len(a) < 2 or a.shape != b.shape or bad.shape != a.shape[1:]:
        raise ValueError(
            f"p, q and invalid have shapes {a.shape}, {b.shape} and {bad.shape}. Give p and q at "
            "least two rows of parameters each, and invalid one row."
        )
    for measure, reference in references.items():
        subject = _Subject(make, measure, reference, a, b, bad, tolerance, gradient_tolerance)
        run_checks(subject, checks, CHECKS, digits=36)


def entropy_of_p(p: Family, q: Family, **keywords: Any) -> Array:
    """`entropy`, as the function of P and Q that `check_family` takes."""
    return entropy(p, **keywords)


def by_quadrature(
    log_density: Callable[..., Any],
    support: Callable[..., Sequence[Any]],
    orders: Sequence[float] = (),
) -> dict[Callable[..., Array], Reference]:
    """References for entropy, cross-entropy and KL that integrate a density in one dimension.

    Args:
        log_density: `log_density(x, *parameters)` in mpmath.
        support: Takes the parameters, and returns the ends of the support. Between them, list
            any kink or narrow peak.
        orders: If any are given, there are references for Rényi's divergence at each, and for
            Jeffreys, Hellinger, Bhattacharyya and χ². Choose rows whose integrals converge.
    """

    def expectation(p: Sequence[Any], q: Sequence[Any], term: Callable[[Any, Any], Any]) -> Any:
        def integrand(x: Any) -> Any:
            log_p = log_density(x, *p)
            return mpmath.exp(log_p) * term(log_p, log_density(x, *q))

        own = support(*p)
        inner = (x for x in support(*q) if own[0] < x < own[-1])
        return mpmath.quad(integrand, sorted({*own, *inner}))

    def renyi(p: Sequence[Any], q: Sequence[Any], alpha: float) -> Any:
        beta = mpmath.mpf(alpha) - 1
        excess = expectation(p, q, lambda log_p, log_q: mpmath.expm1(beta * (log_p - log_q)))
        return mpmath.log1p(excess) / beta

    kl = partial(expectation, term=operator.sub)
    return (from_renyi(kl, renyi, orders) if orders else {}) | {
        entropy_of_p: lambda p, q: expectation(p, p, lambda log_p, log_q: -log_p),
        cross_entropy: partial(expectation, term=lambda log_p, log_q: -log_q),
        kl_divergence: kl,
    }


def from_renyi(
    kl: Reference, renyi: Reference, orders: Sequence[float]
) -> dict[Callable[..., Array], Reference]:
    """References for the measures that follow from `kl(p, q)` and `renyi(p, q, alpha)`."""
    return {
        **{partial(renyi_divergence, alpha=x): partial(renyi, alpha=x) for x in orders},
        jeffreys_divergence: lambda p, q: kl(p, q) + kl(q, p),
        bhattacharyya_distance: lambda p, q: renyi(p, q, 0.5) / 2,
        hellinger_distance: lambda p, q: mpmath.sqrt(abs(mpmath.expm1(-renyi(p, q, 0.5) / 2))),
        chi_squared_divergence: lambda p, q: mpmath.expm1(renyi(p, q, 2)),
    }


@dataclass(frozen=True)
class _Subject:
    make: Callable[[Array], Family]
    measure: Callable[..., Array]
    reference: Reference
    p: np.ndarray
    q: np.ndarray
    invalid: np.ndarray
    tolerance: float
    gradient_tolerance: float

    def _ours(self, p: Any, q: Any, **keywords: Any) -> Array:
        return self.measure(self.make(p), self.make(q), **keywords)

    def _exact(self, p: np.ndarray, q: np.ndarray) -> np.ndarray:
        return np.array([self.reference(*rows) for rows in zip(exact(p), exact(q), strict=True)])

    def accuracy(self) -> None:
        distances = np.array([[1e-2], [2e-4], [0]])
        noise = np.random.default_rng(0).uniform(0.5, 1, self.p[_NEAR].shape) * distances
        near = (self.p[_NEAR] * (1 + noise * (-1) ** np.arange(noise.shape[1]))).astype(np.float32)
        p = np.vstack([self.p, self.p[_NEAR]])
        q = np.vstack([self.q, near])
        values, *gradients = values_and_gradients(self._ours, p, q)
        expected = rounded(self._exact(p, q))
        name = getattr(self.measure, "__name__", self.measure)
        require_values(values, expected, self.tolerance, f"{name}")
        covered = (abs(expected) >= 1e-10) & (abs(expected) < 1e20) & (p != q).any(-1)
        p = p[covered]
        q = q[covered]
        in_p = row_gradients(lambda x: self._exact(x, q), p)
        require_gradients(gradients[0][covered], in_p, self.gradient_tolerance, f"{name} in P")
        in_q = row_gradients(lambda x: self._exact(p, x), q)
        require_gradients(gradients[1][covered], in_q, self.gradient_tolerance, f"{name} in Q")

    def edges(self) -> None:
        names = ["easy", "equal", "masked", "invalid", "NaN"]
        first, second = self.p[:2]
        blank = np.full_like(self.invalid, np.nan)
        p = np.array([first, second, blank, self.invalid, blank])
        q = np.array([self.q[0], second, blank, first, first])
        mask = np.array([name != "masked" for name in names])
        values, *gradients = values_and_gradients(partial(self._ours, mask=mask), p, q)
        expected = self._exact(p[:2], q[:2])
        require_values(values[:2], expected, self.tolerance, "easy and equal rows")
        check_special_rows(values, gradients, names)
        check_refusal(lambda: self._ours(p, q, mask=mask))
        mean = self._ours(p, q, row_weights=np.array([3, 1, 0, 0, 0]), reduction="mean")
        require_values(mean, expected @ [3, 1] / 4, self.tolerance, "a weighted mean")

    def transforms(self) -> None:
        check_transforms(
            self._ours, self._exact, self.p[:2], self.q[:2], 2 * self.gradient_tolerance
        )
