"""A measure of distributions, and how it finds its formula for the forms that it is given."""

from collections.abc import Iterable
from dataclasses import dataclass

from divax._src.categorical.base import Categorical
from divax._src.categorical.batch import CategoricalBatch
from divax._src.categorical.measurement import Formula
from divax._src.core.form import Form, cannot_compare
from divax._src.core.keywords import Keywords
from divax._src.core.measure import Batch, Inputs, Measure
from divax._src.families.base import Family
from divax._src.families.batch import FamilyBatch, ProductBatch, factors
from divax._src.families.diagonal_normal import with_vector_events
from divax._src.families.dispatch import FIXED_ORDERS, closed_form
from divax._src.families.product import Independent, Product


@dataclass(frozen=True, eq=False)
class DistributionMeasure(Measure):
    """A measure of forms, with one or more results.

    Attributes:
        name: The public function's name, for error messages.
        formulas: Its mathematics on categorical forms, one for each result.
        closed_forms: The names of the families' closed forms, one for each result. Only a measure
            that adds up over independent parts has them.
        scores_q: Whether it takes -log q under P, so that hard labels as Q must be a slip.
    """

    name: str
    formulas: tuple[Formula, ...] = ()
    closed_forms: tuple[str, ...] = ()
    scores_q: bool = False

    def lay_out(self, inputs: Inputs, keywords: Keywords, summed: bool = False) -> Batch:
        """With `summed`, the last batch axis is part of an event, and may come back added up."""
        inputs = with_vector_events(inputs)
        forms = list(inputs.values())
        if self.scores_q:
            self._check_order(inputs)
        if self.closed_forms and any(isinstance(form, Independent | Product) for form in forms):
            terms, ndims = factors(inputs)
            return ProductBatch.of([self.lay_out(x, keywords, ndims > 0) for x in terms], ndims)
        # Bernoulli is both kinds. Its closed forms serve unless a kernel or a split is asked for.
        is_plain = keywords.implementation in (None, "xla") and keywords.axis_name is None
        if all(isinstance(x, Family) for x in forms) and (is_plain or not are_categorical(forms)):
            found = [closed_form(name, *forms) for name in self.closed_forms]
            if found and all(found):
                return FamilyBatch.of(tuple(filter(None, found)), inputs, keywords, summed)
        if are_categorical(forms):
            return CategoricalBatch.of(self.formulas, inputs, keywords)
        raise self._refusal(inputs)

    def _check_order(self, forms: Inputs) -> None:
        """Refuses logits as P and hard labels as Q: the loss would be `inf`, with no gradient."""
        (first, p), (second, q) = forms.items()
        if are_categorical([p, q]) and p.has_logits and q.is_hard:
            raise TypeError(
                f"{self.name} would score {first}'s logits under {second}'s hard labels, which is "
                "infinite. The labels must be P, which comes first; optax and torch take the "
                "logits first."
            )

    def _refusal(self, inputs: Inputs) -> TypeError:
        forms = list(inputs.values())
        categorical = [form for form in forms if isinstance(form, Categorical)]
        if any(not isinstance(form, Family) for form in categorical):
            remedy = "Give both as categorical forms, or both as one parametric form."
            if any(form.is_binary for form in categorical):
                remedy = "For yes-or-no targets or chances, wrap that side in divax.Bernoulli(...)."
            return cannot_compare(inputs, remedy)
        other = next(type(form).__name__ for form in forms if not isinstance(form, Categorical))
        if not self.closed_forms:
            remedy = "Estimate KL with divax.monte_carlo_kl."
            if len(forms) == 2 and closed_form("bhattacharyya_distance", *forms):
                remedy = "Use hellinger_distance, or estimate KL with divax.monte_carlo_kl."
            return TypeError(
                f"{self.name} does not take {other}, for which it has no closed form. {remedy}"
            )
        if len(forms) == 1:
            return TypeError(
                f"{self.name} has no closed form for {other}. divax.monte_carlo_entropy "
                "estimates the entropy from samples."
            )
        remedy = "divax.extend.register_kl adds a formula for it"
        if {"renyi_divergence", *FIXED_ORDERS} & set(self.closed_forms):
            remedy = "a family of your own gains this measure from a _renyi_divergence method"
        return cannot_compare(
            inputs,
            f"{self.name} has no closed form for them. divax.monte_carlo_kl estimates KL from "
            f"samples, and {remedy}.",
        )


def are_categorical(forms: Iterable[Form]) -> bool:
    """Whether they pair class by class. Yes-or-no events pair only with each other."""
    kinds = {form.is_binary if isinstance(form, Categorical) else None for form in forms}
    return kinds in ({True}, {False})
