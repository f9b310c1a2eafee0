"""Natural spellings that would give a plausible wrong number are refused, with a remedy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_expit, log_softmax, logsumexp

import divax as dx

Z = np.random.default_rng(0).standard_normal((6, 5)).astype(np.float32)
Y, T = np.int32([0, 1, 2, 3, 4, 0]), np.float32(Z > 0)
LAYER = np.eye(5, dtype=np.float32)
MIXTURE = dx.Mixture([0.5, 0.5], dx.Normal([-1.0, 1.0], 1.0))
CE = dx.cross_entropy

SLIPS = {
    "a column of means": (lambda z: dx.Normal(z[:, :1], 1.0).log_prob(z[:, 0]), "squeeze"),
    "a column of values": (lambda z: dx.Gamma(1.0, z[:, 0] ** 2).log_prob(z[:, :1]), "squeeze"),
    "a column of classes": (lambda z: dx.Logits(z).log_prob(Y[:, None]), "squeeze"),
    "a binary head": (lambda z: CE(dx.Labels(Y % 2), dx.Logits(z[:, 0])), "Bernoulli"),
    "a square one": (lambda z: CE(dx.Labels(np.int32(T[:5])), dx.Logits(z[:5])), "Bernoulli"),
    "its statistics": (lambda z: dx.token_statistics(dx.Logits(z[:, 0]), Y % 2), "one more axis"),
    "optax's order": (lambda z: CE(dx.Logits(z), dx.Labels(Y)), "comes first"),
    "in KL": (lambda z: dx.kl_divergence(dx.LinearLogits(z, LAYER), dx.Labels(Y)), "comes first"),
    "in decompose": (lambda z: dx.decompose(dx.Logits(z), dx.Labels(Y)), "comes first"),
    "in distillation": (lambda z: dx.distillation_loss(dx.Logits(z), dx.Labels(Y)), "comes first"),
    "with weights": (lambda z: CE(dx.Logits(z), dx.Labels(Y), class_weights=T[0]), "comes first"),
    "with one-hot rows": (lambda z: CE(dx.Logits(z), np.eye(5, dtype=int)[Y]), "comes first"),
    "with Bernoulli": (lambda z: CE(dx.Bernoulli(logits=z), dx.Bernoulli(Z > 0)), "comes first"),
    "a forgotten axis": (lambda z: CE(dx.Labels(Y[:5]), dx.Logits(z)), "axis=0"),
    "plain targets": (lambda z: CE(T, dx.Bernoulli(logits=z)), r"Bernoulli\("),
    "JS of a mixture": (lambda z: dx.js_divergence(MIXTURE, MIXTURE), r"form\. Estimate KL"),
    "two weights of two": (
        lambda z: CE(*[dx.Bernoulli(T[:, :2])] * 2, class_weights=[z[0, :2], z[1, :2]]),
        "stack",
    ),
    "blockwise of one row": (lambda z: dx.blockwise(dx.entropy, dx.Logits(z[0])), "no batch axis"),
}


@pytest.mark.parametrize("name", SLIPS)
def test_a_slip_is_refused_under_jit(name):
    call, remedy = SLIPS[name]
    with pytest.raises((TypeError, ValueError), match=remedy):
        jax.eval_shape(call, Z)


def test_labels_may_share_one_row_of_as_many_logits():
    actual = CE(dx.Labels(Y), dx.Logits(Z[None, :, 0]))
    assert_allclose(actual, -log_softmax(Z[:, 0])[Y], rtol=1e-5)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_minus_ten_thousand_is_a_mask(dtype):
    logits = dx.Logits(jnp.array([30, 30, 30 - 1e4], dtype))
    assert_allclose(CE(dx.Labels(0, 0.1), logits), np.log(2), rtol=1e-5)
    assert_allclose(dx.renyi_entropy(logits, 0.0), np.log(2), rtol=1e-5)


@pytest.mark.parametrize("masks", [(-1e4, -1e9), (-1e9, np.finfo(np.float32).min)])
def test_the_two_sides_may_mask_a_class_by_different_numbers(masks):
    p, q = (np.float32([*row[:4], mask]) for row, mask in zip(Z, masks, strict=False))
    log_p, log_q = log_softmax(Z[:2, :4].astype(float), axis=-1)
    expected = logsumexp(2 * log_p - log_q)
    for first, second, exact in [(p, q, expected), (q, p, logsumexp(2 * log_q - log_p))]:
        value = dx.renyi_divergence(dx.Logits(first), dx.Logits(second), 2.0)
        assert_allclose(value, exact, rtol=1e-5)
        value = dx.chi_squared_divergence(dx.Logits(first), dx.Logits(second))
        assert_allclose(value, np.expm1(exact), rtol=1e-5)


def test_a_low_score_at_a_high_temperature_is_no_mask():
    actual = CE(dx.Labels(0, 0.3), dx.Logits(jnp.array([0, 0, -1e4]), temperature=1e4))
    assert_allclose(actual, -log_softmax([0, 0, -1.0]) @ [0.8, 0.1, 0.1], rtol=1e-5)


@pytest.mark.parametrize("no", [1, np.arange(5.0)], ids=["a number", "one for each"])
def test_bernoulli_takes_a_weight_for_each_label(no):
    def loss(yes):
        return CE(dx.Bernoulli(T), dx.Bernoulli(logits=Z), class_weights=[no, yes]).sum()

    yes = np.float32([1, 2, 3, 4, 5])
    value, slope = jax.jit(jax.value_and_grad(loss))(yes)
    assert_allclose(value, -(yes * T * log_expit(Z) + no * (1 - T) * log_expit(-Z)).sum(), 1e-5)
    assert_allclose(slope, -(T * log_expit(Z)).sum(0), rtol=1e-5)


def test_a_loss_that_reads_padded_logits_itself_gets_the_real_normaliser():
    logits = dx.LinearLogits(Z, np.eye(5, 8, dtype=np.float32), classes=5)
    actual = dx.blockwise(lambda block: jax.nn.logsumexp(block.x, -1), logits)
    assert_allclose(actual, logsumexp(Z, -1), rtol=1e-5)
