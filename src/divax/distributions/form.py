"""What all forms of distribution share: being immutable pytrees of real arrays."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

Numbers = ArrayLike | Sequence[Any]


def real_array(value: Numbers, name: str) -> Array:
    """`value` as a JAX array, or an error that names it."""
    if not isinstance(value, Array):
        traced = any(isinstance(leaf, Array) for leaf in jax.tree.leaves(value))
        host = jnp.asarray(value) if traced else np.asarray(value)
        if not (jnp.issubdtype(host.dtype, jnp.number) or host.dtype == bool):
            raise TypeError(f"{name} must be an array of numbers, not {type(value).__name__}.")
        if host.dtype.kind in "iu" and not traced and not _fits(host):
            host = host.astype(float)
        value = jnp.asarray(host)
    if jnp.issubdtype(value.dtype, jnp.complexfloating):
        raise TypeError(f"{name} is complex. Pass real numbers, such as abs({name}) ** 2.")
    return value


def _fits(integers: Any) -> bool:
    """Whether JAX can hold these integers. Without x64 it wraps large ones silently."""
    limits = np.iinfo(jax.dtypes.canonicalize_dtype(integers.dtype))
    return bool(limits.min <= integers.min(initial=0) and integers.max(initial=0) <= limits.max)


def working_dtype(*arrays: Array) -> np.dtype:
    """float64 if any array is, float32 for other floats, and JAX's default for integers."""
    floats = [x for x in arrays if jnp.issubdtype(x.dtype, jnp.floating)]
    strong = [x.dtype for x in floats if not jax.typeof(x).weak_type]
    if not strong:
        return np.dtype(jax.dtypes.canonicalize_dtype(float))
    return np.dtype(np.float64 if np.float64 in strong else np.float32)


def _is_python_number(value: object) -> bool:
    return type(value) in (int, float, bool)


class Form:
    """A distribution that says what form it is in. Subclasses are frozen dataclasses.

    An option given as a Python number is static, like a shape: `vmap` and `scan` pass it
    by, and optimizers leave it alone. Give it as an array to trace or differentiate it.
    """

    # For each field that can vary from row to row, how many of its last axes one row has.
    event_ranks: ClassVar[dict[str, int]]

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_with_keys(cls, cls._flatten, cls._unflatten)

    def _flatten(self) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        fields = dict(vars(self))
        static: tuple[str, ...] = fields.pop("_static")
        numbers = tuple((name, fields.pop(name)) for name in static)
        keyed = [(jax.tree_util.GetAttrKey(name), value) for name, value in fields.items()]
        return keyed, (tuple(fields), numbers)

    @classmethod
    def _unflatten(cls, structure: Any, leaves: Any) -> Self:
        # JAX unflattens with placeholders, which the constructor would refuse.
        form, (names, numbers) = object.__new__(cls), structure
        vars(form).update(zip(names, leaves, strict=True), **dict(numbers))
        vars(form)["_static"] = tuple(name for name, _ in numbers)
        return form

    def _convert(self, *names: str, options: Sequence[str] = ()) -> None:
        """Makes arrays of these fields, and of the options that are not Python numbers."""
        static = tuple(name for name in options if _is_python_number(getattr(self, name)))
        for name in (*names, *options):
            value = getattr(self, name)
            unset = value is None and getattr(type(self), name, ...) is None
            if name not in static and not unset:
                vars(self)[name] = real_array(value, f"{type(self).__name__}'s {name}")
        vars(self)["_static"] = static

    def with_traced_options(self) -> Self:
        """This form with its float options as arrays, so that new values do not recompile."""
        fields = vars(self)
        numbers = {
            name: np.asarray(fields[name])
            for name in fields["_static"]
            if type(fields[name]) is float and fields[name] != getattr(type(self), name)
        }
        static = tuple(name for name in fields["_static"] if name not in numbers)
        return self.with_fields({**numbers, "_static": static}) if numbers else self

    def with_fields(self, changes: Mapping[str, Any]) -> Self:
        """A copy with other arrays in these fields."""
        form = copy.copy(self)
        vars(form).update(changes)
        return form

    def _row_fields(self) -> dict[str, tuple[Array, int]]:
        """Each array that has batch axes, and how many."""
        arrays = {n: x for n in self.event_ranks if isinstance(x := getattr(self, n), Array)}
        ranks = {name: x.ndim - self.event_ranks[name] for name, x in arrays.items()}
        return {name: (arrays[name], rank) for name, rank in ranks.items() if rank > 0}

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of the rows, when the classes are last."""
        return jnp.broadcast_shapes(*(x.shape[:rank] for x, rank in self._row_fields().values()))

    def row_reader(self, batch: tuple[int, ...]) -> Callable[[Array], Self]:
        """A function from numbers of rows of the flattened `batch` to the form of those rows."""
        flat = {
            name: jnp.broadcast_to(x, batch + x.shape[rank:]).reshape(
                math.prod(batch), *x.shape[rank:]
            )
            for name, (x, rank) in self._row_fields().items()
        }
        return lambda index: self.with_fields({name: x[index] for name, x in flat.items()})

    def option(self, name: str) -> Array | None:
        """An option as an array, or `None` if it has its default value."""
        value = getattr(self, name)
        if value is None or (_is_python_number(value) and value == getattr(type(self), name)):
            return None
        return jnp.asarray(value)
