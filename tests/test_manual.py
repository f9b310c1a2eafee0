"""The parts of the manual that describe the code say what the code does."""

import re
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import divax as dx
from scripts import write_api

DOCS = Path(__file__).parents[1] / "docs"
X = jnp.array([0.25, 0.75])
FORMS = {
    "Probabilities": X,
    **{name: getattr(dx, name)(X) for name in ("Logits", "Counts", "Bernoulli", "Dirichlet")},
    **{name: getattr(dx, name)(X) for name in ("Exponential", "Poisson")},
    "LinearLogits": dx.LinearLogits(X[None], jnp.eye(2)),
    "TopK": dx.TopK(jnp.log(X), jnp.arange(2)),
    "MultivariateNormal": dx.MultivariateNormal(X, scale_tril=jnp.eye(2)),
    "Mixture": dx.Mixture(X, dx.Logits(jnp.eye(2))),
    "Any other Mixture": dx.Mixture(X, dx.Normal(X, X)),
}


def call(name, form):
    measure = getattr(dx, name)
    measure = partial(measure, alpha=0.5) if "renyi" in name else measure
    measure = partial(measure, lambda r: (r - 1) ** 2) if name == "f_divergence" else measure
    return measure(*[form] * (1 if name in ("entropy", "renyi_entropy") else 2))


def form_table():
    section = (DOCS / "measures.md").read_text("utf-8").split("## Which measure takes")[1]
    header, _, *rows = re.search(r"(?m)(^\|.*\n)+", section)[0].splitlines()
    columns = [re.findall(r"`(\w+)`", cell) for cell in header.split("|")[2:-1]]
    for row in rows:
        forms, *answers = row.strip("| ").split(" | ")
        takes = {x: y == "yes" for names, y in zip(columns, answers, strict=True) for x in names}
        names = re.findall(r"Any other \w+|[A-Z]\w+", forms.replace("`", ""))
        yield from (pytest.param(form, takes, id=form) for form in names)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "takes"), list(form_table()))
def test_the_table_of_measures_and_forms(name, takes):
    form = FORMS[name] if name in FORMS else getattr(dx, name)(X, X + 1)
    for measure, is_taken in takes.items():
        if is_taken:
            assert jax.eval_shape(partial(call, measure), form).dtype == jnp.float32
        else:
            with pytest.raises(TypeError, match="monte_carlo"):
                jax.eval_shape(partial(call, measure), form)


def test_the_api_reference_is_current():
    assert write_api.PATH.read_text("utf-8") == write_api.page(), "Run python -m scripts.write_api"
