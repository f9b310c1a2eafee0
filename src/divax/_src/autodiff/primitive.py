"""One JAX primitive for operations that bring their own derivative and their own lowering.

`custom_vjp` has no forward mode, and `custom_jvp` loses its rule in a Hessian through
`scan`. A primitive has neither fault, and it learns the platform when it is lowered. This is the
only file that uses JAX's lower-level `interpreters` interface.

Operands are a pytree of arrays of one rank, whose batch axes broadcast. So `vmap` only has
to add a leading axis.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Tree = TypeVar("Tree", contravariant=True)


class Target(NamedTuple):
    """What a program is being compiled for.

    Attributes:
        platform: `"cpu"`, `"cuda"`, or `"other"` for TPUs and exported programs.
        partitioned: Whether XLA will split the program over devices by itself.
    """

    platform: str
    partitioned: bool = False


class Operation(Protocol[Tree]):
    """A hashable description of a computation with a flat list of results.

    An operation whose operands are `(fixed, arrays)` and that is linear in `arrays` may also
    have a method `transpose(fixed, cotangents)`, which reverse mode then uses.
    """

    def abstract_eval(self, operands: Tree) -> list[Array]:
        """Arrays of the results' types. Only traced, never run."""

    def lower(self, operands: Tree, target: Target) -> list[Array]:
        """The results, in the JAX code that suits `target`. Nothing differentiates this code."""

    def jvp(self, operands: Tree, tangents: Tree) -> tuple[list[Array], Sequence[Array | None]]:
        """The results and their tangents. On both sides, `None` stands for zero."""


_primitive = Primitive("divax")
_primitive.multiple_results = True


def apply(operation: Operation[Tree], operands: Tree) -> list[Array]:
    """Runs `operation` as a single step that composes with every JAX transform."""
    leaves, tree = jax.tree.flatten(operands)
    return list(_primitive.bind(*leaves, operation=operation, tree=tree))


def partial_jvp(
    function: Callable[[Tree], list[Array]], operands: Tree, tangents: Tree
) -> tuple[list[Array], list[Array]]:
    """`jax.jvp` that spends nothing on operands whose tangent is `None`."""
    tree: Any
    leaves, tree = jax.tree.flatten_with_path(operands)
    moving = dict(jax.tree.leaves_with_path(tangents))

    def of_moving(*values: Array) -> list[Array]:
        moved = dict(zip(moving, values, strict=True))
        return function(tree.unflatten([moved.get(path, leaf) for path, leaf in leaves]))

    primals = [leaf for path, leaf in leaves if path in moving]
    results, result_tangents = jax.jvp(of_moving, primals, list(moving.values()))
    return results, result_tangents


def contents(equation: Any) -> Any:
    """If this equation of a jaxpr is an operation, its jaxpr in portable JAX; else `None`."""
    if equation.primitive is not _primitive:
        return None
    types = tuple(x.aval for x in equation.invars)
    return _portable_jaxpr(equation.params["operation"], equation.params["tree"], types)


@functools.lru_cache(maxsize=256)
def _portable_jaxpr(operation: Operation[Any], tree: Any, types: tuple[Any, ...]) -> Any:
    lower = functools.partial(operation.lower, target=Target("other"))
    return jax.make_jaxpr(lambda *leaves: lower(tree.unflatten(leaves)))(*types)


@functools.partial(jax.jit, static_argnames=("operation", "tree"))
def _compiled(*leaves: Array, operation: Operation[Any], tree: Any) -> list[Array]:
    return apply(operation, tree.unflatten(leaves))


def _run(*leaves: Array, **params: Any) -> list[Array]:
    with jax.disable_jit(False):
        results: list[Array] = _compiled(*leaves, **params)
    return results


def _result_types(*types: Any, operation: Operation[Any], tree: Any) -> list[Any]:
    # Tracing lets JAX work out the results' sharding and varying mesh axes.
    jaxpr = jax.make_jaxpr(lambda *leaves: operation.abstract_eval(tree.unflatten(leaves)))(*types)
    return [result.update(weak_type=False) for result in jaxpr.out_avals]


def _differentiate(
    leaves: Sequence[Array], tangents: Sequence[Any], *, operation: Operation[Any], tree: Any
) -> tuple[list[Array], list[Any]]:
    moving = [None if isinstance(t, ad.Zero) else t for t in tangents]
    results, result_tangents = operation.jvp(tree.unflatten(leaves), tree.unflatten(moving))
    return results, [
        ad.Zero(jax.typeof(result).to_tangent_aval()) if t is None else t
        for result, t in zip(results, result_tangents, strict=True)
    ]


def _transpose(
    cotangents: Sequence[Any], *leaves: Any, operation: Any, tree: Any
) -> list[Array | None]:
    fixed, linear = tree.unflatten(leaves)
    # An operation may offer to leave out the results that nobody has read.
    read = tuple(i for i, c in enumerate(cotangents) if not isinstance(c, ad.Zero))
    if read and hasattr(operation, "only") and (smaller := operation.only(read)):
        operation, cotangents = smaller, [cotangents[i] for i in read]
    results = operation.transpose(fixed, [ad.instantiate_zeros(c) for c in cotangents])

    def unbroadcast(result: Array, shape: tuple[int, ...]) -> Array:
        shared = [axis for axis, size in enumerate(shape) if size != result.shape[axis]]
        return jnp.sum(result, shared, keepdims=True) if shared else result

    nothing: list[Array | None] = [None] * (len(leaves) - len(linear))
    return nothing + [
        unbroadcast(result, leaf.aval.shape) if ad.is_undefined_primal(leaf) else None
        for result, leaf in zip(results, linear, strict=True)
    ]


def _batch(
    leaves: Sequence[Array], axes: Sequence[int | None], **params: Any
) -> tuple[list[Array], list[int | None]]:
    leaves = [
        leaf[None] if axis is None else jnp.moveaxis(leaf, axis, 0)
        for leaf, axis in zip(leaves, axes, strict=True)
    ]
    size = max((leaf.shape[0] for leaf in leaves), key=lambda size: size != 1)
    results = _primitive.bind(*leaves, **params)
    # A result that no mapped operand reaches has length 1 there, and is not mapped.
    return (
        [result if len(result) == size else result[0] for result in results],
        [0 if len(result) == size else None for result in results],
    )


def _is_partitioned_by_xla(context: Any) -> bool:
    """Whether a kernel call here would make XLA gather its operands onto every device."""
    if isinstance(context, mlir.SPMDAxisContext):
        manual = set(context.manual_axes) | set(context.mesh.manual_axes)
        return any(size > 1 and name not in manual for name, size in context.mesh.shape.items())
    return isinstance(context, mlir.ShardingContext) and context.num_devices > 1


def _lower(
    platform: str, context: Any, *values: Any, operation: Operation[Any], tree: Any
) -> Sequence[Any]:
    module = context.module_context
    # An exported program must run where divax's kernels do not exist.
    portable = module.lowering_parameters.for_export
    target = Target("other" if portable else platform, _is_partitioned_by_xla(module.axis_context))

    def run(*leaves: Array) -> list[Array]:
        return operation.lower(tree.unflatten(leaves), target)

    # `vmap` can leave operands split over Explicit axes. XLA then shards what lies in between,
    # where JAX would refuse a `where` of a split array and a whole one.
    if split := [x.sharding.mesh for x in context.avals_in if any(x.sharding.spec)]:
        specs = [x.sharding.spec for x in context.avals_out]
        on_mesh = jax.sharding.auto_axes(run, axes=split[0].explicit_axes, out_sharding=specs)
        with jax.sharding.use_abstract_mesh(split[0]):
            return mlir.lower_fun(on_mesh)(context, *values)
    return mlir.lower_fun(run)(context, *values)


_primitive.def_impl(_run)
_primitive.def_abstract_eval(_result_types)
ad.primitive_jvps[_primitive] = _differentiate
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, functools.partial(_lower, "other"))
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(_primitive, functools.partial(_lower, _platform), platform=_platform)
