"""KL estimated from the log-probabilities of samples, as in RL from human feedback."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import jax.numpy as jnp
from jax import Array, lax

from divax.distributions.form import Numbers, real_array
from divax.distributions.parametric import Parametric
from divax.distributions.problems import Problem
from divax.kernels.class_axis import AxisName
from divax.kernels.poison import poison
from divax.kernels.series import exp_remainder, finite_exp, with_value
from divax.measures.definition import Measure, Options, Reduction
from divax.measures.evaluate import evaluate


@dataclass(frozen=True, eq=False)
class _Samples(Parametric):
    log_prob: Any
    event_ranks: ClassVar = {"log_prob": 0}

    def __post_init__(self) -> None:
        self._convert("log_prob")

    def invalid(self, name: str) -> Iterator[Problem]:
        yield Problem(self.log_prob == jnp.inf, f"{name} has +inf, which is no log-probability.")
        if name == "log_sampler":
            yield Problem(
                self.log_prob == -jnp.inf, f"{name} gives a sample that it drew no chance."
            )


def _estimate(estimator: str, p: _Samples, q: _Samples, *rest: Any) -> list[Array]:
    *sampler, clip = rest
    in_p, in_q = p.log_prob != -jnp.inf, q.log_prob != -jnp.inf
    log_p, log_q = jnp.where(in_p, p.log_prob, 0), jnp.where(in_q, q.log_prob, 0)
    log_sampler = lax.stop_gradient(sampler[0].log_prob if sampler else log_p)
    # On-policy this weight is 1, and its gradient is the score that fixed samples lack.
    weight = jnp.where(in_p, finite_exp(log_p - log_sampler), 0)
    q_weight = jnp.where(in_q & (in_p | bool(sampler)), finite_exp(log_q - log_sampler), 0)
    d = jnp.where(in_p & in_q, log_q - log_p, 0)

    # Each surrogate's expectation is KL, up to a constant, whatever P and Q are. So all its
    # derivatives are unbiased. k3's is spelled so that e^d is never formed and then cancelled.
    near = in_p & in_q & (abs(d) < 1)
    small = jnp.where(near, d, 0)
    k3 = jnp.where(
        near, weight * small * small * exp_remainder(small, 1), q_weight - weight - weight * d
    )
    surrogate = -weight * d - weight if estimator == "k1" else k3
    overflows = (log_q - log_sampler > jnp.log(jnp.finfo(d.dtype).max)) & (q_weight > 0)
    values = {"k1": -weight * d, "k2": weight * d * d / 2, "k3": jnp.where(overflows, jnp.inf, k3)}
    value = jnp.where(in_p & ~in_q, jnp.inf, values[estimator])
    capped = jnp.where(abs(value) > clip, jnp.copysign(clip, value), with_value(value, surrogate))
    return [poison(capped, ~jnp.isnan(log_p + log_q + log_sampler))]


_ESTIMATORS = {
    name: Measure(
        "sampled_kl",
        closed_forms={_Samples: functools.partial(_estimate, name)},
        problems=lambda clip: [Problem(~(clip > 0), "clip must be positive, or None.")],
    )
    for name in ("k1", "k2", "k3")
}


def sampled_kl(
    log_p: Numbers,
    log_q: Numbers,
    estimator: Literal["k1", "k2", "k3"] = "k3",
    log_sampler: Numbers | None = None,
    clip: Numbers | None = None,
    *,
    mask: Numbers | None = None,
    reduction: Reduction = "none",
    base: Numbers | None = None,
    batch_axis_name: AxisName = None,
) -> Array:
    """An estimate of KL(P‖Q) from each sample of P: per token, not per sequence.

    With d = log q - log p, k1 is -d, k2 is d²/2 and k3 is e^d - 1 - d. k2's value is biased.
    The gradient is unbiased for KL(P‖Q) with all three, because it includes the change in what
    P would sample. If P has removed classes that Q has not, as top-k sampling does, only k1
    stays unbiased in its value and in Q.

    Args:
        log_p: Each sample's log-probability under P, the policy. Any shape.
        log_q: The same under Q, the reference.
        estimator: `"k1"`, `"k2"` or `"k3"`.
        log_sampler: The same under the distribution that drew the samples, if that was not P.
            Each estimate is then weighted by p / sampler. It is not differentiated.
        clip: A cap, in nats, on each estimate's magnitude. A capped sample has gradient 0.
        mask: As in `kl_divergence`.
        reduction: As in `kl_divergence`.
        base: As in `kl_divergence`.
        batch_axis_name: As in `kl_divergence`.

    Returns:
        One estimate a sample, or a scalar if reduced.

    Examples:
        >>> print(f"{dx.sampled_kl(-1.0, -1.0009765625):.4e}")
        4.7668e-07
    """
    if estimator not in _ESTIMATORS:
        raise ValueError(f"estimator={estimator!r} is unknown. Use one of {list(_ESTIMATORS)}.")
    given = {"log_p": log_p, "log_q": log_q, "log_sampler": log_sampler}
    arrays = {name: real_array(x, name) for name, x in given.items() if x is not None}
    if len({x.ndim for x in arrays.values() if x.ndim}) > 1:
        shapes = ", ".join(f"{name} {x.shape}" for name, x in arrays.items())
        raise ValueError(f"Each array needs one entry a sample, but the shapes are {shapes}.")
    forms = {name: _Samples(x) for name, x in arrays.items()}
    settings = {"mask": mask, "base": base, "clip": jnp.inf if clip is None else clip}
    options = Options(reduction=reduction, batch_axis_name=batch_axis_name)
    return evaluate(_ESTIMATORS[estimator], forms, options, **settings)[0]
