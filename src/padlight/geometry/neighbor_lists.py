"""PyG's four functions for neighbour lists, with its signatures."""

from typing import Optional, Tuple

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function
from torch_geometric.index import index2ptr

from padlight.geometry.search import neighbor_pairs

UNSORTED = "The batch vector of a neighbour search is not sorted. Keep the points of each graph together, in order."


def radius_graph(
    x: Tensor,
    r: float,
    batch: Optional[Tensor] = None,
    loop: bool = False,
    max_num_neighbors: int = 32,
    flow: str = "source_to_target",
    num_workers: int = 1,
    batch_size: Optional[int] = None,
) -> Tensor:
    """Return the ``edge_index`` that joins each point to those of its graph that are closer than ``r``.

    It is PyG's ``radius_graph`` without a compiled extra, and is static. The edges are sorted by the point that
    searches, and then by its neighbour.

    Args:
        x: ``[num_points, num_features]``, the coordinates.
        r: The radius. A point at exactly this distance is no neighbour.
        batch: ``[num_points]``, the graph of each point, sorted. Without it, all points form one graph.
        loop: Whether a point is its own neighbour.
        max_num_neighbors: The most neighbours of a point. Those of the lowest indices are kept, not the nearest.
        flow: ``"source_to_target"`` puts the neighbours in the first row, and ``"target_to_source"`` in the second.
        num_workers: Has no effect.
        batch_size: Has no effect, as ``batch`` tells the number of graphs.

    Examples:
        >>> import torch, padlight
        >>> pos = torch.tensor([[0.0], [1.0], [3.0], [3.5]])
        >>> padlight.radius_graph(pos, r=1.5, batch=torch.tensor([0, 0, 0, 1])).tolist()
        [[1, 0], [0, 1]]
    """
    pairs = radius(x, x, r, batch, batch, max_num_neighbors, num_workers, batch_size, not loop)
    return directed(pairs, flow)


def knn_graph(
    x: Tensor,
    k: int,
    batch: Optional[Tensor] = None,
    loop: bool = False,
    flow: str = "source_to_target",
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: Optional[int] = None,
) -> Tensor:
    """Return the ``edge_index`` that joins each point to the ``k`` nearest of its graph.

    It is PyG's ``knn_graph`` without a compiled extra, and is static. The edges are sorted by the point that searches,
    then by distance, and then by the neighbour's index.

    Args:
        x: ``[num_points, num_features]``, the coordinates.
        k: The number of neighbours. A point of a smaller graph gets all that there are.
        batch: ``[num_points]``, the graph of each point, sorted. Without it, all points form one graph.
        loop: Whether a point is its own neighbour. If not, ``k + 1`` are found and the loops are removed, as in PyG.
        flow: ``"source_to_target"`` puts the neighbours in the first row, and ``"target_to_source"`` in the second.
        cosine: Whether to use the cosine distance instead of the Euclidean one.
        num_workers: Has no effect.
        batch_size: Has no effect, as ``batch`` tells the number of graphs.

    Examples:
        >>> import torch, padlight
        >>> padlight.knn_graph(torch.tensor([[0.0], [1.0], [3.0]]), k=1).tolist()
        [[1, 0, 1], [0, 1, 2]]
    """
    pairs = knn(x, x, k if loop else k + 1, batch, batch, cosine, num_workers, batch_size)
    return directed(pairs if loop else without_loops(pairs), flow)


def radius(
    x: Tensor,
    y: Tensor,
    r: float,
    batch_x: Optional[Tensor] = None,
    batch_y: Optional[Tensor] = None,
    max_num_neighbors: int = 32,
    num_workers: int = 1,
    batch_size: Optional[int] = None,
    ignore_same_index: bool = False,
) -> Tensor:
    """For each row of ``y``, the rows of ``x`` that are closer than ``r``."""
    (x, ptr_x), (y, ptr_y) = _point_set(x, batch_x), _point_set(y, batch_y)
    return neighbor_pairs(x, y, ptr_x, ptr_y, max_num_neighbors, r, False, ignore_same_index)


def knn(
    x: Tensor,
    y: Tensor,
    k: int,
    batch_x: Optional[Tensor] = None,
    batch_y: Optional[Tensor] = None,
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: Optional[int] = None,
) -> Tensor:
    """For each row of ``y``, the ``k`` nearest rows of ``x``."""
    (x, ptr_x), (y, ptr_y) = _point_set(x, batch_x), _point_set(y, batch_y)
    return neighbor_pairs(x, y, ptr_x, ptr_y, k, None, cosine)


def _point_set(x: Tensor, batch: Optional[Tensor]) -> Tuple[Tensor, Optional[Tensor]]:
    x = x.unsqueeze(1) if x.dim() == 1 else x
    if batch is None:
        return x, None
    if batch.size(0) != x.size(0):
        raise ValueError(f"The batch vector has {batch.size(0)} entries for {x.size(0)} points. Give each point one.")
    return x, index2ptr(sorted_batch(batch.to(x.device)))


def sorted_batch(batch: Tensor) -> Tensor:
    """Return ``batch``, or refuse it if it is not sorted. A trace has a rule for this, as it often knows already."""
    if has_torch_function((batch,)):
        return handle_torch_function(sorted_batch, (batch,), batch)
    if torch.any(batch[1:] < batch[:-1]):
        raise ValueError(UNSORTED)
    return batch


def without_loops(pairs: Tensor) -> Tensor:
    return pairs[:, pairs[0] != pairs[1]]


def directed(pairs: Tensor, flow: str) -> Tensor:
    """Turn pairs of a point and its neighbour into edges."""
    if flow not in ("source_to_target", "target_to_source"):
        raise ValueError(f"flow is {flow!r}. Use 'source_to_target' or 'target_to_source'.")
    return pairs.flip([0]) if flow == "source_to_target" else pairs
