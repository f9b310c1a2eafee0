"""Finding the cause of a NaN under jit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import divax as dx

pytestmark = pytest.mark.slow
Z, KEY = np.zeros((2, 3), np.float32), jax.random.key(0)


@jax.jit
def training_step(z, y):
    def loss(z):
        def one(_, row):
            return None, dx.cross_entropy(dx.Labels(row[1], ignore=-100), dx.Logits(row[0]))

        return jax.lax.scan(one, None, (z, y))[1].mean()

    return jax.grad(loss)(z)


@pytest.mark.parametrize(
    ("message", "z", "y"),
    [
        ("p has a negative label", Z, [0, -1]),
        (r"q has a logit of \+inf", Z + np.inf, [0, 1]),
        ("q has a NaN already", Z + np.nan, [0, 1]),
    ],
)
def test_the_cause_and_the_line_are_named(message, z, y):
    assert np.isnan(training_step(z, jnp.array(y))).any()
    with (
        pytest.raises(ValueError, match=f"{message}.*test_explain_nans.py:[0-9]+"),
        dx.explain_nans(),
    ):
        training_step(z, jnp.array(y))


def test_valid_and_masked_rows_pass_and_the_checks_end_with_the_block():
    arguments = np.float32([[0, 1, 2], [np.nan] * 3]), jnp.array([0, -100])
    with dx.explain_nans():
        assert "callback" in training_step.lower(*arguments).as_text()
        assert np.isfinite(training_step(*arguments)).all()
    assert "callback" not in training_step.lower(*arguments).as_text()


@pytest.mark.parametrize(
    ("message", "loss"),
    [
        (
            "scale must be positive",
            lambda z: jax.vmap(lambda x: dx.entropy(dx.Normal(0.0, x)))(z).sum(),
        ),
        (
            "label out of range",
            lambda z: dx.cross_entropy(
                dx.Labels([0, 3]), dx.LinearLogits(z, jnp.eye(3)), reduction="sum"
            ),
        ),
        (
            "label out of range.*within one block",
            lambda z: dx.blockwise(
                dx.cross_entropy, dx.Labels([0, 3]), dx.LinearLogits(z, jnp.eye(3)), reduction="sum"
            ),
        ),
        ("scale must be positive", lambda z: dx.Normal(0.0, z).log_prob(1.0).sum()),
        ("scale must be positive", lambda z: dx.Normal(0.0, z).sample(KEY).sum()),
        ("negative counts", lambda z: dx.Counts(z - 1).log_prob(0).sum()),
        (
            "weights has a row of zeros",
            lambda z: dx.Mixture(z, dx.Normal(z, 1.0)).log_prob(0.0).sum(),
        ),
        (
            r"negative.*row is \[1\]",
            lambda z: dx.pairwise(
                dx.kl_divergence, z.at[0, 0].set(1).at[1].set(-1), jnp.eye(3)
            ).sum(),
        ),
        (
            "scale must be positive.*test_explain_nans.py",
            lambda z: dx.monte_carlo_entropy(dx.Normal(0.0, z), KEY, 2).value.sum(),
        ),
        (
            "from_samples has a label",
            lambda z: jnp.float32(dx.Counts.from_samples(jnp.int32(z[0]) + 6, classes=2).x.sum()),
        ),
    ],
)
def test_other_kinds_of_call(message, loss):
    with pytest.raises(ValueError, match=message), dx.explain_nans():
        jax.jit(jax.grad(loss))(Z)


def test_a_masked_row_of_an_estimate_is_no_error():
    def estimate(scale):
        return dx.monte_carlo_entropy(dx.Normal(0.0, scale), KEY, 2, mask=scale > 0).value

    with dx.explain_nans():
        assert np.isfinite(jax.jit(estimate)(jnp.array([1.0, -1.0]))).all()
