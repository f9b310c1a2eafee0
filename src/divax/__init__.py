"""Accurate, fast, differentiable divergences for JAX.

A measure takes distributions, and each distribution says what form it is in. P, the truth,
always comes first.
"""

from divax._src.blockwise.loss import blockwise
from divax._src.categorical.labels import Labels
from divax._src.categorical.linear import LinearLogits
from divax._src.categorical.logits import Logits
from divax._src.categorical.top_k.form import TopK
from divax._src.categorical.weights import Counts
from divax._src.comparison.summary import Comparison, compare
from divax._src.core.debugging import explain_nans
from divax._src.core.form import Form
from divax._src.estimators.from_counts import estimate_entropy
from divax._src.estimators.from_log_probs import sampled_kl
from divax._src.estimators.from_neighbors import (
    knn_entropy,
    knn_kl_divergence,
    knn_mutual_information,
)
from divax._src.estimators.monte_carlo import Estimate, monte_carlo_entropy, monte_carlo_kl
from divax._src.families.bernoulli import Bernoulli
from divax._src.families.beta import Beta
from divax._src.families.dirichlet import Dirichlet
from divax._src.families.exponential import Exponential
from divax._src.families.gamma import Gamma
from divax._src.families.gumbel import Gumbel
from divax._src.families.laplace import Laplace
from divax._src.families.log_normal import LogNormal
from divax._src.families.mixture import Mixture
from divax._src.families.multivariate_normal import MultivariateNormal
from divax._src.families.normal import Normal
from divax._src.families.poisson import Poisson
from divax._src.families.product import Independent, Product
from divax._src.families.tanh_normal import TanhNormal
from divax._src.families.uniform import Uniform
from divax._src.families.von_mises import VonMises
from divax._src.libraries import forms as _forms  # noqa: F401  It registers its adapter.
from divax._src.measures.chi_squared import chi_squared_divergence
from divax._src.measures.cross_entropy import cross_entropy
from divax._src.measures.decompose import Decomposition, decompose
from divax._src.measures.distillation import distillation_loss
from divax._src.measures.entropy import entropy
from divax._src.measures.f_divergence import f_divergence
from divax._src.measures.fisher import fisher_vector_product
from divax._src.measures.hellinger import bhattacharyya_distance, hellinger_distance
from divax._src.measures.jeffreys import jeffreys_divergence
from divax._src.measures.jensen_shannon import js_distance, js_divergence
from divax._src.measures.joint_tables import conditional_entropy, mutual_information
from divax._src.measures.kl import kl_divergence
from divax._src.measures.renyi import renyi_divergence, renyi_entropy
from divax._src.measures.signals import generalized_kl_divergence, itakura_saito_divergence
from divax._src.measures.token_statistics import TokenStatistics, token_statistics
from divax._src.measures.total_variation import total_variation
from divax._src.pairwise.routes import pairwise

__version__ = "0.1.0"

__all__ = [
    "Bernoulli",
    "Beta",
    "Comparison",
    "Counts",
    "Decomposition",
    "Dirichlet",
    "Estimate",
    "Exponential",
    "Form",
    "Gamma",
    "Gumbel",
    "Independent",
    "Labels",
    "Laplace",
    "LinearLogits",
    "LogNormal",
    "Logits",
    "Mixture",
    "MultivariateNormal",
    "Normal",
    "Poisson",
    "Product",
    "TanhNormal",
    "TokenStatistics",
    "TopK",
    "Uniform",
    "VonMises",
    "bhattacharyya_distance",
    "blockwise",
    "chi_squared_divergence",
    "compare",
    "conditional_entropy",
    "cross_entropy",
    "decompose",
    "distillation_loss",
    "entropy",
    "estimate_entropy",
    "explain_nans",
    "f_divergence",
    "fisher_vector_product",
    "generalized_kl_divergence",
    "hellinger_distance",
    "itakura_saito_divergence",
    "jeffreys_divergence",
    "js_distance",
    "js_divergence",
    "kl_divergence",
    "knn_entropy",
    "knn_kl_divergence",
    "knn_mutual_information",
    "monte_carlo_entropy",
    "monte_carlo_kl",
    "mutual_information",
    "pairwise",
    "renyi_divergence",
    "renyi_entropy",
    "sampled_kl",
    "token_statistics",
    "total_variation",
]
