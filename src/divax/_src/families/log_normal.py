"""Log-normal distributions."""

from typing import Self

import jax.numpy as jnp
from jax import Array

from divax._src.families.normal import Gaussian, gaussian_kl, gaussian_renyi, minus_log
from divax._src.families.points import Chart
from divax._src.families.renyi_orders import off_zero
from divax._src.families.scales import log_times
from divax._src.numerics.ratio import is_positive, saturate


class LogNormal(Gaussian):
    """The exponentials of independent normal variables. It takes the arguments of `Normal`.

    Its divergences are those of the normals, and its entropy is theirs plus E log x = `loc`.

    Examples:
        >>> print(f"{dx.entropy(dx.LogNormal(1.0, 1.0)):.4f}")
        2.4189
    """

    _image = Chart.LOG
    _charts = (Chart.LOG,)
    _kl_divergence = gaussian_kl
    _renyi_divergence = gaussian_renyi

    def _entropy(self) -> Array:
        return self._normal_entropy() + self.loc

    def _cross_entropy(self, q: Self) -> Array:
        return self._normal_cross_entropy(q) + self.loc

    def _renyi_entropy(self, alpha: Array) -> Array:
        order, _ = off_zero(alpha)
        skew = self.loc + self.sigma * (self.sigma * ((1 - order) / (2 * order)))
        return self._normal_renyi_entropy(alpha) + skew

    def _log_prob(self, x: Array) -> Array:
        inside = is_positive(x)
        x = jnp.where(inside, x, 1)
        u = log_times(x, constant=1)
        # Beside a small σ, the rounding of u would show.
        shift = jnp.where(abs(u) > 8 * self.sigma, minus_log(self.loc, x), self.loc - u)
        return jnp.where(inside, self._standard_score(self.over_sigma(shift)) - u, -jnp.inf)

    def _mode(self) -> Array:
        return jnp.exp(self.loc - saturate(self.sigma) ** 2)
