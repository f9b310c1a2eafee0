"""Random formulas over every operation and dtype that the CPU kernel takes, held to XLA.

The two may round differently, and `floor` or a comparison would turn that into any difference at
all. So each value knows how exact it is, and a rounded one goes only into well-conditioned steps.
"""

import math
import random
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from divax._src.backends import cpu

PROCESSORS = [cpu.Processor(16, False), cpu.Processor(32, True), cpu.Processor(64, True)]
# Around each vector's width, the longest row that shares vectors, and a run of float32 sums.
CLASSES = [1, 2, 3, 4, 5, 8, 9, 15, 16, 17, 33, 64, 127, 128, 129, 131, 200, 257, 513, 1031]
SPLIT_ROW = 66_001
DTYPES = ["float32"] * 5 + ["bool", "int32", "uint32", "float16", "bfloat16"]
DTYPES += ["int8", "uint8", "int16", "uint16"]
WIDE_DTYPES = ["float64"] * 4 + ["int64", "uint64"]
SPECIAL = [np.nan, np.inf, -np.inf, -0.0, 0.0, 1.0, -1.0]
# A value's `bits` bound its significant bits. These two stand for more than a float32 has: in a
# number that both sides round alike, and in one that they may not.
FULL, ROUNDED = 64, math.inf


class Value(NamedTuple):
    place: int
    dtype: np.dtype
    bits: float
    from_constant: bool = False

    @property
    def kind(self):
        return "f" if jnp.issubdtype(self.dtype, jnp.floating) else self.dtype.kind


def _most(*bits):
    return max(bits)


class Operation(NamedTuple):
    """`bits` gives the result's from those of its float arguments."""

    function: Callable
    arity: int
    kinds: str
    bits: Callable = _most
    takes_rounded: bool = False


def _rounded(*bits):
    return ROUNDED


def _of_sum(*bits):
    return min(sum(bits), FULL)


def _of_product(*bits):
    return sum(bits) if sum(bits) < 24 else ROUNDED  # The kernel may fuse it into a sum.


def _without_negative_zero(x):
    return jnp.where(x == x.dtype.type(0), jnp.zeros_like(x), x)


def _over_classes(reduce):
    """Which zero a reduction gives depends on its order."""
    return lambda x: _without_negative_zero(reduce(x, axes=(1,))[:, None])


def _bitcast(x):
    size = 8 * x.dtype.itemsize
    if jnp.issubdtype(x.dtype, jnp.floating):  # A NaN's sign and payload are anyone's choice.
        return lax.bitcast_convert_type(jnp.where(x != x, 0, x), f"int{size}")
    # This bit keeps it from being subnormal, which a processor may or may not flush.
    return lax.bitcast_convert_type(x | x.dtype.type(1 << (size - 3)), f"float{max(size, 16)}")


def _shift(shift, by):
    return lambda x: shift(x, x.dtype.type(by))


_ELEMENTARY = ["exp", "exp2", "expm1", "log", "log1p", "tanh", "logistic"]
_SHIFTS = ["shift_left", "shift_right_logical", "shift_right_arithmetic"]
_LEFT_TO_XLA = {*_SHIFTS, *(f"{x} by 40" for x in _SHIFTS), "fewer exponents"}
OPERATIONS = {
    **{x: Operation(getattr(lax, x), 2, "fiub") for x in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{x: Operation(getattr(lax, x), 2, "fiu", _of_sum) for x in ("add", "sub")},
    **{x: Operation(getattr(lax, x), 2, "fiub", _most, True) for x in ("max", "min")},
    **{x: Operation(getattr(lax, x), 1, "fi", _most, True) for x in ("neg", "abs")},
    **{x: Operation(getattr(lax, x), 1, "f") for x in ("floor", "ceil", "is_finite")},
    **{x: Operation(getattr(lax, x), 1, "f", _rounded, True) for x in ("sqrt", "rsqrt")},
    **{x: Operation(getattr(lax, x), 1, "f", _rounded) for x in _ELEMENTARY},
    **{x: Operation(getattr(lax, f"bitwise_{x}"), 2, "iub") for x in ("and", "or", "xor")},
    **{x: Operation(getattr(lax, x), 2, "iu") for x in _SHIFTS},
    **{
        f"{x} by {n}": Operation(_shift(getattr(lax, x), n), 1, "iu")
        for x in _SHIFTS
        for n in (3, 40)
    },
    "not": Operation(lax.bitwise_not, 1, "iub"),
    "mul": Operation(lax.mul, 2, "fiu", _of_product, True),
    "div": Operation(lax.div, 2, "fiu", _rounded, True),
    "pow": Operation(lax.pow, 2, "f", _rounded),
    "log2": Operation(jnp.log2, 1, "f", _rounded),
    "square": Operation(lax.square, 1, "fiu", lambda x: _of_product(x, x), True),
    "one_minus_square": Operation(lambda x: jax.jvp(lax.tanh, (x,), (x * 0,))[1], 1, "f", _rounded),
    "integer_pow": Operation(lambda x: x**3, 1, "fiu", _rounded, True),
    "inverse square": Operation(lambda x: x**-2, 1, "f", _rounded, True),
    "zeroth power": Operation(lambda x: x**0, 1, "fiu"),
    "sign": Operation(lax.sign, 1, "fiu"),
    "round": Operation(jnp.round, 1, "f"),
    "clamp": Operation(lax.clamp, 3, "fiu", _most, True),
    "less itself": Operation(lambda x: x - lax.stop_gradient(x), 1, "fiu", lambda x: 1, True),
    "barrier": Operation(lax.optimization_barrier, 1, "fiub", _most, True),
    "fewer exponents": Operation(lambda x: lax.reduce_precision(x, 3, 52), 1, "f"),
    "bitcast": Operation(_bitcast, 1, "fiu", lambda *x: FULL),
    "safe root": Operation(lambda x: jnp.where(x == 0, 0, jnp.sqrt(x)), 1, "f", _rounded),
    "reduce_max": Operation(_over_classes(lax.reduce_max), 1, "fiub", _most, True),
    "reduce_or": Operation(_over_classes(lax.reduce_or), 1, "iub"),
    "reduce_sum": Operation(_over_classes(lax.reduce_sum), 1, "iu"),
    "sum of sizes": Operation(
        lambda x: _over_classes(lax.reduce_sum)(abs(x)), 1, "f", _rounded, True
    ),
    "exact sum": Operation(
        lambda x: _over_classes(lax.reduce_sum)(jnp.where(abs(x) < 9, jnp.round(x), x - x)),
        1,
        "f",
        lambda x: 20,
    ),
}


def _numbers(rng, shape, dtype):
    if dtype.kind == "b":
        return rng.random(shape) < rng.choice([0.02, 0.5, 0.98])
    if jnp.issubdtype(dtype, jnp.integer):
        limits = np.iinfo(dtype)
        anywhere = rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
        return np.where(rng.random(shape) < 0.3, anywhere, rng.integers(0, 9, shape, dtype))
    # About half of the rows have no special number, so that their sums are finite.
    special = rng.random(shape) < 0.7 / max(2, math.prod(shape[1:]))
    halves = rng.integers(-15, 16, shape) / 2
    return np.where(special, rng.choice(SPECIAL, shape), halves).astype(dtype)


class Formula:
    """A function of rows and its inputs, both drawn from `seed`."""

    def __init__(self, seed):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.x64 = self.random.random() < 0.5
        self.dtypes = [jnp.dtype(x) for x in DTYPES + WIDE_DTYPES * self.x64]
        self.classes = SPLIT_ROW if self.random.random() < 0.03 else self.random.choice(CLASSES)
        self.rows = self.random.choice([1, 3] if self.classes == SPLIT_ROW else [1, 3, 17, 37])
        self.inputs, self.steps, self.usable = [], [], []
        for place in range(5):
            rows = self.rows if place == 0 or self.random.random() < 0.8 else 1
            width = self.classes if place == 0 or self.random.random() < 0.7 else 1
            dtype = self.random.choice(self.dtypes)
            self.inputs.append(_numbers(self.rng, (rows, width), dtype))
            self.usable.append(Value(place, dtype, 5))
        moves = [self._operate] * 8 + [self._convert, self._select] * 2
        moves += [self._iota, self._centre, self._centre]
        with jax.enable_x64(self.x64):
            for _ in range(self.random.randint(3, 22)):
                self.random.choice(moves)()
        unread = [x for x in self.usable[5:] if all(x.place not in step[2] for step in self.steps)]
        self.results = unread[-6:]

    def _add(self, name, function, arguments, bits):
        types = [jax.ShapeDtypeStruct((1, 1), x.dtype) for x in arguments]
        from_constant = not arguments or any(x.from_constant for x in arguments)
        value = Value(
            5 + len(self.steps), jax.eval_shape(function, *types).dtype, bits, from_constant
        )
        self.steps.append((name, function, [x.place for x in arguments]))
        self.usable.append(value if value.kind == "f" else value._replace(bits=FULL))
        return self.usable[-1]

    def _constant(self, dtype):
        number = _numbers(self.rng, (1, 1), dtype)[0, 0]
        return self._add(f"{number} as {dtype}", lambda: jnp.full((1, 1), number), [], 5)

    def _converted(self, x, dtype):
        if x.dtype == dtype:
            return x
        if x.bits == ROUNDED:  # It would be rounded to another float, or to another integer.
            return self._constant(dtype)
        bits = x.bits if x.kind == "f" else 16 if x.dtype.itemsize < 4 else FULL
        return self._add(f"to {dtype}", lambda x: x.astype(dtype), [x], bits)

    def _pick(self, dtype=None, rounded=True):
        """Mostly a recent value, so that the formula is deep."""
        if dtype is not None and self.random.random() < 0.15:
            return self._constant(dtype)
        usable = [x for x in self.usable if rounded or x.bits != ROUNDED]
        x = self.random.choice(usable[-3:] if self.random.random() < 0.5 else usable)
        return x if dtype is None else self._converted(x, dtype)

    def _computed_in(self, kinds):
        """The kernel only stores 8 and 16 bits, so arithmetic on them is seldom drawn."""
        narrow = self.random.random() < 0.01
        fitting = [x for x in self.dtypes if x.kind == "b" or x.itemsize >= 4 or narrow]
        return self.random.choice([x for x in fitting if Value(0, x, 0).kind in kinds])

    def _operate(self):
        name = self.random.choice(list(OPERATIONS))
        function, arity, kinds, bits, takes_rounded = OPERATIONS[name]
        dtype = self._computed_in(kinds)
        left_to_xla = name in _LEFT_TO_XLA or (name == "div" and dtype.kind != "f")
        if (left_to_xla and self.random.random() < 0.9) or (name, dtype.itemsize) == ("bitcast", 1):
            return
        arguments = [self._pick(dtype, takes_rounded) for _ in range(arity)]
        x = self._add(name, function, arguments, bits(*(x.bits for x in arguments)))
        if name in ("add", "sub") and x.from_constant:  # A compiler may drop the 0 of -0 + 0.
            self._add("without -0", _without_negative_zero, [x], x.bits)
            del self.usable[-2]

    def _convert(self):
        dtype = self.random.choice(self.dtypes)
        if dtype.itemsize >= 4 or dtype.kind not in "iu":
            self._converted(self._pick(), dtype)

    def _select(self):
        condition = self._pick(np.dtype(bool), rounded=False)
        yes = self._pick()
        narrow_integer = yes.dtype.kind in "iu" and yes.dtype.itemsize < 4
        no = self._constant(yes.dtype) if narrow_integer else self._pick(yes.dtype)
        self._add("select", lax.select, [condition, yes, no], max(yes.bits, no.bits))

    def _iota(self):
        dtype = self._computed_in("fiu")
        shape = 1, self.classes
        if dtype.itemsize >= 4:
            self._add("iota", lambda: lax.broadcasted_iota(dtype, shape, 1), [], 17)

    def _centre(self):
        """A value that is read again after its reduction, as the kernel's scratch rows serve."""
        x = self._pick(self._computed_in("fiu"))
        if x.kind == "f" and x.bits != ROUNDED and self.random.random() < 0.5:
            x = self._add("tanh", lax.tanh, [x], ROUNDED)
        top = self._add("reduce_max", OPERATIONS["reduce_max"].function, [x], x.bits)
        self._add("mul", lax.mul, [x, top], _of_product(x.bits, top.bits))

    def __call__(self, *inputs, between=lambda x: x):
        """The results. `between` takes the result of each step."""
        values = list(inputs)
        for _, function, places in self.steps:
            result = function(*jnp.broadcast_arrays(*(values[place] for place in places)))
            values.append(between(result))
        return [values[x.place] for x in self.results]

    def __str__(self):
        lines = [f"{i} = {x.dtype}{list(x.shape)}" for i, x in enumerate(self.inputs)]
        lines += [f"{i} = {name} {places}" for i, (name, _, places) in enumerate(self.steps, 5)]
        return "\n".join(lines)


def check(seed):
    """Holds the kernel to XLA at each vector width. Returns whether the kernel took the formula."""
    formula = Formula(seed)
    with jax.enable_x64(formula.x64):
        actual = []
        for processor in PROCESSORS:  # LLVM builds wide vectors from narrow ones on any host.
            try:
                with mock.patch.object(cpu, "processor", return_value=processor):
                    actual.append(
                        jax.jit(lambda *x: cpu.fuse(lambda row: formula(*row), x))(*formula.inputs)
                    )
            except cpu.UnsupportedError:
                return False
        # The barriers keep XLA from rewriting several steps into ones that round otherwise.
        on_xla = jax.jit(lambda *x: formula(*x, between=lax.optimization_barrier))
        expected = on_xla(*formula.inputs)
    for processor, results in zip(PROCESSORS, actual, strict=True):
        for value, ours, theirs in zip(formula.results, results, expected, strict=True):
            where = f"Value {value.place} on {processor}, in formula {seed}:\n{formula}"
            _compare(np.asarray(ours), np.broadcast_to(theirs, ours.shape), value, where)
    return True


def _compare(ours, theirs, value, where):
    assert ours.dtype == theirs.dtype, where
    if value.kind != "f":
        np.testing.assert_array_equal(ours, theirs, where)
        return
    tolerance = 0 if value.bits != ROUNDED else 1e-11 if value.dtype == np.float64 else 1e-4
    with np.errstate(invalid="ignore"):
        ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
    smallest = 2 * float(jnp.finfo(value.dtype).tiny) if tolerance else 0
    np.testing.assert_allclose(ours, theirs, tolerance, smallest, err_msg=where)
    zeros = (ours == 0) & (theirs == 0)
    np.testing.assert_array_equal(np.signbit(ours[zeros]), np.signbit(theirs[zeros]), where)
