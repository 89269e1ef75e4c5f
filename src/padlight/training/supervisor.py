"""The mixin's work around its steps. It is a callback, so that a module may override any hook."""

import warnings
from typing import Any, Dict, Mapping, Optional, Set, Tuple

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from padlight.batching.gather import Padding, padding_of
from padlight.batching.groups import MicroBatches
from padlight.batching.room import Room
from padlight.masking.layers.registry import needs_probe
from padlight.masking.target import Score, Target
from padlight.runtimes.ipu.optimizers import has_device_state, warn_of_lost_state
from padlight.tracing.check import InexactError, check_step
from padlight.tracing.trace import materialize
from padlight.training.accelerator import IPUAccelerator
from padlight.training.lightning_private import loggable
from padlight.training.scoreboard import Scoreboard, scalars
from padlight.training.switches import Switches

STEPS = {"train": "training_step", "val": "validation_step", "test": "test_step", "predict": "predict_step"}
_CHECK_MODES = ("error", "warn", "off")


class Supervisor(Callback):
    """Refuses settings that would give other numbers, checks each stage's step, and logs epoch values."""

    def __init__(self, module_class: type) -> None:
        self.module_class = module_class
        self._reset(None)

    def _reset(self, module: Any) -> None:
        self.module = module
        self.padding: Optional[Padding] = None  # Of the batch in progress.
        self.loader = 0
        self.boards: Dict[Tuple[str, int], Scoreboard] = {}
        self.checked: Dict[Tuple[str, int], Room] = {}
        self.shown: Dict[Tuple[str, int], Set[str]] = {}  # The node and edge types that the checks have seen.
        self.switches: Dict[Tuple[str, int], Switches] = {}
        self.doubt: Optional[str] = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._reset(pl_module if isinstance(pl_module, self.module_class) else None)
        if self.module is None:
            return
        if self.module.check not in _CHECK_MODES:
            raise ValueError(f"{type(pl_module).__name__}.check is {self.module.check!r}. Use one of {_CHECK_MODES}.")
        self.module._forget_targets()
        # With an IPU, the accelerator is about to name the real cause.
        if trainer.world_size > 1 and not isinstance(trainer.accelerator, IPUAccelerator):
            raise NotImplementedError(
                f"The Trainer has {trainer.world_size} processes, but padlight does not combine losses and metrics "
                "across processes. Pass devices=1."
            )
        if trainer.overfit_batches:
            raise NotImplementedError(
                "overfit_batches cannot turn off the shuffling of a padded loader. Pass shuffle=False to the data, "
                "and limit_train_batches to the Trainer."
            )
        if trainer.state.fn == "fit":
            refuse_accumulation(trainer)

    def teardown(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if self.module is not None:
            self.module._forget_targets()
        self._reset(None)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: Dict[str, Any]) -> None:
        resumes_off_the_ipu = trainer.state.fn == "fit" and not isinstance(trainer.accelerator, IPUAccelerator)
        if resumes_off_the_ipu and any(map(has_device_state, checkpoint.get("optimizer_states", ()))):
            warn_of_lost_state("PopTorch", "torch")

    def record(self, stage: str, targets: Mapping[str, Target], scores: Mapping[str, Score]) -> None:
        if (stage, self.loader) not in self.boards:
            self.boards[stage, self.loader] = Scoreboard(targets)
        self.boards[stage, self.loader].add(scores)

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self.module is not None:
            refuse_accumulation(trainer)  # A callback can turn it on later.
        self._start_batch(trainer, "train", batch, batch_idx, 0)

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._start_batch(trainer, "val", batch, batch_idx, dataloader_idx)

    def on_test_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._start_batch(trainer, "test", batch, batch_idx, dataloader_idx)

    def on_predict_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._start_batch(trainer, "predict", batch, batch_idx, dataloader_idx)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, *args: Any) -> None:
        self._voice_doubt()
        # One `log` costs as much as the rest of Lightning's step, so it is made only when the logger will write.
        every = trainer.log_every_n_steps
        if ("train", 0) in self.boards and every and trainer.global_step % every == 0 and outputs:
            pl_module.log("train_loss_step", outputs["loss"], on_step=True, on_epoch=False, prog_bar=True)

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._voice_doubt()

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._end_epoch("train", None)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._end_epoch("val", trainer.val_dataloaders)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._end_epoch("test", trainer.test_dataloaders)

    def _start_batch(self, trainer: Trainer, stage: str, batch: Any, batch_idx: int, loader: int) -> None:
        if self.module is None:
            return
        is_call = isinstance(batch, MicroBatches)
        self.padding, self.loader = batch.padding() if is_call else padding_of(batch), loader
        shown = self.shown.setdefault((stage, loader), set())
        for member in sorted(batch, key=_room) if is_call else [batch]:
            # A later batch may leave less room for padding than those that were checked, or bring a type they lacked.
            room, types = self.checked.get((stage, loader), len(Room)), _shown_types(member)
            switches = self.switches.get((stage, loader)) if self.module.check != "off" else None
            if _room(member) < room or not types <= shown or (switches and switches.have_moved(trainer)):
                self.checked[stage, loader] = Room(min(_room(member), room))
                shown.update(types)
                self._check(trainer, stage, member, batch_idx, loader)

    def _check(self, trainer: Trainer, stage: str, batch: Any, batch_idx: int, loader: int) -> None:
        self.module._targets()  # Built here, as a traced step may not change the module.
        if self.padding is None:
            return
        method = getattr(self.module, STEPS[stage])
        args = [batch_idx] if is_param_in_hook_signature(method, "batch_idx", min_args=2) else []
        args += [loader] if is_param_in_hook_signature(method, "dataloader_idx", explicit=True) else []

        def step(batch: Any) -> Any:
            return method(batch, *args)

        with trainer.precision_plugin.forward_context():
            materialize(self.module, step, batch)
        if self.module.check == "off" and not needs_probe(self.module):
            return
        if not self.module.automatic_optimization and stage == "train":
            self.doubt = "its training_step runs the optimizers itself"
            return
        switches = self.switches[stage, loader] = Switches(self.module)
        with switches.watching(trainer):
            verdict = check_step(self.module, step, batch, differentiate=stage == "train")
        self.doubt = verdict.unverifiable
        if verdict.wrong and self.module.check == "error":
            raise InexactError(f"{verdict.wrong} To go on regardless, set check = 'warn' on the module.")
        if verdict.wrong and self.module.check == "warn":
            warnings.warn(str(verdict.wrong), stacklevel=2)

    def _voice_doubt(self) -> None:
        """Not before the step has run: if it fails, its own error is the one to read."""
        if self.doubt and self.module.check != "off":
            warnings.warn(
                f"padlight could not check that padding leaves the results of {type(self.module).__name__} "
                f"unchanged: {self.doubt}. Compare with an unpadded run, then set check = 'off' on the module.",
                stacklevel=2,
            )
        self.doubt = None

    def _end_epoch(self, stage: str, loaders: Any) -> None:
        self.padding = None
        several = isinstance(loaders, (list, tuple, dict)) and len(loaders) > 1
        for key in [key for key in self.boards if key[0] == stage]:
            suffix = f"/dataloader_idx_{key[1]}" if several or key[1] else ""
            for name, value in self.boards.pop(key).results(stage).items():
                self.module.metric_results[name + suffix] = value
                for label, scalar in scalars(name, value):
                    self.module.log(loggable(label + suffix), scalar, prog_bar=label == name, add_dataloader_idx=False)


def _room(batch: Any) -> Room:
    padding = padding_of(batch)
    return Room.NONE if padding is None else padding.room


def _shown_types(batch: Any) -> Set[str]:
    padding = padding_of(batch)
    return set() if padding is None else padding.shown_types()


def refuse_accumulation(trainer: Trainer) -> None:
    if trainer.accumulate_grad_batches != 1:
        raise NotImplementedError(
            f"accumulate_grad_batches={trainer.accumulate_grad_batches} would weight each batch alike, however many "
            "labels it holds, and so change the gradient. Leave it at 1 and raise batch_size. Only accelerator='ipu' "
            "accumulates, by a number that is given to the Trainer and stays fixed."
        )
