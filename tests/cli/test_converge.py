import json

import matplotlib.image
import numpy as np
import pytest


def test_the_default_run_passes_and_plots(divax, tmp_path):
    status, out, _ = divax("converge", "--plot", tmp_path / "fit.png")
    assert status == 0
    assert "0.897946" in out
    assert out.endswith("reach the same optimum.\n")
    assert [path.name for path in tmp_path.iterdir()] == ["fit.png"]
    assert matplotlib.image.imread(tmp_path / "fit.png").std() > 0.05


def test_json_with_a_one_hot_target(divax):
    status, out, _ = divax("converge", "--p", "0,1,0", "--q", "0.8, 0.1, 0.1", "--json")
    report = json.loads(out)
    assert (status, report["verdict"]) == (0, "passed")
    np.testing.assert_allclose(report["fits"]["kl_divergence"]["q"], [0, 1, 0], atol=1e-4)


def test_too_few_steps_fail(divax):
    status, out, _ = divax("converge", "--steps", 3)
    assert status == 1
    assert "Not converged" in out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--p 0.5,0.6", "sums to 1.1"),
        ("--p a,b", "not a list of numbers"),
        ("--p nan,1", "not a list of numbers"),
        ("--p 1.5,-0.5", "negative"),
        ("--q 0.5,0.5", "3 classes"),
        ("--q 1,0,0", "no mass"),
        ("--steps 0", "whole number"),
        ("--optimizer magic", "adam"),
        ("--plot missing/fit.png", "does not exist"),
        ("--plot fit.doc", ".png"),
    ],
)
def test_bad_input_gets_one_line(divax, arguments, cause):
    status, out, errors = divax("converge", *arguments.split())
    assert (status, out) == (2, "")
    assert errors.count("\n") == 1
    assert cause in errors
