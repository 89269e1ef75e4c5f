"""What a stored config may name. It is checked before a parser sees it, as parsing imports modules and reads files."""

import os
import re
import sys
from typing import Any, Dict, Iterable, Iterator, Tuple, Type

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch_geometric.data import Dataset
from torch_geometric.loader import ImbalancedSampler
from torch_geometric.nn import to_hetero, to_hetero_with_bases
from torch_geometric.transforms import BaseTransform
from torchmetrics import Metric, MetricCollection

from padlight.datasets.table import DATASET_ARGUMENTS

# By section and package: the bases of the classes that may be built.
_BASES: Dict[str, Dict[str, Any]] = {
    "model": {
        "torch.nn.modules.": torch.nn.Module,
        "torch.optim.": (torch.optim.Optimizer, LRScheduler, ReduceLROnPlateau),
        "torch_geometric.nn.": torch.nn.Module,
        "torchmetrics.": (Metric, MetricCollection),
    },
    "data": {
        "torch_geometric.datasets.": Dataset,
        "torch_geometric.transforms.": BaseTransform,
        "torch_geometric.loader.": ImbalancedSampler,
    },
}
_OWN = {
    "model": ("GraphTask", "Target", "TableTask", "MoleculeGNN", "GatedMoleculeGNN"),
    "data": (
        *("PaddedDataModule", "PaddedNodeDataModule", "PaddedLinkDataModule"),
        *("Budget", "NoMasker", "PaddingMasker", "datasets.ChEMBLActivity"),
        *("datasets.MoleculeCSV", "datasets.GraphCSV"),
    ),
}
# Paths and the names of columns and classes may be any text. The parser takes these arguments as text and nothing else.
# With each, the containers that its text must lie in: a string in the place of one would be parsed.
_SPLIT_TEXTS: Dict[str, Tuple[type, ...]] = {"split_column": (), "split_group": ()}
_TABLE_TEXTS = {"path": (), "targets": (list,), "classes": (dict, list)}
_TEXTS: Dict[str, Dict[str, Any]] = {
    "PaddedDataModule": _SPLIT_TEXTS,
    "datasets.MoleculeCSV": {**_TABLE_TEXTS, "smiles": ()},
    "datasets.GraphCSV": {
        **_TABLE_TEXTS,
        **_SPLIT_TEXTS,
        **{"id": (), "features": (list,), "ends": (list,), "edge_features": (list,)},
    },
}
# The arguments of the datamodules that build a dataset by its signature.
_DATASETS = {"PaddedDataModule": DATASET_ARGUMENTS, "PaddedNodeDataModule": ["data"], "PaddedLinkDataModule": ["data"]}
_FUNCTIONS = (
    *(to_hetero, to_hetero_with_bases, torch.sigmoid, torch.tanh, torch.relu, torch.exp),
    *(value for name, value in vars(torch.nn.functional).items() if name.islower() and hasattr(torch.ops.aten, name)),
    *(getattr(torch.nn.functional, name) for name in ("cross_entropy", "binary_cross_entropy_with_logits")),
)
_ROOT = object()  # Stands for the key of a dataset's folder.
# PyG writes some strings into Python code. These can hold no call, attribute or quote.
_PLAIN = re.compile(r"[\w ,=>@/-]*")

_PATH = re.compile(r"(?:[A-Za-z]:\\)?[\w ,.+=@~()/\\-]*")  # Nothing that a parser could read as a dict or a list.


class UntrustedError(ValueError):
    """A checkpoint's config asks for something that only the user's own config may ask for."""


def require_trusted(section: str, config: object, remedy: str) -> None:
    """Refuse a stored ``"model"`` or ``"data"`` section that names more than plain values and trusted classes."""
    for name, key, text in _texts(_without_free_text(config) if section == "data" else config, section, ""):
        if key is _ROOT and _PATH.fullmatch(text) and not os.path.isfile(text):
            continue
        # A parser reads a value that names a file as more config.
        is_plain = key != "class_path" and _PLAIN.fullmatch(text) and not os.path.isfile(text)
        if not is_plain and (key is None or not is_trusted(section, _imported(text))):
            raise UntrustedError(
                f"The checkpoint's config has {text!r} at {name}. A checkpoint may come from anyone, so it can name "
                "only plain values and the layers, metrics and datasets of torch, PyG, torchmetrics and padlight. "
                + remedy
            )


def is_trusted(section: str, found: object) -> bool:
    if found is None or any(found is _imported(f"padlight.{name}") for name in _OWN[section]):
        return found is not None
    if not isinstance(found, type):
        return section == "model" and any(found is function for function in _FUNCTIONS)
    module = f"{found.__module__}."
    return any(module.startswith(package) and issubclass(found, base) for package, base in _BASES[section].items())


def names_a_dataset(config: Dict[str, Any]) -> bool:
    found = _imported(str(config.get("class_path")))
    return isinstance(found, type) and issubclass(found, Dataset)


def _without_free_text(config: object) -> object:
    """The config of a datamodule or of its dataset, less the arguments in ``_TEXTS``. Anywhere else they count."""
    if not isinstance(config, dict) or not isinstance(config.get("init_args"), dict):
        return config
    found = _imported(str(config.get("class_path")))
    own = next((name for name in _OWN["data"] if found is _imported(f"padlight.{name}")), "")
    texts = _TEXTS.get(own, {})
    arguments = {
        key: _without_free_text(value) if key in _DATASETS.get(own, ()) else value
        for key, value in config["init_args"].items()
        if key not in texts or not _is_text(value, texts[key])
    }
    return {**config, "init_args": arguments}


def _is_text(value: object, containers: Tuple[Type[Iterable], ...]) -> bool:
    if not containers or not isinstance(value, containers[0]):
        return not containers and isinstance(value, str)
    return all(_is_text(part, containers[1:]) for part in (value.values() if isinstance(value, dict) else value))


def _texts(config: object, name: str, key: object) -> Iterator[Tuple[str, object, str]]:
    """Each string with its place, and the key that holds it. That is None for a string that is itself a key."""
    if isinstance(config, dict):
        for inner, value in config.items():
            yield name, None, str(inner)
            if inner == "init_args" and isinstance(value, dict) and names_a_dataset(config):
                yield from _texts(value.get("root"), f"{name}.root", _ROOT)
                value = {key: part for key, part in value.items() if key != "root"}
            yield from _texts(value, name if inner in ("init_args", "class_path") else f"{name}.{inner}", inner)
    elif isinstance(config, (list, tuple)):
        for value in config:
            yield from _texts(value, name, key)
    elif config is not None and not isinstance(config, (int, float)):
        yield name, key, str(config)


def _imported(path: str) -> object:
    """Return the object at a dotted ``path``, or None unless it has been imported already: an import runs code."""
    module, _, name = path.rpartition(".")
    return getattr(sys.modules.get(module), "__dict__", {}).get(name)
