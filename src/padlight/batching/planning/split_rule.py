"""Dealing rows to training, validation and test: by chance, by a column, by group, by class, and into folds."""

from dataclasses import dataclass
from typing import Any, Callable, Dict, Hashable, Iterable, List, Optional, Sequence

import numpy as np
import torch

from padlight.batching.planning.sources import Source

PARTS, SHARES = ("train", "val", "test"), (0.8, 0.1, 0.1)
UNUSED = len(PARTS)  # The part of a row that a given split leaves out.
WORDS = {"train": 0, "training": 0, "val": 1, "valid": 1, "validation": 1, "test": 2}
NONE_KEPT = np.zeros(0, np.int64)


@dataclass
class SplitRule:
    """The arguments ``split``, ``split_column``, ``split_group``, ``folds`` and ``fold``."""

    shares: Sequence[float]
    column: Optional[str]
    group: Optional[str]
    folds: Optional[int]
    fold: int

    def __post_init__(self) -> None:
        if not 1 <= len(self.shares) <= 3 or min(self.shares) < 0 or abs(sum(self.shares) - 1) > 1e-6:
            raise ValueError(f"split={self.shares!r} must be the training, validation and test shares, adding up to 1.")
        if (self.folds is not None and self.folds < 3) or self.fold not in range(self.folds or 1):
            raise ValueError(
                f"Got folds={self.folds} and fold={self.fold}. Pass 3 or more folds, and a fold from 0 on."
            )
        if self.column and (self.group or self.folds):
            raise ValueError("split_column says where each row goes. Leave out split_group and folds.")
        if (self.column or self.folds) and tuple(self.shares) != SHARES:
            raise ValueError(f"split={self.shares!r} has no effect with split_column or folds. Leave it out.")

    @property
    def is_random(self) -> bool:
        return not (self.column or self.group or self.folds)

    @property
    def is_default(self) -> bool:
        return self.is_random and tuple(self.shares) == SHARES

    def deal(
        self,
        count: int,
        values: Callable[[str], Sequence[Hashable]],
        seed: int,
        kept: np.ndarray = NONE_KEPT,
        identities: Optional[np.ndarray] = None,
        strata: Optional[np.ndarray] = None,
    ) -> np.ndarray:
        """The part of each of ``count`` rows. The first ones stay as they are in ``kept``, and their groups too.

        Rows with equal ``identities`` stay together. Each of the ``strata``, numbered from the rarest on, is shared out
        like the whole.
        """
        if len(kept) == count > 0:
            return kept
        if self.column:
            parts = _named_parts(self.column, values(self.column))
        else:
            groups = _numbered(values(self.group) if self.group else range(count))
            groups = groups if identities is None else _joined(groups, _numbered(identities.tolist()))
            of_groups = self._deal_groups(groups, np.zeros(count, int) if strata is None else strata, seed)
            of_groups[groups[: len(kept)]] = kept
            parts = of_groups[groups]
        parts[: len(kept)] = kept
        return parts

    def _deal_groups(self, groups: np.ndarray, strata: np.ndarray, seed: int) -> np.ndarray:
        """Each group goes to the part that lacks most. Those that would swamp a small part go first.

        The others go by their rarest stratum, and a part lacks only the rows of the strata up to that one.
        """
        shares = np.full(self.folds, 1 / self.folds) if self.folds else np.array(self.shares, float)
        sizes, totals, is_open = np.bincount(groups), np.bincount(strata, minlength=1), shares > 0
        members = np.split(strata[np.lexsort((strata, groups))], sizes.cumsum()[:-1])
        rarest = np.array([each[0] for each in members if len(each)], int)
        wanted, given = np.outer(totals, shares), np.zeros((len(totals), len(shares)))
        order = torch.randperm(len(sizes), generator=torch.Generator().manual_seed(seed)).numpy()
        smallest = shares[is_open].min() * len(groups)
        large = np.where(sizes > smallest / 2, sizes, 0)
        parts, waiting = np.zeros(len(sizes), int), np.bincount(rarest, minlength=1)
        for group in order[np.lexsort((np.where(large, 0, rarest)[order], -large[order]))]:
            stratum, allowed = rarest[group], is_open
            lacking = (wanted - given)[: None if large[group] else stratum + 1].sum(0)
            without = is_open & (given[stratum] == 0)
            if len(totals) > 1 and without[0] and not self.folds and not large[group]:
                allowed = np.arange(len(shares)) == 0  # A class must be trained on.
            elif 1 < len(totals) <= smallest and waiting[stratum] <= without.sum():
                allowed = without  # Its last groups go where it could not be scored otherwise.
            parts[group] = np.where(allowed, lacking, -np.inf).argmax()
            given[:, parts[group]] += np.bincount(members[group], minlength=len(totals))
            waiting[stratum] -= 1
        if len(np.unique(parts)) < is_open.sum():
            what = f"groups of {self.group!r}" if self.group else "rows"
            raise ValueError(
                f"{len(sizes)} {what} are too few or too uneven for the shares {shares.round(2).tolist()}: a part "
                "would be empty. Rows of one molecule count as one, and join their groups. Change the shares, the "
                "folds or the groups."
            )
        if not self.folds:
            return parts
        return np.select([parts == self.fold, parts == (self.fold + 1) % self.folds], [2, 1], 0)


def random_parts(count: int, shares: Sequence[float], random_seed: int, kept: np.ndarray) -> np.ndarray:
    """Return the part of each of ``count`` graphs. The first stay as in ``kept``, and the others fill up the shares."""
    wanted = np.diff([0, *np.rint(np.cumsum(shares[:-1]) * count).astype(int), count])
    lacking = np.maximum(wanted - np.bincount(kept, minlength=len(shares)), 0)
    order = torch.randperm(int(lacking.sum()), generator=torch.Generator().manual_seed(random_seed)).numpy()
    dealt = np.arange(len(shares)).repeat(lacking)[order.argsort()]
    return np.concatenate([kept, dealt])[:count]


def _numbered(names: Iterable[Hashable]) -> np.ndarray:
    numbers: Dict[Hashable, int] = {}
    return np.array([numbers.setdefault(name, len(numbers)) for name in names], dtype=int)


def _joined(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The finest groups that keep those of both numberings together."""
    leaders = list(range(2 * len(first)))

    def leader(group: int) -> int:
        while leaders[group] != group:
            leaders[group] = group = leaders[leaders[group]]
        return group

    for one, other in zip(first.tolist(), (second + len(first)).tolist()):
        leaders[leader(other)] = leader(one)
    return _numbered(map(leader, first.tolist()))


def _named_parts(column: str, values: Sequence[Hashable]) -> np.ndarray:
    unknown = [value for value in dict.fromkeys(values) if str(value).lower() not in WORDS]
    if unknown:
        raise ValueError(
            f"The split_column {column!r} has {unknown[:5]}, but can hold only {', '.join(WORDS)}. To keep rows "
            "with equal values together, pass it as split_group."
        )
    return np.array([WORDS[str(value).lower()] for value in values], dtype=int)


def values_in(source: Source, name: str) -> List[Any]:
    """Each graph's value in a column of its dataset's file, or else in a field."""
    dataset = source.dataset
    if hasattr(dataset, "column"):
        return dataset.column(name)
    values = []
    with source.undoing_writes():
        for index in range(len(dataset)):
            value = getattr(dataset[index], name, None)
            values.append(value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value)
    for index, value in enumerate(values):
        if not isinstance(value, (str, int, float)) or value != value:
            raise ValueError(
                f"To split by {name!r}, each graph needs one text or number there. Graph {index} has none."
            )
    return values
