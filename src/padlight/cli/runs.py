"""The files of a run: its config, and its own copy of each checkpoint, which no later run replaces."""

import itertools
import os
import pickle
import shlex
from pathlib import Path
from typing import Any, Callable, Dict, List, Mapping, Optional, Union

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import SaveConfigCallback
from lightning.pytorch.plugins.io import CheckpointIO

from padlight.checkpoints import Record, add_to_entry, entry_of, read_checkpoint
from padlight.cli.stored import open_checkpoint, require_its_model
from padlight.cli.tables import split_of_rows
from padlight.cli.writing import save_columns
from padlight.configs.trust import UntrustedError, require_trusted


def _unused(name: Callable[[str], str]) -> str:
    """The first of ``name("")``, ``name("-1")`` and so on that does not exist."""
    paths = (name(f"-{number}" if number else "") for number in itertools.count())
    return next(path for path in paths if not get_filesystem(path).exists(path))


def _absolute(path: object) -> str:
    return str(path) if "://" in str(path) else os.path.realpath(str(path))


class SaveConfigBeside(SaveConfigCallback):
    """Saves the config under an unused name: without a logger, the log folder may hold the user's own config.yaml."""

    path: Optional[str] = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not self.already_saved:
            folder, name = trainer.log_dir or ".", Path(self.config_filename)
            self.path = _unused(lambda number: os.path.join(folder, f"{name.stem}{number}{name.suffix}"))
            self.config_filename = os.path.basename(self.path)
        super().setup(trainer, pl_module, stage)


class _KeepingCopies(CheckpointIO):
    """Writes each checkpoint to the run's own ``folder``, as well as to the path that runs may share.

    Attributes:
        copies: The run's own path for each path that was asked for.
        scores: For each of the run's own paths, the validation scores of its weights.
    """

    def __init__(self, stock: CheckpointIO, folder: str, stored: Record, logged: Callable[[], Mapping]) -> None:
        self.stock = stock
        self.logged = logged
        self.scores: Dict[str, Dict[str, float]] = {}
        self.folder = folder
        self.stored = stored
        self.copies: Dict[str, str] = {}

    def save_checkpoint(self, checkpoint: Dict[str, Any], path: Union[str, Path], storage_options: Any = None) -> None:
        path = _absolute(path)
        if path not in self.copies:
            stem, suffix = os.path.splitext(os.path.join(self.folder, os.path.basename(path)))
            is_own = os.path.dirname(path) == self.folder
            self.copies[path] = path if is_own else _unused(lambda number: f"{stem}{number}{suffix}")
            _move_aside_if_only_copy(path)
        add_to_entry(checkpoint, **self.stored, copies=dict(self.copies))
        logged = entry_of(checkpoint).get("logged") or self.logged()
        self.scores[self.copies[path]] = {name: float(logged[name]) for name in logged if name.startswith("val")}
        for each in dict.fromkeys([self.copies[path], path]):
            self.stock.save_checkpoint(checkpoint, each, storage_options)

    def remove_checkpoint(self, path: Union[str, Path]) -> None:
        for each in {_absolute(path), self.copies.pop(_absolute(path), _absolute(path))}:
            self.stock.remove_checkpoint(each)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> Dict[str, Any]:  # type: ignore[override]
        return self.stock.load_checkpoint(*args, **kwargs)

    def teardown(self) -> None:
        self.stock.teardown()


def _move_aside_if_only_copy(path: str) -> None:
    files = get_filesystem(path)
    if not files.exists(path):
        return
    try:
        copy = entry_of(read_checkpoint(path)).get("copies", {}).get(path, path)
    except (pickle.UnpicklingError, RuntimeError, EOFError, IndexError, ValueError):
        copy = path
    if copy == path or not get_filesystem(copy).exists(copy):
        folder, name = os.path.split(path)
        moved = _unused(lambda number: os.path.join(folder, f"earlier{number}-{name}"))
        files.mv(path, moved)
        print(f"Moved the earlier {path} to {moved}")


class RunFiles(Callback):
    """Sees that a fit leaves a checkpoint of its own, and that other stages run the right one.

    Attributes:
        stored: What padlight's entry in each checkpoint gets from the command, such as its ``config``.
        evaluated: The ``--ckpt_path`` of a command that evaluates. If it names a file, that has been checked.
    """

    def __init__(
        self, stored: Record, evaluated: Optional[str], weights_only: Optional[bool], shares_log_dir: bool
    ) -> None:
        self.stored = stored
        self.config = stored["config"]
        self.evaluated = evaluated
        self.weights_only = weights_only
        self.shares_log_dir = shares_log_dir
        self.files: Optional[_KeepingCopies] = None
        self.inherited: Dict[str, str] = {}
        self.logs = "."

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            logs = self.logs = _absolute(trainer.log_dir or ".")
            name = "run" if self.shares_log_dir else "checkpoints"  # Lightning's own default would be shared too.
            folder = _unused(lambda number: os.path.join(logs, name + number))
            self.files = trainer.strategy.checkpoint_io = _KeepingCopies(
                trainer.strategy.checkpoint_io, folder, self.stored, lambda: trainer.callback_metrics
            )

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: Dict[str, Any]) -> None:
        add_to_entry(checkpoint, **self.stored)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: Dict[str, Any]) -> None:
        require_its_model(checkpoint, self.config["model"])
        self.inherited = entry_of(checkpoint).get("copies", {})

    def _keep_inherited(self, trainer: Trainer) -> None:
        """Copy a resumed fit's best checkpoint so far, which it may never beat, and another run may have replaced."""
        for saver in _savers(trainer) if self.files and trainer.is_global_zero else ():
            path = _absolute(saver.best_model_path)
            source = self.inherited.get(path, path)
            is_shared = saver.best_model_path and os.path.dirname(path) == _absolute(saver.dirpath)
            if is_shared and get_filesystem(source).exists(source):
                self.files.save_checkpoint(open_checkpoint(source, self.weights_only), path)  # type: ignore[union-attr]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Only now has a resumed fit settled its split, and been found to have the same data.
        self._keep_inherited(trainer)
        rows = split_of_rows(trainer.datamodule) if self.files and trainer.is_global_zero else None  # type: ignore[attr-defined]
        if rows is not None:
            save_columns(rows, _unused(lambda number: os.path.join(self.logs, f"split{number}.csv")))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for saver in _savers(trainer) if self.files else ():
            if saver.monitor and not saver.best_k_models:
                counts = {"epoch": trainer.current_epoch, "step": trainer.global_step}
                saver.best_model_path = saver.format_checkpoint_name({**trainer.callback_metrics, **counts})  # type: ignore[dict-item]
                trainer.save_checkpoint(saver.best_model_path, saver.save_weights_only)
                trainer.print(f"No epoch ended with a value of {saver.monitor}, so the final model is saved instead.")

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.files and not self.files.copies:  # No epoch was left.
            self._keep_inherited(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.evaluated is None:
            return
        if trainer.ckpt_path is None:
            raise ValueError("There is no last checkpoint, so the weights would be random. Name one with --ckpt_path.")
        if str(trainer.ckpt_path) != self.evaluated:
            require_its_model(open_checkpoint(str(trainer.ckpt_path), self.weights_only), self.config["model"])

    on_test_start = on_predict_start = on_validation_start

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        files, self.files = self.files, None
        if files is None:
            return
        trainer.strategy.checkpoint_io = files.stock
        savers = sorted(_savers(trainer), key=lambda saver: not saver.monitor)
        paths = [_absolute(saver.best_model_path) for saver in savers if saver.best_model_path]
        paths = [files.copies.get(path, self.inherited.get(path, path)) for path in paths] + list(files.copies.values())
        if trainer.is_global_zero and paths and files.scores.get(paths[0]):
            scores = (f"  {name}: {value:.4g}" for name, value in files.scores[paths[0]].items())
            print("Validation scores of the best checkpoint:", *scores, sep="\n")
        if trainer.is_global_zero:
            print(self._next_step(trainer, _shown(paths[0])) if paths else "The fit saved no checkpoint.")

    def _next_step(self, trainer: Any, best: str) -> str:
        command = ["padlight", "test"]
        try:
            for section in ("model", "data"):
                require_trusted(section, self.config[section], "")
        except UntrustedError:
            saved = next((each.path for each in trainer.callbacks if isinstance(each, SaveConfigBeside)), None)
            command += ["--config", _shown(saved or "YOUR_CONFIG")]
        return f"Best checkpoint: {best}\nTest it with: {shlex.join([*command, '--ckpt_path', best])}"


def _savers(trainer: Trainer) -> List[ModelCheckpoint]:
    return [each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint) and each.save_top_k]


def _shown(path: str) -> str:
    return os.path.relpath(path) if path.startswith(os.getcwd() + os.sep) else path
