"""torch-cluster's neighbour searches, where PyG uses them. The operators of pyg-lib have rules instead."""

import functools
from typing import Optional

from torch import Tensor

from padlight.compat import patches
from padlight.geometry import extras, neighbor_lists
from padlight.lowering.replacements.registry import replacing
from padlight.lowering.rules.neighbors import in_place_of_extra


def _radius_graph_with_loops_removed(
    x: Tensor,
    r: float,
    batch: Optional[Tensor] = None,
    loop: bool = False,
    max_num_neighbors: int = 32,
    flow: str = "source_to_target",
    num_workers: int = 1,
    batch_size: Optional[int] = None,
) -> Tensor:
    """Up to 1.6.3 it finds one neighbour more, which stays if the point itself is not among them."""
    pairs = neighbor_lists.radius(x, x, r, batch, batch, max_num_neighbors + (not loop), num_workers, batch_size)
    return neighbor_lists.directed(pairs if loop else neighbor_lists.without_loops(pairs), flow)


for _name in extras.FUNCTIONS if extras.TORCH_CLUSTER is not None else ():
    _is_old = _name == "radius_graph" and not extras.CAN_SKIP_OWN
    _ours = _radius_graph_with_loops_removed if _is_old else getattr(neighbor_lists, _name)
    replacing(patches.TORCH_CLUSTER, extras.TORCH_CLUSTER, _name)(functools.partial(in_place_of_extra, _ours))
