"""Time and peak memory of `divax compare`, against KL alone in memory and against just reading."""

import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np

import divax as dx
from benchmarks.race import Row
from divax._src.cli import main

# 2 GB and 20 GB in the two files together; then a million short rows, and ten million.
SHAPES = ((5000, 50_257), (50_000, 50_257), (1_000_000, 3), (10_000_000, 3))
# The files repeat this many numbers, which is also as many as KL alone is timed on.
_DISTINCT = 2**26


def _logits(rows: int, classes: int) -> tuple[np.ndarray, np.ndarray]:
    shape = 2, min(rows, _DISTINCT // classes), classes
    p, noise = np.random.default_rng(0).standard_normal(shape, np.float32)
    return 3 * p, 3 * p + noise / 10


def _write(path: Path, rows: int, block: np.ndarray) -> None:
    with path.open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (rows, block.shape[1])}
        np.lib.format.write_array_header_1_0(file, header)
        for start in range(0, rows, len(block)):
            file.write(block[: rows - start])
        os.fsync(file.fileno())


def _seconds_to_read(paths: Sequence[Path]) -> float:
    buffer = bytearray(2**24)
    start = time.perf_counter()
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
    return time.perf_counter() - start


def _seconds_a_row_for_kl(logits: Sequence[np.ndarray]) -> float:
    p, q = (dx.Logits(jax.device_put(x)) for x in logits)
    times = timeit.repeat(lambda: dx.kl_divergence(p, q).block_until_ready(), number=1, repeat=6)
    return float(np.median(times[1:])) / len(logits[0])


def _run_command(arguments: Sequence[str]) -> dict[str, float]:
    """Runs the command four times in this process. The first pays for compiling."""
    times = []
    peak = ""
    for _ in range(4):
        start = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            assert main(["compare", "--logits", *arguments]) == 0
        times.append(time.perf_counter() - start)
        peak = peak or Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    return {"first_run_seconds": times[0], "seconds": np.median(times[1:]), "peak": int(peak)}


def race_files(seconds: float, shapes: Sequence[tuple[int, int]] = SHAPES) -> Iterator[Row]:
    """The whole report, with labels, on pairs of .npy files that fit on the disk. Needs Linux."""
    for rows, classes in shapes:
        size = 2 * rows * classes * 4
        if 1.2 * size > shutil.disk_usage(tempfile.gettempdir()).free:
            continue
        logits = _logits(rows, classes)
        with tempfile.TemporaryDirectory() as folder:
            *paths, labels = (Path(folder) / f"{name}.npy" for name in ("p", "q", "labels"))
            for path, block in zip(paths, logits, strict=True):
                _write(path, rows, block)
            np.save(labels, np.resize(logits[0].argmax(-1), rows))
            # A new process, so that its peak memory is the command's own.
            command = [sys.executable, "-m", "benchmarks.files", *paths, "--labels", labels]
            measured = json.loads(subprocess.check_output(command))
            reading = _seconds_to_read(paths)
        yield {
            "case": "divax compare --logits --labels",
            "shape": f"{rows} x {classes}",
            "gb_in_both_files": size / 1e9,
            "first_run_seconds": measured["first_run_seconds"],
            "seconds": measured["seconds"],
            "times_kl_in_memory": measured["seconds"] / (rows * _seconds_a_row_for_kl(logits)),
            "gb_per_s": size / 1e9 / measured["seconds"],
            "reading_gb_per_s": size / 1e9 / reading,
            "peak_mib": measured["peak"] / 1024,
        }


if __name__ == "__main__":
    print(json.dumps(_run_command(sys.argv[1:])))
