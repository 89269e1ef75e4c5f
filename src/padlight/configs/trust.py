"""What a stored config may name. It is checked before a parser sees it, as parsing imports modules and reads files."""

import os
import re
import sys
from typing import Any, Dict, Iterator, Tuple

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch_geometric.data import Dataset
from torch_geometric.nn import to_hetero, to_hetero_with_bases
from torch_geometric.transforms import BaseTransform
from torchmetrics import Metric, MetricCollection

# By section and package: the bases of the classes that may be built.
_BASES: Dict[str, Dict[str, Any]] = {
    "model": {
        "torch.nn.modules.": torch.nn.Module,
        "torch.optim.": (torch.optim.Optimizer, LRScheduler, ReduceLROnPlateau),
        "torch_geometric.nn.": torch.nn.Module,
        "torchmetrics.": (Metric, MetricCollection),
    },
    "data": {"torch_geometric.datasets.": Dataset, "torch_geometric.transforms.": BaseTransform},
}
_OWN = {
    "model": ("GraphTask", "Target"),
    "data": (
        *("PaddedDataModule", "PaddedNodeDataModule", "PaddedLinkDataModule"),
        *("Budget", "NoMasker", "PaddingMasker", "datasets.ChEMBLActivity"),
    ),
}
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
    """Only the user's own config may ask for this."""


def require_trusted(section: str, config: Any, remedy: str) -> None:
    """``section`` is ``"model"`` or ``"data"``."""
    for name, key, text in _texts(config, section, ""):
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


def is_trusted(section: str, found: Any) -> bool:
    if found is None or any(found is _imported(f"padlight.{name}") for name in _OWN[section]):
        return found is not None
    if not isinstance(found, type):
        return section == "model" and any(found is function for function in _FUNCTIONS)
    module = f"{found.__module__}."
    return any(module.startswith(package) and issubclass(found, base) for package, base in _BASES[section].items())


def names_a_dataset(config: Dict[str, Any]) -> bool:
    found = _imported(str(config.get("class_path")))
    return isinstance(found, type) and issubclass(found, Dataset)


def _texts(config: Any, name: str, key: Any) -> Iterator[Tuple[str, Any, str]]:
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


def _imported(path: str) -> Any:
    """Among what has been imported already, since an import runs code."""
    module, _, name = path.rpartition(".")
    return getattr(sys.modules.get(module), "__dict__", {}).get(name)
