import subprocess
import sys

import divax

IMPORT_IS_QUIET = """
import sys, jax
before = dict(jax.config.values)
import divax
assert jax.config.values == before
assert not {"optax", "matplotlib"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # Refused once a backend has started.
"""


def test_import_starts_and_changes_nothing():
    subprocess.run([sys.executable, "-c", IMPORT_IS_QUIET], check=True)


def test_version_names_the_implementations():
    command = [sys.executable, "-m", "divax", "--version"]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert f"divax {divax.__version__}" in output
    assert "implementations: xla" in output
