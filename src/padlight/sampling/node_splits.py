"""Reading each split's seed nodes from the arguments that PyG's ``LightningNodeData`` takes."""

import copy
from dataclasses import replace
from typing import Any, Dict, Mapping, Optional

import torch
from torch import Tensor

from padlight.batching.schema.field_names import store_in
from padlight.sampling.graph import NODE, LargeGraph, describe
from padlight.sampling.pairs import are_among
from padlight.sampling.seeds import NodeSeeds
from padlight.sampling.splits import SCORED_SPLITS, Splits, tensor_or_field
from padlight.sampling.times import GivenTimes, Times, lacking_times, seed_times

_SPELLINGS = {"val": ("val", "valid")}
# Where a split's nodes come from. Training gives way to a scored split that was stated more explicitly.
_BY_DEFAULT, _BY_FIELD, _BY_ARGUMENT = range(3)


def node_splits(
    graph: LargeGraph, inputs: Dict[str, Any], given_times: Mapping[str, GivenTimes], times: Optional[Times]
) -> Splits:
    """Read the seed nodes of each split from its argument in ``inputs``, or else from a field such as ``val_mask``.

    With neither, training takes the nodes that are not scored, and prediction takes all.
    """
    splits: Dict[str, NodeSeeds] = {}
    stated = dict.fromkeys(inputs, _BY_DEFAULT)
    for split, given in inputs.items():
        name = f"input_{split}_nodes"
        value = _field_of_split(graph, split, name) if given is None else given
        if value is not None:
            splits[split] = _node_seeds(graph, value, name, may_repeat=given_times[split] is not None)
            stated[split] = _BY_FIELD if given is None else _BY_ARGUMENT
    kind = next((seeds.kind for seeds in splits.values()), None if graph.is_hetero else NODE)
    if kind is None:
        raise ValueError(
            f"There are no seeds. Pass input_train_nodes=(node_type, seeds), with one of {list(graph.num_nodes)}."
        )
    everything = torch.arange(graph.num_nodes[kind])
    splits = {**{s: NodeSeeds(f"input_{s}_nodes", kind, everything, None) for s in ("train", "pred")}, **splits}
    refusals = _add_times(graph, times, splits, given_times, stated)
    whole = train = splits.pop("train")
    scored = {split: splits[split] for split in SCORED_SPLITS if split in splits and splits[split].kind == train.kind}
    # A node's own time makes no other seed of it, and times that are given belong to all of their split's nodes.
    is_by_time = given_times["train"] is not None
    for split in (split for split in scored if stated[split] > stated["train"] and not is_by_time):
        train = train.keeping(~torch.isin(train.ids, scored[split].ids))
    for split, seeds in scored.items():
        others, are_peers = seeds.ids, stated[split] == stated["train"]
        shared = others[is_trained_on(seeds, train.ids, train.times if is_by_time else None)]
        if len(shared) and not (are_peers and len(shared) == len(others) == whole.given):
            first, second = (
                _origin(graph, s) if stated[s] == _BY_FIELD else f"input_{s}_nodes" for s in ("train", split)
            )
            refusals[split] = (
                f"{len(shared)} of the {len(others)} nodes of {second}, such as {int(shared[0])}, are also in {first}, "
                f"so they would be scored after being trained on. Pass input_train_nodes and input_{split}_nodes that "
                f"share no node{' at the same time' * is_by_time}."
            )
            if are_peers:
                raise ValueError(refusals[split])
    if stated["train"] == _BY_FIELD and train.given < whole.given:
        graph = _with_train_mask(graph, train.kind, train.ids)
    return Splits(graph, {**splits, "train": train} if train.given else {**splits}, refusals)


def is_trained_on(seeds: NodeSeeds, ids: Tensor, times: Optional[Tensor]) -> Tensor:
    """Which of ``seeds`` are among these training nodes. If both have times, a node at another time is not."""
    if times is None or seeds.times is None:
        return torch.isin(seeds.ids, ids)
    return are_among(seeds.ids, seeds.times, ids, times)


def _add_times(
    graph: LargeGraph,
    times: Optional[Times],
    splits: Dict[str, NodeSeeds],
    given_times: Mapping[str, GivenTimes],
    stated: Mapping[str, int],
) -> Dict[str, str]:
    """Give each split the times of its argument, or else of its nodes. Returns why the others cannot be served."""
    refusals = {}
    for split, given in given_times.items():
        name, seeds = f"input_{split}_time", splits.get(split)
        if seeds is None:
            if given is not None:
                raise ValueError(f"Got {name} without input_{split}_nodes. Pass both.")
        elif given is not None:
            splits[split] = replace(seeds, times=seed_times(graph, times, seeds.kind, given, name, seeds.ids))
        elif times is not None and seeds.kind in times.nodes:
            splits[split] = replace(seeds, times=times.nodes[seeds.kind][seeds.ids])
        elif times is not None:
            refusals[split] = lacking_times(times, split, seeds.name)
            if stated[split] == _BY_ARGUMENT:
                raise ValueError(refusals[split])
    return refusals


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


def _node_seeds(graph: LargeGraph, value: Any, name: str, may_repeat: bool) -> NodeSeeds:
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
    if len(distinct) < len(ids) and not may_repeat:
        raise ValueError(
            f"{name} lists the node {int(distinct[times.argmax()])} {int(times.max())} times, but a seed is scored "
            "once. Remove the repeats; if it is a mask of 0 and 1, make it boolean."
        )
    return NodeSeeds(name, kind, ids.long(), None)
