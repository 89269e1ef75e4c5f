"""Every use of a private interface of Lightning, and every difference between its supported versions."""

import functools
import itertools
import operator
import pickle
import sys
import traceback
from contextlib import nullcontext
from types import FrameType
from typing import Any, Callable, ContextManager, Dict, Iterator, List, Optional, Sequence, Tuple

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loops.optimization.automatic import ClosureResult
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from lightning.pytorch.trainer.connectors.data_connector import _parse_num_batches
from lightning.pytorch.utilities import move_data_to_device
from lightning.pytorch.utilities.data import sized_len
from lightning.pytorch.utilities.rank_zero import rank_zero_module
from lightning_utilities.core.imports import compare_version
from torch import Tensor

from padlight.batching.padding.metadata import padding_of
from padlight.compat import patches
from padlight.training.modules.predictions import batch_indices
from padlight.training.packages import as_for
from padlight.utils.patching import replaced

_REFUSES_LOADER_INDEX = compare_version("lightning", operator.lt, "2.6")
_LOG_OPTIONS = (
    "name",
    "prog_bar",
    "logger",
    "on_step",
    "on_epoch",
    "enable_graph",
    "add_dataloader_idx",
    "metric_attribute",
)


def set_default_strategy(trainer_class: type, accelerator_class: type, strategy_name: str) -> None:
    """Make ``strategy_name`` the strategy that ``"auto"`` picks for an accelerator, until the process ends."""

    def choosing(stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def choose_strategy(connector: _AcceleratorConnector) -> Any:
            return strategy_name if isinstance(connector.accelerator, accelerator_class) else stock(connector)

        return choose_strategy

    patches.DEFAULT_STRATEGY.for_good(as_for(trainer_class, _AcceleratorConnector), "_choose_strategy", choosing)


def import_pytorch_lightning() -> Any:
    """Import ``pytorch_lightning``, and undo its redirection of ``lightning``'s messages past users' filters."""
    kept = {name: getattr(rank_zero_module, name) for name in ("log", "rank_zero_deprecation_category")}
    import pytorch_lightning

    vars(rank_zero_module).update(kept)
    return pytorch_lightning


def attached_trainer(module: LightningModule) -> Optional[Trainer]:
    """Return the module's Trainer, or None where the public property would raise."""
    return module._trainer


def evaluate_under_no_grad(trainer: Trainer) -> None:
    """Switch a Trainer to ``inference_mode=False``, which has no public setter."""
    for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        loop.inference_mode = False


class _Unsearchable(str):
    def __contains__(self, part: object) -> bool:
        return False


def loggable(name: str) -> str:
    """Return ``name`` in a form that ``log`` accepts. Lightning 2.3 refuses one that has its loader's index."""
    return _Unsearchable(name) if "/dataloader_idx_" in name and _REFUSES_LOADER_INDEX else name


def leaving_tally_in_place(module: LightningModule, name: str, value: object) -> ContextManager[None]:
    """For a call of ``log``. Lightning 2.6 searches its tally for tensors to move, which is most of the cost."""
    tallies = None if module._trainer is None else module._trainer._results
    tally = None if tallies is None else tallies.get(f"{module._current_fx_name}.{name}")
    if isinstance(value, Tensor) and tally is not None and tally.is_tensor and tally.value.device == value.device:
        return replaced(tally, "to", lambda _: tally)
    return nullcontext()


def frames_in_loop() -> Iterator[FrameType]:
    """Return the calls that are open inside a Trainer's running loop, which all go on when this one returns."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return itertools.takewhile(lambda frame: frame.f_code.co_name != "_run_stage", frames)


def detects_anomalies(trainer: Trainer) -> bool:
    return trainer._detect_anomaly


def skips_backward(trainer: Trainer) -> bool:
    """Return whether this epoch makes no updates, as the last of ``StochasticWeightAveraging`` does."""
    return trainer.fit_loop._skip_backward


class _UncopiedResult(ClosureResult):
    def _clone_loss(self) -> None:
        self.loss = self.closure_loss

    @classmethod
    def from_training_step_output(cls, training_step_output: Any, normalize: int = 1) -> ClosureResult:
        extra = dict(training_step_output) if type(training_step_output) is dict else {"loss": training_step_output}
        loss = extra.pop("loss", None)
        if normalize == 1 and isinstance(loss, Tensor):
            return cls(loss, extra=extra)
        return ClosureResult.from_training_step_output(training_step_output, normalize)


def take_loss_as_it_is(trainer: Trainer, is_wanted: bool) -> None:
    """Stop Lightning from dividing each loss by 1 and copying it, which takes two launches on a GPU."""
    loop: Any = trainer.fit_loop.epoch_loop.automatic_optimization
    loop.output_result_cls = _UncopiedResult if is_wanted else as_for(trainer, ClosureResult)


def subcommand_parser(cli: Any, name: str) -> Any:
    return cli._subcommand_parsers[name]


def configure_launcher(strategy: Strategy) -> None:
    strategy._configure_launcher()


def handle_sigterm(trainer: Trainer, note: Callable[[int, object], None], is_agreed: Callable[[], bool]) -> None:
    """Have a fit ``note`` the signal, and act on it after the first step before which it ``is_agreed``."""
    loop, connector = trainer.fit_loop.epoch_loop, trainer._signal_connector

    def ask() -> None:
        connector.received_sigterm = is_agreed() or connector.received_sigterm

    if hasattr(loop, "_broadcast_sigterm_tensor"):  # Lightning 2.3 sends no message.
        vars(loop)["_broadcast_sigterm_tensor"], vars(connector)["_sigterm_notifier_fn"] = ask, note


def synchronises_batch_norm(trainer: Trainer) -> bool:
    return getattr(trainer.strategy, "_layer_sync", None) is not None


class ReceivingBatches:
    """Lightning hands each batch to this method before any hook, of the datamodule or the module, gets it."""

    def _on_before_batch_transfer(self, batch: Any, dataloader_idx: int = 0) -> Any:
        return super()._on_before_batch_transfer(self._receive(batch), dataloader_idx)  # type: ignore[misc,attr-defined]


def before_transfer(module: LightningModule, batch: Any) -> Any:
    """Call ``on_before_batch_transfer`` of the datamodule, or else of the module."""
    return module._on_before_batch_transfer(batch)


def tell_writers_the_indices(trainer: Trainer) -> None:
    """Lightning gets a ``BasePredictionWriter``'s indices from a batch sampler. A padded batch has its own."""
    vars(trainer.predict_loop)["_predict_step"] = functools.partial(_predict_step, trainer.predict_loop)


def _predict_step(loop: Any, batch: Any, batch_idx: int, *args: Any) -> None:
    is_ours = getattr(padding_of(batch), "ids", None) is not None
    with (
        replaced(loop, "_get_batch_indices", lambda _: {batch_idx: batch_indices(batch)}) if is_ours else nullcontext()
    ):
        type(loop)._predict_step(loop, batch, batch_idx, *args)


def running_loaders(trainer: Trainer) -> List[Any]:
    loop: Any = trainer._active_loop
    return list(loop._combined_loader.flattened)


def counted_and_due(trainer: Trainer, number: int) -> Tuple[float, float]:
    """Return how many batches Lightning takes from loader ``number``: as counted at loading, and as it would be now."""
    loop: Any = trainer._active_loop
    stage: Any = trainer.state.stage
    counted = loop._combined_loader.limits if trainer.training else loop.max_batches
    length = sized_len(running_loaders(trainer)[number])
    limit = getattr(trainer, f"limit_{stage.dataloader_prefix}_batches")
    return counted[number], _parse_num_batches(stage, float("inf") if length is None else length, limit)


def epoch_logs(trainer: Trainer) -> List[Dict[str, Any]]:
    """What ``self.log`` has gathered from the training epoch's batches, as plain values and tensors."""
    found = []
    for result in trainer.fit_loop.epoch_loop._results.values():
        meta: Any = result.meta
        if meta.on_epoch and "epoch" not in meta.fx and not result.has_reset:
            options = {name: getattr(meta, name) for name in _LOG_OPTIONS}
            options.update(sync_dist=meta.sync.should, rank_zero_only=meta.sync.rank_zero_only)
            state = result.metric_state if result.is_tensor else None
            found.append({"fx": meta.fx, "options": {**options, "reduce_fx": meta.reduce_fx.__name__}, "state": state})
    return found


def load_epoch_logs(trainer: Trainer, logs: List[Dict[str, Any]]) -> None:
    module, results = trainer.lightning_module, trainer.fit_loop.epoch_loop._results
    for log in logs:
        options, state = log["options"], log["state"]
        value: Any = module.get_submodule(options["metric_attribute"]) if state is None else state["value"]
        with replaced(module, "_current_fx_name", log["fx"]):
            as_for(module, LightningModule).log(module, value=value, batch_size=1, **options)
        vars(results[f"{log['fx']}.{options['name']}"]).update(state or {})


def finished_batches(trainer: Trainer) -> int:
    """Return how many training batches the whole fit has processed."""
    counters: Any = trainer.fit_loop.epoch_loop.batch_progress.total
    return counters.processed


# Lightning's own way back into an epoch skips a validation, a plateau step or an epoch's end, or repeats a batch,
# depending on its version and on the hook that saved. The functions below start the epoch afresh and skip ahead.


def rewind_to_epoch(checkpoint: Dict[str, Any], epoch: int) -> None:
    for counters in checkpoint["loops"]["fit_loop"]["epoch_progress"].values():
        counters.update(dict.fromkeys(counters, epoch))


def on_entering_epoch(trainer: Trainer, enter: Callable[[], None]) -> None:
    """Have the next epoch start as in a fit that was not resumed, and call ``enter`` before its first batch."""
    fit: Any = trainer.fit_loop
    loop, counters = fit.epoch_loop, fit.epoch_progress
    # `fit.reset()` has moved some of them on.
    for tracker in (counters.total, counters.current):
        tracker.ready = tracker.started = tracker.processed = tracker.completed = counters.total.started
    for each in (fit, loop, loop.val_loop):
        each._restarting = each._loaded_from_state_dict = False
        if hasattr(each, "reset_restart_stage"):  # Lightning 2.3 lacks it.
            each.reset_restart_stage()

    def on_run_start(fetcher: object) -> None:
        del loop.on_run_start
        with replaced(loop, "_restarting", True):  # So that it leaves the loader alone.
            loop.on_run_start(fetcher)
        enter()

    loop.on_run_start = on_run_start


def restart_loader(trainer: Trainer, total: int, batches: int, is_last: bool) -> None:
    """Read the loader anew, and count ``batches`` of this epoch and ``total`` of the fit as done."""
    fetcher: Any = trainer.fit_loop._data_fetcher
    progress: Any = trainer.fit_loop.epoch_loop.batch_progress
    for tracker, count in ((progress.total, total), (progress.current, batches)):
        tracker.ready = tracker.started = tracker.processed = tracker.completed = count
    progress.is_last_batch = is_last
    iter(fetcher)
    fetcher.fetched += batches


def finish_batch(trainer: Trainer, validate: bool) -> None:
    """What follows ``on_train_batch_end``: validation if it is due, then plateau schedulers that go by step."""
    loop: Any = trainer.fit_loop.epoch_loop
    with nullcontext() if validate else replaced(loop, "_should_check_val_fx", lambda fetcher: False):
        loop.on_advance_end(trainer.fit_loop._data_fetcher)


def step_plateau_schedulers(trainer: Trainer, epoch: int) -> None:
    """Step the plateau schedulers for ``epoch``, which Lightning does only after it has saved its checkpoint."""
    counters = trainer.fit_loop.epoch_progress.current
    with replaced(counters, "processed", epoch), replaced(counters, "completed", epoch):
        trainer.fit_loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)


class IgnoringStoredHyperparameters:
    """Keeps a ``LightningCLI`` from importing and building the classes that a checkpoint's hyperparameters name."""

    def _parse_ckpt_path(self) -> None:
        """Leave the checkpoint's hyperparameters unread. The command compares them with its own config instead."""


def return_from_spawned_processes(trainer_class: type, names: Sequence[str]) -> None:
    """Have the module in the main process get these attributes from the first process that it launched."""

    def sending(stock: Callable[..., Dict[str, Any]]) -> Callable[..., Dict[str, Any]]:
        @functools.wraps(stock)
        def get_extra_results(launcher: _MultiProcessingLauncher, trainer: Trainer) -> Dict[str, Any]:
            own = {name: value for name, value in vars(trainer.lightning_module).items() if name in names}
            # As bytes, since a tensor in a queue needs its process to stay alive.
            return {**stock(launcher, trainer), "padlight": pickle.dumps(move_data_to_device(own, "cpu"))}

        return get_extra_results

    def receiving(stock: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(stock)
        def update_results(launcher: _MultiProcessingLauncher, trainer: Trainer, extra: Dict[str, Any]) -> None:
            stock(launcher, trainer, extra)
            vars(trainer.lightning_module).update(pickle.loads(extra["padlight"]))

        return update_results

    launcher_class = as_for(trainer_class, _MultiProcessingLauncher)
    patches.SPAWNED_RESULTS.for_good(launcher_class, "get_extra_results", sending)
    patches.SPAWNED_RESULTS.for_good(launcher_class, "update_main_process_results", receiving)
