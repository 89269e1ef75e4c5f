"""PyG's self-loop helpers with fixed shapes: an unwanted loop moves onto a padding node instead of being cut out."""

from importlib import import_module
from typing import Any, Optional, Tuple

import torch
from torch import Tensor
from torch_geometric import utils

from padlight.masking.running import current

Edges = Tuple[Tensor, Optional[Tensor]]


def remove_self_loops(edge_index: Tensor, edge_attr: Optional[Tensor] = None) -> Edges:
    if not _is_padded(edge_index):
        return utils.remove_self_loops(edge_index, edge_attr)
    return _park(edge_index, edge_index[0] != edge_index[1], edge_index), edge_attr


def add_remaining_self_loops(
    edge_index: Tensor, edge_attr: Optional[Tensor] = None, fill_value: Any = None, num_nodes: Optional[int] = None
) -> Edges:
    if not _is_padded(edge_index):
        return utils.add_remaining_self_loops(edge_index, edge_attr, fill_value, num_nodes)
    state = current()
    assert state is not None and state.padding is not None
    count = state.padding.sizes["node"] if num_nodes is None else num_nodes
    looped, attr = utils.add_self_loops(edge_index, edge_attr, fill_value, count)
    keep = edge_index[0] != edge_index[1]
    loops = looped[:, edge_index.size(1) :]
    if num_nodes is None:
        # Stock PyG then counts nodes up to the last one that has an edge, and gives later ones no loop.
        last = torch.where(state.batch.node_mask[edge_index], edge_index, -1).max()
        loops = _park(loops, loops[0] <= last, loops)
    if edge_attr is not None:
        # A loop that the graph already has hands its weight to the new one.
        loop_attr = attr[len(edge_attr) :].index_put((torch.where(keep, count - 1, edge_index[0]),), edge_attr)
        attr = torch.cat([edge_attr, loop_attr])
    return torch.cat([_park(edge_index, keep, edge_index), loops], 1), attr


def _park(edges: Tensor, keep: Tensor, among: Tensor) -> Tensor:
    # Padding nodes come last and some edge joins them, so the highest index of each row is one, in any edge order.
    return torch.where(keep, edges, among.amax(1, keepdim=True))


def _is_padded(edge_index: Tensor) -> bool:
    """Whether these are still all of a padded batch's edges, with or without one more for each node."""
    state = current()
    if state is None or state.padding is None or edge_index.layout != torch.strided:
        return False
    sizes = state.padding.sizes
    fields = state.padding.layout.fields.values()
    counts = {sizes[field.level] for field in fields if field.points and field.form.shape == (2,)}
    return edge_index.size(1) in counts or edge_index.size(1) - sizes["node"] in counts


# An allow-list, since a parked loop is not harmless everywhere: it raises ChebConv's maximum over the batch.
# PyG imports the helpers by name into each layer's module. gcn_conv holds `gcn_norm`, which GCN's kin share.
_USERS = {
    remove_self_loops: ("agnn", "feast", "gat", "gatv2", "point", "point_transformer", "ppf"),
    add_remaining_self_loops: ("eg", "gcn"),
}
REPLACEMENTS = [
    (import_module(f"torch_geometric.nn.conv.{layer}_conv"), helper.__name__, helper)
    for helper, layers in _USERS.items()
    for layer in layers
]
