"""A user's function means what it says, whatever was called before and whatever form it meets."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

import divax as dx
from divax import extend
from divax._src.core.closures import trace

pytestmark = pytest.mark.slow
A, B = np.float32([[1, 0, 2, -1], [1, 3, 0, 0.5]])
P, Q = softmax(np.float64([A, B]), -1)


def by_jvp(k):
    """The identity, with k times its derivative."""
    function = jax.custom_jvp(lambda x: x)
    function.defjvp(lambda x, t: (function(x[0]), k * t[0]))
    return function


def by_vjp(k):
    function = jax.custom_vjp(lambda x: x)
    function.defvjp(lambda x: (x, None), lambda _, t: (k * t,))
    return function


def squared_gap(g):
    return lambda pair: pair.sum(g(pair.difference) ** 2)


# Each gives a measure, and its slope in q if g is the identity.
USES = {
    "a formula": (lambda g: extend.categorical_measure(squared_gap(g)), 2 * (Q - P)),
    "pairwise": (
        lambda g: lambda p, q: dx.pairwise(lambda p, q: g(dx.kl_divergence(p, q)), p, q),
        -P / Q,
    ),
    "blockwise": (
        lambda g: lambda p, q: dx.blockwise(lambda p, q: g(dx.kl_divergence(p, q)), p, q),
        -P / Q,
    ),
}


@pytest.mark.parametrize(
    ("use", "rule"), [*((name, by_jvp) for name in USES), ("a formula", by_vjp)]
)
def test_each_function_keeps_its_own_custom_derivative(use, rule):
    make, slope = USES[use]
    for k in (1.0, -3.0, np.float32([2.0])[0]):
        measure = make(rule(k))
        measure(dx.Logits(A[None]), dx.Logits(B[None]))
        gradient = jax.grad(lambda b, f=measure: f(dx.Logits(A[None]), dx.Logits(b[None])).sum())(B)
        assert_allclose(gradient, k * Q * (slope - Q @ slope), rtol=1e-4)


def test_so_does_f():
    def gradient(k):
        def f(r):
            return (by_jvp(k)(r) - 1) ** 2

        return jax.grad(lambda b: dx.f_divergence(f, dx.Logits(A), dx.Logits(b)))(B)

    for k in (1.0, -3.0):
        slope = (P / Q - 1) ** 2 - k * 2 * (P / Q) * (P / Q - 1)
        assert_allclose(gradient(k), Q * (slope - Q @ slope), rtol=1e-4)


def test_equal_rules_share_a_compiled_program_and_others_do_not():
    def with_curvature(k):
        function = jax.custom_jvp(lambda x: x * x)
        function.defjvp(lambda x, t: (x[0] * x[0], 2 * by_jvp(k)(x[0]) * t[0]))
        return function

    def compare(x):
        def program(function):
            return trace(function, x)[0]

        assert program(by_jvp(2.0)) == program(by_jvp(2.0))
        assert program(jax.nn.relu) == program(jax.nn.relu)
        assert program(with_curvature(1.0)) != program(with_curvature(2.0))

    jax.eval_shape(compare, A)


BY_ORDER_OR_NUMBER = {
    "cumsum": lambda pair: pair.sum(abs(jnp.cumsum(pair.difference))),
    "arange": lambda pair: pair.sum(jnp.arange(len(pair.common), dtype="f") * pair.difference),
    "one class": lambda pair: pair.difference[0],
    "a slice": lambda pair: jnp.sum(abs(pair.difference[3:])),
    "mean": lambda pair: jnp.mean(pair.difference**2),
    "costs": lambda pair: pair.sum(B * pair.difference),
    "a term for each class": lambda pair: pair.sum(jnp.exp(pair.difference)),
}


@pytest.mark.parametrize("name", BY_ORDER_OR_NUMBER)
def test_a_formula_that_tells_classes_apart_is_not_given_slots(name):
    measure = extend.categorical_measure(BY_ORDER_OR_NUMBER[name])
    for forms in [
        (dx.TopK.from_logits(A, 3), dx.Logits(B)),
        (dx.Logits(A), dx.TopK.from_logits(B, 4)),
        (dx.Labels(0), dx.Labels(3)),
    ]:
        with pytest.raises(TypeError, match="order or the number of the classes"):
            jax.jit(measure)(*forms)


@pytest.mark.parametrize(
    "formula", [lambda pair: jnp.mean(pair.difference**2), lambda x: x.sum(x.difference[900:] ** 2)]
)
def test_nor_is_one_whose_fault_shows_only_among_many_classes(formula):
    logits = np.random.default_rng(0).standard_normal((2, 1000)).astype(np.float32)
    with pytest.raises(TypeError, match="order or the number of the classes"):
        extend.categorical_measure(formula)(
            dx.TopK.from_logits(logits[0], 990), dx.Logits(logits[1])
        )


def test_a_formula_may_divide_by_a_probability():
    pearson = extend.categorical_measure(lambda pair: pair.sum(pair.difference**2 / pair.q.prob))
    p, q = (np.append(x[np.argsort(-A)[:2]], x[np.argsort(-A)[2:]].sum()) for x in (P, Q))
    value = pearson(dx.TopK.from_logits(A, 2), dx.Logits(B))
    assert_allclose(value, ((p - q) ** 2 / q).sum(), rtol=1e-5)


def test_any_other_is():
    def loss(scale):
        def formula(pair):
            return scale * pair.max(jnp.arctan(pair.difference)) + jnp.linalg.norm(pair.difference)

        return extend.categorical_measure(formula)(dx.TopK.from_logits(A, 4), dx.Logits(B))

    largest = np.arctan(P - Q).max()
    expected = [2 * largest + np.linalg.norm(P - Q), largest]
    assert_allclose(jax.jit(jax.value_and_grad(loss))(2.0), expected, rtol=1e-5)
