"""Runs both sides of each row of the table in docs/translation.md."""

import re
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import optax
import pytest
import scipy

import divax as dx
from tests import oracle

TABLE = (Path(__file__).parents[1] / "docs" / "translation.md").read_text(encoding="utf-8")
ROWS = re.findall(r"^\| (\w+) \| `(.+?)` \| `(.+?)` \|", TABLE, re.MULTILINE)


def names_for(library, inputs):
    if library == "distrax":
        distrax = pytest.importorskip("distrax")
        return inputs | {"distrax": distrax, "Cat": distrax.Categorical}
    if library in ("torch", "trl"):
        torch = pytest.importorskip("torch")
        names = {name: torch.tensor(x) for name, x in inputs.items()} | {"F": torch.nn.functional}
        if library == "trl":
            names["GKDTrainer"] = pytest.importorskip("trl.experimental.gkd").GKDTrainer
        return names
    return inputs | {"jax": jax, "optax": optax, "scipy": scipy, "stats": scipy.stats}


def make_inputs():
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((2, 4, 3), np.float32)
    p, q = scipy.special.softmax([a, b], axis=-1)
    inputs = {"a": a, "b": b, "p": p, "q": q, "y": np.array([0, 2, 1, 1])}
    inputs["A"], inputs["B"] = rng.standard_normal((2, 2, 4, 3), np.float32)
    return inputs | {"Y": np.array([[0, 2, 1, 1], [2, -100, -100, -100]])}


def test_the_table_was_found():
    assert {row[0] for row in ROWS} == {"optax", "distrax", "scipy", "torch", "trl"}


@pytest.mark.parametrize(("library", "theirs", "ours"), ROWS, ids=[row[1] for row in ROWS])
def test_row(library, theirs, ours):
    inputs = make_inputs()
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        expected = eval(theirs, names_for(library, inputs))
    np.testing.assert_allclose(eval(ours, inputs | {"dx": dx}), expected, rtol=1e-4)


def generalized_jsd_loss(student, teacher, labels=None, beta=0.5, temperature=1.0):
    """What TRL 1.21 computes, for where it is not installed."""
    p, q = oracle.pair(dx.Logits(teacher, temperature), dx.Logits(student, temperature))
    if beta in (0, 1):
        tokens = oracle.kl_divergence(q, p) if beta else oracle.kl_divergence(p, q)
    else:
        tokens = oracle.js_divergence(p, q, beta)
    return float(tokens.sum() / len(tokens) if labels is None else tokens[labels != -100].mean())


@pytest.mark.parametrize(("theirs", "ours"), [row[1:] for row in ROWS if row[0] == "trl"])
def test_trl_row_by_its_formula(theirs, ours):
    trainer = SimpleNamespace(generalized_jsd_loss=generalized_jsd_loss)
    names = make_inputs() | {"dx": dx, "GKDTrainer": trainer}
    np.testing.assert_allclose(eval(ours, names), eval(theirs, names), rtol=1e-5)
