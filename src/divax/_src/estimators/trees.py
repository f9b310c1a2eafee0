"""The searches of neighbors.py, in SciPy's k-d trees. They take and give NumPy arrays.

In few dimensions a tree takes about n log n steps, where comparing every pair takes n².
"""

from typing import Any

import numpy as np

# Below this many queries, starting threads is not worth their fixed cost.
_LEAST_PARALLEL_QUERIES = 5000


def _tree(points: np.ndarray) -> tuple[Any, np.ndarray]:
    """The tree of the points that count, and their numbers."""
    from scipy.spatial import KDTree  # Importing divax does not wait for it.

    (numbers,) = np.isfinite(points[0]).nonzero()
    # Splits are at midpoints. A median that many points share, as labels do, is moved up by one
    # float. At 0 that is subnormal, which XLA's threads flush, and SciPy then recurses without end.
    return KDTree(points.T[numbers], leafsize=16, balanced_tree=False), numbers


def _workers(queries: np.ndarray) -> int:
    return -1 if len(queries) >= _LEAST_PARALLEL_QUERIES else 1


def _kth(tree: Any, queries: np.ndarray, k: int, norm: float, spare: int = 1) -> list[np.ndarray]:
    """The distance to each query's k-th nearest point that differs from it, and that point."""
    reach = min(k + spare, tree.n)
    distances, found = tree.query(queries, range(1, reach + 1), p=norm, workers=_workers(queries))
    place = (distances == 0).sum(1, keepdims=True) + k - 1
    results = [np.take_along_axis(x, place.clip(0, reach - 1), 1)[:, 0] for x in (distances, found)]
    if reach < tree.n and (short := place[:, 0] >= reach).any():
        for result, again in zip(
            results, _kth(tree, queries[short], k, norm, 4 * spare), strict=True
        ):
            result[short] = again
    return results


def kth_neighbors(k: int, *samples: np.ndarray) -> list[np.ndarray]:
    """As `neighbors.kth_neighbors`."""
    trees = [_tree(points) for points in samples]
    own, numbers = trees[0]
    # In its own tree's order, one query visits much the same nodes as the one before.
    queries = own.data[own.indices]
    results = np.zeros((len(samples), samples[0].shape[1]), np.int32)
    for result, (tree, points) in zip(results, trees, strict=True):
        result[numbers[own.indices]] = points[_kth(tree, queries, k, 2)[1]]
    return [results]


def marginal_counts(k: int, x: np.ndarray, y: np.ndarray) -> list[np.ndarray]:
    """As `neighbors.marginal_counts`."""
    joint, numbers = _tree(np.concatenate([x, y]))
    queries = joint.data[joint.indices]
    # The counts leave out the edge of the ball, where the k-th neighbour is.
    radius = _kth(joint, queries, k, np.inf)[0] * (1 - 1e-10)
    results = np.ones((2, x.shape[1]), np.int32)
    for result, side in zip(results, np.split(queries, [len(x)], 1), strict=True):
        result[numbers[joint.indices]] = _count_within(side, radius)
    return [results]


def _count_within(points: np.ndarray, radius: np.ndarray) -> np.ndarray:
    """A tree visits every point that it counts. Along a single line, two bisections will do."""
    varies = (points != points[:1]).any(0)
    if varies.sum() > 1:
        tree, _ = _tree(points.T)
        return tree.query_ball_point(
            points, radius, p=np.inf, workers=_workers(points), return_length=True
        )
    line = points[:, varies.argmax()]
    ordered = np.sort(line)
    return ordered.searchsorted(line + radius, "right") - ordered.searchsorted(
        line - radius, "left"
    )
