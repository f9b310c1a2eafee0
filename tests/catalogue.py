"""Every categorical measure, as a function of P and Q."""

import divax as dx

MEASURES = {
    "entropy": lambda p, q, **keywords: dx.entropy(p, **keywords),
    "cross_entropy": dx.cross_entropy,
    "kl_divergence": dx.kl_divergence,
}
