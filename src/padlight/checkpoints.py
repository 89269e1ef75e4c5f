"""padlight's entry in a Lightning checkpoint, and the migrations from earlier formats, which no other code knows of."""

from pathlib import Path
from typing import IO, Any, Callable, Dict, Iterable, NamedTuple, Optional, Union

import torch
from lightning.fabric.utilities.cloud_io import get_filesystem

from padlight.batching.schema.digest import same_digest

KEY, FORMAT = "padlight", 3
Record = Dict[str, Any]  # Only plain values and tensors, so that a checkpoint loads with `weights_only=True`.
CheckpointFile = Union[str, Path, IO[bytes]]
MapLocation = Union[torch.device, str, Callable, Dict, None]


class TrainedSplit(NamedTuple):
    """The split that a module's weights were trained on. ``state`` is the datamodule's own record of it."""

    state: Record
    is_from_checkpoint: bool = False

    @classmethod
    def of(cls, checkpoint: Record) -> Optional["TrainedSplit"]:
        entry = entry_of(checkpoint)
        return cls(entry["split"], True) if "split" in entry else None

    def record(self, train_digests: Iterable[str], present: Callable[[], Record]) -> Record:
        """Return ``state`` in today's form. Format 1 has only a digest of the training loader, so that takes the data.

        Args:
            train_digests: Makes each split that the data can give in turn, and yields that digest for it.
            present: Returns the record of the split that was made last.
        """
        if "digest" not in self.state:
            return self.state
        is_found = any(same_digest(digest, self.state["digest"]) for digest in train_digests)
        return present() if is_found else {"is_drawn": True}


def read_checkpoint(file: CheckpointFile, map_location: MapLocation = "cpu", weights_only: bool = True) -> Record:
    """Load a checkpoint from a path, a URL or an open file."""
    if hasattr(file, "read"):
        return torch.load(file, map_location, weights_only=weights_only)
    with get_filesystem(file).open(str(file), "rb") as opened:
        return read_checkpoint(opened, map_location, weights_only)


def entry_of(checkpoint: Record) -> Record:
    """Return padlight's entry in today's form, and leave ``checkpoint`` as it is. A later format is refused."""
    entry = checkpoint.get(KEY) or {}
    found = entry.get("format", 0)  # Release 0.1 wrote no entry beside weights alone.
    if found > FORMAT:
        raise ValueError(
            f"The checkpoint has padlight's format {found}, but this version reads up to {FORMAT}. Upgrade padlight."
        )
    if found == 1:
        # Its command built the model before the data, and data that is drawn depends on that order.
        entry = {**entry, "split": {"digest": entry["data"]}, "config": {"model_first": True}}
    if found < 3:
        entry = {**entry, "table_version": 1}
    return _with_todays_keys(entry)


def add_to_entry(checkpoint: Record, **parts: object) -> None:
    """Store plain values and tensors in padlight's entry, which is migrated first if it is of an earlier format."""
    checkpoint[KEY] = {**(entry_of(checkpoint) if KEY in checkpoint else {}), **parts, "format": FORMAT}


def _with_todays_keys(stored: Record) -> Record:
    """Move the keys that have been renamed, and fill in those that have been added."""
    entry = dict(stored)
    if entry.get("config", {}).get("table_version"):
        entry["config"] = dict(entry["config"])
        entry["table_version"] = entry["config"].pop("table_version")
    if "place" in entry:
        entry["place"] = {"is_mid_step" if key == "is_torn" else key: each for key, each in entry["place"].items()}
        entry["processes"] = [{"ipu": {}, "entropy": entry["place"]["entropy"], **own} for own in entry["processes"]]
        entry.setdefault("contents", {})
    return entry
