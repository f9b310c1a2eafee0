"""Whole training steps from hidden states: many terms, masked tokens, and a real width."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import divax as dx
from benchmarks.race import FLOOR, Entrant, Function, Row, installed, jax_entrant, race

Model = tuple[jax.Array, jax.Array]


def random_models(
    rows: int, width: int, classes: int, dtype: str = "float32"
) -> tuple[Model, Model, jax.Array]:
    """A student, a teacher and labels."""
    keys = iter(jax.random.split(jax.random.key(0, impl="rbg"), 5))
    student, teacher = (
        (
            jax.random.normal(next(keys), (rows, width), dtype),
            jax.random.normal(next(keys), (width, classes), dtype) * (2 / width**0.5),
        )
        for _ in range(2)
    )
    return student, teacher, jax.random.randint(next(keys), (rows,), 0, classes)


def _kl(student: Model, teacher: Model, _: jax.Array, mask: Any = None) -> jax.Array:
    p = dx.LinearLogits(*teacher)
    q = dx.LinearLogits(*student)
    return dx.kl_divergence(p, q, mask=mask, reduction="mean")


def _cross_entropy(student: Model, _: Any, labels: jax.Array, mask: Any = None) -> jax.Array:
    return dx.cross_entropy(
        dx.Labels(labels), dx.LinearLogits(*student), mask=mask, reduction="mean"
    )


def _log_prob(student: Model, _: Any, labels: jax.Array, mask: Any = None) -> jax.Array:
    return dx.token_statistics(dx.LinearLogits(*student), labels, mask=mask).log_prob.mean()


def _five_terms(student: Model, teacher: Model, labels: jax.Array, mask: Any = None) -> Any:
    def loss(p: dx.Logits, q: dx.Logits, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
        token = dx.token_statistics(q, labels)
        extra = 1e-4 * token.log_normalizer**2 - token.log_prob - 0.01 * token.entropy
        return dx.kl_divergence(p, q) + extra, token.top_class == labels

    forms = dx.LinearLogits(*teacher), dx.LinearLogits(*student)
    return dx.blockwise(loss, *forms, labels, has_aux=True, mask=mask, reduction="mean")


def _step(loss: Function, *inputs: Any) -> Entrant:
    return jax_entrant(jax.value_and_grad(loss, has_aux=loss is _five_terms), *inputs)


def race_terms(seconds: float) -> Iterator[Row]:
    """KL, cross-entropy, z-loss, an entropy bonus and accuracy, against KL alone."""
    inputs = random_models(8192, 256, 50_257)
    entrants = {"KL alone": _step(_kl, *inputs), "five terms": _step(_five_terms, *inputs)}
    yield from race("a step at 8192 × 256 × 50257", entrants, seconds)


def race_masks(seconds: float) -> Iterator[Row]:
    """A traced mask that drops three rows in four, against one that drops none, and no mask."""
    for shape, losses in (
        ((2048, 256, 50_257), (_kl, _five_terms, _log_prob)),
        ((1024, 2048, 32_000), (_cross_entropy,)),
    ):
        inputs = random_models(*shape)
        chance = np.random.default_rng(0).random(shape[0])
        for loss in losses:
            entrants = {
                "75% masked": _step(loss, *inputs, jnp.asarray(chance < 0.25)),
                "none masked": _step(loss, *inputs, jnp.asarray(chance < 1)),
                "no mask": _step(loss, *inputs),
            }
            yield from race(
                f"{loss.__name__[1:]} at {' × '.join(map(str, shape))}", entrants, seconds
            )


def logits_of(hidden: jax.Array, weight: jax.Array) -> jax.Array:
    """The logits in float32."""
    return jnp.dot(hidden, weight, preferred_element_type=jnp.float32)


def _products(models: list[Model], cotangent: jax.Array) -> Any:
    """Each model's logits, and the two gradients of the first."""
    hidden, weight = models[0]
    backward = jax.vjp(logits_of, hidden, weight)[1](cotangent)
    return [logits_of(*model) for model in models], backward


def _torch_step(model: Model, labels: jax.Array, chunked: bool) -> Entrant:
    import torch

    hidden, weight = (torch.from_dlpack(x).requires_grad_() for x in (model[0], model[1].T))
    options = torch.nn.LinearCrossEntropyOptions() if chunked else None
    loss = partial(
        torch.nn.functional.linear_cross_entropy,
        hidden,
        weight,
        torch.from_dlpack(labels).long(),
        options=options,
    )
    return Entrant(lambda: torch.autograd.grad(loss(), (hidden, weight))[0].cpu())


def _optax(student: Model, _: Any, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits_of(*student), labels).mean()


def _tokamax(student: Model, _: Any, labels: jax.Array) -> jax.Array:
    import tokamax
    from absl import flags

    flags.FLAGS.mark_as_parsed()  # Or tokamax would read this program's command line.
    return tokamax.linear_softmax_cross_entropy_loss(
        student[0], labels, student[1], reduction="mean"
    )


def _ejkernel(student: Model, teacher: Model, _: jax.Array) -> jax.Array:
    from ejkernel.modules.operations import fused_kl_divergence

    return fused_kl_divergence(logits_of(*student), logits_of(*teacher)).loss


def race_width(seconds: float) -> Iterator[Row]:
    """A step at a real model's width, against its matrix products and the peers that import."""
    for dtype in ("float32", "bfloat16"):
        inputs = student, teacher, labels = random_models(1024, 2048, 32_000, dtype)
        for name, models, losses in (
            (
                "cross-entropy",
                [student],
                {"divax": _cross_entropy, "optax": _optax, "tokamax": _tokamax},
            ),
            ("KL", [student, teacher], {"divax": _kl, "ejkernel": _ejkernel}),
        ):
            entrants = {x: _step(loss, *inputs) for x, loss in losses.items() if installed(x)}
            entrants[FLOOR] = jax_entrant(_products, models, logits_of(*student))
            # A CPU without bfloat16 instructions would only show torch's slow fallback.
            in_torch = dtype == "float32" or jax.default_backend() != "cpu"
            if len(models) == 1 and in_torch and installed("torch"):
                entrants["torch"] = _torch_step(student, labels, chunked=False)
                entrants["torch, chunked"] = _torch_step(student, labels, chunked=True)
            yield from race(f"{name} at 1024 × 2048 × 32000, {dtype}", entrants, seconds)
