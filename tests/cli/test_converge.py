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


@pytest.mark.parametrize("optimizer", ["sgd", "lbfgs"])
@pytest.mark.slow
def test_the_other_optimizers(divax, optimizer):
    status, out, _ = divax("converge", "--optimizer", optimizer, "--json")
    narrow, grid = json.loads(out)["narrow_family"], np.linspace(-4, 4, 49)
    assert status == 0
    assert narrow["fits"]["kl_divergence"]["q"] @ grid == pytest.approx(narrow["p"] @ grid, 1e-3)


@pytest.mark.parametrize(
    ("arguments", "cause", "advised"),
    [
        ("--p 0.5,0.6", "sums to 1.1", "--p 0.5,0.3,0.2"),
        ("--p a,b", "not a list of numbers", "--p 0.6,0.3,0.1"),
        ("--p nan,1", "not a list of numbers", "--p 0.6,0.3,0.1"),
        ("--p 1.5,-0.5", "negative", "--p 0.5,0.5,0"),
        ("--q 0.5,0.5", "3 classes", "--q 0.5,0.25,0.25"),
        ("--q 1,0,0", "no mass", "--q 0.98,0.01,0.01"),
        ("--steps 0", "whole number", "--steps 1000"),
        ("--optimizer magic", "adam", "--optimizer adam"),
        ("--plot missing/fit.png", "does not exist", "--plot fit.png"),
        ("--plot fit.doc", ".png", "--plot fit.pdf"),
    ],
)
def test_bad_input_gets_one_line_whose_advice_works(
    divax, arguments, cause, advised, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    status, out, errors = divax("converge", *arguments.split())
    assert (status, out) == (2, "")
    assert errors.count("\n") == 1
    assert cause in errors
    assert divax("converge", *advised.split())[0] == 0
