"""The nodes or links that a split scores."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Optional, Sequence, Tuple, Union

import torch
from torch import Tensor

from padlight.sampling.adjacency import Adjacency
from padlight.sampling.graph import EdgeType
from padlight.sampling.negatives import Negatives


@dataclass(frozen=True, eq=False)
class NodeSeeds:
    """The seed nodes of one split. ``given`` and ``total`` both count them."""

    name: str  # The argument that gave them.
    kind: str
    ids: Tensor

    @property
    def given(self) -> int:
        return len(self.ids)

    @property
    def total(self) -> int:
        return len(self.ids)

    def items(self, random_seed: int, shuffle: bool) -> Tensor:
        """``[total, 2]``: each seed's place in the input, and its id."""
        places = _order(self.given, random_seed, shuffle)
        return torch.stack([places, self.ids[places]], 1)

    def ends(self) -> Sequence[Tuple[str, Optional[Tensor]]]:
        """For each column of ids in ``items``: its node type, and the nodes that it can hold (None for any)."""
        return [(self.kind, self.ids)]

    def places(self, items: Tensor) -> Tensor:
        """The place in the input of each node that ``items`` stand for."""
        return items[:, 0]

    def describe(self, item: Tensor) -> str:
        return f"The neighbourhood of the seed {int(item[1])} of {self.name}"


@dataclass(frozen=True, eq=False)
class PartSeeds(NodeSeeds):
    """Seeds that are dealt out by part. ``ids`` are the parts that have any."""

    by_part: Adjacency

    def places(self, items: Tensor) -> Tensor:
        return self.by_part.all(items[:, 1])[1]

    def describe(self, item: Tensor) -> str:
        return f"Part {int(item[1])}"


class LinkSeeds(NamedTuple):
    """The seed links of one split. ``given`` counts them, and ``total`` adds the negatives of an epoch."""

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

    @property
    def total(self) -> int:
        return self.given + math.ceil(self.given * self.ratio)

    def items(self, random_seed: int, shuffle: bool) -> Tensor:
        """``[total, 3]``: each link's place in the input, and its ends. Negatives are numbered after the input."""
        places = _order(self.given, random_seed, shuffle)
        items = torch.cat([places[None], self.pairs[:, places]]).t()
        if self.negatives is None:
            return items
        count = self.total - self.given
        drawn = torch.cat([torch.arange(self.given, self.total)[None], self.negatives(count, random_seed + 1)]).t()
        # Evenly mixed, so that every run of items has the same share of negatives.
        turns = torch.cat([torch.arange(self.given) * count, torch.arange(count) * self.given])
        return torch.cat([items, drawn])[turns.sort(stable=True)[1]]

    def ends(self) -> Sequence[Tuple[str, Optional[Tensor]]]:
        return [(kind, None if self.negatives else ids) for kind, ids in zip(self.kind[::2], self.pairs)]

    def describe(self, item: Tensor) -> str:
        negative = " a negative for" if item[0] >= self.given else ""
        return f"The neighbourhood of the link {item[1:].tolist()} of{negative} {self.name}"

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
