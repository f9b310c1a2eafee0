"""The closed forms, and the textbook's, against integrals of the densities."""

import jax
import mpmath
import numpy as np
import pytest
from mpmath import exp, inf, log, loggamma, pi
from numpy.testing import assert_allclose

import divax as dx
from divax import testing
from divax._src.testing.exact import exact, rounded
from divax._src.testing.families import from_renyi
from tests.families.textbook import FAMILIES

pytestmark = pytest.mark.slow


def normal(x, loc, scale):
    return log(mpmath.npdf(x, loc, scale))


def line(loc, scale):
    return [-inf, loc - 3 * scale, loc, loc + 3 * scale, inf]


def half_line(*parameters):
    return [0, 1, 5, inf]


# The log-density, its support, and rows of P and Q.
DENSITIES = {
    "Normal": (normal, line, [0.5, 1], [1, 1.25]),
    "LogNormal": (lambda x, *p: normal(log(x), *p) - log(x), half_line, [0.5, 0.5], [1, 0.75]),
    "TanhNormal": (
        lambda x, *p: normal(mpmath.atanh(x), *p) - log(1 - x * x),
        lambda *p: [mpmath.tanh(u) for u in (-9, -3, 0, 3, 9)],
        [0.5, 0.75],
        [0, 0.875],
    ),
    "Beta": (
        lambda x, a, b: (a - 1) * log(x) + (b - 1) * log(1 - x) - log(mpmath.beta(a, b)),
        lambda *p: [0, 1 - mpmath.mpf(10) ** -15],
        [3, 5],
        [2, 2.5],
    ),
    "Gamma": (
        lambda x, a, rate: a * log(rate * x) - rate * x - log(x) - loggamma(a),
        half_line,
        [2.5, 2],
        [1.5, 1],
    ),
    "Exponential": (lambda x, rate: log(rate) - rate * x, half_line, [2], [1.5]),
    "Laplace": (lambda x, loc, b: -abs(x - loc) / b - log(2 * b), line, [0.5, 1], [2, 1.5]),
    "Gumbel": (
        lambda x, loc, b: (loc - x) / b - exp((loc - x) / b) - log(b),
        lambda loc, b: [loc + k * b for k in (-6, 0, 5, 60)],
        [0.5, 1],
        [2, 1.5],
    ),
    "VonMises": (
        lambda x, loc, a: a * mpmath.cos(x - loc) - log(2 * pi * mpmath.besseli(0, a)),
        lambda *p: [-pi, 0, pi],
        [0.5, 2],
        [-2, 1.5],
    ),
}


@pytest.mark.parametrize("name", DENSITIES)
def test_every_measure(name):
    book, (log_density, support, p, q) = FAMILIES[name], DENSITIES[name]
    orders = (0.25, 1.5) if book.log_overlap else ()
    integrals = testing.by_quadrature(log_density, support, orders)
    lines = [*from_renyi(book.kl, book.renyi, orders).values()] if orders else []
    lines += [book.entropy, book.cross_entropy, book.kl]
    with mpmath.workdps(17):
        rows = list(exact(p)), list(exact(q))
        expected = rounded([integral(*rows) for integral in integrals.values()])
        assert_allclose(rounded([line(*rows) for line in lines]), expected, rtol=1e-8)
    ours = jax.jit(lambda p, q: [measure(book.make(p), book.make(q)) for measure in integrals])
    assert_allclose(ours(np.float32(p), np.float32(q)), expected, rtol=1e-5)


def test_poisson_is_a_sum():
    counts = np.arange(120)
    p, q = (np.array([x**k / mpmath.factorial(k) for k in counts], float) for x in (3.0, 4.5))
    p, q = p / p.sum(), q / q.sum()
    for measure in (dx.cross_entropy, dx.hellinger_distance, dx.chi_squared_divergence):
        assert_allclose(measure(dx.Poisson(3.0), dx.Poisson(4.5)), measure(p, q), rtol=1e-5)


def test_uniform_is_a_histogram():
    p, q = dx.Counts([1, 1, 1, 0, 0, 0]), dx.Counts([0, 1, 1, 1, 1, 1])
    expected = dx.renyi_divergence(p, q, 0.25)
    assert_allclose(dx.renyi_divergence(dx.Uniform(0, 3), dx.Uniform(1, 6), 0.25), expected, 1e-5)
