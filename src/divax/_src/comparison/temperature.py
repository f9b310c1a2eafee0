"""Brings logits to the temperature of a `TopK`, whose own cannot be changed."""

from collections.abc import Sequence

import numpy as np
from jax import Array

from divax._src.categorical.base import Categorical
from divax._src.categorical.linear import LinearLogits
from divax._src.categorical.logits import Logits
from divax._src.categorical.top_k.form import TopK
from divax._src.core.problems import advice


def at_one_temperature(forms: Sequence[Categorical], names: Sequence[str]) -> list[Categorical]:
    """P and Q at one temperature. Raises if that would overrule one that a form was given."""
    forms = list(forms)
    for here, there in ((0, 1), (1, 0)):
        top_k = forms[here]
        other = forms[there]
        if not isinstance(top_k, TopK):
            continue
        recorded = _temperature(top_k)
        own = _temperature(other)
        if (recorded == 1).all() or np.allclose(recorded, own):
            continue
        if not isinstance(other, Logits | LinearLogits) or (own != 1).any():
            cause = (
                f"{names[here]} is at temperature {_as_text(recorded)}, and {names[there]} at "
                f"{_as_text(own)}. Make both at the same temperature."
            )
            raise ValueError(advice(cause, temperature="Or give one as Logits, without its own."))
        forms[there] = other.with_option("temperature", recorded)
    return forms


def without_tempered_perplexity(
    results: dict[str, Array], given: Sequence[Categorical], tempered: Sequence[Categorical]
) -> dict[str, Array]:
    """Drops the labels' log-probabilities of a side whose temperature was changed.

    They would give a perplexity that is not the model's.
    """
    dropped = [
        f"label_log_prob_{side}"
        for side, before, after in zip("pq", given, tempered, strict=True)
        if after is not before
    ]
    return {name: x for name, x in results.items() if name not in dropped}


def _temperature(form: Categorical) -> np.ndarray:
    """A scalar, or one number a row."""
    if not isinstance(form, TopK | Logits | LinearLogits):
        return np.ones(())
    temperature = np.asarray(form.temperature)
    return temperature[..., 0] if "temperature" in form.options_with_class_axis() else temperature


def _as_text(temperature: np.ndarray) -> str:
    least = float(temperature.min())
    most = float(temperature.max())
    return f"{least:g}" if least == most else f"{least:g} to {most:g}"
