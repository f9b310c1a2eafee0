"""A user's function as it is at this call: its jaxpr, which is equal to any that does the same.

`jit` knows a function by its identity, and so misses a change in what the function closes over.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, primitives
from jax.sharding import get_abstract_mesh

from divax._src.core.problems import is_concrete
from divax._src.core.sharding import as_varying, varying_axes

_WITH_CUSTOM_RULES = (primitives.custom_jvp_call_p, primitives.custom_vjp_call_p)
_DEEPEST_RULE = 3
Result = TypeVar("Result")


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
        """The types of the closure's arrays, and then of the arguments."""
        return [x.aval for x in self.jaxpr.invars]


def trace(
    function: Callable[..., Any], *arguments: Any, beside: object = ()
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


def _replay(jaxpr: Jaxpr, closure: Sequence[Array], *arguments: Array) -> list[Array]:
    """`eval_jaxpr`, on a mesh or with types that the jaxpr was not traced with.

    Inside `shard_map` an operation needs operands that vary along the same mesh axes. `jnp`
    functions see to that while they are traced. Here, if one operand of a step varies along more
    axes than it did then, the others are made to as well.
    """
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closure, *arguments], strict=True))

    def read(atoms: Iterable[Var | Literal]) -> list[Any]:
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
        elif step.primitive is primitives.remat_p:
            results = jax.checkpoint(partial(_replay, step.params["jaxpr"], []))(*inputs)
        elif step.primitive is primitives.scan_p:
            results = _scan(step, axes, [as_varying(x, axes) for x in inputs])
        elif step.primitive is primitives.while_p:
            results = _while(step, axes, [as_varying(x, axes) for x in inputs])
        elif step.primitive.name == "reshard":  # It names the axes of the other mesh.
            results = inputs
        elif step.primitive.name == "pvary":
            results = [as_varying(x, step.params["axes"]) for x in inputs]
        elif step.primitive is primitives.custom_jvp_call_p:
            results = _with_jvp(jaxpr, step)(*(as_varying(x, axes) for x in inputs))
        elif step.primitive is primitives.custom_vjp_call_p:
            results = _with_vjp(jaxpr, step)(*(as_varying(x, axes) for x in inputs))
        else:
            unsharded = {name: None for name in ("sharding", "out_sharding") if name in step.params}
            results = step.primitive.bind(
                *(as_varying(x, axes) for x in inputs), **step.params | unsharded
            )
        known.update(zip(step.outvars, jax.tree.leaves(results), strict=True))
    return read(jaxpr.outvars)


def _replay_varying(branch: ClosedJaxpr, axes: Iterable[str], *arguments: Array) -> list[Array]:
    return [as_varying(x, axes) for x in _replay(branch.jaxpr, branch.consts, *arguments)]


def _scan(step: JaxprEqn, axes: Iterable[str], inputs: list[Array]) -> list[Array]:
    """The inputs are constants, the carry, and the arrays with one more axis than the body sees."""
    body = step.params["jaxpr"]
    whole = sum(np.ndim(x) == seen.ndim for x, seen in zip(inputs, body.in_avals, strict=True))
    results = [cast(ShapedArray, x.aval) for x in step.outvars]
    carried = sum(x.ndim == y.ndim for x, y in zip(results, body.out_avals, strict=True))
    constants = inputs[: whole - carried]

    def trip(carry: list[Array], slices: list[Array]) -> tuple[list[Array], list[Array]]:
        results = _replay_varying(body, axes, *constants, *carry, *slices)
        return results[:carried], results[carried:]

    options = {name: step.params[name] for name in ("length", "reverse", "unroll")}
    return jax.tree.leaves(
        lax.scan(trip, inputs[len(constants) : whole], inputs[whole:], **options)
    )


def _while(step: JaxprEqn, axes: Iterable[str], inputs: list[Array]) -> list[Array]:
    """The inputs are the condition's constants, the body's, and the carry."""
    first = step.params["cond_nconsts"]
    last = first + step.params["body_nconsts"]
    condition = partial(_replay_varying, step.params["cond_jaxpr"], axes, *inputs[:first])
    body = partial(_replay_varying, step.params["body_jaxpr"], axes, *inputs[first:last])
    return lax.while_loop(lambda x: condition(*x)[0], lambda x: body(*x), inputs[last:])


def _alone(jaxpr: Jaxpr, step: JaxprEqn) -> Callable[..., list[Array]]:
    """A step that has a custom derivative, as a function."""
    inputs = step.params["call_jaxpr"].jaxpr.invars
    alone = jaxpr.replace(
        constvars=[], invars=inputs, outvars=step.outvars, eqns=[step.replace(invars=inputs)]
    )
    return partial(jax.core.eval_jaxpr, alone, [])


def _with_jvp(jaxpr: Jaxpr, step: JaxprEqn) -> Callable[..., list[Array]]:
    """A `custom_jvp` step as a function that replays its value and its rule."""
    body = step.params["call_jaxpr"]
    inputs = body.jaxpr.invars
    function = jax.custom_jvp(partial(_replay, body.jaxpr, body.consts))

    def rule(primals: Sequence[Array], tangents: Sequence[Array]) -> Any:
        types = [x.aval for x in inputs], [x.aval.to_tangent_aval() for x in inputs]
        traced = jax.make_jaxpr(partial(jax.jvp, _alone(jaxpr, step)))(*types)
        results = _replay(traced.jaxpr, traced.consts, *primals, *tangents)
        return results[: len(step.outvars)], results[len(step.outvars) :]

    function.defjvp(rule)
    return function


def _with_vjp(jaxpr: Jaxpr, step: JaxprEqn) -> Callable[..., list[Array]]:
    """A `custom_vjp` step as a function that replays its value and its rule."""
    body = step.params["call_jaxpr"]
    value = partial(_replay, body.jaxpr, body.consts)

    def rule(primals: Sequence[Array], cotangents: Sequence[Array]) -> Any:
        types = body.in_avals, [x.to_tangent_aval() for x in body.out_avals]
        traced = jax.make_jaxpr(lambda x, y: jax.vjp(_alone(jaxpr, step), *x)[1](y))(*types)
        return tuple(_replay(traced.jaxpr, traced.consts, *primals, *cotangents))

    function = jax.custom_vjp(value)
    function.defvjp(lambda *primals: (value(*primals), primals), rule)
    return function


def _constant(x: Any) -> Hashable:
    return jax.typeof(x), np.asarray(x).tobytes()


def _rule(jaxpr: Jaxpr, step: JaxprEqn, within: tuple[Hashable, ...]) -> Hashable:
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


def _steps(jaxpr: Jaxpr, rules: tuple[Hashable, ...] | None) -> Hashable:
    """Everything that decides what `jaxpr` computes, with its variables numbered in order.

    `rules` are the custom derivatives that it is a part of, or `None` to read values alone.
    """
    numbers: dict[Var, int] = {}

    def define(variables: Sequence[Var]) -> Hashable:
        numbers.update({x: len(numbers) + place for place, x in enumerate(variables)})
        return tuple(x.aval for x in variables)

    def read(atoms: Iterable[Var | Literal]) -> Hashable:
        return tuple(_constant(x.val) if isinstance(x, Literal) else numbers[x] for x in atoms)

    def parameters(step: JaxprEqn) -> Hashable:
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
    closed_over = jaxpr.invars[: len(closure)]
    arguments = jaxpr.invars[len(closure) :]
    late = set(arguments)
    early = set(closed_over)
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


def _variables(atoms: Iterable[Var | Literal]) -> list[Var]:
    return [x for x in atoms if not isinstance(x, Literal)]


def compiled_anew(function: Callable[..., Result], *arguments: Any) -> Result:
    """`function(*arguments)`, compiled once for each thing that it turns out to do."""
    if not all(map(is_concrete, jax.tree.leaves(arguments))):
        return function(*arguments)
    program, closure, types = trace(function, *arguments)
    return jax.tree.unflatten(jax.tree.structure(types), _compiled(program, closure, *arguments))


_compiled = jax.jit(Program.results, static_argnums=0)
