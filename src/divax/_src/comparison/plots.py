"""The figure of `divax compare`. Needs the `plot` extra."""

import numpy as np
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from divax._src.comparison.summary import Comparison


def plot_comparison(comparison: Comparison, title: str) -> Figure:
    """How KL is distributed over the rows, and how it varies with P's entropy."""
    rows = comparison.rows
    summary = comparison.summary()
    kl = rows["kl_divergence"]
    unit = summary["unit"]
    shown = rows["kept"] & (kl > 0) & np.isfinite(kl)
    figure = Figure(figsize=(10, 4), dpi=130, layout="constrained")
    histogram, scatter = figure.subplots(1, 2)
    histogram.set(xlabel=f"KL(P‖Q), {unit}", ylabel="rows")
    scatter.set(xlabel=f"H(P), {unit}", ylabel=f"KL(P‖Q), {unit}")
    if shown.any():
        values = kl[shown].astype(np.float64)
        histogram.hist(
            values, np.geomspace(values.min() / 1.1, values.max() * 1.1, 50), color="#0072b2"
        )
        # The summary's mean, which also counts the rows that a log scale cannot show.
        mean = summary["kl_divergence"]["finite_mean"]
        name = "mean of finite rows" if summary["infinite_rows"] or summary["nan_rows"] else "mean"
        histogram.axvline(mean, color="#e69f00", label=f"{name} {mean:.3g}")
        histogram.set_xscale("log")
        histogram.legend(frameon=False)
        some = slice(None, None, max(1, len(values) // 20_000))
        scatter.scatter(
            rows["entropy_p"][shown][some],
            values[some],
            s=8,
            alpha=0.5,
            color="#0072b2",
            linewidths=0,
        )
        scatter.set_yscale("log")
        _label_sparsely(histogram.xaxis)
        _label_sparsely(scatter.yaxis)
    for panel in (histogram, scatter):
        panel.spines[["top", "right"]].set_visible(False)
    hidden = summary["rows"] - int(shown.sum())
    note = f" ({hidden} rows with a KL of 0, inf or NaN are not shown)" if hidden else ""
    figure.suptitle(title + note, parse_math=False)
    return figure


def _label_sparsely(axis: Axis) -> None:
    """On a short log axis matplotlib labels the minor ticks too, and they overprint."""
    low, high = axis.get_view_interval()
    axis.set_minor_formatter(NullFormatter())
    if high < 100 * low:
        axis.set_major_locator(MaxNLocator(4) if high < 6 * low else LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter("{x:.6g}")
