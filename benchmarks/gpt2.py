"""Per-token KL on real logits, against the oracle. Run experiments/save_gpt2.py first."""

from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import divax as dx
from benchmarks.measures import TASKS
from benchmarks.race import Row, installed, jax_entrant, race, to_numpy, torch_entrant
from tests import oracle


def race_gpt2(folder: Path, seconds: float) -> Iterator[Row]:
    """GPT-2 against its int8 copy and against distilgpt2."""

    def load(name: str) -> jax.Array:
        return jnp.asarray(np.load(folder / f"{name}.logits.npy").reshape(-1, 50_257))

    a = load("gpt2")
    task = TASKS["KL"]
    for other in ("gpt2-int8", "distilgpt2"):
        b = load(other)
        expected = oracle.rounded(oracle.kl_divergence(*oracle.pair(dx.Logits(a), dx.Logits(b))))
        entrants = {
            "divax": jax_entrant(lambda a, b: dx.kl_divergence(dx.Logits(a), dx.Logits(b)), a, b),
            "optax": jax_entrant(task.optax, a, b),
        }
        if installed("distrax"):
            entrants["distrax"] = jax_entrant(task.distrax, a, b)
        if installed("torch"):
            for name, compiled in (("torch", False), ("torch.compile", True)):
                entrants[name] = torch_entrant(task.torch, a, b, gradient=False, compiled=compiled)
        case = f"gpt2 against {other}: mean KL {expected.mean():.3g}, least {expected.min():.2g}"
        for row in race(case, entrants, seconds, lambda x, e=expected: oracle.relative_error(x, e)):
            errors = abs(to_numpy(entrants[row["entrant"]].run()) / expected - 1)
            yield row | {"rows_over_1e-5": int((errors > 1e-5).sum())}
