"""Accurate, fast, differentiable divergences for JAX.

A measure takes distributions, and each distribution says what form it is in. P, the truth,
always comes first.
"""

from divax.distributions.categorical import Counts, Labels, Logits
from divax.measures.shannon import Decomposition, cross_entropy, decompose, entropy, kl_divergence

__version__ = "0.1.0"

__all__ = [
    "Counts",
    "Decomposition",
    "Labels",
    "Logits",
    "cross_entropy",
    "decompose",
    "entropy",
    "kl_divergence",
]
