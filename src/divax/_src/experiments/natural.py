"""Natural gradient descent, as an optax optimizer."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from optax import Params

from divax._src.core.form import Form, positive_integer
from divax._src.experiments.geometry import (
    DAMPING,
    SWEEPS,
    FlatModel,
    Model,
    bisect,
    first_units,
    natural_direction,
    natural_units,
    scaled_to_one,
    separation,
    without_reversals,
)

# Noise rarely points one way so many times in a row.
_STREAK = 10


class NaturalGradientState(NamedTuple):
    """What `natural_gradient` remembers. All but the first have one entry for each parameter.

    Attributes:
        updates: The number of updates.
        unit: The change that is worth about a nat.
        step: The last change.
        streak: How many changes in a row had its sign.
    """

    updates: Array
    unit: Array
    step: Array
    streak: Array


def natural_gradient(
    learning_rate: optax.ScalarOrSchedule | None = None,
    *,
    model: Model | None = None,
    damping: float = DAMPING,
    iterations: int = 32,
    reduction: Literal["mean", "sum"] = "mean",
) -> optax.GradientTransformationExtraArgs:
    """An optax optimizer that steps along -(F + λD)⁻¹ g, where F is Q's Fisher matrix.

    D is close to F's diagonal, so the steps do not depend on the parameters' units. F is never
    built: conjugate gradients need only its products with vectors.

    Args:
        learning_rate: A number or a schedule. For cross-entropy or KL in nats, 1 is a Newton step
            near the optimum. Steps start cautiously, changing Q by about one nat, and grow in a
            parameter that keeps moving the same way. With `None`, a line search of 12 gradients
            sets each step, whatever the scale of the loss. `update` then needs `value_fn=`, the
            loss as a function of the parameters.
        model: A function from parameters to Q. `fit` supplies its own.
        damping: λ.
        iterations: The most conjugate-gradient iterations in a step.
        reduction: Whether the loss is the `"mean"` or the `"sum"` over Q's rows.

    Examples:
        >>> import optax
        >>> from divax.experiments import natural_gradient
        >>> model = lambda x: dx.Normal(x[0], jnp.exp(x[1]))
        >>> loss = lambda x: dx.kl_divergence(dx.Normal(170.0, 10.0), model(x))
        >>> optimizer = natural_gradient(1.0, model=model)
        >>> @jax.jit
        ... def step(params, state):
        ...     updates, state = optimizer.update(jax.grad(loss)(params), state, params)
        ...     return optax.apply_updates(params, updates), state
        >>> params = jnp.zeros(2)
        >>> state = optimizer.init(params)
        >>> for _ in range(30):
        ...     params, state = step(params, state)
        >>> print(f"{params[0]:.2f} {jnp.exp(params[1]):.2f}")
        170.00 10.00
    """
    iterations = positive_integer(iterations, "iterations")
    if model is not None and not callable(model):
        raise TypeError(f"model must be a function from parameters to Q, not {model!r}.")
    if reduction not in ("mean", "sum"):
        raise ValueError(f"reduction must be 'mean' or 'sum', not {reduction!r}.")
    if not damping >= 0:
        raise ValueError(f"damping must be 0 or more, not {damping}.")

    def init(params: Params) -> NaturalGradientState:
        unit = first_units(params)
        zeros = jnp.zeros_like(unit)
        return NaturalGradientState(jnp.zeros((), jnp.int32), unit, zeros, zeros)

    def update(
        updates: Params,
        state: NaturalGradientState,
        params: Params = None,
        *,
        model: Model | None = model,
        value_fn: Callable[[Params], Array] | None = None,
        mean_over: int | None = None,
        **_: object,
    ) -> tuple[Any, NaturalGradientState]:
        if params is None or model is None:
            raise ValueError(
                "natural_gradient needs to know Q. Outside fit, build it with model=, a function "
                "from parameters to Q, and call update(gradient, state, params)."
            )
        if learning_rate is None and value_fn is None:
            raise ValueError(
                "natural_gradient's line search needs the loss. Pass value_fn= to update, or "
                "give a learning_rate."
            )
        flat = FlatModel(model, params)
        gradient = flat.flatten(updates)
        unit = natural_units(flat, state.unit, jnp.where(state.updates == 0, SWEEPS, 1))
        direction, length = natural_direction(flat, unit, gradient, iterations, damping)
        streak = jnp.where(jnp.sign(direction) == jnp.sign(state.step), state.streak + 1, 0)
        if learning_rate is not None:
            if mean_over is None:
                mean_over = flat.rows if reduction == "mean" else 1
            rate = learning_rate(state.updates) if callable(learning_rate) else learning_rate
            if isinstance(rate, Form):
                raise TypeError("The first argument is the rate. Pass the model as model=.")
            wanted = jnp.asarray(rate, length.dtype) * mean_over * length
            steady = jnp.where(streak < _STREAK, 0, state.step)
            step = _shortened(flat, unit, direction, wanted, steady)
        else:
            assert value_fn is not None
            # One step in three leads along a kink or a valley.
            last_step = jnp.where(state.updates % 3 == 2, state.step, 0)
            direction = without_reversals(direction, last_step, gradient, unit)
            last = jnp.log2(jnp.max(abs(state.step) / unit))
            longest = jnp.maximum(last, flat.next_float(unit)) + 3
            step = _line_search(lambda x: value_fn(flat.unflatten(x)), flat, direction, longest)
        count = optax.safe_increment(state.updates)
        return flat.unflatten(step), NaturalGradientState(count, unit, step, streak)

    return optax.GradientTransformationExtraArgs(init, update)


def _shortened(
    flat: FlatModel, unit: Array, direction: Array, wanted: Array, steady: Array
) -> Array:
    """`wanted * direction`, cut down to where F still describes Q.

    That is a unit for one parameter, and less for each of many, as their noise compounds. But Q
    may be a million units from P, so a parameter may double its last step if that is `steady`.
    """
    norm = jnp.sqrt(jnp.maximum(jnp.sum((direction / unit) ** 2), 1))
    safe = jnp.minimum(wanted, jnp.minimum(len(unit) ** 0.25 / (2 * norm), 1))
    expected = jnp.maximum((safe * norm) ** 2 / flat.rows, 1)

    def is_too_far(size: Array) -> Array:
        # A rare class has a huge unit, and a step of one would give it all the mass.
        moved = separation(flat.origin, flat(flat.start + size * direction))
        return (moved > expected) & (size > 1e-20)

    safe = lax.while_loop(is_too_far, lambda size: size / 2, safe)
    sizes = jnp.clip(2 * abs(steady), safe * abs(direction), wanted * abs(direction))
    return jnp.where(direction == 0, 0, jnp.sign(direction) * sizes)


def _line_search(
    loss: Callable[[Array], Array], flat: FlatModel, direction: Array, longest: Array
) -> Array:
    """The step at which the loss stops falling. Its slope tells that long after its value does."""

    def probe(step: Array, passed: Array) -> tuple[Array, Array]:
        # Rounded, so that the update lands on exactly the point that was tried.
        move = (flat.start + step * direction) - flat.start
        value, gradient = jax.value_and_grad(loss)(flat.start + move)
        slope = jnp.sum(scaled_to_one(gradient)[0] * direction)
        value = value.astype(step.dtype)
        # Beyond a hill or the edge of a support, the slope may be downhill again.
        is_lower = jnp.isfinite(value) & (value <= passed[0] + 1e-4 * abs(passed[0]))
        first = jnp.where(jnp.isinf(passed[1]), value, passed[1])
        return (slope < 0) & is_lower, jnp.append(jnp.stack([value, first]), move)

    short, long = bisect(probe, longest, 2 + len(direction))
    # Between the two, a coarsely rounded parameter may have jumped to its best value.
    best = jnp.where(long[0] < short[0], long, short)
    # Creeping up to an edge for no gain would leave it to rounding which side Q is on.
    return jnp.where(jnp.isfinite(long[0]) | (best[0] < best[1]), best[2:], 0)
