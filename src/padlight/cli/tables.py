"""What the command adds for CSV datasets: other files in the place of the fit's, and the record of each row's split."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Dict, Iterator, List, Optional

import numpy as np
import torch
from jsonargparse import Namespace
from lightning.pytorch import Trainer

from padlight.batching.planning.split_rule import PARTS, SHARES
from padlight.cli.writing import Columns
from padlight.datasets import GraphCSV, MoleculeCSV
from padlight.datasets.graph import files_of
from padlight.datasets.molecules import EXAMPLES
from padlight.datasets.table import DATASET_ARGUMENTS, tables_of
from padlight.training.datamodules.base import PaddedDataBase
from padlight.training.datamodules.links import PaddedLinkDataModule
from padlight.training.modules.graph_task import GraphTask
from padlight.training.modules.table_task import TableTask

_PART_OF = {"validate": "val", "test": "test", "predict": "pred"}
_UNLABELLED = {"targets": None, "classes": None}
_UNSPLIT = {"split": list(SHARES), "split_column": None, "split_group": None, "folds": None, "fold": 0}


@contextmanager
def without_training_file(options: Namespace, subcommand: Optional[str], entry: Dict[str, Any]) -> Iterator[None]:
    """While the data is built, put ``--input``, or for an export some molecules, in the place of the fit's files.

    ``entry`` is padlight's in the checkpoint.
    """
    data = options["data"].get("init_args") or Namespace()
    molecules = next((data[name] for name in DATASET_ARGUMENTS if _is_a(data.get(name), "MoleculeCSV")), None)
    if subcommand == "export" and molecules is not None:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "examples.csv").write_text("\n".join(["smiles", *EXAMPLES]), "utf-8")
            _serve_molecules(data, molecules, os.path.join(folder, "examples.csv"), "pred", _UNLABELLED)
            yield
        return
    path, part = options.get("input"), _PART_OF.get(subcommand or "", "")
    if path and part == "pred" and options["fields"]:
        raise ValueError("--input writes all columns of its file. Leave out --fields.")
    if path and part == "pred" and os.path.realpath(options["output"]) in _files_in(path):
        raise ValueError(f"--output {options['output']} is the input. Name another file.")
    classes = {name: column["classes"] for name, column in entry.get("columns", {}).items()}
    classes = classes or entry.get("split", {}).get("classes")
    if path and part != "pred" and not classes and any(each["classes"] is None for each in tables_in_config(options)):
        raise ValueError(
            "The checkpoint does not hold the classes of its targets, which another file may number otherwise. Give "
            "the dataset those of the fit as classes, with an empty list for a target of numbers."
        )
    labels = _UNLABELLED if part == "pred" else {"targets": list(classes), "classes": classes} if classes else {}
    if path and molecules is not None:
        _serve_molecules(data, molecules, path, part, labels)
    elif path and _is_a(data.get("data"), "GraphCSV") and _is_a(options["data"], "PaddedNodeDataModule"):
        graph = data["data"]["init_args"]
        if graph["structure"] is None and graph["version"] > 1:
            graph["structure"] = entry.get("features") == []
        _set(graph, path=path, features=entry.get("features", graph["features"]), **labels, **_UNSPLIT)
        _set(graph, split=[float(each == part) for each in PARTS] if part in PARTS else list(SHARES))
        _set(data, budget=None, **{f"input_{split}_nodes": None for split in (*PARTS, "pred")})
    elif path:
        raise ValueError(
            "--input needs a model that was trained on a MoleculeCSV, or on the nodes of a GraphCSV, since padlight "
            f"cannot tell how other data was made. Pass a dataset instead, as with --data.{part}_dataset."
        )
    yield


def tables_in_config(options: Namespace) -> List[Namespace]:
    """The arguments of each CSV dataset."""
    data = options["data"].get("init_args") or Namespace()
    given = [data.get(name) for name in (*DATASET_ARGUMENTS, "data")]
    return [each["init_args"] for each in given if _is_a(each, "MoleculeCSV") or _is_a(each, "GraphCSV")]


def _is_a(config: object, name: str) -> bool:
    path = str(config.get("class_path")) if isinstance(config, Namespace) else ""
    return path.startswith("padlight.") and path.endswith(f".{name}")


def _files_in(path: str) -> List[str]:
    files = (Path(path).expanduser(), *files_of(path, "nodes"), *files_of(path, "edges"))
    return [os.path.realpath(file) for file in files]


def _set(config: Namespace, **values: object) -> None:
    for name, value in values.items():
        config[name] = value


def _serve_molecules(data: Namespace, molecules: Namespace, path: str, part: str, labels: Dict[str, Any]) -> None:
    """Make the file at ``path`` the only data. The fit's transform stays, but not its budget, which may be small."""
    _set(molecules["init_args"], path=path, **labels, **({"skip_invalid": True} if part == "pred" else {}))
    datasets = {name: molecules if name == f"{part}_dataset" else None for name in DATASET_ARGUMENTS}
    _set(data, **datasets, budget=None, sampler=None, **_UNSPLIT)


def split_of_rows(datamodule: Any) -> Optional[Columns]:
    """The line, the key and the part of each row of the CSV file that ``datamodule`` has split, if there is one."""
    dataset = getattr(datamodule, "dataset", getattr(datamodule, "data", None))
    if isinstance(dataset, MoleculeCSV):
        sheet, keys = dataset.sheet, {"smiles": dataset.key}
        parts = np.full(len(sheet.cells), "skipped", object)
        parts[dataset.rows] = np.array([*PARTS, "unused"])[datamodule._split.parts].tolist()
    elif isinstance(dataset, GraphCSV) and isinstance(datamodule, PaddedLinkDataModule):
        sheet, keys = dataset.edges, dict(zip(("source", "target"), dataset.ends))
        parts, count = np.full(len(sheet.cells), "train", object), len(dataset.ids)
        for part in datamodule._seeds.keys() & set(PARTS[1:]):
            pairs = datamodule._seeds[part].pairs  # type: ignore[union-attr]
            pairs = pairs if dataset.directed else torch.cat([pairs, pairs.flip(0)], 1)
            parts[np.isin(dataset.pairs[0] * count + dataset.pairs[1], pairs[0] * count + pairs[1])] = part
    elif isinstance(dataset, GraphCSV):
        sheet, keys = dataset.sheet, {"id": dataset.key}
        parts = np.full(len(sheet.cells), "unused", object)
        for part in datamodule._seeds.keys() & set(PARTS):
            parts[datamodule._seeds[part].ids.numpy()] = part
    else:
        return None
    texts: Dict[str, Any] = {name: sheet.text(key) for name, key in keys.items()}
    return {"line": sheet.lines.tolist(), **texts, "split": parts.tolist()}


def adapt_early(model: object, datamodule: object, trainer: Trainer, anew: bool = False) -> None:
    """Size a task for its CSV data now: ``inspect`` has no fit, and a spawned one returns weights to this model."""
    is_for_tables = isinstance(model, TableTask) or tables_of(datamodule)
    if is_for_tables and isinstance(model, GraphTask) and isinstance(datamodule, PaddedDataBase):
        datamodule.trainer = trainer  # It says whether to show progress.
        datamodule._prepare()
        datamodule.trainer = None
        model.adapt_to(datamodule, anew)
