"""A `Mixture` of categorical forms as a categorical form, against SciPy in float64."""

import copy
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as Spec
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from scipy.spatial.distance import jensenshannon

import divax as dx

slow = pytest.mark.slow
_rng = np.random.default_rng(0)
Z = _rng.standard_normal((2, 4, 6), np.float32)  # Rows, members, classes.
W = np.float32([0.125, 0.5, 0.25, 0.125])
OTHER = _rng.standard_normal((2, 6), np.float32)
HEAD = _rng.standard_normal((6, 6), np.float32)


def softmax(z):
    return special.softmax(np.float64(z), -1)


def mixed(w, probs):
    return np.einsum("...k,...kc->...c", w / np.float64(w).sum(-1, keepdims=True), probs)


def slopes(function, x, step=1e-5):
    """By second-order differences on one side, as a weight of 0 needs."""
    x = np.float64(x)
    steps = step * np.eye(x.size).reshape(-1, *x.shape)
    changes = [4 * function(x + h) - function(x + 2 * h) - 3 * function(x) for h in steps]
    return np.reshape(changes, x.shape) / (2 * step)


MEMBERS = {
    "Logits": (dx.Logits(Z, 2.0), softmax(Z / 2)),
    "padded": (dx.Logits(np.pad(Z, [(0, 0), (0, 0), (0, 2)]), classes=6), softmax(Z)),
    "bfloat16": (dx.Logits(Z.astype(jnp.bfloat16)), softmax(Z.astype(jnp.bfloat16))),
    "probabilities": (np.float32(softmax(Z)), softmax(Z)),
    "Counts": (dx.Counts(Z > 0, 0.5), softmax(np.log((Z > 0) + 0.5))),
    "Labels": (dx.Labels(Z.argmax(-1), 0.5, classes=6), np.eye(6)[Z.argmax(-1)] / 2 + 1 / 12),
    "LinearLogits": (dx.LinearLogits(Z, HEAD), softmax(np.float64(Z) @ HEAD)),
    "Mixture": (dx.Mixture([1.0], dx.Logits(Z[:, :, None])), softmax(Z)),
}


@pytest.mark.parametrize(
    "name", [x if x == "Logits" else pytest.param(x, marks=slow) for x in MEMBERS]
)
def test_every_kind_of_member_on_either_side(name):
    members, probs = MEMBERS[name]
    ensemble, exact, other = dx.Mixture(W, members), mixed(W, probs), softmax(OTHER)
    assert_allclose(ensemble.probs, exact, rtol=1e-5)
    assert_array_equal(ensemble.mode(), exact.argmax(-1))
    kl = dx.kl_divergence(ensemble, dx.Logits(OTHER))
    assert_allclose(kl, stats.entropy(exact, other, axis=-1), rtol=1e-5)
    js = dx.js_divergence(dx.Logits(OTHER), ensemble)
    assert_allclose(js, jensenshannon(other, exact, axis=-1) ** 2, rtol=1e-5)


@slow
@pytest.mark.parametrize("as_p", [True, False])
def test_gradients_at_zeros_in_the_weights_and_the_members(as_p):
    w, counts = np.float32([0, 0.5, 0.25, 0.25]), np.float32(softmax(Z[0]))
    counts[:2, 0] = 0

    def exact(w, counts):
        pair = mixed(w, counts / counts.sum(-1, keepdims=True)), softmax(OTHER[0])
        return stats.entropy(*(pair if as_p else pair[::-1]))

    def kl(w, counts):
        pair = dx.Mixture(w, dx.Counts(counts)), dx.Logits(OTHER[0])
        return dx.kl_divergence(*(pair if as_p else pair[::-1]))

    for differentiate in (jax.grad, jax.jacfwd):
        in_w, in_counts = jax.jit(differentiate(kl, (0, 1)))(w, counts)
        assert_allclose(in_w, slopes(lambda w: exact(w, np.float64(counts)), w), atol=1e-5)
        assert_allclose(in_counts, slopes(functools.partial(exact, w), counts), atol=1e-5)


@slow
def test_a_confident_ensemble_keeps_its_digits():
    z = np.float32([[20, 0], [19, 0], [21, 0], [18, 0]]) + 100
    miss = special.expit(np.float64(z[:, 1] - z[:, 0]))

    def loss(w, z, label):
        return dx.cross_entropy(dx.Labels(label), dx.Mixture(w, dx.Logits(z)))

    value, (in_w, in_z) = jax.value_and_grad(loss, (0, 1))(W, z, 0)
    assert_allclose(value, W @ miss, rtol=1e-5)
    assert_allclose(in_w, miss - W @ miss, rtol=1e-4)
    assert_allclose(in_z, (W * miss)[:, None] * [-1, 1], rtol=1e-4)
    entropy = dx.entropy(dx.Mixture(W, dx.Logits(z)))
    assert_allclose(entropy, (W @ miss) * (1 - np.log(W @ miss)), rtol=1e-5)
    # These probabilities underflow, and their logarithms do not.
    assert_allclose(loss(W, 10 * z, 1), 180 - np.log(W[3] + W[1] * np.exp(-10)), rtol=1e-6)


@slow
@pytest.mark.parametrize("classes", [5, 50_000])
def test_two_ensembles_that_nearly_agree(classes):
    z = 3 * _rng.standard_normal((4, classes), np.float32) + 30
    near = z + _rng.standard_normal(z.shape, np.float32) / 20_000
    p, q = mixed(W, softmax(z)), mixed(W, softmax(near))
    exact = np.sum(p * (np.expm1(np.log(q / p)) - np.log(q / p)))
    kl = dx.kl_divergence(*(dx.Mixture(W, dx.Logits(x)) for x in (z, near)))
    assert exact < 1e-8
    assert_allclose(kl, exact, rtol=1e-5)
    assert dx.kl_divergence(*[dx.Mixture(W, dx.Logits(z))] * 2) == 0


@slow
@pytest.mark.parametrize("members", [lambda z, head: dx.Logits(z), dx.LinearLogits])
def test_an_invalid_row_reaches_the_gradient_only_if_it_is_kept(members):
    @jax.jit
    @functools.partial(jax.value_and_grad, argnums=(0, 1, 2))
    def entropy(w, z, head, mask):
        return dx.entropy(dx.Mixture(w, members(z, head)), mask=mask, reduction="mean")

    dirty, mask = Z.copy(), np.array([True, False])
    dirty[1, 2, 3] = np.nan
    jax.tree.map(assert_array_equal, entropy(W, dirty, HEAD, mask), entropy(W, Z, HEAD, mask))
    value, (in_w, in_z, _) = entropy(W, dirty, HEAD, np.ones(2, bool))
    assert np.isnan([value, *in_w, in_z[1, 0, 0]]).all()
    assert np.isfinite(in_z[0]).all()


@slow
def test_masked_classes_and_errors():
    masked = dx.Mixture(W, dx.Logits(np.where(np.arange(6) < 5, Z, np.float32(-1e9))))
    loss = dx.cross_entropy(dx.Labels([0, 0], 1.0), masked)
    assert_allclose(loss, -np.log(mixed(W, softmax(Z[..., :5]))).mean(-1), rtol=1e-5)
    with pytest.raises(ValueError, match=r"p.components has a row with no class left.*\[1\]"):
        dx.entropy(dx.Mixture(W, dx.Logits(Z, where=np.array([1, 0])[:, None, None])))
    with pytest.raises(ValueError, match=r"p\.weights does not sum to 1"):
        dx.entropy(dx.Mixture(2 * W, dx.Logits(Z)))
    with pytest.raises(ValueError, match="no class axis to move"):
        dx.entropy(masked, axis=0)


@slow
@pytest.mark.parametrize("spec", [Spec("a", None, "b"), Spec(None, "a", None)])
def test_on_a_mesh(spec):
    def entropy(z, **keywords):
        return dx.entropy(dx.Mixture(W, dx.Logits(z)), **keywords)

    def exact(z):
        return stats.entropy(mixed(W, softmax(z)), axis=-1).sum()

    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), (AxisType.Explicit,) * 2)):
        z = jax.device_put(Z, spec)
        value, gradient = jax.jit(jax.value_and_grad(lambda z: entropy(z).sum()))(z)
        split = Spec(None, None, "b")
        local = functools.partial(entropy, axis_name="b")
        manual = jax.jit(jax.shard_map(local, in_specs=split, out_specs=Spec()))
        assert_allclose([value, manual(jax.device_put(Z, split)).sum()], exact(Z), rtol=1e-5)
    assert_allclose(gradient, slopes(exact, Z), atol=1e-6)


@slow
def test_an_ensemble_of_bernoullis_and_copies():
    ensemble, yes = dx.Mixture(W, dx.Bernoulli(logits=Z[..., 0])), special.expit(Z[..., 0]) @ W
    assert_allclose(ensemble.probs, yes, rtol=1e-6)
    for twin in (ensemble, copy.copy(ensemble), pickle.loads(pickle.dumps(ensemble))):
        assert_allclose(dx.entropy(twin), stats.bernoulli(yes).entropy(), rtol=1e-5)
    loss = dx.cross_entropy(dx.Bernoulli([1, 1]), ensemble, class_weights=[1, 2])
    assert_allclose(loss, -2 * np.log(yes), rtol=1e-5)


@slow
def test_an_ensemble_as_a_teacher_and_its_samples():
    ensemble, exact = dx.Mixture(W, dx.Logits(Z)), mixed(W, softmax(Z))
    loss = dx.distillation_loss(ensemble, dx.Logits(OTHER), temperature=2.0)
    assert_allclose(loss, 4 * stats.entropy(exact**0.5, softmax(OTHER / 2), axis=-1), rtol=1e-5)
    x, log_prob = ensemble.sample_and_log_prob(jax.random.key(0), 20_000)
    assert_allclose(log_prob, np.log(exact[[0, 1], x]), rtol=1e-5)
    for column, row in zip(np.asarray(x).T, exact, strict=True):
        assert stats.chisquare(np.bincount(column), row * len(x)).pvalue > 1e-3
