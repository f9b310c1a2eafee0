"""What the families' Rényi measures share. β is α - 1."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from divax._src.numerics.logarithms import log
from divax._src.numerics.ratio import log1p_excess_near_zero, saturate


def finite_order(alpha: Array) -> Array:
    """α, at most 1/eps². By that order, a divergence with a finite limit has reached it."""
    largest = float(jnp.finfo(alpha.dtype).eps) ** -2
    return jnp.where(alpha > largest, largest, alpha)


def skewed(alpha: Array) -> tuple[Array, Array, Array]:
    """Whether to exchange P and Q, the β to use then, and a factor for the result.

    Formulas about P cancel as α nears 0. But D_α(P‖Q) = α/(1 - α) D_(1 - α)(Q‖P).
    """
    swap = alpha < 0.5
    low = jnp.where(swap, alpha, 0.5)
    return swap, jnp.where(swap, -alpha, finite_order(alpha) - 1), low / (1 - low)


def by_tilting(
    kl: Callable[..., Array],
    p: Sequence[Array],
    q: Sequence[Array],
    alpha: Array,
    diverges: Callable[..., Array],
    entropy: Callable[..., Array] | None = None,
) -> Array:
    """Rényi's divergence in an exponential family, from its KL.

    p^α q^(1 - α) is proportional to the member R whose natural parameters are α p + (1 - α) q, and

        D = KL(R‖Q) + KL(R‖P) α/(1 - α) = KL(P‖Q) + KL(P‖R)/β.

    The first has no negative term for α < 1, and the second has none for α > 1.

    Args:
        kl: Takes one side's parameters, the other's, and then what rounding has taken from each
            of their differences (second less first).
        p: P's natural parameters, which are positive.
        q: Q's.
        alpha: The order, at the parameters' rank.
        diverges: Takes R's parameters, and says where they are no distribution.
        entropy: Takes one side's parameters. If it is given, Q's stand for the constant density 1,
            to which KL is minus the entropy, and the result is Rényi's entropy of P.
    """
    eps = float(jnp.finfo(alpha.dtype).eps)
    alpha = finite_order(alpha)
    below = alpha < 1
    at_one = alpha == 1
    # At α = 1 the second term is 0. A small step gives its slope in α.
    beta = jnp.where(at_one, eps, alpha - 1)
    weight = jnp.where(below, -alpha, jnp.where(at_one, (alpha - 1) / eps, 1)) / beta
    sides = list(zip(p, q, strict=True))
    tilted = [jnp.where(below, alpha * a - beta * b, a + beta * (a - b)) for a, b in sides]
    outside = diverges(*tilted) & ~below

    centre = [jnp.where(below, r, a) for r, a in zip(tilted, p, strict=True)]

    def from_centre(other: Sequence[Array], steps: Array) -> Array:
        """KL from R or P to `other`, whose exact distance from there is `steps` times q - p."""
        lost = (
            jnp.where(abs(y - x) < x / 2, steps * (b - a) - (y - x), 0)
            for x, y, (a, b) in zip(centre, other, sides, strict=True)
        )
        return kl(*centre, *other, *map(lax.stop_gradient, lost))

    second = [jnp.where(below | outside, a, r) for r, a in zip(tilted, p, strict=True)]
    term = weight * saturate(from_centre(second, jnp.where(outside, 0, -abs(beta))))
    term += jnp.where(outside & ~at_one, jnp.inf, 0)
    if entropy is not None:
        return entropy(*centre) - term
    return from_centre(q, jnp.where(below, alpha, 1)) + term


def off_zero(alpha: Array) -> tuple[Array, Array]:
    """A positive, finite order, and `inf` where α is 0: the log of an unbounded support's size."""
    return jnp.where(alpha == 0, 1, finite_order(alpha)), jnp.where(alpha == 0, jnp.inf, 0)


def exponential_renyi_entropy(alpha: Array) -> Array:
    """log α/(α - 1), that of the standard exponential distribution."""
    alpha, infinite = off_zero(alpha)
    near = (alpha > 0.5) & (alpha < 2)
    series = 1 + log1p_excess_near_zero(jnp.where(near, alpha - 1, 0))
    return jnp.where(near, series, log(alpha) / jnp.where(near, 1, alpha - 1)) + infinite
