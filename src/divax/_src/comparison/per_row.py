"""Everything that a comparison keeps for each row, from one read of that row."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from divax._src.adapters.registry import as_forms
from divax._src.categorical.labels import Labels
from divax._src.categorical.logits import Logits
from divax._src.categorical.measurement import Formula
from divax._src.categorical.pairing import paired
from divax._src.categorical.ranking import Ranking, log_prob
from divax._src.categorical.side import Side
from divax._src.categorical.top_k.form import TopK
from divax._src.categorical.top_k.slots import find_slots
from divax._src.comparison.blank_rows import blank_rows, evenness
from divax._src.comparison.divergences import DIVERGENCES
from divax._src.comparison.rounding import Grid, earlier_rounding, rounding_kl
from divax._src.core.class_axis import ClassAxis
from divax._src.core.keywords import Axis, Keywords
from divax._src.core.layout import Layout, fit_to_rows
from divax._src.core.problems import Problem, advice, raise_first
from divax._src.core.reduction import kept_by_all
from divax._src.measures.definition import DistributionMeasure

Grids = tuple[Grid | None, Grid | None]
_LOGARITHMIC = {*DIVERGENCES, "rounding_kl"} - {"total_variation"}


class _Kernel:
    """Named formulas that read the data once between them."""

    def __init__(self, formulas: Mapping[str, Formula]) -> None:
        everything = tuple(name for formula in formulas.values() for name in formula.parameters)

        def given_everything(formula: Formula) -> Formula:
            """A measure passes the same parameters to all its formulas."""
            return Formula(
                lambda view, **given: formula.function(view, *map(given.get, formula.parameters)),
                parameters=everything,
            )

        self.names = tuple(formulas)
        self.measure = DistributionMeasure(
            "compare", tuple(map(given_everything, formulas.values()))
        )

    def __call__(
        self, forms: Mapping[str, Any], axis: int, keep: Array, **parameters: Array
    ) -> dict[str, Array]:
        values = self.measure(as_forms(**forms), Keywords(axis, mask=keep), **parameters)
        return dict(zip(self.names, values, strict=True))


def _top_class(side: Side) -> Array:
    return Ranking.of(side).top_class()


@functools.cache
def _of_all_classes(p_grid: Grid | None, q_grid: Grid | None) -> _Kernel:
    """Every quantity, for two sides that are given class by class."""
    labelled = functools.partial(Formula, parameters=("label",))
    formulas = DIVERGENCES | {
        "top_class_p": Formula(lambda pair: _top_class(pair.p)),
        "top_class_q": Formula(lambda pair: _top_class(pair.q)),
        "rank": Formula(lambda pair: Ranking.of(pair.q).rank(_top_class(pair.p))),
        "label_log_prob_p": labelled(lambda pair, label: log_prob(pair.p, label)),
        "label_log_prob_q": labelled(lambda pair, label: log_prob(pair.q, label)),
        "evenness_p": Formula(lambda pair: evenness(pair.p)),
        "evenness_q": Formula(lambda pair: evenness(pair.q)),
    }
    if p_grid is not None and q_grid is not None:
        formulas["rounding_p"] = Formula(lambda pair: rounding_kl(pair.p, p_grid))
        formulas["rounding_q"] = Formula(lambda pair: rounding_kl(pair.q, q_grid))
    return _Kernel(formulas)


# Beside a TopK, a pair has only the listed classes and a bucket. The rest comes from each side.
_OF_BUCKETS = _Kernel(DIVERGENCES)
_OF_ONE_SIDE = _Kernel(
    {
        "top_class": Formula(_top_class),
        "rank": Formula(lambda side, rival: Ranking.of(side).rank(rival), parameters=("rival",)),
        "label_log_prob": Formula(log_prob, parameters=("label",)),
        "evenness": Formula(evenness),
    }
)
_OF_FIRST_LIST = _Kernel({"entropy": DIVERGENCES["entropy_p"]})


def _of_list(form: TopK, layout: Layout, keep: Array, rival: Array) -> dict[str, Array]:
    """What a TopK tells by itself. It may not list the label, and so gives no perplexity."""
    slots = form.rows(layout).slots(layout.dtype)
    scores = jnp.where(slots.indices < 0, -jnp.inf, slots.log_probs)
    ranking = Ranking(scores, slots.indices, ClassAxis(scores.shape[-1]))
    rival = rival[..., None]
    listed = jnp.any(slots.indices == rival.astype(jnp.int32), axis=-1, keepdims=True)
    results = {
        "top_class": ranking.top_class(),
        "rank": jnp.where(listed, ranking.rank(rival), jnp.inf),
        "covered_mass": jnp.minimum(slots.mass, 1),
    }
    return {name: jnp.where(keep.astype(bool), x[..., 0], 0) for name, x in results.items()}


def _beside_top_k(
    forms: Mapping[str, Any], layout: Layout, keep: Array, label: Array
) -> dict[str, Array]:
    rows = _OF_BUCKETS(forms, -1, keep)
    rival = jnp.zeros(layout.batch, layout.dtype)
    for side, form in forms.items():
        if isinstance(form, TopK):
            own = _of_list(form, layout, keep, rival)
        else:
            # One distribution may stand against many lists, each with its own label.
            spread = form.broadcast_to(layout.batch)
            own = _OF_ONE_SIDE({side: spread}, -1, keep, label=label, rival=rival)
        rival = own["top_class"]
        rows["rank"] = own.pop("rank")
        rows |= {f"{name}_{side}": x for name, x in own.items()}
    p, q = forms.values()
    if isinstance(p, TopK) and isinstance(q, TopK):
        # Beside P, Q is filled in at P's classes. Its own entropy is that of its own list.
        rows["entropy_q"] = _OF_FIRST_LIST({"q": q, "p": p}, -1, keep)["entropy"]
        listed = (x.rows(layout).slots(layout.dtype).indices for x in (p, q))
        rows["lists_disjoint"] = keep.astype(bool) & ~find_slots(*listed)[0].any(-1)
    return rows


def measure_rows(
    p: Any,
    q: Any,
    labels: Labels | None,
    mask: Array | None,
    axis: Axis,
    base: float | None,
    grids: Grids,
) -> dict[str, Array]:
    """The arrays of `Comparison.rows`, in the shape of the batch. `grids` are P's and Q's.

    Like a measure, it raises for an invalid row; or under `jit` gives that row a KL of NaN.
    """
    forms, layout = paired({"p": p, "q": q}, Keywords(axis))
    if layout.real_classes == 1:
        cause = "The rows have one class, on which any two models agree."
        remedy = "For a binary classifier, pass divax.Bernoulli(logits=...) or (probs=...)."
        raise ValueError(advice(cause, Bernoulli=remedy))
    keep = jnp.ones((), bool) if mask is None else jnp.asarray(mask)
    keep = jnp.broadcast_to(fit_to_rows(keep, "mask", layout.batch), layout.batch)
    if (not_ignored := kept_by_all(*(x.kept(layout) for x in forms.values()))) is not None:
        keep *= not_ignored[..., 0].astype(keep.dtype)
    label = jnp.zeros((), jnp.int32)
    problems = []
    if labels is not None:
        # A formula's parameters are floats, which number only so many classes exactly.
        if layout.classes > 2 ** (jnp.finfo(layout.dtype).nmant + 1):
            raise ValueError("Labels over more than 2**24 classes need float64. Leave them out.")
        label = jnp.asarray(fit_to_rows(labels.y, "labels", layout.batch)).astype(jnp.int32)
        if (labelled := labels.kept(layout)) is not None:
            keep *= labelled[..., 0].astype(keep.dtype)
        problems = [
            Problem(rows & keep.astype(bool)[..., None], text)
            # Two lists may not say how many classes there are.
            for rows, text in (labels.problems("labels", layout) if layout.real_classes else ())
        ]
        raise_first(problems)

    # By default a GPU rounds the factors of a float32 product to 11 bits and a TPU to 8, which is
    # more than many models differ by.
    with jax.default_matmul_precision("highest"):
        if isinstance(p, TopK) or isinstance(q, TopK):
            rows = _beside_top_k(forms, layout, keep, label)
        else:
            class_axis = layout.axis - len(layout.batch) - 1
            rows = _of_all_classes(*grids)(forms, class_axis, keep, label=label)
    for problem in problems:
        rows["kl_divergence"] = jnp.where(problem.rows[..., 0], jnp.nan, rows["kl_divergence"])

    if "rounding_p" in rows:
        of_p, of_q = (rows.pop(f"rounding_{x}") * _rounding_factor(forms[x], layout) for x in "pq")
        rows["rounding_kl"] = of_p + of_q
    if base is not None:
        rows |= {name: x / math.log(base) for name, x in rows.items() if name in _LOGARITHMIC}
    rows["kept"] = kept = keep.astype(bool)
    found = {side: rows.pop(f"evenness_{side}", None) for side in forms}
    rows |= {name: kept & x for name, x in blank_rows(forms, found, layout).items()}
    rows["tops_agree"] = kept & (rows["top_class_p"] == rows["top_class_q"])
    rows["top_5_agree"] = kept & (rows.pop("rank") < 5)
    for name in ("top_class_p", "top_class_q"):
        rows[name] = jnp.nan_to_num(rows[name], nan=-1).astype(jnp.int32)
    rows["label"] = jnp.where(kept, label, 0)
    return {name: x for name, x in rows.items() if labels is not None or "label" not in name}


compiled_measure_rows = jax.jit(measure_rows, static_argnames=("axis", "base", "grids"))


def _rounding_factor(form: Any, layout: Layout) -> Array | float:
    if isinstance(form, Logits) and form.x.dtype == jnp.float32:
        return earlier_rounding(form.rows(layout).values).astype(layout.dtype)
    return 1.0
