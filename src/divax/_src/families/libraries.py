"""The forms that the distributions of distrax, numpyro and TFP stand for.

A class is known by its module and its name, so none of those libraries is imported, and a subclass
is never taken for its base. A reader gives `None` if it meets a part that has no form.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from divax._src.categorical.logits import Logits
from divax._src.categorical.weights import Probabilities
from divax._src.core.form import Form
from divax._src.families.adapters import adapted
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
from divax._src.families.product import Independent
from divax._src.families.tanh_normal import TanhNormal
from divax._src.families.uniform import Uniform
from divax._src.families.von_mises import VonMises

Reader = Callable[[Any], Form | None]


def _with(form: Callable[..., Form], *attributes: str) -> Reader:
    """The reader that passes these attributes to a form."""
    return lambda d: form(*(getattr(d, name) for name in attributes))


def _wrapping(reader: Callable[..., Form | None], *attributes: str) -> Reader:
    """The reader that calls `reader(d, *forms)` with the forms of the distributions inside."""

    def read(d: Any) -> Form | None:
        forms = [adapted(getattr(d, name)) for name in attributes]
        return reader(d, *forms) if all(isinstance(form, Form) for form in forms) else None

    return read


def _independent(d: Any, form: Form) -> Form:
    """`form`, with as many batch axes left as `d` has."""
    ndims = len(form.batch_shape) - len(d.batch_shape)
    return Independent(form, ndims) if ndims else form


def _expanded(d: Any, form: Form) -> Form:
    return form.broadcast_to(tuple(d.batch_shape))


def _repeated(d: Any, form: Any) -> Form:
    """TFP's `Sample` puts new axes between the batch and the event."""
    new = tuple(d.event_shape)[: len(d.event_shape) - len(d.distribution.event_shape)]
    form = form.map_rows(lambda name, x, rank: jnp.expand_dims(x, range(rank, rank + len(new))))
    return Independent(form.broadcast_to((*d.batch_shape, *new)), len(new))


_IMAGES_OF_NORMAL = {
    "distrax._src.bijectors.tanh.Tanh": TanhNormal,
    "numpyro.distributions.transforms.ExpTransform": LogNormal,
    "tensorflow_probability.substrates.jax.bijectors.exp.Exp": LogNormal,
    "tensorflow_probability.substrates.jax.bijectors.tanh.Tanh": TanhNormal,
}


def _transformed(d: Any, form: Form) -> Form | None:
    def class_of(x: Any) -> str:
        return f"{type(x).__module__}.{type(x).__qualname__}"

    first, *others = d.transforms if hasattr(d, "transforms") else [d.bijector]
    if class_of(first) == "distrax._src.bijectors.block.Block":
        first = first.bijector
    image = _IMAGES_OF_NORMAL.get(class_of(first))
    normal = form.form if isinstance(form, Independent) else form
    if others or image is None or type(normal) is not Normal:
        return None
    return _independent(d, image(**normal.parameters))


def _mixture(d: Any, weights: Form, components: Form) -> Form:
    return Mixture(weights, components)


# Each library works out the parameter that it was not given, which loses digits and, at a
# probability of 0, the gradient. So the given one is read.
def _categorical(logits: str) -> Reader:
    return lambda d: Probabilities(d.probs) if getattr(d, logits) is None else Logits(d.logits)


def _bernoulli(logits: str) -> Reader:
    return lambda d: (
        Bernoulli(d.probs) if getattr(d, logits) is None else Bernoulli(logits=d.logits)
    )


def _tfp_rate(d: Any) -> Array:
    return jnp.exp(d.log_rate) if d.rate is None else d.rate


def _triangular(loc: Array, factor: Array) -> Form:
    """The diagonal may be negative in distrax and TFP. Negating its column keeps LLᵀ."""
    signs = jnp.sign(jnp.diagonal(factor, axis1=-2, axis2=-1))
    return MultivariateNormal(loc, scale_tril=factor * signs[..., None, :])


def _by_covariance(d: Any) -> Form:
    return MultivariateNormal(d.mean(), covariance=d.covariance())


def _numpyro_gaussian(d: Any) -> Form:
    return MultivariateNormal(
        d.mean, scale_tril=d.scale_tril
    )  # Its `loc` may be one number for all axes.


_COMMON: dict[str, Reader] = {
    "Dirichlet": _with(Dirichlet, "concentration"),
    "Gamma": _with(Gamma, "concentration", "rate"),
    "Gumbel": _with(Gumbel, "loc", "scale"),
    "Laplace": _with(Laplace, "loc", "scale"),
    "Normal": _with(Normal, "loc", "scale"),
    "Uniform": _with(Uniform, "low", "high"),
    "VonMises": _with(VonMises, "loc", "concentration"),
}
_DISTRAX: dict[str, Reader] = {
    **_COMMON,
    **dict.fromkeys(
        ("Categorical", "EpsilonGreedy", "Greedy", "OneHotCategorical", "Softmax"),
        _categorical("_logits"),
    ),
    "Bernoulli": _bernoulli("_logits"),
    "Beta": _with(Beta, "alpha", "beta"),
    "Independent": _wrapping(_independent, "distribution"),
    "LogStddevNormal": lambda d: Normal(d.loc, log_scale=d.log_scale),
    "MixtureSameFamily": _wrapping(_mixture, "mixture_distribution", "components_distribution"),
    "MultivariateNormalDiag": lambda d: Independent(Normal(d.loc, abs(d.scale_diag))),
    "MultivariateNormalDiagPlusLowRank": _by_covariance,
    "MultivariateNormalFullCovariance": _by_covariance,
    "MultivariateNormalTri": lambda d: (
        _triangular(d.loc, d.scale_tri) if d.is_lower else _by_covariance(d)
    ),
    "Transformed": _wrapping(_transformed, "distribution"),
}
_NUMPYRO: dict[str, Reader] = {
    **_COMMON,
    "BernoulliLogits": lambda d: Bernoulli(logits=d.logits),
    "BernoulliProbs": _with(Bernoulli, "probs"),
    "Beta": _with(Beta, "concentration1", "concentration0"),
    "CategoricalLogits": _with(Logits, "logits"),
    "CategoricalProbs": _with(Probabilities, "probs"),
    "ExpandedDistribution": _wrapping(_expanded, "base_dist"),
    "Exponential": _with(Exponential, "rate"),
    "Independent": _wrapping(_independent, "base_dist"),
    "LogNormal": _with(LogNormal, "loc", "scale"),
    "LowRankMultivariateNormal": _numpyro_gaussian,
    "MixtureSameFamily": _wrapping(_mixture, "mixing_distribution", "component_distribution"),
    "MultivariateNormal": _numpyro_gaussian,
    "Poisson": _with(Poisson, "rate"),
    "TransformedDistribution": _wrapping(_transformed, "base_dist"),
}
_TFP: dict[str, Reader] = {
    **_COMMON,
    "BatchBroadcast": _wrapping(_expanded, "distribution"),
    "Bernoulli": _bernoulli("logits"),
    "Beta": _with(Beta, "concentration1", "concentration0"),
    "Categorical": _categorical("logits"),
    "Exponential": _with(Exponential, "rate"),
    "Gamma": lambda d: Gamma(d.concentration, _tfp_rate(d)),
    "Independent": _wrapping(_independent, "distribution"),
    "LogNormal": _with(LogNormal, "loc", "scale"),
    "MixtureSameFamily": _wrapping(_mixture, "mixture_distribution", "components_distribution"),
    "MultivariateNormalDiag": lambda d: Independent(Normal(d.mean(), d.stddev())),
    "MultivariateNormalFullCovariance": lambda d: _triangular(d.mean(), d.scale.to_dense()),
    "MultivariateNormalTriL": lambda d: _triangular(d.mean(), d.scale.to_dense()),
    "OneHotCategorical": _categorical("logits"),
    "Poisson": lambda d: Poisson(_tfp_rate(d)),
    "Sample": _wrapping(_repeated, "distribution"),
    "TransformedDistribution": _wrapping(_transformed, "distribution"),
}
_LIBRARIES: Mapping[str, Mapping[str, Reader]] = {
    "distrax._src.distributions": _DISTRAX,
    "numpyro.distributions": _NUMPYRO,
    "tensorflow_probability.substrates.jax.distributions": _TFP,
}


def library_form(distribution: Any) -> Form | None:
    """The form that stands for one of those libraries' objects, if there is one."""
    kind = type(distribution)
    if kind.__module__ == "distrax._src.distributions.distribution_from_tfp":
        kind = kind.__bases__[-1]  # distrax's stand-in for a TFP object, which changes nothing.
    readers = _LIBRARIES.get(kind.__module__.rpartition(".")[0], {})
    # TFP builds a twin class, such as _Independent, around parts that it cannot flatten.
    reader = readers.get(kind.__qualname__.removeprefix("_"))
    return None if reader is None else reader(distribution)
