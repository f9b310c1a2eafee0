"""Cross-entropy against KL over many seeds, class counts and optimizers, in one vmapped run.

Beside it, what the textbook float32 formula reports as KL nears 0. Saves robustness.png.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import divax as dx
from divax.experiments import default_optimizer, fit

CLASS_COUNTS = (2, 10, 100)


def optimizers(steps):
    """The optimizers to try."""
    return {
        "Adam": default_optimizer(steps),
        "momentum": optax.sgd(3.0, momentum=0.95),
        "L-BFGS": optax.lbfgs(),
    }


def sweep(seeds, steps, chosen):
    """For each optimizer, count and seed: how far apart the two Qs end, and how far from P."""

    def one(count, key):
        # Every problem has the largest shape, with its spare classes removed.
        used = jnp.arange(max(CLASS_COUNTS)) < count
        z = jax.random.normal(key, used.shape)
        settings = {
            "init": jnp.zeros_like(z),
            "model": lambda x: dx.Logits(x, where=used),
            "steps": steps,
        }
        results = {}
        for name, optimizer in chosen.items():
            ce, kl = (
                fit(dx.Logits(z, where=used), objective, optimizer=optimizer, **settings).q
                for objective in (dx.cross_entropy, dx.kl_divergence)
            )
            results[name] = abs(ce - kl).max(), abs(ce - jax.nn.softmax(z, where=used)).max()
        return results

    keys = jax.random.split(jax.random.key(0), seeds)
    return jax.jit(jax.vmap(jax.vmap(one, (None, 0)), (0, None)))(jnp.array(CLASS_COUNTS), keys)


def near_zero():
    """KL between ever closer float32 logits: in float64, by divax, and by the textbook."""
    rng = np.random.default_rng(0)
    a = 3 * rng.standard_normal((1, 1000), np.float32)
    b = a + np.float32(np.logspace(-4.5, 0, 60)[:, None] * rng.standard_normal((60, 1000)))

    def textbook(xp, a, b):
        log_p, log_q = (x - xp.log(xp.exp(x).sum(-1, keepdims=True)) for x in (a, b))
        return (xp.exp(log_p) * (log_p - log_q)).sum(-1)

    ours = dx.kl_divergence(dx.Logits(a), dx.Logits(b))
    return (
        textbook(np, np.float64(a), np.float64(b)),
        np.float64(ours),
        np.float64(textbook(jnp, a, b)),
    )


def main():
    """Prints the numbers and saves the figure."""
    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
    for n, (name, (apart, from_p)) in enumerate(sweep(32, 500, optimizers(500)).items()):
        print(
            f"{name}: Q by CE and Q by KL differ by at most {apart.max():.1e}; "
            f"Q and P by {from_p.max():.1e}"
        )
        spread = (
            np.arange(len(CLASS_COUNTS))[:, None] + 0.25 * (n - 1) + np.linspace(-0.08, 0.08, 32)
        )
        left.scatter(spread, np.maximum(from_p, 1e-9), s=10, label=name)
    left.set(
        yscale="log",
        ylim=(5e-10, 1e-4),
        xlabel="classes",
        ylabel="largest |q - p|",
        title="Where each fit ends",
    )
    left.set_xticks(range(len(CLASS_COUNTS)), CLASS_COUNTS)

    true, ours, textbook = near_zero()
    print(
        f"KL from {true.min():.0e} up: "
        f"divax is off by at most {abs(ours / true - 1).max():.0e} of the "
        f"value; the textbook by {abs(textbook / true - 1).max():.0f} times it, and is negative "
        f"in {(textbook < 0).sum()} of {len(true)} rows"
    )
    right.loglog(true, abs(textbook), "x", color="C3", label="textbook float32 (magnitude)")
    right.loglog(true, ours, ".", color="C0", label="divax float32")
    right.set(xlabel="true KL", ylabel="reported KL", title="As KL nears 0")
    for panel in (left, right):
        panel.legend(frameon=False, ncols=3 if panel is left else 1, loc="upper left")
    figure.savefig("robustness.png", dpi=110)


if __name__ == "__main__":
    main()
