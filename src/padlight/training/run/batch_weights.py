"""Each batch's weight in an update that spans several, by accumulation or over processes."""

import functools
import itertools
from typing import Any, Callable, Dict, Iterator, Optional, Sequence, Tuple

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from torch_geometric.data import Batch

from padlight.batching.loading.micro_batches import MicroBatches, planned, real_samples
from padlight.batching.padding.metadata import padding_of
from padlight.batching.padding.real_rows import real_rows
from padlight.batching.padding.steps import Step, step_of
from padlight.masking.batch_weights import BatchWeights, with_gradient_of
from padlight.tracing.recording import loss_of
from padlight.tracing.trace import Trace
from padlight.tracing.weighting.divisors import Divisors, weights_of_update
from padlight.training.lightning_private import skips_backward
from padlight.training.packages import PACKAGES
from padlight.training.run.distributed import gather_on_host
from padlight.training.run.empty_step import zero_like
from padlight.training.run.refusals import refuse_unfrozen, unsynchronised_parameters
from padlight.training.run.step_probe import StepProbe
from padlight.training.run.steps import step_spec, training_indices
from padlight.training.run.transfer_hooks import as_in_its_step, transfer_hooks

_ONE_BATCH = "Or leave accumulate_grad_batches at 1, and raise batch_size."
_ROUNDING = 1e-6
_MOST_AHEAD = 256  # The batches that a process tells the others of in one message.
_Measured = Tuple[Any, int]  # A batch's divisors as plain values, and its number of real graphs or seeds.


class BatchWeigher:
    """Measures all batches of an update when the first arrives, reading ahead in the loader.

    Attributes:
        planned: By ``batch_idx``, what was measured of each batch of the update in progress, and its weights.
        heard: By ``batch_idx``, what each process has measured of its batch, as far as the latest message went.
        steady: The probe's trace when the latest message was sent.
        accumulation: The Trainer's ``accumulate_grad_batches`` when that update was planned.
        frozen: The parameters whose gradients DDP does not average.
    """

    def __init__(self, module: LightningModule, trainer: Trainer) -> None:
        self.module = module
        self.trainer = trainer
        self.planned: Dict[int, Tuple[_Measured, BatchWeights]] = {}
        self.heard: Dict[int, Sequence[_Measured]] = {}
        self.steady: Optional[Trace] = None
        self.accumulation = 1
        self.frozen: Dict[str, torch.nn.Parameter] = {}
        self.probe: Optional[StepProbe] = None

    def start_fit(self) -> None:
        self.frozen = unsynchronised_parameters(self.trainer)

    def weights_of(self, call: Sequence[Batch], place: int, batch_idx: int) -> Optional[BatchWeights]:
        """Of the batch at ``place`` among those that Lightning counts as one. None if it makes an update on its own."""
        if skips_backward(self.trainer):
            return None
        refuse_unfrozen(self.frozen)
        accumulation = self.trainer.accumulate_grad_batches
        if batch_idx in self.planned and accumulation != self.accumulation:
            raise NotImplementedError(
                f"accumulate_grad_batches went from {self.accumulation} to {accumulation} in the middle of an update. "
                "Change it between updates, as GradientAccumulationScheduler does."
            )
        batch = call[place]
        if accumulation * self.trainer.world_size == 1 or padding_of(batch) is None:
            return None
        loader = planned(self.trainer.train_dataloader)
        per_call = loader.per_call if isinstance(call, MicroBatches) and loader is not None else 1
        number = batch_idx * per_call + place
        measured = self._of_step(batch_idx, batch, False) or self._measure(
            batch_idx, batch, self._as_loaded(batch, number), lambda: batch
        )
        if number % accumulation == 0 or number not in self.planned:
            last = self.trainer.num_training_batches * per_call
            end = int(min(number - number % accumulation + accumulation, last))
            if number == 0 or end - 1 not in self.heard:
                ahead = enumerate(self._ahead(number + 1, end), number + 1)
                own = [measured, *itertools.starmap(self._measure_ahead, ahead)]
                own += self._measure_later(call[place + 1 :], range(end, int(min(number + _MOST_AHEAD, last))))
                self.heard = dict(enumerate(zip(*gather_on_host(own, self.trainer.world_size)), number))
            self._plan(range(number, end))
        expected, batch_weights = self.planned[number]
        if measured != expected and not _are_alike(measured, expected):
            raise NotImplementedError(
                f"Batch {batch_idx} has other labels in its step than when it was read ahead, so its weight in the "
                "update could not be known. Choose labels in the dataset, not by a callback or chance. "
                + (_ONE_BATCH if accumulation > 1 else "Or change the loss in on_train_batch_start, or between epochs.")
            )
        return batch_weights

    def end_batch(self, batch_idx: int) -> None:
        self.planned.pop(batch_idx, None)

    def state(self) -> Dict[str, Any]:
        planned = {index: (measured, weights.vector.tolist()) for index, (measured, weights) in self.planned.items()}
        return {"planned": planned, "accumulation": self.accumulation}

    def load(self, state: Dict[str, Any]) -> None:
        for index, (measured, (share, *divisors)) in state["planned"].items():
            self.planned[index] = measured, BatchWeights.of(share, divisors)
        self.accumulation = state["accumulation"]

    def _measure_later(self, in_call: Sequence[Batch], numbers: range) -> Iterator[_Measured]:
        """The batches of later updates, so that those need no message, as far as nothing is likely to change them."""
        probe, loader = self.probe, planned(self.trainer.train_dataloader)
        if self.trainer.world_size == 1 or probe is None or loader is None or loader.current is None:
            return
        # Only a trace that has outlived an update shows whether it reads a number like `global_step`.
        is_steady, self.steady = probe.latest is self.steady, probe.latest
        if not is_steady or not probe.depends_on_batch_alone() or _has_batch_hooks(self.module):
            return
        for place, number in enumerate(numbers):
            found = in_call[place : place + 1] or loader.current.ahead(range(number, number + 1))
            measured = self._of_step(number, found[0], skip_guard_check=place > 0) if found else None
            if measured is None:
                return
            yield measured

    def _plan(self, numbers: range) -> None:
        rows = [self.heard.pop(number) for number in numbers if number in self.heard]
        everyone = list(zip(*rows))
        divisors, samples = zip(*itertools.chain(*everyone))
        weights = weights_of_update([each and Divisors(*each) for each in divisors], samples)
        rank = self.trainer.global_rank
        self.planned = dict(zip(numbers, zip(everyone[rank], weights[rank * len(rows) :])))
        self.accumulation = self.trainer.accumulate_grad_batches

    def _ahead(self, first: int, end: int) -> Sequence[Any]:
        given = self.trainer.train_dataloader
        loader = planned(given)
        if first >= end:
            return []
        if loader is not None and loader.current is not None:
            return loader.current.ahead(range(first, end))
        raise NotImplementedError(
            f"Accumulation weights each batch by its labels, and so has to read ahead in the training loader, which is "
            f"a {type(given).__name__}. Pass one padded datamodule or create_dataloader(...) as it is. {_ONE_BATCH}"
        )

    def _as_loaded(self, batch: Batch, batch_idx: int) -> Optional[Batch]:
        """The step's batch as the loader made it, unless a hook may have changed it since."""
        step = step_of(batch)
        if step is not None:
            return Step(step.steps, step.number, step.padding).as_batch()
        loader = None if _has_batch_hooks(self.module) else planned(self.trainer.train_dataloader)
        held = None if loader is None or loader.current is None else loader.current.held.get(batch_idx)
        paddings = padding_of(held), padding_of(batch)
        return held if paddings[0] and paddings[1] and paddings[0].counts is paddings[1].counts else None

    def _measure_ahead(self, batch_idx: int, batch: Batch) -> _Measured:
        if transfer_hooks(self.module):
            arrived = as_in_its_step(self.module, batch)
            return self._measure(batch_idx, arrived, None, lambda: arrived)
        in_step = functools.partial(as_in_its_step, self.module, batch)
        return self._of_step(batch_idx, batch, False) or self._measure(batch_idx, batch, batch, in_step)

    def _of_step(self, batch_idx: int, batch: Batch, skip_guard_check: bool) -> Optional[_Measured]:
        """None if the batch has to be built for it."""
        samples = real_samples(batch)
        if not samples:
            return None, 0
        divisors = self._probe_at(batch_idx).measure_step(batch, skip_guard_check)
        return None if divisors is None else (tuple(divisors), samples)

    def _measure(self, batch_idx: int, batch: Batch, loaded: Optional[Batch], in_step: Callable[[], Any]) -> _Measured:
        """``loaded`` has the same rows on the host, where measuring them does not wait for a device."""
        samples, probe = real_samples(batch), self._probe_at(batch_idx)
        if not samples:
            return None, 0
        if loaded is None:
            divisors = probe.measure(in_step())
        else:
            divisors = probe.measure_on_host(real_rows(loaded), in_step)
            probe.learn_from(step_of(batch))
        return divisors and tuple(divisors), samples

    def _probe_at(self, batch_idx: int) -> StepProbe:
        if self.probe is None:
            precision = self.trainer.precision_plugin.train_step_context
            indices = training_indices(self.module, batch_idx)
            self.probe = StepProbe(step_spec(self.module, "training_step", indices, precision))
        self.probe.spec.arguments.update(dict.fromkeys(self.probe.spec.arguments, batch_idx))
        return self.probe


def _are_alike(first: _Measured, second: _Measured) -> bool:
    """A sum of weights rounds otherwise if it is taken for many steps at once."""
    if first[0] is None or second[0] is None or first[1] != second[1]:
        return False
    # A further mean over the same count changes no weight.
    pairs = (first[0][0], second[0][0]), (sorted(set(first[0][1])), sorted(set(second[0][1])))
    return all(len(a) == len(b) and np.allclose(a, b, rtol=_ROUNDING, atol=0) for a, b in pairs)


def _has_batch_hooks(module: Any) -> bool:
    """Whether code of the user's gets a training batch before its step."""
    hooks = (owner.on_train_batch_start for owner in (module, *module.trainer.callbacks))
    is_foreign = (not getattr(hook, "__module__", "").startswith(("padlight.", *PACKAGES)) for hook in hooks)
    return bool(transfer_hooks(module)) or any(is_foreign)


def run_weighted(step: Callable[[], Any], batch_weights: BatchWeights) -> Any:
    """Run an eager training step. Its loss keeps its value, but has the gradient of the weighted objective."""
    with batch_weights.dividing():
        result = step()
    loss = loss_of(result)
    if loss is None or not loss.requires_grad:
        return result
    loss = with_gradient_of(batch_weights.objective(loss), loss) if batch_weights.loss_share else zero_like(loss)
    return {**result, "loss": loss} if isinstance(result, dict) else loss
