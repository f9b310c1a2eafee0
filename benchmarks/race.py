"""Times rivals in turn, so that a noisy machine slows all of them alike."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import jax
import numpy as np

Function = Callable[..., Any]
Row = dict[str, Any]
FLOOR = "floor"
TURN_SECONDS = 0.02


@dataclass
class Entrant:
    """A compiled call on fixed inputs. `start` launches it, and `wait` returns its values."""

    start: Callable[[], Any]
    temporary_bytes: int | None = None
    compile_seconds: float | None = None
    wait: Callable[[Any], Any] = lambda values: values

    def run(self, calls: int = 1) -> Any:
        """The values, after this many calls in a row. On an accelerator, they are queued."""
        finish = self.wait if jax.default_backend() == "cpu" else lambda _: None
        for _ in range(calls - 1):
            finish(self.start())
        return self.wait(self.start())

    def time(self, calls: int = 1) -> float:
        """The seconds that a call takes."""
        start = time.perf_counter()
        self.run(calls)
        return (time.perf_counter() - start) / calls


def installed(package: str) -> bool:
    """Whether an optional peer is present, and can run on the device that JAX uses."""
    if package == "torch" and find_spec(package) and jax.default_backend() != "cpu":
        import torch

        return torch.cuda.is_available()
    return find_spec(package) is not None


def jax_entrant(function: Callable[..., Any], *inputs: Any) -> Entrant:
    """`function`, jitted."""
    start = time.perf_counter()
    compiled = jax.jit(function).lower(*inputs).compile()
    seconds = time.perf_counter() - start
    return Entrant(
        lambda: compiled(*inputs),
        compiled.memory_analysis().temp_size_in_bytes,
        seconds,
        lambda results: jax.tree.leaves(jax.block_until_ready(results))[0],
    )


def with_gradient(function: Callable[..., jax.Array]) -> Callable[..., Any]:
    """The per-row values, and the gradient of their mean in the last argument."""

    def both(*inputs: jax.Array) -> Any:
        def loss(last: jax.Array) -> tuple[jax.Array, jax.Array]:
            values = function(*inputs[:-1], last)
            return values.mean(), values

        gradient, values = jax.grad(loss, has_aux=True)(inputs[-1])
        return values, gradient

    return both


def torch_entrant(
    function: Callable[..., Any], *inputs: jax.Array, gradient: bool, compiled: bool
) -> Entrant:
    """`function` of the same buffers in torch."""
    import torch

    tensors = [torch.from_dlpack(x) for x in inputs]
    tensors = [x if x.is_floating_point() else x.long() for x in tensors]
    tensors[-1].requires_grad_(gradient)

    def with_mean(*arguments: Any) -> Any:
        values = function(*arguments)
        return values.detach(), values.mean() if gradient else None

    if compiled:
        torch.compiler.reset()  # Past a few shapes, it would silently stop compiling.
    call = torch.compile(with_mean, dynamic=False) if compiled else with_mean

    def start() -> Any:
        values, loss = call(*tensors)
        if gradient:
            torch.autograd.grad(loss, tensors[-1])
        return values

    def wait(values: Any) -> Any:
        if values.is_cuda:
            torch.cuda.synchronize()
        return values

    entrant = Entrant(start, wait=wait)
    first_call = entrant.time()
    entrant.compile_seconds = first_call if compiled else None
    return entrant


def to_numpy(values: Any) -> np.ndarray:
    """An entrant's values on the host."""
    return np.asarray(values.float().cpu() if hasattr(values, "cpu") else values, np.float64)


def race(
    case: str,
    entrants: Mapping[str, Entrant],
    seconds: float,
    error: Callable[[np.ndarray], float] | None = None,
) -> list[Row]:
    """One row of results for each entrant. `ratio` is its median time over the first's.

    Rounds go on for about `seconds`, but there are at least 3 and at most 50. A turn is as
    many calls as fill `TURN_SECONDS`.
    """
    on_cpu = jax.default_backend() == "cpu"
    errors = {}
    calls = {}
    for name, entrant in entrants.items():
        values = entrant.run()
        errors[name] = error(to_numpy(values)) if error and name != FLOOR else None
        calls[name] = math.ceil(TURN_SECONDS / entrant.time())
    times: dict[str, list[float]] = {name: [] for name in entrants}
    order = np.random.default_rng(0)
    deadline = time.perf_counter() + seconds
    for rounds in range(50):
        if rounds >= 3 and time.perf_counter() > deadline:
            break
        for name in order.permutation(list(entrants)):
            if on_cpu:
                time.sleep(0.005)  # Lets the last entrant's threads stop spinning.
            times[name].append(entrants[name].time(calls[name]))
    medians = {name: statistics.median(taken) for name, taken in times.items()}
    return [
        {
            "case": case,
            "entrant": name,
            "ms": 1e3 * medians[name],
            "ratio": medians[name] / next(iter(medians.values())),
            "temporary_mib": None if e.temporary_bytes is None else e.temporary_bytes / 2**20,
            "compile_s": e.compile_seconds,
            "error": errors[name],
        }
        for name, e in entrants.items()
    ]
