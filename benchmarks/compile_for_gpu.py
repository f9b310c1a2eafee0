"""Compiles divax for a GPU that need not be present, and reports what the compiler made.

Needs jax[cuda13] and JAX_PLATFORMS=cpu. The argument is a device description in XLA's
GpuTargetConfigProto text format. Nothing runs, so there are no timings.
"""

import argparse
import functools
import itertools
import math
import os
import re
import tempfile
from collections import Counter
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.experimental import topologies

import divax as dx
from benchmarks.breadth import with_gradient
from benchmarks.case import SMALL
from benchmarks.cases import all_cases
from benchmarks.measures import TASKS
from benchmarks.race import Function

_INSTRUCTION = re.compile(r"%(\S+) = (.*?) ([\w-]+)\((.*?)\)(?:,|$)")


def _elements(types: str) -> list[int]:
    return [math.prod(map(int, dims.split(","))) for dims in re.findall(r"\[([\d,]+)\]", types)]


def traffic(hlo: str, input_elements: int) -> tuple[int, int, int]:
    """The launches, and how many input-sized arrays they read and write."""
    sizes: dict[str, int] = {}
    launches = reads = writes = 0
    for line in hlo[hlo.index("\nENTRY") :].splitlines():
        if match := _INSTRUCTION.search(line):
            name, types, operation, operands = match.groups()
            sizes[name] = max(_elements(types), default=1)
            if operation in ("fusion", "custom-call"):
                launches += 1
                reads += sum(
                    sizes[x] >= input_elements for x in re.findall(r"%([^,\s]+)", operands)
                )
                writes += sum(size >= input_elements for size in _elements(types))
    return launches, reads, writes


def _ours(implementation: str) -> Function:
    return lambda a, b: dx.kl_divergence(dx.Logits(a), dx.Logits(b), implementation=implementation)


def inspect_kernel(x: jax.ShapeDtypeStruct) -> str:
    """The kernel's global loads, registers and spills, from its PTX and the assembler's log."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MOSAIC_GPU_DUMP_TO"] = folder
        jax.jit(_ours("gpu")).lower(x, x).compile()
        del os.environ["MOSAIC_GPU_DUMP_TO"]
        ptx, log = (next(Path(folder).glob(f"*.{kind}")).read_text() for kind in ("ptx", "ptxas"))
    loads = dict(Counter(re.findall(r"ld\.global\S*", ptx)))
    return f"{loads}, {', '.join(re.findall(r'[0-9]+ (?:registers|bytes spill [a-z]+)', log))}"


def print_temporaries(sharding: jax.sharding.Sharding, only: str) -> None:
    """Each breadth case's temporary memory, in inputs, beside its textbook line's."""
    print("| case | divax | textbook | with gradient: divax | textbook |\n" + "|---" * 5 + "|")
    cases = {x.name: x for x in all_cases(0, 4) if x.shape != SMALL and not x.on_host}
    for case in (x for x in cases.values() if re.search(only, x.title)):
        inputs = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), case.inputs(0)
        )
        size = max(x.size * x.dtype.itemsize for x in jax.tree.leaves(inputs))
        lines = [functools.partial(case.ours, reduction="none"), case.textbook]
        if case.gradient:
            losses = functools.partial(case.ours, reduction="mean"), case.textbook
            lines += map(with_gradient, losses)
        programs = (jax.jit(line).lower(*inputs).compile() for line in lines)
        cells = [f"{x.memory_analysis().temp_size_in_bytes / size:.2f}" for x in programs]
        print(f"| {case.title} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    """Prints a table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("description", type=Path)
    parser.add_argument("--breadth", metavar="REGEX", help="these cases' memory, in place of KL")
    options = parser.parse_args()
    text = options.description.read_text()
    topology = topologies.get_topology_desc("gpu", "cuda", target_config=text, topology="1x1x1")
    sharding = jax.sharding.SingleDeviceSharding(topology.devices[0])
    if options.breadth is not None:
        print_temporaries(sharding, options.breadth)
        return
    entrants = {
        "divax xla": _ours("xla"),
        "divax gpu": _ours("gpu"),
        "optax": lambda a, b: TASKS["KL"].optax(a.astype(jnp.float32), b.astype(jnp.float32)),
    }
    for shape in ((8190, 50_257), (16_385, 131_073)):
        for dtype in ("float32", "bfloat16"):
            print(
                shape, dtype, inspect_kernel(jax.ShapeDtypeStruct(shape, dtype, sharding=sharding))
            )
    print("\n| case | entrant | launches | reads | writes | temporary MiB |\n" + "|---" * 6 + "|")
    shapes = ((8192, 128_256), (8192, 50_257))
    for shape, dtype, gradient in itertools.product(shapes, ("float32", "bfloat16"), (False, True)):
        x = jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)
        case = f"{shape[0]} × {shape[1]}, {dtype}" + (", with gradient" if gradient else "")
        for name, kl in entrants.items():
            both = jax.value_and_grad(lambda a, b, kl=kl: kl(a, b).mean(), 1)
            compiled = jax.jit(both if gradient else kl).lower(x, x).compile()
            counts = traffic(compiled.as_text(), math.prod(shape))
            memory = compiled.memory_analysis().temp_size_in_bytes / 2**20
            print(
                f"| {case} | {name} | {' | '.join(map(str, counts))} | {memory:.1f} |", flush=True
            )


if __name__ == "__main__":
    main()
