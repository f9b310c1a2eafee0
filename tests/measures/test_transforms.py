"""Every transform, against the same transform of the textbook formula on easy input."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import divax as dx

pytestmark = pytest.mark.slow

A, B = np.random.default_rng(0).standard_normal((2, 3, 4)).astype(np.float32)
BOTH = (0, 1)


def textbook(a, b):
    log_p = jax.nn.log_softmax(a)
    return jnp.sum(jnp.exp(log_p) * (log_p - jax.nn.log_softmax(b)), -1)


def total(f):
    return lambda a, b: jnp.sum(f(a, b) ** 2)


def scanned(f):
    return lambda a, b: jax.lax.scan(lambda sum, x: (sum + f(*x) ** 2, None), 0.0, (a, b))[0]


def transposed_twice(f):
    return lambda a, b: jax.linear_transpose(jax.vjp(f, a, b)[1], jnp.ones(3))((b, a))


TRANSFORMS = {
    "vmap": lambda f: jax.vmap(f),
    "vmap of one side, on another axis": lambda f: lambda a, b: jax.vmap(f, (None, 1))(a[0], b.T),
    "grad of vmap with a shared side": lambda f: jax.grad(
        total(lambda a, b: jax.vmap(f, (None, 0))(a[0], b)), BOTH
    ),
    "grad with a broadcast side": lambda f: jax.grad(total(lambda a, b: f(a, b[:1])), BOTH),
    "vmap of grad": lambda f: jax.vmap(jax.grad(f, BOTH)),
    "jvp": lambda f: lambda a, b: jax.jvp(f, (a, b), (b, a)),
    "linearize": lambda f: lambda a, b: jax.linearize(f, a, b)[1](b, a),
    "jacobians": lambda f: lambda a, b: (jax.jacfwd(f, BOTH)(a, b), jax.jacrev(f, BOTH)(a, b)),
    "transposed twice": transposed_twice,
    "hessian": lambda f: jax.hessian(total(f), BOTH),
    "reverse over reverse": lambda f: jax.jacrev(jax.grad(total(f), 1), BOTH),
    "reverse over forward": lambda f: jax.jacrev(jax.jacfwd(total(f)), BOTH),
    "grad of remat": lambda f: jax.grad(total(jax.checkpoint(f)), BOTH),
    "hessian of scan": lambda f: jax.hessian(scanned(f), BOTH),
}


def assert_same(actual, expected):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=2e-4, atol=2e-5, equal_nan=False)


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_kl_of_logits(transform, logits_implementation):
    def kl(a, b):
        return dx.kl_divergence(dx.Logits(a), dx.Logits(b), implementation=logits_implementation)

    assert_same(jax.jit(transform(kl))(A, B), jax.jit(transform(textbook))(A, B))


def test_second_derivatives_of_every_form():
    def ours(x):
        counts, logits = dx.Counts(x[:4], x[4]), dx.Logits(x[5:9], x[9])
        labels = dx.Labels(1, x[10])
        pairs = [(counts, logits), (logits, counts), (labels, logits), (dx.Labels(0), logits)]
        return sum(dx.entropy(p) + 2 * dx.cross_entropy(p, q) for p, q in pairs[:2]) + sum(
            dx.kl_divergence(p, q) for p, q in pairs[1:]
        )

    def plain(x):
        c, z = (x[:4] + x[4]) / jnp.sum(x[:4] + x[4]), jax.nn.softmax(x[5:9] / x[9])
        y = (1 - x[10]) * jax.nn.one_hot(1, 4) + x[10] / 4
        log = jnp.log
        shannon = -c @ log(c) - 2 * c @ log(z) - z @ log(z) - 2 * z @ log(c)
        return shannon + z @ log(z / c) + y @ log(y / z) - log(z[0])

    # Both distributions have a dominant class, which takes its own branch.
    x = jnp.array([30, 1, 2, 0.5, 0.25, 3, 0, -1, 0.5, 0.8, 0.1])
    assert_same(jax.jit(jax.hessian(ours))(x), jax.jit(jax.hessian(plain))(x))


@pytest.mark.quick
def test_the_hessian_at_the_optimum_is_the_fisher_matrix(logits_implementation):
    z = jnp.array([[0.5, -1.0, 2.0], [0.5, -jnp.inf, 2.0]])

    def kl(a, b):
        return dx.kl_divergence(dx.Logits(a), dx.Logits(b), implementation=logits_implementation)

    fisher = [np.diag(p) - np.outer(p, p) for p in np.asarray(jax.nn.softmax(z))]
    hessians = jax.jit(jax.vmap(jax.hessian(kl, BOTH)))(z, z)
    np.testing.assert_allclose([hessians[0][0], hessians[1][1]], [fisher] * 2, atol=1e-6)


@pytest.mark.quick
def test_forward_mode_ignores_the_tangents_of_removed_classes():
    def loss(weights):
        return dx.cross_entropy([0.5, 0.5, 0], dx.Logits(jnp.log(weights)))

    tangent = jax.jvp(loss, (jnp.array([1.0, 3.0, 0.0]),), (jnp.array([1.0, 0.0, 0.0]),))[1]
    assert tangent == pytest.approx(0.25 - 0.5)


def test_without_jit():
    with jax.disable_jit():
        gradient = jax.grad(lambda b: dx.kl_divergence(dx.Logits(A), dx.Logits(b)).sum())(B)
    assert_same(gradient, jax.grad(lambda b: textbook(A, b).sum())(B))
