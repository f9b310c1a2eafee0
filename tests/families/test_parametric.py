"""Bernoulli, normal, beta and Dirichlet distributions, against their textbook forms in mpmath."""

import itertools

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import scipy.stats

import divax as dx
from divax.experiments import fit
from tests import oracle

pytestmark = pytest.mark.slow

inf, nan = np.inf, np.nan


def assert_terms(actual, expected, tolerance):
    for name, value, truth in zip(actual._fields, actual, expected, strict=True):
        assert oracle.relative_error(value, truth, 1e-10) < tolerance, name


def two_classes(chance):
    return np.stack([1 - chance, chance], -1)


def sigmoid(z):
    return np.stack([1 / (1 + oracle.exp(z)), 1 / (1 + oracle.exp(-z))], -1)


def test_bernoulli():
    y = np.float32([0, 1, 1, 0, 0.3, 0.3, 1e-9, 0.001])
    z = np.float32([-21, 22, -100, 40, np.log(3 / 7) + 1e-4, 5, -20, np.log(1 / 999) + 2e-3])
    p, q = two_classes(oracle.exact(y)), sigmoid(oracle.exact(z))
    expected = oracle.entropy(p), oracle.cross_entropy(p, q), oracle.kl_divergence(p, q)
    assert_terms(dx.decompose(dx.Bernoulli(y), dx.Bernoulli(logits=z)), expected, 1e-5)
    gradient = jax.grad(lambda z: dx.cross_entropy(dx.Bernoulli(y), dx.Bernoulli(logits=z)).sum())(
        z
    )
    assert oracle.relative_error(gradient, (q - p)[:, 1]) < 1e-4

    near = z + np.float32(0.25)
    expected = oracle.kl_divergence(q, sigmoid(oracle.exact(near)))
    actual = dx.kl_divergence(dx.Bernoulli(logits=z), dx.Bernoulli(logits=near))
    assert oracle.relative_error(actual, expected, 1e-10) < 1e-5
    certain = dx.kl_divergence(dx.Bernoulli([True, False]), dx.Bernoulli(logits=inf))
    np.testing.assert_array_equal(certain, [0, inf])


def exact_normal(x):
    loc_p, scale_p, loc_q, scale_q = x
    h = oracle.log(scale_p**2 * 2 * mpmath.pi * mpmath.e) / 2
    kl = (
        oracle.log(scale_q / scale_p) + (scale_p**2 + (loc_p - loc_q) ** 2) / (2 * scale_q**2) - 0.5
    )
    return h, h + kl, kl


def test_normal():
    cases = np.float32(
        [
            [0, 3, 0, 3.00006],
            [1e4, 1, 1e4 + 0.01, 1],
            [0, 0.24197, 1, 2],
            [0, 1e-30, 0, 1],
            [0, 1e12, 5, 1e3],
        ]
    ).T

    def terms(x):
        return dx.decompose(dx.Normal(x[0], x[1]), dx.Normal(x[2], x[3]))

    assert_terms(terms(cases), exact_normal(oracle.exact(cases)), 1e-5)
    for index in (1, 2):
        gradient = jax.grad(lambda x, i=index: terms(x)[i].sum())(cases)
        expected = oracle.gradient(lambda x, i=index: exact_normal(x)[i], cases)
        assert oracle.gradient_error(gradient[2:].T, expected[2:].T) < 1e-4


def test_normal_at_the_optimum():
    def kl(x):
        return dx.kl_divergence(dx.Normal([0.5, -2], [1.5, 0.25]), dx.Normal(*x), reduction="sum")

    x = jnp.array([[0.5, -2], [1.5, 0.25]])
    assert kl(x) == 0
    assert (jax.grad(kl)(x) == 0).all()
    expected = np.diag([1 / 1.5**2, 16, 2 / 1.5**2, 32])
    np.testing.assert_allclose(jax.hessian(kl)(x).reshape(4, 4), expected, rtol=1e-5)


def covariance(form):
    matrix = np.longdouble(form.scale_tril if form.covariance is None else form.covariance)
    return matrix @ matrix.T if form.covariance is None else matrix


def exact_multivariate_cross_entropy(p, q):
    first, second = np.float64(covariance(p)), np.float64(covariance(q))
    at_mean = scipy.stats.multivariate_normal(np.float64(q.loc), second).logpdf(np.float64(p.loc))
    return np.trace(np.linalg.solve(second, first)) / 2 - at_mean


def exact_multivariate_kl(p, q):
    """In long double, by the eigenvalues of the exactly formed difference."""
    inverse = np.linalg.inv(np.linalg.cholesky(np.float64(covariance(q))))
    change = np.linalg.eigvalsh(inverse @ np.float64(covariance(p) - covariance(q)) @ inverse.T)
    shift = inverse @ (np.float64(p.loc) - np.float64(q.loc))
    return (np.sum(change - np.log1p(change)) + shift @ shift) / 2


@pytest.mark.parametrize(
    "kinds", list(itertools.product(["scale_tril", "covariance"], repeat=2)), ids="-".join
)
def test_multivariate_normal(kinds):
    rng = np.random.default_rng(0)
    first, second = (x @ x.T / 256 for x in rng.standard_normal((2, 64, 256)))

    def form(kind, loc, covariance):
        matrix = covariance if kind == "covariance" else np.linalg.cholesky(covariance)
        return dx.MultivariateNormal(np.float32(loc), **{kind: np.float32(matrix)})

    p = form(kinds[0], np.zeros(64), first)
    for loc, other in [
        (0, first * 1.001),
        (0, first + 1e-5 * second),
        (0.1, second),
        (0, second * 1e4),
    ]:
        q = form(kinds[1], np.full(64, loc), other)
        h, ce, kl = dx.decompose(p, q)
        assert kl == pytest.approx(exact_multivariate_kl(p, q), rel=1e-3)
        assert h == pytest.approx(scipy.stats.multivariate_normal(cov=first).entropy(), rel=1e-5)
        assert ce == pytest.approx(exact_multivariate_cross_entropy(p, q), rel=1e-4)
    assert dx.kl_divergence(p, p) == 0


def test_multivariate_gradients_and_broadcasting():
    covariance, locs = np.float32([[2, 0.5], [0.5, 1]]), np.float32([[0, 0], [1, -1], [nan, nan]])

    def kl(other):
        p = dx.MultivariateNormal(locs, covariance=covariance)
        q = dx.MultivariateNormal(jnp.zeros(2), covariance=other)
        return dx.kl_divergence(p, q, mask=[1, 1, 0], reduction="sum")

    for other in (covariance * np.float32(1.01), np.float32([[5, -1], [-1, 1]])):
        inverse = np.linalg.inv(np.float64(other))
        expected = inverse - inverse @ (covariance + np.outer(locs[1], locs[1]) / 2) @ inverse
        np.testing.assert_allclose(jax.grad(kl)(other), expected, rtol=1e-3, atol=1e-6)


def exact_dirichlet(a, b):
    def log_beta(x):
        return sum(map(mpmath.loggamma, x)) - mpmath.loggamma(sum(x))

    mean_logs = [mpmath.digamma(x) - mpmath.digamma(sum(a)) for x in a]
    h, ce = (log_beta(x) - mpmath.fdot(x - 1, mean_logs) for x in (a, b))
    return h, ce, ce - h


def test_dirichlet():
    a = np.float32([[1e5, 2e5, 3e5]] * 2 + [[0.5, 2, 7]] * 3 + [[1e-3, 1e-2, 1], [3, 4e6, 9]])
    b = np.float32(
        [
            [100100, 2e5, 3e5],
            [2e5, 4e5, 6e5],
            [0.50002, 2, 7],
            [0.7, 2.9, 4],
            [30, 0.1, 1],
            [1e-2, 1e-3, 1],
            [3, 8e6, 9],
        ]
    )
    pairs = list(zip(oracle.exact(a), oracle.exact(b), strict=True))
    expected = np.array([exact_dirichlet(*pair) for pair in pairs]).T
    assert_terms(dx.decompose(dx.Dirichlet(a), dx.Dirichlet(b)), expected, 1e-3)
    assert (dx.kl_divergence(dx.Dirichlet(a), dx.Dirichlet(a)) == 0).all()

    in_a, in_b = jax.grad(lambda *x: dx.kl_divergence(*map(dx.Dirichlet, x)).sum(), (0, 1))(a, b)
    expected = [oracle.gradient(lambda x, y=y: exact_dirichlet(x, y)[2], x) for x, y in pairs]
    assert oracle.gradient_error(in_a, expected) < 1e-3
    expected = [oracle.gradient(lambda y, x=x: exact_dirichlet(x, y)[2], y) for x, y in pairs]
    assert oracle.gradient_error(in_b, expected) < 1e-3


def test_beta():
    a, b = np.float32([[0.5], [3]]), np.float32([0.7, 2, 40])
    np.testing.assert_allclose(
        dx.entropy(dx.Beta(a, b)),
        scipy.stats.beta(np.float64(a), np.float64(b)).entropy(),
        rtol=1e-4,
    )
    assert dx.entropy(dx.Beta(3.0, 4e6)) == pytest.approx(-13.354227408720883, rel=1e-5)


ORIGIN = np.zeros(2, np.float32)
STANDARD = dx.MultivariateNormal(ORIGIN, scale_tril=np.eye(2, dtype=np.float32))
INVALID = {
    "q's scale must be positive": (dx.Normal(0, 1), dx.Normal(0, [1.0, -1.0])),
    "p's probs must be from 0 to 1": (dx.Bernoulli([0.5, 1.001]), dx.Bernoulli(0.5)),
    "p's a must be positive": (dx.Beta([1.0, 0.0], 1.0), dx.Beta(1.0, 1.0)),
    "not positive definite": (
        STANDARD,
        dx.MultivariateNormal(ORIGIN, covariance=[[1.0, 2], [2, 1]]),
    ),
    "not symmetric": (STANDARD, dx.MultivariateNormal(ORIGIN, covariance=[[1.0, 0], [0.5, 1]])),
    "pass it as covariance=": (
        STANDARD,
        dx.MultivariateNormal(ORIGIN, scale_tril=[[2.0, 1], [1, 2]]),
    ),
}


@pytest.mark.parametrize(("message", "forms"), INVALID.items(), ids=range(len(INVALID)))
def test_invalid_values(message, forms):
    with pytest.raises(ValueError, match=message):
        dx.kl_divergence(*forms)
    assert np.isnan(jax.jit(dx.kl_divergence)(*forms)).sum() == 1


@pytest.mark.parametrize(
    ("message", "p", "q"),
    [
        ("p as Normal with q as Logits", dx.Normal(0, 1), dx.Logits([0.0, 1.0])),
        ("p as Probabilities with q as Bernoulli", [0.5, 0.5], dx.Bernoulli(0.5)),
        ("same length", dx.Dirichlet([1.0, 2.0]), dx.Dirichlet([1.0])),
        ("do not broadcast", dx.Normal([0.0, 1.0], 1), dx.Normal([0.0, 1.0, 2.0], 1)),
        ("Vectors need the shape", STANDARD, dx.MultivariateNormal(ORIGIN, scale_tril=np.ones(2))),
    ],
)
def test_forms_that_do_not_pair(message, p, q):
    with pytest.raises((TypeError, ValueError), match=message):
        dx.kl_divergence(p, q)


@pytest.mark.parametrize(
    "p",
    [
        dx.Bernoulli([0.2, 0.9]),
        dx.Normal([1.0, -3.0], 0.5),
        dx.Beta(2.0, 5.0),
        dx.MultivariateNormal([1.0, 2.0], covariance=[[2.0, 0.5], [0.5, 1.0]]),
    ],
    ids=lambda p: type(p).__name__,
)
def test_fit(p):
    result = fit(p)
    assert result.converged.all()
    assert type(result.q) is type(p)
    assert result.history.kl_divergence[0].min() > 0.1
    assert result.history.kl_divergence[-1].max() < 1e-7
