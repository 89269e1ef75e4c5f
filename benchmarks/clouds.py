"""One neighbour search in a large cloud: with cell lists, by comparing all pairs, and with SciPy's k-d tree.

    python benchmarks/clouds.py

The points are normally distributed in three dimensions, so that their density varies widely.
"""

import math
import timeit
from unittest import mock

import torch
from scipy.spatial import KDTree

import padlight

NEIGHBORS, MOST_FOR_ALL_PAIRS = 16, 20_000


def seconds(work, repeat=3):
    return min(timeit.repeat(work, number=1, repeat=repeat))


def measure(size):
    pos, threads = torch.randn(size, 3), torch.get_num_threads()
    r = float(torch.cdist(pos[:99], pos).kthvalue(NEIGHBORS).values.median())
    searches = {
        "knn_graph": (
            lambda: padlight.knn_graph(pos, NEIGHBORS),
            lambda: KDTree(pos).query(pos, NEIGHBORS + 1, workers=threads),
        ),
        "radius_graph": (
            lambda: padlight.radius_graph(pos, r),
            lambda: KDTree(pos).query_pairs(r, output_type="ndarray"),
        ),
    }
    for name, (own, by_tree) in searches.items():
        with mock.patch("padlight.geometry.search._LARGE_CLOUD", math.inf):
            among_all = f"{seconds(own, 1):.3f}" if size <= MOST_FOR_ALL_PAIRS else ""
        print(f"| {name} | {size:,} | {seconds(own):.3f} | {among_all} | {seconds(by_tree):.3f} |", flush=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    print("| Search | Points | Cell lists, s | All pairs, s | k-d tree, s |\n|---|---|---|---|---|")
    for size in (2_000, 20_000, 200_000):
        measure(size)
