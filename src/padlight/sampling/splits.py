"""Reading each split's seeds from the arguments that PyG's datamodules take."""

import copy
from typing import Any, Dict, NamedTuple, Tuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric import EdgeIndex, Index

from padlight.sampling.fields import store_in
from padlight.sampling.graph import EDGE, NODE, LargeGraph, describe, is_pairs
from padlight.sampling.held_out import hidden_pairs, is_among
from padlight.sampling.negatives import Negatives
from padlight.sampling.seeds import LinkSeeds, NodeSeeds, Seeds
from padlight.sampling.stores import whole

_SPELLINGS = {"val": ("val", "valid")}
_SCORED = ("val", "test")


class Splits(NamedTuple):
    graph: LargeGraph  # What messages pass over.
    seeds: Dict[str, Seeds]
    refusals: Dict[str, str]  # Why a split cannot be served. The other stages may never need it.


def node_splits(graph: LargeGraph, inputs: Dict[str, Any]) -> Splits:
    """A split that is not given is looked for in the fields. Training else takes the nodes that are not scored."""
    splits: Dict[str, NodeSeeds] = {}
    standing = dict.fromkeys(inputs, 0)  # An argument says more about what is meant than a field, and that than none.
    for split, given in inputs.items():
        name = f"input_{split}_nodes"
        value = _field_of_split(graph, split, name) if given is None else given
        if value is not None:
            splits[split], standing[split] = _node_seeds(graph, value, name), 1 if given is None else 2
    kind = next((seeds.kind for seeds in splits.values()), None if graph.is_hetero else NODE)
    if kind is None:
        raise ValueError(
            f"There are no seeds. Pass input_train_nodes=(node_type, seeds), with one of {list(graph.num_nodes)}."
        )
    everything = torch.arange(graph.num_nodes[kind])
    splits = {**{split: NodeSeeds(f"input_{split}_nodes", kind, everything) for split in ("train", "pred")}, **splits}
    train, refusals = splits.pop("train"), {}
    scored = {split: splits[split].ids for split in _SCORED if split in splits and splits[split].kind == train.kind}
    ids = train.ids
    for split in (split for split in scored if standing[split] > standing["train"]):
        ids = ids[~torch.isin(ids, scored[split])]
    for split, others in scored.items():
        shared, are_peers = others[torch.isin(others, ids)], standing[split] == standing["train"]
        if len(shared) and not (are_peers and len(shared) == len(others) == len(train.ids)):
            first, second = (f"input_{s}_nodes" if standing[s] == 2 else _origin(graph, s) for s in ("train", split))
            refusals[split] = (
                f"{len(shared)} of the {len(others)} nodes of {second}, such as {int(shared[0])}, are also in {first}, "
                f"so they would be scored after being trained on. Pass input_train_nodes and input_{split}_nodes that "
                "share no node."
            )
            if are_peers:
                raise ValueError(refusals[split])
    if standing["train"] == 1 and len(ids) < len(train.ids):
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


def link_splits(graph: LargeGraph, inputs: Dict[str, Tuple[Any, Any]], ratio: float) -> Splits:
    """From each split's edges and labels. All but prediction get ``ratio`` negatives for each link."""
    splits: Dict[str, LinkSeeds] = {}
    for split, (edges, labels) in inputs.items():
        if edges is not None or (split == "train" and not graph.is_hetero):
            splits[split] = _link_seeds(graph, edges, labels, split)
        elif labels is not None:
            raise ValueError(f"Got input_{split}_labels without input_{split}_edges. Pass both.")
    if not splits:
        raise ValueError(
            f"There are no links. Pass input_train_edges=(edge_type, pairs), with one of {list(graph.edge_index)}."
        )
    seen = _hold_out(graph, splits, is_train_given=inputs["train"][0] is not None)
    given, refusals = {split: seeds for split, seeds in splits.items() if split != "pred"}, {}
    for split, seeds in given.items() if ratio else ():
        if _has_own_negatives(seeds, split):
            continue
        peers = [other for other in given.values() if other.kind == seeds.kind]
        if seeds.labels is None and any(
            o.labels is not None and ((o.labels != 0) & (o.labels != 1)).any() for o in peers
        ):
            refusals[split] = (
                f"{seeds.name} has no labels, so its links would all get the label 1, but another split has other "
                f"labels than 0 and 1. Pass input_{split}_labels."
            )
        # Training must not know the links of evaluation, not even by avoiding them.
        negatives = Negatives(seen, seeds.kind, [seeds.pairs])
        if split != "train":
            pairs = [other.pairs for other in peers]
            # An undirected split lists each link in one direction only.
            reverses = [each.flip(0) for each in pairs if seeds.kind[0] == seeds.kind[2]]
            negatives = Negatives(graph, seeds.kind, pairs + reverses)
        labels = torch.ones(seeds.given) if seeds.labels is None else seeds.labels
        splits[split] = seeds._replace(labels=labels, negatives=negatives, ratio=ratio)
    return Splits(seen, dict(splits), refusals)


def _hold_out(graph: LargeGraph, splits: Dict[str, LinkSeeds], is_train_given: bool) -> LargeGraph:
    """Take the validation and test links out of ``splits["train"]``, and return the graph without them."""
    train, scored = splits.get("train"), [splits[split] for split in _SCORED if split in splits]
    if train is not None and is_train_given:  # The very same links twice ask for the score on the training links.
        scored = [seeds for seeds in scored if seeds.kind != train.kind or not torch.equal(seeds.pairs, train.pairs)]
    hidden, kept, names = hidden_pairs(graph, scored, splits), {}, " or ".join(seeds.name for seeds in scored)
    for kind, pairs in hidden.items():
        stays = ~is_among(graph, kind, graph.edge_index[kind], pairs)
        if not stays.all():
            kept[kind] = stays.nonzero()[:, 0]
    if kept and not any(len(kept.get(kind, edges[0])) for kind, edges in graph.edge_index.items()):
        raise ValueError(
            f"Every edge of data is among {names}, and messages may not pass over a link that is scored. Score a part "
            "of the edges, or pass them as input_pred_edges."
        )
    if train is not None and train.kind in hidden:
        stays = ~is_among(graph, train.kind, train.pairs, hidden[train.kind])
        if not stays.any():
            raise ValueError(f"Every link of {train.name}, or its reverse, is among {names}. Pass others to train on.")
        if not stays.all():
            splits["train"] = train.keeping(stays.nonzero()[:, 0])
    return graph.keeping(kept)


def _has_own_negatives(seeds: LinkSeeds, split: str) -> bool:
    if seeds.labels is None:
        return False
    rows = seeds.labels.reshape(seeds.given, -1)
    if not (rows == 0).all(1).any():
        return False
    if split == "train" or not ((rows == 0) | (rows == 1)).all():
        raise ValueError(
            f"input_{split}_labels holds zeros, which is the label of sampled negatives. Number the classes from 1, "
            "or pass no negatives of your own (add_negative_train_samples=False), or turn negative sampling off."
        )
    return True


def _link_seeds(graph: LargeGraph, value: Any, labels: Any, split: str) -> LinkSeeds:
    name, kind = f"input_{split}_edges", EDGE
    is_sequence = isinstance(value, (tuple, list))
    if is_sequence and len(value) == 3 and all(isinstance(part, str) for part in value):
        kind, value = graph.edge_type(value, name), None
    elif is_sequence and len(value) == 2 and np.asarray(value[0]).dtype.kind == "U":
        kind, value = graph.edge_type(value[0], name), value[1]
    elif graph.is_hetero:
        raise ValueError(f"{name} has no edge type. Pass (edge_type, pairs), with one of {list(graph.edge_index)}.")
    store = graph.edge_stores[kind]
    pairs = graph.edge_index[kind].cpu() if value is None else tensor_or_field(graph, kind, store, value, name)
    if not is_pairs(pairs) or not pairs.numel():
        raise ValueError(f"{name} is {describe(pairs)}. Pass an integer tensor of shape [2, num_links], not empty.")
    for ids, end in zip(pairs, kind[::2]):
        graph.check_ids(ids, end, name)
    labels = None if labels is None else tensor_or_field(graph, kind, store, labels, f"input_{split}_labels")
    if labels is not None and labels.shape[:1] != pairs.shape[1:]:
        raise ValueError(
            f"input_{split}_labels is {describe(labels)}, but needs a row for each of {len(pairs[0])} links."
        )
    return LinkSeeds(name, kind, pairs.long(), labels)


def tensor_or_field(graph: LargeGraph, kind: Any, store: Any, value: Any, name: str) -> Tensor:
    """``value``, or the field that it names."""
    if isinstance(value, str):
        if value not in store:
            raise ValueError(f"{name} names the field {value!r}, but {graph.name(kind)} has {sorted(store.keys())}.")
        value = whole(store[value])
    try:
        return torch.as_tensor(value.as_tensor() if isinstance(value, (Index, EdgeIndex)) else value).detach().cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} is {describe(value)}. Pass a tensor, or the name of a field.") from error
