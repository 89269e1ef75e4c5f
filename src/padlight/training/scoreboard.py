"""Epoch values of the targets, and the names that they are logged by."""

import itertools
from typing import Any, Dict, Iterator, List, Mapping, Tuple

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from padlight.batching.passes import Ranks
from padlight.masking.losses import mean_of
from padlight.masking.metrics import EpochMetrics
from padlight.masking.target import Score, Target
from padlight.tracing.trees import map_leaves

_MAX_LOGGED_ENTRIES = 256
_EXTRA = "beyond the targets"  # What a `training_loss` of the user's adds.
_MAX_WAITING_STEPS, _MAX_WAITING_TERMS = 32, 1024


class Scoreboard:
    """One epoch of one loader. Each loss is a total over a count, so the way graphs were batched does not show."""

    def __init__(self, targets: Mapping[str, Target], ranks: Ranks) -> None:
        self.targets, self.ranks = targets, ranks
        self.waiting: List[Mapping[str, Score]] = []
        self.sums = {name: torch.zeros(2, dtype=torch.float64, device="cpu") for name in (*targets, _EXTRA)}
        self.terms: Dict[str, List[Tuple[Tensor, Tensor]]] = {name: [] for name in self.sums}
        self.metrics = {name: EpochMetrics(target.metrics, target.activation) for name, target in targets.items()}

    def add(self, scores: Mapping[str, Score]) -> None:
        if self.ranks.size == 1:
            self._count(scores)
            return
        self.waiting.append(apply_to_collection(scores, Tensor, Tensor.detach))
        if len(self.waiting) == _MAX_WAITING_STEPS:
            self._share()

    def add_extra(self, extra: Tensor, samples: int) -> None:
        """A step's loss less that of its targets. It is averaged over the graphs or seeds."""
        self.add({_EXTRA: Score(extra.sum() * samples, torch.tensor(samples), None)})  # type: ignore[arg-type]

    def state(self) -> Dict[str, Any]:
        """Of the epoch so far, over all processes."""
        self._share()
        self._sum_up()
        state = {name: {"sums": self.sums[name], **self.metrics[name].state()} for name in self.targets}
        return {**state, _EXTRA: self.sums[_EXTRA]}

    def load(self, state: Mapping[str, Any], device: torch.device) -> None:
        device = device if self.ranks.size == 1 else torch.device("cpu")
        self.sums[_EXTRA] = state.get(_EXTRA, self.sums[_EXTRA])
        for name in self.targets.keys() & state.keys():
            self.sums[name] = state[name]["sums"]
            self.metrics[name].load(map_leaves(lambda v: v.to(device) if isinstance(v, Tensor) else v, state[name]))

    def results(self, stage: str) -> Dict[str, Any]:
        """A target without any label in the epoch has no values: a loss of zero would pass for the best."""
        self._share()
        self._sum_up()
        results: Dict[str, Any] = {}
        weighted = []
        for name, target in self.targets.items():
            total, divisor = self.sums[name]
            if divisor > 0:
                prefix = f"{stage}_{name}" if len(self.targets) > 1 else stage
                results[f"{prefix}_loss"] = mean_of(total, divisor)
                weighted.append(target.weight * results[f"{prefix}_loss"])
                results.update({f"{prefix}_{key}": value for key, value in self.metrics[name].compute().items()})
        if self.sums[_EXTRA][1] > 0:
            weighted.append(mean_of(*self.sums[_EXTRA]))
        return {**results, f"{stage}_loss": sum(weighted)} if weighted else {}

    def _count(self, scores: Mapping[str, Score]) -> None:
        for name, score in scores.items():
            self.terms[name].append((score.total.detach(), score.divisor.detach()))
            if name != _EXTRA:
                self.metrics[name].add(score.entries)
            if len(self.terms[name]) == _MAX_WAITING_TERMS:
                self._sum_up()

    def _sum_up(self) -> None:
        for name, terms in self.terms.items():
            if terms:
                sums = [torch.stack(column).cpu().double().sum() for column in zip(*terms)]
                self.sums[name] = self.sums[name] + torch.stack(sums)
                terms.clear()

    def _share(self) -> None:
        """Every process counts the entries of all, which suits any metric, and a process that has none."""
        if self.ranks.size > 1:
            own = [
                {
                    name: score._replace(entries=score.entries and score.entries.compact())
                    for name, score in scores.items()
                }
                for scores in self.waiting
            ]
            self.waiting, gathered = [], self.ranks.gather(apply_to_collection(own, Tensor, Tensor.cpu))
            for scores in itertools.chain(*itertools.zip_longest(*gathered, fillvalue={})):
                self._count(scores)


def scalars(name: str, value: Any) -> Iterator[Tuple[str, Tensor]]:
    """What a logger can take of a metric's value: a dict by key and a small tensor by entry, but no curve."""
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield from scalars(f"{name}_{key}", part)
    elif isinstance(value, Tensor) and value.numel() <= _MAX_LOGGED_ENTRIES:
        value = value.squeeze() if value.is_floating_point() else value.squeeze().float()
        for position in itertools.product(*map(range, value.shape)):
            yield "_".join([name, *map(str, position)]), value[position]
