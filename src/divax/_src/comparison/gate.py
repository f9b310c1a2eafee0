"""Pass or fail: holds a comparison to bounds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from divax._src.comparison.statistics import percentiles
from divax._src.comparison.summary import Comparison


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

    def checks(self, comparison: Comparison, summary: dict[str, Any]) -> list[dict[str, Any]]:
        """Each bound, its value and whether it passed. A row that is no measurement fails any."""
        if not self.is_set:
            return []
        kl = summary["kl_divergence"]
        rows = comparison.rows
        most = [("mean KL", kl["mean"], self.max_kl)]
        for level, bound in self.max_percentile_kl:
            (value,) = percentiles(rows["kl_divergence"][rows["kept"]], [level])
            most.append((f"KL at {level:g}%", value, bound))
        most.append(("worst row's KL", kl["max"], self.max_row_kl))
        # Two lists with no class in common can read 0 however far apart the models are.
        if "disjoint_rows" in summary and any(bound is not None for _, _, bound in most):
            most.append(("rows whose lists share no class", summary["disjoint_rows"], 0))
        if self.max_perplexity_ratio is not None:
            labels = summary["labels"]
            # One label that P rules out would make the ratio 0, whatever Q does elsewhere.
            ratio = labels["perplexity_ratio"] if labels["perplexity_p"] < math.inf else math.nan
            most.append(("perplexity ratio", ratio, self.max_perplexity_ratio))
        most.append(("infinite or NaN rows", summary["infinite_rows"] + summary["nan_rows"], 0))
        if "blank_rows" in summary:
            most.append(("blank rows", summary["blank_rows"], 0))
        # Each test says what passes, so that NaN fails.
        checks = [
            {"name": name, "value": value, "max": bound, "passed": value <= bound}
            for name, value, bound in most
            if bound is not None
        ]
        if (least := self.min_top_agreement) is not None:
            value = summary["top_agreement"]
            checks.append(
                {"name": "same top class", "value": value, "min": least, "passed": value >= least}
            )
        return checks


def describe(check: dict[str, Any]) -> str:
    """One check as a line of text."""
    bound = f"at most {check['max']:g}" if "max" in check else f"at least {check['min']:g}"
    verdict = "pass" if check["passed"] else "FAIL"
    return f"{verdict}  {check['name']}: {check['value']:g} (must be {bound})"
