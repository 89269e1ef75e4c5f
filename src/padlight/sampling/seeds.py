"""The nodes or links that a split scores."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Optional, Sequence, Union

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

    @property
    def given(self) -> int:
        return len(self.ids)

    def items(self, random_seed: int, shuffle: bool) -> Tensor:
        """``[given, 2]``: each seed's place in the input, and its id."""
        places = _order(self.given, random_seed, shuffle)
        return torch.stack([places, self.ids[places]], 1)

    def ends(self) -> Sequence[End]:
        return [End(self.kind, self.ids, 1)]

    def places(self, items: Tensor) -> Tensor:
        """The place in the input of each node that ``items`` stand for."""
        return items[:, 0]

    def describe(self, item: Tensor) -> str:
        return f"The neighbourhood of the seed {int(item[1])} of {self.name}"

    def keeping(self, kept: Tensor) -> "NodeSeeds":
        return NodeSeeds(self.name, self.kind, self.ids[kept])


@dataclass(frozen=True, eq=False)
class PartSeeds(NodeSeeds):
    """Seeds that are dealt out by part. ``ids`` are the parts that have any."""

    by_part: Adjacency

    def places(self, items: Tensor) -> Tensor:
        return self.by_part.all(items[:, 1])[1]

    def describe(self, item: Tensor) -> str:
        return f"Part {int(item[1])}"


class LinkSeeds(NamedTuple):
    """The seed links of one split. ``given`` counts them, without negatives."""

    name: str
    kind: EdgeType
    pairs: Tensor
    labels: Optional[Tensor]
    negatives: Optional[Negatives] = None
    ratio: float = 0.0
    input_ids: Optional[Tensor] = None  # If links were left out: the place of each that stays, then the input's length.

    @property
    def given(self) -> int:
        return self.pairs.size(1)

    def with_negatives(self, count: int) -> int:
        """The rows of a step that has ``count`` of the links, as in PyG."""
        return count + math.ceil(count * self.ratio)

    def items(self, random_seed: int, shuffle: bool) -> Tensor:
        """``[given, *]``: each link's place in the input and its ends, then those of each negative that it may bring.

        So a link keeps its negatives, whichever step it ends up in. They are numbered after the input.
        """
        places = _order(self.given, random_seed, shuffle)
        pairs = self.pairs[:, places]
        if self.negatives is not None:
            count = self.given * math.ceil(self.ratio)
            pairs = torch.cat([pairs, self.negatives(count, random_seed + 1)], 1)
            places = torch.cat([places, self.given + torch.arange(count)])
        return torch.cat([places[None], pairs]).view(3, -1, self.given).permute(2, 1, 0).flatten(1)

    def scored(self, items: Tensor) -> Tensor:
        """``[rows, 3]``: the place and the ends of each link in a step of these ``items``. Negatives come last."""
        return items.unflatten(1, (-1, 3)).transpose(0, 1).flatten(0, 1)[: self.with_negatives(len(items))]

    def ends(self) -> Sequence[End]:
        columns = zip(self.kind[::2], self.pairs)
        return [End(kind, None if self.negatives else ids, self.with_negatives(1)) for kind, ids in columns]

    def describe(self, item: Tensor) -> str:
        negatives = " and its negatives" if self.negatives else ""
        return f"The neighbourhood of the link {item[1:3].tolist()} of {self.name}{negatives}"

    def keeping(self, kept: Tensor) -> "LinkSeeds":
        labels = None if self.labels is None else self.labels[kept]
        input_ids = torch.cat([kept, torch.tensor([self.given])])
        return self._replace(pairs=self.pairs[:, kept], labels=labels, input_ids=input_ids)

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


def _order(count: int, random_seed: int, shuffle: bool) -> Tensor:
    return (
        torch.randperm(count, generator=torch.Generator().manual_seed(random_seed)) if shuffle else torch.arange(count)
    )
