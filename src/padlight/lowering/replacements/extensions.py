"""Keeping PyG from the operators of compiled extras, which have no rules, and replacing torch-cluster's searches."""

import functools
from importlib import import_module
from typing import Callable, Optional

from torch import Tensor

from padlight.compat import patches
from padlight.geometry import extras, neighbor_lists
from padlight.lowering.replacements.registry import REPLACEMENTS, replacing
from padlight.lowering.rules.neighbors import in_place_of_extra
from padlight.lowering.state import LOWERING

_CHOOSING = (
    "utils._scatter",
    "utils._segment",
    "utils._softmax",
    "utils._index_sort",
    "nn.dense.linear",
    "nn.conv.rgcn_conv",
    "nn.to_hetero_module",
)


def _or_lowering(is_compiling: Callable[[], bool]) -> Callable[[], bool]:
    return lambda: LOWERING.get() is not None or is_compiling()


# Not by `replacing`, which would reach every file of PyG, where the answer also switches hooks and checks off.
for _file in (import_module(f"torch_geometric.{name}") for name in _CHOOSING):
    if hasattr(_file, "is_compiling"):
        REPLACEMENTS.append((patches.EXTENSIONS, _file, "is_compiling", _or_lowering))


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
    """Search as torch-cluster up to 1.6.3 does: for one neighbour more, which stays unless it is the point itself."""
    pairs = neighbor_lists.radius(x, x, r, batch, batch, max_num_neighbors + (not loop), num_workers, batch_size)
    return neighbor_lists.directed(pairs if loop else neighbor_lists.without_loops(pairs), flow)


for _name in extras.FUNCTIONS if extras.TORCH_CLUSTER is not None else ():
    _is_old = _name == "radius_graph" and not extras.CAN_SKIP_OWN
    _ours = _radius_graph_with_loops_removed if _is_old else getattr(neighbor_lists, _name)
    replacing(patches.TORCH_CLUSTER, extras.TORCH_CLUSTER, _name)(
        functools.partial(in_place_of_extra, "torch_cluster", _ours)
    )
