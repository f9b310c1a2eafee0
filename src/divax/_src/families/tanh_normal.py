"""The tanh of a normal variable u. Its entropy is the normal's less 2 E log cosh u.

Gauss-Hermite quadrature of that fails for a wide normal, to which log cosh looks like the kink of
|u|. But log cosh u = E |u + L| - log 2, where L has the density sech²/2. And L is a normal variable
whose standard deviation K has Kolmogorov's distribution. So

    E log cosh u = E F(μ, √(σ² + K²)) - log 2,

where F(μ, s) = μ erf(μ / s√2) + s √(2/π) exp(-μ² / 2s²) is the mean of a folded normal. That is
smooth in log K at every μ and σ, and the trapezoid rule in log K needs about a dozen nodes.
"""

import functools
import math
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from divax._src.autodiff.slopes import Slopes, with_slopes
from divax._src.families.normal import Gaussian, Normal, gaussian_kl, gaussian_renyi
from divax._src.families.points import Chart, Point, tanh_edge
from divax._src.families.scales import log_times
from divax._src.numerics import double_word
from divax._src.numerics.normal_tail import log_normal_tail
from divax._src.numerics.ratio import Ratio, quotient, saturate


@functools.cache
def _nodes(dtype: np.dtype) -> list[tuple[float, float]]:
    """Values of K and their weights. Its density is 8K Σ (-1)^(n-1) n² exp(-2n²K²)."""
    span = (0.27, 2.8, 12) if dtype == jnp.float32 else (0.18, 4.2, 30)
    k = np.geomspace(*span)
    n = np.arange(1, 50)[:, None]
    weights = k**2 * (-((-1.0) ** n) * n**2 * np.exp(-2 * (n * k) ** 2)).sum(0)
    return list(zip(k.tolist(), (weights / weights.sum()).tolist(), strict=True))


def _folded(loc: Array, scale: Array) -> tuple[Array, Array, Array]:
    """The means over K of F's slope in μ, of s times its slope in s, and of that slope over s."""
    in_loc = times = over = jnp.zeros_like(loc * scale)
    unit = lax.stop_gradient(jnp.maximum(scale, 1))  # Keeps σ² from overflowing.
    inverse_unit = quotient(1.0, unit)
    for k, weight in _nodes(loc.dtype):
        square = (scale * inverse_unit) ** 2 + (k * inverse_unit) ** 2
        inverse = lax.rsqrt(square)
        z = jnp.clip(loc * inverse_unit * inverse * math.sqrt(0.5), -30, 30)
        bell = weight * math.sqrt(2 / math.pi) * jnp.exp(-z * z) * inverse
        in_loc = in_loc + weight * lax.erf(z)
        times = times + bell * square
        over = over + bell
    return in_loc, times * unit, over * inverse_unit


def _mean_log_cosh_slopes(loc: Array, scale: Array) -> Slopes:
    in_loc, _, over = _folded(loc, scale)
    return in_loc, scale * over


@with_slopes(_mean_log_cosh_slopes)
def _mean_log_cosh(loc: Array, scale: Array) -> Array:
    in_loc, times, _ = _folded(loc, scale)
    return loc * in_loc + times - math.log(2)


def _atanh_minus_slopes(x: Array, loc: Array, sigma: Array) -> Slopes:
    return 1 / ((1 - x) * (1 + x)), -jnp.ones_like(loc)


@with_slopes(_atanh_minus_slopes)
def _atanh_minus(x: Array, loc: Array, sigma: Array) -> Array:
    """`atanh(x) - loc`. Beside a small σ, atanh has two floats, or its rounding shows."""
    u = Ratio(1 + x, 1 - x, 2 * x).log / 2
    up = double_word.two_sum(jnp.ones_like(x), x)
    down = double_word.two_sum(jnp.ones_like(x), -x)
    twice = double_word.log_ratio(up.hi, down.hi)
    lost = twice.lo + (up.lo / up.hi - down.lo / down.hi)
    return jnp.where(abs(u) > 8 * sigma, (twice.hi / 2 - loc) + lost / 2, u - loc)


class TanhNormal(Gaussian):
    """The tanh of independent normal variables, as in SAC. It takes the arguments of `Normal`.

    Its divergences are those of the normals. Its entropy is by quadrature, and needs no key.

    Beyond |u| = 8, tanh u is ±1 in float32. `sample_and_log_prob` scores the draw itself, before
    the tanh. To `log_prob`, a stored ±1 stands for all the draws that round to it in its dtype, and
    gets their mean density. So the ratio of two policies is that of their chances to saturate.

    Examples:
        >>> print(dx.entropy(dx.TanhNormal(0.0, [0.1, 0.9, 10.0])))
        [ -0.894   0.683 -10.915]
    """

    _image = Chart.TANH
    _charts = (Chart.TANH, Chart.LINE)
    _kl_divergence = gaussian_kl
    _renyi_divergence = gaussian_renyi

    @property
    def base(self) -> Normal:
        """The `Normal` before the tanh. Store its samples as actions, and none ever saturates.

        Examples:
            >>> print(dx.TanhNormal(20.0, 1.0).base.log_prob([20.0, 22.0]))
            [-0.919 -2.919]
        """
        return Normal(**self.parameters)

    def mode(self) -> Array:
        """tanh(loc), the usual deterministic action, of shape `batch_shape`.

        That is the median. The density's peak lies nearer to ±1, and a wide one has two.

        Examples:
            >>> print(dx.TanhNormal([0.0, 1.0], 3.0).mode())
            [0.    0.762]
        """
        return super().mode()

    def _mode(self) -> Array:
        return Point(self.loc, chart=Chart.TANH).value

    def _mean_log_slope(self) -> Array:
        """The mean of log tanh'(u), for u from the normal."""
        return -2 * _mean_log_cosh(self.loc, saturate(self.sigma))

    def _entropy(self) -> Array:
        return self._normal_entropy() + self._mean_log_slope()

    def _cross_entropy(self, q: Self) -> Array:
        return self._normal_cross_entropy(q) + self._mean_log_slope()

    def _score(self, point: Point) -> Array:
        if point.chart is Chart.TANH:
            return super()._score(point)
        x = point.value
        edge = tanh_edge(x.dtype if point.stored_as is None else point.stored_as)
        inside = abs(x) < 1
        saturated = abs(x) == 1
        within = jnp.where(inside, x, 0)
        shift = _atanh_minus(within, self.loc, lax.stop_gradient(self.sigma))
        z = self.over_sigma(jnp.where(inside, shift, edge - jnp.where(x < 0, -self.loc, self.loc)))
        density = self._standard_score(z) - log_times((1 - within) * (1 + within), constant=1)
        # The chance of u beyond the edge, over the width 1 - tanh(edge) that it covers.
        mean_density = log_normal_tail(z, saturated) - math.log(2 / (math.exp(2 * edge) + 1))
        return jnp.where(inside, density, jnp.where(saturated, mean_density, -jnp.inf))
