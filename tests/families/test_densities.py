"""`log_prob` and its gradient against mpmath, for parameters from 1e-3 to 1e8, and at the edges."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from mpmath import exp, log, loggamma
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import divax as dx
from divax._src.testing.common import values_and_gradients
from divax._src.testing.exact import (
    exact,
    require_gradients,
    require_values,
    rounded,
    row_gradients,
)
from tests.families.test_quadrature import DENSITIES
from tests.families.textbook import FAMILIES, bivariate_parts, log_beta, over_the_whole_range

inf = np.inf
KEY = jax.random.key(0)
slow = pytest.mark.slow


def bivariate(x, *row):
    mean, covariance = bivariate_parts(row)
    shift = mpmath.matrix(list(x)) - mean
    return -(shift.T * covariance**-1 * shift)[0] / 2 - log(2 * mpmath.pi * row[2] * row[4])


LOG_DENSITIES = {name: density for name, (density, *_) in DENSITIES.items()} | {
    "Normal by log_scale": lambda x, loc, s: DENSITIES["Normal"][0](x, loc, exp(s)),
    "Uniform": lambda x, low, high: -log(high - low),
    "Poisson": lambda k, rate: k * log(rate) - rate - loggamma(k + 1),
    "Bernoulli": lambda k, p: k * log(p) + (1 - k) * log(1 - p),
    "Dirichlet": lambda x, *a: sum((np.array(a) - 1) * [log(v / sum(x)) for v in x]) - log_beta(a),
    "MultivariateNormal": bivariate,
}
QUICK = ("Gamma", "Poisson", "TanhNormal")


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param(name, dtype, marks=[slow] * (name not in QUICK or dtype == np.float64))
        for name in LOG_DENSITIES
        for dtype in (np.float32, np.float64)
        if dtype == np.float32 or name in (*QUICK, "Beta", "LogNormal")
    ],
)
def test_values_and_gradients(name, dtype):
    make = FAMILIES[name].make
    rows, others = over_the_whole_range(name, 60, seed=1)
    rows = rows.astype(dtype)
    with jax.enable_x64(dtype == np.float64), mpmath.workdps(60):
        # A third of the values come from another distribution, and so lie in the far tails.
        far = (np.arange(len(rows)) % 3 == 0) & (name not in ("Uniform", "Gumbel"))
        sources = np.where(far[:, None], others[::-1], rows).astype(dtype)
        x = np.asarray(jax.jit(lambda rows: make(rows).sample(KEY))(sources), dtype)
        x = x.reshape(len(rows), -1)
        if name == "TanhNormal":
            rows, x = rows[abs(x[:, 0]) < 1], x[abs(x[:, 0]) < 1]
        scalar = x.shape[1] == 1

        def ours(rows, x):
            return make(rows).log_prob(x[:, 0] if scalar else x)

        def truth(rows, x):
            pairs = zip(exact(rows), exact(x), strict=True)
            return np.array([LOG_DENSITIES[name](v[0] if scalar else v, *row) for row, v in pairs])

        values, in_rows, in_x = values_and_gradients(ours, rows, x)
        expected = rounded(truth(rows, x))
        covered = abs(expected) < 1e20
        assert covered.sum() > 20
        rows, x, in_rows, in_x = (each[covered] for each in (rows, x, in_rows, in_x))
        # A log-density crosses 0, where its error is absolute.
        tolerance = 1e-5 if dtype == np.float32 else 1e-12
        require_values(values[covered], expected[covered], tolerance, name, floor=1)
        if name in ("Laplace", "Gumbel"):  # At the mode there is a kink, or a slope of 0.
            rows, x, in_rows, in_x = (a[x[:, 0] != rows[:, 0]] for a in (rows, x, in_rows, in_x))
        require_gradients(in_rows, row_gradients(lambda r: truth(r, x), rows), 1e-4, "parameters")
        if name not in ("Poisson", "Bernoulli"):
            slopes = row_gradients(lambda v: truth(rows, v), x)
            fits = abs(slopes).max(-1) < 1e18
            require_gradients(in_x[fits], slopes[fits], 1e-4, "in x")


def test_a_count_with_more_digits_than_a_float():
    counts = jnp.array([100_020_003, 99_979_997], jnp.int32)
    with mpmath.workdps(40):
        expected = [float(LOG_DENSITIES["Poisson"](k, mpmath.mpf(1e8))) for k in counts.tolist()]
    assert_allclose(dx.Poisson(1e8).log_prob(counts), expected, rtol=1e-6)


EDGES = {
    "Gamma": ([[0.5, 2], [1, 2], [3, 2]], lambda x, a, rate: stats.gamma.logpdf(x, a, 0, 1 / rate)),
    "Beta": ([[0.5, 1], [1, 5], [3, 0.5], [1, 1]], stats.beta.logpdf),
    "Exponential": ([[2]], lambda x, rate: stats.expon.logpdf(x, 0, 1 / rate)),
    "LogNormal": ([[0, 2]], lambda x, loc, scale: stats.lognorm.logpdf(x, scale)),
    "Poisson": ([[0], [2]], stats.poisson.logpmf),
    "VonMises": ([[1, 0]], lambda x, loc, a: -np.log(2 * np.pi) + 0 * x),
    "Normal": ([[0, 2]], stats.norm.logpdf),
    "Laplace": ([[0.25, 2]], stats.laplace.logpdf),
    "Gumbel": ([[0, 0.01]], stats.gumbel_r.logpdf),
}


@pytest.mark.parametrize("name", [pytest.param(x, marks=[slow] * (x != "Gamma")) for x in EDGES])
def test_the_ends_of_the_support_and_beyond(name):
    rows, theirs = EDGES[name]
    points = np.float32([0, -0.0, 1, 0.5, -1, 2, inf, -inf])
    x = np.tile(points, len(rows))
    rows = np.float32(rows).repeat(len(points), 0)

    def kept(rows, x):
        values = FAMILIES[name].make(rows).log_prob(x)
        return jnp.where(jnp.isinf(values), 0, values).sum(), values

    gradients, values = jax.jit(jax.grad(kept, (0, 1), has_aux=True))(rows, x)
    with np.errstate(all="ignore"):
        expected = np.where(np.isinf(x), -inf, theirs(np.float64(x), *np.float64(rows).T))
    assert_allclose(values, np.where(expected < -1e38, -inf, expected), rtol=1e-5, atol=1e-6)
    for gradient in gradients:
        assert np.isfinite(gradient).all()
        assert_array_equal(gradient[np.isinf(values)], 0)


@slow
def test_slopes_at_an_end_where_the_density_is_smooth():
    def slopes(function, *arguments):
        return jax.jit(jax.grad(function, range(len(arguments))))(*arguments)

    gamma = slopes(lambda rate, x: dx.Gamma(1.0, rate).log_prob(x), 0.25, 0.0)
    assert_allclose(gamma, [4, -0.25], rtol=1e-5)
    assert_allclose(slopes(lambda b, x: dx.Beta(1.0, b).log_prob(x), 5.0, 0.0), [0.2, -4], 1e-5)
    assert_allclose(slopes(lambda a, x: dx.Beta(a, 1.0).log_prob(x), 5.0, 1.0), [0.2, 4], 1e-5)
    assert slopes(lambda rate: dx.Poisson(rate).log_prob(0), 0.0) == (-1,)
    assert_allclose(slopes(lambda a: dx.VonMises(0.0, a).log_prob(1.0), 0.0), np.cos(1), 1e-5)


@slow
def test_dirichlet_on_its_faces():
    a = np.float32([[1, 2, 3], [0.5, 2, 3], [2, 2, 3], [0.5, 2, 3], [2, 2, 3]])
    x = np.float32([[0, 0.25, 0.75]] * 3 + [[0, 0, 1], [0.5, 0.5, 0.5]])
    values, *gradients = values_and_gradients(lambda a, x: dx.Dirichlet(a).log_prob(x), a, x)
    assert_allclose(values, [np.log(60 * 0.25 * 0.75**2), inf, -inf, -inf, -inf], rtol=1e-5)
    assert np.isfinite(gradients).all()
    expected = special.digamma(6) - special.digamma([2, 3]) + np.log([0.25, 0.75])
    assert_allclose(gradients[0][0, 1:], expected, rtol=1e-4)


@slow
@pytest.mark.parametrize("name", ["Gamma", "Beta", "Poisson", "TanhNormal", "Exponential"])
def test_second_derivatives(name):
    row = np.float32([1.5, 0.75])[: len(FAMILIES[name].kinds)]
    hessian = jax.jit(jax.hessian(lambda v: FAMILIES[name].make(v[1:]).log_prob(v[0])))
    v = np.float32([3 if name == "Poisson" else 0.625, *row])
    unit = np.eye(len(v), dtype=int)
    with mpmath.workdps(30):
        expected = [[mpmath.diff(LOG_DENSITIES[name], exact(v), i + j) for i in unit] for j in unit]
    moving = slice(name == "Poisson", None)
    assert_allclose(hessian(v)[moving, moving], rounded(expected)[moving, moving], 1e-4, 1e-6)


@pytest.mark.parametrize(
    ("dtype", "edge"),
    [
        (np.float32, 8),
        pytest.param(jnp.bfloat16, np.arctanh(1 - 2**-9), marks=slow),
        pytest.param(np.float64, np.log(2**55 - 1) / 2, marks=slow),
    ],
)
def test_a_stored_action_of_one_has_the_mean_density_of_all_that_round_to_it(dtype, edge):
    loc = np.float32([-30, 0, 3, 7.5, 8, 10, 19, 40])
    with jax.enable_x64(dtype == np.float64):
        loc = loc.astype(np.float64 if dtype == np.float64 else np.float32)
        for sign in (1, -1):
            ones = jnp.full(len(loc), sign, dtype)
            values, slopes, _ = values_and_gradients(
                lambda loc, x: dx.TanhNormal(loc, 2.0).log_prob(x), sign * loc, ones
            )
            z = (edge - np.float64(loc)) / 2
            expected = stats.norm.logsf(z) - np.log(2 * special.expit(-2 * edge))
            assert_allclose(values, expected, 1e-12 if dtype == np.float64 else 1e-5, 1e-6)
            hazard = np.exp(stats.norm.logpdf(z) - stats.norm.logsf(z))
            assert_allclose(slopes, sign * hazard / 2, rtol=1e-4, atol=1e-30)


@slow
@pytest.mark.parametrize(("dtype", "centre"), [(np.float32, 8), (jnp.bfloat16, 4)])
def test_the_score_of_stored_actions_has_a_mean_of_zero(dtype, centre):
    loc = np.float32(centre + np.array([-1, 0, 2, -2 * centre]))
    actions = dx.TanhNormal(loc, 1.0).sample(KEY, 50_000).astype(dtype)
    score = jax.grad(lambda *x: dx.TanhNormal(*x).log_prob(actions).mean(0).sum(), (0, 1))
    assert_allclose(score(loc, np.ones(4, np.float32)), 0, atol=0.03)


def test_actions_that_went_through_numpy_s_float64_are_still_float32_samples():
    assert_allclose(
        dx.TanhNormal(10.3, 1.0).log_prob(np.float64([1.0])),
        stats.norm.logsf(-2.3) - np.log(2 * special.expit(-16)),
        rtol=1e-5,
    )


@slow
def test_a_poisson_rate_of_zero_is_a_certain_zero():
    p, q = np.float32([[0, 0, 2], [1.5, 0, 0]])
    for measure, expected in {
        dx.kl_divergence: [1.5, 0, inf],
        dx.cross_entropy: [1.5, 0, inf],
        dx.bhattacharyya_distance: [0.75, 0, 1],  # (√p - √q)²/2
        dx.chi_squared_divergence: [np.expm1(1.5), 0, inf],
        lambda p, q: dx.renyi_divergence(p, q, 0.0): [1.5, 0, 0],
    }.items():
        values, *gradients = values_and_gradients(
            lambda p, q, measure=measure: measure(dx.Poisson(p), dx.Poisson(q)), p, q
        )
        assert_allclose(values, expected, rtol=1e-6)
        assert np.isfinite(gradients).all()
    assert_array_equal(dx.Poisson(0.0).sample(KEY, 5), 0)


@slow
def test_a_von_mises_concentration_of_zero_is_uniform():
    book = FAMILIES["VonMises"]
    p, q = np.float32([[[1, 0], [1, 2], [0, 0], [1, 1e-3]], [[0.5, 3], [0, 0], [2, 0], [2, 0]]])
    for measure, reference in {
        dx.kl_divergence: book.kl,
        dx.cross_entropy: book.cross_entropy,
        lambda p, q: dx.renyi_divergence(p, q, 0.5): lambda p, q: book.renyi(p, q, 0.5),
        lambda p, q: dx.renyi_divergence(p, q, 2.0): lambda p, q: book.renyi(p, q, 2),
        lambda p, q: dx.renyi_entropy(p, 2.0): lambda p, q: book.renyi_entropy(p, 2),
    }.items():

        def truth(both, reference=reference):
            return np.array([reference(list(row[:2]), list(row[2:])) for row in exact(both)])

        values, gradient = values_and_gradients(
            lambda x, measure=measure: measure(book.make(x[:, :2]), book.make(x[:, 2:])),
            np.hstack([p, q]),
        )
        with mpmath.workdps(45):
            require_values(values, truth(np.hstack([p, q])), 1e-5, "value")
            assert_allclose(gradient, row_gradients(truth, np.hstack([p, q])), 1e-4, 1e-7)


@pytest.mark.parametrize(
    "form",
    [
        dx.Normal(np.zeros((4, 1)), 1.0),
        dx.Bernoulli(logits=np.zeros((4, 1))),
        dx.Independent(dx.Normal(np.zeros((4, 1, 2)), 1.0)),
        dx.Dirichlet(np.ones((4, 1, 2))),
        dx.Product(dx.Poisson(np.ones((4, 1))), dx.Gamma(np.ones((4, 1)), 1.0)),
    ],
    ids=lambda form: type(form).__name__,
)
def test_a_column_against_a_vector_is_refused_but_no_shape_of_samples_is(form):
    def scored(form, shape, source):
        return jax.eval_shape(lambda key: form.log_prob(source.sample(key, shape)), KEY).shape

    for first, second in ((form, form[:, 0]), (form[:, 0], form)):
        with pytest.raises(ValueError, match="stray axis"):
            scored(first, (), second)
        for shape in ((4,), (4, 1), (1, 4)):
            assert scored(first, shape, first) == shape + first.batch_shape


def test_a_product_reads_a_list_as_a_tuple():
    chances = np.array([[0.1, 0.2, 0.7], [0.5, 0.3, 0.2]])
    policy = dx.Product(dx.Counts(chances), dx.Counts(chances[::-1]))
    for x in ([[0, 1], [2, 2]], ([0, 1], [2, 2]), np.array([[0, 2], [1, 2]])):
        assert_allclose(policy.log_prob(x), np.log([0.1 * 0.2, 0.3 * 0.7]), rtol=1e-6)
