"""Runs both sides of each row of the table in docs/translation.md."""

import re
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import scipy

import divax as dx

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


def test_the_table_was_found():
    assert {row[0] for row in ROWS} == {"optax", "distrax", "scipy", "torch", "trl"}


@pytest.mark.parametrize(("library", "theirs", "ours"), ROWS, ids=[row[1] for row in ROWS])
def test_row(library, theirs, ours):
    a, b = np.random.default_rng(0).standard_normal((2, 4, 3), np.float32)
    p, q = scipy.special.softmax([a, b], axis=-1)
    inputs = {"a": a, "b": b, "p": p, "q": q, "y": np.array([0, 2, 1, 1])}
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        expected = eval(theirs, names_for(library, inputs))
    np.testing.assert_allclose(eval(ours, inputs | {"dx": dx}), expected, rtol=1e-4)
