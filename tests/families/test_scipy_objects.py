"""SciPy's frozen distributions, against their own methods."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import divax as dx
from divax._src.adapters.registry import as_form

LOWER = np.array([[1.0, 0.0], [0.5, 2.0]])
FROZEN = [
    stats.norm([0, 1], scale=[[1], [2]]),
    stats.laplace(1, 2),
    stats.gumbel_r(loc=1, scale=2),
    stats.uniform(1, 2),
    stats.vonmises(2, 0.5),
    stats.expon(0, 2),
    stats.gamma(a=3, scale=2),
    stats.chi2(3, 0, 2),
    stats.lognorm(0.5, scale=2),
    stats.beta(2, b=3),
    stats.poisson(3, loc=[0, 0]),
    stats.bernoulli(0.25),
    stats.dirichlet([1, 2, 3]),
    stats.multivariate_normal([1, 2], LOWER @ LOWER.T),
    stats.multivariate_normal([1, 2], stats.Covariance.from_cholesky(LOWER)),
]


@pytest.mark.slow
@pytest.mark.parametrize("frozen", FROZEN)
def test_the_form_has_the_objects_density(frozen):
    x = frozen.rvs(random_state=0)
    x = x[0] if hasattr(frozen, "alpha") else x
    expected = frozen.logpmf(x) if hasattr(frozen, "logpmf") else frozen.logpdf(x)
    assert_allclose(as_form(frozen, "p").log_prob(x), expected, rtol=1e-5)


def test_they_pair_with_forms_and_in_tuples():
    p = (stats.norm(0, 1), stats.Normal(mu=0, sigma=1))
    kl = dx.kl_divergence(p, (stats.norm(1, 2), dx.Normal(1.0, 2.0)))
    assert_allclose(kl, 2 * (np.log(2) - 0.25), rtol=1e-6)


@pytest.mark.parametrize(
    "frozen",
    [stats.t(3), stats.gamma(2, 1), stats.beta(2, 2, 0, 3), stats.poisson(2, 1), stats.norm],
)
def test_any_other_is_refused(frozen):
    for call in (dx.entropy, lambda p: dx.monte_carlo_entropy(p, np.zeros(2, np.uint32), 2)):
        with pytest.raises(TypeError, match="SciPy does not run in JAX"):
            call(frozen)
