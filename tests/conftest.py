import jax
import pytest

from tests import implementations


@pytest.fixture(params=["xla", "cpu"])
def implementation(request):
    """Each implementation that serves every categorical form."""
    with implementations.selected(request.param):
        yield request.param


@pytest.fixture(params=["xla", "cpu", "gpu"])
def logits_implementation(request):
    """Each implementation that serves logits."""
    with implementations.selected(request.param):
        yield request.param


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
