"""PyG's helpers for torch.sparse matrices, which would compress and expand indices, and the counts of a hypergraph."""

from typing import Any, Callable, Optional, Tuple

import torch
from torch import Tensor
from torch_geometric import index as pyg_index
from torch_geometric.data import Data
from torch_geometric.data.hypergraph_data import HyperGraphData
from torch_geometric.utils import sparse

from padlight.compat import patches
from padlight.lowering.counts import Size
from padlight.lowering.replacements.registry import REPLACEMENTS, replacing
from padlight.lowering.sparse import SparseMatrix, in_layout
from padlight.lowering.state import LOWERING, lowering
from padlight.lowering.tensor import Padded, Stock


@replacing(patches.SPARSE_MATRICES, sparse, "to_edge_index")
def _to_edge_index(stock: Stock, adj: Tensor) -> Tuple[Tensor, Tensor]:
    if not isinstance(adj, SparseMatrix):
        return stock(adj)
    adj.is_merged = True  # As stock marks it.
    return adj.index, adj.value


@replacing(patches.SPARSE_MATRICES, sparse, "set_sparse_value")
def _set_sparse_value(stock: Stock, adj: Tensor, value: Tensor) -> Tensor:
    return adj.with_value(value) if isinstance(adj, SparseMatrix) else stock(adj, value)


@replacing(patches.SPARSE_MATRICES, pyg_index, "ptr2index")
def _ptr2index(stock: Stock, ptr: Tensor, *args: object, **kwargs: object) -> Tensor:
    known = lowering().memos.get(("expanded", ptr.token)) if isinstance(ptr, Padded) else None
    return stock(ptr, *args, **kwargs) if known is None else known


def _maker(kind: torch.layout) -> Stock:
    def make(
        stock: Stock,
        edge_index: Tensor,
        edge_attr: Optional[Tensor] = None,
        size: Any = None,
        is_coalesced: bool = False,
    ) -> Tensor:
        if not isinstance(edge_index, Padded):
            return stock(edge_index, edge_attr, size, is_coalesced)
        size = edge_index.max().item() + 1 if size is None else size
        sizes = size if isinstance(size, (tuple, list)) else (size, size)
        sizes = [edge_index[dim].max().item() + 1 if rows is None else rows for dim, rows in enumerate(sizes)]
        ones = torch.ones(edge_index.size(1), device=edge_index.device)
        given = SparseMatrix(edge_index, ones if edge_attr is None else edge_attr, sizes, kind, is_coalesced)
        matrix = in_layout(given, kind)
        return matrix.with_value(torch.ones_like(matrix.value)) if edge_attr is None else matrix

    return make


for _name in ("coo", "csr", "csc"):
    replacing(patches.SPARSE_MATRICES, sparse, f"to_torch_{_name}_tensor")(_maker(getattr(torch, f"sparse_{_name}")))


def _hyperedges(graph: HyperGraphData) -> Size:
    return 0 if graph.edge_index is None else graph.edge_index[1].max().item() + 1


def _hypergraph_nodes(graph: HyperGraphData) -> Size:
    count = Data.num_nodes.fget(graph)
    is_of_edges = graph.edge_index is not None and count == _hyperedges(graph)
    return graph.edge_index[0].max().item() + 1 if is_of_edges else count


def _while_lowering(ours: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda stock: property(lambda graph: (stock.fget if LOWERING.get() is None else ours)(graph), stock.fset)


for _name, _ours in (("num_edges", _hyperedges), ("num_nodes", _hypergraph_nodes)):
    REPLACEMENTS.append((patches.HYPERGRAPH_COUNTS, HyperGraphData, _name, _while_lowering(_ours)))
