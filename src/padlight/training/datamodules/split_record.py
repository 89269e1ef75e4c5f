"""The record of a datamodule's split, and the check that a later one would not score what was trained on.

A record is the ``state`` of a ``TrainedSplit``. It is stored in checkpoints, so it holds plain values and tensors only,
and its keys must stay as they are. A record from format 1 has only the ``"digest"`` of the training loader.
"""

from typing import Any, Dict, Mapping, Optional

import numpy as np
import torch

from padlight.batching.planning.random_split import DatasetSplit
from padlight.batching.planning.sources import Source
from padlight.batching.schema.digest import digest_of, same_contents, same_digest
from padlight.sampling.graph import LargeGraph
from padlight.sampling.seeds import NodeSeeds, Seeds

Record = Dict[str, Any]


def record_dataset_split(split: DatasetSplit) -> Record:
    """Record the part that each graph of a dataset went to, and digests of the graphs."""
    return {"parts": torch.tensor(split.parts, dtype=torch.uint8), "contents": split.source.contents()}


def recorded_parts(record: Record, source: Source) -> Optional[np.ndarray]:
    """Return the part of each recorded graph, or None unless ``source`` begins with the very same graphs."""
    parts = record["parts"].cpu().long().numpy()
    is_same = len(parts) <= len(source.table) and same_contents(record["contents"], source.contents(len(parts)))
    return parts if is_same else None


def record_seeds(graph: LargeGraph, seeds: Mapping[str, Seeds]) -> Record:
    """Record digests of a large graph's edges and of each split's seeds, and the ids of the training nodes."""
    train = seeds["train"]
    return {
        "graph": _digest_of_edges(graph),
        "seeds": {split: _digest_of_seeds(each) for split, each in seeds.items()},
        "trained": (train.kind, train.ids) if isinstance(train, NodeSeeds) else None,
    }


def are_seeds_untrained(record: Record, graph: LargeGraph, split: str, seeds: Seeds) -> Optional[bool]:
    """Return whether ``seeds`` are the recorded ones of ``split``, or else share no node with the training seeds.

    Returns None where the record cannot tell: for another graph, and for other links.
    """
    if not same_digest(record["graph"], _digest_of_edges(graph)):
        return None
    if split in record["seeds"] and same_digest(record["seeds"][split], _digest_of_seeds(seeds)):
        return True
    if not isinstance(seeds, NodeSeeds) or record["trained"] is None:
        return None
    kind, ids = record["trained"]
    return kind != seeds.kind or not torch.isin(seeds.ids, ids.cpu()).any()


def _digest_of_edges(graph: LargeGraph) -> str:
    return digest_of(graph.edge_index.values())


def _digest_of_seeds(seeds: Seeds) -> str:
    return digest_of([seeds.kind, seeds.ids if isinstance(seeds, NodeSeeds) else seeds.pairs])
