"""Zeros, masks, infinities, NaN and invalid values."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import divax as dx
from tests import oracle

pytestmark = pytest.mark.slow

inf, nan = np.inf, np.nan
LOWEST = np.finfo(np.float32).min


def with_gradients(measure, wrap_p, wrap_q, p, q, **keywords):
    """Per-row values, and the gradients of their sum."""

    @jax.jit
    def run(p, q):
        values, pull = jax.vjp(lambda p, q: measure(wrap_p(p), wrap_q(q), **keywords), p, q)
        return values, *pull(jnp.ones_like(values))

    return [np.asarray(x) for x in run(np.float32(p), np.float32(q))]


def plain(x):
    return x


# Inputs on which published libraries have failed: measure, P, Q, value.
PUBLISHED = [
    (dx.cross_entropy, [0.25, 0, 0.75], dx.Logits([1.5, -inf, -0.5]), 1.6269280110429725),
    (dx.kl_divergence, dx.Logits([0.25, -inf, 1]), dx.Logits([-0.5, -inf, 0.75]), 0.0254687256428),
    (dx.kl_divergence, [0.75, 0, 0.25, 0], [0.25, 0.25, 0.5, 0], 0.6506724213610959),
    (
        dx.kl_divergence,
        dx.Logits([0.5, -1.25, 2.0, 0.75]),
        dx.Logits([0.5, -1.25, 2.0001220703125, 0.75]),
        1.7041907376753312e-09,
    ),
    (dx.cross_entropy, dx.Labels(0), dx.Logits([21.0, 1.0, -0.5]), 2.52105915712592e-09),
    (dx.kl_divergence, dx.Logits([0.0, 0.0]), dx.Logits([0.0, -110.0]), 54.30685281944005),
    (dx.kl_divergence, [0.5, 0.5], [1.0, 2.2958874039497803e-41], 46.094287507236366),
    (dx.kl_divergence, [0.5, 0.5], [1.0, 8.673617379884035e-19], 20.101268236238415),
    (dx.kl_divergence, [0.5, 0.5], [1.0, 0.0], inf),
    (dx.kl_divergence, dx.Logits([0.5, -inf, 2]), dx.Logits([0, 1, 0.5]), 0.7964308688526258),
    (
        dx.kl_divergence,
        dx.Logits(jnp.bfloat16([3.0, 1.5, -0.5, 2.25])),
        dx.Logits(jnp.bfloat16([3.03125, 1.5, -0.5, 2.25])),
        0.00011878457065458178,
    ),
    (
        functools.partial(dx.kl_divergence, reduction="mean"),
        dx.Logits([[[0, 1.0, 2.0], [1.0, 0, 0]]]),
        dx.Logits([[[1.0, 1.0, 0], [0, 0, 2.0]]]),
        0.7675869999073128,
    ),
    (
        lambda p, _, **keywords: dx.entropy(p, **keywords),
        dx.Logits([10000.0, 10006.0, 9999.5]),
        None,
        0.028521399931466317,
    ),
]


@pytest.mark.parametrize(("measure", "p", "q", "expected"), PUBLISHED)
def test_published_failures(measure, p, q, expected, implementation):
    assert measure(p, q, implementation=implementation) == pytest.approx(expected, rel=1e-5, abs=0)


@pytest.mark.quick
def test_edge_rows_of_logits(logits_implementation):
    rows = {
        "equal": ([0.5, -1, 2], [0.5, -1, 2]),
        "removed": ([0.5, -inf, 2], [0, -inf, 1]),
        "lowest": ([0.5, LOWEST, 2], [0, LOWEST, 1]),
        "billion": ([0.5, -1e9, 2], [0, -1e9, 1]),
        "underflows but unsupported": ([0, -1e9, 0], [0, -inf, 0]),
        "lowest in q alone": ([0, 0, -inf], [0, LOWEST, 0]),
        "nan in q": ([0, 1, -inf], [0, 1, nan]),
        "nan in p": ([nan, 1, 0], [0, 1, 0]),
        "no class": ([0, 1, 0], [-inf, -inf, -inf]),
        "plus infinity": ([inf, 1, 0], [0, 1, 0]),
        "masked nan": ([nan] * 3, [nan] * 3),
        "masked inf": ([-inf] * 3, [-inf] * 3),
    }
    mask = np.array([not name.startswith("masked") for name in rows])
    results = with_gradients(
        dx.kl_divergence,
        dx.Logits,
        dx.Logits,
        *zip(*rows.values(), strict=True),
        mask=mask,
        implementation=logits_implementation,
    )
    row = dict(zip(rows, np.column_stack(results), strict=True))
    for name in ("equal", "masked nan", "masked inf"):
        assert (row[name] == 0).all(), name
    for name in ("lowest", "billion"):
        np.testing.assert_allclose(row[name], row["removed"], rtol=1e-6)
    assert row["underflows but unsupported"][0] == inf
    assert np.isfinite(row["underflows but unsupported"][1:]).all()
    assert row["lowest in q alone"][0] == pytest.approx(-LOWEST / 2, rel=1e-5)
    for name in ("nan in q", "nan in p", "no class", "plus infinity"):
        value, *gradients = row[name]
        assert np.isnan(value), name
        assert np.isnan(gradients[:2]).all(), name
        assert np.isnan(gradients[3:5]).all() or name == "no class", name


def test_edge_rows_of_probabilities(implementation):
    rows = {
        "equal": ([0.1, 0.2, 0.7], [0.1, 0.2, 0.7]),
        "shared zero": ([0.75, 0.25, 0], [0.5, 0.5, -0.0]),
        "unsupported": ([0.5, 0.25, 0.25], [0.5, 0.5, 0]),
        "subnormal q": ([0.5, 0.25, 0.25], [0.5, 0.5, 1e-45]),
        "subnormal p": ([0.5, 0.5, 1e-45], [0.5, 0.5, 0]),
        "negative": ([0.75, 0.5, -0.25], [0.1, 0.2, 0.7]),
        "wrong sum": ([0.1, 0.2, 0.7], [0.1, 0.2, 0.73]),
        "nan": ([0.1, 0.2, 0.7], [0.1, nan, 0.7]),
    }
    inputs = zip(*rows.values(), strict=True)
    results = with_gradients(dx.kl_divergence, plain, plain, *inputs, implementation=implementation)
    row = dict(zip(rows, np.column_stack(results), strict=True))
    assert (row["equal"] == 0).all()
    np.testing.assert_allclose(row["shared zero"][[0, 4, 5, 6]], [0.130812036, -0.5, 0.5, 1], 1e-5)
    assert row["unsupported"][0] == row["subnormal p"][0] == inf
    expected = 0.25 * (math.log(0.5) + math.log(0.25) + 149 * math.log(2))
    assert row["subnormal q"][0] == pytest.approx(expected, rel=1e-5)
    for name, (value, *gradients) in row.items():
        if name in ("negative", "wrong sum", "nan"):
            assert np.isnan([value, *gradients]).all(), name
        else:
            assert np.isfinite(gradients).all(), name


def test_cross_entropy_has_its_true_slope_at_a_zero_target(implementation):
    q = np.float32([0.5, 0.3, 0.2])
    gradient = jax.grad(dx.cross_entropy)(jnp.array([1.0, 0, 0]), q, implementation=implementation)
    np.testing.assert_allclose(gradient, np.log(q[0] / q), rtol=1e-5, atol=1e-7)


def test_equal_inputs_give_zero_even_if_xla_folds_one_of_them():
    p = np.random.default_rng(0).dirichlet(np.ones(50), 3).astype(np.float32)
    for wrap in (plain, lambda x: dx.Logits(x, temperature=0.3)):
        kl = jax.jit(
            lambda q, wrap=wrap: dx.kl_divergence(wrap(p[0]), wrap(q), implementation="xla")
        )
        assert kl(p)[0] == 0


def test_constant_inputs_keep_their_accuracy():
    a = np.float32([0.3, -1.7, 2.1]) - 107
    b = a + np.float32([120, 120.0001, 120.0002])
    actual = jax.jit(lambda b: dx.kl_divergence(dx.Logits(a), dx.Logits(b), implementation="xla"))(
        b
    )
    expected = oracle.kl_divergence(*oracle.pair(dx.Logits(a), dx.Logits(b)))
    assert oracle.relative_error(actual, expected) < 1e-5


def test_lowest_logits_survive_a_low_temperature(logits_implementation):
    implementation = logits_implementation

    def wrap(x):
        return dx.Logits(x, temperature=0.25)

    p, q = [[0.5, x, 1] for x in (-inf, LOWEST)], [[0, x, 1] for x in (-inf, LOWEST)]
    for result in with_gradients(dx.kl_divergence, wrap, wrap, p, q, implementation=implementation):
        np.testing.assert_allclose(result[1], result[0], rtol=1e-6, equal_nan=False)


def test_where_removes_classes_whatever_they_hold(logits_implementation):
    keep = np.array([True, False, True])
    where = functools.partial(dx.Logits, where=keep)
    kl = functools.partial(with_gradients, dx.kl_divergence, implementation=logits_implementation)
    actual = kl(where, where, [[0.5, nan, 2]], [[0, inf, 1]])
    expected = kl(dx.Logits, dx.Logits, [[0.5, -inf, 2]], [[0, -inf, 1]])
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-6, equal_nan=False)


def test_labels_out_of_range_ignored_and_removed(logits_implementation):
    y = np.array([2, -100, -2, 3, 1])
    z = np.float32([[0.5, -1, 1], [nan] * 3, [0, 1, 2], [0, 1, 2], [0, -inf, 2]])

    def loss(z):
        labels = dx.Labels(y, ignore=-100)
        values = dx.cross_entropy(labels, dx.Logits(z), implementation=logits_implementation)
        return values.sum(), values

    gradient, values = jax.jit(jax.grad(loss, has_aux=True))(z)
    np.testing.assert_allclose(values, [0.5549569196419907, 0, nan, nan, inf], rtol=1e-5)
    np.testing.assert_allclose(gradient[0], [0.34820743, 0.07769558, -0.42590301], rtol=1e-5)
    assert (gradient[1] == 0).all()
    assert np.isnan(gradient[2:4]).all()
    assert np.isfinite(gradient[4]).all()


@pytest.mark.quick
def test_mean_is_over_the_kept_rows():
    z = jnp.array([[[-2.0, 1], [0, 1], [9, 9]], [[0, 2], [0, 3], [nan, 9]]])

    def mean(z, mask):
        labels = dx.Labels([[0, 1, 1], [1, 1, 1]])
        return dx.cross_entropy(labels, dx.Logits(z), mask=mask, reduction="mean")

    assert mean(z, [[1, 1, 0]]) == pytest.approx(0.8843411004271698)
    value, gradient = jax.value_and_grad(mean)(z, [[0, 0, 0]])
    assert value == 0
    assert (gradient == 0).all()


@pytest.mark.parametrize("shape", [(0, 5), (3, 0, 200)])
def test_empty_batches(shape, logits_implementation):
    def kl(z, **keywords):
        z = dx.Logits(z)
        return dx.kl_divergence(z, z, implementation=logits_implementation, **keywords)

    assert kl(jnp.zeros(shape)).shape == shape[:-1]
    value, gradient = jax.value_and_grad(kl)(jnp.zeros(shape), reduction="mean")
    assert (value, gradient.shape) == (0, shape)


@pytest.mark.parametrize("kind", ["logits", "probabilities"])
def test_valid_input_does_not_trip_debug_nans(kind, implementation):
    p, q = np.float32([[0.5, 0, 0.5], [0, 0, 0]]), np.float32([[0.3, 0, 0.7], [0, 0, 0]])
    wrap = plain
    if kind == "logits":
        with np.errstate(divide="ignore"):
            p, q, wrap = np.log(p), np.log(q), dx.Logits

    def total(p, q):
        keywords = {"mask": [True, False], "reduction": "sum", "implementation": implementation}
        return sum(dx.decompose(wrap(p), wrap(q), **keywords))

    with jax.debug_nans():
        gradients = jax.grad(total, (0, 1))(p, q)
        curvature = jax.jvp(jax.grad(total, (0, 1)), (p, q), (np.ones_like(p), np.ones_like(q)))[1]
    assert np.isfinite([gradients, curvature]).all()


def test_third_derivatives_are_finite_at_zeros():
    p = jnp.array([0.5, 0.5, 0.0, 0.0])
    q = jnp.array([0.3, 0.3, 0.4, 0.0])

    def along(function):
        return lambda p, q: jax.jvp(function, (p, q), (jnp.arange(4.0), jnp.ones(4)))[1]

    assert jnp.isfinite(jax.jit(along(along(along(dx.kl_divergence))))(p, q))


@pytest.mark.parametrize("shape", [(2, 3), (200, 3000)])
def test_a_row_of_nan_is_passed_on_outside_jit(shape):
    z = np.zeros(shape, np.float32)
    z[1] = nan
    assert np.isnan(dx.entropy(dx.Logits(z))).tolist() == [row == 1 for row in range(len(z))]
