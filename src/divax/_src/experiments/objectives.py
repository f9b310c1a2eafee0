"""Runs several objectives from one start, and judges the outcome from the numbers."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from divax._src.adapters.registry import Distribution, as_form
from divax._src.categorical.base import Categorical, Dense
from divax._src.categorical.logits import Logits
from divax._src.core.form import Form
from divax._src.experiments.fitting import Fit, default_tolerance, fit_each
from divax._src.experiments.geometry import Model, log_probs
from divax._src.experiments.optimizers import Optimizer
from divax._src.experiments.task import Objective
from divax._src.measures.chi_squared import chi_squared_divergence
from divax._src.measures.cross_entropy import cross_entropy
from divax._src.measures.hellinger import hellinger_distance
from divax._src.measures.jensen_shannon import js_divergence
from divax._src.measures.kl import kl_divergence
from divax._src.measures.total_variation import total_variation

Objectives = Mapping[str, Objective | str] | Iterable[Objective | str]


def reverse_kl(p: Distribution, q: Distribution) -> Array:
    """KL(Q‖P)."""
    return kl_divergence(q, p)


NAMED: dict[str, Objective] = {
    "ce": cross_entropy,
    "cross_entropy": cross_entropy,
    "kl": kl_divergence,
    "kl_divergence": kl_divergence,
    "reverse_kl": reverse_kl,
    "js": js_divergence,
    "hellinger": hellinger_distance,
    "chi_squared": chi_squared_divergence,
    "total_variation": total_variation,
}


def _textbook_terms(p: Distribution, q: Distribution) -> tuple[Array, Array]:
    """The probabilities of P, and the log-probabilities of Q where P has any, in plain JAX."""
    log_p, log_q = (log_probs(cast(Categorical, as_form(x, "x"))) for x in (p, q))
    with jax.numpy_rank_promotion("allow"):
        log_p, log_q = jnp.broadcast_arrays(log_p.astype(log_q.dtype), log_q)
    return jnp.exp(log_p), jnp.where(log_p == -jnp.inf, 0, log_q)


def textbook_cross_entropy(p: Distribution, q: Distribution) -> Array:
    """-Σ p log q, for JAX to differentiate."""
    probs, log_q = _textbook_terms(p, q)
    return -jnp.sum(probs * log_q, -1)


def textbook_kl(p: Distribution, q: Distribution) -> Array:
    """Σ p (log p - log q), for JAX to differentiate."""
    probs, log_q = _textbook_terms(p, q)
    return jnp.sum(probs * (jnp.log(jnp.where(probs > 0, probs, 1)) - log_q), -1)


class Check(NamedTuple):
    """A claim, the number that tests it, and the bound that the number must keep."""

    claim: str
    measured: float
    bound: float
    at_least: bool = False

    @property
    def holds(self) -> bool:
        """Whether the number keeps the bound. NaN never does."""
        return self.measured >= self.bound if self.at_least else self.measured <= self.bound


class ObjectiveComparison(NamedTuple):
    """Fits of one target under each objective, and the checks on them.

    Attributes:
        p: The target.
        fits: Each objective's `Fit`, by name.
        checks: What should hold of them. The first is that every run converged.
    """

    p: Distribution
    fits: dict[str, Fit]
    checks: tuple[Check, ...]

    @property
    def cross_entropy(self) -> Fit:
        """The fit of that name."""
        return self.fits["cross_entropy"]

    @property
    def kl_divergence(self) -> Fit:
        """The fit of that name."""
        return self.fits["kl_divergence"]

    @property
    def reverse_kl(self) -> Fit | None:
        """The fit of that name, if there is one."""
        return self.fits.get("reverse_kl")

    @property
    def converged(self) -> bool:
        """Whether every fit converged."""
        return self.checks[0].holds

    @property
    def passed(self) -> bool:
        """Whether every fit converged and every check holds."""
        return self.converged and all(check.holds for check in self.checks)


def largest(*arrays: Any) -> float:
    """The largest magnitude in these pytrees, or NaN if they have one."""
    return float(np.max([np.max(abs(np.asarray(x)), initial=0) for x in jax.tree.leaves(arrays)]))


def _distance(first: Fit, second: Fit) -> float:
    """The largest difference in a probability. For other forms KL, as their numbers have units."""
    is_form = isinstance(first.q, Form)
    return largest(kl_divergence(first.q, second.q) if is_form else np.subtract(first.q, second.q))


def by_name(objectives: Objectives) -> dict[str, Objective]:
    """Each objective's function, under the name that its fit will have."""
    if isinstance(objectives, str):
        objectives = objectives.replace(",", " ").split()
    if not isinstance(objectives, Mapping):
        pairs = [(x if isinstance(x, str) else getattr(x, "__name__", ""), x) for x in objectives]
        objectives = dict(pairs)
        if len(objectives) < len(pairs) or "" in objectives:
            raise ValueError("Each objective needs its own name. List each once, or give a dict.")
    unknown = [x for x in objectives.values() if not callable(x) and x not in NAMED]
    if unknown or not objectives:
        cause = f"No objective is named {unknown[0]!r}" if unknown else "No objective was given"
        raise ValueError(f"{cause}. Choose from {', '.join(NAMED)}.")
    return {name: x if callable(x) else NAMED[x] for name, x in objectives.items()}


def compare_objectives(
    p: Distribution,
    objectives: Objectives | None = None,
    *,
    init: Any = None,
    model: Model | None = None,
    optimizer: Optimizer | None = None,
    steps: int = 1000,
    tolerance: float | None = None,
    key: Array | None = None,
    keep_params: bool = False,
    progress: bool | None = None,
) -> ObjectiveComparison:
    """Fits Q to `p` under each objective, from one start. The keywords are those of `fit`.

    Every run must converge. If cross-entropy and KL are both among the objectives, they must reach
    one Q, with CE - KL = H(P) at every step, and a free Q must take KL to 0 and CE to H(P). As
    divax gives both one gradient, two more runs then differentiate the textbook formulas, if P and
    Q are given class by class; they must reach that Q too.

    `objectives` is a dict from names to objectives, or a list. Each is a function, or one of
    `"ce"`, `"kl"`, `"reverse_kl"`, `"js"`, `"hellinger"`, `"chi_squared"` and `"total_variation"`.
    By default they are `"cross_entropy"` and `"kl_divergence"`.

    Examples:
        >>> from divax.experiments import compare_objectives
        >>> runs = compare_objectives([0.6, 0.3, 0.1])
        >>> print(runs.passed, runs.fits["kl_divergence"].q)
        True [0.6 0.3 0.1]
    """
    named = by_name((cross_entropy, kl_divergence) if objectives is None else objectives)
    goals = list(named.values())
    has_both = cross_entropy in goals and kl_divergence in goals
    is_dense = has_both and isinstance(as_form(p, "p"), Dense)
    textbook = [textbook_cross_entropy, textbook_kl] if is_dense else []
    fits = fit_each(
        p, goals, init, model, optimizer, steps, tolerance, key, keep_params, progress, textbook
    )
    bound = default_tolerance(tolerance, key)
    own = dict(zip(named, fits, strict=False))
    runs = "both runs converge" if len(own) == 2 else "every run converges"
    checks = [Check(f"{runs} (distance left)", largest([x.remaining for x in own.values()]), bound)]
    if has_both:
        ce, kl = (fits[goals.index(goal)] for goal in (cross_entropy, kl_divergence))
        checks += _agreement(ce, kl, fits[len(own) :], 10 * bound, is_free=model is None)
    return ObjectiveComparison(p, own, tuple(checks))


def _agreement(ce: Fit, kl: Fit, textbook: list[Fit], bound: float, is_free: bool) -> list[Check]:
    by_ce, by_kl = jax.device_get((ce.history, kl.history))
    with np.errstate(invalid="ignore"):
        gaps = [
            (h.cross_entropy - h.kl_divergence - h.entropy) / np.maximum(abs(h.cross_entropy), 1)
            for h in (by_ce, by_kl)
        ]
    checks = [
        Check("both reach the same Q (largest difference)", _distance(ce, kl), bound),
        Check("CE - KL = H(P) at every step (largest gap)", largest(gaps), 1e-5),
    ]
    if is_free:
        excess = by_ce.cross_entropy[-1] - by_ce.entropy[-1]
        checks += [
            Check("CE falls to H(P) (final CE - H)", largest(excess), bound),
            Check("KL falls to 0 (final KL)", largest(by_kl.objective[-1]), bound),
        ]
    return checks + [
        Check(f"textbook {name} agrees (largest difference)", _distance(ours, theirs), bound)
        for name, ours, theirs in zip(("CE", "KL"), (ce, kl), textbook, strict=False)
    ]


GRID = np.linspace(-4, 4, 49, dtype=np.float32)
# The weight and the centre of each of the narrow family's two target bumps.
BUMPS = ((0.4, -1.7), (0.6, 1.5))
_NEAR_ONE_BUMP = np.array([1.0, -0.5])
_OVER_BOTH = np.array([0.0, 0.5])


def _final_value(result: Fit) -> float:
    return float(np.asarray(result.history.objective)[-1])


def _badness(check: Check) -> tuple[bool, float]:
    return not check.holds, check.measured


def _one_bump(params: Array) -> Logits:
    centre, log_width = params
    return Logits(-0.5 * ((jnp.asarray(GRID, params.dtype) - centre) * jnp.exp(-log_width)) ** 2)


def mass_on_smaller_bump(q: Distribution) -> float:
    """How much of a distribution on `GRID` lies nearer to the smaller bump. P has 0.4 there."""
    return float(np.asarray(q)[np.mean([at for _, at in BUMPS]) > GRID].sum())


def covers_both(q: Distribution) -> bool:
    """Whether a Q of the narrow family has a tenth of its mass near each bump."""
    return 0.1 < mass_on_smaller_bump(q) < 0.9


def behaviour(q: Distribution) -> str:
    """`covers_both`, in words."""
    return "covers both modes" if covers_both(q) else "seeks one mode"


def compare_on_narrow_family(
    objectives: Objectives | None = None, *, optimizer: Optimizer | None = None, steps: int = 1000
) -> ObjectiveComparison:
    """Fits one bump to two, which shows whether each objective covers the modes or seeks one.

    No Q in the family equals P, so agreement is not a given. By default the objectives are
    cross-entropy and KL, which must still find one optimum with KL above 0; and reverse KL, which
    must land elsewhere. Other `objectives`, given as to `compare_objectives`, may have a local
    optimum of each kind. So each starts both near one bump and over both, and keeps the better.
    """
    bumps = [weight * np.exp(-0.5 * ((GRID - at) / 0.5) ** 2) for weight, at in BUMPS]
    compare = functools.partial(
        compare_objectives,
        sum(bumps) / np.sum(bumps),
        model=_one_bump,
        optimizer=optimizer,
        steps=steps,
    )
    if objectives is not None:
        named = by_name(objectives)
        near, wide = (compare(named, init=start) for start in (_NEAR_ONE_BUMP, _OVER_BOTH))
        fits = {name: min(near.fits[name], wide.fits[name], key=_final_value) for name in named}
        worse = (max(pair, key=_badness) for pair in zip(near.checks, wide.checks, strict=True))
        return ObjectiveComparison(near.p, fits, tuple(worse))
    runs = compare((cross_entropy, kl_divergence, reverse_kl), init=_NEAR_ONE_BUMP)
    remaining = _final_value(runs.kl_divergence)
    apart = _distance(runs.kl_divergence, runs.fits["reverse_kl"])
    checks = (
        Check("KL stays above 0 (final KL)", remaining, 0.01, at_least=True),
        Check("reverse KL lands elsewhere (largest difference)", apart, 0.01, at_least=True),
    )
    return runs._replace(checks=runs.checks + checks)
