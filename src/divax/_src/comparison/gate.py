"""Pass or fail: holds a comparison to bounds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NotRequired, TypedDict

from divax._src.comparison.statistics import percentiles
from divax._src.comparison.summary import Comparison


class Verdict(TypedDict):
    """A value held to one bound, which is a `max` or a `min`."""

    name: str
    value: float
    max: NotRequired[float]
    min: NotRequired[float]
    passed: bool


@dataclass(frozen=True)
class Gate:
    """Bounds in the comparison's unit. A value that equals its bound passes."""

    max_kl: float | None = None
    max_percentile_kl: Sequence[tuple[float, float]] = ()
    max_row_kl: float | None = None
    min_top_agreement: float | None = None
    max_perplexity_ratio: float | None = None

    @property
    def is_set(self) -> bool:
        """Whether there is any bound."""
        return self != Gate()

    def checks(self, comparison: Comparison, summary: dict[str, Any]) -> list[Verdict]:
        """A verdict for each bound. With any bound, an infinite, NaN or blank row fails too."""
        if not self.is_set:
            return []
        kl = summary["kl_divergence"]
        rows = comparison.rows
        upper_bounds = [("mean KL", kl["mean"], self.max_kl)]
        for level, bound in self.max_percentile_kl:
            (value,) = percentiles(rows["kl_divergence"][rows["kept"]], [level])
            upper_bounds.append((f"KL at {level:g}%", value, bound))
        upper_bounds.append(("worst row's KL", kl["max"], self.max_row_kl))
        # Two lists with no class in common can read 0 however far apart the models are.
        if "disjoint_rows" in summary and any(bound is not None for _, _, bound in upper_bounds):
            upper_bounds.append(("rows whose lists share no class", summary["disjoint_rows"], 0))
        if self.max_perplexity_ratio is not None:
            labels = summary["labels"]
            # One label that P rules out would make the ratio 0, whatever Q does elsewhere.
            ratio = labels["perplexity_ratio"] if labels["perplexity_p"] < math.inf else math.nan
            upper_bounds.append(("perplexity ratio", ratio, self.max_perplexity_ratio))
        upper_bounds.append(
            ("infinite or NaN rows", summary["infinite_rows"] + summary["nan_rows"], 0)
        )
        if "blank_rows" in summary:
            upper_bounds.append(("blank rows", summary["blank_rows"], 0))
        # Each test says what passes, so that NaN fails.
        checks: list[Verdict] = [
            {"name": name, "value": value, "max": bound, "passed": value <= bound}
            for name, value, bound in upper_bounds
            if bound is not None
        ]
        if (least := self.min_top_agreement) is not None:
            value = summary["top_agreement"]
            checks.append(
                {"name": "same top class", "value": value, "min": least, "passed": value >= least}
            )
        return checks


def describe(check: Verdict) -> str:
    """One check as a line of text."""
    bound = f"at most {check['max']:g}" if "max" in check else f"at least {check['min']:g}"
    verdict = "pass" if check["passed"] else "FAIL"
    return f"{verdict}  {check['name']}: {check['value']:g} (must be {bound})"
