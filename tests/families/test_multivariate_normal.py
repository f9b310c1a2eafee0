"""Multivariate normals at extreme scales, singular covariances, and in batches."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

import divax as dx
from tests import oracle
from tests.families.test_parametric import exact_multivariate_kl

pytestmark = pytest.mark.slow

FIELDS = ["scale_tril", "covariance"]


def factors(rng, *shape):
    x = rng.standard_normal((*shape, 4 * shape[-1]))
    return np.linalg.cholesky(x @ x.mT / x.shape[-1])


def form(field, loc, factor):
    matrix = factor if field == "scale_tril" else factor @ factor.mT
    return dx.MultivariateNormal(np.float32(loc), **{field: np.float32(matrix)})


@pytest.mark.parametrize("second", FIELDS)
@pytest.mark.parametrize("first", FIELDS)
def test_the_units_do_not_matter(first, second):
    rng = np.random.default_rng(0)
    (a, b), loc = factors(rng, 2, 3), rng.standard_normal(3)
    units = [[-60, -60, -60], [60, 60, 60], [-60, 0, 60], [50, -58, 3]]
    units += [[-110, 120, -100]] if first == second == "scale_tril" else []
    for change in (1, 1e-4):
        other = a + change * (b - a)
        expected = exact_multivariate_kl(form(first, change * loc, a), form(second, 0 * loc, other))
        for unit in 2.0 ** np.array(units):
            p = form(first, change * loc * unit, a * unit[:, None])
            q = form(second, 0 * loc, other * unit[:, None])
            assert dx.kl_divergence(p, q) == pytest.approx(expected, rel=1e-3)
            assert dx.kl_divergence(p, p) == 0


@pytest.mark.parametrize("field", FIELDS)
def test_subnormal_and_far_apart_scales(field):
    def terms(a, b):
        forms = (dx.MultivariateNormal(np.zeros(2), **{field: np.diag([1, x])}) for x in (a, b))
        return dx.decompose(*forms)

    for a, b in np.float32([[3e-42, 1e-42], [1e-38, 1e38], [1e-20, 1], [3e38, 2e38]]):
        p, q = np.float64([a, b]) ** (2 if field == "scale_tril" else 1)
        h, ce = (np.log(2 * np.pi) + (1 + np.log(v) + p / v) / 2 for v in (p, q))
        assert_allclose(terms(a, b), [h, ce, ce - h], rtol=1e-4)
    assert terms(np.float32(1e38), np.float32(1e-38)).kl_divergence == np.inf


def test_cross_entropy_slope_in_a_tiny_factor():
    p, q = np.float32(factors(np.random.default_rng(0), 2, 3))
    p *= 1e-6

    def loss(p):
        return dx.cross_entropy(
            *(dx.MultivariateNormal(jnp.zeros(3), scale_tril=x) for x in (p, q))
        )

    assert_allclose(jax.grad(loss)(p), np.tril(np.linalg.solve(q @ q.T, p)), rtol=1e-3)


@pytest.mark.parametrize("size", [2, 3, 8, 20, 100])
def test_rank_deficient_covariances_are_never_finite(size):
    rng = np.random.default_rng(size)
    x = rng.standard_normal((300, size, size - 1)) * 10 ** rng.uniform(-12, 12, (300, size, 1))
    x = jnp.asarray(x, jnp.float32)
    singular = dx.MultivariateNormal(jnp.zeros(size), covariance=x @ x.mT)
    standard = dx.MultivariateNormal(jnp.zeros(size), scale_tril=jnp.eye(size))
    assert np.isnan(jax.jit(dx.decompose)(singular, standard)).all()
    assert np.isnan(jax.jit(dx.kl_divergence)(standard, singular)).all()


def test_the_advice_for_a_singular_covariance():
    matrix = np.full((2, 2), 2, np.float32)
    with pytest.raises(ValueError, match="Add 1e-4 times its largest variance"):
        dx.entropy(dx.MultivariateNormal(np.zeros(2), covariance=matrix))
    matrix += np.float32(2e-4 * np.eye(2))
    factor = np.float32([[1, 0], [1, 1e-6]])
    for field, x, power in ("covariance", matrix, 0.5), ("scale_tril", factor, 1):
        expected = np.log(2 * np.pi * np.e) + power * np.linalg.slogdet(np.float64(x))[1]
        actual = dx.entropy(dx.MultivariateNormal(np.zeros(2), **{field: x}))
        assert actual == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("size", [3, 21, 70])
@pytest.mark.parametrize("field", FIELDS)
def test_batches_and_their_gradients(field, size):
    rng = np.random.default_rng(0)
    p = form(field, rng.standard_normal((3, 1, size)), factors(rng, 3, 1, size))
    q = form(field, rng.standard_normal((2, size)), factors(rng, 2, size))
    values, pull = jax.vjp(jax.jit(dx.kl_divergence), p, q)
    in_p, in_q = (getattr(x, field) for x in pull(jnp.ones((3, 2))))

    first, second = (np.float64(getattr(x, field)) for x in (p, q))
    a, b = (x @ x.mT if field == "scale_tril" else x for x in (first, second))
    shift, inverse = np.float64(p.loc[..., None] - q.loc[None, ..., None]), np.linalg.inv(b)
    moment = inverse @ (a + shift @ shift.mT)
    logs = np.linalg.slogdet(b)[1] - np.linalg.slogdet(a)[1]
    assert_allclose(values, (np.linalg.trace(moment) - size + logs) / 2, rtol=1e-4)
    in_a = (inverse - np.linalg.inv(a)).sum(1, keepdims=True) / 2
    in_b = (inverse - moment @ inverse).sum(0) / 2
    for actual, slope, x in (in_p, in_a, first), (in_q, in_b, second):
        expected = np.tril(2 * slope @ x) if field == "scale_tril" else slope
        assert oracle.gradient_error(actual.ravel(), expected.ravel()) < 1e-4


@pytest.mark.parametrize("field", FIELDS)
def test_no_batched_lapack_call(field):
    """Two of them in flight can deadlock the CPU's thread pool."""

    def loss(x):
        p, q = (dx.MultivariateNormal(m[..., 0], **{field: m}) for m in x)
        return sum(dx.decompose(p, q, reduction="sum"))

    def second_order(x):
        return jax.jvp(jax.value_and_grad(loss), (x,), (x,))

    for function, batch in (second_order, (2, 5)), (jax.vmap(second_order), (5, 2)):
        text = (
            jax.jit(function).lower(jax.ShapeDtypeStruct((*batch, 80, 80), jnp.float32)).as_text()
        )
        results = re.findall(r"custom_call @lapack.*-> \(?tensor<([\dx]*)xf32>", text)
        assert results
        assert all(np.prod([int(n) for n in shape.split("x")[:-2]]) == 1 for shape in results)


def test_a_factor_that_is_all_but_singular():
    p, q = (
        dx.MultivariateNormal(np.zeros(2), scale_tril=np.float32([[1, 0], [9, s]]))
        for s in (2**-140, 2**-139)
    )
    assert dx.kl_divergence(p, q) == pytest.approx(np.log(2) - 3 / 8, rel=1e-5)


def test_an_empty_batch():
    p = dx.MultivariateNormal(jnp.zeros((0, 12)), covariance=jnp.zeros((0, 12, 12)))
    assert dx.kl_divergence(p, p).shape == (0,)


@pytest.mark.parametrize("how", ["explicit", "manual"])
def test_a_sharded_batch_of_large_covariances(how):
    rng = np.random.default_rng(0)
    a, loc = factors(rng, 4, 12), np.zeros((4, 12))
    p, q = form("covariance", loc, a), form("covariance", loc, a * 1.0001)
    mesh = jax.make_mesh((2,), ("d",), (AxisType.Explicit,), devices=jax.devices()[:2])
    kl, rows = dx.kl_divergence, PartitionSpec("d")
    if how == "manual":
        kl = jax.shard_map(lambda p, q: dx.kl_divergence(p, q), mesh=mesh, out_specs=rows)
    with jax.set_mesh(mesh):
        actual = jax.jit(kl)(*jax.device_put((p, q), NamedSharding(mesh, rows)))
    each = [jax.tree.map(lambda x, i=i: x[i], (p, q)) for i in range(4)]
    assert_allclose(actual, [float(exact_multivariate_kl(*pair)) for pair in each], rtol=1e-3)


def test_the_matrix_must_be_named():
    """A diagonal covariance is a valid factor too, so no check of its values could tell."""
    with pytest.raises(TypeError, match="positional"):
        dx.MultivariateNormal([0.0, 0.0], np.diag([4.0, 9.0]))
