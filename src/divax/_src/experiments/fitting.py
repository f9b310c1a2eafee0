"""Fits Q under one objective or several, and says whether each fit has converged."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from optax import Params

from divax._src.adapters.registry import Distribution, as_form
from divax._src.categorical.base import Categorical
from divax._src.experiments.convergence import (
    distance,
    remaining_distance,
    remaining_distance_in_noise,
)
from divax._src.experiments.free import FreeModel
from divax._src.experiments.geometry import FlatModel, Model, log_probs
from divax._src.experiments.loop import History, optimise
from divax._src.experiments.optimizers import Optimizer
from divax._src.experiments.task import Arrays, Objective, Row, Task, pose
from divax._src.families.bernoulli import Bernoulli


class Fit(NamedTuple):
    """The outcome of `fit`.

    Attributes:
        q: The final Q: probabilities if it is categorical, and otherwise its form.
        params: The final parameters.
        converged: Whether `remaining` is within the tolerance.
        gradient: The largest entry of the final gradient, in magnitude. For free logits under
            cross-entropy or KL, that is the largest `|q - p|`.
        history: H(P), H(P, Q), KL(P‖Q) and the objective along the way.
        remaining: How far Q can still move while the objective falls: the KL of that move in
            nats, or without a key the largest change in a probability if that is more. It does
            not depend on the parameters' units, or on the objective's scale or offset. It is an
            estimate from below, and the search for it stops at 0.01 or ten times the tolerance.
            It is NaN if the final objective or its gradient is not finite.
        params_history: With `keep_params=True`, the parameters before the first step and after
            each, along a new first axis.
    """

    q: Distribution
    params: Params
    converged: Array
    gradient: Array
    history: History
    remaining: Array
    params_history: Params = None


def fit(
    p: Distribution,
    objective: Objective | None = None,
    *,
    init: Any = None,
    model: Model | None = None,
    optimizer: Optimizer | None = None,
    steps: int = 1000,
    tolerance: float | None = None,
    key: Array | None = None,
    keep_params: bool = False,
    progress: bool | None = None,
) -> Fit:
    """Minimises `objective(p, q)` over Q, in a compiled loop.

    Without a `model`, Q is free and each row of a distribution `p` is a problem with its own
    optimizer state. Otherwise there is one task, and the mean of the objective is minimised.

    Args:
        p: The target: a distribution in any form, with classes last. Or, with `init`, anything
            that the objective takes, such as a log-density function or a data set.
        objective: Any measure, or any function of `(p, q)`. By default cross-entropy, or KL for
            a family that has only that.
        init: The first Q, in any form (uniform or standard by default); or the first parameters
            of `model`.
        model: A function from parameters to Q.
        optimizer: An optax optimizer. By default `natural_gradient` if Q is a free family, and
            otherwise Adam.
        steps: The number of updates.
        tolerance: The largest `Fit.remaining` that counts as converged: 1e-4, or 1e-2 with a key.
        key: For a noisy objective, which is then called as `objective(p, q, key)` with a new key
            at each step.
        keep_params: Whether to fill `Fit.params_history`.
        progress: Whether to show a progress bar. By default, on a terminal after a second.

    Examples:
        >>> from divax.experiments import fit
        >>> result = fit([0.6, 0.3, 0.1])
        >>> print(result.converged, result.q)
        True [0.6 0.3 0.1]
    """
    return fit_each(
        p, [objective], init, model, optimizer, steps, tolerance, key, keep_params, progress
    )[0]


def default_tolerance(tolerance: float | None, key: Array | None) -> float:
    """Noise leaves a fit about 1/steps nats from its optimum, so it gets a wider tolerance."""
    return (1e-4 if key is None else 1e-2) if tolerance is None else tolerance


def fit_each(
    p: Distribution,
    objectives: Sequence[Objective | None],
    init: Any,
    model: Model | None,
    optimizer: Optimizer | None,
    steps: int,
    tolerance: float | None,
    key: Array | None,
    keep_params: bool,
    progress: bool | None,
    witnesses: Sequence[Objective] = (),
) -> list[Fit]:
    """`fit` under each objective and then each witness, in one compiled program.

    A witness should have the first objective's optimum, and is judged by that objective.
    """
    if not 0 <= operator.index(steps) < 2**31 - 1:
        raise ValueError(f"steps must be 0 or more, and under 2**31, not {steps}.")
    task, inputs, init = pose(
        p, (*objectives, *witnesses), init, model, optimizer, key, steps, keep_params
    )
    judged = dataclasses.replace(task, objectives=task.objectives[: len(objectives)])

    def one(inputs: Arrays) -> Fit:
        check = functools.partial(_check_start, task, inputs, init)
        params, records = optimise(task, inputs, init, progress, check)
        values = records.history.objective
        if inputs.which >= len(objectives):
            inputs = inputs._replace(which=np.int32(0))
        q, converged, size, remaining = _judge(
            judged, inputs, params, values, default_tolerance(tolerance, key)
        )
        return Fit(q, params, converged, size, records.history, remaining, records.params)

    return [one(inputs._replace(which=np.int32(which))) for which in range(len(task.objectives))]


def _check_start(task: Task, inputs: Arrays, init: Any, params: Params, is_nan: bool) -> None:
    """Raises on invalid values, which the compiled loop can only turn into NaN."""
    is_free = isinstance(task.model, FreeModel)
    if is_nan:
        p = task.target(inputs)
        q = init if is_free and init is not None else task.model(params)
        task.terms(p, q)
        if not task.batch:
            task.for_rows(functools.partial(_evaluate, task), inputs, params)
    if is_free and any(np.isinf(x).any() for x in jax.tree.leaves(params)):
        raise ValueError(
            "init gives a class no mass, which no step can change. Give each class a little."
        )


def _evaluate(task: Task, row: Row, params: Params) -> Array:
    return task.objectives[row.which](*task.arguments(row, row.key, params))


@functools.partial(jax.jit, static_argnums=0)
def _judge(task: Task, inputs: Arrays, params: Params, values: Array, tolerance: Array) -> Any:
    judge = functools.partial(_judge_row, task, tolerance)
    q, size, remaining = task.for_rows(judge, inputs, params, values[0], values[-1])
    return q, remaining <= tolerance, size, remaining


def _judge_row(
    task: Task, tolerance: Array, row: Row, params: Params, first: Array, last: Array
) -> tuple[Any, Array, Array]:
    """The final Q, the gradient's largest entry, and `Fit.remaining`."""
    model = FlatModel(task.model, lax.stop_gradient(params))

    def gradient(x: Array, key: Array | None = None) -> Array:
        values, tree = task.values_and_gradient(row, key, model.unflatten(x))
        slopes = lax.stop_gradient(model.flatten(tree))
        # Past the edge of a family's support, the objective is infinite and its slope may not be.
        has_edges = not isinstance(model.origin, Categorical)
        return jnp.where(jnp.isfinite(values).all(), slopes, jnp.nan) if has_edges else slopes

    if row.key is None:
        remaining, size = remaining_distance(gradient, model, tolerance)
    else:
        # About as many keys as the fit had, so that the test is as precise as the fit can be.
        count = min(max(task.steps // 2, 256), 4096)
        keys = jax.random.split(jax.random.fold_in(row.key, task.steps + 1), (2, count))
        remaining, size = remaining_distance_in_noise(gradient, model, tolerance, keys)
    q = as_form(task.model(params), "the model's result")
    if row.key is None and (ideal := task.ideal(row, params)) is not None:
        # A slope cannot tell an optimum from a plateau, such as a saturated softmax. P itself can.
        best = jnp.mean(task.values(row, None, ideal))
        is_better = jnp.mean(last) - best > tolerance * abs(jnp.mean(first) - best)
        apart = distance(task.model(ideal), q).astype(remaining.dtype)
        remaining = jnp.maximum(remaining, jnp.where(is_better, apart, 0))
    remaining = jnp.where(jnp.isfinite(size) & jnp.isfinite(last).all(), remaining, jnp.nan)
    final: Any = q
    if isinstance(q, Categorical) and not isinstance(q, Bernoulli):
        final = jnp.exp(log_probs(q))
    return final, size, remaining
