"""What the three measures are: worked examples, scipy, and their algebra."""

import math

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import divax as dx

WORKED = {
    "weather": ([0.6, 0.3, 0.1], [0.3, 0.3, 0.4], (0.897946, 1.175205, 0.277259)),
    "spam": ([0.8, 0.2], [0.6, 0.4], (0.500402, 0.591919, 0.091516)),
    "vehicles": ([0.4, 0.2, 0.3, 0.1], [0.3, 0.3, 0.2, 0.2], (1.279854, 1.366159, 0.086305)),
    "ad clicks": ([0.2, 0.8], [0.3, 0.7], (0.500402, 0.526135, 0.025732)),
    "fruit": ([0.3, 0.2, 0.4, 0.1], [0.25, 0.25, 0.35, 0.15], (1.279854, 1.302788, 0.022934)),
}


@pytest.mark.parametrize(("p", "q", "expected"), WORKED.values(), ids=WORKED)
def test_worked_examples(p, q, expected):
    separately = dx.entropy(p), dx.cross_entropy(p, q), dx.kl_divergence(p, q)
    np.testing.assert_allclose(separately, expected, atol=7e-7)
    np.testing.assert_allclose(dx.decompose(p, q), expected, atol=7e-7)


def test_die_coin_and_certainty(implementation):
    assert dx.entropy([1 / 6] * 6, implementation=implementation) == pytest.approx(math.log(6))
    assert dx.entropy([0.5, 0.5], base=2, implementation=implementation) == pytest.approx(1)
    certain = dx.entropy([0.0, 1.0], implementation=implementation)
    assert certain == 0
    assert not np.signbit(certain)


def test_agrees_with_scipy_along_any_axis(implementation):
    rng = np.random.default_rng(0)
    p, q = np.moveaxis(rng.dirichlet(np.ones(7), (2, 3, 5)), -1, 2).astype(np.float32)
    h, ce, kl = dx.decompose(p, q, axis=1, base=10, implementation=implementation)
    np.testing.assert_allclose(h, scipy.stats.entropy(p, axis=1, base=10), rtol=1e-5)
    np.testing.assert_allclose(kl, scipy.stats.entropy(p, q, axis=1, base=10), rtol=1e-5)
    np.testing.assert_allclose(ce, -(p * np.log10(q)).sum(1), rtol=1e-5)


# Eighths, so that adding a shift is exact.
logits = arrays(np.int32, 6, elements=st.integers(-400, 400)).map(lambda x: np.float32(x / 8))


@pytest.mark.parametrize("implementation", ["xla", None])
@given(a=logits, b=logits, shift=st.integers(-5000, 5000), order=st.permutations(range(6)))
def test_properties(implementation, a, b, shift, order):
    def terms(a, b):
        return np.array(dx.decompose(dx.Logits(a), dx.Logits(b), implementation=implementation))

    h, ce, kl = expected = terms(a, b)
    assert kl >= 0
    assert ce >= h * (1 - 1e-6)
    assert kl == pytest.approx(ce - h, abs=1e-5 * float(ce) + 1e-30)
    np.testing.assert_allclose(terms(a, a), [h, h, 0], rtol=1e-6, atol=0)
    assert terms(a, a + shift)[2] == 0
    np.testing.assert_allclose(terms(a + shift, b - shift), expected, rtol=1e-5, atol=1e-30)
    np.testing.assert_allclose(terms(a[order], b[order]), expected, rtol=1e-5, atol=1e-20)
