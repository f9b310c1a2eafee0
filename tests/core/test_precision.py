"""A call reads exactly the numbers it was given: 16-bit, weakly typed, or from the host."""

import math
import pickle
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

import divax as dx
from tests import oracle
from tests.catalogue import FAMILY
from tests.sharded import make_mesh

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
X, BIAS = (30 + RNG.standard_normal((2, 4, 6)) * [[[2]], [[0.1]]]).astype(jnp.bfloat16)
Z = RNG.standard_normal((4, 6)).astype(np.float32)
# A pair that float32 cannot tell apart.
FAR = 1e9 + RNG.standard_normal((2, 3, 5))

ON_16_BITS = {
    "hellinger": lambda x: dx.hellinger_distance(dx.Logits(x), dx.Logits(Z)),
    "renyi": lambda x: dx.renyi_entropy(dx.Logits(x), 2.0),
    "labels": lambda x: dx.cross_entropy(dx.Labels(0), dx.Logits(x), implementation="xla"),
    "counts": lambda x: dx.kl_divergence(dx.Counts(x), np.full(6, 1 / 6, np.float32)),
    "bernoulli": lambda x: dx.entropy(dx.Bernoulli(logits=x)),
    "normal": lambda x: dx.kl_divergence(dx.Normal(x, x), dx.Normal(60.0, 60.0)),
    "hidden": lambda x: dx.entropy(dx.LinearLogits(x, Z.T)),
    "top_k": lambda x: dx.TopK.from_logits(x, 2).log_probs,
    "signal": lambda x: dx.itakura_saito_divergence(x, np.full(6, 60, np.float32)),
}


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("name", ON_16_BITS)
def test_16_bits_made_inside_jit_are_read_as_rounded(name, dtype):
    x, bias = X.astype(dtype), (BIAS.astype(np.float32) + 0.013).astype(dtype)
    rounded = (x + bias).astype(np.float32)  # NumPy rounds the sum.
    actual = jax.jit(lambda x, bias: ON_16_BITS[name](x + bias))(x, bias)
    assert_allclose(actual, ON_16_BITS[name](rounded), rtol=2e-5)


def hellinger(x, bias, z):
    return dx.hellinger_distance(dx.Logits(x + bias), dx.Logits(z))


def test_16_bits_under_vmap_and_shard_map():
    expected = oracle.hellinger_distance(*oracle.pair(dx.Logits(X + BIAS), dx.Logits(Z)))
    mesh = make_mesh(AxisType.Auto)
    split = jax.shard_map(hellinger, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    for function in (jax.vmap(hellinger), split):
        assert oracle.relative_error(jax.jit(function)(X, BIAS, Z), expected) < 1e-5


def test_derivatives_of_16_bits_made_inside_jit():
    x, bias = jnp.bfloat16([30, 15, 0]), jnp.bfloat16([0.05, 0, 0])

    def loss(x):
        return dx.cross_entropy(dx.Labels(0), dx.Logits(x + bias), implementation="xla")

    expected = oracle.rounded(oracle.softmax(oracle.exact([30, 15, 0])) - [1, 0, 0])
    assert_allclose(oracle.rounded(jax.jit(jax.grad(loss))(x)), expected, rtol=2**-7)
    assert_allclose(oracle.rounded(jax.jit(jax.jacfwd(loss))(x)), expected, rtol=2**-7)


def test_an_unused_16_bit_gradient_is_not_computed():
    def loss(a, b):
        return dx.kl_divergence(dx.Logits(a), dx.Logits(b), reduction="sum", implementation="xla")

    def flops(gradient):
        return jax.jit(gradient).lower(X, BIAS).compile().cost_analysis()["flops"]

    dropped = flops(lambda a, b: jax.grad(loss, (0, 1))(a, b)[1])
    assert dropped <= 1.02 * flops(jax.grad(loss, 1)) < flops(jax.grad(loss, (0, 1)))


def test_a_cast_down_and_up_stays_in_the_cuda_program():
    def kl(x):
        return dx.kl_divergence(dx.Logits(x), dx.Logits(x.astype(jnp.bfloat16)))

    text = jax.jit(kl).trace(Z).lower(lowering_platforms=("cuda",)).as_text()
    assert any("optimization_barrier" in line and "4x6xbf16" in line for line in text.splitlines())


@pytest.mark.parametrize("wrap", [dx.Logits, dx.Counts, lambda x: x], ids=["logits", "counts", "p"])
def test_weak_float64_beside_float32(x64, wrap, implementation):
    weak = jnp.where(np.arange(6) < 2, 0.25, 0.125)
    assert jax.typeof(weak).weak_type
    actual = dx.kl_divergence(wrap(weak), dx.Logits(Z), implementation=implementation)
    expected = oracle.kl_divergence(*oracle.pair(wrap(np.asarray(weak)), dx.Logits(Z)))
    assert actual.dtype == np.float32
    assert oracle.relative_error(actual, expected) < 1e-5


def test_python_numbers_do_not_promote_float32(x64):
    z = jnp.asarray(Z)
    results = [
        dx.kl_divergence(dx.Normal(z, 1.5), dx.Normal(0, 1)),
        dx.entropy(dx.Beta(abs(z), 2.0)),
        dx.cross_entropy(dx.Bernoulli(0.3), dx.Bernoulli(logits=z)),
        dx.sampled_kl(-abs(z), -1.0),
        dx.distillation_loss(dx.Logits(z, 0.7), dx.Logits(-z), 2.0, base=2),
    ]
    assert {x.dtype for x in results} == {np.dtype(np.float32)}
    assert dx.entropy(dx.Normal(0.0, 1.0)).dtype == np.float64


@pytest.mark.parametrize("name", FAMILY)
def test_float64_from_numpy_in_every_measure(name):
    ours, textbook = FAMILY[name]
    p, q = map(dx.Logits, FAR)
    actual = ours(p, q)
    assert isinstance(actual, jax.Array)
    assert actual.dtype == np.float32
    assert oracle.relative_error(actual, textbook(*oracle.pair(p, q))) < 1e-6


NEAR = np.array([0.5 + 1e-9, 0.5 - 1e-9])
BIG = np.array([3 * 10**9, 3 * 10**9 - 60003])
BIG_KL = oracle.kl_divergence(*oracle.pair(dx.Counts(BIG), dx.Counts(BIG[::-1])))
ON_THE_HOST = {
    "list": (lambda: ([0.5, 0.5], [1, 1e-60]), 30 * math.log(10) - math.log(2)),
    "beside float32": (lambda: (np.float32([0.5, 0.5]), NEAR), 2e-18),
    "int64": (lambda: (dx.Counts(BIG), dx.Counts(BIG[::-1])), BIG_KL),
    "beyond int64": (lambda: (dx.Counts([10**30, 10**30]), [0.25, 0.75]), math.log(4 / 3) / 2),
    "labels": (lambda: (dx.Labels(1), dx.Logits([1e9, 1e9 + 1])), math.log1p(math.exp(-1))),
    "bernoulli": (lambda: (dx.Bernoulli(0), dx.Bernoulli(1 - 2**-40)), 40 * math.log(2)),
    "normal": (lambda: (dx.Normal(1e9, 1.0), dx.Normal(1e9 + 1, 1.0)), 0.5),
    "int32": (lambda: (dx.Normal(2**24, 1), dx.Normal(2**24 + 1, 1)), 0.5),
    "multivariate": (
        lambda: [dx.MultivariateNormal([1e9 + x, 0], scale_tril=np.eye(2)) for x in (0, 2)],
        2,
    ),
    "linear": (
        lambda: (dx.Labels(1), dx.LinearLogits(np.ones(1), np.array([[1e9, 1e9 + 1]]))),
        math.log1p(math.exp(-1)),
    ),
    "top_k": (
        lambda: (dx.TopK([0.0], [1]), dx.Logits([1e9, 1e9 + 1])),
        math.log1p(math.exp(-1)),
    ),
}


@pytest.mark.parametrize("name", ON_THE_HOST)
def test_host_numbers_in_every_form(name):
    forms, expected = ON_THE_HOST[name]
    actual = dx.kl_divergence(*forms())
    assert actual.dtype == np.float32
    assert_allclose(actual, float(expected), rtol=1e-6)
    assert not jax.enable_x64.value


def test_host_numbers_in_estimators_and_samples():
    assert_allclose(dx.sampled_kl(-1e3, -1e3 - 1e-5, "k1"), 1e-5, rtol=1e-6)
    with pytest.raises(ValueError, match="whole numbers"):
        dx.estimate_entropy([1e9 + 0.5, 1e9])


def test_host_numbers_are_exact_inside_other_transforms():
    forms, expected = ON_THE_HOST["list"]

    def scaled(x):
        return x * dx.kl_divergence(*forms())

    mesh, ones = make_mesh(AxisType.Auto), jnp.ones(2)
    split = jax.shard_map(scaled, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    for function in (jax.jit(scaled), jax.vmap(jax.grad(scaled)), jax.jit(split)):
        assert_allclose(function(ones), [expected] * 2, rtol=1e-6)
    with jax.set_mesh(mesh):
        assert_allclose(jax.jit(split)(ones), [expected] * 2, rtol=1e-6)
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        assert_allclose([scaled(1.0), jax.jit(scaled)(1.0)], expected, rtol=1e-6)


def test_invalid_host_numbers_that_float32_would_hide():
    with pytest.raises(ValueError, match="negative"):
        dx.entropy([1, -1e-60])
    assert np.isnan(jax.jit(lambda: dx.entropy([1, -1e-60]))())


def test_a_platform_without_float64_leaves_it_to_the_cpu():
    forms, expected = ON_THE_HOST["list"]
    other = jax.devices("cpu")[1]
    with mock.patch.object(jax, "default_backend", return_value="tpu"), jax.default_device(other):
        actual = dx.kl_divergence(*forms())
    assert_allclose(actual, expected, rtol=1e-6)
    assert actual.devices() == {other}


def test_beside_a_jax_array_numpy_is_rounded_as_under_jit():
    p, q = dx.Logits(FAR[0, 0]), dx.Logits(jnp.zeros(5))
    assert dx.kl_divergence(p, q) == jax.jit(dx.kl_divergence)(p, q) == 0


def test_large_counts_do_not_wrap_on_their_way_into_jit():
    counts = dx.Counts(np.array([2**32 + 1, 3 * 2**32 + 3]))
    assert_allclose(
        jax.jit(dx.entropy)(counts), float(oracle.entropy(np.array([0.25, 0.75]))), 1e-5
    )


def test_a_form_keeps_its_own_copy():
    buffer = np.zeros(4)
    form = dx.Logits(buffer)
    buffer[0] = 100
    assert_allclose(dx.entropy(form), math.log(4), rtol=1e-6)


FORMS = {
    "logits": lambda z: dx.Logits(z, jnp.arange(1.0, 5), z > -1),
    "keepdims": lambda z: dx.Logits(z, jnp.arange(1.0, 5)[:, None]),
    "counts": lambda z: dx.Counts(abs(z), 0.5),
    "normal": lambda z: dx.Normal(z[:, 0], 2.0),
    "linear": lambda z: dx.LinearLogits(z, z.T),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_form_that_has_been_to_the_host(name):
    form = FORMS[name](jnp.asarray(Z))
    fetched = pickle.loads(pickle.dumps(jax.device_get(form)))
    assert fetched.batch_shape == (4,)
    assert_array_equal(dx.entropy(fetched), dx.entropy(form))
    table = dx.pairwise(dx.cross_entropy, fetched)
    assert_allclose(np.diagonal(table), dx.entropy(form), rtol=1e-4)


@pytest.mark.parametrize(
    ("y", "ignore", "kept"),
    [
        (np.uint8([156, 255, 3]), -100, [1, 1, 1]),
        (np.uint8([156, 255, 3]), np.int8(-1), [1, 1, 1]),
        (np.uint8([156, 255, 3]), jnp.int8(-1), [1, 1, 1]),
        (np.uint8([156, 255, 3]), 255, [1, 0, 1]),
        (np.uint8([0, 255, 3]), 256, [1, 1, 1]),
        (np.uint32([2**32 - 1, 1, 3]), 2**32 - 1, [0, 1, 1]),
        (jnp.uint32(np.uint32([2**32 - 1, 1, 3])), jnp.asarray(np.uint32(2**32 - 1)), [0, 1, 1]),
        ([2**32 - 1, 1, 3], 2**32 - 1, [0, 1, 1]),
        ([2**40, 1, 3], 2**40, [0, 1, 1]),
        (np.uint64([2**64 - 1, 1, 3]), 2**64 - 1, [0, 1, 1]),
        ([0, -100, 3], -100.0, [1, 0, 1]),
        ([0, 1, 3], [0, 0, 3], [0, 1, 0]),
    ],
)
def test_ignore_is_compared_as_a_number(y, ignore, kept):
    labels, uniform = dx.Labels(y, ignore=ignore), dx.Logits(np.zeros(256, np.float32))
    assert_array_equal(labels.kept_rows(), kept)
    assert_allclose(jax.jit(dx.cross_entropy)(labels, uniform), np.log(256) * np.array(kept), 1e-6)
    assert_array_equal(np.isinf(dx.kl_divergence(labels, dx.Labels(7))), kept)


@pytest.mark.parametrize(
    ("y", "ignore"),
    [([-1], 2**32 - 1), (np.uint32([2**32 - 2]), 2**32 - 1), ([2**41], 2**40), ([2**32], None)],
)
def test_a_label_that_only_resembles_a_valid_one_is_refused(y, ignore):
    for q in ([0.5, 0.5], dx.Labels(0)):
        with pytest.raises(ValueError, match="label"):
            dx.cross_entropy(dx.Labels(y, ignore=ignore), q)
