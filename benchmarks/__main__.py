"""Races divax against its peers on the device that JAX finds, and writes a table and JSON."""

import argparse
import functools
import itertools
import json
import os
import platform
from collections.abc import Callable, Iterable, Iterator
from importlib import metadata
from pathlib import Path

# JAX would otherwise take most of a GPU's memory, and leave too little for torch.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax

import divax as dx
from benchmarks.accuracy import check_accuracy
from benchmarks.files import race_files
from benchmarks.gpt2 import race_gpt2
from benchmarks.linear import race_linear
from benchmarks.measures import TASKS, implementations, race_task
from benchmarks.overheads import race_eager_calls
from benchmarks.pairwise import race_pairwise
from benchmarks.race import Row, installed
from benchmarks.training import race_masks, race_terms, race_width
from divax._src.backends.backend import describe_implementations

CPU_SHAPES = ((1024, 50_257), (32_768, 1000), (1_048_576, 16))
ACCELERATOR_SHAPES = ((8192, 128_256), (8192, 50_257))
FAST_PEERS = ("optax", "torch.compile")


def _on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def _kl(seconds: float) -> Iterator[Row]:
    if _on_cpu():
        for shape in CPU_SHAPES:
            yield from race_task("KL", shape, seconds, forced=("xla",))
        return
    yield from _on_vocabularies(("KL",), seconds)


def _shannon(seconds: float) -> Iterator[Row]:
    return (_values if _on_cpu() else _on_vocabularies)(("label CE", "entropy"), seconds)


def _on_vocabularies(names: tuple[str, ...], seconds: float) -> Iterator[Row]:
    for name, shape, dtype in itertools.product(names, ACCELERATOR_SHAPES, ("float32", "bfloat16")):
        yield from _each_implementation(name, shape, seconds, dtype)


def _each_implementation(
    name: str, shape: tuple[int, int], seconds: float, dtype: str = "float32"
) -> Iterator[Row]:
    forced = tuple(implementations())
    return race_task(name, shape, seconds, dtype=dtype, peers=FAST_PEERS, forced=forced)


def _values(names: tuple[str, ...], seconds: float) -> Iterator[Row]:
    for name, shape in itertools.product(
        names, CPU_SHAPES if _on_cpu() else ACCELERATOR_SHAPES[1:]
    ):
        yield from race_task(name, shape, seconds, gradients=(False,))


def _other_shapes(seconds: float) -> Iterator[Row]:
    if not _on_cpu():
        for shape in (*CPU_SHAPES[1:], (256, 10), (4, 262_144)):
            yield from _each_implementation("KL", shape, seconds)
        return
    yield from race_task("KL", (4, 262_144), seconds, peers=FAST_PEERS)
    yield from race_task("KL", CPU_SHAPES[0], seconds, peers=FAST_PEERS, dtype="bfloat16")
    yield from race_task("KL", (10_240, 50_257), seconds, peers=FAST_PEERS)


_FROM_PROBABILITIES = ("soft CE", *(name for name in TASKS if "probabilities" in name))
SUITES: dict[str, Callable[[float], Iterable[Row]]] = {
    "accuracy": lambda _: check_accuracy(),
    "kl": _kl,
    "shannon": _shannon,
    "probabilities": functools.partial(_values, _FROM_PROBABILITIES),
    "js": lambda seconds: race_task("JS", CPU_SHAPES[0], seconds),
    "linear": race_linear,
    "terms": race_terms,
    "masks": race_masks,
    "width": race_width,
    "pairwise": race_pairwise,
    "shapes": _other_shapes,
    "eager": race_eager_calls,
    "files": race_files,
    "gpt2": lambda seconds: race_gpt2(Path("data"), seconds),
}
DEFAULT_SUITES = ["accuracy", "kl", "shannon", "linear"]


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.processor()}, {os.cpu_count()} cores"


def _setting() -> dict[str, str]:
    packages = [name for name in ("jax", "jaxlib", "optax", "distrax", "torch") if installed(name)]
    return {
        "device": jax.devices()[0].device_kind,
        "processor": _processor(),
        "python": platform.python_version(),
        "divax": f"{dx.__version__} with {describe_implementations()}",
    } | {name: metadata.version(name) for name in packages}


def _table(case: str, rows: list[Row]) -> str:
    def cell(value: object) -> str:
        if isinstance(value, float):
            return f"{value:.0f}" if value >= 1000 else f"{value:.3g}"
        return "" if value is None else str(value)

    columns = [key for key in rows[0] if key != "case" and any(r[key] is not None for r in rows)]
    lines = [
        columns,
        ["---"] * len(columns),
        *([cell(row[key]) for key in columns] for row in rows),
    ]
    return f"\n### {case}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def main() -> int:
    """Runs the chosen suites, saving after each case. Returns 1 if an accuracy check failed."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--suite", action="append", choices=SUITES, help="may be repeated")
    parser.add_argument("--seconds", type=float, default=2, help="spent timing each case")
    parser.add_argument("--out", type=Path, default=Path("results"), help="the folder to write to")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)

    setting = _setting()
    results = []
    text = "".join(f"- {name}: {value}\n" for name, value in setting.items())
    print(text, end="")
    for suite in options.suite or DEFAULT_SUITES:
        for case, group in itertools.groupby(
            SUITES[suite](options.seconds), lambda row: row["case"]
        ):
            rows = list(group)
            results += rows
            text += _table(case, rows)
            print(_table(case, rows), end="", flush=True)
            (options.out / "benchmark.md").write_text(text, encoding="utf-8")
            report = json.dumps({"setting": setting, "results": results}, indent=1)
            (options.out / "benchmark.json").write_text(report)
    return 0 if all(row.get("passed", True) for row in results) else 1


if __name__ == "__main__":
    raise SystemExit(main())
