"""The elementwise closed forms over their whole range: values, slopes, curvature and edges."""

import itertools

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

import divax as dx
from tests import oracle
from tests.families.test_parametric import exact_dirichlet, exact_normal, sigmoid, two_classes

pytestmark = pytest.mark.slow

inf, nan = np.inf, np.nan
KINDS = list(itertools.product(["probs", "logits"], repeat=2))
DTYPES = [np.float32, np.float64]


def spread(rng, low, high, shape):
    return 10 ** rng.uniform(low, high, shape)


def nudges(rng, shape, dtype):
    """Signed relative changes of every size that the contract covers."""
    return rng.choice([-1, 1], shape) * spread(rng, -5 if dtype == np.float32 else -10, 0, shape)


def values_and_slopes(terms, *arrays):
    """For each result of a function of independent rows: it, and its gradient in each argument."""

    @jax.jit
    def run(*arrays):
        values, pull = jax.vjp(lambda *x: list(terms(*x)), *arrays)
        picks = np.eye(len(values), dtype=values[0].dtype)
        return values, [pull([jnp.full_like(values[0], w) for w in pick]) for pick in picks]

    with jax.enable_x64(arrays[0].dtype == np.float64):
        return jax.device_get(run(*arrays))


def exact_slopes(terms, arrays, index):
    """The derivative of each result in one elementwise argument, by central differences."""
    exact = [oracle.exact(x, large=False) for x in arrays]
    step = mpmath.mpf(10) ** -40 * (abs(exact[index]) + (exact[index] == 0))
    up, down = (
        terms(*(x + sign * step if i == index else x for i, x in enumerate(exact)))
        for sign in (1, -1)
    )
    return [oracle.rounded((a - b) / (2 * step)) for a, b in zip(up, down, strict=True)]


def assert_elementwise_contract(terms, exact_terms, *arrays):
    """The last result is the divergence. Gradients are held to the contract where it is."""
    floor, tolerance = (1e-10, 1e-5) if arrays[0].dtype == np.float32 else (1e-20, 1e-12)
    values, slopes = values_and_slopes(terms, *arrays)
    expected = exact_terms(*(oracle.exact(x, large=False) for x in arrays))
    for value, truth in zip(values, expected, strict=True):
        assert oracle.relative_error(value, truth, floor) < tolerance
    assert (values[-1] >= 0).all()
    covered = oracle.rounded(expected[-1]) > floor
    for index in range(len(arrays)):
        for slope, truth in zip(slopes, exact_slopes(exact_terms, arrays, index), strict=True):
            assert np.isfinite(slope[index]).all()
            fits = covered & (abs(truth) < np.finfo(arrays[0].dtype).max)
            assert oracle.relative_error(slope[index][fits], truth[fits], 1e-30) < 10 * tolerance


def bernoulli_terms(kinds):
    return lambda *xs: dx.decompose(
        *(dx.Bernoulli(**{k: x}) for k, x in zip(kinds, xs, strict=True))
    )


def exact_bernoulli_terms(kinds):
    def terms(*xs):
        p, q = (
            two_classes(x) if k == "probs" else sigmoid(x) for k, x in zip(kinds, xs, strict=True)
        )
        return oracle.entropy(p), oracle.cross_entropy(p, q), oracle.kl_divergence(p, q)

    return terms


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kinds", KINDS, ids="-".join)
def test_bernoulli_accuracy(kinds, dtype):
    rng = np.random.default_rng(0)
    first = np.concatenate([rng.normal(0, 1, 150), rng.uniform(-60, 12, 150), np.zeros(20)])
    second = first + 4 * nudges(rng, 320, dtype)
    second[::4] = rng.uniform(-80, 15, 80)
    arrays = [
        (1 / (1 + np.exp(-z)) if kind == "probs" else z).astype(dtype)
        for kind, z in zip(kinds, (first, second), strict=True)
    ]
    assert_elementwise_contract(bernoulli_terms(kinds), exact_bernoulli_terms(kinds), *arrays)


@pytest.mark.parametrize("kinds", KINDS, ids="-".join)
def test_bernoulli_edges(kinds):
    edges = {
        "probs": [0, -0.0, 1e-42, 0.5, 1 - 2**-24, 1],
        "logits": [-inf, -200, 0, 30, 200, inf],
    }
    x, y = (a.ravel() for a in np.meshgrid(*(np.float32(edges[kind]) for kind in kinds)))
    values, slopes = values_and_slopes(bernoulli_terms(kinds), x, y)
    expected = exact_bernoulli_terms(kinds)(oracle.exact(x), oracle.exact(y))
    for value, truth in zip(values, expected, strict=True):
        assert oracle.relative_error(value, truth, 1e-10) < 1e-5
    assert np.isfinite(slopes).all()
    curvature = jax.vmap(jax.hessian(lambda *x: bernoulli_terms(kinds)(*x)[2], (0, 1)))(x, y)
    overflows = (kinds[1] == "probs") & (y == np.float32(1e-42))  # It is p/q² there.
    assert np.isfinite(np.asarray(curvature)[..., ~overflows]).all()


@pytest.mark.parametrize("bad", [-1e-44, -1.0, 1 + 2**-23, inf])
def test_invalid_probs(bad):
    p, q = dx.Bernoulli(np.float32([0.5, bad])), dx.Bernoulli(logits=np.float32([1, 1]))
    with pytest.raises(ValueError, match=r"from 0 to 1.*\[1\]"):
        dx.cross_entropy(p, q)
    step = jax.value_and_grad(lambda q, mask: dx.cross_entropy(p, q, mask=mask, reduction="sum"))
    value, slope = jax.jit(step)(q, np.array([True, True]))
    assert np.isnan([value, *slope.logits]).tolist() == [True, False, True]
    value, slope = jax.jit(step)(q, np.array([True, False]))
    assert_allclose([value, *slope.logits], [np.log1p(np.e) - 0.5, np.tanh(0.5) / 2, 0], 1e-6)


def test_bernoulli_at_certainties_and_the_largest_logits():
    loss = jax.grad(lambda q: dx.cross_entropy(dx.Bernoulli([0, 1]), dx.Bernoulli(q)).sum())
    assert loss(np.float32([0, 1])).tolist() == [1, -1]
    largest = np.finfo(np.float32).max
    z = dx.Bernoulli(logits=np.float32([-largest, largest, -1e9]))
    assert dx.kl_divergence(dx.Bernoulli([0, 1, 0]), z).tolist() == [0, 0, 0]
    assert dx.kl_divergence(z, dx.Bernoulli(logits=[-1e9, 1e9, -largest])).tolist() == [0, 0, 0]
    assert_allclose(dx.kl_divergence(dx.Bernoulli(0.5), z), [largest / 2, largest / 2, 5e8], 1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
def test_normal_accuracy(dtype):
    rng = np.random.default_rng(0)
    scale = np.concatenate([spread(rng, -28, 36, 200), spread(rng, 0, 1, 100)])
    other = scale * np.exp(nudges(rng, 300, dtype) * 3)
    other[:200:4] = scale[:200:4] * spread(rng, -8, 1, 50)
    shift = other * nudges(rng, 300, dtype)

    def terms(shift, p_scale, q_scale):
        return dx.decompose(dx.Normal(shift, p_scale), dx.Normal(jnp.zeros_like(shift), q_scale))

    def exact(shift, p_scale, q_scale):
        return exact_normal((shift, p_scale, 0, q_scale))

    # Slopes in Q's scale that pass through 0 are outside the contract.
    keep = abs((scale**2 + shift**2) / other**2 - 1) > 0.01 * (shift / other) ** 2
    keep &= abs(np.log(other * 2.5) + (scale / other) ** 2 / 2) > 0.5
    assert_elementwise_contract(
        terms, exact, *(x[keep].astype(dtype) for x in (shift, scale, other))
    )


def test_normal_with_subnormal_and_huge_scales():
    x = np.float32(
        [[0, 3e-42, 0, 1e-42], [0, 1e-44, 0, 1e-44], [1e38, 3e38, 0, 2e38], [0, 1e-45, 0, 3e38]]
    ).T
    terms = lambda *x: dx.decompose(dx.Normal(*x[:2]), dx.Normal(*x[2:]))  # noqa: E731
    values, slopes = values_and_slopes(terms, *x)
    assert oracle.relative_error(values, exact_normal(oracle.exact(x)), 1e-10) < 1e-5
    assert np.isfinite(slopes).all()
    values, slopes = values_and_slopes(terms, *np.float32([[0], [1e30], [0], [1e-30]]))
    assert values[2] == inf
    assert np.isfinite(slopes).all()


def signal_terms(measure):
    return lambda x, y: [measure(x[..., None], y[..., None])]


SIGNALS = {
    dx.generalized_kl_divergence: lambda x, y: [x * oracle.log(x / y) - x + y],
    dx.itakura_saito_divergence: lambda x, y: [x / y - oracle.log(x / y) - 1],
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("measure", SIGNALS)
def test_signal_accuracy(measure, dtype):
    rng = np.random.default_rng(0)
    x = np.concatenate([spread(rng, -43, 36, 300), spread(rng, 0, 1, 200)])
    y = x * np.exp(3 * nudges(rng, 500, dtype))
    y[::4] = np.clip(x[::4] * spread(rng, -20, 20, 125), 1e-44, 1e36)
    arrays = (np.maximum(a, 2e-45).astype(dtype) for a in (x, y))
    assert_elementwise_contract(signal_terms(measure), SIGNALS[measure], *arrays)


@pytest.mark.parametrize(
    ("measure", "expected"),
    list(zip(SIGNALS, ([0, 0, 2, inf, inf], [0, 0, inf, inf, inf]), strict=True)),
)
def test_silent_bins(measure, expected):
    x, y = np.float32([[0, -0.0, 0, 2, 1e-44], [0, 0, 2, 0, -0.0]])
    (value,), slopes = values_and_slopes(signal_terms(measure), x, y)
    assert value.tolist() == expected
    assert np.isfinite(slopes).all()
    assert np.isfinite(jax.hessian(measure, (0, 1))(x, y)).all()


def concentrations(size, count):
    rng = np.random.default_rng(size)
    a = spread(rng, -7, 7, (count, size))
    a[::2] = spread(rng, -6, 7, (count // 2, 1)) * spread(rng, -1, 1, (count // 2, size))
    b = a * np.exp(2 * nudges(rng, a.shape, np.float32))
    b[::3] = spread(rng, -7, 7, b[::3].shape)
    b[::5] = a[::5] * np.exp(nudges(rng, (len(b[::5]), 1), np.float32))
    b[::7] = rng.choice([1, 1, 2, 1.001], b[::7].shape)
    return np.float32(a), np.float32(b)


def exact_dirichlet_slopes(a, b):
    """Of H in a; of the cross-entropy in a; of KL in a; and of both in b."""
    with mpmath.workdps(40):
        psi, trigamma = (np.frompyfunc(lambda x, n=n: mpmath.psi(n, x), 1, 1) for n in (0, 1))
        own, shared = trigamma(a), trigamma(a.sum())
        in_a = [w.sum() * shared - w * own for w in (a - 1, b - 1, b - a)]
        return [*in_a, psi(b) - psi(b.sum()) - psi(a) + psi(a.sum())]


@pytest.mark.parametrize(
    "form", [lambda x: dx.Beta(x[:, 0], x[:, 1]), dx.Dirichlet], ids=["2", "4"]
)
def test_dirichlet_accuracy(form):
    a, b = concentrations(4 if form is dx.Dirichlet else 2, 200)
    values, slopes = values_and_slopes(lambda a, b: dx.decompose(form(a), form(b)), a, b)
    pairs = list(zip(oracle.exact(a), oracle.exact(b), strict=True))
    with mpmath.workdps(50):
        expected = oracle.rounded([exact_dirichlet(*pair) for pair in pairs]).T
    for value, truth, floor in zip(values, expected, (0.02, 0.02, 1e-10), strict=True):
        assert oracle.relative_error(value, truth, floor) < 1e-3
    covered = expected[2] > 1e-10
    truths = oracle.rounded([exact_dirichlet_slopes(*pair) for pair in pairs])[covered]
    actual = [slopes[0][0], slopes[1][0], slopes[2][0], slopes[1][1], slopes[2][1]]
    for slope, index in zip(actual, (0, 1, 2, 3, 3), strict=True):
        assert oracle.gradient_error(slope[covered], truths[:, index]) < 1e-4


def test_beta_cross_entropy_against_the_uniform_is_zero():
    a, b = np.float32(spread(np.random.default_rng(0), -12, 6, (2, 200)))
    assert_allclose(dx.cross_entropy(dx.Beta(a, b), dx.Beta(1.0, 1.0)), 0, atol=1e-5)


def test_dirichlet_at_its_extremes():
    a = np.float32([[1e-30, 1e-30], [1e30, 1e30], [1e-20, 1e10], [1e-30, 1]])
    b = np.float32([[3e-30, 1e-30], [2e30, 2e30], [2e-20, 1e10], [1, 1]])
    expected = [
        exact_dirichlet(*pair)[2] for pair in zip(oracle.exact(a), oracle.exact(b), strict=True)
    ]
    assert (
        oracle.relative_error(dx.kl_divergence(dx.Dirichlet(a), dx.Dirichlet(b)), expected) < 1e-3
    )
    assert dx.kl_divergence(dx.Beta(1e-30, 1e-30), dx.Beta(1e30, 1e30)) == inf
    assert dx.kl_divergence(dx.Dirichlet([2.0]), dx.Dirichlet([5.0])) == 0


def tril(x):
    return dx.MultivariateNormal(x[..., :2], scale_tril=jnp.diag(x[2:]) + jnp.tri(2, k=-1) * x[0])


def exact_tril_kl(x, y):
    p, q = (mpmath.matrix([[v[2], 0], [v[0], v[3]]]) for v in (x, y))
    relative, shift = q**-1 * p, q**-1 * mpmath.matrix(list(x[:2] - y[:2]))
    squares = mpmath.mnorm(relative, "f") ** 2 + mpmath.norm(shift) ** 2
    return squares / 2 - 1 - mpmath.log(mpmath.det(relative))


def from_covariance(x):
    factor = tril(x).scale_tril
    return dx.MultivariateNormal(x[:2], covariance=factor @ factor.T)


def bernoulli_case(kinds):
    terms, exact = bernoulli_terms(kinds), exact_bernoulli_terms(kinds)
    return lambda x, y: terms(x, y)[2].sum(), lambda x, y: exact(x, y)[2].sum()


def case(form, exact):
    return lambda x, y: dx.kl_divergence(form(x), form(y)).sum(), exact


def exact_beta_kl(x, y):
    return sum(exact_dirichlet(x[i::2], y[i::2])[2] for i in (0, 1))


# Each divergence as a function of two vectors of four numbers, and its oracle.
CASES = {
    **{"-".join(kinds): bernoulli_case(kinds) for kinds in KINDS},
    "normal": case(
        lambda x: dx.Normal(x[:2], x[2:]),
        lambda x, y: exact_normal((x[:2], x[2:], y[:2], y[2:]))[2].sum(),
    ),
    "beta": case(lambda x: dx.Beta(x[:2], x[2:]), exact_beta_kl),
    "dirichlet": case(dx.Dirichlet, lambda x, y: exact_dirichlet(x, y)[2]),
    "scale_tril": case(tril, exact_tril_kl),
    "covariance": case(from_covariance, exact_tril_kl),
    **{m.__name__: (m, lambda x, y, m=m: SIGNALS[m](x, y)[0].sum()) for m in SIGNALS},
}
X, Y = np.float32([[0.3, 0.6, 0.5, 0.9], [0.7, 0.25, 0.52, 0.4]])


@pytest.mark.parametrize("name", CASES)
def test_second_derivatives_through_scan(name):
    ours, exact = CASES[name]
    direction = np.float32(np.random.default_rng(0).normal(size=(2, 4)))

    def scanned(xy):
        return jax.lax.scan(lambda total, xy: (total + ours(*xy), None), 0.0, xy[None])[0]

    forward = jax.jit(lambda xy: jax.jvp(jax.grad(scanned), (xy,), (direction,))[1])
    reverse = jax.jit(jax.grad(lambda xy: jnp.vdot(jax.grad(scanned)(xy), direction)))
    step = oracle.exact(direction) * mpmath.mpf(10) ** -20

    def slope(xy):
        return (exact(*(xy + step)) - exact(*(xy - step))) * mpmath.mpf(10) ** 20 / 2

    for xy in np.stack([X, Y]), np.stack([X, X]):
        expected = oracle.gradient(slope, xy).ravel()
        for product in forward, reverse:
            assert oracle.gradient_error(product(xy).ravel(), expected) < 1e-3


@pytest.mark.parametrize("name", CASES)
def test_valid_input_under_the_debug_flags(name):
    ours, exact = CASES[name]
    with jax.debug_nans(True), jax.debug_infs(True):
        assert ours(X, Y) == pytest.approx(float(exact(oracle.exact(X), oracle.exact(Y))), 1e-4)
        jax.grad(ours, (0, 1))(X, Y)
        value, slopes = jax.value_and_grad(ours, (0, 1))(X, X)
    if name not in ("probs-logits", "logits-probs"):
        assert value == 0
        assert_array_equal(slopes, 0)


@pytest.mark.parametrize("name", CASES)
def test_a_nan_spoils_only_its_own_row(name):
    ours, _ = CASES[name]
    step = jax.jit(jax.vmap(jax.value_and_grad(ours, (0, 1))))
    x, y = np.tile(X, (9, 1)), np.tile(Y, (9, 1))
    x[range(1, 5), range(4)] = y[range(5, 9), range(4)] = nan
    value, slopes = step(x, y)
    for result in value, *(slope.sum(-1) for slope in slopes):
        assert np.isnan(result).tolist() == [False] + [True] * 8


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("how", ["auto", "explicit", "manual"])
def test_a_sharded_batch_against_one_q(name, how):
    ours, exact = CASES[name]
    kind = AxisType.Explicit if how == "explicit" else AxisType.Auto
    mesh, rows = jax.make_mesh((2,), ("d",), (kind,), devices=jax.devices()[:2]), PartitionSpec("d")
    x = X * np.float32([[1], [0.9], [0.8], [0.7]])
    each = jax.vmap(ours, (0, None))
    if how == "manual":
        each = jax.shard_map(each, mesh=mesh, in_specs=(rows, PartitionSpec()), out_specs=rows)
    with jax.set_mesh(mesh):
        step = jax.jit(jax.grad(lambda x, y: each(x, y).sum(), (0, 1)))
        in_x, in_y = step(jax.device_put(x, NamedSharding(mesh, rows)), Y)
    exact_x, exact_y = oracle.exact(x), oracle.exact(Y)
    expected = oracle.gradient(lambda y: sum(exact(row, y) for row in exact_x), Y)
    assert oracle.gradient_error(in_y, expected) < 1e-4
    expected = oracle.gradient(lambda row: exact(row, exact_y), x[3])
    assert oracle.gradient_error(np.asarray(in_x)[3], expected) < 1e-4
