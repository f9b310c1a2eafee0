"""Prints the mean and the spread of the nearest-neighbour estimates on normal samples."""

import math

import numpy as np
from sklearn.feature_selection import mutual_info_classif

import divax as dx

SAMPLES = 2000
REPEATS = 10


def estimates(rng: np.random.Generator, d: int) -> list[float]:
    """One of each column of the table."""
    x, y = rng.standard_normal((2, SAMPLES, d), np.float32)
    return [
        float(dx.knn_kl_divergence(x, y)),
        float(dx.knn_kl_divergence(x + math.sqrt(2 / d), y)),
        float(dx.knn_mutual_information(x, x + y / math.sqrt(math.expm1(2 / d)))),
        float(dx.knn_entropy(x)) - d * math.log(2 * math.pi * math.e) / 2,
    ]


def beside_labels(rng: np.random.Generator, classes: int) -> list[float]:
    """The information in a normal reading about its label: divax's and scikit-learn's."""
    labels = rng.integers(0, classes, SAMPLES)
    x = (rng.permutation(classes)[labels] + rng.standard_normal(SAMPLES)).astype(np.float32)
    (theirs,) = mutual_info_classif(x[:, None], labels, random_state=0)
    return [float(dx.knn_mutual_information(x, labels)), theirs]


def main() -> None:
    """One row for each number of columns, and then one for each number of classes."""
    rng = np.random.default_rng(0)
    print("| Columns | KL of 0 | KL of 1 | Mutual information of 1 | Error in entropy |")
    print("|---|---|---|---|---|")
    for d in (1, 5, 20):
        runs = np.array([estimates(rng, d) for _ in range(REPEATS)])
        cells = (f"{column.mean():z.2f} ± {column.std(ddof=1):.2f}" for column in runs.T)
        print(f"| {d} | {' | '.join(cells)} |")
    print("\n| Classes | divax | scikit-learn |\n|---|---|---|")
    for classes in (2, 10, 100):
        runs = np.array([beside_labels(rng, classes) for _ in range(5 * REPEATS)])
        cells = (f"{column.mean():.3f} ± {column.std(ddof=1):.3f}" for column in runs.T)
        print(f"| {classes} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
