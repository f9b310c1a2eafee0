"""`LinearLogits`, against the textbook formula on logits that are stored whole."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import divax as dx
from tests.sharded import make_mesh, sent_shapes

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
ROWS, CLASSES = (3, 13), 22


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


TEACHER = {"hidden": normal(*ROWS, 7), "weight": normal(7, CLASSES)}
STUDENT = {"hidden": normal(*ROWS, 5), "weight": normal(5, CLASSES), "bias": normal(CLASSES)}
STUDENT |= {"temperature": np.float32(1.5), "softcap": np.float32(4)}
KEEP = RNG.random(ROWS) < 0.8


def linear(fields, block_rows=16):
    return dx.LinearLogits(**fields, block_rows=block_rows)


def log_probs(hidden, weight, bias=None, temperature=1.0, softcap=None):
    z = hidden @ weight
    z = z if bias is None else z + jnp.broadcast_to(bias, z.shape)
    return jax.nn.log_softmax(
        (z if softcap is None else softcap * jnp.tanh(z / softcap)) / temperature
    )


def textbook(teacher, student):
    log_p, log_q = log_probs(**teacher), log_probs(**student)
    p, q = jnp.exp(log_p), jnp.exp(log_q)
    log_m = jnp.log((p + q) / 2)
    js = (p * (log_p - log_m) + q * (log_q - log_m)).sum(-1) / 2
    return -(p * log_p).sum(-1), -(p * log_q).sum(-1), (p * (log_p - log_q)).sum(-1), js


def assert_same(actual, expected, tolerance=2e-5):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert a.shape == b.shape
        assert np.linalg.norm(np.float64(a) - np.float64(b)) <= tolerance * np.linalg.norm(b)


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.quick
def test_values_and_gradients_with_masked_rows_of_nan(reduction):
    weights = normal(*ROWS) if reduction == "none" else 1

    def weighted(terms):
        return sum((n + 1) * jnp.sum(weights * x) for n, x in enumerate(terms)), tuple(terms)

    def ours(teacher, student):
        forms, keywords = (linear(teacher), linear(student)), {"mask": KEEP, "reduction": reduction}
        return weighted((*dx.decompose(*forms, **keywords), dx.js_divergence(*forms, **keywords)))

    def plain(teacher, student):
        terms = [jnp.where(KEEP, x, 0) for x in textbook(teacher, student)]
        return weighted(
            terms if reduction == "none" else [x.sum() / float(KEEP.sum()) for x in terms]
        )

    spoiled = STUDENT | {"hidden": np.where(KEEP[..., None], STUDENT["hidden"], np.nan)}
    actual = jax.jit(jax.grad(ours, (0, 1), has_aux=True))(TEACHER, spoiled)
    assert_same(actual, jax.jit(jax.grad(plain, (0, 1), has_aux=True))(TEACHER, STUDENT))


@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_forward_mode_vmap_and_second_derivatives_through_scan(reduction):
    def ours(student):
        return dx.kl_divergence(linear(TEACHER, 13), linear(student, 13), reduction=reduction).sum()

    def transformed(loss):
        def scanned(student):
            return jax.lax.scan(lambda total, _: (total + loss(student) ** 2, None), 0.0, length=2)[
                0
            ]

        def curvature(student):
            return jax.jvp(jax.value_and_grad(scanned), (student,), (student,))

        return jax.jit(jax.vmap(curvature))(jax.tree.map(lambda x: np.stack([x, x / 2]), STUDENT))

    assert_same(transformed(ours), transformed(lambda s: textbook(TEACHER, s)[2].sum()), 2e-4)


def test_labels_top_k_and_dense_partners_with_a_tied_embedding():
    y = np.where(KEEP, RNG.integers(0, CLASSES, ROWS), -1)
    dense = TEACHER["hidden"] @ TEACHER["weight"]
    partners = [dx.Labels(y, 0.1, ignore=-1), dx.TopK.from_logits(dense, 4), dx.Logits(dense[0, 0])]

    def loss(embedding, wrap):
        hidden = embedding[y]
        return sum(
            dx.cross_entropy(p, wrap(hidden, embedding.T), reduction="mean") for p in partners
        )

    run = jax.jit(jax.value_and_grad(loss), static_argnums=1)
    actual = run(STUDENT["weight"].T, lambda h, w: dx.LinearLogits(h, w, block_rows=16))
    assert_same(actual, run(STUDENT["weight"].T, lambda h, w: dx.Logits(h @ w)))


@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_bfloat16_accumulates_in_float32(reduction):
    hidden, weight = jnp.bfloat16(1 + normal(4096, 4) / 8), jnp.bfloat16(normal(4, 9) / 4)

    def ours(weight):
        model = dx.LinearLogits(hidden, weight, block_rows=4)
        return dx.cross_entropy(dx.Labels(0), model, reduction=reduction).sum()

    value, gradient = jax.value_and_grad(ours)(weight)
    plain = jax.value_and_grad(lambda w: -log_probs(jnp.float32(hidden), w)[:, 0].sum())
    expected = plain(jnp.float32(weight))
    assert (value.dtype, gradient.dtype) == (jnp.float32, jnp.bfloat16)
    assert_same(value, expected[0])
    assert_same(gradient, expected[1], 2**-8)


def distillation_step(rows, reduction="mean"):
    def loss(student, teacher):
        forms = dx.LinearLogits(*teacher), dx.LinearLogits(*student)
        return dx.kl_divergence(*forms, reduction=reduction).sum()

    model = tuple(
        jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((rows, 256), (256, 50_257))
    )
    return jax.jit(jax.value_and_grad(loss)).lower(model, model).compile()


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_temporary_memory_does_not_grow_with_the_rows(reduction):
    small, large = (
        distillation_step(n, reduction).memory_analysis().temp_size_in_bytes for n in (1024, 16_381)
    )
    assert large < 1.15 * small
    assert large < 8192 * 50_257 * 4 / 8


def test_a_reduced_loss_takes_four_matrix_products():
    """Both sides' logits, and the student's two gradients: none twice, and none for the teacher."""
    shapes = re.findall(r"= f32\[([\d,]+)\]\S* dot\(", distillation_step(1024).as_text())
    assert len(shapes) == 4, shapes


@pytest.mark.parametrize("kind", ["auto", "explicit", "manual"])
def test_sharded_rows_and_vocabulary(kind):
    hidden, weights = normal(2, 72, 6), normal(2, 6, 202)
    indices = np.argsort(normal(72, 202))[:, :2]
    mesh = make_mesh(AxisType.Explicit if kind == "explicit" else AxisType.Auto)
    specs = (P("x"), P(None, "y")), (P("x"), P(None, "y")), P("x")

    def loss(student, teacher, indices, wrap, **keywords):
        top_k = dx.TopK(jnp.full_like(indices, -2, jnp.float32), indices)
        terms = [
            dx.kl_divergence(p, wrap(*student), reduction="mean", **keywords)
            for p in (wrap(*teacher), top_k)
        ]
        return sum(terms)

    def ours(*arguments):
        keywords = {"axis_name": "y", "batch_axis_name": "x"} if kind == "manual" else {}
        return loss(*arguments, lambda h, w: dx.LinearLogits(h, w, block_rows=16), **keywords)

    arguments = (hidden[0], weights[0]), (hidden[1], weights[1]), indices
    placed = jax.tree.map(
        lambda x, spec: jax.device_put(x, NamedSharding(mesh, spec)), arguments, specs
    )
    function = (
        jax.shard_map(ours, mesh=mesh, in_specs=specs, out_specs=P()) if kind == "manual" else ours
    )
    with jax.set_mesh(mesh):
        compiled = jax.jit(jax.value_and_grad(function)).lower(*placed).compile()
    assert_same(
        compiled(*placed), jax.value_and_grad(loss)(*arguments, lambda h, w: dx.Logits(h @ w))
    )
    # Of the arrays with a class axis, only the weight's gradient is sent.
    assert all(
        sorted(shape) == [6, 101] for shape in sent_shapes(compiled) if max(shape, default=0) > 100
    )
    # A block's logits are a quarter on each device, so its rows come from both shards.
    logits = re.findall(r"= f32\[(\d+),101\]\S* dot\(", compiled.as_text())
    assert ("8" if kind == "auto" else "16") in logits


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("pass its .T", {"weight": STUDENT["weight"].T}),
        ("bias has shape", {"bias": np.zeros(3)}),
        ("softcap must be positive", {"softcap": -1.0}),
    ],
)
def test_bad_input(message, changes):
    with pytest.raises(ValueError, match=message):
        dx.entropy(linear(STUDENT | changes))


def test_an_empty_batch():
    model = dx.LinearLogits(jnp.zeros((0, 5)), STUDENT["weight"])
    assert dx.entropy(model).shape == (0,)
    assert dx.entropy(model, reduction="mean") == 0
