"""What all forms share: they are frozen pytrees, whose rows can be indexed."""

import copy
import dataclasses
import functools
import inspect
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import divax as dx
from divax import extend
from divax._src.categorical.base import Categorical
from divax._src.categorical.weights import WeightRows

X = np.random.default_rng(0).uniform(0.5, 2, (4, 3, 5)).astype(np.float32)
FORMS = {
    "Logits": lambda: dx.Logits(jnp.asarray(X), X[..., :1], where=np.arange(5) != 2),
    "Counts": lambda: dx.Counts(X, pseudocount=X[:, :1, 0]),
    "Labels": lambda: dx.Labels(np.int32(X[..., 0]), X[..., 1] / 3, classes=5),
    "LinearLogits": lambda: dx.LinearLogits(X, X[:, 0].T, X[:, 0, 0], 2.0),
    "TopK": lambda: dx.TopK.from_logits(X, 2),
    "Normal": lambda: dx.Normal(X[:, :1, 0], jnp.asarray(X[0, :, 1])[None]),
    "Dirichlet": lambda: dx.Dirichlet(X),
    "MultivariateNormal": lambda: dx.MultivariateNormal(X[0], scale_tril=X[..., None] * np.eye(5)),
    "Independent": lambda: dx.Independent(dx.Gamma(X, X[0, 0])),
    "Product": lambda: dx.Product(dx.Logits(X), dx.Normal(X[..., 0], X[0, :, 0])),
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x == "Logits" else pytest.mark.slow) for x in FORMS]
)
def test_indexing_takes_the_rows_that_numpy_would(name):
    form = FORMS[name]()
    assert isinstance(form, dx.Form)
    whole = np.asarray(dx.entropy(form))
    for index in [-1, np.s_[..., 1], np.s_[None, 1:3], ([3, 0], [1, 1]), whole > whole.mean()]:
        assert form[index].batch_shape == whole[index].shape
        assert_allclose(dx.entropy(form[index]), whole[index], rtol=1e-5)
    assert_allclose(jax.jit(lambda i: dx.entropy(form[i]))(2), whole[2], rtol=1e-5)
    for index in (4, (0, 0, 0), [0, 7]):
        with pytest.raises(IndexError):
            form[index]
    with pytest.raises(TypeError, match="not iterable"):
        list(form)


@pytest.mark.parametrize("name", ["Logits", "Normal", "Product"])
def test_a_form_is_frozen_and_can_be_copied(name):
    form = FORMS[name]()
    with pytest.raises(dataclasses.FrozenInstanceError, match="Build another"):
        form.note = 1.0
    with pytest.raises(dataclasses.FrozenInstanceError):
        del form.x
    for twin in (copy.copy(form), copy.deepcopy(form), pickle.loads(pickle.dumps(form))):
        assert jax.tree.all(jax.tree.map(np.array_equal, twin, form))


def test_a_key_gives_the_same_samples_from_numpy():
    key = jax.random.PRNGKey(0)
    expected = 0.1 + jax.random.normal(key)
    assert_allclose(dx.Normal(0.1, 1.0).sample(np.asarray(key)), expected, rtol=1e-6)


@pytest.mark.parametrize(
    "call",
    [
        lambda form: dx.generalized_kl_divergence(form, X),
        lambda form: dx.knn_entropy(form),
        lambda form: dx.entropy(form, mask=form),
        lambda form: dx.cross_entropy(form, form, class_weights=form),
    ],
)
def test_a_form_is_refused_where_an_array_belongs(call):
    with pytest.raises(TypeError, match="must be an array of numbers, not Counts"):
        call(dx.Counts(X))


def test_dir_lists_what_users_may_call():
    public = {name for name in dir(dx.Logits(X)) if not name.startswith("_")}
    assert {"x", "temperature", "probs", "log_prob", "sample", "batch_shape"} <= public
    assert not {"rows", "event_ranks", "with_fields", "problems"} & public


def test_one_declaration_gives_a_family_its_constructor_and_its_checks():
    class Pareto(extend.Family):
        scale: extend.Parameter = extend.Parameter(extend.POSITIVE)
        index: extend.Parameter = extend.Parameter(extend.POSITIVE)

        def _entropy(self):
            return jnp.log(self.scale / self.index) + 1 / self.index + 1

    assert list(inspect.signature(Pareto).parameters) == ["scale", "index"]
    assert_allclose(dx.entropy(Pareto(2.0, index=3.0)), stats.pareto(3, scale=2).entropy(), 1e-6)
    with pytest.raises(ValueError, match="p's index must be positive"):
        dx.entropy(Pareto(2.0, -1.0))


class Ordinal(Categorical):
    """A form as docs/architecture.md has one written, with an array that all rows share."""

    event_ranks = {"score": 0, "cuts": 1}

    @property
    def shape(self):
        return (*self.batch_shape, self.cuts.shape[-1] + 1)

    def rows(self, layout):
        below = jax.nn.sigmoid(layout.per_class(self.cuts) - layout.per_row(self.score, "score"))
        return WeightRows(jnp.diff(below, prepend=0.0, append=1.0))


def test_a_new_categorical_form_is_safe_by_default():
    def loss(cuts, **keywords):
        form = Ordinal(score=jnp.array([0.0, jnp.nan]), cuts=cuts)
        return dx.entropy(form, mask=jnp.array([True, False]), reduction="mean", **keywords)

    # One cut at c gives the chances σ(c) and 1 - σ(c), whose entropy has the slope -c σ (1 - σ).
    chance = 1 / (1 + np.exp(-1))
    assert_allclose(jax.grad(loss)(jnp.ones(1)), [-chance * (1 - chance)], rtol=1e-5)
    with pytest.raises(ValueError, match="no class axis to move"):
        loss(jnp.ones(1), axis=0)


def test_defining_a_family_compiles_nothing_again():
    traces = []

    class Counted(dx.Laplace):
        def _entropy(self):
            traces.append(self)
            return self.scale

    dx.entropy(Counted(0.0, 1.0))
    before = len(traces)

    class Other(dx.Laplace):
        def _kl_divergence(self, q):
            return q.scale

    dx.entropy(Counted(0.0, 1.0))
    assert len(traces) == before


def test_a_cached_property_is_neither_a_leaf_nor_stale():
    class Rayleigh(extend.Family):
        constraints = {"scale": extend.POSITIVE}

        @functools.cached_property
        def variance(self):
            return self.scale**2

        def _kl_divergence(self, q):
            return self.variance / q.variance - 1 - jnp.log(self.variance / q.variance)

    p, q = Rayleigh(jnp.array(1.0)), Rayleigh(jnp.array([2.0, 3.0]))
    assert q.variance.tolist() == [4, 9]
    assert len(jax.tree.leaves(q)) == 1
    assert q[1].variance == 9
    slope = jax.grad(lambda q: dx.kl_divergence(p, q).sum())(q).scale
    assert_allclose(slope, 2 / q.scale - 2 / q.scale**3, rtol=1e-6)
