"""Each family's measures, and their gradients, over six decades and at every distance from P."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import divax as dx
from divax._src.testing.common import values_and_gradients
from divax._src.testing.exact import (
    exact,
    require_gradients,
    require_values,
    rounded,
    row_gradients,
)
from tests.families.textbook import FAMILIES

pytestmark = pytest.mark.slow
inf = np.inf
ORDERS = [1e-3, 0.2, 0.5, 0.75, 0.999, 1, 1.001, 1.5, 2, 10, 300]
# These are held to their whole range in test_closed_forms.py and test_multivariate_normal.py.
ELSEWHERE = ("Normal", "Beta", "Dirichlet", "MultivariateNormal")


@pytest.fixture(autouse=True)
def _digits():
    with mpmath.workdps(45):
        yield


def draw(name, dtype, count=44):
    """Rows of P with the order as a last column, and rows of Q."""
    rng, positive = np.random.default_rng(0), np.array([x == "+" for x in FAMILIES[name].kinds])
    decades, shape = 0.5 if name == "MultivariateNormal" else 3, (2, count, len(positive))
    p, far = np.where(
        positive, 10 ** rng.uniform(-decades, decades, shape), rng.normal(0, 3, shape)
    )
    closest = -5.5 if dtype == np.float32 else -9
    step = 10 ** rng.uniform(closest, 0.3, (count, 1)) * rng.normal(size=p.shape)
    q = np.where(rng.random((count, 1)) < 0.25, far, np.where(positive, p * np.exp(step), p + step))
    if name == "Uniform":
        p, q = np.cumsum(p, -1), np.cumsum(q, -1)
    return np.hstack([p, np.resize(ORDERS, (count, 1))]).astype(dtype), q.astype(dtype)


def measures(book):
    """Ours and the textbook's, as functions of those rows."""

    def first(p):
        return book.make(p[..., :-1])

    return {
        "renyi": (
            lambda p, q: dx.renyi_divergence(first(p), book.make(q), p[..., -1]),
            lambda p, q: book.renyi(p[:-1], q, p[-1]),
        ),
        "kl": (
            lambda p, q: dx.kl_divergence(first(p), book.make(q)),
            lambda p, q: book.kl(p[:-1], q),
        ),
        "cross_entropy": (
            lambda p, q: dx.cross_entropy(first(p), book.make(q)),
            lambda p, q: book.cross_entropy(p[:-1], q),
        ),
        "entropy": (lambda p, q: dx.entropy(first(p)), lambda p, q: book.entropy(p[:-1])),
        "renyi_entropy": (
            lambda p, q: dx.renyi_entropy(first(p), p[..., -1]),
            lambda p, q: book.renyi_entropy(p[:-1], p[-1]),
        ),
    }


def cases():
    for name, book in FAMILIES.items():
        if name not in ("Bernoulli", "Normal by log_scale"):
            has = {"renyi": book.log_overlap, "renyi_entropy": book.log_power}
            yield from ((name, x) for x in measures(book) if has.get(x, name not in ELSEWHERE))


def by_rows(reference):
    def function(p, q):
        rows = zip(exact(p), exact(q), strict=True)
        return np.array([reference(list(a), list(b)) for a, b in rows])

    return function


@pytest.mark.parametrize(("name", "measure"), list(cases()))
def test_values_and_gradients(name, measure):
    book = FAMILIES[name]
    ours, reference = measures(book)[measure]
    by_integral = name in ("TanhNormal", "Poisson") and "entropy" in measure
    p, q = draw(name, np.float32, 4 if by_integral else 44)
    values, in_p, in_q = values_and_gradients(ours, p, q)
    truth = by_rows(reference)
    expected = rounded(truth(p, q))
    # An entropy crosses 0, where its error is absolute.
    require_values(values, expected, 1e-5, measure, 0.1 if "entropy" in measure else 1e-10)
    assert np.isfinite(in_p).all()
    assert np.isfinite(in_q).all()

    covered = (abs(expected) > 1e-10) & (abs(expected) < 1e20)
    if name == "Uniform":  # Its measures have a kink where two ends meet.
        covered &= (p[:, :2] != q).all(-1)
    p, q, in_p, in_q = (x[covered] for x in (p, q, in_p, in_q))
    slopes = row_gradients(lambda x: truth(x, q), p)
    require_gradients(in_p[:, :-1], slopes[:, :-1], 1e-4, "in P")
    assert_allclose(in_p[:, -1], slopes[:, -1], rtol=1e-3, atol=1e-20)
    if measure in ("renyi", "kl", "cross_entropy"):
        require_gradients(in_q, row_gradients(lambda x: truth(p, x), q), 1e-4, "in Q")


@pytest.mark.parametrize(
    ("name", "measure"),
    [
        *((name, "renyi") for name in ("Normal", "Poisson", "Laplace", "Gamma", "VonMises")),
        ("Normal by log_scale", "kl"),
        ("TanhNormal", "entropy"),
        ("Poisson", "entropy"),
    ],
)
def test_float64(name, measure):
    book, (p, q) = FAMILIES[name], draw(name, np.float64, 22)
    ours, reference = measures(book)[measure]
    with jax.enable_x64(True):
        values = jax.jit(ours)(p, q)
    assert values.dtype == np.float64
    expected = rounded(by_rows(reference)(p, q))
    tolerance = 1e-12
    floor = 0.1 if measure == "entropy" else 1e-20
    assert_allclose(values, expected, rtol=tolerance, atol=tolerance * floor)


@pytest.mark.parametrize(
    ("name", "measure"),
    [
        *((name, "renyi") for name in ("Normal", "Poisson", "Laplace", "Gamma")),
        *((name, "kl") for name in ("Normal by log_scale", "Exponential", "Gumbel", "VonMises")),
        ("Poisson", "entropy"),
    ],
)
def test_curvature_at_p_and_away_from_it(name, measure):
    book = FAMILIES[name]
    ours, reference = measures(book)[measure]
    size = len(book.kinds)
    p = np.float32([[*[1.5, 0.75][:size], alpha] for alpha in (0.5, 1, 1.25, 0.25)])
    q = p[:, :size] + np.float32([[0], [0], [0.0625], [1]])
    u, v = np.float32([[*[1, -0.5][:size], 0]] * 4), np.float32([[-0.25, 1][:size]] * 4)

    def slope(p, q):
        return jax.jvp(ours, (p, q), (u, v))[1]

    curvature = jax.jit(lambda p, q: jax.jvp(slope, (p, q), (u, v))[1])(p, q)
    step, truth = mpmath.mpf(10) ** -12, by_rows(reference)
    up, middle, down = (
        truth(exact(p) + k * step * exact(u), exact(q) + k * step * exact(v)) for k in (1, 0, -1)
    )
    assert_allclose(curvature, rounded((up + down - 2 * middle) / step**2), rtol=1e-3)


LIMITS = {
    # Rows of P and Q, and the logarithm of the largest p/q.
    "Normal": [([1, 1], [0, 2], np.log(2) + 1 / 6), ([1, 1], [0, 1], inf), ([0, 2], [0, 1], inf)],
    "Exponential": [([3], [1], np.log(3)), ([1], [3], inf)],
    "Poisson": [([1], [3], 2), ([3], [1], inf)],
    "Laplace": [([1, 1], [0, 2], np.log(2) + 0.5), ([3, 2], [0, 2], 1.5), ([0, 2], [0, 1], inf)],
    "Gamma": [([2, 2], [1, 1], np.log(4) - 1), ([2, 1], [1, 1], inf), ([1, 2], [2, 1], inf)],
    "Beta": [([2, 2], [1, 1], np.log(1.5)), ([1, 1], [2, 2], inf)],
    "Uniform": [([0, 1], [0, 4], np.log(4)), ([0, 2], [1, 3], inf)],
    "VonMises": [([0, 2], [1, 2], 4 * np.sin(0.5))],
}


@pytest.mark.parametrize("name", LIMITS)
def test_the_orders_0_and_infinity_and_equal_rows(name):
    book, (p, q, largest) = FAMILIES[name], zip(*LIMITS[name], strict=True)
    count = len(p)
    orders = np.repeat([inf, 0, inf, 0.3], count)[:, None]
    rows = np.float32(np.hstack([np.tile(p, (4, 1)), orders])), np.float32([*q, *q, *p, *p])
    values, *gradients = values_and_gradients(measures(book)["renyi"][0], *rows)
    assert_allclose(values[:count], largest, rtol=1e-5)
    # At order 0 it is -log Q(p > 0).
    assert_allclose(values[count : 2 * count], np.log([4, 2]) if name == "Uniform" else 0, 1e-6)
    assert_array_equal(values[2 * count :], 0)
    assert all(np.isfinite(x).all() for x in gradients)


def test_an_integral_that_just_diverges():
    for p, q in ((dx.Exponential(1.0), dx.Exponential(2.0)), (dx.Gamma(1, 1), dx.Gamma(2, 1))):
        assert dx.chi_squared_divergence(p, q) == inf
    assert dx.renyi_divergence(dx.Normal(0, 3), dx.Normal(0, 1), 1.125) == inf
    assert_array_equal(dx.renyi_entropy(dx.Gamma(0.5, 1), 2), -inf)
    assert_array_equal(dx.renyi_entropy(dx.Gamma(jnp.ones(2), 1), [0, inf]).round(6), [inf, 0])
    apart = dx.Uniform(0, 1), dx.Uniform(1, 2)
    assert (dx.bhattacharyya_distance(*apart), dx.hellinger_distance(*apart)) == (inf, 1)


def test_logarithms_beside_scales_and_beyond_the_floats():
    book = FAMILIES["Normal"]
    logs = np.float32([0.3, np.log(1e5) + 1e-4, np.log(1e-20), -100, -100, 120])
    scales = np.float32([0.7, 1e5, 1.0001e-20, 1, 1e-37, 1e38])
    locs = np.float32([1, 0, 0, 0, 1e-37, 1e38])

    @jax.jit
    def both_ways(logs, scales):
        p, q = dx.Normal(locs, log_scale=logs), dx.Normal(0.0, scales)
        return dx.kl_divergence(p, q), dx.kl_divergence(q, p), dx.bhattacharyya_distance(p, q)

    rows = [
        ([m, mpmath.exp(x)], [0, s])
        for m, x, s in zip(*map(exact, (locs, logs, scales)), strict=True)
    ]
    truths = book.kl, lambda p, q: book.kl(q, p), lambda p, q: book.renyi(p, q, 0.5) / 2
    for values, truth in zip(both_ways(logs, scales), truths, strict=True):
        require_values(values, [truth(*row) for row in rows], 1e-5, "mixed")
