"""Rows on which the textbook formulas go wrong."""

from typing import Any

import numpy as np


def hard_logits(classes: int, dtype: Any = np.float32, seed: int = 0) -> tuple[np.ndarray, ...]:
    """Two stacks of logits, one scenario a row."""
    rng = np.random.default_rng(seed)
    fine = 1e-5 if dtype == np.float64 else 1.0

    def normal(scale: float) -> np.ndarray:
        return scale * rng.standard_normal(classes)

    def bumped(x: np.ndarray, by: float, at: int = 0) -> np.ndarray:
        return x + by * (np.arange(classes) == at % classes)

    base = normal(3)
    flat = np.zeros(classes)
    peaked = bumped(normal(1), 18 + np.log(classes))
    masked = np.arange(classes) % 3 == 1
    lowest = np.finfo(dtype).min
    pairs = [(base, base + normal(noise * fine)) for noise in (1e-4, 1e-3, 3e-2)]
    pairs += [
        (base, base + normal(1)),
        (base, normal(10)),
        (base - 107, base + 13.7 + normal(1e-4 * fine)),
        (base + 1e4, base + 1e4 - 1e4 + normal(1e-2)),
        (np.round(base) + 1e7, np.round(base) + normal(1e-4)),
        (flat + 1e30, normal(1e-3)),
        (normal(1e-3), normal(1e-3)),
        (flat, bumped(flat, 0.02)),
        (bumped(flat, 0.011), bumped(normal(2e-5), 1e-3)),
        (peaked, peaked + normal(0.5)),
        (peaked, bumped(peaked, 1.501)),
        (peaked, bumped(peaked, -1.501)),
        (peaked, base),
        (base, peaked),
        (peaked, np.roll(peaked, 1)),
        (normal(1), bumped(normal(1), -110, at=1)),
        (np.where(masked, -np.inf, base), base + normal(1)),
    ]
    near = base + normal(1e-3)
    for removed in (-np.inf, lowest, -1e9):
        pairs.append((np.where(masked, removed, base), np.where(masked, removed, near)))
    return tuple(np.array(side).astype(dtype) for side in zip(*pairs, strict=True))
