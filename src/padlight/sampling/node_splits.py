"""Reading each split's seed nodes from the arguments that PyG's ``LightningNodeData`` takes."""

import copy
from typing import Any, Dict

import torch
from torch import Tensor

from padlight.batching.schema.field_names import store_in
from padlight.sampling.graph import NODE, LargeGraph, describe
from padlight.sampling.seeds import NodeSeeds
from padlight.sampling.splits import SCORED_SPLITS, Splits, tensor_or_field

_SPELLINGS = {"val": ("val", "valid")}
# Where a split's nodes come from. Training gives way to a scored split that was stated more explicitly.
_BY_DEFAULT, _BY_FIELD, _BY_ARGUMENT = range(3)


def node_splits(graph: LargeGraph, inputs: Dict[str, Any]) -> Splits:
    """Read the seed nodes of each split from its argument in ``inputs``, or else from a field such as ``val_mask``.

    With neither, training takes the nodes that are not scored, and prediction takes all.
    """
    splits: Dict[str, NodeSeeds] = {}
    stated = dict.fromkeys(inputs, _BY_DEFAULT)
    for split, given in inputs.items():
        name = f"input_{split}_nodes"
        value = _field_of_split(graph, split, name) if given is None else given
        if value is not None:
            splits[split] = _node_seeds(graph, value, name)
            stated[split] = _BY_FIELD if given is None else _BY_ARGUMENT
    kind = next((seeds.kind for seeds in splits.values()), None if graph.is_hetero else NODE)
    if kind is None:
        raise ValueError(
            f"There are no seeds. Pass input_train_nodes=(node_type, seeds), with one of {list(graph.num_nodes)}."
        )
    everything = torch.arange(graph.num_nodes[kind])
    splits = {**{split: NodeSeeds(f"input_{split}_nodes", kind, everything) for split in ("train", "pred")}, **splits}
    train, refusals = splits.pop("train"), {}
    scored = {
        split: splits[split].ids for split in SCORED_SPLITS if split in splits and splits[split].kind == train.kind
    }
    ids = train.ids
    for split in (split for split in scored if stated[split] > stated["train"]):
        ids = ids[~torch.isin(ids, scored[split])]
    for split, others in scored.items():
        shared, are_peers = others[torch.isin(others, ids)], stated[split] == stated["train"]
        if len(shared) and not (are_peers and len(shared) == len(others) == len(train.ids)):
            first, second = (
                f"input_{s}_nodes" if stated[s] == _BY_ARGUMENT else _origin(graph, s) for s in ("train", split)
            )
            refusals[split] = (
                f"{len(shared)} of the {len(others)} nodes of {second}, such as {int(shared[0])}, are also in {first}, "
                f"so they would be scored after being trained on. Pass input_train_nodes and input_{split}_nodes that "
                "share no node."
            )
            if are_peers:
                raise ValueError(refusals[split])
    if stated["train"] == _BY_FIELD and len(ids) < len(train.ids):
        graph = _with_train_mask(graph, train.kind, ids)
    return Splits(
        graph, {**splits, "train": NodeSeeds(train.name, train.kind, ids)} if len(ids) else {**splits}, refusals
    )


def _with_train_mask(graph: LargeGraph, kind: str, ids: Tensor) -> LargeGraph:
    """A step may pick its rows by ``batch.train_mask``, which must then lack the scored nodes too."""
    if "train_mask" not in graph.node_stores[kind]:
        return graph
    data = copy.copy(graph.data)
    store_in(data, kind).train_mask = torch.zeros(graph.num_nodes[kind], dtype=torch.bool).index_fill(0, ids, True)
    return LargeGraph(data)


def _origin(graph: LargeGraph, split: str) -> str:
    return f"the field {_field_of_split(graph, split, '')!r}"


def _field_of_split(graph: LargeGraph, split: str, name: str) -> Any:
    for key in (f"{word}_{end}" for word in _SPELLINGS.get(split, (split,)) for end in ("mask", "idx", "index")):
        kinds = [kind for kind, store in graph.node_stores.items() if key in store]
        if len(kinds) > 1:
            raise ValueError(f"The node types {kinds} all have {key!r}. Choose one: {name}=({kinds[0]!r}, {key!r}).")
        if kinds:
            return (kinds[0], key) if graph.is_hetero else key
    return None


def _node_seeds(graph: LargeGraph, value: Any, name: str) -> NodeSeeds:
    kind = NODE
    if isinstance(value, (tuple, list)) and len(value) == 2 and isinstance(value[0], str):
        kind, value = graph.node_type(value[0], name), value[1]
    elif graph.is_hetero and isinstance(value, str):
        holders = [kind for kind, store in graph.node_stores.items() if value in store]
        is_field = value not in graph.num_nodes and len(holders) == 1
        kind, value = (holders[0], value) if is_field else (graph.node_type(value, name), None)
    elif graph.is_hetero:
        raise ValueError(f"{name} has no node type. Pass (node_type, seeds), with one of {list(graph.num_nodes)}.")
    count = graph.num_nodes[kind]
    ids = torch.arange(count) if value is None else tensor_or_field(graph, kind, graph.node_stores[kind], value, name)
    if ids.dtype == torch.bool and ids.shape == (count,):
        ids = ids.nonzero()[:, 0]
    if not ids.numel():
        raise ValueError(f"{name} selects no nodes. Pass at least one, or leave the split out.")
    if ids.dim() != 1 or ids.is_floating_point() or ids.dtype in (torch.bool, torch.uint8):
        raise ValueError(
            f"{name} is {describe(ids)}. Pass a vector of node ids, or a boolean vector with one entry for each of "
            f"the {count} nodes; of a mask with several splits, pass one column."
        )
    graph.check_ids(ids, kind, name)
    distinct, times = ids.unique(return_counts=True)
    if len(distinct) < len(ids):
        raise ValueError(
            f"{name} lists the node {int(distinct[times.argmax()])} {int(times.max())} times, but a seed is scored "
            "once. Remove the repeats; if it is a mask of 0 and 1, make it boolean."
        )
    return NodeSeeds(name, kind, ids.long())
