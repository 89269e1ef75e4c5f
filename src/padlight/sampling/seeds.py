"""The nodes or links that a split scores."""

import math
from dataclasses import dataclass
from typing import List, NamedTuple, Optional, Sequence, Tuple, Union

import torch
from torch import Tensor

from padlight.sampling.adjacency import Adjacency
from padlight.sampling.graph import EdgeType
from padlight.sampling.negatives import Negatives


class End(NamedTuple):
    """The nodes of a seed node, or at one end of a link and its negatives."""

    kind: str
    ids: Optional[Tensor]  # The nodes that they can be. None stands for any.
    per_seed: int


@dataclass(frozen=True, eq=False)
class NodeSeeds:
    """The seed nodes of one split. ``given`` counts them."""

    name: str  # The argument that gave them.
    kind: str
    ids: Tensor
    times: Optional[Tensor]

    @property
    def given(self) -> int:
        return len(self.ids)

    def items(self, random_seed: int, shuffle: bool) -> Tensor:
        """``[given, 2]``: each seed's place in the input, and its id."""
        places = _order(self.given, random_seed, shuffle)
        return torch.stack([places, self.ids[places]], 1)

    def ends(self) -> Sequence[End]:
        return [End(self.kind, self.ids, 1)]

    def nodes(self, items: Tensor) -> List[Tensor]:
        """For each of the ``ends``, the nodes to sample around. Node ``i`` belongs to item ``i % len(items)``."""
        return [items[:, 1]]

    def places(self, items: Tensor) -> Tensor:
        """The place in the input of each node that ``items`` stand for."""
        return items[:, 0]

    def describe(self, item: Tensor) -> str:
        return f"The neighbourhood of the seed {int(item[1])} of {self.name}"

    def keeping(self, kept: Tensor) -> "NodeSeeds":
        return NodeSeeds(self.name, self.kind, self.ids[kept], _at(self.times, kept))


@dataclass(frozen=True, eq=False)
class PartSeeds(NodeSeeds):
    """Seeds that are dealt out by part. ``ids`` are the parts that have any."""

    by_part: Adjacency

    def places(self, items: Tensor) -> Tensor:
        return self.by_part.all(items[:, 1])[1]

    def describe(self, item: Tensor) -> str:
        return f"Part {int(item[1])}"


class LinkSeeds(NamedTuple):
    """The seed links of one split. ``given`` counts them, without negatives.

    Attributes:
        input_ids: If links were left out: the place of each that stays, then the input's length.
        hidden_in: The edge types in which a link's own subgraphs must not show it.
        since: For each link, from when on an edge between its ends is the link itself, and not an earlier one.
    """

    name: str
    kind: EdgeType
    pairs: Tensor
    labels: Optional[Tensor]
    times: Optional[Tensor] = None
    negatives: Optional[Negatives] = None
    ratio: float = 0.0
    input_ids: Optional[Tensor] = None
    hidden_in: Tuple[EdgeType, ...] = ()
    since: Optional[Tensor] = None

    @property
    def given(self) -> int:
        return self.pairs.size(1)

    @property
    def are_triplets(self) -> bool:
        return self.negatives is not None and self.negatives.are_triplets

    def with_negatives(self, count: int) -> int:
        """The pairs of a step that has ``count`` of the links, as in PyG."""
        return count + math.ceil(count * self.ratio)

    def rows(self, count: int) -> int:
        """The rows that such a step scores. A triplet has its negatives in its own row."""
        return count if self.are_triplets else self.with_negatives(count)

    def items(self, random_seed: int, shuffle: bool) -> Tensor:
        """``[given, *]``: each link's place in the input and its ends, then those of each negative that it may bring.

        So a link keeps its negatives, whichever step it ends up in. They are numbered after the input.
        """
        places = _order(self.given, random_seed, shuffle)
        pairs = self.pairs[:, places]
        if self.negatives is not None:
            negatives = self.negatives(pairs, _at(self.times, places), math.ceil(self.ratio), random_seed + 1)
            pairs = torch.cat([pairs, negatives], 1)
            places = torch.cat([places, self.given + torch.arange(negatives.size(1))])
        return torch.cat([places[None], pairs]).view(3, -1, self.given).permute(2, 1, 0).flatten(1)

    def scored(self, items: Tensor) -> Tensor:
        """``[rows, 3]``: the place and the ends of each link in a step of these ``items``. Negatives come last."""
        return items.unflatten(1, (-1, 3)).transpose(0, 1).flatten(0, 1)[: self.with_negatives(len(items))]

    def ends(self) -> Sequence[End]:
        columns = zip(self.kind[::2], self.pairs)
        ends = [End(kind, None if self.negatives else ids, self.with_negatives(1)) for kind, ids in columns]
        return [End(self.kind[0], self.pairs[0], 1), ends[1]] if self.are_triplets else ends

    def nodes(self, items: Tensor) -> List[Tensor]:
        """As for ``NodeSeeds``."""
        _, sources, targets = self.scored(items).t()
        return [sources[: self.rows(len(items))], targets]

    def describe(self, item: Tensor) -> str:
        negatives = " and its negatives" if self.negatives else ""
        return f"The neighbourhood of the link {item[1:3].tolist()} of {self.name}{negatives}"

    def keeping(self, kept: Tensor) -> "LinkSeeds":
        labels, times, since = (_at(each, kept) for each in (self.labels, self.times, self.since))
        input_ids = torch.cat([kept, torch.tensor([self.given])])
        return self._replace(pairs=self.pairs[:, kept], labels=labels, times=times, since=since, input_ids=input_ids)

    def input_ids_at(self, places: Tensor) -> Tensor:
        if self.input_ids is None:
            return places
        return self.input_ids[places.clamp(max=self.given)] + (places - self.given).clamp(min=0)

    def labels_at(self, places: Tensor) -> Optional[Tensor]:
        if self.labels is None:
            return None
        labels = self.labels[places.clamp(max=self.given - 1)]
        labels[places >= self.given] = 0
        return labels


Seeds = Union[NodeSeeds, LinkSeeds]


def _at(values: Optional[Tensor], places: Tensor) -> Optional[Tensor]:
    return None if values is None else values[places]


def _order(count: int, random_seed: int, shuffle: bool) -> Tensor:
    return (
        torch.randperm(count, generator=torch.Generator().manual_seed(random_seed)) if shuffle else torch.arange(count)
    )
