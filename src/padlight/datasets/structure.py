"""Features for nodes that have none, from the edges alone."""

import hashlib
from typing import Sequence

import numpy as np
import torch
from torch import Tensor
from torch_geometric.utils import degree, scatter, to_undirected

_PLACES, _HOPS = 32, 8
WIDTH = 6 + _PLACES


def structure_features(edge_index: Tensor, ids: Sequence[str]) -> Tensor:
    """``[nodes, WIDTH]``: degrees tell a node's role, and the rest where it lies in the graph.

    For the latter, each id gives some random signs, which are averaged over the neighbourhood again and again, so
    that the nodes of a community become alike. The order of the rows has no effect, and a new node only a local one.
    """
    count = len(ids)
    source, target = to_undirected(edge_index, num_nodes=count)
    degrees = degree(target, count, torch.float64)
    own = [degree(end, count, torch.float64).log1p() for end in edge_index]
    around = [scatter(degrees.log1p()[source], target, 0, count, way) for way in ("min", "mean", "max", "sum")]
    signs = b"".join(hashlib.blake2b(each.encode(), digest_size=_PLACES // 8).digest() for each in ids)
    places = torch.from_numpy(np.unpackbits(np.frombuffer(signs, np.uint8)).reshape(count, _PLACES) * 2.0 - 1)
    weights = 1 / (degrees[target] + 1)
    mean = torch.sparse_coo_tensor(torch.stack([target, source]), weights, (count, count), check_invariants=False)
    mean = mean.coalesce()
    for _ in range(_HOPS):
        places = mean @ places + places / (degrees[:, None] + 1)
    roles = torch.stack([*own, *around[:3], around[3].log1p()], 1)
    return torch.cat([roles, torch.nn.functional.normalize(places)], 1).to(torch.get_default_dtype())
