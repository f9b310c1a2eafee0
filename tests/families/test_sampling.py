"""`log_prob` and `sample` against SciPy's densities and distribution functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import divax as dx
from tests.families.textbook import FAMILIES

inf, nan = np.inf, np.nan
KEY = jax.random.key(0)
slow = pytest.mark.slow


class TanhNormal:
    def __init__(self, loc, scale):
        self.normal = stats.norm(loc, scale)

    def cdf(self, x):
        return self.normal.cdf(np.arctanh(x))

    def logpdf(self, x):
        inside = np.where(abs(x) < 1, x, 0)
        value = self.normal.logpdf(np.arctanh(inside)) - np.log1p(-(inside**2))
        return np.where(abs(x) < 1, value, -inf)


SCIPY = {
    "Normal": ([1, 2], stats.norm(1, 2)),
    "Normal by log_variance": ([1, 2], stats.norm(1, np.e)),
    "LogNormal": ([1, 0.5], stats.lognorm(0.5, scale=np.e)),
    "TanhNormal": ([0.5, 0.75], TanhNormal(0.5, 0.75)),
    "Beta": ([2, 0.75], stats.beta(2, 0.75)),
    "Gamma": ([0.5, 4], stats.gamma(0.5, scale=0.25)),
    "Exponential": ([4], stats.expon(scale=0.25)),
    "Laplace": ([1, 2], stats.laplace(1, 2)),
    "Gumbel": ([1, 2], stats.gumbel_r(1, 2)),
    "Uniform": ([-1, 2], stats.uniform(-1, 3)),
    "VonMises": ([0, 1.5], stats.vonmises(1.5)),
}


@pytest.mark.parametrize("name", [pytest.param(x, marks=[slow] * (x != "Normal")) for x in SCIPY])
def test_a_continuous_family(name):
    (row, theirs), make = SCIPY[name], FAMILIES[name].make
    row, points = np.float32(row), np.float32([-3, -0.5, 0.25, 0.875, 2.5])

    @jax.jit
    def run(row):
        def finite_total(row):
            values = make(row).log_prob(points)
            return jnp.where(values == -inf, 0, values).sum(), values

        samples, moved = jax.jvp(lambda x: make(x).sample(KEY, 4000), (row,), (jnp.ones_like(row),))
        return *jax.grad(finite_total, has_aux=True)(row), samples, moved

    gradient, values, samples, moved = run(row)
    assert_allclose(values, theirs.logpdf(np.float64(points)), rtol=1e-5, atol=1e-6)
    assert np.isfinite(gradient).all()
    assert stats.kstest(np.float64(samples), theirs.cdf).pvalue > 0.01
    assert make(row).reparameterized == bool(moved.any())


@slow
def test_von_mises_samples_at_any_concentration():
    concentration = np.float32([1e-20, 0.01, 30, 1e8, nan])
    x = jax.jit(lambda a: dx.VonMises([[0.0], [3.0]], a[None]).sample(KEY, 3000))(concentration)
    truths = stats.vonmises(1e-20), stats.vonmises(0.01), stats.vonmises(30), stats.norm(0, 1e-4)
    for column, truth in enumerate(truths):
        assert stats.kstest(np.float64(x[:, 0, column]), truth.cdf).pvalue > 0.005
    assert abs(x[..., :4]).max() <= np.float32(np.pi)
    assert np.isnan(x[..., 4]).all()


@slow
def test_discrete_forms():
    chances = np.array([0.2, 0.0, 0.8])
    forms = {
        dx.Poisson(2.5): stats.poisson(2.5).pmf(np.arange(4)),
        dx.Bernoulli(logits=np.log(4)): [0.2, 0.8, 0, 0],
        dx.Counts(5 * chances): [*chances, 0],
        dx.Logits([0.0, 9.0, 2 * np.log(4)], 2.0, where=[True, False, True]): [*chances, 0],
        dx.Labels(1, smoothing=0.3, classes=3): [0.1, 0.8, 0.1, 0],
        dx.LinearLogits(jnp.ones(1), jnp.log(jnp.array([[1.0, 1.0, 2.0]]))): [0.25, 0.25, 0.5, 0],
    }
    for form, expected in forms.items():
        assert_allclose(np.exp(form.log_prob(np.arange(-1, 4))), [0, *expected], rtol=1e-5)
        shares = np.bincount(form.sample(KEY, 10_000), minlength=4)[:4] / 10_000
        assert_allclose(shares, expected, atol=0.015)
        assert not form.reparameterized


@slow
def test_vector_events():
    covariance, a = np.array([[2.0, 0.5], [0.5, 1.0]]), np.array([2.0, 0.5, 3.0])
    for form, theirs in (
        (
            dx.MultivariateNormal([1, 2], covariance=covariance),
            stats.multivariate_normal([1, 2], covariance),
        ),
        (dx.Dirichlet(a), stats.dirichlet(a)),
    ):
        x = np.float64(form.sample(KEY, 20_000))
        assert_allclose(np.cov(x.T), theirs.cov if x.shape[1] == 2 else theirs.cov(), rtol=0.08)
        x = x[:5] / x[:5].sum(-1, keepdims=True)
        assert_allclose(form.log_prob(x), [theirs.logpdf(each) for each in x], rtol=1e-4)
    assert dx.Dirichlet(a).log_prob([0.5, 0.5, 0.5]) == -inf


@slow
def test_a_sample_at_the_end_of_the_support_has_a_finite_density():
    for form in (dx.TanhNormal(0.0, 50.0), dx.Gamma(1e-3, 1.0), dx.Beta(1e-3, 1e-3)):
        assert np.isfinite(form.log_prob(form.sample(KEY, 200))).all()


@slow
def test_shapes_dtypes_and_errors():
    form = dx.Normal(jnp.zeros((2, 1), jnp.bfloat16), jnp.ones((1, 3), jnp.bfloat16))
    x = form.sample(KEY, (4,))
    assert (x.shape, x.dtype, form.log_prob(x).shape) == ((4, 2, 3), jnp.float32, (4, 2, 3))
    # NumPy's float64 is not rounded.
    assert_allclose(dx.Normal(1e9, 1.0).log_prob(1e9 + 1), stats.norm.logpdf(1), rtol=1e-6)
    assert np.isnan(dx.Uniform(0, 1).log_prob(nan))
    inside_jit = jax.jit(lambda s: dx.Normal(0.0, s).sample(KEY))(jnp.array([1.0, -1.0]))
    assert_array_equal(np.isnan(inside_jit), [False, True])
    for message, call in {
        "Normal's scale must be positive": lambda: dx.Normal(0, -1).log_prob(0),
        "high must be above its low": lambda: dx.Uniform(1, 0).sample(KEY),
        "exactly one of scale=": lambda: dx.Normal(0, 1, log_scale=0),
        "do not broadcast": lambda: form.log_prob(jnp.zeros(4)),
        "event's shape": lambda: dx.Dirichlet([1, 1]).log_prob(0.5),
        "lists only some classes": lambda: dx.TopK.from_logits([0.0, 1.0], 1).sample(KEY),
        "Pass classes=": lambda: dx.Labels([1]).log_prob(1),
        "negative": lambda: dx.Counts([-1, 2]).sample(KEY),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()


@slow
@pytest.mark.parametrize("name", ["Uniform", "Gamma", "Normal by log_scale", "MultivariateNormal"])
def test_free_parameters_stand_for_the_same_distribution(name):
    form = FAMILIES[name].make(jnp.array([0.5, 2.0, 1.5, -0.5, 0.75]))
    free = form.to_real()
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-6), type(form).from_real(free), form)
    assert np.isfinite(dx.entropy(type(form).from_real(jax.tree.map(lambda x: x - 5, free))))


@slow
def test_a_product_draws_its_parts_independently():
    coin = dx.Logits(jnp.zeros(2))
    policy = dx.Product(coin, coin, dx.Logits(jnp.zeros(4)))
    draws = policy.sample(KEY, 2000)
    assert abs((draws[0] == draws[1]).mean() - 0.5) < 0.04
    for x in (draws, jnp.stack(draws, -1)):
        assert_allclose(policy.log_prob(x), -np.log(16), rtol=1e-6)
