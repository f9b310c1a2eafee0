"""A measure of distributions, and how it finds its formula for the forms that it is given."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from divax._src.categorical.base import Categorical
from divax._src.categorical.batch import categorical_batch
from divax._src.categorical.formula import Formula
from divax._src.categorical.labels import Labels
from divax._src.categorical.linear import LinearLogits
from divax._src.categorical.logits import Logits
from divax._src.categorical.weights import Probabilities
from divax._src.core.call import Batch, Computation
from divax._src.core.form import cannot_compare
from divax._src.core.keywords import Keywords
from divax._src.families.adapters import Distribution, as_form
from divax._src.families.base import Family, family_batch
from divax._src.families.bernoulli import Bernoulli
from divax._src.families.diagonal_normal import with_vector_events
from divax._src.families.dispatch import closed_form
from divax._src.families.product import Independent, Product, factors, product_batch


def check_argument_order(name: str, forms: Mapping[str, Any]) -> None:
    """Refuses logits as P and hard labels as Q: the loss would be `inf`, with no gradient."""
    (first, p), (second, q) = forms.items()
    has_logits = isinstance(p, Logits | LinearLogits) or (
        isinstance(p, Bernoulli) and p.probs is None
    )
    if isinstance(q, Labels):
        is_hard = q.given("smoothing") is None
    else:
        holds_chances = (
            isinstance(q, Probabilities | Bernoulli) and getattr(q, "logits", None) is None
        )
        is_hard = holds_chances and not jnp.issubdtype(q.arrays[0].dtype, jnp.floating)
    if has_logits and is_hard:
        raise TypeError(
            f"{name} would score {first}'s logits under {second}'s hard labels, which is infinite. "
            "The labels must be P, which comes first; optax and torch take the logits first."
        )


@dataclass(frozen=True, eq=False)
class Measure(Computation):
    """A measure with one or more results.

    Attributes:
        name: The public function's name, for error messages.
        formulas: Its mathematics on categorical forms, one for each result.
        closed_forms: The names of the families' closed forms, one for each result. Only a measure
            that adds up over independent parts has them.
        from_additive: For one that does not add up: a measure that does, and the function that
            converts its value. They serve all but the categorical forms.
        scores_q: Whether it takes -log q under P, so that hard labels as Q must be a slip.
    """

    name: str
    formulas: tuple[Formula, ...] = ()
    closed_forms: tuple[str, ...] = ()
    from_additive: "tuple[Measure, Callable[[Array], Array]] | None" = None
    scores_q: bool = False

    def __call__(
        self, distributions: Mapping[str, Distribution], keywords: Keywords, **parameters: Any
    ) -> list[Array]:
        """The results on these distributions, which are named as the user knows them."""
        forms = {name: as_form(x, name).with_traced_options() for name, x in distributions.items()}
        return self.run(forms, keywords, **parameters)

    def batch(self, inputs: Mapping[str, Any], keywords: Keywords) -> Batch:
        return self._batch(inputs, keywords, summed=False)

    def _batch(self, inputs: Mapping[str, Any], keywords: Keywords, summed: bool) -> Batch:
        """With `summed`, the last batch axis is part of an event, and may come back added up."""
        inputs = with_vector_events(inputs)
        forms = list(inputs.values())
        if self.scores_q:
            check_argument_order(self.name, inputs)
        kinds = {isinstance(form, Family) for form in forms}
        categorical = len(kinds) == 1 and all(isinstance(form, Categorical) for form in forms)
        if self.from_additive is not None and not categorical:
            return self._by_additive(inputs, keywords, *self.from_additive)
        if self.closed_forms and any(isinstance(form, Independent | Product) for form in forms):
            terms, ndims = factors(inputs)
            return product_batch([self._batch(x, keywords, ndims > 0) for x in terms], ndims)
        found = [closed_form(name, *forms) for name in self.closed_forms if kinds == {True}]
        formulas = [formula for formula in found if formula is not None]
        has_closed_form = 0 < len(formulas) == len(found)
        # Bernoulli is both kinds. Its closed forms serve unless a kernel or a split is asked for.
        plain = keywords.implementation in (None, "xla") and keywords.axis_name is None
        if categorical and not (has_closed_form and plain):
            return categorical_batch(self.formulas, inputs, keywords)
        if not has_closed_form:
            raise self._refusal(inputs)

        def results(*forms: Family, **parameters: Array) -> list[Array]:
            return [formula(*forms, **parameters) for formula in formulas]

        return family_batch(results, inputs, keywords, summed)

    def _by_additive(
        self,
        inputs: Mapping[str, Any],
        keywords: Keywords,
        additive: "Measure",
        convert: Callable[[Array], Array],
    ) -> Batch:
        batch = replace(additive, name=self.name).batch(inputs, keywords)

        def postprocess(value: Array) -> Array:
            return self.postprocess(convert(value))

        return batch._replace(values=lambda x: batch.values(replace(x, postprocess=postprocess)))

    def _refusal(self, inputs: Mapping[str, Any]) -> TypeError:
        forms = list(inputs.values())
        plain = [isinstance(form, Categorical) and not isinstance(form, Family) for form in forms]
        if any(plain):
            remedy = "Give both as categorical forms, or both as one parametric form."
            if any(isinstance(form, Bernoulli) for form in forms):
                remedy = "For yes-or-no targets or chances, wrap that side in divax.Bernoulli(...)."
            return cannot_compare(inputs, remedy)
        others = [type(form).__name__ for form in forms if not isinstance(form, Categorical)]
        if not self.closed_forms:
            remedy = "Estimate KL with divax.monte_carlo_kl."
            if len(forms) == 2 and closed_form("bhattacharyya_distance", *forms):
                remedy = "Use hellinger_distance, or kl_divergence."
            return TypeError(
                f"{self.name} does not take {others[0]}, for which it has no closed form. {remedy}"
            )
        if len(forms) == 1:
            return TypeError(
                f"{self.name} has no closed form for {others[0]}. divax.monte_carlo_entropy "
                "estimates the entropy from samples."
            )
        return cannot_compare(
            inputs,
            f"{self.name} has no closed form for them. divax.monte_carlo_kl estimates KL from "
            "samples, and divax.extend.register_kl adds a formula for it.",
        )
