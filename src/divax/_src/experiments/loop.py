"""The optimisation loop: compiled, and outside `jit` run a fraction of a second at a time."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from optax import OptState, Params
from tqdm import tqdm

from divax._src.core.problems import is_concrete
from divax._src.experiments import optimizers
from divax._src.experiments.task import Arrays, Row, Task

# Python sees Ctrl-C only between compiled calls, so none should take much longer than this.
_CHUNK_SECONDS = 0.2


class History(NamedTuple):
    """What was measured before the first step and after each: shape `(steps + 1, *batch)`.

    A term is `None` if it has no closed form for P and Q.
    """

    entropy: Array
    cross_entropy: Array
    kl_divergence: Array
    objective: Array


class Run(NamedTuple):
    """The optimizer's iterate and state for the next step, and the parameters last measured."""

    iterate: Params
    state: OptState
    params: Params


class Record(NamedTuple):
    """What is kept of each step. `params` is `None` unless it was asked for."""

    history: History
    params: Params


def _step(task: Task, count: Array | int, row: Row, run: Run) -> tuple[Run, Record]:
    """Measures the parameters, and proposes the next. A fit's last proposal is dropped."""
    key = row.key_at(count)
    trained = optimizers.trained_params(run.iterate)
    params = optimizers.final_params(run.iterate, run.state)
    values, gradient = task.values_and_gradient(row, key, trained)

    def loss(params: Params) -> Array:
        return jnp.mean(task.values(row, key, params))

    proposal = optimizers.advance(
        task.optimizer, run.iterate, run.state, loss, task.model, values, gradient
    )
    if params is not trained:
        values = task.values(row, key, params)
    terms: Any = task.terms(row.p, task.model(params))
    record = Record(History._make((*terms, values)), params if task.keep_params else None)
    return Run(*proposal, params), record


@functools.partial(jax.jit, static_argnums=0)
def _step_rows(task: Task, inputs: Arrays, count: Array | int, run: Run) -> tuple[Run, Record]:
    return task.for_rows(functools.partial(_step, task, count), inputs, run)


@functools.partial(jax.jit, static_argnums=0)
def _begin(task: Task, inputs: Arrays, init: Any) -> tuple[Run, Record]:
    """The first state, and room for every step's record."""

    def first(row: Row, params: Params) -> Run:
        return Run(*optimizers.begin(task.optimizer, params), params)

    run = task.for_rows(first, inputs, task.first_params(inputs, init))
    run = jax.tree.map(lambda x: lax.convert_element_type(x, x.dtype), run)  # No weak types.
    record = jax.eval_shape(_step_rows, task, inputs, np.int32(0), run)[1]
    return run, jax.tree.map(lambda x: jnp.zeros((task.steps + 1, *x.shape), x.dtype), record)


@functools.partial(jax.jit, static_argnums=0, donate_argnames="records")
def _chunk(
    task: Task, inputs: Arrays, run: Run, records: Record, first: Array | int, last: Array | int
) -> tuple[Run, Record, Array]:
    """Takes steps `first` to `last`, and says whether the fit began at a NaN."""

    def step(count: Array, carry: tuple[Run, Record]) -> tuple[Run, Record]:
        run, record = _step_rows(task, inputs, count, carry[0])
        return run, jax.tree.map(lambda all, x: all.at[count].set(x), carry[1], record)

    run, records = lax.fori_loop(first, last, step, (run, records))
    return run, records, jnp.isnan(records.history.objective[0]).any()


def _is_traced(task: Task, inputs: Arrays, run: Run) -> bool:
    """Whether a transform is being applied to the fit, perhaps only through a closure."""
    step = jax.make_jaxpr(_step_rows, static_argnums=0)(task, inputs, np.int32(0), run)
    return not all(map(is_concrete, jax.tree.leaves((inputs, run, step.consts))))


def optimise(
    task: Task,
    inputs: Arrays,
    init: Any,
    progress: bool | None,
    check: Callable[[Any, bool], None],
) -> tuple[Any, Record]:
    """The final parameters, and each step's record.

    `check(first_params, is_nan)` may raise after the first step, so that no time is wasted.
    """
    run, records = _begin(task, inputs, init)
    total = task.steps + 1
    first_params = run.params
    if _is_traced(task, inputs, run):
        counts = jnp.arange(total, dtype=np.int32)
        run, records = lax.scan(lambda run, n: _step_rows(task, inputs, n, run), run, counts)
        return run.params, records

    done = 0
    size = 1
    hidden = None if progress is None else not progress
    with tqdm(total=total, unit="step", leave=False, disable=hidden, delay=not progress) as bar:
        while done < total:
            size = min(size, total - done)
            began = time.perf_counter()
            span = np.int32(done), np.int32(done + size)
            run, records, is_nan = jax.block_until_ready(_chunk(task, inputs, run, records, *span))
            if done == 0:
                check(first_params, bool(is_nan))
            done += size
            bar.update(size)
            speedup = _CHUNK_SECONDS / (time.perf_counter() - began)
            size = max(1, int(size * min(speedup, 8)))
    return run.params, records
