"""What a fit minimises: reads P, Q and the objectives, and splits them into separate rows."""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from optax import Params

from divax._src.adapters.registry import Distribution, as_form
from divax._src.categorical.weights import Probabilities
from divax._src.core.closures import trace
from divax._src.core.form import Form, working_dtype
from divax._src.core.indexes import check_indexes
from divax._src.estimators.monte_carlo import Estimate
from divax._src.experiments.free import (
    FreeModel,
    default_start,
    from_parameters,
    has_units,
    is_whole,
    to_parameters,
)
from divax._src.experiments.geometry import Model, separation
from divax._src.experiments.optimizers import Optimizer, optimizer_for
from divax._src.measures.cross_entropy import cross_entropy
from divax._src.measures.decompose import decompose
from divax._src.measures.kl import kl_divergence

Objective = Callable[..., Array]
Terms = Callable[[Any, Any], tuple[Array | None, Array | None, Array | None]]


class Arrays(NamedTuple):
    """The traced half of a fit: P's arrays, the key if any, and which objective to minimise."""

    arrays: list[Any]
    key: Array | None
    which: Array | np.int32


class Row(NamedTuple):
    """One problem with its own parameters: its P, as the objective takes it, and its key."""

    p: Distribution
    key: Array | None
    which: Array | np.int32

    def key_at(self, step: int | Array) -> Array | None:
        """A new key for each step."""
        return None if self.key is None else jax.random.fold_in(self.key, step)


@dataclass(frozen=True)
class _ByIdentity:
    """Lets an object that cannot be hashed be part of a static argument."""

    value: Any

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and self.value is other.value


@dataclass(frozen=True)
class Task:
    """The static half of a fit. Its objectives share one compiled program.

    Attributes:
        structure: P's pytree structure.
        constants: P's leaves, with `None` for each array.
        terms: Gives H(P), H(P, Q) and KL(P‖Q), or `None` for each that cannot be computed.
        batch: The shape of the rows that are fitted separately.
        fingerprint: What the functions compute now. `jit` knows them only by identity, and would
            miss new data in a variable that they read.
    """

    objectives: tuple[Objective, ...]
    model: Model
    optimizer: Optimizer
    steps: int
    keep_params: bool
    structure: Any
    constants: tuple[_ByIdentity | None, ...]
    terms: Terms
    batch: tuple[int, ...]
    fingerprint: Hashable = None

    def target(self, inputs: Arrays) -> Any:
        """P."""
        leaves = zip(inputs.arrays, self.constants, strict=True)
        return self.structure.unflatten([x if c is None else c.value for x, c in leaves])

    def for_rows(self, function: Callable[..., Any], inputs: Arrays, *arguments: Any) -> Any:
        """`function(row, *arguments)` for each `Row`. The arguments have the batch's axes first."""
        p = self.target(inputs)

        def one(index: Array, *arguments: Any) -> Any:
            own = p
            key = inputs.key
            if self.batch:
                own = p.row_reader(self.batch)(index)
                key = None if key is None else jax.random.fold_in(key, index)
            own = own.x if isinstance(own, Probabilities) else own
            return function(Row(own, key, inputs.which), *arguments)

        return self._over_indices(one, *arguments)

    def _over_indices(self, function: Callable[..., Any], *arguments: Any) -> Any:
        for _ in self.batch:
            function = jax.vmap(function)
        return function(jnp.arange(math.prod(self.batch)).reshape(self.batch), *arguments)

    def first_params(self, inputs: Arrays, init: Any) -> Params:
        """Each row's first parameters."""
        if not isinstance(self.model, FreeModel):
            return init
        start = default_start(self.target(inputs)) if init is None else init
        if not self.batch:
            return to_parameters(start)
        return self._over_indices(lambda index: to_parameters(start.row_reader(self.batch)(index)))

    def ideal(self, row: Row, params: Params) -> Any:
        """The parameters at which Q is P, if Q is free and of P's kind. Otherwise `None`."""
        if not isinstance(self.model, FreeModel) or self.terms is _no_terms:
            return None
        if not is_whole(p := as_form(row.p, "p")):
            return None
        ideal = to_parameters(p)
        kinds = [
            jax.tree.map(jnp.shape, x) for x in (from_parameters(p, ideal), self.model(params))
        ]
        if jax.tree.flatten(kinds[0]) != jax.tree.flatten(kinds[1]):
            return None
        return jax.tree.map(lambda x, like: x.astype(like.dtype), ideal, params)

    def arguments(self, row: Row, key: Array | None, params: Params) -> tuple[Any, ...]:
        """What an objective is called with."""
        return (row.p, self.model(params)) + (() if key is None else (key,))

    def _losses(self, row: Row, key: Array | None, params: Params) -> list[Callable[[Any], Any]]:
        """Each objective's mean and values, in one shape and dtype, as `lax.switch` needs."""

        def values_of(objective: Objective, params: Params) -> Array:
            values = objective(*self.arguments(row, key, params))
            return values.value if isinstance(values, Estimate) else jnp.asarray(values)

        each = [functools.partial(values_of, objective) for objective in self.objectives]
        types = [jax.eval_shape(function, params) for function in each] if len(each) > 1 else []

        def loss(function: Callable[[Params], Array], params: Params) -> tuple[Array, Array]:
            values = function(params)
            shape = np.broadcast_shapes(values.shape, *(x.shape for x in types))
            values = values.astype(working_dtype(values, *types))
            return jnp.mean(values), jnp.broadcast_to(values, shape)

        return [functools.partial(loss, function) for function in each]

    def values(self, row: Row, key: Array | None, params: Params) -> Array:
        """The objective, whose mean is the loss."""
        return lax.switch(row.which, self._losses(row, key, params), params)[1]

    def values_and_gradient(self, row: Row, key: Array | None, params: Params) -> tuple[Array, Any]:
        """The objective, and the gradient of its mean."""
        branches = [jax.grad(loss, has_aux=True) for loss in self._losses(row, key, params)]
        return lax.switch(row.which, branches, params)[::-1]


def _only_kl(p: Distribution, q: Distribution) -> tuple[None, None, Array]:
    return None, None, kl_divergence(p, q)


def _no_terms(p: Distribution, q: Distribution) -> tuple[None, None, None]:
    return None, None, None


def _computable_terms(p: Form | None, q: Form) -> tuple[Terms, tuple[int, ...]]:
    """The most that divax can say about P and Q, and the shape of their rows."""
    candidates: tuple[Terms, ...] = () if p is None else (decompose, _only_kl)
    for terms in candidates:
        # If they do not pair, P is whatever the objective makes of it, and any error is its own.
        with contextlib.suppress(TypeError, ValueError):
            return terms, jax.eval_shape(terms, p, q)[2].shape
    return _no_terms, ()


def _read_target(p: Distribution, init: Any) -> Form | None:
    """P as a form, if it can be one."""
    if init is not None:
        with contextlib.suppress(TypeError, ValueError):
            return as_form(p, "p")
        return None
    if callable(p):
        raise ValueError(
            "p is a function, which does not say what kind of distribution Q is. Pass the first Q "
            "as init=, such as divax.Normal(0.0, 1.0)."
        )
    return as_form(p, "p")


def pose(
    p: Distribution,
    objectives: tuple[Objective | None, ...],
    init: Any,
    model: Model | None,
    optimizer: Optimizer | None,
    key: Array | None,
    steps: int,
    keep_params: bool,
) -> tuple[Task, Arrays, Any]:
    """The arguments of `fit` as a `Task`, its `Arrays`, and what `first_params` takes."""
    if model is not None and init is None:
        raise ValueError("A model needs its first parameters. Pass them as init=.")
    form = _read_target(p, init)
    if model is not None:
        q = jax.eval_shape(lambda x: as_form(model(x), "the model's result"), init)
    elif init is None:
        q = jax.eval_shape(default_start, form)
    else:
        q = init = as_form(init, "init")
        if form is not None:
            check_indexes({"p": form, "init": init}, -1)
    terms, batch = _computable_terms(form, q)
    if 0 in batch:
        raise ValueError(f"p and Q have rows of shape {batch}, so none to fit. Give at least one.")
    try:
        jax.eval_shape(separation, q, q)
    except TypeError as error:
        raise TypeError(
            f"fit measures how far Q moves by KL, which {type(q).__name__} lacks. Define its "
            "_kl_divergence, as in divax.extend.Family."
        ) from error
    if optimizer is None:
        optimizer = optimizer_for(steps, model is None and has_units(q), key is not None)

    is_data = terms is _no_terms and init is not None
    if form is not None and not (is_data and (isinstance(p, tuple) or hasattr(p, "log_prob"))):
        p = form
    leaves, structure = jax.tree.flatten(p)
    arrays = [x if isinstance(x, Array | np.ndarray) else None for x in leaves]
    for objective in objectives:
        _check_takes_key(objective or cross_entropy, key is not None)
    default = kl_divergence if terms is _only_kl else cross_entropy
    task = Task(
        tuple(_hashable(objective or default) for objective in objectives),
        FreeModel(jax.tree.structure(q)) if model is None else _hashable(model),
        optimizer,
        steps,
        keep_params,
        structure,
        tuple(None if x is y else _ByIdentity(x) for x, y in zip(leaves, arrays, strict=True)),
        terms,
        batch if model is None else (),
    )
    inputs = Arrays(arrays, key, np.int32(0))
    return replace(task, fingerprint=_fingerprint(task, inputs, init)), inputs, init


def _fingerprint(task: Task, inputs: Arrays, init: Any) -> Hashable:
    def values(inputs: Arrays, params: Params) -> Any:
        return task.for_rows(lambda row, x: task.values(row, row.key, x), inputs, params)

    types = jax.eval_shape(lambda x, init: (x, task.first_params(x, init)), inputs, init)
    program, closure, _ = trace(values, *types)
    arrays = (_ByIdentity(x) if isinstance(x, Array) else np.asarray(x).tobytes() for x in closure)
    return program.steps, *arrays


def _check_takes_key(objective: Objective, has_key: bool) -> None:
    if not callable(objective):
        raise TypeError(
            f"objective must be a function, such as divax.kl_divergence, not {objective!r}."
        )
    try:
        inspect.signature(objective).bind(*range(2 + has_key))
    except TypeError as error:
        call, remedy = (
            ("objective(p, q, key)", "If it draws no random numbers, leave key out.")
            if has_key
            else ("objective(p, q)", "If it needs a random key, pass key=.")
        )
        raise TypeError(f"fit calls {call}, which fails: {error}. {remedy}") from None


def _hashable(function: Callable[..., Any]) -> Callable[..., Any]:
    return function if isinstance(function, Hashable) else functools.partial(function)
