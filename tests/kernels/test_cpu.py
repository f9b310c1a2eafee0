"""The C++ kernel on each instruction set, at sizes that no vector width divides."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import divax as dx
from divax.kernels import cpu
from divax.kernels.operands import Operands
from divax.kernels.rows import LogitRows, WeightRows
from tests import oracle
from tests.scenarios import as_form, hard_logits

pytestmark = pytest.mark.skipif(
    not cpu.instruction_sets() or jax.default_backend() != "cpu", reason="needs the CPU kernel"
)


@pytest.mark.parametrize("instruction_set", cpu.instruction_sets())
@pytest.mark.parametrize("classes", [1, 7, 17, 128, 129, 3001])
def test_every_variant(instruction_set, classes):
    kernel = cpu.CpuKernel(instruction_set)
    # Enough rows for whole tiles, and for a ragged one at the end.
    a, b = (np.tile(x, (2, 1)) for x in hard_logits(classes))
    probabilities = as_form("probabilities", a)[0]
    half = jnp.bfloat16(np.maximum(b, -1e9))
    cases = [
        (LogitRows(a), LogitRows(b), dx.Logits(a), dx.Logits(b)),
        (WeightRows(probabilities), LogitRows(half), probabilities, dx.Logits(half)),
    ]
    for p_rows, q_rows, *forms in cases:
        operands, (p, q) = Operands((p_rows, q_rows)), oracle.pair(*forms)
        actual = kernel.run(operands, ["p.entropy", "cross_entropy", "kl_divergence"], classes)
        expected = oracle.entropy(p), oracle.cross_entropy(p, q), oracle.kl_divergence(p, q)
        for value, truth in zip(actual.values(), expected, strict=True):
            assert oracle.relative_error(value[:, 0], truth, 1e-10) < 1e-5
        (gradient,) = kernel.pull_back(operands, "kl_divergence", jnp.ones((1, 1)), [1], classes)
        rows = (expected[2] > 1e-10) & (expected[2] < np.inf)
        if rows.any():
            tolerance = 1e-4 if gradient.dtype == jnp.float32 else 2**-8
            assert oracle.gradient_error(gradient[rows], (q - p)[rows]) < tolerance


@pytest.mark.parametrize("implementation", ["cpu", "xla"])
@pytest.mark.parametrize("shape", [(3, 7001, 19), (5, 61, 1003)])
def test_many_rows_with_a_partly_shared_side(shape, implementation):
    """Enough rows for several threads, and for several blocks of the XLA route."""
    rng = np.random.default_rng(0)
    p = dx.Logits(rng.standard_normal((shape[0], 1, shape[2]), np.float32))
    q = dx.Logits(rng.standard_normal(shape, np.float32))
    mask = rng.random(shape[:2]) < 0.7
    actual = dx.kl_divergence(p, q, mask=mask, implementation=implementation)
    assert oracle.relative_error(actual, oracle.kl_divergence(*oracle.pair(p, q)) * mask) < 1e-5


@pytest.mark.slow
def test_more_than_2_to_the_31_elements():
    @jax.jit
    def last_rows(bump):
        logits = jnp.zeros((16_385, 131_072), jnp.bfloat16).at[-1, -1].set(bump)
        return dx.cross_entropy(dx.Labels(131_071), dx.Logits(logits), implementation="cpu")[-2:]

    expected = [np.log(131_072), np.log(131_071 + np.exp(8.0)) - 8]
    np.testing.assert_allclose(last_rows(jnp.bfloat16(8)), expected, rtol=1e-6)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("wrap", [dx.Logits, dx.Counts])
def test_no_temporary_of_the_inputs_size(wrap, dtype):
    x = jax.ShapeDtypeStruct((1024, 50_257), dtype)

    def loss(a, b):
        return dx.kl_divergence(wrap(a), wrap(b), reduction="mean")

    compiled = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(x, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**20
