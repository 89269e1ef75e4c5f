"""Completing a command from the config that its checkpoint holds, and checking the two against each other."""

import argparse
import os
import pickle
import zipfile
from pathlib import Path
from typing import Any, Dict, List, NamedTuple, Optional, Sequence

import yaml
from lightning.pytorch import LightningModule, Trainer

from padlight.checkpoints import entry_of, read_checkpoint
from padlight.configs.conflicts import require_same_model
from padlight.configs.trust import names_a_dataset, require_trusted

EVALUATIONS = ("validate", "test", "predict", "export")
OWN_CONFIG = "If you trust the run, pass its config.yaml with --config."


def names_a_file(path: str) -> bool:
    """Whether a ``--ckpt_path`` names a file, rather than being a word such as ``best`` that Lightning resolves."""
    return path not in ("", "null", "best", "last", "hpc") and path.partition(":")[0] != "registry"


def open_checkpoint(path: str, weights_only: Optional[bool] = None, option: str = "--ckpt_path") -> Dict[str, Any]:
    if "://" not in path and not zipfile.is_zipfile(os.path.expanduser(path)):
        problem = "is not a checkpoint" if os.path.exists(path) else "does not exist"
        raise ValueError(f"{option} {path} {problem}. Pass a .ckpt file that a fit has written.")
    try:
        checkpoint = read_checkpoint(path, weights_only=weights_only is not False)
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{option} {path} holds more than tensors and plain values, so loading it could run code. If you trust "
            "it, pass --weights_only false."
        ) from error
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise ValueError(f"{option} {path} is not a checkpoint. Pass a .ckpt file that a fit has written.")
    return checkpoint


def take_weights(model: LightningModule, trainer: Trainer, checkpoint: Dict[str, Any]) -> None:
    """Load the weights as the Trainer would, but none of the state of their fit."""
    model.configure_model()
    trainer.precision_plugin.convert_module(model)
    model.on_load_checkpoint(checkpoint)
    model.load_state_dict(checkpoint["state_dict"])


class Stored(NamedTuple):
    """What the checkpoint on a command line adds to it.

    Attributes:
        sections: The parts of its config that the command leaves out.
        model_first: Whether its fit built the model before the data. Data that is drawn depends on that.
        ckpt_path: The one given as an option. It wins over that of any config, wherever it stands.
        hint: What to say if the command then lacks its model.
    """

    sections: Dict[str, Any]
    model_first: bool = False
    ckpt_path: Optional[str] = None
    hint: str = ""


def read_stored(args: Sequence[str]) -> Stored:
    """Find a command's checkpoint, and take from its config what the command leaves out.

    The real parser cannot do that: it needs the model's config first, and would import classes before they are checked.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-c", "--config", action="append", default=[])
    for name in ("ckpt_path", "weights_only", "model", "data"):
        parser.add_argument(f"--{name}", f"--{name}.class_path", nargs="?")
    given, _ = parser.parse_known_args(args)
    configs = [_read_config(path) for path in given.config]
    config = {key: value for each in configs for key, value in each.items()}
    is_evaluation = bool(args) and args[0] in EVALUATIONS
    if is_evaluation and not given.ckpt_path and any(map(_is_of_a_resumed_fit, configs)):
        raise ValueError(
            "The config's ckpt_path is what its fit resumed from, not what it trained. Pass the checkpoint that the "
            "fit printed at its end, with --ckpt_path."
        )
    path = str(given.ckpt_path or config.get("ckpt_path") or "")
    hint = f"{path} supplies no config here. Pass the one that its fit was given, with --config."
    hint = hint if path and not configs else ""
    if not names_a_file(path) or args[0] == "inspect":
        return Stored({}, False, given.ckpt_path, hint)
    weights_only = str(given.weights_only or config.get("weights_only")).lower() != "false"
    stored = entry_of(open_checkpoint(path, weights_only)).get("config", {})
    missing = [key for key in ("model", "data") if is_evaluation and not getattr(given, key) and key not in config]
    sections = {key: stored[key] for key in missing if key in stored}
    for key, section in sections.items():
        require_trusted(key, section, OWN_CONFIG)
    if sections and type(stored.get("seed_everything")) is int:
        sections["seed_everything"] = stored["seed_everything"]
    if sections and stored.get("precision") in (64, "64", "64-true"):
        sections["trainer"] = {"precision": "64-true"}
    return Stored(sections, bool(stored.get("model_first")), given.ckpt_path, "" if sections else hint)


def require_its_model(checkpoint: Dict[str, Any], model: Dict[str, Any]) -> None:
    """Refuse a ``model`` config that differs from the checkpoint's, or else from the hyperparameters saved there."""
    stored = entry_of(checkpoint).get("config", {}).get("model")
    hyperparameters = dict(checkpoint.get("hyper_parameters") or {})
    if stored is None and "_instantiator" in hyperparameters:
        stored = {"class_path": hyperparameters.get("_class_path", model["class_path"]), "init_args": hyperparameters}
    if stored is not None:
        require_same_model(stored, model)


def dataset_roots(config: object) -> List[Optional[str]]:
    """The ``root`` of each PyG dataset in a config, which is None for one that has no files."""
    if not isinstance(config, dict):
        return [root for part in config for root in dataset_roots(part)] if isinstance(config, list) else []
    arguments = {**config.get("init_args", {}), **config.get("dict_kwargs", {})} if names_a_dataset(config) else None
    return [*([] if arguments is None else [arguments.get("root")]), *dataset_roots(list(config.values()))]


def _read_config(path: str) -> Dict[str, Any]:
    """Return the sections of a ``--config``, which is a file or YAML text. The parser reports most mistakes."""
    try:
        config = yaml.safe_load(Path(path).read_text("utf-8-sig") if os.path.isfile(path) else path)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise argparse.ArgumentError(
            None, f"{path} is not UTF-8 text, from line {line} on. Save it as UTF-8."
        ) from None
    except yaml.YAMLError:
        config = None
    if not isinstance(config, dict):
        return {"model": None, "data": None}
    return {str(key).partition(".")[0]: value for key, value in config.items()}


def _is_of_a_resumed_fit(config: Dict[str, Any]) -> bool:
    """Whether a resumed fit saved ``config``: it lists every option, but no ``verbose`` or ``output``."""
    is_saved = isinstance(config.get("trainer"), dict) and "barebones" in config["trainer"]
    return is_saved and bool(config.get("ckpt_path")) and not config.keys() & {"verbose", "output"}
