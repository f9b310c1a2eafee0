"""Settings for the tests, the doctests and the examples in the docs."""

import os
from collections.abc import Iterator

import hypothesis
import jax
import jax.numpy as jnp
import pytest

import divax as dx

# The test processes share one GPU, so none may take most of its memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
hypothesis.settings.register_profile("divax", derandomize=True, deadline=None, max_examples=40)
hypothesis.settings.load_profile("divax")


@pytest.fixture(autouse=True)
def _doctest_setting(doctest_namespace: dict[str, object]) -> Iterator[None]:
    doctest_namespace.update(jax=jax, jnp=jnp, dx=dx)
    with jnp.printoptions(precision=3):
        yield
