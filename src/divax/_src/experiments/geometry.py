"""Steps in a model's parameters that do not depend on their units.

Q's Fisher matrix F is the Hessian of KL, so it says how far a step moves Q. The natural gradient
F⁻¹g is the steepest direction by that measure. Everything here needs only products F v.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from optax import Params

from divax._src.adapters.registry import Distribution, as_form
from divax._src.categorical.base import Categorical
from divax._src.categorical.logits import Logits
from divax._src.categorical.pairing import log_probabilities
from divax._src.categorical.weights import Probabilities
from divax._src.core.form import Form, working_dtype
from divax._src.families.mixture import Mixture
from divax._src.measures.kl import kl_divergence

Model = Callable[[Params], Distribution]

# Keeps F invertible where parameters are redundant, as a shift of all logits is.
DAMPING = 1e-5
# Each sweep halves the error in log(unit), so these cover float32's range.
SWEEPS = 8
# A line search bisects log2(step), where a step of 1 is a unit of some parameter.
_SHORTEST = -60.0
_BISECTIONS = 11


def log_probs(q: Categorical) -> Array:
    """`log_probabilities`, by a few plain operations where they serve, as those compile quickly."""
    if isinstance(q, Probabilities):
        x = q.x.astype(working_dtype(q.x))
        logs = jnp.log(jnp.where(x == 0, 1, x)) - jnp.log(x.sum(-1, keepdims=True))
        return jnp.where(x == 0, -jnp.inf, logs)
    if not (isinstance(q, Logits) and q.is_plain):
        return log_probabilities(q)
    logits = q.x.astype(working_dtype(q.x))
    # The maximum keeps its derivative, so that a class with nearly all the mass loses no digits.
    logits = logits - jnp.max(logits, -1, keepdims=True)
    return logits - jnp.log(jnp.exp(logits).sum(-1, keepdims=True))


def separation(a: Form, b: Form) -> Array:
    """KL(a‖b), as a mean over the rows. For categorical forms, to about 1e-7."""
    if isinstance(a, Mixture) and isinstance(b, Mixture):
        # It has no closed form. This bound is the KL of an outcome and its component together.
        parts = jnp.exp(a.log_weights) * kl_divergence(a.components, b.components)
        return separation(a.weights, b.weights) + jnp.mean(parts.sum(-1))
    if not (isinstance(a, Categorical) and isinstance(b, Categorical)):
        return jnp.mean(kl_divergence(a, b))
    log_a = log_probs(a)
    log_b = log_probs(b)
    mass = jnp.exp(log_a)
    terms = jnp.exp(log_b) - mass + mass * jnp.where(mass > 0, log_a - log_b, 0)
    return jnp.mean(terms.sum(-1))


class FlatModel:
    """A model whose parameters are one vector, of float32 or wider.

    Attributes:
        start: The parameters that it was built with.
        origin: Q there.
        rows: How many distributions Q holds.
    """

    def __init__(self, model: Model, params: Params) -> None:
        self._model = model
        self._stored, self._unravel = _ravel(params)
        self.start = self.flatten(params)
        self.origin = self(self.start)
        self.rows = math.prod(self.origin.batch_shape)

    def flatten(self, tree: Params) -> Array:
        """A pytree like the parameters, as a vector."""
        return _ravel(tree)[0].astype(working_dtype(self._stored))

    def unflatten(self, x: Array) -> Params:
        """The inverse of `flatten`."""
        return self._unravel(x.astype(self._stored.dtype))

    def __call__(self, x: Array) -> Form:
        return as_form(self._model(self.unflatten(x)), "the model's result")

    def fisher(self, vector: Array) -> Array:
        """The product with F at the start, of the sum of the rows' KLs."""
        gradient = jax.grad(lambda x: self.rows * separation(self.origin, self(x)))
        return jax.jvp(gradient, (self.start,), (vector,))[1]

    def next_float(self, unit: Array) -> Array:
        """log2 of the step, in units, that reaches every parameter's next float; at least 0."""
        spacing = abs(self.start) * float(jnp.finfo(self._stored.dtype).eps)
        return jnp.log2(jnp.maximum(jnp.max(spacing / unit), 1))


def _ravel(tree: Params) -> tuple[Array, Callable[[Array], Any]]:
    with jax.numpy_dtype_promotion("standard"):
        flat, unravel = ravel_pytree(tree)
    return flat, jax.numpy_dtype_promotion("standard")(unravel)


def first_units(params: Params) -> Array:
    """A guess for `natural_units` to refine."""
    flat = _ravel(params)[0]
    return jnp.maximum(abs(flat), 1).astype(working_dtype(flat))


def _noise(shape: tuple[int, int], dtype: np.dtype) -> Array:
    """Fixed numbers from -1 to 1 with no pattern: a hash, as `jax.random` is slow to compile."""
    bits = (lax.iota(np.uint32, math.prod(shape)) + 1) * np.uint32(0x9E3779B1)
    bits = (bits ^ (bits >> 15)) * np.uint32(0x85EBCA6B)
    return (bits.astype(dtype) / 2.0**31 - 1).reshape(shape)


def natural_units(model: FlatModel, unit: Array, sweeps: int | Array = SWEEPS) -> Array:
    """Refines `unit` toward 1/√diag(F): the change in each parameter that is worth about a nat.

    With U = diag(unit), each sweep divides a unit by the square root of the size of its row of
    U F U, which a few products with noise give. At the fixed point every row has size 1.
    """

    def sweep(_: int, unit: Array) -> Array:
        noise = _noise((4, len(unit)), unit.dtype)
        products = jax.vmap(lambda z: unit * model.fisher(unit * z))(noise)
        size = jnp.fmin(jnp.max(abs(products), 0), 1e30)
        return jnp.where(size > 0, unit * lax.rsqrt(size), unit)

    return lax.fori_loop(0, sweeps, sweep, unit)


def scaled_to_one(x: Array) -> tuple[Array, Array]:
    """`x` over its largest magnitude, so that no square of it overflows; and that magnitude."""
    largest = jnp.max(abs(x))
    return x / jnp.where(largest > 0, largest, 1), largest


def natural_direction(
    model: FlatModel,
    unit: Array,
    gradient: Array,
    iterations: int | Array,
    damping: float = DAMPING,
) -> tuple[Array, Array]:
    """-(F + damping / unit²)⁻¹ gradient: a direction of at most one unit, and its multiplier.

    These are conjugate gradients, in units. Unlike `jax.scipy`'s, they stop where rounding leaves
    F with no positive curvature, so that the direction is always downhill.
    """
    target, size = scaled_to_one(-unit * gradient)

    def iterate(state: Any) -> Any:
        count, x, residual, search, square = state
        product = unit * model.fisher(unit * search) + damping * search
        curvature = jnp.sum(search * product)
        rate = jnp.where(curvature > 0, square / curvature, (count == 0).astype(x.dtype))
        residual = residual - rate * product
        left = jnp.where(curvature > 0, jnp.sum(residual**2), 0)
        return count + 1, x + rate * search, residual, residual + left / square * search, left

    first = 0, jnp.zeros_like(target), target, target, jnp.sum(target**2)
    solution = lax.while_loop(lambda s: (s[0] < iterations) & (s[-1] > 1e-12), iterate, first)[1]
    direction, length = scaled_to_one(solution)
    return unit * direction, size * length


def without_reversals(direction: Array, last: Array, gradient: Array, unit: Array) -> Array:
    """`direction` without the parameters that it sends back, if what is left is still downhill.

    Line searches zigzag across a kink or a narrow valley. The other parameters lead along it.
    """
    onward = jnp.where(jnp.sign(direction) * jnp.sign(last) < 0, 0, direction)
    onward = unit * scaled_to_one(onward / unit)[0]
    return jnp.where(jnp.sum(onward * gradient) < 0, onward, direction)


def bisect(
    probe: Callable[[Array, Array], tuple[Array, Array]], longest: Array, size: int
) -> tuple[Array, Array]:
    """What was measured on each side of the step at which a line stops being passable.

    `probe(step, passed)` says whether the line is passable there, and measures `size` numbers.
    `passed` is those numbers at the longest passable step so far, and `inf` at first. Steps are at
    most `2**longest`, and are found to about 2%. If the line is passable nowhere, both results are
    of the shortest step; if everywhere, the second is.
    """

    def halve(state: tuple[Array, Array]) -> tuple[Array, Array]:
        (count, log_step, width), sides = state
        passable, measured = probe(jnp.exp2(log_step), sides[0])
        is_first = count == 0
        sides = jnp.where((jnp.stack([passable, ~passable]) | is_first)[:, None], measured, sides)
        count = jnp.where(is_first & ~passable, _BISECTIONS, count) + 1
        return jnp.stack([count, log_step + jnp.where(passable, width, -width), width / 2]), sides

    # XLA compiles a kernel for each array that a loop carries, so the numbers are stacked.
    first = jnp.array([0, _SHORTEST, (longest - _SHORTEST) / 2], longest.dtype)
    sides = jnp.full((2, size), jnp.inf, longest.dtype)
    low, high = lax.while_loop(lambda s: s[0][0] <= _BISECTIONS, halve, (first, sides))[1]
    return low, high
