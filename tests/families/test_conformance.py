"""Every family passes the checks that divax offers for users' families."""

from functools import partial

import jax
import pytest

import divax as dx
from divax import testing
from divax._src.testing.families import CHECKS
from tests.families.textbook import FAMILIES

SPREADS = {
    "p": [[0.5, 1], [3, 0.5], [1e4, 1e-2], [0, 1e6]],
    "q": [[1, 2], [2, 0.75], [1e4 + 0.01, 2e-2], [5, 1e3]],
    "invalid": [0, -1],
}
RATES = {"p": [[1.5], [0.4], [1e6]], "q": [[2], [0.3], [1e6 + 100]], "invalid": [0]}
SHAPES = {
    "p": [[2, 5], [0.7, 1.5], [1e5, 2e5]],
    "q": [[3, 2], [1.2, 4], [100100, 2e5]],
    "invalid": [0, 1],
}
ROWS = {
    "Bernoulli": {"p": [[0.3], [0.8], [1e-6]], "q": [[0.6], [0.45], [3e-6]], "invalid": [1.5]},
    "Normal": SPREADS,
    "Beta": SHAPES,
    "Dirichlet": {
        "p": [[2, 5, 1.5], [0.7, 1.5, 3], [1e5, 2e5, 1e-2]],
        "q": [[3, 2, 4], [1.2, 4, 0.5], [100100, 2e5, 3e-2]],
        "invalid": [1, -1, 1],
    },
    "MultivariateNormal": {
        "p": [[0.5, 1, 1, 0.3, 2], [-1, 2, 0.5, -1, 1.5]],
        "q": [[1, 0.2, 2, -0.4, 1], [0.3, 1, 1.5, 0.5, 0.75]],
        "invalid": [0, 0, 1, 0, -1],
    },
    "Normal by log_variance": {
        "p": [[0.5, 0.2], [3, -1], [1e-30, -140], [2, 300]],
        "q": [[1, 1.5], [2, -0.5], [0, -139], [5, 301]],
        "invalid": [0, float("inf")],
    },
    "LogNormal": SPREADS,
    "TanhNormal": SPREADS,
    "Laplace": SPREADS,
    "Gumbel": {key: rows[:3] for key, rows in SPREADS.items()},
    "Gamma": SHAPES,
    "Exponential": RATES,
    "Poisson": RATES | {"invalid": [-1]},
    # Q's near rows scale the ends by 1 + ε and 1 - ε, which widens an interval below 0.
    "Uniform": {"p": [[-2, -1], [-3, -0.5]], "q": [[-4, 1], [-5, 0.5]], "invalid": [1, 1]},
    "VonMises": {
        "p": [[0.5, 2], [3.1, 12], [3.14, 1e5], [0, 1e-3]],
        "q": [[1, 1], [-3, 9], [-3.14, 100100], [2, 3e-3]],
        "invalid": [0, -1],
    },
}


def cases():
    """A family, a measure and a check. The other triples are in test_ranges.py, at less cost."""
    slow = pytest.mark.slow
    for place, name in enumerate(ROWS):
        if place >= 5:
            # For some, cross-entropy is computed as H + KL. The textbook's is a formula of its own.
            yield pytest.param(name, "cross_entropy", "accuracy", marks=slow)
        for measure in ("entropy", "cross_entropy", "kl") if place < 5 else ("kl",):
            for check in CHECKS if place < 5 or name in ("Laplace", "Gamma") else CHECKS[:2]:
                quick = check == "accuracy" and (measure == "kl" or place < 2)
                yield pytest.param(name, measure, check, marks=() if quick else slow)
    yield "Normal", "renyi", "accuracy"
    for check in CHECKS[1:]:
        yield pytest.param("Normal by log_variance", "renyi", check, marks=slow)


@pytest.mark.parametrize(("name", "measure", "check"), list(cases()))
def test_family(name, measure, check):
    book = FAMILIES[name]
    ours, reference = {
        "entropy": (testing.entropy_of_p, book.entropy),
        "cross_entropy": (dx.cross_entropy, book.cross_entropy),
        "kl": (dx.kl_divergence, book.kl),
        "renyi": (partial(dx.renyi_divergence, alpha=0.75), partial(book.renyi, alpha=0.75)),
    }[measure]
    testing.check_family(book.make, {ours: reference}, **ROWS[name], checks=[check])


@pytest.mark.parametrize("side", ["P", "Q"])
def test_a_loose_tolerance_for_values_does_not_excuse_a_gradient(side):
    def kl(p, q):
        p, q = (
            jax.tree.map(lambda x: x + 5e-4 * (x - jax.lax.stop_gradient(x)), form)
            if name == side
            else form
            for name, form in zip("PQ", (p, q), strict=True)
        )
        return dx.kl_divergence(p, q)

    book = FAMILIES["Exponential"]
    with pytest.raises(AssertionError, match=f"in {side}"):
        testing.check_family(book.make, {kl: book.kl}, **RATES, tolerance=1e-3, checks=["accuracy"])
