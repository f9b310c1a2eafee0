"""A user's function as it is at this call: its jaxpr, which is equal to any that does the same.

`jit` knows a function by its identity, and so misses a change in what the function closes over.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import source_info_util
from jax.extend.core import Literal, primitives
from jax.sharding import get_abstract_mesh

from divax._src.core.problems import is_concrete
from divax._src.core.sharding import as_varying, varying_axes

_WITH_CUSTOM_RULES = (primitives.custom_jvp_call_p, primitives.custom_vjp_call_p)
_DEEPEST_RULE = 3


@dataclass(frozen=True)
class Program:
    """A traced function, as a static argument for `jit`.

    Its closure's arrays are the jaxpr's first inputs, and not its constants: they may be tracers,
    which a cached jaxpr must not hold.
    """

    steps: Hashable
    jaxpr: Any = field(compare=False)
    mesh: Any = field(default_factory=get_abstract_mesh)

    def __call__(self, closure: list[Array], *arguments: Any) -> Array:
        """The function's one result."""
        return self.results(closure, *arguments)[0]

    def results(self, closure: list[Array], *arguments: Any) -> list[Array]:
        """The leaves of the function's result."""
        as_traced = self.mesh == get_abstract_mesh() and not self.mesh.manual_axes
        run: Any = jax.core.eval_jaxpr if as_traced else _replay
        # A 16-bit array whose gradient adds up over many blocks has been widened on its way here.
        given = zip([*closure, *jax.tree.leaves(arguments)], self.types, strict=True)
        arrays = [
            x if jax.typeof(x).dtype == t.dtype else jnp.asarray(x, t.dtype) for x, t in given
        ]
        return run(self.jaxpr, [], *arrays)

    @property
    def types(self) -> list[Any]:
        """Those of the closure's arrays, and then of the arguments."""
        return [x.aval for x in self.jaxpr.invars]

    @property
    def numbers(self) -> list[Any]:
        """The Python numbers that its last step takes."""
        inputs = [x for step in self.jaxpr.eqns[-1:] for x in step.invars]
        values = [np.asarray(x.val) for x in inputs if isinstance(x, Literal)]
        return [x.item() for x in values if x.ndim == 0]

    def ends_in(self, function: Callable[..., Any]) -> bool:
        """Whether a function of that name was running at its last step. This is only a hint."""
        return any(
            f"({function.__name__})" in source_info_util.summarize(step.source_info, num_frames=12)
            for step in self.jaxpr.eqns[-1:]
        )


def trace(
    function: Callable[..., Any], *arguments: Any, beside: Any = ()
) -> tuple[Program, list[Any], Any]:
    """Traces `function` anew. Returns its program, the arrays it closes over and its result.

    If `arguments` are only types, `beside` holds the arrays that their values will come from.
    """
    traced, result = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*arguments)
    closure = list(traced.consts)
    differentiable = not all(map(is_concrete, jax.tree.leaves((arguments, closure, beside))))
    jaxpr = traced.jaxpr
    jaxpr = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
    steps = _steps(jaxpr, () if differentiable else None)
    return Program((len(closure), steps), jaxpr), closure, result


def _replay(jaxpr: Any, closure: Sequence[Any], *arguments: Any) -> list[Any]:
    """`eval_jaxpr`, on a mesh or with types that the jaxpr was not traced with.

    Inside `shard_map` an operation needs operands that vary along the same mesh axes. `jnp`
    functions see to that while they are traced. Here, if one operand of a step varies along more
    axes than it did then, the others are made to as well.
    """
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closure, *arguments], strict=True))

    def read(atoms: Any) -> list[Any]:
        return [x.val if isinstance(x, Literal) else known[x] for x in atoms]

    for step in jaxpr.eqns:
        inputs = read(step.invars)
        pairs = zip(inputs, step.invars, strict=True)
        axes = {name for x, then in pairs for name in varying_axes(x) - varying_axes(then.aval)}
        if step.primitive is primitives.jit_p:
            results = _replay(step.params["jaxpr"].jaxpr, step.params["jaxpr"].consts, *inputs)
        elif step.primitive is primitives.cond_p:
            branches = [partial(_replay_varying, x, axes) for x in step.params["branches"]]
            results = lax.switch(inputs[0], branches, *inputs[1:])
        elif step.primitive.name == "pvary":
            results = [as_varying(x, step.params["axes"]) for x in inputs]
        elif step.primitive is primitives.custom_jvp_call_p:
            results = _with_rule(jaxpr, step)(*(as_varying(x, axes) for x in inputs))
        else:
            unsharded = {name: None for name in ("sharding", "out_sharding") if name in step.params}
            results = step.primitive.bind(
                *(as_varying(x, axes) for x in inputs), **step.params | unsharded
            )
        known.update(zip(step.outvars, jax.tree.leaves(results), strict=True))
    return read(jaxpr.outvars)


def _replay_varying(branch: Any, axes: Iterable[str], *arguments: Any) -> list[Any]:
    return [as_varying(x, axes) for x in _replay(branch.jaxpr, branch.consts, *arguments)]


def _alone(jaxpr: Any, step: Any) -> Callable[..., list[Any]]:
    """A step that has a custom derivative, as a function."""
    inputs = step.params["call_jaxpr"].jaxpr.invars
    alone = jaxpr.replace(
        constvars=[], invars=inputs, outvars=step.outvars, eqns=[step.replace(invars=inputs)]
    )
    return partial(jax.core.eval_jaxpr, alone, [])


def _with_rule(jaxpr: Any, step: Any) -> Callable[..., list[Any]]:
    """A `custom_jvp` step as a function that replays its value and its rule."""
    body = step.params["call_jaxpr"]
    inputs = body.jaxpr.invars
    function = jax.custom_jvp(partial(_replay, body.jaxpr, body.consts))

    def rule(primals: Any, tangents: Any) -> Any:
        types = [x.aval for x in inputs], [x.aval.to_tangent_aval() for x in inputs]
        traced = jax.make_jaxpr(partial(jax.jvp, _alone(jaxpr, step)))(*types)
        results = _replay(traced.jaxpr, traced.consts, *primals, *tangents)
        return results[: len(step.outvars)], results[len(step.outvars) :]

    function.defjvp(rule)
    return function


def _constant(x: Any) -> Hashable:
    return jax.typeof(x), np.asarray(x).tobytes()


def _rule(jaxpr: Any, step: Any, within: tuple[Hashable, ...]) -> Hashable:
    """What a step's custom derivative computes. The rule itself is a new object on each trace."""

    def pull_back(*inputs: Array) -> Any:
        results, pull = jax.vjp(_alone(jaxpr, step), *inputs)
        return results, pull(results)

    try:
        traced = jax.make_jaxpr(pull_back)(*(x.aval for x in step.invars))
        first_order = _steps(traced.jaxpr, None), tuple(map(_constant, traced.consts))
    except Exception:  # The rule may never be used. A key that equals no other is always safe.
        return object()
    if first_order in within:  # As is usual, the rule calls the function that it is the rule of.
        return first_order
    if len(within) == _DEEPEST_RULE:
        return object()
    return first_order, _steps(traced.jaxpr, (*within, first_order))


def _steps(jaxpr: Any, rules: tuple[Hashable, ...] | None) -> Hashable:
    """Everything that decides what `jaxpr` computes, with its variables numbered in order.

    `rules` are the custom derivatives that it is a part of, or `None` to read values alone.
    """
    numbers: dict[Any, int] = {}

    def define(variables: Any) -> Hashable:
        numbers.update({x: len(numbers) + place for place, x in enumerate(variables)})
        return tuple(x.aval for x in variables)

    def read(atoms: Any) -> Hashable:
        return tuple(_constant(x.val) if isinstance(x, Literal) else numbers[x] for x in atoms)

    def parameters(step: Any) -> Hashable:
        if step.primitive in _WITH_CUSTOM_RULES:
            value = _steps(step.params["call_jaxpr"].jaxpr, None)
            return value if rules is None else (value, _rule(jaxpr, step, rules))
        # jit gives one jaxpr for one function, which saves reading through it.
        if step.primitive is primitives.jit_p:
            return tuple(step.params.items())
        return tuple((name, parameter(x)) for name, x in step.params.items())

    def parameter(x: Any) -> Hashable:
        if hasattr(x, "eqns") and not getattr(x, "consts", None):
            return _steps(getattr(x, "jaxpr", x), rules)
        return tuple(map(parameter, x)) if type(x) is tuple else x

    inputs = define([*jaxpr.constvars, *jaxpr.invars])
    steps = [(x.primitive, parameters(x), read(x.invars), define(x.outvars)) for x in jaxpr.eqns]
    return inputs, tuple(steps), read(jaxpr.outvars)


def hoisted(program: Program, closure: list[Array]) -> tuple[Program, list[Array]]:
    """Runs the steps that read only the closure. Returns the rest of the program, and its closure.

    So `softplus(theta[0]) * x` is left closing over one number, which a kernel can take.
    """
    jaxpr = program.jaxpr
    closed_over, arguments = jaxpr.invars[: len(closure)], jaxpr.invars[len(closure) :]
    late, early = set(arguments), set(closed_over)
    for step in jaxpr.eqns:
        read = _variables(step.invars)
        if late.intersection(read):
            late.update(step.outvars)
        elif early.intersection(read):
            early.update(step.outvars)
    first = [step for step in jaxpr.eqns if late.isdisjoint(_variables(step.invars))]
    rest = [step for step in jaxpr.eqns if early.isdisjoint(step.outvars)]
    read = _variables([*(x for step in rest for x in step.invars), *jaxpr.outvars])
    passed = [x for x in dict.fromkeys(read) if x in early]
    before = jaxpr.replace(invars=closed_over, outvars=passed, eqns=first)
    after = jaxpr.replace(invars=[*passed, *arguments], eqns=rest)
    return replace(program, jaxpr=after), replace(program, jaxpr=before).results(closure)


def _variables(atoms: Iterable[Any]) -> list[Any]:
    return [x for x in atoms if not isinstance(x, Literal)]


def compiled_anew(function: Callable[..., list[Array]], *arguments: Any) -> list[Array]:
    """`function(*arguments)`, compiled once for each thing that it turns out to do."""
    if not all(map(is_concrete, jax.tree.leaves(arguments))):
        return function(*arguments)
    program, closure, _ = trace(function, *arguments)
    return _compiled(program, closure, *arguments)


_compiled = jax.jit(Program.results, static_argnums=0)
