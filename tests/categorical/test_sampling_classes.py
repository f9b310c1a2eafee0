"""`sample`, `log_prob`, `mode` and `probs` of the categorical forms, against SciPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as Spec
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import divax as dx

slow = pytest.mark.slow
KEY = jax.random.key(0)
Z = np.random.default_rng(0).standard_normal((4, 6), np.float32)


@pytest.mark.parametrize("classes", [7, *(pytest.param(n, marks=slow) for n in (2, 16, 33))])
def test_samples_have_their_frequencies(classes):
    counts = np.random.default_rng(classes).integers(1, 9, (2, classes + 1))
    counts[0, -1] = counts[1, 0] = 0
    drawn = np.asarray(dx.Counts(counts).sample(KEY, (400, 100)))
    assert drawn.shape == (400, 100, 2)
    for row, x in zip(counts, drawn.reshape(-1, 2).T, strict=True):
        seen = np.bincount(x, minlength=classes + 1)
        assert_array_equal(seen > 0, row > 0)
        assert stats.chisquare(seen[row > 0], row[row > 0] / row.sum() * len(x)).pvalue > 1e-3


@slow
@pytest.mark.parametrize("top", [0, 123_456, -1])
def test_a_long_tail_of_tiny_probabilities_keeps_its_mass(top):
    """Each of these classes is below float32's eps, and together they hold 1%."""
    z = np.full(1_000_001, np.log(1e-8), np.float32)
    z[top] = np.log(0.99)
    x = np.asarray(dx.Logits(z).sample(KEY, 200_000))
    tail = x[x != top % len(z)]
    assert stats.binomtest(len(tail), len(x), 0.01).pvalue > 1e-3
    assert stats.kstest(tail / len(z), "uniform").pvalue > 1e-3


@slow
@pytest.mark.parametrize("form", [dx.Logits, lambda z: dx.Mixture([0.5, 0.5], dx.Logits(z))])
def test_memory_grows_as_samples_plus_classes(form):
    draw = jax.jit(lambda z: form(z).sample_and_log_prob(KEY, 10_000))
    memory = draw.lower(jnp.zeros((2, 50_257))).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 30 * 2**20


@slow
def test_one_class_no_samples_and_invalid_rows():
    assert_array_equal(dx.Logits([[3.0], [1.0]]).sample(KEY, 2), [[0, 0], [0, 0]])
    assert dx.Logits(Z).sample(KEY, 0).shape == (0, 4)
    form = dx.Counts([[0.0, 3.0], [0.0, 0.0], [np.nan, 1.0]])
    for method in (lambda form: form.sample(KEY), dx.Counts.mode):
        assert_array_equal(jax.jit(method)(form), [1, -1, -1])
        with pytest.raises(ValueError, match="counts are all 0"):
            method(form)
    assert_array_equal(jax.jit(lambda form: form.probs)(form)[:, 1], [1, np.nan, np.nan])


@slow
@pytest.mark.parametrize("spec", [Spec("a", None), Spec("a", "b"), Spec(None, "b")])
def test_a_mesh_changes_nothing(spec):
    def results(z):
        form = dx.Logits(z)
        return *form.sample_and_log_prob(KEY, (3, 5)), form.mode(), form.probs

    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), (AxisType.Explicit,) * 2)):
        sharded = jax.jit(results)(jax.device_put(Z, spec))
    jax.tree.map(lambda x, y: assert_allclose(x, y, rtol=1e-6), sharded, results(Z))


@slow
def test_options_reach_probs_and_mode():
    legal = np.arange(6) != Z[0].argmax()
    form = dx.Logits(Z, 0.5, legal, classes=5)
    exact = special.softmax(np.where(legal, 2 * np.float64(Z), -np.inf)[:, :5], -1)
    assert_allclose(form.probs, exact, rtol=1e-6)
    assert_array_equal(form.mode(), exact.argmax(-1))
    assert dx.Logits([0.0, 1e-9]).mode() == dx.Counts([2**30, 2**30 + 1]).mode() == 1
    assert_array_equal(dx.Bernoulli(logits=[-1e-9, 1e-9]).mode(), [0, 1])


@slow
@pytest.mark.parametrize("classes", [3, 1000, 262_144])
@pytest.mark.parametrize("lead", [0, 35])
def test_log_prob_and_its_gradient_meet_the_contract(classes, lead):
    z = np.random.default_rng(1).standard_normal((2, classes), np.float32) + 1000
    z[:, 0] += lead / 1.5
    gaps = np.float64(z) - z[:, :1]
    rest = np.exp(gaps[:, 1:]).sum(-1)
    exact = gaps[[0, 1], [0, 2]] - np.log1p(rest)
    slope = -np.exp(gaps) / (1 + rest[:, None])
    slope[0, 0], slope[1, 2] = rest[0] / (1 + rest[0]), 1 + slope[1, 2]

    value, back = jax.vjp(lambda z: dx.Logits(z).log_prob(np.array([0, 2])), z)
    assert_allclose(value, exact, rtol=1e-5)
    error = np.linalg.norm(back(jnp.ones(2))[0] - slope, axis=-1)
    assert (error < 1e-4 * np.linalg.norm(slope, axis=-1)).all()


@slow
def test_log_prob_of_counts_keeps_its_digits():
    assert_allclose(dx.Counts([2**30, 1, 2]).log_prob(0), np.log1p(-3 / (2**30 + 3)), rtol=1e-5)
    slope = jax.grad(lambda x: dx.Counts(x).log_prob(0))(jnp.array([1e9, 1.0, 0.0]))
    assert_allclose(slope, [1e-18, -1e-9, -1e-9], rtol=1e-4)


@slow
@pytest.mark.parametrize("form", [dx.Logits, lambda z, t: dx.LinearLogits(z, jnp.eye(6), None, t)])
@pytest.mark.parametrize("x", [np.array([0, 5, 2, 2]), np.array([[0, 5, 2, 2]] * 2)])
def test_log_prob_to_second_order_for_one_class_a_row_and_for_several(form, x):
    def textbook(z, temperature):
        return jax.nn.log_softmax(z / temperature)[np.broadcast_to(np.arange(4), x.shape), x]

    def derivatives(log_prob):
        def total(*arguments):
            return log_prob(*arguments).sum()

        return log_prob(Z, 2.0), jax.grad(total, (0, 1))(Z, 2.0), jax.hessian(total)(Z, 2.0)

    ours = derivatives(lambda z, temperature: form(z, temperature).log_prob(x))
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5), ours, derivatives(textbook))


@slow
@pytest.mark.parametrize("mask", [-np.inf, np.finfo(np.float32).min])
def test_log_prob_with_masks_ties_and_invalid_rows(mask):
    @jax.jit
    @jax.vmap
    def both(z, x):
        return jax.value_and_grad(lambda *a: dx.Logits(*a).log_prob(x), (0, 1))(z, 0.5)

    z = np.float32([[1, 1, 0, mask]] * 3 + [[0, np.nan, 0, 0], [0, np.inf, 0, 0]])
    value, (in_z, in_temperature) = both(z, np.array([1, 2, 3, 0, 0]))
    probs = special.softmax([2, 2, 0, -np.inf])
    assert_allclose(value[:2], np.log(probs[1:3]), rtol=1e-6)
    assert_allclose(in_z[:2], 2 * (np.eye(4)[1:3] - probs), atol=1e-6)
    assert_allclose(in_temperature[:2], -4 * (np.array([1, 0]) - probs[:2].sum()), rtol=1e-5)
    assert value[2] < -1e38
    assert np.isfinite(in_z[2]).all()
    assert np.isnan([*value[3:], *in_z[3:, 0]]).all()


@slow
def test_many_classes_of_one_row_store_no_table_in_the_gradient():
    def total(z, x):
        return jax.vmap(dx.Logits(z).log_prob)(x).sum()

    compiled = jax.jit(jax.grad(total)).lower(jnp.zeros(50_257), jnp.zeros(10_000, int)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10 * 2**20
