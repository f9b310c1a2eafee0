"""The seeded part of the property tests. `python -m tests.properties` runs them on fresh seeds."""

import functools

import jax
import pytest

from divax._src.backends.cpu import expansions, tracing
from tests.properties import calls, formulas
from tests.properties.choices import CHOICES, allows
from tests.properties.covering import covering_calls

# Each test takes every so-manieth call, and plain `pytest` runs the first tests.
STRIDE = 60


def quick(count, of):
    return [pytest.param(n, marks=() if n < count else pytest.mark.slow) for n in range(of)]


@functools.cache
def covering():
    return covering_calls(CHOICES, allows, seed=0)


def test_the_calls_cover_every_pair_of_options():
    assert not covering()[1]


@pytest.mark.parametrize("start", quick(3, of=STRIDE))
def test_whole_calls(start):
    for seed, choices in list(enumerate(covering()[0]))[start::STRIDE]:
        calls.check_call(choices, seed)


@pytest.mark.slow
def test_a_mask_that_is_whole_beside_families_that_are_split():
    choices = {name: next(iter(options)) for name, options in CHOICES.items()} | {
        **{"measure": "renyi_divergence", "p": "Normal", "q": "Normal", "rows": "few"},
        **{"row_weights": "list", "mesh": "Explicit rows", "transform": "jit"},
    }
    calls.check_call(choices, seed=0)


def test_the_formulas_use_every_operation_of_the_kernel():
    assert {*tracing._DIRECT, *tracing._SHIFTS, *expansions.PRIMITIVES} <= {*formulas.OPERATIONS}
    assert {*formulas.DTYPES, *formulas.WIDE_DTYPES} == tracing._DTYPES


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs the CPU backend")
@pytest.mark.parametrize("batch", quick(2, of=20))
def test_the_kernel_computes_what_xla_does(batch):
    compiled = [formulas.check(seed) for seed in range(20 * batch, 20 * batch + 20)]
    assert sum(compiled) >= 14, "the kernel has left too many formulas to XLA"
