"""padlight's entry in a Lightning checkpoint."""

from typing import Any, Dict, Optional

import torch
from lightning.fabric.utilities.cloud_io import get_filesystem

KEY, FORMAT = "padlight", 3
NEW_FIT = (
    "To fine-tune these weights, pass --init_from to `padlight fit` in place of --ckpt_path, or in Python load them "
    "with load_from_checkpoint and fit without ckpt_path."
)


def read_checkpoint(path: Any, map_location: Any = "cpu", weights_only: bool = True) -> Dict[str, Any]:
    """From a path, a URL or an open file."""
    if hasattr(path, "read"):
        return torch.load(path, map_location, weights_only=weights_only)
    with get_filesystem(path).open(str(path), "rb") as file:
        return read_checkpoint(file, map_location, weights_only)


def entry_of(checkpoint: Dict[str, Any]) -> Dict[str, Any]:
    return checkpoint.get(KEY) or {}


def add_to_entry(checkpoint: Dict[str, Any], **parts: Any) -> None:
    """The ``parts`` are plain values and tensors, so that the file loads with ``weights_only=True``."""
    checkpoint[KEY] = {**entry_of(checkpoint), **parts, "format": FORMAT}


def table_version_of(checkpoint: Dict[str, Any]) -> Optional[int]:
    """The ``version`` of the CSV datasets that its model was trained on. Before format 3 there was only the first."""
    entry = entry_of(checkpoint)
    stored = entry.get("table_version") or entry.get("config", {}).get("table_version")  # By GraphTask, by the command.
    return stored if entry.get("format", 1) >= 3 else 1


def require_known_format(checkpoint: Dict[str, Any]) -> None:
    found = entry_of(checkpoint).get("format", FORMAT)
    if found > FORMAT:
        raise ValueError(
            f"The checkpoint has padlight's format {found}, but this version reads up to {FORMAT}. Upgrade padlight."
        )
