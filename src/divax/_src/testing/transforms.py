"""Holds a function of two stacks of rows to its reference under every JAX transform.

JAX cannot transform a reference in mpmath. But up to second derivatives the reference equals its
Taylor polynomial, whose coefficients come from finite differences, and JAX can transform that.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from divax._src.testing.exact import exact, rounded

Function = Callable[[Array, Array], Any]
_BOTH = (0, 1)
# The transforms take two rows a side, and pair them only like this.
_PAIRS = ((0, 0), (0, 1), (1, 1))


def _total(f: Function) -> Function:
    return lambda a, b: jnp.sum(f(a, b) ** 2)  # The square gives each row its own cotangent.


def _scanned(f: Function) -> Function:
    return lambda a, b: lax.scan(lambda total, x: (total + f(*x) ** 2, None), 0.0, (a, b))[0]


def _transposed_twice(f: Function) -> Function:
    # Not along (a, b) itself: a change of units has the slope 0, so only rounding would be seen.
    return lambda a, b: jax.linear_transpose(jax.vjp(f, a, b)[1], jnp.ones(len(a)))((a[::-1], b))


def _sharded(f: Function) -> Function:
    devices = jax.local_devices()[:2]
    rows = PartitionSpec("rows")
    mesh = jax.make_mesh((len(devices),), ("rows",), (jax.sharding.AxisType.Auto,), devices=devices)
    return jax.shard_map(f, mesh=mesh, in_specs=rows, out_specs=rows)


TRANSFORMS: dict[str, Callable[[Function], Function]] = {
    "vmap": lambda f: jax.vmap(f),
    "vmap of one side, on another axis": lambda f: lambda a, b: jax.vmap(f, (None, 1))(a[0], b.T),
    "grad of vmap with a shared side": lambda f: jax.grad(
        _total(lambda a, b: jax.vmap(f, (None, 0))(a[0], b)), _BOTH
    ),
    "grad with a broadcast side": lambda f: jax.grad(_total(lambda a, b: f(a, b[1:])), _BOTH),
    "vmap of grad": lambda f: jax.vmap(jax.grad(f, _BOTH)),
    "jvp": lambda f: lambda a, b: jax.jvp(f, (a, b), (a[::-1], b[::-1])),
    "linearize": lambda f: lambda a, b: jax.linearize(f, a, b)[1](a[::-1], b[::-1]),
    "jacobians": lambda f: lambda a, b: (jax.jacfwd(f, _BOTH)(a, b), jax.jacrev(f, _BOTH)(a, b)),
    "transposed twice": _transposed_twice,
    "hessian": lambda f: jax.hessian(_total(f), _BOTH),
    "reverse over reverse": lambda f: jax.jacrev(jax.grad(_total(f), 1), _BOTH),
    "reverse over forward": lambda f: jax.jacrev(jax.jacfwd(_total(f)), _BOTH),
    "grad of remat": lambda f: jax.grad(_total(jax.checkpoint(f)), _BOTH),
    "hessian of scan": lambda f: jax.hessian(_scanned(f), _BOTH),
    "grad of shard_map": lambda f: jax.grad(_total(_sharded(f)), _BOTH),
}


def _taylor(reference: Callable[[np.ndarray], Any], x: np.ndarray) -> list[np.ndarray]:
    """The value, gradient and Hessian at `x`. Along v, f(x + v) + f(x - v) - 2 f(x) is vᵀ H v."""
    step = mpmath.mpf(10) ** (-mpmath.mp.dps // 4)
    i, j = np.triu_indices(len(x))
    moves = step * (np.eye(len(x), dtype=int)[i] + np.eye(len(x), dtype=int)[j])
    value = reference(x[None])[0]
    up = reference(x + moves)
    down = reference(x - moves)
    curve = np.zeros((len(x), len(x)))
    curve[i, j] = curve[j, i] = rounded((up + down - 2 * value) / step**2)
    diagonal = np.diag(curve) / 4
    hessian = (curve - diagonal - diagonal[:, None]) / 2
    return [rounded(value), rounded((up - down)[i == j] / (4 * step)), hessian]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _of_polynomials(name: str, holds_p: bool, tables: list[Array], a: Array, b: Array) -> Any:
    def of_row(a: Array, b: Array) -> Array:
        x = jnp.concatenate([lax.stop_gradient(a) if holds_p else a, b])
        nearest = jnp.argmin(jnp.abs(tables[0] - x[None]).sum(-1))
        point, value, gradient, hessian = (table[nearest] for table in tables)
        return value + jnp.sum(
            (gradient + jnp.sum(hessian * (x - point)[None], -1) / 2) * (x - point)
        )

    with jax.numpy_rank_promotion("allow"):
        return TRANSFORMS[name](jnp.vectorize(of_row, signature="(m),(n)->()"))(a, b)


def check_transforms(
    function: Function,
    reference: Callable[[np.ndarray, np.ndarray], Any],
    a: np.ndarray,
    b: np.ndarray,
    tolerance: float,
    holds_p: bool = False,
) -> None:
    """`a` and `b` are two easy rows each. With `holds_p`, no derivative flows to `a`."""
    points = np.array([np.concatenate([a[i], b[j]]) for i, j in _PAIRS])
    terms = [_taylor(lambda x: reference(*np.split(x, [a.shape[1]], -1)), x) for x in exact(points)]
    tables = [points, *(np.array(x, np.float32) for x in zip(*terms, strict=True))]
    for name, transform in TRANSFORMS.items():
        actual = jax.tree.leaves(jax.jit(transform(function))(a, b))
        expected = jax.tree.leaves(_of_polynomials(name, holds_p, tables, a, b))
        # A derivative that is exactly 0 still has the rounding of the tables' float64 differences.
        scale = max(1e-9 * np.abs(tables[-1]).max(), *(np.abs(x).max() for x in expected))
        for x, y in zip(actual, expected, strict=True):
            np.testing.assert_allclose(
                x, y, rtol=tolerance, atol=tolerance * scale / 10, err_msg=name
            )
