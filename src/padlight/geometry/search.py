"""The search behind every neighbour list. It compares each point with those of its own graph only.

Its results are those of the CUDA kernels of pyg-lib and torch-cluster, whose CPU kernels leave the order to a k-d tree.
"""

import math
from typing import Any, Callable, Optional, Tuple

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from padlight.geometry.cells import MOST_DIMENSIONS, CellSearch

Distances = Callable[[Tensor, Tensor, Tensor], Tensor]

_PAIRS_AT_ONCE = 2**20  # An eager search goes through large point clouds in parts of about this size.
_LARGE_CLOUD = 1024  # From so many points on, cell lists are faster.


def neighbor_pairs(
    x: Tensor,
    y: Tensor,
    ptr_x: Optional[Tensor],
    ptr_y: Optional[Tensor],
    most: int,
    r: Optional[float] = None,
    cosine: bool = False,
    skips_own: bool = False,
) -> Tensor:
    """Return ``[2, num_pairs]``: each row of ``y``, above the rows of ``x`` in its graph that are its neighbours.

    Without ``r``, those are the ``most`` nearest, by distance and then by index. With ``r``, they are the first
    ``most``, by index, that are closer than ``r``. ``skips_own`` leaves out the pairs of equal indices.
    """
    check_arguments(x, y, ptr_x, ptr_y, most, r)
    if has_torch_function((x, y)):  # A trace has a rule for the search as a whole.
        return handle_torch_function(neighbor_pairs, (x, y), x, y, ptr_x, ptr_y, most, r, cosine, skips_own)
    return find_pairs(x, y, ptr_x, ptr_y, most, r, cosine, skips_own)


def find_pairs(
    x: Tensor,
    y: Tensor,
    ptr_x: Optional[Tensor],
    ptr_y: Optional[Tensor],
    most: int,
    r: Any,
    cosine: bool,
    skips_own: bool,
) -> Tensor:
    """``neighbor_pairs`` on tensors that have values."""
    empty = torch.empty(2, 0, dtype=torch.long, device=x.device)
    if not (len(x) and len(y) and most):
        return empty
    ptr_x, ptr_y = (torch.tensor([0, len(z)]) if ptr is None else ptr for z, ptr in ((x, ptr_x), (y, ptr_y)))
    ptr_x, ptr_y = ptr_x.to(x.device, torch.long), ptr_y.to(x.device, torch.long)
    ptr_x = ptr_x[torch.arange(len(ptr_y), device=x.device).clamp(max=len(ptr_x) - 1)]
    graphs = torch.repeat_interleave(ptr_y.diff())
    if len(graphs) != len(y) or ptr_x[-1] > len(x):
        raise ValueError(f"The batch vectors do not fit the {len(x)} and {len(y)} points. Give each point one entry.")
    sizes = ptr_x.diff()[graphs]

    def among_all(wanted: Tensor) -> Tensor:
        parts = [empty]
        for rows in wanted.split(_PAIRS_AT_ONCE // (int(sizes[wanted].max()) + 1) + 1) if len(wanted) else ():
            present, graph = graphs[rows].unique_consecutive(return_inverse=True)
            bounds, width = (ptr_x[present], ptr_x[present + 1]), max(int(sizes[rows].max()), 1)
            own = rows if skips_own else None
            neighbors, found = neighbor_table(x, y[rows], bounds, graph, width, min(most, width), r, cosine, own)
            parts.append(torch.stack([rows[:, None].expand_as(found)[found], neighbors[found]]))
        return torch.cat(parts, 1)

    if sizes.max() < _LARGE_CLOUD or not suits_cells(x, r, cosine):
        return among_all(torch.arange(len(y), device=x.device))
    small, left = (flags.nonzero()[:, 0] for flags in (sizes < _LARGE_CLOUD, sizes >= _LARGE_CLOUD))
    graphs_x = torch.bucketize(torch.arange(len(x)), ptr_x, right=True) - 1
    parts, left = CellSearch(x, y, graphs_x, graphs, sizes, most, skips_own).pairs(left, r, among_all)
    pairs = torch.cat([*parts, among_all(small), among_all(left)], 1)
    return pairs[:, pairs[0].sort(stable=True)[1]]


def suits_cells(x: Tensor, r: Any, cosine: bool) -> bool:
    has_one_radius = not isinstance(r, Tensor) or r.dim() == 0
    return x.is_cpu and 0 < x.size(1) <= MOST_DIMENSIONS and has_one_radius and not cosine


def check_arguments(x: Tensor, y: Tensor, ptr_x: Optional[Tensor], ptr_y: Any, most: int, r: Optional[float]) -> None:
    """Refuse what the compiled kernels refuse."""
    if x.dim() != 2 or y.dim() != 2 or x.size(1) != y.size(1):
        raise ValueError(f"The points have shapes {list(x.shape)} and {list(y.shape)}. Use [num_points, num_features].")
    if (ptr_x is None) != (ptr_y is None) and (ptr_y if ptr_x is None else ptr_x).size(0) > 2:
        raise ValueError("Only one of the two sets of points has a batch vector. Pass both batch_x and batch_y.")
    if r is None and most < 1:
        raise ValueError(f"A search for the nearest neighbours got k={most}. It must be at least 1.")
    if r is not None and (most < 0 or not (isinstance(r, Tensor) or r > 0)):
        raise ValueError(f"A radius search got r={r} and max_num_neighbors={most}. Both must be positive.")


def feature_by_feature(points: Tensor, y: Tensor, graph: Tensor, multiplies: bool = False) -> Tensor:
    """The squared distances, or the inner products, of each row of ``y`` with the rows ``points[graph]``.

    All features at once would multiply the memory, and a matrix product would lose the small distances between points
    that lie far from the origin.
    """
    total = y.new_zeros(len(y), points.size(1))
    for theirs, mine in zip(points.permute(2, 0, 1), y.t()[:, :, None]):
        theirs = theirs.index_select(0, graph)
        total = total + (theirs * mine if multiplies else (theirs - mine).square())
    return total


def neighbor_table(
    x: Tensor,
    y: Tensor,
    bounds: Tuple[Tensor, Tensor],
    graph: Tensor,
    width: int,
    most: int,
    r: Any,
    cosine: bool,
    own: Optional[Tensor],
    squared: Distances = feature_by_feature,
) -> Tuple[Tensor, Tensor]:
    """Return the neighbours of each row of ``y`` as ``[len(y), most]``, and which of those entries are in use.

    ``bounds`` has the start and the end in ``x`` of each graph, which has at most ``width`` rows. Row ``i`` searches
    ``graph[i]``, but for ``own[i]``. No shape depends on a value.
    """
    columns = torch.arange(width, device=x.device)
    starts, ends = (each.index_select(0, graph)[:, None] for each in bounds)
    blocks = (bounds[0][:, None] + columns).clamp(max=len(x) - 1)
    distances = _distances(x.detach(), y.detach(), blocks, graph, cosine, squared)
    allowed = (columns < ends - starts) & (distances < (math.inf if r is None else r * r))
    if own is not None:
        allowed = allowed & (columns != own[:, None] - starts)
    if r is None:
        chosen = torch.where(allowed, distances, math.inf).sort(dim=1, stable=True)[1][:, :most]
    else:
        chosen = torch.where(allowed, columns, width).topk(most, dim=1, largest=False)[0]
    return starts + chosen, columns[:most] < allowed.long().sum(1, keepdim=True)


def _distances(x: Tensor, y: Tensor, blocks: Tensor, graph: Tensor, cosine: bool, squared: Distances) -> Tensor:
    """The squared or cosine distance from each row of ``y`` to the rows ``blocks[graph]`` of ``x``."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    points, y = x.index_select(0, blocks.reshape(-1)).to(dtype).view(*blocks.shape, x.size(1)), y.to(dtype)
    total = feature_by_feature(points, y, graph, True) if cosine else squared(points, y, graph)
    if not cosine:
        return total
    lengths = points.square().sum(2).sqrt().index_select(0, graph)
    return 1 - total / (lengths * y.square().sum(1, keepdim=True).sqrt())
