"""Each batch's weight in an update that spans several, by accumulation or over processes."""

import itertools
from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple

import numpy as np
import torch

from padlight.batching.groups import planned, real_samples
from padlight.batching.notes import padding_of
from padlight.tracing.recording import Step, Subject, dividing_by, loss_of
from padlight.tracing.shares import Divisors, Shares, factors_of, weighs_by_labels
from padlight.training.blank import zero_like
from padlight.training.sharing import ranks_of
from padlight.training.transfer import as_in_its_step

_ONE_BATCH = "Or leave accumulate_grad_batches at 1, and raise batch_size."


class Weigher:
    """Measures the divisors of all batches of an update when the first arrives, reading ahead in the loader.

    ``step(batch, batch_idx)`` is the training step.
    """

    def __init__(self, module: Any, trainer: Any, step: Step) -> None:
        self.module, self.trainer, self.step = module, trainer, step
        self.planned: Dict[int, Tuple[Any, List[float]]] = {}  # By batch_idx: what was measured, and the factors.
        self.accumulation = 1
        self.shares: Optional[Shares] = None

    def factors(self, batch: Any, batch_idx: int) -> Optional[List[float]]:
        """As in ``record_step``. The shares of an update add up to 1. None if there is nothing to weigh."""
        accumulation = self.trainer.accumulate_grad_batches
        if batch_idx in self.planned and accumulation != self.accumulation:
            raise NotImplementedError(
                f"accumulate_grad_batches went from {self.accumulation} to {accumulation} in the middle of an update. "
                "Change it between updates, as GradientAccumulationScheduler does."
            )
        if accumulation * self.trainer.world_size == 1 or padding_of(batch) is None:
            return None
        measured = self._measure(batch, batch_idx)
        if batch_idx % accumulation == 0 or batch_idx not in self.planned:
            end = min(batch_idx - batch_idx % accumulation + accumulation, self.trainer.num_training_batches)
            later = [self._measure(each, batch_idx + 1 + n) for n, each in enumerate(self._ahead(batch_idx + 1, end))]
            self._plan(batch_idx, [measured, *later])
        expected, factors = self.planned[batch_idx]
        if measured != expected:
            raise NotImplementedError(
                f"Batch {batch_idx} has other labels in its step than when it was read ahead, so its weight in the "
                f"update could not be known. Choose labels in the dataset, not by a callback or chance. {_ONE_BATCH}"
            )
        return factors

    def finish(self, batch_idx: int) -> None:
        self.planned.pop(batch_idx, None)

    def state(self) -> Dict[str, Any]:
        return {"planned": dict(self.planned), "accumulation": self.accumulation}

    def load(self, state: Dict[str, Any]) -> None:
        self.planned, self.accumulation = dict(state["planned"]), state["accumulation"]

    def _plan(self, first: int, own: List[Any]) -> None:
        rank = self.trainer.global_rank
        everyone = ranks_of(self.trainer).gather(own)
        divisors, samples = zip(*itertools.chain(*everyone))
        rows = factors_of([each and Divisors(*each) for each in divisors], samples)
        rows = np.split(rows, np.cumsum(list(map(len, everyone))))[rank]
        self.planned = dict(enumerate(zip(own, rows.tolist()), first))
        self.accumulation = self.trainer.accumulate_grad_batches

    def _ahead(self, first: int, end: int) -> Sequence[Any]:
        given = self.trainer.train_dataloader
        loader = planned(given)
        if first >= end:
            return []
        if loader is not None and loader.current is not None:
            return [as_in_its_step(self.module, batch) for batch in loader.current.ahead(range(first, end))]
        raise NotImplementedError(
            f"Accumulation weights each batch by its labels, and so has to read ahead in the training loader, which is "
            f"a {type(given).__name__}. Pass one padded datamodule or create_dataloader(...) as it is. {_ONE_BATCH}"
        )

    def _measure(self, batch: Any, batch_idx: int) -> Tuple[Any, int]:
        """The divisors and the real samples, as plain values."""
        samples = real_samples(batch)
        if not samples:
            return None, 0
        if not weighs_by_labels(self.module):
            return ([], []), samples
        self.shares = self.shares or Shares(Subject(self.module, self._step))
        self.shares.subject.arguments["batch_idx"] = batch_idx
        divisors = self.shares.measure(batch)
        return divisors and tuple(divisors), samples

    def _step(self, batch: Any, batch_idx: Any) -> Any:
        with self.trainer.precision_plugin.train_step_context():
            return self.step(batch, batch_idx)


def is_traced(trainer: Any) -> bool:
    """Such a strategy weights the batches itself."""
    return hasattr(getattr(trainer, "strategy", None), "run_step")


def run_weighted(step: Callable[[], Any], factors: List[float], scale: int) -> Any:
    """The result of an eager training step. Its loss keeps its value, but has ``scale`` times its share's gradient."""
    with dividing_by(torch.tensor(factors, dtype=torch.float64, device="cpu")):
        result = step()
    loss = loss_of(result)
    if loss is None or not loss.requires_grad:
        return result
    if factors[0]:
        loss = loss.clone()
        loss.register_hook(lambda gradient: gradient * (factors[0] * scale))
    else:
        loss = zero_like(loss)
    return {**result, "loss": loss} if isinstance(result, dict) else loss
