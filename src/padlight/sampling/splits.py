"""What the splits of nodes and those of links share."""

from typing import Any, Dict, NamedTuple

import torch
from torch import Tensor
from torch_geometric import EdgeIndex, Index
from torch_geometric.data.storage import BaseStorage

from padlight.sampling.graph import LargeGraph, describe
from padlight.sampling.seeds import Seeds
from padlight.sampling.stores import whole

SCORED_SPLITS = ("val", "test")


class Splits(NamedTuple):
    """A large graph and its seed nodes or links, by the name of the split."""

    graph: LargeGraph  # What messages pass over.
    seeds: Dict[str, Seeds]
    refusals: Dict[str, str]  # Why a split cannot be served. The other stages may never need it.


def tensor_or_field(graph: LargeGraph, kind: Any, store: BaseStorage, value: Any, name: str) -> Tensor:
    """Return the argument ``name`` as a tensor on the CPU. Its ``value`` may be the name of a field in ``store``."""
    if isinstance(value, str):
        if value not in store:
            raise ValueError(f"{name} names the field {value!r}, but {graph.name(kind)} has {sorted(store.keys())}.")
        value = whole(store[value])
    try:
        return torch.as_tensor(value.as_tensor() if isinstance(value, (Index, EdgeIndex)) else value).detach().cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} is {describe(value)}. Pass a tensor, or the name of a field.") from error
