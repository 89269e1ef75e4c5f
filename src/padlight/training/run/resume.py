"""What a checkpoint needs beyond Lightning's own state, for a resumed fit to go on as the unbroken one would."""

import copy
from dataclasses import asdict, dataclass, replace
from typing import Any, List, Optional, Tuple

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from torch import Tensor

from padlight.batching.loading.micro_batches import CallLoader, planned
from padlight.batching.loading.planned_loader import PlannedLoader
from padlight.batching.schema.digest import same_contents, same_digest
from padlight.batching.schema.trees import named_leaves
from padlight.checkpoints import Record, add_to_entry, entry_of
from padlight.datasets.table import tables_of
from padlight.runtimes.ipu.optimizers import has_device_state, refuse_lost_state
from padlight.training import lightning_private as loops
from padlight.training.accelerator import IPUAccelerator
from padlight.training.packages import is_instance
from padlight.training.run import process_state
from padlight.training.run.batch_weights import BatchWeigher
from padlight.training.run.distributed import ranks_of
from padlight.training.run.epoch_metrics import EpochScores

# What Lightning has still to do for the batches that are finished.
NOTHING, VALIDATION, STEP_PLATEAU, EPOCH_PLATEAU = "nothing", "validation", "step plateau", "epoch plateau"
_NEW_FIT = (
    "To fine-tune these weights, pass --init_from to `padlight fit` in place of --ckpt_path, or in Python load them "
    "with load_from_checkpoint and fit without ckpt_path."
)


@dataclass
class Place:
    """How far a fit has come. Its fields are keys of the checkpoint.

    Attributes:
        epoch: The epoch in progress.
        batches: The batches of that epoch that are finished.
        total: The finished batches of the whole fit.
        pending: What Lightning has still to do for the last of them.
        is_last: Whether that was the last batch of the epoch.
        is_mid_step: Whether a step has begun to change the module, and is not over.
        entropy: Seeds the dataset's transforms in this epoch.
        opening: For a stream, a digest of the graphs that this epoch began with.
    """

    epoch: int
    batches: int
    total: int
    pending: str
    is_last: bool = False
    is_mid_step: bool = False
    entropy: Optional[int] = None
    opening: Optional[str] = None


class FitPosition:
    """Follows where a fit is, writes that into checkpoints, and takes a resumed fit back there.

    Attributes:
        place: None before the first epoch.
        loaded: padlight's entry in the checkpoint to resume from, until training starts.
        original: That whole checkpoint, until the fit has returned to its place.
        at_end: This process's state at the end of the fit, for a checkpoint that is saved later.
        tallies: The training epoch's logs and metrics, from before a validation or the epoch's end reset them.
        plateau_steps: How often each ``ReduceLROnPlateau`` had stepped when the pending work fell due.
        before_step: Lightning's state and this process's from before the step, if an exception would save a checkpoint.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.trainer: Any = trainer
        self.may_resume = True  # Until the fit starts. Later, the Tuner loads checkpoints too.
        self.has_failed = False
        self.place: Optional[Place] = None
        self.loaded: Optional[Record] = None
        self.original: Optional[Record] = None
        self.at_end: Optional[Record] = None
        self.tallies: Optional[Record] = None
        self.plateau_steps: List[int] = []
        self.before_step: Optional[Tuple[Record, Record]] = None

    def start_epoch(self) -> None:
        self._move(self.trainer.current_epoch, 0, NOTHING)

    def start_batch(self, batch_idx: int) -> None:
        self._move(self.trainer.current_epoch, batch_idx, NOTHING)
        loader = planned(self.trainer.train_dataloader)
        if self.place is not None and loader is not None and loader.current is not None:
            self.place = replace(self.place, entropy=loader.current.entropy, opening=loader.opening)

    def start_step(self) -> None:
        if self.place is None or self.place.is_mid_step:
            return
        self.before_step = None
        if (
            _saves_on_exception(self.trainer)
            and self.trainer.world_size == 1
            and not isinstance(self.trainer.accelerator, IPUAccelerator)
        ):
            self.before_step = copy.deepcopy(_changed_by_a_step(self.trainer)), copy.deepcopy(self._own(self.place))
        self.place.is_mid_step = True

    def save(self, checkpoint: Record, weigher: BatchWeigher, scores: EpochScores) -> None:
        """Add the position to ``checkpoint``, with the update and the epoch that are in progress."""
        if self.has_failed and self.original is not None:
            # The fit never got back to its place, and may be about to overwrite the file that it came from.
            checkpoint.update(self.original)
            return
        alone = self.trainer.world_size > 1 and self.has_failed and not self.trainer.received_sigterm
        state = self._state(weigher.state(), alone)
        if state is not None:
            add_to_entry(checkpoint, **state, scores=(None if alone else scores.training_state()) or scores.unfinished)
            self._undo_step(checkpoint, alone)
        elif self.place is not None and (self.place.batches or self.place.is_mid_step) and not self.place.is_last:
            loaders = [planned(leaf) for _, leaf in named_leaves(self.trainer.train_dataloader, "")]
            if any(loader is not None for loader in loaders):
                add_to_entry(checkpoint, inside_combined_epoch=True)

    def _undo_step(self, checkpoint: Record, alone: bool) -> None:
        """Make a ``checkpoint`` from inside a step the one from before it, if that has been kept."""
        state = entry_of(checkpoint)
        if state["place"]["is_mid_step"] and self.before_step is not None and not alone:
            stock, own = self.before_step
            checkpoint.update({key: value for key, value in stock.items() if key in checkpoint})
            processes = [{**state["processes"][0], **own}]
            add_to_entry(checkpoint, place={**state["place"], "is_mid_step": False}, processes=processes)

    def end_batch(self, batch_idx: int) -> None:
        if self.place is not None:
            total, is_last = self.place.total + 1, self.trainer.is_last_batch
            self.place = replace(
                self.place, batches=batch_idx + 1, total=total, is_last=is_last, pending=VALIDATION, is_mid_step=False
            )
            self.plateau_steps = _plateau_steps(self.trainer)

    def start_validation(self) -> None:
        if self.place is not None and self.trainer.state.fn == "fit":
            self.tallies = process_state.tallies(self.trainer)

    def end_validation(self) -> None:
        if self.place is not None and self.place.pending == VALIDATION:
            self.place.pending = STEP_PLATEAU

    def end_epoch(self) -> bool:
        """Whether the fit stops in the middle of the epoch, so that a resumed one has to finish it."""
        if self.place is None:
            return False
        is_whole = self.place.is_last or self.place.batches == self.trainer.num_training_batches
        is_cut = not is_whole and (self.trainer.should_stop or self.trainer.global_step == self.trainer.max_steps)
        if is_cut:
            self.place.pending, self.tallies = NOTHING, self.tallies or process_state.tallies(self.trainer)
        else:
            self._move(self.place.epoch + 1, 0, EPOCH_PLATEAU if is_whole else NOTHING)
        return bool(is_cut)

    def end_fit(self) -> None:
        if self.place is not None:
            self.place.pending, self.at_end = NOTHING, self._own(self.place)

    def _state(self, weights: object, alone: bool) -> Optional[Record]:
        """Return the position as plain values and tensors, or None if the fit has none.

        ``weights`` is this process's plan for the update in progress. A process is ``alone`` after an exception,
        when it cannot count on the others to join a collective.
        """
        loader = planned(self.trainer.train_dataloader)
        if self.place is None or loader is None:
            return None
        own = {**(self.at_end or self._own(self.place)), "weights": weights}
        place = replace(self.place, is_mid_step=self.place.is_mid_step or alone)
        if _plateau_steps(self.trainer) != self.plateau_steps:  # No hook follows their step.
            place.pending = NOTHING
        logged = {
            name: value.cpu() for name, value in self.trainer.callback_metrics.items() if isinstance(value, Tensor)
        }
        return {
            "place": asdict(place),
            "data": loader.digest(),
            "contents": loader.contents(),
            "seed": loader.plan_seed(),
            "plan": _plan(self.trainer, loader),
            "logged": logged,
            "processes": [] if alone else ranks_of(self.trainer).gather(own),
        }

    def load(self, checkpoint: Record) -> None:
        is_off_the_ipu = not isinstance(self.trainer.accelerator, IPUAccelerator)
        if is_off_the_ipu and any(map(has_device_state, checkpoint.get("optimizer_states", ()))):
            refuse_lost_state("PopTorch", "torch")
        if not self.may_resume:
            return
        state = entry_of(checkpoint)
        if state.get("inside_combined_epoch"):
            raise ValueError(
                "The checkpoint was taken inside an epoch over several training loaders, whose places are not kept, so "
                f"some graphs would come twice and others not at all. Resume from the end of an epoch. {_NEW_FIT}"
            )
        if "place" in state and state["place"]["is_mid_step"]:
            raise ValueError(
                "The checkpoint was taken inside a step, or by one of several processes, so a fit that went on from it "
                f"would count part of a step twice. Resume from an earlier checkpoint. {_NEW_FIT}"
            )
        if "place" in state:
            self.loaded, self.original = state, {**checkpoint, "loops": copy.deepcopy(checkpoint["loops"])}
            loops.rewind_to_epoch(checkpoint, state["place"]["epoch"])

    def resume(self) -> Optional[Record]:
        """Call at the start of training. Returns this process's part of the state, if the epoch is under way."""
        state, self.loaded, self.place, self.at_end = self.loaded, None, None, None
        if state is None:
            return None
        place, loader = Place(**state["place"]), planned(self.trainer.train_dataloader)
        is_under_way = place.batches > 0
        # Between epochs, a Trainer that reloads its data expects other data.
        if is_under_way or not self.trainer.reload_dataloaders_every_n_epochs:
            self._require_same_run(loader, state)
            assert loader is not None
            loader.random_seed = state["seed"]
        self.trainer.callback_metrics.update(state["logged"])
        if place.pending == EPOCH_PLATEAU:
            loops.step_plateau_schedulers(self.trainer, place.epoch - 1)
        processes = state["processes"]
        own = processes[self.trainer.global_rank] if len(processes) == self.trainer.world_size else None
        if not is_under_way and own is not None:
            process_state.load_generators(self.trainer, own)
        # Lightning's hooks for the start of the epoch run again, which must not make their changes twice.
        restore = process_state.restorer(self.trainer) if is_under_way else None

        def enter() -> None:
            if place.entropy is not None:
                entropy = place.entropy if own is None else own["entropy"]
                self.trainer.train_dataloader.resume(place.epoch, place.batches, entropy)
            loops.restart_loader(self.trainer, place.total, place.batches, place.is_last)
            if loader is not None and place.opening and not place.is_last and loader.opening != place.opening:
                raise ValueError(
                    "The training data has changed since the checkpoint: the stream now begins with other graphs, or "
                    "the sampler draws others, so the rest of its epoch cannot be found. Resume from the end of an "
                    "epoch, or make their order depend on the global random generators only."
                )
            self.original = None
            if own is not None and place.entropy is not None:
                process_state.load_generators(self.trainer, own)
            if restore is not None:
                restore()
                self.place, self.plateau_steps = replace(place), _plateau_steps(self.trainer)
                if own is not None:
                    process_state.load_gradients(self.trainer, own["gradients"])
                    process_state.load_tallies(self.trainer, own["tallies"])
                if place.pending != NOTHING:
                    loops.finish_batch(self.trainer, validate=place.pending == VALIDATION)

        loops.on_entering_epoch(self.trainer, enter)
        return {**own, "scores": state["scores"]} if is_under_way and own is not None else None

    def require_same_data(self) -> None:
        """Refuse other data at the end of a resumed fit that had no epoch left, and so has kept the old weights."""
        state = self.loaded
        if state is not None and not self.trainer.reload_dataloaders_every_n_epochs:
            self._require_same_run(planned(self.trainer.train_dataloader), state)

    def _move(self, epoch: int, batches: int, pending: str) -> None:
        self.place = Place(epoch, batches, loops.finished_batches(self.trainer), pending)
        self.tallies, self.plateau_steps = None, _plateau_steps(self.trainer)

    def _own(self, place: Place) -> Record:
        is_accumulating = place.batches % self.trainer.accumulate_grad_batches and not place.is_last
        return {
            **process_state.generators(self.trainer),
            "entropy": place.entropy,  # Each process draws its own.
            "gradients": process_state.gradients(self.trainer) if is_accumulating else {},
            "tallies": (self.tallies or process_state.tallies(self.trainer)) if place.batches else None,
        }

    def _require_same_run(self, loader: Optional[PlannedLoader], state: Record) -> None:
        if (
            loader is None
            or not same_digest(loader.digest(), state["data"])
            or not same_contents(state["contents"], loader.contents())
        ):
            version, remedy = state.get("table_version"), "Resume with the same data."
            if version and any(table.version != version for table in tables_of(self.trainer.datamodule)):
                remedy = f"Its fit read and split CSV files with version={version}, so give the dataset that argument."
            raise ValueError(
                "The training data has changed since the checkpoint: it has other samples, values, fields or another "
                f"split. {remedy} {_NEW_FIT}"
            )
        plan = _plan(self.trainer, loader)
        changes = [f"{name} from {was} to {plan[name]}" for name, was in state["plan"].items() if was != plan[name]]
        if changes and state["place"]["batches"]:
            raise ValueError(
                f"The checkpoint was taken inside an epoch, whose steps have changed since: {', '.join(changes)}. "
                "Resume with the earlier settings, or from a checkpoint at the end of an epoch."
            )


def _plan(trainer: Trainer, loader: PlannedLoader) -> Record:
    """What decides which samples the batches of an epoch have."""
    served = trainer.train_dataloader
    return {
        "the budget": {str(axis): size for axis, size in loader.budget.sizes.items()},
        "the epoch's batches": trainer.num_training_batches,
        "the processes": trainer.world_size,
        "the micro-batches in a call": served.call_shape.per_call if isinstance(served, CallLoader) else 1,
    }


def _plateau_steps(trainer: Trainer) -> List[int]:
    return [getattr(each.scheduler, "last_epoch", 0) for each in trainer.lr_scheduler_configs if each.reduce_on_plateau]


def _saves_on_exception(trainer: Trainer) -> bool:
    savers = trainer.checkpoint_callbacks
    return any(is_instance(each, OnExceptionCheckpoint) or getattr(each, "save_on_exception", False) for each in savers)


def _changed_by_a_step(trainer: Trainer) -> Record:
    """Return the parts of Lightning's checkpoint that a training step changes, under their keys there."""
    return {
        "global_step": trainer.global_step,
        "state_dict": trainer.strategy.lightning_module_state_dict(),
        "optimizer_states": [trainer.strategy.optimizer_state(optimizer) for optimizer in trainer.optimizers],
        "lr_schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
        "loops": {
            name: getattr(trainer, name).state_dict()
            for name in ("fit_loop", "validate_loop", "test_loop", "predict_loop")
        },
        type(trainer.precision_plugin).__qualname__: trainer.precision_plugin.state_dict(),
    }
