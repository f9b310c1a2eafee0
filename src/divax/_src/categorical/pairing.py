"""Checks that categorical distributions belong together, and finds their common layout."""

import itertools
from collections.abc import Iterable, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from divax._src.autodiff.poison import poison
from divax._src.backends.backend import Backend
from divax._src.categorical.encodable import Encodable
from divax._src.categorical.side import Rows, Side, decode
from divax._src.categorical.tangents import differentiable_view
from divax._src.core.class_axis import AxisName, ClassAxis
from divax._src.core.form import cannot_compare, working_dtype
from divax._src.core.keywords import Keywords
from divax._src.core.layout import Layout, Shape, broadcast_shapes, from_the_end
from divax._src.core.precision import at_most, read_once
from divax._src.core.problems import advice

AnyForm = TypeVar("AnyForm", bound=Encodable)


def layout_of(
    forms: Mapping[str, Encodable],
    axis: int,
    axis_name: AxisName = None,
    keep_padding: bool = False,
) -> Layout:
    """The layout of a call, whose classes `shard_map` has split over `axis_name`.

    Padded classes are sliced off. With `keep_padding` they stay and are masked, which saves a
    copy if all sides are padded alike, and lets a split class axis stay split.
    """
    rank = max(len(form.shape) + (not form.has_class_axis) for form in forms.values())
    _check_axis(forms, axis, rank)
    axis = axis % rank
    shards = ClassAxis(1, axis_name).total_size

    batches: dict[str, Shape] = {}
    classes = {name: form.classes for name, form in forms.items() if form.classes is not None}
    widths = set()
    for name, form in forms.items():
        shape = form.shape
        if not form.has_class_axis or form.lists_classes:
            batches[name] = shape[:-1] if form.lists_classes else shape
            continue
        own = 0 if len(shape) == 1 else axis - (rank - len(shape))
        if own < 0:
            raise ValueError(
                f"{name} has shape {shape}, which lacks the class axis: axis {axis} of {rank}. "
                "Give both sides the same rank."
            )
        batches[name] = shape[:own] + shape[own + 1 :]
        widths.add(shape[own])
        if classes.setdefault(name, shape[own] * shards) > shape[own] * shards:
            raise ValueError(
                f"{name} has classes={classes[name]}, but only {shape[own] * shards} logits a "
                "row. Give the number of real classes, without the padding."
            )

    _check_is_no_binary_head(forms)
    if len(set(classes.values())) > 1:
        raise ValueError(_mismatch(forms, {name: classes[name] for name in forms}))
    if 0 in classes.values():
        raise ValueError("The class axis has length 0. A distribution needs at least one class.")
    if len(widths) > 1 and shards > 1:
        raise ValueError("Classes that axis_name splits must be padded alike on both sides.")
    try:
        batch = broadcast_shapes(batches, "batch axes")
    except ValueError as error:
        raise ValueError(advice(str(error), **_other_axis(forms))) from None
    for name, form in forms.items():
        _check_options(name, form, batch)
    dtype = working_dtype(*(array for form in forms.values() for array in form.arrays))
    real = next(iter(classes.values()), None)
    width = _padded_width(forms, widths) if keep_padding else None
    return Layout(batch, width or (real or 0) // shards, axis, dtype, real, axis_name)


def _padded_width(forms: Mapping[str, Encodable], widths: set[int]) -> int | None:
    """The sides' common width; or if they differ, one that a mesh splits and all can take."""
    if len(widths) == 1:
        return min(widths)
    if not all(form.has_logits and "classes" in form.options for form in forms.values()):
        return None
    types = map(jax.typeof, jax.tree.leaves(forms))
    split = {n for x in types for n, axes in zip(x.shape, x.sharding.spec, strict=True) if axes}
    return min(widths & split, default=None)


def _with_one_class_axis(forms: Mapping[str, AnyForm], axes: tuple[int, ...]) -> dict[str, AnyForm]:
    """`forms`, with these axes merged into the last. Labels number the classes in that order."""
    rank = max((len(x.shape) for x in forms.values() if x.has_class_axis), default=0)
    axes = from_the_end(axes, rank)
    merged = {
        name: x.with_merged_axes(axes) if x.has_class_axis else x for name, x in forms.items()
    }
    shapes = {n: tuple(x.shape[i] for i in axes) for n, x in forms.items() if x.has_class_axis}
    if len(set(shapes.values())) > 1:
        raise ValueError(f"The class axes differ in shape: {shapes}. They must be the same.")
    return merged


def _check_axis(forms: Mapping[str, Encodable], axis: int, rank: int) -> None:
    """Raises unless `axis` names an axis of the arrays that were given, and labels lack it."""
    dense = [form.shape for form in forms.values() if form.has_class_axis]
    widest = max(dense, key=len, default=())
    for form in forms.values():
        # A Bernoulli's two classes are not an axis of the user's array.
        allowed = (-1,) if form.is_binary or not dense else (-1, rank - 1)
        if (form.classes_last or not dense) and axis not in allowed:
            raise ValueError(f"{type(form).__name__} has no class axis to move. Leave axis=-1.")
    if dense and not -len(widest) <= axis < len(widest):
        raise ValueError(f"axis={axis} is out of range for inputs with {len(widest)} axes.")
    for name, form in forms.items():
        if form.has_class_axis or not 1 < len(widest) <= len(form.shape):
            continue
        own = axis % len(widest)
        # Counted from the front, `axis` would land elsewhere once the ranks are made equal.
        if axis >= 0 or form.shape == (*widest[:own], 1, *widest[own + 1 :]):
            raise ValueError(
                f"{name} has labels of shape {form.shape}, beside an input of shape {widest}. "
                f"Labels have no class axis: drop one of length 1 with y.squeeze({axis}), or give "
                "the other input one more axis than the labels."
            )


def _check_is_no_binary_head(forms: Mapping[str, Encodable]) -> None:
    """With one logit a label, the softmax would run over the batch and give a plausible loss."""
    for (name, labels), (other, logits) in itertools.permutations(forms.items(), 2):
        is_one_each = labels.shape in (logits.shape, (*logits.shape, 1))
        if not labels.has_class_axis and logits.has_logits and is_one_each:
            raise ValueError(
                advice(
                    f"{name} has as many labels as {other} has logits, of shape "
                    f"{logits.shape}. Logits need one more axis than labels, for the classes.",
                    Bernoulli="For a binary head, pass divax.Bernoulli(labels) and "
                    "divax.Bernoulli(logits=logits).",
                    shared="If all the labels share one distribution, pass logits[None].",
                )
            )


def _other_axis(forms: Mapping[str, Encodable]) -> dict[str, str]:
    """The remedy for labels that fit the other side once another of its axes is the classes."""
    for labels, other in itertools.permutations(forms.values(), 2):
        if not labels.has_class_axis and other.has_class_axis and not other.classes_last:
            for axis in range(len(other.shape)):
                if other.shape[:axis] + other.shape[axis + 1 :] == labels.shape:
                    return {"axis": f"If the classes lie along axis {axis}, pass axis={axis}."}
    return {}


def _check_options(name: str, form: Encodable, batch: Shape) -> None:
    """Refuses an (n, 1) temperature for n rows, if the other side makes the rows (n, n)."""
    for option, x in form.options_with_class_axis().items():
        own_rows = x.shape[:-1] == form.shape[:-1] and any(size != 1 for size in x.shape)
        if own_rows and x.ndim == len(batch):
            raise ValueError(
                f"{name}'s {option} has shape {x.shape}, which could go with either of two axes of "
                f"the rows, {batch}. Give {name}'s arrays the same rank as the other side's."
            )


def _mismatch(forms: Mapping[str, Encodable], classes: Mapping[str, int]) -> str:
    (first, size), (second, other) = classes.items()
    cause = f"{first} has {size} classes and {second} has {other}; they must have the same."
    for name, form in forms.items():
        if form.has_class_axis and form.is_hard and not form.is_binary:
            return advice(
                cause, Labels=f"If {name} holds class numbers, pass divax.Labels({name})."
            )
    return advice(
        cause,
        "Cut a padded vocabulary down to the real one.",
        classes=f"If one vocabulary is padded, give its logits classes={min(size, other)}.",
        axis="If the classes lie along another axis, set axis=.",
    )


def paired(
    forms: Mapping[str, AnyForm], keywords: Keywords, real_rows: bool = False
) -> tuple[Mapping[str, AnyForm], Layout]:
    """The forms with one class axis, and their layout. `real_rows` slices padding off."""
    sides = list(forms.values())
    if any(x.lists_classes for x in sides) and not all(x.has_class_axis for x in sides):
        remedy = "Beside TopK, give the other side class by class, such as Logits, or as a TopK."
        raise cannot_compare(forms, remedy)
    if keywords.axis_name is not None and any(x.is_binary for x in sides):
        raise ValueError(
            "Bernoulli has no class axis to split. Leave axis_name out; to reduce over the "
            "elements of all shards, pass batch_axis_name=."
        )
    if is_uncounted(sides):
        broadcast_shapes({name: form.shape for name, form in forms.items()}, "batch axes")
        forms = {name: form.renumbered(sides[0]) for name, form in forms.items()}
    axis = keywords.axis
    if isinstance(axis, tuple):
        forms = _with_one_class_axis(forms, axis)
        axis = -1
    keep_padding = not real_rows or keywords.axis_name is not None  # Shards must stay equal.
    return forms, layout_of(forms, axis, keywords.axis_name, keep_padding)


def is_uncounted(forms: Iterable[Encodable]) -> bool:
    """Whether nothing tells the number of classes, as between labels that do not state it."""
    return not any(form.has_class_axis or form.classes for form in forms)


def rows_of(*forms: Encodable) -> tuple[tuple[Rows, ...], Layout]:
    """The rows of one or two forms, as a measure would read them, and their layout."""
    forms = read_once(forms)
    layout = layout_of(dict(zip(("the distribution", "q"), forms, strict=False)), axis=-1)
    encoded = tuple(form.rows(layout) for form in at_most(forms, layout.dtype))
    return decode(encoded, None, Backend(layout.class_axis, layout.dtype))[0], layout


def side_of(*forms: Encodable) -> Side:
    """The view of the first form, beside any second."""
    rows, layout = rows_of(*forms)
    return differentiable_view(rows, None, layout.class_axis, layout.dtype).sides[0]


def log_probabilities(*forms: Encodable) -> Array:
    """The first form's log-probabilities: classes last, `-inf` off the support, NaN if invalid."""
    side = side_of(*forms)
    return poison(jnp.where(side.support, side.log_prob, -jnp.inf), side.valid)
