"""The mixin's work around its steps. It is a callback, so that a module may override any hook."""

import functools
from typing import Any, Callable, Dict, List, Mapping, Optional, Set, Tuple

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor

from padlight.batching.groups import MicroBatches, planned
from padlight.batching.notes import Padding, padding_of
from padlight.checkpoints import add_to_entry
from padlight.masking.losses import mean_of
from padlight.masking.target import Score, Target
from padlight.runtimes.ipu.optimizers import has_device_state, refuse_lost_state
from padlight.tracing.comparison import check_mode
from padlight.training.accelerator import IPUAccelerator
from padlight.training.bookmark import Bookmark
from padlight.training.lightning_private import loggable, skips_backward, tell_writers_the_indices
from padlight.training.processes import take_from_first_process
from padlight.training.refusals import refuse_optimizers, refuse_settings, refuse_unfrozen, unsynchronised_parameters
from padlight.training.scoreboard import Scoreboard, scalars
from padlight.training.sharing import (
    allow_for_empty_processes,
    gather_predictions,
    ranks_of,
    require_one_plan,
    require_sound_pass,
)
from padlight.training.weighing import Weigher

STEPS = {"train": "training_step", "val": "validation_step", "test": "test_step", "predict": "predict_step"}
_TRAIN = "train", 0


class Supervisor(Callback):
    """Has the batches of an update weighed, logs epoch values, and keeps the fit's place."""

    def __init__(self, module_class: type) -> None:
        self.module_class = module_class
        self.bookmark = Bookmark()
        self.unfinished: Optional[Dict[str, Any]] = None  # The scores of a training epoch that was cut short.
        self._reset(None, None)

    def _reset(self, module: Any, trainer: Any) -> None:
        self.module, self.trainer = module, trainer
        self.padding: Optional[Padding] = None  # Of the batch in progress.
        self.loader = 0
        self.boards: Dict[Tuple[str, int], Scoreboard] = {}
        self.started: Set[str] = set()
        self.weigher = Weigher(module, trainer, self._training_step)
        self.unsynchronised: Dict[str, Any] = {}
        self.stepping: Optional[int] = None  # The index of the training batch in progress.
        # Scores count once their step is over, as one that fails is repeated.
        self.of_the_step: List[Callable[[], None]] = []
        self.unmatched: List[Mapping[str, Score]] = []
        self.may_resume = False
        self.failure: Optional[type] = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._reset(pl_module if isinstance(pl_module, self.module_class) else None, trainer)
        if trainer.state.fn == "fit":
            self.bookmark, self.unfinished, self.may_resume = Bookmark(), None, self.module is not None
        if self.module is not None:
            check_mode(self.module)
            allow_for_empty_processes(self.module)
            refuse_settings(trainer, self.module)
            tell_writers_the_indices(trainer)
            self.module._forget_targets()
            if trainer.state.fn == "fit":
                self.module._trained_split = None

    def join_late(self, trainer: Any, module: Any, batch: Any) -> None:
        """The Tuner makes its trial steps with callbacks of its own, and puts the others back afterwards."""
        trainer.callbacks.append(self)
        self._reset(module, trainer)
        if trainer.training:
            self.on_train_batch_start(trainer, module, batch, trainer.fit_loop.epoch_loop.batch_idx)
        else:  # In Lightning 2.3, a trial starts with a validation.
            self.on_validation_batch_start(trainer, module, batch, 0)

    def teardown(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if self.module is not None:
            self.module._forget_targets()
        self._reset(None, None)

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.may_resume = False  # The Tuner loads checkpoints too.
        self.unsynchronised = unsynchronised_parameters(trainer)
        if self.module is not None:
            refuse_optimizers(trainer)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: Dict[str, Any]) -> None:
        if self.failure is not None and self.bookmark.original is not None:
            # The fit never got back to its place, and may be about to overwrite the file that it came from.
            checkpoint.update(self.bookmark.original)
            return
        alone = trainer.world_size > 1 and self.failure is not None and not trainer.received_sigterm
        state = self.bookmark.state(trainer, self.weigher.state(), alone)
        if state is not None:
            scores = self.boards[_TRAIN].state() if _TRAIN in self.boards and not alone else self.unfinished
            add_to_entry(checkpoint, **state, scores=scores)
            self.bookmark.undo_step(checkpoint, alone)

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self.failure = type(exception)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: Dict[str, Any]) -> None:
        resumes_off_the_ipu = trainer.state.fn == "fit" and not isinstance(trainer.accelerator, IPUAccelerator)
        if resumes_off_the_ipu and any(map(has_device_state, checkpoint.get("optimizer_states", ()))):
            refuse_lost_state("PopTorch", "torch")
        if self.may_resume:
            self.bookmark.load(checkpoint)

    def record(self, stage: str, targets: Mapping[str, Target], scores: Mapping[str, Score]) -> None:
        board = self._board(stage, self.loader, targets)
        if self.stepping is None:
            board.add(scores)
        else:
            self.of_the_step.append(functools.partial(board.add, scores))
            self.unmatched.append(scores)

    def record_loss(self, targets: Mapping[str, Target], loss: Tensor, batch: Any) -> None:
        """Of a training step whose ``training_loss`` is the user's, which may have scored the targets any number of times."""
        scored, self.unmatched = self.unmatched, []
        terms = [
            targets[name].weight * mean_of(s.total, s.divisor).detach() for each in scored for name, s in each.items()
        ]
        padding = padding_of(batch)
        samples = getattr(batch, "num_graphs", 1) if padding is None else padding.samples
        extra = loss - sum(terms) / max(len(scored), 1)
        self.of_the_step.append(functools.partial(self._board(*_TRAIN, targets).add_extra, extra, samples))

    def factors(self, batch: Any) -> Optional[List[float]]:
        """The weight of the training batch in progress, as from ``Weigher``."""
        if self.stepping is None or skips_backward(self.trainer):
            return None
        refuse_unfrozen(self.unsynchronised)
        return self.weigher.factors(batch, self.stepping)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.boards.clear()
        resumed = self.bookmark.resume(trainer)
        if resumed is not None:
            self.weigher.load(resumed["weights"])
        if resumed is not None and resumed["scores"] is not None:
            self._board(*_TRAIN, self.module._targets()).load(resumed["scores"], pl_module.device)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        loader = planned(trainer.train_dataloader)
        if loader is not None:
            loader.repeats = bool(trainer.overfit_batches)
        if self.module is not None:
            self.bookmark.start_epoch(trainer)

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self.module is not None:
            self.bookmark.start_batch(trainer, batch_idx)
            self._start_batch("train", batch, batch_idx, 0)
            self.stepping = batch_idx

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._start_batch("val", batch, batch_idx, dataloader_idx)

    def on_test_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._start_batch("test", batch, batch_idx, dataloader_idx)

    def on_predict_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._start_batch("predict", batch, batch_idx, dataloader_idx)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        for count in self.of_the_step:
            count()
        self.stepping, self.of_the_step, self.unmatched = None, [], []
        self.weigher.finish(batch_idx)
        self.bookmark.end_batch(trainer, batch_idx)
        # One `log` costs as much as the rest of Lightning's step, so it is made only when the logger will write.
        every = trainer.log_every_n_steps
        if _TRAIN in self.boards and every and trainer.global_step % every == 0 and outputs and "loss" in outputs:
            loss = outputs["loss"] * trainer.accumulate_grad_batches  # Lightning has divided it.
            pl_module.log("train_loss_step", loss, on_step=True, on_epoch=False, prog_bar=True)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        is_cut = self.bookmark.end_epoch(trainer)
        self.unfinished = self.boards[_TRAIN].state() if is_cut and _TRAIN in self.boards else None
        self._end_epoch("train", None)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._end_epoch("val", trainer.val_dataloaders)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._end_epoch("test", trainer.test_dataloaders)

    def on_validation_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.bookmark.start_validation(trainer)
        shares_buffers = trainer.world_size > 1 and getattr(trainer.strategy.model, "broadcast_buffers", True)
        if shares_buffers and self.bookmark.place is not None and trainer.state.fn == "fit":
            take_from_first_process(pl_module.buffers())  # Inside an accumulated update, they have drifted apart.

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        self.bookmark.end_validation()

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self.bookmark.end_fit(trainer)

    def on_predict_end(self, trainer: Trainer, pl_module: Any) -> None:
        gather_predictions(trainer)

    def _board(self, stage: str, loader: int, targets: Mapping[str, Target]) -> Scoreboard:
        if (stage, loader) not in self.boards:
            self.boards[stage, loader] = Scoreboard(targets, ranks_of(self.trainer))
        return self.boards[stage, loader]

    def _start_batch(self, stage: str, batch: Any, batch_idx: int, loader: int) -> None:
        if self.module is None:
            return
        is_call = isinstance(batch, MicroBatches)
        self.padding, self.loader = batch.padding() if is_call else padding_of(batch), loader
        if batch_idx == 0:
            require_sound_pass(self.trainer, loader)
        if stage not in self.started:
            self.started.add(stage)
            name = "train_dataloader" if stage == "train" else f"{stage}_dataloaders"
            require_one_plan(self.trainer, getattr(self.trainer, name))
            self.module._targets()  # Built here, as a traced step would keep them to itself.

    def _training_step(self, batch: Any, batch_idx: Any) -> Any:
        method = self.module.training_step
        return method(batch, *[batch_idx] * is_param_in_hook_signature(method, "batch_idx", min_args=2))

    def _end_epoch(self, stage: str, loaders: Any) -> None:
        self.padding = None
        device = self.trainer.strategy.root_device if self.trainer.world_size > 1 else "cpu"  # NCCL takes no other.
        several = isinstance(loaders, (list, tuple, dict)) and len(loaders) > 1
        for key in [key for key in self.boards if key[0] == stage]:
            suffix = f"/dataloader_idx_{key[1]}" if several or key[1] else ""
            for name, value in self.boards.pop(key).results(stage).items():
                self.module.metric_results[name + suffix] = value
                for label, scalar in scalars(name, value):
                    # All processes have the same value, but Lightning warns unless it has reduced one itself.
                    options = {"sync_dist": self.trainer.world_size > 1, "add_dataloader_idx": False}
                    self.module.log(loggable(label + suffix), scalar.to(device), prog_bar=label == name, **options)
