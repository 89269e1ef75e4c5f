"""The host's half of an IPU run: filling calls with micro-batches, and taking their results apart."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections import deque
from typing import Any, Callable, Deque, Dict, Hashable, Iterable, List, Mapping, NamedTuple, Optional, Sequence, Tuple

import torch
from torch import Tensor

from padlight.batching.groups import real_samples
from padlight.runtimes.ipu.narrowing import NARROW
from padlight.runtimes.ipu.optimizers import Update
from padlight.runtimes.ipu.settings import Settings
from padlight.runtimes.ipu.stage import Fitted, Rehearsals, Stage
from padlight.runtimes.ipu.weights import Weights, same_values
from padlight.tracing.recording import Subject
from padlight.tracing.shares import Divisors, Shares, factors_of, weighs_by_labels


class MicroBatch(NamedTuple):
    """One slot of a call. A filler repeats a real micro-batch, so stays finite, and changes nothing."""

    tensors: List[Tensor]
    factors: Tensor  # As in `record_step`.
    is_real: bool


class Outcome(NamedTuple):
    finish: Callable[[], Any]  # Makes the step's host calls, and returns its result.
    share: float  # Of its loss in the loss of its update.


class IPURuntime(ABC):
    emulated: bool
    narrowed: Mapping[torch.dtype, torch.dtype] = NARROW

    def __init__(self, model: torch.nn.Module, settings: Settings) -> None:
        self.model, self.settings = model, settings
        self.weights = Weights(self.for_device)
        self.stages: Dict[Hashable, Rehearsals] = {}
        self.shares: Optional[Shares] = None
        self.epoch: Any = None
        self.update: Optional[Update] = None
        self.last: Optional[Stage] = None
        self.ahead: Deque[Tuple[List[Tensor], Sequence[Tensor]]] = deque()  # Inputs and results, of the last stage.

    @abstractmethod
    def for_device(self, tensor: Tensor, name: str) -> Tensor:
        """A weight in the type that the device holds it in."""

    @abstractmethod
    def execute(self, stage: Stage, slots: List[MicroBatch], upload: bool) -> List[Sequence[Tensor]]:
        """Make one call. Returns the ``stage.returned`` outputs of each real slot."""

    @abstractmethod
    def fetch_optimizer_state(self) -> None:
        """Bring the optimizer's state to the host, for a checkpoint."""

    def generators(self) -> Dict[str, Any]:
        """The state of the device's own random generators, as plain values and tensors."""
        return {}

    @abstractmethod
    def load_generators(self, saved: Dict[str, Any]) -> None:
        """Go on from what ``generators`` gave, on whichever runtime."""

    def release(self) -> None:
        self.weights.fetch()
        self.fetch_optimizer_state()

    @abstractmethod
    def drop(self, stage: Stage) -> None:
        """Free a program that another has replaced."""

    def train(self, subject: Subject, batches: Sequence[Any], update: Update) -> List[Outcome]:
        rehearsals, geometry = self._rehearsals("training", subject, training=True), self.settings.training
        if self.update is None:
            self.update = update
        self.update.check_unchanged(update)
        factors = [
            self._factors(rehearsals, [batches[i] for i in members]) for members in geometry.updates(len(batches))
        ]
        fitted = self._fitted(rehearsals, batches, torch.ones_like(factors[0][0]))
        stage, slots = rehearsals.stage, []
        assert stage is not None
        for members, rows in zip(geometry.updates(len(batches)), factors):
            real = [MicroBatch(fitted[index].tensors, row, True) for index, row in zip(members, rows)]
            slots += _filled(real, geometry.per_update)
        self.ahead.clear()
        results = self._call(stage, slots, self.weights.take_edits())
        shares = [float(slot.factors[0]) for slot in slots if slot.is_real]
        return [
            Outcome(functools.partial(stage.finish, each, returned), share)
            for each, returned, share in zip(fitted, results, shares)
        ]

    def evaluate(self, key: Hashable, subject: Subject, batch: Any, following: Iterable[Any]) -> Outcome:
        """The rest of the call is filled with the ``following`` batches, whose results then wait for their turn.

        They are used only if batch and weights are still the same by then, so hooks may change either.
        """
        rehearsals = self._rehearsals(key, subject, training=False)
        factors = torch.ones(1, dtype=rehearsals.dtype)
        (fitted,), stage = self._fitted(rehearsals, [batch], factors), rehearsals.stage
        assert stage is not None
        edited, tensors = self.weights.take_edits(), fitted.tensors
        if edited or stage is not self.last or not self.ahead or not all(map(same_values, tensors, self.ahead[0][0])):
            # A step that writes to a buffer must not run on a batch that Lightning may never ask for.
            others = [] if stage.written else itertools.islice(following, stage.geometry.per_call - 1)
            later = (rehearsals.fit(other, factors, self.epoch, may_trace=False) for other in others)
            given = [tensors, *([x.clone() for x in each.tensors] for each in later if each is not None)]
            slots = _filled([MicroBatch(each, factors, True) for each in given], stage.geometry.per_call)
            self.ahead = deque(zip(given, self._call(stage, slots, edited)))
        return Outcome(functools.partial(stage.finish, fitted, self.ahead.popleft()[1]), 1.0)

    def _rehearsals(self, key: Hashable, subject: Subject, training: bool) -> Rehearsals:
        if key not in self.stages:
            self.weights.fetch()
            self.stages[key] = Rehearsals(subject, training, self.settings, self.weights, self.narrowed, self.emulated)
        self.stages[key].subject.arguments.update(subject.arguments)
        return self.stages[key]

    def _factors(self, rehearsals: Rehearsals, batches: Sequence[Any]) -> Tensor:
        """A row for each micro-batch of an update, as in ``record_step``."""
        if self.settings.training.per_update == 1:
            return torch.ones(1, 1, dtype=rehearsals.dtype)
        self.shares = self.shares or Shares(rehearsals.subject)
        measured = [self.shares.measure(each) if weighs_by_labels(self.model) else Divisors() for each in batches]
        return torch.from_numpy(factors_of(measured, list(map(real_samples, batches)))).to(rehearsals.dtype)

    def _fitted(self, rehearsals: Rehearsals, batches: Sequence[Any], factors: Tensor) -> List[Fitted]:
        earlier = rehearsals.stage
        with torch.inference_mode(False):
            fitted: List[Any] = [rehearsals.fit(batch, factors, self.epoch) for batch in batches]
        if earlier is not None and rehearsals.stage is not earlier:
            self.drop(earlier)
        is_one_program = len({each.trace.identity for each in fitted}) == 1
        return fitted if is_one_program else self._fitted(rehearsals, batches, factors)

    def _call(self, stage: Stage, slots: List[MicroBatch], upload: bool) -> List[Sequence[Tensor]]:
        self.last = stage
        # The executors and their state outlive the stage in which they were first needed.
        with torch.inference_mode(False), torch.no_grad():
            results = self.execute(stage, slots, upload)
        self.weights.fetch_for_views()
        return results


def _filled(real: List[MicroBatch], size: int) -> List[MicroBatch]:
    factors = torch.ones_like(real[0].factors)
    factors[0] = 0
    return real + [MicroBatch(real[0].tensors, factors, False)] * (size - len(real))
