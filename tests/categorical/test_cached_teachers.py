"""Making, storing, indexing and pairing TopK teachers."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import scipy.optimize
import scipy.special

import divax as dx
from tests import oracle

RNG = np.random.default_rng(0)
HIDDEN = RNG.standard_normal((3, 7, 5)).astype(np.float32)
WEIGHT = RNG.standard_normal((5, 12)).astype(np.float32)
Z = HIDDEN @ WEIGHT
STUDENT = Z + RNG.standard_normal(Z.shape, np.float32)


def stored():
    """What tests/data/top_k_version_1.safetensors holds."""
    log_probs = np.log(np.float32([[0.5, 0.25], [0.75, 0.125]]))
    indices, log_tail = np.int32([[3, 0], [1, 4]]), np.log(np.float32([0.25, 0.125]))
    return dx.TopK(log_probs, indices, log_tail=log_tail, classes=5, temperature=2.0)


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert x.dtype == y.dtype
        np.testing.assert_allclose(np.float64(x), np.float64(y), rtol=2e-7)


def test_a_file_of_version_1_opens():
    assert_same(
        dx.TopK.load(Path(__file__).parents[1] / "data/top_k_version_1.safetensors"), stored()
    )


def test_saving_and_loading(tmp_path):
    columns = np.asfortranarray(Z[0, :, :3] - 9).astype(jnp.bfloat16)
    bare = dx.TopK(
        jnp.asarray(columns),
        np.uint16(RNG.integers(0, 9, (3, 7))).T,
        temperature=np.float32(range(1, 8)),
    )
    for teacher in (stored(), stored()[::-1], bare):
        teacher.save(tmp_path / "é teacher")
        assert_same(dx.TopK.load(tmp_path / "é teacher"), teacher)


def test_a_file_without_a_temperature_is_at_1(tmp_path):
    arrays = {"log_probs": stored().log_probs, "indices": stored().indices}
    safetensors.numpy.save_file(arrays, tmp_path / "x", {"format": "divax.TopK", "version": "1"})
    assert_same(dx.TopK.load(tmp_path / "x"), dx.TopK(**arrays, temperature=1.0))


def test_bad_files(tmp_path):
    path = tmp_path / "teacher.safetensors"
    stored().save(path)
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(ValueError, match="truncated"):
        dx.TopK.load(path)
    for metadata, message in (
        (None, r"not written by TopK\.save"),
        ({"format": "divax.TopK", "version": "2"}, "Upgrade"),
    ):
        safetensors.numpy.save_file({"x": Z}, path, metadata)
        with pytest.raises(ValueError, match=message):
            dx.TopK.load(path)
    with pytest.raises(OSError, match="folder"):
        stored().save(tmp_path / "missing" / "file")


@pytest.mark.parametrize(
    "index", [1, np.s_[1:, ::2], np.s_[..., 3], np.array([2, 0]), Z[..., 0] > 0, np.s_[None]]
)
def test_indexing_takes_rows(index):
    teacher = dx.TopK(Z[..., :4], np.int32(Z[..., 4:8]), log_tail=Z[..., 8], temperature=2.0)
    numbers = np.arange(21).reshape(3, 7)[index]
    flat = Z.reshape(21, 12)[numbers]
    assert_same(
        teacher[index],
        dx.TopK(flat[..., :4], np.int32(flat[..., 4:8]), log_tail=flat[..., 8], temperature=2.0),
    )
    with pytest.raises(IndexError):
        teacher[0, 0, 0]


@pytest.mark.slow
def test_from_linear_logits():
    def make(hidden):
        return dx.TopK.from_logits(
            dx.LinearLogits(hidden, WEIGHT, classes=10, block_rows=8), 3, 2.0
        )

    teacher, p = make(HIDDEN), oracle.rounded(oracle.softmax(oracle.exact(Z[..., :10]) / 2))
    assert (teacher.classes, teacher.temperature) == (10, 2)
    np.testing.assert_array_equal(teacher.indices, np.argsort(-p)[..., :3])
    np.testing.assert_allclose(np.exp(teacher.log_probs), -np.sort(-p)[..., :3], rtol=1e-5)
    np.testing.assert_allclose(np.exp(teacher.log_tail), np.sort(p)[..., :7].sum(-1), rtol=1e-5)
    np.testing.assert_array_equal(jax.jit(lambda i: teacher[i].indices)(2), teacher.indices[2])

    shapes = (jax.ShapeDtypeStruct(x, jnp.float32) for x in ((8192, 64), (64, 32000)))
    large = (
        jax.jit(lambda *x: dx.TopK.from_logits(dx.LinearLogits(*x), 16)).lower(*shapes).compile()
    )
    assert large.memory_analysis().temp_size_in_bytes < 8192 * 32000 * 4 / 10


@pytest.mark.slow
def test_distillation_at_the_recorded_temperature():
    teacher = dx.TopK.from_logits(Z, 12, temperature=2.0)
    expected = oracle.kl_divergence(*oracle.pair(dx.Logits(Z, 2.0), dx.Logits(STUDENT, 2.0)))
    assert (
        oracle.relative_error(dx.distillation_loss(teacher, dx.Logits(STUDENT), 2), 4 * expected)
        < 1e-5
    )
    assert (
        oracle.relative_error(dx.distillation_loss(teacher, dx.Logits(STUDENT, 2.0)), expected)
        < 1e-5
    )
    loss = jax.jit(lambda t: dx.distillation_loss(teacher, dx.Logits(STUDENT), t))
    assert oracle.relative_error(loss(2.0), 4 * expected) < 1e-5
    assert np.isnan(loss(3.0)).all()
    for temperature in (1.0, 3.0):
        with pytest.raises(ValueError, match="another temperature"):
            jax.jit(lambda z, t=temperature: dx.distillation_loss(teacher, dx.Logits(z), t))(
                STUDENT
            )


def nearest_pair(p, q, in_p, in_q):
    """The least KL of all pairs with these lists, by a search over the unlisted probabilities."""

    def pair(free):
        sides = zip((p, q), (in_p, in_q), np.split(free, 2), strict=True)
        for x, listed, logits in sides:
            shares = scipy.special.softmax(np.where(listed, -np.inf, logits))
            yield np.where(listed, x, shares * x[~listed].sum())

    def kl(free):
        return scipy.special.rel_entr(*pair(free)).sum()

    bounds = [(-12, 12)] * 2 * len(p)
    found = scipy.optimize.minimize(
        kl, np.zeros(2 * len(p)), bounds=bounds, method="SLSQP", tol=1e-13
    )
    return found.fun


def likeliest(z, k):
    return np.argsort(np.argsort(-z)) < k


def test_two_lists_give_the_least_kl_that_they_allow():
    a = Z[0] / 2
    b = STUDENT[0] * np.float32([[0.5], [0.5], [0.1], [-0.1], [-0.5], [-1], [-3]])
    found = dx.kl_divergence(dx.TopK.from_logits(a, 3), dx.TopK.from_logits(b, 4))
    p, q = scipy.special.softmax(np.float64([a, b]), -1)
    expected = list(map(nearest_pair, p, q, likeliest(a, 3), likeliest(b, 4)))
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6)


def listed(z, k, with_tail):
    form = dx.TopK.from_logits(z, k)
    if with_tail:
        return form
    # Reversed, and with so many empty slots that the classes are matched by sorting.
    empty = [(0, 0)] * (z.ndim - 1) + [(0, 64)]
    arrays = form.log_probs, form.indices
    return dx.TopK(*(jnp.pad(x[..., ::-1], empty, constant_values=-1) for x in arrays))


@pytest.mark.slow
@pytest.mark.parametrize("with_tails", [True, False])
def test_the_gradient_of_two_lists(with_tails):
    first = Z / 2
    second = STUDENT * np.float32([0.5, 0.1, -0.3])[:, None, None]
    in_p = likeliest(first, 4)
    in_q = likeliest(second, 6)

    def ours(x, y):
        return dx.kl_divergence(listed(x, 4, with_tails), listed(y, 6, with_tails))

    def plain(x, y):
        p, q = jax.nn.softmax(x), jax.nn.softmax(y)
        a, t, b, u = (
            jnp.where(m, x, 0).sum(-1)
            for x, m in ((p, in_p & ~in_q), (p, ~in_p), (q, in_q & ~in_p), (q, ~in_q))
        )

        def term(x, y):
            return x * jnp.log(jnp.where(x > 0, x, 1) / y)

        rest = jnp.where(a * b > t * u, term(a, u) + term(t, b), term(a + t, b + u))
        return jnp.where(in_p & in_q, term(p, q), 0).sum(-1) + rest

    def with_gradients(f):
        gradient = jax.grad(lambda *x: f(*x).sum(), (0, 1))
        return jax.jit(lambda *x: (f(*x), *gradient(*x)))(first, second)

    for x, y in zip(with_gradients(ours), with_gradients(plain), strict=True):
        np.testing.assert_allclose(x, y, rtol=2e-4, atol=2e-5)
    assert (ours(Z, Z) < 1e-11).all()
    assert (dx.kl_divergence(listed(Z, 4, with_tails), listed(Z, 4, with_tails)) == 0).all()


@pytest.mark.slow
@pytest.mark.parametrize("with_tails", [True, False])
@pytest.mark.parametrize("name", ["kl_divergence", "jeffreys_divergence", "total_variation"])
def test_two_lists_never_exceed_the_full_divergence(name, with_tails):
    """Peaked rows too, whose tails are lost in rounding; and lists of any classes."""
    random = np.random.default_rng(1)
    z = random.standard_normal((2, 3000, 5)) * random.choice([0.3, 2, 8, 30], (3000, 1))
    logs = scipy.special.log_softmax(z, -1)
    order = np.argsort(random.random(z.shape) if with_tails else -z)
    ranked = np.take_along_axis(logs, order, -1)
    tails = np.float32(scipy.special.logsumexp(ranked[..., 3:], -1)) if with_tails else [None] * 2
    p, q = (
        dx.TopK(np.float32(ranked[n, :, :3]), order[n, :, :3], log_tail=tails[n]) for n in (0, 1)
    )
    difference = np.exp(logs[0]) - np.exp(logs[1])
    full = {
        "kl_divergence": np.exp(logs[0]) * (logs[0] - logs[1]),
        "jeffreys_divergence": difference * (logs[0] - logs[1]),
        "total_variation": abs(difference) / 2,
    }[name].sum(-1)
    measure = getattr(dx, name)
    assert (measure(p, q) <= full * (1 + 1e-5) + 1e-6).all()
    gradients = jax.grad(lambda *x: measure(*x).sum(), (0, 1), allow_int=True)(p, q)
    assert all(np.isfinite(x.log_probs).all() for x in gradients)


@pytest.mark.slow
def test_two_served_lists_with_repeats_gaps_and_nothing_in_common():
    with np.errstate(divide="ignore"):
        p = dx.TopK(np.log([[0.5, 0.3, 0.5], [0.9, 0, 0]]), [[7, 2, 7], [1, -1, -1]])
        q = dx.TopK(np.log([[0.25, 0.7], [0.6, 0]]), [[7, 4], [3, -1]])
    expected = scipy.special.rel_entr(
        [[0.5, 0.3, 0.2], [0.9, 0.1, 0]], [[0.25, 0.05, 0.7], [0.4, 0.6, 0]]
    )
    np.testing.assert_allclose(dx.kl_divergence(p, q), expected.sum(-1), rtol=1e-5)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="reads the CPU's program")
def test_the_likeliest_classes_are_found_without_sorting_the_row():
    traced = jax.jit(lambda z: dx.TopK.from_logits(z, 8)).lower(jnp.zeros((4, 1000)))
    assert " sort(" not in traced.compile().as_text()
