"""A comparison's summary as text."""

from collections.abc import Iterator
from typing import Any

from divax._src.comparison.statistics import Spread

_MEANS = {
    "H(P)": "entropy_p",
    "H(Q)": "entropy_q",
    "H(P, Q)": "cross_entropy",
    "KL(Q||P)": "reverse_kl",
    "JS": "js_divergence",
    "total variation": "total_variation",
}
# Above this share of the mean KL, the table says that rounding may be what was measured.
_NOTABLE_ROUNDING = 0.1


def as_table(summary: dict[str, Any]) -> str:
    """What `divax compare` prints, and `print` for a `Comparison`."""
    masked = f" ({summary['masked_rows']} more masked)" if summary["masked_rows"] else ""
    classes = f" of {summary['classes']} classes" if summary["classes"] else ""
    heading = f"{summary['rows']} rows{masked}{classes}, in {summary['unit']}\n"
    return "\n".join([heading, *(f"{name:23}{value}" for name, value in _lines(summary))])


def _lines(summary: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Each line of the table, as a name and a value."""
    kl = summary["kl_divergence"]
    yield "KL(P||Q), mean", _estimate(kl)
    if summary["infinite_rows"] or summary["nan_rows"]:
        yield "  mean of finite rows", _number(kl["finite_mean"])
    yield from _percentiles(kl)
    if (rounding := summary["rounding_kl"]["mean"]) is not None:
        notable = rounding > _NOTABLE_ROUNDING * kl["mean"] > 1e-9
        hint = " (large beside the mean: compute and save in float32)" if notable else ""
        yield "KL from rounding", f"{rounding:.2g}{hint}"
    for side, mass in summary.get("covered_mass", {}).items():
        text = f"{_share(mass['mean'])} (least {_share(mass['min'])})"
        yield f"mass in {side.upper()}'s top k", f"{text}, so divergences are lower bounds"
    yield from ((f"{name}, mean", _number(summary[key]["mean"])) for name, key in _MEANS.items())
    yield "same top class", _share(summary["top_agreement"])
    if (summary["classes"] or 6) > 5:
        yield "  in Q's top 5", _share(summary["top_5_agreement"])
    yield "infinite rows", str(summary["infinite_rows"])
    if summary["nan_rows"]:
        yield "NaN rows", str(summary["nan_rows"])
    if "blank_rows" in summary:
        yield "blank rows", f"{summary['blank_rows']} (padding, or never written: mask them)"
    if "disjoint_rows" in summary:
        yield "disjoint lists", f"{summary['disjoint_rows']} (no class in common: keep a larger k)"
    if labels := summary.get("labels"):
        yield "accuracy of P", _share(labels["accuracy_p"])
        yield "accuracy of Q", _share(labels["accuracy_q"])
        yield "perplexity of P", _number(labels["perplexity_p"])
        yield "perplexity of Q", _number(labels["perplexity_q"])
        if (change := labels["probability_change"])["mean"] is not None:
            yield "  Q over P", _number(labels["perplexity_ratio"])
            yield "right class, q - p", f"{_estimate(change)} (rms {change['rms']:.3g})"
            yield from _percentiles(change)
    yield from _worst(summary["worst_rows"])


def _worst(rows: list[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    """The worst rows: five to a line, or one to a line if they name their files."""
    texts = [
        f"{row['index']} {row['kl_divergence']:.3g}"
        + (f" in {row['file']} at {row['index_in_file']}" if "file" in row else "")
        for row in rows
    ]
    width = 1 if rows and "file" in rows[0] else 5
    for first in range(0, len(texts) or 1, width):
        yield "" if first else "worst rows", ", ".join(texts[first : first + width]) or "-"


def _number(x: float | None) -> str:
    return "-" if x is None else f"{x:.6g}"


def _share(x: float | None) -> str:
    return "-" if x is None else f"{x:.2%}"


def _estimate(x: Spread) -> str:
    """The mean +- the larger standard error, as the clustered one is erratic for few sequences."""
    both = (x["standard_error"], x["clustered_standard_error"])
    errors = [error for error in both if error is not None]
    return _number(x["mean"]) + (f" +- {max(errors):.2g}" if errors else "")


def _percentiles(x: Spread) -> Iterator[tuple[str, str]]:
    yield "  minimum", _number(x["min"])
    yield from ((f"  {level}%", _number(value)) for level, value in x["percentiles"].items())
    yield "  maximum", _number(x["max"])
