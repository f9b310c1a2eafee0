"""Fits divax's polynomials again, and prints each one's coefficients and error.

Run it as `python -m benchmarks.polynomials`. Two are fitted. The others are Taylor series, cut off
where the next term is below the float's precision. An error is the largest relative one in
the CPU kernel's float32 arithmetic, against mpmath.
"""

from collections.abc import Callable, Iterator

import jax.numpy as jnp
import mpmath
import numpy as np
import scipy.optimize

from divax._src.backends import cpu
from divax._src.backends.cpu import expansions
from divax._src.numerics import double_word, logarithms, ratio, series


def _exactly(function: Callable, x: np.ndarray) -> np.ndarray:
    with mpmath.workdps(40):
        return np.array([float(function(mpmath.mpf(float(each)))) for each in x])


def minimax(function: Callable, radius: float, terms: int) -> np.ndarray:
    """The polynomial of least relative error on [-radius, radius], by a linear program."""
    x = np.cos(np.linspace(0, np.pi, 400))
    powers = np.vander(x, terms, increasing=True) / _exactly(function, radius * x)[:, None]
    # Solving for the correction to least squares, in units of 1e-8, suits the solver's tolerance.
    first = np.linalg.lstsq(powers, np.ones_like(x))[0]
    miss = (1 - powers @ first) * 1e8
    bound = -np.ones((len(x), 1))
    constraints = np.block([[powers, bound], [-powers, bound]]), np.concatenate([miss, -miss])
    best = scipy.optimize.linprog(np.eye(terms + 1)[-1], *constraints, bounds=(None, None))
    return (first + best.x[:-1] / 1e8) / radius ** np.arange(terms)


def _kl_curve(x: mpmath.mpf) -> mpmath.mpf:
    return (mpmath.expm1(-x) + x) / x**2


def fitted() -> dict[str, list[float]]:
    """The coefficients, lowest power first."""
    return {
        "series.KL_MINIMAX": minimax(_kl_curve, series.KL_SERIES_RADIUS, 8).tolist(),
        "(exp(r) - 1) / r, degree 4": expansions.growth_coefficients(4),
        "(exp(r) - 1) / r, degree 5": expansions.growth_coefficients(5),
    }


def errors() -> Iterator[tuple[str, float]]:
    """Each function that rests on a polynomial, over its whole range of arguments."""
    radius = series.KL_SERIES_RADIUS
    half = np.log(2) / 2
    cases = {
        "KL's term": (
            lambda x: double_word.horner(x, series.KL_MINIMAX),
            _kl_curve,
            -radius,
            radius,
        ),
        "exp of the weights": (
            expansions.replacement("divax.exp_of_negative", True),
            mpmath.exp,
            -half,
            0,
        ),
        "exp": (expansions.PRIMITIVES["exp"], mpmath.exp, -half, half),
        "expm1": (expansions.PRIMITIVES["expm1"], mpmath.expm1, -half, half),
        "log": (logarithms.log_by_series, mpmath.log, 0.5, 2),
        "log1p": (logarithms.log1p_by_series, mpmath.log1p, -0.5, 1),
        "log(x / 1.3)": (
            lambda x: ratio.Ratio(x, jnp.full_like(x, 1.3)).log,
            lambda x: mpmath.log(x / float(np.float32(1.3))),
            0.5,
            3,
        ),
        "log1p(x) / x - 1": (
            ratio.log1p_excess_near_zero,
            lambda x: mpmath.log1p(x) / x - 1,
            -0.5,
            1,
        ),
        "(exp(x) - 1 - x) / x²": (
            lambda x: series.exp_remainder(x, 1),
            lambda x: _kl_curve(-x),
            -1,
            1,
        ),
    }
    for name, (ours, true, low, high) in cases.items():
        x = np.random.default_rng(0).uniform(low, high, 4000).astype(np.float32)
        (values,) = cpu.fuse(lambda x, ours=ours: [ours(x)], [jnp.asarray(x[None])])
        yield name, float(np.abs(np.float64(values[0]) / _exactly(true, x) - 1).max())


if __name__ == "__main__":
    for name, coefficients in fitted().items():
        print(f"{name}: {', '.join(f'{x:.9g}' for x in coefficients)}")
    for name, error in errors():
        print(f"{error:.1e}  {name}")
