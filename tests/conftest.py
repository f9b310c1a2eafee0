import jax
import pytest

from divax.kernels import cpu


@pytest.fixture(params=["xla", "cpu"])
def implementation(request):
    """Each implementation that serves every categorical form."""
    if request.param == "xla":
        yield "xla"
        return
    if not cpu.instruction_sets():
        pytest.skip("divax was installed without a C++ compiler")
    with jax.default_device(jax.devices("cpu")[0]):
        yield "cpu"


@pytest.fixture
def logits_implementation(implementation):
    """Each implementation that serves logits."""
    return implementation


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
