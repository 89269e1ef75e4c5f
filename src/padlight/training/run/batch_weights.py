"""Each batch's weight in an update that spans several, by accumulation or over processes."""

import functools
import itertools
from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple

import torch
from lightning.pytorch import LightningModule, Trainer
from torch_geometric.data import Batch

from padlight.batching.loading.micro_batches import planned, real_samples
from padlight.batching.padding.metadata import padding_of
from padlight.batching.padding.real_rows import real_rows
from padlight.batching.padding.steps import step_of
from padlight.masking.batch_weights import BatchWeights, with_gradient_of
from padlight.tracing.recording import loss_of
from padlight.tracing.weighting.divisors import DivisorProbe, Divisors, weights_of_update
from padlight.training.lightning_private import skips_backward
from padlight.training.packages import overrides
from padlight.training.run.distributed import gather_on_host
from padlight.training.run.empty_step import zero_like
from padlight.training.run.refusals import refuse_unfrozen, unsynchronised_parameters
from padlight.training.run.steps import step_spec, training_indices
from padlight.training.run.transfer_hooks import as_in_its_step, transfer_hooks

_ONE_BATCH = "Or leave accumulate_grad_batches at 1, and raise batch_size."
_Measured = Tuple[Any, int]  # A batch's divisors as plain values, and its number of real graphs or seeds.


class BatchWeigher:
    """Measures all batches of an update when the first arrives, reading ahead in the loader.

    Attributes:
        planned: By ``batch_idx``, what was measured of each batch of the update in progress, and its weights.
        accumulation: The Trainer's ``accumulate_grad_batches`` when that update was planned.
        frozen: The parameters whose gradients DDP does not average.
    """

    def __init__(self, module: LightningModule, trainer: Trainer) -> None:
        self.module = module
        self.trainer = trainer
        self.planned: Dict[int, Tuple[_Measured, BatchWeights]] = {}
        self.accumulation = 1
        self.frozen: Dict[str, torch.nn.Parameter] = {}
        self.probe: Optional[DivisorProbe] = None

    def start_fit(self) -> None:
        self.frozen = unsynchronised_parameters(self.trainer)

    def weights_of(self, batch: Batch, batch_idx: int) -> Optional[BatchWeights]:
        """None if the batch makes an update on its own."""
        if skips_backward(self.trainer):
            return None
        refuse_unfrozen(self.frozen)
        accumulation = self.trainer.accumulate_grad_batches
        if batch_idx in self.planned and accumulation != self.accumulation:
            raise NotImplementedError(
                f"accumulate_grad_batches went from {self.accumulation} to {accumulation} in the middle of an update. "
                "Change it between updates, as GradientAccumulationScheduler does."
            )
        if accumulation * self.trainer.world_size == 1 or padding_of(batch) is None:
            return None
        measured = self._measure(batch_idx, batch, self._as_loaded(batch, batch_idx), lambda: batch)
        if batch_idx % accumulation == 0 or batch_idx not in self.planned:
            end = int(min(batch_idx - batch_idx % accumulation + accumulation, self.trainer.num_training_batches))
            later = [self._measure_ahead(*each) for each in enumerate(self._ahead(batch_idx + 1, end), batch_idx + 1)]
            self._plan(batch_idx, [measured, *later])
        expected, batch_weights = self.planned[batch_idx]
        if measured != expected:
            raise NotImplementedError(
                f"Batch {batch_idx} has other labels in its step than when it was read ahead, so its weight in the "
                f"update could not be known. Choose labels in the dataset, not by a callback or chance. {_ONE_BATCH}"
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

    def _plan(self, first: int, own: List[_Measured]) -> None:
        everyone = gather_on_host(own, self.trainer.world_size)
        divisors, samples = zip(*itertools.chain(*everyone))
        weights = weights_of_update([each and Divisors(*each) for each in divisors], samples)
        before = sum(map(len, everyone[: self.trainer.global_rank]))
        self.planned = dict(enumerate(zip(own, weights[before:]), first))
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
        is_seen = step_of(batch) is None and _has_batch_hooks(self.module)
        loader = None if is_seen else planned(self.trainer.train_dataloader)
        held = None if loader is None or loader.current is None else loader.current.held.get(batch_idx)
        paddings = padding_of(held), padding_of(batch)
        return held if paddings[0] and paddings[1] and paddings[0].counts is paddings[1].counts else None

    def _measure_ahead(self, batch_idx: int, batch: Batch) -> _Measured:
        if transfer_hooks(self.module):
            arrived = as_in_its_step(self.module, batch)
            return self._measure(batch_idx, arrived, None, lambda: arrived)
        return self._measure(batch_idx, batch, batch, functools.partial(as_in_its_step, self.module, batch))

    def _measure(self, batch_idx: int, batch: Batch, loaded: Optional[Batch], in_step: Callable[[], Any]) -> _Measured:
        """``loaded`` has the same rows on the host, where measuring them does not wait for a device."""
        samples = real_samples(batch)
        if not samples:
            return None, 0
        precision = self.trainer.precision_plugin.train_step_context
        spec = step_spec(self.module, "training_step", training_indices(self.module, batch_idx), precision)
        self.probe = self.probe or DivisorProbe(spec)
        self.probe.spec.arguments.update(spec.arguments)
        if loaded is None:
            divisors = self.probe.measure(in_step())
        else:
            divisors = self.probe.measure_on_host(real_rows(loaded), in_step)
        return divisors and tuple(divisors), samples


def _has_batch_hooks(module: Any) -> bool:
    """Whether code of the user's gets a training batch before its step."""
    foreign = [each for each in module.trainer.callbacks if not type(each).__module__.startswith("padlight.")]
    return bool(transfer_hooks(module)) or any(overrides(each, "on_train_batch_start") for each in (module, *foreign))


def run_weighted(step: Callable[[], Any], batch_weights: BatchWeights) -> Any:
    """Run an eager training step. Its loss keeps its value, but has the gradient of the weighted objective."""
    with batch_weights.dividing():
        result = step()
    loss = loss_of(result)
    if loss is None or not loss.requires_grad:
        return result
    loss = with_gradient_of(batch_weights.objective(loss), loss) if batch_weights.loss_share else zero_like(loss)
    return {**result, "loss": loss} if isinstance(result, dict) else loss
