"""The state that a Trainer keeps for a module with the mixin."""

from typing import Any, Dict, Optional, Sequence, Set

from lightning.pytorch import Callback, LightningModule, Trainer
from torch_geometric.data import Batch

from padlight.batching.loading.micro_batches import MicroBatches, planned
from padlight.batching.loading.padded_loader import forget_passes
from padlight.batching.loading.planned_loader import PlannedLoader
from padlight.batching.padding.metadata import Padding, padding_of
from padlight.masking.batch_weights import BatchWeights
from padlight.tracing.comparison import check_mode
from padlight.training.lightning_private import running_loaders, tell_writers_the_indices
from padlight.training.packages import as_for
from padlight.training.run.batch_weights import BatchWeigher
from padlight.training.run.distributed import (
    allow_for_empty_processes,
    gather_predictions,
    require_one_plan,
    require_sound_pass,
    take_from_first_process,
)
from padlight.training.run.epoch_metrics import EpochScores
from padlight.training.run.next_epoch import NextEpoch
from padlight.training.run.refusals import refuse_optimizers, refuse_settings
from padlight.training.run.resume import FitPosition


class Run(Callback):
    """Follows a Trainer's loops, and holds what the mixin and the strategy need of them.

    It is the Trainer's first callback, so that a module may override any hook, and so that other callbacks find an
    epoch's values logged. ``attach`` puts it there, and ``of`` finds it.

    Attributes:
        position: Where the fit is, for checkpoints and resuming.
        weigher: The weights of the batches that share an update.
        scores: The targets' losses and metrics over each epoch.
        next_epoch: What is done ahead for it.
        padding: That of the batch in progress.
        dataloader_idx: The loader that this batch came from.
        batch_idx: Its index while it is a training batch, and None otherwise.
    """

    def __init__(self, module: LightningModule, trainer: Trainer) -> None:
        self.module: Any = module
        self.trainer = trainer
        self.position = FitPosition(trainer)
        self.position.may_resume = False
        self.weigher = BatchWeigher(module, trainer)
        self.scores = EpochScores(module, trainer)
        self.next_epoch = NextEpoch(trainer)
        self.padding: Optional[Padding] = None
        self.dataloader_idx = 0
        self.batch_idx: Optional[int] = None
        self._started_stages: Set[str] = set()
        self._loaders: Set[PlannedLoader] = set()  # Those that yield steps for this run.

    @staticmethod
    def of(trainer: Optional[Trainer]) -> Optional["Run"]:
        """None if the Trainer's module does not have the mixin."""
        return next((each for each in getattr(trainer, "callbacks", ()) if isinstance(each, Run)), None)

    @staticmethod
    def attach(module: LightningModule, trainer: Any, first: bool = True) -> None:
        """Give ``trainer`` a run for ``module``, unless it has one or ``module`` is only a part of its own."""
        run = Run.of(trainer)
        if (run is None or run.module is not module) and trainer.lightning_module is module:
            trainer.callbacks = [each for each in trainer.callbacks if each is not run]
            trainer.callbacks.insert(0 if first else len(trainer.callbacks), as_for(trainer, Run)(module, trainer))

    def start_training_step(self) -> None:
        """Call before the step changes anything."""
        if self.batch_idx is not None:
            self.position.start_step()

    def batch_weights(self, call: Sequence[Batch], place: int = 0) -> Optional[BatchWeights]:
        """Those of one of the training batches in progress. None if it makes an update on its own."""
        return None if self.batch_idx is None else self.weigher.weights_of(call, place, self.batch_idx)

    def setup(self, trainer: Any, pl_module: LightningModule, stage: str) -> None:
        if pl_module is not self.module:  # The Trainer has gone on to a module without the mixin.
            trainer.callbacks = [each for each in trainer.callbacks if each is not self]
            return
        self._clear()
        forget_passes()  # The Trainer is about to count its loaders' steps.
        if trainer.state.fn == "fit":
            self.position = FitPosition(trainer)
            self.scores.unfinished = None
            earlier, self.module._trained_split = self.module._trained_split, None  # type: ignore[assignment]
            if hasattr(trainer.datamodule, "_start_fit"):
                trainer.datamodule._start_fit(earlier)
        check_mode(pl_module)
        allow_for_empty_processes(pl_module)
        refuse_settings(trainer, pl_module)
        tell_writers_the_indices(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._clear()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.next_epoch.end()
        self.position.has_failed = True
        self._ask_for_batches()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: Dict[str, Any]) -> None:
        self.position.save(checkpoint, self.weigher, self.scores)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: Dict[str, Any]) -> None:
        if trainer.state.fn == "fit":
            self.position.load(checkpoint)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.position.may_resume = False
        self.weigher.start_fit()
        refuse_optimizers(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.train_dataloader is not None:
            self.position.require_same_data()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.scores.loaders.clear()
        resumed = self.position.resume()
        if resumed is not None:
            self.weigher.load(resumed["weights"])
        if resumed is not None and resumed["scores"] is not None:
            self.scores.load_training_state(resumed["scores"])

    def on_train_epoch_start(self, trainer: Any, pl_module: LightningModule) -> None:
        loader = planned(trainer.train_dataloader)
        if loader is not None:
            loader.repeats = bool(trainer.overfit_batches)
        self._ask_for_steps()
        self.position.start_epoch()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Batch, batch_idx: int) -> None:
        self.next_epoch.end()
        self.position.start_batch(batch_idx)
        self._start_batch("train", batch, batch_idx, 0)
        self.scores.start_training_batch()
        self.batch_idx = batch_idx

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Batch, batch_idx: int
    ) -> None:
        self.batch_idx = None
        self.weigher.end_batch(batch_idx)
        self.position.end_batch(batch_idx)
        self.scores.end_training_batch(outputs)
        if trainer.is_last_batch:
            self.next_epoch.prepare()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        is_cut = self.position.end_epoch()
        self.scores.unfinished = self.scores.training_state() if is_cut else None
        self._end_epoch("train", None)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.next_epoch.end()
        self.position.end_fit()
        self._ask_for_batches()  # The Tuner's trial has no teardown.

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._ask_for_steps()
        self.position.start_validation()
        shares_buffers = trainer.world_size > 1 and getattr(trainer.strategy.model, "broadcast_buffers", True)
        if shares_buffers and self.position.place is not None and trainer.state.fn == "fit":
            take_from_first_process(pl_module.buffers())  # Inside an accumulated update, they have drifted apart.

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Batch, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._start_batch("val", batch, batch_idx, dataloader_idx)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_epoch("val", trainer.val_dataloaders)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.position.end_validation()

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._ask_for_steps()

    def on_test_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Batch, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._start_batch("test", batch, batch_idx, dataloader_idx)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_epoch("test", trainer.test_dataloaders)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._ask_for_steps()

    def on_predict_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Batch, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._start_batch("predict", batch, batch_idx, dataloader_idx)

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        gather_predictions(trainer)

    def _clear(self) -> None:
        """Drop what belongs to one call of the Trainer. The position stays, for a checkpoint after the fit."""
        self.weigher = BatchWeigher(self.module, self.trainer)
        self.next_epoch.end()
        self.next_epoch.misses = 0
        self.scores.clear()
        self.position.has_failed = False
        self.padding = self.batch_idx = None
        self._started_stages.clear()
        self._ask_for_batches()
        self.module._forget_targets()

    def _ask_for_steps(self) -> None:
        reloads = self.trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
        for loader in map(planned, running_loaders(self.trainer)):
            if loader is not None:
                loader.yields_steps, loader.is_counted = True, not reloads
                self._loaders.add(loader)

    def _ask_for_batches(self) -> None:
        while self._loaders:
            loader = self._loaders.pop()
            loader.yields_steps = loader.is_counted = False

    def _end_epoch(self, stage: str, loaders: Any) -> None:
        self.padding = None
        self.next_epoch.check_data()
        self.scores.end_epoch(stage, loaders)

    def _start_batch(self, stage: str, batch: Batch, batch_idx: int, dataloader_idx: int) -> None:
        self.padding = batch.padding() if isinstance(batch, MicroBatches) else padding_of(batch)
        self.dataloader_idx = dataloader_idx
        if batch_idx == 0:
            require_sound_pass(self.trainer, dataloader_idx)
        if stage not in self._started_stages:
            self._started_stages.add(stage)
            name = "train_dataloader" if stage == "train" else f"{stage}_dataloaders"
            require_one_plan(self.trainer, getattr(self.trainer, name))
            self.module._targets()  # Built here, as a traced step would keep them to itself.
