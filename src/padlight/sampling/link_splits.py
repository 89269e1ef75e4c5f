"""Reading each split's links from the arguments that PyG's ``LightningLinkData`` takes."""

from typing import Any, Dict, Tuple

import numpy as np
import torch

from padlight.sampling.graph import EDGE, LargeGraph, describe, is_pairs
from padlight.sampling.held_out import hidden_pairs, is_among
from padlight.sampling.negatives import Negatives
from padlight.sampling.seeds import LinkSeeds
from padlight.sampling.splits import SCORED_SPLITS, Splits, tensor_or_field


def link_splits(graph: LargeGraph, inputs: Dict[str, Tuple[Any, Any]], ratio: float) -> Splits:
    """Read each split from its edges and labels in ``inputs``. All but prediction get ``ratio`` negatives a link."""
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
    train, scored = splits.get("train"), [splits[split] for split in SCORED_SPLITS if split in splits]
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
