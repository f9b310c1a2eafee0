"""A stray axis of length 1 is refused, and broadcasting on purpose is not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import divax as dx

RNG = np.random.default_rng(0)


def numbers(*shape):
    return RNG.uniform(0.1, 0.9, shape).astype(np.float32)


def logits(*batch):
    return dx.Logits(numbers(*batch, 3))


# A form with these batch axes, and one that it can be compared with.
FORMS = {
    "labels": (lambda *batch: dx.Labels(np.zeros(batch, int)), logits),
    "two labels": (lambda *batch: dx.Labels(np.zeros(batch, int)),) * 2,
    "probabilities": (lambda *batch: np.full((*batch, 3), 1 / 3, np.float32), logits),
    "counts": (lambda *batch: dx.Counts(numbers(*batch, 3)), logits),
    "linear": (lambda *batch: dx.LinearLogits(numbers(*batch, 2), numbers(2, 3)), logits),
    "top_k": (lambda *batch: dx.TopK(-numbers(*batch, 1), np.zeros((*batch, 1), int)), logits),
    "bernoulli": (lambda *batch: dx.Bernoulli(numbers(*batch)),) * 2,
    "normal": (lambda *batch: dx.Normal(numbers(*batch), 1.0),) * 2,
    "beta": (lambda *batch: dx.Beta(2.0, numbers(*batch)),) * 2,
    "dirichlet": (lambda *batch: dx.Dirichlet(numbers(*batch, 3)),) * 2,
    "multivariate": (
        lambda *batch: dx.MultivariateNormal(numbers(*batch, 2), scale_tril=np.eye(2)),
    )
    * 2,
}
STRAY = [
    ((4, 1), (4,)),
    ((4, 1, 1), (4,)),
    ((4, 1, 5, 5), (4, 5, 5)),
    ((4, 4, 1), (4, 4)),
    ((2, 4, 1), (2, 4)),
    ((1, 4, 1), (1, 4)),
    ((2, 4, 1), (4,)),
]
DELIBERATE = [
    ((4, 1), (1, 4)),
    ((4, 1), (5,)),
    ((4, 1), (4, 5)),
    ((1, 4), (4,)),
    ((2, 4, 1), (2, 1, 4)),
    ((4, 4), (4,)),
    ((4, 1), ()),
]


@pytest.mark.parametrize("name", FORMS)
def test_a_stray_axis_on_either_side(name):
    make_p, make_q = FORMS[name]
    for shapes in STRAY:
        for p, q in (shapes, shapes[::-1]):
            with pytest.raises(ValueError, match="squeeze"):
                jax.eval_shape(dx.cross_entropy, make_p(*p), make_q(*q))


@pytest.mark.parametrize("name", FORMS)
def test_broadcasting_on_purpose(name):
    make_p, make_q = FORMS[name]
    for p, q in DELIBERATE:
        result = jax.eval_shape(dx.cross_entropy, make_p(*p), make_q(*q))
        assert result.shape == np.broadcast_shapes(p, q)


def test_all_pairs_have_the_right_values():
    x = numbers(4)
    table = dx.kl_divergence(dx.Normal(x[:, None], 1.0), dx.Normal(x[None], 1.0))
    assert_allclose(table, (x[:, None] - x) ** 2 / 2, rtol=1e-5)


def test_a_column_is_fine_if_another_parameter_has_the_whole_shape():
    p, q = dx.Normal(numbers(4, 4), numbers(4, 1)), dx.Normal(numbers(4), 1.0)
    assert jax.eval_shape(dx.kl_divergence, p, q).shape == (4, 4)


IMAGES = dx.Logits(numbers(3, 3, 3, 3))
REFUSED = {
    "channel": lambda: dx.cross_entropy(dx.Labels(np.zeros((3, 1, 3, 3), int)), IMAGES, axis=1),
    "from the end": lambda: dx.cross_entropy(
        dx.Labels(np.zeros((3, 1, 3, 3), int)), IMAGES, axis=-3
    ),
    "trailing": lambda: dx.cross_entropy(dx.Labels(np.zeros((3, 3, 3, 1), int)), IMAGES, axis=1),
    "after the classes": lambda: dx.kl_divergence(dx.Logits(numbers(3, 3, 1)), logits(3), axis=1),
    "scale": lambda: dx.entropy(dx.Normal(numbers(4), numbers(4, 1))),
    "where": lambda: dx.entropy(dx.Logits(numbers(4, 3), where=np.ones((4, 1, 3), bool))),
    "mask": lambda: dx.entropy(logits(4), mask=np.ones((4, 1), bool)),
    "short mask": lambda: dx.entropy(logits(4, 1), mask=np.ones(4, bool)),
    "temperature": lambda: dx.entropy(dx.Logits(numbers(4, 1, 3), numbers(4))),
    "two temperatures": lambda: dx.distillation_loss(
        dx.Logits(numbers(4, 4, 3), numbers(4)), logits(4, 4), numbers(4, 4)
    ),
    "ignore": lambda: dx.entropy(dx.Labels([0, 1], ignore=[[0], [1]])),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_stray_axis_elsewhere(name):
    with pytest.raises(ValueError, match=r"shape|line up"):
        REFUSED[name]()


@pytest.mark.parametrize(
    ("forms", "axis"),
    [
        ((dx.Bernoulli(numbers(4)),) * 2, 1),
        ((dx.Bernoulli(numbers(4, 2)),) * 2, 0),
        ((dx.Labels([0, 1]),) * 2, 0),
        ((dx.Labels([0, 1]),) * 2, 1),
        ((dx.Labels([0, 1]), logits()), 1),
        ((dx.Normal(numbers(4, 2), 1.0),) * 2, 1),
        ((dx.LinearLogits(numbers(3, 2), numbers(2, 3)), logits(3)), 0),
    ],
)
def test_an_axis_that_would_be_ignored(forms, axis):
    with pytest.raises(ValueError, match="axis"):
        dx.cross_entropy(*forms, axis=axis)


@pytest.mark.parametrize(
    ("form", "information"),
    [(lambda x: dx.Normal(x, 1.0), 1), (lambda x: dx.Bernoulli(logits=x), 0.25)],
    ids=["normal", "bernoulli"],
)
def test_fisher_of_a_policy_with_several_actions(form, information):
    def product(states, actions, **keywords):
        def policy(mean):
            return form(jnp.broadcast_to(mean, (states, actions)))

        return dx.fisher_vector_product(policy, jnp.zeros(actions), jnp.ones(actions), **keywords)

    for states in (1, 32):
        with pytest.raises(ValueError, match=r"reduction='sum', and divide .* number of states"):
            product(states, 6)
    assert_allclose(product(32, 6, reduction="sum") / 32, information, rtol=1e-5)
    assert_allclose(product(32, 1), information, rtol=1e-5)
