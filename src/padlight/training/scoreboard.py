"""Epoch values of the targets, and the names that they are logged by."""

import itertools
from typing import Any, Dict, Iterator, List, Mapping, Tuple

import torch
from torch import Tensor

from padlight.masking.losses import mean_of
from padlight.masking.metrics import EpochMetrics
from padlight.masking.target import Score, Target

_MAX_LOGGED_ENTRIES = 256


class Scoreboard:
    """One epoch of one loader. Each loss is a total over a count, so the way graphs were batched does not show."""

    def __init__(self, targets: Mapping[str, Target]) -> None:
        self.targets = targets
        self.terms: Dict[str, List[Tuple[Tensor, Tensor]]] = {name: [] for name in targets}
        self.metrics = {name: EpochMetrics(target.metrics, target.activation) for name, target in targets.items()}

    def add(self, scores: Mapping[str, Score]) -> None:
        for name, score in scores.items():
            self.terms[name].append((score.total.detach(), score.divisor.detach()))
            self.metrics[name].add(score.entries)

    def results(self, stage: str) -> Dict[str, Any]:
        """A target without any label in the epoch has no values: a loss of zero would pass for the best."""
        results: Dict[str, Any] = {}
        weighted = []
        for name, target in self.targets.items():
            total, divisor = (torch.stack(terms).cpu().double().sum() for terms in zip(*self.terms[name]))
            if divisor > 0:
                prefix = f"{stage}_{name}" if len(self.targets) > 1 else stage
                results[f"{prefix}_loss"] = mean_of(total, divisor)
                weighted.append(target.weight * results[f"{prefix}_loss"])
                results.update({f"{prefix}_{key}": value for key, value in self.metrics[name].compute().items()})
        return {**results, f"{stage}_loss": sum(weighted)} if weighted else {}


def scalars(name: str, value: Any) -> Iterator[Tuple[str, Tensor]]:
    """What a logger can take of a metric's value: a dict by key and a small tensor by entry, but no curve."""
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield from scalars(f"{name}_{key}", part)
    elif isinstance(value, Tensor) and value.numel() <= _MAX_LOGGED_ENTRIES:
        value = value.squeeze() if value.is_floating_point() else value.squeeze().float()
        for position in itertools.product(*map(range, value.shape)):
            yield "_".join([name, *map(str, position)]), value[position]
