"""The breadth benchmark covers the package, and times only what agrees with its textbook line."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

import divax as dx
from benchmarks import breadth, cases


def test_every_public_name_is_in_a_case():
    source = "".join(
        path.read_text("utf-8") for path in Path(cases.__file__).parent.glob("*cases.py")
    )
    assert set(dx.__all__) - {"explain_nans", "Form"} <= set(re.findall(r"\bdx\.(\w+)", source))


def test_shapes_come_from_the_seed():
    first, again, other = ([case.title for case in cases.all_cases(seed)] for seed in (0, 0, 1))
    assert first == again != other
    assert len(set(first)) == len(first)


def test_a_case_that_disagrees_is_not_timed():
    case = next(cases.all_cases(0, scale=1e-3))
    swapped = replace(case, textbook=lambda a, b: 1.1 * case.textbook(a, b), peers={})
    with pytest.raises(AssertionError, match="value of divax is not the textbook line's"):
        next(breadth.measure(swapped, 0, 0, []))


def test_the_report_puts_the_worst_first_and_counts_misses(tmp_path):
    row = {"mode": "value", "from_logits": True, "floor": 0.8, "temporary_limit": 0.3}
    row |= {"first_call_s": 0.1, "first_call_limit_s": 0.5, "temporary_inputs": 0.0}
    slow = row | {"speed": 0.5, "temporary_inputs": 2.0}
    text = breadth.report([{"case": "A", "speed": 8.0} | row, {"case": "B"} | slow], {}, tmp_path)
    assert text.index("| B |") < text.index("| A |")
    assert "| whole table | value | 2 | 2 | 1.5 | True |" in text
    assert "speed 1, first call 0, memory 1" in text
    assert (tmp_path / "breadth.md").read_text() == text
