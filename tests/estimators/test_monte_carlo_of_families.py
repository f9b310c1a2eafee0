"""Over each family's whole range, Monte Carlo agrees with the closed form within its own error.

The closed forms are held to mpmath elsewhere, and share no formula with the samplers.
"""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import divax as dx
from tests.families.textbook import FAMILIES, over_the_whole_range

slow = pytest.mark.slow
SEED = int(os.environ.get("DIVAX_SEED", "0"))
KEY = jax.random.key(SEED)
REPEATS, SAMPLES = 64, 256


def values_and_slopes(measures, rows):
    """For two measures of independent rows: each one's value, and its gradient in the row."""
    values, pull, errors = jax.vjp(measures, rows, has_aux=True)
    (slopes,) = jax.vmap(pull)(jnp.eye(2)[..., None] * jnp.ones_like(values)[None])
    return values, slopes, errors


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[slow] * (name not in ("TanhNormal", "Gamma")))
        for name in FAMILIES
        if name != "Normal by log_variance"
    ],
)
def test_value_and_gradient(name):
    p, q = over_the_whole_range(name, 36, SEED)
    if name in ("Bernoulli", "Poisson"):  # An outcome that is never drawn shows in no error bar.
        p, q = (x[np.minimum(p, 1 - p if name == "Bernoulli" else 1)[:, 0] > 1e-2] for x in (p, q))
    rows = np.hstack([p, q])

    def forms(rows):
        return [FAMILIES[name].make(x) for x in jnp.split(rows, 2, axis=-1)]

    def closed(rows):
        p, q = forms(rows)
        return jnp.stack([dx.kl_divergence(p, q), dx.entropy(p)]), None

    def sampled(rows):
        # Each repeat is a row of its own, so the spread of the gradients gives their error too.
        p, q = forms(rows)
        both = dx.monte_carlo_kl(p, q, KEY, SAMPLES), dx.monte_carlo_entropy(p, KEY, SAMPLES)
        return tuple(map(jnp.stack, zip(*both, strict=True)))

    value, slope, _ = jax.jit(lambda x: values_and_slopes(closed, x))(rows)
    results = jax.jit(lambda x: values_and_slopes(sampled, x))(np.tile(rows, (REPEATS, 1)))
    values, slopes, errors = (
        np.float64(x).reshape(2, REPEATS, len(rows), *x.shape[2:]) for x in results
    )
    assert np.isfinite(errors).all()
    error = np.sqrt((errors**2).mean(1) / REPEATS)
    assert_within(values.mean(1), value, 5 * error + 1e-5 * np.maximum(abs(value), 1))
    assert (error[0] < 0.05).all()  # A wide error bar would excuse anything.
    error = slopes.std(1) / REPEATS**0.5
    rounding = 1e-4 * abs(np.float64(slope)) + 1e-6 / np.maximum(abs(rows), 1)
    assert_within(slopes.mean(1), slope, 6 * error + rounding)


def assert_within(actual, expected, allowed):
    missed = ~(abs(actual - np.float64(expected)) <= allowed)
    assert not missed.any(), (
        np.argwhere(missed),
        actual[missed],
        expected[missed],
        allowed[missed],
    )


def twice(make, *parameters):
    """A mixture of two equal components, which is that component."""
    return dx.Mixture([0.25, 0.75], make(*(jnp.stack([jnp.asarray(x)] * 2) for x in parameters)))


def vector(make, *parameters):
    return dx.Independent(make(*(jnp.full(3, x) for x in parameters)))


def narrow(loc, log_scale):
    return dx.Normal(loc, log_scale=log_scale)


def log_mean(a):
    return special.digamma(a) - special.digamma(a + 2)


def beta_from_tanh_normal(b):
    """KL(Beta(1, b) ‖ TanhNormal(5, 15)). Under P, y = -log(1 - x) is exponential with rate b."""

    def log_q(y):
        log_up = np.log(2 - np.exp(-y))
        return stats.norm(5, 15).logpdf((log_up + y) / 2) - (log_up - y)

    mean = integrate.quad(lambda e: np.exp(-e) * log_q(e / b), 0, 60, points=[b, 1])[0]
    return -stats.beta(1, b).entropy() - mean


# For each pair: P as a function of one number, Q, that number, and KL as a function of it.
PAIRS = {
    "Gamma and LogNormal": (
        lambda a: dx.Gamma(a, 1.0),
        dx.LogNormal(-90.0, 120.0),
        0.01,
        lambda a: (
            special.digamma(a)
            - stats.gamma(a).entropy()
            - stats.norm(-90, 120).logpdf(special.digamma(a))
            + special.polygamma(1, a) / (2 * 120**2)
        ),
    ),
    "Beta and Gamma": (
        lambda a: dx.Beta(a, 2.0),
        dx.Gamma(0.02, 1.0),
        0.01,
        lambda a: (
            0.98 * log_mean(a) + a / (a + 2) + special.gammaln(0.02) - stats.beta(a, 2).entropy()
        ),
    ),
    "Beta and TanhNormal": (
        lambda b: dx.Beta(1.0, b),
        dx.TanhNormal(5.0, 15.0),
        0.02,
        beta_from_tanh_normal,
    ),
    "TanhNormal and Uniform": (
        lambda loc: dx.TanhNormal(loc, 1.0),
        dx.Uniform(-1.0, 1.0),
        20.0,
        lambda loc: 2 * loc - np.log(2) - stats.norm.entropy(),
    ),
    "mixtures of Gammas": (
        lambda a: twice(dx.Gamma, a, 1.0),
        twice(dx.Gamma, 0.02, 1.0),
        0.01,
        lambda a: (a - 0.02) * special.digamma(a) - special.gammaln(a) + special.gammaln(0.02),
    ),
    "a narrow mixture": (
        lambda loc: dx.Mixture([0.5, 0.5], narrow(jnp.stack([loc, -loc]), -20.0)),
        dx.Normal(0.0, 1.0),
        1.3,
        lambda loc: 19.5 - np.log(2) + loc**2 / 2,
    ),
    "scales beyond the floats": (
        lambda x: narrow(1.3, x),
        narrow(1.3, -199.0),
        -200.0,
        lambda x: (np.expm1(2 * (x + 199)) - 2 * (x + 199)) / 2,
    ),
    "a saturated vector and a mixture": (
        lambda loc: vector(dx.TanhNormal, loc, 0.5),
        twice(lambda loc: dx.Independent(dx.TanhNormal(loc, 0.5)), np.full(3, 12.0)),
        10.0,
        lambda loc: 6 * (loc - 12) ** 2,
    ),
    "narrow vectors": (
        lambda scale: vector(dx.Normal, 1.3, scale),
        dx.MultivariateNormal(np.full(3, 1.3), scale_tril=2e-9 * np.eye(3)),
        1e-9,
        lambda scale: 3 * (np.log(2e-9 / scale) + scale**2 / 8e-18 - 0.5),
    ),
}


@slow
@pytest.mark.parametrize("name", PAIRS)
def test_across_families_and_through_composites(name):
    make, q, x, exact = PAIRS[name]
    kl = jax.value_and_grad(
        lambda x: tuple(dx.monte_carlo_kl(make(x), q, KEY, 50_000)), has_aux=True
    )
    (value, error), slope = jax.jit(kl)(x)
    assert abs(value - exact(x)) < 5 * error < 0.2
    step = 1e-4 * x
    assert_allclose(slope, (exact(x + step) - exact(x - step)) / (2 * step), rtol=0.1)


@slow
def test_a_mixture_s_draws_come_with_their_density():
    mixture = dx.Mixture([0.25, 0.75], narrow(jnp.array([1.0, 2.0]), -30.0))
    x, log_prob = mixture.sample_and_log_prob(KEY, 20_000)
    assert_allclose(x, mixture.sample(KEY, 20_000))
    assert_allclose(log_prob[x == 1].mean(), 30 - stats.norm.entropy() + np.log(0.25), atol=0.05)
    assert_allclose(log_prob[x == 2].mean(), 30 - stats.norm.entropy() + np.log(0.75), atol=0.05)
