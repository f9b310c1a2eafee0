"""`log_prob` and `sample` against SciPy's densities and distribution functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import divax as dx
from divax import extend
from tests.families.textbook import FAMILIES, over_the_whole_range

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
    far = dx.MultivariateNormal([0, 0], scale_tril=np.eye(2)).log_prob([[inf, 0], [nan, 0]])
    assert_array_equal(far, [-inf, nan])


@slow
@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "Normal by log_variance"])
def test_a_family_scores_its_own_samples_finitely(name):
    @jax.jit
    def run(rows):
        form = FAMILIES[name].make(rows)
        x, log_prob = form.sample_and_log_prob(KEY, 200)
        return x, form.sample(KEY, 200), log_prob, form.log_prob(x)

    x, plain, *log_probs = run(over_the_whole_range(name, 30, seed=2)[0])
    assert_allclose(x, plain, rtol=1e-5)
    assert np.isfinite(log_probs).all()


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[slow] * (x != "TanhNormal")) for x in SCIPY]
)
def test_a_draw_comes_with_its_density(name):
    row, theirs = SCIPY[name]
    x, log_prob = FAMILIES[name].make(np.float32(row)).sample_and_log_prob(KEY, 50)
    assert_allclose(log_prob, theirs.logpdf(np.float64(x)), rtol=1e-4, atol=1e-5)


@slow
def test_gamma_samples_and_their_slopes_at_any_concentration():
    a = np.float32([0.2, 0.999, 1, 5, 31, 33, 1e3, 1e5, 1e8])

    @jax.jit
    def run(a):
        return jax.jvp(lambda a: dx.Gamma(a, 1.0).sample(KEY, 20_000), (a,), (jnp.ones_like(a),))

    x, slopes = map(np.float64, run(a))
    for column, each in enumerate(np.float64(a)):
        truth = stats.gamma(each) if each < 1e6 else stats.norm(each, each**0.5)
        assert stats.kstest(x[:, column], truth.cdf).pvalue > 0.002
        if 1 <= each < 1e6:  # The slope keeps a sample at its quantile.
            some, step = x[:200, column], 1e-4 * each**0.5
            change = stats.gamma(each + step).cdf(some) - stats.gamma(each - step).cdf(some)
            assert_allclose(slopes[:200, column], -change / (2 * step) / truth.pdf(some), 2e-5)
    assert_allclose(slopes.mean(0), 1, atol=0.05)


@slow
def test_gamma_samples_have_unbiased_second_derivatives():
    """E log x is ψ(a)."""
    a = np.float32([0.5, 2, 50])

    def slope(function):
        return lambda a: jax.jvp(function, (a,), (jnp.ones_like(a),))[1]

    curvature = slope(slope(lambda a: jnp.log(dx.Gamma(a, 1.0).sample(KEY, 50_000)).mean(0)))
    assert_allclose(jax.jit(curvature)(a), special.polygamma(2, a), rtol=0.02)


@slow
def test_poisson_samples_at_any_rate():
    rates = np.float32([1e-3, 0.7, 9.9, 10, 47.3, 1e4, 1e8, 2e9])
    counts = np.asarray(dx.Poisson(rates).sample(KEY, 100_000), np.int64)
    for rate, drawn in zip(np.float64(rates), counts.T, strict=True):
        ends = np.unique(np.floor(np.maximum(rate + rate**0.5 * np.linspace(-3, 3, 13), 0)))
        expected = np.diff([0, *stats.poisson(rate).cdf(ends), 1]) * len(drawn)
        found = np.bincount(np.searchsorted(ends, drawn), minlength=len(expected))
        assert stats.chisquare(found, expected).pvalue > 0.002
    assert 0.48 < (counts[:, -1] % 2).mean() < 0.52  # Floats there are 128 apart.


@slow
def test_counts_that_no_integer_holds_are_refused():
    form = dx.Poisson([1.0, 3e9])
    for call in (lambda p: p.sample(KEY), lambda p: p.sample_and_log_prob(KEY)[0], dx.Poisson.mode):
        with pytest.raises(ValueError, match=r"int32 cannot hold.*row is \[1\]"):
            call(form)
        assert (jax.jit(call)(form) == -1).tolist() == [False, True]
    with jax.enable_x64(True):
        assert_allclose(form.sample(KEY)[1], 3e9, rtol=1e-4)


@slow
@pytest.mark.parametrize("name", ["Gamma", "Poisson", "VonMises", "Bernoulli"])
def test_an_invalid_row_is_marked_and_no_sampler_waits_for_it(name):
    rows = np.float32([0.5, -1, -1e30, nan, inf, -inf])[:, None].repeat(2, 1)
    x, log_prob = jax.jit(lambda x: FAMILIES[name].make(x).sample_and_log_prob(KEY))(rows)
    assert_array_equal(x[1:], nan if x.dtype == np.float32 else -1)
    assert np.isnan(log_prob).tolist() == [False] + [True] * 5


@slow
@pytest.mark.parametrize("name", ["Dirichlet", "Poisson", "TanhNormal"])
def test_draws_on_a_mesh_are_those_on_one_device(name):
    def run(rows, key=KEY):
        def total(rows):
            form = FAMILIES[name].make(rows)
            x, log_prob = form.sample_and_log_prob(key, 3)
            return (log_prob + form.log_prob(x)).sum(), log_prob.T

        return jax.grad(total, has_aux=True)(rows)

    rows, spec = (
        jnp.linspace(0.5, 14, 24).reshape(8, 3) / (1 + 9 * ("Tanh" in name)),
        PartitionSpec("d"),
    )
    expected = jax.jit(run)(rows)
    with jax.set_mesh(jax.make_mesh((4,), ("d",), (AxisType.Explicit,))):
        split = jax.device_put(rows, spec)
        assert_allclose(np.hstack(jax.jit(run)(split)), np.hstack(expected), rtol=1e-4, atol=1e-4)
        keys = jax.device_put(jax.random.split(KEY, 4), spec)
        local = jax.shard_map(lambda x, keys: run(x, keys[0]), in_specs=spec, out_specs=spec)
        assert np.isfinite(np.hstack(jax.jit(local)(split, keys))).all()


def test_modes():
    for form, expected in [
        (dx.Normal(1.0, [1.0, 2.0]), [1, 1]),
        (dx.LogNormal(1.0, 0.5), np.exp(0.75)),
        (dx.TanhNormal([-2.0, 0.5], 3.0), np.tanh([-2, 0.5])),
        (dx.Independent(dx.Laplace([1.0, 2.0], 1.0)), [1, 2]),
        (dx.Gumbel(1.0, 2.0), 1),
        (dx.Uniform(1.0, 2.0), 1.5),
        (dx.Exponential(2.0), 0),
        (dx.Beta([3, 1, 0.5, 2, 0.5], [2, 1, 2, 1, 0.25]), [2 / 3, 0.5, 0, 1, 1]),
        (dx.Dirichlet([[2, 4, 0.5], [0.5, 0.75, 0.25]]), [[0.25, 0.75, 0], [0, 1, 0]]),
        (dx.VonMises(4.0, 1.0), 4 - 2 * np.pi),
        (dx.MultivariateNormal([1, 2], covariance=np.eye(2)[None]), [[1, 2]]),
        (dx.Product(dx.Poisson([0, 2.5]), dx.Bernoulli(logits=[1, -1])), ([0, 2], [1, 0])),
    ]:
        mode = form.mode()
        assert np.shape(mode) == np.shape(expected)
        assert_allclose(mode, expected, rtol=1e-6)


@slow
def test_a_product_s_draws_come_with_their_joint_density():
    policy = dx.Product(
        dx.Independent(dx.Gamma(np.full((4, 3), 2.0), 1.0)), dx.Bernoulli(logits=np.ones(4))
    )
    (x, y), log_prob = policy.sample_and_log_prob(KEY, 5)
    jax.tree.map(assert_allclose, (x, y), policy.sample(KEY, 5))
    expected = stats.gamma(2).logpdf(x).sum(-1) + stats.bernoulli(special.expit(1)).logpmf(y)
    assert_allclose(log_prob, expected, rtol=1e-5)


class Rayleigh(extend.Family):
    constraints = {"scale": extend.POSITIVE}
    reparameterized = True

    def _log_prob(self, x):
        return jnp.log(x / self.scale**2) - (x / self.scale) ** 2 / 2

    def _sample(self, key, shape):
        return jax.random.rayleigh(key, self.scale, shape)


class Mirrored(dx.Gamma):
    def _log_prob(self, x):
        return super()._log_prob(-x)

    def _sample(self, key, shape):
        return -super()._sample(key, shape)


@pytest.mark.parametrize(
    ("form", "density"),
    [
        (Rayleigh(2.0), stats.rayleigh(0, 2).logpdf),
        pytest.param(Mirrored(2.0, 1.0), lambda x: stats.gamma(2).logpdf(-x), marks=slow),
    ],
)
def test_a_user_s_density_and_sampler_are_enough(form, density):
    x, log_prob = form.sample_and_log_prob(KEY, 20)
    assert_allclose(log_prob, density(np.float64(x)), rtol=1e-5)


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


def test_a_subclass_cannot_replace_only_the_public_method():
    with pytest.raises(TypeError, match="Name it _log_prob"):
        type("Doubled", (dx.Normal,), {"log_prob": lambda self, x: 2 * x})


@slow
@pytest.mark.parametrize("name", ["Normal by log_scale", "Gamma", "Poisson", "TanhNormal"])
def test_mixed_precision(name):
    make, rows = FAMILIES[name].make, np.float32([[1.5, 0.75], [0.5, 2]])
    x = make(rows).sample(KEY)
    expected = make(rows).log_prob(x)
    with jax.enable_x64(True):
        for dtype, result in [(jnp.bfloat16, "float32"), ("float32",) * 2, ("float64",) * 2]:
            form = make(jnp.asarray(rows, dtype))
            assert form.log_prob(x).dtype == form.sample_and_log_prob(KEY)[1].dtype == result
            assert_allclose(form.log_prob(x), expected, rtol=1e-5)
