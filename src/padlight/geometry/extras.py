"""The compiled extra that PyG searches with: pyg-lib from PyG 2.8 on, and torch-cluster before. Ours fills its gap."""

import inspect
from typing import Any, Optional

import torch
import torch_geometric.typing
from torch import Tensor
from torch_geometric.nn import pool
from torch_geometric.nn.conv import edge_conv, gravnet_conv, x_conv

from padlight import compat
from padlight.compat import patches
from padlight.geometry import neighbor_lists
from padlight.geometry.search import neighbor_pairs

FUNCTIONS = ("knn", "knn_graph", "radius", "radius_graph")

_USES_PYG_LIB = hasattr(torch_geometric.typing, "WITH_KNN")
HAS_PYG_LIB = _USES_PYG_LIB and (torch_geometric.typing.WITH_KNN or torch_geometric.typing.WITH_RADIUS)
TORCH_CLUSTER: Any = None if _USES_PYG_LIB or not torch_geometric.typing.WITH_TORCH_CLUSTER else pool.torch_cluster
# Whether the installed radius search can leave loops out. Up to 1.6.3, torch-cluster's cannot.
CAN_SKIP_OWN = TORCH_CLUSTER is None or (
    inspect.isfunction(TORCH_CLUSTER.radius)
    and "ignore_same_index" in inspect.signature(TORCH_CLUSTER.radius).parameters
)


def knn_operator(
    x: Tensor, y: Tensor, ptr_x: Any = None, ptr_y: Any = None, k: int = 1, cosine: bool = False, num_workers: int = 1
) -> Tensor:
    """The operator ``knn`` of pyg-lib and of torch-cluster."""
    return neighbor_pairs(x, y, ptr_x, ptr_y, k, None, cosine)


def radius_operator(
    x: Tensor,
    y: Tensor,
    ptr_x: Optional[Tensor] = None,
    ptr_y: Optional[Tensor] = None,
    r: float = 1.0,
    max_num_neighbors: int = 32,
    num_workers: int = 1,
    ignore_same_index: bool = False,
) -> Tensor:
    """The operator ``radius`` of pyg-lib and of torch-cluster."""
    return neighbor_pairs(x, y, ptr_x, ptr_y, max_num_neighbors, r, False, ignore_same_index)


class _PartOfTorchCluster:
    """Stands in for a missing torch-cluster. For all but the searches, PyG's placeholder raises as before."""

    def __init__(self, placeholder: object) -> None:
        self.placeholder = placeholder

    def __getattr__(self, name: str) -> object:
        return getattr(neighbor_lists if name in FUNCTIONS else self.placeholder, name)


def fill_in() -> None:
    """Give PyG our search where it would raise an ImportError. An extra that is installed is left alone."""
    if HAS_PYG_LIB or TORCH_CLUSTER is not None:
        return
    patch = patches.MISSING_SEARCH
    if _USES_PYG_LIB:
        patch.for_good(torch.ops.pyg, "knn", lambda _: knn_operator)
        patch.for_good(torch.ops.pyg, "radius", lambda _: radius_operator)
        for flag in ("WITH_KNN", "WITH_RADIUS"):
            patch.for_good(torch_geometric.typing, flag, lambda _: True)
    else:
        patch.for_good(pool, "torch_cluster", _PartOfTorchCluster)
        patch.for_good(x_conv, "knn_graph", lambda _: neighbor_lists.knn_graph)
        for module in (edge_conv, gravnet_conv):
            patch.for_good(module, "knn", lambda _: neighbor_lists.knn)


def installed_pairs(
    extra: str,
    x: Tensor,
    y: Tensor,
    ptr_x: Tensor,
    ptr_y: Tensor,
    most: int,
    r: Optional[float],
    cosine: bool,
    skips_own: bool,
) -> Tensor:
    """Do as ``neighbor_pairs`` does, with the kernel of an installed extra."""
    operators = getattr(torch.ops, extra)
    if r is None:
        return operators.knn(x, y, ptr_x, ptr_y, most, cosine, 1)
    given = x, y, ptr_x, ptr_y, r, most, 1, skips_own
    return operators.radius(*given[: compat.number_of_arguments(operators.radius.default)])
