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
from padlight.datasets.molecules import EXAMPLES
from padlight.training.datamodules.base import PaddedDataBase
from padlight.training.datamodules.links import PaddedLinkDataModule
from padlight.training.modules.table_task import TableTask

_DATASETS = ("dataset", "train_dataset", "val_dataset", "test_dataset", "pred_dataset")
_UNSPLIT = {"split": list(SHARES), "split_column": None, "split_group": None, "folds": None, "fold": 0}


@contextmanager
def without_training_file(options: Namespace, subcommand: Optional[str], features: Any) -> Iterator[None]:
    """Around building the data: ``--input``, or for an export some molecules, take the place of the fit's files."""
    data = options["data"].get("init_args") or Namespace()
    molecules = next((data[name] for name in _DATASETS if _is_a(data.get(name), "MoleculeCSV")), None)
    if subcommand == "export" and molecules is not None:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "examples.csv").write_text("\n".join(["smiles", *EXAMPLES]), "utf-8")
            _predict_molecules(data, molecules, os.path.join(folder, "examples.csv"))
            yield
        return
    path = options.get("input") if subcommand == "predict" else None
    if path and options["fields"]:
        raise ValueError("--input writes all columns of its file. Leave out --fields.")
    if path and os.path.realpath(options["output"]) in _files_in(path):
        raise ValueError(f"--output {options['output']} is the input. Name another file.")
    if path and molecules is not None:
        _predict_molecules(data, molecules, path)
    elif path and _is_a(data.get("data"), "GraphCSV") and _is_a(options["data"], "PaddedNodeDataModule"):
        _set(data["data"]["init_args"], path=path, targets=None, classes=None, features=features, **_UNSPLIT)
        _set(data, budget=None, **{f"input_{split}_nodes": None for split in (*PARTS, "pred")})
    elif path:
        raise ValueError(
            "--input needs a model that was trained on a MoleculeCSV, or on the nodes of a GraphCSV, since padlight "
            "cannot tell how other data was made. Pass a dataset instead, as with --data.pred_dataset."
        )
    yield


def _is_a(config: Any, name: str) -> bool:
    path = str(config.get("class_path")) if isinstance(config, Namespace) else ""
    return path.startswith("padlight.") and path.endswith(f".{name}")


def _files_in(path: str) -> List[str]:
    return [os.path.realpath(os.path.join(path, name)) for name in ("", "nodes.csv", "edges.csv")]


def _set(config: Namespace, **values: Any) -> None:
    for name, value in values.items():
        config[name] = value


def _predict_molecules(data: Namespace, molecules: Namespace, path: str) -> None:
    """The fit's transform stays. Its budget goes, as new molecules may be larger."""
    _set(molecules["init_args"], path=path, targets=None, classes=None, skip_invalid=True)
    _set(data, **{**dict.fromkeys(_DATASETS), "pred_dataset": molecules}, budget=None, **_UNSPLIT)


def split_of_rows(datamodule: Any) -> Optional[Columns]:
    """The line, the key and the part of each row of the CSV file that ``datamodule`` has split, if there is one."""
    dataset = getattr(datamodule, "dataset", getattr(datamodule, "data", None))
    if isinstance(dataset, MoleculeCSV):
        sheet, keys = dataset.sheet, {"smiles": dataset.key}
        parts = np.full(len(sheet.cells), "skipped", object)
        parts[dataset.rows] = np.array(PARTS)[datamodule._split.parts].tolist()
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


def adapt_early(model: Any, datamodule: Any, trainer: Trainer) -> None:
    """``inspect`` runs the model without a fit, and a spawned fit returns its weights to this process's model."""
    if isinstance(model, TableTask) and isinstance(datamodule, PaddedDataBase):
        datamodule.trainer = trainer  # It says whether to show progress.
        datamodule._prepare()
        datamodule.trainer = None
        model.adapt_to(datamodule)
