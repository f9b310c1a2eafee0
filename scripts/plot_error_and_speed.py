"""Draws the README's figure from the results of `python -m benchmarks --suite gpt2`."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure


def draw(rows: list[dict]) -> Figure:
    """Each library's worst error against its time, for GPT-2 and its int8 copy."""
    figure = Figure(figsize=(7, 3.8), dpi=130, layout="constrained")
    panel = figure.subplots()
    rows = sorted((row for row in rows if "int8" in row["case"]), key=lambda row: row["ms"])
    for place, row in enumerate(rows):
        ours = row["entrant"] == "divax"
        point = (row["ms"], row["error"])
        panel.plot(*point, "o", color="#0072b2" if ours else "#777777", markersize=9)
        offset = 0, 10 if place % 2 == 0 else -18  # Neighbours' names go on opposite sides.
        panel.annotate(row["entrant"], point, offset, textcoords="offset points", ha="center")
    panel.set(xscale="log", yscale="log", ylim=(1e-7, 10))
    panel.set_xlim(rows[0]["ms"] / 2, rows[-1]["ms"] * 2)
    panel.xaxis.set_major_formatter("{x:.0f}")
    panel.set(xlabel="milliseconds for 512 tokens, on 2 CPU cores", ylabel="worst relative error")
    panel.set_title("Per-token KL from GPT-2 to its int8 copy: lower left is better")
    panel.spines[["top", "right"]].set_visible(False)
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="?", default=Path("results/benchmark.json"))
    results = json.loads(parser.parse_args().results.read_text())["results"]
    draw(results).savefig(Path(__file__).parents[1] / "docs/images/error_and_speed.png")
