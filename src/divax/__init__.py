"""Accurate, fast, differentiable divergences for JAX.

A measure takes distributions, and each distribution says what form it is in. P, the truth,
always comes first.
"""

from divax.distributions.categorical import Counts, Labels, Logits
from divax.distributions.linear import LinearLogits
from divax.distributions.parametric import Bernoulli, Beta, Dirichlet, MultivariateNormal, Normal
from divax.distributions.top_k import TopK
from divax.evaluation.comparison import Comparison, compare
from divax.evaluation.pairwise import pairwise
from divax.measures.estimators import estimate_entropy
from divax.measures.f_divergences import (
    chi_squared_divergence,
    hellinger_distance,
    total_variation,
)
from divax.measures.fisher import fisher_vector_product
from divax.measures.jensen_shannon import distillation_loss, js_distance, js_divergence
from divax.measures.renyi import renyi_divergence, renyi_entropy
from divax.measures.sampled import sampled_kl
from divax.measures.shannon import Decomposition, cross_entropy, decompose, entropy, kl_divergence
from divax.measures.signals import generalized_kl_divergence, itakura_saito_divergence
from divax.measures.tables import conditional_entropy, mutual_information
from divax.measures.users_f import f_divergence

__version__ = "0.1.0"

__all__ = [
    "Bernoulli",
    "Beta",
    "Comparison",
    "Counts",
    "Decomposition",
    "Dirichlet",
    "Labels",
    "LinearLogits",
    "Logits",
    "MultivariateNormal",
    "Normal",
    "TopK",
    "chi_squared_divergence",
    "compare",
    "conditional_entropy",
    "cross_entropy",
    "decompose",
    "distillation_loss",
    "entropy",
    "estimate_entropy",
    "f_divergence",
    "fisher_vector_product",
    "generalized_kl_divergence",
    "hellinger_distance",
    "itakura_saito_divergence",
    "js_distance",
    "js_divergence",
    "kl_divergence",
    "mutual_information",
    "pairwise",
    "renyi_divergence",
    "renyi_entropy",
    "sampled_kl",
    "total_variation",
]
