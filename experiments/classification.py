"""Trains a classifier of handwritten digits with cross-entropy and with KL.

With a fixed target the two give the same weights, and their losses differ by H(P). Once the
target is learned too, H(P) is no longer a constant and they part. Saves classification.png.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import optax
from sklearn.datasets import load_digits

import divax as dx

OBJECTIVES = {"CE": dx.cross_entropy, "KL": dx.kl_divergence}
TRAINING_IMAGES = 1400


def train(objective, target, steps):
    """Softmax regression. `target(params, labels)` gives P."""
    images, labels = load_digits(return_X_y=True)
    x, y = jnp.float32(images / 16), jnp.int32(labels)
    optimizer = optax.sgd(0.5, momentum=0.9)

    def logits(params, x):
        return jnp.pad(x, ((0, 0), (0, 1)), constant_values=1) @ params["weights"]

    def loss(params):
        p, q = target(params, y[:TRAINING_IMAGES]), dx.Logits(logits(params, x[:TRAINING_IMAGES]))
        return objective(p, q, reduction="mean"), dx.entropy(p, reduction="mean")

    def step(carry, _):
        params, state = carry
        record, gradient = jax.value_and_grad(loss, has_aux=True)(params)
        updates, state = optimizer.update(gradient, state)
        return (optax.apply_updates(params, updates), state), record

    params = {"weights": jnp.zeros((65, 10)), "smoothing": jnp.float32(-1)}
    (params, _), (losses, entropies) = jax.lax.scan(
        step, (params, optimizer.init(params)), length=steps
    )
    right = logits(params, x[TRAINING_IMAGES:]).argmax(-1) == y[TRAINING_IMAGES:]
    return {
        "weights": params["weights"],
        "loss": losses,
        "entropy": entropies,
        "accuracy": right.mean(),
    }


TARGETS = {
    "one-hot labels": lambda params, y: dx.Labels(y),
    "smoothed labels": lambda params, y: dx.Labels(y, 0.1, classes=10),
    "learned smoothing": lambda params, y: dx.Labels(
        y, jax.nn.sigmoid(params["smoothing"]), classes=10
    ),
}


def run(steps=1000):
    """For each target, the run under each objective."""
    return {
        name: {key: train(objective, target, steps) for key, objective in OBJECTIVES.items()}
        for name, target in TARGETS.items()
    }


def main():
    """Prints the numbers and saves the figure."""
    figure, panels = plt.subplots(1, 3, figsize=(12, 3.6), layout="constrained")
    for panel, (name, runs) in zip(panels, run().items(), strict=True):
        ce, kl = runs.values()
        print(
            f"{name}: weights differ by {abs(ce['weights'] - kl['weights']).max():.1e}; "
            f"CE - KL - H(P) is at most {abs(ce['loss'] - kl['loss'] - ce['entropy']).max():.1e}; "
            f"final H(P) {ce['entropy'][-1]:.3f} and {kl['entropy'][-1]:.3f}; "
            f"test accuracy {ce['accuracy']:.1%} and {kl['accuracy']:.1%}"
        )
        for (key, result), colour, style in zip(
            runs.items(), ("C0", "C1"), ("-", "--"), strict=True
        ):
            panel.plot(result["loss"], style, color=colour, label=f"{key} loss")
            panel.plot(result["entropy"], ":", color=colour, label=f"H(P) under {key}")
        panel.set(title=name, xlabel="step", ylabel="nats", xscale="symlog", xlim=(0, None))
    panels[0].legend(frameon=False)
    figure.savefig("classification.png", dpi=110)


if __name__ == "__main__":
    main()
