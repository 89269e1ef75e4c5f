"""The host's half of an IPU run: filling calls with micro-batches, and taking their results apart."""

import itertools
from abc import abstractmethod
from collections import deque
from typing import Any, Deque, Dict, Hashable, Iterable, List, Mapping, NamedTuple, Optional, Sequence, Tuple

import torch
from torch import Tensor

from padlight.masking.batch_weights import BatchWeights
from padlight.runtimes.base import Runtime, StepOutput
from padlight.runtimes.ipu.narrowing import NARROW
from padlight.runtimes.ipu.optimizers import Update
from padlight.runtimes.ipu.program import Fitted, Program, Rehearsals
from padlight.runtimes.ipu.settings import IPUSettings
from padlight.runtimes.ipu.weights import Weights, same_values
from padlight.tracing.recording import StepSpec


class MicroBatch(NamedTuple):
    """One slot of a call. A filler repeats a real micro-batch, so stays finite, and changes nothing."""

    tensors: List[Tensor]
    batch_weights: BatchWeights
    is_real: bool


class IPURuntime(Runtime):
    emulated: bool
    narrowed: Mapping[torch.dtype, torch.dtype] = NARROW

    def __init__(self, model: torch.nn.Module, settings: IPUSettings) -> None:
        super().__init__()
        self.model = model
        self.settings = settings
        self.weights = Weights(self.for_device)
        self.stages: Dict[Hashable, Rehearsals] = {}
        self.update: Optional[Update] = None
        self.last: Optional[Program] = None
        self.ahead: Deque[Tuple[List[Tensor], Sequence[Tensor]]] = deque()  # Inputs and results, of the last stage.

    @abstractmethod
    def for_device(self, tensor: Tensor, name: str) -> Tensor:
        """A weight in the type that the device holds it in."""

    @abstractmethod
    def execute(self, program: Program, slots: List[MicroBatch], upload: bool) -> List[Sequence[Tensor]]:
        """Make one call. Returns the ``program.returned`` outputs of each real slot."""

    @abstractmethod
    def fetch_optimizer_state(self) -> None:
        """Bring the optimizer's state to the host, for a checkpoint."""

    def release(self) -> None:
        self.weights.fetch()
        self.fetch_optimizer_state()

    @abstractmethod
    def drop(self, program: Program) -> None:
        """Free a program that another has replaced."""

    def take_over_update(self, update: Update) -> None:
        """Have ``train`` make this update, which cannot be exchanged for another later."""
        if self.update is None:
            self.update = update
        self.update.check_unchanged(update)

    def train(
        self, key: Hashable, spec: StepSpec, batches: Sequence[Any], batch_weights: Sequence[Optional[BatchWeights]]
    ) -> List[StepOutput]:
        call_shape = self.settings.training
        with self.default_dtype():
            rehearsals = self._rehearsals("training", spec, training=True)
            given = [(each or BatchWeights.of()).to(rehearsals.dtype) for each in batch_weights]
            fitted = self._fitted(rehearsals, batches, BatchWeights(torch.ones_like(given[0].vector)))
            program, slots = rehearsals.program, []
            assert program is not None
            for members in call_shape.updates(len(batches)):
                real = [MicroBatch(fitted[index].tensors, given[index], True) for index in members]
                slots += _filled(real, call_shape.per_update)
            self.ahead.clear()
            with program.editing_optimizer(fitted[0]):
                results = self._call(program, slots, self.weights.take_edits())
        return [StepOutput(program.finish(each, returned), []) for each, returned in zip(fitted, results)]

    def evaluate(self, key: Hashable, spec: StepSpec, batch: Any, following: Iterable[Any] = ()) -> Any:
        """The rest of the call is filled with the ``following`` batches, whose results then wait for their turn.

        They are used only if batch and weights are still the same by then, so hooks may change either.
        """
        with self.default_dtype():
            rehearsals = self._rehearsals(key, spec, training=False)
            batch_weights = BatchWeights.of().to(rehearsals.dtype)
            (fitted,), program = self._fitted(rehearsals, [batch], batch_weights), rehearsals.program
            assert program is not None
            edited, tensors = self.weights.take_edits(), fitted.tensors
            if (
                edited
                or program is not self.last
                or not self.ahead
                or not all(map(same_values, tensors, self.ahead[0][0]))
            ):
                # A step that writes to a buffer must not run on a batch that Lightning may never ask for.
                others = [] if program.written else itertools.islice(following, program.call_shape.per_call - 1)
                later = (rehearsals.fit(other, batch_weights, may_trace=False) for other in others)
                given = [tensors, *([x.clone() for x in each.tensors] for each in later if each is not None)]
                slots = _filled([MicroBatch(each, batch_weights, True) for each in given], program.call_shape.per_call)
                self.ahead = deque(zip(given, self._call(program, slots, edited)))
        return program.finish(fitted, self.ahead.popleft()[1])

    def _rehearsals(self, key: Hashable, spec: StepSpec, training: bool) -> Rehearsals:
        if key not in self.stages:
            self.weights.fetch()
            self.stages[key] = Rehearsals(spec, training, self.settings, self.weights, self.narrowed, self.emulated)
        self.stages[key].spec.arguments.update(spec.arguments)
        return self.stages[key]

    def _fitted(self, rehearsals: Rehearsals, batches: Sequence[Any], batch_weights: BatchWeights) -> List[Fitted]:
        earlier = rehearsals.program
        with torch.inference_mode(False):
            fitted: List[Any] = [rehearsals.fit(batch, batch_weights) for batch in batches]
        if earlier is not None and rehearsals.program is not earlier:
            self.drop(earlier)
        is_one_program = len({each.trace.identity for each in fitted}) == 1
        return fitted if is_one_program else self._fitted(rehearsals, batches, batch_weights)

    def _call(self, program: Program, slots: List[MicroBatch], upload: bool) -> List[Sequence[Tensor]]:
        self.last = program
        # The executors and their state outlive the stage in which they were first needed.
        with torch.inference_mode(False), torch.no_grad():
            results = self.execute(program, slots, upload)
        self.weights.fetch_for_views()
        return results


def _filled(real: List[MicroBatch], size: int) -> List[MicroBatch]:
    batch_weights = BatchWeights(torch.ones_like(real[0].batch_weights.vector)).scaled(0)
    return real + [MicroBatch(real[0].tensors, batch_weights, False)] * (size - len(real))
