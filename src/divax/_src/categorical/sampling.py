"""`log_prob`, `probs`, `mode` and `sample` of the categorical forms."""

import functools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from divax._src.autodiff.poison import poison
from divax._src.backends.fusion import fused
from divax._src.categorical.base import Categorical
from divax._src.categorical.labels import Labels, as_int32
from divax._src.categorical.logits import LogitRows, Logits
from divax._src.categorical.materialize import materialize
from divax._src.categorical.pairing import layout_of, log_probabilities
from divax._src.categorical.side import Rows, Side
from divax._src.categorical.tangents import differentiable_view
from divax._src.categorical.weights import Probabilities
from divax._src.core.class_axis import ClassAxis
from divax._src.core.debugging import explain
from divax._src.core.form import Numbers, real_array
from divax._src.core.layout import Features, Layout, Shape, broadcast_samples, with_rank
from divax._src.core.precision import at_most, in_host_precision, read_once, stop_gradient
from divax._src.core.problems import Problem, not_advising
from divax._src.core.sharding import on_shards, pick, whole_rows
from divax._src.numerics.logarithms import log, log1p


def log_prob(form: Categorical, x: Numbers) -> Array:
    """As `Categorical.log_prob`."""
    x = real_array(x, "x")
    return _if_valid(form, *in_host_precision(_log_prob, form.with_traced_options(), x))


def probs(form: Categorical) -> Array:
    """The probabilities, with classes last and no padding. Under `jit`, an invalid row is NaN."""
    return _if_valid(form, *in_host_precision(_probs, form.with_traced_options()))


def mode(form: Categorical) -> Array:
    """As `Categorical.mode`. Under `jit`, an invalid row gives -1."""
    return _if_valid(form, *in_host_precision(_mode, form.with_traced_options()))


def sample(form: Categorical, key: Array, shape: Shape) -> Array:
    """As `Categorical.sample`. Under `jit`, an invalid row gives -1."""
    weights, invalid = in_host_precision(_probs, stop_gradient(form.with_traced_options()))
    return _if_valid(form, _sample(weights, key, shape), invalid)


def check_lists_every_class(form: Categorical) -> None:
    """Raises unless every row of `form` gives the probability of every class."""
    if form.lists_classes:
        raise TypeError(
            f"{type(form).__name__} lists only some classes, so it has no log_prob or sample. "
            "Use the logits that it came from."
        )
    if isinstance(form, Labels) and form.classes is None:
        raise ValueError(
            "log_prob, sample and Mixture need the number of classes. Pass classes= to Labels."
        )
    if isinstance(form, Labels) and form.ignore is not None:
        raise ValueError(
            "An ignored label is no distribution, so these Labels have no log_prob or sample. "
            "Leave ignore= out, put any class in those rows, and mask the results."
        )


def smoothed_beside(p: Labels, q: Categorical) -> Logits:
    """Smoothed labels as a measure reads them: with no share for the classes that Q masks out."""
    check_lists_every_class(p)
    check_lists_every_class(q)
    side = _side(p, q)
    return Logits(poison(jnp.where(side.support, side.log_weight, -jnp.inf), side.valid))


def _rows(*forms: Categorical) -> tuple[tuple[Rows, ...], Layout]:
    forms = read_once(forms)
    layout = layout_of(dict(zip(("the distribution", "q"), forms, strict=False)), axis=-1)
    encoded = tuple(form.rows(layout) for form in at_most(forms, layout.dtype))
    return materialize(encoded, None, layout.class_axis, layout.dtype)[0], layout


def _side(*forms: Categorical) -> Side:
    """The view of the first form."""
    rows, layout = _rows(*forms)
    return differentiable_view(rows, None, layout.class_axis, layout.dtype).sides[0]


@jax.jit
def _log_prob(form: Categorical, x: Array) -> tuple[Array, Array]:
    check_lists_every_class(form)
    (rows,), layout = _rows(form)
    rank = len(broadcast_samples(x.shape, layout.batch))
    index = with_rank(as_int32(x), rank)
    is_class = (index >= 0) & (index < layout.classes)
    if jnp.issubdtype(x.dtype, jnp.floating):
        is_class &= with_rank(x == jnp.floor(x), rank)
    index = index.clip(0, layout.classes - 1)[..., None]
    if isinstance(rows, LogitRows):
        rows = jax.tree.map(lambda x: with_rank(x, rank + 1), rows)
        value = _log_prob_of_logits(rows, index, layout.class_axis, layout.dtype)
    else:
        value = pick(with_rank(log_probabilities(form), rank + 1), index, layout.class_axis)
    return value[..., 0] - jnp.where(is_class, 0, jnp.inf), jnp.isnan(value).any()


def _log_prob_of_logits(rows: LogitRows, index: Array, axis: ClassAxis, dtype: np.dtype) -> Array:
    """Stores no table, and reads each row once however many classes are asked of it.

    With ℓ = (logit - top) / T, log p = ℓ - log Σ exp ℓ. For the likeliest class, its value and its
    gradient would cancel. So the sum is split into that class's term and the rest, and there
    log p = -log1p(rest / term).
    """
    top, at_top, rest = fused(functools.partial(_sums_of_logits, axis, dtype), rows)
    picked = LogitRows(pick(rows.logits(dtype), index, axis), rows.temperature)
    support, log_weight = _log_weight(picked, top, axis)
    is_likeliest = (log_weight == 0) & (at_top == 1)
    value = jnp.where(is_likeliest, -log1p(rest / at_top), log_weight - log(at_top + rest))
    valid = rows.valid(top, rest, axis) & ~jnp.isnan(rest)
    return poison(jnp.where(support, value, -jnp.inf), valid)


def _sums_of_logits(axis: ClassAxis, dtype: np.dtype, rows: LogitRows) -> list[Array]:
    """The largest logit, and Σ exp ℓ over the classes that have it and over the rest."""
    top = rows.top(axis, dtype)
    support, log_weight = _log_weight(rows, top, axis)
    weight = jnp.where(support, jnp.exp(log_weight), 0)
    is_top = log_weight == 0
    return [top, *axis.sum_both(jnp.where(is_top, weight, 0), jnp.where(is_top, 0, weight))]


def _log_weight(rows: LogitRows, top: Array, axis: ClassAxis) -> tuple[Array, Array]:
    """The support, and ℓ. That is 0 off the support, where `-inf` would give T a NaN gradient."""
    support = rows.support(top, axis) | (top == jnp.inf)  # An invalid row keeps its NaN gradient.
    finite = LogitRows(jnp.where(support, rows.logits(top.dtype), top), rows.temperature)
    return support, finite.log_weight(lax.stop_gradient(top), axis)


@jax.jit
def _probs(form: Categorical) -> tuple[Array, Array]:
    probs = form._probabilities()
    return probs, jnp.isnan(probs).any()


def probabilities(form: Categorical) -> Array:
    """As `Categorical._probabilities`."""
    check_lists_every_class(form)
    side = _side(form)
    return poison(side.prob, side.valid)


@jax.jit
def _mode(form: Categorical) -> tuple[Array, Array]:
    check_lists_every_class(form)
    side = _side(lax.stop_gradient(form))
    # The logarithms tell apart two classes whose weights both round to 1.
    likeliest = whole_rows(jnp.where(side.support, side.log_weight, -jnp.inf)).argmax(-1)
    return jnp.where(side.valid[..., 0], likeliest.astype(jnp.int32), -1), ~side.valid.all()


@functools.partial(jax.jit, static_argnums=2)
def _sample(weights: Array, key: Array, shape: Shape) -> Array:
    *batch, classes = weights.shape
    count = math.prod(shape)
    levels = (classes - 1).bit_length()
    bits = jax.random.bits(key, (levels, *batch, count), jnp.uint32)

    def on_shard(inputs: list[Features], axis: ClassAxis) -> list[Array]:
        weights, *bits = (x.array for x in inputs)
        return [_descend(weights, bits, count)]

    inputs = [Features(x) for x in (weights, *bits)]
    (drawn,) = on_shards(on_shard, inputs, ClassAxis(classes), weights.ndim)
    return jnp.moveaxis(drawn, -1, 0).reshape((*shape, *batch))


def _descend(weights: Array, bits: list[Array], count: int) -> Array:
    """`count` classes for each row, on a last axis, by a walk down a binary tree of sums.

    Folding a row in half adds node i + n/2 to node i, and doing so until one node is left builds
    the tree. A sample starts at that root, and picks a child in proportion to its weight. So memory
    grows as classes + samples × log(classes). And each choice is between two sums, with 32 fresh
    bits, so a long tail of tiny probabilities keeps its mass. In float32 a running sum rounds such
    a tail away, and the Gumbel-max trick's noise never reaches it.
    """
    tree = []
    for _ in bits:
        padding = [(0, 0)] * (weights.ndim - 1) + [(0, weights.shape[-1] % 2)]
        left, right = jnp.split(jnp.pad(weights, padding), 2, axis=-1)
        tree.append((left, right))
        weights = left + right

    node = jnp.zeros_like(weights, jnp.int32, shape=(*weights.shape[:-1], count))
    for children, random in zip(reversed(tree), bits, strict=True):
        half = children[0].shape[-1]
        left, right = (jnp.take_along_axis(x, node, -1, mode="clip") for x in children)
        # Floats are densest near 0, so the small uniform numbers pick the lighter child.
        uniform = (random.astype(weights.dtype) + 0.5) * 2.0**-32
        lighter = uniform * (left + right) < jnp.minimum(left, right)
        node += half * (lighter == (right < left)).astype(jnp.int32)
    return jnp.where(jnp.isnan(weights), -1, node)


@not_advising("axis", "mask")
def _if_valid(form: Categorical, result: Array, any_nan: Array) -> Array:
    def problems() -> Iterator[Problem]:
        # A plain array has these methods only as a mixture's weights.
        name = "weights" if isinstance(form, Probabilities) else type(form).__name__
        held = read_once(lax.stop_gradient(form))
        return held.problems(name, layout_of({name: held}, -1))

    explain(any_nan, problems)
    return result
