"""Exponential distributions: gamma distributions of concentration 1, which need no log Γ."""

import math
from typing import Self

import jax.numpy as jnp
from jax import Array

from divax._src.autodiff.slopes import Slopes, with_slopes
from divax._src.core.constraints import POSITIVE
from divax._src.core.layout import Shape
from divax._src.families.base import Conversion, Family, Parameter, cross_entropy_from
from divax._src.families.gamma import Gamma, shortfall
from divax._src.families.noise import open_uniform
from divax._src.families.renyi_orders import (
    exponential_renyi_entropy,
)
from divax._src.families.scales import log_times, scale_kl, scale_renyi
from divax._src.numerics.logarithms import log1p
from divax._src.numerics.ratio import (
    divide,
    log_quotient,
    relative_excess,
)


def _log_density_slopes(rate: Array, x: Array) -> Slopes:
    return divide(shortfall(jnp.ones_like(x), rate, x), rate), -rate


@with_slopes(_log_density_slopes)
def _log_density(rate: Array, x: Array) -> Array:
    return log_times(rate, constant=1) - rate * x


class Exponential(Family):
    """Independent exponential distributions, with density rate exp(-rate x). Pairs with `Gamma`.

    Args:
        rate: Positive: 1 over the mean.

    Examples:
        >>> print(f"{dx.kl_divergence(dx.Exponential(1.0), dx.Exponential(2.0)):.4f}")
        0.3069
    """

    rate: Parameter = Parameter(POSITIVE)
    reparameterized = True
    fixed_support = True

    @classmethod
    def _conversions(cls) -> list[Conversion]:
        return [Conversion(Exponential, Gamma, lambda x: Gamma(jnp.ones_like(x.rate), x.rate))]

    def _entropy(self) -> Array:
        return -log_times(self.rate, constant=1 / math.e)

    def _cross_entropy(self, q: Self) -> Array:
        direct = divide(q.rate, self.rate) - log_times(q.rate, constant=1)
        return cross_entropy_from(direct, self._entropy(), self._kl_divergence(q))

    def _kl_divergence(self, q: Self) -> Array:
        return scale_kl(q.rate, self.rate)

    def _renyi_divergence(self, q: Self, alpha: Array) -> Array:
        x = log_quotient(q.rate, self.rate)
        excess = relative_excess(q.rate, self.rate)
        return scale_renyi(x, alpha, excess)

    def _renyi_entropy(self, alpha: Array) -> Array:
        return exponential_renyi_entropy(alpha) - log_times(self.rate, constant=1)

    def _log_prob(self, x: Array) -> Array:
        inside = (x >= 0) & (x < jnp.inf)
        return jnp.where(inside, _log_density(self.rate, jnp.where(inside, x, 0)), -jnp.inf)

    def _sample(self, key: Array, shape: Shape) -> Array:
        return -log1p(-open_uniform(key, shape, self.rate.dtype)) / self.rate

    def _mode(self) -> Array:
        return 0 * self.rate
