"""Checks that categorical distributions belong together, and finds their common layout."""

from collections.abc import Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from divax.distributions.categorical import Categorical, Labels, Probabilities
from divax.distributions.form import Form, working_dtype
from divax.distributions.layout import Layout, Shape, broadcast_shapes
from divax.distributions.parametric import Bernoulli, Parametric
from divax.kernels.class_axis import ClassAxis
from divax.kernels.differentiable import differentiable_view
from divax.kernels.operands import Operands
from divax.kernels.poison import poison
from divax.kernels.resolve import resolve
from divax.kernels.views import sides_of


def layout_of(forms: Mapping[str, Categorical], axis: int, shards: int = 1) -> Layout:
    """The layout of a call, whose class axis is split into `shards` by `shard_map`."""
    dense = {name: form for name, form in forms.items() if not isinstance(form, Labels)}
    rank = max(len(form.shape) + (name not in dense) for name, form in forms.items())
    if not -rank <= axis < rank:
        raise ValueError(f"axis={axis} is out of range for inputs with {rank} axes.")
    axis %= rank
    for form in forms.values():
        if form.classes_last and axis != rank - 1:
            raise ValueError(f"{type(form).__name__} has no class axis to move. Leave axis=-1.")

    batches: dict[str, Shape] = {}
    classes: dict[str, int] = {}
    for name, form in forms.items():
        shape = form.shape
        if isinstance(form, Labels):
            batches[name] = shape
            if form.classes is not None:
                classes[name] = form.classes // shards
        elif form.lists_classes:
            batches[name] = shape[:-1]
        elif len(shape) == 1:
            batches[name], classes[name] = (), shape[0]
        else:
            shape = (1,) * (rank - len(shape)) + shape
            batches[name], classes[name] = shape[:axis] + shape[axis + 1 :], shape[axis]

    if len(set(classes.values())) > 1:
        raise ValueError(_mismatch(forms, classes))
    if 0 in classes.values():
        raise ValueError("The class axis has length 0. A distribution needs at least one class.")
    for name, form in forms.items():
        others = [forms[other].shape[:-1] for other in dense]
        # (n, 1) labels against (n, classes) logits would quietly give an (n, n) result.
        if isinstance(form, Labels) and any(_is_column(form.shape, batch) for batch in others):
            raise ValueError(
                f"{name} has labels of shape {form.shape}, beside rows of shape {others[0]}. "
                "Labels have no class axis: drop the last one with y[..., 0]."
            )
    batch = broadcast_shapes(batches, "batch axes")
    dtype = working_dtype(*(array for form in forms.values() for array in form.arrays))
    return Layout(batch, next(iter(classes.values()), 0), axis, dtype)


def _is_column(labels: Shape, batch: Shape) -> bool:
    return bool(batch) and labels == (*batch, 1)


def _mismatch(forms: Mapping[str, Categorical], classes: Mapping[str, int]) -> str:
    (first, size), (second, other) = classes.items()
    message = f"{first} has {size} classes and {second} has {other}; they must have the same."
    for name, form in forms.items():
        if isinstance(form, Probabilities) and jnp.issubdtype(form.x.dtype, jnp.integer):
            return f"{message} If {name} holds class numbers, pass divax.Labels({name})."
    return f"{message} Check axis=, or cut a padded vocabulary down to the real one."


def with_class_count(forms: Mapping[str, Categorical]) -> Mapping[str, Categorical]:
    """`forms`, with two classes standing in if they are all labels and none has a count.

    Hard labels then either agree or do not, whatever their numbers are.
    """
    labels = {name: form for name, form in forms.items() if isinstance(form, Labels)}
    if len(labels) < len(forms) or any(form.classes for form in labels.values()):
        return forms
    if any(form.option("smoothing") is not None for form in labels.values()):
        raise ValueError("Smoothing needs the number of classes. Pass Labels(..., classes=).")
    broadcast_shapes({name: form.shape for name, form in labels.items()}, "batch axes")
    first = next(iter(labels.values())).y.astype(jnp.int32)

    def renumbered(form: Labels) -> Labels:
        y = form.y.astype(jnp.int32)
        rank = max(y.ndim, first.ndim)
        y, reference = (jnp.expand_dims(x, range(rank - x.ndim)) for x in (y, first))
        numbers = jnp.where(y < 0, -1, (y != reference).astype(jnp.int32))
        if form.ignore is not None:
            numbers = jnp.where(y == form.ignore, -2, numbers)
        return replace(form, y=numbers, ignore=-2, classes=2)

    return {name: renumbered(form) for name, form in labels.items()}


def log_probabilities(form: Categorical) -> Array:
    """A form's log-probabilities: classes last, `-inf` off the support, NaN in invalid rows."""
    layout = layout_of({"the distribution": form}, axis=-1)
    rows, axis = resolve((form.rows(layout),), None, ClassAxis(layout.classes), layout.dtype)
    (side,) = sides_of(differentiable_view(Operands(rows), axis, layout.dtype))
    return poison(jnp.where(side.support, side.log_prob, -jnp.inf), side.valid)


def parametric_layout(forms: Mapping[str, Parametric], axis: int) -> Layout:
    """The layout of a call on parametric forms."""
    if axis != -1:
        raise ValueError("Parametric forms have no class axis to move. Leave axis=-1.")
    sizes = {name: form.event_size for name, form in forms.items()}
    if len(set(sizes.values())) > 1:
        listed = " and ".join(f"{size} in {name}" for name, size in sizes.items())
        raise ValueError(f"The last axes must have the same length, but have {listed}.")
    shapes = {
        f"{name}.{field}": x.shape[: x.ndim - form.event_ranks[field]]
        for name, form in forms.items()
        for field, x in form.parameters.items()
    }
    batch = broadcast_shapes(shapes, "batch axes")
    return Layout(batch, 0, len(batch), working_dtype(*jax.tree.leaves(forms)))


def check_family(forms: Mapping[str, Form]) -> None:
    """Raises unless the forms are of kinds that can be compared."""

    def family(form: Form) -> type:
        return (
            Categorical
            if isinstance(form, Categorical) and not isinstance(form, Bernoulli)
            else type(form)
        )

    listing = [form for form in forms.values() if getattr(form, "lists_classes", False)]
    if len(set(map(family, forms.values()))) > 1:
        remedy = "Give both as categorical forms, or both as one parametric form."
    elif len(listing) > 1 or (listing and any(isinstance(form, Labels) for form in forms.values())):
        remedy = "Beside TopK, give the other side class by class, such as Logits."
    else:
        return
    kinds = " with ".join(f"{name} as {type(form).__name__}" for name, form in forms.items())
    raise TypeError(f"Cannot compare {kinds}. {remedy}")
