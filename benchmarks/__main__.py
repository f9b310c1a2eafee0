"""Races divax against its peers on the device that JAX finds, and writes a table and JSON."""

import argparse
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
from benchmarks.gpt2 import race_gpt2
from benchmarks.measures import TASKS, race_task
from benchmarks.overheads import race_eager_calls
from benchmarks.race import Row, installed
from divax.kernels.backends import describe_implementations

CPU_SHAPES = ((1024, 50_257), (32_768, 1000), (1_048_576, 16))


def _kl(rounds: int) -> Iterator[Row]:
    for shape in CPU_SHAPES:
        yield from race_task("KL", shape, rounds, implementations=("xla",))


def _other_measures(rounds: int) -> Iterator[Row]:
    for name, shape in itertools.product(list(TASKS)[1:], CPU_SHAPES):
        yield from race_task(name, shape, rounds, gradients=(False,))


def _other_shapes(rounds: int) -> Iterator[Row]:
    peers = ("optax", "torch.compile")
    yield from race_task("KL", (4, 262_144), rounds, peers=peers)
    yield from race_task("KL", CPU_SHAPES[0], rounds, peers=peers, dtype="bfloat16")
    yield from race_task("KL", (10_240, 50_257), min(rounds, 3), peers=peers)


SUITES: dict[str, Callable[[int], Iterable[Row]]] = {
    "kl": _kl,
    "measures": _other_measures,
    "shapes": _other_shapes,
    "eager": race_eager_calls,
    "gpt2": lambda rounds: race_gpt2(Path("data"), rounds),
}
DEFAULT_SUITES = ["kl", "measures", "shapes", "eager"]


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


def main() -> None:
    """Runs the chosen suites, saving after each case."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--suite", action="append", choices=SUITES, help="may be repeated")
    parser.add_argument("--rounds", type=int, default=9, help="timed calls of each entrant")
    parser.add_argument("--out", type=Path, default=Path("results"), help="the folder to write to")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)

    setting, results = _setting(), []
    text = "".join(f"- {name}: {value}\n" for name, value in setting.items())
    print(text, end="")
    for suite in options.suite or DEFAULT_SUITES:
        for case, group in itertools.groupby(
            SUITES[suite](options.rounds), lambda row: row["case"]
        ):
            rows = list(group)
            results += rows
            text += _table(case, rows)
            print(_table(case, rows), end="", flush=True)
            (options.out / "benchmark.md").write_text(text, encoding="utf-8")
            report = json.dumps({"setting": setting, "results": results}, indent=1)
            (options.out / "benchmark.json").write_text(report)


if __name__ == "__main__":
    main()
