"""Each family as a textbook gives it, in mpmath. A row of parameters is a list of numbers.

test_quadrature.py holds these formulas to the integrals of the densities.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import mpmath
import numpy as np
from mpmath import besseli, cos, digamma, euler, exp, inf, log, loggamma, mpf, pi, sin, sqrt

import divax as dx


class Textbook(NamedTuple):
    """`kinds` has a letter for each parameter: "r" if it is real, and "+" if it is positive."""

    make: Callable
    kinds: str
    cross_entropy: Callable
    log_overlap: Callable | None  # log ∫ p^α q^(1-α)
    log_power: Callable | None  # log ∫ p^α
    own_kl: Callable | None = None

    def entropy(self, p, q=None):
        return self.cross_entropy(p, p)

    def kl(self, p, q):
        return self.own_kl(p, q) if self.own_kl else self.cross_entropy(p, q) - self.entropy(p)

    def renyi(self, p, q, alpha):
        if alpha == 1:
            return self.kl(p, q)
        overlap = self.log_overlap(p, q, mpf(alpha))
        return inf if abs(overlap) == inf else overlap / (mpf(alpha) - 1)

    def renyi_entropy(self, p, alpha):
        return self.entropy(p) if alpha == 1 else self.log_power(p, mpf(alpha)) / (1 - mpf(alpha))


def by_columns(family, *names):
    def make(x):
        return family(**{name: x[..., i] for i, name in enumerate(names)})

    return make


def exponential_family(log_normaliser, natural=list, flat=None):
    """`log_overlap` and `log_power`. `flat` has the natural parameters of the density 1."""

    def log_overlap(p, q, alpha):
        p, q = natural(p), natural(q)
        blend = [alpha * a + (1 - alpha) * b for a, b in zip(p, q, strict=True)]
        return log_normaliser(blend) - alpha * log_normaliser(p) - (1 - alpha) * log_normaliser(q)

    def log_power(p, alpha):
        blend = [alpha * a + (1 - alpha) * flat[min(i, 1)] for i, a in enumerate(natural(p))]
        return log_normaliser(blend) - alpha * log_normaliser(natural(p))

    return log_overlap, flat and log_power


def normal(p, q):
    return log(2 * pi * q[1] ** 2) / 2 + (p[1] ** 2 + (p[0] - q[0]) ** 2) / (2 * q[1] ** 2)


def normal_kl(p, q):
    return normal(p, q) - normal(p, p)


normal_overlap, normal_power = exponential_family(
    lambda x: x[0] ** 2 / (2 * x[1]) + log(2 * pi / x[1]) / 2 if x[1] > 0 else inf,
    lambda p: [p[0] / p[1] ** 2, 1 / p[1] ** 2],
    flat=(0, 0),
)


def normal_by(name, scale_of):
    def row(p):
        return [p[0], scale_of(p[1])]

    return Textbook(
        by_columns(dx.Normal, "loc", name),
        "rr",
        lambda p, q: normal(row(p), row(q)),
        lambda p, q, alpha: normal_overlap(row(p), row(q), alpha),
        lambda p, alpha: normal_power(row(p), alpha),
    )


def mean_log_tanh_slope(loc, scale):
    def integrand(u):
        return -2 * log(mpmath.cosh(u)) * mpmath.npdf(u, loc, scale)

    ends = [loc + k * scale for k in (-12, -4, 0, 4, 12)]
    return mpmath.quad(
        integrand, sorted({*ends, *(x for x in (-8, 0, 8) if ends[0] < x < ends[-1])})
    )


def log_beta(a):
    return sum(map(loggamma, a)) - loggamma(sum(a)) if min(a) > 0 else inf


def dirichlet(p, q):
    means = [digamma(a) - digamma(sum(p)) for a in p]
    return log_beta(q) - sum((b - 1) * mean for b, mean in zip(q, means, strict=True))


def log_gamma_normaliser(x):
    return loggamma(x[0]) - x[0] * log(x[1]) if min(x) > 0 else inf


def gamma(p, q):
    return log_gamma_normaliser(q) - (q[0] - 1) * (digamma(p[0]) - log(p[1])) + q[1] * p[0] / p[1]


def poisson(p, q):
    spread = 14 * sqrt(p[0]) + 30
    # A sum of so smooth a bell needs only a few terms for each standard deviation.
    step = int(sqrt(p[0]) / 3) if p[0] > 300 else 1
    counts = range(max(0, int(p[0] - spread)), int(p[0] + spread), step)
    logs = [[k * log(x[0]) - x[0] - loggamma(k + 1) for x in (p, q)] for k in counts]
    return -step * sum(exp(a) * b for a, b in logs)


def laplace(p, q):
    distance = abs(p[0] - q[0])
    return log(2 * q[1]) + (distance + p[1] * exp(-distance / p[1])) / q[1]


def laplace_overlap(p, q, alpha):
    a, c, d = alpha / p[1], (1 - alpha) / q[1], abs(p[0] - q[0])
    if a + c <= 0:
        return inf
    between = d * exp(-a * d) if a == c else (exp(-c * d) - exp(-a * d)) / (a - c)
    total = (exp(-a * d) + exp(-c * d)) / (a + c) + between
    return log(total) - alpha * log(2 * p[1]) - (1 - alpha) * log(2 * q[1])


def gumbel(p, q):
    z, r = (p[0] - q[0]) / q[1], p[1] / q[1]
    return log(q[1]) + z + euler * r + exp(loggamma(1 + r) - z)


def uniform(p, q):
    return log(q[1] - q[0]) if q[0] <= p[0] and p[1] <= q[1] else inf


def uniform_overlap(p, q, alpha):
    shared = min(p[1], q[1]) - max(p[0], q[0])
    if shared <= 0 or (alpha > 1 and uniform(p, q) == inf):
        return inf
    return log(shared) - alpha * log(p[1] - p[0]) - (1 - alpha) * log(q[1] - q[0])


def von_mises(p, q):
    resultant = besseli(1, p[1]) / besseli(0, p[1])
    return log(2 * pi * besseli(0, q[1])) - q[1] * resultant * cos(p[0] - q[0])


def bivariate_parts(x):
    factor = mpmath.matrix([[x[2], 0], [x[3], x[4]]])
    return mpmath.matrix([x[0], x[1]]), factor * factor.T


def bivariate(p, q):
    (mean, first), (other, second) = bivariate_parts(p), bivariate_parts(q)
    moments = second**-1 * (first + (mean - other) * (mean - other).T)
    return log(2 * pi * q[2] * q[4]) + (moments[0, 0] + moments[1, 1]) / 2


def bivariate_natural(x):
    mean, covariance = bivariate_parts(x)
    return [covariance**-1 * mean, covariance**-1]


def bivariate_normaliser(x):
    if x[1][0, 0] <= 0 or mpmath.det(x[1]) <= 0:
        return inf
    return (x[0].T * x[1] ** -1 * x[0])[0] / 2 - log(mpmath.det(x[1])) / 2 + log(2 * pi)


def make_bivariate(x):
    entries = jnp.stack([x[..., 2], jnp.zeros_like(x[..., 2]), x[..., 3], x[..., 4]], -1)
    return dx.MultivariateNormal(x[..., :2], scale_tril=entries.reshape(*x.shape[:-1], 2, 2))


FAMILIES = {
    "Bernoulli": Textbook(
        by_columns(dx.Bernoulli, "probs"),
        "",
        lambda p, q: -p[0] * log(q[0]) - (1 - p[0]) * log(1 - q[0]),
        *exponential_family(lambda x: log(1 + exp(x[0])), lambda p: [log(p[0] / (1 - p[0]))]),
    ),
    "Normal": Textbook(
        by_columns(dx.Normal, "loc", "scale"), "r+", normal, normal_overlap, normal_power
    ),
    "Normal by log_scale": normal_by("log_scale", exp),
    "Normal by log_variance": normal_by("log_variance", lambda x: exp(x / 2)),
    "LogNormal": Textbook(
        by_columns(dx.LogNormal, "loc", "scale"),
        "r+",
        lambda p, q: normal(p, q) + p[0],
        normal_overlap,
        lambda p, a: normal_power(p, a) + (1 - a) * p[0] + ((1 - a) * p[1]) ** 2 / (2 * a),
    ),
    "TanhNormal": Textbook(
        by_columns(dx.TanhNormal, "loc", "scale"),
        "r+",
        lambda p, q: normal(p, q) + mean_log_tanh_slope(*p),
        normal_overlap,
        None,
        own_kl=normal_kl,
    ),
    "Beta": Textbook(
        by_columns(dx.Beta, "a", "b"),
        "++",
        dirichlet,
        *exponential_family(log_beta, flat=(1, 1)),
    ),
    "Dirichlet": Textbook(
        dx.Dirichlet, "+++", dirichlet, *exponential_family(log_beta, flat=(1, 1))
    ),
    "Gamma": Textbook(
        by_columns(dx.Gamma, "concentration", "rate"),
        "++",
        gamma,
        *exponential_family(log_gamma_normaliser, flat=(1, 0)),
    ),
    "Exponential": Textbook(
        by_columns(dx.Exponential, "rate"),
        "+",
        lambda p, q: q[0] / p[0] - log(q[0]),
        *exponential_family(lambda x: -log(x[0]) if x[0] > 0 else inf, flat=(0,)),
    ),
    "Poisson": Textbook(
        by_columns(dx.Poisson, "rate"),
        "+",
        poisson,
        *exponential_family(lambda x: exp(x[0]), lambda p: [log(p[0])]),
        own_kl=lambda p, q: p[0] * log(p[0] / q[0]) - p[0] + q[0],
    ),
    "Laplace": Textbook(
        by_columns(dx.Laplace, "loc", "scale"),
        "r+",
        laplace,
        laplace_overlap,
        lambda p, alpha: (1 - alpha) * log(2 * p[1]) - log(alpha),
    ),
    "Gumbel": Textbook(
        by_columns(dx.Gumbel, "loc", "scale"),
        "r+",
        gumbel,
        None,
        lambda p, alpha: (1 - alpha) * log(p[1]) + loggamma(alpha) - alpha * log(alpha),
    ),
    "Uniform": Textbook(
        by_columns(dx.Uniform, "low", "high"),
        "r+",  # The lower end, and the width.
        uniform,
        uniform_overlap,
        lambda p, alpha: (1 - alpha) * log(p[1] - p[0]),
    ),
    "VonMises": Textbook(
        by_columns(dx.VonMises, "loc", "concentration"),
        "r+",
        von_mises,
        *exponential_family(
            lambda x: log(2 * pi * besseli(0, mpmath.hypot(*x))),
            lambda p: [p[1] * cos(p[0]), p[1] * sin(p[0])],
            flat=(0, 0),
        ),
    ),
    "MultivariateNormal": Textbook(
        make_bivariate,
        "rr+r+",
        bivariate,
        *exponential_family(bivariate_normaliser, bivariate_natural, flat=(0, 0)),
    ),
}


def over_the_whole_range(name, count, seed):
    """Float32 rows of P, with sizes from 1e-3 to 1e8, and of a Q that is near each."""
    rng = np.random.default_rng(seed)
    size = max(len(FAMILIES[name].kinds), 1)
    p = 10 ** rng.uniform(-3, 8, (count, size))
    p[: count // 3] = 10 ** rng.uniform(-1, 1.5, (count // 3, size))
    p[-2:] = [[1e-3], [1e8]]
    step = rng.uniform(-0.4, 0.4, p.shape)
    sign = rng.choice([-1, 1], count)
    if name in ("Gamma", "Beta", "Dirichlet", "Poisson"):
        least = p[:, :1] if name == "Gamma" else p
        q = p * np.exp(step / np.sqrt(np.maximum(least, 1)))
    elif name == "Bernoulli":
        p = 1 / (1 + p ** sign[:, None] * 10)
        p = np.minimum(p, 1 - 1e-4)
        q = p / (p + (1 - p) * np.exp(step))
    elif name == "Uniform":
        p = np.stack([sign * p[:, 0], sign * p[:, 0] + np.maximum(p[:, 1], 1e-6 * p[:, 0])], -1)
        q = p + np.diff(p) * abs(step) * [-1, 1]
    else:
        if name == "MultivariateNormal":  # A correlation near 1 is ill-conditioned.
            p[:, 3] = p[:, 4] * rng.uniform(-2, 2, count)
        if name in ("LogNormal", "TanhNormal"):  # Half have values that floats can tell apart.
            p[count // 3 :: 2] = 10 ** rng.uniform(-3, 0.8, p[count // 3 :: 2].shape)
        if name == "VonMises":
            p[:, 0] = np.minimum(p[:, 0], 1e5)
        q = p * np.exp(step)
        if size > 1:
            p[:, 0] *= sign
            width = np.maximum(p[:, 1], 1) ** -0.5 if name == "VonMises" else p[:, 1]
            q[:, 0] = p[:, 0] + 2 * step[:, 0] * (p[:, 2] if size == 5 else width)
        if size == 5:
            q[:, 1] = p[:, 1] + 2 * step[:, 1] * p[:, 4]
        if name.startswith("Normal by"):
            p[:, 1], q[:, 1] = (np.log(x[:, 1]) * (1 + ("variance" in name)) for x in (p, q))
    return np.float32(p), np.float32(q)
