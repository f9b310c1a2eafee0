"""Beta distributions: Dirichlet distributions of two components, with no axis for them."""

import functools
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from divax._src.core.constraints import POSITIVE
from divax._src.core.layout import Shape
from divax._src.families import dirichlet, gamma
from divax._src.families.base import Conversion, Family, Parameter
from divax._src.families.noise import log_gamma_ratio
from divax._src.families.points import Chart, Point
from divax._src.families.renyi_orders import by_tilting
from divax._src.numerics.double_word import two_sum
from divax._src.numerics.log_gamma import h
from divax._src.numerics.ratio import is_from_zero_to


def _ordered(formula: Callable[..., Array], *pairs: Array) -> Array:
    """Puts first in each pair the component that is larger in the first, and runs the formula."""
    first = pairs[0] >= pairs[1]
    parts = []
    for pair in zip(pairs[::2], pairs[1::2], strict=True):
        # Under explicit sharding, a select can only be transposed if all three are split alike.
        a, b = (x * jnp.ones_like(first, x.dtype) for x in pair)
        parts += [jnp.where(first, a, b), jnp.where(first, b, a)]
    return formula(*parts, None, rowwise=False)


_kl = functools.partial(_ordered, dirichlet.kl)


def _diverges(a: Array, b: Array) -> Array:
    return (a <= 0) | (b <= 0)


class Beta(Family):
    """Independent beta distributions: one value for each element.

    Args:
        a: The positive weight of 1.
        b: The positive weight of 0. Broadcasts against `a`.

    Examples:
        >>> print(f"{dx.entropy(dx.Beta(2.0, 2.0)):.4f}")
        -0.1251
    """

    a: Parameter = Parameter(POSITIVE)
    b: Parameter = Parameter(POSITIVE)
    reparameterized = True
    _charts = (Chart.LOGIT,)

    @classmethod
    def _conversions(cls) -> list[Conversion]:
        return [Conversion(dirichlet.Dirichlet, Beta, _as_beta)]

    def _entropy(self) -> Array:
        return _ordered(dirichlet.entropy, self.a, self.b)

    def _cross_entropy(self, q: Self) -> Array:
        return _ordered(dirichlet.cross_entropy, self.a, self.b, q.a, q.b)

    def _kl_divergence(self, q: Self) -> Array:
        return _kl(self.a, self.b, q.a, q.b)

    def _renyi_divergence(self, q: Self, alpha: Array) -> Array:
        return by_tilting(_kl, (self.a, self.b), (q.a, q.b), alpha, _diverges)

    def _renyi_entropy(self, alpha: Array) -> Array:
        flat = [jnp.ones_like(alpha)] * 2
        entropy = functools.partial(_ordered, dirichlet.entropy)
        return by_tilting(_kl, (self.a, self.b), flat, alpha, _diverges, entropy)

    def _log_prob(self, x: Array) -> Array:
        """log Gamma(x; a, n) + log Gamma(1 - x; b, n) + h(n), for n = a + b."""
        a = self.a
        b = self.b
        inside = is_from_zero_to(x, 1)
        x = jnp.where(inside, x, 0.5)
        lost = two_sum(jnp.ones_like(x), -lax.stop_gradient(x)).lo
        value = gamma.log_kernel(a, a + b, x, None) + gamma.log_kernel(b, a + b, 1 - x, lost)
        infinite = jnp.where(inside, gamma.at_zero(a, x) + gamma.at_zero(b, 1 - x), -jnp.inf)
        return jnp.where(infinite == 0, value + (h(a + b) - h(a) - h(b)), infinite)

    def _standard_score(self, delta: Array) -> Array:
        """The score at log-odds that are `delta` above those of the mean."""
        return _ordered(dirichlet.standard_score, self.a, self.b, delta, jnp.zeros_like(delta))

    def _score(self, point: Point) -> Array:
        hi, lo = gamma.log_mean(self.a, self.b)
        return self._standard_score(point.minus(hi) - lo)

    def _draw(self, key: Array, shape: Shape) -> tuple[Point, Array]:
        hi, lo = gamma.log_mean(self.a, self.b)
        a_key, b_key = jax.random.split(key)
        delta = log_gamma_ratio(a_key, self.a, shape) - log_gamma_ratio(b_key, self.b, shape)
        return Point(hi, lo + delta, chart=Chart.LOGIT), self._standard_score(delta)

    def _mode(self) -> Array:
        pair = jnp.stack(jnp.broadcast_arrays(self.a, self.b), -1)
        return dirichlet.Dirichlet(pair)._mode()[..., 0]


def _as_beta(form: dirichlet.Dirichlet) -> Beta:
    if form.event_shape != (2,):
        raise ValueError(
            f"A Beta pairs only with a Dirichlet of 2 components, not of {form.event_shape[0]}."
        )
    return Beta(form.concentration[..., 0], form.concentration[..., 1])
