"""The kernel's handler: its layout, its threads, its memory, and processes that lack it."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from pathlib import Path
from unittest import mock

import jax
import llvmlite.binding as llvm
import numpy as np
import pytest

import divax as dx
from divax._src.backends import cpu
from divax._src.backends.cpu import machine_code
from tests import oracle

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs the CPU backend"),
]
HANDLER = (resources.files(cpu) / "handler.ll").read_text()
HEADER = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
# Later headers renamed it.
HEADER = re.sub(r"//.*", "", HEADER).replace("InternalExtension", "Extension_Base")


def python(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, text=True, timeout=300).stdout


def fields_in_header(struct):
    """The LLVM type of each field of a C struct."""
    body = re.search(rf"struct {struct} {{(.*?)}}", HEADER, re.DOTALL)[1]
    scalars = {"size_t": "i64", "int64_t": "i64", "XLA_FFI_TypeId": "i64"}
    types = []
    for field in body.split(";")[:-1]:
        name = field.split()[0]
        if "*" in field or "STRUCT_FIELD" in field:
            types.append("ptr")
        else:  # What is neither a known scalar nor a struct is an int or an enum.
            types.append(scalars.get(name, f"%{name}" if f"struct {name} {{" in HEADER else "i32"))
    return types


def test_the_structs_are_those_of_the_header():
    structs = re.findall(r"%(XLA_FFI_\w+) = type { (.*) }", HANDLER)
    assert len(structs) == HANDLER.count("\n%XLA_FFI")
    for name, fields in structs:
        ours = fields.replace("[18 x ptr]", ", ".join(["ptr"] * 18)).split(", ")
        theirs = fields_in_header(name)
        assert ours == (theirs[: len(ours)] if name == "XLA_FFI_Api" else theirs), name


def test_the_functions_are_where_the_header_has_them():
    functions = re.findall(r"  _XLA_FFI_API_STRUCT_FIELD\((\w+)\)", HEADER)
    called = re.findall(r"i64 (\d+)(?:, ptr %arguments\))? ; (XLA_FFI_\w+)", HANDLER)
    assert len(called) == 4
    assert [functions[int(index)] for index, _ in called] == [name for _, name in called]


def test_an_unknown_version_of_the_header_leaves_xla(tmp_path):
    header = tmp_path / "xla/ffi/api/c_api.h"
    header.parent.mkdir(parents=True)
    header.write_text(HEADER.replace("API_MAJOR 0", "API_MAJOR 1"))
    uncached = cpu.unavailable_reason.__wrapped__
    p = np.float32([0.5, 0.25, 0.25])
    with (
        mock.patch.object(jax.ffi, "include_dir", return_value=str(tmp_path)),
        mock.patch.object(cpu, "unavailable_reason", uncached),
    ):
        assert jax.jit(lambda p: dx.entropy(p, base=2))(p) == pytest.approx(1.5)
        with pytest.raises(ValueError, match=r"version 1\.\d+ of the FFI"):
            jax.jit(lambda p: dx.entropy(p, implementation="cpu"))(p)


def test_threads_compile_and_run_at_once():
    """More callers than cores, each with rows that are split, so that the pool is always full."""

    def worst_error(seed):
        shape = (1, 140_000 + seed // 2) if seed % 4 else (300, 500)
        a, b = map(dx.Logits, np.random.default_rng(seed).standard_normal((2, *shape), np.float32))
        kl = jax.jit(lambda a, b: dx.kl_divergence(a, b, implementation="cpu"))
        results = jax.block_until_ready([kl(a, b) for _ in range(30)])
        assert all((x == results[0]).all() for x in results)
        return oracle.relative_error(results[0], oracle.kl_divergence(*oracle.pair(a, b)))

    with ThreadPoolExecutor(6) as threads:
        assert max(threads.map(worst_error, range(6), timeout=300)) < 1e-5


MEMORY = """
import resource, jax, jax.numpy as jnp, divax as dx
x = jnp.zeros((8, 20_000))
def peak_after(calls):
    for _ in range(calls):
        dx.kl_divergence(dx.Logits(x), dx.Logits(x), implementation="cpu").block_until_ready()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(peak_after(200) / peak_after(5000))
"""


def test_repeated_calls_do_not_grow_memory():
    assert float(python(MEMORY)) > 0.98


CACHED = """
import sys, jax, numpy as np, divax as dx
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
value = dx.entropy(np.float32([0.5, 0.25, 0.25]), base=2, implementation="cpu")
print(f"{value:.5f}", *(kind in " ".join(events) for kind in ("cache_hits", "cache_misses")))
"""


def test_the_persistent_cache_serves_a_new_process(tmp_path):
    assert python(CACHED, tmp_path).split() == ["1.50000", "False", "True"]
    assert python(CACHED, tmp_path).split() == ["1.50000", "True", "False"]


WITHOUT_DIVAX = """
import sys
sys.modules["divax"] = sys.modules["llvmlite"] = None
import jax, numpy as np
program = jax.export.deserialize(open(sys.argv[1] + "/program", "rb").read())
np.savez(sys.argv[1] + "/results", *program.call(*np.load(sys.argv[1] + "/inputs.npy")))
"""


def test_an_exported_step_runs_on_any_batch_without_divax(tmp_path):
    pytest.importorskip("flatbuffers")

    def loss(a, b):
        return dx.kl_divergence(dx.Logits(a), dx.Logits(b), mask=a[:, 0] < 9, reduction="mean")

    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 7"), np.float32)
    program = jax.export.export(jax.jit(jax.value_and_grad(loss, 1)))(x, x)
    (tmp_path / "program").write_bytes(program.serialize())
    inputs = np.random.default_rng(0).standard_normal((2, 5, 7), np.float32)
    np.save(tmp_path / "inputs", inputs)
    python(WITHOUT_DIVAX, tmp_path)
    value, gradient = np.load(tmp_path / "results.npz").values()
    p, q = oracle.pair(*map(dx.Logits, inputs))
    assert oracle.relative_error(value, oracle.kl_divergence(p, q).mean()) < 1e-5
    assert oracle.gradient_error(gradient, (q - p) / 5) < 1e-4


WITH_FAULTY_LLVMLITE = """
import sys
{fault}
import divax as dx
from divax._src.cli import main
print(f"{{dx.kl_divergence([0.2, 0.8], [0.3, 0.7]):.6f}}")
main(["--version"])
"""
FAULTS = {
    "missing": "sys.modules['llvmlite'] = None",
    "without its library": "sys.modules['llvmlite.binding'] = None",
    "with another interface": "import llvmlite.binding as b; del b.create_mcjit_compiler",
    "refused by jaxlib": "import jax; jax.ffi.register_ffi_target = None",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_an_llvmlite_that_cannot_serve_leaves_xla(fault):
    value, _, implementations = python(
        WITH_FAULTY_LLVMLITE.format(fault=FAULTS[fault])
    ).splitlines()
    assert value == "0.025732"
    assert "no cpu kernel, as llvmlite or jaxlib cannot build one" in implementations


@pytest.mark.parametrize(
    ("triple", "listed", "flags"),
    [
        ("arm64-apple-darwin23.0.0", {}, "-sve"),
        ("aarch64-unknown-linux-gnu", {"neon": True}, "+neon,-sve"),
        ("aarch64-unknown-linux-gnu", {"neon": True, "sve": True}, "+neon,+sve"),
    ],
)
def test_arm_has_fma_and_only_the_sve_that_it_lists(triple, listed, flags):
    features = machine_code.host_features.__wrapped__
    with (
        mock.patch.object(machine_code, "host_features", features),
        mock.patch.object(llvm, "get_process_triple", return_value=triple),
        mock.patch.object(llvm, "get_host_cpu_features", return_value=llvm.FeatureMap(listed)),
    ):
        assert cpu.processor() == cpu.Processor(16, fma=True)
        assert features().flatten() == flags


ONE_CORE = """
import os
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
from divax._src.backends import cpu
print(cpu._usable_cores())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs sched_setaffinity")
def test_only_the_cores_that_the_process_may_use_count():
    assert python(ONE_CORE).strip() == "1"


SERIALIZED = """
import pickle, sys
import jax, numpy as np, divax as dx
from jax.experimental import serialize_executable
p, (path, step, implementation) = np.float32([0.5, 0.25, 0.25]), sys.argv[1:]
entropy = jax.jit(lambda p: dx.entropy(p, base=2, implementation=implementation))
if step == "save":
    pickle.dump(serialize_executable.serialize(entropy.lower(p).compile()), open(path, "wb"))
else:
    if implementation == "cpu":
        entropy.lower(p)
    print(f"{serialize_executable.deserialize_and_load(*pickle.load(open(path, 'rb')))(p):.5f}")
"""


@pytest.mark.parametrize("implementation", ["xla", "cpu"])
def test_the_manuals_two_ways_to_load_an_executable_in_a_new_process(tmp_path, implementation):
    python(SERIALIZED, tmp_path / "program", "save", implementation)
    assert python(SERIALIZED, tmp_path / "program", "load", implementation).strip() == "1.50000"
