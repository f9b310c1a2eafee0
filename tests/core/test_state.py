"""Calls from several threads, from a dying process, and on more rows than an int32 counts."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest

import divax as dx
from divax._src.core.keywords import Keywords
from divax._src.core.layout import Layout
from divax._src.core.reduction import divisor_of

pytestmark = pytest.mark.slow


def test_explain_nans_raises_in_the_thread_that_has_the_bad_label():
    step = jax.jit(lambda y: dx.cross_entropy(dx.Labels(y), dx.Logits(jnp.zeros((2, 3)))))
    barrier = threading.Barrier(3, timeout=60)

    def message(label):
        try:
            with dx.explain_nans():
                barrier.wait()
                step(jnp.array([0, label])).block_until_ready()
                jax.effects_barrier()
                barrier.wait()
        except ValueError as error:
            return str(error)

    with ThreadPoolExecutor(3) as threads:
        valid, large, negative = threads.map(message, [1, 3, -1])
    assert valid is None
    assert "out of range" in large
    assert "negative label" in negative


LATE_THREAD = """
import threading, divax
def late():
    threading.main_thread().join()
    print(divax.entropy([0.1, 0.9]), divax.Normal(0.1, 1.0).log_prob([0.1])[0])
threading.Thread(target=late).start()
"""


def test_lists_in_a_thread_that_outlives_the_main_one():
    output = subprocess.run([sys.executable, "-c", LATE_THREAD], capture_output=True, text=True)
    assert [*map(float, output.stdout.split())] == pytest.approx([0.325083, -0.918939], rel=1e-5)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("implementation", [None, "xla"])
def test_a_mean_over_more_rows_than_an_int32_counts(masked, implementation):
    def means(z):
        keywords = {"reduction": "mean", "implementation": implementation}
        keywords["mask"] = z[:, :1, 0] < 1 if masked else None
        return dx.entropy(dx.Bernoulli(logits=z[..., 0]), **keywords), dx.entropy(
            dx.Logits(z), **keywords
        )

    jax.jit(means).lower(jax.ShapeDtypeStruct((2**16, 2**16, 2), jnp.bfloat16))
    # So many rows would take minutes, so the count is checked by itself.
    layout = Layout((2**16, 2**16), 2, 2, jnp.dtype("float32"))
    keep = jnp.arange(2**16)[:, None, None] < 2**15 if masked else None
    keywords = Keywords(reduction="mean")
    assert divisor_of(keywords, layout, keep, None) == 2.0 ** (32 - masked)
