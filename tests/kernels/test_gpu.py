"""What is particular to the GPU kernel: windows, and rows that span several chunks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import divax as dx
from tests import implementations, oracle
from tests.scenarios import hard_logits


@pytest.fixture(autouse=True)
def _gpu():
    with implementations.selected("gpu"):
        yield


@pytest.mark.parametrize("temperature", [1.0, 0.7])
@pytest.mark.slow
def test_unaligned_rows_of_several_chunks(temperature):
    a, b = hard_logits(8201)
    # Whole chunks removed on both sides, on one side, and with the lowest float.
    a[3, :4500] = b[3, :4500] = a[4, 3000:] = -np.inf
    a[2, :4500] = b[2, :4500] = np.finfo(np.float32).min
    assert a.size % 8  # So the last elements lie beyond every aligned window.
    a[-1, -1], b[-1, -1] = 9, 8
    p, q = oracle.pair(dx.Logits(a, temperature), dx.Logits(b, temperature))

    def run(b):
        terms = dx.decompose(
            dx.Logits(a, temperature), dx.Logits(b, temperature), implementation="gpu"
        )
        return terms.kl_divergence.sum(), terms

    gradient, terms = jax.jit(jax.grad(run, has_aux=True))(b)
    expected = oracle.entropy(p), oracle.cross_entropy(p, q), oracle.kl_divergence(p, q)
    for actual, truth in zip(terms, expected, strict=True):
        assert oracle.relative_error(actual, truth, 1e-10) < 1e-5
    rows = (expected[2] > 1e-10) & (expected[2] < np.inf)
    assert oracle.gradient_error(gradient[rows], (q - p)[rows] / temperature) < 1e-4


def test_a_chunk_of_nothing_but_nan_or_without_support_is_noticed():
    a, b = np.zeros((2, 3, 8192), np.float32)
    a[0, :4096] = np.nan
    b[1, 4096:] = -np.inf
    values = dx.kl_divergence(dx.Logits(a), dx.Logits(b), implementation="gpu")
    np.testing.assert_array_equal(values, [np.nan, np.inf, 0])


def test_other_forms_are_refused():
    with pytest.raises(ValueError, match="takes Logits"):
        dx.entropy([0.5, 0.5], implementation="gpu")


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="too large for the interpreter")
@pytest.mark.slow
def test_more_than_2_to_the_31_elements():
    logits = jnp.zeros((16_385, 131_073), jnp.bfloat16).at[-1, -9].set(8)
    values = dx.cross_entropy(dx.Labels(131_064), dx.Logits(logits), implementation="gpu")
    expected = [np.log(131_073), np.log(131_072 + np.exp(8.0)) - 8]
    np.testing.assert_allclose(values[-2:], expected, rtol=1e-6)
