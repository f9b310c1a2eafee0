"""Every categorical measure, as a function of P and Q."""

import functools

import divax as dx
from tests import oracle


def _of_p(function):
    return lambda p, q, **keywords: function(p, **keywords)


def _both(name, **parameters):
    return tuple(functools.partial(getattr(module, name), **parameters) for module in (dx, oracle))


# Ours, and the oracle's. The parameters are exact in float32.
FAMILY = {
    "js_divergence": _both("js_divergence", weight=0.125),
    "js_distance": _both("js_distance"),
    "hellinger_distance": _both("hellinger_distance"),
    "total_variation": _both("total_variation"),
    "chi_squared_divergence": _both("chi_squared_divergence"),
    "renyi_divergence": _both("renyi_divergence", alpha=0.75),
    "renyi_entropy": tuple(map(_of_p, _both("renyi_entropy", alpha=2.5))),
}
MEASURES = {name: ours for name, (ours, _) in FAMILY.items()} | {
    "entropy": _of_p(dx.entropy),
    "cross_entropy": dx.cross_entropy,
    "kl_divergence": dx.kl_divergence,
    "distillation_loss": functools.partial(dx.distillation_loss, temperature=2.0, reverse=0.3),
    "f_divergence": functools.partial(
        dx.f_divergence, lambda r: (r - 1) ** 2 / (r + 1), at_zero=1, slope_at_infinity=1
    ),
}
