"""The host's half of an IPU run: filling calls with micro-batches, and taking their results apart."""

import itertools
from abc import abstractmethod
from collections import deque
from functools import partial
from typing import Deque, Dict, Hashable, Iterable, List, Mapping, NamedTuple, Optional, Sequence, Tuple

import torch
from torch import Tensor

from padlight.batching.loading.survey import survey
from padlight.batching.padding.learned_sizes import LearnedSizes
from padlight.masking.batch_weights import BatchWeights
from padlight.runtimes.base import Runtime, StepOutput, Update
from padlight.runtimes.ipu.narrowing import NARROW
from padlight.runtimes.ipu.optimizers import IPUUpdate
from padlight.runtimes.ipu.program import Branch, Fitted, Program, Stage
from padlight.runtimes.ipu.settings import IPUSettings
from padlight.runtimes.ipu.weights import Weights, same_values
from padlight.tracing.inputs import learn_sizes
from padlight.tracing.recording import StepSpec


class MicroBatch(NamedTuple):
    """One slot of a call. A filler repeats a real micro-batch, so stays finite, and changes nothing."""

    branch: Branch
    tensors: List[Tensor]
    batch_weights: BatchWeights
    is_real: bool


class IPURuntime(Runtime):
    narrowed: Mapping[torch.dtype, torch.dtype] = NARROW

    def __init__(self, model: torch.nn.Module, settings: IPUSettings) -> None:
        super().__init__()
        self.model = model
        self.settings = settings
        self.weights = Weights(self.for_device)
        self.stages: Dict[Hashable, Stage] = {}
        # For training and for evaluation. Each growth of the capacities takes a new program.
        self.sizes = {training: LearnedSizes(patience=0) for training in (True, False)}
        self.update: Optional[IPUUpdate] = None
        self.last: Optional[Program] = None
        self.ahead: Deque[Tuple[MicroBatch, Sequence[Tensor]]] = deque()  # With their results, of the last stage.

    @abstractmethod
    def for_device(self, tensor: Tensor, name: str) -> Tensor:
        """A weight in the type that the device holds it in."""

    @abstractmethod
    def execute(self, program: Program, slots: List[MicroBatch], upload: bool) -> List[Sequence[Tensor]]:
        """Make one call. Returns for each real slot the ``returned`` outputs of its branch."""

    @abstractmethod
    def fetch_optimizer_state(self) -> None:
        """Bring the optimizer's state to the host, for a checkpoint."""

    def release(self) -> None:
        self.weights.fetch()
        self.fetch_optimizer_state()

    @abstractmethod
    def drop(self, program: Program) -> None:
        """Free a program that another has replaced."""

    def find_sizes(self, loader: object, most: float, training: bool) -> None:
        """Learn the sizes of another loader's batches ahead, so that the first program is likely to serve them all."""
        if not any(stage.training == training for stage in self.stages.values()):
            survey(loader, most, partial(learn_sizes, self.sizes[training]))

    def take_over_update(self, update: Optional[Update]) -> bool:
        """An IPU makes every update itself, and cannot exchange the first for another."""
        assert update is not None
        checked = IPUUpdate(update.optimizer, update.max_grad_norm, update.where)
        self.update = self.update or checked
        self.update.check_unchanged(checked)
        return True

    def train(
        self, key: Hashable, spec: StepSpec, batches: Sequence[object], batch_weights: Sequence[Optional[BatchWeights]]
    ) -> List[StepOutput]:
        call_shape = self.settings.training
        with self.default_dtype():
            stage = self._stage("training", spec, training=True)
            given = [(each or BatchWeights.of()).to(stage.dtype) for each in batch_weights]
            program, fitted = self._fitted(stage, batches, BatchWeights(torch.ones_like(given[0].vector)))
            real = [_micro_batch(program, *pair) for pair in zip(fitted, given)]
            updates = (real[members.start : members.stop] for members in call_shape.updates(len(batches)))
            slots = [slot for members in updates for slot in _filled(members, call_shape.per_update)]
            self.ahead.clear()
            with program.editing_optimizer(fitted[0]):
                results = self._call(program, slots, self.weights.take_edits())
        return [StepOutput(slot.branch.finish(each, found), []) for slot, each, found in zip(real, fitted, results)]

    def evaluate(self, key: Hashable, spec: StepSpec, batch: object, following: Iterable[object] = ()) -> object:
        """The rest of the call is filled with the ``following`` batches, whose results then wait for their turn.

        They are used only if batch and weights are still the same by then, so hooks may change either.
        """
        with self.default_dtype():
            stage = self._stage(key, spec, training=False)
            batch_weights = BatchWeights.of().to(stage.dtype)
            program, (fitted,) = self._fitted(stage, [batch], batch_weights)
            edited, slot = self.weights.take_edits(), _micro_batch(program, fitted, batch_weights)
            ahead = self.ahead[0][0] if self.ahead and program is self.last and not edited else None
            if not (ahead and ahead.branch is slot.branch and all(map(same_values, slot.tensors, ahead.tensors))):
                # A step that writes to a buffer must not run on a batch that Lightning may never ask for.
                others = [] if program.written else itertools.islice(following, program.call_shape.per_call - 1)
                later = filter(None, (stage.fit(other, batch_weights, may_trace=False) for other in others))
                copies = (each._replace(tensors=[x.clone() for x in each.tensors]) for each in later)
                real = [slot, *(_micro_batch(program, each, batch_weights) for each in copies)]
                self.ahead = deque(zip(real, self._call(program, _filled(real, program.call_shape.per_call), edited)))
        return slot.branch.finish(fitted, self.ahead.popleft()[1])

    def _stage(self, key: Hashable, spec: StepSpec, training: bool) -> Stage:
        if key not in self.stages:
            self.weights.fetch()
            self.stages[key] = Stage(spec, training, self.settings, self.weights, self.narrowed, self.sizes[training])
        self.stages[key].traces.spec.arguments.update(spec.arguments)
        return self.stages[key]

    def _fitted(
        self, stage: Stage, batches: Sequence[object], batch_weights: BatchWeights
    ) -> Tuple[Program, List[Fitted]]:
        """A program that takes all ``batches``. A later one may replace the program that an earlier one fitted."""
        earlier = stage.program
        with torch.inference_mode(False):
            fitted = list(filter(None, (stage.fit(batch, batch_weights) for batch in batches)))
        program = stage.program
        assert program is not None
        if earlier is not None and program is not earlier:
            self.drop(earlier)
        takes_all = all(program.branch_of(each.trace) for each in fitted)
        return (program, fitted) if takes_all else self._fitted(stage, batches, batch_weights)

    def _call(self, program: Program, slots: List[MicroBatch], upload: bool) -> List[Sequence[Tensor]]:
        self.last = program
        # The executors and their state outlive the stage in which they were first needed.
        with torch.inference_mode(False), torch.no_grad():
            results = self.execute(program, slots, upload)
        self.weights.fetch_for_views()
        return results


def _micro_batch(program: Program, fitted: Fitted, batch_weights: BatchWeights) -> MicroBatch:
    branch = program.branch_of(fitted.trace)
    assert branch is not None
    return MicroBatch(branch, fitted.tensors, batch_weights, True)


def _filled(real: List[MicroBatch], size: int) -> List[MicroBatch]:
    batch_weights = BatchWeights(torch.ones_like(real[0].batch_weights.vector)).scaled(0)
    return real + [real[0]._replace(batch_weights=batch_weights, is_real=False)] * (size - len(real))
