"""Reading each split's links from the arguments that PyG's ``LightningLinkData`` takes."""

from typing import Any, Dict, List, Mapping, Optional, Tuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.sampler import NegativeSampling

from padlight.sampling.graph import EDGE, EdgeType, LargeGraph, describe, is_pairs
from padlight.sampling.held_out import is_among, positives, revealing_types, turned
from padlight.sampling.negatives import Candidates, Known, Negatives
from padlight.sampling.pairs import PairIndex
from padlight.sampling.seeds import LinkSeeds
from padlight.sampling.splits import SCORED_SPLITS, Splits, tensor_or_field
from padlight.sampling.times import GivenTimes, Times, lacking_times, seed_times


def link_splits(
    graph: LargeGraph,
    inputs: Dict[str, Tuple[Any, Any]],
    given_times: Mapping[str, GivenTimes],
    times: Optional[Times],
    ratio: float,
    options: NegativeSampling,
) -> Splits:
    """Read each split from its edges and labels in ``inputs``, and give it ``ratio`` negatives a link."""
    splits: Dict[str, LinkSeeds] = {}
    refusals: Dict[str, str] = {}
    for split, (edges, labels) in inputs.items():
        if edges is not None or (split == "train" and not graph.is_hetero):
            seeds = splits[split] = _link_seeds(graph, edges, labels, split)
            if given_times[split] is not None:
                own = seed_times(graph, times, seeds.kind, given_times[split], f"input_{split}_time", seeds.pairs[0])
                splits[split] = seeds._replace(times=own)
            elif times is not None:
                refusals[split] = lacking_times(times, split, seeds.name)
                if edges is not None:
                    raise ValueError(refusals[split])
        elif labels is not None or given_times[split] is not None:
            part = "time" if labels is None else "labels"
            raise ValueError(f"Got input_{split}_{part} without input_{split}_edges. Pass both.")
    if not splits:
        raise ValueError(
            f"There are no links. Pass input_train_edges=(edge_type, pairs), with one of {list(graph.edge_index)}."
        )
    if times is not None:
        splits = {split: _hiding_itself(graph, times, splits, split) for split in splits}
    seen = _hold_out(graph, times, splits, is_train_given=inputs["train"][0] is not None)
    given = {split: seeds for split, seeds in splits.items() if split != "pred"}
    # A triplet's negatives add no row, so prediction has them too.
    for split, seeds in dict(splits if options.is_triplet() else given).items() if ratio else ():
        if options.is_triplet() and seeds.labels is not None:
            raise ValueError(f"Triplets have no labels, as each link is a positive. Leave input_{split}_labels out.")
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
        # Training must not know the links of evaluation or of the future, not even by avoiding them.
        known: List[Known] = [(seen.edge_index[seeds.kind], _edge_times(times, seeds.kind)), (seeds.pairs, None)]
        if split != "train":
            pairs = [other.pairs for other in peers] + [seeds.pairs] * (split == "pred")
            # An undirected split lists each link in one direction only.
            reverses = [each.flip(0) for each in pairs if seeds.kind[0] == seeds.kind[2]]
            known = [(each, None) for each in (graph.edge_index[seeds.kind], *pairs, *reverses)]
        ends = [_candidates(graph, times, *end, options) for end in zip(seeds.kind[::2], ("src_weight", "dst_weight"))]
        negatives = Negatives(graph, seeds.kind, known, ends, options.is_triplet())
        labels = torch.ones(seeds.given) if seeds.labels is None and options.is_binary() else seeds.labels
        splits[split] = seeds._replace(labels=labels, negatives=negatives, ratio=ratio)
    return Splits(seen, dict(splits), refusals)


def _edge_times(times: Optional[Times], kind: EdgeType) -> Optional[Tensor]:
    return None if times is None else times.edges.get(kind)


def _candidates(graph: LargeGraph, times: Optional[Times], kind: str, name: str, options: object) -> Candidates:
    given = getattr(options, name)
    weight = None if given is None else tensor_or_field(graph, kind, graph.node_stores[kind], given, name)
    return Candidates(name, graph.num_nodes[kind], weight, None if times is None else times.nodes.get(kind))


def _hiding_itself(graph: LargeGraph, times: Times, splits: Mapping[str, LinkSeeds], split: str) -> LinkSeeds:
    """The links of ``split``, with what each must not see of itself. An earlier edge between its ends is history."""
    seeds = splits[split]
    if seeds.times is None:
        return seeds
    # Of edges without times, `_hold_out` removes the validation and test links, and a prediction may see itself.
    kinds = [kind for kind in revealing_types(graph, seeds, splits) if kind in times.edges or split == "train"]
    since = seeds.times
    if seeds.kind in times.edges:
        index, is_positive = PairIndex(seeds.pairs, graph.num_nodes[seeds.kind[2]]), positives(seeds)
        own = index.around(graph.edge_index[seeds.kind], times.edges[seeds.kind], since)
        # Links that are all edges, but not at their own times, stand for edges at other times.
        if own.is_edge[is_positive].all() and not own.is_at[is_positive].all():
            is_coming = own.coming > since
            if is_coming[is_positive].all():  # As with `time - 1`. So an edge at a link's time is history too.
                kinds, since = [kind for kind in kinds if kind not in times.edges], own.coming
            elif split != "pred" and not (is_coming | own.is_at)[is_positive].all():  # As with one late time for all.
                since = own.past
    return seeds._replace(hidden_in=tuple(kinds), since=since)


def _hold_out(
    graph: LargeGraph, times: Optional[Times], splits: Dict[str, LinkSeeds], is_train_given: bool
) -> LargeGraph:
    """Take the validation and test links out of ``splits["train"]``, and return the graph without them.

    Edges that have times stay, as they are the history of later seeds.
    """
    train, scored = splits.get("train"), [splits[split] for split in SCORED_SPLITS if split in splits]
    if train is not None and is_train_given:  # The very same links twice ask for the score on the training links.
        scored = [seeds for seeds in scored if not _are_the_same(seeds, train)]
    hidden: Dict[EdgeType, List[LinkSeeds]] = {}
    for seeds in scored:
        for kind in revealing_types(graph, seeds, splits):
            hidden.setdefault(kind, []).extend(seeds._replace(pairs=p) for p in turned(seeds.pairs, seeds.kind, kind))
    kept, names = {}, " or ".join(seeds.name for seeds in scored)
    for kind in (kind for kind in hidden if _edge_times(times, kind) is None):
        stays = ~is_among(graph, kind, graph.edge_index[kind], torch.cat([each.pairs for each in hidden[kind]], 1))
        if not stays.all():
            kept[kind] = stays.nonzero()[:, 0]
    if kept and not any(len(kept.get(kind, edges[0])) for kind, edges in graph.edge_index.items()):
        raise ValueError(
            f"Every edge of data is among {names}, and messages may not pass over a link that is scored. Score a part "
            "of the edges, or pass them as input_pred_edges."
        )
    if train is not None and train.kind in hidden:
        has_times = _edge_times(times, train.kind) is not None
        stays = ~torch.stack([_is_scored(graph, train, each, has_times) for each in hidden[train.kind]]).any(0)
        if not stays.any():
            raise ValueError(f"Every link of {train.name}, or its reverse, is among {names}. Pass others to train on.")
        if not stays.all():
            splits["train"] = train.keeping(stays.nonzero()[:, 0])
    return graph.keeping(kept)


def _are_the_same(first: LinkSeeds, second: LinkSeeds) -> bool:
    if first.kind != second.kind or not torch.equal(first.pairs, second.pairs):
        return False
    return first.times is None or second.times is None or bool((first.times == second.times).all())


def _is_scored(graph: LargeGraph, train: LinkSeeds, scored: LinkSeeds, has_times: bool) -> Tensor:
    """Which training links are among the ``scored`` ones. With times, an earlier link of the same pair is another."""
    if not has_times or train.times is None or train.since is None or scored.since is None:
        return is_among(graph, train.kind, train.pairs, scored.pairs)
    is_found, first = PairIndex(train.pairs, graph.num_nodes[train.kind[2]]).earliest(scored.pairs, scored.since)
    return is_found & (first <= torch.maximum(train.times, train.since))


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
