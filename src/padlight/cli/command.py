"""The subcommands, and what they take."""

import json
import os
import sys
from argparse import SUPPRESS, ArgumentError
from pathlib import Path
from typing import Any, Callable, Dict, List, Optional, Sequence, Set

import yaml
from jsonargparse import Namespace
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI
from torch_geometric.data import Dataset

from padlight.checkpoints import entry_of
from padlight.cli.exporting import add_export_arguments, check_export, export_run
from padlight.cli.inspection import inspect_run
from padlight.cli.messages import fail, raise_what_an_import_raises, short_help, without_harmless_warnings
from padlight.cli.runs import RunFiles, SaveConfigBeside
from padlight.cli.stored import (
    EVALUATIONS,
    OWN_CONFIG,
    dataset_roots,
    names_a_file,
    open_checkpoint,
    read_stored,
    require_its_model,
    take_weights,
)
from padlight.cli.tables import adapt_early, tables_in_config, without_training_file
from padlight.cli.writing import check_fields, check_request, refuse_to_replace, write_beside_input, write_predictions
from padlight.configs.building import building
from padlight.configs.trust import is_trusted
from padlight.datasets import GraphCSV
from padlight.training.lightning_private import IgnoringStoredHyperparameters, subcommand_parser
from padlight.training.modules.predictions import collect
from padlight.training.modules.table_task import TableTask


class _Trainer(Trainer):
    """A Trainer with a method for each added subcommand, from which LightningCLI takes its arguments and help."""

    def inspect(self, ckpt_path: Optional[str] = None, weights_only: Optional[bool] = None) -> None:
        """Report sizes, budget, fill and whether the model will work, without training.

        Args:
            ckpt_path: Not read. It is accepted so that the saved config of a fit can be inspected.
            weights_only: Likewise.
        """

    def export(self, ckpt_path: Optional[str] = None, weights_only: Optional[bool] = None) -> None:
        """Write a checkpoint's model as an ONNX file or a torch.export program.

        Args:
            ckpt_path: A checkpoint that a fit has written.
            weights_only: Pass false to load a checkpoint that holds Python objects, if you trust it.
        """


class PadlightCLI(IgnoringStoredHyperparameters, LightningCLI):
    """A ``LightningCLI`` whose ``model`` and ``data`` default to ``GraphTask`` and ``PaddedDataModule``."""

    def __init__(self, **options: Any) -> None:
        defaults: Dict[str, Any] = {
            "trainer_class": _Trainer,
            "auto_configure_optimizers": False,
            "save_config_callback": SaveConfigBeside,
            "seed_everything_default": 0,  # With a random one, a dataset that is drawn would differ in each command.
        }
        args = sys.argv[1:] if options.get("args") is None else options["args"]
        self.words: List[str] = args if isinstance(args, list) else []
        self.stored = read_stored(self.words)
        with without_harmless_warnings(is_fit=self.words[:1] == ["fit"]):
            super().__init__(**{**defaults, **options})

    @staticmethod
    def subcommands() -> Dict[str, Set[str]]:
        stock = LightningCLI.subcommands()
        return {**stock, "predict": {*stock["predict"], "return_predictions"}, "inspect": set(), "export": set()}

    def init_parser(self, **kwargs: Any) -> LightningArgumentParser:
        return super().init_parser(**{"exit_on_error": False, **kwargs})

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(self.trainer_class, "trainer")
        parser.set_defaults({f"trainer.{k}": v for k, v in self.trainer_defaults.items() if k != "callbacks"})
        # The data is built first, so that what it draws does not depend on the model's size.
        sections = [
            ("data", LightningDataModule, _path_of(self.datamodule_class, "padlight.PaddedDataModule")),
            ("model", LightningModule, _path_of(self.model_class, "padlight.GraphTask")),
        ]
        for key, base, default in sections[::-1] if self.stored.model_first else sections:
            about = f"The arguments of {default}, or a class_path with init_args. List them: --{key}.help {default}"
            parser.add_subclass_arguments(base, key, fail_untyped=False, default={"class_path": default}, help=about)

    def setup_parser(self, add_subcommands: bool, *args: Any, **kwargs: Any) -> None:
        super().setup_parser(add_subcommands, *args, **kwargs)
        if not add_subcommands:
            return
        predict, inspect = subcommand_parser(self, "predict"), subcommand_parser(self, "inspect")
        predict.add_argument("--output", type=str, required=True, help="The file to write: .csv or .pt.")
        about = "What to predict instead of the fit's data: a CSV file of molecules, or a GraphCSV's folder."
        predict.add_argument("--input", type=Optional[str], help=about)
        for name in ("validate", "test"):
            about = "What to score instead of the fit's data: a CSV file of molecules, or a GraphCSV's folder."
            subcommand_parser(self, name).add_argument("--input", type=Optional[str], help=about)
        about = "A checkpoint to fine-tune. Only its weights are taken, so the data may be new."
        subcommand_parser(self, "fit").add_argument("--init_from", type=Optional[str], help=about)
        for parser in (subcommand_parser(self, name) for name in self.subcommands() if name != "fit"):
            parser.add_argument("--init_from", type=Optional[str], help=SUPPRESS)  # A fit's saved config has it.
        about = "Fields of the data to write beside the predictions. By default, each graph's text fields."
        predict.add_argument("--fields", type=Optional[List[str]], help=about)
        inspect.add_argument("--plot", type=Optional[str], help="A picture to draw: .png, .svg or .pdf.")
        add_export_arguments(subcommand_parser(self, "export"))
        for parser in (predict, inspect):
            parser.add_argument("--overwrite", action="store_true", help="Replace a file that exists.")

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        try:
            with short_help():
                if self.stored.ckpt_path or self.stored.sections:
                    self.config = parser.parse_args(self._completed_words())
                else:
                    super().parse_arguments(parser, args)
        except ArgumentError as error:
            if self.stored.hint and "required" in str(error):
                raise ArgumentError(None, f"{error}\n{self.stored.hint}") from error
            raise_what_an_import_raises(error, self.words)
            raise
        subcommand = self.config.get("subcommand")
        self.options = self.config[subcommand] if subcommand else self.config
        for name in _given_as_null(self.words):
            _set_to_none(self.options, name.split("."))
        if subcommand in EVALUATIONS and not self.options.get("ckpt_path"):
            raise ValueError(f"Without --ckpt_path, {subcommand} would run random weights. Pass a fit's checkpoint.")
        if subcommand == "predict":
            check_request(Path(self.options["output"]), self.options["overwrite"])
        if subcommand == "export":
            check_export(self.options)
        if subcommand == "inspect" and self.options["plot"] and not self.options["overwrite"]:
            refuse_to_replace([Path(self.options["plot"])])

    def _completed_words(self) -> List[str]:
        sections, path = self.stored.sections, self.stored.ckpt_path
        config = ["--config", json.dumps(sections)] if sections else []
        return [self.words[0], *config, *self.words[1:], *([f"--ckpt_path={path}"] if path else [])]

    def instantiate_classes(self) -> None:
        parser = subcommand_parser(self, self.subcommand) if self.subcommand else self.parser
        path, weights_only = str(self.options.get("ckpt_path") or ""), self.options.get("weights_only")
        checkpoint = open_checkpoint(path, weights_only) if names_a_file(path) and self.subcommand != "inspect" else {}
        entry, tables = entry_of(checkpoint) if checkpoint else {}, tables_in_config(self.options)
        for table in tables:
            table["version"] = entry.get("table_version") or table["version"]
        plain = yaml.safe_load(parser.dump(self.options, skip_none=False, skip_link_targets=False, format="yaml"))
        config = {key: plain[key] for key in ("seed_everything", "model", "data")}
        config.update(precision=plain["trainer"].get("precision"), model_first=self.stored.model_first)
        stored = {"config": config, **({"table_version": tables[0]["version"]} if tables else {})}
        origin = self.options.get("init_from") if self.subcommand == "fit" and not checkpoint else None
        pretrained = open_checkpoint(origin, weights_only, "--init_from") if origin else {}
        require_its_model(checkpoint or pretrained, config["model"])
        other_files = without_training_file(self.options, self.subcommand, entry)
        with other_files, building(self.parser, self._remedy_if_stored):
            super().instantiate_classes()
        if pretrained:
            take_weights(self.model, self.trainer, pretrained)
        if self.subcommand in ("fit", "inspect"):
            adapt_early(self.model, self.datamodule, self.trainer, anew=bool(pretrained))
        evaluated = path if self.subcommand in EVALUATIONS else None
        files = RunFiles(stored, evaluated, weights_only, _shares_log_dir(plain["trainer"].get("logger")))
        self.trainer.callbacks.append(files)  # type: ignore[attr-defined]

    def _remedy_if_stored(self, kind: type, arguments: Dict[str, Any]) -> Optional[str]:
        if issubclass(kind, Dataset) and arguments.get("root") not in dataset_roots(self.stored.sections.get("data")):
            return None
        is_stored = any(is_trusted(key, kind) for key in self.stored.sections.keys() & {"model", "data"})
        return OWN_CONFIG if is_stored else None

    def predict(self, **kwargs: Any) -> None:
        path, fields = Path(self.options["output"]), self.options["fields"]
        if fields:
            self.datamodule.prepare_data()
            self.datamodule.setup("predict")
            check_fields(self.datamodule.predict_dataloader(), fields)
        batches: Any = self.trainer.predict(**kwargs, return_predictions=True)
        graph = getattr(self.datamodule, "data", None)
        if self.trainer.is_global_zero and self.options["input"]:
            check_request(path, self.options["overwrite"])
            targets = self.model.columns if isinstance(self.model, TableTask) else {}
            write_beside_input(path, collect(batches), graph or self.datamodule.pred_dataset, targets)
            print(f"Wrote {path}")
        elif self.trainer.is_global_zero:
            loader, overwrite = self.trainer.predict_dataloaders, self.options["overwrite"]
            nodes = graph.ids if isinstance(graph, GraphCSV) else ()
            for written in write_predictions(path, collect(batches), loader, fields, overwrite, nodes):
                print(f"Wrote {written}")

    def inspect(self, model: LightningModule, datamodule: LightningDataModule, **unused: object) -> None:
        if not inspect_run(self.trainer, model, datamodule, self.options["plot"]):
            sys.exit(1)

    def export(self, model: LightningModule, datamodule: LightningDataModule, **unused: object) -> None:
        export_run(self.trainer, model, datamodule, self.options)


def _shares_log_dir(logger: object) -> bool:
    """Whether runs with this config of a logger all get the same log folder."""
    first = logger[0] if isinstance(logger, list) and logger else logger
    return first in (False, []) or (isinstance(first, dict) and first.get("init_args", {}).get("version") is not None)


def _path_of(given: Optional[Callable], default: str) -> str:
    return default if given is None else f"{given.__module__}.{given.__qualname__}"


def _given_as_null(words: List[str]) -> List[str]:
    pairs = (word.split("=", 1) if "=" in word else (word, after) for word, after in zip(words, [*words[1:], ""]))
    last = {name[2:]: value for name, value in pairs if name.startswith("--")}
    return [name for name, value in last.items() if value == "null"]


def _set_to_none(config: object, keys: List[str]) -> None:
    """Set the option at ``keys`` to None, where the parser has turned null into text for an argument that takes any."""
    if not isinstance(config, (Namespace, dict)):
        return
    config = config if keys[0] in config else config.get("init_args") or {}
    if keys[1:]:
        _set_to_none(config.get(keys[0]), keys[1:])
    elif config.get(keys[0]) in ("None", "null"):
        config[keys[0]] = None


def main(args: Optional[Sequence[str]] = None) -> None:
    """Train, validate, test, run, inspect or export a PyG model from a YAML config."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # For a class_path into the working folder.
    try:
        about = {"prog": "padlight", "description": main.__doc__}
        PadlightCLI(args=None if args is None else list(args), parser_kwargs=about)
    except Exception as error:
        if os.environ.get("PADLIGHT_TRACEBACK"):
            raise
        fail(error)
