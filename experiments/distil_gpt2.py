"""Distils GPT-2 into distilgpt2's output layer, from their saved hidden states.

Run save_gpt2.py first.
"""

import argparse
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import divax as dx

HELD_OUT_SHARE = 4


def run(teacher, student, steps=12, learning_rate=0.02):
    """For each objective the trained weight and the held-out KL by step; and each step's memory."""
    (teacher_hidden, teacher_weight), (hidden, first_weight) = teacher, student
    cut = len(hidden) - len(hidden) // HELD_OUT_SHARE
    # Hidden states share a huge mean. Centring them makes plain gradient descent well scaled,
    # and the bias keeps the first logits what they were.
    mean = hidden[:cut].mean(0, keepdims=True)
    hidden, bias = hidden - mean, (mean @ first_weight)[0]
    optimizer = optax.sgd(learning_rate, momentum=0.5)

    def loss(objective, weight, rows, data):
        hidden, bias, teacher_hidden, teacher_weight = data
        p = dx.LinearLogits(teacher_hidden[rows], teacher_weight)
        return objective(p, dx.LinearLogits(hidden[rows], weight, bias), reduction="mean")

    def plain_loss(weight, data):
        hidden, bias, teacher_hidden, teacher_weight = data
        log_p = jax.nn.log_softmax(teacher_hidden[:cut] @ teacher_weight)
        log_q = jax.nn.log_softmax(hidden[:cut] @ weight + bias[None])
        return optax.losses.kl_divergence_with_log_targets(log_q, log_p).mean()

    def compiled_step(loss):
        def step(weight, state, data):
            updates, state = optimizer.update(jax.grad(loss)(weight, data=data), state)
            return optax.apply_updates(weight, updates), state

        return jax.jit(step).lower(first_weight, optimizer.init(first_weight), data).compile()

    data = hidden, bias, teacher_hidden, teacher_weight
    held_out = jax.jit(functools.partial(loss, dx.kl_divergence, rows=slice(cut, None)))
    results, steppers = {}, {"plain": compiled_step(plain_loss)}
    for name, objective in (("CE", dx.cross_entropy), ("KL", dx.kl_divergence)):
        steppers[name] = compiled_step(functools.partial(loss, objective, rows=slice(cut)))
        weight, state = first_weight, optimizer.init(first_weight)
        history = [held_out(weight, data=data)]
        for _ in range(steps):
            weight, state = steppers[name](weight, state, data)
            history.append(held_out(weight, data=data))
        results[name] = weight, np.array(history)
    return results, {name: step.memory_analysis() for name, step in steppers.items()}


def main():
    """Prints the numbers."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"))
    folder = parser.parse_args().data

    def load(name):
        hidden, weight = (jnp.load(folder / f"{name}.{kind}.npy") for kind in ("hidden", "weight"))
        return hidden.reshape(-1, len(weight)), weight

    student = load("distilgpt2")
    results, memory = run(load("gpt2"), student)
    for name, (weight, history) in results.items():
        moved = abs(weight - student[1]).max()
        print(
            f"by {name}: held-out KL {history[0]:.4f} -> {history[-1]:.4f}; "
            f"weights moved by {moved:.1e}"
        )
    print(f"the two weights differ by {abs(results['CE'][0] - results['KL'][0]).max():.1e}")
    for name, m in memory.items():
        peak = m.argument_size_in_bytes + m.output_size_in_bytes + m.temp_size_in_bytes
        print(
            f"{name} step: peak {peak / 2**20:.0f} MiB, "
            f"of which temporary {m.temp_size_in_bytes / 2**20:.0f}"
        )


if __name__ == "__main__":
    main()
