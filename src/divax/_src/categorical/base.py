"""The base of the categorical forms, with what a user may call on them."""

from abc import ABC
from collections.abc import Callable, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from divax._src.autodiff.poison import poison
from divax._src.categorical.encodable import Encodable
from divax._src.categorical.pairing import layout_of, log_probabilities, rows_of, side_of
from divax._src.categorical.sampling import sample_classes
from divax._src.core.debugging import checked
from divax._src.core.form import Numbers, real_array
from divax._src.core.indexes import check_indexes
from divax._src.core.layout import Layout, Shape, as_shape, broadcast_samples, with_rank
from divax._src.core.precision import as_int32, stop_gradient
from divax._src.core.problems import Problem, advice, not_advising
from divax._src.core.sharding import pick, whole_rows

_DIRECT_DTYPES = (jnp.float64, jnp.float32, jnp.bfloat16, jnp.float16)


class Categorical(Encodable, ABC):
    """A distribution over classes. Under `jit`, an invalid row gives NaN, or -1 for a class."""

    # A sample is one class number, which carries no gradient.
    reparameterized: ClassVar[bool] = False

    @property
    def event_shape(self) -> Shape:
        """The shape of one sample of one row."""
        return ()

    def log_prob(self, x: Numbers) -> Array:
        """The log-probability of the classes `x`, which broadcast against the rows.

        The classes lie along the form's last axis. A number that is no class gives `-inf`.

        Examples:
            >>> print(dx.Logits([0.0, 0.0, -jnp.inf]).log_prob([1, 2]))
            [-0.693   -inf]
        """
        check_indexes({"the distribution": self, "x": x})
        return self.checked(_log_prob, real_array(x, "x"))

    def sample(self, key: Array, shape: int | Sequence[int] = ()) -> Array:
        """Class numbers, of shape `shape + batch_shape`.

        Examples:
            >>> print(dx.Counts([0, 0, 5]).sample(jax.random.key(0), (3,)))
            [2 2 2]
        """
        return sample_classes(stop_gradient(self).class_probs(), key, as_shape(shape))

    def sample_and_log_prob(
        self, key: Array, shape: int | Sequence[int] = ()
    ) -> tuple[Array, Array]:
        """`sample(key, shape)`, and its `log_prob`. Both have the shape `shape + batch_shape`.

        Examples:
            >>> action, log_prob = dx.Logits([0.0, -jnp.inf]).sample_and_log_prob(jax.random.key(0))
            >>> print(action, jnp.exp(log_prob))
            0 1.0
        """
        x = self.sample(key, shape)
        return x, self.log_prob(x)

    def mode(self) -> Array:
        """The likeliest class of each row, of shape `batch_shape`. A tie goes to the first.

        Examples:
            >>> print(dx.Logits([1.0, 2.0, 9.0], where=[True, True, False]).mode())
            1
        """
        return self.checked(_mode)

    def class_probs(self) -> Array:
        """The probabilities, with classes last and no padding."""
        return self.checked(_probs)

    def _probabilities(self) -> Array:
        """The probabilities, with classes last and no padding, and NaN in an invalid row."""
        self.check_is_complete()
        side = side_of(self)
        return poison(side.prob, side.valid)

    @property
    def title(self) -> str:
        """What an error of its own methods calls it."""
        return type(self).__name__

    def checked(self, compute: Callable[..., tuple[Array, Array]], *arguments: Array) -> Array:
        """As `debugging.checked`, for a `compute(self, *arguments)` that fails at a NaN."""
        return checked(compute, _problems, self.with_traced_options(), *arguments)


class Dense(Categorical, ABC):
    """A form whose `x` has one number for each class, along any axis."""

    x: Array
    classes_last = False

    @property
    def arrays(self) -> tuple[Array, ...]:
        return (self.x,)

    @property
    def probs(self) -> Array:
        """The probabilities, of shape `batch_shape + (classes,)`, with every option applied.

        Examples:
            >>> print(dx.Counts([0, 2], pseudocount=1).probs)
            [0.25 0.75]
        """
        return self.class_probs()

    @property
    def shape(self) -> Shape:
        if self.x.ndim == 0:
            raise ValueError(
                advice(
                    "A distribution needs a class axis, but got a scalar.",
                    "Give one number for each class.",
                    Bernoulli="For the chance of one event, pass divax.Bernoulli(probs=...).",
                )
            )
        return tuple(self.x.shape)

    def floats(self, layout: Layout) -> Array:
        """`x` in a dtype that `Rows` read, with no copy if it is in one."""
        return self.x if self.x.dtype in _DIRECT_DTYPES else self.x.astype(layout.dtype)


@not_advising("axis", "mask")
def _problems(form: Categorical, *_: Array) -> list[Problem]:
    return list(form.problems(form.title, layout_of({form.title: form}, -1)))


@jax.jit
def _log_prob(form: Categorical, x: Array) -> tuple[Array, Array]:
    form.check_is_complete()
    (rows,), layout = rows_of(form)
    rank = len(broadcast_samples(x.shape, layout.batch))
    index = with_rank(as_int32(x), rank)
    is_class = (index >= 0) & (index < layout.classes)
    if jnp.issubdtype(x.dtype, jnp.floating):
        is_class &= with_rank(x == jnp.floor(x), rank)
    index = index.clip(0, layout.classes - 1)[..., None]
    rows = jax.tree.map(lambda x: with_rank(x, rank + 1), rows)
    value = rows.log_prob_at(index, layout.class_axis, layout.dtype)
    if value is None:
        value = pick(with_rank(log_probabilities(form), rank + 1), index, layout.class_axis)
    off_support = jnp.where(is_class, 0, jnp.where(with_rank(x != x, rank), jnp.nan, jnp.inf))
    return value[..., 0] - off_support.astype(value.dtype), jnp.isnan(value).any()


@jax.jit
def _probs(form: Categorical) -> tuple[Array, Array]:
    probs = form._probabilities()
    return probs, jnp.isnan(probs).any()


@jax.jit
def _mode(form: Categorical) -> tuple[Array, Array]:
    form.check_is_complete()
    side = side_of(lax.stop_gradient(form))
    # The logarithms tell apart two classes whose weights both round to 1.
    likeliest = whole_rows(jnp.where(side.support, side.log_weight, -jnp.inf)).argmax(-1)
    return jnp.where(side.valid[..., 0], likeliest.astype(jnp.int32), -1), ~side.valid.all()
